"""The search over a likelihood confidence set: its starts, and the check of what it found."""

from typing import NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import float_type, take
from omle_jax.families import starts
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.search.ascent import Manner, ascend
from omle_jax.search.em import Climb
from omle_jax.search.goals import Goal, Trail
from omle_jax.search.penalty import penalised_ascent
from omle_jax.search.population import SIZE, distinct

_STAGES = 10  # replans in one search
_KEPT, _FRESH = 3, 4  # starts from the last search's leaders, and starts drawn afresh
_SOFTEST = 0.5


class Found(NamedTuple):
    """The best model that a search verified to be in the set.

    Attributes:
        value: The goal's value in it; -inf if it is the fitted model, for want of any other.
        score: Its log-likelihood.
        reference: The best log-likelihood known, which the search may have raised.
        leaders: Each start's best iterate, best first: the next search's warm starts.
        likeliest: The parameters that reach `reference`.
    """

    parameters: Parameters
    value: float
    score: float
    reference: float
    leaders: list[Parameters]
    likeliest: Parameters


def search(
    space: ModelSpace,
    batch: Batch,
    fits: Climb,
    goal: Goal,
    beta: float,
    leaders: list[Parameters],
    rng: starts.Rng,
    *,
    steps: int = 4,
    ties: float = 0.0,
) -> Found:
    """Maximise the goal over the α-revealing models within `beta` of the best log-likelihood.

    `steps` are taken between replans. `ties` is as for `verified`.
    """
    points = starts.stack(_starting_points(space, fits, leaders, rng))
    softness = annealed(rng, _STAGES, SIZE)
    bounds = np.asarray(fits.log_likelihood[0]), np.asarray(beta, float_type())
    seed = np.asarray(rng.integers(2**31), np.uint32)
    if space.tabular:
        haste = rng.uniform(0.3, 0.9, SIZE).astype(float_type())
        trail = ascend(
            space, points, batch, goal, *bounds, Manner(softness, haste, np.asarray(steps)), seed
        )
    else:
        score, each = ModelSpace.log_likelihood, np.asarray(2 * steps)
        trail = penalised_ascent(space, points, score, batch, goal, *bounds, softness, each, seed)
    return verified(jax.device_get(trail), take(fits.parameters, 0), float(bounds[0]), beta, ties)


def annealed(rng: starts.Rng, stages: int, count: int) -> np.ndarray:
    """Each start's policy softness by stage. It reaches 0 with a third of the stages left."""
    schedule = np.maximum(1 - 1.5 * np.arange(stages) / stages, 0)
    return np.outer(schedule, rng.uniform(0, _SOFTEST, count)).astype(float_type())


def verified(
    trail: Trail, fitted: Parameters, reference: float, beta: float, ties: float = 0.0
) -> Found:
    """A trail's best iterate in the set. `fitted` scores `reference`, and is the fallback.

    Values within the share `ties` of the best count as equal, and their merit decides. On a lock
    many models reach the largest possible value, and most of them only by fitting noise.
    """
    usable = trail.allowed & np.isfinite(trail.value) & np.isfinite(trail.score)
    scores = np.where(usable, trail.score, -np.inf).astype(float)
    if scores.max() > reference:
        reference = float(scores.max())
        fitted = take(trail.parameters, np.unravel_index(scores.argmax(), scores.shape))
    inside = reference - scores <= beta
    values = np.where(inside, trail.value, -np.inf)
    if inside.any():
        values = np.minimum(values, values.max() - ties * abs(values.max()))
    # Iterates that are outside rank last, by how close they came.
    merit = np.where(inside, trail.merit, scores)
    order = np.lexsort((-merit.ravel(), -values.ravel()))
    firsts = np.sort(np.unique(order % values.shape[1], return_index=True)[1])
    places = [np.unravel_index(place, values.shape) for place in order[firsts]]
    leaders = [take(trail.parameters, place) for place in places]
    if not inside.any():
        return Found(fitted, -np.inf, reference, reference, leaders, fitted)
    value, score = float(trail.value[places[0]]), float(scores[places[0]])
    return Found(leaders[0], value, score, reference, leaders, fitted)


def _starting_points(
    space: ModelSpace, fits: Climb, leaders: list[Parameters], rng: starts.Rng
) -> list[Parameters]:
    """The best fits, the last leaders, neighbours of the best fit, and some drawn afresh."""
    best = take(fits, 0)
    points = [best.parameters]
    points += [starts.softened(space, take(fits.parameters, i), 0.05) for i in distinct(fits, 2)]
    points += leaders[:1] + [starts.softened(space, point, 0.02) for point in leaders[:_KEPT]]
    while len(points) < SIZE - _FRESH:
        points.append(starts.varied(space, best.parameters, best.counts, rng))
    return points + [starts.fresh(space, rng) for _ in range(_FRESH)]
