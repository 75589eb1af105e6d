"""Any model as one that a `.POMDP` file can hold, with the same value for every way of acting.

The format has stationary tables, observations that depend on the action and the state arrived in,
nothing seen before the first action, and no endings. Whatever else a model has is moved into its
states.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np

from omle_jax.base.arrays import at_step, replaced
from omle_jax.base.checks import check_memory
from omle_jax.formats.pomdp_syntax import MAX_CELLS, MAX_COUNT, squeezed
from omle_jax.model.core import has_reward, opening_emission, stacked, step_emission, step_reward
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Labels


@dataclasses.dataclass(frozen=True)
class Tables:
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

    def copies(self, index: np.ndarray, labels: list[Any]) -> "Tables":
        """Tables whose state i is a copy of `index[i]`. The caller must mend the probabilities."""
        _check_size(len(self.transition), len(index), self.emission.shape[-1], self.reward)
        return Tables(
            self.initial[index],
            self.transition[:, index][:, :, index],
            _by_state(self.emission, index),
            _by_state(self.reward, index),
            self.terminal[index],
            labels,
        )


def convert(model: POMDP, opening_step: bool) -> tuple[Tables, Labels, list[str]]:
    """Tables that the format can hold, their symbols' labels, and a note on each change made."""
    notes: list[str] = []
    symbols = _symbol_labels(model, notes)
    tables = _stationary(model, notes)
    first = opening_emission(model)
    if first is not None:
        tables = _without_first_observation(tables, model, first, opening_step, notes)
    if model.spaces.ends or tables.emission.shape[1] > 1:
        tables = _seen_on_arrival(tables, symbols, model.spaces.ends)
        notes.append("Each state is paired with what is seen on arriving in it.")
    if tables.terminal.any():
        stay = np.eye(len(tables.states))
        tables = dataclasses.replace(
            tables,
            transition=np.where(tables.terminal[:, None], stay, tables.transition),
            reward=np.where(tables.terminal[:, None, None], 0, tables.reward),
        )
        notes.append("States that end the episode absorb, and pay nothing once entered.")
    _check_size(len(tables.transition), len(tables.states), len(symbols), tables.reward)
    return dataclasses.replace(tables, reward=squeezed(tables.reward)), symbols, notes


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


def _stationary(model: POMDP, notes: list[str]) -> Tables:
    """The model's tables over whole symbols, with the step as part of the state if it matters."""
    transition, emission = stacked(model.transition, 3), step_emission(model)
    if not has_reward(model):
        model = replaced(model, hidden_reward=np.zeros((1, 1, 1, 1)))
    reward = step_reward(model)[..., None]
    if reward.shape[4:] != (1, 1, 1):
        reward = np.broadcast_to(reward, reward.shape[:4] + emission.shape[4:])
    reward = squeezed(reward.reshape(*reward.shape[:4], -1))
    emission = emission.reshape(*emission.shape[:4], -1)
    transition, emission = squeezed(transition, axes=[0]), squeezed(emission, axes=[0, 1, 2])
    terminal = np.isin(np.arange(model.states), model.terminal)
    initial = np.asarray(model.initial)
    horizon = max(map(len, (transition, emission, reward)))
    if horizon == 1:
        return Tables(initial, transition[0], emission[0], reward[0], terminal, model.state_labels)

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
    return Tables(
        np.where(step == 0, initial[state], 0),
        moves,
        unrolled(emission),
        unrolled(reward),
        terminal[state] | (step == horizon),
        [(model.state_labels[s], f"t{t}") for t, s in zip(step, state, strict=True)],
    )


def _without_first_observation(
    tables: Tables, model: POMDP, first: np.ndarray, opening_step: bool, notes: list[str]
) -> Tables:
    starts = np.flatnonzero(tables.initial)
    first = first[starts]
    paid = np.zeros(first.shape[1]) if model.reward is None else stacked(model.reward, 1)[0]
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
    return dataclasses.replace(tables, reward=tables.reward + bonus)


def _with_start_copies(
    tables: Tables, starts: np.ndarray, extra: list[str]
) -> tuple[Tables, np.ndarray]:
    """Start in copies of the start states, which no move enters; `extra` labels more of them."""
    count = len(tables.states)
    index = np.concatenate([np.arange(count), starts, starts[: len(extra)]])
    labels = [*tables.states, *((tables.states[state], "first") for state in starts), *extra]
    tables = tables.copies(index, labels)
    copy = np.arange(len(index)) >= count
    return dataclasses.replace(
        tables, initial=tables.initial * copy, transition=tables.transition * ~copy
    ), copy


def _with_opening_step(
    tables: Tables, starts: np.ndarray, first: np.ndarray, paid: np.ndarray, discount: float
) -> Tables:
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
    return dataclasses.replace(tables, initial=opening * 1.0, emission=emission, reward=reward)


def _seen_on_arrival(tables: Tables, symbols: Labels, ends: bool) -> Tables:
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
    return Tables(
        tables.initial[state] * (symbol == 0),
        joint[:, :, state, symbol][:, state],
        (symbol[:, None] == np.arange(len(symbols)))[None, None] * 1.0,
        reward[:, state] if left > 1 else reward,
        tables.terminal[state] | (ends & (symbol % 2 == 1)),
        labels,
    )


def _by_state(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    for axis in (1, 2):
        table = table.take(index, axis) if table.shape[axis] > 1 else table
    return table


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
