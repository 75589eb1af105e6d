"""Turns users' ragged lists and padded arrays into checked episodes, laid end to end."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from omle_jax.data.flat import TERMINATED, UNSEEN, Flat, offsets, positions_within
from omle_jax.model.spaces import (
    Labels,
    Spaces,
    as_labels,
    as_reward_values,
    nearest_reward,
    show,
)

MAX_SYMBOLS = 1_000_000


class _Runs(NamedTuple):
    """Sequences laid end to end, and the length of each."""

    values: np.ndarray
    counts: np.ndarray

    def cut(self, counts: np.ndarray) -> "_Runs":
        """The first `counts` entries of each sequence."""
        if (counts == self.counts).all():
            return self
        return _Runs(
            self.values[positions_within(self.counts) < counts.repeat(self.counts)], counts
        )

    def refuse(self, wrong: np.ndarray, message: str) -> None:
        """Raise `message`, with the value put in, at the first entry that is `wrong`."""
        if wrong.any():
            entry = int(wrong.argmax())
            episode = int(np.searchsorted(self.counts.cumsum(), entry, side="right"))
            step = entry - offsets(self.counts)[episode]
            said = message.replace("{}", str(self.values[entry]), 1)
            raise ValueError(f"episode {episode}, step {step}: {said}")


def from_indices(
    observations: Any,
    actions: Any,
    rewards: Any,
    lengths: Any,
    observation_labels: Any,
    action_labels: Any,
    reward_values: Any,
) -> tuple[Flat, Spaces]:
    """The arguments of `Episodes.from_sequences`, checked, and the spaces that they imply."""
    if actions is None and rewards is None:
        observations, lengths = _split_column(observations, lengths)
    seen = _runs("observations", observations, -1)
    entries = len(seen.values)
    if lengths is not None:
        given = np.asarray(lengths)
        if given.shape != seen.counts.shape or given.dtype.kind not in "iu":
            raise ValueError(
                f"lengths must be {len(seen.counts)} whole numbers, one for each episode"
            )
        _refuse(given > seen.counts, "episode {}: lengths gives more observations than there are")
    counts = seen.counts if lengths is None else np.asarray(lengths).astype(np.int64)
    _refuse(counts < 1, "episode {} has no observation; use -1 for one that was not observed")
    seen, steps = seen.cut(counts), counts - 1

    taken = _Runs(np.zeros(steps.sum(), np.int32), steps)
    if actions is not None:
        taken = _matching("actions", _runs("actions", actions, -1), steps, lengths is not None)
        if lengths is None and taken.values.size and taken.values.min() < 0:
            # Trailing steps that hold -1 for both action and observation are padding.
            used = (taken.values != -1) | (np.delete(seen.values, offsets(counts)) != -1)
            owner, reached = np.arange(len(steps)).repeat(steps), positions_within(steps) + 1
            steps = np.zeros_like(steps)
            np.maximum.at(steps, owner[used], reached[used])
            seen, taken = seen.cut(steps + 1), taken.cut(steps)

    rows, seen_labels = _indices("observation", seen, -1, observation_labels)
    moves, taken_labels = _indices("action", taken, 0, action_labels)
    spaces, paid = Spaces(seen_labels, taken_labels), None
    if rewards is not None:
        padded = lengths is not None or entries > len(rows)
        runs = _matching("rewards", _runs("rewards", rewards, np.nan), steps, padded)
        spaces = dataclasses.replace(spaces, rewards=_reward_values(runs, reward_values))
        paid = runs.values.astype(float)
    elif reward_values is not None:
        raise ValueError("reward_values needs rewards")
    return Flat.of_rows(rows, moves, paid, steps.astype(np.int32)), spaces


def as_endings(terminated: Any, steps: np.ndarray) -> np.ndarray:
    """`[N]` endings from a user's flags, or None. A masked flag is not known."""
    if terminated is None:
        return np.full(len(steps), UNSEEN, np.int8)
    per_episode("terminated", terminated, len(steps))
    if any(np.ndim(flag) for flag in terminated):
        raise ValueError("terminated takes one flag for each episode; pass only each one's last")
    flags, unknown = np.asarray(terminated), np.ma.getmaskarray(terminated)
    _refuse(~np.isin(flags, (0, 1)) & ~unknown, "episode {}: terminated must be True or False")
    endings = np.where(unknown, UNSEEN, flags == 1).astype(np.int8)
    early = (endings == TERMINATED) & (steps == 0)
    _refuse(early, "episode {} is terminated before its first action")
    return endings


