"""Fitting by gradient ascent with an optax optimiser, from a batch of starts."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from omle_jax.base.arrays import AnyArray, choose, take
from omle_jax.families.factors import normalised
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.model.family import Rows
from omle_jax.search.em import Climb, log_prior

LBFGS = optax.lbfgs()


def to_logits(space: ModelSpace, parameters: Parameters) -> Parameters:
    """Parameters that a gradient step may move freely: logits, or a user's own."""
    return jax.tree.map(lambda t: jnp.log(t + 1e-30), parameters) if space.tabular else parameters


def from_logits(space: ModelSpace, logits: Parameters) -> Parameters:
    """The inverse of `to_logits`."""
    if not space.tabular:
        return logits
    return normalised(space, jax.tree.map(lambda t: jax.nn.softmax(t) + 1e-30, logits))


@eqx.filter_jit
def gradient_ascent(
    space: ModelSpace,
    starts: Parameters,
    batch: Batch,
    iterations: AnyArray,
    prior: Rows | None,
    optimizer: optax.GradientTransformation,
    optimizer_state: Any = None,
) -> tuple[Climb, tuple[Parameters, Any]]:
    """Score `iterations` iterates of each start. Also returns where to carry on from.

    To carry on, pass that pair as `optimizer_state`; `starts` then only gives the shapes.
    """
    optimizer = optax.with_extra_args_support(optimizer)
    # The loss is per step of data, so that a learning rate means the same for every log.
    size = (batch.weights * (batch.coded.steps + 1)).sum()

    def loss(logits: Parameters) -> tuple[Array, Climb]:
        parameters = from_logits(space, logits)
        score = space.log_likelihood(take(parameters, None), batch)[0]
        objective = score + (log_prior(parameters, prior, space.free) if space.tabular else 0)
        penalty, allowed = space.shortfall(parameters)
        usable = jnp.where(allowed & jnp.isfinite(objective), objective, -jnp.inf)
        return 100 * penalty - objective / size, Climb(parameters, usable, score, None)

    def step(logits: Parameters, state: Any) -> tuple[Parameters, Any, Climb]:
        (value, reached), slope = jax.value_and_grad(loss, has_aux=True)(logits)
        updates, state = optimizer.update(
            slope, state, logits, value=value, grad=slope, value_fn=lambda logits: loss(logits)[0]
        )
        return optax.apply_updates(logits, updates), state, reached

    def iterate(_: Array, carry: tuple) -> tuple:
        logits, state, reached = jax.vmap(step)(*carry[0])
        return (logits, state), choose(reached.objective > carry[1].objective, reached, carry[1])

    if optimizer_state is None:
        logits = to_logits(space, starts)
        optimizer_state = logits, jax.vmap(optimizer.init)(logits)
    worst = jnp.full(len(jax.tree.leaves(starts)[0]), -jnp.inf, size.dtype)
    carry = jax.lax.fori_loop(
        0, iterations, iterate, (optimizer_state, Climb(starts, worst, worst, None))
    )
    return carry[1], carry[0]
