"""Episodes of actions and observations."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt8

from omle_jax.base.arrays import AnyArray, is_traced, replaced, take
from omle_jax.base.display import Summarised
from omle_jax.data.columns import (
    TERMINATED as TERMINATED,
    UNSEEN as UNSEEN,
    WENT_ON as WENT_ON,
    Columns,
    offsets,
    pooled,
    positions_within,
    reindexed as reindexed,
    spans,
)
from omle_jax.data.frames import RowIndex, episodes_frame
from omle_jax.data.sequences import Sequences
from omle_jax.model.spaces import Spaces, as_label, show

if TYPE_CHECKING:
    import pandas as pd

# Padded arrays are kept while they are small, or hold at most this many cells for each step.
_SMALL, _CELLS_PER_STEP = 2**20, 4
_LONGEST_EXCERPT = 2000  # actions, since the host takes one step at a time


def _padded(name: str) -> Any:
    def column(data: "Episodes") -> Any:
        return None if getattr(data.stored, name) is None else getattr(data.padded(), name)

    column.__doc__ = f"The {name}, padded; see `Episodes`."
    return property(column)


class Episodes(Summarised, eqx.Module):
    """N episodes o₀, a₀, o₁, a₁, ..., of which the longest has L actions.

    Make them with `Episodes.from_sequences`, `read_episodes` or `simulate`. They have a length,
    are sliced with `[]`, by a traced index too, and are joined with `+` or `Episodes.join`.
    Episodes of very unequal lengths are held end to end, and are padded only when asked.

    Attributes:
        observations: `[N, L + 1]` indices into `spaces.observations`; -1 where not observed. With
            channels it is `[N, L + 1, C]`, each channel's indices into its own labels. Those of
            a measurement are 0 where it was read.
        actions: `[N, L]` indices into `spaces.actions`; -1 past the end.
        steps: `[N]`, the number of actions in each episode.
        endings: `[N]`; 1 if the episode terminated, 0 if it would have gone on, -1 if not known.
        spaces: The labels, and the reward values if rewards are symbols.
        rewards: `[N, L]`, each action's reward (NaN if not observed, 0 past the end), or None.
        masks: `[N, L, A]`, which actions were allowed at each step (all, past the end), or None.
        measurements: `[N, L + 1, K]`, the readings of `spaces.measured` (NaN if blank), or None.
        covariates: `[N, L + 1, P]`, the values of `spaces.covariates`, or None. Those of step t
            drive the move out of it. A label is held as its index.
        states: `[N, L + 1]`, the hidden path of a simulated model (-1 past the end), or None.
        encoded_ids: The text of `ids`, as bytes so that it can pass through `jit`.
        index: What the log that they were read from called their rows.
        width: L.
    """

    stored: Columns
    steps: Int[AnyArray, " N"]
    endings: Int[AnyArray, " N"]
    spaces: Spaces = eqx.field(static=True)
    encoded_ids: UInt8[AnyArray, "N width"] | None
    index: RowIndex
    flat_width: int | None = eqx.field(static=True)

    observations, actions, rewards = map(_padded, ("observations", "actions", "rewards"))
    masks, measurements = _padded("masks"), _padded("measurements")
    covariates, states = _padded("covariates"), _padded("states")

    def __init__(
        self,
        observations: Any,
        actions: Any,
        steps: Any,
        endings: Any,
        spaces: Spaces,
        rewards: Any = None,
        encoded_ids: Any = None,
        **columns: Any,
    ) -> None:
        self.stored = Columns(observations, actions, rewards, **columns).with_remainders()
        self.steps, self.endings, self.spaces = steps, endings, spaces
        self.encoded_ids, self.index, self.flat_width = encoded_ids, RowIndex(), None

    @classmethod
    def from_rows(
        cls,
        rows: Columns,
        steps: np.ndarray,
        endings: np.ndarray,
        spaces: Spaces,
        encoded_ids: np.ndarray | None = None,
        index: RowIndex | None = None,
    ) -> "Episodes":
        """The inverse of `rows`, unchecked. They are padded unless that would waste memory."""
        rows, count, width = rows.with_remainders(), len(steps), int(steps.max(initial=0))
        bare = cls(None, None, steps, endings, spaces, None, encoded_ids)
        bare = replaced(bare, index=index or RowIndex())
        if count * width > max(_SMALL, _CELLS_PER_STEP * len(rows.observations)):
            return replaced(bare, stored=rows, flat_width=width)
        return replaced(bare, stored=rows.padded(steps, width))

    @classmethod
    def from_sequences(
        cls,
        observations: Any,
        actions: Any = None,
        *,
        rewards: Any = None,
        terminated: Any = None,
        lengths: Any = None,
        observation_labels: Any = None,
        action_labels: Any = None,
        reward_values: Any = None,
        ids: Any = None,
        distribution: str = "categorical",
    ) -> "Episodes":
        """Make episodes from indices, as ragged lists or 2-D arrays.

        The arrays may be traced. They are then not checked, and rewards need `reward_values`.

        Args:
            observations: One sequence per episode; -1 or a mask means not observed.
            actions: One sequence per episode, one shorter than its observations. None for an HMM.
            rewards: One reward per action; NaN means not observed. They become symbols.
            terminated: `[N]`, whether each episode reached an end rather than being cut short.
            lengths: `[N]`, the number of observations in each row of padded arrays, or in each
                episode of one `[n, 1]` column as hmmlearn takes it.
            observation_labels: The labels that the indices stand for, or their number. Left out,
                the largest index sets the number.
            action_labels: The same for actions. It may hold actions that were never taken.
            reward_values: The rewards that can occur. Left out, those that did.
            ids: `[N]` names for the episodes, numbers or text.
            distribution: "gaussian" or "poisson" if the observations are readings, with NaN for
                one that was not observed. They make one channel, named "observation".
        """
        given = Sequences(
            observations, actions, rewards, terminated, lengths, observation_labels, action_labels,
            reward_values, ids, distribution,
        )  # fmt: skip
        traced = is_traced(observations, actions, rewards, terminated, lengths)
        columns, steps, endings, spaces = given.padded() if traced else given.end_to_end()
        names = None if ids is None else encode_ids(ids)
        if traced:
            return replaced(cls(None, None, steps, endings, spaces, None, names), stored=columns)
        return cls.from_rows(columns, steps, endings, spaces, names)

    @staticmethod
    def join(parts: Sequence["Episodes"]) -> "Episodes":
        """All the episodes of `parts`, in order. Labels are matched by value and pooled."""
        parts = list(parts)
        if not parts:
            raise ValueError("there are no episodes to join")
        for part in parts:
            if not isinstance(part, Episodes):
                raise ValueError(f"only Episodes can be joined, not a {type(part).__name__}")
        names, ids = [part.encoded_ids for part in parts if part.encoded_ids is not None], None
        if len(names) == len(parts):
            widest = max(text.shape[1] for text in names)
            ids = np.concatenate([np.pad(t, ((0, 0), (0, widest - t.shape[1]))) for t in names])
        steps = np.concatenate([part.steps for part in parts])
        endings = np.concatenate([part.endings for part in parts])
        index = RowIndex.join([part.index for part in parts])
        first, *rest = parts
        # A learner joins episodes of one kind every round.
        if not first.ragged and all(_alike(first, part) for part in rest):
            stored = jax.tree.map(lambda *own: np.concatenate(own), *(one.stored for one in parts))
            return replaced(
                first, stored=stored, steps=steps, endings=endings, encoded_ids=ids, index=index
            )
        rows, spaces = pooled([part.rows() for part in parts], [part.spaces for part in parts])
        return Episodes.from_rows(rows, steps, endings, spaces, ids, index)

    @property
    def width(self) -> int:
        """L, the number of actions that the padded arrays have room for."""
        return self.stored.actions.shape[-1] if self.flat_width is None else self.flat_width

    @property
    def ragged(self) -> bool:
        """Whether the episodes are held end to end, since padding them would waste memory."""
        return self.flat_width is not None

    @property
    def terminated(self) -> np.ndarray:
        """`[N]`, whether each episode reached an end before the horizon."""
        return self.endings == TERMINATED

    @property
    def in_episode(self) -> np.ndarray:
        """`[N, L]`, true for the actions that were taken and false for padding."""
        return np.arange(self.width)[None] < self.steps[:, None]

    @property
    def observed(self) -> int:
        """The number of steps with an observation, in at least one channel if there are several."""
        seen = self.rows().observations >= 0
        return int((seen.any(1) if seen.ndim == 2 else seen).sum())

    @property
    def ids(self) -> list[Any]:
        """Each episode's name: the user's own, or its position."""
        if self.encoded_ids is None:
            return list(range(len(self)))
        rows = np.asarray(self.encoded_ids)
        return [as_label(json.loads(row.tobytes().rstrip(b"\0"))) for row in rows]

    def name(self, episode: Any) -> str:
        """What a message calls one of them: by the user's own id, or by its position."""
        place = int(episode)
        return f"episode {place if self.encoded_ids is None else self[place].ids[0]!r}"

    def rows(self) -> Columns:
        """The columns end to end, with no padding. Padded ones must not be traced."""
        return self.stored if self.ragged else self.stored.end_to_end(np.asarray(self.steps))

    def padded(self) -> Columns:
        """The columns with a row for each episode."""
        if not self.ragged:
            return self.stored
        kept = {} if is_traced(self) else self.stored.padded_once
        return kept.get(None) or kept.setdefault(None, self.stored.padded(self.steps, self.width))

    def trimmed(self) -> "Episodes":
        """Without the padding that no episode reaches."""
        longest = int(self.steps.max(initial=0))
        if self.ragged or longest == self.width:
            return self
        cut = self.stored.each(lambda values, extra, _: values[:, : longest + extra].copy())
        return replaced(self, stored=cut)

    def to_dataframe(self) -> "pd.DataFrame":
        """One row per step, in the user's labels. A row's observation follows its action."""
        return episodes_frame(self)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> "Episodes":
        if isinstance(index, tuple):
            raise ValueError("episodes take one index, which picks episodes, not steps")
        if is_traced(index) or is_traced(self):
            rows: Any = jnp.atleast_1d(jnp.arange(len(self))[index])
            parts = self.steps, self.endings, self.encoded_ids, None if self.ragged else self.stored
            steps, endings, ids, stored = take(jax.tree.map(jnp.asarray, parts), rows)
            stored = stored or self.stored.padded(self.steps, self.width, rows)
            named = RowIndex()
        else:
            rows = index if isinstance(index, slice) else np.atleast_1d(np.arange(len(self))[index])
            steps, endings, ids = take((self.steps, self.endings, self.encoded_ids), rows)
            named = self.index.take(self.steps, rows)
            if self.ragged:
                kept = [spans(np.asarray(self.steps) + extra, rows) for extra in (0, 1)]
                stored = self.stored.each(lambda values, extra, _: np.asarray(values)[kept[extra]])
                return Episodes.from_rows(stored, steps, endings, self.spaces, ids, named)
            stored = take(self.stored, rows)
        taken = {"stored": stored, "steps": steps, "endings": endings, "encoded_ids": ids}
        return replaced(self, **taken, index=named, flat_width=None)

    def __iter__(self) -> Iterator["Episodes"]:
        return (self[index : index + 1] for index in range(len(self)))

    def __add__(self, other: "Episodes") -> "Episodes":
        return Episodes.join([self, other])

    def _facts(self) -> dict[str, Any]:
        counted = isinstance(self.steps, np.ndarray) and len(self)
        return {
            "episodes": len(self),
            "actions each": " to ".join(map(str, sorted({self.steps.min(), self.steps.max()})))
            if counted
            else None,
            "terminated": int(self.terminated.sum()) if counted and self.spaces.ends else None,
            "actions": show(self.spaces.actions),
            "observations": show(self.spaces.observations),
            "measured": ", ".join(f"{n} ({d})" for n, d in self.spaces.measured.items()) or None,
            "covariates": self.spaces.covariates and show([c.name for c in self.spaces.covariates]),
            "rewards": self.spaces.rewards and show(self.spaces.rewards),
        }


