"""A user's own family: any module whose call returns a model.

Its steps are the tables' own, carried to its parameters by the Fisher information of the expected
counts. That takes no further pass over the episodes.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from omle_jax.analysis.projection import meets
from omle_jax.base.arrays import AnyArray, namespace
from omle_jax.families.base import Family, normal, unit
from omle_jax.model.layout import TINY, Matrix, totals
from omle_jax.model.pomdp import POMDP

Vector = Float[AnyArray, " P"]

_DAMPING = 0.1  # information that every parameter has, so that one without data moves a few units
_SOLVER_STEPS = 12
_STEP_SIZES = (1, 0.85, *(0.5 ** np.arange(1, 9)).tolist(), 0)


class Custom(Family):
    """The parameters are the module's floating-point arrays, end to end.

    Attributes:
        module: The user's module.
    """

    module: Any

    def model(self, parameters: Vector) -> POMDP:
        arrays, rest = eqx.partition(self.module, eqx.is_inexact_array)
        leaves, tree = jax.tree.flatten(arrays)
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        parts = namespace(parameters).split(parameters, ends[:-1])
        parts = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return eqx.combine(jax.tree.unflatten(tree, parts), rest)()

    def update(self, parameters: Vector, counts: Matrix) -> Vector:
        nothing, everything = jnp.zeros_like(parameters), jnp.ones((), parameters.dtype)
        return self.ascend(parameters, counts + self.prior, nothing, jnp.inf, everything)[0]

    def ascend(
        self, parameters: Vector, counts: Matrix, pull: Vector, needed: Any, kept: Array
    ) -> tuple[Vector, Array]:
        rows, forward = jax.linearize(self.probabilities, parameters)
        backward = jax.linear_transpose(forward, parameters)
        counts = jnp.where(rows > TINY, counts, 0)
        inverse = 1 / jnp.maximum(rows, 1e-12)

        def fisher(change: Vector) -> Vector:
            return backward(totals(counts) * inverse * forward(change))[0] + _DAMPING * change

        slopes = jnp.stack([backward(counts * inverse)[0], unit(pull)])
        likelier, higher = jax.vmap(lambda slope: _solve(fisher, slope))(slopes)
        # To second order the step gains most - η²·cost.
        most, cost = (slopes * jnp.stack([likelier, higher])).sum(1) / 2
        wanted = jnp.minimum(needed, kept * most)
        direction = likelier + jnp.sqrt(jnp.maximum(most - wanted, 0) / (cost + TINY)) * higher

        def gain(size: Array) -> Array:
            moved = self.probabilities(parameters + size * direction)
            change = (counts * jnp.log((moved + TINY) / (rows + TINY))).sum()
            return jnp.where(_valid(moved), change, -jnp.inf)

        sizes = jnp.asarray(_STEP_SIZES, parameters.dtype)
        gains = jax.vmap(gain)(sizes)
        enough = (gains >= jnp.minimum(wanted, wanted * sizes / 2)) | (sizes == 0)
        size = sizes[enough.argmax()]
        return jnp.where(size > 0, parameters + size * direction, parameters), gains[
            enough.argmax()
        ]

    def project(self, parameters: Vector, counts: Matrix) -> tuple[Vector, Array]:
        def sigma(parameters: Vector) -> Array:
            return jnp.sqrt(jnp.maximum(jnp.linalg.eigvalsh(self.gram(parameters)).min(), 1e-8))

        def lift(_: Array, parameters: Vector) -> Vector:
            now, slope = jax.value_and_grad(sigma)(parameters)
            size = jnp.minimum((1.02 * self.alpha - now) / (jnp.linalg.norm(slope) + TINY), 1)
            moved = self._if_valid(parameters + size * unit(slope), parameters)
            return jnp.where(meets(now, self.alpha), parameters, moved)

        if not self.alpha:
            return parameters, _valid(self.probabilities(parameters))
        parameters = jax.lax.fori_loop(0, 4, lift, parameters)
        allowed = _valid(self.probabilities(parameters)) & meets(sigma(parameters), self.alpha)
        return parameters, allowed

    def extrapolate(self, new: Vector, old: Vector, momentum: Array) -> Vector:
        return self._if_valid(new + momentum * (new - old), new)

    def vary(self, parameters: Vector, counts: Matrix, key: Array, afresh: Array) -> Vector:
        noise = jax.random.uniform(key, (len(parameters) + 1,), parameters.dtype)
        size = jnp.where(afresh, 0.3 + 1.7 * noise[0], 10 ** (-1.5 * noise[0]))
        centre = jnp.where(afresh, self.origin, parameters)
        return self._if_valid(centre + size * normal(noise[1:]), centre)

    def _if_valid(self, parameters: Vector, fallback: Vector) -> Vector:
        return jnp.where(_valid(self.probabilities(parameters)), parameters, fallback)


def _valid(rows: Matrix) -> Bool[Array, ""]:
    """A user's parameters may leave the simplex, where a "likelihood" can exceed any real one."""
    return (rows >= 0).all() & (jnp.abs(totals(rows) - 1) < 1e-3).all()


def _solve(matrix: Callable[[Vector], Vector], vector: Vector) -> Vector:
    steps = min(len(vector), _SOLVER_STEPS)
    return jax.scipy.sparse.linalg.cg(matrix, vector, maxiter=steps)[0]
