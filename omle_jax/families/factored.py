"""Emissions by move as two factors, until the episodes reject that.

In the textbook POMDP an observation depends on the action and the state reached, and a reward on
the action and the state left. Such a model is an emission table by move whose rows are products.
It has far fewer entries to explore, and can still give any state and action any expected reward.
A learner starts from it, and frees an action's rows once their counts reject the product. One that
looks useless as a product may never be tried enough for that, so in the end all are freed.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from omle_jax.base.arrays import namespace, replaced, summed
from omle_jax.families.base import Family, Statistics
from omle_jax.families.tabular import Tabular
from omle_jax.model.parameters import Layout, Matrix, Tables, rows_of, with_rows
from omle_jax.model.pomdp import POMDP

_FACTORS = "observation", "outcome"


class Factored(Tabular):
    """Keeps the full rows and the factors side by side. `structure` marks the factored actions."""

    @classmethod
    def of(cls, family: Family) -> Self:
        """A family with every action factored, from one whose entries are all free."""
        model = family.template
        stepped = family.layout.stepped + _FACTORS * ("emission" in family.layout.stepped)
        layout = Layout(tables := _with_factors(rows_of(model), model), None, stepped)
        return cls(
            layout.normalised(layout.pack(tables)), model, layout, family.rewards,
            alpha=family.alpha, window=family.window, prior=family.prior,
            structure=np.ones(model.emission.shape[:-3], bool),
        )  # fmt: skip

    def model(self, parameters: Matrix) -> POMDP:
        tables, xp = self.layout.unpack(parameters), namespace(self, parameters)
        full, states = tables["emission"], self.template.states
        seen, outcome = (
            tables.pop(name).reshape(self.structure.size, states, -1) for name in _FACTORS
        )
        seen, outcome = xp.broadcast_arrays(seen[..., None], outcome[:, :, None])
        seen, outcome = (factor.reshape(len(factor), states, -1) for factor in (seen, outcome))
        product = seen[:, None] * outcome[:, :, None]
        factored = self.structure[..., None, None, None]
        tables["emission"] = xp.where(factored, product.reshape(full.shape), full)
        return with_rows(self.template, tables)

    def pooled(self, parameters: Matrix, found: Statistics) -> Matrix:
        return self.layout.pack(_with_factors(found.counts, self.template))

    def used(self, counts: Matrix) -> Matrix:
        masks = {name: jnp.ones(shape, bool) for name, shape in self.layout.shapes}
        masks["emission"] &= ~self.structure[..., None, None, None]
        for name in _FACTORS:
            masks[name] &= self.structure[..., None, None]
        return jnp.where(self.layout.pack(masks), counts, 0)

    def restructured(self, counts: Matrix, odds: Any, min_count: Any) -> Self:
        """Free each action that has `odds` against the product, or all at `min_count` an entry."""
        by_row = jnp.broadcast_to(self.log_evidence(counts)[:, None], counts.shape)
        evidence = {
            name: table[..., 0].reshape(*self.structure.shape, -1).sum(-1)
            for name, table in self.layout.unpack(by_row).items()
            if name in ("emission", *_FACTORS)
        }
        against = evidence.pop("emission") - sum(evidence.values())
        few = self.layout.unpack(counts)["emission"].mean() <= min_count
        return replaced(self, structure=self.structure & few & (against < jnp.log(odds)))

    def overfit(self) -> tuple[Any, int]:
        actions, states = len(self.template.spaces.actions), self.template.states
        freed = 1 - jnp.mean(self.structure)
        return actions * (1 + freed * (states - 1)), super().overfit()[1]

    def _shows_state(self, name: str) -> bool:
        return name == "observation"


def _with_factors(counts: Tables, model: POMDP) -> Tables:
    """Add the observations by state reached, and the rewards and endings by state left."""
    table = namespace(counts).asarray(counts["emission"])
    given, table = table.shape[:-2], table.reshape(-1, *table.shape[-3:])
    shape = len(table), model.states, len(model.spaces.observations), -1
    factors = summed(table.sum(1).reshape(shape), 3), summed(table.sum(2).reshape(shape), 2)
    return {**counts, **{n: f.reshape(*given, -1) for n, f in zip(_FACTORS, factors, strict=True)}}
