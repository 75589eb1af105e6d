"""A clock for short episodes, whose last steps may call for other actions than their first.

A timed plan has a copy of the graph's nodes for each step, `stride` apart. With a stride of 0 the
plan is stationary.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from omle_jax.memory.arrays import at
from omle_jax.memory.graph import Links

LONGEST = 20  # steps; this bounds a policy's size


def stride_of(links: Links, horizon: Any, spare: int) -> Int[Array, ""]:
    """The nodes in use, if there is room for a copy at each step and for `spare` more; else 0."""
    fits = jnp.minimum(horizon, LONGEST) * links.used + spare <= len(links.key)
    return links.used * (fits & (horizon <= LONGEST))


def originals(links: Links, stride: Array) -> tuple[Int[Array, " N"], Int[Array, " N"]]:
    """For each copy, its step and the node that it copies."""
    every = np.arange(len(links.key), dtype=np.int32)
    return jnp.divmod(every, jnp.where(stride > 0, stride, len(every)))


def unrolled(links: Links, stride: Array, horizon: Any) -> Links:
    """The links among the copies. The last step leads back to the first."""
    (step, node), none = originals(links, stride), len(links.key)
    ahead = jnp.where(step + 1 < horizon, (step + 1) * stride, 0)[None]

    def copy(slot: Array, tables: tuple) -> tuple:
        successor, *outcomes = (at(table[slot].T, node).T for table in tables)
        successor = jnp.where(successor < none, jnp.minimum(successor + ahead, none), none)
        return tuple(
            table.at[slot].set(own.astype(table.dtype))
            for table, own in zip(tables, (successor, *outcomes), strict=True)
        )

    tables = links.successor, links.seen, links.paid
    successor, seen, paid = jax.lax.fori_loop(0, links.slots * (stride > 0), copy, tables)
    used = jnp.maximum(stride * horizon, links.used)
    return links._replace(
        used=used, key=at(links.key, node), successor=successor, seen=seen, paid=paid
    )
