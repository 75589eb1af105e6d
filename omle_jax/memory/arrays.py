"""Work on arrays of a fixed capacity, of which only the first rows are in use.

Compiling is most of a small run, so each of these compiles to less than its usual spelling.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

TINY = 1e-12


def rows(tree: Any, start: Any, size: int, axis: int = 0) -> Any:
    """`size` rows of every leaf that has any."""

    def cut(leaf: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(leaf, start, size, axis, allow_negative_indices=False)

    return jax.tree.map(lambda leaf: cut(leaf) if leaf.ndim else leaf, tree)


def with_rows(tree: Any, start: Any, new: Any, axis: int = 0) -> Any:
    """The tree with some rows replaced."""

    def written(leaf: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(
            leaf, part.astype(leaf.dtype), start, axis, allow_negative_indices=False
        )

    return jax.tree.map(written, tree, new)


def in_chunks(count: Any, size: int, body: Callable, carry: Any, first: Any = 0) -> Any:
    """`body(start, carry)` for each chunk of the first `count` rows, so cost follows the data."""
    chunks = (count + size - 1) // size
    return jax.lax.fori_loop(first // size, chunks, lambda i, state: body(i * size, state), carry)


def at(table: Any, *index: Any) -> Array:
    """`table[index]` for indices that are never negative. One past the end reads the last."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def put(table: Array, index: Any, values: Any, how: str = "add") -> Array:
    """A scatter that drops indices past the end."""
    return getattr(table.at[index], how)(values, mode="drop", wrap_negative_indices=False)


def summed_by(values: Array, index: Any, count: int) -> Array:
    """The sum of the values that have each index below `count`."""
    return put(jnp.zeros((count, *values.shape[index.ndim :]), values.dtype), index, values)


def places(chosen: Bool[Array, " N"], size: int, first: Any = 0) -> tuple[Array, Array]:
    """Consecutive places for the chosen entries, `size` for the rest, and the first free place."""
    after = first + jnp.cumsum(chosen, dtype=jnp.int32)
    return jnp.where(chosen, jnp.minimum(after - 1, size), size), jnp.minimum(after[-1], size)


def hashed(bits: Any, salt: Any) -> Array:
    """MurmurHash3's finaliser. It takes a few operations, where a JAX key takes hundreds."""
    bits, salt = (jnp.asarray(each).astype(jnp.uint32) for each in (bits, salt))
    bits += salt * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def uniform(seed: Array, salt: Any, *shape: int) -> Array:
    """Numbers strictly between 0 and 1."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return ((hashed(hashed(seed, salt), counter) >> 9).astype(jnp.float32) + 0.5) / 2**23


def log_rising(prior: Any, counts: Array) -> Array:
    """ln Γ(prior + counts) - ln Γ(prior).

    It is linear below a count of 1, where an expected count stands for the chance of one.
    """
    first, rest = jnp.minimum(counts, 1), jnp.maximum(counts - 1, 0)
    low, high = prior + 1, prior + 1 + rest
    series = (low - 0.5) * jnp.log1p(rest / low) + rest * (jnp.log(high) - 1)
    return first * jnp.log(prior) + series + (1 / high - 1 / low) / 12.4
