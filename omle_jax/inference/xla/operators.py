"""A step as the look-up of an S×S operator. It suits few states, and emissions by move.

Every array has a last axis of M models, which fills the vector registers when the states do not.
Where the operators are few, their products are tabulated, so that one look-up covers several steps.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import EXACT, summed
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla.guards import UNIT, add_rows, floor, rescaling, rows, tiny

Operators = Float[Array, "operators S S M"]
Beliefs = Float[Array, "B S M"]

_MOST_UNROLLED = 16
_MOST_ENTRIES = 2**17  # of a table of products, so that it stays in a core's own cache
_USES_PER_PRODUCT = 16  # at least, to repay building it


def count(tables: Tables) -> int:
    """The number of operators: one for every step, action and code, then the identity."""
    steps = max(tables.transition.shape[1], tables.emission.shape[1])
    return steps * tables.transition.shape[2] * tables.emission.shape[-1] + 1


def steps_to_merge(tables: Tables, episodes: int, length: int) -> int:
    """How many steps one look-up should cover."""

    def pays(steps: int) -> bool:
        products = count(tables) ** steps
        fits = products * tables.initial.size * tables.initial.shape[1] <= _MOST_ENTRIES
        return (
            fits and steps <= length and products * _USES_PER_PRODUCT * steps <= length * episodes
        )

    return max(steps for steps in range(1, 7) if steps == 1 or pays(steps))


def parameters(
    tables: Tables, merge: int, gradient: bool
) -> tuple[Float[Array, "first S M"], Operators]:
    """P(o₀, s₀), and the product of every sequence of `merge` operators P(symbol, s' | s, a)."""
    initial, first, transition, emission = (jnp.moveaxis(t, 0, -1) for t in jax.tree.leaves(tables))
    times = _widened if gradient else jnp.multiply  # a custom gradient bars forward mode
    joint = times(transition[:, :, None], jnp.moveaxis(emission, 4, 2))
    identity = jnp.broadcast_to(
        jnp.eye(len(initial), dtype=joint.dtype)[..., None], joint.shape[3:]
    )
    table = result = jnp.concatenate([joint.reshape(-1, *identity.shape), identity[None]])
    for _ in range(merge - 1):
        result = jnp.einsum("asum,butm->abstm", result, table, precision=EXACT)
        result = result.reshape(-1, *identity.shape)
    return jnp.swapaxes(first, 0, 1) * initial[None], result


def forward(
    tables: Tables, merge: int, parameters: tuple[Array, Operators], block: Coded
) -> tuple[Float[Array, "M B"], Float[Array, ""], Callable]:
    """A block's scores, the logarithm of its least likely step, and its backward pass."""
    (first, table), index = parameters, _indices(tables, block, merge)

    def step(mass: Beliefs, index: Array) -> tuple[Beliefs, tuple]:
        scale, log = rescaling(summed(mass, 1))
        belief = mass * scale[:, None]
        return _apply(table, index, belief), (belief, scale, log)

    mass, (beliefs, scales, logs) = jax.lax.scan(step, rows(first, block.first[:, 0]), index)
    last_scale, last_log = rescaling(summed(mass, 1))

    def backward(weights: Float[Array, "#M B"]) -> tuple[tuple, Beliefs]:
        # An operator's entry may have underflowed, and the message must not overlook its path.
        transposed, weights = jnp.swapaxes(table, 1, 2) + 4 * tiny(table), weights.T[:, None]

        def step(carry: tuple[Beliefs, Operators], inputs: tuple) -> tuple[tuple, None]:
            (message, gradient), (index, belief, scale) = carry, inputs
            gradient = add_rows(gradient, index, (belief * weights)[:, :, None] * message[:, None])
            message = (_apply(transposed, index, message) + floor(table)) * scale[:, None]
            return (message, gradient), None

        last = jnp.broadcast_to(UNIT * last_scale[:, None], mass.shape), jnp.zeros_like(table)
        message, gradient = jax.lax.scan(step, last, (index, beliefs, scales), reverse=True)[0]
        by_first = add_rows(jnp.zeros_like(first), block.first[:, 0], message * weights)
        return (by_first, gradient), message

    # One reduction, not a running sum, which drifts in float32 over a million steps.
    least = jnp.minimum(logs.min(initial=0), last_log.min())
    return (summed(logs, 0) + last_log).T, least, backward


def _indices(tables: Tables, block: Coded, merge: int) -> Int[Array, "merged B"]:
    """Which operator each look-up takes. Padding takes the identity."""
    identity, codes = count(tables) - 1, tables.emission.shape[-1]
    each_step = tables.transition.shape[2] * codes
    step = jnp.arange(block.actions.shape[1], dtype=jnp.int32)[:, None]
    index = block.actions.T * codes + block.symbols[..., 0].T
    if identity > each_step:
        index += jnp.minimum(step, identity // each_step - 1) * each_step
    index = jnp.where(step < block.steps[None], index, identity)
    index = jnp.pad(index, ((0, -len(index) % merge), (0, 0)), constant_values=identity)
    digits = (index[offset::merge] for offset in range(merge))
    return functools.reduce(lambda high, low: high * (identity + 1) + low, digits)


def _apply(table: Operators, index: Int[Array, " B"], belief: Beliefs) -> Beliefs:
    if table.shape[1] > _MOST_UNROLLED or jax.default_backend() != "cpu":
        return (belief[:, :, None] * rows(table, index)).sum(1)
    # Written out, this compiles to one loop that never stores a matrix per episode.
    terms = (belief[:, s, None] * rows(table[:, s], index) for s in range(table.shape[1]))
    return functools.reduce(operator.add, terms)


@jax.custom_vjp
def _widened(left: Array, right: Array) -> Array:
    """A broadcast product whose gradient is `summed`."""
    return left * right


def _narrowed(factors: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    def shrunk(values: Array, like: Array) -> Array:
        for axis in range(like.ndim):
            if like.shape[axis] < values.shape[axis]:
                values = jnp.expand_dims(summed(values, axis), axis)
        return values

    left, right = factors
    return shrunk(slope * right, left), shrunk(slope * left, right)


_widened.defvjp(lambda left, right: (left * right, (left, right)), _narrowed)
