"""A policy's first steps as a small graph of its reachable nodes, and the words for it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from omle_jax.base.arrays import at_step
from omle_jax.model.core import binned, emitting, opening_emission, stacked, step_emission
from omle_jax.model.policy import Policy, in_spaces
from omle_jax.model.pomdp import POMDP
from omle_jax.plots.canvas import named, text_of

# An event less likely than this, at the node where it would happen, is not drawn.
RARE = 1e-3
# The most actions in a box, or events on an arrow, that are named.
_MOST_NAMED = 3

# (action, observation, reward) as indices. At the start it is (controller, observation, 0), and
# observation -1 means that nothing is seen.
Event = tuple[int, int, int]
Exits = dict[Event, int]


class Box(NamedTuple):
    """A node as drawn: its distribution over actions, and the next layer's box for each event."""

    action_probs: tuple[float, ...]
    exits: Exits


def explore(
    policy: Policy, model: POMDP | None, steps: int, widest: float = np.inf
) -> tuple[Policy, list[dict[int, Exits]]]:
    """The policy in the model's spaces, and the exits of its start and its reachable nodes.

    It stops after a step with more than `widest` nodes.
    """
    seen, paid, _ = policy.spaces.symbol_shape
    # Without a model, everything can follow every action, as in a world of one state.
    moves = np.ones((1, len(policy.spaces.actions), 1, 1))
    emitted, opening = np.ones((1, 1, 1, 1, seen, paid)), np.ones((seen, 1))
    first_seen = bool((policy.opening[:, :-1] != policy.opening[:, :1]).any())
    if model is not None:
        reads = policy.spaces.rewards is not None
        model = emitting(binned(model, policy.spaces), policy.spaces.rewards)
        policy = in_spaces(policy, model.spaces)
        moves, emitted = stacked(model.transition, 3), step_emission(model)[..., 0]
        emitted = emitted if reads else emitted.sum(-1, keepdims=True)
        first, first_seen = opening_emission(model), model.first_seen
        opening = np.asarray(model.initial) * (np.ones((1, 1)) if first is None else first.T)
    elif not first_seen:
        opening = opening[:1]

    # `mass[node]` is the chance of being there in each state.
    mass: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(moves.shape[-1]))
    start: Exits = {}
    for controller in np.flatnonzero(policy.weights).tolist():
        for row in _likely(opening.sum(1))[:, 0].tolist():
            event = (controller, row if first_seen else -1, 0)
            start[event] = int(policy.opening[event[:2]])
            mass[start[event]] += policy.weights[controller] * opening[row]
    layers = [{0: start}]
    for step in range(steps):
        here, mass = mass, defaultdict(lambda: np.zeros(moves.shape[-1]))
        layers.append({node: {} for node in here})
        if len(here) > widest:
            break
        for node, belief in here.items() if step < steps - 1 else ():
            for action in np.flatnonzero(policy.action_probs[step, node]).tolist():
                flow = belief[:, None] / belief.sum() * at_step(moves, step)[action]
                table = at_step(at_step(emitted, step), action)
                flow = flow.sum(0, keepdims=True) if len(table) == 1 else flow
                after = np.einsum("st,stor->ort", flow, table)
                share = belief.sum() * policy.action_probs[step, node, action]
                successor = at_step(policy.successor[step, node], action)
                for o, r in _likely(after.sum(-1)).tolist():
                    layers[-1][node][action, o, r] = int(successor[o, r])
                    mass[int(successor[o, r])] += share * after[o, r]
    return policy, [layer for layer in layers if layer]


def merged(policy: Policy, layers: list[dict[int, Exits]]) -> list[list[Box]]:
    """The start and each step's boxes. Nodes share one if they act alike within these layers."""
    boxes: list[list[Box]] = []
    box_of: dict[int, int] = {}
    for step, layer in reversed(list(enumerate(layers, -1))):
        distinct: dict[tuple, int] = {}
        ahead, box_of = box_of, {}
        for node, exits in layer.items():
            probs = tuple(policy.action_probs[step, node].tolist()) if step >= 0 else ()
            leads = tuple((event, ahead[to]) for event, to in exits.items() if ahead)
            box_of[node] = distinct.setdefault((probs, leads), len(distinct))
        boxes.insert(0, [Box(probs, dict(leads)) for probs, leads in distinct])
    return boxes


