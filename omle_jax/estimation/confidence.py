"""The search over a likelihood confidence set: its starts, and the check of what it found."""

from typing import NamedTuple

import jax
import numpy as np

from omle_jax.estimation import starts
from omle_jax.estimation.ascent import Manner, ascend
from omle_jax.estimation.em import Climb
from omle_jax.estimation.goals import Goal, Trail
from omle_jax.estimation.penalty import penalised_ascent
from omle_jax.estimation.population import distinct
from omle_jax.estimation.space import ModelSpace, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.model.arrays import float_type, take

K = dict(
    size=16,
    stages=10,
    steps=4,
    momentum=0.5,
    trace=1e-4,
    soft=0.5,
    keep=4,
    fresh=4,
    haste=0.3,
    adam=0,
)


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
    steps: int | None = None,
) -> Found:
    """Maximise the goal over the α-revealing models within `beta` of the best log-likelihood."""
    points = starts.stack(_starting_points(space, fits, leaders, rng))
    number, count = float_type().type, K["size"]
    softness = annealed(rng, K["stages"], count)
    bounds = np.asarray(fits.log_likelihood[0]), np.asarray(number(beta))
    seed = np.asarray(rng.integers(2**31), np.uint32)
    if space.tabular and not K["adam"]:
        haste = rng.uniform(K["haste"], 0.9, count).astype(number)
        settings = steps or K["steps"], number(K["momentum"]), number(K["trace"])
        manner = Manner(softness, haste, *map(np.asarray, settings))
        trail = ascend(space, points, batch, goal, *bounds, manner, seed)
    else:
        each = np.asarray((K["adam"] or 2) * (steps or K["steps"]))
        score = ModelSpace.log_likelihood
        trail = penalised_ascent(space, points, score, batch, goal, *bounds, softness, each, seed)
    return verified(jax.device_get(trail), take(fits.parameters, 0), float(bounds[0]), beta)


def annealed(rng: starts.Rng, stages: int, count: int) -> np.ndarray:
    """Each start's policy softness by stage. It reaches 0 with a third of the stages left."""
    schedule = np.maximum(1 - 1.5 * np.arange(stages) / stages, 0)
    return np.outer(schedule, rng.uniform(0, K["soft"], count)).astype(float_type())


def verified(trail: Trail, fitted: Parameters, reference: float, beta: float) -> Found:
    """Pick from a trail. `fitted` scores `reference`, and is the fallback."""
    scores = np.where(trail.allowed & np.isfinite(trail.value), trail.score, -np.inf).astype(float)
    scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    if scores.max() > reference:
        reference = float(scores.max())
        fitted = take(trail.parameters, np.unravel_index(scores.argmax(), scores.shape))
    values = np.where(reference - scores <= beta, trail.value, -np.inf)
    # A start that never got inside is kept as it ended, and ranked by how close it came.
    stage = np.where(np.isfinite(values).any(0), values.argmax(0), len(values) - 1)
    order = np.lexsort((-scores[-1], -values.max(0)))
    leaders = [take(trail.parameters, (stage[start], start)) for start in order]
    best = stage[order[0]], order[0]
    if not np.isfinite(values[best]):
        return Found(fitted, -np.inf, reference, reference, leaders, fitted)
    return Found(leaders[0], float(values[best]), float(scores[best]), reference, leaders, fitted)


def _starting_points(
    space: ModelSpace, fits: Climb, leaders: list[Parameters], rng: starts.Rng
) -> list[Parameters]:
    """The best fit, the last search's leaders, neighbours of both, and some drawn afresh."""
    best = take(fits, 0)
    points = [best.parameters]
    points += [starts.softened(space, take(fits.parameters, i), 0.05) for i in distinct(fits, 2)]
    points += leaders[:1] + [
        starts.softened(space, point, 0.02) for point in leaders[: K["keep"] - 1]
    ]
    while len(points) < K["size"] - K["fresh"]:
        points.append(starts.varied(space, best.parameters, best.counts, rng))
    return points + [starts.fresh(space, rng) for _ in range(K["size"] - len(points))]
