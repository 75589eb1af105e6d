"""A bounded part of a log, for rough work on the host."""

import numpy as np

from omle_jax.data.episodes import Episodes
from omle_jax.data.flat import UNSEEN, Flat, positions_within

_LONGEST = 2000  # actions, since the host takes one step at a time


def excerpt(data: Episodes, budget: int) -> Episodes:
    """The starts of evenly spaced episodes, with about `budget` actions when padded."""
    longest = min(_LONGEST, max(budget // min(len(data), 8), 1))
    length = int(np.clip(np.quantile(data.steps, 0.9), 1, longest))
    data = data[:: -(-len(data) * length // max(budget, length))]
    flat = data.flat()
    kept, steps = positions_within(flat.steps) < length, np.minimum(flat.steps, length)
    paid = None if flat.rewards is None else flat.rewards[kept]
    cut = Flat(flat.first, flat.observations[kept], flat.actions[kept], paid, steps)
    return Episodes.from_flat(cut, np.where(steps < flat.steps, UNSEEN, data.endings), data.spaces)
