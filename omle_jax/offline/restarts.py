"""The search for the best fit to a fixed log.

A population of starts climbs in blocks of iterations. A start that has converged, or cannot catch
the leader, gives its place to a new one: a neighbour of a good fit, or a random model.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import choose, take
from omle_jax.base.compilation import quick_jit
from omle_jax.families.base import Family, Parameters
from omle_jax.families.model_class import check_size, unusable
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch
from omle_jax.offline.initialisation import clustered_starts
from omle_jax.offline.log import Log
from omle_jax.search.em import Fits, expectation_maximisation, new_starts, unscored
from omle_jax.search.gradient import gradient_ascent

_climb, _vary = quick_jit(expectation_maximisation), quick_jit(new_starts)

_BLOCK, _GRADIENT_BLOCK = 20, 100  # iterations between visits to the host
_REACH = 8  # a start is dropped if this many more blocks like its last would leave it behind
_LONGEST_WAIT = 300  # iterations without a better fit, after which one population's losers will do
_LAST_START = 0.75  # of the iterations, after which no new start is begun
# Past this many multiplications an iteration, the starts compete on a sample of the episodes.
_MOST_WORK, _LEAST_SAMPLE = 1e8, 300
_FINALISTS = 4
_COVARIATE_COST = 10  # of a step that has a table of its own


@dataclasses.dataclass(frozen=True)
class Settings:
    """How hard to search. The first four are `fit`'s.

    Attributes:
        patience: The search ends after this many populations' worth of starts that did not win.
        report: Gets the number of states, the iterations so far and the best log-likelihood.
    """

    restarts: int = 16
    iterations: int = 3000
    tolerance: float = 1e-6
    optimizer: Any = None
    patience: float = 3
    report: Callable[[int, int, float], None] = lambda states, iterations, score: None


class Outcome(NamedTuple):
    """The fits, best first, and each running start's log-likelihood by the iterations done."""

    fits: Fits
    converged: bool
    history: dict[int, dict[int, float]]


def best_fits(
    family: Family,
    log: Log,
    settings: Settings,
    rng: np.random.Generator,
    given: Sequence[Parameters] = (),
) -> Outcome:
    """Search a family for its likeliest models, from the `given` starts and from random ones."""
    count, model, offset, report = (
        settings.restarts,
        family.template,
        log.offset(family),
        settings.report,
    )
    settings = dataclasses.replace(
        settings, report=lambda n, done, score: report(n, done, score - offset)
    )
    check_size(family, count)
    starts = np.stack([*given, *[family.origin] * count][:count])
    if len(given) < count:
        drawn = varied(family, blank_fits(family, starts), np.ones(count, bool), rng)
        starts[len(given) :] = drawn[len(given) :]
        informed = starts[len(given) : count - (count - len(given)) // 3]
        # A generator of its own, since how much it draws depends on this process's episodes.
        clustered = clustered_starts(family, log.counted(), informed, rng.spawn(1)[0])
        informed[:] = sharding.gathered(log.mesh, clustered)[0]
    climb = _by_em if settings.optimizer is None else _by_gradient
    episodes, steps = sharding.largest(log.mesh, len(log.data), int((log.data.steps + 1).sum()))
    work = steps * model.states * (model.states + len(model.spaces.channels or ())) * count
    work *= _COVARIATE_COST if model.effects else 1
    share = max(_MOST_WORK / work, _LEAST_SAMPLE / episodes)
    if share < 0.5 and count > _FINALISTS:
        rough = dataclasses.replace(
            settings, iterations=max(settings.iterations // 2, 1), tolerance=10 * settings.tolerance
        )
        early = climb(family, starts, log.sample(share, rng.spawn(1)[0]).batch(family), rough, rng)
        leaders = [family.soften(start, 1e-3) for start in distinct(early.fits)]
        starts = np.stack([*given[:1], *leaders * _FINALISTS][:_FINALISTS])
        left = max(settings.iterations - max(early.history), 1)
        settings = dataclasses.replace(settings, iterations=left, patience=0)
    return climb(family, starts, log.batch(family), settings, rng)


def climbed(family: Family, starts: Parameters, batch: Batch, iterations: int) -> Fits:
    """EM from each start, with the results on the host."""
    return _usable(family, _climb(family, starts, batch, np.int32(iterations + 1)))


def varied(family: Family, parents: Fits, afresh: np.ndarray, rng: np.random.Generator) -> Any:
    """A neighbour of each parent, or a random model where `afresh`."""
    return np.array(_vary(family, parents, afresh, device_key(rng)))


def device_key(rng: np.random.Generator) -> jax.Array:
    """A key for a compiled search."""
    bits = jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32))
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def blank_fits(family: Family, starts: Parameters) -> Fits:
    """`unscored`, on the host."""
    shapes = jax.eval_shape(lambda starts: unscored(family, starts), starts)
    return jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes)._replace(parameters=starts)


