"""The numerical guards that the likelihood kernels share."""

import jax.numpy as jnp
from jaxtyping import Array


def rows(table: Array, index: Array) -> Array:
    """`table[index]` for indices that were checked on the host."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_rows(table: Array, index: Array, values: Array) -> Array:
    """Add `values` to the rows `index` of `table`."""
    return table.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def reciprocal(total: Array) -> Array:
    """1 / total, and 0 for an impossible episode, whose belief and gradient then stay at 0."""
    return jnp.where(total > 0, 1 / jnp.where(total > 0, total, 1), 0)


def capped(values: Array) -> Array:
    """Keep a backward message finite.

    The message of a state that cannot be reached grows without bound, and infinity times that
    state's zero belief would be NaN.
    """
    limit = float(jnp.finfo(values.dtype).max) * 1e-4
    return jnp.clip(values, -limit, limit)
