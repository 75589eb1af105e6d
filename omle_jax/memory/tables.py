"""From counts to probabilities, and the evidence for a model.

A model's tables are one matrix, with a column for each soft state. Its rows are the cells and then
the transitions, by action and next state.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.memory.arrays import TINY, at, log_rising, summed_by
from omle_jax.memory.contexts import CONCENTRATION, Cells
from omle_jax.memory.sizes import Sizes
from omle_jax.memory.steps import MOVE

# The weights that a channel's prior may have: from rows that are certain to rows that are alike.
_WEIGHTS = np.array([0.02, 0.1, 0.5, 2.5, 12, 60, 1000], np.float32)
_STAYS = 0.2  # the prior's chance that a soft state is kept

Matrix = Float[Array, "rows states"]


class Layout(NamedTuple):
    """For each row of the matrix, as in `Cells`. Its `kind` is its channel and outcome."""

    context: Array
    root: Array
    kind: Array
    channel: Array


def layout_of(sizes: Sizes, cells: Cells, count: int, states: int) -> Layout:
    """The first `count` cells, and the transitions among so many states."""
    move = np.arange((sizes.actions + 1) * states, dtype=np.int32)
    channel = jnp.append(cells.channel[:count], 0 * move + MOVE)
    kind = channel * sizes.outcomes + jnp.append(cells.outcome[:count], move % states)
    context = jnp.append(cells.context[:count], count + move - move % states)
    return Layout(context, jnp.append(cells.root[:count], count + move), kind, channel)


def split_tables(sizes: Sizes, matrix: Matrix) -> tuple[Array, Array]:
    """A soft model's emissions by cell, and its transitions as `[action, to, from]`."""
    moves = matrix[sizes.soft_cells :].reshape(-1, sizes.states, sizes.states)
    return matrix[: sizes.soft_cells], moves


def totals(layout: Layout, counts: Matrix) -> Matrix:
    """For each entry, the sum over its context."""
    return at(summed_by(counts, layout.context, len(counts)), layout.context)


def complete_likelihood(layout: Layout, counts: Matrix) -> Array:
    """The highest log-likelihood of these counts."""
    return (counts * jnp.log((counts + TINY) / (totals(layout, counts) + TINY))).sum()


def estimated(
    sizes: Sizes, layout: Layout, counts: Matrix, weights: Float[Any, " 3"]
) -> tuple[Matrix, Float[Array, " 3"]]:
    """The probabilities, and each channel's log evidence, under priors of these weights.

    A context leans on its root, that on its state's other rows, and those on all states' rows. So
    what is learned in one place serves the others.
    """
    size, states = counts.shape
    pooled, weight = summed_by(counts, layout.root, size), at(weights, layout.channel)[:, None]
    total = totals(layout, pooled)
    lent = pooled * (weight + 1) / (weight + jnp.maximum(total, 1))
    lent = summed_by(lent, layout.kind, 3 * sizes.outcomes).reshape(3, sizes.outcomes, states)
    lent_in_all, overall = lent.sum(1, keepdims=True), lent.sum(2, keepdims=True) + TINY
    stays = (np.arange(3) == MOVE)[:, None, None] * _STAYS
    same = np.eye(sizes.outcomes, states, dtype=np.float32)[None] * (lent_in_all > 0.5)
    overall = (1 - stays) * overall / overall.sum(1, keepdims=True) + stays * same
    base = (lent + overall) / (lent_in_all + 1)
    prior = weight * at(base.reshape(-1, states), layout.kind) + TINY
    root = at((pooled + prior) / (total + weight), layout.root)
    own = (counts + CONCENTRATION * root) / (totals(layout, counts) + CONCENTRATION)
    probs = jnp.where((layout.root != np.arange(size))[:, None], own, root)

    first = (layout.context == np.arange(size))[:, None]
    terms = log_rising(prior, pooled) - first * log_rising(weight, total)
    occam = (log_rising(overall + TINY, lent) - lent * jnp.log(base + TINY)).sum((1, 2))
    occam -= log_rising(1.0, lent_in_all).sum((1, 2))
    return probs, summed_by(terms.sum(1), layout.channel, 3) + occam


def scored(sizes: Sizes, layout: Layout, counts: Matrix) -> tuple[Matrix, Array]:
    """The probabilities and the log evidence, with the best weight for each channel's prior."""

    def attempt(kept: tuple[Matrix, Array], weight: Any) -> tuple[Any, None]:
        probs, evidence = estimated(sizes, layout, counts, jnp.full(3, weight))
        evidence -= 0.3 * jnp.abs(jnp.log(weight / CONCENTRATION))
        better = at(evidence > kept[1], layout.channel)[:, None]
        return (jnp.where(better, probs, kept[0]), jnp.maximum(evidence, kept[1])), None

    probs, evidence = jax.lax.scan(attempt, (counts, jnp.full(3, -jnp.inf)), _WEIGHTS)[0]
    return probs, evidence.sum()
