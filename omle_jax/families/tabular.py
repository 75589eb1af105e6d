"""Models whose every table entry is a parameter, but for those that are known or forbidden.

The rows are softmax functions of logits, and are held as probabilities. In the logits, the natural
gradient of log-likelihood + η·value sets each row in proportion to its expected counts plus η
imagined counts. That step needs no learning rate and does not saturate.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.analysis.projection import lifted
from omle_jax.base.arrays import choose, contract, float_type, namespace, replaced, summed
from omle_jax.base.draws import draw
from omle_jax.families.base import Family, Statistics, gamma, normal
from omle_jax.model.core import channels_of
from omle_jax.model.parameters import (
    TINY,
    Layout,
    Matrix,
    Tables,
    axes_of,
    rows_of,
    totals,
    with_rows,
)
from omle_jax.model.pomdp import POMDP

# Counts too small to change a fit. The first keeps a symbol that training never showed possible;
# the second leaves every entry large enough for the value's gradient to revive it.
_FIT_TRACE, _ASCENT_TRACE = 1e-7, 1e-4
_ETA_OCTAVES = -16.0, 4.0  # the range of η, as imagined counts over real ones
_BISECTIONS = 8
_MOST_LENDERS = 8
_DISSENT = 30.0  # a row whose counts are this many nats from the others' borrows half as much

_FACTORS = "observation", "outcome"


class Tabular(Family):
    """The parameters are the rows of `layout`."""

    def model(self, parameters: Matrix) -> POMDP:
        return with_rows(self.template, self.tables(parameters))

    def tables(self, parameters: Matrix) -> Tables:
        """The parameters, or anything of their shape, by table."""
        return self.layout.unpack(parameters)

    def probabilities(self, parameters: Matrix) -> Matrix:
        return parameters

    def member(self, tables: Tables) -> Matrix:
        """The parameters whose rows are in proportion to these tables'."""
        return self.layout.normalised(self.layout.pack(tables)).astype(float_type())

    def perturbed(self, parameters: Matrix, noise: Matrix) -> Matrix:
        """Parameters that differ by `noise`, in log-probabilities."""
        return self.layout.normalised(parameters * namespace(parameters, noise).exp(noise))

    def used(self, counts: Matrix) -> Matrix:
        """The counts of the entries that are parameters of the model."""
        return jnp.where(self.layout.free, counts, 0)

    def borrowed(self, counts: Matrix) -> Any:
        """A state's emissions probably resemble its others, at other steps or after other actions.

        This gives a state one meaning throughout, where separate rows would each fit their noise.
        """
        if self.sharing is None:
            return 0
        tables = self.layout.unpack(counts)
        for name, table in tables.items():
            own = table.reshape(-1, *table.shape[-2:])
            if len(own) == 1 or not self._shows_state(name):
                tables[name] = jnp.zeros_like(table)
                continue
            others = jnp.maximum(summed(own, 0) - own, 0)
            shares = others / (totals(others) + 1)
            expected = totals(own) * shares
            distance = totals((own - expected) ** 2 / (own + expected + 1))
            weight = self.sharing * min(len(own) - 1, _MOST_LENDERS) / (1 + distance / _DISSENT)
            tables[name] = (weight * shares).reshape(table.shape)
        return self.layout.pack(tables)

    def update(self, parameters: Matrix, counts: Matrix) -> Matrix:
        weights = jnp.where(self.layout.free, counts + self.prior + self.borrowed(counts), 0)
        informed = totals(weights) > _FIT_TRACE
        return self.layout.normalised(jnp.where(informed, weights + _FIT_TRACE, parameters))

    def direction(self, parameters: Matrix, slope: Matrix) -> Matrix:
        # A constant in a row's gradient means nothing on the simplex, and would only damp the step.
        least = jnp.where(self.layout.free, slope, jnp.inf).min(-1, keepdims=True)
        imagined = jnp.where(self.layout.free, parameters * (slope - least), 0)
        return imagined / (imagined.sum() + TINY)

    def ascend(
        self, parameters: Matrix, counts: Matrix, direction: Matrix, needed: Array, kept: Array
    ) -> tuple[Matrix, Array]:
        real = self.used(counts)
        base = jnp.where(self.layout.free, counts + self.borrowed(counts) + _ASCENT_TRACE, 0)
        plain = self.layout.normalised(base)
        most = (real * jnp.log((plain + TINY) / (parameters + TINY))).sum()
        imagined, wanted = direction * (real.sum() + 1), jnp.minimum(needed, kept * most)
        # Against EM's own step, an entry grows by 1 + η·imagined/base, and its row's total too.
        weights = jnp.append(real, -totals(real))
        ratios = jnp.append(imagined, totals(imagined)) / (jnp.append(base, totals(base)) + TINY)

        def bisect(done: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            octave = found[0] + np.ptp(_ETA_OCTAVES).item() / (2 << done)
            gain = most + (weights * jnp.log1p(jnp.exp2(octave) * ratios)).sum()
            return choose(gain >= wanted, (octave, gain), found)

        # Starts differ in `kept`, so between them they try the η that one grid would skip.
        least = _ETA_OCTAVES[0] + kept
        octave, gain = jax.lax.fori_loop(0, _BISECTIONS, bisect, (least, most))
        eta = jnp.where(octave > least, jnp.exp2(octave), 0)
        return self.layout.normalised(base + eta * imagined), gain

    def project(self, parameters: Matrix, counts: Matrix) -> tuple[Matrix, Array]:
        if not self.alpha:
            return parameters, jnp.array(True)
        return lifted(self.gram, self.layout, parameters, counts, self.alpha, self.window)

    def extrapolate(self, new: Matrix, old: Matrix, momentum: Array) -> Matrix:
        change = jnp.log(jnp.clip(new / (old + TINY), 0.2, 5))
        return self.layout.normalised(new * jnp.exp(momentum * change))

    @property
    def varied(self) -> Matrix:
        return self.layout.free

    def to_logits(self, parameters: Matrix) -> Matrix:
        return jnp.log(parameters + TINY)

    def from_logits(self, logits: Matrix) -> Matrix:
        return self.layout.normalised(jax.nn.softmax(jnp.where(self.layout.free, logits, -1e9)))

    def soften(self, parameters: Matrix, share: Any) -> Matrix:
        return self.layout.normalised(parameters + share * self.unit_prior)

    def overfit(self) -> tuple[Any, int]:
        model = self.template
        rows = math.prod(channels_of(model)[0].later.shape[1:3])
        return rows, 0 if model.stationary else model.horizon or 0

    def occam_penalty(self, parameters: Matrix, counts: Matrix) -> Array:
        counts = self.used(counts)
        return (counts * jnp.log(parameters + TINY)).sum() - self.log_evidence(counts).sum()

    def vary(self, parameters: Matrix, counts: Matrix, key: Array, afresh: Array) -> Matrix:
        """A Dirichlet draw around some of the counts.

        They are all tempered, or a run of steps is forgotten, or two states are merged and another
        is split. A random model forgets them all, and may tend to stay in its state.
        """
        layout, states = self.layout, self.template.states
        noise = jax.random.uniform(key, (2 * counts.size + 8,), counts.dtype)
        kind, heat, first, length, sticky = noise[:5]
        entries = noise[8:].reshape(2, *counts.shape)
        splits = ~afresh & (kind > 1 - self.splits) & (states > 1)
        tables, touched = self._split_and_merged(layout.unpack(counts), noise[5:8], splits)
        touched = layout.pack(touched)

        temper = jnp.where(afresh, 0, jnp.where(splits, 1, 10 ** (-1.5 * heat)))
        if layout.stepped:
            step = layout.steps - jnp.floor(first * layout.steps.max())
            forgotten = (step >= 0) & ((length < 0.5) | (step < 6 * length - 2))
            restarts = ~afresh & (kind < 0.3)
            temper = jnp.where(restarts, ~forgotten[:, None], temper)
        stays = {n: np.zeros(shape, bool) for n, shape in layout.shapes}
        stays["transition"] |= np.eye(states, dtype=bool)
        sharpness = 10 ** (heat - 0.5) * (1 + layout.pack(stays) * states * 3 * (sticky > 0.5))
        counts = layout.pack(tables)
        prior = jnp.where(afresh, sharpness, self.unit_prior * (1 + 0.01 * splits * totals(counts)))
        weights = gamma(temper * counts + prior, entries)
        weights *= jnp.exp((touched > 0) * (0.5 + heat) * normal(entries[0]))
        # Half the splits make two states that seldom lead to each other.
        apart = (touched == 2) & ~layout.pack(stays) & (sticky < 0.5)
        drawn = layout.normalised(jnp.where(apart, 0.05 * weights, weights))
        size = jnp.where(afresh, 1, jnp.where(touched > 0, 0.3 + 0.7 * heat, 0.5 * heat * ~splits))
        return self._with_reals(drawn, parameters, counts * ~afresh, size * normal(entries[0]))

    def _with_reals(self, drawn: Matrix, parameters: Matrix, counts: Matrix, noise: Matrix) -> Any:
        """What `vary` has `drawn`, with any parameters that are not probabilities."""
        return drawn

    def _split_and_merged(
        self, counts: Tables, uniform: Float[Array, " 3"], active: Array
    ) -> tuple[Tables, Tables]:
        """Merge two states that are alike or little used, and split a busy one into the free place.

        Also gives, for each entry, how many of its states are halves of the split.
        """
        states = self.template.states
        state, same = jnp.arange(states), np.eye(states, dtype=bool)
        parts = [jnp.moveaxis(t, -2, 0).reshape(states, -1) for t in self._profile(counts)]
        profile = jnp.maximum(jnp.concatenate(parts, 1), 0)
        use = profile.sum(1) + 1e-9
        roots = jnp.sqrt(profile / use[:, None])
        loss = (1.02 - contract("sx,tx->st", roots, roots)) * jnp.minimum(use, use[:, None])
        kept, freed = jnp.divmod(draw(jnp.where(same, 0, 1 / loss).ravel(), (), uniform[0]), states)
        split = draw(jnp.sqrt(use) * (state != freed), (), uniform[1])

        halves = active & ((state == split) | (state == freed))
        target = jnp.where(active & (state == freed), kept, state)[:, None]
        share = jnp.where(active & (target == split), halves / 2, target == state).astype(use.dtype)
        moved, touched = {}, {}
        for name, table in counts.items():
            touched[name] = jnp.zeros(table.shape, table.dtype)
            for axis in self._state_axes(name):
                by_state = table.reshape(-1, states, math.prod(table.shape[axis:][1:]))
                table = contract("xsy,st->xty", by_state, share).reshape(table.shape)
                touched[name] += halves.reshape(-1, *(1,) * (-axis - 1))
            moved[name] = table
        return moved, touched

    def _profile(self, counts: Tables) -> list[Array]:
        """The counts that say what a state is like, with the states on their last axis but one."""
        return [table for table in counts.values() if table.ndim > 1]

    def _shows_state(self, name: str) -> bool:
        """Whether a table's rows are emissions by the state reached, and not by the move."""
        return name.startswith("emission") and len(self._state_axes(name)) == 1

    def _state_axes(self, name: str) -> list[int]:
        axes = axes_of(self.template).get(name, ("state", "symbol"))
        return [place - len(axes) for place, axis in enumerate(axes) if axis.endswith("state")]


class Factored(Tabular):
    """Emissions by move as two factors, until the episodes reject that.

    In the textbook POMDP an observation depends on the action and the state reached, and a reward
    on the action and the state left. That is a table by move whose rows are products. It has far
    fewer entries to explore, and can still give any state and action any expected reward. A learner
    starts from it, and frees an action's rows once their counts reject the product. One that looks
    useless as a product may never be tried enough for that, so in the end all are freed.

    The full rows and the factors lie side by side, and `structure` marks the factored actions.
    """

    @classmethod
    def of(cls, family: Family) -> Self:
        """A family with every action factored, from one whose entries are all free."""
        model = family.template
        stepped = family.layout.stepped + _FACTORS * ("emission" in family.layout.stepped)
        layout = Layout(tables := _with_factors(rows_of(model), model), None, stepped)
        origin, actions = layout.normalised(layout.pack(tables)), model.emission.shape[:-3]
        return cls(origin, model, layout, family.rewards, structure=np.ones(actions, bool))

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
