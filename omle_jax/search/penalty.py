"""Penalised gradient ascent with Adam, for any model family and any smooth confidence set."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from omle_jax.base.arrays import AnyArray
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.search.goals import Goal, Trail
from omle_jax.search.gradient import from_logits, to_logits

# The evidence for each of a stack of parameters. The set holds those that score enough.
Score = Callable[[ModelSpace, Parameters, Any], Float[Array, " M"]]

_RATES = 0.3, 0.003  # at the first and the last stage


@eqx.filter_jit
def penalised_ascent(
    space: ModelSpace,
    starts: Parameters,
    score: Score,
    evidence: Any,
    goal: Goal,
    reference: AnyArray,
    beta: AnyArray,
    softness: Float[AnyArray, "stages M"],
    steps: AnyArray,
    seed: AnyArray,
) -> Trail:
    """Climb the goal from every start while keeping the score within `beta` of `reference`.

    The two gradients are scaled to one length and mixed by where the iterate stands: all goal well
    inside the set, all score well outside, and in balance on the boundary, as at an optimum. So the
    penalty has no weight to tune. α is part of the penalty, and is verified.
    """
    stages, count = softness.shape
    adam = optax.scale_by_adam(b1=0.7, b2=0.99)

    def support(logits: Parameters) -> tuple[Array, tuple]:
        parameters = jax.vmap(lambda logits: from_logits(space, logits))(logits)
        scores = score(space, parameters, evidence)
        penalty, allowed = jax.vmap(space.shortfall)(parameters)
        penalised = scores - 200 * beta * penalty
        return penalised.sum(), (penalised, scores, allowed)

    def move(
        logits: Parameters, state: Any, policy: Any, inward: Any, gap: Array, rate: Array
    ) -> tuple:
        upward = jax.grad(lambda logits: goal.height(space, from_logits(space, logits), policy))(
            logits
        )
        share = jnp.clip(0.5 + 2 * (gap / (beta + 1e-6) - 0.97), 0, 0.9)
        mixed = jax.tree.map(
            lambda up, down: (1 - share) * up + share * down, _unit(upward), _unit(inward)
        )
        direction, state = adam.update(mixed, state)
        return jax.tree.map(lambda old, step: old + rate * step, logits, direction), state

    def stage(carry: tuple, inputs: tuple) -> tuple[tuple, Trail]:
        (logits, state, memory), (index, softness) = carry, inputs
        parameters = jax.vmap(lambda logits: from_logits(space, logits))(logits)
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), index), count)
        respond = jax.vmap(lambda *arguments: goal.respond(space, *arguments))
        policy, value, memory = respond(parameters, memory, keys, softness)
        rate = _RATES[0] * (_RATES[1] / _RATES[0]) ** (index / stages)

        def iterate(done: Array, carry: tuple) -> tuple:
            logits, state, checked = carry
            inward, (penalised, *now) = jax.grad(support, has_aux=True)(logits)
            moved = jax.vmap(move, (0, 0, 0, 0, 0, None))(
                logits, state, policy, inward, reference - penalised, rate.astype(value.dtype)
            )
            return *moved, jax.tree.map(
                lambda new, old: jnp.where(done == 0, new, old), now, checked
            )

        checked = [value, jnp.zeros(count, bool)]
        logits, state, checked = jax.lax.fori_loop(0, steps, iterate, (logits, state, checked))
        return (logits, state, memory), Trail(parameters, checked[0], value, checked[1], checked[0])

    logits = to_logits(space, starts)
    memory = jax.vmap(lambda parameters: goal.start(space, parameters))(starts)
    carry = logits, jax.vmap(adam.init)(logits), memory
    return jax.lax.scan(stage, carry, (jnp.arange(stages), softness))[1]


def _unit(tree: Any) -> Any:
    tree = jax.tree.map(lambda leaf: jnp.nan_to_num(leaf, posinf=0, neginf=0), tree)
    return jax.tree.map(lambda leaf: leaf / (optax.tree.norm(tree) + 1e-20), tree)
