"""A block of episodes as a chain of steps, which is all that the two passes know of a model.

A step multiplies the belief by its rows, entry by entry, and then by its matrix. The matrix is a
transition, times an emission for each channel if emissions are by move. After an episode's last
observation the matrix is the identity, and the rows are ones.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import EXACT
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables, by_code, clamped, code_columns, code_counts


class Factors(NamedTuple):
    """One model's tables as lists. The last matrix is the identity, the last row is ones, and
    the first rows are those of the first observation."""

    matrices: Float[Array, "K S S"]
    rows: Float[Array, "R S"]


class Chain(NamedTuple):
    """The places of each step's `Factors`, and the logarithms of one more row."""

    matrices: Int[Array, "*steps F"]
    rows: Int[Array, "*steps C"]
    evidence: Float[Array, "*steps S"] | None = None


class Slopes(NamedTuple):
    """The gradient of a weighted sum of scores."""

    factors: Factors
    start: Float[Array, "B S"]
    evidence: Float[Array, "L B S"] | None = None


def factors_of(tables: Tables) -> Factors:
    tables, states = by_code(tables), len(tables.initial)
    matrices, rows = [tables.transition.reshape(-1, states, states)], [tables.first.T]
    emission = jnp.moveaxis(tables.emission, -1, 2)
    if tables.by_move:
        matrices.append(emission.reshape(-1, states, states))
    else:
        rows.append(emission.reshape(-1, states))
    matrices.append(jnp.eye(states, dtype=emission.dtype)[None])
    rows.append(jnp.ones_like(tables.initial[None]))
    return Factors(jnp.concatenate(matrices), jnp.concatenate(rows))


def chain_of(tables: Tables, factors: Factors, block: Coded) -> Chain:
    """The L + 1 steps of some episodes. An action out of range counts as the last one, and a code
    as the last of its channel, which means that nothing was observed."""
    moving, actions = tables.transition.shape[:2]
    emitting, by_action = tables.emission.shape[:2]
    step = jnp.arange(block.actions.shape[1], dtype=jnp.int32)[:, None, None]
    live = step < block.steps[None, :, None]
    taken = clamped(block.actions.T[..., None], actions - 1)
    moves = jnp.minimum(step, moving - 1) * actions + taken
    emitted = jnp.minimum(step, emitting - 1) * by_action + taken * (by_action > 1)
    emitted *= int(code_counts(tables.channels).sum())
    emitted += code_columns(jnp.swapaxes(block.symbols, 0, 1), tables.channels)
    rows = code_columns(block.first[None], tables.first_channels)
    if tables.by_move:
        moves = jnp.concatenate([moves, moving * actions + emitted], -1)
    else:
        later = jnp.where(live, _first_rows(tables) + emitted, len(factors.rows) - 1)
        rows = jnp.concatenate([rows, later])
    moves = jnp.where(live, moves, len(factors.matrices) - 1)
    return lengthened(factors, Chain(moves, rows), len(moves) + 1)


def lengthened(factors: Factors, chain: Chain, length: int) -> Chain:
    """The chain, with steps that change nothing up to `length`."""

    def padded(steps: Array, fill: int) -> Array:
        return jnp.pad(steps, [(0, length - len(steps)), (0, 0), (0, 0)], constant_values=fill)

    evidence = None if chain.evidence is None else padded(chain.evidence, 0)
    matrices = padded(chain.matrices, len(factors.matrices) - 1)
    return Chain(matrices, padded(chain.rows, len(factors.rows) - 1), evidence)


def operators(tables: Tables, factors: Factors) -> int:
    """The number of ways to make a move and then emit, and the identity."""
    return (len(factors.matrices) - 1) * (len(factors.rows) - 1 - _first_rows(tables)) + 1


def merged(
    tables: Tables, steps: int, chain: Chain, factors: Factors, start: Float[Array, "B S"]
) -> tuple[tuple[Factors, Array], Chain]:
    """A chain of one matrix and one row a step, as one without rows whose matrices each cover
    several `steps`. Every product of so many `operators` is tabulated."""
    moves, rows = factors.matrices[:-1], factors.rows[_first_rows(tables) : -1]
    table = (moves[:, None] * rows[None, :, None]).reshape(-1, *moves.shape[1:])
    table = products = jnp.concatenate([table, factors.matrices[-1:]])
    for _ in range(steps - 1):
        # XLA's Triton back end fails to compile this as a matrix product, at some sizes.
        products = jax.lax.platform_dependent(
            products,
            table,
            cpu=functools.partial(jnp.einsum, "asu,but->abst", precision=EXACT),
            default=lambda left, right: (left[:, None, ..., None] * right[None, :, None]).sum(3),
        )
        products = products.reshape(-1, *table.shape[1:])
    start *= product(looked_up(factors.rows, chain.rows[0]))
    chain = lengthened(factors, chain, len(chain.rows) + (1 - len(chain.rows)) % steps)
    digits = chain.matrices[:-1] * len(rows) + chain.rows[1:] - _first_rows(tables)
    digits = jnp.where(chain.matrices[:-1] == len(moves), len(table) - 1, digits)
    index = added_up(digits[k::steps] * len(table) ** (steps - 1 - k) for k in range(steps))
    return (Factors(products, factors.rows[-1:]), start), Chain(index, index[..., :0])


def looked_up(table: Array, index: Int[Array, "B F"]) -> list[Array]:
    """For each of F factors, the entries of the table at indices that are in bounds."""
    entries = (table.at[index[:, factor]] for factor in range(index.shape[1]))
    return [at.get(mode="promise_in_bounds", wrap_negative_indices=False) for at in entries]


def added(table: Array, index: Int[Array, "B F"], values: list[Array]) -> Array:
    """`table` with `values` added where they would be `looked_up`."""
    at = table.at[index.T.ravel()]
    return at.add(jnp.concatenate(values), mode="promise_in_bounds", wrap_negative_indices=False)


def product(factors: list[Array]) -> Array:
    """A product that is written out, so that it joins the loop that uses it."""
    return functools.reduce(jnp.multiply, factors)


def added_up(terms: Iterable[Array]) -> Array:
    """The same for a sum."""
    return functools.reduce(jnp.add, terms)


def _first_rows(tables: Tables) -> int:
    return int(code_counts(tables.first_channels).sum())
