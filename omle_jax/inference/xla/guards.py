"""What keeps the XLA kernel inside its tables, and what tells it that underflow may have mattered.

docs/kernel.md gives the argument. Nothing here depends on whether subnormal numbers are flushed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Channel, Tables, code_counts

# Backward messages are kept in this unit, so that those too large to be trusted overflow. The
# infinity then spreads to the episode's first step, where one check finds it.
UNIT = 2.0**44


def in_bounds(coded: Coded, tables: Tables) -> Coded:
    """The episodes as columns of `by_code(tables)`, with a channel axis.

    A code that is out of range, or past the end, becomes the one for nothing observed.
    """

    def columns(codes: Array, channels: tuple[Channel, ...], live: Array | bool) -> Array:
        counts = code_counts(channels)
        codes = codes.astype(jnp.int32)
        lead = (None,) * (codes.ndim - 1)
        blank, start = (counts - 1)[lead], (np.cumsum(counts, dtype=np.int32) - counts)[lead]
        return jnp.where(live & (codes >= 0), jnp.minimum(codes, blank), blank) + start

    if coded.actions.shape[-1] == 0:  # a step of padding, since an empty axis cannot be indexed
        symbols = jnp.zeros_like(coded.first)[:, None]
        coded = Coded(coded.first, symbols, 0 * coded.steps[:, None], 0 * coded.steps)
    length, last = coded.actions.shape[-1], tables.transition.shape[-3] - 1
    steps = jnp.clip(coded.steps.astype(jnp.int32), 0, length)
    live = jnp.arange(length, dtype=jnp.int32)[None] < steps[:, None]
    actions = coded.actions.astype(jnp.int32)
    return Coded(
        columns(coded.first.reshape(len(steps), len(tables.channels)), tables.first_channels, True),
        columns(
            coded.symbols.reshape(*live.shape, len(tables.channels)),
            tables.channels,
            live[..., None],
        ),
        jnp.where(live, jnp.where(actions < 0, last, jnp.minimum(actions, last)), 0),
        steps,
    )


def rows(table: Array, index: Array) -> Array:
    """`table[index]` for indices that are in bounds."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_rows(table: Array, index: Array, values: Array) -> Array:
    """Add `values` to the rows `index` of `table`."""
    return table.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def tiny(like: Array) -> float:
    """The smallest normal number, which is the most that underflow takes from a product."""
    return float(jnp.finfo(like.dtype).tiny)


def floor(like: Array) -> float:
    """More than underflow takes from a backward message, which with it stays an upper bound."""
    return tiny(like) * 2**16


def trusted(like: Array) -> float:
    """While every backward message is below this, what underflow took is below rounding error."""
    return float(jnp.finfo(like.dtype).max) / UNIT


def rescaling(total: Array) -> tuple[Array, Array]:
    """1 / total and log(total); 0 and -inf where the total is too small to divide by."""
    small = total < tiny(total)
    total = jnp.where(small, 1, total)
    return jnp.where(small, 0, 1 / total), jnp.where(small, -jnp.inf, jnp.log(total))


def everywhere(flags: Array) -> Bool[Array, ""]:
    """Whether all flags hold, across any `vmap` too, under which `cond` would run both sides."""
    return _across_maps(flags.all())


@jax.custom_batching.custom_vmap
def _across_maps(flag: Array) -> Array:
    return flag


@_across_maps.def_vmap
def _(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return everywhere(flags), False
