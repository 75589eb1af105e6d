"""One step of a model as two linear maps: beliefs go forward through it, and values come back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.arrays import at_step
from omle_jax.model.dynamics import Dynamics

# Below this, dividing by a branch's probability could overflow; it adds nothing to any value.
IMPOSSIBLE = 1e-200
# Batches are cut so that their temporaries hold about this many numbers, and so stay in the cache.
BLOCK = 1 << 17


class Branches(NamedTuple):
    """The M possible outcomes of acting in a batch of beliefs; `beliefs` is `[M, S]`."""

    parent: np.ndarray
    action: np.ndarray
    seen: np.ndarray
    chance: np.ndarray
    beliefs: np.ndarray


class Step(ABC):
    """One step with S states, A actions and Y things to see. `reward` is `[A, S]`."""

    def __init__(
        self, transition: np.ndarray, seen: int, reward: np.ndarray, discount: float
    ) -> None:
        self.reward, self.discount, self.seen = reward, discount, seen
        self.actions, self.states = reward.shape
        self._forward = _compact(transition.transpose(0, 2, 1).reshape(-1, self.states))

    @cached_property
    def surprises(self) -> Branches:
        """The outcomes of a uniform belief, which stand in for those that a belief rules out."""
        return self.branches(np.full((1, self.states), 1 / self.states))

    @abstractmethod
    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Branches:
        """Every outcome of `beliefs` `[B, S]`, under the actions that `taken` `[B, A]` marks."""

    @abstractmethod
    def _expected(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        """`[N, S]`: the mean of `ahead` `[N, Y, S]` after each of N actions."""

    @abstractmethod
    def _best_ahead(self, values: np.ndarray) -> np.ndarray:
        """`[A, S]`: the mean of the best of `values`, chosen knowing the sight and state left."""

    def back_up(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        """The values `[N, S]` of N nodes, from their successors' values `[N, Y, S]`."""
        return self.reward[actions] + self.discount * self._expected(actions, ahead)

    def informed(self, values: np.ndarray) -> np.ndarray:
        """One step of the fast informed bound (Hauskrecht, 2000), from `[A, S]` to `[A, S]`."""
        return self.reward + self.discount * self._best_ahead(values)

    def arrivals(self, beliefs: np.ndarray) -> np.ndarray:
        """`[B, A, S]`: where each action leads, before anything is seen."""
        return (beliefs @ self._forward.T).reshape(len(beliefs), self.actions, self.states)

    def action_values(self, beliefs: np.ndarray, out: Branches, ahead: np.ndarray) -> np.ndarray:
        """`[B, A]`, from the value `ahead` `[M]` of each of the beliefs' branches."""
        slots = out.parent * self.actions + out.action
        later = np.bincount(slots, out.chance * ahead, len(beliefs) * self.actions)
        return beliefs @ self.reward.T + self.discount * later.reshape(-1, self.actions)

    def blocks(self, count: int) -> Iterator[slice]:
        """Cuts of a batch of beliefs, each small enough to hold all its branches at once."""
        return blocks(count, self.actions * self.seen * self.states)


class _ByArrival(Step):
    """What is seen does not depend on the state left, so moving and seeing stay two factors."""

    def __init__(
        self, transition: np.ndarray, emission: np.ndarray, reward: np.ndarray, discount: float
    ) -> None:
        super().__init__(transition, emission.shape[-1], reward, discount)
        self._moves = [_compact(table) for table in transition]
        by_sight = np.ascontiguousarray(emission[:, 0].transpose(0, 2, 1))
        self._sights = np.broadcast_to(by_sight, (self.actions, self.seen, self.states))

    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Branches:
        arrivals = self.arrivals(beliefs)
        chance = (self._sights @ arrivals.transpose(1, 2, 0)).transpose(2, 0, 1)
        parent, action, seen = _possible(chance, taken)
        chance = chance[parent, action, seen]
        after = arrivals[parent, action]
        after *= self._sights[action, seen]
        after /= chance[:, None]
        return Branches(parent, action, seen, chance, after)

    def _expected(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        arrived = np.einsum("nys,nys->ns", self._sights[actions], ahead)
        for action, moves in enumerate(self._moves):
            rows = actions == action
            arrived[rows] = arrived[rows] @ moves.T
        return arrived

    def _best_ahead(self, values: np.ndarray) -> np.ndarray:
        best = np.empty_like(self.reward)
        for action, moves in enumerate(self._moves):
            weighted = self._sights[action].T[:, None] * values.T[:, :, None]
            ahead = moves @ weighted.reshape(self.states, -1)
            best[action] = ahead.reshape(weighted.shape).max(1).sum(1)
        return best


class _ByMove(Step):
    """What is seen depends on the whole move, so one table holds P(sight, arrival | state)."""

    def __init__(
        self, transition: np.ndarray, emission: np.ndarray, reward: np.ndarray, discount: float
    ) -> None:
        super().__init__(transition, emission.shape[-1], reward, discount)
        self._joint = np.ascontiguousarray((transition[..., None] * emission).transpose(1, 0, 3, 2))

    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Branches:
        joint = beliefs @ self._joint.reshape(self.states, -1)
        joint = joint.reshape(len(beliefs), *self._joint.shape[1:])
        chance = joint @ np.ones(self.states)
        index = _possible(chance, taken)
        return Branches(*index, chance[index], joint[index] / chance[index][:, None])

    def _expected(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        by_action = ahead.reshape(len(ahead), -1) @ self._joint.reshape(self.reward.size, -1).T
        return by_action.reshape(-1, self.states, self.actions)[np.arange(len(ahead)), :, actions]

    def _best_ahead(self, values: np.ndarray) -> np.ndarray:
        return (self._joint @ values.T).max(-1).sum(-1).T


def steps_of(process: Dynamics) -> list[Step]:
    """A step for each action of the horizon; a stationary model's are all one object."""
    tables = (process.transition, process.emission, process.reward)
    kind = _ByMove if process.emission.shape[2] > 1 else _ByArrival
    steps: list[Step] = []
    for index in range(max(map(len, tables))):
        transition, emission, reward = (at_step(table, index) for table in tables)
        steps.append(kind(transition, emission, reward, float(process.discount)))
    return steps * (process.horizon // len(steps))


def blocks(count: int, size: int) -> Iterator[slice]:
    """Cuts of `count` rows, each of which needs `size` numbers of working space."""
    # Too few rows waste more on Python than the cache saves, but memory has the last word.
    rows = max(1, BLOCK // size, min(32, 32 * BLOCK // size))
    return (slice(start, start + rows) for start in range(0, count, rows))


def best_match(queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """For each row of `queries`, the index of the row of `vectors` with the largest product."""
    best = np.empty(len(queries), np.intp)
    for rows in blocks(len(queries), len(vectors)):
        best[rows] = (queries[rows].astype(vectors.dtype, copy=False) @ vectors.T).argmax(1)
    return best


def _possible(chance: np.ndarray, taken: np.ndarray | None) -> tuple[Any, Any, Any]:
    possible = chance > IMPOSSIBLE
    parent, action, seen = np.nonzero(possible if taken is None else possible & taken[..., None])
    return parent, action, seen


def _compact(matrix: np.ndarray) -> Any:
    """The matrix in sparse form where products with it are then faster."""
    if matrix.shape[1] < 128 or np.count_nonzero(matrix) > matrix.size / 32:
        return np.ascontiguousarray(matrix)
    from scipy.sparse import csr_array

    return csr_array(matrix)
