"""Starts built from the data: cluster the steps by what surrounds them, and count."""

import itertools
import warnings

import numpy as np

from omle_jax.base.arrays import take
from omle_jax.families.factors import normalised
from omle_jax.families.space import ModelSpace
from omle_jax.families.starts import Rng, fresh
from omle_jax.inference.encoding import Coded, code_shape
from omle_jax.model.family import Rows
from omle_jax.model.symbols import emitting

_MOST_STEPS = 6000
_MOST_FEATURES = 32
_MOST_MERGED = 16  # states, up to which a few spare clusters are made and then merged away


def informed(space: ModelSpace, coded: Coded, weights: np.ndarray, rng: Rng) -> Rows:
    """The tables that follow from treating clusters of steps as the hidden states."""
    from scipy.cluster.vq import kmeans2

    model = emitting(space.template, space.rewards)
    if model.spaces != space.template.spaces or not coded.steps.any():
        return fresh(space, rng)
    length = min(coded.actions.shape[1], _MOST_STEPS)
    count = min(_MOST_STEPS // length, 4 * len(weights))
    sample = take(coded, rng.choice(len(weights), count, p=weights / weights.sum(dtype=float)))
    symbols, actions = (
        sample.symbols[:, :length].astype(int),
        sample.actions[:, :length].astype(int),
    )
    inside = np.arange(length) < sample.steps[:, None]
    states, codes = model.states, code_shape(model.spaces)
    clusters = states + (rng.integers(4) if states <= _MOST_MERGED else 0)
    if inside.sum() <= clusters:
        return fresh(space, rng)

    features = _features(symbols, inside, rng)[inside]
    with warnings.catch_warnings(action="ignore"):  # an empty cluster is just a spare state
        labels = kmeans2(features, clusters, iter=4, minit="++", seed=rng)[1]
    arrived = np.zeros(symbols.shape, int)
    arrived[inside] = labels
    left = np.concatenate([arrived[:, :1], arrived[:, :-1]], axis=1)

    moves = np.zeros((len(model.spaces.actions), clusters, clusters))
    np.add.at(moves, (actions[inside], left[inside], arrived[inside]), 1)
    emitted = np.zeros((clusters, np.prod(codes)))
    np.add.at(emitted, (arrived[inside], symbols[inside]), 1)
    initial = np.bincount(arrived[inside[:, 0], 0], minlength=clusters)
    while len(initial) > states:
        merge = _cheapest_merge(moves, emitted)
        initial, moves, emitted = merge @ initial, merge @ moves @ merge.T, merge @ emitted
    whole = tuple(slice(size) for size in model.spaces.symbol_shape)
    emitted = emitted.reshape(states, *codes)[(slice(None), *whole)]
    counts = {
        "initial": initial,
        "transition": moves,
        "emission": emitted.reshape(states, -1),
        "first_emission": emitted.sum((2, 3)),
    }
    share, result = rng.choice([0.02, 0.2]), {}
    for name, table in space.origin.items():
        spread = (share * counts[name].sum(-1, keepdims=True) + 0.5) / table.shape[-1]
        result[name] = counts[name] + spread * rng.exponential(size=table.shape)
    return normalised(space, result)


def _cheapest_merge(moves: np.ndarray, emitted: np.ndarray) -> np.ndarray:
    """The matrix that joins the two clusters whose counts lose the least likelihood by it."""

    def score(counts: np.ndarray) -> float:
        return (counts * np.log((counts + 1e-9) / (counts.sum(-1, keepdims=True) + 1e-9))).sum()

    def joining(kept: int, freed: int) -> np.ndarray:
        merge = np.eye(len(emitted))
        merge[kept, freed] = 1
        return np.delete(merge, freed, axis=0)

    merges = itertools.starmap(joining, itertools.combinations(range(len(emitted)), 2))
    return max(merges, key=lambda merge: score(merge @ moves @ merge.T) + score(merge @ emitted))


def _features(symbols: np.ndarray, inside: np.ndarray, rng: Rng) -> np.ndarray:
    """For every step: its symbol, what tends to follow that, and a histogram of its neighbours."""
    from scipy.ndimage import uniform_filter1d

    used, symbols = np.unique(symbols, return_inverse=True)
    code = (
        np.eye(len(used))
        if len(used) <= _MOST_FEATURES
        else rng.normal(size=(len(used), _MOST_FEATURES))
    )
    code *= rng.lognormal(0, 0.3, (len(used), 1)) / np.linalg.norm(code, axis=1, keepdims=True)
    own = code[symbols] * inside[..., None]
    follows = np.zeros_like(code)
    np.add.at(follows, symbols[:, :-1], own[:, 1:])
    follows /= np.linalg.norm(follows, axis=1, keepdims=True) + 1e-9
    around = uniform_filter1d(own, rng.choice([2, 3, 7, 15, 41]), axis=1, mode="nearest")
    parts = own, follows[symbols], around
    mix = rng.dirichlet(np.ones(len(parts)))
    features = np.concatenate([w * part for w, part in zip(mix, parts, strict=True)], axis=-1)
    # The noise separates equal steps, so that there are always as many points as clusters.
    return features + 1e-3 * rng.normal(size=features.shape)
