"""Which memories each row's outcome depends on, and the evidence for that.

A context is a set of situations that share one distribution of outcomes. At first each row is one.
Each memory in turn then splits, by its value, the contexts whose counts say that it matters. So a
memory pays only for the rows that it changes, and all others keep pooling their data.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from omle_jax.families.cloned.memories import Memory, Table, remembered
from omle_jax.families.cloned.prefixes import PAID, SEEN, Prefixes

# A context's Dirichlet prior is worth this many steps. Below 1, it expects few outcomes in each.
CONCENTRATION = 0.5
# The prior log odds that a memory matters to a given context: most rows need no memory.
MATTERS = math.log(1 / 9)


class Contexts(NamedTuple):
    """A fit of the episodes with some memories.

    Attributes:
        tables: The memories' tables.
        splits: For each memory, the context that follows from a context and the memory's value.
        of: The context of each prefix's last step.
        counts: By context and slot. A context that was split keeps its counts.
        parent: The context that each was split from; a row's is itself.
        row: Each context's row.
        evidence: The log Bayes factor against no memory, less the memories' costs.
    """

    memories: tuple[Memory, ...]
    tables: tuple[Table, ...]
    splits: tuple[Int[np.ndarray, "_ values"], ...]
    of: Int[np.ndarray, " P"]
    counts: Float[np.ndarray, "C slots"]
    parent: Int[np.ndarray, " C"]
    row: Int[np.ndarray, " C"]
    evidence: float


class Residue(NamedTuple):
    """The steps that a fit leaves unexplained: those of contexts with several outcomes.

    Attributes:
        prefixes: The prefixes that end in such a step.
        pair: The (context, outcome) pair of each. Pairs are sorted by context.
        contexts: Those contexts.
        starts: Where each one's pairs begin.
        counts: Of each pair.
        prior: Each pair's Dirichlet parameter, in proportion to its count.
    """

    prefixes: Int[np.ndarray, " U"]
    pair: Int[np.ndarray, " U"]
    contexts: Int[np.ndarray, " noisy"]
    starts: Int[np.ndarray, " noisy"]
    counts: Float[np.ndarray, " pairs"]
    prior: Float[np.ndarray, " pairs"]


def fit(tree: Prefixes, memories: Sequence[Memory], base: Contexts | None = None) -> Contexts:
    """The contexts that `memories` make, in this order, after those of `base`."""
    if base is None:
        rows = np.arange(tree.edges.row[-1] + 2)  # the last stands for all that were never tried
        of = tree.edges.row[tree.edge]
        base = Contexts((), (), (), of, _counts(tree, of, len(rows)), rows, rows, 0.0)
    tables = [memory.table(tree.edges) for memory in memories]
    for memory, table in zip(memories, tables, strict=True):
        values, left = remembered(tree, [table])[tree.parent], residue(tree, base)
        odds = log_odds(left, counts_by_value(tree, left, values, len(table)), [table])[:, 0]
        chosen, known = left.contexts[odds > 0], len(base.counts)
        split = np.repeat(np.arange(known)[:, None], len(table), 1)
        split[chosen] = known + np.arange(len(chosen) * len(table)).reshape(-1, len(table))
        of, parent = split[base.of, values[:, 0]], chosen.repeat(len(table))
        base = Contexts(
            (*base.memories, memory),
            (*base.tables, table),
            (*base.splits, split),
            of,
            np.concatenate([base.counts, _counts(tree, of, known + len(parent))[known:]]),
            np.concatenate([base.parent, parent]),
            np.concatenate([base.row, base.row[parent]]),
            base.evidence + odds.clip(0).sum() - memory.cost(tree.edges),
        )
    return base


def log_evidence(tree: Prefixes, fitted: Contexts) -> float:
    """The log marginal likelihood, with one count spread over each row's possible outcomes."""
    edges = tree.edges
    outcomes = len(np.unique(2 * edges.grouped((SEEN, PAID)) + edges.ended))
    rows = fitted.counts[: edges.row[-1] + 1]
    memoryless = log_rising(1 / outcomes, rows[rows > 0]).sum() - log_rising(1, rows.sum(1)).sum()
    return float(memoryless + fitted.evidence)


def log_likelihood(tree: Prefixes, fitted: Contexts) -> float:
    """Of the episodes, under each context's own frequencies."""
    left = residue(tree, fitted)
    return float(left.counts @ np.log(left.prior / CONCENTRATION))


def residue(tree: Prefixes, fitted: Contexts) -> Residue:
    """What a further memory could explain."""
    met = fitted.counts > 0
    met[fitted.parent[tree.edges.row[-1] + 2 :]] = False
    outcomes = met.sum(1)
    contexts = np.flatnonzero(outcomes > 1)
    prefixes = np.flatnonzero(outcomes[fitted.of] > 1)
    pairs = np.flatnonzero(met & (outcomes > 1)[:, None])
    number = np.empty(met.size, int)
    number[pairs] = np.arange(len(pairs))
    pair = number[fitted.of[prefixes] * met.shape[1] + tree.edges.slot[tree.edge[prefixes]]]
    counts, starts = fitted.counts.ravel()[pairs], outcomes[contexts].cumsum() - outcomes[contexts]
    prior = CONCENTRATION * counts / fitted.counts[contexts].sum(1).repeat(outcomes[contexts])
    return Residue(prefixes, pair, contexts, starts, counts, prior)


def counts_by_value(
    tree: Prefixes, left: Residue, values: Int[np.ndarray, "P memories"], size: int
) -> Float[np.ndarray, "pairs size"]:
    """The residue's counts by the values that memories hold before each step."""
    cells = left.pair[:, None] * size + values[left.prefixes]
    weights = tree.weight[left.prefixes].repeat(values.shape[1])
    return np.bincount(cells.ravel(), weights, len(left.counts) * size).reshape(-1, size)


def log_odds(
    left: Residue, counts: Float[np.ndarray, "pairs size"], tables: Sequence[Table]
) -> Float[np.ndarray, "noisy memories"]:
    """The posterior log odds that each memory matters to each of the residue's contexts."""
    if not len(left.contexts):
        return np.zeros((0, len(tables)))
    counts = np.column_stack([left.counts, counts])
    by_value = np.add.reduceat(log_rising(left.prior[:, None], counts), left.starts)
    by_value -= log_rising(CONCENTRATION, np.add.reduceat(counts, left.starts))
    scores = np.add.reduceat(by_value, np.cumsum([0, 1, *map(len, tables[:-1])]), 1)
    return MATTERS + scores[:, 1:] - scores[:, :1]


def log_rising(prior: Float[np.ndarray, "..."] | float, counts: np.ndarray) -> np.ndarray:
    """log Γ(prior + counts) - log Γ(prior): the terms of a Dirichlet marginal likelihood."""
    from scipy.special import gammaln

    return gammaln(prior + counts) - gammaln(prior)


def _counts(tree: Prefixes, of: Int[np.ndarray, " P"], contexts: int) -> np.ndarray:
    slots = tree.edges.slot.max() + 1
    cells = of * slots + tree.edges.slot[tree.edge]
    return np.bincount(cells, tree.weight, contexts * slots).reshape(contexts, slots)
