"""Soft memory: hidden states, fitted by the gradient of the likelihood.

A reward is emitted by the state that its action leaves, and a symbol by the state that it reaches.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import take
from omle_jax.inference import passes, sharding
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Channel, Tables
from omle_jax.memory.arrays import TINY, at, hashed, in_chunks, put, rows, uniform, with_rows
from omle_jax.memory.registers import Register, remembered
from omle_jax.memory.rules import Rules
from omle_jax.memory.sizes import REGISTERS, Sizes
from omle_jax.memory.steps import REWARD, SEEN, Steps, before, going, inside
from omle_jax.memory.tables import Layout, Matrix, estimated, split_tables, totals

_SAMPLE = 6000  # steps
_TOLERANCE = 0.1  # nats


class Beliefs(NamedTuple):
    """Beliefs that the episodes went through, one for each bucket of a hash.

    Attributes:
        position: Where in the log it was held, or -1.
        hits: How often a belief fell in its bucket.
        gram: For each action, the sum of the outer products of the beliefs in which it was taken.
        paid: The log-likelihood of the rewards, each given all before it.
    """

    belief: Float[Array, "B S"]
    position: Int[Array, " B"]
    hits: Float[Array, " B"]
    gram: Float[Array, "A S S"]
    paid: Any


def no_beliefs(sizes: Sizes) -> Beliefs:
    """Before any episode is read."""
    buckets, states = 8 * sizes.points, sizes.states
    gram, position = jnp.zeros((sizes.actions, states, states)), jnp.full(buckets, -1, jnp.int32)
    return Beliefs(jnp.zeros((buckets, states)), position, jnp.zeros(buckets), gram, jnp.zeros(()))


def coded(sizes: Sizes, steps: Steps, of: Array) -> Coded:
    """The episodes for the kernel, which reads each reward with the step before its own."""
    blank, of = sizes.soft_cells, jnp.minimum(of, sizes.soft_cells)
    paid = jnp.pad(of[:, 1:, REWARD], ((0, 0), (0, 1)), constant_values=blank)
    first, symbols = jnp.full((len(of), 2), blank, jnp.int32), jnp.stack([paid, of[..., SEEN]], -1)
    codes = Coded(first, symbols, steps.actions, going(steps).sum(1, dtype=jnp.int32))
    return _dealt(sizes, codes)


def _dealt(sizes: Sizes, tree: Any) -> Any:
    """Rows in such an order that every device's share begins with rows that are in use."""
    if sizes.mesh is None:
        return tree
    return take(tree, np.arange(sizes.episodes).reshape(-1, sizes.mesh.size).T.ravel())


def expected_counts(
    sizes: Sizes, probs: Matrix, codes: Coded, weights: Float[Array, " E"]
) -> tuple[Array, Matrix]:
    """The log-likelihood, and its gradient by the logarithm of each probability."""
    (emission, moves), count = split_tables(sizes, probs), sizes.soft_cells
    columns, channel = jnp.tile(emission.T, (1, 1, 2)), Channel((count, 1, 1), (count + 1, 1, 1))
    tables = Tables(
        jnp.eye(1, sizes.states), columns, moves.swapaxes(1, 2)[None, None],
        columns[None, None, None], (channel, channel),
    )  # fmt: skip

    def share(tables: Tables, codes: Coded, weights: Array) -> Any:
        return passes.run(tables, codes, weights[None], gradient=True, growing=True)[::2]

    total, slopes = sharding.summed(sizes.mesh, share, tables, codes, _dealt(sizes, weights))
    by_cell, by_move = slopes.emission[0, 0, 0, 0].T, slopes.transition[0, 0].swapaxes(1, 2)
    slope = jnp.concatenate([by_cell[:count] + by_cell[count:], by_move.reshape(-1, sizes.states)])
    return total[0], probs * slope


