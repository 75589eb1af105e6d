"""Turns a table with a row for each subject and a column for each wave into one of steps."""

import graphlib
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from omle_jax.data.flat import positions_within
from omle_jax.data.row_index import RowIndex
from omle_jax.formats.tables.columns import Column, Span
from omle_jax.formats.tables.sources import plain
from omle_jax.formats.tables.steps import Timeline
from omle_jax.formats.tables.values import sort_key


def wave_names(given: Any) -> list[Hashable]:
    """What to look for in the header, given `"first:last"` or a list of names and such spans."""
    names = [given] if isinstance(given, str) else given
    listed = np.iterable(names) and not isinstance(names, set | frozenset | Mapping)
    names = list(names) if listed else []
    if not names or not all(isinstance(name, Hashable) for name in names):
        raise ValueError(
            f'wide= takes "first:last", a list of columns in order, or a mapping to those, not '
            f"{given!r}"
        )
    if isinstance(given, str) and ":" not in given:
        raise ValueError(f'wide= names the one column {given!r}; name them all, as "first:last"')
    return [Span(name) if isinstance(name, str) and ":" in name else name for name in names]


def stacked_waves(
    waves: Mapping[Hashable, Sequence[Column]], observed: Sequence[Hashable], pad_last: bool
) -> dict[Hashable, Column]:
    """Each variable's waves as one column, subject after subject.

    Actions and rewards may have a column fewer, for lying between the waves; the blank that is
    added for them comes last if `pad_last`, and else first.
    """
    count = len(waves[observed[0]])
    for name, columns in waves.items():
        if len(columns) != count and (name in observed or len(columns) != count - 1):
            raise ValueError(
                f"wide= gives {len(columns)} columns for {name!r}, but {count} for {observed[0]!r}"
            )
        twice = [title for title, n in Counter(c.name for c in columns).items() if n > 1]
        if twice:
            raise ValueError(f"wide= names the column {twice[0]!r} more than once")
    return {
        name: _stacked(name, columns, count, 0 if pad_last else count - len(columns))
        for name, columns in waves.items()
    }


def wave_timeline(
    columns: Sequence[Column], waves: Sequence[Column], least: np.ndarray
) -> Timeline:
    """Each subject's steps, up to the last at which any of `columns` has a value.

    `least` is the fewest steps of each subject. With one variable, a step is called by the name
    of its column among `waves`, and else by its number from 0.
    """
    filled = np.any([column.codes >= 0 for column in columns], axis=0).reshape(-1, len(waves))
    counts = np.maximum((filled * np.arange(1, len(waves) + 1)).max(1), least)
    rows = np.flatnonzero(np.arange(len(waves)) < counts[:, None])
    names = [plain(wave.name) for wave in waves] if len(columns) == 1 else range(len(waves))
    numbered = all(isinstance(name, int) for name in names)
    labels = np.array(names) if numbered else np.array(list(map(str, names)), object)
    return Timeline(rows, counts, RowIndex((), positions_within(counts), labels, str(labels.dtype)))


def _stacked(name: Hashable, columns: Sequence[Column], count: int, skipped: int) -> Column:
    table = np.full((len(columns[0].codes), count), -1, np.int32)
    values: list[Any] = []
    for wave, column in enumerate(columns, skipped):
        table[:, wave] = np.where(column.codes < 0, -1, column.codes + len(values))
        values += column.values

    def cell(row: int) -> tuple[str, Hashable]:
        subject, wave = divmod(row, count)
        return columns[min(max(wave - skipped, 0), len(columns) - 1)].cell(subject)

    levels = _levels(name, [column for column in columns if column.values or column.levels])
    return Column(name, table.ravel(), [], columns[0].origin, cell, levels).mapped(values)


def _levels(name: Hashable, columns: Sequence[Column]) -> list[Any] | None:
    """One order of levels that agrees with each wave's own, if the waves are categoricals."""
    orders = [column.levels for column in columns if column.levels]
    if not orders:
        return None
    levels = list(dict.fromkeys(v for column in columns for v in column.levels or column.values))
    if all(order == sorted(order, key=sort_key) for order in orders):
        return sorted(levels, key=sort_key)
    sorter: Any = graphlib.TopologicalSorter(dict.fromkeys(levels, ()))
    for before, after in itertools.chain.from_iterable(map(itertools.pairwise, orders)):
        sorter.add(after, before)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise ValueError(
            f"{columns[0].origin.name}: the waves of {name!r} put the levels "
            f"{error.args[1][:-1]} in different orders; give them the same categories"
        ) from None
