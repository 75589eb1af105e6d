"""Chooses a kernel and a block size, and runs it over blocks of episodes in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.base.arrays import take
from omle_jax.inference import matrix_kernel, merging
from omle_jax.inference.encoding import Coded, Tables
from omle_jax.inference.operator_kernel import chain, indices, operators
from omle_jax.inference.scaling import rows

# A kernel scores one block: (its parameters, the block) -> [B, M].
Kernel = Callable[[Any, Coded], Array]

_MOST_OPERATOR_STATES = 16
_GROWING_BLOCK = 32
_STEP_ENTRIES = 2**20  # in one step of a block on a CPU; fewer would leave its threads idle
_MOST_KEPT = 2**25  # belief entries kept for the backward pass; past this it recomputes them


def episode_scores(tables: Tables, coded: Coded) -> Float[Array, "N M"]:
    """Every episode's log-likelihood under each of the M models on the tables' last axis."""
    count, length = coded.actions.shape
    parameters, kernel = _kernel(tables, coded)
    blocks = _split(coded, _block_size(tables, coded))
    kept = count * length * tables.initial.size <= _MOST_KEPT

    def run(kernel: Kernel, parameters: Any, keep: bool) -> Array:
        kernel = kernel if keep else jax.checkpoint(kernel, prevent_cse=False)
        if len(blocks.steps) == 1:
            return kernel(parameters, take(blocks, 0))
        scores = jax.lax.map(lambda block: kernel(parameters, block), blocks)
        return scores.reshape(-1, scores.shape[-1])[:count]

    merge = 1 if parameters is tables else merging.steps_to_merge(parameters[1], length, count)
    if merge == 1:
        return run(kernel, parameters, kept)
    first, table = parameters

    def merged(parameters: Any, block: Coded) -> Array:
        index = merging.merged_indices(indices(tables, block), len(table), merge)
        return chain(parameters[1], rows(parameters[0], block.first), index)

    return jax.lax.cond(
        merging.safe_to_merge(table, merge),
        lambda: run(merged, (first, merging.merged_table(table, merge)), kept),
        lambda: jax.checkpoint(lambda parameters: run(kernel, parameters, False))(parameters),
    )


def total_and_gradient(
    tables: Tables, coded: Coded, weights: Float[Array, " N"], growing: bool
) -> tuple[Float[Array, " M"], Tables]:
    """The weighted total for each model and its gradient, finishing one block before the next.

    Blocks after the last episode of positive weight are skipped. If the data is `growing`, a CPU
    takes small blocks, so that one compilation serves every round at the cost of its own episodes.
    """
    parameters, pull_back = jax.vjp(lambda tables: _kernel(tables, coded)[0], tables)
    kernel = _kernel(tables, coded)[1]
    size = _block_size(tables, coded)
    if growing and jax.default_backend() == "cpu":
        size = min(size, _GROWING_BLOCK)
    blocks = _split((coded, weights), size)

    def add(index: Any, sums: tuple[Array, Any]) -> tuple[Array, Any]:
        block, weights = take(blocks, index)
        scores, backward = jax.vjp(lambda parameters: kernel(parameters, block), parameters)
        weights = jnp.broadcast_to(weights[:, None], scores.shape).astype(scores.dtype)
        total = (jnp.where(weights > 0, scores, 0) * weights).sum(0)
        return sums[0].at[index].set(total), jax.tree.map(jnp.add, sums[1], backward(weights)[0])

    totals = jnp.zeros((len(blocks[1]), tables.initial.shape[1]), tables.initial.dtype)
    sums = totals, jax.tree.map(jnp.zeros_like, parameters)
    if len(totals) == 1:
        totals, gradient = add(0, sums)
    else:
        used = (blocks[1].any(1) * jnp.arange(1, len(totals) + 1)).max()
        totals, gradient = jax.lax.fori_loop(0, used, add, sums)
    return totals.sum(0), pull_back(gradient)[0]


def _uses_operators(tables: Tables, coded: Coded) -> bool:
    states, codes = len(tables.initial), tables.emission.shape[4]
    if tables.emission.shape[2] > 1:
        return True
    count = max(len(tables.transition), len(tables.emission)) * tables.transition.shape[1] * codes
    return states <= _MOST_OPERATOR_STATES and count <= max(4096, coded.actions.size)


def _kernel(tables: Tables, coded: Coded) -> tuple[Any, Kernel]:
    if not _uses_operators(tables, coded):
        if tables.initial.shape[1] == 1:  # a batch of one product is slower than a plain one
            return tables, lambda one, block: matrix_kernel.scores(take(one, (..., 0)), block)[
                :, None
            ]
        return tables, jax.vmap(matrix_kernel.scores, (-1, None), -1)

    def kernel(parameters: Any, block: Coded) -> Array:
        return chain(parameters[1], rows(parameters[0], block.first), indices(tables, block))

    return operators(tables), kernel


def _block_size(tables: Tables, coded: Coded) -> int:
    """Blocks that fit a CPU's cache, or that fill an accelerator, evened out over the episodes."""
    count, length = coded.actions.shape
    states, models = tables.initial.shape
    per_step = states * models * (states if _uses_operators(tables, coded) else 1)
    if jax.default_backend() != "cpu":
        size = min(2**24 // per_step, 2**27 // (states * models * (length + 1)))
    else:
        size = min(
            max(_STEP_ENTRIES // per_step, 2048), _MOST_KEPT // (states * models * (length + 1))
        )
    return -(-count // -(-count // max(size, 1)))


def _split(tree: Any, size: int) -> Any:
    """Cut the first axis into blocks, padding with zeros: episodes of no steps and no weight."""

    def split(leaf: Array) -> Array:
        padding = [(0, -len(leaf) % size)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding).reshape(-(-len(leaf) // size), size, *leaf.shape[1:])

    return jax.tree.map(split, tree)
