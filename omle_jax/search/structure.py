"""The search for what to remember: memories are added, revised and dropped by their evidence."""

import math
from collections.abc import Sequence

import numpy as np

from omle_jax.families.cloned.contexts import (
    CONCENTRATION,
    MATTERS,
    Contexts,
    counts_by_value,
    fit,
    log_odds,
    residue,
)
from omle_jax.families.cloned.graph import Graph, unfolded
from omle_jax.families.cloned.memories import Memory, Register, Rule, remembered
from omle_jax.families.cloned.prefixes import ANY, Prefixes
from omle_jax.families.cloned.prior import EVENTS, Rng, drawn_event, drawn_memory, event_of

_DRAWS = 16  # new memories scored in a round; a round's time grows with it
_RULES = 8  # of the rules that promise most, how many are scored exactly
# A graph of N nodes costs this times √N nats. Without it, memories that explain little multiply.
_SIZE_COST = 1.5
MOST_NODES = 2000  # a policy's table has nodes × actions × observations entries


def grown(
    tree: Prefixes, memories: Sequence[Memory], shortlist: Sequence[Memory], rng: Rng
) -> tuple[Contexts, Graph, dict[Memory, float]]:
    """One round of the search: the fit, its graph, and the support for some further memories."""
    best = fit(tree, memories)
    # New episodes can make more nodes reachable.
    while (graph := unfolded(tree.edges, best, MOST_NODES + len(tree.edges.rows))) is None:
        best = fit(tree, best.memories[:-1])
    if best.memories:
        best, graph = _best(tree, best, graph, _revised(tree, best.memories, shortlist, rng))
    drawn = [drawn_memory(tree, rng) for _ in range(_DRAWS)]
    candidates = list(dict.fromkeys([*shortlist, *drawn]))
    gains, support = _scores(tree, best, candidates)
    leader = candidates[gains.argmax()]
    # A memory that explains something may, with a rule or two more, repay its cost.
    if gains.max() > -leader.cost(tree.edges) / 2:
        added = fit(tree, [_improved(tree, best, leader, rng)], best)
        best, graph = _best(tree, best, graph, [added])
    return best, graph, dict(zip(candidates, support.tolist(), strict=True))


def _best(
    tree: Prefixes, best: Contexts, graph: Graph, rivals: Sequence[Contexts]
) -> tuple[Contexts, Graph]:
    """The fit of highest evidence under a prior that favours few nodes, and its graph."""
    for rival in rivals:
        score = best.evidence - _SIZE_COST * math.sqrt(len(graph.seen))
        # The fewest nodes that it can have, which often spares the work of unfolding it.
        adds = len(rival.memories) > len(best.memories)
        least = len(graph.seen if adds else np.unique(graph.seen))
        if (
            rival.memories != best.memories
            and rival.evidence - _SIZE_COST * math.sqrt(least) > score
        ):
            other = unfolded(tree.edges, rival, MOST_NODES)
            if other and rival.evidence - _SIZE_COST * math.sqrt(len(other.seen)) > score:
                best, graph = rival, other
    return best, graph


def _scores(
    tree: Prefixes, base: Contexts, candidates: Sequence[Memory]
) -> tuple[np.ndarray, np.ndarray]:
    """What each candidate would add to the evidence, and its log Bayes factor over all splits."""
    tables, left = [memory.table(tree.edges) for memory in candidates], residue(tree, base)
    values = remembered(tree, tables)[tree.parent]
    odds = log_odds(left, counts_by_value(tree, left, values, sum(map(len, tables))), tables)
    costs = [memory.cost(tree.edges) for memory in candidates]
    support = (np.logaddexp(0, odds) - np.logaddexp(0, MATTERS)).sum(0)
    return odds.clip(0).sum(0) - costs, support


