"""A model's probability tables as one matrix with a row for each distribution.

A search treats every row alike, so on one matrix each of its steps is one array operation, however
many tables the model has.
"""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from omle_jax.base.arrays import AnyArray, namespace, summed
from omle_jax.model.family import rows_of
from omle_jax.model.pomdp import POMDP, step_tables

Matrix = Float[AnyArray, "rows width"]
Tables = dict[str, Any]

# Far below any count or probability that matters, and far above the subnormal numbers.
TINY = 1e-30


class Layout(eqx.Module):
    """Where each table lies in the matrix, and which entries may change.

    Args:
        tables: The tables by name. Entries that are not free keep these values.
        free: For each table, the entries that may change. Left out, all.
        stepped: The names of the tables whose first axis is the step.

    Attributes:
        free: The entries that may change. A row shorter than the matrix is padded with fixed zeros.
        fixed: The other entries' values, and 0 where `free`.
    """

    free: Bool[AnyArray, "rows width"]
    fixed: Matrix
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    stepped: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, tables: Tables, free: Tables | None = None, stepped: Any = ()) -> None:
        self.shapes = tuple((name, table.shape) for name, table in tables.items())
        self.stepped = tuple(stepped)
        self.free = self.pack(free or {name: np.ones(shape, bool) for name, shape in self.shapes})
        self.fixed = self.pack(tables) * ~self.free

    def pack(self, tables: Tables) -> Matrix:
        """The tables, or anything of their shapes, as a matrix."""
        xp, width = namespace(tables), max(shape[-1] for _, shape in self.shapes)
        parts = [xp.asarray(tables[name]).reshape(-1, shape[-1]) for name, shape in self.shapes]
        return xp.concatenate([xp.pad(p, ((0, 0), (0, width - p.shape[1]))) for p in parts])

    def unpack(self, matrix: Matrix) -> Tables:
        """The inverse of `pack`."""
        tables, end = {}, 0
        for name, shape in self.shapes:
            start, end = end, end + math.prod(shape[:-1])
            tables[name] = matrix[start:end, : shape[-1]].reshape(shape)
        return tables

    def normalised(self, weights: Matrix) -> Matrix:
        """Share what each row's fixed entries leave among its free ones, by `weights`."""
        xp = namespace(self, weights)
        weights = xp.where(self.free, weights + TINY, 0)
        left = xp.maximum(1 - totals(self.fixed), 0)
        return self.fixed + weights * (left / xp.maximum(totals(weights), TINY))

    @property
    def steps(self) -> Int[np.ndarray, " rows"]:
        """Each row's step, or -1 if it serves every step."""
        rows = [(shape[0], math.prod(shape[:-1]), name) for name, shape in self.shapes]
        return np.concatenate(
            [
                np.arange(count) * steps // count if name in self.stepped else np.full(count, -1)
                for steps, count, name in rows
            ]
        )


def totals(matrix: Matrix) -> Float[AnyArray, "rows 1"]:
    """The sum of each row, as a column."""
    return summed(matrix, -1)[..., None]


def layout_of(model: POMDP, free: Tables | None = None) -> Layout:
    """The layout of a model's own tables."""
    tables, stepped = rows_of(model), step_tables(model)
    return Layout(tables, free, [name for name in tables if name.partition("/")[0] in stepped])