def per_episode(name: str, values: Any, count: int) -> Any:
    """Return `values`, refusing anything but one entry for each of `count` episodes."""
    listed = hasattr(values, "__len__") and not np.isscalar(values)
    if not listed or getattr(values, "ndim", 1) != 1 or len(values) != count:
        raise ValueError(f"{name} must have one entry for each of the {count} episodes")
    return values


def _split_column(observations: Any, lengths: Any) -> tuple[Any, Any]:
    """hmmlearn's `[n, 1]` array, which `lengths` splits into episodes, as a list of them."""
    shape: Any = getattr(observations, "shape", ())
    if len(shape) != 2 or shape[1] != 1 or shape[0] < 2:
        return observations, lengths
    if lengths is None:
        raise ValueError(
            f"observations is a column, of shape {list(shape)}; pass lengths=, the number of its "
            f"rows in each episode: [{shape[0]}] for one episode, or [1] * {shape[0]}"
        )
    counts = np.asarray(lengths)
    if counts.dtype.kind not in "iu" or counts.sum() != shape[0] or (counts < 1).any():
        raise ValueError(f"lengths must be positive and sum to the column's {shape[0]} rows")
    return np.split(_numbers("observations", observations, -1)[:, 0], counts.cumsum()[:-1]), None


def _runs(name: str, sequences: Any, blank: float) -> _Runs:
    if not hasattr(sequences, "__len__") or getattr(sequences, "ndim", 1) == 0:
        raise ValueError(f"{name} must be a list of sequences, one for each episode")
    if len(sequences) == 0:
        raise ValueError("there are no episodes")
    if getattr(sequences, "ndim", None) == 2:
        table = _numbers(name, sequences, blank)
        return _Runs(table.ravel(), np.full(len(table), table.shape[1]))
    rows = []
    for episode, sequence in enumerate(sequences):
        row = _numbers(f"episode {episode} of {name}", sequence, blank)
        if row.shape[1:] not in ((), (1,)) or row.ndim == 0:
            raise ValueError(
                f"{name} must hold one flat sequence for each episode, and entry {episode} has "
                f"the shape {list(row.shape)}; for a single episode pass [{name}]"
            )
        rows.append(row.ravel())
    values = np.concatenate([row for row in rows if len(row)] or [np.zeros(0, np.int32)])
    return _Runs(values, np.array([len(row) for row in rows]))


def _numbers(name: str, values: Any, blank: float) -> np.ndarray:
    """An array of numbers, with `blank` for what is masked."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers; read_episodes takes labels")
    return np.where(values.mask, np.asarray(blank), array) if np.ma.is_masked(values) else array


def _matching(name: str, runs: _Runs, steps: np.ndarray, padded: bool) -> _Runs:
    """One entry for every action."""
    counts = runs.counts
    if len(counts) != len(steps):
        raise ValueError(f"observations has {len(steps)} episodes, but {name} has {len(counts)}")
    wrong = counts < steps if padded else counts != steps
    if wrong.any():
        episode = int(wrong.argmax())
        raise ValueError(
            f"episode {episode} has {steps[episode] + 1} observations, so it needs "
            f"{steps[episode]} {name}, not {counts[episode]} (if nothing is seen before the first "
            "action, start the observations with -1)"
        )
    return runs.cut(steps)


def _indices(what: str, runs: _Runs, least: int, labels: Any) -> tuple[np.ndarray, Labels]:
    values = runs.values
    if values.dtype.kind == "f":
        runs.refuse(values != np.floor(values), f"{what} {{}} is not a whole number")
    known = None if labels is None else as_labels(f"{what}_labels", labels)
    limit = MAX_SYMBOLS if known is None else len(known)
    outside = (values < least) | (values >= limit)
    runs.refuse(outside, f"{what} {{}} is out of range ({least} to {limit - 1:,})")
    indices = values.astype(np.int32)
    return indices, known or range(int(indices.max(initial=0)) + 1)


def _reward_values(runs: _Runs, declared: Any) -> tuple[float, ...]:
    paid = runs.values.astype(np.result_type(runs.values, np.int8))
    observed = ~np.isnan(paid)
    runs.refuse(np.isinf(paid), "the reward is infinite")
    if declared is None and not observed.any():
        raise ValueError("rewards holds no reward; leave it out, or pass reward_values")
    values = as_reward_values(paid[observed] if declared is None else declared)
    undeclared = observed & ~nearest_reward(paid, values)[1]
    runs.refuse(undeclared, f"reward {{}} is not among {show(values)}")
    return values


def _refuse(wrong: np.ndarray, message: str) -> None:
    if wrong.any():
        raise ValueError(message.format(wrong.argmax()))
