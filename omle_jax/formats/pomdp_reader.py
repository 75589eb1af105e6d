"""Reading Cassandra's `.POMDP` files."""

import math
import os
from typing import Any, NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.base.checks import ROW_SUM_TOLERANCE, check_discount, check_horizon, check_memory
from omle_jax.formats.pomdp_syntax import (
    MAX_CELLS,
    Axis,
    Header,
    Statement,
    error_at,
    normalised,
    only,
    read_header,
    read_start,
    squeezed,
    statements,
)
from omle_jax.model.pomdp import POMDP

# However many rounded entries a row has, its sum may be no further than this from 1.
MAX_ROUNDING = 0.025
# A probability table of more entries than this is built in the working precision, not in float64.
_LARGE = 1 << 22


class _Entry(NamedTuple):
    """What a T, O or R statement selects, how to name that, and where its body starts."""

    cells: tuple[int | slice, ...]
    shape: tuple[int, ...]
    item: str
    body: int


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
    found = list(statements(path))
    header = read_header(found)
    states, actions, observations = header.states, header.actions, header.observations
    cells = len(actions) * len(states) * (len(states) + len(observations))
    check_memory(f"reading {os.fspath(path)}", 24 * cells)

    start = only(found, "start")
    initial = read_start(start, states)
    if start is not None and _bad_rows(initial[None]).any():
        raise start.error(f"start sums to {initial.sum():.6g}, not 1")
    initial = normalised(initial[None])[0]

    tables = {
        "T": _Probabilities("T", (actions, states, states), initial),
        "O": _Probabilities("O", (actions, states, observations), initial),
    }
    rewards = _Rewards(header)
    for statement in found:
        if statement.keyword == "R":
            rewards.assign(statement)
        elif statement.keyword in tables:
            tables[statement.keyword].assign(statement)
    return POMDP(
        initial,
        jax.device_put(tables.pop("T").finished(header.declared)),
        tables["O"].finished(header.declared),
        horizon=horizon,
        discount=header.discount if discount is None else discount,
        emission_given="action",
        hidden_reward=rewards.finished(),
        state_labels=states.labels,
        action_labels=actions.labels,
        observation_labels=observations.labels,
    )


class _Probabilities:
    """The T or O table, and the line that last changed each of its rows."""

    def __init__(self, keyword: str, axes: tuple[Axis, ...], initial: np.ndarray) -> None:
        self._keyword, self._axes, self._initial = keyword, axes, initial
        shape = tuple(map(len, axes))
        self._table = np.zeros(shape, float_type() if math.prod(shape) > _LARGE else np.float64)
        self._lines = np.zeros(self._table.shape[:2], np.int64)

    def assign(self, statement: Statement) -> None:
        entry = _entry(statement, self._axes)
        body, shape = statement.words[entry.body :], entry.shape
        lines: Any = statement.line
        values: Any
        if shape and body == ["uniform"]:
            values = 1 / shape[-1]
        elif shape and body == ["reset"] and self._keyword == "T":
            values = self._initial
        elif len(shape) == 2 and body == ["identity"]:
            if shape[0] != shape[1]:
                raise statement.error(
                    f"{entry.item}: identity needs as many observations as states"
                )
            values = np.eye(shape[0])
        else:
            values = statement.numbers(entry.item, math.prod(shape), entry.body, unit=True)
            values = np.reshape(values, shape) if shape else values[0]
            if len(shape) == 2 and len(body) == values.size:
                lines = statement.lines[entry.body :: shape[1]]
        self._table[entry.cells] = values
        self._lines[entry.cells[:2]] = lines

    def finished(self, declared: Statement) -> np.ndarray:
        bad = _bad_rows(self._table)
        if bad.any():
            action, state = np.argwhere(bad)[0]
            row = f"{self._keyword}: {self._axes[0].labels[action]} : {self._axes[1].labels[state]}"
            if not self._lines[action, state]:
                raise declared.error(f"no line gives the row {row} for an action declared here")
            total = self._table[action, state].sum()
            problem = f"the row {row}, last changed here, sums to {total:.6g}, not 1"
            raise error_at(declared.path, int(self._lines[action, state]), problem)
        return normalised(self._table, copy=False)


class _Rewards:
    """The R table. An axis has size 1 until some line tells its entries apart."""

    def __init__(self, header: Header) -> None:
        self._axes = (header.actions, header.states, header.states, header.observations)
        self._sign = header.sign
        self._table = np.zeros((1, 1, 1, 1))

    def assign(self, statement: Statement) -> None:
        entry = _entry(statement, self._axes)
        if len(entry.cells) < 2:
            raise statement.error(f"{entry.item} needs a state too: 'R: action : state ...'")
        numbers = statement.numbers(entry.item, math.prod(entry.shape), entry.body)
        values = squeezed(np.reshape(numbers, entry.shape))
        varies = [isinstance(index, int) for index in entry.cells] + [n > 1 for n in values.shape]
        shape = tuple(
            len(axis) if needed else size
            for axis, needed, size in zip(self._axes, varies, self._table.shape, strict=True)
        )
        if shape != self._table.shape:
            if math.prod(shape) > MAX_CELLS:
                raise statement.error(
                    f"{entry.item} makes the reward table {' x '.join(map(str, shape))}, past the "
                    f"limit of {MAX_CELLS:,} entries; write * for an index that does not matter"
                )
            check_memory(f"the reward table of {statement.path}", 24 * math.prod(shape))
            self._table = np.broadcast_to(self._table, shape).copy()
        self._table[entry.cells] = values

    def finished(self) -> np.ndarray:
        return self._sign * squeezed(self._table) + 0.0


def _entry(statement: Statement, axes: tuple[Axis, ...]) -> _Entry:
    words = statement.words
    index = [axes[0].find(statement, 0)]
    body = 1
    while words[body : body + 1] == [":"] and len(index) < len(axes):
        index.append(axes[len(index)].find(statement, body + 1))
        body += 2
    item = f"{statement.keyword}: {' '.join(words[:body])}"
    # Some tools put a colon before a single entry's number.
    body += words[body : body + 1] == [":"]
    return _Entry(tuple(index), tuple(map(len, axes[len(index) :])), item, body)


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
