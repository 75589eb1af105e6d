"""What a column's cells mean: labels, episode ids, numbers, or true and false."""

import dataclasses
import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from omle_jax.formats.table_sources import Column
from omle_jax.model.spaces import Labels, show

MAX_LABELS = 1000

# No leading zeros: `007` is a name, and is not `7`.
_NUMERAL = re.compile(r"[+-]?((0|[1-9][0-9]{0,99})(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_WHOLE_ID = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.0*)?|-?[0-9]\.[0-9]+[eE][+-][0-9]{2}")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NEARLY_NUMERAL = re.compile(r"\([\d.,]+\)|[\d.,]+-|[+-]?\d+([.,'\s]\d+)+|#[A-Z/0]+[!?]?")
_NO_NUMBER = {"na", "n/a", "nan", "none", "null"}
_FLAGS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}


def read_labels(
    columns: Sequence[Column], what: str, known: Labels | None
) -> tuple[np.ndarray, Labels]:
    """Each row's index (-1 if blank) and the labels: the `known` ones, or those met, sorted.

    Several columns give tuples, with None for a blank part. `what` names the labels in messages.
    """
    if known is None:
        column = _joined([_few(_typed(column)) for column in columns])
        if not _few(column).values:
            raise ValueError(f"{column.place()} is blank in every row")
        known = tuple(sorted(column.values, key=_order))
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


def read_ids(column: Column, by_name: bool) -> tuple[np.ndarray, list[Any]]:
    """Each row's episode and the episodes' ids, in order of name or else of first appearance."""
    column.refuse(column.codes < 0, "the episode is blank; every row must name its episode")
    if column.separator:
        # Only whole numbers count as numbers: `1.1` and `1.10` are two episodes.
        whole = [_number(text) if _WHOLE_ID.fullmatch(text) else None for text in column.values]
        whole = [number if isinstance(number, int) else None for number in whole]
        column = column.mapped(_shortest(column.values, whole) if None in whole else whole)
    if not by_name:
        return column.codes, column.values
    ids = sorted(column.values, key=lambda name: (_order(_padded(name)), str(name)))
    index = {name: place for place, name in enumerate(ids)}
    return np.array([index[name] for name in column.values])[column.codes], ids


def read_numbers(column: Column) -> np.ndarray:
    """`[rows]` finite floats; NaN where the cell is blank or says that it has no number."""
    numbers = []
    for code, value in enumerate(_with_points(column)):
        if isinstance(value, str) and value.casefold() in _NO_NUMBER:
            numbers.append(math.nan)
            continue
        try:
            numbers.append(math.inf if "_" in str(value) else float(value))
        except (TypeError, ValueError, OverflowError):
            numbers.append(math.inf)
        if not math.isfinite(numbers[-1]):
            raise ValueError(
                f"{column.place_of(code)}: {column.values[code]!r} is not a finite number, "
                "written like -1234.5"
            )
    return np.array([*numbers, math.nan])[column.codes]


def read_rewards(column: Column, known: tuple[float, ...] | None) -> tuple[np.ndarray, list[float]]:
    """`[rows]` rewards (NaN if not observed) and their values: the `known` ones, or those met."""
    rewards = read_numbers(column)
    if known is not None:
        return rewards, list(known)
    values = np.unique(rewards[~np.isnan(rewards)]).tolist()
    if not _few(dataclasses.replace(column, values=values)).values:
        raise ValueError(f"{column.place()} is blank in every row")
    return rewards, values


def read_flags(column: Column) -> np.ndarray:
    """`[rows]`: 1 for true, 0 for false and -1 for blank."""
    flags = []
    for code, value in enumerate(column.values):
        flags.append(_FLAGS.get(value.casefold(), _number(value)) if type(value) is str else value)
        if flags[-1] not in (0, 1):
            raise ValueError(f"{column.place_of(code)}: {value!r} is not true, false, 1 or 0")
    return np.array([*flags, -1], np.int8)[column.codes]


