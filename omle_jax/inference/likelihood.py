"""The log-likelihood of episodes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import take
from omle_jax.data.episodes import Episodes
from omle_jax.inference import passes
from omle_jax.inference.encoding import Coded, encode_groups
from omle_jax.inference.linear import linear
from omle_jax.inference.sharding import varying_with
from omle_jax.inference.tables import Tables, tables_of
from omle_jax.inference.xla.guards import everywhere
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.symbols import emitting


def log_likelihood(model: POMDP, data: Episodes) -> Float[Array, " N"]:
    """log P(observations | actions) of each episode, in nats; -inf if the model rules it out.

    It works under `jit`, `vmap`, `grad`, `jvp` and `hessian`, in memory that does not grow with
    the number of episodes. Rewards and endings count as observations where the model emits them.
    The policy's own factor does not depend on the model and is left out.
    """
    check_model(model)
    model = emitting(model)
    places, groups = zip(*encode_groups(data, model), strict=True)
    order = np.argsort(np.concatenate(places)) if len(groups) > 1 else None
    return _in_order(model, groups, order)


@jax.jit
def _in_order(model: POMDP, groups: tuple[Coded, ...], order: Int[Array, " N"] | None) -> Array:
    # So that JAX adds up the gradients of devices that hold different episodes.
    tables = varying_with(groups[0].steps, take(tables_of(model), None))
    scores = jnp.concatenate([_scores(tables, coded) for coded in groups])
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
