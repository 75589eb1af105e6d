"""A small planner of fixed shape, for use under `jit` and `vmap` inside a search over models."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import at_step, contract
from omle_jax.model.dynamics import Dynamics
from omle_jax.planning.evaluation import Controller, expected

_WANDERING = 0.25  # how often the later half of the rollouts take a random action


class Sketch(NamedTuple):
    """A plan's α-vectors and their actions. They steer the next plan's rollouts."""

    vectors: Float[Array, "horizon N S"]
    actions: Int[Array, "horizon N"]


def blank_sketch(process: Dynamics, nodes: int) -> Sketch:
    """A sketch that knows nothing."""
    shape = process.horizon, nodes
    vectors = jnp.zeros((*shape, process.opening.shape[1]), process.opening.dtype)
    return Sketch(vectors, jnp.zeros(shape, jnp.int32))


def replan(
    process: Dynamics, sketch: Sketch, noise: Float[Array, "horizon 3 N"]
) -> tuple[Controller, Float[Array, ""], Sketch]:
    """Back up α-vectors at the beliefs that the last plan reaches, with `noise` uniform on [0, 1).

    Returns a deterministic controller, its exact value, and its sketch. Each node has successors
    for every action, so the controller stays sensible when its actions are softened.
    """
    beliefs = _rollouts(process, sketch, noise)
    count = process.transition.shape[1]

    def back_up(vectors: Array, inputs: tuple) -> tuple[Array, tuple]:
        step, belief = inputs
        arrivals = _arrivals(process, step, belief)
        successor = _best(arrivals, vectors)
        ahead = expected(process, step, vectors, successor)
        by_action = at_step(process.reward, step) + process.discount * ahead
        action = (by_action * belief[:, None]).sum(-1).argmax(-1).astype(jnp.int32)
        vectors = jnp.take_along_axis(by_action, action[:, None, None], 1)[:, 0]
        return vectors, (vectors, action, successor)

    inputs = jnp.arange(process.horizon), beliefs
    first, (vectors, actions, successor) = jax.lax.scan(
        back_up, jnp.zeros_like(beliefs[0]), inputs, reverse=True
    )
    scores = contract("fs,ns->fn", process.opening, first)
    probs = jax.nn.one_hot(actions, count, dtype=first.dtype)
    policy = Controller(jnp.ones(1, first.dtype), scores.argmax(1)[None], probs, successor[:-1])
    return policy, process.opening_reward + scores.max(1).sum(), Sketch(vectors, actions)


def softened(policy: Controller, share: Array | float) -> Controller:
    """The controller with a share of its actions drawn uniformly."""
    probs = policy.action_probs
    return policy._replace(action_probs=(1 - share) * probs + share / probs.shape[-1])


def _best(beliefs: Float[Array, "... S"], vectors: Float[Array, "N S"]) -> Int[Array, "..."]:
    """The index of each belief's best vector."""
    # With the beliefs last, both reductions run along them, several times faster than an `argmax`.
    scores = contract("ns,sb->nb", vectors, beliefs.reshape(-1, beliefs.shape[-1]).T)
    order = jnp.arange(len(vectors), 0, -1, dtype=scores.dtype)[:, None]
    first = jnp.where(scores < scores.max(0), 0, order).max(0)
    return len(vectors) - first.astype(jnp.int32).reshape(beliefs.shape[:-1])


def _arrivals(
    process: Dynamics, step: Array, belief: Float[Array, "N S"]
) -> Float[Array, "N A seen S"]:
    transition, emission = at_step(process.transition, step), at_step(process.emission, step)
    if emission.shape[1] > 1:
        return contract("ns,asty->nayt", belief, transition[..., None] * emission)
    moved = contract("ns,ast->nat", belief, transition)
    return moved[:, :, None] * jnp.swapaxes(emission[:, 0], 1, 2)


def _rollouts(process: Dynamics, sketch: Sketch, noise: Array) -> Float[Array, "horizon N S"]:
    """Beliefs at every step: sampled along the sketch's policy, and the certain ones."""
    nodes, states = sketch.vectors.shape[1:]
    certain = min(states, nodes // 2)
    sampled, count = nodes - certain, process.transition.shape[1]
    wanders = jnp.where(jnp.arange(sampled) < sampled // 2, 0, _WANDERING)

    def draw(masses: Float[Array, "N seen S"], uniform: Array) -> Array:
        # The square root favours rare symbols, whose beliefs would otherwise go unplanned for.
        weights = jnp.sqrt(masses.sum(-1))
        running = contract("ny,yz->nz", weights, jnp.tri(weights.shape[1], dtype=weights.dtype).T)
        pick = (running[:, :-1] < uniform[:, None] * running[:, -1:]).sum(1)
        mass = jnp.take_along_axis(masses, pick[:, None, None], 1)[:, 0] + 1e-20
        return mass / mass.sum(-1, keepdims=True)

    def advance(belief: Array, inputs: tuple) -> tuple[Array, Array]:
        step, vectors, actions, uniform = inputs
        random = (uniform[1] * count).astype(jnp.int32)
        action = jnp.where(uniform[0] < wanders, random, actions[_best(belief, vectors)])
        masses = jnp.take_along_axis(
            _arrivals(process, step, belief), action[:, None, None, None], 1
        )
        return draw(masses[:, 0], uniform[2]), belief

    evenly = (jnp.arange(sampled) + noise[-1, 2, 0]) / sampled
    start = draw(jnp.broadcast_to(process.opening, (sampled, *process.opening.shape)), evenly)
    inputs = jnp.arange(process.horizon), sketch.vectors, sketch.actions, noise[..., :sampled]
    beliefs = jax.lax.scan(advance, start, inputs)[1]
    corners = jnp.eye(states, dtype=beliefs.dtype)[:certain]
    return jnp.concatenate([beliefs, jnp.broadcast_to(corners, (len(beliefs), certain, states))], 1)
