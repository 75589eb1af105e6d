"""What can be seen and done, in the user's own values, and how two such descriptions match."""

import dataclasses
import itertools
import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.arrays import is_traced, namespace
from omle_jax.model.bins import bin_labels, in_bins

# A `range` stands for plain indices: things that were never given labels.
Labels = Sequence[Hashable]
# Each channel's name and labels.
Channels = tuple[tuple[Hashable, Labels], ...]

MAX_COMBINATIONS = 10_000


class TypedLabels(tuple[Hashable, ...]):
    """Labels that differ from others of another type, so `jit` tells (0, 1) from (False, True)."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        same = tuple.__eq__(self, other) is True
        return same and (
            type(other) is not TypedLabels or self is other or repr(self) == repr(other)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other


@dataclasses.dataclass(frozen=True)
class Measured(Sequence[str]):
    """In place of a channel's labels: it shows a number. Its one bin holds every reading."""

    distribution: str

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return bin_labels([])[index]


class Covariate(NamedTuple):
    """A known value of each row: its labels, or None for a number, and the tables it drives."""

    name: Hashable
    levels: Labels | None
    tables: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Combinations(Sequence[tuple[Hashable, ...]]):
    """Every tuple of one label from each channel, the last varying fastest.

    They are listed only on demand, and whatever needs more than the limit is refused here.
    """

    channels: Channels

    def __len__(self) -> int:
        count = math.prod(len(labels) for _, labels in self.channels)
        if count > MAX_COMBINATIONS:
            raise ValueError(
                f"this takes the channels jointly, but they have {count:,} combinations and the "
                f"limit is {MAX_COMBINATIONS:,}; use fewer columns or coarser bins"
            )
        return count

    def __iter__(self) -> Iterator[tuple[Hashable, ...]]:
        return itertools.islice(itertools.product(*dict(self.channels).values()), len(self))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        labels = dict(self.channels).values()
        places = np.unravel_index(range(len(self))[index], tuple(map(len, labels)))
        return tuple(own[place] for own, place in zip(labels, places, strict=True))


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
        channels: Each channel's name and labels, or None. `observations` is then their
            combinations, as tuples. A channel of numbers has `Measured` for labels.
        open_observations: Whether observations were found as they came, so others may turn up.
        open_rewards: The same for rewards.
        covariates: What is known of each row and drives the states, or None.
    """

    observations: Labels
    actions: Labels
    rewards: tuple[float, ...] | None = None
    ends: bool = False
    channels: Channels | None = None
    open_observations: bool = False
    open_rewards: bool = False
    covariates: tuple[Covariate, ...] | None = None

    def __post_init__(self) -> None:
        fields = vars(self)
        fields.update(observations=typed(self.observations), actions=typed(self.actions))
        if self.channels is not None:
            channels = tuple((name, typed(labels)) for name, labels in self.channels)
            fields.update(channels=channels, observations=Combinations(channels))
            names = Counter(str(name) for name, _ in self.emitted)
            if max(names.values()) > 1:
                raise ValueError(
                    f"two channels are named {names.most_common()[0][0]!r} (emitted rewards and "
                    "endings take the names 'reward' and 'ended'); rename one"
                )

    @property
    def emitted(self) -> Channels:
        """With channels, what each emission table is over: those, then any reward and ending."""
        paid = [("reward", self.rewards)] if self.rewards else []
        return (*(self.channels or ()), *paid, *[("ended", (False, True))] * self.ends)

    @property
    def measured(self) -> dict[Hashable, str]:
        """The distribution of each channel that shows numbers."""
        channels = self.channels or ()
        return {name: own.distribution for name, own in channels if isinstance(own, Measured)}

    @property
    def symbol_shape(self) -> tuple[int, int, int]:
        """The numbers of observations, rewards and endings."""
        return len(self.observations), len(self.rewards or (0,)), 1 + self.ends

    @property
    def symbols(self) -> int:
        return int(np.prod(self.symbol_shape))

    @cached_property
    def _observation_indices(self) -> dict[Hashable, int]:
        return {label: index for index, label in enumerate(self.observations)}

    def observation_index(self, observation: Any) -> int:
        """The index of one observation; -1 for None, which means not observed."""
        if observation is None:
            return -1
        if self.channels is not None:
            indices = self.channel_indices(observation)
            if (indices < 0).all():
                return -1
            if (indices < 0).any():
                raise ValueError(
                    f"observation {observation!r} is partly blank; a policy needs every channel, "
                    "or None for not observed"
                )
            return int(np.ravel_multi_index(tuple(indices), [len(own) for _, own in self.channels]))
        label, indices_of = as_label(observation), self._observation_indices
        index = indices_of.get(label, -1)
        if index < 0 and not self.open_observations:
            index = indices_of.get(in_bins(label, self.observations), -1)
        if index < 0 and not self.open_observations:
            raise ValueError(f"observation {observation!r} is not among {show(self.observations)}")
        return index

    def channel_parts(self, observation: Any) -> dict[Hashable, Any]:
        """One observation, a mapping by channel or a tuple, by channel; None for a blank."""
        names = list(dict(self.channels or ()))
        parts = {} if observation is None else observation
        if not hasattr(parts, "keys"):
            parts = parts if is_traced(parts) else as_label(parts)
            parts = parts if isinstance(parts, tuple) else (parts,)
            parts = dict(zip(names, parts, strict=True)) if len(parts) == len(names) else None
        if parts is None or not set(parts.keys()) <= set(names):
            raise ValueError(
                f"observation {observation!r} must give the channels {names}, in order or by name"
            )
        return {name: parts.get(name) for name in names}

    def channel_indices(self, observation: Any) -> np.ndarray:
        """`[C]` indices of one observation, a mapping by channel or a tuple; -1 for a blank."""
        parts = self.channel_parts(observation)
        return np.array([label_index(name, parts[name], own) for name, own in self.channels or ()])

    def action_index(self, action: Any) -> int:
        if as_label(action) not in self.actions:
            raise ValueError(f"action {action!r} is not among {show(self.actions)}")
        return self.actions.index(as_label(action))

    def reward_index(self, reward: float) -> int:
        """The index of one reward among the declared ones."""
        index, declared = nearest_reward(np.asarray(reward, float), self.rewards or ())
        if not declared and not (self.open_rewards and np.isfinite(reward)):
            raise ValueError(
                f"reward {float(reward):.9g} is not among the declared {show(self.rewards or ())}"
            )
        return int(index)


def label_index(name: Hashable, part: Any, labels: Labels) -> int:
    """The index of what one channel shows, which may be a number in a bin; -1 if blank."""
    part = as_label(part)
    # NaN and pandas' NA do not equal themselves.
    if part is None or (part == part) is not True:
        return -1
    if isinstance(labels, Measured):
        if not isinstance(part, numbers.Real):
            raise ValueError(f"{name} is {part!r}, which is not a number")
        return 0
    part = part if part in labels else in_bins(part, labels)
    if part not in labels:
        raise ValueError(f"{name} is {part!r}, which is not among {show(labels)}")
    return labels.index(part)


def typed(labels: Labels) -> Labels:
    """Labels as a static field holds them."""
    return TypedLabels(labels) if type(labels) in (tuple, list) else labels


def as_label(value: Any) -> Hashable:
    """A value as plain Python: array scalars become numbers or text, and sequences tuples."""
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return _nested(value.tolist(), value.ndim)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        value = sorted(value.items())
    return tuple(map(as_label, value)) if isinstance(value, list | tuple) else value


def _nested(values: list[Any], depth: int) -> tuple[Any, ...]:
    return tuple(values if depth == 1 else [_nested(row, depth - 1) for row in values])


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
    return typed(labels)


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
    if isinstance(labels, Combinations):
        return "channels " + show([name for name, _ in labels.channels], most)
    texts = map(repr, labels[:most])
    shown = ", ".join(text if len(text) <= 60 else text[:57] + "..." for text in texts)
    return f"[{shown}]" if len(labels) <= most else f"[{shown}, ... {len(labels)} in all]"
