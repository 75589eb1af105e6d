"""Model families written as a user would write them."""

import equinox as eqx
import jax
import jax.numpy as jnp

import omle_jax as om


class UnknownAccuracy(eqx.Module):
    """Tiger, with everything known except how well one hears."""

    logit: jax.Array = eqx.field(default_factory=lambda: jnp.array(0.0))

    def __call__(self):
        return om.problems.tiger(accuracy=0.5 + 0.5 * jax.nn.sigmoid(self.logit))


class Coin(eqx.Module):
    """One state that shows 1 with probability `bias`, which may leave [0, 1]."""

    bias: jax.Array = eqx.field(default_factory=lambda: jnp.array(0.5))

    def __call__(self):
        return om.POMDP([1.0], [[[1.0]]], jnp.stack([1 - self.bias, self.bias])[None])
