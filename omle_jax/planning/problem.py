"""A model as the host's planner takes it: in float64, with its rewards mapped to [0, 1].

Each step is two linear maps. Beliefs go forward through it, and values come back.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import at_step, replaced
from omle_jax.model.core import joint
from omle_jax.model.dynamics import Dynamics, dynamics
from omle_jax.model.pomdp import POMDP
from omle_jax.planning.numerics import blocks, check_clock

# Below this, dividing by a branch's probability could overflow; it adds nothing to any value.
IMPOSSIBLE = 1e-200
# From this many states, tables may be sparse. Sparse beliefs then branch this many at a time, over
# only the states that they can reach.
SPARSE_FROM, SPARSE_BLOCK = 128, 8
# Tables of more entries than this are read as they are stored, without a float64 copy.
_COPIED_UP_TO = 1 << 22


class Outcomes(NamedTuple):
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
    """One step of `Dynamics`, with S states, A actions and Y symbols. `reward` is `[A, S]`."""

    def __init__(self, discount: float, transition: Any, emission: Any, reward: np.ndarray) -> None:
        self.reward, self.discount, self.seen = reward, discount, emission.shape[-1]
        self.actions, self.states = reward.shape
        self._moves = _moves(transition, emission.shape[1] == 1 and is_sparse(transition))

    @cached_property
    def uniform_outcomes(self) -> Outcomes:
        """The outcomes of a uniform belief, which stand in for those that a belief rules out."""
        return self.branches(np.full((1, self.states), 1 / self.states))

    @abstractmethod
    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Outcomes:
        """Every outcome of `beliefs` `[B, S]`, under the actions that `taken` `[B, A]` marks."""

    def outcomes(
        self, beliefs: np.ndarray, taken: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Outcomes]]:
        """`branches` in bounded memory: blocks of rows of `beliefs`, each with its outcomes."""
        order, cuts = np.arange(len(beliefs)), self.blocks(len(beliefs))
        if self.states >= SPARSE_FROM and np.count_nonzero(beliefs) < beliefs.size / 4:
            order = np.argsort(beliefs.argmax(1), kind="stable")
            cuts = (slice(at, at + SPARSE_BLOCK) for at in range(0, len(order), SPARSE_BLOCK))
        for cut in cuts:
            check_clock()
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

    def back_up(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        """The values `[N, S]` of N nodes, from their successors' values `[N, Y, S]`."""
        return self.reward[actions] + self.discount * self._expected(actions, ahead)

    @abstractmethod
    def informed(self, values: np.ndarray) -> np.ndarray:
        """One step of the fast informed bound (Hauskrecht, 2000), from `[A, S]` to `[A, S]`."""

    def possible_moves(self) -> float:
        """At most how many combinations of state, action, symbol and arrival can occur."""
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

    def action_values(self, beliefs: np.ndarray, out: Outcomes, ahead: np.ndarray) -> np.ndarray:
        """`[B, A]`, from the value `ahead` `[M]` of each of the beliefs' branches."""
        slots = out.parent * self.actions + out.action
        later = np.bincount(slots, out.chance * ahead, len(beliefs) * self.actions)
        return beliefs @ self.reward.T + self.discount * later.reshape(-1, self.actions)

    def blocks(self, count: int) -> Iterator[slice]:
        """Cuts of a batch of beliefs, each small enough to hold all its branches at once."""
        return blocks(count, self.actions * self.seen * self.states)


