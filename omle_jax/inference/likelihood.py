"""The log-likelihood of episodes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import take
from omle_jax.data.episodes import Episodes
from omle_jax.inference import passes
from omle_jax.inference.encoding import Coded, Process, encode, encode_groups, kernel_inputs
from omle_jax.inference.sharding import everywhere, varying_with
from omle_jax.inference.tables import Tables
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


def linear(forward: Callable, backward: Callable, like: Array, fixed: Any, tangent: Any) -> Array:
    """`forward(fixed, tangent)`, which has the type of `like`.

    Its transpose is `backward(fixed, cotangent)`, so forward and reverse mode run different code.
    `jax.custom_vjp` has no forward mode, and `linear_call` no rule for `vmap`.
    """
    constants, of_fixed = jax.tree.flatten(fixed)
    inputs, of_tangent = jax.tree.flatten(tangent)
    unflatten = jax.tree.unflatten
    return _linear.bind(
        like,
        *constants,
        *inputs,
        forward=lambda c, x: forward(unflatten(of_fixed, c), unflatten(of_tangent, x)),
        backward=lambda c, y: jax.tree.leaves(backward(unflatten(of_fixed, c), y)),
        count=len(constants),
    )


def _applied(_like: Array, *leaves: Array, forward: Callable, count: int, **_: Any) -> Array:
    return forward(leaves[:count], leaves[count:])


def _linear_tangent(primals: Any, tangents: Any, **rules: Any) -> tuple[Array, Array]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *leaves: _applied(*leaves, **rules), tuple(primals), tangents)


def _transposed(
    cotangent: Any, _like: Array, *leaves: Any, backward: Callable, count: int, **_: Any
) -> list[Any]:
    results = backward(leaves[:count], ad.instantiate_zeros(cotangent))
    pairs = zip(results, leaves[count:], strict=True)
    return [None] * (1 + count) + [r if ad.is_undefined_primal(x) else None for r, x in pairs]


def _batched(
    operands: Any, axes: Any, *, forward: Callable, backward: Callable, count: int
) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    like, *inputs = (
        jnp.broadcast_to(leaf, (size, *leaf.shape)) if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in [pairs[0], *pairs[1 + count :]]
    )
    in_axes = tuple(axes[1 : 1 + count]), 0
    rules = {"forward": jax.vmap(forward, in_axes), "backward": jax.vmap(backward, in_axes)}
    return _linear.bind(like, *operands[1 : 1 + count], *inputs, **rules, count=count), 0


_linear = Primitive("omle_linear")
_linear.def_impl(_applied)
_linear.def_abstract_eval(lambda like, *_, **__: like)
mlir.register_lowering(_linear, mlir.lower_fun(_applied, multiple_results=False))
ad.primitive_jvps[_linear] = _linear_tangent
ad.primitive_transposes[_linear] = _transposed
batching.primitive_batchers[_linear] = _batched
