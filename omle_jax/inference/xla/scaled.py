"""The fast pass: forward and backward in plain floats, rescaled at each step.

The backward messages also say whether underflow can have mattered; docs/kernel.md gives the
argument. Nothing here depends on whether subnormal numbers are flushed.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from omle_jax.base.arrays import EXACT, take
from omle_jax.inference.sharding import everywhere
from omle_jax.inference.xla.chain import (
    Chain,
    Factors,
    Slopes,
    added,
    added_up,
    lengthened,
    looked_up,
    product,
)

# Backward messages are kept in this unit, so that those too large to be trusted overflow. The
# infinity then spreads to the episode's first step, where one check finds it.
_UNIT = 2.0**44
_TERMS = 2**12  # in a running sum, on average; one of millions loses its last terms in float32
_FEWEST_ROWS = 8  # for which a matrix product pays


class Style(NamedTuple):
    """How to write the loops.

    Attributes:
        written: The longest sum that is written out, so that it joins the loop around it.
        tile: Episodes that are sorted together to share a matrix; 0 to multiply by every matrix.
        unroll: Steps in a turn of a loop.
        group: The most numbers, for one model, in the steps whose gradient is taken at once.
    """

    written: int
    tile: int
    unroll: int
    group: int


class _Forward(NamedTuple):
    """The belief before each step, and the total that the step divides by. Once a total is too
    small for that, it and the later ones are infinite, and the episode's messages are 0."""

    beliefs: Float[Array, "L B S"]
    totals: Float[Array, "L B"]
    logs: Float[Array, "L+1 B"]
    end: Float[Array, "B S"]


def scores(
    style: Style, factors: Factors, chain: Chain, start: Array, mixing: Float[Array, ""]
) -> tuple[Float[Array, " B"], Bool[Array, " B"]]:
    """Each episode's score, and whether it can be trusted.

    The messages need not be computed if they are bounded. None exceeds one over the episode's
    probability, nor one over a total times `mixing`, the least chance of any move.
    """
    ahead = _forward(style, factors, chain, start, None)
    least = math.log(_UNIT / float(jnp.finfo(start.dtype).max))
    each = ahead.logs.sum(0)
    bounded = (each > least) | (ahead.logs.min(0) + jnp.log(mixing) > least) | (each == -jnp.inf)

    def checked() -> Array:
        return jnp.isfinite(_backward(style, factors, chain, ahead.totals, ahead.end)[0]).all(1)

    return each, jax.lax.cond(everywhere(bounded), lambda: bounded, checked) & (each > -jnp.inf)


