"""The XLA kernel: a fast pass over blocks of episodes, and an exact one for those that fail."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import replaced, take
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables, by_code
from omle_jax.inference.xla import exact, matrices, operators
from omle_jax.inference.xla.guards import UNIT, everywhere, in_bounds, trusted

_MOST_OPERATOR_STATES = 16
_GROWING_BLOCK = 32
_STEP_ENTRIES = 2**20  # in one step of a block on a CPU; fewer would leave its threads idle
_MOST_KEPT = 2**25  # belief entries kept for the backward pass
_QUICK_KEPT = 2**23  # past about this many, the system maps fresh memory at every call
_EXACT_ENTRIES = 2**20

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
    tables, to_columns = jax.vjp(by_code, tables)
    if tables.by_move and len(tables.channels) > 1:  # which neither form of step takes
        each = jnp.zeros((len(coded.steps), len(tables.initial)), weights.dtype)
        slopes = jax.tree.map(jnp.zeros_like, tables) if gradient else None
        failed = jnp.ones(len(each), bool)
    else:
        blocks = _split((coded, weights.T), _block_size(tables, coded, growing))
        each, slopes, failed = _fast(tables, blocks, gradient, skip)
        each, failed = (_joined(leaf, len(coded.steps)) for leaf in (each, failed))
    each, slopes = jax.lax.cond(
        everywhere(~failed),
        lambda: (each, slopes),
        lambda: _exact(tables, coded, weights, failed, each, slopes),
    )
    totals = (jnp.where(weights != 0, each.T, 0) * weights).sum(1)
    return totals, each.T if scores else None, to_columns(slopes)[0] if gradient else None


def _fast(
    tables: Tables, blocks: Blocks, gradient: bool, skip: bool
) -> tuple[Float[Array, "blocks B M"], Tables | None, Bool[Array, "blocks B"]]:
    """The scores, the gradient of the blocks that can be trusted, and the episodes of the rest."""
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
        each, slopes, failed = sums
        block, weights = _block(tables, blocks, index, skip)
        scores, least, backward = forward(parameters, block)
        if gradient:
            own, message = backward(weights)
            sound = _finite(message, own)
        else:
            # No message exceeds a scale over the least transition, or one over the probability.
            sound = (least + jnp.log(mixing) > limit) | (scores.min() > limit)
            sound = jax.lax.cond(
                everywhere(sound), lambda: sound, lambda: _finite(backward(weights)[1])
            )
        sound &= least > -jnp.inf
        if gradient:
            slopes = jax.tree.map(
                lambda total, x: total + jnp.where(sound, x / UNIT, 0), slopes, own
            )
        return each.at[index].set(scores.T), slopes, failed.at[index].set(~sound)

    each = jnp.zeros((number, size, len(tables.initial)), mixing.dtype)
    slopes = jax.tree.map(jnp.zeros_like, parameters) if gradient else None
    sums = each, slopes, jnp.zeros((number, size), bool)
    used = (blocks[1].any((1, 2)) * jnp.arange(1, number + 1)).max() if skip else number
    each, slopes, failed = add(0, sums) if number == 1 else jax.lax.fori_loop(0, used, add, sums)
    return each, to_tables(slopes)[0] if to_tables else None, failed


def _exact(
    tables: Tables, coded: Coded, weights: Array, failed: Array, each: Array, slopes: Tables | None
) -> tuple[Float[Array, "N M"], Tables | None]:
    """The fast pass's scores and gradient, completed with the episodes that it `failed`."""
    (count, length), (models, states) = coded.actions.shape, tables.initial.shape
    channels = len(tables.channels)
    most = _EXACT_ENTRIES * (1 if jax.default_backend() == "cpu" else 64)
    size = min(max(most // (models * states * (4 * states * channels + length)), 1), count)

    def redo(
        slopes: Tables | None, block: Coded, weights: Array, failed: Array, each: Array
    ) -> Any:
        weights = jnp.broadcast_to(weights * failed[:, None], each.shape)
        scores, own = jax.vmap(exact.run, (0, None, 1))(tables, in_bounds(block, tables), weights)
        slopes = slopes and jax.tree.map(jnp.add, slopes, own)
        return slopes, jnp.where(failed[:, None], scores.T, each)

    def visit(slopes: Tables | None, block: tuple) -> tuple:
        kept = slopes, block[3]
        return jax.lax.cond(everywhere(~block[2]), lambda: kept, lambda: redo(slopes, *block))

    slopes, each = jax.lax.scan(visit, slopes, _split((coded, weights.T, failed, each), size))
    return _joined(each, count), slopes


def _finite(*trees: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()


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
        size = min(size, max(_QUICK_KEPT // kept, 1024), _MOST_KEPT // kept)
    return -(-count // -(-count // max(size, 1)))


def _split(episodes: tuple, size: int) -> Any:
    """Cut the first axis into blocks, padding with episodes of no steps, symbol or weight."""

    def split(leaf: Array, fill: int = 0) -> Array:
        padding = [(0, -len(leaf) % size)] + [(0, 0)] * (leaf.ndim - 1)
        leaf = jnp.pad(leaf, padding, constant_values=fill)
        return leaf.reshape(len(leaf) // size, size, *leaf.shape[1:])

    result = jax.tree.map(split, episodes)
    return replaced(result[0], first=split(episodes[0].first, -1)), *result[1:]


def _joined(blocks: Array, count: int) -> Array:
    return jax.lax.collapse(blocks, 0, 2)[:count]
