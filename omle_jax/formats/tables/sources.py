"""Finds the named columns in a DataFrame or a file."""

import csv
import dataclasses
import functools
import itertools
import os
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from omle_jax.formats.tables.columns import TOTALS, Column, Table, folded, plain
from omle_jax.model.spaces import show

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 100  # lines
_KINDS = {".parquet": "Parquet", ".pq": "Parquet", ".dta": "Stata"}
_KINDS |= dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "Excel")
_STATA_MISSING = 2_147_483_621  # the first of the codes that stand for .a to .z


@dataclasses.dataclass(frozen=True)
class Span:
    """The columns that `first:last` names, or the one column that has that very name."""

    text: str

    @property
    def ends(self) -> list[str]:
        """The names of the first and the last."""
        parts = self.text.split(":")  # Names such as 08:00 hold as many colons each.
        return [":".join(parts[: len(parts) // 2]), ":".join(parts[len(parts) // 2 :])]


def read_columns(
    source: Any,
    names: Sequence[Hashable],
    keep_blank: bool,
    sheet: str | int | None,
    encoding: str | None,
    decimal: str | None,
) -> dict[Hashable, list[Column]]:
    """The column of each name, or the columns of each `Span`.

    Rows that are wholly blank are left out, unless `keep_blank` says that their place counts.
    """
    names = list(dict.fromkeys(names))
    if isinstance(source, pd.DataFrame | pd.Series):
        frame, table = _typed_frame(pd.DataFrame(source), "the DataFrame", keep_blank)
    elif isinstance(source, str | os.PathLike):
        frame, table = _file_frame(Path(source).expanduser(), names, keep_blank, sheet, encoding)
    else:
        raise ValueError(f"expected a path or a pandas DataFrame, not a {type(source).__name__}")
    table = dataclasses.replace(table, decimal=decimal)
    groups = _find_columns(list(frame.columns), names, table.name)
    if not len(frame):
        raise ValueError(f"{table.name} has a header but no rows, so there are no episodes")
    found = {
        name: [_column(frame, place, name, table) for place in group]
        for name, group in zip(names, groups, strict=True)
    }
    _refuse_totals(frame.iloc[-1], lambda cell: frame.isin([cell]).sum(axis=0).sum(), table)
    _refuse_headers([column for group in found.values() for column in group], keep_blank)
    return found


def _file_frame(
    path: Path, names: list[Hashable], keep_blank: bool, sheet: Any, encoding: str | None
) -> tuple[pd.DataFrame, Table]:
    kind = next(
        (_KINDS[end] for end in map(str.lower, path.suffixes[-2:]) if end in _KINDS), "text"
    )
    if sheet is not None and kind != "Excel":
        raise ValueError(f"sheet= is for a workbook, and {path} is not one")
    file = path.absolute()  # pandas would fetch a relative path that is a URL.
    try:
        file.stat()
        if kind == "text":
            with get_handle(file, "r", encoding=encoding, compression="infer") as opened:
                limit = csv.field_size_limit(2**31 - 1)
                try:
                    return _text_frame(opened.handle, str(path), names, keep_blank)
                finally:
                    csv.field_size_limit(limit)
        if kind == "Excel":
            content = pd.read_excel(file, None, header=None, dtype=object, na_filter=False)
        else:
            content = pd.read_parquet(file) if kind == "Parquet" else _stata(file)
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text; save it as CSV in UTF-8, or pass "
            "encoding=, such as cp1252 or utf-16"
        ) from None
    # The readers raise a dozen unrelated types for bad bytes.
    except Exception as error:
        if isinstance(error, MemoryError) or (kind == "text" and isinstance(error, ValueError)):
            raise
        if isinstance(error, ImportError) or getattr(error, "strerror", None):
            raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if kind == "text" and isinstance(error, LookupError | TypeError):
            raise ValueError(f"encoding={encoding!r} is not a text encoding of Python") from None
        raise ValueError(f"{path} is not a whole {kind} file: {error}") from None
    if kind == "Excel":
        return _sheet_frame(content, str(path), names, keep_blank, sheet)
    return _typed_frame(content, str(path), keep_blank)


def _stata(file: Path) -> pd.DataFrame:
    """A Stata file's codes, with each column's value labels in `attrs`."""
    with pd.read_stata(file, convert_categoricals=False, iterator=True) as reader:
        frame, sets = reader.read(), reader.value_labels()
        # pandas has no public way to tell which set of labels a column has.
        own = dict(zip(frame.columns, reader._lbllist, strict=True))
    frame.attrs["value_labels"] = {}
    for name in frame.columns:
        labels = {int(k): v for k, v in sets.get(own[name], {}).items() if k < _STATA_MISSING}
        times = Counter(labels.values())
        frame.attrs["value_labels"][name] = {
            code: text if times[text] == 1 else f"{text} ({code})" for code, text in labels.items()
        }
    return frame


def _typed_frame(frame: pd.DataFrame, source: str, keep_blank: bool) -> tuple[pd.DataFrame, Table]:
    rows = frame.index if frame.index.is_unique else pd.RangeIndex(len(frame))
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    filled = frame.notna().any(axis=1).to_numpy() | keep_blank
    return frame if filled.all() else frame[filled], Table(source, rows[filled])


def _sheet_frame(
    sheets: dict[str, pd.DataFrame], path: str, names: list[Hashable], keep_blank: bool, sheet: Any
) -> tuple[pd.DataFrame, Table]:
    """A sheet as its CSV file would be read, but for columns of dates and times."""
    if sheet is not None:
        title = sheet if sheet in sheets else dict(enumerate(sheets)).get(sheet)
        if title is None:
            raise ValueError(f"{path} has no sheet {sheet!r}; its sheets are {show([*sheets])}")
        sheets = {title: sheets[title]}
    tops = {title: cells[:_HEADER_WITHIN].to_numpy().tolist() for title, cells in sheets.items()}
    held = {title: max(_names_held(top, names), default=0) for title, top in tops.items()}
    title, *others = [title for title in held if held[title] == max(held.values())]
    if others and held[title]:
        raise ValueError(f"{path} has these columns in {show([title, *others])}; pass sheet=")
    source = f"{path}, sheet {title!r}"
    top = _header_among(tops[title], names, source)
    # pandas gives NaN for a cell that shows an error, and "" for an empty one.
    cells = sheets[title][top + 1 :]
    cells = cells.mask(cells.isna(), "#VALUE!")
    filled = (cells != "").any(axis=1)
    cells = cells[(filled.cummax() & filled[::-1].cummax()) if keep_blank else filled]

    def as_text(column: pd.Series) -> pd.Series:
        kind = pd.api.types.infer_dtype(column[column != ""])
        timed = kind in ("datetime", "time", "timedelta")
        return column.mask(column == "").infer_objects() if timed else column.map(str)

    frame = pd.DataFrame({place: as_text(column) for place, column in cells.items()})
    return frame.set_axis(tops[title][top], axis=1), Table(source, cells.index + 1, "\t")


def _text_frame(
    file: Iterable[str], source: str, names: list[Hashable], keep_blank: bool
) -> tuple[pd.DataFrame, Table]:
    """Delimited text, below its header and below any later one where files were joined.

    The `csv` module splits it, since `pandas.read_csv` pads a row that was cut short, runs past a
    stray quote and keeps no line numbers.
    """
    lines: Iterable[str] = (line.lstrip("\ufeff") for line in file)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    # Spaces come last, since they would also cut a title into words.
    written = [at for at, line in enumerate(top, 1) if line.strip()]
    tried = [(at, mark) for marks in (_SEPARATORS, " ") for at in written for mark in marks]
    rows = [_cells(top[at - 1], mark) for at, mark in tried]
    above, separator = tried[best := _header_among(rows, names, source)]
    lead = [""] * _has_row_names(
        [top[at - 1] for at in written if at > above], separator, rows[best]
    )
    header = own = lead + rows[best]
    lines = itertools.chain(top[above:], lines)
    if separator == " " or lead:  # R's write.table escapes a quote with a backslash.
        lines = (line.replace('\\"', '""') for line in lines)
    kept = places = sorted({at for group in _find_columns(header, names, source) for at in group})
    titles = [header[place] for place in kept]
    # Labels may be spelled as their columns are, but ids and steps are not.
    wanted = set(map(folded, header if keep_blank else titles)) - {""}
    # Only a row that holds this word needs a closer look for being a header.
    word = max(" ".join(titles).casefold().split(), key=len, default="")
    # Cells are numbered as they are met, so a long file costs four bytes a cell.
    texts: dict[str, int] = defaultdict(itertools.count().__next__)
    codes, numbers, line, width = array("i"), array("q"), above + 1, _width(own)
    blanks, joins, last = [], [], [""]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if not (whole := "".join(row)).strip():
                blanks += [line] * (keep_blank and bool(numbers) and (len(row) > 1 or width == 1))
            elif len(wanted) > 1 and word in whole.casefold() and wanted <= set(map(folded, row)):
                own, blanks = lead + row, []
                places = [at for (at,) in _find_columns(own, titles, f"{source}, line {line},")]
                width = _width(own)
                joins.append(len(numbers))
            elif len(row) < width or "".join(row[len(own) :]).strip():
                raise csv.Error(f"it has {len(row)} cells, but the header has {width}")
            else:
                if blanks:
                    codes.extend([texts[""]] * len(places) * len(blanks))
                    numbers.extend(blanks)
                    blanks = []
                codes.extend([texts[row[place]] for place in places])
                numbers.append(line)
                last = row
            line = above + reader.line_num + 1
    except (csv.Error, IndexError) as error:
        raise ValueError(
            f"{source}, line {line}: {error}; check its quotes and separators ({separator!r})"
        ) from None
    cells = np.array(list(texts), object)[np.reshape(codes, (-1, len(kept)))]
    frame = pd.DataFrame(cells, columns=kept, dtype=object)
    frame = frame.reindex(columns=range(len(header)), fill_value=False)  # Only to be named.
    table = Table(source, pd.Index(np.asarray(numbers)), separator, joins=joins)
    _refuse_totals(last, lambda cell: np.count_nonzero(cells == cell), table)
    return frame.set_axis(header, axis=1), table


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _width(header: list[str]) -> int:
    return max(at for at, name in enumerate(header, 1) if name.strip())


def _has_row_names(lines: list[str], separator: str, names: list[str]) -> bool:
    """Whether each row opens with a name of its own that the header lacks, as R writes it."""
    rows = [_cells(line.replace('\\"', '""'), separator) for line in lines]
    rows = list(itertools.takewhile(lambda row: len(row) == len(names) + 1, rows))
    # A decimal comma in every row makes one cell more, too.
    marked = separator != "," or all(line.startswith('"') for line in lines)
    distinct = len({row[0] for row in rows}) == len(rows) >= min(2, len(lines))
    return marked and distinct and any(row[_width(names)].strip() for row in rows)


def _spellings(names: Iterable[Hashable]) -> list[Any]:
    spelled = [[*name.ends, name.text] if isinstance(name, Span) else [name] for name in names]
    return list(itertools.chain.from_iterable(spelled))


def _names_held(rows: list[list[Any]], names: list[Hashable]) -> list[int]:
    wanted = set(map(folded, _spellings(names))) - {""}
    return [len(wanted.intersection(map(folded, cells))) for cells in rows]


def _header_among(rows: list[list[Any]], names: list[Hashable], source: str) -> int:
    """The first of these rows that holds the most of `names`."""
    if not rows:
        raise ValueError(f"{source} is empty")
    if max(held := _names_held(rows, names)):
        return held.index(max(held))
    widest = max(([cell for cell in row if cell != ""] for row in rows[:20]), key=len)
    raise ValueError(
        f"{source} has no column {_spellings(names)[0]!r}; its columns are {show(widest, most=50)}."
        " If those are data, it has no header: add a first line that names the columns"
    )


def _find_columns(header: list[Any], names: Sequence[Hashable], source: str) -> list[list[int]]:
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


def _column(frame: pd.DataFrame, place: int, asked: Hashable, table: Table) -> Column:
    title, cells = frame.columns[place], frame.iloc[:, place]
    name = asked if not isinstance(asked, Span) else _tidied(title) if table.separator else title
    try:
        codes, typed = pd.factorize(cells)
    except (TypeError, NotImplementedError):  # Lists, arrays and records cannot be hashed.
        codes, typed = pd.factorize(pd.Series(map(plain, cells.to_numpy()), dtype=object))
    column = Column(name, codes, [], table, lambda row: (row, name))
    if table.separator and pd.api.types.infer_dtype(typed) == "string":
        return column.mapped(list(map(_tidied, typed.tolist())))
    labels = frame.attrs.get("value_labels", {}).get(title, {})
    column = dataclasses.replace(column, levels=_levels(cells), typed=typed, value_labels=labels)
    return column.mapped(_plain_values(typed))


def _tidied(cell: Any) -> str | None:
    return unicodedata.normalize("NFC", str(cell)).strip().strip("\0\u200b").strip() or None


def _plain_values(values: pd.Index) -> list[Any]:
    array = np.asarray(values)
    if array.dtype in (np.float16, np.float32):  # Give the decimals that they were made from.
        values = array.astype(str).astype(float)
    return values.tolist() if values.dtype.kind in "iub" else list(map(plain, values.tolist()))


def _levels(cells: pd.Series) -> list[Any] | None:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = cells.cat.categories
    elif hasattr(getattr(cells.dtype, "pyarrow_dtype", None), "ordered"):  # Arrow's categorical.
        import pyarrow as pa

        levels = pd.Index(pa.chunked_array(pa.array(cells)).combine_chunks().dictionary.to_pandas())
    else:
        return None
    return [level for level in dict.fromkeys(_plain_values(levels)) if level is not None]


def _refuse_totals(last: Iterable[Any], times: Callable[[str], Any], table: Table) -> None:
    """Refuse a last row that opens with a word such as Total, unless that is a label elsewhere."""
    cell = next((cell for cell in last if plain(cell) is not None), "")
    if TOTALS.fullmatch(folded(cell)) and times(cell) <= 1:
        raise ValueError(
            f"{table.name}, {table.row_name(-1)}: {cell!r} seems to open a row of totals; delete "
            "the row, or if it is data, spell that cell otherwise"
        )


def _refuse_headers(columns: list[Column], keep_blank: bool) -> None:
    """Refuse a row that holds the names of its columns, as the header of a joined file does."""
    names = {folded(column.name) for column in columns}
    headers = np.full(len(columns[0].codes), max(map(len, names)) > 1)
    for column in sorted(columns, key=lambda column: len(column.values)):
        if headers.any():
            headers &= column.where([type(v) is str and folded(v) in names for v in column.values])
    # A label may be spelled as its column is, but then not just once.
    if not keep_blank or headers.sum() == 1:
        columns[0].refuse(headers, "this row seems to be a second header; delete it")
