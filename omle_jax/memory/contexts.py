"""Contexts: rows of the model, split by the values of only those registers that matter to them.

A cell is an outcome that a context has shown. Only those are stored, so the tables stay small
among hundreds of symbols.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from omle_jax.memory.arrays import at, in_chunks, places, put, rows, summed_by, with_rows
from omle_jax.memory.sizes import REGISTERS, Sizes
from omle_jax.memory.steps import UNUSED, Steps, edge_key, step_keys

CONCENTRATION = 0.5  # the counts that a split context borrows from its root


class Cells(NamedTuple):
    """A context's cells are adjacent, and it is named by its first.

    Attributes:
        width: The cells of the cell's context.
        root: The same outcome in the context that no register splits.
        row: Of a root: its channel, last symbol and action, as one index.
        child: The cell where a register holds 0, if that splits the context; else 0.
        used: The number of cells in use.
    """

    context: Int[Array, " X"]
    width: Int[Array, " X"]
    root: Int[Array, " X"]
    outcome: Int[Array, " X"]
    channel: Int[Array, " X"]
    row: Int[Array, " X"]
    child: Int[Array, "F X"]
    used: Int[Array, ""]


def roots(sizes: Sizes, edges: Array, sees: Array) -> Bool[Array, " X"]:
    """The edges that are cells of a model whose channels do or do not see the last symbol."""
    group = edge_key(sizes, 0, 1, 0, 0, 0)
    return (edges < UNUSED) & (edges // group % 2 == at(sees, edges // (2 * group)))


def root_cells(sizes: Sizes, edges: Array, steps: Steps, sees: Array) -> tuple[Cells, Array]:
    """The cells without registers, and `[E, L, 2]`, each step's in both channels."""
    size, group = sizes.cells, edge_key(sizes, 0, 1, 0, 0, 0)
    place, used = places(roots(sizes, edges, sees), size)
    keys = put(jnp.full_like(edges, UNUSED), place, edges, "set")
    row, cell = keys // sizes.outcomes, jnp.arange(size, dtype=jnp.int32)
    context = jax.lax.cummax(jnp.where(jnp.diff(row, prepend=-1) > 0, cell, 0))
    width = at(summed_by((cell < used).astype(jnp.int32), context, size), context)
    channel, per_channel = jnp.minimum(keys // (2 * group), 1), group // sizes.outcomes
    row = jnp.where(cell < used, channel * per_channel + row % per_channel, UNUSED)
    children = jnp.zeros((REGISTERS, size), jnp.int32)
    cells = Cells(context, width, cell, keys % sizes.outcomes, channel, row, children, used)

    def find(start: Array, found: Array) -> Array:
        wanted = step_keys(sizes, rows(steps, start, sizes.chunk), sees)
        cell = jnp.searchsorted(keys, wanted)
        there = (at(keys, cell) == wanted) & (wanted < UNUSED)
        return with_rows(found, start, jnp.where(there, cell, size))

    nowhere = jnp.full((*steps.seen.shape, 2), size, jnp.int32)
    return cells, in_chunks(steps.episodes, sizes.chunk, find, nowhere)


def follows_action(sizes: Sizes, cells: Cells) -> Bool[Array, " X"]:
    """False for the cells of an episode's first observation."""
    return at(cells.row, cells.root) % (sizes.actions + 1) < sizes.actions


def descended(cells: Cells, register: Any, cell: Array, value: Array) -> Array:
    """The cell once a register is known to hold `value`."""
    child = at(cells.child[register], cell)
    splits = (child > 0) & (cell < len(cells.context))
    return jnp.where(splits, child + value * at(cells.width, cell), cell)


def split(cells: Cells, contexts: Bool[Array, " X"], register: Any, values: Any, room: Any) -> Any:
    """The cells, with a copy of some contexts for each value of a register, as room allows."""
    size = len(contexts)
    cell = jnp.arange(size, dtype=jnp.int32)
    ends = cells.used + jnp.cumsum(contexts * cells.width * values, dtype=jnp.int32)
    contexts &= ends <= room
    first, used = ends - cells.width * values, jnp.max(jnp.where(contexts, ends, cells.used))
    source = put(jnp.zeros(size, jnp.int32), jnp.where(contexts, first, size), cell, "set")
    source, new = jax.lax.cummax(source), (cell >= cells.used) & (cell < used)
    rank = (cell - at(first, source)) % jnp.maximum(at(cells.width, source), 1)
    parent, child = jnp.where(new, source + rank, cell), at(first - cell, cells.context) + cell
    child = jnp.where(at(contexts, cells.context) & (cell < cells.used), child, 0)
    return Cells(
        jnp.where(new, cell - rank, cells.context),
        at(cells.width, parent),
        at(cells.root, parent),
        at(cells.outcome, parent),
        at(cells.channel, parent),
        cells.row,
        cells.child.at[register].set(child),
        used,
    )
