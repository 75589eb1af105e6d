"""What can be seen and done, in the user's own values, and how two such descriptions match."""

import dataclasses
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from omle_jax.base.arrays import namespace

# A `range` stands for plain indices: things that were never given labels.
Labels = Sequence[Hashable]


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The observations, actions and, where they are symbols, rewards and endings.

    A symbol is the triple (observation, reward, ended), numbered in that order with the last part
    varying fastest. A part that is not a symbol has size 1.

    Attributes:
        observations: The observations' labels.
        actions: The actions' labels.
        rewards: The rewards that can occur, if the agent learns from them; else None.
        ends: Whether an episode can end before the horizon.
    """

    observations: Labels
    actions: Labels
    rewards: tuple[float, ...] | None = None
    ends: bool = False

    @property
    def symbol_shape(self) -> tuple[int, int, int]:
        """The numbers of observations, rewards and endings."""
        return len(self.observations), len(self.rewards or (0,)), 1 + self.ends

    @property
    def symbols(self) -> int:
        """The number of symbols."""
        return int(np.prod(self.symbol_shape))

    @cached_property
    def _observation_indices(self) -> dict[Hashable, int]:
        return {label: index for index, label in enumerate(self.observations)}

    def observation_index(self, observation: Any) -> int:
        """The index of one observation; -1 for None, which means not observed."""
        if observation is None:
            return -1
        index = self._observation_indices.get(as_label(observation))
        if index is None:
            raise ValueError(f"observation {observation!r} is not among {show(self.observations)}")
        return index

    def action_index(self, action: Any) -> int:
        """The index of one action."""
        if as_label(action) not in self.actions:
            raise ValueError(f"action {action!r} is not among {show(self.actions)}")
        return self.actions.index(as_label(action))

    def reward_index(self, reward: float) -> int:
        """The index of one reward among the declared ones."""
        index, declared = nearest_reward(np.asarray(reward, float), self.rewards or ())
        if not declared:
            raise ValueError(
                f"reward {float(reward):.9g} is not among the declared {show(self.rewards or ())}"
            )
        return int(index)


def as_label(value: Any) -> Hashable:
    """A value as plain Python: array scalars become numbers or text, and sequences tuples."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        value = sorted(value.items())
    return tuple(map(as_label, value)) if isinstance(value, list | tuple) else value


def as_labels(name: str, labels: Any, count: int | None = None) -> Labels:
    """Check a user's labels. A number, or None with a `count`, gives plain indices."""
    if labels is None or isinstance(labels, numbers.Integral):
        labels = range(int(labels or 0) if labels is not None else count or 0)
    if isinstance(labels, str):
        raise ValueError(f"{name} must be a list of labels, not the text {labels!r}")
    if isinstance(labels, set | frozenset) or not isinstance(labels, Iterable):
        raise ValueError(f"{name} must be a list of labels, in order, not {labels!r}")
    if labels.__class__ is not range or labels != range(len(labels)):
        labels = tuple(map(as_label, labels))
        if None in labels:
            raise ValueError(f"{name} cannot hold None, which means not observed")
        for label in labels:
            if not isinstance(label, Hashable) or label != label:
                raise ValueError(f"{name} cannot hold {label!r}; use numbers, text or tuples")
        repeated = [label for label, times in Counter(labels).items() if times > 1]
        if repeated:
            raise ValueError(f"{name} holds {repeated[0]!r} more than once")
    if len(labels) == 0:
        raise ValueError(f"{name} is empty")
    if count is not None and len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} entries, but the tables have {count}")
    return labels


def as_reward_values(values: Any) -> tuple[float, ...]:
    """Distinct rewards in rising order. A float32 gives the decimal that it was made from."""
    array = np.asarray(values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "fiu":
        raise ValueError(f"reward_values must be a list of numbers, not {values!r}")
    if not np.isfinite(array).all():
        raise ValueError(f"reward_values must be finite, not {values!r}")
    decimals = sorted(map(str, np.unique(array)), key=len, reverse=True)
    # Rounding noise, such as 0.1 + 0.2 beside 0.3, makes no reward of its own.
    shortest = {f"{float(text):.12g}": float(text) + 0.0 for text in decimals}
    return tuple(sorted(shortest.values()))


def nearest_reward(rewards: Any, values: Sequence[float]) -> tuple[Any, Any]:
    """Each reward's index among the rising `values`, and whether it is within tolerance of it."""
    xp = namespace(rewards)
    known = xp.asarray(values)
    index = xp.searchsorted((known[1:] + known[:-1]) / 2, rewards)
    return index, xp.abs(rewards - known[index]) <= 1e-6 + 1e-4 * xp.abs(known[index])


def positions(source: Labels, target: Labels) -> np.ndarray:
    """Where each label of `source` stands in `target`, or -1.

    Labels match by value. Plain indices have no values, so they match by position, and so do the
    numbers 0, 1, ... against as many names.
    """
    count = len(source)
    if isinstance(source, range):
        return np.where(np.arange(count) < len(target), np.arange(count), -1)
    index = {label: place for place, label in enumerate(target)}
    found = np.array([index.get(label, -1) for label in source])
    by_position = isinstance(target, range) or any(
        tuple(numbered) == tuple(range(count)) and all(isinstance(name, str) for name in named)
        for numbered, named in ((source, target), (target, source))
    )
    return np.arange(count) if (found < 0).any() and count == len(target) and by_position else found


def match(what: str, source: Labels, target: Labels, owners: tuple[str, str]) -> np.ndarray:
    """`positions`, refusing a label that `target` lacks. `owners` name the two sides."""
    found = positions(source, target)
    if (found < 0).any():
        raise ValueError(
            f"{owners[0]} has the {what} {source[int(found.argmin())]!r}, "
            f"but {owners[1]} has only {show(target)}"
        )
    return found


def show(labels: Sequence[Any], most: int = 12) -> str:
    """Labels for a message, cut short if there are many."""
    shown = ", ".join(repr(label) for label in labels[:most])
    return f"[{shown}]" if len(labels) <= most else f"[{shown}, ... {len(labels)} in all]"