def folded(policy: Policy, model: POMDP | None, most: int) -> tuple[Policy, list[Box]] | None:
    """The start and the nodes of an unrolled policy with cycles, unless over `most` are reached."""
    policy, (start, *layers) = explore(policy, model, policy.horizon, most)
    exits: dict[int, Exits] = defaultdict(dict)
    for layer in layers:
        for node, found in layer.items():
            exits[node].update(found)
    if len(exits) > most:
        return None
    # Depth first, so that a node's neighbours in the ring are mostly those that it leads to.
    order, waiting = [], list(start[0].values())[::-1]
    while waiting:
        if (node := waiting.pop()) not in order:
            order.append(node)
            waiting += list(exits[node].values())[::-1]

    def box(probs: list[float], leads: Exits) -> Box:
        return Box(tuple(probs), {event: 1 + order.index(to) for event, to in leads.items()})

    nodes = [box(policy.action_probs[0, node].tolist(), exits[node]) for node in order]
    return policy, [box([], start[0]), *nodes]


def _likely(chances: np.ndarray) -> np.ndarray:
    return np.argwhere(chances > RARE * chances.max())


def box_text(policy: Policy, box: Box) -> str:
    probs = np.array(box.action_probs)
    if not len(probs):
        return "start"
    order = np.argsort(-probs, kind="stable")[: np.count_nonzero(probs)]
    names = [named("action", policy.spaces.actions[action]) for action in order]
    if len(names) == 1:
        return names[0]
    if np.ptp(probs) == 0:
        return "any action"
    return _listed([f"{name}: {p:.0%}" for name, p in zip(names, probs[order], strict=True)], "\n")


def arrow_texts(policy: Policy, box: Box) -> dict[int, str]:
    """For each box that this one leads to, the words for the events that lead there."""
    events: dict[int, list[Event]] = defaultdict(list)
    for event, target in box.exits.items():
        events[target].append(event)
    if len(events) <= 1:
        return dict.fromkeys(events, "")
    # Name only the parts of an event that the choice of arrow depends on.
    parts = [0, 1, 2]
    for part in (0, 2, 1):
        rest = [other for other in parts if other != part]
        keys = {(tuple(event[n] for n in rest), target) for event, target in box.exits.items()}
        parts = rest if len(keys) == len({key for key, _ in keys}) else parts
    spaces = policy.spaces
    if not box.action_probs and 0 in parts:
        return {target: _drawn_text(policy, own) for target, own in events.items()}
    words = (
        lambda a: f"after {named('action', spaces.actions[a])}:",
        lambda o: text_of(spaces.observations[o]),
        lambda r: f"{(spaces.rewards or ())[r]:+g}",
    )
    lists = {
        target: list(dict.fromkeys(" ".join(words[n](event[n]) for n in parts) for event in own))
        for target, own in events.items()
    }
    commonest = max(lists, key=lambda target: len(lists[target]))
    if len(lists[commonest]) >= _MOST_NAMED and "\n" in _listed(lists[commonest]):
        lists[commonest] = ["otherwise"]
    return {target: _listed(texts) for target, texts in lists.items()}


def _drawn_text(policy: Policy, events: list[Event]) -> str:
    """Words for an arrow from the start of a mixture: first observations, each with its chance."""
    chances: dict[int, float] = defaultdict(float)
    for controller, seen, _ in events:
        chances[seen] += float(policy.weights[controller])
    names = [*(f"{text_of(label)}: " for label in policy.spaces.observations), ""]
    return _listed([f"{names[seen]}{chance:.0%}" for seen, chance in chances.items()])


def _listed(texts: list[str], between: str = ", ") -> str:
    if len(between.join(texts)) <= 20:
        return between.join(texts)
    if len(texts) > _MOST_NAMED:
        texts = [*texts[: _MOST_NAMED - 1], f"and {len(texts) - _MOST_NAMED + 1} more"]
    return "\n".join(texts)
