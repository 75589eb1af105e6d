"""Whether episodes hold patterns that a model's states fail to carry.

If the model is right, nothing in the past predicts its forecast errors. So the errors are summed
within each of a few kinds of context, such as the last symbol and action, and compared with their
variance. It runs in NumPy on a bounded sample, and compiles nothing.
"""

import math
from collections.abc import Iterator

import numpy as np

from omle_jax.base.arrays import at_step
from omle_jax.data.episodes import Episodes, excerpt
from omle_jax.inference.encoding import Coded, code_shape, encode
from omle_jax.model.joint import channel_models
from omle_jax.model.pomdp import POMDP
from omle_jax.model.symbols import emitting, opening_emission, stacked, step_emission

_MOST_STEPS, _MOST_WORK = 20_000, 1e7
_LEAST_VARIANCE = 5  # below which a sum of errors is too far from normal to count
_SURPRISE = math.log(1e5)  # a right model fails one test with at most about e to the minus this


def too_few_states(model: POMDP, data: Episodes) -> bool:
    """Whether the past clearly predicts the errors of a model fitted to `data`."""
    model = emitting(model)
    parts = list(channel_models(model).values()) if model.spaces.channels else [model]
    left = model.states if model.emission_given == "move" else 1
    work = model.states * sum(model.states + left * part.spaces.symbols for part in parts)
    coded = encode(excerpt(data, int(min(_MOST_STEPS, _MOST_WORK / work))), model)
    inside = np.arange(coded.actions.shape[1]) < coded.steps[:, None]
    if not inside.any():
        return False
    first = coded.first.reshape(len(inside), -1).astype(np.int64)
    codes = coded.symbols.reshape(*inside.shape, -1).astype(np.int64)
    for index, (errors, variances) in enumerate(_errors(model, parts, first, codes, coded)):
        for context in _contexts(first, codes, coded.actions, index):
            if _predicts(context[inside], errors[inside], variances[inside]):
                return True
    return False


def _errors(
    model: POMDP, parts: list[POMDP], first: np.ndarray, codes: np.ndarray, coded: Coded
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each channel, `[N, L, codes]` errors and variances, given the channels before it."""
    belief = np.tile(np.asarray(model.initial, float), (len(first), 1))
    for part, seen in zip(parts, first.T, strict=False):
        if (table := opening_emission(part)) is not None:
            belief *= np.column_stack([table, np.ones(len(table))]).T[seen]
    transition, (tables, whole) = (
        stacked(model.transition, 3),
        zip(*map(_by_code, parts), strict=True),
    )
    forecasts = [np.zeros((*codes.shape[:2], len(mask)), np.float32) for mask in whole]
    episodes = np.arange(len(first))
    for step, actions in enumerate(coded.actions.T):
        moves = belief[:, :, None] * at_step(transition, step)[actions]
        moves = moves if model.emission_given == "move" else moves.sum(1, keepdims=True)
        for table, forecast, seen in zip(tables, forecasts, codes[:, step].T, strict=True):
            table = at_step(table, step)
            table = table[actions % len(table)]
            moves /= moves.sum((1, 2), keepdims=True) + 1e-300
            forecast[:, step] = np.einsum("nst,nstk->nk", moves, table)
            moves *= table[episodes, :, :, seen]
        belief = moves.sum(1)
    for mask, forecast, seen in zip(whole, forecasts, np.moveaxis(codes, -1, 0), strict=True):
        forecast, tested = forecast[..., mask], mask[seen][..., None]
        happened = seen[..., None] == np.flatnonzero(mask)
        yield tested * (happened - forecast), tested * forecast * (1 - forecast)


def _by_code(model: POMDP) -> tuple[np.ndarray, np.ndarray]:
    """The emissions with a column for each code, and which codes are wholly observed symbols."""
    table, shape = step_emission(model).astype(float), code_shape(model.spaces)
    whole = np.zeros(shape, bool)
    whole[tuple(map(slice, model.spaces.symbol_shape))] = True
    for axis in (-3, -2, -1):
        if shape[axis] > table.shape[axis]:
            table = np.concatenate([table, table.sum(axis, keepdims=True)], axis)
    return table.reshape(*table.shape[:4], -1), whole.ravel()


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
    yield (last * size + earlier(actions, 1)) * size + actions
    yield (last * size + first[:, [index % first.shape[1]]]) * size + actions
    if index:
        yield codes[..., index - 1]


def _predicts(context: np.ndarray, errors: np.ndarray, variances: np.ndarray) -> bool:
    """A chi-squared test, by the tail bound of Laurent and Massart (2000), Lemma 1."""
    order = np.argsort(context, kind="stable")
    groups = np.flatnonzero(np.diff(context[order], prepend=-1))
    sums, spread = (np.add.reduceat(values[order], groups) for values in (errors, variances))
    counted = spread >= _LEAST_VARIANCE
    # Halved, since the errors of two symbols can mirror each other.
    statistic, degrees = (sums[counted] ** 2 / spread[counted]).sum() / 2, counted.sum() / 2
    return bool(statistic > degrees + 2 * math.sqrt(degrees * _SURPRISE) + 2 * _SURPRISE)
