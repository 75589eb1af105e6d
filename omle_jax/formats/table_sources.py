"""Finds the named columns in a delimited text file, a Parquet file or a DataFrame."""

import csv
import dataclasses
import itertools
import operator
import os
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from omle_jax.model.spaces import as_label, show

SEPARATORS = ",\t;|"
HEADER_WITHIN = 100


@dataclasses.dataclass(frozen=True)
class Column:
    """One column's cells, each as an index into its distinct values.

    Attributes:
        name: The column's name.
        codes: `[rows]` indices into `values`; -1 for a blank cell.
        values: The distinct cells.
        source: What to call the table in a message.
        row_name: What to call a row in a message, such as "line 7".
        separator: The text file's separator; None where the cells have types of their own.
    """

    name: Hashable
    codes: np.ndarray
    values: list[Any]
    source: str
    row_name: Callable[[int], str]
    separator: str | None = None

    def place(self, row: int | None = None) -> str:
        """The table, row and column, for the start of a message."""
        where = "" if row is None else f", {self.row_name(row)}"
        return f"{self.source}{where}, column {self.name!r}"

    def place_of(self, index: int) -> str:
        """The place where `values[index]` first stands."""
        return self.place(int(np.argmax(self.codes == index)))

    def refuse(self, wrong: np.ndarray, message: str) -> None:
        """Raise `message` at the first row that is `wrong`, if there is one."""
        if wrong.any():
            raise ValueError(f"{self.place(int(wrong.argmax()))}: {message}")

    def mapped(self, values: Sequence[Any]) -> "Column":
        """The column with these values in place of its own. Equal ones merge; None is blank."""
        distinct = dict.fromkeys(value for value in values if value is not None)
        index = {value: code for code, value in enumerate(distinct)}
        codes = np.array([*(index.get(value, -1) for value in values), -1], np.int32)
        return dataclasses.replace(self, codes=codes[self.codes], values=list(distinct))


def read_columns(source: Any, names: Sequence[Hashable]) -> dict[Hashable, Column]:
    """The named columns of every row that is not wholly blank."""
    if isinstance(source, pd.DataFrame):
        columns = _frame_columns(source, names, "the DataFrame")
    elif isinstance(source, str | os.PathLike):
        try:
            columns = _file_columns(Path(source).expanduser(), names)
        except OSError as error:
            raise ValueError(f"cannot read {source}: {error.strerror or error}") from None
    else:
        raise ValueError(f"expected a path or a pandas DataFrame, not a {type(source).__name__}")
    if not len(columns[0].codes):
        raise ValueError(f"{columns[0].source} has a header but no rows, so there are no episodes")
    return dict(zip(names, columns, strict=True))


def _file_columns(path: Path, names: Sequence[Hashable]) -> list[Column]:
    if path.suffix.lower() in (".parquet", ".pq"):
        path.stat()
        try:
            frame = pd.read_parquet(path)
        except (ValueError, OSError) as error:
            raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
        return _frame_columns(frame, names, str(path))
    try:
        return _text_columns(path, names)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None


def _text_columns(path: Path, names: Sequence[Hashable]) -> list[Column]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = list(itertools.islice(file, HEADER_WITHIN))
        above, separator, header = _header(top, names, path)
        places = _places(header, names, str(path))
        pick, needed, width = operator.itemgetter(*places), max(places) + 1, len(header)
        while not header[width - 1].strip():
            width -= 1
        body = itertools.chain(top[above:], file)
        reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
        # Cells are numbered as they are met, so a long file costs four bytes a cell.
        texts: dict[str, int] = defaultdict(itertools.count().__next__)
        cells, lines, line = array("i"), array("q"), above + 1
        try:
            for row in reader:
                # A second header is what files joined end to end leave behind.
                if "".join(row).strip() and row != header:
                    if len(row) < max(needed, width) or "".join(row[len(header) :]).strip():
                        raise csv.Error(f"it has {len(row)} cells, but the header has {width}")
                    cells.extend(map(texts.__getitem__, pick(row)))
                    lines.append(line)
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: {error}; check its quotes and separators ({separator!r})"
            ) from None

    tidied = [unicodedata.normalize("NFC", text).strip(" \t\r\n\xa0\0") or None for text in texts]
    columns = []
    for name, met in zip(names, np.asarray(cells).reshape(-1, len(names)).T, strict=True):
        codes, used = pd.factorize(met)
        column = Column(name, codes, [], str(path), lambda row: f"line {lines[row]}", separator)
        columns.append(column.mapped([tidied[index] for index in used.tolist()]))
    return columns


def _header(top: list[str], names: Sequence[Hashable], path: Path) -> tuple[int, str, list[str]]:
    """The line number, separator and cells of the first line that holds the most of `names`."""
    wanted = set(map(_folded, names))
    candidates = [
        (number, separator, cells)
        for number, line in enumerate(top, 1)
        if line.strip()
        for separator in SEPARATORS
        for cells in csv.reader(
            [line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True
        )
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")
    found = [len(wanted.intersection(map(_folded, cells))) for _, _, cells in candidates]
    if max(found):
        return candidates[found.index(max(found))]
    return max(candidates, key=lambda candidate: sum(bool(cell) for cell in candidate[2]))


def _frame_columns(frame: pd.DataFrame, names: Sequence[Hashable], source: str) -> list[Column]:
    rows = frame.index if frame.index.is_unique else pd.RangeIndex(len(frame))
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    places = _places(list(frame.columns), names, source)
    filled = frame.notna().any(axis=1).to_numpy()
    rows = rows[filled]
    columns = []
    for name, place in zip(names, places, strict=True):
        cells = frame.iloc[:, place][filled]
        try:
            codes, values = pd.factorize(cells)
        except TypeError:  # Lists and arrays, as Parquet gives tuples back, cannot be hashed.
            codes, values = pd.factorize(cells.map(as_label))
        if values.dtype == np.float32:  # Give the decimals that they were made from.
            values = values.to_numpy().astype(str).astype(float)
        column = Column(name, codes, [], source, lambda row: f"row {as_label(rows[row])!r}")
        columns.append(column.mapped([_plain(value) for value in values.tolist()]))
    return columns


def _plain(value: Any) -> Any:
    """A typed cell as a number, text, a tuple of those, or None if it is blank."""
    value = as_label(value)
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else None if np.isnan(value) else value
    if value is None or isinstance(value, int):
        return value
    return str(value) if str(value).strip() else None


def _places(header: list[Any], names: Sequence[Hashable], source: str) -> list[int]:
    """Where each name stands: as spelled or else ignoring letter case and stray spaces."""
    places = []
    for name in names:
        found = [place for place, cell in enumerate(header) if cell == name] or [
            place for place, cell in enumerate(header) if _folded(cell) == _folded(name)
        ]
        if not found:
            present = show([cell for cell in header if cell != ""], most=50)
            raise ValueError(f"{source} has no column {name!r}; its columns are {present}")
        if len(found) > 1:
            raise ValueError(
                f"{source} has {len(found)} columns that could be {name!r} (columns "
                f"{found[0] + 1} and {found[1] + 1}); rename one"
            )
        places.append(found[0])
    return places


def _folded(name: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())
