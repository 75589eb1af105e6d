"""Probabilities that cannot underflow: a fraction near 1, times 2 to an integer.

Unlike logarithms they keep their precision however small they grow, and 0 has a derivative.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_NONE = -(2**30)  # the exponent of 0, where exponents are compared


class Wide(eqx.Module):
    """`fraction * 2**exponent`, elementwise."""

    fraction: Float[Array, "*shape"]
    exponent: Int[Array, "*shape"]

    @staticmethod
    def of(values: Array, exponent: Array | int = 0) -> "Wide":
        """`values * 2**exponent`. Subnormal values are read from their bits, as XLA may not."""
        about = jnp.finfo(values.dtype)
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), f"int{about.bits}")
        subnormal = (bits > 0) & (bits >> about.nmant == 0)
        counted = (bits * subnormal).astype(values.dtype)
        values = jnp.where(subnormal, counted, values)
        exponent += jnp.where(subnormal, jnp.int32(about.minexp - about.nmant), 0)
        return _normal(values, exponent)

    def __getitem__(self, index: object) -> "Wide":
        return Wide(self.fraction[index], self.exponent[index])  # type: ignore[index]

    def __mul__(self, other: "Wide") -> "Wide":
        return Wide(self.fraction * other.fraction, self.exponent + other.exponent)

    def __truediv__(self, other: "Wide") -> "Wide":
        """The ratio, or 0 where `other` is 0."""
        zero = other.fraction == 0
        ratio = jnp.where(zero, 0, self.fraction / jnp.where(zero, 1, other.fraction))
        return Wide(ratio, self.exponent - other.exponent)

    def sum(self, axis: int) -> "Wide":
        """The sum along an axis."""
        top = jnp.where(self.fraction == 0, _NONE, self.exponent).max(axis, keepdims=True)
        top = jnp.where(top == _NONE, 0, top)
        total = (self.fraction * _power(self.exponent - top, self.fraction, 0)).sum(axis)
        return _normal(total, top.squeeze(axis))

    def prod(self, axis: int) -> "Wide":
        """The product along an axis."""
        return _normal(self.fraction.prod(axis), self.exponent.sum(axis, dtype=jnp.int32))

    def log(self) -> Array:
        """The natural logarithm."""
        zero = self.fraction == 0
        log = jnp.log(jnp.where(zero, 1, self.fraction))
        return jnp.where(zero, -jnp.inf, log + self.exponent.astype(log.dtype) * math.log(2))

    def value(self) -> Array:
        """As floats. The largest are cut off, so that sums of them stay finite."""
        normal = _normal(self.fraction, self.exponent)
        most = jnp.finfo(self.fraction.dtype).maxexp - 30
        return normal.fraction * _power(normal.exponent, normal.fraction, most)


def _normal(values: Array, exponent: Array | int) -> Wide:
    """With the fraction between √½ and √2, so that products of many stay in range."""
    about = jnp.finfo(values.dtype)
    size = jnp.abs(jax.lax.stop_gradient(values)) * math.sqrt(2)
    power = jax.lax.bitcast_convert_type(size, f"int{about.bits}") >> about.nmant
    power = jnp.where(size > 0, power.astype(jnp.int32) + (about.minexp - 1), 0)
    fraction = values * _power(-power, values, about.maxexp - 1)
    return Wide(fraction, jnp.where(size > 0, power + exponent, 0))


def _power(exponent: Array, like: Array, most: int) -> Array:
    """`2**min(exponent, most)`, and 0 where that is not a normal number."""
    about = jnp.finfo(like.dtype)
    biased = jnp.clip(exponent, about.minexp - 1, most) - (about.minexp - 1)
    return jax.lax.bitcast_convert_type(
        biased.astype(f"int{about.bits}") << about.nmant, like.dtype
    )