def _number(text: Any) -> int | float | None:
    """The number that a text spells, as an exact int if it is whole; else None."""
    if not isinstance(text, str) or not _NUMERAL.fullmatch(text):
        return None
    if text.isdigit():
        return int(text)
    exact = Decimal(text)
    return int(exact) if exact == int(exact) else float(exact)


def _with_points(column: Column) -> list[Any]:
    """The values with plain digits and minus signs, and points for sure decimal commas."""
    if not column.separator:
        return column.values
    texts = [unicodedata.normalize("NFKC", text).replace("−", "-") for text in column.values]
    commas = [text for text in texts if _DECIMAL_COMMA.fullmatch(text)]
    sure = column.separator == ";" and not any("." in text for text in texts)
    if sure and not all(map(_THOUSANDS.fullmatch, commas)):
        return [text.replace(",", ".") for text in texts]
    return texts


def _typed(column: Column) -> Column:
    """A text file's column as numbers if all of it is numeric, and else as text."""
    if not column.separator:
        return column
    numbers = [_number(text) for text in _with_points(column)]
    if None not in numbers:
        return column.mapped(numbers)
    column = column.mapped(_shortest(column.values, numbers))
    if len(column.values) <= MAX_LABELS:
        _warn_of_slips(column, any(number is not None for number in numbers))
    return column


def _shortest(values: list[Any], keys: list[Any]) -> list[Any]:
    """For each value, the shortest to write of those with its key. A key of None is unshared."""
    keyed = [(key, value) for key, value in zip(keys, values, strict=True) if key is not None]
    best = dict(sorted(keyed, key=lambda pair: (len(str(pair[1])), pair[1]), reverse=True))
    return [best.get(key, value) for key, value in zip(keys, values, strict=True)]


def _warn_of_slips(column: Column, has_numbers: bool) -> None:
    """Name the first label that may be a slip. It may as well be meant, so it is kept."""
    met: dict[str, str] = {}
    for code, text in enumerate(column.values):
        twin = met.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if twin != text and len(text) > 1:
            doubt = (
                f"{text!r} and {twin!r} are read as two labels; spell them alike if they are one"
            )
        elif has_numbers and _NEARLY_NUMERAL.fullmatch(text) and _number(text) is None:
            doubt = f"{text!r} is not written like -1234.5, so the column's labels are text"
        else:
            continue
        warnings.warn(f"{column.place_of(code)}: {doubt}", stacklevel=5)
        return


def _spelled_as(column: Column, known: Sequence[Any]) -> Column:
    """Each value as the known label that it spells, if there is one."""
    spellings: dict[Any, Any] = {_number(label): label for label in known}
    spellings |= {str(label): label for label in known} | {label: label for label in known}
    spellings.pop(None, None)
    return column.mapped(
        [
            spellings.get(value, spellings.get(_number(plain), value))
            for value, plain in zip(column.values, _with_points(column), strict=True)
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
    joined = dataclasses.replace(columns[0], name=tuple(c.name for c in columns), codes=codes)
    blank = (None,) * len(columns)
    return joined.mapped([None if label == blank else label for label in zip(*parts, strict=True)])


def _few(column: Column) -> Column:
    """Refuse a column that is a continuous reading rather than a choice among symbols."""
    count = len(column.values)
    fractions = sum(isinstance(value, float) and not value.is_integer() for value in column.values)
    if count > MAX_LABELS or fractions > max(100, len(column.codes) // 2):
        raise ValueError(
            f"{column.place()} has {count:,} distinct values in {len(column.codes):,} rows, like a "
            f"continuous reading; put them into a few bins first (at most {MAX_LABELS:,})"
        )
    return column


def _order(label: Any) -> tuple[int, Any]:
    """A sort key across types: blank, then numbers, text and tuples."""
    if isinstance(label, tuple):
        return 3, tuple(map(_order, label))
    return (0, 0) if label is None else (2 if isinstance(label, str) else 1, label)


def _padded(name: Any) -> Any:
    """A name whose digits sort by value, so that `s2` comes before `s10`."""
    return re.sub("[0-9]+", lambda run: run[0].zfill(20), name) if isinstance(name, str) else name
