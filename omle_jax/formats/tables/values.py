"""What a column's cells mean: numbers, true and false, or nothing."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from omle_jax.formats.tables.columns import Column

# No leading zeros: `007` is a name, and is not `7`.
_NUMERAL = re.compile(r"[+-]?((0|[1-9][0-9]{0,99})(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_DOTTED_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_NO_NUMBER = {"na", "n/a", "nan", "none", "null"}
FLAGS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}


def without(column: Column, codes: Iterable[Any]) -> Column:
    """The column with blanks for these codes. A number matches however it is spelled."""

    def key(value: Any) -> Any:
        return value if number(value) is None else number(value)

    keys = set(map(key, codes))
    spelled = with_points(column, quietly=True)
    kept = [
        None if value in keys or key(text) in keys else value
        for value, text in zip(column.values, spelled, strict=True)
    ]
    levels = column.levels and [level for level in column.levels if key(level) not in keys]
    return dataclasses.replace(column.mapped(kept), levels=levels)


def read_numbers(column: Column) -> np.ndarray:
    """`[rows]` finite floats; NaN where the cell is blank or says that it has no number."""
    numbers = []
    for code, value in enumerate(with_points(column)):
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


def read_flags(column: Column) -> np.ndarray:
    """`[rows]`: 1 for true, 0 for false and -1 for blank."""
    flags = []
    for code, value in enumerate(column.values):
        flags.append(FLAGS.get(value.casefold(), number(value)) if type(value) is str else value)
        if flags[-1] not in (0, 1):
            raise ValueError(f"{column.place_of(code)}: {value!r} is not true, false, 1 or 0")
    return np.array([*flags, -1], np.int8)[column.codes]


def number(text: Any) -> int | float | None:
    """The number that a text spells, as an exact int if it is whole; else None."""
    if not isinstance(text, str) or not _NUMERAL.fullmatch(text):
        return None
    if text.isdigit():
        return int(text)
    exact = Decimal(text)
    return int(exact) if exact == int(exact) else float(exact)


def with_points(column: Column, quietly: bool = False) -> list[Any]:
    """The values with plain digits and minus signs, and points for sure decimal commas."""
    separator = column.origin.separator
    if not separator:
        return column.values
    texts = [unicodedata.normalize("NFKC", text).replace("−", "-") for text in column.values]
    commas = [text for text in texts if _DECIMAL_COMMA.fullmatch(text)]
    sure = separator == ";" and not any("." in text for text in texts)
    if sure and not all(map(_THOUSANDS.fullmatch, commas)):
        return [text.replace(",", ".") for text in texts]
    if not quietly:
        doubt_thousands(column, texts)
    return texts


def doubt_thousands(column: Column, texts: list[str]) -> None:
    """Warn if every point in the column may mark thousands, as in `1.250`."""
    dotted = [text for text in texts if "." in text and number(text) is not None]
    if not dotted or not all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
        return
    # A program that writes 2 for 2.0 does not write 1.250 for 1.25.
    padded = any(text[-1] == "0" for text in dotted) and any(map(str.isdigit, texts))
    if padded or column.origin.separator == ";":
        column.doubt(
            column.codes == texts.index(dotted[0]),
            f"{dotted[0]!r} is ambiguous, and is read as {float(dotted[0]):g}; if its point marks "
            f"thousands, write {dotted[0].replace('.', '')}",
        )


def shortest(values: list[Any], keys: list[Any]) -> list[Any]:
    """For each value, the shortest to write of those with its key. A key of None is unshared."""
    keyed = [(key, value) for key, value in zip(keys, values, strict=True) if key is not None]
    best = dict(sorted(keyed, key=lambda pair: (len(str(pair[1])), pair[1]), reverse=True))
    return [best.get(key, value) for key, value in zip(keys, values, strict=True)]


def sort_key(label: Any) -> tuple[int, Any]:
    """A sort key across types: blank, then numbers, text and tuples."""
    if isinstance(label, tuple):
        return 3, tuple(map(sort_key, label))
    return (0, 0) if label is None else (2 if isinstance(label, str) else 1, label)
