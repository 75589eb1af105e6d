"""The words and statements of a `.POMDP` file, and the limits on its size."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from omle_jax.base.arrays import float_type

MAX_BYTES = 200_000_000
MAX_COUNT = 100_000
MAX_CELLS = 200_000_000

HEADERS = ("discount", "values", "states", "actions", "observations")
TABLES = ("T", "O", "R")
# As names these would be ambiguous, or would hide a missing colon.
NEVER_NAMES = frozenset({*HEADERS, "start", "include", "exclude", "uniform", "identity"})
RESERVED = NEVER_NAMES | {*TABLES, "reward", "cost", "reset"}

_KEYWORDS = frozenset({*HEADERS, *TABLES, "start", "include", "exclude"})
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class PomdpFileError(ValueError):
    """A fault in a `.POMDP` file. The message names the file, the line and the item."""


class Statement(NamedTuple):
    """A keyword, the words after its colon, and the line on which each stands."""

    path: str
    keyword: str
    line: int
    words: list[str]
    lines: list[int]

    def error(self, problem: str, word: int | None = None) -> PomdpFileError:
        """An error at one of the words, by index, or else at the keyword."""
        line = self.lines[word] if word is not None and self.lines else self.line
        return error_at(self.path, line, problem)

    def numbers(self, item: str, count: int, first: int = 0, unit: bool = False) -> list[float]:
        """The words from `first` on as exactly `count` numbers, from 0 to 1 if `unit`."""
        least, most = (0.0, 1.0) if unit else (-_largest(), _largest())
        numbers, sign, surplus = [], "", None
        for index in range(first, len(self.words)):
            word, sign = sign + self.words[index], ""
            if word in "+-" and index + 1 < len(self.words):
                sign = word
                continue
            if not _NUMBER.fullmatch(word):
                raise self.error(f"{item}: expected {self._due(index)}, not {quoted(word)}", index)
            numbers.append(float(word))
            if not least <= numbers[-1] <= most:
                raise self.error(f"{item}: {quoted(word)} is outside {least:g} to {most:g}", index)
            if len(numbers) == count + 1:
                surplus = index
        if len(numbers) != count:
            due = f"{count:,} number{'s' * (count != 1)}"
            raise self.error(f"{item} needs {due}, but has {len(numbers):,}", surplus)
        return numbers

    def _due(self, index: int) -> str:
        if self.words[index + 1 : index + 2] == [":"] or self.words[index] in _KEYWORDS:
            return "a number, or a keyword and its colon (such as T:, O: or R:)"
        return "a number"


def statements(path: str | os.PathLike[str]) -> Iterator[Statement]:
    """The file's statements in order. One ends where the next keyword and colon start."""
    words, lines = _words(path)
    name = os.fspath(path)
    starts = []
    for index, word in enumerate(words[:-1]):
        # A keyword that follows a colon is a name: `T: a : R : ...`.
        if word in _KEYWORDS and words[index + 1] == ":" and words[index - 1 : index] != [":"]:
            two_words = word in ("include", "exclude")
            if not two_words or words[index - 1 : index] == ["start"]:
                starts.append((index - two_words, index + 1))
    if not words:
        raise PomdpFileError(f"{name}: the file holds no model, only blanks or comments")
    if not starts or starts[0][0]:
        problem = f"expected a keyword and a colon, such as 'states:', not {quoted(words[0])}"
        raise error_at(name, lines[0], problem)
    for (start, colon), (end, _) in itertools.pairwise([*starts, (len(words), 0)]):
        body = slice(colon + 1, end)
        yield Statement(name, " ".join(words[start:colon]), lines[start], words[body], lines[body])


def error_at(path: str, line: int, problem: str) -> PomdpFileError:
    """An error that names its file and line."""
    return PomdpFileError(f"{path}, line {line}: {problem}")


def quoted(word: str) -> str:
    """A word of the file for a message, cut short if it is long."""
    hint = " (save the file as UTF-8 text)" if "\ufffd" in word or "\0" in word else ""
    return repr(word if len(word) <= 40 else word[:40] + "...") + hint


def whole_number(word: str) -> int | None:
    """The count or index that a word spells, if any. Absurdly long ones are all too large."""
    return int(word[:30]) if word.isascii() and word.isdigit() else None


def _words(path: str | os.PathLike[str]) -> tuple[list[str], list[int]]:
    size = Path(path).stat().st_size
    if size > MAX_BYTES:
        raise PomdpFileError(f"{path}: the file has {size:,} bytes; the limit is {MAX_BYTES:,}")
    words: list[str] = []
    lines: list[int] = []
    # Comments may be in any encoding. Anywhere else, a replaced byte is a syntax error.
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            found = line.partition("#")[0].replace(":", " : ").replace("*", " * ").split()
            words += found
            lines += [number] * len(found)
    return words, lines


def _largest() -> float:
    return float(np.finfo(float_type()).max)
