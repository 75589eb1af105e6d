"""Where the actions, observations and endings of a table's rows stand in their episodes."""

import dataclasses

import numpy as np

from omle_jax.data.flat import TERMINATED, UNSEEN, offsets, positions_within
from omle_jax.formats.tables.columns import Column
from omle_jax.formats.tables.values import read_flags


@dataclasses.dataclass
class Rows:
    """Each row's episode and its position there, for episodes of `counts` rows in a row."""

    counts: np.ndarray
    observation_first: bool

    def __post_init__(self) -> None:
        self.owner = np.arange(len(self.counts)).repeat(self.counts)
        self.position = positions_within(self.counts)
        self.to_go = self.counts[self.owner] - 1 - self.position
        self.first, self.last = self.position == 0, self.to_go == 0

    def steps(self, acts: np.ndarray) -> np.ndarray:
        """`[N]`, the number of actions in each episode, given the rows that have one."""
        return np.bincount(self.owner[acts], minlength=len(self.counts)).astype(np.int32)

    def spread(self, cells: np.ndarray, acts: np.ndarray) -> np.ndarray:
        """The rows' cells in the places of their observations, with -1 where there is no row."""
        sizes = self.steps(acts) + 1
        unseen_first = not self.observation_first and bool(acts[self.first].all())
        table = np.full((sizes.sum(), *cells.shape[1:]), -1, np.int32)
        table[offsets(sizes)[self.owner] + self.position + unseen_first] = cells
        return table


def implied_actions(rows: Rows, paid: np.ndarray) -> np.ndarray:
    """Action 0 between the rows of a table without actions, and wherever a reward needs one."""
    if rows.observation_first:
        return np.where(rows.last & ~paid, -1, 0).astype(np.int32)
    return np.where(rows.first & ~paid[rows.first].any(), -1, 0).astype(np.int32)


def check_actions(column: Column, rows: Rows, paid: np.ndarray) -> None:
    """Refuse a blank action that is needed."""
    blank = column.codes < 0
    hint = " (NA and the codes of missing= count as blank)"
    if rows.observation_first:
        said = "the action is missing; only a last row may lack one"
        column.refuse(blank & ~rows.last, said + hint)
    else:
        if blank[rows.last].all() and not blank[rows.first].all():
            hint = "; if a row's observation precedes its action, pass observation_first=True"
        # A blank in only some first rows is more likely a lost action than a first observation.
        opening = rows.first & blank[rows.first].all()
        column.refuse(blank & ~opening, f"the action is missing, and cannot be left unknown{hint}")
    column.refuse(
        blank & (np.nan_to_num(paid) != 0), "the action is missing, but the row has a reward"
    )


def read_endings(column: Column, rows: Rows, acts: np.ndarray) -> np.ndarray:
    """`[N]` endings, from a column that is true where an episode reached an end."""
    flags, steps = read_flags(column), rows.steps(acts)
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
