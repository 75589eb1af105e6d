"""The log-likelihood of episodes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import take
from omle_jax.data.episodes import Episodes
from omle_jax.inference import passes
from omle_jax.inference.encoding import Coded, Process, encode, encode_groups, kernel_inputs
from omle_jax.inference.linear import linear
from omle_jax.inference.sharding import varying_with
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla.guards import everywhere
from omle_jax.model.core import emitting
from omle_jax.model.pomdp import POMDP, check_model


def log_likelihood(
    model: POMDP, data: Episodes | None = None, *, log_emissions: Any = None
) -> Float[Array, " N"]:
    """log P(observations | actions) of each episode, in nats; -inf if the model rules it out.

    It works under `jit`, `vmap`, `grad`, `jvp` and `hessian`. Rewards and endings count as
    observations where the model emits them, and a measurement counts by its density. The policy's
    own factor does not depend on the model and is left out.

    Args:
        model: The POMDP.
        data: The episodes.
        log_emissions: `[N, L + 1, S]`, the log-probability of each step's observation in each
            state, in place of the model's own: the output of a neural encoder, say. `data` then
            gives the actions, lengths and rewards, and may be left out if there are none.
    """
    check_model(model)
    model = emitting(model)
    if log_emissions is not None or data is None:
        return _in_order(model, (encode(data, model, log_emissions),), None)
    places, groups = zip(*encode_groups(data, model), strict=True)
    order = np.argsort(np.concatenate(places)) if len(groups) > 1 else None
    return _in_order(model, groups, order)


@jax.jit
def _in_order(model: POMDP, groups: tuple[Coded, ...], order: Int[Array, " N"] | None) -> Array:
    # So that JAX adds up the gradients of devices that hold different episodes.
    process = varying_with(groups[0].steps, Process(model))
    inputs = (kernel_inputs(process, coded) for coded in groups)
    scores = jnp.concatenate([_scores(take(tables, None), coded) for tables, coded in inputs])
    return scores if order is None else scores[order]


def _unweighted(tables: Tables, coded: Coded, gradient: bool) -> tuple[Array, Any]:
    ones = jnp.ones_like(coded.steps[None], tables.initial.dtype)
    result = passes.run(tables, coded, ones, scores=True, gradient=gradient)
    return jnp.asarray(result.scores)[0], result.gradient


@jax.custom_jvp
def _scores(tables: Tables, coded: Coded) -> Float[Array, " N"]:
    return _unweighted(tables, coded, gradient=False)[0]


@_scores.defjvp
def _differentiated(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Most losses are a sum or a mean, so the pass that gives the scores gives the gradient of
    their sum too. Only unequal cotangents need a second pass."""
    scores, of_sum = _unweighted(primals[0], primals[1], gradient=True)
    return scores, linear(_forward, _backward, scores, (*primals, of_sum), tangents[0])


def _forward(fixed: tuple[Tables, Coded, Tables], tangent: Tables) -> Float[Array, " N"]:
    tables, coded, _ = fixed
    return jax.jvp(lambda tables: _unweighted(tables, coded, False)[0], (tables,), (tangent,))[1]


def _backward(fixed: tuple[Tables, Coded, Tables], weights: Float[Array, " N"]) -> Tables:
    tables, coded, of_sum = fixed
    return jax.lax.cond(
        everywhere(weights == weights[0]),
        lambda: jax.tree.map(lambda slope: slope * weights[0], of_sum),
        lambda: passes.run(tables, coded, weights[None], gradient=True).gradient,
    )
