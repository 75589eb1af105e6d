"""The XLA kernel: a fast pass over blocks of episodes, and an exact one for those that fail."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import take
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables, by_code
from omle_jax.inference.xla import exact, matrices, operators
from omle_jax.inference.xla.guards import everywhere, in_bounds, trusted

_MOST_OPERATOR_STATES = 16
_GROWING_BLOCK = 32
_STEP_ENTRIES = 2**20  # in one step of a block on a CPU; fewer would leave its threads idle
_MOST_KEPT = 2**25  # belief entries kept for the backward pass

# Episodes and their weights, `[blocks, B, ...]` and `[blocks, B, #M]`.
Blocks = tuple[Coded, Array]


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def run(
    tables: Tables,
    coded: Coded,
    weights: Float[Array, "#M N"],
    scores: bool,
    gradient: bool,
    growing: bool,
    skip: bool,
) -> tuple:
    """`passes.run`. With `skip`, episodes of weight 0 are not scored, and the blocks after the last
    of any weight are not visited; such a loop has no derivative in reverse mode."""
    count = len(coded.steps)
    tables, to_columns = jax.vjp(by_code, tables)
    size = _block_size(tables, coded, growing)
    blocks = _split((coded, weights.T), size)
    if tables.by_move and len(tables.channels) > 1:
        each, slopes = jnp.zeros((len(blocks[1]), len(tables.initial), size), weights.dtype), None
        done = jnp.zeros(len(each), bool)
    else:
        each, slopes, done = _fast(tables, blocks, gradient, skip)
    if gradient and slopes is None:
        slopes = jax.tree.map(jnp.zeros_like, tables)
    each, slopes = jax.lax.cond(
        everywhere(done),
        lambda: (each, slopes),
        lambda: _exact(tables, blocks, skip, done, each, slopes),
    )
    each = jnp.moveaxis(each, 0, 1).reshape(len(tables.initial), -1)[:, :count]
    totals = (jnp.where(weights != 0, each, 0) * weights).sum(1)
    return totals, each if scores else None, to_columns(slopes)[0] if gradient else None


def _fast(
    tables: Tables, blocks: Blocks, gradient: bool, skip: bool
) -> tuple[Float[Array, "blocks M B"], Tables | None, Bool[Array, " blocks"]]:
    """The scores, the gradient of the blocks that can be trusted, and which those are."""
    number, size, length = blocks[0].actions.shape
    prepare: Callable = matrices.parameters
    forward: Callable = functools.partial(matrices.forward, tables)
    if _uses_operators(tables, number * size * length):
        merge = (
            1
            if size <= _GROWING_BLOCK < number * size
            else operators.steps_to_merge(tables, number * size, length)
        )
        prepare = functools.partial(operators.parameters, merge=merge, gradient=gradient)
        forward = functools.partial(operators.forward, tables, merge)
    parameters, to_tables = jax.vjp(prepare, tables) if gradient else (prepare(tables), None)
    mixing = tables.transition.min() * (not tables.by_move and len(tables.channels) == 1)
    limit = -math.log(trusted(mixing))

    def add(index: Any, sums: tuple) -> tuple:
        each, slopes, done = sums
        block, weights = _block(tables, blocks, index, skip)
        scores, least, backward = forward(parameters, block)
        if gradient:
            own, message = backward(weights)
            sound = ~jnp.isnan(message).any()
        else:
            # No message exceeds a scale over the least transition, or one over the probability.
            sound = (least + jnp.log(mixing) > limit) | (scores.min() > limit)
            sound = jax.lax.cond(
                everywhere(sound), lambda: sound, lambda: ~jnp.isnan(backward(weights)[1]).any()
            )
        sound &= least > -jnp.inf
        if gradient:
            slopes = jax.tree.map(lambda total, x: total + jnp.where(sound, x, 0), slopes, own)
        return each.at[index].set(scores), slopes, done.at[index].set(sound)

    each = jnp.zeros((number, len(tables.initial), size), mixing.dtype)
    slopes = jax.tree.map(jnp.zeros_like, parameters) if gradient else None
    sums = each, slopes, jnp.ones(number, bool)
    used = (blocks[1].any((1, 2)) * jnp.arange(1, number + 1)).max() if skip else number
    each, slopes, done = add(0, sums) if number == 1 else jax.lax.fori_loop(0, used, add, sums)
    return each, to_tables(slopes)[0] if to_tables else None, done


def _exact(
    tables: Tables, blocks: Blocks, skip: bool, done: Array, each: Array, slopes: Tables | None
) -> tuple[Array, Tables | None]:
    """The fast pass's scores and gradient, completed with the blocks that are not `done`."""

    def redo(index: Array, each: Array, slopes: Tables | None) -> tuple[Array, Tables | None]:
        block, weights = _block(tables, blocks, index, skip)
        weights = jnp.broadcast_to(weights, each.shape[1:]) * ~done[index]
        scores, own = jax.vmap(exact.run, (0, None, 0))(tables, block, weights)
        scores = jnp.where(done[index], each[index], scores)
        return each.at[index].set(scores), slopes and jax.tree.map(jnp.add, slopes, own)

    def visit(index: Array, sums: tuple) -> tuple:
        return jax.lax.cond(everywhere(done[index]), lambda: sums, lambda: redo(index, *sums))

    return jax.lax.fori_loop(0, len(done), visit, (each, slopes))


def _block(tables: Tables, blocks: Blocks, index: Any, skip: bool) -> tuple[Coded, Array]:
    block, weights = take(blocks, index)
    if skip:  # such an episode must not fail the block
        unused = (weights == 0).all(1)
        first, steps = (
            jnp.where(unused[:, None], -1, block.first),
            jnp.where(unused, 0, block.steps),
        )
        block = Coded(first, block.symbols, block.actions, steps)
    return in_bounds(block, tables), weights.T


def _uses_operators(tables: Tables, steps: int) -> bool:
    few = tables.initial.shape[1] <= _MOST_OPERATOR_STATES and len(tables.channels) == 1
    return tables.by_move or (few and operators.count(tables) <= max(4096, steps))


def _block_size(tables: Tables, coded: Coded, growing: bool) -> int:
    """Blocks that fit a CPU's cache, or that fill an accelerator, evened out over the episodes."""
    count, length = coded.actions.shape
    models, states = tables.initial.shape
    per_step = states * models * (states if _uses_operators(tables, count * length) else 1)
    kept = states * models * (length + 1)
    if jax.default_backend() != "cpu":
        size = min(2**24 // per_step, 4 * _MOST_KEPT // kept)
    else:
        size = _GROWING_BLOCK if growing else max(_STEP_ENTRIES // per_step, 2048)
        size = min(size, _MOST_KEPT // kept)
    return -(-count // -(-count // max(size, 1)))


def _split(blocks: Blocks, size: int) -> Blocks:
    """Cut the first axis into blocks, padding with episodes of no steps, symbol or weight."""

    def split(leaf: Array, fill: int = 0) -> Array:
        padding = [(0, -len(leaf) % size)] + [(0, 0)] * (leaf.ndim - 1)
        leaf = jnp.pad(leaf, padding, constant_values=fill)
        return leaf.reshape(len(leaf) // size, size, *leaf.shape[1:])

    coded, weights = blocks
    rest = map(split, (coded.symbols, coded.actions, coded.steps))
    return Coded(split(coded.first, -1), *rest), split(weights)
