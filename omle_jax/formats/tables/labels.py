"""A column's cells as labels: of observations, channels, actions or rewards."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from omle_jax.formats.tables.bins import into_bins
from omle_jax.formats.tables.columns import Column, folded
from omle_jax.formats.tables.values import number, read_numbers, shortest, sort_key, with_points
from omle_jax.model.spaces import Labels, as_reward_values, nearest_reward, show

MAX_LABELS = 1000
MANY_COMBINATIONS = 50

_NEARLY_NUMERAL = re.compile(r"\([\d.,]+\)|[\d.,]+-|[+-]?\d+([.,'\s]\d+)+|#[A-Z/0]+[!?]?")
_CHANNELS = "with channels=True each column has a table of its own"


def read_labels(
    columns: Sequence[Column], what: str, known: Labels | None
) -> tuple[np.ndarray, Labels]:
    """Each row's index (-1 if blank) and the labels: the `known` ones, or those met, in order.

    Several columns give tuples, with None for a blank part. `what` names the labels in messages.
    """
    if known is None:
        columns = [_few(_typed(column), what) for column in columns]
        column = _joined(columns)
        if not column.values:
            raise ValueError(f"{column.place()} is blank in every row")
        known = _in_order(columns[0]) if len(columns) == 1 else _combinations(column, columns)
    elif len(columns) == 1:
        column = _spelled_as(columns[0], known)
    else:
        tuples = [label for label in known if isinstance(label, tuple)]
        parts = [[label[i] for label in tuples if len(label) > i] for i in range(len(columns))]
        column = _joined(list(map(_spelled_as, columns, parts)))
    index = {label: place for place, label in enumerate(known)}
    for code, value in enumerate(column.values):
        if value not in index:
            raise ValueError(
                f"{column.place_of(code)}: {what} {value!r} is not among {show(known)}, the "
                "labels of like="
            )
    return np.array([*map(index.get, column.values), -1], np.int32)[column.codes], known


def read_rewards(
    column: Column, known: tuple[float, ...] | None
) -> tuple[np.ndarray, tuple[float, ...]]:
    """`[rows]` rewards (NaN if not observed) and their values: the `known` ones, or those met."""
    paid = read_numbers(column)
    if known is None:
        met = np.unique(paid[~np.isnan(paid)]).tolist()
        if not _few(dataclasses.replace(column, values=met, levels=None), "reward").values:
            raise ValueError(f"{column.place()} is blank in every row")
        return paid, as_reward_values(met)
    undeclared = ~np.isnan(paid) & ~nearest_reward(paid, known)[1]
    first = paid[undeclared.argmax()]
    column.refuse(undeclared, f"reward {first:g} is not among {show(known)}, those of like=")
    return paid, known


def doubt_twins(column: Column, what: str) -> None:
    """Name the first text that differs from another only in case, spaces or a last full stop."""
    met: dict[str, str] = {}
    for code, text in enumerate(column.values):
        if isinstance(text, str) and not (len(text) == 1 and text.isalpha()):
            twin = met.setdefault(folded(text).rstrip("."), text)
            if twin != text:
                said = f"{text!r} and {twin!r} are read as two {what}"
                column.doubt(column.codes == code, f"{said}; spell them alike if they are one")
                return


def _typed(column: Column) -> Column:
    """A text file's column as numbers if all of it is numeric, and else as text."""
    if column.levels is not None:
        return column
    if column.origin.separator:
        numbers = [number(text) for text in with_points(column)]
        if None not in numbers:
            return column.mapped(numbers)
        column = column.mapped(shortest(column.values, numbers))
        nearly = [number(t) is None and bool(_NEARLY_NUMERAL.fullmatch(t)) for t in column.values]
        if any(nearly) and any(value is not None for value in numbers):
            code = nearly.index(True)
            said = f"{column.values[code]!r} is not written like -1234.5"
            column.doubt(column.codes == code, f"{said}, so the column's labels are text")
    doubt_twins(column, "labels")
    return column


def _in_order(column: Column) -> tuple[Any, ...]:
    return tuple(column.levels or sorted(column.values, key=sort_key))


def _combinations(joined: Column, columns: Sequence[Column]) -> Labels:
    """The tuples that occur, in the order of their parts."""
    count = len(joined.values)
    if count > MAX_LABELS:
        raise ValueError(
            f"{joined.place()} has {count:,} combinations, and the limit is {MAX_LABELS:,}; "
            f"{_CHANNELS}. If each column is a wave, with a row per subject, pass them as wide="
        )
    if count > MANY_COMBINATIONS:
        said = f"the columns are read as one, with {count} symbols"
        joined.origin.doubts.append(f"{joined.place()}: {said}; {_CHANNELS}")
    partly = np.array([*(None in label for label in joined.values), False])[joined.codes]
    said = "a blank in only some of the columns makes a symbol of its own"
    joined.doubt(partly, f"{said}; with channels=True it is not observed")
    ranks = [{label: at for at, label in enumerate((None, *_in_order(c)))} for c in columns]
    return tuple(
        sorted(joined.values, key=lambda label: tuple(map(dict.__getitem__, ranks, label)))
    )


def _spelled_as(column: Column, known: Sequence[Any]) -> Column:
    """Each value as the known label that it spells, or whose bin holds it, if there is one."""
    spellings: dict[Any, Any] = {number(label): label for label in known}
    spellings |= {str(label): label for label in known} | {label: label for label in known}
    spellings.pop(None, None)
    texts = column.values if column.levels else with_points(column)
    if (binned := into_bins(column, known)) is not None:
        return binned
    return column.mapped(
        [
            spellings.get(value, spellings.get(number(text), value))
            for value, text in zip(column.values, texts, strict=True)
        ]
    )


def _joined(columns: Sequence[Column]) -> Column:
    """Several columns as one of tuples. It is blank where they all are."""
    if len(columns) == 1:
        return columns[0]
    codes = np.zeros(len(columns[0].codes), np.int64)
    for column in columns:
        pairs = codes * (len(column.values) + 1) + column.codes + 1
        _, rows, codes = np.unique(pairs, return_index=True, return_inverse=True)
    parts = [[c.values[code] if code >= 0 else None for code in c.codes[rows]] for c in columns]
    name, cell = tuple(column.name for column in columns), columns[0].cell
    joined = Column(name, codes, [], columns[0].origin, lambda row: (cell(row)[0], name))
    blank = (None,) * len(columns)
    return joined.mapped([None if label == blank else label for label in zip(*parts, strict=True)])


def _few(column: Column, what: str) -> Column:
    """Refuse a column that is a continuous reading rather than a choice among symbols."""
    count = len(column.levels or column.values)
    fractions = sum(isinstance(value, float) and not value.is_integer() for value in column.values)
    if count > MAX_LABELS or fractions > max(100, len(column.codes) // 2):
        cure = "cut it with bins=" if what == "observation" else "put them into a few bins first"
        raise ValueError(
            f"{column.place()} has {count:,} distinct values in {len(column.codes):,} rows, like a "
            f"continuous reading; {cure} (at most {MAX_LABELS:,} labels)"
        )
    return column
