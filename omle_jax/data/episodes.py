"""Episodes of actions and observations."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int, UInt8

from omle_jax.base.arrays import AnyArray, replaced, take
from omle_jax.base.display import Summarised
from omle_jax.data.flat import PADDING, TERMINATED, UNSEEN, WENT_ON, Flat
from omle_jax.data.pooling import pooled, reindexed
from omle_jax.data.row_index import RowIndex
from omle_jax.data.sequences import as_endings, from_indices, per_episode
from omle_jax.model.spaces import Spaces, as_label, show

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["TERMINATED", "UNSEEN", "WENT_ON", "Episodes", "check_episodes", "reindexed"]

# Padded arrays are kept while they are small, or hold at most this many cells for each step.
_SMALL, _CELLS_PER_STEP = 2**20, 4


class Padded(NamedTuple):
    """The arrays of `Episodes` that have a row for each episode and a column for each step."""

    observations: AnyArray
    actions: AnyArray
    rewards: AnyArray | None


class Episodes(Summarised, eqx.Module):
    """N episodes o₀, a₀, o₁, a₁, ..., of which the longest has L actions.

    Make them with `Episodes.from_sequences`, `read_episodes` or `simulate`. They have a length,
    are sliced with `[]` and are joined with `+` or `Episodes.join`. Episodes of very unequal
    lengths are held end to end, and their padded arrays are made only when asked for.

    Attributes:
        observations: `[N, L + 1]` indices into `spaces.observations`; -1 where not observed. With
            channels it is `[N, L + 1, C]`, each channel's indices into its own labels.
        actions: `[N, L]` indices into `spaces.actions`; -1 past the end.
        steps: `[N]`, the number of actions in each episode.
        endings: `[N]`; 1 if the episode terminated, 0 if it would have gone on, -1 if not known.
        spaces: The labels, and the reward values if rewards are symbols.
        rewards: `[N, L]`, each action's reward (NaN if not observed, 0 past the end), or None.
        encoded_ids: The text of `ids`, as bytes so that it can pass through `jit`.
        index: What the log that they were read from called their rows.
        width: L.
    """

    stored: Padded | Flat
    steps: Int[AnyArray, " N"]
    endings: Int[AnyArray, " N"]
    spaces: Spaces = eqx.field(static=True)
    encoded_ids: UInt8[AnyArray, "N width"] | None
    index: RowIndex
    flat_width: int | None = eqx.field(static=True)

    def __init__(
        self,
        observations: Any,
        actions: Any,
        steps: Any,
        endings: Any,
        spaces: Spaces,
        rewards: Any = None,
        encoded_ids: Any = None,
    ) -> None:
        self.stored = Padded(observations, actions, rewards)
        self.steps, self.endings, self.spaces = steps, endings, spaces
        self.encoded_ids, self.index, self.flat_width = encoded_ids, RowIndex(), None

    @classmethod
    def from_flat(
        cls,
        flat: Flat,
        endings: np.ndarray,
        spaces: Spaces,
        encoded_ids: np.ndarray | None = None,
        index: RowIndex | None = None,
    ) -> "Episodes":
        """The inverse of `flat`, unchecked. They are padded unless that would waste memory."""
        count, width = len(flat.steps), int(flat.steps.max(initial=0))
        bare = cls(None, None, flat.steps, endings, spaces, None, encoded_ids)
        bare = replaced(bare, index=index or RowIndex())
        if count * width > max(_SMALL, _CELLS_PER_STEP * (len(flat.actions) + count)):
            return replaced(bare, stored=flat, flat_width=width)
        return replaced(bare, stored=Padded(*(flat.padded(name, width) for name in PADDING)))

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
    ) -> "Episodes":
        """Make episodes from indices, as ragged lists or 2-D arrays.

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
        """
        flat, spaces = from_indices(
            observations,
            actions,
            rewards,
            lengths,
            observation_labels,
            action_labels,
            reward_values,
        )
        endings = as_endings(terminated, flat.steps)
        spaces = dataclasses.replace(spaces, ends=bool((endings == TERMINATED).any()))
        names = None if ids is None else encode_ids(per_episode("ids", ids, len(endings)))
        return cls.from_flat(flat, endings, spaces, names)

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
        endings = np.concatenate([part.endings for part in parts])
        index = RowIndex.join([part.index for part in parts])
        first, *rest = parts
        # A learner joins episodes of one kind every round.
        if not first.ragged and all(_alike(first, part) for part in rest):
            stored, steps = jax.tree.map(
                lambda *arrays: np.concatenate(arrays), *((one.stored, one.steps) for one in parts)
            )
            return replaced(
                first, stored=stored, steps=steps, endings=endings, encoded_ids=ids, index=index
            )
        flat, spaces = pooled([part.flat() for part in parts], [part.spaces for part in parts])
        return Episodes.from_flat(flat, endings, spaces, ids, index)

    @property
    def observations(self) -> Any:
        """`[N, L + 1]` indices, with one more axis for channels; -1 where not observed."""
        return _padded(self, "observations")

    @property
    def actions(self) -> Any:
        """`[N, L]` indices; -1 past the end."""
        return _padded(self, "actions")

    @property
    def rewards(self) -> Any:
        """`[N, L]`, each action's reward, or None."""
        return _padded(self, "rewards")

    @property
    def width(self) -> int:
        """L, the number of actions that the padded arrays have room for."""
        return self.actions.shape[-1] if self.flat_width is None else self.flat_width

    @property
    def ragged(self) -> bool:
        """Whether the episodes are held end to end, since padding them would waste memory."""
        return isinstance(self.stored, Flat)

    @property
    def terminated(self) -> np.ndarray:
        """`[N]`, whether each episode reached an end before the horizon."""
        return self.endings == TERMINATED

    @property
    def in_episode(self) -> np.ndarray:
        """`[N, L]`, true for the actions that were taken and false for padding."""
        return np.arange(self.width) < self.steps[:, None]

    @property
    def observed(self) -> int:
        """The number of steps with an observation, in at least one channel if there are several."""
        seen = self.flat().rows() >= 0
        return int((seen.any(1) if seen.ndim == 2 else seen).sum())

    @property
    def ids(self) -> list[Any]:
        """Each episode's name: the user's own, or its position."""
        if self.encoded_ids is None:
            return list(range(len(self)))
        rows = np.asarray(self.encoded_ids)
        return [as_label(json.loads(row.tobytes().rstrip(b"\0"))) for row in rows]

    def flat(self) -> Flat:
        """The episodes laid end to end, with no padding. Padded ones must not be traced."""
        if isinstance(self.stored, Flat):
            return self.stored
        seen, inside = np.asarray(self.observations), np.asarray(self.in_episode)
        paid = None if self.rewards is None else np.asarray(self.rewards)[inside]
        taken = np.asarray(self.actions)[inside]
        return Flat(seen[:, 0], seen[:, 1:][inside], taken, paid, np.asarray(self.steps))

    def trimmed(self) -> "Episodes":
        """Without the padding that no episode reaches."""
        longest = int(self.steps.max(initial=0))
        if isinstance(self.stored, Flat) or longest == self.width:
            return self
        seen, taken, paid = self.stored
        paid = None if paid is None else paid[:, :longest].copy()
        cut = Padded(seen[:, : longest + 1].copy(), taken[:, :longest].copy(), paid)
        return replaced(self, stored=cut)

    def to_dataframe(self) -> "pd.DataFrame":
        """One row per step, in the user's labels. A row's observation follows its action."""
        from omle_jax.data.frames import episodes_frame

        return episodes_frame(self.flat(), np.asarray(self.endings), self.spaces, self.ids)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> "Episodes":
        if isinstance(index, tuple):
            raise ValueError("episodes take one index, which picks episodes, not steps")
        rows = index if isinstance(index, slice) else np.atleast_1d(np.arange(len(self))[index])
        endings, ids = take((self.endings, self.encoded_ids), rows)
        named = self.index.take(self.steps, rows)
        if isinstance(self.stored, Flat):
            return Episodes.from_flat(self.stored.take(rows), endings, self.spaces, ids, named)
        stored, steps = take((self.stored, self.steps), rows)
        return replaced(
            self, stored=stored, steps=steps, endings=endings, encoded_ids=ids, index=named
        )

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
            "rewards": self.spaces.rewards and show(self.spaces.rewards),
        }


def _padded(data: Episodes, name: str) -> Any:
    stored = data.stored
    return stored.padded(name, data.width) if isinstance(stored, Flat) else getattr(stored, name)


def _alike(one: Episodes, other: Episodes) -> bool:
    """Whether the arrays of `other` can be put below the padded ones of `one` as they are."""
    shaped = not other.ragged and one.width == other.width
    return (
        shaped and one.spaces == other.spaces and (one.rewards is None) == (other.rewards is None)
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
