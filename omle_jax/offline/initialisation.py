"""Starts built from the data: cluster the steps by what surrounds them, and count."""

import itertools

import numpy as np

from omle_jax.base.arrays import float_type, take
from omle_jax.data.episodes import Episodes, excerpt
from omle_jax.families.base import Family, Parameters
from omle_jax.families.tabular import Tabular
from omle_jax.inference.encoding import encode
from omle_jax.inference.tables import coded_channels
from omle_jax.model.symbols import emitting

_MOST_STEPS, _SAMPLES, _MOST_FEATURES = 5000, 8, 24
_MOST_MERGED = 16  # states, up to which a few spare clusters are made and then merged away


def clustered_starts(
    family: Family, data: Episodes, starts: Parameters, rng: np.random.Generator
) -> Parameters:
    """`starts`, each replaced if possible by a model whose states are clusters of steps."""
    model = family.template
    if not isinstance(family, Tabular) or emitting(model, family.rewards) is not model:
        return starts
    coded, states = encode(excerpt(data, _SAMPLES * _MOST_STEPS), model), model.states
    coded = take(coded, coded.steps > 0)
    if states == 1 or coded.steps.sum() < 2 * states + 4:
        return starts
    names = [name for name, _ in family.layout.shapes if name.startswith("emission")]
    # Each emission table's codes and symbols, as (observation, reward, ending).
    shapes = [(codes.digits, codes.sizes) for _, codes in coded_channels(model)]

    count = max(_MOST_STEPS // coded.actions.shape[1], 1)

    def start() -> np.ndarray:
        # Each start has its own sample, so that they do not all share one sample's accidents.
        sample = take(coded, rng.permutation(len(coded.steps))[:count])
        inside = np.arange(sample.actions.shape[1]) < sample.steps[:, None]
        codes = sample.symbols.reshape(*inside.shape, -1).transpose(2, 0, 1).astype(int)
        clusters = states + (int(rng.integers(4)) if states <= _MOST_MERGED else 0)
        arrived = np.zeros(inside.shape, int)
        arrived[inside] = _k_means(_features(codes, inside, rng), clusters, rng)
        left = np.concatenate([arrived[:, :1], arrived[:, :-1]], axis=1)
        square = len(model.spaces.actions), clusters, clusters
        moves = _counted(square, sample.actions[inside], left[inside], arrived[inside])
        emitted = [
            _counted((clusters, int(np.prod(size))), arrived[inside], own[inside])
            for own, (size, _) in zip(codes, shapes, strict=True)
        ]
        initial = _counted((clusters,), arrived[:, 0])
        merge = _merged(initial, moves, emitted, states)
        counts = {
            "initial": merge @ initial,
            "transition": merge @ moves @ merge.T,
        }
        for name, table, (size, whole) in zip(names, emitted, shapes, strict=True):
            table = (merge @ table).reshape(states, *size)[(slice(None), *map(slice, whole))]
            counts[name], counts[f"first_{name}"] = table.reshape(states, -1), table.sum((2, 3))
        share, tables = rng.choice([0.02, 0.2]), {}
        for name, shape in family.layout.shapes:
            spread = (share * counts[name].sum(-1, keepdims=True) + 0.5) / shape[-1]
            tables[name] = counts[name] + spread * rng.exponential(size=shape)
        return family.layout.normalised(family.layout.pack(tables))

    return np.array([start() for _ in starts], float_type()).reshape(starts.shape)


def _counted(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
    return np.bincount(np.ravel_multi_index(indices, shape), minlength=np.prod(shape)).reshape(
        shape
    )


def _features(codes: np.ndarray, inside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For every step: its symbols, what tends to follow them, and the mean of its neighbours'."""
    used, codes = np.unique(
        codes * len(codes) + np.arange(len(codes))[:, None, None], return_inverse=True
    )
    vectors = np.eye(len(used))
    if len(used) > _MOST_FEATURES:
        vectors = rng.normal(size=(len(used), _MOST_FEATURES)) / _MOST_FEATURES**0.5
    vectors = (vectors * rng.lognormal(0, 0.3, (len(used), 1))).astype(np.float32)
    own = vectors[codes].sum(0) * inside[..., None]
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
    squares = np.einsum("nf,nf->n", points, points)
    nearest, centres = np.full(len(points), 1e9), []
    for _ in range(count):
        odds = nearest.clip(1e-9).cumsum()
        centres.append(points[np.searchsorted(odds, rng.random() * odds[-1])])
        nearest = np.minimum(
            nearest, squares - (2 * points @ centres[-1] - centres[-1] @ centres[-1])
        )
    means = np.array(centres)
    for _ in range(4):
        labels = ((means**2).sum(1) - 2 * (points @ means.T)).argmin(1)
        members = np.eye(count, dtype=points.dtype)[labels]
        means = members.T @ points / members.sum(0).clip(1)[:, None]
    return labels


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
