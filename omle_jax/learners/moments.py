"""OOM-UCB's confidence set: models whose operators agree with counts (Jin et al., C.2)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.analysis.operators import one_step_operators
from omle_jax.base.arrays import contract, float_type
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.model.pomdp import POMDP
from omle_jax.model.symbols import stacked
from omle_jax.model.task import Task


class Moments(NamedTuple):
    """Counts of observations around each probed step, and the radii of the set.

    Attributes:
        first: The first observations of all episodes; the paper's n.
        pairs: N_h(a, ã), by step, action, earlier action, observation and earlier observation.
        triples: M_h(o, a, ã), by step, action, earlier action, observation, next and earlier one.
        radii: β_k and γ_k.
        rounds: The paper's k.
    """

    first: Float[np.ndarray, " O"]
    pairs: Float[np.ndarray, "horizon A A O O"]
    triples: Float[np.ndarray, "horizon A A O O O"]
    radii: Float[np.ndarray, " 2"]
    rounds: Float[np.ndarray, ""]


def no_moments(task: Task) -> Moments:
    """The counts before any episode."""
    actions, seen = len(task.spaces.actions), len(task.spaces.observations)
    pairs = (task.horizon, actions, actions, seen, seen)
    return Moments(
        *(np.zeros(shape, float_type()) for shape in (seen, pairs, (*pairs, seen), 2, ()))
    )


def squared_residuals(model: POMDP, moments: Moments) -> Float[Array, " constraints"]:
    """Each constraint's residual over its radius, squared. In the set all are at most 1."""
    horizon = len(moments.pairs)
    transition, emission = stacked(model.transition, 3), stacked(model.emission, 2)
    b0, operators = one_step_operators(
        model.initial,
        jnp.broadcast_to(transition, (horizon, *transition.shape[1:])),
        jnp.broadcast_to(emission, (horizon + 1, *emission.shape[1:])),
    )
    # Every episode shows a first observation, so k rounds' worth is scaled from all of them.
    start = moments.rounds * (b0 - moments.first / jnp.maximum(moments.first.sum(), 1))
    steps = contract("haonp,habpe->habone", operators, moments.pairs) - moments.triples
    return jnp.append(
        (steps**2).sum((-2, -1)) / moments.radii[1] ** 2, (start**2).sum() / moments.radii[0] ** 2
    )


def moment_score(space: ModelSpace, stack: Parameters, moments: Moments) -> Float[Array, " M"]:
    """Minus each model's largest squared residual. Its gradient is that of a smooth maximum."""

    def score(parameters: Parameters) -> Array:
        squares = squared_residuals(space.model(parameters), moments)
        top = jax.lax.stop_gradient(squares.max())
        smooth = (jax.lax.stop_gradient(jax.nn.softmax(8 * squares / (top + 1e-9))) * squares).sum()
        return -(top + smooth - jax.lax.stop_gradient(smooth))

    return jax.vmap(score)(stack)
