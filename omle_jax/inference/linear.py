"""A linear map whose transpose is given, so that forward and reverse mode can run different code.

`jax.custom_vjp` has no forward mode, and `jax.custom_derivatives.linear_call` no rule for `vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


def linear(forward: Callable, backward: Callable, like: Array, fixed: Any, tangent: Any) -> Array:
    """`forward(fixed, tangent)`, which has the type of `like`.

    Its transpose is `backward(fixed, cotangent)`.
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


def _differentiated(primals: Any, tangents: Any, **rules: Any) -> tuple[Array, Array]:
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
ad.primitive_jvps[_linear] = _differentiated
ad.primitive_transposes[_linear] = _transposed
batching.primitive_batchers[_linear] = _batched
