"""Merge the states of a model without soft memory that no episodes tell apart.

A register goes on counting where nothing reads it, so its states are many more than the world's.
This is state merging as in ALERGIA, judged by Dirichlet evidence. It runs on the host.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
from jaxtyping import Int

_CONCENTRATION = 0.5
_MOST_TRIED = 64  # the commonest states of its kind, with which a state is compared
_DOUBT = -1.0  # the log odds that two rows are alike, below which they are kept apart


def folded(
    states: Int[np.ndarray, "N L"], kinds: Int[np.ndarray, " S"], actions: Any, outcomes: Any
) -> Int[np.ndarray, " S"]:
    """For each state, the one that it is merged into.

    Args:
        states: After each step; -1 past the end. A state, an action and an outcome must decide
            the next state.
        kinds: Only states of one kind are merged.
        actions, outcomes: `[N, L]`, those of the step that led to each state.
    """
    real = states[:, 1:] >= 0
    columns = states[:, :-1], actions[:, 1:], outcomes[:, 1:], states[:, 1:]
    edges, counts = np.unique(
        np.stack([own[real] for own in columns], 1), axis=0, return_counts=True
    )
    graph = _Graph(len(kinds), edges.tolist(), counts.tolist())
    kept: dict[int, list[int]] = {}
    for state in np.argsort(-np.bincount(states[states >= 0], minlength=len(kinds)), kind="stable"):
        if graph.parent[state] == state:
            others = kept.setdefault(kinds[state], [])
            others[:] = dict.fromkeys(map(graph.root, others))
            if state not in others and not graph.merge_into_best(state, others[:_MOST_TRIED]):
                others.append(state)
    return np.array([graph.root(state) for state in range(len(kinds))])


class _Graph:
    """For each state and action, the count and the next state of each outcome."""

    def __init__(self, count: int, edges: list[list[int]], counts: list[int]) -> None:
        self.parent = list(range(count))
        self.rows: list[dict[int, dict[int, tuple[int, int]]]] = [{} for _ in range(count)]
        for (state, action, outcome, later), times in zip(edges, counts, strict=True):
            row = self.rows[state].setdefault(action, {})
            row[outcome] = row.get(outcome, (0, later))[0] + times, later

    def root(self, state: int, changes: Any = ()) -> int:
        """The state that stands for this one."""
        while (parent := changes[state] if state in changes else self.parent[state]) != state:
            state = parent
        return state

    def merge_into_best(self, state: int, others: list[int]) -> bool:
        """Make the merge that has most evidence, and say whether there was any."""
        tried = [found for other in others if (found := self._tried(other, state))]
        if tried:
            _, parents, rows = max(tried, key=lambda found: found[0])
            for child, parent in parents.items():
                self.parent[child] = parent
            for parent, row in rows.items():
                self.rows[parent] = row
        return bool(tried)

    def _tried(self, first: int, second: int) -> tuple[float, dict, dict] | None:
        """The evidence for a merge and all that it entails, with its changes; None if refuted."""
        evidence, pairs = 0.0, [(first, second)]
        parents: dict[int, int] = {}
        rows: dict[int, dict] = {}
        while pairs:
            first, second = (self.root(state, parents) for state in pairs.pop())
            if first == second:
                continue
            joined = dict(rows.get(first, self.rows[first]))
            for action, row in rows.get(second, self.rows[second]).items():
                own = dict(joined.get(action, {}))
                if own:
                    evidence += (odds := _odds_alike(own, row))
                    if odds < _DOUBT:
                        return None
                for outcome, (times, later) in row.items():
                    before, other = own.get(outcome, (0, later))
                    own[outcome] = before + times, other
                    pairs.append((other, later))
                joined[action] = own
            parents[second], rows[first] = first, joined
        return (evidence, parents, rows) if evidence >= 0 else None


def _odds_alike(first: dict, second: dict) -> float:
    """The log Bayes factor for one distribution behind two rows."""
    one, other = (Counter({key: own[0] for key, own in row.items()}) for row in (first, second))
    both = one + other
    prior = _CONCENTRATION / max(len(both), 2)

    def evidence(counts: Counter) -> float:
        terms = sum(math.lgamma(prior + count) - math.lgamma(prior) for count in counts.values())
        return terms + math.lgamma(_CONCENTRATION) - math.lgamma(_CONCENTRATION + counts.total())

    return evidence(both) - evidence(one) - evidence(other)
