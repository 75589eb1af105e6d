"""Observable operators: a POMDP written in terms of what can be seen (Liu et al., 5.1)."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import at_step, contract, is_traced, namespace
from omle_jax.base.checks import check_count, check_memory
from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.model.core import joint, stacked
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import Spaces, match

# Below this share of the largest singular value, σ is lost in the rounding of float32 tables.
_RANK_TOLERANCE = 1e-5


class ObservableOperators(Summarised, eqx.Module):
    """What `observable_operators` returns.

    A vector's U = A^(m-1) * O^m entries are the probabilities of the next m observations given the
    m - 1 actions between them. They are in the order of an array `[A] * (m - 1) + [O] * m`.

    Attributes:
        b0: `[U]`, the vector before anything is seen.
        B: `[steps, A, O, U, U]`. `B[h, a, o] @ b` moves a vector past the observation `o` at step
            `h` and the action `a` after it. `steps` is `horizon + 1 - m`, or 1 if `stationary`.
        window: The papers' m.
        stationary: Whether one set of operators serves every step.
        spaces: The model's labels.
    """

    b0: Float[np.ndarray | Array, " U"]
    B: Float[np.ndarray | Array, "steps A O U U"]
    window: int = eqx.field(static=True)
    stationary: bool = eqx.field(static=True)
    spaces: Spaces = eqx.field(static=True)

    def probability(self, data: Episodes) -> Float[np.ndarray, " N"]:
        """P(observations | actions) of each episode, by Liu et al., eq. 5 and 36.

        Nothing is rescaled, so it underflows on long episodes, where `log_likelihood` does not.
        """
        check_episodes(data)
        longest, most = int(data.steps.max()), len(self.B) + self.window - 1
        if not self.stationary and longest > most:
            raise ValueError(
                f"{data.name(data.steps.argmax())} has {longest} actions, but the operators "
                f"cover only {most}"
            )
        owners = ("the data", "the model")
        if data.spaces.channels:
            raise ValueError("operators take no channels; log_likelihood scores such episodes")
        seen = match("observation", data.spaces.observations, self.spaces.observations, owners)
        taken = match("action", data.spaces.actions, self.spaces.actions, owners)
        # An observation is a row of weights: one-hot if it was seen, and all ones if not.
        count = len(self.spaces.observations)
        weights = np.vstack([np.eye(count)[seen], np.ones(count)])
        episodes = zip(data.observations, data.actions, data.steps, strict=True)
        rows = ((weights[shown[: n + 1]], taken[actions[:n]]) for shown, actions, n in episodes)
        return np.array([self._probability(*own) for own in rows])

    def _probability(self, weights: np.ndarray, actions: np.ndarray) -> float:
        vector, operators = np.asarray(self.b0), np.asarray(self.B)
        moves = max(len(weights) - self.window, 0)
        for step in range(moves):
            vector = weights[step] @ (at_step(operators, step)[actions[step]] @ vector)
        sizes = [len(self.spaces.actions)] * (self.window - 1) + [weights.shape[1]] * self.window
        # Actions past the end of a short episode cannot matter, so the first one stands for them.
        last = np.pad(actions[moves:], (0, self.window - 1 - len(actions[moves:])))
        table = vector.reshape(sizes)[tuple(last)]
        for row in weights[moves:]:
            table = np.tensordot(row, table, 1)
        return float(table.sum())

    def _facts(self) -> dict[str, Any]:
        return {
            "window": self.window,
            "vector length": len(self.b0),
            "steps": "any (stationary)" if self.stationary else len(self.B),
        }


def observable_operators(model: POMDP, window: int = 1) -> ObservableOperators:
    """The operators B and the vector b0 of Liu et al., 5.1 for `window` 1 and eq. 35 beyond it.

    They are for analysis, and are computed in float64 unless the model is traced.

    Args:
        model: The papers' kind: emissions depend on the state alone, and no episode ends early.
            It must be revealing at `window`, since the operators use a pseudo-inverse.
        window: The papers' m, in observations.

    Returns:
        `.b0`, `[U]`, and `.B`, `[steps, A, O, U, U]`, with U = A^(m-1) * O^m; and
        `.probability(episodes)`.
    """
    check_model(model)
    model = joint(model)
    spaces = model.spaces
    if model.emission_given != "state" or model.terminal or spaces.ends or spaces.rewards:
        raise ValueError(
            'observable operators need emission_given="state", with no terminal states and no '
            "emitted rewards or endings; log_likelihood scores episodes in any model"
        )
    horizon = None if model.stationary else model.horizon
    window = check_count("window", window, most=64 if horizon is None else min(horizon + 1, 64))
    steps = 1 if horizon is None else horizon + 1 - window
    actions, observations = len(spaces.actions), len(spaces.observations)
    size = float(actions) ** (window - 1) * float(observations) ** window
    per_step = size * (actions * observations * size * bool(steps) + model.states)
    check_memory(f"a set of operators of window {window}", 16 * (steps + 1) * per_step)

    xp = namespace(model)
    dtype = model.initial.dtype if is_traced(model) else np.float64

    def every_step(table: Any, rank: int, count: int) -> Any:
        table = xp.asarray(stacked(table, rank), dtype)
        return xp.broadcast_to(table, (count, *table.shape[1:]))

    transition = every_step(model.transition, 3, steps + window - 1)
    emission = every_step(model.emission, 2, steps + window)
    futures = _futures(transition, emission, window)
    if not is_traced(model):
        _check_revealing(futures, window)
    initial = xp.asarray(model.initial, dtype)
    b0, operators = _operators(initial, transition[:steps], emission[:steps], futures)
    return ObservableOperators(b0, operators, window, horizon is None, spaces)


def one_step_operators(
    initial: Float[Any, " S"], transition: Float[Any, "H A S S"], emission: Float[Any, "H+1 S O"]
) -> tuple[Float[Any, " O"], Float[Any, "H A O O O"]]:
    """b0 and B of Liu et al., 5.1, unchecked and differentiable.

    `B[h, a, o]` has a row for each observation at step `h + 1` and a column for each at step `h`.
    """
    return _operators(initial, transition, emission[:-1], emission)


def _operators(initial: Any, transition: Any, emission: Any, futures: Any) -> tuple[Any, Any]:
    """Eq. 35, with `futures[h]`, `[S, U]`, as the transpose of M_h."""
    before = futures[:-1]
    # A solve, since the derivative of an SVD is NaN where singular values repeat.
    inverse = namespace(futures).linalg.solve(contract("hsu,htu->hst", before, before), before)
    ahead = contract("hast,htv->hasv", transition, futures[1:])
    return (
        contract("s,su->u", initial, futures[0]),
        contract("hasv,hso,hsu->haovu", ahead, emission, inverse),
    )


def _futures(transition: Any, emission: Any, window: int) -> Any:
    """The transposes of the matrices M_h of eq. 34, as `[len(emission) + 1 - window, S, U]`."""
    futures = emission[:, :, None, :]
    for _ in range(window - 1):
        count, states, plans, outcomes = futures[1:].shape
        ahead = contract("hast,htpq->hsapq", transition[:count], futures[1:])
        futures = contract("hso,hsapq->hsapoq", emission[:count], ahead).reshape(
            count, states, transition.shape[1] * plans, emission.shape[2] * outcomes
        )
    return futures.reshape(*futures.shape[:2], -1)


def _check_revealing(futures: np.ndarray, window: int) -> None:
    ranks = np.linalg.matrix_rank(futures, rtol=_RANK_TOLERANCE)
    states = futures.shape[1]
    if ranks.min() < states:
        raise ValueError(
            f"the model is not revealing at window {window}: at step {int(ranks.argmin())} the "
            f"observations span only {ranks.min()} of its {states} states' dimensions; try a "
            "window at which revealing(model, window) is positive"
        )
