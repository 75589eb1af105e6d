"""From the planner's rows of links, `[action, *successors]`, to a `Policy`."""

import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces


def layered_policy(layers: list[np.ndarray], start: np.ndarray, spaces: Spaces) -> Policy:
    """The nodes that can be reached from the rows `start` of the first step's links."""
    reached, opening = np.unique(start, return_inverse=True)
    kept = []
    for layer in layers:
        links = layer[reached]
        reached, renumbered = np.unique(links[:, 1:], return_inverse=True)
        links[:, 1:] = renumbered.reshape(len(links), -1)
        kept.append(links)
    return _policy(kept, len(kept) - 1, opening, spaces)


def cyclic_policy(links: np.ndarray, start: np.ndarray, spaces: Spaces) -> Policy:
    """Nodes whose successors are among themselves."""
    return _policy([links], 1, start, spaces)


def _policy(layers: list[np.ndarray], moves: int, opening: np.ndarray, spaces: Spaces) -> Policy:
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
