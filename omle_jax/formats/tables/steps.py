"""Puts a table's rows in order of episode and step, and finds the steps that were missed."""

import re
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from omle_jax.data.flat import positions_within
from omle_jax.data.row_index import RowIndex, packed, type_name
from omle_jax.formats.tables.columns import Column
from omle_jax.formats.tables.times import Scale, date_scale, time_scale
from omle_jax.formats.tables.values import read_numbers, with_points

GAPS = ("error", "unobserved", "within")
# Filling in may add this many steps, or this many for each row if that is more.
MAX_FILLED, MAX_FILLED_PER_ROW = 1_000_000, 20

_PACKED_DATE = re.compile(r"(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])?")
_ROUNDING = 0.02  # of a step, by which a fraction that was written with few digits may be off


class Timeline(NamedTuple):
    """The steps of all episodes, one episode after another.

    Attributes:
        rows: Each step's row of the table; -1 if it was missed.
        counts: `[N]`, the number of steps in each episode.
        names: What the table calls each step.
    """

    rows: np.ndarray
    counts: np.ndarray
    names: RowIndex


def in_table_order(owner: np.ndarray) -> Timeline:
    """Each episode's rows as they come, numbered from 0."""
    counts = np.bincount(owner)
    index = RowIndex((), positions_within(counts), np.arange(counts.max()), "int64")
    return Timeline(np.argsort(owner, kind="stable"), counts, index)