def fitted(
    sizes: Sizes,
    rules: Rules,
    layout: Layout,
    counts: Matrix,
    codes: Coded,
    steps: Steps,
    iterations: tuple[Array, Array],
    seed: Array,
) -> tuple[Matrix, Array]:
    """The expected counts after some iterations on samples of the episodes and some on them all,
    and the entropy of the hidden paths.

    An iteration is EM's step, which is the natural gradient's, with momentum in the logits.
    """
    played = steps.episodes > np.arange(sizes.episodes)
    share = jnp.minimum(_SAMPLE / steps.lengths.sum(), 1)
    weights, rough, last = jnp.array([1, rules.sharing, 1]), iterations[0], sum(iterations)

    def iterate(state: tuple) -> tuple:
        done, counts, _, earlier, before = state
        step = estimated(sizes, layout, counts, weights)[0]
        # A momentum of 3/4 by square roots, which are many times quicker than a power.
        root = jnp.sqrt(jnp.clip(step / (earlier + TINY), 0.2, 5))
        ahead = step * root * jnp.sqrt(root)
        ahead *= totals(layout, step) / (totals(layout, ahead) + TINY)
        steady = (
            (rules.momentum > 0) & (done > 0) & (done < last - 1) & ((share == 1) | (done > rough))
        )
        probs, sampling = jnp.where(steady, ahead, step), (done < rough) & (share < 1)
        sample = jnp.where(sampling, (uniform(seed, done, len(played)) < share) / share, 1)
        total, new = expected_counts(sizes, probs, codes, played * sample)
        settled = ~sampling & (jnp.abs(total - before) < _TOLERANCE) & (done > rough // 3)
        counts = jnp.where(sampling, 0.3 * counts + 0.7 * new, new)
        return jnp.where(settled, last, done + 1), counts, probs, step, total

    start = jnp.int32(0), counts, counts, counts, 0.0
    _, counts, probs, _, total = jax.lax.while_loop(lambda now: now[0] < last, iterate, start)
    return counts, total - (counts * jnp.log(probs + TINY)).sum()


def path_counts(sizes: Sizes, steps: Steps, of: Array, path: Array, count: Array) -> Matrix:
    """The counts of the first `count` episodes, had they taken these paths."""
    cells, states = sizes.soft_cells, sizes.states
    size = (cells + (sizes.actions + 1) * states) * states

    def tally(start: Array, counts: Array) -> Array:
        cell, state, actions = rows((of, path, steps.actions), start, sizes.chunk)
        state = state.astype(jnp.int32)
        emitted = cell * states + jnp.stack([before(state), state], -1)
        moved = (cells + actions * states + state) * states + before(state)
        index = jnp.concatenate([emitted, moved[..., None]], -1)
        real = jnp.concatenate([cell, cell[..., SEEN:]], -1) < cells
        real &= (start + jnp.arange(sizes.chunk) < count)[:, None, None]
        return put(counts, jnp.where(real, index, size), 1.0)

    return in_chunks(count, sizes.chunk, tally, jnp.zeros(size)).reshape(-1, states)


def sampled_path(
    sizes: Sizes,
    probs: Matrix,
    registers: Register,
    steps: Steps,
    of: Array,
    count: Array,
    seed: Array,
) -> tuple[Int[Array, "E L"], Beliefs]:
    """A draw of every step's state given its episode, and a sample of the distinct beliefs.

    A path outlasts any change of the cells, so it is what a model keeps between rounds.
    """
    emission, moves = split_tables(sizes, probs)
    emission = jnp.concatenate([emission, jnp.ones_like(emission[:1])]) + TINY
    states, ahead = sizes.states, moves.reshape(-1, sizes.states).T

    def forward(belief: Array, step: Any) -> tuple[Array, Any]:
        cell, action, moved = step
        left = belief * at(emission, cell[:, REWARD])
        paid = left.sum(1, keepdims=True)
        left /= paid
        new = at((left @ ahead).reshape(len(left), -1, states), jnp.arange(len(left)), action)
        new = jnp.where(moved[:, None], new * at(emission, cell[:, SEEN]) + TINY * TINY, left)
        new /= new.sum(1, keepdims=True)
        return new, (left, new, paid)

    def backward(state: Array, step: Any) -> tuple[Array, Any]:
        left, action, moved, chance = step
        odds = left * jnp.where(moved[:, None], at(moves, action, state) + TINY, 1)
        running = odds @ np.tri(states, dtype=np.float32).T
        drawn = (running[:, :-1] < chance[:, None] * running[:, -1:]).sum(1, dtype=jnp.int32)
        return drawn, drawn

    def chunk(start: Array, carry: tuple) -> tuple:
        own, cell = rows((steps, of), start, sizes.chunk)
        inputs = cell.swapaxes(0, 1), own.actions.T, going(own).T
        first = jnp.broadcast_to(jnp.eye(1, states), (sizes.chunk, states))
        last, (lefts, beliefs, paid) = jax.lax.scan(forward, first, inputs)
        later = jax.tree.map(
            lambda each, end: jnp.concatenate([each[1:], end[None]]),
            (lefts, *inputs[1:]),
            (last, inputs[1][0], np.zeros(sizes.chunk, bool)),
        )
        chances, end = uniform(seed, start, sizes.length, sizes.chunk), 0 * inputs[1][0]
        drawn = jax.lax.scan(backward, end, (*later, chances), reverse=True)[1]
        held = hashed(remembered(registers, own.words), np.arange(REGISTERS)[None, None]).sum(-1)
        sample = _with_beliefs(sizes, carry[1], own, held, beliefs, start, seed)
        sample = sample._replace(paid=sample.paid + jnp.log(paid).sum())
        return with_rows(carry[0], start, drawn.T), sample

    blank = jnp.zeros(steps.seen.shape, jnp.int16), no_beliefs(sizes)
    return in_chunks(count, sizes.chunk, chunk, blank)


def _with_beliefs(
    sizes: Sizes,
    old: Beliefs,
    steps: Steps,
    held: Array,
    beliefs: Float[Array, "L chunk S"],
    start: Array,
    seed: Array,
) -> Beliefs:
    """The sample with a chunk's beliefs.

    Those alike on a coarse or a fine grid share a bucket, if their symbols agree and so do the
    registers' values, which `held` is a hash of.
    """
    length, buckets = sizes.length, len(old.hits)
    taken = jnp.where(inside(steps), steps.actions, -1).T[1:].ravel()
    taken = (taken[None] == np.arange(sizes.actions)[:, None]).astype(jnp.float32)
    flat = beliefs[:-1].reshape(-1, sizes.states)
    gram = old.gram + (taken[:, None] * flat.T[None]) @ flat

    grid = jnp.where(uniform(seed, start + 1, length, sizes.chunk, 1) < 0.5, 10, 3.2)
    scramble = (hashed(seed, np.arange(sizes.states)) >> 20).astype(jnp.float32)
    code = (jnp.round(jnp.sqrt(beliefs) * grid) @ scramble).astype(jnp.int32)
    bucket = (hashed(hashed(code, held.T), steps.seen.T) % buckets).astype(jnp.int32)
    time = np.arange(length, dtype=np.int32)[:, None]
    bucket = jnp.where(time < steps.lengths[None] - 1, bucket, buckets)
    where = (start + jnp.arange(sizes.chunk)[None]) * length + time
    position = put(old.position, bucket, where, "max")
    own = at(beliefs, position % length, jnp.maximum(position // length - start, 0))
    belief = jnp.where((position >= start * length)[:, None], own, old.belief)
    return Beliefs(belief, position, put(old.hits, bucket, 1.0), gram, old.paid)
