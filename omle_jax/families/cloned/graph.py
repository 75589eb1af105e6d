"""A fit as a graph: its nodes are an observation and the memories' values.

The steps so far determine the node. So a belief is one node, and planning is that of an MDP.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from omle_jax.families.cloned.contexts import CONCENTRATION, Contexts
from omle_jax.families.cloned.memories import Table, remembered
from omle_jax.families.cloned.prefixes import SEEN, START, Edges, Prefixes

# An outcome that only a context's siblings had is left out below this chance. Otherwise every
# combination of memories would be a node, however the episodes rule it out.
_LEAST_CHANCE = 0.02
# A memory on trial may not matter, so a row under it starts from this many steps of the pooled one.
_TIE = 2.0
ENDED = -1


class Graph(NamedTuple):
    """Nodes, of which 0 is the start, and arcs: the outcomes of each action at each node.

    Attributes:
        seen: Each node's observation.
        values: Its memories' values.
        context: The context of each action.
        visits: How often that context was met.
        source: Each arc's node times A, plus its action.
        edge: Its step.
        target: The node that it leads to, or ENDED.
        chance: Its probability.
    """

    seen: Int[np.ndarray, " N"]
    values: Int[np.ndarray, "N memories"]
    context: Int[np.ndarray, "N A"]
    visits: Float[np.ndarray, "N A"]
    source: Int[np.ndarray, " arcs"]
    edge: Int[np.ndarray, " arcs"]
    target: Int[np.ndarray, " arcs"]
    chance: Float[np.ndarray, " arcs"]


def unfolded(edges: Edges, fitted: Contexts, most: int) -> Graph | None:
    """The nodes that can be reached, with equivalent ones merged. None if there are over `most`."""
    chances, first = _chances(fitted), np.searchsorted(edges.row, fitted.row)
    nodes = {(START, *[0] * len(fitted.tables)): 0}
    contexts, arcs, done = [], [], 0
    while done < len(nodes) <= most:
        layer = np.array(list(nodes)[done:])
        context = edges.rows[layer[:, 0]]
        for split, values in zip(fitted.splits, layer.T[1:], strict=True):
            context = split[context, values[:, None]]
        node, action, slot = np.nonzero(chances[context])
        edge = first[context[node, action]] + slot
        after = [table[v[node], edge] for table, v in zip(fitted.tables, layer.T[1:], strict=True)]
        arrivals = np.stack([edges.parts[edge, SEEN], *after])[:, ~edges.ended[edge]]
        target = np.full(len(edge), ENDED)
        keys = zip(*arrivals.tolist(), strict=True)
        target[~edges.ended[edge]] = [nodes.setdefault(key, len(nodes)) for key in keys]
        source = (done + node) * context.shape[1] + action
        arcs.append((source, edge, target, chances[context[node, action], slot]))
        contexts.append(context)
        done += len(layer)
    if len(nodes) > most:
        return None
    table, context = np.array(list(nodes)), np.concatenate(contexts)
    columns = map(np.concatenate, zip(*arcs, strict=True))
    return _merged(
        Graph(table[:, 0], table[:, 1:], context, fitted.counts.sum(1)[context], *columns)
    )


def refined(
    graph: Graph, tree: Prefixes, fitted: Contexts, table: Table
) -> tuple[Graph, Float[np.ndarray, "N A"]]:
    """The graph with one more memory, which may matter anywhere, and the visits by its value."""
    before = remembered(tree, [table])[tree.parent, 0]
    size, (nodes, actions) = len(table), graph.context.shape
    contexts, slots = fitted.counts.shape
    cells = (before * contexts + fitted.of) * slots + tree.edges.slot[tree.edge]
    counts = np.bincount(cells, tree.weight, size * contexts * slots).reshape(size, contexts, slots)
    visits = counts.sum(-1)[:, graph.context].reshape(-1, actions)
    value = np.arange(size)[:, None]
    source = (value * nodes * actions + graph.source).ravel()
    target = np.where(graph.target == ENDED, ENDED, table[:, graph.edge] * nodes + graph.target)
    own = counts[:, graph.context.ravel()[graph.source], tree.edges.slot[graph.edge]]
    chance = (own + _TIE * graph.chance).ravel() / (visits.ravel()[source] + _TIE)
    return Graph(
        np.tile(graph.seen, size),
        np.column_stack([np.tile(graph.values, (size, 1)), value.repeat(nodes)]),
        np.tile(graph.context, (size, 1)),
        np.tile(graph.visits, (size, 1)),
        source,
        np.tile(graph.edge, size),
        target.ravel(),
        chance,
    ), visits


def _chances(fitted: Contexts) -> Float[np.ndarray, "C slots"]:
    """The posterior mean of each context, whose prior follows the one that it was split from."""
    counts, pooled = fitted.counts, fitted.counts[fitted.parent]
    weights = counts + CONCENTRATION * pooled / pooled.sum(1, keepdims=True).clip(1)
    weights *= (counts > 0) | (weights > _LEAST_CHANCE * weights.sum(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True).clip(1e-30)


def _merged(graph: Graph) -> Graph:
    """One node for all that no steps could tell apart, by Moore's partition refinement."""
    nodes, actions = graph.context.shape
    # Sums of random 64-bit numbers stand for sets.
    marks = np.random.default_rng(0).integers(2**63, size=len(graph.edge) + nodes + 1)
    rows = np.column_stack([graph.seen, graph.context])
    kind = np.unique(rows @ np.resize(marks, actions + 1), return_inverse=True)[1]
    by_edge = np.random.default_rng(1).integers(2**63, size=graph.edge.max() + 1)[graph.edge]
    kinds = 0
    while kinds <= kind.max():
        kinds, signature = kind.max() + 1, marks[kind]
        np.add.at(
            signature,
            graph.source // actions,
            by_edge * marks[np.append(kind, nodes)[graph.target]],
        )
        kind = np.unique(signature, return_inverse=True)[1]
    first = np.unique(kind, return_index=True)[1]
    kept = np.sort(first)
    number = np.append(np.searchsorted(kept, first[kind]), ENDED)
    node, action = np.divmod(graph.source, actions)
    arcs = first[kind[node]] == node
    by_node = [column[kept] for column in graph[:4]]
    by_arc = [
        (number[node] * actions + action)[arcs],
        graph.edge[arcs],
        number[graph.target[arcs]],
        graph.chance[arcs],
    ]
    return Graph(*by_node, *by_arc)
