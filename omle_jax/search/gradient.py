"""Fitting by gradient ascent with an optax optimiser, from a population of starts."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from omle_jax.base.arrays import choose
from omle_jax.families.base import Family, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.search.em import Fits, unscored


@eqx.filter_jit
def gradient_ascent(
    family: Family,
    starts: Parameters,
    batch: Batch,
    iterations: Any,
    optimizer: optax.GradientTransformation,
    optimizer_state: Any = None,
) -> tuple[Fits, tuple[Parameters, Any]]:
    """Score `iterations` iterates of each start. Also returns where to carry on from.

    To carry on, pass that pair as `optimizer_state`; `starts` then only gives the shapes. The fits'
    counts are left at 0.
    """
    optimizer = optax.with_extra_args_support(optimizer)
    # The loss is per step of data, so that a learning rate means the same for every log.
    size = (batch.weights * (batch.coded.steps + 1)).sum()
    none = unscored(family, starts)

    def loss(logits: Parameters) -> tuple[Array, Fits]:
        parameters = family.from_logits(logits)
        score = family.log_likelihood(parameters[None], batch)[0]
        objective = score + family.log_prior(parameters)
        usable = family.project(parameters, none.counts[0])[1] & jnp.isfinite(objective)
        reached = Fits(parameters, jnp.where(usable, objective, -jnp.inf), score, none.counts[0])
        return -objective / size, reached

    def step(logits: Parameters, state: Any) -> tuple[Parameters, Any, Fits]:
        (value, reached), slope = jax.value_and_grad(loss, has_aux=True)(logits)
        updates, state = optimizer.update(
            slope, state, logits, value=value, grad=slope, value_fn=lambda logits: loss(logits)[0]
        )
        return optax.apply_updates(logits, updates), state, reached

    def iterate(_: Array, carry: tuple) -> tuple:
        logits, state, reached = jax.vmap(step)(*carry[0])
        return (logits, state), choose(reached.objective > carry[1].objective, reached, carry[1])

    if optimizer_state is None:
        logits = family.to_logits(starts)
        optimizer_state = logits, jax.vmap(optimizer.init)(logits)
    return jax.lax.fori_loop(0, iterations, iterate, (optimizer_state, none))[::-1]