def _revised(
    tree: Prefixes, memories: Sequence[Memory], shortlist: Sequence[Memory], rng: Rng
) -> list[Contexts]:
    """Fits with one of the memories dropped, or changed in the light of the others. Best first."""
    place = int(rng.integers(len(memories)))
    earlier, later = fit(tree, memories[:place]), memories[place + 1 :]
    rest = fit(tree, later, earlier)
    candidates = [memories[place], *shortlist]
    if isinstance(own := memories[place], Register):
        for _ in range(_RULES):
            rule = Rule(drawn_event(tree.edges, rng), int(rng.integers(ANY, own.size)), own.size)
            candidates.append(Register((*own.rules, rule)))
        if len(own.rules) > 1:
            for i in rng.permutation(len(own.rules))[:_RULES]:
                candidates.append(Register(own.rules[:i] + own.rules[i + 1 :]))
    memory = _improved(tree, rest, candidates[_scores(tree, rest, candidates)[0].argmax()], rng)
    fits = [rest, fit(tree, [memory], rest)]
    if later and memory != own:
        fits.append(fit(tree, [memory, *later], earlier))
    return sorted(fits, key=lambda fitted: -fitted.evidence)


def _improved(tree: Prefixes, base: Contexts, memory: Memory, rng: Rng) -> Memory:
    """The memory with further rules, for as long as they raise the evidence."""
    while isinstance(memory, Register):
        rules = _promising(tree, base, memory, rng)
        candidates = [memory, *(Register((*memory.rules, rule)) for rule in rules)]
        if not rules or not (best := _scores(tree, base, candidates)[0].argmax()):
            break
        memory = candidates[best]
    return memory


def _promising(tree: Prefixes, base: Contexts, memory: Register, rng: Rng) -> list[Rule]:
    """The rules that would gain most if each applied once in an episode.

    A backward pass, as in EM, gives the log-likelihood of what follows each prefix for each value
    that the memory might hold there. That prices every rule at once.
    """
    edges, size, left = tree.edges, memory.size, residue(tree, base)
    if not len(left.contexts):
        return []
    table = memory.table(edges)
    values = remembered(tree, [table])
    before, after = values[tree.parent], values[:-1, 0]
    counts = counts_by_value(tree, left, before, size)
    outcomes = np.diff(left.starts, append=len(counts))
    totals = np.add.reduceat(counts, left.starts).repeat(outcomes, 0)
    matters = (log_odds(left, counts, [table]) > 0).repeat(outcomes, 0)
    logs = matters * np.log((counts + left.prior[:, None]) / (totals + CONCENTRATION))
    own, future = np.zeros((2, len(tree.edge) + 1, size))
    own[left.prefixes] = tree.weight[left.prefixes, None] * logs[left.pair]
    cells = (tree.parent[:, None] * size + np.arange(size)) % future.size
    following = np.arange(len(tree.edge))[:, None] * size + table.T[tree.edge]
    for level in reversed(tree.levels):
        ahead = own[level] + future.take(following[level])
        np.add.at(future.ravel(), cells[level].ravel(), ahead.ravel())

    change = future[:-1] - future[np.arange(len(after)), after][:, None]
    cells = (tree.edge[:, None] * size + before) * size + np.arange(size)
    by_edge = np.bincount(cells.ravel(), change.ravel(), table.size * size).reshape(-1, size, size)
    by_edge = np.concatenate([by_edge, by_edge.sum(1, keepdims=True)], 1)
    found, least = [], memory.cost(edges) / len(memory.rules) / 2
    for parts in EVENTS:
        group = edges.grouped(parts)
        gains = np.zeros((group.max() + 1, size + 1, size))
        np.add.at(gains, group, by_edge)
        # The estimate can mislead, so the same rules must not come first every time.
        noisy = gains * rng.uniform(0.5, 1, gains.shape) * (gains > least)
        for cell in np.argsort(-noisy, None)[: min(2, np.count_nonzero(noisy))]:
            index, old, new = map(int, np.unravel_index(cell, gains.shape))
            event = event_of(edges, int((group == index).argmax()), parts)
            found.append((noisy.flat[cell], Rule(event, ANY if old == size else old, new)))
    return [rule for _, rule in sorted(found, reverse=True)[:_RULES]]
