"""Random numbers: the host's from a JAX key, which cost no compilation, and categorical draws from
given uniform numbers, so that one code serves NumPy and a trace."""

import bisect
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omle_jax.base.checks import check_key

# Up to this many entries, comparing with whole rows costs less than bisecting them.
_FEW_ENTRIES = 4096


def seed_of(key: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(check_key(key)))


def generator(key: Any, *salt: int) -> np.random.Generator:
    """A NumPy generator. Each `salt` gives another stream from the same key."""
    return np.random.default_rng([*seed_of(key).tolist(), *salt])


def entry(table: Any, *index: Any) -> Any:
    """`table[index]`, where an axis of size 1 ignores its index."""
    sizes = zip(table.shape, index, strict=False)
    return table[tuple([position if size > 1 else 0 for size, position in sizes])]


def draw(table: Any, index: tuple[Any, ...], uniform: Any) -> Any:
    """The quantile at `uniform` of the row `entry(table, *index)`: one, or `[N]` in NumPy.

    An entry of probability zero is never drawn, even where rounding leaves a row short of 1.
    """
    if isinstance(uniform, float) and isinstance(table, np.ndarray):
        # For one row, plain Python is several times quicker than NumPy.
        sums = list(itertools.accumulate((entry(table, *index) if index else table).tolist()))
        return bisect.bisect_right(sums, uniform * sums[-1])
    if isinstance(uniform, np.ndarray):
        return _drawn_together(np.asarray(table), index, uniform)
    probs = entry(jnp.asarray(table), *index)
    totals = jnp.cumsum(probs)
    beyond = (probs > 0) & (totals > uniform * totals[-1])
    return jnp.where(beyond.any(), beyond.argmax(), probs.argmax())


def _drawn_together(table: np.ndarray, index: tuple[Any, ...], uniforms: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(uniforms), np.intp)
    for size, position in zip(table.shape[:-1], index, strict=True):
        if size > 1:
            rows = rows * size + position
    width = table.shape[-1]
    if len(rows) * width < table.size:
        table = np.broadcast_to(entry(table, *index), (len(rows), width))
        rows = np.arange(len(rows))
    totals = table.reshape(-1, width).cumsum(1, dtype=np.float64)
    targets = uniforms * totals[:, -1][rows]
    if len(rows) * width <= _FEW_ENTRIES:
        return (totals[rows] <= targets[:, None]).sum(1)
    totals, first = totals.ravel(), rows * width
    found = first.copy()
    while width > 1:
        half = width // 2
        found += half * (totals[found + (half - 1)] <= targets)
        width -= half
    return found - first
