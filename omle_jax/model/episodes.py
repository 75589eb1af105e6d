"""Episodes of actions and observations."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int, UInt8

from omle_jax.base.arrays import replaced
from omle_jax.base.display import Summarised
from omle_jax.model.sequences import entry_count, index_arrays, reward_array
from omle_jax.model.spaces import Labels, Spaces, as_label, as_reward_values, positions, show

if TYPE_CHECKING:
    import pandas as pd

# What `endings` holds. An ending on the horizon's last step is unseen, or a stationary model
# would learn a false hazard from environments that always end there.
TERMINATED, WENT_ON, UNSEEN = 1, 0, -1


class Episodes(Summarised, eqx.Module):
    """N episodes o₀, a₀, o₁, a₁, ..., padded to the longest, which has L actions.

    Make them with `Episodes.from_sequences`, `read_episodes` or `simulate`. They have a length,
    are sliced with `[]` and are joined with `+` or `Episodes.join`.

    Attributes:
        observations: `[N, L + 1]` indices into `spaces.observations`; -1 where not observed.
        actions: `[N, L]` indices into `spaces.actions`; -1 past the end.
        steps: `[N]`, the number of actions in each episode.
        endings: `[N]`; 1 if the episode terminated, 0 if it would have gone on, -1 if not known.
        spaces: The labels, and the reward values if rewards are symbols.
        rewards: `[N, L]`, each action's reward (NaN if not observed, 0 past the end), or None.
        encoded_ids: The text of `ids`, as bytes so that it can pass through `jit`.
    """

    observations: Int[np.ndarray, "N L+1"]
    actions: Int[np.ndarray, "N L"]
    steps: Int[np.ndarray, " N"]
    endings: Int[np.ndarray, " N"]
    spaces: Spaces = eqx.field(static=True)
    rewards: Float[np.ndarray, "N L"] | None = None
    encoded_ids: UInt8[np.ndarray, "N width"] | None = None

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
            observations: One sequence per episode; -1 means not observed.
            actions: One sequence per episode, one shorter than its observations. None for an HMM.
            rewards: One reward per action; NaN means not observed. They become symbols.
            terminated: `[N]`, whether each episode reached an end rather than being cut short.
            lengths: `[N]`, the number of observations in each row of padded arrays.
            observation_labels: The labels that the indices stand for, or their number. Left out,
                the largest index sets the number.
            action_labels: The same for actions. It may hold actions that were never taken.
            reward_values: The rewards that can occur. Left out, those that did.
            ids: `[N]` names for the episodes, numbers or text.
        """
        seen, taken, steps, spaces = index_arrays(
            observations, actions, lengths, observation_labels, action_labels
        )
        endings = np.full(len(steps), UNSEEN, np.int8)
        if terminated is not None:
            flags = _per_episode("terminated", np.asarray(terminated), steps)
            unclear = ~np.isin(flags, (0, 1))
            if unclear.any():
                raise ValueError(f"episode {unclear.argmax()}: terminated must be True or False")
            endings = flags.astype(np.int8)
            if ((endings == TERMINATED) & (steps == 0)).any():
                episode = int(np.argmax((endings == TERMINATED) & (steps == 0)))
                raise ValueError(f"episode {episode} is terminated before its first action")
        paid, values = None, None
        if rewards is not None:
            padded = lengths is not None or entry_count(observations) > (steps + 1).sum()
            paid, values = reward_array(rewards, steps, padded, reward_values)
        elif reward_values is not None:
            raise ValueError("reward_values needs rewards")
        spaces = dataclasses.replace(spaces, rewards=values, ends=bool((endings > 0).any()))
        names = None if ids is None else _encoded(_per_episode("ids", ids, steps))
        return cls(seen, taken, steps, endings, spaces, paid, names)

    @staticmethod
    def join(parts: Sequence["Episodes"]) -> "Episodes":
        """All the episodes of `parts`, in order. Labels are matched by value and pooled."""
        parts = list(parts)
        if not parts:
            raise ValueError("there are no episodes to join")
        for part in parts:
            if not isinstance(part, Episodes):
                raise ValueError(f"only Episodes can be joined, not a {type(part).__name__}")
        if len({part.spaces.rewards is None for part in parts}) > 1:
            raise ValueError("cannot join episodes whose rewards are symbols with others")
        values = [value for part in parts for value in part.spaces.rewards or ()]
        spaces = Spaces(
            _pooled([part.spaces.observations for part in parts]),
            _pooled([part.spaces.actions for part in parts]),
            as_reward_values(values) if values else None,
            any(part.spaces.ends for part in parts),
        )

        def column(name: str, fill: float = 0) -> Any:
            arrays = [getattr(part, name) for part in parts]
            if all(array is None for array in arrays):
                return None
            if name in ("observations", "actions"):
                arrays = [
                    reindexed(array, getattr(part.spaces, name), getattr(spaces, name))
                    for array, part in zip(arrays, parts, strict=True)
                ]
            arrays = [
                np.where(part.in_episode, np.nan, 0) if array is None else array
                for array, part in zip(arrays, parts, strict=True)
            ]
            width = max(array.shape[1] for array in arrays)
            return np.concatenate(
                [np.pad(a, ((0, 0), (0, width - a.shape[1])), constant_values=fill) for a in arrays]
            )

        named = all(part.encoded_ids is not None for part in parts)
        return Episodes(
            column("observations", -1),
            column("actions", -1),
            np.concatenate([part.steps for part in parts]),
            np.concatenate([part.endings for part in parts]),
            spaces,
            column("rewards"),
            column("encoded_ids") if named else None,
        )

    @property
    def terminated(self) -> np.ndarray:
        """`[N]`, whether each episode reached an end before the horizon."""
        return self.endings == TERMINATED

    @property
    def in_episode(self) -> np.ndarray:
        """`[N, L]`, true for the actions that were taken and false for padding."""
        return np.arange(self.actions.shape[1]) < self.steps[:, None]

    @property
    def ids(self) -> list[Any]:
        """Each episode's name: the user's own, or its position."""
        if self.encoded_ids is None:
            return list(range(len(self)))
        rows = np.asarray(self.encoded_ids)
        return [as_label(json.loads(row.tobytes().rstrip(b"\0"))) for row in rows]

    def to_dataframe(self) -> "pd.DataFrame":
        """One row per step, in the user's labels. A row's observation follows its action."""
        from omle_jax.model.frames import episodes_frame

        return episodes_frame(self)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> "Episodes":
        if isinstance(index, tuple):
            raise ValueError("episodes take one index, which picks episodes, not steps")
        rows = index if isinstance(index, slice) else np.atleast_1d(np.arange(len(self))[index])
        names = ("observations", "actions", "steps", "endings", "rewards", "encoded_ids")
        present = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return replaced(self, **{name: array[rows] for name, array in present.items()})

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


