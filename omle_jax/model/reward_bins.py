"""Rewards that take many values, as a few."""

import numpy as np
from jaxtyping import Float

from omle_jax.model.spaces import as_reward_values, nearest_reward

# Each further reward is one more outcome that every row must learn the chance of.
MOST_REWARDS = 12


def reward_bins(rewards: Float[np.ndarray, " T"]) -> tuple[float, ...]:
    """The distinct rewards or, of too many, the means of bins. A reward's bin is the nearest."""
    values, counts = np.unique(rewards, return_counts=True)
    if len(values) > MOST_REWARDS:
        means = np.linspace(values[0], values[-1], MOST_REWARDS)
        for _ in range(100):  # Lloyd's algorithm, which settles far sooner
            index = np.unique(nearest_reward(values, means.tolist())[0], return_inverse=True)[1]
            last, means = means, np.bincount(index, values * counts) / np.bincount(index, counts)
            if np.array_equal(last, means):
                break
        values = means
    return as_reward_values(values)
