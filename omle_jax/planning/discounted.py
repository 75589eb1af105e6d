"""Both bounds with no horizon. A sweep's backups all go into one graph, which is then closed."""

import math

import numpy as np

from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces
from omle_jax.planning.belief_graph import BeliefGraph
from omle_jax.planning.lower_bound import Nodes, linked_policy, opening_nodes
from omle_jax.planning.policy_graph import PolicyGraph
from omle_jax.planning.problem import Problem
from omle_jax.planning.sampling import (
    Sample,
    belief_bytes,
    next_beliefs,
    resampled,
    resampled_stream,
    truncated,
    width_at,
)

# Beside the policy's own action, sweeps take the upper bound's with each of these weights in turn,
# and a random one with a tenth of that.
OPTIMISM = 1, 0.1, 0.01
# A sweep ends at this depth, or where no more than this share of the gap is left to gain.
DEEPEST, LEFT_OUT = 100, 0.1
# Closing a graph with this many values costs more than a sweep, so it waits for as long as backups
# alone gain this share of the gap.
LARGE, QUICK_GAIN = 50_000, 0.1
# Roughly what the last solve takes for each node and state.
SECONDS_PER_VALUE = 3e-6
# A larger controller must be better by this share of the gap.
WORTH_NODES = 1e-3


