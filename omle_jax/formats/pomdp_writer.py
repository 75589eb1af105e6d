"""Writing any model as a `.POMDP` file, with the same value for every way of acting.

The format has stationary tables, observations that depend on the action and the state arrived in,
nothing seen before the first action, and no endings. Whatever else a model has is moved into its
states.
"""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.arrays import at_step, float_type, replaced
from omle_jax.base.checks import check_concrete, check_memory
from omle_jax.formats.atomic import check_replaceable, opens_with, replacing
from omle_jax.formats.pomdp_reader import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_COUNT,
    RESERVED,
    normalised,
    squeezed,
)
from omle_jax.model import core
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import Labels

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
# Comments and a statement of the preamble, with a start line or a table further on.
_PREAMBLE = (
    rb"(\xef\xbb\xbf)?(?:\s|#[^\r\n]*+)*+(discount|values|states|actions|observations)\s*:"
    rb"(?s:.*?)\s(start\b|[TO]\s*:)"
)


def write_pomdp(
    model: POMDP,
    path: str | os.PathLike[str],
    *,
    opening_step: bool = False,
    overwrite: bool | None = None,
) -> list[str]:
    """Write a model in the `.POMDP` format of pomdp-solve, whole or not at all.

    What the format lacks (endings, emitted rewards, "move" emissions, step-dependent tables) is
    converted into extra states or observations that keep the optimal value. A label that is not a
    legal name is replaced. The format has no horizon, so that is only a comment.

    Args:
        model: The POMDP to write.
        path: The file.
        opening_step: The format shows nothing before the first action, so a model whose first
            observation is informative is refused. With this set, a model with a first observation
            gets one more action at the start to show it: plan the file for `horizon + 1`.
        overwrite: True replaces any file, and False none. Left out, only a `.POMDP` file.

    Returns:
        A note on each conversion and replaced label. They also head the file, as comments.
    """
    check_model(model)
    check_concrete("write_pomdp", "call it on the result", model)
    path = Path(path).expanduser().resolve()
    check_replaceable(path, overwrite, lambda: opens_with(path, _PREAMBLE))
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    tables, symbols, notes = _converted(core.joint(model), opening_step)
    axes = {"state": tables.states, "action": model.spaces.actions, "observation": symbols}
    names = [_names(noun, labels, notes) for noun, labels in axes.items()]
    comments = notes if model.horizon is None else [f"Model horizon: {model.horizon}", *notes]
    lines = itertools.chain(
        (f"# {comment}" for comment in comments), _statements(tables, model.discount, *names)
    )
    with replacing(path) as file:
        size = 0
        for line in lines:
            size += file.write(f"{line}\n".encode("ascii"))
            if size > MAX_BYTES:
                raise ValueError(f"{path} would be past the limit of {MAX_BYTES:,} bytes")
    return notes


class _Tables(NamedTuple):
    """A stationary model with S states and Y symbols.

    Attributes:
        initial: `[S]`.
        transition: `[A, S, S]`.
        emission: `[A, S, S, Y]`, where each of the first three axes may have size 1.
        reward: `[A, S, S, Y]`, where any axis may have size 1.
        terminal: `[S]`, whether arriving in a state ends the episode.
        states: The states' labels.
    """

    initial: np.ndarray
    transition: np.ndarray
    emission: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    states: Labels


def _converted(model: POMDP, opening_step: bool) -> tuple[_Tables, Labels, list[str]]:
    """Tables that the format can hold, their symbols' labels, and a note on each change made."""
    notes: list[str] = []
    symbols = _symbol_labels(model, notes)
    tables = _stationary(model, notes)
    first = core.opening_emission(model)
    if first is not None:
        tables = _without_first_observation(tables, model, first, opening_step, notes)
    if model.spaces.ends or tables.emission.shape[1] > 1:
        tables = _seen_on_arrival(tables, symbols, model.spaces.ends)
        notes.append("Each state is paired with what is seen on arriving in it.")
    if tables.terminal.any():
        stay = np.eye(len(tables.states))
        tables = tables._replace(
            transition=np.where(tables.terminal[:, None], stay, tables.transition),
            reward=np.where(tables.terminal[:, None, None], 0, tables.reward),
        )
        notes.append("States that end the episode absorb, and pay nothing once entered.")
    _check_size(len(tables.transition), len(tables.states), len(symbols), tables.reward)
    return tables._replace(reward=squeezed(tables.reward)), symbols, notes


