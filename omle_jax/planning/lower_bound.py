"""The lower bound: controller nodes with their exact values, and the policy that they make."""

import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces
from omle_jax.planning.steps import IMPOSSIBLE, Branches, Step, best_match

# From this many products per belief, nodes are chosen in float32. Their values stay exact.
SINGLE_PRECISION_FROM = 8192


class Nodes:
    """One step's controller nodes.

    A node is an action and a successor for each sight, the last for nothing seen. `links` keeps
    every node made, a row `[action, *successors]` each, since earlier steps may point to it. Only
    those that are best at some belief, their witness, are live and can be chosen.

    Attributes:
        vectors: `[N, S]`, the live nodes' exact values by state.
        ids: `[N]`, their rows in `links`.
    """

    def __init__(self, step: Step, ahead: "Nodes | None") -> None:
        """The nodes that repeat one action to the end."""
        self.ids = np.arange(step.actions)
        self.links = np.repeat(self.ids[:, None], step.seen + 2, 1).astype(np.int32)
        self._witnesses = np.empty((0, step.states))
        if ahead is None:
            self._use(step.reward)
        else:
            self._use(step.back_up(self.ids, np.repeat(ahead.vectors[:, None], step.seen, 1)))

    def best(self, beliefs: np.ndarray) -> np.ndarray:
        """The best live node at each belief, as an index into `vectors`."""
        return best_match(beliefs, self._scores)

    def value(self, beliefs: np.ndarray, nodes: np.ndarray | None = None) -> np.ndarray:
        """The value at each belief of its node, by default the best."""
        nodes = self.best(beliefs) if nodes is None else nodes
        return np.einsum("bs,bs->b", beliefs, self.vectors[nodes])

    def action(self, beliefs: np.ndarray) -> np.ndarray:
        """The best node's action at each belief."""
        return self.links[self.ids[self.best(beliefs)], 0]

    def choose(self, step: Step, beliefs: np.ndarray, out: Branches) -> np.ndarray:
        """The best node of the step before at each belief, as `[action, *successors]`.

        Successors index `vectors`. They are -1 for a sight that the belief rules out.
        """
        nodes = self.best(out.beliefs)
        actions = step.action_values(beliefs, out, self.value(out.beliefs, nodes)).argmax(1)
        links = np.full((len(beliefs), step.seen + 2), -1, np.int32)
        links[:, 0] = actions
        taken = out.action == actions[out.parent]
        links[out.parent[taken], 1 + out.seen[taken]] = nodes[taken]
        return links

    def add(self, step: Step, beliefs: np.ndarray, links: np.ndarray, ahead: "Nodes") -> None:
        """Take in the nodes that `ahead.choose` gave for `beliefs`, and retire those outdone."""
        rows = links.view(np.dtype((np.void, links.strides[0])))
        distinct = np.unique(rows, return_index=True)[1]
        links = ahead._completed(step, beliefs[distinct], links[distinct])
        made = [
            step.back_up(links[rows, 0], ahead.vectors[links[rows, 1:-1]])
            for rows in step.blocks(len(links))
        ]
        links[:, 1:] = ahead.ids[links[:, 1:]]

        # New nodes stand first and so win ties: they have seen more of the later steps' nodes.
        self._use(np.concatenate([*made, self.vectors]))
        witnesses = np.concatenate([beliefs, self._witnesses])
        live, first = np.unique(self.best(witnesses), return_index=True)
        new, old = live[live < len(links)], live[live >= len(links)] - len(links)
        self.ids = np.append(len(self.links) + np.arange(len(new)), self.ids[old])
        self.links = np.concatenate([self.links, links[new]])
        self._witnesses = witnesses[first]
        self._use(self.vectors[live])

    def _completed(self, step: Step, beliefs: np.ndarray, links: np.ndarray) -> np.ndarray:
        """Fill in the successors for sights that are ruled out, and for nothing seen.

        A surprise is read as if the belief had been uniform. A sight that no state can give is
        read as nothing seen.
        """
        actions = links[:, 0]
        links[:, -1] = self.best(step.arrivals(beliefs)[np.arange(len(links)), actions])
        if links.min() >= 0:
            return links
        surprised = np.full((step.actions, links.shape[1]), -1, np.int32)
        out = step.surprises
        surprised[out.action, 1 + out.seen] = self.best(out.beliefs)
        links = np.where(links < 0, surprised[actions], links)
        return np.where(links < 0, links[:, -1:], links)

    def _use(self, vectors: np.ndarray) -> None:
        self.vectors = self._scores = vectors
        if vectors.size >= SINGLE_PRECISION_FROM:
            # A shift and a scale change no ranking, and leave float32's digits to the differences.
            centred = vectors - vectors.max(0)
            self._scores = (centred / max(-centred.min(), IMPOSSIBLE)).astype(np.float32)


def opening_nodes(first: Nodes, opening: np.ndarray) -> np.ndarray:
    """The best live node after each first observation, and last for nothing seen."""
    prior = opening.sum(0, keepdims=True)
    chance = opening.sum(1, keepdims=True)
    beliefs = np.where(chance > IMPOSSIBLE, opening / np.maximum(chance, IMPOSSIBLE), prior)
    return first.best(np.concatenate([beliefs, prior]))


def as_policy(layers: list[Nodes], start: np.ndarray, spaces: Spaces) -> Policy:
    """The nodes that can be reached from the rows `start` of the first layer's links."""
    observations, rewards, _ = spaces.symbol_shape
    reached, opening = np.unique(start, return_inverse=True)
    actions, successors = [], []
    for layer in layers:
        links = layer.links[reached]
        reached, renumbered = np.unique(links[:, 1:], return_inverse=True)
        actions.append(links[:, 0])
        successors.append(renumbered.reshape(len(links), -1))

    nodes = max(map(len, actions))
    action_probs = np.zeros((len(layers), nodes, len(spaces.actions)), float_type())
    successor = np.zeros((len(layers) - 1, nodes, 1, observations + 1, rewards), np.int32)
    for index, taken in enumerate(actions):
        # The rows that pad a narrow layer repeat its nodes' actions, so each is a distribution.
        action_probs[index, np.arange(nodes), np.resize(taken, nodes)] = 1
    for table, links in zip(successor, successors, strict=False):
        table[: len(links), 0, :-1] = links[:, :-1].reshape(-1, observations, rewards)
        table[: len(links), 0, -1] = links[:, -1:]
    if len(opening) != observations + 1:
        opening = np.full(observations + 1, opening[0])
    return Policy(
        np.ones(1, float_type()), opening[None].astype(np.int32), action_probs, successor, spaces
    )
