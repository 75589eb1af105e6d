"""The lower bound: controller nodes, their α-vectors, the backup that makes more, and the `Policy`
that they become."""

from typing import Any

import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces
from omle_jax.planning.numerics import best_match, blocks
from omle_jax.planning.problem import IMPOSSIBLE, Step

# From this many products per belief, nodes are chosen in float32. Their values stay exact.
SINGLE_PRECISION_FROM = 8192


class Nodes:
    """Controller nodes by their values, and the point-based backup that builds nodes on them.

    A node is a row of links, `[action, *successors]`, with a successor for each symbol and a last
    one for nothing seen.

    Attributes:
        vectors: `[N, S]`, each node's value by state: its α-vector.
    """

    _defaults: np.ndarray | None

    def __init__(self, vectors: np.ndarray) -> None:
        self._use(vectors)

    def best(self, beliefs: np.ndarray, states: Any = slice(None)) -> np.ndarray:
        """The best node at each belief over `states`, as an index into `vectors`."""
        return best_match(beliefs, self._scores[states, : len(self.vectors)].T)

    def value(
        self, beliefs: np.ndarray, states: Any = slice(None), nodes: np.ndarray | None = None
    ) -> np.ndarray:
        """The value at each belief of its node, by default the best."""
        nodes = self.best(beliefs, states) if nodes is None else nodes
        if isinstance(states, slice):
            return np.einsum("bs,bs->b", beliefs, self.vectors[nodes])
        used, nodes = np.unique(nodes, return_inverse=True)
        return np.einsum("bs,bs->b", beliefs, self.vectors[used].take(states, 1)[nodes])

    def best_backups(
        self, step: Step, beliefs: np.ndarray, taken: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best node one step earlier at each belief, among the actions `taken`, and its value.

        Successors index `vectors`. They are -1 for a symbol that the belief rules out.
        """
        links = np.full((len(beliefs), step.seen + 2), -1, np.int32)
        values = np.empty(len(beliefs))
        for rows, out in step.outcomes(beliefs, taken):
            nodes = self.best(out.beliefs, out.states)
            ahead = self.value(out.beliefs, out.states, nodes)
            by_action = step.action_values(beliefs[rows], out, ahead)
            if taken is not None:
                by_action[~taken[rows]] = -np.inf
            actions = by_action.argmax(1)
            links[rows, 0], values[rows] = actions, by_action.max(1)
            kept = out.action == actions[out.parent]
            links[rows[out.parent[kept]], 1 + out.seen[kept]] = nodes[kept]
        return links, values

    def distinct_nodes(
        self, step: Step, beliefs: np.ndarray, links: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the `best_backups`: the distinct rows, their full links and their α-vectors."""
        rows = links.view(np.dtype((np.void, links.strides[0])))
        distinct = np.unique(rows, return_index=True)[1]
        links = self.completed(step, beliefs[distinct], links[distinct])
        vectors = [
            step.back_up(links[rows, 0], self.vectors[links[rows, 1:-1]])
            for rows in step.blocks(len(links))
        ]
        return distinct, links, np.concatenate(vectors)

    def completed(self, step: Step, beliefs: np.ndarray, links: np.ndarray) -> np.ndarray:
        """Fill in the successors for symbols that are ruled out, and for nothing seen.

        A surprise is read as if the belief had been uniform. A symbol that no state can give is
        read as nothing seen.
        """
        actions = links[:, 0]
        for rows in step.blocks(len(links)):
            arrivals = step.arrivals(beliefs[rows])
            links[rows, -1] = self.best(arrivals[np.arange(len(arrivals)), actions[rows]])
        if links.min() >= 0:
            return links
        if self._defaults is None:
            self._defaults = np.full((step.actions, links.shape[1]), -1, np.int32)
            out = step.uniform_outcomes
            self._defaults[out.action, 1 + out.seen] = self.best(out.beliefs, out.states)
        links = np.where(links < 0, self._defaults[actions], links)
        return np.where(links < 0, links[:, -1:], links)

    def _use(self, vectors: np.ndarray) -> None:
        self.vectors = self._store = vectors
        self._scores, self._centre = vectors.T, None
        self._defaults = None
        if vectors.size >= SINGLE_PRECISION_FROM:
            # A shift changes no ranking, and leaves float32's digits to the differences.
            self._centre = vectors.max(0)
            self._scores = np.ascontiguousarray((vectors - self._centre).T, np.float32)

    def _extend(self, vectors: np.ndarray) -> None:
        """Add nodes at the end. Room is doubled when it runs out, so most calls copy nothing."""
        count, total = len(self.vectors), len(self.vectors) + len(vectors)
        if total > len(self._store) or self._centre is None:
            self._use(np.concatenate([self.vectors, vectors] * (1 + (self._centre is not None))))
        else:
            self._store[count:total] = vectors
            self._scores[:, count:total] = (vectors - self._centre).T
        self.vectors = self._store[:total]


def blind_links(step: Step) -> np.ndarray:
    """A node for each action, which repeats it whatever is seen."""
    return np.repeat(np.arange(step.actions, dtype=np.int32)[:, None], step.seen + 2, 1)


def dominators(vectors: np.ndarray, witnesses: np.ndarray, slack: float) -> np.ndarray:
    """For each vector, one that is kept and is within `slack` of it or better in every state."""
    order = np.argsort(-vectors.sum(1), kind="stable")
    vectors, witnesses, found = vectors[order], witnesses[order], np.arange(len(order))
    own = np.einsum("ns,ns->n", vectors, witnesses)
    for rows in blocks(len(order), len(order)):
        # Only a vector that is as good at the witness can be as good everywhere.
        rivals = witnesses[rows] @ vectors[: rows.stop].T >= own[rows, None] - slack
        for node in rows.start + np.flatnonzero(np.tril(rivals, rows.start - 1).any(1)):
            others = np.flatnonzero(rivals[node - rows.start, :node])
            others = others[found[others] == others]
            better = (vectors[others] >= vectors[node] - slack).all(1)
            if better.any():
                found[node] = others[better.argmax()]
    return order[found][np.argsort(order)]


def opening_nodes(first: Nodes, opening: np.ndarray) -> np.ndarray:
    """The best live node after each first observation, and last for nothing seen."""
    prior = opening.sum(0, keepdims=True)
    chance = opening.sum(1, keepdims=True)
    beliefs = np.where(chance > IMPOSSIBLE, opening / np.maximum(chance, IMPOSSIBLE), prior)
    return first.best(np.concatenate([beliefs, prior]))


class Layer(Nodes):
    """One step's nodes, in a plan with a horizon.

    `links` keeps every node made, since earlier steps may point to it. Only those that are best at
    some belief, their witness, are live and can be chosen.

    Attributes:
        ids: `[N]`, the live nodes' rows in `links`.
    """

    def __init__(self, step: Step, ahead: "Layer | None") -> None:
        """The nodes that repeat one action to the end."""
        self.ids = np.arange(step.actions)
        self.links = blind_links(step)
        self._witnesses = np.empty((0, step.states))
        if ahead is None:
            self._use(step.reward)
        else:
            self._use(step.back_up(self.ids, np.repeat(ahead.vectors[:, None], step.seen, 1)))

    def action(self, beliefs: np.ndarray) -> np.ndarray:
        """The best node's action at each belief."""
        return self.links[self.ids[self.best(beliefs)], 0]

    def improve(self, step: Step, beliefs: np.ndarray, ahead: "Layer") -> None:
        """Take in the best node for each of `beliefs`, and retire those outdone."""
        _, links, made = ahead.distinct_nodes(step, beliefs, ahead.best_backups(step, beliefs)[0])
        links[:, 1:] = ahead.ids[links[:, 1:]]

        # New nodes stand first and so win ties: they have seen more of the later steps' nodes.
        both = Nodes(np.concatenate([made, self.vectors]))
        witnesses = np.concatenate([beliefs, self._witnesses])
        live, first = np.unique(both.best(witnesses), return_index=True)
        new, old = live[live < len(links)], live[live >= len(links)] - len(links)
        self.ids = np.append(len(self.links) + np.arange(len(new)), self.ids[old])
        self.links = np.concatenate([self.links, links[new]])
        self._witnesses = witnesses[first]
        self._use(both.vectors[live])


def layered_policy(layers: list[np.ndarray], start: np.ndarray, spaces: Spaces) -> Policy:
    """The nodes that can be reached from the rows `start` of the first step's links."""
    reached, opening = np.unique(start, return_inverse=True)
    kept = []
    for layer in layers:
        links = layer[reached]
        reached, renumbered = np.unique(links[:, 1:], return_inverse=True)
        links[:, 1:] = renumbered.reshape(len(links), -1)
        kept.append(links)
    return linked_policy(kept, len(kept) - 1, opening, spaces)


def linked_policy(
    layers: list[np.ndarray], moves: int, opening: np.ndarray, spaces: Spaces
) -> Policy:
    """Layers of links, of which the first `moves` have successors. With cycles, that is all."""
    observations, rewards, _ = spaces.symbol_shape
    nodes = max(map(len, layers))
    action_probs = np.zeros((len(layers), nodes, len(spaces.actions)), float_type())
    successor = np.zeros((moves, nodes, 1, observations + 1, rewards), np.int32)
    for probs, links in zip(action_probs, layers, strict=True):
        # The rows that pad a narrow layer repeat its nodes' actions, so each is a distribution.
        probs[np.arange(nodes), np.resize(links[:, 0], nodes)] = 1
    for table, links in zip(successor, layers, strict=False):
        table[: len(links), 0, :-1] = links[:, 1:-1].reshape(-1, observations, rewards)
        table[: len(links), 0, -1] = links[:, -1:]
    if len(opening) != observations + 1:
        opening = np.full(observations + 1, opening[0])
    return Policy(
        np.ones(1, float_type()), opening[None].astype(np.int32), action_probs, successor, spaces
    )
