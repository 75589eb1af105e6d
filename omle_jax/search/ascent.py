"""Penalised gradient ascent over a likelihood confidence set (Liu et al., eq. 3).

Each start climbs log-likelihood + η·value. EM's bound says what a step costs in likelihood before
it is taken, so η is solved for afresh at every step: the largest that stays inside the set, or,
from outside, that still closes in. The projection follows each step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import AnyArray, choose, take
from omle_jax.families.base import Family, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.search.em import Fits
from omle_jax.search.goals import Goal

_AIM = 0.98  # of β, so that rounding does not put an iterate outside
_MOMENTUM = 0.5
_SOFTEST = 0.5  # the largest share of uniform actions in a policy that is differentiated


class Iterates(NamedTuple):
    """The models that a search checked, as `[stages, M]`.

    Attributes:
        score: The evidence for each: its log-likelihood, in a likelihood confidence set.
        value: The goal's exact value in each.
        allowed: Whether each is a valid, α-revealing model.
        merit: What decides between iterates of equal value.
        counts: The expected counts of each, in a likelihood confidence set.
    """

    parameters: Parameters
    score: Float[AnyArray, "stages M"]
    value: Float[AnyArray, "stages M"]
    allowed: Bool[AnyArray, "stages M"]
    merit: Float[AnyArray, "stages M"]
    counts: Any = None


class Optimum(NamedTuple):
    """The best model that a search verified to be in the set.

    Attributes:
        value: The goal's value in it; -inf if it is the fitted model, for want of any other.
        score: Its log-likelihood.
        reference: The best log-likelihood known, which the search may have raised.
        leaders: Each start's best iterate, best first: the next search's warm starts.
        likeliest: The parameters that reach `reference`.
        counts: The first leader's expected counts.
    """

    parameters: Parameters
    value: AnyArray
    score: AnyArray
    reference: AnyArray
    leaders: Parameters
    likeliest: Parameters
    counts: Any


def constrained_argmax(
    family: Family,
    goal: Goal,
    batch: Batch,
    fit: Fits,
    starts: Parameters,
    beta: AnyArray,
    key: Array,
    *,
    stages: int,
    steps: int,
    ties: Any = 0.0,
) -> Optimum:
    """Maximise the goal over the α-revealing models within `beta` of the best log-likelihood.

    `fit` is the one best fit. At each of the `stages` the goal replans, the iterates are checked,
    and `steps` steps are taken. `ties` is as for `verified`.
    """
    count, dtype = len(starts), starts.dtype
    kept: AnyArray = np.linspace(0.9, 0.3, count, dtype=dtype)

    def aim(now: Parameters, memory: Any, noise: Array, softness: Array) -> tuple:
        slope, value, memory = goal.slope(family, now, memory, noise, softness)
        return family.direction(now, slope), value, memory

    def stage(state: tuple, inputs: tuple) -> tuple[tuple, Iterates]:
        (climbers, best, memory), (index, noise, softness) = state, inputs
        first, allowed = climbers[:2]
        direction, value, memory = jax.vmap(aim)(first, memory, noise, softness)

        def iterate(done: Array, state: tuple) -> tuple:
            (now, allowed, plain, promised), best, checked = state
            scores, counts = family.expected_counts(now, batch)
            best = jnp.maximum(best, jnp.where(allowed, scores, -jnp.inf).max())
            # Allow for what the projection cost last time, which EM's bound does not foresee.
            needed = best - _AIM * beta + jnp.clip(promised - scores, 0, beta / 2) - scores
            step, gain = jax.vmap(family.ascend)(now, counts, direction, needed, kept)
            # The iterate that is checked must come from a plain step, whose gain is guaranteed.
            momentum = jnp.where((done == steps - 1) | (index == 0), 0, _MOMENTUM).astype(dtype)
            ahead = jax.vmap(family.extrapolate, (0, 0, None))(step, plain, momentum)
            climbers = *jax.vmap(family.project)(ahead, counts), step, scores + gain
            return climbers, best, choose(done == 0, (scores, counts), checked)

        blank = value, jnp.zeros((count, *fit.counts.shape), dtype)
        climbers, best, (scores, counts) = jax.lax.fori_loop(
            0, jnp.where(index == stages - 1, 1, steps), iterate, (climbers, best, blank)
        )
        merit = scores - jax.vmap(family.occam_penalty)(first, counts)
        return (climbers, best, memory), Iterates(first, scores, value, allowed, merit, counts)

    # Until they are projected, only a start that is the fit itself is known to be allowed.
    allowed = (starts == fit.parameters).reshape(count, -1).all(1) & jnp.isfinite(fit.objective)
    climbers = starts, allowed, starts, jnp.full(count, -jnp.inf, dtype)
    memory = jax.vmap(lambda start: goal.start(family, start))(starts)
    noise = jax.random.uniform(key, (stages, count, *goal.noise_shape), dtype)
    inputs = np.arange(stages), noise, annealed(stages, count).astype(dtype)
    iterates = jax.lax.scan(stage, (climbers, fit.log_likelihood, memory), inputs)[1]
    return verified(iterates, fit.parameters, fit.log_likelihood, beta, ties)


def annealed(stages: int, count: int) -> Float[np.ndarray, "stages M"]:
    """Each start's policy softness by stage. It reaches 0 with a third of the stages left."""
    spread = _SOFTEST * ((0.5 + 0.618 * np.arange(count)) % 1)
    return np.outer(np.maximum(1 - 1.5 * np.arange(stages) / stages, 0), spread)


def verified(
    iterates: Iterates, fitted: Parameters, reference: Array, beta: Any, ties: Any = 0.0
) -> Optimum:
    """The best iterate in the set. `fitted` scores `reference`, and is the fallback.

    Values that give up at most the share `ties` of the best one's gain over the first iterate count
    as equal, and their merit decides. On a lock many models reach the largest possible value, and
    most of them only by fitting noise.
    """
    usable = iterates.allowed & jnp.isfinite(iterates.value) & jnp.isfinite(iterates.score)
    scores = jnp.where(usable, iterates.score, -jnp.inf)
    likeliest = iterates.parameters[jnp.divmod(scores.argmax(), scores.shape[1])]
    likeliest = jnp.where(scores.max() > reference, likeliest, fitted)
    reference = jnp.maximum(reference, scores.max())
    inside = reference - scores <= beta
    values = jnp.where(inside, iterates.value, -jnp.inf)
    optimism = jnp.maximum(values.max() - iterates.value[0, 0], 0)
    values = jnp.fmin(values, values.max() - ties * optimism)
    # Iterates that are outside rank last, by how close they came.
    merit = jnp.where(inside, iterates.merit, scores)
    best = jnp.where(values == values.max(0), merit, -jnp.inf).argmax(0), jnp.arange(len(merit[0]))
    order = jnp.lexsort((-merit[best], -values[best]))
    leaders = take(iterates, (best[0][order], order))
    first = leaders.parameters[0], leaders.value[0], leaders.score[0]
    found = choose(inside.any(), first, (likeliest, -jnp.inf, reference))
    return Optimum(*found, reference, leaders.parameters, likeliest, take(leaders.counts, 0))
