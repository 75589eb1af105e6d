"""Tables of the products of several operators, so that one look-up covers several steps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from omle_jax.base.arrays import EXACT
from omle_jax.inference.operator_kernel import Operators

_MOST_ENTRIES = 2**17  # of the merged table, so that it stays in a core's own cache
_USES_PER_ENTRY = 16  # of a merged operator, at least, to repay building it


def steps_to_merge(table: Operators, length: int, episodes: int) -> int:
    """How many steps one look-up should cover."""

    def pays(steps: int) -> bool:
        count = len(table) ** steps
        fits = count * table[0].size <= _MOST_ENTRIES
        return fits and steps <= length and count * _USES_PER_ENTRY * steps <= length * episodes

    return max(steps for steps in range(1, 7) if steps == 1 or pays(steps))


def merged_table(table: Operators, steps: int) -> Float[Array, "products S S M"]:
    """The product of every sequence of `steps` operators, the first varying slowest."""
    result = table
    for _ in range(steps - 1):
        result = jnp.einsum("asum,butm->abstm", result, table, precision=EXACT)
        result = result.reshape(-1, *table.shape[1:])
    return result


def merged_indices(index: Int[Array, "L B"], operators: int, steps: int) -> Int[Array, "merged B"]:
    """Indices into `merged_table`, padded with the last operator, which is the identity."""
    index = jnp.pad(index, ((0, -len(index) % steps), (0, 0)), constant_values=operators - 1)
    result = index[::steps]
    for offset in range(1, steps):
        result = result * operators + index[offset::steps]
    return result


def safe_to_merge(table: Float[Array, "..."], steps: int) -> Bool[Array, ""]:
    """Whether no product of `steps` entries can underflow, since none is renormalised between."""
    table = jax.lax.stop_gradient(table)
    least = (float(jnp.finfo(table.dtype).tiny) * 1e8) ** (1 / steps)
    return _for_all_models(((table == 0) | (table > least)).all())


@jax.custom_batching.custom_vmap
def _for_all_models(flag: Array) -> Array:
    """One flag for a whole `vmap`, under which a branch per model would run both sides."""
    return flag


@_for_all_models.def_vmap
def _(_size: int, _batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return _for_all_models(flag.all()), False