def check_episodes(data: Any) -> None:
    """Refuse anything but at least one episode."""
    if not isinstance(data, Episodes):
        raise ValueError(
            f"expected Episodes, not a {type(data).__name__}; make them with "
            "Episodes.from_sequences, read_episodes or simulate"
        )
    if len(data) == 0:
        raise ValueError("there are no episodes")


def reindexed(indices: np.ndarray, source: Labels, target: Labels) -> np.ndarray:
    """Indices into `source` as indices into `target`. -1 stays -1."""
    if source == target:
        return indices
    return np.append(positions(source, target), -1).astype(np.int32)[indices]


def _pooled(label_sets: list[Labels]) -> Labels:
    pool = max(label_sets, key=lambda labels: (not isinstance(labels, range), len(labels)))
    for labels in label_sets:
        missing = [labels[i] for i in np.flatnonzero(positions(labels, pool) < 0).tolist()]
        if missing and isinstance(labels, range):
            raise ValueError(
                f"cannot join {len(labels)} plain indices with the labels {show(pool)}"
            )
        pool = (*pool, *missing) if missing else pool
    return pool


def _per_episode(name: str, values: Any, steps: np.ndarray) -> Any:
    listed = hasattr(values, "__len__") and not np.isscalar(values)
    if not listed or getattr(values, "ndim", 1) != 1 or len(values) != len(steps):
        raise ValueError(f"{name} must have one entry for each of the {len(steps)} episodes")
    return values


def _encoded(ids: Any) -> np.ndarray:
    texts = np.array([json.dumps(as_label(name), default=str).encode() for name in ids])
    return texts.view(np.uint8).reshape(len(texts), -1)
