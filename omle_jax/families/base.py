"""What a search needs to know about a kind of model."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from omle_jax.analysis.revealing import grams
from omle_jax.base.arrays import AnyArray, replaced
from omle_jax.inference.batch import Batch, total_log_likelihood
from omle_jax.model.core import emitting
from omle_jax.model.parameters import (
    TINY,
    Layout,
    Matrix,
    Tables,
    kinds_of,
    reals_of,
    rows_of,
    totals,
    with_each,
    with_rows,
)
from omle_jax.model.pomdp import POMDP

# One model's parameters: always one array. A population has one more axis, in front.
Parameters = AnyArray


class Statistics(NamedTuple):
    """What a pass over the episodes says of each table of some models.

    Attributes:
        counts: Of probabilities: probability times gradient, which is EM's expected count unless
            covariates drive the table.
        gradients: Of `reals_of`.
        visits: Of measurements: the expected number of readings.
        probes: Of the tables that covariates drive: the gradient of `Effects.probes`.
    """

    counts: Tables
    gradients: Tables
    visits: Tables
    probes: Tables


class Family(eqx.Module):
    """Models of one shape as a function of parameters. Every method but `model` is for tracing.

    Attributes:
        origin: The parameters of the model that was given, or of a uniform one.
        template: That model.
        layout: The rows in which expected counts are kept.
        rewards: The values through which hidden rewards are seen, if they are.
        alpha: The least revealing strength that a model may have, over `window` steps.
        prior: Pseudo-counts that a fit adds to the data's.
        sharing: The counts that a row may borrow from each row like it; see `borrowed`.
        splits: The share of neighbours that are a split and a merge of states.
        structure: What a learner has concluded about the form of the tables; see `restructured`.
        offsets: By measurement, what is added to each reading's score to take its unit out.
    """

    origin: Parameters
    template: POMDP
    layout: Layout
    rewards: tuple[float, ...] | None = eqx.field(static=True)
    alpha: float = eqx.field(static=True, default=0.0, kw_only=True)
    window: int = eqx.field(static=True, default=1, kw_only=True)
    prior: Any = eqx.field(default=0.0, kw_only=True)
    sharing: Any = eqx.field(default=None, kw_only=True)
    splits: float = eqx.field(static=True, default=0.4, kw_only=True)
    structure: Any = eqx.field(default=None, kw_only=True)
    offsets: Tables = eqx.field(default_factory=dict, kw_only=True)

    @abc.abstractmethod
    def model(self, parameters: Parameters) -> POMDP:
        """The model as the user knows it."""

    @abc.abstractmethod
    def update(self, parameters: Parameters, counts: Matrix) -> Parameters:
        """EM's step: parameters under which the counts are likelier."""

    @abc.abstractmethod
    def ascend(
        self,
        parameters: Parameters,
        counts: Matrix,
        direction: Parameters,
        needed: Array,
        kept: Array,
    ) -> tuple[Parameters, Array]:
        """A natural-gradient step on log-likelihood + η·value, and its gain by EM's bound.

        η is the largest that gains the `needed` log-likelihood (which is negative inside the
        confidence set), or else the share `kept` of what `update` would gain.
        """

    @abc.abstractmethod
    def project(self, parameters: Parameters, counts: Matrix) -> tuple[Parameters, Bool[Array, ""]]:
        """A few steps toward the α-revealing set, and whether the result is a model inside it."""

    @abc.abstractmethod
    def extrapolate(self, new: Parameters, old: Parameters, momentum: Array) -> Parameters:
        """Parameters further along the line from `old` to `new`."""

    @abc.abstractmethod
    def vary(self, parameters: Parameters, counts: Matrix, key: Array, afresh: Array) -> Parameters:
        """A start that may lie in another basin: a neighbour, or if `afresh` a random model."""

    def direction(self, parameters: Parameters, slope: Parameters) -> Parameters:
        """A value's gradient in the form that `ascend` takes."""
        return slope

    @property
    def varied(self) -> Parameters:
        """Which entries of the parameters may change."""
        return np.ones(self.origin.shape, bool)

    def to_logits(self, parameters: Parameters) -> Parameters:
        """Coordinates that a plain gradient step may move freely."""
        return parameters

    def from_logits(self, logits: Parameters) -> Parameters:
        return logits

    def soften(self, parameters: Parameters, share: Any) -> Parameters:
        """Nearly the same model, with no probability so small that a search is stuck on it."""
        return parameters

    def borrowed(self, counts: Matrix) -> Any:
        """Pseudo-counts that rows take from others, which probably resemble them."""
        return 0

    def restructured(self, counts: Matrix, odds: Any, min_count: Any) -> Self:
        """The family after any change of `structure` that a fit's counts call for."""
        return self

    def overfit(self) -> tuple[Any, int]:
        """Where states can fit noise: a state's emission rows, and the steps with own tables."""
        return 1, 0

    def occam_penalty(self, parameters: Parameters, counts: Matrix) -> Array:
        """How much of a model's log-likelihood comes from tuning its parameters."""
        return jnp.zeros((), counts.dtype)

    @property
    def seen_template(self) -> POMDP:
        """The template as a learner sees it, in whose symbols episodes are coded."""
        return emitting(self.template, self.rewards)

    def seen(self, parameters: Parameters) -> POMDP:
        """The model as a learner sees it, emitting whole symbols."""
        return emitting(self.model(parameters), self.rewards)

    def gram(self, parameters: Parameters) -> Float[Array, "steps S S"]:
        """The matrices whose least eigenvalue is σ²."""
        return grams(self.seen(parameters), self.window)

    def log_likelihood(self, population: Parameters, batch: Batch) -> Float[Array, " M"]:
        """The batch's log-likelihood under each member."""
        models = jax.vmap(lambda own: _with_offsets(self.seen(own), self.offsets))(population)
        return total_log_likelihood(models, batch)

    def expected_counts(
        self, population: Parameters, batch: Batch
    ) -> tuple[Float[Array, " M"], Float[Array, "M rows width"]]:
        """Log-likelihoods, and what `update` needs of each member. All of it is a gradient."""
        models = jax.vmap(self.model)(population)

        def scored(model: POMDP, by: Statistics) -> POMDP:
            model = with_rows(model, by.counts | by.gradients)
            model = _with_offsets(model, self.offsets, by.visits)
            effects = model.effects and replaced(model.effects, probes=by.probes)
            return emitting(replaced(model, effects=effects), self.rewards)

        slopes = models.effects.slopes if models.effects else {}
        visits = {n: jnp.zeros(own.shape, population.dtype) for n, own in kinds_of(models).items()}
        probes = {
            name: jnp.zeros((*table.shape[:-1], (table.shape[-1] + 1) ** 2 + 1), table.dtype)
            for name, table in slopes.items()
        }
        now = Statistics(rows_of(models), reals_of(models), visits, probes)
        scores, backward = jax.vjp(
            lambda by: total_log_likelihood(jax.vmap(scored)(models, by), batch), now
        )
        (found,) = backward(jnp.ones_like(scores))
        found = found._replace(counts=jax.tree.map(jnp.multiply, now.counts, found.counts))
        return scores, jax.vmap(self.pooled)(population, found)

    @property
    def counts_shape(self) -> tuple[int, ...]:
        return self.layout.free.shape

    def pooled(self, parameters: Parameters, found: Statistics) -> Matrix:
        """One member's statistics, in the rows of `layout`."""
        return self.layout.pack(found.counts)

    def probabilities(self, parameters: Parameters) -> Matrix:
        """The rows of `layout`."""
        return self.layout.pack(rows_of(self.model(parameters)))

    def log_prior(self, parameters: Parameters) -> Array:
        """The Dirichlet log density of `prior`, up to a constant."""
        weights = jnp.where(self.layout.free, self.prior, 0)
        return (weights * jnp.log(self.probabilities(parameters) + TINY)).sum()

    @property
    def unit_prior(self) -> Matrix:
        """One count spread over each row: the prior of smoothing and of drawing."""
        free = jnp.asarray(self.layout.free, self.layout.fixed.dtype)
        return free / jnp.maximum(totals(free), 1)

    def draw(self, parameters: Parameters, counts: Matrix, key: Array) -> Parameters:
        """A draw from the posterior, as if the expected counts had been observed."""
        noise = jax.random.uniform(key, (2, *counts.shape), counts.dtype)
        return self.update(parameters, gamma(counts + self.unit_prior, noise))

    def log_evidence(self, counts: Matrix) -> Float[Array, " rows"]:
        """Each row's marginal log-likelihood, under half a count and what it borrows."""
        free = self.layout.free
        prior = jnp.where(free, self.unit_prior / 2 + self.borrowed(counts), 0)
        counts = jnp.where(free, counts, 0)
        counts, prior = (jnp.append(part, totals(part), 1) for part in (counts, prior))
        prior = jnp.where(prior > 0, prior, 1)
        terms = log_gamma(counts + prior) - log_gamma(prior)
        return totals(terms[:, :-1])[:, 0] - terms[:, -1]


