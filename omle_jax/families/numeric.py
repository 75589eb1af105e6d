"""Tabular models that also have measurements or covariates.

Their further parameters lie in rows of the same matrix. In place of counts, such a row holds where
EM's step would take it, times the number of steps that say so, and then that number. These add up
as counts do, so states are split and merged in the same way.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from omle_jax.base.arrays import contract, float_type, namespace, replaced
from omle_jax.data.columns import offsets
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Statistics
from omle_jax.families.tabular import Tabular
from omle_jax.model.covariates import DRIVEN, Effects, term_names
from omle_jax.model.emissions import Emission, kind_named
from omle_jax.model.family import with_reals
from omle_jax.model.parameters import TINY, Matrix, Tables, kinds_of, layout_of, reals_of, rows_of
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Covariate

_NO_DATA = 1e-6  # expected steps, below which a row keeps its parameters
_RIDGE = 1e-4  # of the information, so that Newton's step exists where covariates are collinear


class Scales(NamedTuple):
    """What a log's numbers are like, so that no step of a search has a unit.

    Attributes:
        kinds: By measurement, one distribution for all its readings.
        lowest: The least coordinates that a state's may have.
        covariates: The log's.
        origin: The mean of each that is a number.
        terms: By table, `[N or T, terms]`: those of the rows that drive it.
    """

    kinds: dict[Any, Emission]
    lowest: dict[Any, np.ndarray]
    covariates: tuple[Covariate, ...]
    origin: np.ndarray
    terms: dict[str, np.ndarray]

    @property
    def offsets(self) -> Tables:
        """By measurement, what makes its likeliest reading score 0."""
        peaks = {str(name): kind.log_prob(kind.mean) for name, kind in self.kinds.items()}
        return {name: np.asarray(-peak, float_type()) for name, peak in peaks.items()}

    def driven(self, model: POMDP) -> POMDP:
        """The model with the log's covariates, of no effect yet, unless it has its own."""
        if model.effects is not None or not self.covariates:
            return model
        if "transition" in self.terms and not model.stationary:
            raise ValueError("covariates on the transitions need tables that are stationary")
        slopes = {
            name: np.zeros((*getattr(model, name).shape, terms.shape[1]), float_type())
            for name, terms in self.terms.items()
        }
        spaces = dataclasses.replace(model.spaces, covariates=self.covariates)
        return replaced(model, effects=Effects(self.origin, slopes), spaces=spaces)


def scales_of(data: Episodes, model: POMDP | None = None) -> Scales:
    """The scales of some episodes. Given a `model`, they are for its own kinds and covariates."""
    kinds: Tables = {}
    lowest: Tables = {}
    terms: Tables = {}
    spaces = data.spaces
    covariates, origin = spaces.covariates or (), np.zeros(0, float_type())
    if not (spaces.measured or covariates):
        return Scales(kinds, lowest, covariates, origin, terms)
    rows = data.rows()
    own = {} if model is None else {n: model.emission[n] for n in model.spaces.measured}
    names: Any = own if len(own) == len(spaces.measured) == 1 else spaces.measured
    for place, (name, distribution) in enumerate(zip(names, spaces.measured.values(), strict=True)):
        kind = type(own[name]) if name in own else kind_named(distribution)
        values = np.asarray(rows.measurements[:, place], float)
        kinds[name], lowest[name] = kind.covering(values[kind.supports(values)])
    if covariates:
        values, starts = np.asarray(rows.covariates, float), offsets(np.asarray(data.steps) + 1)
        origin = (values.mean(0) * [own.levels is None for own in covariates]).astype(float_type())
        driving = values[starts], np.delete(values, starts + data.steps, 0)
        for name, part in zip(DRIVEN, driving, strict=True):
            if any(name in own.tables for own in covariates):
                terms[name] = Effects(origin, {}).terms(covariates, name, part)
    return Scales(kinds, lowest, covariates, origin, terms)


def unit_errors(model: POMDP, scales: Scales) -> Tables:
    """For each of `reals_of`, a change that one step of the log could just show."""
    errors = {
        name: np.broadcast_to(scales.kinds[own].errors, kind.errors.shape)
        for name, kind in kinds_of(model).items()
        for own in scales.kinds
        if str(own) == name.partition("/")[2]
    }
    for name, slopes in model.effects.slopes.items() if model.effects else ():
        terms = _terms(model, scales, name)
        spread = terms.std(0) if len(terms) else np.ones(terms.shape[1])
        error = 1 / np.where(spread > 0, spread, 1)
        errors[f"{name}_slopes"] = np.broadcast_to(error, slopes.shape)
    return {name: table.astype(float_type()) for name, table in errors.items()}


