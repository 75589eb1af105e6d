"""The prior over memories, from which the search and the trials draw."""

import numpy as np

from omle_jax.families.cloned.memories import Distance, Memory, Recall, Register, Rule, Streak
from omle_jax.families.cloned.prefixes import ACTION, ANY, HERE, MOVED, PAID, SEEN, Edges, Prefixes

Rng = np.random.Generator

# The parts of a step that an event may name.
EVENTS = (SEEN,), (HERE, ACTION), (HERE, ACTION, SEEN), (ACTION,), (PAID,), (HERE,), (ACTION, SEEN)
_RECALLS = (ACTION,), (PAID,), (HERE,), (HERE, ACTION), (ACTION, PAID)
_MOST_RECALLED = 300  # values; a memory's table has values × edges entries
# Flags get half, since there are far more of them to try. The search builds on any of these.
_PRIOR = {
    "flag": 0.52, "sequence": 0.11, "count": 0.07, "brief flag": 0.07,
    "streak": 0.09, "distance": 0.07, "recall": 0.07,
}  # fmt: skip


def drawn_memory(tree: Prefixes, rng: Rng) -> Memory:
    """A memory from the prior."""
    edges, longest, actions = tree.edges, len(tree.levels) - 1, tree.edges.rows.shape[1]
    event = drawn_event(edges, rng)
    match rng.choice(list(_PRIOR), p=list(_PRIOR.values())):
        case "sequence":
            return Register((Rule(event, 0, 1), Rule(drawn_event(edges, rng), 1, 2)))
        case "count":
            return Register(tuple(Rule(event, i, i + 1) for i in range(rng.integers(2, 5))))
        case "brief flag":  # cleared by the next step, or by the next that changes the observation
            clears = (ANY,) * MOVED + (int(rng.choice([ANY, 1])),)
            return Register((Rule(clears, ANY, 0), Rule(event, ANY, 1)))
        case "streak":
            return Streak(int(rng.integers(actions)), longest)
        case "distance" if actions > 1:
            forth, back = sorted(rng.choice(actions, 2, replace=False).tolist())
            return Distance(forth, back, longest)
        case "recall":
            parts = _RECALLS[rng.integers(len(_RECALLS))]
            if edges.grouped(parts).max() < _MOST_RECALLED:
                return Recall(parts, bool(rng.integers(2)))
    return Register((Rule(event, ANY, 1),))


def drawn_event(edges: Edges, rng: Rng) -> tuple[int, ...]:
    """Mostly an observation, or an action taken on one."""
    parts = EVENTS[rng.integers(2 if rng.random() < 0.8 else len(EVENTS))]
    edge = rng.integers(len(edges.row))
    # What chance decided is the likeliest thing to be worth remembering.
    telling = np.flatnonzero((np.bincount(edges.row)[edges.row] > 1) & ~edges.ended)
    if SEEN in parts and len(telling) and rng.random() < 0.7:
        edge = telling[rng.integers(len(telling))]
    return event_of(edges, int(edge), parts)


def event_of(edges: Edges, edge: int, parts: tuple[int, ...]) -> tuple[int, ...]:
    """The event that names these parts of an edge."""
    return tuple(v if part in parts else ANY for part, v in enumerate(edges.parts[edge].tolist()))
