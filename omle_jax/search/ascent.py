"""Penalised natural-gradient ascent over the likelihood confidence set of a tabular space.

A step on log-likelihood + η·log value sets each row in proportion to its expected counts plus η
imagined counts, which are where the value's gradient points. It needs no learning rate and does not
saturate. EM's bound says what a step costs in likelihood before it is taken, so η is solved for
afresh at every step: the largest that stays inside the set, or, from outside, that still closes in.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.base.arrays import AnyArray, choose
from omle_jax.families.factors import marginal_log_likelihood, normalised, pooled
from omle_jax.families.space import ModelSpace
from omle_jax.inference.batch import Batch
from omle_jax.model.family import Rows
from omle_jax.search.em import extrapolated
from omle_jax.search.goals import Goal, Trail

_AIM = 0.98  # of β, so that rounding does not put an iterate outside
_MOMENTUM = 0.5
_TRACE = 1e-4  # a count added to every entry, so that none dies


class Manner(NamedTuple):
    """How each start climbs.

    Attributes:
        softness: The share of uniform actions in the differentiated policy, at every stage.
        haste: From outside the set, the share of EM's own gain that a step must keep.
        steps: The steps between checks.
    """

    softness: Float[AnyArray, "stages M"]
    haste: Float[AnyArray, " M"]
    steps: AnyArray


class _Climber(NamedTuple):
    """A start's iterate, whether it meets α, its last step before momentum, and EM's promise."""

    rows: Rows
    allowed: Array
    plain: Rows
    promised: Array


@eqx.filter_jit
def ascend(
    space: ModelSpace,
    starts: Rows,
    batch: Batch,
    goal: Goal,
    reference: AnyArray,
    beta: AnyArray,
    manner: Manner,
    seed: AnyArray,
) -> Trail:
    """Climb from every start. At each stage the goal replans and the iterates are recorded."""
    stages, count = manner.softness.shape

    def aim(rows: Rows, memory: Any, key: Array, softness: Array) -> tuple[Rows, Array, Any]:
        policy, value, memory = goal.respond(space, rows, memory, key, softness)
        slopes = jax.grad(lambda rows: goal.height(space, rows, policy))(rows)
        return _imagined(space, rows, slopes), value, memory

    def stage(state: tuple, inputs: tuple) -> tuple[tuple, Trail]:
        (first, best, memory), (index, softness) = state, inputs
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), index), count)
        imagined, value, memory = jax.vmap(aim)(first.rows, memory, keys, softness)

        def iterate(done: Array, state: tuple) -> tuple:
            climbers, best, checked = state
            scores, counts = space.expected_counts(climbers.rows, batch)
            best = jnp.maximum(best, jnp.where(climbers.allowed, scores, -jnp.inf).max())
            # The iterate that is recorded must come from a plain step, whose gain is guaranteed.
            momentum = jnp.where((done == manner.steps - 1) | (index == 0), 0, _MOMENTUM)

            def move(
                climber: _Climber, score: Array, counts: Rows, imagined: Rows, haste: Array
            ) -> _Climber:
                # Allow for what the projection cost last time, which EM's bound does not foresee.
                slip = jnp.clip(climber.promised - score, 0, 0.5 * beta)
                needed = best - _AIM * beta + slip - score
                step, gain = _step(space, climber.rows, counts, imagined, needed, haste)
                ahead = normalised(space, extrapolated(step, climber.plain, momentum))
                return _Climber(*space.lift(ahead, counts), step, score + gain)

            climbers = jax.vmap(move)(climbers, scores, counts, imagined, manner.haste)
            return climbers, best, choose(done == 0, (scores, counts), checked)

        steps = jnp.where(index == stages - 1, 1, manner.steps)
        last, best, (scores, counts) = jax.lax.fori_loop(
            0, steps, iterate, (first, best, (value, imagined))
        )
        merit = scores - jax.vmap(functools.partial(_occam_penalty, space))(first.rows, counts)
        return (last, best, memory), Trail(first.rows, scores, value, first.allowed, merit)

    nothing = jnp.full(count, -jnp.inf, reference.dtype)
    climbers = _Climber(starts, jnp.full(count, space.alpha is None), starts, nothing)
    memory = jax.vmap(lambda rows: goal.start(space, rows))(starts)
    return jax.lax.scan(
        stage, (climbers, reference, memory), (jnp.arange(stages), manner.softness)
    )[1]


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
    imagined: Rows,
    needed: Array,
    haste: Array,
) -> tuple[Rows, Array]:
    """The most optimistic step that gains the `needed` likelihood, and its guaranteed gain."""
    assert space.free is not None
    real = {name: jnp.where(space.free[name], counts[name], 0) for name in rows}
    base = {name: jnp.where(space.free[name], counts[name] + _TRACE, 0) for name in rows}
    plain = normalised(space, base)
    most = _flat({n: real[n] * jnp.log((plain[n] + 1e-30) / (rows[n] + 1e-30)) for n in rows}).sum()

    # Against EM's own step, an entry grows by 1 + η·imagined/base and its row's total likewise.
    def with_totals(tables: Rows, sign: float = 1.0) -> Array:
        tables = pooled(space, tables)
        return jnp.append(_flat(tables), sign * _flat({n: t.sum(-1) for n, t in tables.items()}))

    weights, ratios = with_totals(real, -1.0), with_totals(imagined) / (with_totals(base) + 1e-30)
    scale = (_flat(real).sum() + 1) / (_flat(imagined).sum() + 1e-12)
    wanted = jnp.minimum(needed, haste * most)

    def gain(power: Array) -> Array:
        return most + (weights * jnp.log1p(scale * jnp.exp2(power) * ratios)).sum()

    def halve(_: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (span[0] + span[1]) / 2
        enough = gain(middle) >= wanted
        return jnp.where(enough, middle, span[0]), jnp.where(enough, span[1], middle)

    span = jnp.asarray(-20.0, scale.dtype), jnp.asarray(4.0, scale.dtype)
    power = jax.lax.fori_loop(0, 10, halve, span)[0]
    eta = scale * jnp.exp2(power)
    return normalised(space, {n: base[n] + eta * imagined[n] for n in rows}), gain(power)


def _occam_penalty(space: ModelSpace, rows: Rows, counts: Rows) -> Array:
    """How much of a model's likelihood comes from tuning its rows.

    It is the counts' likelihood under these rows, less their marginal likelihood under a sparse
    Dirichlet prior. A model that spends a spare state on fitting noise pays for every row it tunes.
    """
    marginal = jax.tree.map(marginal_log_likelihood, pooled(space, counts))
    return (_flat(counts) * jnp.log(_flat(rows) + 1e-30)).sum() - _flat(marginal).sum()


def _flat(tables: Rows) -> Array:
    return jnp.concatenate([tables[name].ravel() for name in sorted(tables)])
