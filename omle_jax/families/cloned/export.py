"""A graph as an ordinary `POMDP`, and its plans as ordinary policies."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.checks import check_memory
from omle_jax.families.cloned.graph import ENDED, Graph
from omle_jax.families.cloned.prefixes import FIRST_LABEL, NOTHING, PAID, SEEN, Edges
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, nearest_reward
from omle_jax.model.task import Task


def as_policy(
    graph: Graph, edges: Edges, spaces: Spaces, probs: Float[np.ndarray, "horizon N A"]
) -> Policy:
    """The controller that follows the graph. Its last node, for the unknown, acts uniformly."""
    horizon, nodes, actions = probs.shape
    check_memory(f"a policy of {nodes:,} nodes", 8.0 * nodes * actions * len(spaces.observations))
    arcs = graph.target != ENDED
    source, target, parts = graph.source[arcs], graph.target[arcs], edges.parts[graph.edge[arcs]]
    # A policy's last column is for "not observed".
    columns = len(spaces.observations) + 1
    seen = (parts[:, SEEN] - FIRST_LABEL) % columns
    successor = np.repeat(_nearest(graph, columns)[:, None, :, None], actions, 1)
    by_arc = successor.reshape(-1, columns)
    by_arc[source, seen] = target
    opening, rewards = successor[:1, 0, :, 0], None
    if edges.rewards is not None and (by_arc[source, seen] != target).any():
        successor = successor.repeat(len(edges.rewards), -1)
        successor.reshape(-1, columns, len(edges.rewards))[source, seen, parts[:, PAID]] = target
        rewards = spaces.rewards or edges.rewards
        successor = successor[..., nearest_reward(np.array(rewards), edges.rewards)[0]]
    probs = np.concatenate([probs, np.full((horizon, 1, actions), 1 / actions)], 1)
    return Policy(
        np.ones(1, float_type()),
        opening,
        probs.astype(float_type()),
        np.broadcast_to(successor, (horizon - 1, *successor.shape)),
        dataclasses.replace(spaces, rewards=rewards),
    )


def as_plain_policy(
    graph: Graph, edges: Edges, spaces: Spaces, actions: Int[np.ndarray, "horizon N"]
) -> Policy:
    """The same with one action at each node, so that its successors need no action axis."""
    policy = as_policy(graph, edges, spaces, np.eye(len(spaces.actions))[actions])
    taken = np.pad(actions[:-1], [(0, 0), (0, 1)])[:, :, None, None, None]
    return replaced(policy, successor=np.take_along_axis(policy.successor, taken, 2))


def _nearest(graph: Graph, columns: int) -> Int[np.ndarray, "N+1 columns"]:
    """Where to go after a step with no arc: to the observation's clone that remembers the same.

    Failing that, to one that agrees in as many of the first memories as any does.
    """
    nodes = len(graph.seen)
    later_first = np.arange(nodes - 1, 0, -1)
    column = (graph.seen[later_first] - FIRST_LABEL) % columns
    nearest, group = np.full((1, columns), nodes, np.int32), np.zeros(nodes + 1, int)
    nearest[0, column] = later_first
    for values in np.vstack([graph.values, graph.values[0]]).T:
        codes, group = np.unique(group * (size := values.max() + 1) + values, return_inverse=True)
        nearest = nearest[codes // size]
        nearest[group[later_first], column] = later_first
    return nearest[group]


def as_model(graph: Graph, edges: Edges, spaces: Spaces, task: Task) -> POMDP:
    """The model whose states each emit one symbol: a node's observation, a reward and an ending.

    An action that was never tried leads to one further state, which pays the least for good.
    """
    (node, seen, paid), arrival = _states(graph, edges)
    actions, count = len(spaces.actions), count_states(graph, edges)
    shape = len(spaces.observations), len(edges.rewards or (0,)), 1 + bool(edges.ended.any())
    check_memory(f"a model of {count:,} states", 16.0 * count * (actions * count + np.prod(shape)))
    by_node = np.zeros((len(graph.seen) * actions, count), float_type())
    np.add.at(by_node, (graph.source, arrival), graph.chance)
    by_node[~by_node.any(1), -1] = 1
    transition = np.tile(np.eye(count, dtype=float_type()), (actions, 1, 1))
    going = np.flatnonzero(node != ENDED)
    transition[:, going] = by_node.reshape(-1, actions, count)[node[going]].swapaxes(0, 1)

    least = NOTHING
    if task.reward is not None:
        least = FIRST_LABEL + int(np.atleast_2d(task.reward).sum(0).argmin())
    columns = seen, paid, node == ENDED
    labels, paid, ended = (
        np.append(c, x)[:count] for c, x in zip(columns, (least, 0, 0), strict=True)
    )
    shown = labels[:, None] - FIRST_LABEL == np.arange(shape[0])
    emission = np.zeros((count, *shape), float_type())
    emission[np.arange(count), :, paid, ended] = np.where(
        labels[:, None] == NOTHING, 1 / shape[0], shown
    )
    model = POMDP(
        by_node[0],
        transition,
        emission.reshape(count, -1),
        task.reward,
        task.horizon,
        task.discount,
        first_unseen=not task.first_seen,
        cost=task.cost,
        state_labels=[*_labels(seen, spaces), "untried"][:count],
        action_labels=spaces.actions,
        observation_labels=spaces.observations,
        reward_values=edges.rewards,
        ends=shape[2] > 1,
    )
    # Its plans may meet what it has not: further labels, and rewards other than the bins' means.
    opened = dataclasses.replace(
        model.spaces, open_observations=spaces.open_observations, open_rewards=bool(edges.rewards)
    )
    return replaced(model, spaces=opened)


def count_states(graph: Graph, edges: Edges) -> int:
    """The number of states of `as_model`."""
    return _states(graph, edges)[0].shape[1] + bool((graph.context[1:] == edges.row[-1] + 1).any())


def _states(graph: Graph, edges: Edges) -> tuple[Int[np.ndarray, "3 S"], Int[np.ndarray, " arcs"]]:
    """Each state's node, observation and reward, and the state that each arc leads to."""
    seen, paid = edges.parts[graph.edge].T[[SEEN, PAID]]
    # The first observation comes with no reward, so it shares the state of some later arrival.
    first, some = graph.source == 0, np.zeros(len(graph.seen) + 1, int)
    some[graph.target[~first]] = paid[~first]
    columns = seen, graph.target + 1, np.where(first, some[graph.target], paid)
    shape = [column.max() + 1 for column in columns]
    codes, arrival = np.unique(np.ravel_multi_index(columns, shape), return_inverse=True)
    seen, node, paid = np.unravel_index(codes, shape)
    return np.stack([node - 1, seen, paid]), arrival


def _labels(seen: Int[np.ndarray, " S"], spaces: Spaces) -> list[str]:
    """An observation's label, or its index if that is long, and a number for each of its clones."""
    texts = [str(label) for label in spaces.observations]
    if max(map(len, texts)) > 24 or len({*texts, "start"}) <= len(texts):
        texts = [f"o{index}" for index in range(len(texts))]
    names = ["start"] * FIRST_LABEL + texts
    clone = np.arange(len(seen)) - np.searchsorted(seen, seen)
    return [f"{names[index]}:{number}" for index, number in zip(seen, clone, strict=True)]
