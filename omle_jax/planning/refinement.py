"""Where the belief graph needs more points: where its mixtures promise more than beliefs hold."""

from collections.abc import Callable, Iterator

import numpy as np

from omle_jax.planning.belief_graph import BeliefGraph
from omle_jax.planning.interpolation import Points
from omle_jax.planning.lower_bound import Nodes
from omle_jax.planning.sampling import Front, gathered, keys, truncated
from omle_jax.planning.steps import Step

# For each new point, this many of the older pairs of point and action are linked afresh.
_RELINKED = 3
# The lower bound may be too flat to show an error, so this share of the gap counts as one too.
_UNSEEN_ERROR = 0.05


def add_points(
    step: Step,
    graph: BeliefGraph,
    lower: Nodes,
    count: int,
    room: bool,
    negligible: float,
    rng: np.random.Generator,
    check: Callable[[], None],
) -> Front:
    """Add up to `count` points if there is `room`, and return the points most visited before.

    The bound's excess is a sum over outcomes, of visits times the error of the outcome's mixture.
    The lower bound stands in for the optimal value to estimate that error. The largest terms
    become points, and then their own outcomes, for as long as the terms stay as large.
    """
    floor = np.concatenate([lower.vectors.max(0), lower.value(graph.points)])
    gaps = np.maximum(graph.values.max(1) - floor, 0)
    visits = graph.visits(gaps, rng, check)
    stake = (visits * gaps[:, None]).ravel()
    pairs = np.argsort(-stake / (1 - rng.random(len(stake))))[: _RELINKED * count // 2 + 1]
    taken = np.zeros(visits.shape, bool)
    taken.ravel()[pairs] = visits.ravel()[pairs] > 0
    old = np.flatnonzero(taken.any(1))
    beliefs, share = graph.beliefs(old), (visits * taken)[old]
    visited = Front(beliefs, share.sum(1), np.ones(len(old)))
    known = Points(graph.points, graph.values)

    def errors(beliefs: np.ndarray, share: np.ndarray) -> Iterator[Front]:
        for rows, out in step.outcomes(beliefs, share > 0):
            shares = known.shares(out.beliefs, out.states, out.chance > negligible)
            value = lower.value(out.beliefs, out.states)
            gap = np.maximum((shares @ graph.values).max(1) - value, 0)
            mixed = 1 - np.maximum.reduceat(shares.data, shares.indptr[:-1])
            error = np.clip(shares @ floor - value, 0, gap) + _UNSEEN_ERROR * mixed * gap
            weight = step.discount * share[rows[out.parent], out.action] * out.chance
            wrong = (error > 1e-12) & (weight > 0)
            outcomes = truncated(out.widened(wrong, step.states), negligible)
            yield Front(outcomes, weight[wrong], error[wrong])

    points, guesses = [graph.points[:0]], [graph.values[:0]]
    seen, least = keys(graph.points), 0.0
    while room and count > 0 and len(beliefs):
        front = gathered(errors(beliefs, share), count, rng, check)
        size, key = front.weight * front.stake, keys(front.beliefs)
        new = (size > least) & (front.beliefs.max(1) < 1) & ~np.isin(key, seen)
        new &= new.cumsum() <= max(2, count // 2)
        if not new.any():
            break
        least, count = least or size[new].min() / 2, count - int(new.sum())
        seen, beliefs = np.append(seen, key[new]), front.beliefs[new]
        values = known.shares(beliefs, slice(None), np.ones(len(beliefs), bool)) @ graph.values
        points.append(beliefs)
        guesses.append(values - front.stake[new, None] / 2)
        share = np.eye(step.actions)[values.argmax(1)] * front.weight[new, None]
    graph.extend(np.concatenate(points), np.concatenate(guesses), taken, negligible, check)
    return visited
