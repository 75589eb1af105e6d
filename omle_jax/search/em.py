"""EM from a batch of starts, with momentum."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.base.arrays import AnyArray, choose
from omle_jax.families.factors import normalised
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.model.family import Rows

# A count too small to change a fit. It keeps a symbol that training never showed possible.
TRACE = 1e-7


class Climb(NamedTuple):
    """The best valid iterate of each start.

    Attributes:
        objective: Its log-likelihood plus log prior; -inf for a start that never was valid.
        counts: Its expected counts, in a tabular space.
    """

    parameters: Parameters
    objective: Float[AnyArray, " M"]
    log_likelihood: Float[AnyArray, " M"]
    counts: Rows | None


def extrapolated(new: Rows, old: Rows, momentum: Array) -> Rows:
    """Weights further along the line from `old` to `new`, in logits."""

    def further(new: Array, old: Array) -> Array:
        return new * jnp.clip(new / (old + 1e-30), 0.2, 5) ** momentum

    return jax.tree.map(further, new, old)


def log_prior(rows: Rows, prior: Rows | None, free: Rows | None) -> Float[Array, ""]:
    """The Dirichlet log density of the free entries, up to a constant."""
    if prior is None or free is None:
        return jnp.zeros((), rows["initial"].dtype)
    terms = [jnp.where(free[n], prior[n], 0) * jnp.log(rows[n] + 1e-30) for n in rows]
    return jnp.array([term.sum() for term in terms]).sum()


@eqx.filter_jit
def expectation_maximisation(
    space: ModelSpace, starts: Rows, batch: Batch, iterations: AnyArray, prior: Rows | None = None
) -> Climb:
    """Score `iterations` iterates of each start, the start itself being the first.

    Momentum grows while the objective rises. When it falls, the start returns to its last plain EM
    step, which cannot be worse.
    """

    def advance(rows: Rows, counts: Rows, plain: Rows, streak: Array, fell: Array) -> tuple:
        weights = {
            name: count + TRACE * (rows[name] > 0) + (0 if prior is None else prior[name])
            for name, count in counts.items()
        }
        step = choose(fell, plain, normalised(space, weights))
        streak = jnp.where(fell, 0, streak + 1)
        momentum = jnp.maximum(streak - 1, 0) / (streak + 2)
        ahead, allowed = space.lift(normalised(space, extrapolated(step, plain, momentum)), counts)
        return ahead, allowed, step, streak

    def iterate(_: Array, state: tuple) -> tuple:
        rows, allowed, plain, streak, last, best = state
        scores, counts = space.expected_counts(rows, batch)
        objective = scores + jax.vmap(lambda rows: log_prior(rows, prior, space.free))(rows)
        better = allowed & (objective > best.objective)
        best = choose(better, Climb(rows, objective, scores, counts), best)
        fell = ~(objective >= last - 1e-6 * jnp.abs(last)) & (streak > 1)
        return *jax.vmap(advance)(rows, counts, plain, streak, fell), objective, best

    worst = jnp.full(len(starts["initial"]), -jnp.inf, starts["initial"].dtype)
    allowed = jax.vmap(space.shortfall)(starts)[1]
    best = Climb(starts, worst, worst, jax.tree.map(jnp.zeros_like, starts))
    state = starts, allowed, starts, jnp.zeros_like(worst), worst, best
    return jax.lax.fori_loop(0, iterations, iterate, state)[-1]
