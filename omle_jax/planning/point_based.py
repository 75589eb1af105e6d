"""A small planner of fixed shape, for use under `jit` and `vmap` inside a search over models."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import at_step, contract, replaced
from omle_jax.model.dynamics import Dynamics
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces
from omle_jax.planning.evaluation import Controller, expected

_RANDOM_ACTIONS = 0.25  # how often the later half of the rollouts take one
_HEDGED_BELIEFS = 20
_HEDGE_SHARES = 1, 1, 0.3, 0.09, 0  # of the hedge, at each pass; the first only finds beliefs


class AlphaVectors(NamedTuple):
    """A plan's node values and actions. They steer the next plan's rollouts; -1 acts at random."""

    values: Float[Array, "horizon N S"]
    actions: Int[Array, "horizon N"]


def no_vectors(process: Dynamics, sampled: int) -> AlphaVectors:
    """Before any plan: a node for each state, and `sampled` more for beliefs between them."""
    states = process.opening.shape[1]
    shape = process.horizon, sampled + states
    values = jnp.zeros((*shape, states), process.opening.dtype)
    return AlphaVectors(values, jnp.full(shape, -1, jnp.int32))


def uniform_controller(process: Dynamics, rewards: int) -> Controller:
    """Uniform actions, in the shapes that `hedged_plan` gives."""
    first, dtype = len(process.opening) + 1, process.opening.dtype
    count, seen = process.transition.shape[1], process.emission.shape[-1] + rewards
    nodes = _HEDGED_BELIEFS + 2 * process.opening.shape[1]
    return Controller(
        jnp.ones(1, dtype),
        jnp.zeros((1, first), jnp.int32),
        jnp.full((process.horizon, nodes, count), 1 / count, dtype),
        jnp.zeros((process.horizon - 1, nodes, count, seen), jnp.int32),
    )


def replan(
    process: Dynamics,
    last: AlphaVectors,
    noise: Float[Array, "horizon 3 sampled"],
    rewards: int | None = None,
) -> tuple[Controller, Float[Array, ""], AlphaVectors]:
    """Back up α-vectors at the beliefs that the last plan reaches, with `noise` uniform on [0, 1).

    Returns a deterministic controller, its exact value, and its vectors. Each node has successors
    for every action, so the controller stays sensible when its actions are softened.

    Given the number of `rewards` that symbols tell apart, the controller has one more observation,
    "not observed". That leads to the node that is best for the belief without the observation.
    """
    beliefs, seen = _rollouts(process, last, noise), process.emission.shape[-1]
    chex.assert_equal_shape([beliefs, last.values])

    def back_up(vectors: Array, inputs: tuple) -> tuple[Array, tuple]:
        step, belief = inputs
        successor = _best(_with_missing(_arrivals(process, step, belief), rewards), vectors)
        ahead = expected(process, step, vectors, successor[..., :seen])
        by_action = at_step(process.reward, step) + process.discount * ahead
        action = (by_action * belief[:, None]).sum(-1).argmax(-1).astype(jnp.int32)
        vectors = jnp.take_along_axis(by_action, action[:, None, None], 1)[:, 0]
        return vectors, (vectors, action, successor)

    inputs = jnp.arange(process.horizon), beliefs
    first, (vectors, actions, successor) = jax.lax.scan(
        back_up, jnp.zeros_like(beliefs[0]), inputs, reverse=True
    )
    scores = contract("fs,ns->fn", _with_missing(process.opening, rewards and 1), first)
    probs = jax.nn.one_hot(actions, process.transition.shape[1], dtype=first.dtype)
    opening = scores.argmax(1)[None].astype(jnp.int32)
    policy = Controller(jnp.ones(1, first.dtype), opening, probs, successor[:-1])
    value = process.opening_reward + scores[: len(process.opening)].max(1).sum()
    return policy, value, AlphaVectors(vectors, actions)


def hedged_plan(
    first: Dynamics, second: Dynamics, rewards: int, hedge: Array, promised: Array, key: Array
) -> tuple[Controller, Float[Array, " 2"]]:
    """A plan for the first model, with weight `hedge` on the second, and its value in each.

    A hedged policy backs off within an episode that refutes the first model. One that gives up more
    of the `promised` value than it puts to the test might never refute it, so the hedge then falls.
    `rewards` is as for `replan`.
    """
    process, dtype = _side_by_side(first, second), first.opening.dtype
    opening = jnp.stack([first.opening, second.opening], 1)
    paid_first = jnp.stack([first.opening_reward, second.opening_reward])
    weights = hedge * jnp.asarray(_HEDGE_SHARES, dtype)
    noise = jax.random.uniform(key, (len(weights), process.horizon, 3, _HEDGED_BELIEFS), dtype)

    def again(state: tuple) -> tuple:
        done, vectors = state[:2]
        start = opening * jnp.stack([1 - weights[done], weights[done]])[:, None]
        weighted = replaced(process, opening=start.reshape(process.opening.shape))
        policy, _, vectors = replan(weighted, vectors, noise[done], rewards)
        values = vectors.values[0, policy.opening[0, :-1]].reshape(opening.shape)
        return done + 1, vectors, policy, paid_first + (opening * values).sum((0, 2))

    def unsettled(state: tuple) -> Array:
        done, (value, other) = state[0], state[3]
        timid = promised - value > value - other
        return (done < _HEDGE_SHARES.count(1)) | (timid & (done < len(weights)))

    blank = no_vectors(process, _HEDGED_BELIEFS), uniform_controller(first, rewards)
    return jax.lax.while_loop(unsettled, again, (0, *blank, paid_first))[2:]


def _side_by_side(first: Dynamics, second: Dynamics) -> Dynamics:
    """Both models' states as one model's, with no move from one to the other."""

    def joined(name: str, axis: int) -> Array:
        return jnp.concatenate([getattr(first, name), getattr(second, name)], axis)

    emission, states = joined("emission", 3), first.opening.shape[1]
    same_model = np.kron(np.eye(2, dtype=bool), np.ones((states, states), bool))
    return replaced(
        first,
        opening=joined("opening", 1),
        transition=jnp.where(same_model, jnp.concatenate([joined("transition", 2)] * 2, 3), 0),
        emission=jnp.concatenate([emission] * min(emission.shape[2], 2), 2),
        reward=joined("reward", 2),
    )


def softened(policy: Controller, share: Any) -> Controller:
    """The controller with a share of its actions drawn uniformly."""
    probs = policy.action_probs
    return policy._replace(action_probs=(1 - share) * probs + share / probs.shape[-1])


def as_policy(plan: Controller, spaces: Spaces) -> Policy:
    """A controller in the shapes that `hedged_plan` gives, as a `Policy`."""
    observations, rewards, _ = spaces.symbol_shape
    successor = plan.successor.reshape(*plan.successor.shape[:3], observations + 1, rewards)
    # Where nothing is seen at first, every column is the one for "not observed".
    opening = plan.opening[:, np.minimum(np.arange(observations + 1), plan.opening.shape[1] - 1)]
    return Policy(plan.weights, opening, plan.action_probs, successor, spaces)


def _with_missing(masses: Float[Array, "... seen S"], rewards: int | None) -> Array:
    """The masses by symbol, and then by each of `rewards` with the observation summed out."""
    if rewards is None:
        return masses
    by_part = masses.reshape(*masses.shape[:-2], -1, rewards, masses.shape[-1])
    return jnp.concatenate([masses, by_part.sum(-3)], -2)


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


def _rollouts(process: Dynamics, last: AlphaVectors, noise: Array) -> Float[Array, "horizon N S"]:
    """Beliefs at every step: sampled along the last plan, and the certain ones."""
    sampled, (count, states) = noise.shape[-1], process.transition.shape[1:3]
    chance = jnp.where(jnp.arange(sampled) < sampled // 2, 0, _RANDOM_ACTIONS)

    def draw(masses: Float[Array, "N seen S"], uniform: Array) -> Array:
        # The square root favours rare symbols, whose beliefs would otherwise go unplanned for.
        weights = jnp.sqrt(masses.sum(-1))
        running = contract("ny,yz->nz", weights, jnp.tri(weights.shape[1], dtype=weights.dtype).T)
        pick = (running[:, :-1] < uniform[:, None] * running[:, -1:]).sum(1)
        mass = jnp.take_along_axis(masses, pick[:, None, None], 1)[:, 0] + 1e-20
        return mass / mass.sum(-1, keepdims=True)

    def advance(belief: Array, inputs: tuple) -> tuple[Array, Array]:
        step, vectors, actions, uniform = inputs
        planned, random = actions[_best(belief, vectors)], (uniform[1] * count).astype(jnp.int32)
        action = jnp.where((uniform[0] < chance) | (planned < 0), random, planned)
        masses = jnp.take_along_axis(
            _arrivals(process, step, belief), action[:, None, None, None], 1
        )
        return draw(masses[:, 0], uniform[2]), belief

    evenly = (jnp.arange(sampled) + noise[-1, 2, 0]) / sampled
    start = draw(jnp.broadcast_to(process.opening, (sampled, *process.opening.shape)), evenly)
    inputs = jnp.arange(process.horizon), last.values, last.actions, noise
    beliefs = jax.lax.scan(advance, start, inputs)[1]
    corners = jnp.broadcast_to(jnp.eye(states, dtype=beliefs.dtype), (len(beliefs), states, states))
    return jnp.concatenate([beliefs, corners], 1)
