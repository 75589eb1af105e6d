"""Fitting by gradient ascent with an optax optimiser, from a population of starts."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from omle_jax.base.arrays import choose
from omle_jax.families.base import Family, Parameters
from omle_jax.families.custom import Custom, trained_part
from omle_jax.inference.batch import Batch
from omle_jax.search.em import Fits, unscored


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
