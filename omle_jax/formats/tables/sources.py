"""Finds the named columns in a DataFrame, or in a Parquet, Stata or text file."""

import dataclasses
import math
import numbers
import os
import struct
from collections.abc import Hashable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from omle_jax.formats.tables.columns import Column, Origin, Span, find_columns, folded
from omle_jax.formats.tables.text import text_columns
from omle_jax.model.spaces import as_label

_TYPED_FILES: dict[str, tuple[str, Any]] = {
    ".parquet": ("Parquet", pd.read_parquet),
    ".pq": ("Parquet", pd.read_parquet),
    ".dta": ("Stata", pd.read_stata),
}


def read_columns(
    source: Any, names: Sequence[Hashable], encoding: str | None, keep_blank: bool
) -> dict[Hashable, list[Column]]:
    """The column of each name, or the columns of each `Span`.

    Rows that are wholly blank are left out, unless `keep_blank` says that their place counts.
    """
    names = list(dict.fromkeys(names))
    if isinstance(source, pd.Series):
        source = source.to_frame()
    if isinstance(source, pd.DataFrame):
        groups = _frame_columns(source, "the DataFrame", names, keep_blank)
    elif isinstance(source, str | os.PathLike):
        try:
            groups = _file_columns(Path(source).expanduser(), names, encoding, keep_blank)
        except OSError as error:
            raise ValueError(f"cannot read {source}: {error.strerror or error}") from None
    else:
        raise ValueError(f"expected a path or a pandas DataFrame, not a {type(source).__name__}")
    first = groups[0][0]
    if not len(first.codes):
        raise ValueError(f"{first.origin.name} has a header but no rows, so there are no episodes")
    _check_headers([column for group in groups for column in group], keyed=not keep_blank)
    return dict(zip(names, groups, strict=True))


def plain(value: Any) -> Any:
    """A typed cell as a number, text, a tuple of those, or None if it is blank."""
    if isinstance(value, np.float16 | np.float32):  # Give the decimal that it was made from.
        value = float(str(value))
    if not (isinstance(value, np.ndarray) and value.ndim or isinstance(value, list | tuple)):
        value = as_label(value)
    if isinstance(value, np.ndarray | list | tuple):
        return tuple(map(plain, value))
    if isinstance(value, int):
        return value
    if isinstance(value, numbers.Real | Decimal):
        exact: Any = value
        number = float(exact)
        return None if math.isnan(number) else int(exact) if number.is_integer() else number
    blank = value is None or value is pd.NA or value is pd.NaT or not str(value).strip()
    return None if blank else str(value)


def _file_columns(
    path: Path, names: Sequence[Hashable], encoding: str | None, keep_blank: bool
) -> list[list[Column]]:
    if path.suffix.lower() in _TYPED_FILES:
        kind, read = _TYPED_FILES[path.suffix.lower()]
        path.stat()
        try:
            frame = read(path)
        except (ValueError, OSError, struct.error) as error:
            raise ValueError(f"{path} is not a whole {kind} file: {error}") from None
        return _frame_columns(frame, str(path), names, keep_blank)
    try:
        file = path.open(encoding=encoding or "utf-8", newline="")
    except (LookupError, TypeError):
        raise ValueError(f"encoding={encoding!r} is not a text encoding that Python has") from None
    try:
        with file:
            return text_columns(file, str(path), names, keep_blank)
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text; save it as CSV in UTF-8, or pass "
            "encoding=, such as cp1252 or utf-16"
        ) from None


def _frame_columns(
    frame: pd.DataFrame, source: str, names: Sequence[Hashable], keep_blank: bool
) -> list[list[Column]]:
    rows = frame.index if frame.index.is_unique else pd.RangeIndex(len(frame))
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    groups = find_columns(list(frame.columns), names, source)
    filled = frame.notna().any(axis=1).to_numpy() | keep_blank
    rows = rows[filled]
    origin = Origin(source, index=rows)

    def column(asked: Hashable, place: int) -> Column:
        name = frame.columns[place] if isinstance(asked, Span) else asked
        cells = frame.iloc[:, place][filled]
        try:
            codes, values = pd.factorize(cells)
        except (TypeError, NotImplementedError):  # Lists, arrays and records cannot be hashed.
            codes, values = pd.factorize(pd.Series(map(plain, cells.to_numpy()), dtype=object))
        bare = Column(name, codes, [], origin, lambda row: (f"row {plain(rows[row])!r}", name))
        bare = dataclasses.replace(bare, levels=_levels(cells), typed=values)
        return bare.mapped(_plain_values(values))

    return [[column(name, at) for at in group] for name, group in zip(names, groups, strict=True)]


def _plain_values(values: pd.Index) -> list[Any]:
    array = np.asarray(values)
    narrow = array.dtype in (np.float16, np.float32)
    return list(map(plain, array if narrow else values.tolist()))


def _levels(cells: pd.Series) -> list[Any] | None:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = cells.cat.categories
    elif hasattr(getattr(cells.dtype, "pyarrow_dtype", None), "ordered"):  # Arrow's categorical.
        import pyarrow as pa

        levels = pd.Index(pa.chunked_array(pa.array(cells)).combine_chunks().dictionary.to_pandas())
    else:
        return None
    return [level for level in dict.fromkeys(_plain_values(levels)) if level is not None]


def _check_headers(columns: list[Column], keyed: bool) -> None:
    """Refuse a row that holds the names of its columns, as the header of a joined file does."""
    names = {folded(column.name) for column in columns}
    count = np.zeros(len(columns[0].codes), int)
    for column in columns:
        named = [isinstance(cell, str) and folded(cell) in names for cell in column.values]
        count += np.array([*named, False])[column.codes]
    headers, said = count == len(columns), "this row seems to be a second header"
    if max(map(len, names)) > 1 and keyed:
        columns[0].refuse(headers, f"{said}; delete it")
    elif max(map(len, names)) > 1 and headers.sum() == 1:
        columns[0].doubt(headers, f"{said}, but is read as data")
