"""What a state can remember: small machines that read an episode's steps.

A memory starts at the value 0. Its `table` gives the next value by value and edge, and its `cost`
is its description length in nats, which the evidence for it must repay.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from omle_jax.families.cloned.prefixes import ACTION, ANY, HERE, MOVED, START, Edges, Prefixes

Table = Int[np.ndarray, "values X"]


class Rule(NamedTuple):
    """On a step whose parts match `event`, a memory that holds `old` takes the value `new`."""

    event: tuple[int, ...]
    old: int
    new: int


class Register(NamedTuple):
    """Keeps its value until a rule changes it. Of two rules that apply, the later one wins.

    One rule makes a flag. More make cues of several values, switches, and places in a corridor.
    """

    rules: tuple[Rule, ...]

    @property
    def size(self) -> int:
        """The number of values."""
        return 1 + max(max(rule.old, rule.new) for rule in self.rules)

    def table(self, edges: Edges) -> Table:
        """The next value."""
        table = np.repeat(np.arange(self.size)[:, None], len(edges.row), 1)
        for event, old, new in self.rules:
            table[slice(None) if old == ANY else old, edges.matching(event)] = new
        return table

    def cost(self, edges: Edges) -> float:
        """Each rule names its values, and picks its event from about as many as there are rows."""
        return len(self.rules) * math.log(len(edges.row) * (self.size - 1 or 1))


class Streak(NamedTuple):
    """How many times in a row an action has been taken, up to `most`."""

    action: int
    most: int

    def table(self, edges: Edges) -> Table:
        """The next value."""
        taken = (edges.parts[:, ACTION] == self.action) & (edges.parts[:, HERE] != START)
        return np.minimum(np.arange(self.most + 1) + 1, self.most)[:, None] * taken

    def cost(self, edges: Edges) -> float:
        """As much as one rule."""
        return math.log(len(edges.row))


class Distance(NamedTuple):
    """How far an action has led, less how far its opposite has, since the observation changed.

    It tells apart the cells of a corridor, from whichever end that was entered.
    """

    forth: int
    back: int
    most: int

    def table(self, edges: Edges) -> Table:
        """The next value. Those above `most` stand for negative distances."""
        action, size = edges.parts[:, ACTION], 2 * self.most + 1
        step = (1 * (action == self.forth) - (action == self.back)) * (
            edges.parts[:, HERE] != START
        )
        distance = (np.arange(size)[:, None] + self.most) % size - self.most
        return (distance * (1 - edges.parts[:, MOVED]) + step).clip(-self.most, self.most) % size

    def cost(self, edges: Edges) -> float:
        """As much as one rule."""
        return math.log(len(edges.row))


class Recall(NamedTuple):
    """Some parts of the last step, or if `moved` of the last one that changed the observation."""

    parts: tuple[int, ...]
    moved: bool

    def table(self, edges: Edges) -> Table:
        """The next value."""
        new = 1 + edges.grouped(self.parts)
        new[edges.parts[:, HERE] == START] = 0
        keeps = self.moved & (edges.parts[:, MOVED] == 0)
        return np.where(keeps, np.arange(new.max() + 1)[:, None], new)

    def cost(self, edges: Edges) -> float:
        """As much as one rule."""
        return math.log(len(edges.row))


Memory = Register | Streak | Distance | Recall


def remembered(tree: Prefixes, tables: Sequence[Table]) -> Int[np.ndarray, "P+1 memories"]:
    """Each memory's value after each prefix, and last after the empty one.

    Values are numbered through all the tables, so that one look-up moves every memory.
    """
    offsets = np.cumsum([0, *map(len, tables)], dtype=np.int32)
    stacked = np.concatenate([t + offset for t, offset in zip(tables, offsets, strict=False)])
    flat, rows = stacked.T.astype(np.int32).ravel(), (tree.edge * offsets[-1])[:, None]
    values = np.empty((len(tree.edge) + 1, len(tables)), np.int32)
    values[-1] = offsets[:-1]
    for level in tree.levels:
        values[level] = flat.take(rows[level] + values.take(tree.parent[level], 0))
    return values
