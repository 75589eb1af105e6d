"""How tables are tidied on their way to and from a `.POMDP` file."""

from collections.abc import Iterable

import numpy as np

from omle_jax.base.arrays import float_type


def normalised(table: np.ndarray, copy: bool = True) -> np.ndarray:
    """The table in the working precision, with rows that sum to 1.

    A row that is right to rounding is left alone, so that writing and reading change no bit.
    """
    result = table.astype(float_type(), copy=copy)
    error = np.abs(result.sum(-1, dtype=np.float64) - 1)
    off = error > max(float(np.finfo(result.dtype).eps), 1e-14)
    rows = table[off].astype(np.float64)
    result[off] = rows / rows.sum(-1, keepdims=True)
    return result


def squeezed(table: np.ndarray, axes: Iterable[int] | None = None) -> np.ndarray:
    """The table with size 1 on each of `axes`, by default all, along which it is constant."""
    for axis in range(table.ndim) if axes is None else axes:
        first = table.take([0], axis)
        if (table == first).all():
            table = first
    return table
