"""Episodes from a table with one row per step."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_memory
from omle_jax.formats.table_sources import Column, read_columns
from omle_jax.formats.table_values import (
    read_flags,
    read_ids,
    read_labels,
    read_numbers,
    read_rewards,
)
from omle_jax.model.episodes import TERMINATED, UNSEEN, Episodes
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, nearest_reward, show
from omle_jax.model.symbols import learner_spaces


def read_episodes(
    source: Any,
    *,
    episode: Hashable,
    observation: Hashable | list[Any],
    action: Hashable | None = None,
    step: Hashable | None = None,
    reward: Hashable | None = None,
    terminated: Hashable | None = None,
    observation_first: bool = False,
    like: Any = None,
) -> Episodes:
    """Read episodes from a table with one row per step, keeping its labels and episode ids.

    A text file's labels are numbers where the whole column is numeric, and else text. They are
    sorted. A blank observation or reward was not observed; `NA` and `None` are labels.

    Args:
        source: A pandas DataFrame, or the path of a `.parquet` file or of UTF-8 text separated by
            commas, tabs, semicolons or bars.
        episode: The column that names each row's episode.
        observation: The column of observations, or a list of columns read as one tuple.
        action: The column of actions. Left out, the episodes are an HMM's, and each first row
            holds the first observation.
        step: A column of whole numbers that rise by 1 within an episode. With it, rows may come
            in any order, and episodes are sorted by id. Without it, the table's order holds.
        reward: The column of each action's reward. Rewards become symbols.
        terminated: A column that is true in an episode's last row if it reached an end, rather
            than a time limit.
        observation_first: Whether a row's observation precedes its action; the last row's action
            may then be blank. By default the observation follows the action, and nothing is seen
            before the first one, unless every episode opens with a row that has no action.
        like: A model, policy or episodes whose labels and reward values to use, for held-out
            data. A value that it lacks is an error.
    """
    known = _spaces_of(like, action)
    observed = list(observation) if isinstance(observation, list | tuple) else [observation]
    if episode is None or not observed or None in observed:
        raise ValueError("episode= and observation= must each name a column")
    names = [n for n in (episode, *observed, action, step, reward, terminated) if n is not None]
    if not all(isinstance(name, Hashable) for name in names):
        raise ValueError("only observation= can be a list of columns")
    columns = read_columns(source, names)

    owner, ids = read_ids(columns[episode], by_name=step is not None)
    rows = _Rows(owner, ids, None if step is None else columns[step])
    seen, seen_labels = read_labels(
        [columns[name] for name in observed], "observation", known.observations if known else None
    )
    paid, values = np.full(len(owner), np.nan), None
    if reward is not None:
        paid, values = read_rewards(columns[reward], known.rewards if known else None)
        undeclared = ~np.isnan(paid) & ~nearest_reward(paid, values)[1]
        columns[reward].refuse(
            undeclared,
            f"reward {paid[undeclared.argmax()]:g} is not among {show(values)}, those of like=",
        )

    if action is None:
        taken = _implied_actions(rows, ~np.isnan(paid), observation_first)
        taken_labels = known.actions if known else range(1)
    else:
        taken, taken_labels = read_labels(
            [columns[action]], "action", known.actions if known else None
        )
        _check_actions(columns[action], rows, taken < 0, observation_first)
        if reward is not None:
            unearned = (taken < 0) & (np.nan_to_num(paid) != 0)
            columns[action].refuse(unearned, "the action is missing, but the row has a reward")

    acts = taken >= 0
    steps = np.bincount(owner[acts], minlength=len(ids))
    check_memory(f"padding {len(ids):,} episodes to the longest", 40.0 * len(ids) * steps.max())
    # Where each row's observation and action stand in their episode.
    seen_at = rows.position + (not observation_first and bool(acts[rows.first].all()))
    taken_at = seen_at - (not observation_first)

    def spread(cells: np.ndarray, at: np.ndarray, where: Any, width: int) -> np.ndarray:
        table = np.full((len(ids), width), -1, cells.dtype)
        table[owner[where], at[where]] = cells[where]
        return table

    data = Episodes.from_sequences(
        spread(seen, seen_at, ..., steps.max() + 1),
        spread(taken, taken_at, acts, steps.max()),
        rewards=None if reward is None else spread(paid, taken_at, acts, steps.max()),
        lengths=steps + 1,
        observation_labels=seen_labels,
        action_labels=taken_labels,
        reward_values=values,
        ids=ids,
    )
    endings = data.endings
    if terminated is not None:
        endings = _endings(columns[terminated], rows, acts, steps)
    ends = bool((endings == TERMINATED).any() or (known and known.ends))
    return replaced(data, endings=endings, spaces=dataclasses.replace(data.spaces, ends=ends))


class _Rows:
    """Each row's episode and its position there, and whether it is the first or the last."""

    def __init__(self, owner: np.ndarray, ids: list[Any], step: Column | None) -> None:
        order = np.argsort(owner, kind="stable") if step is None else _by_step(owner, ids, step)
        counts = np.bincount(owner)
        self.owner = owner
        self.position = np.empty(len(owner), np.int64)
        self.position[order] = np.arange(len(owner)) - (counts.cumsum() - counts)[owner[order]]
        self.to_go = counts[owner] - 1 - self.position
        self.first, self.last = self.position == 0, self.to_go == 0