def independent_terms(model: POMDP, scales: Scales, name: str) -> np.ndarray:
    """Which of a table's terms the log can inform: those that neither a constant nor later ones
    add up to. So of a label's levels, the first that occurs is the reference."""
    terms = _terms(model, scales, name)[:, ::-1]
    centred = terms - terms.mean(0) if len(terms) else terms
    gram = centred.T @ centred
    spread = np.sqrt(gram.diagonal())
    varies = spread > 1e-9 * np.abs(terms).max(0, initial=0) * len(terms) ** 0.5
    gram = gram * np.outer(*[varies / np.maximum(spread, TINY)] * 2)
    ranks = [np.linalg.matrix_rank(gram[:n, :n], 1e-9) for n in range(1, len(gram) + 1)]
    return (np.diff(ranks, prepend=0) > 0)[::-1]


def _terms(model: POMDP, scales: Scales, name: str) -> np.ndarray:
    """The log's rows of one of the model's tables of terms, whose order may be another."""
    terms = scales.terms.get(name, np.zeros((0, 0)))
    found = dict(zip(term_names(scales.covariates, name), terms.T, strict=False))
    wanted = term_names(model.spaces.covariates or (), name)
    return np.stack([found.get(term, np.zeros(len(terms))) for term in wanted], 1)