def _with_offsets(model: POMDP, offsets: Tables, more: Tables | None = None) -> POMDP:
    def shifted(name: str, own: Any) -> Any:
        if name not in kinds_of(model):
            return own
        offset = offsets.get(name.partition("/")[2], 0) + (more or {}).get(name, 0.0)
        return replaced(own, offset=jnp.broadcast_to(offset, own.shape))

    return with_each(model, shifted)


def gamma(shape: Array, uniform: Float[Array, "2 ..."]) -> Array:
    """Nearly Gamma(`shape`) draws, by Wilson and Hilferty's cube. An exact one compiles slowly."""
    raised = jnp.maximum(shape, 0) + 1
    cube = jnp.maximum(1 - 1 / (9 * raised) + normal(uniform[0]) / (3 * jnp.sqrt(raised)), 0.01)
    return raised * cube**3 * (jnp.exp(jnp.log(uniform[1]) / jnp.maximum(shape, TINY)) + 1e-6)


def log_gamma(x: Array) -> Array:
    """ln Γ(x) for x > 0, by Stirling's series at x + 3. JAX's own takes long to compile and run."""
    z = x + 3
    series = (z - 0.5) * jnp.log(z) - z + 0.9189385332 + (1 - 1 / (30 * z * z)) / (12 * z)
    return series - jnp.log(x * (x + 1) * (x + 2))


def normal(uniform: Array) -> Array:
    """Standard normal draws from uniform ones."""
    return 2**0.5 * jax.lax.erf_inv(jnp.clip(2 * uniform - 1, -1 + 1e-6, 1 - 1e-6))


def unit(slope: Array) -> Array:
    """A gradient scaled to length 1, however small it was; 0 where it is not finite."""
    slope = jnp.nan_to_num(slope, posinf=0, neginf=0)
    slope /= jnp.abs(slope).max() + TINY
    # Not TINY again: the compiler multiplies the two divisors, and that would be 0.
    return slope / jnp.sqrt(jnp.maximum((slope**2).sum(), 1))
