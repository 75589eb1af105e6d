"""Turns users' ragged lists and padded arrays into checked episodes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from omle_jax.data.columns import TERMINATED, UNSEEN, Columns, offsets, positions_within
from omle_jax.model.emissions import kind_named
from omle_jax.model.spaces import (
    Labels,
    Measured,
    Spaces,
    as_label,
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
        kept = positions_within(self.counts) < counts.repeat(self.counts)
        return _Runs(self.values[kept], counts)


class Sequences(NamedTuple):
    """The arguments of `Episodes.from_sequences`."""

    observations: Any
    actions: Any
    rewards: Any
    terminated: Any
    lengths: Any
    observation_labels: Any
    action_labels: Any
    reward_values: Any
    ids: Any
    distribution: str

    def end_to_end(self) -> tuple[Columns, np.ndarray, np.ndarray, Spaces]:
        """The checked columns, each episode's actions and ending, and their spaces."""
        observations, lengths, measured = self.observations, self.lengths, self._measured()
        blank = np.nan if measured else -1
        if self.actions is None and self.rewards is None:
            observations, lengths = _split_column(observations, lengths, blank)
        seen = _runs("observations", observations, blank)
        counts, entries = seen.counts, len(seen.values)
        if self.ids is not None:
            _per_episode("ids", self.ids, len(counts))
        if lengths is not None:
            given = np.asarray(lengths)
            if given.shape != counts.shape or given.dtype.kind not in "iu":
                raise ValueError(
                    f"lengths must be {len(counts)} whole numbers, one for each episode"
                )
            self._refuse(given > counts, ": lengths gives more observations than there are")
            counts = given.astype(np.int64)
        self._refuse(counts < 1, " has no observation; use -1 for one that was not observed")
        seen, steps = seen.cut(counts), counts - 1

        taken = _Runs(np.zeros(steps.sum(), np.int32), steps)
        if self.actions is not None:
            taken = self._matching("actions", -1, steps, lengths is not None)
            if lengths is None and taken.values.size and taken.values.min() < 0:
                # Trailing steps that are blank in both action and observation are padding.
                later = np.delete(seen.values, offsets(counts))
                used = (taken.values != -1) | (~np.isnan(later) if measured else later != -1)
                owner, reached = np.arange(len(steps)).repeat(steps), positions_within(steps) + 1
                steps = np.zeros_like(steps)
                np.maximum.at(steps, owner[used], reached[used])
                seen, taken = seen.cut(steps + 1), taken.cut(steps)

        readings = None
        labels: Labels = ()
        if measured:
            kind, readings = kind_named(self.distribution), seen.values.astype(float)[:, None]
            wrong = ~kind.supports(seen.values) & ~np.isnan(seen.values)
            self._refuse_entry(seen, wrong, f"the reading {{}} is not {kind.support}")
            rows = -np.isnan(readings).astype(np.int32)
        else:
            rows, labels = self._indices("observation", seen, -1, self.observation_labels)
        moves, actions = self._indices("action", taken, 0, self.action_labels)
        paid = values = None
        if self.rewards is not None:
            runs = self._matching(
                "rewards", np.nan, steps, lengths is not None or entries > len(rows)
            )
            paid, values = runs.values.astype(float), self._reward_values(runs)
        elif self.reward_values is not None:
            raise ValueError("reward_values needs rewards")
        endings = self._endings(len(steps))
        spaces = Spaces(labels, actions, values, bool((endings == TERMINATED).any()), measured)
        columns = Columns(rows, moves, paid, measurements=readings)
        return columns, steps.astype(np.int32), endings, spaces

    def padded(self) -> tuple[Columns, Any, Any, Spaces]:
        """The same for traced arrays, of which only the shapes can be checked. Labels that are left
        out are `range(0)`: plain indices, as many as the model has."""
        seen, measured = jnp.asarray(self.observations), self._measured()
        if seen.ndim != 2 or 0 in seen.shape:
            raise ValueError(f"traced observations must be [N, L + 1], not {list(seen.shape)}")
        if not (measured or jnp.issubdtype(seen.dtype, jnp.integer) or seen.dtype == bool):
            raise ValueError("traced observations must be integers, or else pass distribution=")
        if (self.rewards is None) != (self.reward_values is None):
            raise ValueError("traced rewards need reward_values, and reward_values needs rewards")
        count, width = len(seen), seen.shape[1] - 1

        def shaped(name: str, default: Any, *shape: int) -> Any:
            given = getattr(self, name)
            table = jnp.full(shape, default) if given is None else jnp.asarray(given)
            if table.shape != shape:
                raise ValueError(f"{name} has shape {list(table.shape)}, not {list(shape)}")
            return table

        taken, step = shaped("actions", 0, count, width), jnp.arange(width + 1)[None]
        reached = jnp.where(taken >= 0, step[:, 1:], 0).max(1, initial=0)
        steps = reached if self.lengths is None else shaped("lengths", 0, count) - 1
        inside, readings = step <= steps[:, None], None
        if measured:
            readings = jnp.where(inside, seen, jnp.nan)[..., None]
            seen = -jnp.isnan(readings).astype(jnp.int32)
        else:
            seen = jnp.where(inside, seen.astype(jnp.int32), -1)
        paid = jnp.where(inside[:, 1:], shaped("rewards", 0.0, count, width) * 1.0, 0)
        taken = jnp.where(inside[:, 1:], taken.astype(jnp.int32), -1)
        labels = self.observation_labels, self.action_labels
        spaces = Spaces(
            range(0) if labels[0] is None else as_labels("observation_labels", labels[0]),
            range(self.actions is None) if labels[1] is None else as_labels("actions", labels[1]),
            None if self.rewards is None else as_reward_values(self.reward_values),
            self.terminated is not None,
            measured,
        )
        columns = Columns(seen, taken, None if self.rewards is None else paid, None, readings)
        endings = shaped("terminated", UNSEEN, count).astype(jnp.int8)
        return columns, steps.astype(jnp.int32), endings, spaces

    def _measured(self) -> Any:
        if self.distribution == "categorical":
            return None
        return (("observation", Measured(kind_named(self.distribution).distribution)),)

    def _name(self, episode: Any) -> str:
        name = int(episode) if self.ids is None else as_label(list(self.ids)[episode])
        return f"episode {name!r}"

    def _refuse(self, wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            raise ValueError(self._name(wrong.argmax()) + message)

    def _refuse_entry(self, runs: _Runs, wrong: np.ndarray, message: str) -> None:
        """Raise `message`, with the value put in, at the first entry that is `wrong`."""
        if wrong.any():
            entry = int(wrong.argmax())
            episode = int(np.searchsorted(runs.counts.cumsum(), entry, side="right"))
            step = entry - offsets(runs.counts)[episode]
            said = message.replace("{}", str(runs.values[entry]), 1)
            raise ValueError(f"{self._name(episode)}, step {step}: {said}")

    def _matching(self, name: str, blank: float, steps: np.ndarray, padded: bool) -> _Runs:
        """One entry for every action."""
        runs = _runs(name, getattr(self, name), blank)
        counts = runs.counts
        if len(counts) != len(steps):
            raise ValueError(
                f"observations has {len(steps)} episodes, but {name} has {len(counts)}"
            )
        wrong = counts < steps if padded else counts != steps
        needed, given = steps[wrong.argmax()], counts[wrong.argmax()]
        self._refuse(
            wrong,
            f" has {needed + 1} observations, so it needs {needed} {name}, not {given} (if nothing "
            "is seen before the first action, start the observations with -1)",
        )
        return runs.cut(steps)

    def _indices(self, what: str, runs: _Runs, least: int, labels: Any) -> tuple[Any, Labels]:
        values, hint = runs.values, "; readings take distribution=" * (what == "observation")
        if values.dtype.kind == "f":
            fraction = values != np.floor(values)
            self._refuse_entry(runs, fraction, f"{what} {{}} is not a whole number{hint}")
        known = None if labels is None else as_labels(f"{what}_labels", labels)
        limit = MAX_SYMBOLS if known is None else len(known)
        outside = (values < least) | (values >= limit)
        self._refuse_entry(runs, outside, f"{what} {{}} is out of range ({least} to {limit - 1:,})")
        indices = values.astype(np.int32)
        return indices, known or range(int(indices.max(initial=0)) + 1)

    def _reward_values(self, runs: _Runs) -> tuple[float, ...]:
        paid = runs.values.astype(np.result_type(runs.values, np.int8))
        observed, declared = ~np.isnan(paid), self.reward_values
        self._refuse_entry(runs, np.isinf(paid), "the reward is infinite")
        if declared is None and not observed.any():
            raise ValueError("rewards holds no reward; leave it out, or pass reward_values")
        values = as_reward_values(paid[observed] if declared is None else declared)
        undeclared = observed & ~nearest_reward(paid, values)[1]
        self._refuse_entry(runs, undeclared, f"reward {{}} is not among {show(values)}")
        return values

    def _endings(self, count: int) -> np.ndarray:
        """`[N]` endings from a user's flags. A masked flag is not known."""
        if self.terminated is None:
            return np.full(count, UNSEEN, np.int8)
        _per_episode("terminated", self.terminated, count)
        if any(np.ndim(flag) for flag in self.terminated):
            raise ValueError(
                "terminated takes one flag for each episode; pass only each one's last"
            )
        flags, unknown = np.asarray(self.terminated), np.ma.getmaskarray(self.terminated)
        self._refuse(~np.isin(flags, (0, 1)) & ~unknown, ": terminated must be True or False")
        return np.where(unknown, UNSEEN, flags == 1).astype(np.int8)


def _per_episode(name: str, values: Any, count: int) -> None:
    listed = hasattr(values, "__len__") and not np.isscalar(values)
    if not listed or getattr(values, "ndim", 1) != 1 or len(values) != count:
        raise ValueError(f"{name} must have one entry for each of the {count} episodes")


def _split_column(observations: Any, lengths: Any, blank: float) -> tuple[Any, Any]:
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
    return np.split(_numbers("observations", observations, blank)[:, 0], counts.cumsum()[:-1]), None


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
