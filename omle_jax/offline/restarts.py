"""The search for the best fit to a fixed log.

A population of starts climbs in blocks of iterations. Some are built from the data, by clustering
the steps by what surrounds them and counting. A start that has converged, or cannot catch the
leader, gives its place to a new one: a neighbour of a good fit, or a random model.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import choose, float_type, take
from omle_jax.base.compilation import quick_jit
from omle_jax.data.episodes import Episodes, excerpt
from omle_jax.families.base import Family, Parameters
from omle_jax.families.model_class import check_size, unusable
from omle_jax.families.tabular import Tabular
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch
from omle_jax.inference.encoding import Coded, encode
from omle_jax.inference.tables import coded_channels
from omle_jax.model.core import Channel, channels_of
from omle_jax.model.parameters import kinds_of, rows_of
from omle_jax.offline.log import Log
from omle_jax.search.em import Fits, expectation_maximisation, gradient_ascent, new_starts, unscored

_climb, _vary = quick_jit(expectation_maximisation), quick_jit(new_starts)

_BLOCK, _GRADIENT_BLOCK = 20, 100  # iterations between visits to the host
_REACH = 8  # a start is dropped if this many more blocks like its last would leave it behind
_LONGEST_WAIT = 300  # iterations without a better fit, after which one population's losers will do
_LAST_START = 0.75  # of the iterations, after which no new start is begun
# Past this many multiplications an iteration, the starts compete on a sample of the episodes.
_MOST_WORK, _LEAST_SAMPLE = 1e8, 300
_FINALISTS = 4
_COVARIATE_COST = 10  # of a step that has a table of its own

_MOST_STEPS, _SAMPLES, _MOST_FEATURES = 5000, 8, 24
_MOST_MERGED = 16  # states, up to which a few spare clusters are made and then merged away
_POINTS_EACH = 150  # from which the clusters' centres are found
_BINS = 12  # in which a measurement is counted, to judge a merge


@dataclass(frozen=True)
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
    count, model = settings.restarts, family.template
    report, offset = settings.report, log.offset(family)
    settings = replace(settings, report=lambda n, done, score: report(n, done, score - offset))
    check_size(family, count)
    starts = np.stack([*given, *[family.origin] * count][:count])
    if len(given) < count:
        drawn = varied(family, unscored(family, starts), np.ones(count, bool), rng)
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
        half = max(settings.iterations // 2, 1)
        rough = replace(settings, iterations=half, tolerance=10 * settings.tolerance)
        early = climb(family, starts, log.sample(share, rng.spawn(1)[0]).batch(family), rough, rng)
        leaders = [family.soften(start, 1e-3) for start in distinct(early.fits)]
        starts = np.stack([*given[:1], *leaders * _FINALISTS][:_FINALISTS])
        left = max(settings.iterations - max(early.history), 1)
        settings = replace(settings, iterations=left, patience=0)
    return climb(family, starts, log.batch(family), settings, rng)


def climbed(family: Family, starts: Parameters, batch: Batch, iterations: int) -> Fits:
    """EM from each start, with the results on the host."""
    return _usable(family, _climb(family, starts, batch, np.int32(iterations + 1)))


def varied(family: Family, parents: Fits, afresh: np.ndarray, rng: np.random.Generator) -> Any:
    """A neighbour of each parent, or a random model where `afresh`."""
    return np.array(_vary(family, parents, afresh, device_key(rng)))


def device_key(rng: np.random.Generator) -> jax.Array:
    bits = jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32))
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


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


def clustered_starts(
    family: Family, data: Episodes, starts: Parameters, rng: np.random.Generator
) -> Parameters:
    """`starts`, each replaced if possible by a model whose states are clusters of steps."""
    model = family.template
    if not isinstance(family, Tabular) or family.seen_template is not model:
        return starts
    coded, states = encode(excerpt(data, _SAMPLES * _MOST_STEPS), model), model.states
    numbers = coded.numbers and coded.numbers.readings
    readings = np.zeros((len(coded.steps), 1, 0))
    if numbers:
        readings = numbers[0].astype(float) + numbers[1]
    if not coded.steps.any():  # one row each, as in a latent class model
        ones = np.ones_like(coded.steps)
        coded = Coded(coded.first, coded.first[:, None], 0 * ones[:, None], ones)
        readings = readings[:, [0, 0]]
    shape = *coded.actions.shape, readings.shape[2]
    readings = np.broadcast_to(readings[:, -shape[1] :], shape)
    coded, readings = take((coded, readings), coded.steps > 0)
    if states == 1 or coded.steps.sum() < 2 * states + 4:
        return starts
    count = max(_MOST_STEPS // coded.actions.shape[1], 1)
    channels, measured = coded_channels(model), [own for own in channels_of(model) if own.measured]

    def named(channel: Channel, table: Any, first: Any) -> dict[str, Any]:
        suffix = "" if channel.name is None else f"/{channel.name}"
        return {f"emission{suffix}": table, f"first_emission{suffix}": first}

    def start() -> np.ndarray:
        # Each start has its own sample, so that they do not all share one sample's accidents.
        sample, values = take((coded, readings), rng.permutation(len(coded.steps))[:count])
        inside = np.arange(sample.actions.shape[1]) < sample.steps[:, None]
        codes = sample.symbols.reshape(*inside.shape, -1).transpose(2, 0, 1).astype(int)
        clusters = states + (int(rng.integers(4)) if states <= _MOST_MERGED else 0)
        arrived, ranks = np.zeros(inside.shape, int), _ranks(values)
        arrived[inside] = _k_means(_features(codes, values, ranks, inside, rng), clusters, rng)
        left = np.concatenate([arrived[:, :1], arrived[:, :-1]], axis=1)
        square = len(model.spaces.actions), clusters, clusters
        moves = _counted(square, sample.actions[inside], left[inside], arrived[inside])
        bins = np.moveaxis(np.nan_to_num(ranks * _BINS, nan=_BINS).astype(int), -1, 0)
        sizes = [math.prod(own.digits) for _, own in channels] + [_BINS + 1] * len(bins)
        emitted = [
            _counted((clusters, size), arrived[inside], own[inside])
            for own, size in zip([*codes, *bins], sizes, strict=True)
        ]
        initial = _counted((clusters,), arrived[:, 0])
        merge = _merged(initial, moves, emitted, states)
        counts = {"initial": merge @ initial, "transition": merge @ moves @ merge.T}
        for (channel, (whole, size)), table in zip(channels, emitted, strict=False):
            table = (merge @ table).reshape(states, *size)[(slice(None), *map(slice, whole))]
            counts |= named(channel, table.reshape(states, -1), table.sum((2, 3)))
        share, tables = rng.choice([0.02, 0.2]), {}
        for name, own in rows_of(model).items():
            spread = (share * counts[name].sum(-1, keepdims=True) + 0.5) / own.shape[-1]
            tables[name] = counts[name] + spread * rng.exponential(size=own.shape)
        for channel, column in zip(measured, values[inside].T, strict=True):
            read, state = ~np.isnan(column), merge.argmax(0)[arrived[inside]]
            groups = [column[read & (state == s)] for s in range(states)]
            for name in named(channel, None, None).keys() & kinds_of(model) if read.any() else ():
                kind = kinds_of(model)[name]
                found = [kind.estimated(own if len(own) > 1 else column[read]) for own in groups]
                tables[name] = np.broadcast_to(found, kind.coordinates.shape)
        return family.member(tables)

    return np.array([start() for _ in starts], float_type()).reshape(starts.shape)


def _ranks(values: np.ndarray) -> np.ndarray:
    """The share of each measurement's readings that are below each one; NaN for a blank."""
    ranks = np.full(values.shape, np.nan)
    for column, own in zip(np.moveaxis(values, -1, 0), np.moveaxis(ranks, -1, 0), strict=True):
        read = ~np.isnan(column)
        own[read] = np.searchsorted(np.sort(column[read]), column[read]) / max(read.sum(), 1)
    return ranks


