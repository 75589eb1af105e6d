"""The forward-backward pass for one model and one episode, in numbers that cannot underflow.

It is the plainest version, and the slowest. It serves where the others cannot be trusted.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.base.arrays import replaced, summed
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla.wide import Wide


def first_factors(tables: Tables, episode: Coded) -> Float[Array, "1+C S"]:
    """What P(o₀, s₀) is the product of: the initial table and each channel's emission."""
    return jnp.concatenate([tables.initial[None], tables.first.T[episode.first]])


def step_factors(
    tables: Tables, episode: Coded, step: Array, stay: Array | None = None
) -> Float[Array, "1+C S S"]:
    """What P(symbol, s' | s, action) is the product of. Past the end the move is `stay`, which is
    the identity unless given."""
    moves, emissions = _places(tables, episode, step)
    stay = jnp.eye(len(tables.initial), dtype=tables.initial.dtype) if stay is None else stay
    move = jnp.where(step < episode.steps, tables.transition[moves], stay)
    emitted = jnp.moveaxis(tables.emission, -1, 2)[emissions]
    return jnp.concatenate([move[None], jnp.broadcast_to(emitted, (len(emitted), *move.shape))])


def run(tables: Tables, episodes: Coded, weights: Float[Array, " B"]) -> tuple[Array, Tables]:
    """Each episode's score, and the gradient of their weighted sum."""
    steps = jnp.arange(episodes.actions.shape[1])

    def factors(step: Array) -> Wide:
        return Wide.of(jax.vmap(step_factors, (None, 0, None))(tables, episodes, step))

    def forward(belief: Wide, step: Array) -> tuple[Wide, Wide]:
        return (belief[:, :, None] * factors(step).prod(1)).sum(1), belief

    def backward(carry: tuple, inputs: tuple[Array, Wide]) -> tuple[tuple, None]:
        (message, by_move, by_symbol), (step, belief) = carry, inputs
        own = factors(step)
        slopes = (belief[:, None, :, None] * _others(own) * message[:, None, None]).value()
        slopes *= jnp.where(step < episodes.steps, weights, 0)[:, None, None, None]
        moves, emissions = jax.vmap(_places, (None, 0, None))(tables, episodes, step)
        emitted = slopes[:, 1:] if tables.by_move else summed(slopes[:, 1:], 2)[:, :, None]
        by_move = by_move.at[moves].add(slopes[:, 0])
        by_symbol = by_symbol.at[emissions].add(emitted)
        return ((own.prod(1) * message[:, None]).sum(2), by_move, by_symbol), None

    first = Wide.of(jax.vmap(first_factors, (None, 0))(tables, episodes))
    last, beliefs = jax.lax.scan(forward, first.prod(1), steps)
    total = last.sum(1)
    zeros = jax.tree.map(jnp.zeros_like, tables)
    carry = (
        Wide.of(jnp.ones_like(last.fraction)) / total[:, None],
        zeros.transition,
        jnp.moveaxis(zeros.emission, -1, 2),
    )
    message, by_move, by_symbol = jax.lax.scan(backward, carry, (steps, beliefs), reverse=True)[0]
    slopes = (_others(first) * message[:, None]).value() * weights[:, None, None]
    by_first = zeros.first.T.at[episodes.first].add(slopes[:, 1:]).T
    return total.log(), replaced(
        tables,
        initial=slopes[:, 0].sum(0),
        first=by_first,
        transition=by_move,
        emission=jnp.moveaxis(by_symbol, 2, -1),
    )


def _places(tables: Tables, episode: Coded, step: Array) -> tuple[tuple, tuple]:
    """The indices of a step's transition matrix, and of its emission in each channel."""
    action, codes = episode.actions[step], episode.symbols[step]
    steps, actions = tables.emission.shape[:2]
    table = jnp.minimum(step, steps - 1), jnp.minimum(action, actions - 1)
    emission = (jnp.broadcast_to(index, codes.shape) for index in table)
    return (jnp.minimum(step, len(tables.transition) - 1), action), (*emission, codes)


def _others(factors: Wide) -> Wide:
    """For each factor along axis 1, the product of the others."""
    zero = factors.fraction == 0
    nonzero = Wide(jnp.where(zero, 1, factors.fraction), factors.exponent)
    others = nonzero.prod(1)[:, None] / nonzero
    return Wide(jnp.where(zero.sum(1, keepdims=True) > zero, 0, others.fraction), others.exponent)
