"""Whether episodes hold patterns that a model's states fail to carry.

If the model is right, nothing in the past predicts its forecast errors. So the errors are summed
within each of a few kinds of context, such as the last symbol and action, and compared with their
variance. It runs in NumPy on a bounded sample, and compiles nothing.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.data.episodes import Episodes, excerpt
from omle_jax.inference.encoding import encode
from omle_jax.inference.posterior import Chain, filter_step
from omle_jax.inference.tables import coded_channels
from omle_jax.model.bins import bin_labels
from omle_jax.model.core import bin_indices, binned, emitting
from omle_jax.model.pomdp import POMDP

_MOST_STEPS, _MOST_WORK = 20_000, 1e7
_LEAST_VARIANCE = 5  # below which a sum of errors is too far from normal to count
CLEARLY = math.log(1e5)


def too_few_states(model: POMDP, data: Episodes) -> bool:
    """Whether the past clearly predicts the errors of a model fitted to `data`."""
    return surprise(model, data) > CLEARLY


def surprise(model: POMDP, data: Episodes) -> float:
    """How well the past predicts a model's errors. If it is right, each test gives more than x with
    a probability of at most about e to the minus x."""
    model = jax.device_get(emitting(model))
    work = sum(own.later[0, 0].size for own, _ in coded_channels(model)) + 2 * model.states**2
    model, data = _in_quartiles(model, excerpt(data, int(min(_MOST_STEPS, _MOST_WORK / work))))
    coded = encode(data, model)
    chain = Chain(model, coded)
    inside, found = chain.inside[:, 1:], [0.0]
    if not inside.any():
        return 0.0
    first = coded.first.reshape(len(inside), -1).astype(np.int64)
    codes = coded.symbols.reshape(*inside.shape, -1).astype(np.int64)
    for index, (errors, variances) in enumerate(_errors(chain, codes)):
        terms = np.stack([errors[inside], variances[inside]], 1)
        found += [
            _surprise(own[inside], terms) for own in _contexts(first, codes, coded.actions, index)
        ]
    return max(found)


def _in_quartiles(model: POMDP, data: Episodes) -> tuple[POMDP, Episodes]:
    """The model and the episodes with each measurement as the quarter that it falls in."""
    if not data.spaces.measured:
        return model, data
    labels, columns = dict(data.spaces.channels or ()), data.padded()
    for name, values in zip(data.spaces.measured, columns.measurements.T, strict=True):
        values = 0 if np.isnan(values).all() else values[~np.isnan(values)]
        labels[name] = bin_labels(np.unique(np.quantile(values, [0.25, 0.5, 0.75])))
    bins = dataclasses.replace(data.spaces, channels=tuple(labels.items()))
    seen = bin_indices(columns.observations, columns.measurements, data.spaces, bins)
    columns = dataclasses.replace(columns, observations=seen, measurements=None, remainders=None)
    data = replaced(data, stored=columns.with_remainders(), spaces=bins, flat_width=None)
    return binned(model, bins), data


def _errors(chain: Chain, codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each channel, `[N, L, symbols]` errors and variances, given the channels before it."""
    emission, moves = chain.tables.emission, chain.tables.transition
    step, taken = chain.steps[None], chain.coded.actions
    shown = [
        emission[step % len(emission), taken % emission.shape[1], ..., own].astype(float)
        for own in np.moveaxis(chain.symbols, -1, 0)
    ]
    # The plain recursion, since the exact filter takes longer than a small fit to run in NumPy or
    # to compile. A fitted model rules out too little for underflow to matter.
    beliefs = [filter_step(*chain.opening()).probabilities.T[:, None]]
    for operators in (moves[step % len(moves), taken] * math.prod(shown)).swapaxes(0, 1)[:-1]:
        mass = beliefs[-1] @ operators
        beliefs.append(mass / (mass.sum(2, keepdims=True) + 1e-300))
    moves = chain.moves(np.stack(beliefs)[:, :, 0].swapaxes(1, 2).astype(np.float32))
    for index, (channel, (sizes, digits)) in enumerate(coded_channels(chain.model)):
        whole = np.zeros(digits, bool)  # the codes of symbols that were wholly observed
        whole[tuple(map(slice, sizes))] = True
        forecast, seen = chain.expected(moves, channel.later), codes[..., index, None]
        tested, happened = whole.ravel()[seen], seen == np.flatnonzero(whole)
        yield tested * (happened - forecast), tested * forecast * (1 - forecast)
        moves = moves * shown[index].astype(np.float32)
        moves /= moves.sum((2, 3), keepdims=True) + 1e-30


def _contexts(
    first: np.ndarray, codes: np.ndarray, actions: np.ndarray, index: int
) -> Iterator[np.ndarray]:
    """`[N, L]` numbers that stand for things known before each step of one channel."""
    own, size = codes[..., index], max(codes.max(), first.max(), int(actions.max())) + 2

    def earlier(values: np.ndarray, lag: int) -> np.ndarray:
        return np.pad(values + 1, ((0, 0), (lag, 0)))[:, :-lag]

    last, actions = earlier(own, 1), actions.astype(np.int64)
    yield last * size + actions
    yield (last * size + earlier(own, 2)) * size + actions
    if actions.any():
        yield actions
        yield (last * size + earlier(actions, 1)) * size + actions
    yield (last * size + first[:, [index % first.shape[1]]]) * size + actions
    if index:
        yield codes[..., index - 1]


def _surprise(context: np.ndarray, terms: np.ndarray) -> float:
    """A chi-squared test of `[T, 2, symbols]` errors and variances, by the tail bound of Laurent
    and Massart (2000), Lemma 1."""
    order = np.argsort(context.astype(np.min_scalar_type(context.max())), kind="stable")
    groups = np.flatnonzero(np.diff(context[order], prepend=-1))
    sums, spread = np.add.reduceat(terms[order], groups).swapaxes(0, 1)
    counted = spread >= _LEAST_VARIANCE
    # Halved, since the errors of two symbols can mirror each other.
    statistic, degrees = (sums[counted] ** 2 / spread[counted]).sum() / 2, counted.sum() / 2
    # The x at which the statistic is degrees + 2 √(degrees x) + 2 x.
    return max(math.sqrt(max(2 * statistic - degrees, 0)) - math.sqrt(degrees), 0) ** 2 / 4
