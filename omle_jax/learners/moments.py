"""OOM-UCB's confidence set: models whose operators agree with counts (Jin et al., C.2)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.analysis.operators import one_step_operators
from omle_jax.base.arrays import contract, float_type, take
from omle_jax.base.compilation import quick_jit
from omle_jax.families.base import Family, Parameters, unit
from omle_jax.model.pomdp import POMDP
from omle_jax.model.symbols import stacked
from omle_jax.model.task import Task
from omle_jax.search.ascent import Iterates, annealed, verified
from omle_jax.search.em import new_starts, unscored
from omle_jax.search.goals import BestPolicy

_STEPS = 128


class Moments(NamedTuple):
    """Counts of observations around each probed step, and the radii of the set.

    Attributes:
        first: The first observations of all episodes; the paper's n.
        pairs: N_h(a, ã), by step, action, earlier action, observation and earlier observation.
        triples: M_h(o, a, ã), by step, action, earlier action, observation, next and earlier one.
        radii: β_k and γ_k.
        rounds: The paper's k.
    """

    first: Float[np.ndarray, " O"]
    pairs: Float[np.ndarray, "horizon A A O O"]
    triples: Float[np.ndarray, "horizon A A O O O"]
    radii: Float[np.ndarray, " 2"]
    rounds: Float[np.ndarray, ""]


def no_moments(task: Task) -> Moments:
    """The counts before any episode."""
    actions, seen = len(task.spaces.actions), len(task.spaces.observations)
    pairs = (task.horizon, actions, actions, seen, seen)
    return Moments(
        *(np.zeros(shape, float_type()) for shape in (seen, pairs, (*pairs, seen), 2, ()))
    )


def squared_residuals(model: POMDP, moments: Moments) -> Float[Array, " constraints"]:
    """Each constraint's residual over its radius, squared. In the set all are at most 1."""
    horizon = len(moments.pairs)
    transition, emission = stacked(model.transition, 3), stacked(model.emission, 2)
    b0, operators = one_step_operators(
        model.initial,
        jnp.broadcast_to(transition, (horizon, *transition.shape[1:])),
        jnp.broadcast_to(emission, (horizon + 1, *emission.shape[1:])),
    )
    # Every episode shows a first observation, so k rounds' worth is scaled from all of them.
    start = moments.rounds * (b0 - moments.first / jnp.maximum(moments.first.sum(), 1))
    steps = contract("haonp,habpe->habone", operators, moments.pairs) - moments.triples
    return jnp.append(
        (steps**2).sum((-2, -1)) / moments.radii[1] ** 2, (start**2).sum() / moments.radii[0] ** 2
    )


@quick_jit
def moment_search(
    family: Family, goal: BestPolicy, moments: Moments, leaders: Parameters, key: Array
) -> tuple[Parameters, Array, Parameters]:
    """The best model found in the set or else the closest, its residual, and the leaders.

    The starts are the last `leaders`, and as many random models. The gradients of the value and of
    the largest residual are scaled to one length and mixed by where the iterate stands: all value
    well inside the set, all residual well outside.
    """
    import optax

    adam, keys = optax.scale_by_adam(b1=0.7, b2=0.99), jax.random.split(key)
    drawn = new_starts(family, unscored(family, leaders), np.ones(len(leaders), bool), keys[0])
    starts = jnp.concatenate([jax.vmap(family.soften, (0, None))(leaders, 0.01), drawn])

    def largest_square(now: Parameters) -> tuple[Array, Array]:
        squares = squared_residuals(family.model(now), moments)
        weights = jax.lax.stop_gradient(jax.nn.softmax(8 * squares / (squares.max() + 1e-9)))
        return (weights * squares).sum(), squares.max()

    def step(state: tuple, noise: Array, softness: Any, rate: Any) -> tuple[tuple, Iterates]:
        start, moment, memory = state
        now, allowed = family.project(start, jnp.ones_like(start))
        upward, value, memory = goal.slope(family, now, memory, noise, softness)
        outward, square = jax.grad(largest_square, has_aux=True)(now)
        logits = family.to_logits(now)
        backward = jax.vjp(family.from_logits, logits)[1]
        share = jnp.clip(0.5 + 2 * (square - 0.97), 0, 0.9)
        slope = (1 - share) * unit(backward(upward)[0]) - share * unit(backward(outward)[0])
        direction, moment = adam.update(slope, moment)
        moved = family.from_logits(logits + rate * direction)
        return (moved, moment, memory), Iterates(now, -square, value, allowed, value)

    def climb(start: Parameters, noise: Array, softness: Any) -> Iterates:
        state = start, adam.init(start), goal.start(family, start)
        rates = np.geomspace(0.3, 0.003, _STEPS, dtype=start.dtype)
        return jax.lax.scan(lambda s, x: step(s, *x), state, (noise, softness, rates))[1]

    noise = jax.random.uniform(keys[1], (_STEPS, len(starts), *goal.noise_shape), starts.dtype)
    softness = annealed(_STEPS, len(starts)).astype(starts.dtype)
    iterates = jax.vmap(climb, (0, 1, 1), 1)(starts, noise, softness)
    nearness = jnp.nan_to_num(iterates.score - 1e6 * ~iterates.allowed, nan=-jnp.inf)
    closest = take(iterates, jnp.divmod(nearness.argmax(), len(starts)))
    found = verified(iterates, closest.parameters, jnp.zeros((), starts.dtype), 1.0)
    score = jnp.where(jnp.isfinite(found.value), found.score, closest.score)
    return found.parameters, jnp.sqrt(-score), found.leaders[: len(leaders)]
