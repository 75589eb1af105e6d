"""Emissions by move as two factors, while the episodes are few and agree with that.

In the textbook POMDP an observation depends on the action and the state reached, and a reward on
the action and the state left. Such a model is an emission table by move whose rows are products.
It has far fewer entries to explore, and can still give any state and action any expected reward.
A learner starts from it, and frees an action's rows once their counts reject the product. One that
looks useless as a product may never be tried enough for that, so in the end all are freed.
"""

import math
from typing import Any

import jax.scipy.special
import numpy as np
from jaxtyping import Bool

from omle_jax.base.arrays import namespace, summed
from omle_jax.families.space import ModelSpace
from omle_jax.model.family import Rows, refilled, rows_of

# The test is repeated every round and cannot be undone, so it asks for odds of 20 to 1.
_REJECTION = math.log(20)
_STEPS_PER_ENTRY = 50  # of the full table, after which exploring all of it costs little
_EMISSIONS = ("emission", "sight", "outcome")


def all_factored(space: ModelSpace) -> Bool[np.ndarray, "*steps A"] | None:
    """The first `ModelSpace.factored` of a space with no fixed entries; None if it has no use."""
    model = space.template
    if model.emission_given != "move" or model.spaces.rewards is None:
        return None
    return np.ones(model.emission.shape[:-3], bool)


def still_factored(space: ModelSpace, counts: Rows) -> Bool[np.ndarray, "*steps A"]:
    """The factored actions whose expected counts are not far likelier as a free table."""
    assert space.factored is not None
    if counts["emission"].mean() > _STEPS_PER_ENTRY:
        return np.zeros_like(space.factored)
    tables = _with_factors(space, {"emission": np.asarray(counts["emission"], float)})
    whole, sight, outcome = (
        marginal_log_likelihood(tables[name]).reshape(*space.factored.shape, -1).sum(-1)
        for name in _EMISSIONS
    )
    return space.factored & (whole < sight + outcome + _REJECTION)


def pooled(space: ModelSpace, counts: Rows) -> Rows:
    """Counts for the rows that are free of each other. A factored action's go to its factors."""
    if space.factored is None:
        return counts
    tables, factored = _with_factors(space, counts), space.factored[..., None, None]
    tables["emission"] = tables["emission"] * ~factored[..., None]
    return tables | {name: tables[name] * factored for name in ("sight", "outcome")}


def from_pooled(space: ModelSpace, weights: Rows) -> Rows:
    """The model's tables in proportion to pooled weights, with the space's fixed entries."""
    assert space.free is not None
    if space.factored is not None:
        weights, xp = dict(weights), namespace(weights, space.factored)
        sight, outcome = (_shares(weights.pop(name)) for name in ("sight", "outcome"))
        product = sight[..., None, :, :, None] * outcome[..., :, None, None, :]
        weights["emission"] = xp.where(
            space.factored[..., None, None, None],
            product.reshape(weights["emission"].shape),
            weights["emission"],
        )
    return rows_of(refilled(space.template, space.free, weights))


def normalised(space: ModelSpace, counts: Rows) -> Rows:
    """The likeliest tables of the space for these counts."""
    return from_pooled(space, pooled(space, counts))


def marginal_log_likelihood(counts: Any) -> Any:
    """Of each row of counts, under a sparse Dirichlet prior that is worth one count."""
    import scipy.special

    gammaln = (scipy if namespace(counts) is np else jax.scipy).special.gammaln
    share = 1 / counts.shape[-1]
    return (gammaln(counts + share) - math.lgamma(share)).sum(-1) - gammaln(counts.sum(-1) + 1)


def _with_factors(space: ModelSpace, counts: Rows) -> Rows:
    """Add the observations by state reached, and the rewards and endings by state left."""
    table, seen = counts["emission"], len(space.template.spaces.observations)
    table = table.reshape(*table.shape[:-1], seen, -1)
    # The inner sums shrink the table cheaply; the outer ones stop the compiler from repeating them.
    sight, outcome = summed(table, -1).sum(-3), summed(table, -2).sum(-2)
    return {**counts, "sight": sight, "outcome": outcome}


def _shares(weights: Any) -> Any:
    return weights / (weights.sum(-1, keepdims=True) + 1e-30)
