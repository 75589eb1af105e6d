"""A population of fits, kept best first, and how it follows data that grows."""

import jax
import numpy as np

from omle_jax.analysis.projection import nearest_revealing, none_found
from omle_jax.base.arrays import replaced, take
from omle_jax.families import starts
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.model.family import Rows, rows_of
from omle_jax.search.em import Climb, expectation_maximisation
from omle_jax.search.gradient import LBFGS, gradient_ascent

SIZE = 16
_REFIT_ITERATIONS = 30


def climb(
    space: ModelSpace,
    points: list[Parameters],
    batch: Batch,
    iterations: int,
    prior: Rows | None = None,
    rank: bool = True,
) -> Climb:
    """Fit from each point. The best result is valid and α-revealing, and first if ranked."""
    stack, steps = starts.stack(points), np.asarray(iterations)
    if not space.tabular:
        fits = gradient_ascent(space, stack, batch, steps, None, LBFGS)[0]
    else:
        fits = expectation_maximisation(space, stack, batch, steps, prior)
        if space.alpha is not None and not np.isfinite(fits.objective).any():
            stack = starts.stack([_projected(space, point) for point in points])
            fits = expectation_maximisation(space, stack, batch, steps, prior)
    fits = usable(space, jax.device_get(fits))
    return ranked(fits) if rank else fits


def usable(space: ModelSpace, fits: Climb) -> Climb:
    """The fits, unless not one of them is a model that the search may use."""
    if np.isfinite(fits.objective).any():
        return fits
    if space.alpha is not None and not jax.vmap(space.shortfall)(fits.parameters)[1].any():
        raise none_found(float(space.alpha), space.window)
    raise ValueError(
        "every model that was tried gives the episodes probability 0; check the family's known "
        "and forbidden entries"
    )


def ranked(fits: Climb) -> Climb:
    """Best first."""
    return take(fits, np.argsort(-fits.objective, kind="stable"))


def refit(
    space: ModelSpace, batch: Batch, fits: Climb | None, hints: list[Parameters], rng: starts.Rng
) -> Climb:
    """Fit again after new episodes: from the last fits, their neighbours, `hints` and afresh."""
    points = [space.origin] if fits is None and not space.tabular else []
    if fits is not None:
        points = [take(fits.parameters, 0)]
        points += [
            starts.softened(space, take(fits.parameters, i), 0.02) for i in distinct(fits, 3)
        ]
        points += [starts.softened(space, hint, 0.01) for hint in hints[:3]]
        best = take(fits, 0)
        while len(points) < SIZE - 3:
            points.append(starts.varied(space, best.parameters, best.counts, rng))
    points += [starts.fresh(space, rng) for _ in range(SIZE - len(points))]
    return climb(space, points, batch, _REFIT_ITERATIONS)


def distinct(fits: Climb, count: int) -> list[int]:
    """The places of the best few fits that did not reach the same optimum as a better one."""
    scores = fits.objective[np.isfinite(fits.objective)]
    apart = np.diff(scores, prepend=np.inf) < -0.05 - 1e-6 * np.abs(scores)
    return np.flatnonzero(apart)[:count].tolist()


def _projected(space: ModelSpace, point: Parameters) -> Parameters:
    assert space.free is not None and space.alpha is not None
    model = replaced(space.template, **point)
    found = nearest_revealing(model, space.free, float(space.alpha) * 1.001 + 1e-3, space.window)
    return rows_of(found or model)
