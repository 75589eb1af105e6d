"""One pass over some episodes under a stack of models, by whichever kernel serves."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.inference import native
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla import blocks


class Pass(NamedTuple):
    """Weighted totals, each episode's log-likelihood, and the gradient of each total."""

    totals: Float[Array, " M"]
    scores: Float[Array, "M N"] | None
    gradient: Tables | None


def run(
    tables: Tables,
    coded: Coded,
    weights: Float[Array, "#M N"],
    *,
    scores: bool = False,
    gradient: bool = False,
    growing: bool = False,
) -> Pass:
    """Score the episodes. Those of weight 0 are skipped, unless `scores` are asked for.

    An episode that a model rules out scores -inf and adds nothing to the gradient. `growing` says
    that most of the rows may be unused ones at the end.
    """
    kind = jnp.result_type(float, *jax.tree.leaves(tables))
    tables, weights = jax.tree.map(lambda leaf: jnp.asarray(leaf, kind), (tables, weights))
    if coded.first.ndim == 1:
        coded = Coded(coded.first[..., None], coded.symbols[..., None], coded.actions, coded.steps)
    return Pass(*_run(scores, gradient, growing, tables, coded, weights))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _run(
    scores: bool, gradient: bool, growing: bool, tables: Tables, coded: Coded, weights: Array
) -> tuple:
    if native.serves(tables):
        return native.run(tables, coded, weights, scores, gradient)
    return blocks.run(tables, coded, weights, scores, gradient, growing, skip=not scores)


@_run.defjvp
def _differentiated(scores: bool, gradient: bool, _: bool, primals: Any, tangents: Any) -> tuple:
    """Forward mode and second derivatives go through the XLA kernel, which JAX can see into."""

    def plain(tables: Tables, weights: Array) -> tuple:
        return blocks.run(tables, primals[1], weights, scores, gradient, False, skip=False)

    return jax.jvp(plain, primals[::2], tangents[::2])
