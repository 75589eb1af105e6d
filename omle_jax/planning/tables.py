"""The two ways in which a `Step` holds its tables, of which the first may be sparse."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from omle_jax.planning.steps import IMPOSSIBLE, SPARSE_FROM, Branches, Step


class _ByArrival(Step):
    """What is seen does not depend on the state left, so moving and seeing stay two factors."""

    def __init__(
        self, moves: list[Any], emission: np.ndarray, reward: np.ndarray, discount: float
    ) -> None:
        super().__init__(moves, emission.shape[-1], reward, discount)
        by_sight = np.ascontiguousarray(emission[:, 0].transpose(0, 2, 1))
        self._sights = np.broadcast_to(by_sight, (self.actions, self.seen, self.states))

    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Branches:
        arrivals, sights = self.arrivals(beliefs), self._sights
        states: Any = slice(None)
        if self.states >= SPARSE_FROM:
            reached = arrivals.any((0, 1)) if taken is None else arrivals[taken].any(0)
            states = np.flatnonzero(reached)
            arrivals, sights = arrivals[..., states], sights[..., states]
        arrivals, sights = np.ascontiguousarray(arrivals), np.ascontiguousarray(sights)
        chance = (sights @ arrivals.transpose(1, 2, 0)).transpose(2, 0, 1)
        parent, action, seen = _possible(chance, taken)
        chance = chance[parent, action, seen]
        after = arrivals[parent, action]
        after *= sights[action, seen]
        after /= chance[:, None]
        return Branches(parent, action, seen, chance, after, states)

    def later(self, links: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
        from scipy.sparse import coo_array, csr_array

        order = np.argsort(links[:, 0], kind="stable")
        actions, successors = links[order, :1], links[order, 1:-1]
        # Sights that lead a node to the same successor are summed into one edge.
        pairs = np.arange(len(links))[:, None] * count + successors
        edges, edge = np.unique(pairs.ravel(), return_inverse=True)
        sight = (actions * self.seen + np.arange(self.seen)).ravel()
        shape = len(edges), self.actions * self.seen
        chosen = csr_array((np.full(len(edge), self.discount), (edge, sight)), shape)
        chance = (chosen @ self._sparse_sights).tocoo()
        ends = (np.stack(np.divmod(edges, count)) * self.states).astype(np.int32)
        index = tuple(end[chance.row] + chance.col.astype(np.int32) for end in ends)
        seeing = coo_array((chance.data, index), (len(links) * self.states, count * self.states))
        cuts = np.searchsorted(actions[:, 0], np.arange(self.actions + 1))
        groups = [(self._moves[a], slice(*cuts[a : a + 2])) for a in np.unique(actions)]

        def later(values: np.ndarray) -> np.ndarray:
            arrived = (seeing @ values.ravel()).reshape(len(links), self.states)
            added = np.empty_like(arrived)
            for moves, rows in groups:
                added[order[rows]] = (moves @ arrived[rows].T).T
            return added

        return later

    @cached_property
    def _sparse_sights(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array(self._sights.reshape(-1, self.states))

    def _expected(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        arrived = np.einsum("nys,nys->ns", self._sights[actions], ahead)
        for action, moves in enumerate(self._moves):
            rows = actions == action
            if rows.any():
                arrived[rows] = (moves @ arrived[rows].T).T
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
        self, moves: list[Any], emission: np.ndarray, reward: np.ndarray, discount: float
    ) -> None:
        super().__init__(moves, emission.shape[-1], reward, discount)
        transition = np.stack(moves)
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


def make_step(
    discount: float, transition: np.ndarray, emission: np.ndarray, reward: np.ndarray
) -> Step:
    """A step from one step of `Dynamics`. The rows of `transition` are made to sum to 1."""
    by_move = emission.shape[1] > 1
    moves = [table.astype(np.float64) for table in transition] if by_move else _compact(transition)
    moves = [table * (1 / table.sum(1))[:, None] for table in moves]
    if not isinstance(moves[0], np.ndarray):
        moves = [table.tocsr() for table in moves]
    return (_ByMove if by_move else _ByArrival)(moves, emission, reward, discount)


def _possible(chance: np.ndarray, taken: np.ndarray | None) -> tuple[Any, Any, Any]:
    possible = chance > IMPOSSIBLE
    parent, action, seen = np.nonzero(possible if taken is None else possible & taken[..., None])
    return parent, action, seen


def is_sparse(transition: Any) -> bool:
    """Whether products with these transitions are faster in sparse form."""
    table = np.asarray(transition)
    return table.shape[-1] >= SPARSE_FROM and int(np.count_nonzero(table)) <= table.size / 32


def _compact(transition: np.ndarray) -> list[Any]:
    """Each action's table in float64, and in sparse form where products are then faster."""
    if not is_sparse(transition):
        return list(transition.astype(np.float64))
    from scipy.sparse import csr_array

    return [csr_array(table).astype(np.float64) for table in transition]
