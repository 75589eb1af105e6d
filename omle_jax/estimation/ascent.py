"""Penalised natural-gradient ascent over the likelihood confidence set of a tabular space.

A step on log-likelihood + η·log value sets each row in proportion to its expected counts plus η
imagined counts, which are where the value's gradient points. It needs no learning rate and does not
saturate. EM's bound says what a step costs in likelihood before it is taken, so η is solved for
afresh at every step: the largest that stays inside the set, or, from outside, that still closes in.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.estimation.em import extrapolated, normalised
from omle_jax.estimation.goals import Goal, Trail
from omle_jax.estimation.space import ModelSpace
from omle_jax.inference.batch import Batch
from omle_jax.model.family import Rows

_AIM = 0.98  # of β, so that rounding does not put an iterate outside


class Manner(NamedTuple):
    """How each start climbs.

    Attributes:
        softness: The share of uniform actions in the differentiated policy, at every stage.
        haste: From outside the set, the share of EM's own gain that a step must keep.
        steps: The steps between checks.
        momentum: How far each step is carried on.
        trace: A count added to every entry, so that none dies.
    """

    softness: Float[Array, "stages M"]
    haste: Float[Array, " M"]
    steps: Array
    momentum: Array
    trace: Array


@eqx.filter_jit
def ascend(
    space: ModelSpace,
    starts: Rows,
    batch: Batch,
    goal: Goal,
    reference: Array,
    beta: Array,
    manner: Manner,
    seed: Array,
) -> Trail:
    """Climb from every start. At each stage the goal replans and the iterates are recorded."""
    stages, count = manner.softness.shape
    slope = jax.vmap(jax.grad(lambda rows, policy: goal.height(space, rows, policy)))

    def move(
        rows: Rows,
        counts: Rows,
        slopes: Rows,
        last: Rows,
        needed: Array,
        haste: Array,
        momentum: Array,
    ) -> tuple:
        step, gain = _step(space, rows, counts, slopes, needed, haste, manner.trace)
        return (
            *space.lift(normalised(space, extrapolated(step, last, momentum)), counts),
            step,
            gain,
        )

    def stage(state: tuple, inputs: tuple) -> tuple[tuple, Trail]:
        (climber, memory), (index, softness) = state, inputs
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), index), count)
        respond = jax.vmap(lambda *arguments: goal.respond(space, *arguments))
        policy, value, memory = respond(climber[0], memory, keys, softness)
        slopes = jax.vmap(lambda *arguments: _imagined(space, *arguments))(
            climber[0], slope(climber[0], policy)
        )

        def iterate(done: Array, state: tuple) -> tuple:
            (rows, allowed, last, promised, best), checked = state
            scores, counts = space.expected_counts(rows, batch)
            best = jnp.maximum(best, jnp.where(allowed, scores, -jnp.inf).max())
            # Allow for what the projection cost last time, which EM's bound does not foresee.
            slip = jnp.clip(promised - scores, 0, 0.5 * beta)
            needed = best - _AIM * beta + slip - scores
            momentum = jnp.where((done == manner.steps - 1) | (index == 0), 0, manner.momentum)
            rows, allowed, last, gain = jax.vmap(move, (0, 0, 0, 0, 0, 0, None))(
                rows, counts, slopes, last, needed, manner.haste, momentum
            )
            return (rows, allowed, last, scores + gain, best), jnp.where(done == 0, scores, checked)

        steps = jnp.where(index == stages - 1, 1, manner.steps)
        moved, scores = jax.lax.fori_loop(0, steps, iterate, (climber, value))
        return (moved, memory), Trail(climber[0], scores, value, climber[1])

    allowed = jnp.full(count, space.alpha is None)
    climber = starts, allowed, starts, jnp.full(count, -jnp.inf, reference.dtype), reference
    memory = jax.vmap(lambda rows: goal.start(space, rows))(starts)
    return jax.lax.scan(stage, (climber, memory), (jnp.arange(stages), manner.softness))[1]


def _imagined(space: ModelSpace, rows: Rows, slopes: Rows) -> Rows:
    """Counts whose likelihood has the value's gradient."""
    assert space.free is not None
    imagined = {}
    for name, slope in slopes.items():
        # A constant in a row's gradient means nothing on the simplex, and would only damp the step.
        least = jnp.where(space.free[name], slope, jnp.inf).min(-1, keepdims=True)
        imagined[name] = jnp.where(space.free[name], rows[name] * (slope - least), 0)
    return imagined


def _step(
    space: ModelSpace,
    rows: Rows,
    counts: Rows,
    slopes: Rows,
    needed: Array,
    haste: Array,
    trace: Array,
) -> tuple[Rows, Array]:
    """The most optimistic step that gains the `needed` likelihood, and its guaranteed gain."""
    imagined = slopes
    scale = sum(count.sum() for count in counts.values()) + 1
    scale /= sum(count.sum() for count in imagined.values()) + 1e-12

    def attempt(power: Array) -> tuple[Rows, Array]:
        eta = scale * jnp.exp2(power)
        step = normalised(space, {n: counts[n] + eta * imagined[n] + trace for n in rows})
        gains = [counts[n] * jnp.log((step[n] + 1e-30) / (rows[n] + 1e-30)) for n in rows]
        return step, jnp.array([gain.sum() for gain in gains]).sum()

    low, high = jnp.asarray(-20.0, scale.dtype), jnp.asarray(4.0, scale.dtype)
    wanted = jnp.minimum(needed, haste * attempt(low)[1])

    def halve(_: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (span[0] + span[1]) / 2
        enough = attempt(middle)[1] >= wanted
        return jnp.where(enough, middle, span[0]), jnp.where(enough, span[1], middle)

    return attempt(jax.lax.fori_loop(0, 11, halve, (low, high))[0])
