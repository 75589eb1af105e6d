"""One episode as a pure function, to be called under `jit` and `vmap`."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import float_type, replaced
from omle_jax.data.episodes import TERMINATED, UNSEEN
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.environments.returns import paid_by
from omle_jax.model.acting import Node, indexed_step, quantile_index
from omle_jax.model.joint import joint
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import nearest_reward
from omle_jax.model.symbols import has_reward, opening_emission, stacked, step_emission, step_reward


class Trajectory(NamedTuple):
    """One episode, padded to the horizon H, with the fields that `Episodes` has for many.

    Attributes:
        observations: Indices, joint ones for channels; -1 where nothing is seen, and past the end.
        actions: Indices; -1 past the end.
        rewards: What each action paid, before any cost; 0 past the end. NaN where the environment
            left its space or paid other than was declared, since a traced program cannot raise.
        steps: The number of actions taken.
        ending: `TERMINATED` if it ended before the horizon, else `UNSEEN`.
    """

    observations: Int[Array, " H+1"]
    actions: Int[Array, " H"]
    rewards: Float[Array, " H"]
    steps: Int[Array, ""]
    ending: Int[Array, ""]


def rollout(env: POMDP | JaxEnv, policy: Policy, horizon: int, key: Array) -> Trajectory:
    """Play one episode. The policy must be indexed as the environment is."""
    chex.assert_axis_dimension(policy.action_probs, -1, len(env.spaces.actions))
    chex.assert_axis_dimension(policy.opening, -1, len(env.spaces.observations) + 1)
    # All the noise is drawn at once, since each use of a key is slow to compile.
    world: Any = env
    if isinstance(env, POMDP):
        world = _ModelEnv(replaced(joint(env), cost=None))
        chances, noise = jax.random.uniform(key, (2, horizon + 1, 2))
    else:
        keys = jax.random.split(key, horizon + 2)
        chances, noise = jax.random.uniform(keys[0], (horizon + 1, 2)), keys[1:]

    def advance(carry: Any, given: Any) -> tuple[Any, Any]:
        (state, node, seen, reward, over), (chance, noise) = carry, given
        action, node = indexed_step(policy, node, seen, reward, chance)
        seen, state, reward, ended = world.step(noise, state, action)
        row = jnp.where(over, -1, seen), jnp.where(over, -1, action), jnp.where(over, 0, reward)
        return (state, node, seen, reward, over | ended), row

    first, state = world.reset(noise[0])
    start = state, Node(*np.zeros(3, np.int32)), first, np.zeros((), float_type()), np.False_
    _, (seen, actions, rewards) = jax.lax.scan(advance, start, (chances[1:], noise[1:]))
    observations = jnp.append(first, seen)
    if isinstance(env, JaxEnv):
        observations, rewards = _checked(env, observations, rewards)
    if policy.spaces.rewards and not policy.spaces.open_rewards:
        rewards = jnp.where(nearest_reward(rewards, policy.spaces.rewards)[1], rewards, jnp.nan)
    rewards = jnp.where(actions >= 0, rewards, 0)
    steps = (actions >= 0).sum(dtype=jnp.int32)
    ending = jnp.where(steps < horizon, TERMINATED, UNSEEN).astype(jnp.int8)
    return Trajectory(observations, actions, rewards, steps, ending)


class _ModelEnv(NamedTuple):
    """A POMDP with `JaxEnv`'s two methods, which take two uniform numbers in place of a key."""

    model: POMDP

    def reset(self, uniforms: Array) -> tuple[Array, Any]:
        state = quantile_index(jnp.asarray(self.model.initial), uniforms[0])
        opening = opening_emission(self.model)
        seen = -1 if opening is None else quantile_index(_entry(opening, state), uniforms[1])
        return jnp.int32(seen), (0, state)

    def step(self, uniforms: Array, at: Any, action: Array) -> tuple[Array, Any, Array, Array]:
        model, (time, state) = self.model, at
        row = _entry(stacked(model.transition, 3), time, action, state)
        arrival = quantile_index(row, uniforms[0])
        move = time, action, state, arrival
        symbol = quantile_index(_entry(step_emission(model), *move).ravel(), uniforms[1])
        _, rewards, endings = model.spaces.symbol_shape
        seen, paid = symbol // (rewards * endings), symbol // endings % rewards
        reward = jnp.zeros(())
        if model.spaces.rewards is not None:
            # Emitted rewards are recorded as they were seen, whatever table is paid in their place.
            reward = _entry(np.asarray(model.spaces.rewards), paid)
        elif has_reward(model):
            reward = _entry(step_reward(model), *move, seen, paid)
        terminal = _entry(np.isin(np.arange(model.states), model.terminal), arrival)
        ended = terminal | (symbol % endings > 0)
        return jnp.int32(seen), (time + 1, arrival), reward.astype(float_type()), ended


def _entry(table: Any, *index: Any) -> Array:
    """`table[index]`, where an axis of size 1 ignores its index."""
    sizes = zip(table.shape, index, strict=False)
    return jnp.asarray(table)[tuple(position if size > 1 else 0 for size, position in sizes)]


def _checked(env: JaxEnv, seen: Array, rewards: Array) -> tuple[Array, Array]:
    """The observations and rewards, with NaN for the reward of a step that breaks a declaration."""
    inside = (seen >= -1) & (seen < len(env.spaces.observations))
    seen, valid = jnp.where(inside, seen, -1), inside[0] & inside[1:]
    if env.spaces.rewards is not None:
        valid &= nearest_reward(rewards, env.spaces.rewards)[1]
    elif env.reward is not None:
        due = paid_by(env.reward, seen)[1:]
        # The table alone defines the rewards of an environment that pays nothing.
        valid &= jnp.isclose(rewards, due, rtol=1e-4, atol=0) | (rewards == 0).all()
        rewards = due.astype(rewards.dtype)
    return seen, jnp.where(valid, rewards, jnp.nan)
