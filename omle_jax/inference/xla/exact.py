"""The exact pass: forward and backward in numbers of extended range, which cannot underflow.

It redoes the episodes for which the fast pass cannot be trusted, and joins the chunks of long ones.
"""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.base.arrays import choose, take
from omle_jax.inference.xla.chain import Chain, Factors, Slopes, added, added_up, looked_up, product


class Wide(eqx.Module):
    """`fraction * 2**exponent`, elementwise, where the exponent is a whole number in a float.

    Unlike logarithms they keep their precision however small they grow, and 0 has a derivative.
    """

    fraction: Array
    exponent: Array

    def __getitem__(self, index: Any) -> "Wide":
        return Wide(self.fraction[index], self.exponent[index])

    def over(self, exponent: Array) -> "Wide":
        """The numbers divided by `2**exponent`."""
        return Wide(self.fraction, self.exponent - exponent)

    def inverse(self) -> "Wide":
        """One over each number, or 0 for 0."""
        zero = self.fraction == 0
        return Wide(~zero / jnp.where(zero, 1, self.fraction), -self.exponent)

    def times(self, other: "Wide") -> "Wide":
        return Wide(self.fraction * other.fraction, self.exponent + other.exponent)

    def top(self, axis: int | tuple[int, ...]) -> Array:
        """The largest exponent of a number that is not 0, or 0 if all are. The axes are kept."""
        top = jnp.where(self.fraction == 0, -jnp.inf, self.exponent).max(axis, keepdims=True)
        return jnp.where(top == -jnp.inf, 0, top)

    def sum(self, axis: int) -> "Wide":
        top = self.top(axis)
        total = (self.fraction * _power(self.exponent - top)).sum(axis)
        return _normal(total, top.squeeze(axis))

    def log(self) -> Array:
        zero = self.fraction == 0
        log = jnp.log(jnp.where(zero, 1, self.fraction)) + self.exponent * math.log(2)
        return jnp.where(zero, -jnp.inf, log)

    def value(self) -> Array:
        """As floats."""
        return self.fraction * _power(self.exponent)


def widened(values: Array) -> Wide:
    """Probabilities as wide numbers. Subnormal ones are read from their bits, as XLA may not."""
    about, bits = jnp.finfo(values.dtype), _bits(values)
    subnormal = (bits > 0) & (bits < 1 << about.nmant)
    values = jnp.where(subnormal, bits.astype(values.dtype), values)
    return _normal(values, subnormal.astype(values.dtype) * (about.minexp - about.nmant))


def run(
    factors: Factors, chain: Chain, start: Wide, end: Wide, weights: Array, sums: Factors | None
) -> tuple[Float[Array, " B"], Slopes | None]:
    """Each episode's score. If `sums` are given, also the gradient of the weighted sum of
    log(last belief · `end`), with that by the factors added to them."""
    matrices, rows = factors
    last, (beliefs, tops) = _forward(factors, chain, start[:, None])
    scores = last[:, 0].sum(1).log() + math.log(2) * tops.sum((0, 2, 3))
    if sums is None:
        return scores, None

    def step(carry: tuple[Wide, Factors], inputs: tuple) -> tuple[tuple, Array | None]:
        (later, sums), (own, belief, top) = carry, inputs
        extra = _evidence(own).over(top)
        emitted, later = _looked_up(rows, own.rows).times(extra), later[:, None]
        mass = belief.times(emitted)
        message = _looked_up(matrices, own.matrices).times(later).sum(2)
        # Dividing by the total at each step keeps rounding from adding up.
        posterior = mass.times(message)
        share = posterior.sum(1).inverse()[:, None]
        by_matrix = mass.times(share)[..., None].times(later)
        by_row = belief.times(message).times(share).times(extra)
        by_evidence = posterior.times(share).value() * weights[:, None]
        sums = Factors(
            _with_slopes(sums.matrices, matrices, own.matrices, by_matrix, weights[:, None, None]),
            _with_slopes(sums.rows, rows, own.rows, by_row, weights[:, None]),
        )
        earlier = message.times(emitted).times(share)
        return (earlier, sums), None if own.evidence is None else by_evidence

    inputs = chain, beliefs[:, :, 0], tops[:, :, 0]
    (message, sums), by_evidence = jax.lax.scan(step, (end, sums), inputs, reverse=True)
    return scores, Slopes(sums, message.value() * weights[:, None], by_evidence)


