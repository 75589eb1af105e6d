"""The XLA kernel: blocks of episodes take the fast pass, and those that fail it the exact one."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import replaced, take
from omle_jax.inference.encoding import Coded
from omle_jax.inference.sharding import everywhere, varying_with
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla import chain as chains, exact, scaled
from omle_jax.inference.xla.chain import Chain, Factors, Slopes
from omle_jax.inference.xla.exact import Wide, widened


class Device(NamedTuple):
    """What suits a kind of device. Sizes count numbers, over all the models and mapped runs.

    Attributes:
        busy: The fewest beliefs in a step that keep it busy.
        kept: The most beliefs in a block, unless fewer would leave it idle.
        chunked: The most work in a step, at S³ an episode, for which chunks are quicker.
    """

    busy: int
    kept: int
    chunked: int
    style: scaled.Style


CPU = Device(2**17, 2**23, 0, scaled.Style(written=16, tile=32, unroll=1, group=2**16))
ACCELERATOR = Device(2**22, 2**27, 2**22, scaled.Style(written=0, tile=0, unroll=8, group=2**27))

_MOST = 2**27  # numbers in any array of a block
_LEAST_CHUNK = 128  # steps
_MOST_PRODUCTS = 2**17  # numbers in a table of merged steps, so that it stays in a core's cache
_MOST_MERGED_STATES = 16
_USES_PER_PRODUCT = 16  # at least, to repay building it


class _Plan(NamedTuple):
    """What is asked of each model, and how many `copies` of it run side by side."""

    gradient: bool
    growing: bool
    device: Device
    copies: int

    @property
    def style(self) -> scaled.Style:
        return self.device.style._replace(group=self.device.style.group // self.copies)


class _Part(NamedTuple):
    """Some consecutive rows. The last part may overlap the one before, and `fresh` marks the rows
    that are new."""

    start: Array | int
    fresh: Bool[Array, " size"]

    def of(self, whole: Array, axis: int = 0) -> Array:
        return jax.lax.dynamic_slice_in_dim(whole, self.start, len(self.fresh), axis)

    def add(self, whole: Array, own: Array, axis: int = 0) -> Array:
        total = self.of(whole, axis) + own
        return jax.lax.dynamic_update_slice_in_dim(whole, total, self.start, axis)


@functools.partial(jax.jit, static_argnames=("gradient", "growing", "device"))
def run(
    tables: Tables,
    coded: Coded,
    weights: Float[Array, "sets #M N"],
    needed: Bool[Array, "sets N"],
    *,
    gradient: bool,
    growing: bool,
    device: Device,
) -> tuple[Float[Array, "sets M"], Float[Array, "sets M N"], Tables | None]:
    """`passes.run` for several sets of episodes, which may share the tables. Episodes that are not
    `needed` score 0."""
    # Inside `shard_map`, what a loop carries must vary between devices from the start.
    tables, weights = varying_with((tables, coded.steps, weights), (tables, weights))
    sets, models = len(weights), tables.initial.shape[1]
    plan = _Plan(gradient, growing, device, sets * models)

    def one_set(tables: Tables, coded: Coded, weights: Array, needed: Array) -> tuple:
        return _mapped(functools.partial(_one_model, plan, coded, needed), models, tables, weights)

    return _mapped(one_set, sets, tables, coded, weights, needed)


def _mapped(function: Callable, size: int, *arguments: Any) -> Any:
    """`vmap`, where an array whose first axis has size 1 is shared."""
    axes = jax.tree.map(lambda leaf: None if len(leaf) == 1 else 0, arguments)
    arguments = jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else leaf, arguments)
    return take(function(*arguments), None) if size == 1 else jax.vmap(function, axes)(*arguments)


def _one_model(plan: _Plan, coded: Coded, needed: Array, tables: Tables, weights: Array) -> tuple:
    evidence, tables = tables.evidence, replaced(tables, evidence=None)
    factors, to_tables = jax.vjp(chains.factors_of, tables)

    def add(carry: tuple, part: _Part) -> tuple:
        (scores, sums, by_evidence), due = carry, part.of(needed) & part.fresh
        block = jax.tree.map(part.of, coded)
        chain = chains.chain_of(tables, factors, block)
        if evidence is not None:
            last = jnp.where(due, jnp.maximum(block.steps, 0), -1)
            logs, to_evidence, shift = _shifted(part.of(evidence, 1), last)
            chain, scores = chain._replace(evidence=logs), part.add(scores, shift)
        each, slopes = _block(plan, tables, factors, chain, part.of(weights), due)
        if slopes is not None:
            sums = jax.tree.map(jnp.add, sums, (slopes.factors, slopes.start.sum(0)))
        if slopes is not None and evidence is not None:
            by_evidence = part.add(by_evidence, to_evidence(slopes.evidence)[0], 1)
        return part.add(scores, jnp.where(due, each, 0)), sums, by_evidence

    zeros = jax.tree.map(jnp.zeros_like, (weights, (factors, tables.initial), evidence))
    size = _block_size(plan, tables, coded.actions.shape[1] + 1)
    scores, sums, by_evidence = _in_parts(add, zeros, size, needed, plan.growing)
    slopes = replaced(to_tables(sums[0])[0], initial=sums[1], evidence=by_evidence)
    total = (jnp.where(weights != 0, scores, 0) * weights).sum()
    return total, scores, slopes if plan.gradient else None


def _block_size(plan: _Plan, tables: Tables, length: int) -> int:
    states = len(tables.initial)
    step = plan.copies * states
    kept = 0 if plan.growing else plan.device.kept // (step * length)
    size = max(-(-plan.device.busy // step), kept)
    # A block's gradient is as large as the tables, and must not cost more than its steps.
    size = max(size, (tables.transition.size + tables.emission.size) // (length * states**2))
    return min(size, _MOST // (step * max(length, states * len(tables.channels))))


def _shifted(evidence: Float[Array, "S B T"], steps: Array) -> tuple[Array, Callable, Array]:
    """Evidence by step, less each step's largest entry; its pullback; and those entries' sum."""

    def by_step(evidence: Array) -> Array:
        inside = jnp.arange(evidence.shape[2])[:, None] <= steps[None]
        return jnp.where(inside[..., None], evidence.T, 0)

    logs, to_evidence = jax.vjp(by_step, evidence)
    top = jnp.nan_to_num(jax.lax.stop_gradient(logs).max(2, keepdims=True), neginf=0)
    return logs - top, to_evidence, top.sum((0, 2))


def _in_parts(function: Callable, carry: Any, most: int, due: Array, growing: bool = False) -> Any:
    """Fold `function(carry, part)` over equal parts of at most `most` rows. If they are `growing`,
    it stops after the last row that is `due`; such a loop has no derivative in reverse mode."""
    count = len(due)
    size = -(-count // -(-count // max(most, 1)))
    if size == count:
        return function(carry, _Part(0, jnp.ones_like(due)))

    def visit(index: Array, carry: Any) -> Any:
        start = jnp.minimum(index * size, count - size)
        return function(carry, _Part(start, start + jnp.arange(size) >= index * size))

    used = (due * jnp.arange(1, count + 1)).max() if growing else count
    return jax.lax.fori_loop(0, -(-used // size), visit, carry)


def _block(
    plan: _Plan, tables: Tables, factors: Factors, chain: Chain, weights: Array, due: Array
) -> tuple[Float[Array, " B"], Slopes | None]:
    """A block's scores and gradient. Long episodes advance in chunks where that is quicker."""
    (length, count), states = chain.rows.shape[:2], len(tables.initial)
    chunks = -(-length // max(_LEAST_CHUNK, math.isqrt(length) // 2))
    chunks = min(chunks, _MOST // (4 * plan.copies * count * states**2))
    if chunks <= 4 or plan.copies * count * states**3 > plan.device.chunked:
        start = tables.initial[None] * due[:, None]
        scores, sound, slopes = _fast(plan, tables, factors, chain, start, weights)
        edges = start, jnp.ones_like(start)
        return _mended(plan, factors, chain, edges, weights, due & ~sound, scores, slopes)

    def cut(steps: Array) -> Array:
        return jax.lax.collapse(steps.reshape(chunks, -1, *steps.shape[1:]).swapaxes(0, 1), 1, 3)

    chain = jax.tree.map(cut, chains.lengthened(factors, chain, length + -length % chunks))
    scores, starts, ends = exact.join(factors, chain, tables.initial, chunks)
    if not plan.gradient:
        return scores, None
    weights, due = jnp.tile(weights, chunks), jnp.tile(due & (scores > -jnp.inf), chunks)
    floats = starts.value() * due[:, None], ends.value()
    each, sound, slopes = scaled.slopes(plan.style, factors, chain, *floats, weights)
    slopes = _mended(plan, factors, chain, (starts, ends), weights, due & ~sound, each, slopes)[1]
    by_evidence = slopes.evidence
    if by_evidence is not None:
        by_evidence = by_evidence.reshape(-1, chunks, count, states).swapaxes(0, 1)
        by_evidence = jax.lax.collapse(by_evidence, 0, 2)[:length]
    return scores, Slopes(slopes.factors, slopes.start[:count], by_evidence)


def _fast(
    plan: _Plan, tables: Tables, factors: Factors, chain: Chain, start: Array, weights: Array
) -> tuple[Float[Array, " B"], Bool[Array, " B"], Slopes | None]:
    """The fast pass, several steps at a time where there are few ways to take them."""
    plain = not tables.by_move and len(tables.channels) == 1 and chain.evidence is None
    ways, (length, count) = chains.operators(tables, factors), chain.rows.shape[:2]

    def pays(steps: int) -> bool:
        fits = ways**steps * factors.matrices[0].size <= _MOST_PRODUCTS
        fits &= len(tables.initial) <= _MOST_MERGED_STATES
        return fits and steps < length and ways**steps * _USES_PER_PRODUCT * steps <= length * count

    steps = max(filter(pays, range(1, 7)), default=0) if plain else 0
    if steps:
        merged = functools.partial(chains.merged, tables, steps, chain)
        (factors, start), pullback, chain = jax.vjp(merged, factors, start, has_aux=True)
    if not plan.gradient:
        mixing = tables.transition.min() * plain
        return *scaled.scores(plan.style, factors, chain, start, mixing), None
    scores, sound, slopes = scaled.slopes(plan.style, factors, chain, start, None, weights)
    return scores, sound, Slopes(*pullback(slopes[:2])) if steps else slopes


def _mended(
    plan: _Plan,
    factors: Factors,
    chain: Chain,
    edges: tuple[Array, Array] | tuple[Wide, Wide],
    weights: Array,
    failed: Array,
    scores: Array,
    slopes: Slopes | None,
) -> tuple[Float[Array, " B"], Any]:
    """The fast pass's results, completed by the exact pass. That takes a bounded part of the block
    at a time, since its memory is reserved whether it runs or not."""

    def redo(carry: tuple, part: _Part) -> tuple:
        (scores, slopes), due = carry, part.of(failed) & part.fresh
        own = jax.tree.map(lambda steps: part.of(steps, 1), chain)
        rows = jax.tree.map(part.of, edges)
        start, end = (row if isinstance(row, Wide) else widened(row) for row in rows)
        sums = slopes and slopes.factors
        each, new = exact.run(factors, own, start, end, part.of(weights) * due, sums)
        if new is not None:
            by_step = jax.tree.map(lambda a, b: part.add(a, b, 1), slopes.evidence, new.evidence)
            slopes = Slopes(new.factors, part.add(slopes.start, new.start), by_step)
        return part.add(scores, jnp.where(due, each, 0)), slopes

    def redo_if_due(carry: tuple, part: _Part) -> tuple:
        return jax.lax.cond(everywhere(~part.of(failed)), lambda: carry, lambda: redo(carry, part))

    states, (length, count, per_step) = factors.rows.shape[1], chain.matrices.shape
    size = _MOST // (4 * plan.copies * states * (length + 4 * states * per_step))
    carry = jnp.where(failed, 0, scores), slopes
    return jax.lax.cond(
        everywhere(~failed),
        lambda: carry,
        lambda: _in_parts(redo if size >= count else redo_if_due, carry, size, failed),
    )