def _symbol_labels(model: POMDP, notes: list[str]) -> Labels:
    spaces = model.spaces
    if spaces.symbols == len(spaces.observations):
        return spaces.observations
    parts: list[Any] = [spaces.observations]
    if spaces.rewards is not None:
        parts.append(spaces.rewards)
        notes.append("Each observation is paired with the reward that comes with it.")
    if spaces.ends:
        parts.append(("on", "end"))
        notes.append("Each observation also says whether the episode goes on or ends.")
    return list(itertools.product(*parts))


def _stationary(model: POMDP, notes: list[str]) -> _Tables:
    """The model's tables over whole symbols, with the step as part of the state if it matters."""
    transition, emission = core.stacked(model.transition, 3), core.step_emission(model)
    if not core.has_reward(model):
        model = replaced(model, hidden_reward=np.zeros((1, 1, 1, 1)))
    reward = core.step_reward(model)[..., None]
    if reward.shape[4:] != (1, 1, 1):
        reward = np.broadcast_to(reward, reward.shape[:4] + emission.shape[4:])
    reward = squeezed(reward.reshape(*reward.shape[:4], -1))
    emission = emission.reshape(*emission.shape[:4], -1)
    transition, emission = squeezed(transition, axes=[0]), squeezed(emission, axes=[0, 1, 2])
    terminal = np.isin(np.arange(model.states), model.terminal)
    initial = np.asarray(model.initial)
    horizon = max(map(len, (transition, emission, reward)))
    if horizon == 1:
        return _Tables(initial, transition[0], emission[0], reward[0], terminal, model.state_labels)

    count = model.states
    _check_size(transition.shape[1], (horizon + 1) * count, emission.shape[-1], reward)
    step, state = np.divmod(np.arange((horizon + 1) * count), count)
    moves = np.zeros((transition.shape[1], len(state), len(state)), transition.dtype)
    for t in range(horizon):
        left, entered = slice(t * count, (t + 1) * count), slice((t + 1) * count, (t + 2) * count)
        moves[:, left, entered] = at_step(transition, t)

    def unrolled(table: np.ndarray) -> np.ndarray:
        # Either state of a move tells the step; the one that the table already reads is free.
        axis = 1 if table.shape[2] > 1 and table.shape[3] == 1 else 2
        taken = np.clip(step - (axis == 2), 0, len(table) - 1)
        rows = np.moveaxis(table, axis + 1, 1)[taken, state % table.shape[axis + 1]]
        rows = np.moveaxis(rows, 0, axis)
        return rows.take(state, 1) if axis == 2 and table.shape[2] > 1 else rows

    notes.append(f"Each state is paired with its step. Nothing is paid after {horizon} actions.")
    return _Tables(
        np.where(step == 0, initial[state], 0),
        moves,
        unrolled(emission),
        unrolled(reward),
        terminal[state] | (step == horizon),
        [(model.state_labels[s], f"t{t}") for t, s in zip(step, state, strict=True)],
    )


