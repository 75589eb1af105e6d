"""Reading Cassandra's `.POMDP` files."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.base.checks import ROW_SUM_TOLERANCE, check_discount, check_horizon, check_memory
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Labels, show

MAX_BYTES = 200_000_000
MAX_COUNT = 100_000
MAX_CELLS = 200_000_000

_HEADERS = ("discount", "values", "states", "actions", "observations")
_TABLES = ("T", "O", "R")
# As names these would be ambiguous, or would hide a missing colon.
_NEVER_NAMES = frozenset({*_HEADERS, "start", "include", "exclude", "uniform", "identity"})
RESERVED = _NEVER_NAMES | {*_TABLES, "reward", "cost", "reset"}

_KEYWORDS = frozenset({*_HEADERS, *_TABLES, "start", "include", "exclude"})
_NAME = re.compile(r"[^\W\d][\w.-]*")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
# However many rounded entries a row has, its sum may be no further than this from 1.
MAX_ROUNDING = 0.025
# A probability table of more entries than this is built in the working precision, not in float64.
_LARGE = 1 << 22


def read_pomdp(
    path: str | os.PathLike[str], horizon: int | None = None, discount: float | None = None
) -> POMDP:
    """Read a model in the `.POMDP` format of pomdp-solve.

    The model has `emission_given="action"` and no first observation. Its `hidden_reward` is
    `[A, S, S, O]`, with size 1 on each axis that the reward does not depend on. Costs are negated
    and rounded rows are renormalised.

    Args:
        path: The file.
        horizon: The number of actions in an episode; the format has none.
        discount: In place of the file's own.

    Raises:
        ValueError: If the file is malformed or too large, naming the file, the line and the item.
    """
    horizon = None if horizon is None else check_horizon(horizon)
    discount = None if discount is None else check_discount(discount)
    found = list(_statements(path))
    states, actions, observations = _axes(found)
    # As in pomdp-solve, a later discount or values line takes the place of an earlier one.
    last = {statement.keyword: statement for statement in found}
    own = last["discount"].numbers("discount", 1, unit=True)[0] if "discount" in last else 1.0
    sign = _sign(last.get("values"))
    cells = len(actions) * len(states) * (len(states) + len(observations))
    check_memory(f"reading {os.fspath(path)}", 24 * cells)
    initial = normalised(_initial(_only(found, "start"), states)[None])[0]

    tables = {
        "T": _Probabilities("T", (actions, states, states), initial),
        "O": _Probabilities("O", (actions, states, observations), initial),
    }
    rewards = _Rewards((actions, states, states, observations))
    for statement in found:
        if statement.keyword == "R":
            rewards.assign(statement)
        elif statement.keyword in tables:
            tables[statement.keyword].assign(statement)
    return POMDP(
        initial,
        jax.device_put(tables.pop("T").finished(last["actions"])),
        tables["O"].finished(last["actions"]),
        horizon=horizon,
        discount=own if discount is None else discount,
        emission_given="action",
        hidden_reward=sign * squeezed(rewards.table) + 0.0,
        state_labels=states.labels,
        action_labels=actions.labels,
        observation_labels=observations.labels,
    )


class PomdpFileError(ValueError):
    """A fault in a `.POMDP` file. The message names the file, the line and the item."""


class _Statement(NamedTuple):
    """A keyword, the words after its colon, and the line on which each stands."""

    path: str
    keyword: str
    line: int
    words: list[str]
    lines: list[int]

    def error(self, problem: str, word: int | None = None) -> PomdpFileError:
        """An error at one of the words, by index, or else at the keyword."""
        line = self.lines[word] if word is not None and self.lines else self.line
        return PomdpFileError(f"{self.path}, line {line}: {problem}")

    def numbers(self, item: str, count: int, first: int = 0, unit: bool = False) -> list[float]:
        """The words from `first` on as exactly `count` numbers, from 0 to 1 if `unit`."""
        most = 1.0 if unit else float(np.finfo(float_type()).max)
        least = 0.0 if unit else -most
        numbers, sign, surplus = [], "", None
        for index in range(first, len(self.words)):
            word, sign = sign + self.words[index], ""
            if word in "+-" and index + 1 < len(self.words):
                sign = word
                continue
            if not _NUMBER.fullmatch(word):
                raise self.error(f"{item}: expected {self._due(index)}, not {_quoted(word)}", index)
            numbers.append(float(word))
            if not least <= numbers[-1] <= most:
                raise self.error(f"{item}: {_quoted(word)} is outside {least:g} to {most:g}", index)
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


def _statements(path: str | os.PathLike[str]) -> Iterator[_Statement]:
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
        problem = f"expected a keyword and a colon, such as 'states:', not {_quoted(words[0])}"
        raise PomdpFileError(f"{name}, line {lines[0]}: {problem}")
    for (start, colon), (end, _) in itertools.pairwise([*starts, (len(words), 0)]):
        body = slice(colon + 1, end)
        yield _Statement(name, " ".join(words[start:colon]), lines[start], words[body], lines[body])


def _quoted(word: str) -> str:
    """A word of the file for a message, cut short if it is long."""
    hint = " (save the file as UTF-8 text)" if "\ufffd" in word or "\0" in word else ""
    return repr(word if len(word) <= 40 else word[:40] + "...") + hint


def _whole_number(word: str) -> int | None:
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


@dataclasses.dataclass(frozen=True)
class _Axis:
    """The states, actions or observations that a file declares; `noun` is the singular."""

    noun: str
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def _indices(self) -> dict[object, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def find(self, statement: _Statement, position: int) -> int | slice:
        """What one word of a statement selects: an item by name or index, or all by `*`."""
        if position >= len(statement.words):
            raise statement.error(f"{statement.keyword}: the {self.noun} is missing", position - 1)
        word = statement.words[position]
        if word == "*":
            return slice(None)
        index = self._indices.get(word)
        if index is None:
            index = _whole_number(word)
        if index is None or index >= len(self.labels):
            known = f"numbered 0 to {len(self) - 1}"
            if not isinstance(self.labels, range):
                known = f"{show(self.labels)}, or {known}"
            problem = f"unknown {self.noun} {_quoted(word)}; the {self.noun}s are {known}"
            raise statement.error(f"{statement.keyword}: {problem}", position)
        return index


def _axes(found: list[_Statement]) -> list[_Axis]:
    """The states, actions and observations of the preamble, refusing sizes past the limits."""
    given = {keyword: _only(found, keyword) for keyword in ("states", "actions", "observations")}
    axes = []
    for keyword, statement in given.items():
        if statement is None:
            _raise_hidden_typo(found)
            note = "; without it the file is an MDP" if keyword == "observations" else ""
            raise PomdpFileError(f"{found[0].path}: the preamble has no '{keyword}:' line{note}")
        axes.append(_Axis(keyword[:-1], _labels(statement)))
        states, actions, observations = (*map(len, axes), 1, 1)[:3]
        if actions * states * max(states, observations) > MAX_CELLS:
            raise statement.error(
                f"{keyword}: a table of {actions:,} x {states:,} x "
                f"{max(states, observations):,} entries is past the limit of {MAX_CELLS:,}"
            )
    return axes


def _sign(values: _Statement | None) -> float:
    """-1 if the file gives costs."""
    meaning = "reward" if values is None else " ".join(values.words)
    if values is not None and meaning.lower() not in ("reward", "rewards", "cost", "costs"):
        raise values.error(f"values must be 'reward' or 'cost', not {_quoted(meaning)}")
    return -1.0 if meaning.lower().startswith("cost") else 1.0


def _initial(statement: _Statement | None, states: _Axis) -> np.ndarray:
    if statement is None or (statement.keyword, statement.words) == ("start", ["uniform"]):
        return np.full(len(states), 1 / len(states))
    words = statement.words
    if not words:
        raise statement.error(f"{statement.keyword}: no states or probabilities follow")
    one_index = len(words) == 1 and _whole_number(words[0]) in range(len(states))
    if statement.keyword == "start" and not (one_index or _NAME.match(words[0])):
        initial = np.array(statement.numbers("start", len(states), unit=True))
        if _bad_rows(initial[None]).any():
            raise statement.error(f"start sums to {initial.sum():.6g}, not 1")
        return initial
    listed = np.zeros(len(states), bool)
    for position in range(len(words)):
        listed[states.find(statement, position)] = True
    if statement.keyword == "start exclude":
        listed = ~listed
    if not listed.any():
        raise statement.error("start exclude: no state is left to start in")
    return listed / listed.sum()


def _only(found: list[_Statement], keyword: str) -> _Statement | None:
    """The statement with a keyword that may stand once."""
    same = [statement for statement in found if statement.keyword.startswith(keyword)]
    if len(same) > 1:
        raise same[1].error(f"'{keyword}' was already given on line {same[0].line}")
    return same[0] if same else None


def _labels(statement: _Statement) -> Labels:
    keyword, words = statement.keyword, statement.words
    _raise_hidden_typo([statement])
    count = _whole_number(words[0]) if len(words) == 1 else None
    size = len(words) if count is None else count
    if not 1 <= size <= MAX_COUNT:
        raise statement.error(f"{keyword}: {size:,} declared, but 1 to {MAX_COUNT:,} are allowed")
    if count is not None:
        return range(count)
    seen = set()
    for position, word in enumerate(words):
        if word in _NEVER_NAMES:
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
        raise statement.error(f"{keyword}: {_quoted(word)} {problem}", position)
    return tuple(words)


def _raise_hidden_typo(found: list[_Statement]) -> None:
    """A misspelt keyword starts no statement, so it turns up inside the one before."""
    for statement in found:
        if statement.keyword in _HEADERS and ":" in statement.words[1:]:
            position = statement.words.index(":", 1) - 1
            raise statement.error(f"unknown keyword {_quoted(statement.words[position])}", position)


class _Probabilities:
    """The T or O table, and the line that last changed each of its rows."""

    def __init__(self, keyword: str, axes: tuple[_Axis, ...], initial: np.ndarray) -> None:
        self._keyword, self._axes, self._initial = keyword, axes, initial
        shape = tuple(map(len, axes))
        self._table = np.zeros(shape, float_type() if math.prod(shape) > _LARGE else np.float64)
        self._lines = np.zeros(self._table.shape[:2], np.int64)

    def assign(self, statement: _Statement) -> None:
        cells, shape, item, first = _entry(statement, self._axes)
        body = statement.words[first:]
        lines: Any = statement.line
        values: Any
        if shape and body == ["uniform"]:
            values = 1 / shape[-1]
        elif shape and body == ["reset"] and self._keyword == "T":
            values = self._initial
        elif len(shape) == 2 and body == ["identity"]:
            if shape[0] != shape[1]:
                raise statement.error(f"{item}: identity needs as many observations as states")
            values = np.eye(shape[0])
        else:
            values = statement.numbers(item, math.prod(shape), first, unit=True)
            values = np.reshape(values, shape) if shape else values[0]
            if len(shape) == 2 and len(body) == values.size:
                lines = statement.lines[first :: shape[1]]
        self._table[cells] = values
        self._lines[cells[:2]] = lines

    def finished(self, declared: _Statement) -> np.ndarray:
        bad = _bad_rows(self._table)
        if bad.any():
            action, state = np.argwhere(bad)[0]
            row = f"{self._keyword}: {self._axes[0].labels[action]} : {self._axes[1].labels[state]}"
            if not self._lines[action, state]:
                raise declared.error(f"no line gives the row {row} for an action declared here")
            total = self._table[action, state].sum()
            problem = f"the row {row}, last changed here, sums to {total:.6g}, not 1"
            raise declared._replace(line=self._lines[action, state]).error(problem)
        return normalised(self._table, copy=False)


class _Rewards:
    """The R table. An axis has size 1 until some line tells its entries apart."""

    def __init__(self, axes: tuple[_Axis, ...]) -> None:
        self._axes, self.table = axes, np.zeros((1, 1, 1, 1))

    def assign(self, statement: _Statement) -> None:
        cells, shape, item, first = _entry(statement, self._axes)
        if len(cells) < 2:
            raise statement.error(f"{item} needs a state too: 'R: action : state ...'")
        numbers = statement.numbers(item, math.prod(shape), first)
        values = squeezed(np.reshape(numbers, shape))
        varies = [isinstance(index, int) for index in cells] + [n > 1 for n in values.shape]
        wider = tuple(
            len(axis) if needed else size
            for axis, needed, size in zip(self._axes, varies, self.table.shape, strict=True)
        )
        if wider != self.table.shape:
            if math.prod(wider) > MAX_CELLS:
                raise statement.error(
                    f"{item} makes the reward table {' x '.join(map(str, wider))}, past the "
                    f"limit of {MAX_CELLS:,} entries; write * for an index that does not matter"
                )
            check_memory(f"the reward table of {statement.path}", 24 * math.prod(wider))
            self.table = np.broadcast_to(self.table, wider).copy()
        self.table[cells] = values


def _entry(
    statement: _Statement, axes: tuple[_Axis, ...]
) -> tuple[tuple, tuple[int, ...], str, int]:
    """The cells that a statement selects, their shape, their name, and where its body starts."""
    words = statement.words
    index = [axes[0].find(statement, 0)]
    body = 1
    while words[body : body + 1] == [":"] and len(index) < len(axes):
        index.append(axes[len(index)].find(statement, body + 1))
        body += 2
    item = f"{statement.keyword}: {' '.join(words[:body])}"
    # Some tools put a colon before a single entry's number.
    body += words[body : body + 1] == [":"]
    return tuple(index), tuple(map(len, axes[len(index) :])), item, body


def _bad_rows(table: np.ndarray) -> np.ndarray:
    """The rows whose sums are further from 1 than rounding to three decimals or more explains."""
    error = np.abs(table.sum(-1, dtype=np.float64) - 1)
    bad = error > ROW_SUM_TOLERANCE
    rows = table[bad & (error <= MAX_ROUNDING)]
    slack = max(1e-12, 4 * np.finfo(table.dtype).eps)
    half_unit = np.where(np.abs(rows - rows.round(3)) < slack, 5e-4, 5e-5)
    explained = (half_unit * (rows > 0)).sum(-1) + slack
    bad[bad & (error <= MAX_ROUNDING)] = np.abs(rows.sum(-1) - 1) > explained
    return bad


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
