"""Drawing the beliefs at which the bounds are improved."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from omle_jax.planning.problem import IMPOSSIBLE, Step

# Beliefs whose fingerprints are this close count as one.
SAME = 1e-11
# However much a step is discounted, it may have this many beliefs.
NARROWEST = 16


class Sample(NamedTuple):
    """Beliefs `[B, S]`, how often each is reached, and how far apart the bounds are there."""

    beliefs: np.ndarray
    weight: np.ndarray
    gap: np.ndarray


def fingerprint(beliefs: np.ndarray) -> np.ndarray:
    """A fixed linear map of each belief to a number from 0 to 1, to sort and match them by."""
    return beliefs @ _direction(beliefs.shape[1])


def keys(beliefs: np.ndarray) -> np.ndarray:
    """A number for each belief, the same for those that count as one."""
    return np.rint(fingerprint(beliefs) / SAME)


@lru_cache(maxsize=8)
def _direction(states: int) -> np.ndarray:
    return np.random.default_rng(0).random(states)


def width_at(depth: int, width: int, discount: float) -> int:
    """A step's error counts by its discount, and its cost grows as its width squared."""
    return max(int(width * discount ** (depth / 3)), min(width, NARROWEST))


def belief_bytes(states: int, seen: int) -> int:
    """What one belief of a sweep with no horizon takes, with its node and that node's equations."""
    return states * (80 + 8 * min(seen, 10)) + 64 * seen


def truncated(beliefs: np.ndarray, least: float) -> np.ndarray:
    """The beliefs without the states that they give less than `least` times their largest."""
    beliefs = np.where(beliefs < least * beliefs.max(1, keepdims=True), 0, beliefs)
    return beliefs / beliefs.sum(1, keepdims=True)


def next_beliefs(
    step: Step,
    sample: Sample,
    own: np.ndarray,
    optimistic: np.ndarray,
    optimism: float,
    exploration: float,
    rng: np.random.Generator,
) -> Iterator[Sample]:
    """The beliefs that follow the policy's `own` action, the upper bound's and a random one.

    Those have 1, `optimism` and `exploration` times a belief's weight.
    """
    each, share = np.arange(len(own)), np.zeros((len(own), step.actions))
    share[each, rng.integers(step.actions, size=len(each))] = exploration
    share[each, optimistic] = optimism
    share[each, own] = 1
    for rows, out in step.outcomes(sample.beliefs, share > 0):
        parent = rows[out.parent]
        weight = sample.weight[parent] * share[parent, out.action] * out.chance
        beliefs = out.widened(weight > 0, step.states)
        yield Sample(beliefs, weight[weight > 0], np.ones(len(beliefs)))


def resampled_stream(parts: Iterable[Sample], width: int, rng: np.random.Generator) -> Sample:
    """`resampled` as the parts come, so that memory follows `width` and not the branching."""
    pool: list[Sample] = []
    for part in parts:
        if sum(len(sample.beliefs) for sample in pool) > 4 * width:
            pool = [resampled(pool, 2 * width, rng)]
        pool.append(part)
    return resampled(pool, width, rng)


def resampled(parts: list[Sample], width: int, rng: np.random.Generator) -> Sample:
    """Merge equal beliefs, and draw `width` of them by weight times gap, the largest first.

    This is priority sampling (Duffield, Lund and Thorup, 2007): large items are certain to stay,
    and each small one that stays takes on the weight of those that go.
    """
    beliefs, weight, gap = (
        parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    )
    _, kept, group = np.unique(keys(beliefs), return_index=True, return_inverse=True)
    weight, gap = np.bincount(group, weight, len(kept)), gap[kept]
    size = np.maximum(weight * gap, IMPOSSIBLE)
    priority = size / (1 - rng.random(len(size)))
    order = np.argsort(-priority)
    if len(order) > width:
        size = np.maximum(size, priority[order[width]])
    order = order[:width]
    return Sample(beliefs[kept[order]], size[order] / gap[order], gap[order])
