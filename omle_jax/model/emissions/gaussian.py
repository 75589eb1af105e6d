"""Normally distributed measurements."""

import math
from typing import Any, Self

import jax
import numpy as np

from omle_jax.base.arrays import AnyArray, in_two_parts, is_traced, namespace, replaced
from omle_jax.base.checks import as_table, check_positive
from omle_jax.model.emissions.base import Emission, normal, special

_FARTHEST = 1e14  # standard deviations, so that sums of their squares are finite in float32
_SHARPEST = 1e-4  # of a variance after one step, which is a difference of rounded sums


class Gaussian(Emission):
    """Readings that are normally distributed in each state, for a channel of a `POMDP`.

    Args:
        mean: `[S]`, or the shape that the model's `emission_given` calls for.
        scale: The standard deviations, of that shape or one that broadcasts to it.
    """

    distribution, arguments = "gaussian", ("mean", "scale")

    origin: AnyArray  # the mean is `origin + shift`, and only `shift` has a gradient
    shift: AnyArray
    scale: AnyArray

    def __init__(self, mean: Any, scale: Any) -> None:
        table, scale = as_table("mean", mean), check_positive("scale", scale)
        parts = (0 * table, table) if is_traced(table) else in_two_parts(mean)
        self.origin, self.shift, self.scale = namespace(table, scale).broadcast_arrays(
            *parts, scale
        )

    @classmethod
    def covering(cls, values: np.ndarray) -> tuple[Self, np.ndarray]:
        """A scale never falls below the readings' rounding, nor below a hundredth of their spread
        unless distinct readings crowd that closely. So tied readings cannot make it collapse."""
        distinct = np.unique(values) if len(values) else np.zeros(1)
        if len(distinct) == 1:
            least, origin = 0.01 * (abs(distinct[0]) or 1), distinct[0]
        else:
            count = min(max(len(distinct) // 100, 8), len(distinct) - 1)
            widths = distinct[count:] - distinct[:-count]
            spread = np.ptp(np.quantile(distinct, [0.16, 0.84])) / 2
            least = max(np.diff(distinct).min() / 12**0.5, min(spread / 100, widths.min() / 4))
            origin = distinct[widths.argmin()]  # where the readings need the most digits
        base, lowest = cls(origin, 1.0), np.array([-np.inf, math.log(least)])
        found = base.estimated(values if len(values) else distinct)
        return base.at(np.maximum(found, lowest).astype(base.scale.dtype)), lowest

    def log_prob(self, value: AnyArray, remainder: AnyArray = 0.0) -> AnyArray:
        xp, z = namespace(self, value), self._standardised(value, remainder)
        return -0.5 * z * z - (xp.log(self.scale) + 0.5 * math.log(2 * math.pi))

    def cdf(self, value: AnyArray, remainder: AnyArray = 0.0) -> AnyArray:
        return special(self, value).ndtr(self._standardised(value, remainder))

    def sample(self, uniform: AnyArray) -> AnyArray:
        return self.mean + self.scale * normal(uniform)

    @property
    def mean(self) -> AnyArray:
        """The means, in float64 unless they are traced."""
        if is_traced(self):
            return jax.lax.stop_gradient(self.origin) + self.shift
        return np.asarray(self.origin, float) + np.asarray(self.shift)

    @property
    def coordinates(self) -> AnyArray:
        xp = namespace(self)
        return xp.stack([self.shift, xp.log(self.scale)], -1)

    def at(self, coordinates: AnyArray) -> Self:
        xp, shift = namespace(self, coordinates), coordinates[..., 0]
        origin = xp.broadcast_to(self.origin, shift.shape)
        return replaced(self, origin=origin, shift=shift, scale=xp.exp(coordinates[..., 1]))

    @property
    def errors(self) -> AnyArray:
        xp = namespace(self)
        return xp.stack([self.scale, xp.full_like(self.scale, 0.5**0.5)], -1)

    def updated(self, score: AnyArray) -> AnyArray:
        xp, z = namespace(self, score), score[..., 0]
        variance = xp.maximum(1 + 2**0.5 * score[..., 1] - z * z, _SHARPEST * (1 + z * z))
        return self.coordinates + xp.stack([z * self.scale, xp.log(variance) / 2], -1)

    def estimated(self, values: np.ndarray) -> np.ndarray:
        shifts = values - np.asarray(self.origin).flat[0]
        return np.array([shifts.mean(), math.log(shifts.std() + 1e-300)])

    def _standardised(self, value: AnyArray, remainder: AnyArray) -> AnyArray:
        origin = jax.lax.stop_gradient(self.origin) if is_traced(self) else self.origin
        scale, xp = self.scale, namespace(self, value)
        # Through the logarithm, as the gradient of a division would square a tiny scale.
        z = ((value - origin) + (remainder - self.shift)) * xp.exp(-xp.log(scale))
        return xp.where(xp.abs(z) < _FARTHEST, z, xp.copysign(_FARTHEST, z))