def _without_first_observation(
    tables: _Tables, model: POMDP, first: np.ndarray, opening_step: bool, notes: list[str]
) -> _Tables:
    starts = np.flatnonzero(tables.initial)
    first = first[starts]
    paid = np.zeros(first.shape[1]) if model.reward is None else core.stacked(model.reward, 1)[0]
    if opening_step:
        if model.discount == 0:
            raise ValueError("opening_step cannot keep the value at discount 0")
        notes.append(
            "An opening action, which has no effect, shows the first observation: plan for one "
            "more action than the model's horizon."
        )
        if model.discount < 1:
            notes.append("Later rewards are divided by the discount, so values are unchanged.")
        return _with_opening_step(tables, starts, first, paid, model.discount)
    if (first != first[0]).any():
        raise ValueError(
            "the .POMDP format shows nothing before the first action, but this model's first "
            "observation tells its start states apart; pass opening_step=True to write it with "
            "one more action at the start"
        )
    notes.append("The first observation says nothing about the state, and is left out.")
    if first[0] @ paid == 0:
        return tables
    notes.append(
        "Its expected reward is paid with the first action, by copies of the start states."
    )
    tables, copy = _with_start_copies(tables, starts, [])
    bonus = np.where(copy, first[0] @ paid, 0)[:, None, None]
    return tables._replace(reward=tables.reward + bonus)


def _with_start_copies(
    tables: _Tables, starts: np.ndarray, extra: list[str]
) -> tuple[_Tables, np.ndarray]:
    """Start in copies of the start states, which no move enters; `extra` labels more of them."""
    count = len(tables.states)
    index = np.concatenate([np.arange(count), starts, starts[: len(extra)]])
    labels = [*tables.states, *((tables.states[state], "first") for state in starts), *extra]
    _check_size(len(tables.transition), len(index), tables.emission.shape[-1], tables.reward)

    def copied(table: np.ndarray) -> np.ndarray:
        for axis in (1, 2):
            table = table.take(index, axis) if table.shape[axis] > 1 else table
        return table

    copy = np.arange(len(index)) >= count
    initial, moves = tables.initial[index] * copy, tables.transition[:, index][:, :, index] * ~copy
    emission, reward = copied(tables.emission), copied(tables.reward)
    return _Tables(initial, moves, emission, reward, tables.terminal[index], labels), copy


def _with_opening_step(
    tables: _Tables, starts: np.ndarray, first: np.ndarray, paid: np.ndarray, discount: float
) -> _Tables:
    tables, copy = _with_start_copies(tables, starts, ["opening"])
    opening = np.arange(len(copy)) == len(copy) - 1
    tables.transition[:, -1] = tables.initial * ~opening
    # A first observation is the first of its symbols: the lowest reward, and no ending.
    parts = tables.emission.shape[-1] // first.shape[1]
    shape = tables.emission.shape
    emission = np.broadcast_to(tables.emission, (*shape[:2], len(copy), shape[3])).copy()
    emission[:, :, copy & ~opening] = np.kron(first, np.eye(1, parts))
    bonus = tables.initial[copy & ~opening] @ first @ paid
    reward = np.where(opening[:, None, None], bonus, tables.reward / discount)
    return tables._replace(initial=opening * 1.0, emission=emission, reward=reward)


def _seen_on_arrival(tables: _Tables, symbols: Labels, ends: bool) -> _Tables:
    """Split each state by the symbol seen on entering it. An episode starts with symbol 0."""
    check_memory("converting the model", 10 * tables.transition.size * len(symbols))
    joint = tables.transition[..., None] * tables.emission
    used = (joint > 0).any((0, 1))
    used[tables.initial > 0, 0] = True
    state, symbol = np.nonzero(used)
    labels = [(tables.states[s], symbols[y]) for s, y in np.argwhere(used).tolist()]
    _, left, entered, seen = tables.reward.shape
    reward = tables.reward[:, :, state % entered, symbol % seen, None]
    _check_size(len(joint), len(state), len(symbols), reward)
    return _Tables(
        tables.initial[state] * (symbol == 0),
        joint[:, :, state, symbol][:, state],
        (symbol[:, None] == np.arange(len(symbols)))[None, None] * 1.0,
        reward[:, state] if left > 1 else reward,
        tables.terminal[state] | (ends & (symbol % 2 == 1)),
        labels,
    )


