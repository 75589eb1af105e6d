"""A user's own family: any module whose call returns a model.

Its steps are the tables' own, carried to its parameters by the Fisher information of the expected
counts. That takes no further pass over the episodes.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float

from omle_jax.analysis.projection import meets
from omle_jax.base.arrays import AnyArray, float_type, namespace, replaced
from omle_jax.families.base import Family, Statistics, normal, unit
from omle_jax.families.numeric import Scales, unit_errors
from omle_jax.model.family import SoftmaxFamily
from omle_jax.model.parameters import TINY, Layout, Matrix, kinds_of, reals_of, rows_of, totals
from omle_jax.model.pomdp import POMDP

Vector = Float[AnyArray, " P"]

_DAMPING = 0.1  # information that every parameter has, so that one without data moves a few units
_SOLVER_STEPS = 12
_STEP_SIZES = (1, 0.85, *(0.5 ** np.arange(1, 9)).tolist(), 0)


class Custom(Family):
    """The parameters are the module's floating-point arrays, end to end, over their `units`.

    Measurements and covariates make the model's *coordinates*: `reals_of`, and the logarithms of
    the tables that covariates drive. Their gradient and information are further rows of counts.

    Attributes:
        module: The user's module.
        units: A size for each parameter. It is 1 unless that sets a coordinate with a unit.
        lowest: The least value of each coordinate.
    """

    module: Any
    units: Vector
    lowest: Float[AnyArray, " coordinates"]

    @classmethod
    def of(cls, module: Any, model: POMDP, rewards: Any, scales: Scales | None) -> "Custom":
        """The family of a module, whose call gives `model`."""
        leaves = jax.tree.leaves(trained_part(module))
        if not leaves:
            raise ValueError(
                "the family has nothing to learn: make its parameters floating-point arrays"
            )
        xp = namespace(leaves)
        origin = xp.concatenate([xp.asarray(leaf, float_type()).ravel() for leaf in leaves])
        ones, layout = np.ones(len(origin), float_type()), Layout(rows_of(model))
        family = cls(origin, model, layout, rewards, module, ones, ones[:0])
        if scales is None or not reals_of(model):
            return family
        least, now = {str(n): own for n, own in scales.lowest.items()}, _coordinates(model)
        lowest = {n: np.minimum(least.get(n.partition("/")[2], -np.inf), now[n]) for n in now}
        errors = {name: np.ones_like(now[name]) for name in now} | unit_errors(model, scales)
        units = np.asarray(_units(family, _raveled(errors)))
        changes = {"lowest": _raveled(lowest).astype(float_type()), "offsets": scales.offsets}
        return replaced(family, origin=origin / units, units=units, **changes)

    def filled(self, parameters: Vector) -> Any:
        """The user's module with these parameters."""
        leaves, tree = jax.tree.flatten(trained_part(self.module))
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        parts = namespace(self, parameters).split(parameters * self.units, ends[:-1])
        parts = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return eqx.combine(jax.tree.unflatten(tree, parts), self.module)

    def model(self, parameters: Vector) -> POMDP:
        return self.filled(parameters)()

    def coordinates(self, parameters: Vector) -> Float[Array, " coordinates"]:
        """The model's, end to end."""
        return _raveled(_coordinates(self.model(parameters)))

    def contrasts(self, parameters: Vector) -> Float[Array, " coordinates"]:
        """The same, less what a row's slopes have in common, which has no effect."""
        tables = _coordinates(model := self.model(parameters))
        for name in reals_of(model).keys() - kinds_of(model):
            tables[name] -= tables[name][..., :1, :]
        return _raveled(tables)

    @property
    def counts_shape(self) -> tuple[int, ...]:
        return len(self.layout.free) + 2 * len(self.lowest), self.layout.free.shape[1]

    def pooled(self, parameters: Vector, found: Statistics) -> Matrix:
        model, counts, gradients = self.model(parameters), dict(found.counts), dict(found.gradients)
        kinds = kinds_of(model).items()
        information = {name: found.visits[name][..., None] / own.errors**2 for name, own in kinds}
        for name, probes in found.probes.items():
            # A diagonal, times its size, bounds the whole matrix.
            size = math.isqrt(probes.shape[-1])
            diagonal = size * probes[..., : -1 : size + 1]
            information[name], information[f"{name}_slopes"] = diagonal[..., 0], diagonal[..., 1:]
            gradients[name], counts[name] = counts[name], jnp.zeros_like(counts[name])
        more = jnp.concatenate([_raveled(gradients), _raveled(information)])[:, None]
        matrix = self.layout.pack(counts)
        return jnp.concatenate([matrix, jnp.repeat(more, matrix.shape[1], 1)])

    def update(self, parameters: Vector, counts: Matrix) -> Vector:
        nothing, everything = jnp.zeros_like(parameters), jnp.ones((), parameters.dtype)
        counts = counts.at[: len(self.layout.free)].add(self.prior)
        return self.ascend(parameters, counts, nothing, jnp.inf, everything)[0]

    def ascend(
        self, parameters: Vector, counts: Matrix, direction: Vector, needed: Any, kept: Array
    ) -> tuple[Vector, Array]:
        def outputs(parameters: Vector) -> tuple[Matrix, Array]:
            return self.probabilities(parameters), self.coordinates(parameters)

        (rows, reals), forward = jax.linearize(outputs, parameters)
        backward = jax.linear_transpose(forward, parameters)
        gradient, information = counts[len(rows) :, 0].reshape(2, len(reals))
        counts = jnp.where(rows > TINY, counts[: len(rows)], 0)
        inverse = 1 / jnp.maximum(rows, 1e-12)
        # A coordinate that the data press against its bound is held there.
        held = (reals < self.lowest + 0.05) & (gradient < 0)
        gradient = jnp.where(held, 0, gradient)

        def fisher(change: Vector) -> Vector:
            by_row, by_real = forward(change)
            weighted = totals(counts) * inverse * by_row, information * by_real
            return backward(weighted)[0] + _DAMPING * change

        slopes = jnp.stack([backward((counts * inverse, gradient))[0], unit(direction)])
        steps = min(len(parameters), _SOLVER_STEPS * (3 if len(reals) else 1))
        likelier, higher = jax.vmap(lambda slope: cg(fisher, slope, maxiter=steps)[0])(slopes)
        # To second order the step gains most - η²·cost.
        most, cost = (slopes * jnp.stack([likelier, higher])).sum(1) / 2
        wanted = jnp.minimum(needed, kept * most)
        step = likelier + jnp.sqrt(jnp.maximum(most - wanted, 0) / (cost + TINY)) * higher
        # The coordinates' gain is a quadratic, which holds for about one reading's error.
        reach = jnp.maximum(jnp.abs(forward(step)[1] / self._errors(parameters)).max(initial=0), 1)

        def gain(size: Array) -> Array:
            moved, change = outputs(parameters + size * step)
            by_row = (counts * jnp.log((moved + TINY) / (rows + TINY))).sum()
            by_real = ((change - reals) * (gradient - information * (change - reals) / 2)).sum()
            return jnp.where(self._valid(parameters + size * step), by_row + by_real, -jnp.inf)

        sizes = jnp.asarray(_STEP_SIZES, parameters.dtype) / reach
        gains = jax.vmap(gain)(sizes)
        best = ((gains >= jnp.minimum(wanted, wanted * sizes / 2)) | (sizes == 0)).argmax()
        return jnp.where(sizes[best] > 0, parameters + sizes[best] * step, parameters), gains[best]

    def project(self, parameters: Vector, counts: Matrix) -> tuple[Vector, Array]:
        def sigma(parameters: Vector) -> Array:
            return jnp.sqrt(jnp.maximum(jnp.linalg.eigvalsh(self.gram(parameters)).min(), 1e-8))

        def lift(_: Array, parameters: Vector) -> Vector:
            now, slope = jax.value_and_grad(sigma)(parameters)
            size = jnp.minimum((1.02 * self.alpha - now) / (jnp.linalg.norm(slope) + TINY), 1)
            moved = self._if_valid(parameters + size * unit(slope), parameters)
            return jnp.where(meets(now, self.alpha), parameters, moved)

        if not self.alpha:
            return parameters, self._valid(parameters)
        parameters = jax.lax.fori_loop(0, 4, lift, parameters)
        return parameters, self._valid(parameters) & meets(sigma(parameters), self.alpha)

    def extrapolate(self, new: Vector, old: Vector, momentum: Array) -> Vector:
        return self._if_valid(new + momentum * (new - old), new)

    def vary(self, parameters: Vector, counts: Matrix, key: Array, afresh: Array) -> Vector:
        noise = jax.random.uniform(key, (len(parameters) + 1,), parameters.dtype)
        size = jnp.where(afresh, 0.3 + 1.7 * noise[0], 10 ** (-1.5 * noise[0]))
        centre = jnp.where(afresh, self.origin, parameters)
        return self._if_valid(centre + size * normal(noise[1:]), centre)

    def _if_valid(self, parameters: Vector, fallback: Vector) -> Vector:
        return jnp.where(self._valid(parameters), parameters, fallback)

    def _valid(self, parameters: Vector) -> Bool[Array, ""]:
        """A user's parameters may leave the simplex, where a score can exceed any real one."""
        rows, bounded = self.probabilities(parameters), self.coordinates(parameters) >= self.lowest
        return (rows >= 0).all() & (jnp.abs(totals(rows) - 1) < 1e-3).all() & bounded.all()

    def _errors(self, parameters: Vector) -> Array:
        model = self.model(parameters)
        errors = {name: jnp.full_like(own, jnp.inf) for name, own in _coordinates(model).items()}
        errors |= {name: jnp.ones_like(errors[name]) for name in errors.keys() & rows_of(model)}
        return _raveled(errors | {name: kind.errors for name, kind in kinds_of(model).items()})


