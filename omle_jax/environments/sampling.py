"""Random draws on the host, for a batch of episodes at once."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from omle_jax.model.policy import Policy, in_spaces
from omle_jax.model.spaces import Spaces, nearest_reward

# Up to this many entries, comparing with whole rows costs less than bisecting them.
_FEW_ENTRIES = 4096


def draw(
    table: Float[np.ndarray, "*given K"], index: tuple[Any, ...], rng: np.random.Generator
) -> Int[np.ndarray, " N"]:
    """One draw from each of the N rows `table[index]`. An axis of size 1 ignores its index.

    An entry of probability zero is never drawn, even where rounding leaves a row short of 1.
    """
    rows = np.zeros(len(index[-1]), np.intp)
    for size, position in zip(table.shape[:-1], index, strict=True):
        if size > 1:
            rows = rows * size + position
    width = table.shape[-1]
    table = table.reshape(-1, width)
    if len(rows) < len(table):
        table, rows = table[rows], np.arange(len(rows))
    totals = table.cumsum(1, dtype=np.float64)
    targets = rng.random(len(rows)) * totals[:, -1][rows]
    if len(rows) * width <= _FEW_ENTRIES:
        return (totals[rows] <= targets[:, None]).sum(1)
    totals, first = totals.ravel(), rows * width
    found = first.copy()
    while width > 1:
        half = width // 2
        found += half * (totals[found + (half - 1)] <= targets)
        width -= half
    return found - first


def indexed_for(policy: Policy, spaces: Spaces, owner: str) -> Policy:
    """`in_spaces`, where a policy keeps its own reward values if either side found them as they
    came. Whoever plays it takes the nearest."""
    own = policy.spaces
    if spaces.rewards is None and (spaces.open_rewards or own.open_rewards):
        spaces = dataclasses.replace(spaces, rewards=own.rewards, open_rewards=True)
    return in_spaces(policy, spaces, owner)


class Controller:
    """A policy acting in many episodes at once.

    It must be indexed as the environment is, or have no observations and so read none.
    """

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self._policy = jax.tree.map(np.asarray, policy)
        self._rng = rng

    def start(self, seen: np.ndarray) -> Int[np.ndarray, " N"]:
        """The first nodes, given the first observations (-1 for none)."""
        chosen = draw(self._policy.weights[None], (seen,), self._rng)
        return self._policy.opening[chosen, self._columns(seen)]

    def act(self, step: int, nodes: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
        """The actions taken at these nodes."""
        return draw(self._policy.action_probs[step], (nodes,), self._rng)

    def advance(
        self, step: int, nodes: np.ndarray, actions: np.ndarray, seen: np.ndarray, paid: np.ndarray
    ) -> Int[np.ndarray, " N"]:
        """The next nodes, given the indices of the actions and observations, and the rewards."""
        successor = self._policy.successor[step]
        values = self._policy.spaces.rewards
        earned = 0 if values is None else nearest_reward(paid, values)[0]
        return successor[
            nodes, actions if successor.shape[1] > 1 else 0, self._columns(seen), earned
        ]

    def _columns(self, seen: np.ndarray) -> np.ndarray | int:
        """The policy's index of each observation. Channels, `[N, C]`, are taken jointly."""
        spaces = self._policy.spaces
        if not len(spaces.observations):
            return -1
        if spaces.channels is None:
            return seen
        sizes = [len(labels) for _, labels in spaces.channels]
        return np.where(seen[:, 0] < 0, -1, np.ravel_multi_index(tuple(seen.T), sizes, "clip"))
