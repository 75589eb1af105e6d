"""The preamble and the start line of a `.POMDP` file."""

import dataclasses
import re
from functools import cached_property

import numpy as np

from omle_jax.formats.pomdp_syntax import (
    HEADERS,
    MAX_CELLS,
    MAX_COUNT,
    NEVER_NAMES,
    PomdpFileError,
    Statement,
    quoted,
    whole_number,
)
from omle_jax.model.spaces import Labels, show

_NAME = re.compile(r"[^\W\d][\w.-]*")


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