def _alike(one: Episodes, other: Episodes) -> bool:
    """Whether the arrays of `other` can be put below the padded ones of `one` as they are."""
    shaped = not other.ragged and one.width == other.width and one.spaces == other.spaces
    return shaped and len({jax.tree.structure(data.stored) for data in (one, other)}) == 1


def first_rows(data: Episodes) -> np.ndarray:
    """`[N]` or `[N, C]`, each episode's first observation."""
    seen = np.asarray(data.stored.observations)
    return seen[offsets(np.asarray(data.steps) + 1)] if data.ragged else seen[:, 0]


def excerpt(data: Episodes, budget: int) -> Episodes:
    """The starts of evenly spaced episodes, with about `budget` actions when padded."""
    longest = min(_LONGEST_EXCERPT, max(budget // min(len(data), 8), 1))
    length = int(np.clip(np.quantile(data.steps, 0.9), 1, longest))
    data = data[:: -(-len(data) * length // max(budget, length))]
    steps = np.minimum(data.steps, length)
    kept = [positions_within(np.asarray(data.steps) + extra) < length + extra for extra in (0, 1)]
    rows = data.rows().each(lambda values, extra, _: values[kept[extra]])
    return Episodes.from_rows(
        rows, steps, np.where(steps < data.steps, UNSEEN, data.endings), data.spaces
    )


def check_episodes(data: Any) -> None:
    """Refuse anything but at least one episode."""
    if not isinstance(data, Episodes):
        raise ValueError(
            f"expected Episodes, not a {type(data).__name__}; make them with "
            "Episodes.from_sequences, read_episodes or simulate"
        )
    if len(data) == 0:
        raise ValueError("there are no episodes")


def encode_ids(ids: Any) -> np.ndarray:
    """Episodes' names as `Episodes.encoded_ids` holds them."""
    texts = np.array([json.dumps(as_label(name), default=str).encode() for name in ids])
    return texts.view(np.uint8).reshape(len(texts), -1)