def trained_part(module: Any) -> Any:
    """A module's floating-point arrays, and None for the rest. A `SoftmaxFamily` has its logits."""

    def trained(node: Any) -> Any:
        if not isinstance(node, SoftmaxFamily):
            return node if eqx.is_inexact_array(node) else None
        return replaced(jax.tree.map(lambda _: None, node), logits=node.logits)

    return jax.tree.map(trained, module, is_leaf=lambda node: isinstance(node, SoftmaxFamily))


def _coordinates(model: POMDP) -> dict[str, Any]:
    xp, driven = namespace(model), model.effects.slopes if model.effects else ()
    return reals_of(model) | {name: xp.log(getattr(model, name) + TINY) for name in driven}


def _raveled(tables: dict[str, Any]) -> Any:
    parts = [tables[name].ravel() for name in sorted(tables)]
    return namespace(parts).concatenate([np.zeros(0, float_type()), *parts])


@eqx.filter_jit
def _units(family: Custom, errors: Array) -> Vector:
    """The change of each parameter that moves the coordinates by about their `errors`."""
    backward = jax.vjp(family.coordinates, jnp.asarray(family.origin))[1]
    signs = np.random.default_rng(0).normal(size=(16, len(errors))).astype(errors.dtype)
    sizes = jnp.abs(jax.vmap(backward)(signs / errors[None])[0]).mean(0)
    return jnp.where(sizes > 0, jnp.exp2(jnp.rint(-jnp.log2(sizes))), 1)
