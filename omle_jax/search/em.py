"""A population of fits: EM with momentum, and the starts that renew it."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import AnyArray, choose, namespace, take
from omle_jax.families.base import Family, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.model.parameters import reals_of


class Fits(NamedTuple):
    """The best valid iterate of each of M starts.

    Attributes:
        objective: Its log-likelihood plus log prior; -inf for a start that never was valid.
        counts: Its expected counts, in the family's layout.
    """

    parameters: Parameters
    objective: Float[AnyArray, " M"]
    log_likelihood: Float[AnyArray, " M"]
    counts: Float[AnyArray, "M rows width"]


def expectation_maximisation(
    family: Family, starts: Parameters, batch: Batch, iterations: Any
) -> Fits:
    """Score `iterations` iterates of each start, the start itself being the first.

    Momentum grows while the objective rises. When it falls, the start returns to its last plain EM
    step, which cannot be worse. Every iterate is projected before it is scored.
    """
    chex.assert_shape(starts, (None, *family.origin.shape))

    def advance(now: Parameters, counts: Array, plain: Parameters, streak: Array) -> tuple:
        step = jnp.where(streak == 0, plain, family.update(now, counts))
        momentum = jnp.maximum(streak - 1, 0) / (streak + 2)
        return family.extrapolate(step, plain, momentum), step

    def iterate(_: Array, state: tuple) -> tuple:
        now, counts, plain, streak, last, best = state
        now, allowed = jax.vmap(family.project)(now, counts)
        scores, counts = family.expected_counts(now, batch)
        objective = scores + jax.vmap(family.log_prior)(now)
        better = allowed & (objective > best.objective)
        if reals_of(family.template):
            # A slope still moves when the score no longer shows it, so among equals the last wins.
            rounding = 4 * jnp.finfo(objective.dtype).eps * jnp.abs(objective)
            better = allowed & (objective + rounding > best.objective)
        best = choose(better, Fits(now, objective, scores, counts), best)
        fell = ~(objective >= last - 1e-6 * jnp.abs(last)) & (streak > 1)
        streak = jnp.where(fell, 0, streak + 1)
        now, plain = jax.vmap(advance)(now, counts, plain, streak)
        return now, counts, plain, streak, objective, best

    none = unscored(family, starts)
    state = starts, none.counts, starts, jnp.zeros_like(none.objective), none.objective, none
    return jax.lax.fori_loop(0, iterations, iterate, state)[-1]


def unscored(family: Family, starts: Parameters) -> Fits:
    """Starts that have met no episode."""
    xp = namespace(starts)
    worst = xp.full(len(starts), -jnp.inf, starts.dtype)
    counts = xp.zeros((len(starts), *family.counts_shape), starts.dtype)
    return Fits(starts, worst, worst, counts)


def ranked(fits: Fits) -> Fits:
    """Best first, and last those that only reached the same optimum as a better one."""
    scores, place = fits.objective, jnp.arange(len(fits.objective))
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (place < place[:, None]))
    repeated = (ahead & (scores - scores[:, None] < 0.05 + 1e-6 * jnp.abs(scores))).any(1)
    return take(fits, jnp.argsort(ahead.sum(1) + len(place) * (repeated | ~jnp.isfinite(scores))))


def new_starts(family: Family, parents: Fits, afresh: Bool[AnyArray, " M"], key: Array) -> Array:
    """A neighbour of each of M `parents`, or a random model where `afresh`."""
    keys = jax.random.split(key, len(afresh))
    return jax.vmap(family.vary)(parents.parameters, parents.counts, keys, afresh)
