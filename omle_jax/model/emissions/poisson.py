"""Counts."""

import math
from typing import Any, Self

import numpy as np

from omle_jax.base.arrays import AnyArray, namespace, replaced
from omle_jax.base.checks import check_positive
from omle_jax.model.emissions.base import Emission, normal, special

_LEAST_RATE = 1e-7  # of a fit, so that a count that training never showed stays possible


class Poisson(Emission):
    """Counts that are Poisson distributed in each state, for a channel of a `POMDP`.

    Args:
        rate: The expected counts: `[S]`, or the shape that the model's `emission_given` calls for.
    """

    distribution, arguments = "poisson", ("rate",)
    support = "a whole number of at least 0"

    rate: AnyArray

    def __init__(self, rate: Any) -> None:
        self.rate = check_positive("rate", rate)

    @classmethod
    def supports(cls, values: np.ndarray) -> np.ndarray:
        return np.isfinite(values) & (values >= 0) & (values == np.floor(values))

    @classmethod
    def covering(cls, values: np.ndarray) -> tuple[Self, np.ndarray]:
        return cls(max(values.mean() if len(values) else 1, _LEAST_RATE)), np.log([_LEAST_RATE])

    def log_prob(self, value: AnyArray, remainder: AnyArray = 0.0) -> AnyArray:
        # The score at the rate `value`, less the deviance: the usual terms cancel for large counts.
        xp, excess = namespace(self, value), (value - self.rate) + remainder
        small, large = xp.minimum(value, 12), xp.maximum(value, 12)
        exact = small * xp.log(xp.maximum(small, 1)) - small - special(value).gammaln(small + 1)
        stirling = -0.5 * xp.log(2 * math.pi * large) - (1 - 1 / (30 * large**2)) / (12 * large)
        near = xp.abs(excess) < self.rate / 2
        close = xp.log1p(xp.where(near, excess, 0) / self.rate)
        ratio = xp.where(near, close, xp.log(xp.maximum(value, 1)) - xp.log(self.rate))
        return xp.where(value < 12, exact, stirling) - (value * ratio - excess)

    def cdf(self, value: AnyArray, remainder: AnyArray = 0.0) -> AnyArray:
        xp = namespace(self, value)
        count = xp.floor(xp.maximum(value, 0))
        return xp.where(value < 0, 0, special(self, value).gammaincc(count + 1, self.rate))

    def sample(self, uniform: AnyArray) -> AnyArray:
        # A bisection around the Cornish–Fisher quantile, which is within a few counts.
        xp, z = namespace(self, uniform), normal(uniform)
        count = xp.maximum(xp.floor(self.rate + xp.sqrt(self.rate) * z + (z * z - 1) / 6) - 12, 0)
        for step in (8, 4, 2, 1):
            count = count + step * (self.cdf(count + (step - 1)) < uniform)
        return count

    @property
    def mean(self) -> AnyArray:
        return self.rate

    @property
    def coordinates(self) -> AnyArray:
        return namespace(self).log(self.rate)[..., None]

    def at(self, coordinates: AnyArray) -> Self:
        return replaced(self, rate=namespace(coordinates).exp(coordinates[..., 0]))

    @property
    def errors(self) -> AnyArray:
        return self.rate[..., None] ** -0.5

    def updated(self, score: AnyArray) -> AnyArray:
        xp = namespace(self, score)
        return self.coordinates + xp.log(xp.maximum(1 + score * self.errors, 1e-4))

    def estimated(self, values: np.ndarray) -> np.ndarray:
        return np.log([(values.sum() + 0.5) / len(values)])
