"""The likelihood as a product of looked-up S×S operators. It suits few states.

Every array has a last axis of M models. With two or four states that axis is what fills the vector
registers, so a search from sixteen starts costs far less than sixteen searches.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import summed
from omle_jax.inference.encoding import Coded, Tables
from omle_jax.inference.scaling import add_rows, capped, reciprocal, rows

Operators = Float[Array, "operators S S M"]
Beliefs = Float[Array, "B S M"]

_MOST_UNROLLED = 16


def operators(tables: Tables) -> tuple[Float[Array, "first S M"], Operators]:
    """P(o₀, s₀), and P(symbol, s' | s, a) for every step, action and code, then the identity."""
    joint = _product(tables.transition[:, :, None], jnp.moveaxis(tables.emission, 4, 2))
    states, models = tables.initial.shape
    identity = jnp.broadcast_to(jnp.eye(states, dtype=joint.dtype)[..., None], joint.shape[3:])
    table = jnp.concatenate([joint.reshape(-1, states, states, models), identity[None]])
    return jnp.swapaxes(tables.first, 0, 1) * tables.initial, table


@jax.custom_vjp
def _product(left: Array, right: Array) -> Array:
    """A broadcast product whose gradient is `summed`."""
    return left * right


def _product_backward(factors: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    def shrunk(values: Array, like: Array) -> Array:
        for axis in range(like.ndim):
            if like.shape[axis] < values.shape[axis]:
                values = jnp.expand_dims(summed(values, axis), axis)
        return values

    left, right = factors
    return shrunk(slope * right, left), shrunk(slope * left, right)


_product.defvjp(lambda left, right: (left * right, (left, right)), _product_backward)


def indices(tables: Tables, coded: Coded) -> Int[Array, "L B"]:
    """Which operator each step applies. Padding applies the identity."""
    steps = max(len(tables.transition), len(tables.emission))
    actions, codes = tables.transition.shape[1], tables.emission.shape[4]
    step = jnp.arange(coded.actions.shape[1], dtype=jnp.int32)[:, None]
    index = coded.actions.T.astype(jnp.int32) * codes + coded.symbols.T
    if steps > 1:
        index += step * actions * codes
    return jnp.where(step < coded.steps, index, steps * actions * codes)


@jax.custom_vjp
def chain(table: Operators, start: Beliefs, index: Int[Array, "L B"]) -> Float[Array, "B M"]:
    """The logarithm of `start` times each episode's operators, summed over the last state."""
    return _forward(table, start, index)[0]


def _apply(table: Operators, index: Int[Array, " B"], belief: Beliefs) -> Beliefs:
    if table.shape[1] > _MOST_UNROLLED or jax.default_backend() != "cpu":
        return (belief[:, :, None] * rows(table, index)).sum(1)
    # Written out, this compiles to one loop that never stores a matrix per episode.
    terms = (belief[:, s, None] * rows(table[:, s], index) for s in range(table.shape[1]))
    return functools.reduce(operator.add, terms)


def _forward(table: Operators, start: Beliefs, index: Int[Array, "L B"]) -> tuple[Array, tuple]:
    def step(mass: Beliefs, index: Array) -> tuple[Beliefs, tuple]:
        total = summed(mass, 1)
        scale = reciprocal(total)
        belief = mass * scale[:, None]
        return _apply(table, index, belief), (belief, scale, jnp.log(total))

    mass, (beliefs, scales, logs) = jax.lax.scan(step, start, index)
    last = summed(mass, 1)
    # One reduction, not a running sum, which drifts in float32 over a million steps.
    return summed(logs, 0) + jnp.log(last), (table, index, beliefs, scales, last)


def _backward(saved: tuple, weights: Float[Array, "B M"]) -> tuple[Operators, Beliefs, None]:
    table, index, beliefs, scales, last = saved
    transposed = jnp.swapaxes(table, 1, 2)

    def step(carry: tuple[Beliefs, Operators], inputs: tuple) -> tuple[tuple, None]:
        (message, gradient), (index, belief, scale) = carry, inputs
        gradient = add_rows(gradient, index, belief[:, :, None] * message[:, None])
        message = capped(_apply(transposed, index, message) * scale[:, None])
        return (message, gradient), None

    message = jnp.broadcast_to(capped(weights * reciprocal(last))[:, None], beliefs.shape[1:])
    (message, gradient), _ = jax.lax.scan(
        step, (message, jnp.zeros_like(table)), (index, beliefs, scales), reverse=True
    )
    return capped(gradient), message, None


chain.defvjp(_forward, _backward)
