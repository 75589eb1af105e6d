"""A model as the host's planner takes it: in float64, with its rewards mapped to [0, 1]."""

import math
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import at_step, replaced
from omle_jax.model.dynamics import dynamics
from omle_jax.model.joint import joint
from omle_jax.model.pomdp import POMDP
from omle_jax.planning.steps import IMPOSSIBLE, Step
from omle_jax.planning.tables import make_step

# Tables of more entries than this are read as they are stored, without a float64 copy.
_COPIED_UP_TO = 1 << 22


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
        process = dynamics(_widened(joint(model)))
        reward = process.reward / process.transition.sum(-1, dtype=np.float64)
        ends = bool(model.terminal) or model.spaces.ends
        span = np.append(reward, [0] * ends)
        low, high = span.min(), span.max()
        # Rewards that differ only by rounding count as equal.
        self.scale = float(high - low) if high - low > 1e-13 * abs(high) else 1.0
        shift, discount = 0.0 if ends else float(low), float(process.discount)
        self.spread = float(np.ptp(np.append(reward.max(1), [0] * ends))) / self.scale
        tables = process.transition, process.emission, (reward - shift) / self.scale
        self.steps: list[Step] = [
            make_step(discount, *(at_step(table, index) for table in tables))
            for index in range(max(map(len, tables)))
        ]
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


def _widened(model: POMDP) -> POMDP:
    """NumPy tables in float64, with rows that sum to 1 there: float32's leak over many steps.

    The transitions are left for `make_step`, which may keep only those that are not 0.
    """

    def wide(table: Any) -> np.ndarray:
        return np.asarray(table, np.float64 if np.size(table) <= _COPIED_UP_TO else None)

    transition = np.asarray(model.transition)
    model = jax.tree.map(wide, replaced(model, transition=None))
    rows = {name: getattr(model, name) for name in ("initial", "emission", "first_emission")}
    rows = jax.tree.map(lambda table: table / table.sum(-1, np.float64, keepdims=True), rows)
    return replaced(model, transition=transition, **rows)
