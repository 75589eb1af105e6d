"""A step as one matrix product over a block of episodes. It suits many states, and channels.

With several actions, each step's episodes are packed into tiles that share an action, so the work
hardly grows with the number of actions.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import EXACT, at_step, take
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla.guards import UNIT, add_rows, floor, rescaling, rows, tiny
from omle_jax.inference.xla.packing import Packing, pack


def parameters(tables: Tables) -> tuple[Array, Array, Float[Array, "M rows S"]]:
    """The initial and transition tables, and all the emission rows in one list."""
    models, states = tables.initial.shape
    emission = jnp.swapaxes(tables.emission, -1, -2).reshape(models, -1, states)
    # An empty slot emits the last row, of zeros, and so carries no belief.
    parts = [emission, jnp.swapaxes(tables.first, 1, 2), jnp.zeros_like(emission[:, :1])]
    return tables.initial, tables.transition, jnp.concatenate(parts, 1)


def forward(
    tables: Tables, parameters: tuple, block: Coded
) -> tuple[Float[Array, "M B"], Float[Array, ""], Callable]:
    """A block's scores, the logarithm of its least likely step, and its backward pass."""
    models, steps, actions, _, _, codes = tables.emission.shape
    taken = block.actions.T
    step = jnp.minimum(jnp.arange(len(taken), dtype=jnp.int32), steps - 1)[:, None]
    index = ((step * actions + taken * (actions > 1)) * codes)[..., None]
    index += jnp.swapaxes(block.symbols, 0, 1)
    index = jnp.concatenate([block.first[None] + steps * actions * codes, index])
    index, packing = jnp.swapaxes(index, 1, 2), None
    if tables.transition.shape[2] > 1:
        packing = pack(jnp.pad(taken, ((0, 1), (0, 0))), tables.transition.shape[2])
        empty = parameters[2].shape[1] - 1
        index = jax.vmap(functools.partial(packing.to_slots, empty=empty), 1, 1)(index)

    def each_model(function: Callable, *arguments: Any) -> Any:
        function = functools.partial(function, index, packing, block.steps)
        if models == 1:  # a batch of one product is slower than a plain one
            return take(function(*take(arguments, 0)), None)
        return jax.vmap(function)(*arguments)

    def backward(weights: Float[Array, "#M B"]) -> tuple[tuple, Array]:
        weights = jnp.broadcast_to(weights, (models, weights.shape[1]))
        return each_model(_backward, *parameters[1:], *saved, weights)

    logs, saved = each_model(_forward, *parameters)
    return logs.sum(1), logs.min(), backward


def _forward(
    index: Int[Array, "L C P"],
    packing: Packing | None,
    steps: Int[Array, " B"],
    initial: Array,
    transition: Array,
    emission: Array,
) -> tuple[Float[Array, "L B"], tuple]:
    def step(predicted: Array, inputs: tuple) -> tuple[Array, tuple]:
        now, index, (source, action) = inputs
        predicted = predicted if source is None else rows(predicted, source)
        mass = predicted * _product([rows(emission, own) for own in index])
        scale, log = rescaling(mass.sum(1))
        ahead = _times(mass * scale[:, None], at_step(transition, now), action)
        return ahead, (predicted, scale, log)

    times = jnp.arange(len(index))
    start = jnp.broadcast_to(initial, (index.shape[2], len(initial)))
    tiling = (packing.links(-1), packing.action) if packing else (None, None)
    predictions, scales, logs = jax.lax.scan(step, start, (times, index, tiling))[1]
    logs = packing.to_episodes(logs) if packing else logs
    return jnp.where(times[:, None] <= steps[None], logs, 0), (predictions, scales)


def _backward(
    index: Int[Array, "L C P"],
    packing: Packing | None,
    steps: Int[Array, " B"],
    transition: Array,
    emission: Array,
    predictions: Array,
    scales: Array,
    weights: Float[Array, " B"],
) -> tuple[tuple, Float[Array, "P S"]]:
    transposed = jnp.swapaxes(transition, -1, -2)

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        message, by_move, by_symbol = carry
        now, index, (target, action), predicted, (scale, weight, both, added) = inputs
        message = message if target is None else rows(message, target)
        emitted, by_channel = jax.vjp(_product, [rows(emission, own) for own in index])
        belief = predicted * emitted * both[:, None]
        # After the last observation the message is 0, so the step past the tables adds nothing.
        table = jnp.minimum(now, len(transition) - 1)
        if action is None:
            pairs = jnp.einsum("bs,bt->st", belief, message, precision=EXACT)
            by_move = by_move.at[table, 0].add(pairs)
        else:
            left, right = _tiled(belief, action), _tiled(message, action)
            pairs = jnp.einsum("kbs,kbt->kst", left, right, precision=EXACT)
            by_move = by_move.at[table, action].add(pairs)
        ahead = (_times(message, at_step(transposed, table), action) + added[:, None]) * scale[
            :, None
        ]
        (slopes,) = by_channel(ahead * predicted * weight[:, None])
        by_symbol = add_rows(by_symbol, index.ravel(), jnp.concatenate(slopes))
        # A product of channels may have underflowed, and the message must not overlook its path.
        return (ahead * (emitted + 4 * tiny(scale)), by_move, by_symbol), None

    times, last = jnp.arange(len(index)), steps[None]
    added = jnp.where(times[:, None] < last, floor(scales), UNIT * (times[:, None] == last))
    added, weights = added.astype(scales.dtype), jnp.broadcast_to(weights, added.shape)
    if packing:
        added, weights = packing.to_slots(added), packing.to_slots(weights)
    tiling = (packing.links(1), packing.action) if packing else (None, None)
    zeros = jax.tree.map(jnp.zeros_like, (predictions[0], transition, emission))
    inputs = times, index, tiling, predictions, (scales, weights, scales * weights, added)
    message, by_move, by_symbol = jax.lax.scan(step, zeros, inputs, reverse=True)[0]
    return ((message * weights[0, :, None]).sum(0), by_move, by_symbol), message


def _product(emitted: list[Array]) -> Float[Array, "P S"]:
    return functools.reduce(jnp.multiply, emitted)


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
