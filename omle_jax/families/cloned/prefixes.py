"""Episodes as a tree of their prefixes, over the distinct steps that they hold."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from omle_jax.data.episodes import UNSEEN, Episodes
from omle_jax.model.reward_bins import MOST_REWARDS, reward_bins
from omle_jax.model.spaces import nearest_reward

# The columns of `Edges.parts`. MOVED says whether the observation changed.
HERE, ACTION, SEEN, PAID, MOVED = range(5)
ANY = -1
# An observation's number is its index plus FIRST_LABEL, so that it stays put as labels are found.
START, NOTHING, FIRST_LABEL = range(3)


class Edges(NamedTuple):
    """The distinct steps, sorted by row: the observation before and the action taken.

    The first observation is a step too, from START by action 0.

    Attributes:
        parts: The observation before, action, observation after, reward's index and MOVED.
        ended: Whether the step ends the episode.
        row: Its row, among those that were tried.
        slot: Its place among the outcomes of its row.
        rows: The row of each observation and action; one past the last for those never tried.
        rewards: What each reward's index pays; None where rewards are known by observation.
    """

    parts: Int[np.ndarray, "X 5"]
    ended: Bool[np.ndarray, " X"]
    row: Int[np.ndarray, " X"]
    slot: Int[np.ndarray, " X"]
    rows: Int[np.ndarray, "O+2 A"]
    rewards: tuple[float, ...] | None

    def matching(self, event: tuple[int, ...]) -> Bool[np.ndarray, " X"]:
        """The edges whose parts are the event's, but for those that it leaves as ANY."""
        matches = np.ones(len(self.row), bool)
        for part, value in enumerate(event):
            if value != ANY:
                matches &= self.parts[:, part] == value
        return matches

    def grouped(self, parts: tuple[int, ...]) -> Int[np.ndarray, " X"]:
        """A number from 0 for each edge, the same for those that agree in these parts."""
        columns = self.parts[:, parts].T
        code = np.ravel_multi_index(tuple(columns), columns.max(1) + 1)
        return np.unique(code, return_inverse=True)[1]


class Prefixes(NamedTuple):
    """The distinct prefixes of the episodes, shortest first. A learner's episodes share most.

    Attributes:
        edge: Each prefix's last step.
        parent: The prefix before that step; -1 for the empty one.
        weight: How many episodes begin with it.
        levels: Where the prefixes of each length are.
    """

    edges: Edges
    edge: Int[np.ndarray, " P"]
    parent: Int[np.ndarray, " P"]
    weight: Float[np.ndarray, " P"]
    levels: list[slice]


def prefixes(data: Episodes, rewarded: bool) -> Prefixes:
    """The tree of `data`. Rewards are part of a step if `rewarded`."""
    edges, steps = _edges(data, rewarded)
    count, size = len(edges.row), 0
    at, keys, weights, levels = np.full(len(data), -1), [], [], []
    for step, column in enumerate(steps.T):
        live = data.steps >= step
        key, place, weight = np.unique(
            (at[live] + 1) * count + column[live], return_inverse=True, return_counts=True
        )
        at[live] = size + place
        levels.append(slice(size, size := size + len(key)))
        keys.append(key)
        weights.append(weight)
    parent, edge = np.divmod(np.concatenate(keys), count)
    return Prefixes(edges, edge, parent - 1, np.concatenate(weights).astype(float), levels)


def _edges(data: Episodes, rewarded: bool) -> tuple[Edges, Int[np.ndarray, "N L+1"]]:
    """The distinct steps, and which of them each step of each episode is."""
    labels, actions = len(data.spaces.observations) + FIRST_LABEL, len(data.spaces.actions)
    seen = data.observations + FIRST_LABEL
    ahead = np.arange(seen.shape[1]) - data.steps[:, None]
    paid, rewards = np.zeros_like(data.actions), None
    if rewarded:
        assert data.rewards is not None
        rewards = reward_bins(data.rewards[data.in_episode])
        paid = nearest_reward(data.rewards, rewards)[0]
    columns = [seen[:, :-1], data.actions, seen, paid]
    columns = [np.pad(c, [(0, 0), (seen.shape[1] - c.shape[1], 0)])[ahead <= 0] for c in columns]
    shape = labels, actions, labels, MOST_REWARDS
    code = np.ravel_multi_index(columns, shape)
    ending = np.where(ahead == 0, data.endings[:, None], 0)[ahead <= 0]
    # The horizon hides whether a last step would have ended the episode. Others like it tell.
    unseen = ending == UNSEEN
    ending[unseen] = np.isin(code[unseen], code[ending > 0])
    codes, index = np.unique(2 * code + ending, return_inverse=True)
    steps = np.zeros(seen.shape, int)
    steps[ahead <= 0] = index

    parts = np.unravel_index(codes // 2, shape)
    tried, first, row = np.unique(
        parts[HERE] * actions + parts[ACTION], return_index=True, return_inverse=True
    )
    rows = np.full((labels, actions), len(tried))
    rows.flat[tried] = np.arange(len(tried))
    table = np.stack([*parts, parts[HERE] != parts[SEEN]], 1)
    return Edges(table, codes % 2 > 0, row, np.arange(len(row)) - first[row], rows, rewards), steps
