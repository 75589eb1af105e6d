"""Cuts a column of readings into bins."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from omle_jax.formats.tables.columns import Column
from omle_jax.formats.tables.values import read_numbers
from omle_jax.model.bins import bin_labels, intervals
from omle_jax.model.spaces import show

MAX_BINS = 1000


def cut(column: Column, bins: Any, known: Sequence[Any] | None) -> Column:
    """The readings as the labels of their bins: at given edges, or a number of quantiles.

    The bins of `known` labels stand in for quantiles, and must agree with given edges.
    """
    counted = isinstance(bins, numbers.Integral) and not isinstance(bins, bool)
    if counted and not 2 <= bins <= MAX_BINS:
        raise ValueError(f"bins= for {column.name!r} must be 2 to {MAX_BINS:,} bins, not {bins}")
    labels = None if counted else bin_labels(_edges(column, bins))
    if known is not None:
        own = {label for label, _, _ in intervals(tuple(known))}
        if not own or not own <= set(labels or own):
            raise ValueError(
                f"like= has the labels {show(list(dict.fromkeys(known)))} for {column.name!r}, "
                "which are not those of bins=; leave out bins="
            )
        return column
    readings = read_numbers(column)
    labels = labels or bin_labels(_quantiles(column, readings, bins))
    return _binned(column, readings, labels)


def into_bins(column: Column, known: Sequence[Any]) -> Column | None:
    """The readings as the `known` bins; None if those are no bins, or the cells are no readings."""
    labels = [label for label, _, _ in intervals(tuple(known))]
    if (
        not labels
        or set(known) - {None} != set(labels)
        or not set(labels).isdisjoint(column.values)
    ):
        return None
    return _binned(column, read_numbers(column), labels)


def _binned(column: Column, readings: np.ndarray, labels: Sequence[str]) -> Column:
    names, lows, highs = zip(*sorted(intervals(tuple(labels)), key=lambda one: one[2]), strict=True)
    seen, found = ~np.isnan(readings), np.searchsorted(highs, readings)
    outside = seen & (readings <= np.append(lows, np.inf)[found])
    said = f"{readings[outside.argmax()]:g} is in none of the bins of like=, {show(names)}"
    column.refuse(outside, said)
    used, codes = np.unique(found[seen], return_inverse=True)
    cells = np.full(len(readings), -1, np.int32)
    cells[seen] = codes
    values = [names[index] for index in used]
    return dataclasses.replace(column, codes=cells, values=values, levels=list(names), typed=None)


def _edges(column: Column, given: Any) -> list[float]:
    edges = np.asarray(given if np.iterable(given) and all(map(np.isscalar, given)) else [])
    if edges.ndim == 1 and edges.dtype.kind in "fiu" and (edges[1:] > edges[:-1]).all():
        # A float32 gives the decimal that it was made from. The outer bins are open already.
        edges = edges[~np.isinf(edges)].astype(str).astype(float)
        if 0 < len(edges) < MAX_BINS and np.isfinite(edges).all():
            return edges.tolist()
    raise ValueError(
        f"bins= for {column.name!r} must be a number of quantiles, or a list of rising edges such "
        f"as [60, 100], not {given!r}"
    )


def _quantiles(column: Column, readings: np.ndarray, count: int) -> list[float]:
    """Edges that are readings themselves, so that they are short to write."""
    ordered = np.sort(readings[~np.isnan(readings)])
    if not len(ordered):
        raise ValueError(f"{column.place()} is blank in every row")
    edges = np.unique(ordered[np.arange(1, count) * (len(ordered) - 1) // count])
    below = ordered[ordered < ordered[-1]]
    # An edge at the largest reading would leave the last bin empty.
    edges = np.unique(np.minimum(edges, below[-1])) if len(below) else edges[:0]
    if len(edges) + 1 < count:
        said = f"many readings are equal, so its {count} quantiles make {len(edges) + 1} bins"
        column.origin.doubts.append(f"{column.place()}: {said}")
    return edges.tolist()