def join(
    factors: Factors, chain: Chain, initial: Float[Array, " S"], chunks: int
) -> tuple[Float[Array, " N"], Wide, Wide]:
    """For N episodes that are each cut into chunks, with chunk k of episode n at k N + n: their
    scores, and the belief at each chunk's start and the message at its end, each up to a factor."""
    states, count = len(initial), chain.rows.shape[1]
    identity = widened(jnp.broadcast_to(factors.matrices[-1], (count, states, states)))
    products, (_, tops) = _forward(factors, chain, identity)

    def both_ways(own: Array, first: Array, last: Array) -> Array:
        own = own.reshape(chunks, -1, states, states)
        ends = (jnp.broadcast_to(row, own[:1].shape) for row in (first, last))
        ways = own, jnp.swapaxes(own[::-1], -1, -2)
        return jnp.stack([jnp.concatenate(pair) for pair in zip(ends, ways, strict=True)], 1)

    def double(carry: tuple[Wide, Array], distance: Array) -> tuple[tuple, None]:
        """A round of Hillis and Steele's scan, which as a loop is quick to compile."""
        earlier = jnp.arange(chunks + 1) - distance
        left, shift = take(carry, jnp.maximum(earlier, 0))
        longer = left[..., None].times(carry[0][..., None, :, :]).sum(-2)
        top = longer.top((-2, -1))
        return choose(earlier >= 0, (longer.over(top), carry[1] + shift + top), carry), None

    runs = jax.tree.map(both_ways, products, widened(initial), widened(jnp.ones_like(initial)))
    carry = runs, jnp.zeros_like(runs.exponent[..., :1, :1])
    runs, shifts = jax.lax.scan(double, carry, 2 ** jnp.arange(chunks.bit_length()))[0]
    shift = shifts[-1, 0, :, 0, 0] + tops.sum(0).reshape(chunks, -1).sum(0)
    edges = runs[:-1, 0, :, 0], runs[-2::-1, 1, :, 0]
    scores = runs[-1, 0, :, 0].sum(1).log() + math.log(2) * shift
    return scores, *jax.tree.map(lambda x: x.reshape(count, states), edges)


def _forward(factors: Factors, chain: Chain, start: Wide) -> tuple[Wide, tuple]:
    """Advance `[B, R, S]`: R beliefs for each episode. Also gives the beliefs before each step, and
    the power of two that the step divided them by."""

    def step(beliefs: Wide, own: Chain) -> tuple[Wide, tuple]:
        mass = beliefs.times(_looked_up(factors.rows, own.rows)[:, None])
        extra = _evidence(own)[:, None]
        top = mass.times(extra).top((1, 2))
        # In this order, so that the huge exponent of an outlier does not swallow the others.
        mass = mass.times(extra.over(top))[..., None]
        moved = mass.times(_looked_up(factors.matrices, own.matrices)[:, None]).sum(2)
        return moved, (beliefs, top)

    return jax.lax.scan(step, start, chain)


def _looked_up(table: Array, index: Array) -> Wide:
    """The product of each episode's factors."""
    return functools.reduce(Wide.times, map(widened, looked_up(table, index)))


def _with_slopes(sums: Array, table: Array, index: Array, slope: Wide, weights: Array) -> Array:
    """`sums`, with the slope by each factor added, given the `slope` by their product."""
    own = [widened(factor) for factor in looked_up(table, index)]
    (fractions,) = jax.vjp(product, [x.fraction for x in own])[1](slope.fraction * weights)
    exponent = slope.exponent + added_up(x.exponent for x in own)
    slopes = [Wide(f, exponent - x.exponent).value() for f, x in zip(fractions, own, strict=True)]
    return added(sums, index, slopes)


def _evidence(own: Chain) -> Wide:
    if own.evidence is None:
        return Wide(jnp.full((1, 1), 1.0), jnp.full((1, 1), 0.0))
    logs, possible = own.evidence, own.evidence != -jnp.inf
    binary = jnp.where(possible, logs, 0) / math.log(2)
    exponent = jax.lax.stop_gradient(jnp.round(binary))
    return Wide(jnp.where(possible, jnp.exp2(binary - exponent), 0), exponent)


def _bits(values: Array) -> Array:
    kind = f"int{jnp.finfo(values.dtype).bits}"
    return jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), kind)


def _normal(values: Array, exponent: Array) -> Wide:
    """With the fraction between √½ and √2, so that products of many stay in range."""
    about = jnp.finfo(values.dtype)
    power = (_bits(values * math.sqrt(2)) >> about.nmant) + (about.minexp - 1)
    power = jnp.where(values > 0, power, 0).astype(values.dtype)
    return Wide(values * _power(-power, about.maxexp - 1), power + exponent)


def _power(exponent: Array, most: int | None = None) -> Array:
    """`2**exponent`, or 0 if that is not a normal number. The largest are cut off, so that sums of
    them stay finite."""
    about = jnp.finfo(exponent.dtype)
    exponent = jnp.clip(exponent, about.minexp - 1, most or about.maxexp - 30) - (about.minexp - 1)
    bits = exponent.astype(f"int{about.bits}") << about.nmant
    return jax.lax.bitcast_convert_type(bits, about.dtype)
