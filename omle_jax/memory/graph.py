"""A model as a graph whose nodes are a symbol, the registers' values and a belief.

A node's key is its symbol and values. The first nodes are beliefs that the episodes went through.
Then every key that was met, or that the model can reach, has one node with its mean belief.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.memory.arrays import (
    TINY,
    at,
    in_chunks,
    places,
    put,
    rows,
    summed_by,
    uniform,
    with_rows,
)
from omle_jax.memory.branches import Branches, slot_cells
from omle_jax.memory.contexts import descended
from omle_jax.memory.population import Model
from omle_jax.memory.registers import Register, following, remembered, size_of, words_of
from omle_jax.memory.sizes import REGISTERS, REWARDS, Sizes
from omle_jax.memory.steps import REWARD, SEEN, Steps, World, going, inside

BLOCK = 64  # nodes
_RIDGE = 0.5  # the steps that every belief counts as known from
_COPIES = 4  # the most values of a register on trial that each get the beliefs
_UNLIKELY = 0.02  # a branch of this chance or less makes no new node


class Links(NamedTuple):
    """What a policy needs of a graph. Node `sizes.nodes` stands for none.

    Attributes:
        used: The nodes in use.
        nodes: By key, its node with the mean belief.
        successor, seen, paid: By slot, the next node, the symbol and the reward's bin. A slot
            without a symbol has `sizes.symbols`.
        opening: By first symbol, the first node.
        commonest: By symbol, its most visited node, which stands in for any that the graph lacks.
    """

    used: Any
    key: Int[Array, " N"]
    nodes: Int[Array, " keys"]
    successor: Int[Array, "slots A N"]
    seen: Int[Array, "slots A N"]
    paid: Int[Array, "slots A N"]
    slots: Any
    opening: Int[Array, " Y"]
    commonest: Int[Array, " Y"]


class Graph(NamedTuple):
    """The links, with their chances and pay.

    Attributes:
        depth: The earliest step at which a node's key was met.
        support: The steps that a node's action is known from; -1 if it was never tried.
        visits: Those that were taken under its own key.
        starts: The chance of each first node.
    """

    links: Links
    belief: Float[Array, "N S"]
    depth: Int[Array, " N"]
    contexts: Int[Array, "N A 2"]
    support: Float[Array, "N A"]
    visits: Float[Array, "N A"]
    chance: Float[Array, "slots A N"]
    pay: Float[Array, "slots A N"]
    starts: Float[Array, " N"]


def no_links(sizes: Sizes) -> Links:
    """A graph without nodes."""
    by_slot, zero = jnp.zeros((sizes.slots, sizes.actions, sizes.nodes), jnp.int16), jnp.int32(0)
    key, nodes, by_symbol = (
        jnp.full(size, sizes.nodes, jnp.int32)
        for size in (sizes.nodes, sizes.symbols * sizes.values, sizes.symbols)
    )
    slots = by_slot, by_slot + sizes.symbols, by_slot.astype(jnp.int8), zero
    return Links(zero, 0 * key, nodes, *slots, by_symbol, by_symbol)


def block_of(table: Array, slot: Array, start: Array, size: int) -> Array:
    """`[A, size]`, one slot of some nodes."""
    corner, shape = (slot, jnp.int32(0), start), (1, table.shape[1], size)
    return jax.lax.dynamic_slice(table, corner, shape, allow_negative_indices=False)[0]


def step_keys(sizes: Sizes, registers: Register, steps: Steps) -> Int[Array, "E L"]:
    """The key after each step, or one past the last where the episode has ended."""
    none = sizes.symbols * sizes.values

    def read(start: Array, found: Array) -> Array:
        own = rows(steps, start, sizes.chunk)
        key = _key(sizes, registers, own.seen, remembered(registers, own.words))
        return with_rows(found, start, jnp.where(going(own), key, none))

    return in_chunks(steps.episodes, sizes.chunk, read, jnp.full(steps.seen.shape, none, jnp.int32))


def graph_of(
    sizes: Sizes,
    model: Model,
    branches: Branches,
    steps: Steps,
    world: World,
    met: Int[Array, "E L"],
    final: Array,
    seed: Array,
) -> Graph:
    """The model's graph. `met` is `step_keys`, and a `final` graph has more beliefs."""
    total, actions, symbols, cells = sizes.nodes, sizes.actions, sizes.symbols, model.cells
    graph, points = _first_nodes(sizes, model, steps, met, final, seed)
    pool = jnp.where(np.arange(total) < points, graph.links.key, -1)[: sizes.final_points]
    roots, width = jnp.sqrt(graph.belief), size_of(model.registers)
    by_row = jnp.full(2 * symbols * (actions + 1), sizes.cells, jnp.int32)
    by_row = put(by_row, cells.row, cells.context, "set").reshape(2, symbols, actions + 1)
    gram = model.beliefs.gram
    ridge = (_RIDGE + 1e-5 * gram.max()) * np.eye(sizes.states, dtype=np.float32)[None]
    spread = jnp.linalg.inv(gram + ridge)

    # Where nothing depends on the last symbol, the beliefs that followed any symbol serve all.
    alike = (world.allowed == world.allowed.any(0)[None]).all(1) | ~world.allowed.any(1)
    pooled = ~model.sees.any() & (width == 1).all() & alike.all()

    def nearest(key: Array, belief: Array, own: Array, searches: Any) -> Array:
        """The node of this key that has the closest belief, by Hellinger distance."""
        root = jnp.sqrt(belief)

        def among(first: Array, best: tuple) -> tuple:
            keys = rows(pool, first, BLOCK)[:, None]
            same = (keys == key[None]) | (pooled & (keys >= 0))
            scores = jnp.where(same, rows(roots, first, BLOCK) @ root.T, -1)
            top, order = scores.max(0), np.arange(BLOCK, dtype=np.float32)[:, None]
            index = jnp.where(scores < top[None], 0, order).max(0).astype(jnp.int32)
            return jnp.maximum(best[0], top), jnp.where(top > best[0], first + index, best[1])

        start = (root * at(roots, own)).sum(-1), own
        return in_chunks(points * searches, BLOCK, among, start)[1]

    def link_block(carry: tuple[Array, Graph]) -> tuple[Array, Graph]:
        start, graph, count = jnp.minimum(carry[0], total - BLOCK), carry[1], carry[1].links.used
        key, belief, depth = rows((graph.links.key, graph.belief, graph.depth), start, BLOCK)
        symbol = key % symbols
        values = key[:, None] // _strides(sizes, model.registers)[None] % width[None]
        grows = (start + jnp.arange(BLOCK) < count) & (depth < world.horizon - 1)
        grows = (grows[None] & at(world.allowed, symbol).T).ravel()
        own = [at(by_row[channel, :, :actions], symbol * model.sees[channel]) for channel in (0, 1)]

        def descend(register: Array, contexts: Array) -> Array:
            return descended(cells, register, contexts, values[:, register, None, None])

        contexts = jax.lax.fori_loop(0, (width > 1).sum(), descend, jnp.stack(own, -1))

        def link_slot(slot: Array, graph: Graph) -> Graph:
            paid, seen = slot_cells(branches, contexts, slot)
            ends, left = (
                slot >= branches.rewards * branches.symbols,
                belief[None] * at(branches.probs, paid),
            )
            reached = left @ branches.moves[:actions].swapaxes(1, 2) * at(branches.probs, seen)
            mass = jnp.where(ends, left, reached).reshape(-1, sizes.states)
            chance, new, outcome = mass.sum(-1), *at(branches.outcome, jnp.stack([seen, paid]))
            pay = (belief[None] * at(branches.pay, paid)).sum(-1) / (left.sum(-1) + 1e-30)
            child, action = mass / (chance[:, None] + 1e-30), np.arange(actions, dtype=np.int32)
            last, code = at(world.codes, symbol)[None], at(world.codes, new)
            words = words_of(last, action[:, None], code, outcome, new != symbol[None])
            later = following(model.registers, jnp.tile(values, (actions, 1, 1)), words)
            later = _key(sizes, model.registers, new, later).ravel()
            wanted = (chance > _UNLIKELY) & grows & ~ends
            graph = _with_keys(graph, later, wanted, child, jnp.tile(depth + 1, actions))
            target = at(graph.links.nodes, later)
            target = jnp.where(target < total, target, at(graph.links.commonest, new.ravel()))
            shown = (seen < sizes.cells) & (paid < sizes.cells)

            def written(table: Array, part: Array) -> Array:
                part = part.reshape(1, actions, BLOCK).astype(table.dtype)
                corner = slot, jnp.int32(0), start
                return jax.lax.dynamic_update_slice(
                    table, part, corner, allow_negative_indices=False
                )

            links = graph.links
            links = links._replace(
                successor=written(
                    links.successor, jnp.where(ends, total, nearest(later, child, target, ~ends))
                ),
                seen=written(links.seen, jnp.where(shown, new, symbols)),
                paid=written(links.paid, outcome % REWARDS),
            )
            pay = written(graph.pay, pay + shown * at(world.prices, new))
            return graph._replace(links=links, chance=written(graph.chance, chance), pay=pay)

        graph = jax.lax.fori_loop(0, branches.slots, link_slot, graph)
        known = _support(sizes, model.soft, branches, contexts, belief, spread)
        contexts, known = with_rows((graph.contexts, graph.support), start, (contexts, known))
        return jnp.minimum(start + BLOCK, count), graph._replace(contexts=contexts, support=known)

    start = jnp.int32(0), graph
    graph = jax.lax.while_loop(lambda now: now[0] < now[1].links.used, link_block, start)[1]

    symbol, links = jnp.arange(symbols, dtype=jnp.int32), graph.links
    words = words_of(0, jnp.int32(actions), world.codes, 0, np.True_)
    values = following(model.registers, jnp.zeros((symbols, REGISTERS), jnp.int32), words)
    key = _key(sizes, model.registers, symbol, values)
    opening = jnp.where(at(links.nodes, key) < total, at(links.nodes, key), links.commonest)
    cell = jnp.arange(sizes.cells, dtype=jnp.int32)
    opens = (cell < cells.used) & (cells.context == by_row[SEEN, 0, actions])
    cell = put(0 * symbol + sizes.cells, jnp.where(opens, cells.outcome, symbols), cell, "set")
    opening = nearest(
        key, branches.moves[actions, :, 0][None] * at(branches.probs, cell), opening, 1
    )
    starts = summed_by((steps.lengths > 0) / steps.episodes, at(opening, steps.seen[:, 0]), total)
    visits = at(graph.visits, at(links.nodes, links.key))
    links = links._replace(slots=branches.slots, opening=opening)
    return graph._replace(links=links, visits=visits, starts=starts)


