"""The likelihood as one matrix product per step over a block of episodes. It suits many states.

With several actions, each step's episodes are packed into tiles that share an action, so the work
hardly grows with the number of actions.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import EXACT, at_step
from omle_jax.inference.encoding import Coded, Tables
from omle_jax.inference.packing import Packing, pack
from omle_jax.inference.scaling import add_rows, capped, reciprocal, rows


def scores(tables: Tables, coded: Coded) -> Float[Array, " B"]:
    """Each episode's log-likelihood, for one model whose emissions do not depend on the move."""
    steps, actions, _, states, codes = tables.emission.shape
    emission = jnp.swapaxes(tables.emission[:, :, 0], -1, -2).reshape(-1, states)
    taken = coded.actions.T.astype(jnp.int32)
    step = jnp.arange(len(taken), dtype=jnp.int32)[:, None]
    index = (step * (steps > 1) * actions + taken * (actions > 1)) * codes + coded.symbols.T
    index = jnp.concatenate([coded.first[None].astype(jnp.int32) + len(emission), index])
    # An empty slot emits the last row, of zeros, and so carries no belief.
    emission = jnp.concatenate([emission, tables.first.T, jnp.zeros_like(emission[:1])])
    packing = None
    if tables.transition.shape[1] > 1:
        packing = pack(jnp.pad(taken, ((0, 1), (0, 0))), tables.transition.shape[1])
        index = packing.to_slots(index, len(emission) - 1)
    return _chain(tables.initial, tables.transition, emission, index, packing, coded.steps)


def _tiled(
    values: Float[Array, "P S"], action: Int[Array, " tiles"]
) -> Float[Array, "tiles tile S"]:
    return values.reshape(len(action), -1, values.shape[1])


def _times(
    values: Float[Array, "P S"],
    matrices: Float[Array, "A S S"],
    action: Int[Array, " tiles"] | None,
) -> Array:
    """Each slot's row times the matrix of its action."""
    if action is None:
        return jnp.matmul(values, matrices[0], precision=EXACT)
    product = jnp.matmul(_tiled(values, action), rows(matrices, action), precision=EXACT)
    return product.reshape(values.shape)


@jax.custom_vjp
def _chain(
    initial: Array,
    transition: Array,
    emission: Array,
    index: Array,
    packing: Packing | None,
    steps: Array,
) -> Array:
    return _forward(initial, transition, emission, index, packing, steps)[0]


def _forward(
    initial: Array,
    transition: Array,
    emission: Array,
    index: Array,
    packing: Packing | None,
    steps: Array,
) -> tuple[Array, tuple]:
    def step(predicted: Array, inputs: tuple) -> tuple[Array, tuple]:
        now, index, (source, action) = inputs
        predicted = predicted if source is None else rows(predicted, source)
        mass = predicted * rows(emission, index)
        total = mass.sum(1)
        scale = reciprocal(total)
        ahead = _times(mass * scale[:, None], at_step(transition, now), action)
        return ahead, (predicted, scale, jnp.log(total))

    times = jnp.arange(len(index))
    start = jnp.broadcast_to(initial, (index.shape[1], len(initial)))
    tiling = (packing.links(-1), packing.action) if packing else (None, None)
    predictions, scales, logs = jax.lax.scan(step, start, (times, index, tiling))[1]
    logs = packing.to_episodes(logs) if packing else logs
    total = jnp.where(times[:, None] <= steps, logs, 0).sum(0)
    return total, (transition, emission, index, packing, steps, predictions, scales)


def _backward(saved: tuple, weights: Array) -> tuple:
    transition, emission, index, packing, steps, predictions, scales = saved
    transposed = jnp.swapaxes(transition, -1, -2)

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        message, by_move, by_symbol = carry
        now, index, (target, action), ending, predicted, scale = inputs
        message = message if target is None else rows(message, target)
        emitted = rows(emission, index)
        belief = predicted * emitted * scale[:, None]
        # After the last observation the message is 0, so the step past the tables adds nothing.
        table = jnp.minimum(now, len(transition) - 1)
        if action is None:
            by_move = by_move.at[table, 0].add(jnp.matmul(belief.T, message, precision=EXACT))
        else:
            left, right = _tiled(belief, action), _tiled(message, action)
            pairs = jnp.einsum("kbs,kbt->kst", left, right, precision=EXACT)
            by_move = by_move.at[table, action].add(pairs)
        ahead = _times(message, at_step(transposed, table), action)
        ahead = capped((ahead + ending[:, None]) * scale[:, None])
        return (ahead * emitted, by_move, add_rows(by_symbol, index, ahead * predicted)), None

    times = jnp.arange(len(index))
    endings, tiling = jnp.where(times[:, None] == steps, weights, 0), (None, None)
    if packing:
        endings, tiling = packing.to_slots(endings), (packing.links(1), packing.action)
    zeros = jax.tree.map(jnp.zeros_like, (predictions[0], transition, emission))
    inputs = (times, index, tiling, endings, predictions, scales)
    message, by_move, by_symbol = jax.lax.scan(step, zeros, inputs, reverse=True)[0]
    return capped(message.sum(0)), capped(by_move), capped(by_symbol), None, None, None


_chain.defvjp(_forward, _backward)
