"""Gymnasium's discrete spaces as lists of their values."""

import itertools
import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

MAX_VALUES = 100_000


def values_of(name: str, space: Space) -> list[Any]:
    """Every value of a discrete space, as the environment takes it. `name` is for errors."""
    if _size(name, space) > MAX_VALUES:
        raise ValueError(
            f"the {name} space {space} has more than {MAX_VALUES:,} values, which is the limit"
        )
    return _values(space)


def _size(name: str, space: Space) -> int:
    """The number of values, capped just past the limit."""
    if isinstance(space, spaces.Discrete):
        sizes = [int(space.n)]
    elif isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        # With this many entries of size 2 or more, the limit is passed whatever the others are.
        counts = _bounds(space)[1]
        sizes = counts[counts > 1][: MAX_VALUES.bit_length()].tolist()
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        sizes = [_size(name, part) for part in _parts(space)]
    else:
        continuous = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
        raise ValueError(
            f"the {name} space has the {'continuous' if continuous else 'unsupported'} part "
            f"{space}; it must be Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of "
            "those, so discretise it with a wrapper"
        )
    return min(math.prod(sizes), MAX_VALUES + 1)


def _values(space: Any) -> list[Any]:
    if isinstance(space, spaces.Discrete):
        return list(range(int(space.start), int(space.start) + int(space.n)))
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        ranges = [range(int(s), int(s) + int(n)) for s, n in zip(*_bounds(space), strict=True)]
        rows = np.array(list(itertools.product(*ranges)), space.dtype)
        return list(rows.reshape(-1, *space.shape))
    combinations = itertools.product(*map(_values, _parts(space)))
    if isinstance(space, spaces.Dict):
        return [dict(zip(space.spaces, row, strict=True)) for row in combinations]
    return list(combinations)


def _bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's first value and number of values."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel(), space.nvec.ravel()
    count = math.prod(space.shape)
    return np.zeros(count, int), np.full(count, 2)


def _parts(space: Any) -> list[Space]:
    return list(space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces)