def _counted(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
    flat = np.ravel_multi_index(indices, shape)
    return np.bincount(flat, minlength=math.prod(shape)).reshape(shape)


def _features(
    codes: np.ndarray,
    values: np.ndarray,
    ranks: np.ndarray,
    inside: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """For every step: what it shows, what tends to follow that, and the mean of its neighbours'."""
    by_channel = codes * len(codes) + np.arange(len(codes))[:, None, None]
    used, codes = np.unique(by_channel, return_inverse=True)
    vectors = np.eye(len(used))
    if len(used) > _MOST_FEATURES:
        vectors = rng.normal(size=(len(used), _MOST_FEATURES)) / _MOST_FEATURES**0.5
    vectors = (vectors * rng.lognormal(0, 0.3, (len(used), 1))).astype(np.float32)
    own = vectors[codes].sum(0)
    for column, rank in zip(np.moveaxis(values, -1, 0), np.moveaxis(ranks, -1, 0), strict=True):
        # A reading, with its outliers drawn in, and its distance from the middle, for the scale.
        low, high = np.quantile(column[rank >= 0] if (rank >= 0).any() else 0, [0.01, 0.99])
        level = np.clip((column - low) / (high - low or 1), -0.2, 1.2) - 0.5
        both = 2 * level, 3 * rng.random() ** 2 * (np.abs(rank - 0.5) - 0.25)
        own = np.concatenate([own, np.nan_to_num(np.stack(both, -1))], -1, dtype=np.float32)
    own *= inside[..., None]
    before = codes[:, :, :-1].ravel()
    after = np.tile(own[:, 1:].reshape(-1, own.shape[-1]), (len(codes), 1))
    follows = np.stack([np.bincount(before, column, len(used)) for column in after.T], 1)
    follows = (follows / (np.linalg.norm(follows, axis=1, keepdims=True) + 1e-9)).astype(np.float32)
    width, step = rng.choice([2, 3, 7, 15, 41]), np.arange(inside.shape[1])
    first, last = np.clip([step - width // 2, step - width // 2 + width], 0, len(step))
    running = np.pad(own.cumsum(1), ((0, 0), (1, 0), (0, 0)))
    around = (running[:, last] - running[:, first]) / (last - first).astype(np.float32)[:, None]
    weights, parts = rng.dirichlet(np.ones(3)).tolist(), (own, follows[codes].sum(0), around)
    return np.concatenate([w * part[inside] for w, part in zip(weights, parts, strict=True)], -1)


def _k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's cluster, after a k-means++ start and a few of Lloyd's steps."""
    from scipy.cluster.vq import kmeans2, vq

    some = points[rng.permutation(len(points))[: _POINTS_EACH * count]]
    # The noise keeps equal points apart, of which k-means++ may otherwise run out.
    some += 1e-4 * rng.random((len(some), 1), np.float32)
    with warnings.catch_warnings(action="ignore"):  # an empty cluster only makes a poor start
        centres = kmeans2(some, count, 4, minit="++", check_finite=False, rng=rng)[0]
    return vq(points, centres, check_finite=False)[0]


def _merged(
    initial: np.ndarray, moves: np.ndarray, emitted: list[np.ndarray], states: int
) -> np.ndarray:
    """`[states, clusters]`: joins, again and again, the two that lose the least likelihood."""

    def score(counts: np.ndarray) -> np.ndarray:
        terms = counts * np.log((counts + 1e-9) / (counts.sum(-1, keepdims=True) + 1e-9))
        return terms.reshape(len(terms), -1).sum(1)

    merge = np.eye(moves.shape[1])
    while len(merge) > states:
        pairs = itertools.combinations(range(len(merge)), 2)
        tried = np.array([[*np.delete(merge, [a, b], 0), merge[a] + merge[b]] for a, b in pairs])
        joined = tried[:, None] @ moves @ tried[:, None].swapaxes(-1, -2)
        rest = sum(score(tried @ table) for table in (initial, *emitted))
        merge = tried[(score(joined) + rest).argmax()]
    return merge
