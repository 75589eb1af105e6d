"""A table's column, whatever it was read from, and how a name finds one."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from omle_jax.model.spaces import show

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\xad"))


@dataclasses.dataclass(frozen=True)
class Origin:
    """What the columns of one table share.

    Attributes:
        name: What to call the table in a message.
        separator: The text file's separator; None where the cells have types of their own.
        index: A DataFrame's name for each row, if they are distinct.
        joins: The rows that follow a later header, where files were joined end to end.
        doubts: What to warn of once the table is read.
    """

    name: str
    separator: str | None = None
    index: pd.Index | None = None
    joins: list[int] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Column:
    """One column's cells, each as an index into its distinct values.

    Attributes:
        name: The column's name.
        codes: `[rows]` indices into `values`; -1 for a blank cell.
        values: The distinct cells.
        origin: The table.
        cell: A row's place in the table: its name, such as "line 7", and the column's.
        levels: A categorical's levels, in order.
        typed: `values` as a DataFrame held them.
    """

    name: Hashable
    codes: np.ndarray
    values: list[Any]
    origin: Origin
    cell: Callable[[int], tuple[str, Hashable]]
    levels: list[Any] | None = None
    typed: pd.Index | None = None

    def place(self, row: int | None = None) -> str:
        """The table, row and column, for the start of a message."""
        if row is None:
            return f"{self.origin.name}, column {self.name!r}"
        return "{}, {}, column {!r}".format(self.origin.name, *self.cell(row))

    def place_of(self, index: int) -> str:
        """The place where `values[index]` first stands."""
        return self.place(int(np.argmax(self.codes == index)))

    def refuse(self, wrong: np.ndarray, message: str) -> None:
        """Raise `message` at the first row that is `wrong`, if there is one."""
        if wrong.any():
            raise ValueError(f"{self.place(int(wrong.argmax()))}: {message}")

    def doubt(self, where: np.ndarray, message: str) -> None:
        """Warn of `message` at the first row of `where`, if there is one."""
        if where.any():
            self.origin.doubts.append(f"{self.place(int(where.argmax()))}: {message}")

    def mapped(self, values: Sequence[Any]) -> "Column":
        """The column with these values in place of its own. Equal ones merge; None is blank."""
        distinct = dict.fromkeys(value for value in values if value is not None)
        index = {value: code for code, value in enumerate(distinct)}
        codes = np.array([*(index.get(value, -1) for value in values), -1], np.int32)
        typed = self.typed if len(distinct) == len(values) else None
        return dataclasses.replace(
            self, codes=codes[self.codes], values=list(distinct), typed=typed
        )

    def take(self, rows: np.ndarray) -> "Column":
        """The column's cells in these rows. Row -1 is a blank that the table does not have."""
        codes, cell = np.where(rows < 0, -1, self.codes[rows]), self.cell
        return dataclasses.replace(self, codes=codes, cell=lambda row: cell(int(rows[row])))


@dataclasses.dataclass(frozen=True)
class Span:
    """The columns that `first:last` names, or the one column that has that very name."""

    text: str

    @property
    def ends(self) -> list[str]:
        """The names of the first and the last."""
        parts = self.text.split(":")  # Names such as 08:00 hold as many colons each.
        return [":".join(parts[: len(parts) // 2]), ":".join(parts[len(parts) // 2 :])]


def find_columns(header: list[Any], names: Sequence[Hashable], source: str) -> list[list[int]]:
    """Where the columns of each name or `Span` stand."""
    spelled: dict[str, list[int]] = {}
    for place, cell in enumerate(header):
        spelled.setdefault(folded(cell), []).append(place)

    def find(name: Hashable) -> int:
        alike = spelled.get(folded(name), [])
        found = [place for place in alike if header[place] == name] or alike
        found = found or [place for place, cell in enumerate(header) if cell == name]
        if not found:
            present = show([cell for cell in header if cell != ""], most=50)
            raise ValueError(f"{source} has no column {name!r}; its columns are {present}")
        if len(found) > 1:
            raise ValueError(
                f"{source} has {len(found)} columns that could be {name!r} (columns "
                f"{found[0] + 1} and {found[1] + 1}); rename one"
            )
        return found[0]

    ends = [
        [find(name)]
        if not isinstance(name, Span)
        else [find(end) for end in ([name.text] if folded(name.text) in spelled else name.ends)]
        for name in names
    ]
    spans = [pair for pair in ends if len(pair) == 2]
    return [pair if len(pair) == 1 else _between(header, pair, spans, source) for pair in ends]


def folded(name: Any) -> str:
    """A name without its letter case, its stray spaces, and what cannot be seen."""
    text = str(name)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
    return " ".join(text.casefold().split())


def _between(header: list[Any], ends: list[int], spans: list[list[int]], source: str) -> list[int]:
    """The columns from one end to the other: by their numbers if the two differ only in those."""
    first, last = ends
    text = f"{header[first]}:{header[last]}"
    pieces = [re.split("([0-9]+)", folded(cell)) for cell in header]
    stem = pieces[first][::2]
    inside = list(range(first, last + 1))
    if len(stem) > 1 and pieces[last][::2] == stem:
        number = functools.cache(lambda place: tuple(map(int, pieces[place][1::2])))
        alike = sorted((at for at, own in enumerate(pieces) if own[::2] == stem), key=number)
        numbered = alike[alike.index(first) : alike.index(last) + 1]
        others = [at for at in inside if at not in alike]
        interleaved = any(pieces[at][::2] == pieces[own[0]][::2] for at in others for own in spans)
        if others and not interleaved:
            raise ValueError(
                f"{source}: it is unclear whether {text} takes in the column "
                f"{header[others[0]]!r}, which lies between; list the columns instead"
            )
        # Several numbers in a name may be a date, whose order only the table knows.
        inside = numbered if len(stem) == 2 else [at for at in inside if at in alike]
    if not inside:
        raise ValueError(f"{source}: {text} runs backwards; name the first wave's column first")
    return inside
