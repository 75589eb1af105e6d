"""Episodes laid end to end, so that their size follows their steps and not the longest."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import AnyArray, is_traced, namespace
from omle_jax.base.checks import check_memory

# What an episode's ending holds. An ending on the horizon's last step is unseen, or a stationary
# model would learn a false hazard from environments that always end there.
TERMINATED, WENT_ON, UNSEEN = 1, 0, -1

PADDING = {"observations": -1, "actions": -1, "rewards": 0}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Flat:
    """The T actions of N episodes, and what followed each, one episode after another.

    Attributes:
        first: `[N]`, the observation before each episode's first action; `[N, C]` with channels.
        observations: `[T]`, the observation after each action; `[T, C]` with channels.
        actions: `[T]`.
        rewards: `[T]`, or None.
        steps: `[N]`, the number of actions in each episode. They sum to T.
    """

    first: AnyArray
    observations: AnyArray
    actions: AnyArray
    rewards: AnyArray | None
    steps: AnyArray

    @classmethod
    def of_rows(cls, rows: Any, actions: Any, rewards: Any, steps: Any) -> "Flat":
        """From `rows`, the T + N observations with each episode's first in its place."""
        opening = offsets(steps + 1)
        return cls(rows[opening], np.delete(rows, opening, axis=0), actions, rewards, steps)

    @property
    def starts(self) -> AnyArray:
        """`[N]`, where each episode's actions begin."""
        return offsets(self.steps)

    def rows(self) -> np.ndarray:
        """All T + N observations, with each episode's first in its place."""
        return np.insert(np.asarray(self.observations), self.starts, self.first, axis=0)

    def places(self) -> tuple[AnyArray, AnyArray]:
        """`[T]` twice: each action's episode, and its position there."""
        xp = namespace(self)
        size = {"total_repeat_length": len(self.actions)} if is_traced(self) else {}
        episode = xp.repeat(xp.arange(len(self.steps)), self.steps, **size)
        return episode, xp.arange(len(episode)) - self.starts[episode]

    def take(self, episodes: Any) -> "Flat":
        """Some of the episodes, by their positions."""
        steps = np.asarray(self.steps)
        kept = spans(steps, episodes)
        rewards = None if self.rewards is None else self.rewards[kept]
        return Flat(
            self.first[episodes],
            self.observations[kept],
            self.actions[kept],
            rewards,
            steps[episodes],
        )

    def padded(self, name: str, width: int) -> Any:
        """The observations, actions or rewards with a row for each episode of `width` actions."""
        values, xp = getattr(self, name), namespace(self)
        if values is None:
            return None
        if name in self._kept:
            return self._kept[name]
        lead = int(name == "observations")
        shape = (len(self.steps), lead + width, *values.shape[1:])
        check_memory(f"padding {shape[0]:,} episodes to the longest", 4.0 * np.prod(shape))
        table = xp.full(shape, PADDING[name], values.dtype)
        if is_traced(self):
            episode, step = self.places()
            table = table.at[episode, lead + step].set(values)
            return table.at[:, 0].set(self.first) if lead else table
        if len(values) == shape[0] * width:
            table[:, lead:] = values.reshape(table[:, lead:].shape)
        else:
            table[:, lead:][np.arange(width) < np.asarray(self.steps)[:, None]] = values
        if lead:
            table[:, 0] = self.first
        return self._kept.setdefault(name, table)

    @cached_property
    def _kept(self) -> dict[str, np.ndarray]:
        """The padded arrays made so far: a loop may ask for one once for each episode."""
        return {}


def offsets(counts: Any) -> Any:
    """Where each run begins, when runs of these lengths are laid end to end."""
    return counts.cumsum() - counts


def spans(counts: np.ndarray, chosen: Any) -> np.ndarray:
    """The positions of all entries of the `chosen` runs."""
    lengths = counts[chosen]
    return np.repeat(offsets(counts)[chosen] - offsets(lengths), lengths) + np.arange(lengths.sum())


def positions_within(counts: np.ndarray) -> np.ndarray:
    """Each entry's position in its own run."""
    return np.arange(counts.sum()) - np.repeat(offsets(counts), counts)
