"""Both bounds for a finite horizon. A sweep draws beliefs for every step, then backs them up."""

from collections.abc import Callable, Iterator

import numpy as np

from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces
from omle_jax.planning.export import layered_policy
from omle_jax.planning.layers import Layer
from omle_jax.planning.lower_bound import dominators, opening_nodes
from omle_jax.planning.problem import Problem
from omle_jax.planning.sampling import Front, followed, gathered, played, thinned, width_at
from omle_jax.planning.steps import IMPOSSIBLE
from omle_jax.planning.upper_bound import UpperBound

# Beside the policy's own action, which has weight 1, its play branches into the action that the
# upper bound favours and a random one, with these weights.
OPTIMISM, EXPLORATION = 0.3, 0.05


class FiniteBounds:
    """Both bounds at every step, as `schedule.Bounds`.

    Attributes:
        value: The best policy's exact value.
        upper_bound: No policy earns more.
    """

    patience, useful, reserve = 2, 1.0, 0.0

    def __init__(self, problem: Problem, check: Callable[[], None]) -> None:
        self._steps, self._opening, self._check = problem.steps, problem.opening, check
        self._rng = np.random.default_rng(0)
        self._root = Front(problem.roots, problem.chances, np.ones(len(problem.roots)))
        self._layers: list[Layer] = []
        self._uppers: list[UpperBound] = []
        for step in reversed(self._steps):
            self._layers.append(Layer(step, self._layers[-1] if self._layers else None))
            self._uppers.append(UpperBound(step, self._uppers[-1] if self._uppers else None))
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

        def expand(index: int, front: Front) -> Iterator[Front]:
            return self._undecided(index, front, slack)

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
        self, width: int, expand: Callable[[int, Front], Iterator[Front]]
    ) -> list[np.ndarray]:
        # The last step needs no beliefs: both bounds are exact there.
        fronts = [thinned([self._root], width, self._rng)]
        for index, step in enumerate(self._steps[:-2]):
            here = width_at(index + 1, width, step.discount)
            front = gathered(expand(index, fronts[-1]), here, self._rng, self._check)
            if not len(front.beliefs):
                break
            fronts.append(front._replace(weight=front.weight / front.weight.max()))
        return [front.beliefs for front in fronts[: len(self._steps) - 1]]

    def _played(self, index: int, front: Front) -> Iterator[Front]:
        step = self._steps[index]
        own = self._layers[index].action(front.beliefs)
        hoped = self._uppers[index].action(front.beliefs)
        return followed(step, front, played(own, hoped, step, OPTIMISM, EXPLORATION, self._rng))

    def _undecided(self, index: int, front: Front, slack: float) -> Iterator[Front]:
        step = self._steps[index]
        worth = step.discount**index
        for rows, out in step.outcomes(front.beliefs):
            beliefs, outcomes = front.beliefs[rows], out.widened(slice(None), step.states)
            lower = self._layers[index + 1].value(out.beliefs, out.states)
            upper = self._uppers[index + 1].value(outcomes)
            assured = step.action_values(beliefs, out, lower).max(1, keepdims=True)
            promise = step.action_values(beliefs, out, upper) - assured
            promise[promise * worth <= slack] = 0
            share = (promise / np.maximum(promise.max(1, keepdims=True), IMPOSSIBLE)) ** 2
            weight = front.weight[rows[out.parent]] * share[out.parent, out.action] * out.chance
            gap = upper - lower
            open_ = (weight > 0) & (gap * worth * step.discount > slack)
            yield Front(outcomes[open_], weight[open_], gap[open_])

    def _back(self, fronts: list[np.ndarray], width: int, upper: bool) -> None:
        for index in reversed(range(len(fronts))):
            step, beliefs = self._steps[index], fronts[index]
            # The certain states tighten the bound at every belief, and give nodes for surprises.
            if 2 * step.states <= width_at(index, width, step.discount):
                beliefs = np.concatenate([np.eye(step.states), beliefs])
            self._layers[index].improve(step, beliefs, self._layers[index + 1], self._check)
            if upper:
                self._uppers[index].tighten(step, beliefs, self._uppers[index + 1], self._check)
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