def slopes(
    style: Style, factors: Factors, chain: Chain, start: Array, end: Array | None, weights: Array
) -> tuple[Float[Array, " B"], Bool[Array, " B"], Slopes]:
    """Each episode's score, whether it can be trusted, and the gradient of the trusted ones.

    A score is log(last belief · `end`), if an `end` is given. Where any episode's messages are too
    large, none is trusted, since they all share the sums.
    """
    (length, count), states = chain.rows.shape[:2], start.shape[1]
    dense = _is_dense(factors.matrices, chain.matrices)
    spread = len(factors.matrices) if dense else states * chain.matrices.shape[2]
    group = max(style.group // (count * states * max(spread, chain.rows.shape[2])), 1)
    groups = -(-length // group)
    group = -(-length // groups)
    chain = lengthened(factors, chain, groups * group)
    ahead = _forward(style, factors, chain, start, end)

    def add(carry: tuple[Array, Factors], inputs: tuple) -> tuple[tuple, Array | None]:
        (later, sums), (own, beliefs, totals) = carry, inputs
        steps, by_step = _stacked((own, totals), group)
        earlier, stored = _backward(style, factors, steps, by_step, later)
        messages, laters = (jax.lax.collapse(each, 0, 2) for each in stored)
        weight = jnp.tile(weights, group)
        moving = own.matrices[:, 0] < len(factors.matrices) - 1
        masses = beliefs * (moving * weight / totals)[:, None]
        by_rows, by_evidence = sums.rows, None
        if own.rows.size:
            emitted, by_factor = jax.vjp(_emitted, looked_up(factors.rows, own.rows), own.evidence)
            terms, by_evidence = by_factor(beliefs * weight[:, None] * messages)
            masses, by_rows = masses * emitted, _added_in_turn(sums.rows, own.rows, terms)
        if dense:
            by_matrix = _with_pairs(style, sums.matrices[0], own.matrices, masses, laters)[None]
        else:
            by_factor = jax.vjp(product, looked_up(factors.matrices, own.matrices))[1]
            (terms,) = by_factor(masses[:, :, None] * laters[:, None])
            by_matrix = _added_in_turn(sums.matrices, own.matrices, terms)
        return (earlier, Factors(by_matrix, by_rows)), by_evidence

    def zeros(table: Array, copied: bool) -> Array:
        copies = max(copied * length * count // (_TERMS * len(table)), 1)
        return jnp.zeros_like(table, shape=(copies, *table.shape))

    inputs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (chain, ahead.beliefs, ahead.totals))
    sums = Factors(zeros(factors.matrices, not dense), zeros(factors.rows, True))
    (first, sums), by_evidence = jax.lax.scan(
        add, (ahead.end, sums), _stacked(inputs, groups), reverse=True
    )
    result = Slopes(
        jax.tree.map(lambda copies: copies.sum(0), sums),
        first * weights[:, None],
        None if by_evidence is None else by_evidence.reshape(-1, count, states)[:length],
    )
    finite = sum((0 * leaf).sum() for leaf in (*result.factors, result.start)) == 0
    result = jax.tree.map(lambda slope: jnp.where(finite, slope / _UNIT, 0), result)
    return (each := ahead.logs.sum(0)), finite & (each > -jnp.inf), result


def _forward(
    style: Style, factors: Factors, chain: Chain, start: Array, end: Array | None
) -> _Forward:
    def scale_of(mass: Array) -> Array:
        few = mass.shape[1] <= style.written
        total = added_up(jnp.unstack(mass, axis=1)) if few else mass.sum(1)
        # XLA does not repeat a division for each use, as it would a `where` and the sum before it.
        return (total >= _tiny(total)) / jnp.maximum(total, _tiny(total))

    def step(belief: Array, own: Chain) -> tuple[Array, tuple]:
        mass = belief * _emitted(looked_up(factors.rows, own.rows), own.evidence)
        scale = scale_of(mass)
        return _moved(style, factors.matrices, own.matrices, mass) * scale[:, None], (belief, scale)

    last, (beliefs, scales) = jax.lax.scan(step, start, chain, unroll=style.unroll)
    end = jnp.ones_like(last) if end is None else end + 4 * _tiny(end)
    scales = jnp.concatenate([scales, scale_of(last * end)[None]])
    lost, totals = scales == 0, 1 / jnp.where(scales == 0, 1, scales)
    # After an episode's end the totals are 1 but for rounding, which must not add up.
    ended = jnp.pad(chain.matrices[..., 0] == len(factors.matrices) - 1, [(1, 0), (0, 0)])
    logs = jnp.where(lost, -jnp.inf, jnp.where(ended, 0, jnp.log(totals)))
    message = _UNIT * end * scales[-1, :, None]
    return _Forward(beliefs, jnp.where(lost, jnp.inf, totals)[:-1], logs, message)


def _backward(
    style: Style, factors: Factors, chain: Chain, totals: Array, end: Float[Array, "B S"]
) -> tuple[Float[Array, "B S"], tuple[Array, Array]]:
    """The message to the first belief, and for each step those to its mass and to the next belief.

    A little is added wherever something may have underflowed, so that they are upper bounds.
    """
    least = 4 * _tiny(end)

    def step(later: Array, inputs: tuple[Chain, Array]) -> tuple[Array, tuple]:
        own, total = inputs
        message = _moved(style, factors.matrices, own.matrices, later, back=True) + 2**14 * least
        message /= total[:, None]
        emitted = _emitted(looked_up(factors.rows, own.rows), own.evidence)
        return message * (emitted + least), (message, later)

    if len(totals) == 1:  # a loop of one turn would copy what it stores
        first, stored = step(end, take((chain, totals), 0))
        return first, take(stored, None)
    return jax.lax.scan(step, end, (chain, totals), reverse=True, unroll=style.unroll)


def _emitted(rows: list[Array], evidence: Array | None) -> Array | float:
    rows = rows if evidence is None else [*rows, jnp.exp(evidence)]
    return product(rows) if rows else 1.0


def _is_dense(matrices: Array, index: Array) -> bool:
    """Whether multiplying by all the matrices, in one product, beats looking one up."""
    return index.shape[-1] == 1 and 8 * (len(matrices) - 1) <= matrices.shape[1]


def _moved(
    style: Style, matrices: Array, index: Int[Array, "B F"], values: Array, back: bool = False
) -> Float[Array, "B S"]:
    """Each row times its own matrix or, going `back`, a little over that one's transpose."""
    (count, states, _), least = matrices.shape, 4 * _tiny(values) * back
    dense = _is_dense(matrices, index) and len(values) >= _FEWEST_ROWS
    if states > style.written and not dense:  # the tables may be too large to transpose
        own = product(looked_up(matrices, index)) + least
        return (own * values[:, None]).sum(2) if back else (values[:, :, None] * own).sum(1)
    matrices = jnp.swapaxes(matrices, 1, 2) + least if back else matrices
    if dense:
        if count > 2 and style.tile:
            slots, episodes, shared = _tiles(style.tile, count, index)
            tiles = jnp.matmul(_tiled(values, episodes), matrices[shared], precision=EXACT)
            moved = looked_up(jax.lax.collapse(tiles, 0, 2), slots)[0]
            return jnp.where(index == count - 1, values, moved)
        side_by_side = jnp.swapaxes(matrices[:-1], 0, 1).reshape(states, -1)
        every = jnp.matmul(values, side_by_side, precision=EXACT)
        for place, own in enumerate(jnp.split(every, count - 1, axis=1)):
            values = jnp.where(index == place, own, values)
        return values
    least *= index.shape[1] > 1
    rows = (product(looked_up(own, index)) + least for own in jnp.unstack(matrices, axis=1))
    return added_up(values[:, s, None] * row for s, row in enumerate(rows))


def _with_pairs(style: Style, sums: Array, index: Array, masses: Array, laters: Array) -> Array:
    """`sums` `[K, S, S]` plus each matrix's outer products. The identity's masses are 0."""
    count, states = sums.shape[:2]
    if count > 2 and style.tile:
        _, episodes, shared = _tiles(style.tile, count, index)
        filled = (episodes < len(index))[..., None]
        tiles = _tiled(masses, episodes) * filled, _tiled(laters, episodes)
        return sums.at[shared].add(jnp.einsum("kbs,kbt->kst", *tiles, precision=EXACT))
    chosen = index == jnp.arange(count - 1)[None]
    wide = masses if count == 2 else jnp.where(chosen[:, :, None], masses[:, None], 0)
    pairs = jnp.einsum("bs,bt->st", wide.reshape(len(index), -1), laters, precision=EXACT)
    return sums.at[:-1].add(pairs.reshape(-1, states, states))


def _tiles(tile: int, count: int, index: Int[Array, "B 1"]) -> tuple[Array, Array, Array]:
    """A counting sort into tiles that share a matrix, leaving out the identity. It gives each
    episode's slot, each tile's episodes with B for none, and each tile's matrix."""
    chosen, tiles = index == jnp.arange(count - 1)[None], len(index) // tile + count - 1
    ranks = jnp.cumsum(chosen, 0)
    needed = -(-ranks[-1] // tile)
    ends = jnp.cumsum(needed)
    slots = (chosen * (ranks + ((ends - needed) * tile)[None])).sum(1) - 1
    places = jnp.full(tiles * tile, len(index)).at[slots]
    episodes = places.set(jnp.arange(len(index)), mode="drop", wrap_negative_indices=False)
    shared = (jnp.arange(tiles)[:, None] >= ends[None, :-1]).sum(1)
    return jnp.maximum(slots, 0)[:, None], episodes.reshape(tiles, tile), shared


def _tiled(values: Array, episodes: Array) -> Array:
    return values.at[episodes].get(mode="clip", wrap_negative_indices=False)


def _added_in_turn(copies: Array, index: Array, values: list[Array]) -> Array:
    """Consecutive terms go to different copies of a table, which keeps each running sum short, and
    an accelerator's threads apart."""
    turn = jnp.arange(len(index), dtype=jnp.int32)[:, None] % len(copies)
    sums = added(jax.lax.collapse(copies, 0, 2), index + turn * copies.shape[1], values)
    return sums.reshape(copies.shape)


def _stacked(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), tree)


def _tiny(like: Array) -> float:
    """The smallest normal number, which is the most that underflow takes from a product."""
    return float(jnp.finfo(like.dtype).tiny)