class Numeric(Tabular):
    """Each of `reals_of` is a table of `layout` with one more column, which only counts use.

    Attributes:
        real: The entries of the matrix that are such parameters.
        movable: Those of them that may change.
        lowest: The least value of each.
        errors: Their `unit_errors`.
    """

    real: Matrix
    movable: Matrix
    lowest: Matrix
    errors: Matrix

    @classmethod
    def of(cls, model: POMDP, rewards: Any, free: Tables, scales: Scales) -> "Numeric":
        """The family of a model's shape, with that model as its origin."""
        free, reals = with_reals(model, free), reals_of(model)
        for name in model.effects.slopes if model.effects else ():
            free[f"{name}_slopes"] = free[f"{name}_slopes"] & independent_terms(model, scales, name)
        # A table that is known as a whole stays in the template, and so keeps its bits.
        reals = {name: table for name, table in reals.items() if free[name].any()}
        layout = layout_of(model, free, {name: _with_column(own, 0) for name, own in reals.items()})

        def packed(tables: Tables) -> Matrix:
            blank = {name: np.zeros(shape, float_type()) for name, shape in layout.shapes}
            own = {n: _with_column(np.broadcast_to(tables[n], reals[n].shape), 0) for n in reals}
            return layout.pack(blank | own).astype(float_type())

        lowest = {str(name): least for name, least in scales.lowest.items()}
        real: Any = packed(dict.fromkeys(reals, 1)) > 0
        rows: Any = layout.pack({n: np.zeros(shape) for n, shape in layout.shapes} | rows_of(model))
        return cls(
            np.where(real, packed(reals), rows).astype(float_type()), model, layout, rewards, real,
            packed(free) > 0, packed({n: lowest.get(n.partition("/")[2], -np.inf) for n in reals}),
            np.where(real, packed(unit_errors(model, scales)), 1), offsets=scales.offsets,
        )  # fmt: skip

    def tables(self, parameters: Matrix) -> Tables:
        found, rows = self.layout.unpack(parameters), rows_of(self.template)
        return {name: own if name in rows else own[..., :-1] for name, own in found.items()}

    def probabilities(self, parameters: Matrix) -> Matrix:
        return jnp.where(self.real, 0, parameters)

    def member(self, tables: Tables) -> Matrix:
        given = self.tables(np.asarray(self.origin)) | tables
        rows = rows_of(self.template)
        given = {name: own if name in rows else _with_column(own, 0) for name, own in given.items()}
        matrix = self.layout.pack(given)
        return self._both(self.layout.normalised(matrix), matrix).astype(float_type())

    def perturbed(self, parameters: Matrix, noise: Matrix) -> Matrix:
        """As for probabilities, and in standard errors for the measurements. One that would change
        those errors themselves by too much is left out."""
        xp, errors = namespace(self, parameters, noise), self._own_errors(parameters)
        change = noise * errors * xp.where(errors == self.errors, 0.3, 0.7)
        with np.errstate(all="ignore"):
            ratio = self._own_errors(parameters + change) / errors
        near = ((ratio > 0.1) & (ratio < 10)).all(-1, keepdims=True)
        rows = super().perturbed(xp.where(self.real, 0, parameters), noise)
        return self._both(rows, xp.where(near, parameters + change, parameters))

    def steps(self, counts: Matrix) -> Matrix:
        """`[rows, 1]`, the expected steps behind each row of real parameters."""
        xp = namespace(self, counts)
        return xp.take_along_axis(counts, xp.sum(self.real, -1, keepdims=True), -1)

    def pooled(self, parameters: Matrix, found: Statistics) -> Matrix:
        model, movable = self.model(parameters), self.tables(self.movable)
        counts = dict(found.counts)
        for name, kind in kinds_of(model).items():
            if name in movable:
                visits = found.visits[name][..., None]
                score = found.gradients[name] * kind.errors / jnp.maximum(visits, TINY)
                counts[name] = visits * _with_column(kind.updated(score * movable[name]), 1)
        for name, probes in found.probes.items():
            counts |= self._newton(name, model, found, probes)
        return self.layout.pack(counts)

    def update(self, parameters: Matrix, counts: Matrix) -> Matrix:
        return self._both(super().update(parameters, counts), self._aims(counts, parameters))

    def extrapolate(self, new: Matrix, old: Matrix, momentum: Any) -> Matrix:
        errors = self._own_errors(new)
        ahead = new + momentum * jnp.clip(new - old, -errors / 2, errors / 2)
        return self._both(super().extrapolate(new, old, momentum), ahead)

    @property
    def varied(self) -> Matrix:
        return self.layout.free | self.movable

    def to_logits(self, parameters: Matrix) -> Matrix:
        rows = super().to_logits(self.probabilities(parameters))
        return jnp.where(self.real, (parameters - self.origin) / self.errors, rows)

    def from_logits(self, logits: Matrix) -> Matrix:
        return self._both(super().from_logits(logits), self.origin + logits * self.errors)

    def soften(self, parameters: Matrix, share: Any) -> Matrix:
        return self._both(super().soften(parameters, share), parameters)

    def _with_reals(self, drawn: Matrix, parameters: Matrix, counts: Matrix, noise: Matrix) -> Any:
        return self._both(drawn, self.perturbed(self._aims(counts, self.origin), noise))

    def _profile(self, counts: Tables) -> list[Any]:
        return super()._profile({name: counts[name] for name in rows_of(self.template)})

    def _both(self, rows: Matrix, reals: Matrix) -> Matrix:
        """The probabilities of one matrix and the other parameters of another, within bounds."""
        xp = namespace(self, rows, reals)
        reals = xp.where(self.movable, xp.maximum(reals, self.lowest), self.origin)
        return xp.where(self.real, reals, rows)

    def _aims(self, counts: Matrix, otherwise: Matrix) -> Matrix:
        """Where the counts say that the real parameters should be."""
        steps = self.steps(counts)
        return jnp.where(steps > _NO_DATA, counts / jnp.maximum(steps, _NO_DATA), otherwise)

    def _own_errors(self, parameters: Matrix) -> Matrix:
        """`errors`, with those of each measurement at these parameters."""
        tables = self.layout.unpack(self.errors)
        kinds = kinds_of(self.model(parameters)).items()
        own = {name: _with_column(kind.errors, 1) for name, kind in kinds if name in tables}
        return namespace(self, parameters).where(self.real, self.layout.pack(tables | own), 1)

    def _newton(self, name: str, model: POMDP, found: Statistics, probes: Any) -> Tables:
        """The counts that take a table and its slopes one of Newton's steps, an entry at a time."""
        table, slopes = getattr(model, name), reals_of(model)[f"{name}_slopes"]
        size, visits = slopes.shape[-1] + 1, probes[..., -1].sum(-1, keepdims=True)
        prior = self.layout.unpack(self.layout.free * self.prior)[name]
        weight = prior.sum(-1, keepdims=True)  # as if of steps at the covariates' origin
        first = found.counts[name] + prior - table * weight
        gradient = jnp.concatenate([first[..., None], found.gradients[f"{name}_slopes"]], -1)
        information = probes[..., :-1].reshape(*table.shape, size, size)
        information = information.at[..., 0, 0].add(2 * weight * table * (1 - table))

        free = self.layout.unpack(self.layout.free)[name][..., None]
        movable = self.tables(self.movable).get(f"{name}_slopes", np.zeros(slopes.shape, bool))
        spread = jnp.sqrt(jnp.diagonal(information, 0, -2, -1))
        unit = jnp.where(jnp.concatenate([free, movable], -1) & (spread > 1e-18), 1 / spread, 0)
        scaled = information * unit[..., None] * unit[..., None, :]
        ridge = jnp.broadcast_to(_RIDGE * jnp.eye(size, dtype=scaled.dtype), scaled.shape)
        step = jnp.linalg.solve(scaled + ridge, (gradient * unit)[..., None])[..., 0]
        # The quadratic holds only nearby, so a step changes the log odds by at most about 1.
        change = contract("...i,...ij,...j->...", step, scaled, step) / (spread[..., 0] ** 2 + TINY)
        step *= unit / jnp.sqrt(jnp.maximum(change, 1))[..., None]

        moved = table * jnp.exp(step[..., 0].clip(-20, 20))
        counts = {name: (visits + weight) * moved / moved.sum(-1, keepdims=True) - prior}
        if f"{name}_slopes" in dict(self.layout.shapes):
            steps = jnp.broadcast_to(visits, table.shape)[..., None]
            counts[f"{name}_slopes"] = steps * _with_column(slopes + step[..., 1:], 1)
        return counts


def _with_column(table: Any, value: float) -> Any:
    xp = namespace(table)
    return xp.concatenate([table, xp.full_like(table[..., :1], value)], -1)
