"""A model's rows as the planner reads them: the branches that follow an action.

Every action has the same slots. Most stand for a reward's cell with a symbol's, and the last for
the rewards that end the episode.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.memory.arrays import TINY, at, summed_by
from omle_jax.memory.contexts import follows_action
from omle_jax.memory.population import Model
from omle_jax.memory.sizes import REWARDS, Sizes
from omle_jax.memory.steps import REWARD, SEEN, Steps
from omle_jax.memory.tables import split_tables


class Branches(NamedTuple):
    """By cell, or by context at its first cell. A last row stands for what was never tried.

    Attributes:
        pay: A cell's probability times its mean pay.
        visits, tries: The counts of a context, and those of its root.
        goes_on: The chance that a context does not end the episode.
        going: The cells of a context that do not end the episode. They come first.
        rewards, symbols, slots: The slots for rewards and for symbols, and all that are in use.
    """

    probs: Float[Array, "X+1 S"]
    pay: Float[Array, "X+1 S"]
    visits: Float[Array, "X+1 S"]
    tries: Float[Array, " X+1"]
    goes_on: Float[Array, "X+1 S"]
    moves: Float[Array, "A+1 S S"]
    context: Int[Array, " X"]
    outcome: Int[Array, " X+1"]
    width: Int[Array, " X+1"]
    going: Int[Array, " X+1"]
    rewards: Int[Array, ""]
    symbols: Int[Array, ""]
    slots: Int[Array, ""]


def branches_of(sizes: Sizes, model: Model, steps: Steps) -> Branches:
    """Rewards that find no slot share the last, and symbols that find none are left out."""
    size, cells, first = sizes.cells, model.cells, np.eye(1, sizes.states, dtype=np.float32)
    cell = np.arange(size, dtype=np.int32)
    real, rank, paying = cells.used > cell, cell - cells.context, cells.channel == REWARD

    def by_cell(matrix: Array) -> Array:
        soft = jnp.pad(matrix[: sizes.soft_cells], ((0, size - sizes.soft_cells), (0, 0)))
        return jnp.where(model.soft, soft, matrix.ravel()[:size, None] * first) * real[:, None]

    goes = real & paying & (cells.outcome < REWARDS)
    going = summed_by(goes.astype(jnp.int32), cells.context, size + 1)
    endings = jnp.max(real * paying * (cells.width - at(going, cells.context)))
    symbols = jnp.max(real * (cells.channel == SEEN) * follows_action(sizes, cells) * cells.width)
    symbols = jnp.clip(symbols, 1, sizes.slots - endings)
    rewards = jnp.clip(going.max(), 1, (sizes.slots - endings) // symbols)

    counts, probs = by_cell(model.fit.counts), by_cell(model.fit.probs)
    probs *= (paying | ~follows_action(sizes, cells) | (rank < symbols))[:, None]
    probs /= at(summed_by(probs, cells.context, size), cells.context) + 1e-30
    sums = summed_by(jnp.stack([steps.pay, 1 + 0 * steps.pay], -1), model.of[..., REWARD], size)
    pooled = at(summed_by(sums, cells.root, size), cells.root)
    mean = (sums[:, 0] + 1e-3 * pooled[:, 0] / (pooled[:, 1] + TINY)) / (sums[:, 1] + 1e-3)
    place = jnp.where(goes, cells.context + jnp.minimum(rank, rewards - 1), cell)
    visits = summed_by(counts, cells.context, size + 1)
    tries = summed_by(visits[:-1, 0], cells.root, size + 1)
    moves = jnp.where(model.soft, split_tables(sizes, model.fit.probs)[1], (first * first.T)[None])
    return Branches(
        summed_by(probs, place, size + 1),
        summed_by(probs * mean[:, None], place, size + 1),
        visits,
        at(tries, jnp.append(cells.root, size)),
        summed_by(probs * goes[:, None], cells.context, size + 1),
        moves / (moves.sum(1, keepdims=True) + 1e-30),
        cells.context,
        jnp.append(cells.outcome, 0),
        jnp.append(cells.width, 0),
        going,
        rewards,
        symbols,
        rewards * symbols + endings,
    )


def slot_cells(branches: Branches, contexts: Int[Array, "N A 2"], slot: Any) -> tuple[Array, Array]:
    """`[A, N]` twice: the cells of a slot's reward and symbol, or the last row for none."""
    paid, seen, none = contexts[..., REWARD].T, contexts[..., SEEN].T, len(branches.width) - 1
    ending, going = slot - branches.rewards * branches.symbols, at(branches.going, paid)
    reward = jnp.where(ending < 0, slot // branches.symbols, going + ending)
    rank = slot % branches.symbols
    there = reward < jnp.where(ending < 0, going, at(branches.width, paid))
    shown = (rank < at(branches.width, seen)) & (ending < 0)
    return jnp.where(there, paid + reward, none), jnp.where(shown, seen + rank, none)
