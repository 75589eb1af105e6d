"""A population of fits: EM with momentum, the starts that renew it, and a user's own optimiser.

EM needs no learning rate and fits every family. Gradient ascent is there for `fit(optimizer=)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import AnyArray, choose, namespace, take
from omle_jax.families.base import Family, Parameters
from omle_jax.families.custom import Custom, trained_part
from omle_jax.inference.batch import Batch
from omle_jax.model.parameters import reals_of


class Fits(NamedTuple):
    """The best valid iterate of each of M starts.

    Attributes:
        objective: Its log-likelihood plus log prior; -inf for a start that never was valid.
        counts: Its expected counts, in the family's layout.
    """

    parameters: Parameters
    objective: Float[AnyArray, " M"]
    log_likelihood: Float[AnyArray, " M"]
    counts: Float[AnyArray, "M rows width"]


def expectation_maximisation(
    family: Family, starts: Parameters, batch: Batch, iterations: Any
) -> Fits:
    """Score `iterations` iterates of each start, the start itself being the first.

    Momentum grows while the objective rises. When it falls, the start returns to its last plain EM
    step, which cannot be worse. Every iterate is projected before it is scored.
    """
    chex.assert_shape(starts, (None, *family.origin.shape))

    def advance(now: Parameters, counts: Array, plain: Parameters, streak: Array) -> tuple:
        step = jnp.where(streak == 0, plain, family.update(now, counts))
        momentum = jnp.maximum(streak - 1, 0) / (streak + 2)
        return family.extrapolate(step, plain, momentum), step

    def iterate(_: Array, state: tuple) -> tuple:
        now, counts, plain, streak, last, best = state
        now, allowed = jax.vmap(family.project)(now, counts)
        scores, counts = family.expected_counts(now, batch)
        objective = scores + jax.vmap(family.log_prior)(now)
        better = allowed & (objective > best.objective)
        if reals_of(family.template):
            # A slope still moves when the score no longer shows it, so among equals the last wins.
            rounding = 4 * jnp.finfo(objective.dtype).eps * jnp.abs(objective)
            better = allowed & (objective + rounding > best.objective)
        best = choose(better, Fits(now, objective, scores, counts), best)
        fell = ~(objective >= last - 1e-6 * jnp.abs(last)) & (streak > 1)
        streak = jnp.where(fell, 0, streak + 1)
        now, plain = jax.vmap(advance)(now, counts, plain, streak)
        return now, counts, plain, streak, objective, best

    none = unscored(family, starts)
    state = starts, none.counts, starts, jnp.zeros_like(none.objective), none.objective, none
    return jax.lax.fori_loop(0, iterations, iterate, state)[-1]


def unscored(family: Family, starts: Parameters) -> Fits:
    """Starts that have met no episode."""
    xp = namespace(starts)
    worst = xp.full(len(starts), -jnp.inf, starts.dtype)
    counts = xp.zeros((len(starts), *family.counts_shape), starts.dtype)
    return Fits(starts, worst, worst, counts)


def ranked(fits: Fits) -> Fits:
    """Best first, and last those that only reached the same optimum as a better one."""
    scores, place = fits.objective, jnp.arange(len(fits.objective))
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (place < place[:, None]))
    repeated = (ahead & (scores - scores[:, None] < 0.05 + 1e-6 * jnp.abs(scores))).any(1)
    return take(fits, jnp.argsort(ahead.sum(1) + len(place) * (repeated | ~jnp.isfinite(scores))))


def new_starts(family: Family, parents: Fits, afresh: Bool[AnyArray, " M"], key: Array) -> Array:
    """A neighbour of each of M `parents`, or a random model where `afresh`."""
    keys = jax.random.split(key, len(afresh))
    return jax.vmap(family.vary)(parents.parameters, parents.counts, keys, afresh)


def checked_optimizer(optimizer: Any) -> Any:
    """A user's optimiser: anything with optax's `init` and `update`, or None."""
    if optimizer is not None and not all(hasattr(optimizer, name) for name in ("init", "update")):
        raise ValueError(
            f"optimizer must come from optax, as optax.adam(0.1) does, not {optimizer!r}"
        )
    return optimizer


@eqx.filter_jit
def gradient_ascent(
    family: Family,
    starts: Parameters,
    batch: Batch,
    iterations: Any,
    optimizer: optax.GradientTransformation,
    optimizer_state: Any = None,
) -> tuple[Fits, tuple[Parameters, Any]]:
    """Score `iterations` iterates of each start. Also returns where to carry on from.

    To carry on, pass that pair as `optimizer_state`; `starts` then only gives the shapes. The fits'
    counts are left at 0.
    """
    optimizer = optax.with_extra_args_support(optimizer)
    none = unscored(family, starts)
    as_tree, as_array = _tree_view(family)

    def loss(logits: Any) -> tuple[Array, Fits]:
        parameters = family.from_logits(as_array(logits))
        score = family.log_likelihood(parameters[None], batch)[0]
        objective = score + family.log_prior(parameters)
        usable = family.project(parameters, none.counts[0])[1] & jnp.isfinite(objective)
        reached = Fits(parameters, jnp.where(usable, objective, -jnp.inf), score, none.counts[0])
        # The loss is per step of data, so that a learning rate means the same for every log.
        return -objective / batch.observations, reached

    def first(start: Parameters) -> tuple[Any, Any]:
        logits = as_tree(family.to_logits(start))
        state = optimizer.init(logits)
        # Lookahead keeps two copies of the parameters, and wants the fast one's gradient.
        if any(map(_looks_ahead, jax.tree.leaves(state, is_leaf=_looks_ahead))):
            return optax.LookaheadParams.init_synced(logits), state
        return logits, state

    def step(held: Any, state: Any) -> tuple[Any, Any, Fits]:
        logits = held.fast if isinstance(held, optax.LookaheadParams) else held
        (value, reached), slope = jax.value_and_grad(loss, has_aux=True)(logits)
        updates, state = optimizer.update(
            slope, state, held, value=value, grad=slope, value_fn=lambda logits: loss(logits)[0]
        )
        return optax.apply_updates(held, updates), state, reached

    def iterate(_: Array, carry: tuple) -> tuple:
        logits, state, reached = jax.vmap(step)(*carry[0])
        return (logits, state), choose(reached.objective > carry[1].objective, reached, carry[1])

    if optimizer_state is None:
        optimizer_state = jax.vmap(first)(starts)
    return jax.lax.fori_loop(0, iterations, iterate, (optimizer_state, none))[::-1]


def _tree_view(family: Family) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """To and from what an optimiser's masks are written for: a module, or tables by name."""
    if isinstance(family, Custom):
        unravel = ravel_pytree(trained_part(family.module))[1]
        return unravel, lambda tree: ravel_pytree(tree)[0]
    return family.layout.unpack, family.layout.pack


def _looks_ahead(state: Any) -> bool:
    return isinstance(state, optax.LookaheadState)
