"""The likelihood as one matrix product per step over a block of episodes. It suits many states.

With several actions, each step's episodes are packed into tiles that share an action, so the work
hardly grows with the number of actions.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.inference.encoding import Coded, Tables
from omle_jax.inference.scaling import add_rows, capped, reciprocal, rows
from omle_jax.model.arrays import EXACT, at_step

TILE = 32


def scores(tables: Tables, coded: Coded) -> Float[Array, " B"]:
    """Each episode's log-likelihood, for one model whose emissions do not depend on the move."""
    steps, actions, _, states, codes = tables.emission.shape
    emission = jnp.swapaxes(tables.emission[:, :, 0], -1, -2).reshape(-1, states)
    taken = coded.actions.T.astype(jnp.int32)
    step = jnp.arange(len(taken), dtype=jnp.int32)[:, None]
    index = (step * (steps > 1) * actions + taken * (actions > 1)) * codes + coded.symbols.T
    index = jnp.concatenate([coded.first[None].astype(jnp.int32) + len(emission), index])
    emission = jnp.concatenate([emission, tables.first.T])
    packing = _pack(jnp.pad(taken, ((0, 1), (0, 0))), tables.transition.shape[1])
    return _chain(tables.initial, tables.transition, emission, index, packing, coded.steps)


def _pack(taken: Int[Array, "L B"], actions: int) -> tuple[Array, Array, Array] | None:
    """For every step: each episode's slot, each slot's episode (B if empty), each tile's action."""
    if actions == 1:
        return None
    length, size = taken.shape
    step = jnp.arange(length)

    def count(counts: Array, column: Array) -> tuple[Array, Array]:
        return counts.at[step, column].add(1), counts[step, column]

    if jax.default_backend() == "cpu":
        counts, rank = jax.lax.scan(count, jnp.zeros((length, actions), jnp.int32), taken.T)
        rank = rank.T
    else:
        running = jnp.cumsum(jax.nn.one_hot(taken, actions, dtype=jnp.int32), axis=1)
        counts, rank = running[:, -1], jnp.take_along_axis(running, taken[..., None], 2)[..., 0] - 1
    needed = -(-counts // TILE)
    ends = jnp.cumsum(needed, axis=1)
    slot = jnp.take_along_axis(ends - needed, taken, 1) * TILE + rank
    tiles = min((size + actions * (TILE - 1)) // TILE, size)
    episode = jnp.full((length, tiles * TILE), size, jnp.int32)
    episode = episode.at[step[:, None], slot].set(jnp.arange(size, dtype=jnp.int32))
    tile_action = (jnp.arange(tiles)[:, None] >= ends[:, None, :-1]).sum(-1)
    return slot, episode, tile_action


def _tiled(values: Float[Array, "B S"], packing: tuple) -> Float[Array, "tiles TILE S"]:
    packed = values.at[packing[1]].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return packed.reshape(-1, TILE, values.shape[1])


def _times(
    values: Float[Array, "B S"], matrices: Float[Array, "A S S"], packing: tuple | None
) -> Array:
    """Each episode's row times the matrix of its action."""
    if packing is None:
        return jnp.matmul(values, matrices[0], precision=EXACT)
    product = jnp.matmul(_tiled(values, packing), rows(matrices, packing[2]), precision=EXACT)
    return rows(product.reshape(-1, values.shape[1]), packing[0])


@jax.custom_vjp
def _chain(
    initial: Array,
    transition: Array,
    emission: Array,
    index: Array,
    packing: tuple | None,
    steps: Array,
) -> Array:
    return _forward(initial, transition, emission, index, packing, steps)[0]


def _forward(
    initial: Array,
    transition: Array,
    emission: Array,
    index: Array,
    packing: tuple | None,
    steps: Array,
) -> tuple[Array, tuple]:
    def step(predicted: Array, inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
        now, index, packing = inputs
        mass = predicted * rows(emission, index)
        total = mass.sum(1)
        belief = mass * reciprocal(total)[:, None]
        return _times(belief, at_step(transition, now), packing), (predicted, total)

    times = jnp.arange(len(index))
    start = jnp.broadcast_to(initial, (index.shape[1], len(initial)))
    predictions, totals = jax.lax.scan(step, start, (times, index, packing))[1]
    total = jnp.where(times[:, None] <= steps, jnp.log(totals), 0).sum(0)
    return total, (transition, emission, index, packing, steps, predictions, totals)


def _backward(saved: tuple, weights: Array) -> tuple:
    transition, emission, index, packing, steps, predictions, totals = saved
    transposed = jnp.swapaxes(transition, -1, -2)

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        (message, by_move, by_symbol), (now, index, packing, predicted, total) = carry, inputs
        scale, emitted = reciprocal(total)[:, None], rows(emission, index)
        belief = predicted * emitted * scale
        # After the last observation the message is 0, so the step past the tables adds nothing.
        table = jnp.minimum(now, len(transition) - 1)
        if packing is None:
            by_move = by_move.at[table, 0].add(jnp.matmul(belief.T, message, precision=EXACT))
        else:
            left, right = _tiled(belief, packing), _tiled(message, packing)
            pairs = jnp.einsum("kbs,kbt->kst", left, right, precision=EXACT)
            by_move = by_move.at[table, packing[2]].add(pairs)
        ahead = _times(message, at_step(transposed, table), packing)
        ahead = capped((ahead + jnp.where(now == steps, weights, 0)[:, None]) * scale)
        return (ahead * emitted, by_move, add_rows(by_symbol, index, ahead * predicted)), None

    zeros = jax.tree.map(jnp.zeros_like, (predictions[0], transition, emission))
    inputs = (jnp.arange(len(index)), index, packing, predictions, totals)
    message, by_move, by_symbol = jax.lax.scan(step, zeros, inputs, reverse=True)[0]
    return capped(message.sum(0)), capped(by_move), capped(by_symbol), None, None, None


_chain.defvjp(_forward, _backward)
