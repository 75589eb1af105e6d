"""Starts built from the data: cluster the steps by what surrounds them, and count."""

import itertools
import math
import warnings
from typing import Any

import numpy as np

from omle_jax.base.arrays import float_type, take
from omle_jax.data.episodes import Episodes, excerpt
from omle_jax.families.base import Family, Parameters
from omle_jax.families.tabular import Tabular
from omle_jax.inference.encoding import Coded, encode
from omle_jax.inference.tables import coded_channels
from omle_jax.model.core import Channel, channels_of, emitting
from omle_jax.model.parameters import kinds_of, rows_of

_MOST_STEPS, _SAMPLES, _MOST_FEATURES = 5000, 8, 24
_MOST_MERGED = 16  # states, up to which a few spare clusters are made and then merged away
_POINTS_EACH = 150  # from which the clusters' centres are found
_BINS = 12  # in which a measurement is counted, to judge a merge


def clustered_starts(
    family: Family, data: Episodes, starts: Parameters, rng: np.random.Generator
) -> Parameters:
    """`starts`, each replaced if possible by a model whose states are clusters of steps."""
    model = family.template
    if not isinstance(family, Tabular) or emitting(model, family.rewards) is not model:
        return starts
    coded, states = encode(excerpt(data, _SAMPLES * _MOST_STEPS), model), model.states
    numbers = coded.numbers and coded.numbers.readings
    readings = (
        numbers[0].astype(float) + numbers[1] if numbers else np.zeros((*coded.steps.shape, 1, 0))
    )
    if not coded.steps.any():  # one row each, as in a latent class model
        ones = np.ones_like(coded.steps)
        coded, readings = (
            Coded(coded.first, coded.first[:, None], 0 * ones[:, None], ones),
            readings[:, [0, 0]],
        )
    readings = np.broadcast_to(
        readings[:, -coded.actions.shape[1] :], (*coded.actions.shape, readings.shape[2])
    )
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
    return np.bincount(np.ravel_multi_index(indices, shape), minlength=np.prod(shape)).reshape(
        shape
    )


def _features(
    codes: np.ndarray,
    values: np.ndarray,
    ranks: np.ndarray,
    inside: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """For every step: what it shows, what tends to follow that, and the mean of its neighbours'."""
    used, codes = np.unique(
        codes * len(codes) + np.arange(len(codes))[:, None, None], return_inverse=True
    )
    vectors = np.eye(len(used))
    if len(used) > _MOST_FEATURES:
        vectors = rng.normal(size=(len(used), _MOST_FEATURES)) / _MOST_FEATURES**0.5
    vectors = (vectors * rng.lognormal(0, 0.3, (len(used), 1))).astype(np.float32)
    own = vectors[codes].sum(0)
    for column, rank in zip(np.moveaxis(values, -1, 0), np.moveaxis(ranks, -1, 0), strict=True):
        # A reading, with its outliers drawn in, and its distance from the middle, for the scale.
        low, high = np.quantile(column[rank >= 0] if (rank >= 0).any() else 0, [0.01, 0.99])
        level = np.clip((column - low) / (high - low or 1), -0.2, 1.2) - 0.5
        parts = 2 * level, 3 * rng.random() ** 2 * (np.abs(rank - 0.5) - 0.25)
        own = np.concatenate([own, np.nan_to_num(np.stack(parts, -1))], -1, dtype=np.float32)
    own *= inside[..., None]
    before = codes[:, :, :-1].ravel()
    after = np.tile(own[:, 1:].reshape(-1, own.shape[-1]), (len(codes), 1))
    follows = np.stack([np.bincount(before, column, len(used)) for column in after.T], 1)
    follows = (follows / (np.linalg.norm(follows, axis=1, keepdims=True) + 1e-9)).astype(np.float32)
    width, step = rng.choice([2, 3, 7, 15, 41]), np.arange(inside.shape[1])
    first, last = np.clip([step - width // 2, step - width // 2 + width], 0, len(step))
    running = np.pad(own.cumsum(1), ((0, 0), (1, 0), (0, 0)))
    around = (running[:, last] - running[:, first]) / (last - first).astype(np.float32)[:, None]
    parts = zip(
        rng.dirichlet(np.ones(3)).tolist(), (own, follows[codes].sum(0), around), strict=True
    )
    return np.concatenate([weight * part[inside] for weight, part in parts], -1)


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
