"""From a task's observations to symbols, whose codes have a field for each part.

A register can then name one part, whatever the others are. A part that is noise is left out, so
observations that differ only in it are one symbol.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from omle_jax.base.arrays import namespace
from omle_jax.memory.registers import CODE, CODE_BITS
from omle_jax.memory.sizes import Sizes
from omle_jax.memory.steps import World
from omle_jax.model.task import Task

_MOST_PARTS = 32  # beyond which an observation is taken whole
_FIELDS, _MASKS = 20, 12
_ENDLESS = 10**6  # steps
_LAGS = 6


def parts_of(labels: Sequence[Any]) -> Int[np.ndarray, "N P"]:
    """Each label's parts, numbered from 1 in the order met, with 0 throughout for None.

    A label without parts, or with too many, is its own one part.
    """
    known = [label for label in labels if label is not None]
    count = len(jax.tree.leaves(known[0])) if known else 0
    leaves = [jax.tree.leaves(label) for label in known] if 1 < count <= _MOST_PARTS else []
    if not leaves or any(len(own) != count for own in leaves):
        return np.arange(len(labels))[:, None]
    parts = np.zeros((len(labels), count), int)
    real = np.array([label is not None for label in labels])
    for column, values in enumerate(zip(*leaves, strict=True)):
        numbers: dict[Any, int] = {}
        parts[real, column] = [numbers.setdefault(value, len(numbers) + 1) for value in values]
    return parts


def numbered(parts: Int[np.ndarray, "N P"]) -> Int[np.ndarray, " N"]:
    """A number for each distinct row, in the order met."""
    _, first, inverse = np.unique(parts, axis=0, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse.ravel()]


def prices_of(task: Task) -> Any:
    """What each observation, and last none, is known to pay at every step."""
    xp = namespace(task.reward)
    if task.reward is None or task.reward.ndim > 1:
        return np.zeros(len(task.spaces.observations) + 1)
    return xp.pad(task.reward, (0, 1))


def world_of(task: Task, sizes: Sizes, parts: Int[np.ndarray, "Y P"], prices: Any) -> World:
    """What a round is told, for symbols that have these parts and prices."""
    xp, count, actions = namespace(task, prices), len(parts), len(task.spaces.actions)
    parts = parts - parts.min(0)
    radices = parts.max(0) + 1
    parts, radices = parts[:, radices > 1], radices[radices > 1].tolist()
    bits = [(radix - 1).bit_length() for radix in radices]
    if not 1 < len(bits) <= _MASKS // 2 or sum(bits) > CODE_BITS:
        parts, radices, bits = np.arange(count)[:, None], [count], [CODE_BITS]
    shifts = np.cumsum([0, *bits[:-1]])
    own = [
        (shift, 2**size - 1, radix)
        for shift, size, radix in zip(shifts, bits, radices, strict=True)
    ]
    masks = [each for shift, mask, _ in own for each in (mask << shift, CODE)]
    # A part of many values is also copied by a few of its bits, which mostly tell its values apart.
    own += [(shift + low, 7, 8) for shift, _, radix in own if radix > 24 for low in (0, 2)]
    fields = [(word, *own[index % len(own)]) for index in range(6) for word in (0, index % 3 > 0)]
    fields += [(0, CODE_BITS, 1023, actions), (1, CODE_BITS, 63, 0)] * (_FIELDS // 2 - 6)

    def padded(values: Any, size: int, kind: Any = np.float32) -> Any:
        return xp.pad(xp.asarray(values), (0, size - len(values))).astype(kind)

    costs = np.zeros(actions) if task.cost is None else task.cost
    declared = task.spaces.rewards or (-np.inf,) if task.reward is None else task.reward
    return World(
        padded((parts << shifts).sum(1), sizes.symbols, np.int32),
        np.array(fields, np.int32),
        np.resize(masks, _MASKS).astype(np.int32),
        np.outer(np.arange(sizes.symbols) < count, np.arange(sizes.actions) < actions),
        padded(prices, sizes.symbols),
        padded(costs, sizes.actions),
        xp.asarray(xp.max(xp.asarray(declared)) - costs.min(), np.float32),
        np.asarray(min(task.horizon, _ENDLESS), np.int32),
        xp.asarray(task.discount, np.float32),
    )


def noise_parts(
    parts: Int[np.ndarray, "N L P"], actions: Any, outcomes: Any, lengths: Any
) -> tuple[int, ...]:
    """The parts that vary freely, that nothing recent predicts, and that predict nothing.

    `actions` and `outcomes` are `[N, L]`, those of the step that led to each observation.
    """
    time = np.arange(parts.shape[1])[None]
    inside = time < lengths[:, None]
    noise: list[int] = []
    for index in range(parts.shape[2]):
        own = parts[..., index]
        others = np.delete(parts, [*noise, index], 2).reshape(own.size, -1)
        if not others.size or np.bincount(own[inside]).max() > 0.8 * inside.sum():
            continue
        rest = numbered(others).reshape(own.shape)
        step = np.roll(rest, 1, 1) * (actions.max() + 1) + actions
        # Each is a target, what it is known to depend on, what may add to that, and from when.
        tests = [(own, 0 * own, np.roll(own, 1, 1), 1), (own, 0 * own, step, 1)]
        tests += [(own, 0 * own, rest, 0), (own, step, np.roll(own, 1, 1), 1)]
        earlier = [(np.roll(own, lag, 1), max(lag, 1)) for lag in range(_LAGS)]
        for cause, lag in [*earlier, (own[:, :1] + 0 * own, 1)]:
            tests += [(outcomes, actions, cause, lag), (outcomes, step, cause, lag)]
            tests += [(rest, step, cause, lag)]
        if not any(
            _informs(*(each[inside & (time >= lag)] for each in test)) for *test, lag in tests
        ):
            noise.append(index)
    return tuple(noise)


def _informs(target: np.ndarray, given: np.ndarray, cause: np.ndarray) -> bool:
    """Whether the Dirichlet evidence for a target rises, in some row of `given`, with `cause`."""
    from scipy.special import gammaln

    if not len(target):
        return False
    given = np.unique(given, return_inverse=True)[1]
    cells, cell, pooled = np.unique(
        given * (target.max() + 1) + target, return_inverse=True, return_counts=True
    )
    share = (pooled / np.bincount(given)[cells // (target.max() + 1)])[cell]
    _, rows, totals = np.unique(
        given * (cause.max() + 1) + cause, return_index=True, return_counts=True
    )
    _, own, counts = np.unique(
        cell * (cause.max() + 1) + cause, return_index=True, return_counts=True
    )
    plain, best = np.bincount(given, np.log(share)), -np.inf
    for weight in 1.0, 10.0:
        prior = weight * share[own]
        split = np.bincount(given[own], gammaln(prior + counts) - gammaln(prior))
        split -= np.bincount(given[rows], gammaln(weight + totals) - gammaln(weight))
        best = max(best, (split - plain).sum(), (split - plain).max() - np.log(len(plain)))
    return best > 4
