"""The error in a graph's values that comes from its few beliefs."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.memory.arrays import at, in_chunks, rows, summed_by, with_rows
from omle_jax.memory.branches import Branches, slot_cells
from omle_jax.memory.graph import BLOCK, Graph, block_of
from omle_jax.memory.sizes import Sizes
from omle_jax.memory.steps import REWARD, World


def value_errors(
    sizes: Sizes,
    graph: Graph,
    branches: Branches,
    world: World,
    worth: Any,
    gamma: Any,
    sweeps: Any,
) -> Float[Array, "A N"]:
    """What an action's value loses by taking each next node's belief for the true one.

    It comes from a backup of α-vectors along the graph. `worth` is the pay of a step never tried.
    """
    moves, successor = branches.moves[: sizes.actions], graph.links.successor
    by_context = summed_by(branches.pay[:-1], branches.context, sizes.cells + 1)

    def sweep(done: Array, state: tuple) -> tuple:
        vectors = state[0]
        untried = jnp.minimum(worth * (1 - gamma ** (done + 1.0)) / (1 - gamma), worth)

        def block(start: Array, new: tuple) -> tuple:
            own = graph.belief, graph.contexts, graph.links.key, graph.support
            belief, contexts, key, support = rows(own, start, BLOCK)

            def by_symbol(slot: Array, sums: Array) -> Array:
                seen = slot_cells(branches, contexts, slot)[1]
                ahead = at(vectors, block_of(successor, slot, start, BLOCK).astype(jnp.int32))
                price = at(world.prices, at(branches.outcome, seen))[..., None]
                return sums + at(branches.probs, seen) * (price + gamma * ahead)

            def by_reward(reward: Array, value: Array) -> Array:
                first = reward * branches.symbols
                ahead = jax.lax.fori_loop(first, first + branches.symbols, by_symbol, 0 * value)
                paid = slot_cells(branches, contexts, first)[0]
                return value + at(branches.probs, paid) * (ahead @ moves)

            value = at(by_context, contexts[..., REWARD].T)
            value = jax.lax.fori_loop(0, branches.rewards, by_reward, value)
            value = jnp.where(support.T[..., None] < 0, untried, value)
            quality = (value * belief[None]).sum(-1)
            best = jnp.where(at(world.allowed, key % sizes.symbols).T, quality, -jnp.inf).argmax(0)
            earlier = (belief * rows(vectors, start, BLOCK)).sum(1)
            return with_rows(new, start, (at(value, best, jnp.arange(BLOCK)), quality.T, earlier))

        return in_chunks(graph.links.used, BLOCK, block, state)

    start = 0 * graph.belief, 0 * graph.support, 0 * graph.starts
    _, quality, values = jax.lax.fori_loop(0, sweeps, sweep, start)
    values = jnp.append(values, 0)

    def less_slot(slot: Array, error: Array) -> Array:
        ahead = at(values, successor[slot].astype(jnp.int32))
        return error - graph.chance[slot] * (graph.pay[slot] + gamma * ahead)

    return jax.lax.fori_loop(0, branches.slots * (sweeps > 0), less_slot, quality.T)