def in_step_order(
    column: Column, owner: np.ndarray, ids: list[Any], gaps: str, has_actions: bool
) -> Timeline:
    """Each episode's rows by their steps, which must be evenly spaced but for `gaps`."""
    column.refuse(column.codes < 0, "the step is missing")
    scale, own = _scale(column, owner)
    order = np.lexsort((scale.ticks, owner))
    ticks, opens = scale.ticks[order], np.diff(owner[order], prepend=-1) != 0
    distance = np.where(opens, 0, np.diff(ticks, prepend=ticks[0]))

    def refuse(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            row, before = order[wrong.argmax()], order[wrong.argmax() - 1]
            now, then = (column.values[column.codes[at]] for at in (row, before))
            said = message.format(now=now, then=then, other=column.cell(before)[0])
            raise ValueError(f"{column.place(row)}: episode {ids[owner[row]]!r} {said}")

    refuse(
        ~opens & (distance == 0),
        "repeats step {now}, which is also in {other}; if they are two episodes, give episode= a "
        "list of columns that tells them apart",
    )
    unit = _spacing(distance[~opens], ticks)
    jumps, uneven = _multiples(distance, unit)
    apart = f"steps are taken to be {scale.span(unit)} apart"
    renumber = "renumber the steps, or leave out step= to keep the table's order"
    fractions = np.unique(ticks) % 1 != 0
    if gaps == "error" and (jumps > 1).any() and fractions.mean() < 0.5:
        column.refuse(scale.ticks % 1 != 0, "the step is not a whole number, nor evenly spaced")
    refuse(uneven, f"goes from step {{then}} to step {{now}}, but {apart}; {renumber}")
    gap = f"has a gap from step {{then}} to step {{now}} ({apart})"
    if has_actions:
        refuse(
            jumps > 1,
            f"{gap}, and the actions of the missed steps are not known; add their rows (an "
            "observation may be blank), or split the episode there",
        )
    if gaps == "error":
        refuse(jumps > 1, f'{gap}; pass gaps="unobserved" to fill it in, or {renumber}')
    if (jumps > 1).any() and not (jumps == 1).any():
        column.origin.doubts.append(f"{column.place()}: {apart}, though no two rows are so close")

    late, off_grid = _multiples(np.where(opens, ticks - ticks.min(), 0), unit)
    if gaps == "unobserved" and off_grid.any():
        said = f"{apart}, and the episodes share no waves, so each starts at its own first row"
        column.origin.doubts.append(f'{column.place()}: {said}; gaps="within" asks for that')
    late *= gaps == "unobserved" and not off_grid.any()
    if has_actions:
        refuse(
            late > 0,
            "enters late, at step {now}, and the actions of the steps before are not known; pass "
            'gaps="within" to start each episode at its own first row',
        )
    # Each row takes one place, after those of the steps that were missed just before it.
    places = np.where(opens, late + 1, jumps)
    added = places.sum(dtype=float) - len(order)
    if added > max(MAX_FILLED, MAX_FILLED_PER_ROW * len(order)):
        other = ', or pass gaps="within" to start each episode at its own first row'
        raise ValueError(
            f"{column.place()}: {apart}, so filling in would add {added:,.0f} steps to "
            f"{len(order):,} rows; round the steps to their waves{other if late.any() else ''}"
        )
    rows, ahead = np.repeat(order, places), positions_within(places) + 1 - np.repeat(places, places)
    counts = np.add.reduceat(places, np.flatnonzero(opens))
    index = _index(column, own, scale, rows, ahead * unit)
    return Timeline(np.where(ahead < 0, -1, rows), counts, index)


def _index(
    column: Column, own: pd.Index, scale: Scale, rows: np.ndarray, ahead: np.ndarray
) -> RowIndex:
    """The table's `own` steps, and for each missed one the step that lies `ahead` of its row."""
    codes, missed, dtype = column.codes[rows], ahead < 0, type_name(own)
    own = own.map(str) if own.dtype == object else own
    if missed.any():
        new, filled = pd.factorize(pd.Index(scale.labels(rows[missed], ahead[missed])))
        codes[missed] = len(own) + new
        own = own.append(filled.astype(own.dtype))
    merged, labels = pd.factorize(own)
    values = packed(labels)
    return RowIndex((), merged[codes], values, dtype or str(values.dtype))


def _spacing(distances: np.ndarray, ticks: np.ndarray) -> Any:
    """The distance of one step, from those within episodes, or else from those between them."""
    distances = distances if len(distances) else np.diff(np.unique(ticks))
    if not len(distances):
        return 1
    if distances.dtype.kind == "i":
        return np.gcd.reduce(distances)
    return distances[distances < (1 + 2 * _ROUNDING) * distances.min()].mean()


def _multiples(distances: np.ndarray, unit: Any) -> tuple[np.ndarray, np.ndarray]:
    """How many steps each distance is, and whether that is no whole number."""
    if distances.dtype.kind == "i":
        return distances // unit, distances % unit != 0
    steps = np.minimum(distances / unit, 2.0**53)
    return steps.round().astype(np.int64), np.abs(steps - steps.round()) > _ROUNDING


def _scale(column: Column, owner: np.ndarray) -> tuple[Scale, pd.Index]:
    """The steps on a line, and the column's distinct values as pandas would hold them."""
    own = pd.Index(column.values) if column.typed is None else column.typed
    ordered = getattr(own.dtype, "ordered", False)
    own = own.astype(own.categories.dtype) if isinstance(own, pd.CategoricalIndex) else own
    own = own.infer_objects()
    texts = list(map(str, with_points(column, quietly=True)))
    numeric = pd.to_numeric(pd.Series(texts[:100]), errors="coerce").notna()
    if ordered and column.levels and not numeric.all() and own.dtype.kind not in "mM":
        levels = np.array(column.levels, object)
        ticks = pd.Index(levels).get_indexer(column.values)[column.codes].astype(np.int64)
        return Scale(ticks, "{} level".format, lambda rows, ahead: levels[ticks[rows] + ahead]), own
    if not numeric.any():
        return time_scale(column, owner), own

    ticks = read_numbers(column)
    column.refuse(np.isnan(ticks), "the step is missing")
    if (ticks % 1 == 0).all() and np.abs(ticks).max() < 2**62:  # Floats would lose nanoseconds.
        ticks = np.array([int(Decimal(text)) for text in texts])[column.codes]
    if column.origin.separator or own.dtype.kind in "iuf":
        numbers = np.zeros(len(own), ticks.dtype)
        numbers[column.codes] = ticks
        own = own if own.dtype == np.float32 else pd.Index(numbers)

    def spelled(values: Any) -> Any:
        return values if own.dtype.kind in "iuf" else pd.Index(values).astype(str)

    if len(set(map(len, texts))) == 1 and all(map(_PACKED_DATE.fullmatch, texts)):
        form = "%Y%m%d"[: len(texts[0]) - 2]
        dates = pd.to_datetime(texts, format=form, errors="coerce")
        if not dates.hasnans:
            return date_scale(
                column, owner, dates, dates, lambda at: spelled(at.strftime(form).astype(int))
            ), own
    return Scale(ticks, "{:g}".format, lambda rows, by: spelled((ticks[rows] + by).round(9))), own
