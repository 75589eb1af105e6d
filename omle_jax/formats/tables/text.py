"""Finds the named columns in delimited text."""

import csv
import dataclasses
import itertools
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from omle_jax.formats.tables.columns import Column, Origin, Span, find_columns, folded
from omle_jax.model.spaces import show

SEPARATORS = ",\t;|"
HEADER_WITHIN = 100
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclasses.dataclass
class _Header:
    """The line of the columns' names. R leaves out the name of a column of row names."""

    cells: list[str]
    row_names: bool

    def __post_init__(self) -> None:
        self.cells = [""] * self.row_names + self.cells
        self.width = max((at + 1 for at, cell in enumerate(self.cells) if cell.strip()), default=0)


def text_columns(
    file: Iterable[str], source: str, names: Sequence[Hashable], keep_blank: bool
) -> list[list[Column]]:
    """The columns of each name. Blank rows are left out, or with `keep_blank` those at the ends."""
    lines: Iterator[str] = (line.lstrip("\ufeff") for line in file)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    above, separator, cells = _find_header(top, names, source)
    header = _Header(cells, _has_row_names(top[above:], separator, cells))
    groups = find_columns(header.cells, names, source)
    places = [place for group in groups for place in group]
    titles = [header.cells[place] for place in places]
    lines = itertools.chain(top[above:], lines)
    if separator == " " or header.row_names:  # R's write.table escapes a quote with a backslash.
        lines = (line.replace('\\"', '""') for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)

    origin = Origin(source, separator)
    # Labels may be spelled as their columns are, but ids and steps are not.
    wanted = set(map(folded, header.cells if keep_blank else titles)) - {""}
    # Only a row that holds this word needs a closer look for being a header.
    word = max(" ".join(titles).casefold().split(), key=len, default="")
    # Cells are numbered as they are met, so a long file costs four bytes a cell.
    texts: dict[str, int] = defaultdict(itertools.count().__next__)
    codes, numbers, line, blanks = array("i"), array("q"), above + 1, []
    least, last = max(max(places) + 1, header.width), [""]
    try:
        for row in reader:
            whole = "".join(row)
            if not whole.strip():
                blanks += [line] * (len(row) > 1 or header.width == 1)
            elif len(wanted) > 1 and word in whole.casefold() and wanted <= set(map(folded, row)):
                header = _Header(row, header.row_names)
                found = find_columns(header.cells, titles, f"the header in {source}, line {line},")
                places = [place for (place,) in found]
                least = max(max(places) + 1, header.width)
                origin.joins.append(len(numbers))
                blanks.clear()
            else:
                if len(row) < least or "".join(row[len(header.cells) :]).strip():
                    raise csv.Error(f"it has {len(row)} cells, but the header has {header.width}")
                if blanks and keep_blank and numbers:
                    codes.extend([texts[""]] * len(places) * len(blanks))
                    numbers.extend(blanks)
                blanks.clear()
                codes.extend([texts[row[place]] for place in places])
                numbers.append(line)
                last = row
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{source}, line {line}: {error}; check its quotes and separators ({separator!r})"
        ) from None

    if folded(last[0]).rstrip(":") in _TOTALS:
        said = "the last row is read as data; delete it if it holds totals"
        origin.doubts.append(f"{source}, line {numbers[-1]}: {said}")
    tidied = [_tidied(text) for text in texts]
    met = iter(zip(titles, np.asarray(codes).reshape(-1, len(places)).T, strict=True))

    def column(asked: Hashable) -> Column:
        title, own = next(met)
        name = _tidied(title) if isinstance(asked, Span) else asked
        own, used = pd.factorize(own)
        bare = Column(name, own, [], origin, lambda row: (f"line {numbers[row]}", name))
        return bare.mapped([tidied[index] for index in used.tolist()])

    return [[column(name) for _ in group] for name, group in zip(names, groups, strict=True)]


def _tidied(text: str) -> str | None:
    return unicodedata.normalize("NFC", text).strip().strip("\0\u200b").strip() or None


def _cells(line: str, separator: str) -> list[str]:
    short = line[: csv.field_size_limit()]
    return next(csv.reader([short], delimiter=separator, skipinitialspace=True), [])


def _find_header(
    top: list[str], names: Sequence[Hashable], source: str
) -> tuple[int, str, list[str]]:
    """The line number, separator and cells of the first line that holds the most of `names`."""
    spelled = [[name.text, *name.ends] if isinstance(name, Span) else [name] for name in names]
    wanted = {folded(name) for group in spelled for name in group} - {""}
    # Spaces come last, since they would also cut a title into words.
    candidates = [
        (number, separator, _cells(line, separator))
        for separators in (SEPARATORS, " ")
        for number, line in enumerate(top, 1)
        if line.strip()
        for separator in separators
    ]
    if not candidates:
        raise ValueError(f"{source} is empty")
    found = [len(wanted.intersection(map(folded, cells))) for _, _, cells in candidates]
    if max(found):
        return candidates[found.index(max(found))]
    widest = max(candidates, key=lambda one: (one[1] != " ") * sum(map(bool, one[2])))
    raise ValueError(
        f"{source} has no column {spelled[0][len(spelled[0]) // 2]!r}; its columns are "
        f"{show([cell for cell in widest[2] if cell], most=50)}. If those are data, it has no "
        "header: add a first line that names the columns"
    )


def _has_row_names(lines: list[str], separator: str, names: list[str]) -> bool:
    """Whether each row opens with a name of its own that the header lacks, as R writes it."""
    lines = [line.replace('\\"', '""') for line in lines if line.strip()]
    rows = [_cells(line, separator) for line in lines]
    rows = list(itertools.takewhile(lambda row: len(row) == len(names) + 1, rows))
    # A decimal comma in every row makes one cell more, too.
    marked = separator != "," or all(line.startswith('"') for line in lines)
    distinct = len({row[0] for row in rows}) == len(rows) >= min(2, len(lines))
    return marked and distinct and any(row[_Header(names, False).width].strip() for row in rows)