def _by_step(owner: np.ndarray, ids: list[Any], column: Column) -> np.ndarray:
    """The rows in order of episode and step, refusing a repeated step or a gap."""
    steps = read_numbers(column)
    column.refuse(np.isnan(steps), "the step is missing")
    column.refuse(steps != np.floor(steps), "the step is not a whole number")
    order = np.lexsort((steps, owner))
    wrong = (np.diff(owner[order]) == 0) & (np.diff(steps[order]) != 1)
    if wrong.any():
        before, row = order[wrong.argmax() :][:2]
        start = f"{column.place(row)}: episode {ids[owner[row]]!r}"
        if steps[before] == steps[row]:
            raise ValueError(
                f"{start} repeats step {steps[row]:.0f}, which is also in {column.row_name(before)}"
            )
        raise ValueError(
            f"{start} has a gap from step {steps[before]:.0f} to step {steps[row]:.0f}; add the "
            "missing rows (an observation may be blank), or split the episode there"
        )
    return order


def _implied_actions(rows: _Rows, paid: np.ndarray, observation_first: bool) -> np.ndarray:
    """Action 0 between the rows of a table without actions, and wherever a reward needs one."""
    if observation_first:
        return np.where(rows.last & ~paid, -1, 0).astype(np.int32)
    return np.where(rows.first & ~paid[rows.first].any(), -1, 0).astype(np.int32)


def _check_actions(column: Column, rows: _Rows, blank: np.ndarray, observation_first: bool) -> None:
    if observation_first:
        column.refuse(blank & ~rows.last, "the action is missing; only a last row may lack one")
        return
    hint = ""
    if blank[rows.last].all() and not blank[rows.first].all():
        hint = "; if a row's observation precedes its action, pass observation_first=True"
    # A blank in only some first rows is more likely a lost action than a first observation.
    opening = rows.first & blank[rows.first].all()
    column.refuse(blank & ~opening, f"the action is missing{hint}")


def _endings(column: Column, rows: _Rows, acts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    flags = read_flags(column)
    closed = np.zeros(len(steps), bool)
    closed[rows.owner[rows.last]] = ~acts[rows.last]
    # The ending may stand beside the last action, or beside a last observation that follows it.
    final = rows.last | (closed[rows.owner] & (rows.to_go == 1))
    ended = flags == TERMINATED
    column.refuse(ended & ~final, "the episode is terminated here, but has later rows")
    column.refuse(ended & (steps[rows.owner] == 0), "the episode ends before its first action")
    endings = np.full(len(steps), UNSEEN, np.int8)
    np.maximum.at(endings, rows.owner[final], flags[final])
    return endings


def _spaces_of(like: Any, action: Hashable | None) -> Spaces | None:
    if like is None:
        return None
    spaces = learner_spaces(like) if isinstance(like, POMDP) else getattr(like, "spaces", None)
    if not isinstance(spaces, Spaces):
        hint = "; pass its .model" if hasattr(like, "model") else ""
        raise ValueError(
            f"like must be a model, a policy or episodes, not a {type(like).__name__}{hint}"
        )
    if action is None and len(spaces.actions) > 1:
        raise ValueError(f"like has the actions {show(spaces.actions)}; pass action=, their column")
    return spaces
