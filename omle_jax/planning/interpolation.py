"""Beliefs as mixtures of points at which an upper bound is known.

The optimal value V, extended to unnormalised beliefs, is convex and scales with them. So wherever
a belief is a sum of points q with shares c >= 0 and a remainder r >= 0,

    V(b) <= sum of c V(q) + V(r),

and the informed bound covers the remainder. Any such sum is valid, so the search for one affects
only how tight the bound is. With one point this is the sawtooth rule.
"""

from typing import Any, NamedTuple

import numpy as np

from omle_jax.planning.numerics import blocks

# The points that may enter one belief's mixture. More close small gaps sooner, and slow the rest.
CANDIDATES = 6


class Mixtures(NamedTuple):
    """M beliefs as `shares` `[M, K]` of the `points` `[M, K]`, by index, plus `rest` `[M, S]`."""

    points: np.ndarray
    shares: np.ndarray
    rest: np.ndarray


class Interpolation:
    """Points `[P, S]` with bounds `[S + P, A]` on each action, at the certain beliefs first."""

    def __init__(self, points: np.ndarray, values: np.ndarray) -> None:
        self._states, self._count, best = points.shape[1], len(values), values.max(1)
        gains = points @ best[: self._states] - best[self._states :]
        self._useful = np.flatnonzero(gains > 1e-11)
        self._points, self._gains = points[self._useful], gains[self._useful]
        self._modes = self._points.argmax(1)

    def shares(self, beliefs: np.ndarray, states: Any, mixed: np.ndarray) -> Any:
        """Sparse `[M, S + P]`: beliefs over `states` as mixtures, of points too where `mixed`."""
        from scipy.sparse import csr_array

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
        return csr_array((shares[used], columns[used], starts), (len(beliefs), self._count))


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
