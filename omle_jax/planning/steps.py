"""One step of a model as two linear maps: beliefs go forward through it, and values come back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

# Below this, dividing by a branch's probability could overflow; it adds nothing to any value.
IMPOSSIBLE = 1e-200
# Batches are cut so that their temporaries hold about this many numbers, and so stay in the cache.
BLOCK = 1 << 17
# From this many states, tables may be sparse, and beliefs that are branch this many at a time, over
# only the states that they can reach.
SPARSE_FROM, SPARSE_BLOCK = 128, 8


class Branches(NamedTuple):
    """The M possible outcomes of acting in a batch of beliefs.

    `beliefs` has a column for each of `states`, and is 0 in every other state.
    """

    parent: np.ndarray
    action: np.ndarray
    seen: np.ndarray
    chance: np.ndarray
    beliefs: np.ndarray
    states: Any = slice(None)

    def widened(self, rows: Any, count: int) -> np.ndarray:
        """Some of the beliefs, over all `count` states."""
        chosen = self.beliefs[rows]
        if isinstance(self.states, slice):
            return chosen
        beliefs = np.zeros((len(chosen), count))
        beliefs[:, self.states] = chosen
        return beliefs


class Step(ABC):
    """One step with S states, A actions and Y things to see. `reward` is `[A, S]`."""

    def __init__(self, moves: list[Any], seen: int, reward: np.ndarray, discount: float) -> None:
        self.reward, self.discount, self.seen = reward, discount, seen
        self.actions, self.states = reward.shape
        self._moves = moves

    @cached_property
    def surprises(self) -> Branches:
        """The outcomes of a uniform belief, which stand in for those that a belief rules out."""
        return self.branches(np.full((1, self.states), 1 / self.states))

    @abstractmethod
    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Branches:
        """Every outcome of `beliefs` `[B, S]`, under the actions that `taken` `[B, A]` marks."""

    def outcomes(
        self, beliefs: np.ndarray, taken: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Branches]]:
        """`branches` in bounded memory: blocks of rows of `beliefs`, each with its outcomes."""
        order, cuts = np.arange(len(beliefs)), self.blocks(len(beliefs))
        if self.states >= SPARSE_FROM and np.count_nonzero(beliefs) < beliefs.size / 4:
            order = np.argsort(beliefs.argmax(1), kind="stable")
            cuts = (slice(at, at + SPARSE_BLOCK) for at in range(0, len(order), SPARSE_BLOCK))
        for cut in cuts:
            rows = order[cut]
            yield rows, self.branches(beliefs[rows], None if taken is None else taken[rows])

    def later(self, links: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
        """The map from the values of `count` nodes to what they add to the nodes `links`.

        It is `back_up` without the reward, for when the same links are used many times.
        """
        actions, successors = links[:, 0], links[:, 1:-1]
        return lambda values: self.discount * self._expected(actions, values[successors])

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

    def possible_moves(self) -> float:
        """At most how many combinations of state, action, sight and arrival can occur."""
        return self.seen * sum(float((moves != 0).sum()) for moves in self._moves)

    def arrivals(self, beliefs: np.ndarray) -> np.ndarray:
        """`[B, A, S]`: where each action leads, before anything is seen."""
        return (self._forward @ beliefs.T).T.reshape(len(beliefs), self.actions, self.states)

    @cached_property
    def _forward(self) -> Any:
        if isinstance(self._moves[0], np.ndarray):
            return np.concatenate([table.T for table in self._moves])
        from scipy.sparse import vstack

        return vstack([table.T for table in self._moves], "csr")

    def action_values(self, beliefs: np.ndarray, out: Branches, ahead: np.ndarray) -> np.ndarray:
        """`[B, A]`, from the value `ahead` `[M]` of each of the beliefs' branches."""
        slots = out.parent * self.actions + out.action
        later = np.bincount(slots, out.chance * ahead, len(beliefs) * self.actions)
        return beliefs @ self.reward.T + self.discount * later.reshape(-1, self.actions)

    def blocks(self, count: int) -> Iterator[slice]:
        """Cuts of a batch of beliefs, each small enough to hold all its branches at once."""
        return blocks(count, self.actions * self.seen * self.states)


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
