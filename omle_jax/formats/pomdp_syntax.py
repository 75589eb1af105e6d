"""The words, statements and preamble of a `.POMDP` file, and the limits on its size."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.model.spaces import Labels, show

MAX_BYTES = 200_000_000
MAX_COUNT = 100_000
MAX_CELLS = 200_000_000

HEADERS = ("discount", "values", "states", "actions", "observations")
TABLES = ("T", "O", "R")
# As names these would be ambiguous, or would hide a missing colon.
NEVER_NAMES = frozenset({*HEADERS, "start", "include", "exclude", "uniform", "identity"})
RESERVED = NEVER_NAMES | {*TABLES, "reward", "cost", "reset"}

_KEYWORDS = frozenset({*HEADERS, *TABLES, "start", "include", "exclude"})
_NAME = re.compile(r"[^\W\d][\w.-]*")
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


@dataclasses.dataclass(frozen=True)
class Axis:
    """The states, actions or observations that a file declares; `noun` is the singular."""

    noun: str
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def _indices(self) -> dict[object, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def find(self, statement: Statement, position: int) -> int | slice:
        """What one word of a statement selects: an item by name or index, or all by `*`."""
        if position >= len(statement.words):
            raise statement.error(f"{statement.keyword}: the {self.noun} is missing", position - 1)
        word = statement.words[position]
        if word == "*":
            return slice(None)
        index = self._indices.get(word)
        if index is None:
            index = whole_number(word)
        if index is None or index >= len(self.labels):
            known = f"numbered 0 to {len(self) - 1}"
            if not isinstance(self.labels, range):
                known = f"{show(self.labels)}, or {known}"
            problem = f"unknown {self.noun} {quoted(word)}; the {self.noun}s are {known}"
            raise statement.error(f"{statement.keyword}: {problem}", position)
        return index


@dataclasses.dataclass(frozen=True)
class Header:
    """What the preamble declares. `sign` is -1 for costs; `declared` is the actions' line."""

    states: Axis
    actions: Axis
    observations: Axis
    discount: float
    sign: float
    declared: Statement


def read_header(found: list[Statement]) -> Header:
    """The preamble among a file's statements, refusing sizes past the limits."""
    given = {keyword: only(found, keyword) for keyword in ("states", "actions", "observations")}
    # As in pomdp-solve, a later discount or values line takes the place of an earlier one.
    given |= {each.keyword: each for each in found if each.keyword in ("discount", "values")}
    axes = []
    for keyword in ("states", "actions", "observations"):
        if (statement := given[keyword]) is not None:
            axes.append(Axis(keyword[:-1], _labels(statement)))
            _check_size(statement, *map(len, axes))
            continue
        note = "; without it the file is an MDP" if keyword == "observations" else ""
        _raise_hidden_typo(found)
        raise PomdpFileError(f"{found[0].path}: the preamble has no '{keyword}:' line{note}")

    discount, sign = 1.0, 1.0
    if (statement := given.get("discount")) is not None:
        discount = statement.numbers("discount", 1, unit=True)[0]
    if (statement := given.get("values")) is not None:
        meaning = " ".join(statement.words)
        if meaning.lower() not in ("reward", "rewards", "cost", "costs"):
            raise statement.error(f"values must be 'reward' or 'cost', not {quoted(meaning)}")
        sign = -1.0 if meaning.lower().startswith("cost") else 1.0
    assert given["actions"] is not None
    return Header(axes[0], axes[1], axes[2], discount, sign, given["actions"])


def read_start(statement: Statement | None, states: Axis) -> np.ndarray:
    """The start line's `[S]` weights, which sum to 1 unless it lists probabilities that do not."""
    if statement is None or (statement.keyword, statement.words) == ("start", ["uniform"]):
        return np.full(len(states), 1 / len(states))
    words = statement.words
    if not words:
        raise statement.error(f"{statement.keyword}: no states or probabilities follow")
    one_index = len(words) == 1 and whole_number(words[0]) in range(len(states))
    if statement.keyword == "start" and not (one_index or _NAME.match(words[0])):
        return np.array(statement.numbers("start", len(states), unit=True))
    listed = np.zeros(len(states), bool)
    for position in range(len(words)):
        listed[states.find(statement, position)] = True
    if statement.keyword == "start exclude":
        listed = ~listed
    if not listed.any():
        raise statement.error("start exclude: no state is left to start in")
    return listed / listed.sum()


def only(found: list[Statement], keyword: str) -> Statement | None:
    """The statement with a keyword that may stand once."""
    same = [statement for statement in found if statement.keyword.startswith(keyword)]
    if len(same) > 1:
        raise same[1].error(f"'{keyword}' was already given on line {same[0].line}")
    return same[0] if same else None


def _labels(statement: Statement) -> Labels:
    keyword, words = statement.keyword, statement.words
    _raise_hidden_typo([statement])
    count = whole_number(words[0]) if len(words) == 1 else None
    size = len(words) if count is None else count
    if not 1 <= size <= MAX_COUNT:
        raise statement.error(f"{keyword}: {size:,} declared, but 1 to {MAX_COUNT:,} are allowed")
    if count is not None:
        return range(count)
    seen = set()
    for position, word in enumerate(words):
        if word in NEVER_NAMES:
            problem = "is a reserved word; rename it, or add the colon if it starts a statement"
        elif not _NAME.fullmatch(word):
            problem = (
                "is not a name; give one count, or names that start with a letter and hold only "
                "letters, digits, '-' and '_'"
            )
        elif word in seen:
            problem = "is listed twice"
        else:
            seen.add(word)
            continue
        raise statement.error(f"{keyword}: {quoted(word)} {problem}", position)
    return tuple(words)


def _raise_hidden_typo(found: list[Statement]) -> None:
    """A misspelt keyword starts no statement, so it turns up inside the one before."""
    for statement in found:
        if statement.keyword in HEADERS and ":" in statement.words[1:]:
            position = statement.words.index(":", 1) - 1
            raise statement.error(f"unknown keyword {quoted(statement.words[position])}", position)


def _check_size(statement: Statement, states: int, actions: int = 1, observations: int = 1) -> None:
    cells = actions * states * max(states, observations)
    if cells > MAX_CELLS:
        raise statement.error(
            f"{statement.keyword}: a table of {actions:,} x {states:,} x "
            f"{max(states, observations):,} entries is past the limit of {MAX_CELLS:,}"
        )


def normalised(table: np.ndarray, copy: bool = True) -> np.ndarray:
    """The table in the working precision, with rows that sum to 1.

    A row that is right to rounding is left alone, so that writing and reading change no bit.
    """
    result = table.astype(float_type(), copy=copy)
    error = np.abs(result.sum(-1, dtype=np.float64) - 1)
    off = error > max(float(np.finfo(result.dtype).eps), 1e-14)
    rows = table[off].astype(np.float64)
    result[off] = rows / rows.sum(-1, keepdims=True)
    return result


def squeezed(table: np.ndarray, axes: Iterable[int] | None = None) -> np.ndarray:
    """The table with size 1 on each of `axes`, by default all, along which it is constant."""
    for axis in range(table.ndim) if axes is None else axes:
        first = table.take([0], axis)
        if (table == first).all():
            table = first
    return table