def best_first(fits: Fits) -> Fits:
    """In falling order of objective."""
    return take(fits, np.argsort(-fits.objective, kind="stable"))


def distinct(fits: Fits) -> Parameters:
    """Of fits that are best first, those that did not reach the same optimum as a better one."""
    scores = fits.objective[np.isfinite(fits.objective)]
    apart = np.diff(scores, prepend=np.inf) < -0.05 - 1e-6 * np.abs(scores)
    return fits.parameters[np.flatnonzero(apart)]


def _by_em(
    family: Family, starts: Parameters, batch: Batch, settings: Settings, rng: np.random.Generator
) -> Outcome:
    count, done, history = len(starts), 0, {}
    names, last = np.arange(count), np.full(count, -np.inf)
    record, record_at, losers, block = -np.inf, 0, 0, _BLOCK // 2
    while True:
        block = min(block, settings.iterations - done)
        fits, done = climbed(family, starts, batch, block), done + block
        history[done] = dict(zip(names.tolist(), fits.log_likelihood.tolist(), strict=True))
        leader = int(fits.objective.argmax())
        settings.report(family.template.states, done, float(fits.log_likelihood[leader]))
        best, gains = fits.objective[leader], _gains(fits.objective, last)
        close = settings.tolerance * max(1, abs(best)) * max(block / _BLOCK, 0.5)
        if best > record + 0.1 + 10 * close:
            record, record_at, losers = best, done, 0
        searching = count > 1 and losers < settings.patience * count
        searching &= losers < count or done < record_at + _LONGEST_WAIT
        searching &= done < _LAST_START * settings.iterations
        spent = (gains <= close) | (fits.objective + _REACH * gains < best)
        converged = bool(gains[leader] <= close)
        if (converged and not searching and spent.all()) or done >= settings.iterations:
            block = min(2 * _BLOCK, settings.iterations - done)
            if family.template.effects is not None and block:
                # The best score may be rounding's choice, with slopes that have further to go.
                fits, done = climbed(family, fits.parameters, batch, block), done + block
                history[done] = dict(zip(names.tolist(), fits.log_likelihood.tolist(), strict=True))
            return Outcome(best_first(fits), converged, history)

        if np.isfinite(last).any():
            block = _next_block(block, spent[np.isfinite(last)].mean() * (searching or converged))
        starts, last = fits.parameters, fits.objective
        renewed = spent & searching & (np.arange(count) != leader)
        if renewed.any():
            own = (rng.random(count) < 0.3) & np.isfinite(last)
            parents = take(fits, np.where(own, np.arange(count), leader))
            drawn = varied(family, parents, rng.random(count) < 0.3, rng)
            starts, last = starts.copy(), np.where(renewed, -np.inf, last)
            starts[renewed] = drawn[renewed]
            names[renewed] = names.max() + 1 + np.arange(renewed.sum())
            losers += renewed.sum()


def _by_gradient(
    family: Family, starts: Parameters, batch: Batch, settings: Settings, rng: np.random.Generator
) -> Outcome:
    state, best, converged, done, history = None, None, False, 0, {}
    while not converged and done < settings.iterations:
        block = min(_GRADIENT_BLOCK, settings.iterations - done)
        fits, state = gradient_ascent(
            family, starts, batch, np.int32(block), settings.optimizer, state
        )
        if best is not None:
            before = float(best.objective.max())
            gain = float(np.max(fits.objective)) - before
            converged = gain <= settings.tolerance * max(1, abs(before))
            fits = choose(fits.objective > best.objective, fits, best)
        best, done = _usable(family, fits), done + block
        history[done] = dict(enumerate(best.log_likelihood.tolist()))
        settings.report(family.template.states, done, float(best.log_likelihood.max()))
    assert best is not None
    return Outcome(best_first(climbed(family, best.parameters, batch, 0)), converged, history)


def _next_block(block: int, spent: float) -> int:
    """Momentum starts anew in each block, so they lengthen while few starts are `spent`."""
    factor = 2 if spent < 0.25 else 0.5 if spent > 0.6 else 1
    return int(np.clip(block * factor, _BLOCK // 2, 4 * _BLOCK))


def _usable(family: Family, fits: Fits) -> Fits:
    fits = jax.device_get(fits)
    if not np.isfinite(fits.objective).any():
        raise unusable(family)
    return fits


def _gains(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Each start's rise in the last block: huge if it is new, and 0 if it never scored."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(now.astype(float) - before, nan=0, posinf=1e100, neginf=0)