class DiscountedBounds:
    """The best controller so far and the belief graph, as `solver.Bounds`.

    They take about `memory` bytes at most, and values are solved to well within `tolerance`.
    """

    patience, useful = 2 * len(OPTIMISM), 0.005

    def __init__(self, problem: Problem, tolerance: float, memory: float) -> None:
        self._opening, self._step = problem.opening, problem.steps[0]
        self._rng, self._graph_bytes = np.random.default_rng(0), 0.3 * memory
        self._most_beliefs = 0.6 * memory / belief_bytes(self._step.states, self._step.seen)
        self._root = Sample(problem.roots, problem.chances, np.ones(len(problem.roots)))
        self._exact = rounding = 1e-13 / (1 - self._step.discount) ** 2
        self._graph = self._best = PolicyGraph.blind(self._step).evaluated(rounding)
        self._upper = BeliefGraph(problem)
        self._record, self._first_gap = self._earned(self._best), self._gap()
        self._exact = max(min(tolerance / 1000, 1e-8) * min(self._first_gap, 1), rounding)
        self.precision = 4 * self._exact
        self._sweeps, self._depth, self._blind = 0, DEEPEST, self._record
        # Besides the roots, sweeps start where the last ended and where the upper bound goes.
        self._ended: list[Sample] = []
        self._visited: list[Sample] = []

    @property
    def value(self) -> float:
        return self._earned(self._best) - self._best.error

    @property
    def upper_bound(self) -> float:
        return self._upper.bound

    @property
    def reserve(self) -> float:
        return SECONDS_PER_VALUE * self._best.vectors.size

    def wider(self, width: int, tightens: bool) -> int:
        return math.ceil(width * (1.5 if tightens and width < 128 else 1.2))

    def improve(self, width: int) -> bool:
        """Back up at up to `width` beliefs a step of the policy's play, and close the graph."""
        # Memory narrows a sweep before it shortens one, since the reward may lie far away.
        fitting = max(int(self._most_beliefs / self._depth), 2)
        samples = self._forward(min(width, fitting))
        self._depth = (
            DEEPEST if self._ended else max(len(samples), (self._depth + len(samples)) // 2)
        )
        if self._graph.error > self._gap() / 10:
            self._graph = self._graph.evaluated(max(self._gap() / 1000, self._exact))
        old = self._graph
        graph = old.reached(np.arange(len(old.links)))  # a copy, since `old` may be the best
        for sample in reversed(samples):
            graph.grow(sample.beliefs)
        samples.append(self._root)
        weight = np.concatenate([sample.weight for sample in samples])
        weight = np.append(weight, [weight.mean() / 10] * len(old.links))
        beliefs = np.concatenate([*(sample.beliefs for sample in samples), old.witnesses])
        del samples
        self._graph = self._closed(graph, beliefs, weight)
        return width < fitting

    def tighten(self, width: int, slack: float) -> bool:
        """Add up to `width` points to the belief graph, and solve it."""
        upper, room = self._upper, self._upper.size < self._graph_bytes
        self._visited = [upper.add_points(self._graph, width, room, self._negligible(), self._rng)]
        upper.solve(max(self._gap() / 100, slack / 10))
        self._consider(self._best)
        return room

    def result(self, spaces: Spaces) -> tuple[Policy, float, np.ndarray, np.ndarray]:
        """The best controller, pruned: its policy, exact value, α-vectors and their actions."""
        graph, count = self._best.reached(opening_nodes(self._best, self._opening)), 0
        del self._graph
        error = max(self._exact, 1e-5 * self._gap() * (graph.vectors.size > LARGE))
        while count != len(graph.links) or graph.error > error:
            count, graph = len(graph.links), graph.evaluated(error)
            graph = graph.undominated(opening_nodes(graph, self._opening), 2 * self._exact)
        graph = graph.reached(opening_nodes(graph, self._opening), nearest_first=True)
        policy = linked_policy([graph.links], 1, opening_nodes(graph, self._opening), spaces)
        return policy, self._earned(graph), graph.vectors, graph.links[:, 0]

    def _closed(self, graph: PolicyGraph, beliefs: np.ndarray, weight: np.ndarray) -> PolicyGraph:
        """The first of three ever gentler ways to close that keeps half of the backups' gain."""
        old = self._graph
        before, grown, gap = self._earned(old), self._earned(graph), self._gap()
        error = max(np.clip((grown - before) / 10, 1e-4 * gap, 0.02 * gap), self._exact)
        enough = (before + grown) / 2 - max(min(error, old.error) / 10, self._exact)
        unclosed = graph.reached(graph.best(beliefs))
        self._consider(unclosed)
        fits = len(unclosed.links) < min(2 * (len(beliefs) - len(old.links)), self._most_beliefs)
        if fits and unclosed.vectors.size > LARGE and QUICK_GAIN < (grown - before) / gap < 0.9:
            return unclosed

        closed = graph.relinked(beliefs, weight)
        closed = closed.evaluated(error, lambda g: self._earned(g) < enough - gap / 20)
        self._consider(closed)
        if self._earned(closed) < enough:
            looped = graph.looped(beliefs).evaluated(error)
            self._consider(looped)
            closed = max(closed, looped, key=lambda g: (g.error < np.inf, self._earned(g)))
        return unclosed if fits and self._earned(closed) < enough else closed

    def _forward(self, width: int) -> list[Sample]:
        step, graph, rng, most = self._step, self._graph, self._rng, self._most_beliefs
        informed = self._upper.values[: step.states]
        # A policy that does little better than one repeated action is followed only in turns.
        follows = self._sweeps % 2 or self._earned(graph) > self._blind + self._first_gap / 100
        optimism = OPTIMISM[self._sweeps % len(OPTIMISM)]
        starts = [f for f in self._ended + self._visited * (optimism == 1) if len(f.weight)]
        starts = [own._replace(weight=own.weight / own.weight.sum() / 2) for own in starts]
        samples = [resampled([self._root, *starts], width, rng)]
        self._sweeps, self._ended = self._sweeps + 1, []
        left_out, negligible = LEFT_OUT * self._gap(), self._negligible()
        for depth in range(1, DEEPEST):
            sample = samples[-1]
            bounds, nodes = sample.beliefs @ informed, graph.best(sample.beliefs)
            left = sample.weight @ (bounds.max(1) - graph.value(sample.beliefs, nodes=nodes))
            if left < left_out and depth > 2 or step.discount**depth < 1e-9:
                return samples
            most -= len(sample.beliefs)
            if most < width:
                break
            optimistic = bounds.argmax(1)
            own = graph.links[nodes, 0] if follows else optimistic
            parts = next_beliefs(step, sample, own, optimistic, optimism, optimism / 10, rng)
            sample = resampled_stream(parts, width_at(depth, width, step.discount), rng)
            if not len(sample.beliefs):
                return samples
            weight = sample.weight * (step.discount**depth / sample.weight.sum())
            samples.append(Sample(truncated(sample.beliefs, negligible), weight, sample.gap))
        self._ended = samples[-1:]
        return samples

    def _consider(self, graph: PolicyGraph) -> None:
        """Keep the better controller, or the smaller of two alike, and know its value well."""
        earned = self._earned(graph)
        if graph.error < np.inf:
            margin = max(WORTH_NODES * (self.upper_bound - self._record), self._exact)
            if earned > self._record + margin * np.sign(len(graph.links) - len(self._best.links)):
                self._best, self._record = graph, max(earned, self._record)
        best = self._best
        if best.error > max(self._gap() / 4, self._exact):
            self._best = best.evaluated(max(best.error / 1000, self._exact))
            self._record = self._earned(self._best)

    def _earned(self, graph: Nodes) -> float:
        return float(self._root.weight @ graph.value(self._root.beliefs))

    def _gap(self) -> float:
        return max(self.upper_bound - self.value, self._exact)

    def _negligible(self) -> float:
        """A probability that costs a small part of the gap if it is mishandled at every step."""
        share = min(self._gap() / self._first_gap, 1)
        return max(0.01 * (1 - self._step.discount) * share, 1e-9)
