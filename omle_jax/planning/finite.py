"""Both bounds for a finite horizon. A sweep draws beliefs for every step, then backs them up."""

import functools
import time
from collections.abc import Callable, Iterator

import numpy as np

from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces
from omle_jax.planning.lower_bound import Layer, dominators, layered_policy, opening_nodes
from omle_jax.planning.numerics import best_match, check_clock
from omle_jax.planning.problem import IMPOSSIBLE, Problem, Step
from omle_jax.planning.sampling import (
    SAME,
    Sample,
    fingerprint,
    next_beliefs,
    resampled,
    resampled_stream,
    width_at,
)

# How far a point may stick out of a belief in one state. The excess is charged for in full.
OVERHANG = 1e-10
# The most points that are searched for the one nearest to a belief.
LANDMARKS = 1024
# Beside the policy's own action, which has weight 1, its play branches into the action that the
# upper bound favours and a random one, with these weights.
OPTIMISM, EXPLORATION = 0.3, 0.05
# The first bounds are timed once they have taken so many seconds. The result takes a share of that.
_TIMED_FROM, _RESULT_SHARE = 0.1, 0.5


class UpperBound:
    """One step's upper bound on the optimal value.

    It is `belief_graph.Interpolation` with one point in a mixture, which is the sawtooth rule: for
    a point q with V(q) <= v, and any share c with c q <= b, V(b) <= c v + V(b - c q).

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

    def tighten(self, step: Step, beliefs: np.ndarray, ahead: "UpperBound") -> None:
        """Back the bound up at `beliefs`, the weightiest first, and keep them as points."""
        action_values = np.empty((len(beliefs), step.actions))
        for rows, out in step.outcomes(beliefs):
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


class FiniteBounds:
    """Both bounds at every step, as `solver.Bounds`.

    Attributes:
        value: The best policy's exact value.
        upper_bound: No policy earns more.
    """

    patience, useful, reserve = 2, 1.0, 0.0

    def __init__(self, problem: Problem) -> None:
        self._steps, self._opening = problem.steps, problem.opening
        self._rng = np.random.default_rng(0)
        self._root = Sample(problem.roots, problem.chances, np.ones(len(problem.roots)))
        self._layers: list[Layer] = []
        self._uppers: list[UpperBound] = []
        began = time.thread_time()
        for step in reversed(self._steps):
            self._layers.append(Layer(step, self._layers[-1] if self._layers else None))
            self._uppers.append(UpperBound(step, self._uppers[-1] if self._uppers else None))
            # If this loop and the result cannot both end in time, say so early.
            if (spent := time.thread_time() - began) > _TIMED_FROM:
                self.reserve = _RESULT_SHARE * spent * len(self._steps) / len(self._layers)
                check_clock(self.reserve + spent * (len(self._steps) / len(self._layers) - 1))
        self._layers.reverse()
        self._uppers.reverse()
        self.value, self.upper_bound = -np.inf, np.inf
        self._read_off()
        self.precision = 1e-14 * len(self._steps)

    def wider(self, width: int, tightens: bool) -> int:
        return width * (4 if width < 256 else 2)

    def improve(self, width: int) -> bool:
        """Raise the lower bound at up to `width` beliefs a step, drawn from the policy's play."""
        self._back(self._forward(width, self._played), width, upper=False)
        return True

    def tighten(self, width: int, slack: float) -> bool:
        """Improve both bounds at up to `width` beliefs a step, drawn from where they differ.

        If all that can add more than `slack` to the return fit in `width`, the gap closes to it.
        """
        expand = functools.partial(self._undecided, slack=slack)
        self._back(self._forward(width, expand), width, upper=True)
        return True

    def result(self, spaces: Spaces) -> tuple[Policy, float, np.ndarray, np.ndarray]:
        """The best policy, its value, and the first step's α-vectors with their actions."""
        first = self._layers[0]
        uniform = np.full(first.vectors.shape, 1 / first.vectors.shape[1])
        kept = np.unique(dominators(first.vectors, uniform, self.precision))
        policy = layered_policy([layer.links for layer in self._layers], self._start, spaces)
        return policy, self.value, first.vectors[kept], first.links[first.ids[kept], 0]

    def _forward(
        self, width: int, expand: Callable[[int, Sample], Iterator[Sample]]
    ) -> list[np.ndarray]:
        # The last step needs no beliefs: both bounds are exact there.
        samples = [resampled([self._root], width, self._rng)]
        for index, step in enumerate(self._steps[:-2]):
            here = width_at(index + 1, width, step.discount)
            sample = resampled_stream(expand(index, samples[-1]), here, self._rng)
            if not len(sample.beliefs):
                break
            samples.append(sample._replace(weight=sample.weight / sample.weight.max()))
        return [sample.beliefs for sample in samples[: len(self._steps) - 1]]

    def _played(self, index: int, sample: Sample) -> Iterator[Sample]:
        step = self._steps[index]
        own = self._layers[index].action(sample.beliefs)
        optimistic = best_match(sample.beliefs, self._uppers[index].informed)
        return next_beliefs(step, sample, own, optimistic, OPTIMISM, EXPLORATION, self._rng)

    def _undecided(self, index: int, sample: Sample, slack: float) -> Iterator[Sample]:
        step = self._steps[index]
        worth = step.discount**index
        for rows, out in step.outcomes(sample.beliefs):
            beliefs, outcomes = sample.beliefs[rows], out.widened(slice(None), step.states)
            lower = self._layers[index + 1].value(out.beliefs, out.states)
            upper = self._uppers[index + 1].value(outcomes)
            assured = step.action_values(beliefs, out, lower).max(1, keepdims=True)
            promise = step.action_values(beliefs, out, upper) - assured
            promise[promise * worth <= slack] = 0
            share = (promise / np.maximum(promise.max(1, keepdims=True), IMPOSSIBLE)) ** 2
            weight = sample.weight[rows[out.parent]] * share[out.parent, out.action] * out.chance
            gap = upper - lower
            open_ = (weight > 0) & (gap * worth * step.discount > slack)
            yield Sample(outcomes[open_], weight[open_], gap[open_])

    def _back(self, samples: list[np.ndarray], width: int, upper: bool) -> None:
        for index in reversed(range(len(samples))):
            step, beliefs = self._steps[index], samples[index]
            # The certain states tighten the bound at every belief, and give nodes for surprises.
            if 2 * step.states <= width_at(index, width, step.discount):
                beliefs = np.concatenate([np.eye(step.states), beliefs])
            self._layers[index].improve(step, beliefs, self._layers[index + 1])
            if upper:
                self._uppers[index].tighten(step, beliefs, self._uppers[index + 1])
        self._read_off()

    def _read_off(self) -> None:
        """Keep the best policy and the least bound so far."""
        first = self._layers[0]
        start = opening_nodes(first, self._opening)
        value = float(first.value(self._opening, nodes=start[:-1]).sum())
        if value >= self.value:
            self.value, self._start = value, first.ids[start]
        bound = float(self._root.weight @ self._uppers[0].value(self._root.beliefs))
        self.upper_bound = min(self.upper_bound, bound)
