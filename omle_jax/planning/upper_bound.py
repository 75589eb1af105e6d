"""The upper bound for a finite horizon: the fast informed bound, tightened at points."""

from collections.abc import Callable

import numpy as np

from omle_jax.planning.sampling import SAME, fingerprint
from omle_jax.planning.steps import Step, best_match

# How far a point may stick out of a belief in one state. The excess is charged for in full.
OVERHANG = 1e-10
# The most points that are searched for the one nearest to a belief.
LANDMARKS = 1024


class UpperBound:
    """One step's upper bound on the optimal value.

    The optimal value V, extended to unnormalised beliefs, is convex and scales with them. So for
    a point q with V(q) <= v, and any share c with c q <= b,

        V(b) <= c v + V(b - c q),

    and the informed bound covers the remainder. This is the sawtooth rule. It holds for any q,
    so the choice of point affects only how tight the bound is.

    Attributes:
        informed: `[A, S]`. No policy that starts with an action earns more from a state.
    """

    def __init__(self, step: Step, ahead: "UpperBound | None") -> None:
        self.informed: np.ndarray = step.reward if ahead is None else step.informed(ahead.informed)
        # No policy loses more than this from here on.
        self._loss: float = max(0.0, -step.reward.min()) + (
            step.discount * ahead._loss if ahead else 0.0
        )
        self._points = self._landmarks = np.empty((0, step.states))
        self._values = self._keys = self._landmark_values = np.empty(0)

    def value(self, beliefs: np.ndarray) -> np.ndarray:
        """An upper bound at each of `beliefs` `[B, S]`."""
        by_state = np.ascontiguousarray(beliefs.T)
        bound = (self.informed @ by_state).max(0)
        if len(self._points):
            bound = np.minimum(bound, self._sawtooth(by_state, *self._between(beliefs)))
        # With two states the fingerprint orders beliefs fully, and its neighbours are the nearest.
        if len(self._points) and beliefs.shape[1] > 2:
            roots = np.sqrt(beliefs, dtype=np.float32)
            near = best_match(roots, np.sqrt(self._landmarks, dtype=np.float32))
            nearest = self._sawtooth(by_state, self._landmarks[near], self._landmark_values[near])
            bound = np.minimum(bound, nearest)
        return bound

    def action(self, beliefs: np.ndarray) -> np.ndarray:
        """The action that the informed bound favours at each belief."""
        return best_match(beliefs, self.informed)

    def tighten(
        self, step: Step, beliefs: np.ndarray, ahead: "UpperBound", check: Callable[[], None]
    ) -> None:
        """Back the bound up at `beliefs`, the weightiest first, and keep them as points."""
        action_values = np.empty((len(beliefs), step.actions))
        for rows, out in step.outcomes(beliefs):
            check()
            later = ahead.value(out.widened(slice(None), step.states))
            action_values[rows] = step.action_values(beliefs[rows], out, later)
        certain, state = np.nonzero(beliefs >= 1)
        exactly = np.count_nonzero(beliefs[certain], axis=1) == 1
        certain, state = certain[exactly], state[exactly]
        self.informed = self.informed.copy()
        self.informed[:, state] = np.minimum(self.informed[:, state], action_values[certain].T)

        values = np.minimum(action_values.max(1), self.value(beliefs))
        old_points, old_values = self._points, self._values
        self._use(beliefs, values)
        # An old point that the new ones outdo would only get in their way as a nearest point.
        useful = old_values < self.value(old_points) - SAME * np.abs(old_values)
        if useful.any():
            points = np.concatenate([beliefs, old_points[useful]])
            self._use(points, np.concatenate([values, old_values[useful]]))

    def _use(self, points: np.ndarray, values: np.ndarray) -> None:
        keys = fingerprint(points)
        kept = np.unique(np.rint(keys / SAME), return_index=True)[1]
        self._points, self._values, self._keys = points[kept], values[kept], keys[kept]
        leading = np.sort(kept)[:LANDMARKS]
        self._landmarks, self._landmark_values = points[leading], values[leading]

    def _between(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blend of two points that has each belief's fingerprint: itself, if it is a point."""
        keys = fingerprint(beliefs)
        above = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        below = np.maximum(above - 1, 0)
        rise, fall = keys - self._keys[below], self._keys[above] - keys
        share = np.clip(rise / np.maximum(rise + fall, SAME), 0, 1)
        share[rise < SAME] = 0
        share[fall < SAME] = 1
        points = self._points[below]
        points += share[:, None] * (self._points[above] - points)
        return points, (1 - share) * self._values[below] + share * self._values[above]

    def _sawtooth(self, by_state: np.ndarray, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        # States go first, as NumPy reduces over a short last axis slowly.
        points = np.ascontiguousarray(points.T)
        share = 1 / np.maximum((points / (by_state + OVERHANG)).max(0), 1)
        points *= share
        rest = np.maximum(by_state - points, 0)
        overhang = np.maximum(rest.sum(0) + points.sum(0) - by_state.sum(0), 0)
        return share * values + (self.informed @ rest).max(0) + self._loss * overhang
