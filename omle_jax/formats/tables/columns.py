"""A table's column, whatever it was read from, and the numbers that its cells spell."""

import contextlib
import dataclasses
import itertools
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from omle_jax.model.spaces import as_label

TOTALS = re.compile(r"((grand |sub)?totals?|sum|mean|average)( ?[:(].*)?")

_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\u200e\u200f\u2060\ufeff\xad"))
# No leading zeros: `007` is a name, and is not `7`.
_NUMERAL = re.compile(r"[+-]?((0|[1-9][0-9]{0,99})(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
# A whole number whose digits these marks group, and any number that has this decimal mark.
_GROUPED = {
    marks: re.compile(f"[+-]?[1-9][0-9]{{0,2}}([{marks}][0-9]{{3}})+")
    for marks in (".", ",", ",' ", ".' ")
}
_MARKED = {
    mark: re.compile(f"({_GROUPED[others].pattern}|[+-]?[0-9]+)([{mark}][0-9]+([eE][+-]?[0-9]+)?)?")
    for mark, others in ((".", ",' "), (",", ".' "))
}
_NO_NUMBER = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null"}


@dataclasses.dataclass(frozen=True)
class Table:
    """What the columns of one table share.

    Attributes:
        name: What to call the table in a message.
        rows: Each row's line in the file, or its name in the DataFrame.
        separator: The text file's; None where the cells have types of their own.
        decimal: The decimal mark, if the user gave it.
        joins: The rows that follow a later header, where files were joined end to end.
        doubts: What to warn of once the table is read.
    """

    name: str
    rows: pd.Index
    separator: str | None = None
    decimal: str | None = None
    joins: Sequence[int] = ()
    doubts: list[str] = dataclasses.field(default_factory=list)

    def row_name(self, row: int) -> str:
        """A row as a message calls it."""
        return f"{'line' if self.separator else 'row'} {plain(self.rows[row])!r}"


@dataclasses.dataclass(frozen=True)
class Column:
    """One column's cells, each as an index into its distinct values.

    Attributes:
        name: The column's name.
        codes: `[rows]` indices into `values`; -1 for a blank cell.
        values: The distinct cells.
        table: The table.
        cell: Where a row's cell stands: its row in the table, and the name of its column there.
        levels: A categorical's levels, in order.
        typed: `values` as a DataFrame held them.
        value_labels: What a Stata file calls some of the values.
    """

    name: Hashable
    codes: np.ndarray
    values: list[Any]
    table: Table
    cell: Callable[[int], tuple[int, Hashable]]
    levels: list[Any] | None = None
    typed: pd.Index | None = None
    value_labels: Mapping[Any, str] = dataclasses.field(default_factory=dict)

    def place(self, row: int | None = None) -> str:
        """The table, row and column, for the start of a message."""
        if row is None:
            return f"{self.table.name}, column {self.name!r}"
        row, name = self.cell(row)
        return f"{self.table.name}, {self.table.row_name(row)}, column {name!r}"

    def where(self, chosen: Any) -> np.ndarray:
        """`[rows]`, true for the cells that hold one of the `chosen` among the values."""
        return np.append(np.asarray(chosen, bool), False)[self.codes]

    def refuse(self, wrong: np.ndarray, message: str) -> None:
        """Raise `message` at the first row that is `wrong`, with its cell for `{cell}`."""
        if wrong.any():
            raise ValueError(self._said(int(wrong.argmax()), message))

    def doubt(self, where: np.ndarray, message: str) -> None:
        """Warn in the same way."""
        if where.any():
            self.table.doubts.append(self._said(int(where.argmax()), message))

    def _said(self, row: int, message: str) -> str:
        cell = repr(self.values[self.codes[row]]) if self.codes[row] >= 0 else "a blank"
        return f"{self.place(row)}: {message.replace('{cell}', cell[:80])}"

    def mapped(self, values: Sequence[Any]) -> "Column":
        """The column with these values in place of its own. Equal ones merge; None is blank."""
        codes, distinct = pd.factorize(np.fromiter(values, object, len(values)))
        typed = self.typed if len(distinct) == len(values) else None
        codes = np.append(codes, -1).astype(np.int32)[self.codes]
        return dataclasses.replace(self, codes=codes, values=distinct.tolist(), typed=typed)

    def take(self, rows: np.ndarray) -> "Column":
        """The column's cells in these rows. Row -1 is a blank that the table does not have."""
        codes, cell = np.where(rows < 0, -1, self.codes[rows]), self.cell
        return dataclasses.replace(self, codes=codes, cell=lambda row: cell(int(rows[row])))

    def without(self, codes: Iterable[Any]) -> "Column":
        """The column with blanks for these codes. A number matches however it is spelled."""
        blank = {*codes, *map(number, codes)} - {None}
        blank |= {code for code, label in self.value_labels.items() if label in blank}
        numeric = [float(code) for code in blank if isinstance(code, int | float)]
        gone = np.fromiter(map(blank.__contains__, self.values), bool, len(self.values))
        gone |= np.isin(self.numbers, numeric) if numeric else False
        kept = [None if out else value for value, out in zip(self.values, gone, strict=True)]
        return dataclasses.replace(
            self.mapped(kept) if gone.any() else self,
            levels=self.levels and [one for one in self.levels if not {one, number(one)} & blank],
            value_labels={k: text for k, text in self.value_labels.items() if k not in blank},
        )

    @cached_property
    def numerals(self) -> list[str]:
        """The values as text, written like -1234.5 where it is sure what number they are."""
        texts = [
            text if text.isascii() else unicodedata.normalize("NFKC", text).replace("−", "-")
            for text in map(str, self.values)
        ]
        mark = self.table.decimal
        if mark is None and re.search("[0-9][, '][0-9]", "\n".join(texts)):
            # Elsewhere `1,2` may be two answers, so a comma is presumed only beside semicolons.
            shown = _decimal_marks(texts)
            mark = shown if shown == "." or (shown, self.table.separator) == (",", ";") else None
        if mark is None:
            return texts
        plainly = str.maketrans(mark, ".", ".,' ".replace(mark, ""))
        return [
            text.translate(plainly) if _MARKED[mark].fullmatch(text) else text for text in texts
        ]

    @cached_property
    def numbers(self) -> np.ndarray:
        """The number that each value is, or spells; NaN for other values."""
        if set(map(type, self.values)) <= {int, float, bool}:
            with contextlib.suppress(OverflowError):
                return np.array(self.values, float)
        return np.array([float(t) if _FLOAT.fullmatch(t) else math.nan for t in self.numerals])

    def as_numbers(self, cure: str = "") -> np.ndarray:
        """`[rows]` finite floats; NaN where the cell is blank or says that it has no number."""
        wrong = ~np.isfinite(self.numbers)
        wrong[wrong] = [folded(self.values[at]) not in _NO_NUMBER for at in np.flatnonzero(wrong)]
        self.refuse(self.where(wrong), f"{{cell}} is not a finite number like -1234.5{cure}")
        self.refuse_thousands()
        return np.append(self.numbers, math.nan)[self.codes]

    def refuse_thousands(self) -> None:
        """Refuse a column of text in which every point may mark thousands, as in `1.250`."""
        texts = list(map(str, self.values)) if self.table.separator else []
        if (
            self.table.decimal
            or not any(map(_GROUPED["."].fullmatch, texts))
            or _decimal_marks(texts)
        ):
            return
        dotted = [bool(_GROUPED["."].fullmatch(text)) for text in texts]
        # A program that writes 2 for 2.0 does not write 1.250 for 1.25.
        padded = any(text[-1] == "0" for text in itertools.compress(texts, dotted))
        if (padded and any(map(str.isdigit, texts))) or self.table.separator == ";":
            self.refuse(
                self.where(dotted),
                '{cell} is ambiguous; pass decimal="," if its point marks thousands, and else '
                'decimal="."',
            )


def _decimal_marks(texts: list[str]) -> str:
    """Those of the point and the comma that stand in some number where they cannot group digits."""

    def shows(mark: str, text: str) -> bool:
        return bool(_MARKED[mark].fullmatch(text) and not _GROUPED[mark].fullmatch(text))

    return "".join(mark for mark in ".," if any(mark in t and shows(mark, t) for t in texts))


def number(text: Any) -> int | float | None:
    """The number that a label's text spells, as an exact int if it is whole; else None."""
    if not isinstance(text, str) or not _NUMERAL.fullmatch(text):
        return None
    return int(text) if text.isdigit() else plain(Decimal(text))


def plain(value: Any) -> Any:
    """A typed cell as a number, text, a tuple of those, or None if it is blank."""
    if isinstance(value, np.float16 | np.float32):  # Give the decimal that it was made from.
        value = float(str(value))
    if type(value) is float:
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple(map(plain, value))
    value = as_label(value)
    if isinstance(value, int | tuple):
        return value
    if isinstance(value, numbers.Real | Decimal):
        exact: Any = value
        return int(exact) if math.isfinite(exact) and exact == int(exact) else plain(float(exact))
    blank = value is None or value is pd.NA or value is pd.NaT or not str(value).strip()
    return None if blank else str(value)


def spaced(text: str, form: Any = "NFC") -> str:
    """A text as it looks: with single, ordinary spaces, and without what cannot be seen."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize(form, text).translate(_INVISIBLE)
    return " ".join(text.split())


def folded(name: Any) -> str:
    """A name without its letter case and its stray spaces."""
    return spaced(str(name), "NFKC").casefold()
