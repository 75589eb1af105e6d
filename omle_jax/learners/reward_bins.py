"""Rewards that take many values, as a few."""

import numpy as np
from jaxtyping import Float

from omle_jax.model.spaces import as_reward_values

# Each further reward is one more outcome that every row must learn the chance of.
MOST_REWARDS = 12


def reward_bins(rewards: Float[np.ndarray, " T"], most: int = MOST_REWARDS) -> tuple[float, ...]:
    """The distinct rewards or, of too many, the means of bins. A reward's bin is the nearest.

    Neighbours are joined by Ward's rule, so one far reward does not blur the close ones.
    """
    values = np.unique(rewards)
    if len(values) <= most:
        return as_reward_values(values)
    # Fine bins by rank, and by value for the tails.
    ranks = np.linspace(0, len(values) - 1, 256).astype(int)
    edges = np.union1d(values[ranks], np.linspace(values[0], values[-1], 64))
    index = np.unique(np.searchsorted(edges, rewards), return_inverse=True)[1]
    sums = np.stack([np.bincount(index, rewards), np.bincount(index)])
    while sums.shape[1] > most:
        means, counts = sums[0] / sums[1], sums[1]
        first = int((np.diff(means) ** 2 / (1 / counts[1:] + 1 / counts[:-1])).argmin())
        sums[:, first] += sums[:, first + 1]
        sums = np.delete(sums, first + 1, 1)
    return as_reward_values(sums[0] / sums[1])