def _strides(sizes: Sizes, registers: Register) -> Array:
    return sizes.symbols * (jnp.cumprod(size_of(registers)) // size_of(registers))


def _key(sizes: Sizes, registers: Register, symbol: Array, values: Array) -> Array:
    strides = _strides(sizes, registers)
    return symbol + sum(values[..., index] * strides[index] for index in range(REGISTERS))


def _first_nodes(
    sizes: Sizes, model: Model, steps: Steps, met: Array, final: Array, seed: Array
) -> tuple[Graph, Array]:
    """A graph of the beliefs and keys that the episodes went through, not yet linked, and how many
    of its nodes are beliefs."""
    total, actions, keys, sample = (
        sizes.nodes,
        sizes.actions,
        sizes.symbols * sizes.values,
        model.beliefs,
    )
    time = np.arange(sizes.length, dtype=np.int32)[None]
    depth = put(jnp.full(keys, sizes.length, jnp.int32), met, time, "min")
    room = jnp.maximum(final * (total - 2 * (depth < sizes.length).sum()), sizes.points)
    chosen, real, first, copied = _drawn_beliefs(sizes, model, met, room, seed)
    depth = put(depth, copied, jnp.where(real, at(depth, first), sizes.length), "min")
    points = real.sum(dtype=jnp.int32)
    nodes, count = places(depth < sizes.length, total, points)
    key = jnp.pad(copied * real, (0, total - sizes.final_points))
    key = put(key, nodes, jnp.arange(keys, dtype=jnp.int32), "set")
    node = at(jnp.append(nodes, total), met)
    belief = put(jnp.zeros((total, sizes.states)), (node, model.path.astype(jnp.int32)), 1.0)
    held = at(sample.belief, chosen) * real[:, None]
    belief = put(belief.at[: sizes.final_points].add(held), at(nodes, copied), 1e-3 * held)
    taken = jnp.where(inside(steps), steps.actions, actions)[:, 1:]
    visits = put(jnp.zeros((total, actions)), (node[:, :-1], taken), 1.0)

    number = jnp.arange(total, dtype=jnp.int32)
    rank = jnp.minimum(visits.sum(1), 30000).astype(jnp.int32) * total + number
    symbol = jnp.where((number < count) & (number >= points), key % sizes.symbols, sizes.symbols)
    commonest = put(jnp.full(sizes.symbols, -1, jnp.int32), symbol, rank, "max")
    commonest = jnp.where(commonest < 0, total, commonest % total)
    links = no_links(sizes)._replace(used=count, key=key, nodes=nodes, commonest=commonest)
    by_slot = jnp.zeros(links.successor.shape)
    graph = Graph(
        links, belief / (belief.sum(1, keepdims=True) + TINY), at(depth, key),
        jnp.full((total, actions, 2), sizes.cells, jnp.int32), 0 * visits, visits,
        by_slot, by_slot, jnp.zeros(total),
    )  # fmt: skip
    return graph, points


def _drawn_beliefs(
    sizes: Sizes, model: Model, met: Array, room: Array, seed: Array
) -> tuple[Array, Array, Array, Array]:
    """For each node of a belief: its bucket in the sample, whether it is in use, the key that it
    was held under, and the key that it is given."""
    sample, node = model.beliefs, jnp.arange(sizes.final_points, dtype=jnp.int32)
    lots = jnp.sqrt(sample.hits) / -jnp.log(uniform(seed, 0, len(sample.hits)))
    lots, chosen = jax.lax.top_k(lots * model.soft, sizes.final_points)
    # A register on trial has values that no episode has met, so each belief is given them all.
    width = jnp.where(model.trial < REGISTERS, at(size_of(model.registers), model.trial), 1)
    width = jnp.where(width <= _COPIES, width, 1)
    source, copy = jnp.divmod(node, width)
    chosen, real = at(chosen, source), (at(lots, source) > 0) & (node < room)
    key = at(met.ravel(), at(sample.position, chosen)) * real
    stride = at(_strides(sizes, model.registers), model.trial)
    value = key // stride % width
    return chosen, real, key, key + ((value + copy) % width - value) * stride


def _with_keys(graph: Graph, key: Array, wanted: Array, belief: Array, depth: Array) -> Graph:
    """The graph with a node for each of the wanted keys that has none."""
    links, total, none = graph.links, len(graph.depth), len(graph.links.nodes)
    # Of those that want the same key, the first gets it.
    claim = jnp.arange(len(key), dtype=jnp.int32) - len(key)
    nodes = put(
        links.nodes, jnp.where(wanted & (at(links.nodes, key) == total), key, none), claim, "min"
    )
    wanted = at(nodes, key) == claim
    place, count = places(wanted, total, links.used)
    nodes = put(nodes, jnp.where(wanted, key, none), place, "set")
    return graph._replace(
        links=links._replace(used=count, key=put(links.key, place, key, "set"), nodes=nodes),
        belief=put(graph.belief, place, belief, "set"),
        depth=put(graph.depth, place, depth, "set"),
    )


def _support(
    sizes: Sizes,
    soft: Array,
    branches: Branches,
    contexts: Array,
    belief: Array,
    spread: Array,
) -> Float[Array, "N A"]:
    """The counts of the contexts. A belief unlike those in which the action was taken has fewer."""
    paid, seen = contexts[..., REWARD], contexts[..., SEEN]
    goes = (at(branches.goes_on, paid) * belief[:, None]).sum(-1) > 0.3
    by_symbol = jnp.where(goes[..., None] & ~soft, at(branches.visits, seen), jnp.inf)
    counts = jnp.minimum(at(branches.visits, paid), by_symbol)
    counts = 1 / (belief[:, None] / (counts + 1)).sum(-1).clip(1e-9) - 1
    informed = 1 / ((belief[None] @ spread) * belief[None]).sum(-1).T.clip(1e-9) - _RIDGE
    counts = jnp.where(soft, jnp.minimum(counts, informed), counts)
    never = (paid == sizes.cells) | ((seen == sizes.cells) & goes)
    return jnp.where(never, -1, jnp.maximum(counts, 0))
