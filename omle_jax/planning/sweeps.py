"""Sweeps: go forward to choose beliefs for every step, then back to improve the bounds at them."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from omle_jax.model.dynamics import Dynamics
from omle_jax.planning.lower_bound import Nodes, opening_nodes
from omle_jax.planning.steps import IMPOSSIBLE, steps_of
from omle_jax.planning.upper_bound import SAME, Ceiling, fingerprint

# Beside the policy's own action, which has weight 1, its play branches into the action that the
# upper bound favours and a random one, with these weights.
OPTIMISM, EXPLORATION = 0.3, 0.05
# However much a step is discounted, it may have this many beliefs.
NARROWEST = 16


class OutOfTime(Exception):
    """The deadline passed during a sweep. Both bounds are still valid."""


class Front(NamedTuple):
    """Beliefs `[B, S]` at one step, how often each is reached, and what is at stake there."""

    beliefs: np.ndarray
    weight: np.ndarray
    stake: np.ndarray


class Bounds:
    """Both bounds at every step, and the two kinds of sweep that improve them.

    Attributes:
        nodes: The lower bound at each step.
        start: The best policy's first nodes, by first observation, as rows of `nodes[0].links`.
        value: That policy's exact value.
        upper_bound: No policy earns more.
    """

    def __init__(self, process: Dynamics, deadline: float) -> None:
        self._steps = steps_of(process)
        self._deadline = deadline
        self._rng = np.random.default_rng(0)
        self._opening = np.asarray(process.opening)
        self._opening_reward = float(process.opening_reward)
        chance = self._opening.sum(1)
        seen = chance > IMPOSSIBLE
        self._root = Front(
            self._opening[seen] / chance[seen, None], chance[seen], np.ones(seen.sum())
        )

        self.nodes: list[Nodes] = []
        self._ceilings: list[Ceiling] = []
        for step in reversed(self._steps):
            self.nodes.append(Nodes(step, self.nodes[-1] if self.nodes else None))
            self._ceilings.append(Ceiling(step, self._ceilings[-1] if self._ceilings else None))
        self.nodes.reverse()
        self._ceilings.reverse()
        self.value, self.upper_bound = -np.inf, np.inf
        self._read_off()

    def improve(self, width: int) -> None:
        """Raise the lower bound at up to `width` beliefs a step, drawn from the policy's play."""
        self._back(self._forward(width, self._played), width, upper=False)

    def tighten(self, width: int, slack: float) -> None:
        """Improve both bounds at up to `width` beliefs a step, drawn from where they differ.

        Actions and beliefs that cannot add more than `slack` to the return are left out. If the
        rest fit in `width`, the gap closes to `slack`.
        """

        def expand(index: int, front: Front) -> Front:
            return self._undecided(index, front, slack)

        self._back(self._forward(width, expand), width, upper=True)

    def _forward(self, width: int, expand: Callable[[int, Front], Front]) -> list[np.ndarray]:
        # The last step needs no beliefs: both bounds are exact there.
        fronts = [self._thinned([self._root], width)]
        for index, step in enumerate(self._steps[:-2]):
            front = fronts[-1]
            parts = (
                expand(index, Front(*(field[rows] for field in front)))
                for rows in step.blocks(len(front.beliefs))
            )
            front = self._gathered(parts, self._width_at(index + 1, width))
            if not len(front.beliefs):
                break
            fronts.append(front._replace(weight=front.weight / front.weight.max()))
        return [front.beliefs for front in fronts[: len(self._steps) - 1]]

    def _width_at(self, index: int, width: int) -> int:
        # A step's error counts by its discount, and its cost grows as its width squared.
        narrowed = int(width * self._steps[0].discount ** (index / 3))
        return max(narrowed, min(width, NARROWEST))

    def _played(self, index: int, front: Front) -> Front:
        step, rows = self._steps[index], np.arange(len(front.beliefs))
        share = np.zeros((len(rows), step.actions))
        share[rows, self._rng.integers(step.actions, size=len(rows))] = EXPLORATION
        share[rows, self._ceilings[index].action(front.beliefs)] = OPTIMISM
        share[rows, self.nodes[index].action(front.beliefs)] = 1
        out = step.branches(front.beliefs, share > 0)
        weight = front.weight[out.parent] * share[out.parent, out.action] * out.chance
        return Front(out.beliefs, weight, np.ones_like(weight))

    def _undecided(self, index: int, front: Front, slack: float) -> Front:
        step = self._steps[index]
        out = step.branches(front.beliefs)
        lower = self.nodes[index + 1].value(out.beliefs)
        upper = self._ceilings[index + 1].value(out.beliefs)
        assured = step.action_values(front.beliefs, out, lower).max(1, keepdims=True)
        promise = step.action_values(front.beliefs, out, upper) - assured
        worth = step.discount**index
        promise[promise * worth <= slack] = 0
        share = (promise / np.maximum(promise.max(1, keepdims=True), IMPOSSIBLE)) ** 2
        weight = front.weight[out.parent] * share[out.parent, out.action] * out.chance
        gap = upper - lower
        open_ = (weight > 0) & (gap * worth * step.discount > slack)
        return Front(out.beliefs[open_], weight[open_], gap[open_])

    def _gathered(self, parts: Iterable[Front], width: int) -> Front:
        """Thin the parts as they come, so that memory follows `width` and not the branching."""
        pool: list[Front] = []
        for part in parts:
            self._check_clock()
            if sum(len(front.beliefs) for front in pool) > 4 * width:
                pool = [self._thinned(pool, 2 * width)]
            pool.append(part)
        return self._thinned(pool, width)

    def _thinned(self, parts: list[Front], width: int) -> Front:
        """Merge equal beliefs, and draw `width` of them by weight times stake, the largest first.

        This is priority sampling (Duffield, Lund and Thorup, 2007): large items are certain to
        stay, and each small one that stays takes on the weight of those that go.
        """
        beliefs, weight, stake = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
        _, kept, group = np.unique(
            np.rint(fingerprint(beliefs) / SAME), return_index=True, return_inverse=True
        )
        weight, stake = np.bincount(group, weight, len(kept)), stake[kept]
        size = np.maximum(weight * stake, IMPOSSIBLE)
        priority = size / (1 - self._rng.random(len(size)))
        order = np.argsort(-priority)
        if len(order) > width:
            size = np.maximum(size, priority[order[width]])
        order = order[:width]
        return Front(beliefs[kept[order]], size[order] / stake[order], stake[order])

    def _back(self, fronts: list[np.ndarray], width: int, upper: bool) -> None:
        for index in reversed(range(len(fronts))):
            step, beliefs, ahead = self._steps[index], fronts[index], self.nodes[index + 1]
            # The certain states tighten the bound at every belief, and give nodes for surprises.
            if 2 * step.states <= self._width_at(index, width):
                beliefs = np.concatenate([np.eye(step.states), beliefs])
            links, ceilings = [], []
            for rows in step.blocks(len(beliefs)):
                self._check_clock()
                out = step.branches(beliefs[rows])
                links.append(ahead.choose(step, beliefs[rows], out))
                if upper:
                    later = self._ceilings[index + 1].value(out.beliefs)
                    ceilings.append(step.action_values(beliefs[rows], out, later))
            self.nodes[index].add(step, beliefs, np.concatenate(links), ahead)
            if upper:
                self._ceilings[index].add(beliefs, np.concatenate(ceilings))
        self._read_off()

    def _read_off(self) -> None:
        """Keep the best policy and the least bound so far."""
        first = self.nodes[0]
        start = opening_nodes(first, self._opening)
        value = self._opening_reward + float(first.value(self._opening, start[:-1]).sum())
        if value >= self.value:
            self.value, self.start = value, first.ids[start]
        bound = float(self._root.weight @ self._ceilings[0].value(self._root.beliefs))
        # Rounding can leave a closed bound a hair below the value.
        self.upper_bound = max(self.value, min(self.upper_bound, self._opening_reward + bound))

    def _check_clock(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime
