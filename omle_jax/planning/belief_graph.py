"""The upper bound with no horizon: a finite graph of beliefs, solved by policy iteration.

Every outcome of acting at a point is a mixture of points, of which the first S are the certain
beliefs. An agent that is told which of them it is at, one action late, can only do better than one
that is not. Its values solve

    Q(p, a) = r(p, a) + discount * sum over outcomes of max over a' of sum over q of share Q(q, a'),

which is the fast informed bound (Hauskrecht, 2000) with the points as states.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from omle_jax.planning.lower_bound import Nodes
from omle_jax.planning.numerics import OutOfTime, blocks, solve
from omle_jax.planning.problem import Problem
from omle_jax.planning.sampling import Sample, keys, resampled_stream, truncated

# The certain beliefs are all linked at the start if that takes no more shares than this.
# Otherwise they start from a few steps of value iteration, and are linked as they are visited.
LINKED_UP_TO, _FIRST_STEPS = 4e6, 30
# Actions within this share of the gap of the best are visited too.
_NEARLY_BEST = 0.1
# Policy iteration may need an improvement for each step of the way to a distant reward.
_MOST_IMPROVEMENTS = 200
# For each new point, this many of the older pairs of point and action are linked afresh.
_RELINKED = 3
# The lower bound may be too flat to show an error, so this share of the gap counts as one too.
_UNSEEN_ERROR = 0.05
# The points that may enter one belief's mixture. More close small gaps sooner, and slow the rest.
CANDIDATES = 6


class BeliefGraph:
    """Points, the mixtures that link them, and their values.

    `values` only steers the search. The bound is certified by the equation's largest residual.

    Attributes:
        values: `[S + P, A]`, Q at the certain beliefs and then at `points`.
        points: `[P, S]`, of which the first are the problem's roots.
        bound: No policy earns more.
    """

    def __init__(self, problem: Problem) -> None:
        self._step = step = problem.steps[0]
        self._chances, self._roots = problem.chances, step.states + np.arange(len(problem.roots))
        self.bound = max(float(step.reward.max()), 0) / (1 - step.discount)
        informed = np.full(step.reward.shape, self.bound)
        linked = step.possible_moves() <= LINKED_UP_TO
        for _ in range(0 if linked else _FIRST_STEPS):
            informed = step.informed(informed)
        # A pair of point and action that has no links yet is paid a bound on its whole value.
        self.values, self._paid = informed.T, informed.T.copy()
        self.points = np.empty((0, step.states))
        self._shares, self._pair = sparse.csr_array((0, step.states)), np.empty(0, np.int32)
        taken = np.full(self.values.shape, linked)
        self._extend(problem.roots, problem.roots @ self.values, taken, 1)
        with contextlib.suppress(OutOfTime):
            self.solve(1e-9 * self.bound)

    @property
    def size(self) -> int:
        """About how many bytes a round of work on it takes."""
        return 48 * self._shares.nnz + 24 * self.points.size

    def _beliefs(self, index: np.ndarray) -> np.ndarray:
        """The beliefs for some rows of `values`."""
        states = self._step.states
        beliefs, certain = self.points[np.maximum(index - states, 0)], index < states
        beliefs[certain] = index[certain, None] == np.arange(states)
        return beliefs

    def add_points(
        self, lower: Nodes, count: int, room: bool, negligible: float, rng: np.random.Generator
    ) -> Sample:
        """Add up to `count` points if there is `room`, and return the points most visited before.

        The bound's excess is a sum over outcomes, of visits times the error of each one's mixture.
        The lower bound stands in for the optimal value to estimate that error. The largest terms
        become points, and then their own outcomes, for as long as the terms stay as large.
        """
        step = self._step
        floor = np.concatenate([lower.vectors.max(0), lower.value(self.points)])
        gaps = np.maximum(self.values.max(1) - floor, 0)
        visits = self._visits(gaps, rng)
        stake = (visits * gaps[:, None]).ravel()
        pairs = np.argsort(-stake / (1 - rng.random(len(stake))))[: _RELINKED * count // 2 + 1]
        taken = np.zeros(visits.shape, bool)
        taken.ravel()[pairs] = visits.ravel()[pairs] > 0
        old = np.flatnonzero(taken.any(1))
        beliefs, share = self._beliefs(old), (visits * taken)[old]
        visited = Sample(beliefs, share.sum(1), np.ones(len(old)))
        known = Interpolation(self.points, self.values)

        def errors(beliefs: np.ndarray, share: np.ndarray) -> Iterator[Sample]:
            for rows, out in step.outcomes(beliefs, share > 0):
                shares = known.shares(out.beliefs, out.states, out.chance > negligible)
                value = lower.value(out.beliefs, out.states)
                gap = np.maximum((shares @ self.values).max(1) - value, 0)
                mixed = 1 - np.maximum.reduceat(shares.data, shares.indptr[:-1])
                error = np.clip(shares @ floor - value, 0, gap) + _UNSEEN_ERROR * mixed * gap
                weight = step.discount * share[rows[out.parent], out.action] * out.chance
                wrong = (error > 1e-12) & (weight > 0)
                outcomes = truncated(out.widened(wrong, step.states), negligible)
                yield Sample(outcomes, weight[wrong], error[wrong])

        points, guesses = [self.points[:0]], [self.values[:0]]
        seen, least = keys(self.points), 0.0
        while room and count > 0 and len(beliefs):
            sample = resampled_stream(errors(beliefs, share), count, rng)
            size, key = sample.weight * sample.gap, keys(sample.beliefs)
            new = (size > least) & (sample.beliefs.max(1) < 1) & ~np.isin(key, seen)
            new &= new.cumsum() <= max(2, count // 2)
            if not new.any():
                break
            least, count = least or size[new].min() / 2, count - int(new.sum())
            seen, beliefs = np.append(seen, key[new]), sample.beliefs[new]
            values = known.shares(beliefs, slice(None), np.ones(len(beliefs), bool)) @ self.values
            points.append(beliefs)
            guesses.append(values - sample.gap[new, None] / 2)
            share = np.eye(step.actions)[values.argmax(1)] * sample.weight[new, None]
        self._extend(np.concatenate(points), np.concatenate(guesses), taken, negligible)
        return visited

    def _extend(
        self, points: np.ndarray, guesses: np.ndarray, taken: np.ndarray, rare: float
    ) -> None:
        """Add points and link them, and link the older pairs that `taken` marks afresh.

        An outcome less likely than `rare` is mixed from certain beliefs alone.
        """
        step = self._step
        self.points = np.concatenate([self.points, points])
        self.values = np.concatenate([self.values, guesses])
        self._paid = np.concatenate([self._paid, guesses])
        taken = np.concatenate([taken, np.ones(guesses.shape, bool)])
        kept = np.flatnonzero(~taken.ravel()[self._pair])
        pairs, parts = [self._pair[kept]], [self._shares[kept]]
        parts[0].resize(len(kept), len(self.values))
        known, changed = Interpolation(self.points, self.values), np.flatnonzero(taken.any(1))
        for index in np.split(changed, range(512, len(changed), 512)):
            beliefs = self._beliefs(index)
            self._paid[index] = np.where(taken[index], beliefs @ step.reward.T, self._paid[index])
            for rows, out in step.outcomes(beliefs, taken[index]):
                shares = known.shares(out.beliefs, out.states, out.chance > rare)
                shares.data *= np.repeat(step.discount * out.chance, np.diff(shares.indptr))
                pairs.append((index[rows[out.parent]] * step.actions + out.action).astype(np.int32))
                parts.append(shares)
        self._shares, self._pair = sparse.vstack(parts, "csr"), np.concatenate(pairs)

    def solve(self, slack: float) -> None:
        """Lower `bound` to within about `slack` of the graph's own value."""
        paid, rate = self._paid.ravel(), 1 - self._step.discount
        for improvement in range(_MOST_IMPROVEMENTS):
            ahead = self._shares @ self.values
            actions = ahead.argmax(1)
            best = ahead[np.arange(len(ahead)), actions]
            backed = paid + np.bincount(self._pair, best, len(paid))
            excess = max((backed - self.values.ravel()).max(), 0) / rate
            reached = self._chances @ self.values[self._roots].max(1)
            self.bound = min(self.bound, float(reached + excess))
            if improvement and excess <= max(slack, 1e-13 * np.abs(backed).max() / rate):
                return
            values = solve(self._chain(actions).dot, paid, backed, slack * rate / 4)
            self.values = values.reshape(self.values.shape)

    def _visits(self, gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The discounted visits to each point and action, when acting nearly best by `values`.

        `gaps` is how far each point's value is above the lower bound.
        """
        ahead = self._shares @ np.column_stack([self.values, _NEARLY_BEST * gaps])
        ahead = ahead[:, :-1] + ahead[:, -1:] * rng.random((len(ahead), self._step.actions))
        first, start = self.values[self._roots], np.zeros(self.values.shape)
        behind = first.max(1, keepdims=True) - first
        near = np.maximum(_NEARLY_BEST * gaps[self._roots, None] + 1e-100 - behind, 0)
        start[self._roots] = near * (self._chances / near.sum(1))[:, None]
        back = self._chain(ahead.argmax(1)).T
        visits = solve(back.dot, start.ravel(), start.ravel(), 1e-6)
        return np.maximum(visits, 0).reshape(start.shape)

    def _chain(self, actions: np.ndarray) -> Any:
        """From pair to pair, when each outcome is followed by its action."""
        shares, size, count = self._shares, self.values.size, len(actions)
        columns = np.repeat(actions.astype(np.int32), np.diff(shares.indptr))
        columns += shares.indices * np.int32(self._step.actions)
        by_outcome = sparse.csr_array((shares.data, columns, shares.indptr), (count, size))
        outcomes = self._pair, np.arange(count, dtype=np.int32)
        return sparse.csr_array((np.ones(count), outcomes), (size, count)) @ by_outcome


class Mixtures(NamedTuple):
    """M beliefs as `shares` `[M, K]` of the `points` `[M, K]`, by index, plus `rest` `[M, S]`."""

    points: np.ndarray
    shares: np.ndarray
    rest: np.ndarray


class Interpolation:
    """Points `[P, S]` with bounds `[S + P, A]` on each action, at the certain beliefs first.

    The optimal value V, extended to unnormalised beliefs, is convex and scales with them. So where
    a belief is a sum of points q with shares c >= 0 and a remainder r >= 0,

        V(b) <= sum of c V(q) + V(r),

    and the informed bound covers the remainder. Any such sum is valid, so the search for one
    affects only how tight the bound is. With one point this is the sawtooth rule.
    """

    def __init__(self, points: np.ndarray, values: np.ndarray) -> None:
        self._states, self._count, best = points.shape[1], len(values), values.max(1)
        gains = points @ best[: self._states] - best[self._states :]
        self._useful = np.flatnonzero(gains > 1e-11)
        self._points, self._gains = points[self._useful], gains[self._useful]
        self._modes = self._points.argmax(1)

    def shares(self, beliefs: np.ndarray, states: Any, mixed: np.ndarray) -> Any:
        """Sparse `[M, S + P]`: beliefs over `states` as mixtures, of points too where `mixed`."""
        certain = np.arange(self._states, dtype=np.int32)[states]
        points, within = self._points, np.arange(len(self._points))
        if len(certain) < self._states:
            within = np.flatnonzero(np.isin(self._modes, certain, kind="table"))
            points = points[within].take(certain, 1)
            fits = points.sum(1) > 1 - 1e-13
            points, within = points[fits], within[fits]
        shares, columns = beliefs, np.broadcast_to(certain, beliefs.shape)
        if len(points) and mixed.any():
            found = mixtures(beliefs[mixed], points, self._gains[within])
            shares = np.hstack([beliefs, np.zeros((len(beliefs), found.points.shape[1]))])
            columns = np.hstack([columns, np.zeros(shares[:, len(certain) :].shape, np.int32)])
            shares[mixed] = np.hstack([found.rest, found.shares])
            columns[mixed, len(certain) :] = self._states + self._useful[within[found.points]]
        used = shares > 0
        starts = np.append(0, np.count_nonzero(used, axis=1).cumsum()).astype(np.int32)
        return sparse.csr_array((shares[used], columns[used], starts), (len(beliefs), self._count))


def mixtures(beliefs: np.ndarray, points: np.ndarray, gains: np.ndarray) -> Mixtures:
    """Mix each belief from `points` `[P, S]`, so as to collect the most of their `gains` `[P]`."""
    near = _nearest(beliefs, points)
    shares, rest = np.empty(near.shape), beliefs.copy()
    widest = int(np.count_nonzero(beliefs, axis=1).max())
    packed = 2 * widest < beliefs.shape[1]
    for rows in blocks(len(beliefs), near.shape[1] * widest):
        room, chosen, worth = beliefs[rows], near[rows], gains[near[rows]]
        if packed:
            states = np.argsort(room == 0, axis=1, kind="stable")[:, :widest]
            room = np.take_along_axis(room, states, 1)
            parts = points[chosen[:, :, None], states[:, None]]
            worth = np.where(np.einsum("mks->mk", parts) > 1 - 1e-13, worth, 0)
        else:
            parts = points[chosen]
        found = np.maximum(_simplex(room, parts, worth), 0)
        # Rounding in the pivots may overfill a state, and scaling down is always safe.
        used = np.einsum("mk,mks->ms", found, parts)
        scale = 1 / np.maximum((used / (room + 1e-15)).max(1, keepdims=True), 1)
        shares[rows], left = found * scale, room - used * scale
        left[left < 1e-15] = 0
        if packed:
            np.put_along_axis(rest[rows], states, left, 1)
        else:
            rest[rows] = left
    return Mixtures(near, shares, rest)


def _nearest(beliefs: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The nearest point by χ² divergence, from each of a few interleaved groups of the points."""
    groups = min(CANDIDATES, len(points))
    order = np.resize(np.arange(len(points)), (-(-len(points) // groups), groups)).T
    squares = np.square(points, dtype=np.float32)[order.ravel()]
    inverses = 1 / np.maximum(beliefs, 1e-12, dtype=np.float32)
    near = np.empty((len(beliefs), groups), np.intp)
    for rows in blocks(len(beliefs), len(points)):
        near[rows] = (inverses[rows] @ squares.T).reshape(-1, *order.shape).argmin(2)
    return order[np.arange(groups), near]


def _simplex(room: np.ndarray, parts: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """For each row, the shares c >= 0 with `c @ parts <= room` that maximise `c @ gains`.

    It is the simplex method on a condensed tableau, with the pivot of greatest improvement, cut
    short after a few pivots. The problems lie along the last axis, where NumPy is fastest.
    """
    count, columns, states = parts.shape
    table = np.empty((columns + 1, states + 1, count))
    table[:-1, :-1], table[-1, :-1] = parts.transpose(1, 2, 0), room.T
    table[:-1, -1], table[-1, -1] = gains.T, 0
    # Which share each row and column stands for; `columns` marks a state's slack.
    basic = np.full((count, states), columns)
    free = np.tile(np.arange(columns), (count, 1))
    amounts, going = np.zeros((count, states)), np.arange(count)
    for _ in range(CANDIDATES):
        fill = table[:-1, :-1] * (1 / np.maximum(table[-1, :-1], 1e-18))
        improvement = table[:-1, -1] / np.maximum(fill.max(1), 1e-3)
        column, at = improvement.argmax(0), np.arange(len(going))
        row = fill[column, :, at].argmax(1)
        moves = (improvement[column, at] > 1e-11) & (table[column, row, at] > 1e-13)
        if not moves.all():
            table, going = table.compress(moves, -1), going[moves]
            column, row, at = column[moves], row[moves], at[: len(going)]
        if not len(going):
            break
        inverse = 1 / table[column, row, at]
        across, down = table[:, row, at] * inverse, table[column, :, at]
        table -= np.ascontiguousarray(across)[:, None] * np.ascontiguousarray(down.T)
        table[:, row, at] = across
        table[column, :, at] = down * -inverse[:, None]
        table[column, row, at] = inverse
        basic[going, row], free[going, column] = free[going, column], basic[going, row]
        amounts[going] = table[-1, :-1].T
    shares = np.zeros((count, columns + 1))
    np.put_along_axis(shares, basic, amounts, 1)
    return shares[:, :-1]