class _ByArrival(Step):
    """What is seen does not depend on the state left, so moving and seeing stay two factors."""

    def __init__(self, discount: float, transition: Any, emission: Any, reward: np.ndarray) -> None:
        super().__init__(discount, transition, emission, reward)
        by_symbol = np.ascontiguousarray(emission[:, 0].transpose(0, 2, 1))
        self._emission = np.broadcast_to(by_symbol, (self.actions, self.seen, self.states))

    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Outcomes:
        arrivals, emission = self.arrivals(beliefs), self._emission
        states: Any = slice(None)
        if self.states >= SPARSE_FROM:
            reached = arrivals.any((0, 1)) if taken is None else arrivals[taken].any(0)
            states = np.flatnonzero(reached)
            arrivals, emission = arrivals[..., states], emission[..., states]
        arrivals, emission = np.ascontiguousarray(arrivals), np.ascontiguousarray(emission)
        chance = (emission @ arrivals.transpose(1, 2, 0)).transpose(2, 0, 1)
        parent, action, seen = _possible(chance, taken)
        chance = chance[parent, action, seen]
        after = arrivals[parent, action]
        after *= emission[action, seen]
        after /= chance[:, None]
        return Outcomes(parent, action, seen, chance, after, states)

    def later(self, links: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
        from scipy.sparse import coo_array, csr_array

        order = np.argsort(links[:, 0], kind="stable")
        actions, successors = links[order, :1], links[order, 1:-1]
        # Sights that lead a node to the same successor are summed into one edge.
        pairs = np.arange(len(links))[:, None] * count + successors
        edges, edge = np.unique(pairs.ravel(), return_inverse=True)
        symbol = (actions * self.seen + np.arange(self.seen)).ravel()
        shape = len(edges), self.actions * self.seen
        chosen = csr_array((np.full(len(edge), self.discount), (edge, symbol)), shape)
        chance = (chosen @ self._sparse_emission).tocoo()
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
    def _sparse_emission(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array(self._emission.reshape(-1, self.states))

    def _expected(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        arrived = np.einsum("nys,nys->ns", self._emission[actions], ahead)
        for action, moves in enumerate(self._moves):
            rows = actions == action
            if rows.any():
                arrived[rows] = (moves @ arrived[rows].T).T
        return arrived

    def informed(self, values: np.ndarray) -> np.ndarray:
        best = np.empty_like(self.reward)
        for action, moves in enumerate(self._moves):
            check_clock()
            weighted = self._emission[action].T[:, None] * values.T[:, :, None]
            ahead = moves @ weighted.reshape(self.states, -1)
            best[action] = ahead.reshape(weighted.shape).max(1).sum(1)
        return self.reward + self.discount * best


class _ByMove(Step):
    """What is seen depends on the whole move, so one table holds P(symbol, arrival | state)."""

    def __init__(self, discount: float, transition: Any, emission: Any, reward: np.ndarray) -> None:
        super().__init__(discount, transition, emission, reward)
        moves = np.stack(self._moves)
        self._joint = np.ascontiguousarray((moves[..., None] * emission).transpose(1, 0, 3, 2))

    def branches(self, beliefs: np.ndarray, taken: np.ndarray | None = None) -> Outcomes:
        joint = beliefs @ self._joint.reshape(self.states, -1)
        joint = joint.reshape(len(beliefs), *self._joint.shape[1:])
        chance = joint @ np.ones(self.states)
        index = _possible(chance, taken)
        return Outcomes(*index, chance[index], joint[index] / chance[index][:, None])

    def _expected(self, actions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        by_action = ahead.reshape(len(ahead), -1) @ self._joint.reshape(self.reward.size, -1).T
        return by_action.reshape(-1, self.states, self.actions)[np.arange(len(ahead)), :, actions]

    def informed(self, values: np.ndarray) -> np.ndarray:
        return self.reward + self.discount * (self._joint @ values.T).max(-1).sum(-1).T


def _possible(chance: np.ndarray, taken: np.ndarray | None) -> tuple[Any, Any, Any]:
    possible = chance > IMPOSSIBLE
    parent, action, seen = np.nonzero(possible if taken is None else possible & taken[..., None])
    return parent, action, seen


def is_sparse(transition: Any) -> bool:
    """Whether products with these transitions are faster in sparse form."""
    table = np.asarray(transition)
    return table.shape[-1] >= SPARSE_FROM and int(np.count_nonzero(table)) <= table.size / 32


def _moves(transition: np.ndarray, sparse: bool) -> list[Any]:
    """Each action's table in float64, with rows that sum to 1 there."""
    if not sparse:
        return [table * (1 / table.sum(1))[:, None] for table in transition.astype(np.float64)]
    from scipy.sparse import csr_array

    tables = (csr_array(table).astype(np.float64) for table in transition)
    return [(table * (1 / table.sum(1))[:, None]).tocsr() for table in tables]


class Problem:
    """The steps of a model and its first beliefs. No plan depends on the rewards' unit.

    Where episodes can end early, the 0 that is earned afterwards stays 0, so rewards are only
    scaled, and lie in [-1, 1].

    Attributes:
        steps: One for each action of the horizon, or a single one for ever. A stationary model's
            are all one object.
        opening: `[first, S]`, P(first observation, first state).
        roots: `[F, S]`, the beliefs that the possible first observations give.
        chances: `[F]`, how likely each is.
        scale: What a mapped reward of 1 is worth.
        spread: The range of the states' best mapped rewards. Avoidable penalties do not count.
    """

    def __init__(self, model: POMDP) -> None:
        process = exact_dynamics(model)
        reward = process.reward
        ends = bool(model.terminal) or model.spaces.ends
        span = np.append(reward, [0] * ends)
        low, high = span.min(), span.max()
        # Rewards that differ only by rounding count as equal.
        self.scale = float(high - low) if high - low > 1e-13 * abs(high) else 1.0
        shift, discount = 0.0 if ends else float(low), float(process.discount)
        self.spread = float(np.ptp(np.append(reward.max(1), [0] * ends))) / self.scale
        tables = process.transition, process.emission, (reward - shift) / self.scale
        self.steps: list[Step] = []
        kind = _ByMove if process.emission.shape[2] > 1 else _ByArrival
        for index in range(max(map(len, tables))):
            check_clock()
            self.steps.append(kind(discount, *(at_step(table, index) for table in tables)))
        if process.horizon == math.inf:
            self._offset = shift / (1 - discount)
        else:
            self.steps *= process.horizon // len(self.steps)
            self._offset = shift * float(np.sum(discount ** np.arange(process.horizon)))
        self._opening_reward, self._terminal = float(process.opening_reward), list(model.terminal)
        self.opening = np.asarray(process.opening)
        chances = self.opening.sum(1)
        self.chances = chances[chances > IMPOSSIBLE]
        self.roots = self.opening[chances > IMPOSSIBLE] / self.chances[:, None]

    def returned(self, value: float) -> float:
        """An episode's expected return in the rewards' own units, from its mapped value."""
        return self._opening_reward + self._offset + self.scale * value

    def by_state(self, vectors: np.ndarray) -> np.ndarray:
        """Values `[N, S]` from the first action on, in the rewards' own units."""
        vectors = self._offset + self.scale * vectors
        vectors[:, self._terminal] = 0
        return vectors


def exact_dynamics(model: POMDP) -> Dynamics:
    """`dynamics` in NumPy's float64, with rows that sum to 1 there: float32's leak over many steps.

    The transitions alone are left as they are, since a caller may keep only those that are not 0.
    """

    def wide(table: Any) -> np.ndarray:
        return np.asarray(table, np.float64 if np.size(table) <= _COPIED_UP_TO else None)

    model = joint(model)
    transition = np.asarray(model.transition)
    model = jax.tree.map(wide, replaced(model, transition=None))
    rows = {name: getattr(model, name) for name in ("initial", "emission", "first_emission")}
    rows = jax.tree.map(lambda table: table / table.sum(-1, np.float64, keepdims=True), rows)
    process = dynamics(replaced(model, transition=transition, **rows))
    return replaced(process, reward=process.reward / process.transition.sum(-1, dtype=np.float64))
