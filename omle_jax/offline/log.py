"""A fixed log as the searches see it, and the families of models that go with it."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from jax.sharding import Mesh

from omle_jax.base.arrays import float_type, replaced, take
from omle_jax.base.checks import as_table
from omle_jax.data.columns import Columns, offsets
from omle_jax.data.episodes import Episodes, check_episodes, first_rows
from omle_jax.families.base import Family
from omle_jax.families.custom import Custom
from omle_jax.families.model_class import around, emission_forms, family_of
from omle_jax.families.numeric import Scales, scales_of
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch, episode_batch
from omle_jax.inference.encoding import encode
from omle_jax.model.core import emitting
from omle_jax.model.family import by_table
from omle_jax.model.parameters import reals_of, rows_of
from omle_jax.model.pomdp import POMDP, check_model

_SHARED_ROWS = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """This process's episodes, with how many times each counts. Make one with `checked_log`."""

    data: Episodes
    weights: np.ndarray
    mesh: Mesh | None = None

    def family(self, length: int = 0, **model_class: Any) -> Family:
        """The models that a user's arguments describe, over at least `length` actions."""
        longest = sharding.largest(self.mesh, int(self.data.steps.max()))[0]
        given = model_class.get("family")
        model = given() if callable(given) else None
        scales = self.scales_for(model) if isinstance(model, POMDP) else self.scales
        length = max(length, longest)
        family = family_of(self.data.spaces, self.first_seen, length, scales=scales, **model_class)
        return self._matched(family)

    def family_around(self, model: POMDP) -> Family:
        """The models of this one's shape that have its exact zeros."""
        check_model(model)
        free = {name: np.asarray(table) > 0 for name, table in rows_of(model).items()}
        return self._matched(around(model, self.data.spaces, free, self.scales_for(model)))

    def forms(self, emission_given: Any = None, family: Any = None, **_: Any) -> list[Any]:
        """The values of `emission_given` to choose among, narrowest first."""
        chosen = emission_given is not None or family is not None
        return [emission_given] if chosen else emission_forms(self.data.spaces, self.first_seen)

    def batch(self, family: Family) -> Batch:
        """The episodes in the family's indices, on the device."""
        return episode_batch(family.seen_template, self.data, self.weights, self.mesh)

    @cached_property
    def rows(self) -> Columns:
        return self.data.rows()

    @cached_property
    def scales(self) -> Scales:
        return self.scales_for(None)

    def scales_for(self, model: POMDP | None) -> Scales:
        """Those of a model's own measurements, if given. All processes take the first one's."""
        data = self.counted()
        if model is not None and (reals_of(model) or data.spaces.measured):
            encode(data[:1], emitting(model, data.spaces.rewards))  # which says if they differ
        scales = scales_of(data, model)
        if not sharding.spans_processes(self.mesh):
            return scales
        drawn = {
            name: terms[np.linspace(0, len(terms) - 1, _SHARED_ROWS).astype(int)]
            for name, terms in scales.terms.items()
        }
        shared = take(sharding.gathered(self.mesh, scales._replace(covariates=(), terms=drawn)), 0)
        return shared._replace(covariates=scales.covariates)

    @cached_property
    def observed(self) -> float:
        """The weighted number of steps at which anything was seen, over all processes."""
        rows, steps = self.rows, np.asarray(self.data.steps)
        seen = (rows.observations >= 0).reshape(len(rows.observations), -1).any(1)
        if self.data.spaces.rewards is not None and rows.rewards is not None:
            seen |= np.insert(~np.isnan(rows.rewards), offsets(steps), False)
        return self._total(seen)

    def offset(self, family: Family) -> float:
        """What the family's `offsets` add to the log-likelihood."""
        names, total = list(map(str, self.data.spaces.measured)), 0.0
        for name, offset in family.offsets.items():
            readings = self.rows.measurements[:, names.index(name) if name in names else 0]
            total += float(offset) * self._total(~np.isnan(readings))
        return total

    @cached_property
    def first_seen(self) -> bool:
        """Whether any episode has an observation before its first action."""
        return bool(sharding.largest(self.mesh, int(first_rows(self.data).max() >= 0))[0])

    def _total(self, by_row: np.ndarray) -> float:
        each = np.add.reduceat(by_row, offsets(np.asarray(self.data.steps) + 1), dtype=np.int64)
        return float(sharding.gathered(self.mesh, each @ self.weights.astype(float)).sum())

    def counted(self) -> Episodes:
        """The episodes whose weight is not 0."""
        return self.data if self.weights.all() else self.data[self.weights > 0]

    def sample(self, share: float, rng: np.random.Generator) -> "Log":
        """About this share of the episodes, weighted to stand for them all."""
        counted = np.flatnonzero(self.weights)
        chosen = np.sort(rng.permutation(counted)[: int(np.ceil(share * len(counted)))])
        weights = self.weights[chosen] * (self.weights.sum() / self.weights[chosen].sum())
        return Log(self.data[chosen], weights, self.mesh)

    def _matched(self, family: Family) -> Family:
        """The family, less a first observation that the log never has and so must not pay."""
        first_steps = self.data.index.first_steps(self.data.steps)
        # Steps that few episodes share, such as their own dates, say nothing of the model's steps.
        codes = self.data.index.codes
        if (
            not family.template.stationary
            and np.ptp(first_steps)
            and codes is not None
            and len(np.unique(codes[codes >= 0])) <= 2 * (self.data.width + 1)
        ):
            late = self.data.name(np.argmax(first_steps != np.bincount(first_steps).argmax()))
            raise ValueError(
                f"the episodes start at different steps of the log, as {late} does, and the model "
                'changes with the step; read them with gaps="unobserved" to keep the waves, or '
                "number each episode's steps from its own start"
            )
        # With a whole log's counts, a neighbour that is only drawn around them climbs back.
        family = replaced(family, splits=0.9)
        # A user's own module says for itself what is seen; free tables can only follow the log.
        by_state = family.template.emission_given == "state"
        if self.first_seen or not by_state or isinstance(family, Custom):
            return family
        return replaced(family, template=replaced(family.template, first_unseen=True))


def checked_log(data: Episodes, weights: Any = None, mesh: Any = None) -> Log:
    """A user's episodes, weights and mesh."""
    check_episodes(data)
    table = as_table("weights", np.ones(len(data)) if weights is None else weights)
    if table.shape != (len(data),):
        raise ValueError(
            f"weights has shape {list(table.shape)}, but there are {len(data)} episodes"
        )
    if (table < 0).any():
        raise ValueError(f"weights[{int(table.argmin())}] is negative")
    if not table.any():
        raise ValueError("every weight is 0, so there are no episodes")
    return Log(data, table, sharding.checked_mesh(mesh))


def with_prior(family: Family, prior: Any) -> Family:
    """The family with a user's pseudo-counts: a number, or numbers or arrays by table."""
    if prior is None:
        return family
    tables = {name: np.zeros(shape, float_type()) for name, shape in family.layout.shapes}
    rows = rows_of(family.template)
    named = prior if hasattr(prior, "keys") else dict.fromkeys(rows, prior)
    for name, given in by_table("prior", named, rows):
        counts, shape = as_table(f"prior[{name!r}]", given), tables[name].shape
        fits = all(a in (1, b) for a, b in zip(counts.shape[::-1], shape[::-1], strict=False))
        if not fits or counts.ndim > len(shape) or (counts < 0).any():
            raise ValueError(
                f"prior[{name!r}] must be counts of at least 0 that broadcast to {list(shape)}"
            )
        tables[name] += counts
    return replaced(family, prior=family.layout.pack(tables))
