"""Gymnasium's discrete spaces as labels: all listed at once, or each when it is first met."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from omle_jax.model.spaces import Labels, Spaces, as_label

# A space is listed if it has at most this many values.
MAX_VALUES = 100_000
# Of any other, this many may be met, each of at most this many numbers.
MAX_MET, MAX_ENTRIES = 10_000, 4_096
_FEWER = "make them coarser with a wrapper, such as gymnasium.wrappers.TransformObservation"


class Observations:
    """Numbers an environment's observations.

    Attributes:
        open: Whether the space is not listed, so that a label is added when it is first met.
    """

    def __init__(self, space: Space) -> None:
        entries = _entries(space)
        self._space = space
        self.open = _size(space) > MAX_VALUES or _has_box(space)
        if self.open and entries > MAX_ENTRIES:
            raise ValueError(
                f"an observation has {entries:,} numbers; the limit is {MAX_ENTRIES:,}, so {_FEWER}"
            )
        self._indices: dict[Any, int] = {}
        if not self.open:
            self.add(list(map(as_label, _values(space))))

    def add(self, labels: Labels) -> None:
        """Number labels that have no number yet, in order."""
        for label in labels:
            self._indices.setdefault(label, len(self._indices))

    def index(self, observation: Any) -> int:
        """The number of an observation, given as the environment gives it."""
        try:
            label = as_label(observation)
            if (index := self._indices.get(label)) is not None:
                return index
        except TypeError:
            label = None
        if label is None or not self.open:
            raise ValueError(
                f"the observation {observation!r} is outside the environment's space, {self._space}"
            )
        if len(self._indices) == MAX_MET:
            raise ValueError(
                f"the environment has shown {MAX_MET:,} different observations, which is the "
                f"limit; {_FEWER}"
            )
        return self._indices.setdefault(label, len(self._indices))

    def put_in(self, known: Spaces) -> Spaces:
        """`known` with the labels so far. It is the same object until they grow."""
        if len(known.observations) == len(self._indices):
            return known
        return dataclasses.replace(known, observations=tuple(self._indices))


def actions_of(space: Space) -> list[Any]:
    """Every value of an action space, as the environment takes it."""
    for part in _leaves(space):
        if not isinstance(part, spaces.Discrete) and not _is_array(part):
            raise _refusal("action", part)
    if _size(space) > MAX_VALUES:
        raise ValueError(
            f"the action space {space} has more than {MAX_VALUES:,} values, which is the limit"
        )
    return _values(space)


def _entries(space: Space) -> int:
    """How many numbers an observation holds. One that cannot be a symbol is refused."""
    for part in _leaves(space):
        if part.dtype is None or part.dtype.kind not in "iubU":
            raise _refusal("observation", part)
    return sum(math.prod(part.shape or ()) for part in _leaves(space))


def _refusal(name: str, part: Space) -> ValueError:
    if part.dtype is not None and part.dtype.kind == "f":
        return ValueError(
            f"the {name} space has the continuous part {part}; discretise it with a wrapper, such "
            f"as gymnasium.wrappers.Discretize{name.title()} or Transform{name.title()}"
        )
    return ValueError(
        f"the {name} space has the unsupported part {part}; make it a Discrete with a wrapper, "
        f"such as gymnasium.wrappers.Transform{name.title()}"
    )


def _is_array(space: Space) -> bool:
    whole = isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind in "iub"
    return whole or isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary)


def _has_box(space: Space) -> bool:
    """A Box's bounds are mostly its type's, and say little of what it will show."""
    return any(isinstance(part, spaces.Box) for part in _leaves(space))


def _size(space: Space) -> float:
    """The number of values, capped just past the limit."""
    sizes: list[Any] = [math.inf]
    if isinstance(space, spaces.Discrete):
        sizes = [int(space.n)]
    elif _is_array(space):
        # With this many entries of size 2 or more, the limit is passed whatever the others are.
        counts = _bounds(space)[1]
        sizes = counts[counts > 1][: MAX_VALUES.bit_length()].tolist()
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        sizes = [_size(part) for part in _parts(space)]
    return min(math.prod(sizes), MAX_VALUES + 1)


def _values(space: Any) -> list[Any]:
    if isinstance(space, spaces.Discrete):
        return list(range(int(space.start), int(space.start) + int(space.n)))
    if _is_array(space):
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
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel().astype(float) - space.low.ravel() + 1
    count = math.prod(space.shape)
    return np.zeros(count, int), np.full(count, 2)


def _parts(space: Any) -> list[Space]:
    return list(space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces)


def _leaves(space: Space) -> list[Space]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return [leaf for part in _parts(space) for leaf in _leaves(part)]
    return [space]
