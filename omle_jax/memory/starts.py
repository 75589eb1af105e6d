"""New starts for the soft states: many at once, or some merged and some split."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from omle_jax.memory.arrays import TINY, summed_by, uniform
from omle_jax.memory.contexts import Cells
from omle_jax.memory.sizes import Sizes
from omle_jax.memory.steps import SEEN
from omle_jax.memory.tables import Layout, Matrix, split_tables, totals


def varied(
    sizes: Sizes,
    cells: Cells,
    layout: Layout,
    counts: Matrix,
    fresh: Any,
    size: Array,
    seed: Array,
) -> Matrix:
    """Counts near these. If `fresh`, every state is spread over the first `size`."""
    states, count, noise = sizes.states, sizes.soft_cells, uniform(seed, 0, 6)
    state = np.arange(states, dtype=np.int32)
    use = split_tables(sizes, counts)[1].sum((0, 2))
    merges = jnp.where(noise[0] < 0.7, 1 + noise[1] ** 2 * (use > 0).sum() / 3, 0).astype(jnp.int32)
    merge = _merged(counts, use, merges, seed)

    # The states that leave most to chance are split first, into states that are not in use.
    doubles, splitting = noise[2] > 0.9, (noise[2] < 0.4) | (merges == 0)
    splits = jnp.where(doubles, states, splitting * (1 + noise[3] ** 2 * (use > 0).sum() / 2))
    entropy = (counts * jnp.log((totals(layout, counts) + TINY) / (counts + TINY))).sum(0) @ merge
    lots = 0.7 * jnp.log(-jnp.log(uniform(seed, 2, states))) - jnp.log(entropy + 1e-3)
    used = use @ merge > 0
    order = _ranks(jnp.where(used, lots, jnp.inf))
    twin = (order[:, None] == jnp.cumsum(~used)[None] - 1) & ~used[None]
    twin &= ((order + 1 <= splits) & used)[:, None]
    spread = jnp.where(fresh, (state < size)[None] * 1.0, np.eye(states, dtype=np.float32) + twin)
    spread = merge @ (spread / spread.sum(1, keepdims=True))
    half, touched = twin.any(0), fresh | twin.any(0) | twin.any(1)
    emission, moves = split_tables(sizes, counts @ spread)
    moves = spread.T[None] @ moves
    total = totals(layout, jnp.concatenate([emission, moves.reshape(-1, states)]))

    # The new states either seldom change, as a hidden cue does, or each lean to one symbol.
    sticky = jnp.where(fresh, noise[4] < jnp.where(size <= 4, 0.6, 0.15), noise[4] < 0.2)
    sticky |= doubles & ~fresh
    apart = (half[:, None] != half[None]) & touched[:, None] & touched[None]
    apart = sticky & jnp.where(fresh, state[:, None] != state[None], apart)
    later = (np.arange(sizes.actions + 1) < sizes.actions)[:, None, None]
    moves *= jnp.where(apart[None] & later, 0.03 / jnp.where(fresh, size / 2, 1), 1)
    symbol = jnp.where(cells.channel == SEEN, cells.outcome, sizes.symbols)[:count]
    running = jnp.cumsum(summed_by(emission.sum(1), symbol, sizes.symbols) ** 0.7)
    own = (running[:, None] < ((state + noise[5]) / size * running[-1])[None]).sum(0)
    emission *= jnp.where(fresh & ~sticky & (symbol[:, None] == own[None]), 20, 1)

    pairs = jnp.tile(touched[:, None] | touched[None], (sizes.actions + 1, 1))
    singles = jnp.broadcast_to(touched * jnp.where(sticky, 0.7, 0.3), emission.shape)
    heat = jnp.concatenate([singles, pairs * jnp.where(sticky, 0.3, 1.0)])
    counts = jnp.concatenate([emission, moves.reshape(-1, states)])
    counts *= jnp.exp(heat * 3.5 * (uniform(seed, 3, *counts.shape) - 0.5))
    counts *= total / (totals(layout, counts) + TINY)
    # The first state is drawn from state 0's row.
    return counts.at[-states:].set(counts[-states:].sum(1, keepdims=True) * (state == 0)[None])


def _merged(counts: Matrix, use: Array, merges: Array, seed: Array) -> Array:
    """The matrix that joins so many states, each to the larger one that is most like it."""
    state, roots = np.arange(len(use)), jnp.sqrt(counts / (counts.sum(0) + TINY))
    loss = (1.01 - roots.T @ roots) * use[:, None] * use[None] / (use[:, None] + use[None] + TINY)
    rank = _ranks(-use)
    loss = jnp.where((rank[:, None] > rank[None]) & (use[:, None] > 0), loss, jnp.inf)
    least = loss.min(1)
    merged = (_ranks(least * (0.5 + uniform(seed, 1, len(use)))) < merges) & (least < jnp.inf)
    merge = (jnp.where(merged, loss.argmin(1), state)[:, None] == state[None]).astype(jnp.float32)
    return merge @ merge


def _ranks(values: Array) -> Array:
    earlier = np.tri(len(values), k=-1, dtype=bool)
    return ((values[None] < values[:, None]) | (earlier & (values[None] == values[:, None]))).sum(1)
