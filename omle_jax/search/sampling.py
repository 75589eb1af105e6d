"""Approximate draws from the posterior over models."""

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import replaced, take
from omle_jax.families import starts
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.model.family import Rows
from omle_jax.search import population
from omle_jax.search.em import Climb

_SWEEPS = 8


def posterior_draw(space: ModelSpace, batch: Batch, fits: Climb, rng: starts.Rng) -> Parameters:
    """A model that the data finds about as likely as the truth.

    In a tabular space this is a Gibbs sampler with expected counts in place of sampled paths, and
    the projection after each draw. In any other it is the Bayesian bootstrap.
    """
    best = take(fits, 0)
    if best.counts is None:
        weights = batch.weights * rng.exponential(size=batch.weights.shape).astype(
            batch.weights.dtype
        )
        points = [best.parameters] * population.SIZE
        return take(
            population.climb(space, points, replaced(batch, weights=weights), 20).parameters, 0
        )
    rows, counts = best.parameters, best.counts
    for _ in range(_SWEEPS):
        rows, counts = jax.device_get(
            _sweep(space, starts.redrawn(space, counts, rng), counts, batch)
        )
    return jax.tree.map(np.asarray, rows)


@eqx.filter_jit
def _sweep(space: ModelSpace, rows: Rows, counts: Rows, batch: Batch) -> tuple[Rows, Rows]:
    rows = space.lift(rows, counts)[0]
    return rows, take(space.expected_counts(take(rows, None), batch)[1], 0)