def _check_size(actions: int, states: int, symbols: int, reward: np.ndarray) -> None:
    """Refuse a conversion whose file could not be read, or whose tables memory cannot hold."""
    by_arrival_and_symbol = min(reward.shape[-2:]) > 1
    cells = actions * states * (states * symbols if by_arrival_and_symbol else max(states, symbols))
    if max(states, symbols) > MAX_COUNT or cells > MAX_CELLS:
        raise ValueError(
            f"the .POMDP format can hold this model only with {states:,} states and {symbols:,} "
            f"observations, past the limits of {MAX_COUNT:,} each and {MAX_CELLS:,} entries a table"
        )
    check_memory("converting the model", 32 * cells)


def _names(noun: str, labels: Labels, notes: list[str]) -> Labels:
    """A distinct legal name for each label, with a note for each that had to change."""
    if list(map(repr, labels)) == list(map(repr, range(len(labels)))):
        return range(len(labels))
    taken = {label for label in labels if _is_name(label)}
    names = []
    for label in labels:
        name = label
        if not _is_name(label):
            stem = re.sub(r"[^A-Za-z0-9_-]+", "_", _spelled(label))[:60]
            stem = stem if _is_name(stem) else f"{noun[0]}_{stem}"
            choices = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            name = next(choice for choice in choices if choice not in taken)
            taken.add(name)
            notes.append(f"The {noun} {label!a} is written as {name}.")
        names.append(name)
    return names


def _is_name(label: Any) -> bool:
    return isinstance(label, str) and bool(_NAME.fullmatch(label)) and label not in RESERVED


def _spelled(label: Any) -> str:
    if isinstance(label, tuple):
        return "_".join(map(_spelled, label))
    return f"{label:g}" if isinstance(label, float) else str(label)


def _statements(
    tables: _Tables, discount: float, states: Labels, actions: Labels, observations: Labels
) -> Iterator[str]:
    yield f"discount: {_number(float(discount))}"
    yield "values: reward"
    declared = {"states": states, "actions": actions, "observations": observations}
    for keyword, names in declared.items():
        yield f"{keyword}: {len(names) if isinstance(names, range) else ' '.join(map(str, names))}"
    yield "start: " + " ".join(map(_number, normalised(tables.initial[None])[0]))
    yield ""
    yield from _rows("T", tables.transition, actions, states, states)
    yield ""
    yield from _rows("O", tables.emission[:, 0], actions, states, observations)
    yield ""
    yield "R: * : * : * : * 0.0"
    reward = tables.reward.astype(float_type())
    axes = _starred(reward, actions, states, states, observations)
    for index in np.argwhere(reward):
        place = " : ".join(str(names[i]) for names, i in zip(axes, index, strict=True))
        yield f"R: {place} {_number(reward[tuple(index)])}"


def _rows(keyword: str, table: np.ndarray, *axes: Labels) -> Iterator[str]:
    """A table of distributions: a dense row whole, and a sparse one entry by entry."""
    table = normalised(table)
    actions, states, _ = _starred(table, *axes)
    for action, state in np.ndindex(table.shape[:2]):
        row, place = table[action, state], f"{keyword}: {actions[action]} : {states[state]}"
        entries = np.flatnonzero(row).tolist()
        if 4 * len(entries) > len(row):
            yield f"{place}\n" + " ".join(map(_number, row))
        else:
            yield from (f"{place} : {axes[2][entry]} {_number(row[entry])}" for entry in entries)


def _starred(table: np.ndarray, *axes: Labels) -> list[Labels]:
    return [names if size > 1 else ["*"] for size, names in zip(table.shape, axes, strict=True)]


def _number(value: Any) -> str:
    """The shortest decimal that reads back the same, and has digits round its point."""
    if value and not 1e-9 < abs(value) < 1e9:
        return np.format_float_scientific(value, trim="0")
    return np.format_float_positional(value, trim="0")
