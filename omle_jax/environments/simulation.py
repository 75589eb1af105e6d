"""Episodes from a policy and an environment."""

import contextlib
import dataclasses
import math
from typing import Any

import jax

from omle_jax.base.arrays import is_traced, namespace
from omle_jax.base.checks import check_count, check_discount, check_key, check_memory
from omle_jax.base.compilation import under_jit
from omle_jax.data.episodes import Episodes
from omle_jax.environments.actors import Agent, check_agent
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.environments.lanes import ModelLane
from omle_jax.environments.player import Player
from omle_jax.environments.returns import costs_of
from omle_jax.environments.rollout import rollout
from omle_jax.environments.sampling import indexed_for
from omle_jax.environments.source import open_environment
from omle_jax.environments.tabular import Simulator, agent_spaces
from omle_jax.environments.tasks import check_declaration, task_of
from omle_jax.model.joint import joint
from omle_jax.model.policy import Policy, check_policy
from omle_jax.model.pomdp import POMDP, Reward, with_task
from omle_jax.model.spaces import Spaces
from omle_jax.model.symbols import has_reward

# An episode in Python's lists, at the least; and a traced step with its random numbers.
_BYTES_PER_EPISODE, _BYTES_PER_TRACED_STEP = 500, 32


def simulate(
    env: Any,
    policy: Policy | Agent | None = None,
    *,
    episodes: int,
    key: Any,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    cost: Reward | None = None,
) -> Episodes:
    """Play a policy and record what happens. A `Policy` in a POMDP or a `JaxEnv` can be traced.

    Args:
        env: A POMDP, a `JaxEnv`, or a Gymnasium environment: single, vector or an id.
        policy: A `Policy`, or your own agent with its `start` and `act`. None acts uniformly.
        episodes: How many to play.
        key: A JAX key. It seeds the policy, the model and every reset.
        horizon: The most actions in an episode. Left out, it is the model's, else the policy's,
            else the Gymnasium environment's step limit.
        discount: Checked, and otherwise without effect: rewards are recorded undiscounted.
        reward: Reward by observation, in place of the model's. Any other environment must pay
            the same, or always pay 0.
        reward_values: The rewards that can occur, which makes an environment's rewards
            symbols. Left out, they are those that the policy reads, if it reads any.
        cost: What each action costs, in place of the model's: `[A]` or a mapping from label.

    Returns:
        The episodes. Their `rewards`, `[episodes, L]`, are what each action paid less its cost, or
        None for a model without rewards. Rewards that are symbols are recorded as the agent saw
        them, whatever `reward` and `cost` are. Traced, L is the horizon.
    """
    episodes, key = check_count("episodes", episodes), check_key(key)
    check_declaration(reward, reward_values)
    if discount is not None:
        check_discount(discount)
    if policy is not None:
        check_agent(policy)
    read, declared = None, False
    if isinstance(policy, Policy):
        read, declared = policy.spaces.rewards, not policy.spaces.open_rewards
        own_horizon = isinstance(env, POMDP) and env.horizon
        if horizon is None and not own_horizon and policy.horizon < math.inf:
            horizon = policy.horizon
    if isinstance(env, POMDP):
        model = with_task(env, horizon, discount, reward, cost)
        if read is not None and env.hidden_reward is not None:
            model = with_task(env, model.horizon, cost=cost)
            if reward_values is None and is_traced(model.hidden_reward) and declared:
                reward_values = read
        return _less_cost(_in_model(model, policy, episodes, key, reward_values), model.cost)

    if read is not None and reward_values is None and declared:
        reward, reward_values = None, read
    settings = {"horizon": horizon, "reward": reward, "reward_values": reward_values, "cost": cost}
    if under_jit() or is_traced(env, policy, key, settings) or getattr(env, "traced", False):
        if not isinstance(env, JaxEnv):
            raise ValueError(
                "a Gymnasium environment cannot be traced by jit, vmap or grad; write it as an "
                "om.JaxEnv, or simulate outside them"
            )
        env, task = task_of(env, **settings)
        data = _traced(env, policy, task.spaces, task.horizon, episodes, key)
        return _less_cost(data, task.cost)
    played: list[Episodes] = []
    with contextlib.closing(open_environment(env, **settings)) as environment:
        check_memory(f"playing {episodes:,} episodes", _BYTES_PER_EPISODE * episodes)
        environment.play(policy, episodes, key, played)
    return _less_cost(played[0], environment.task.cost)


def _in_model(model: POMDP, who: Any, episodes: int, key: Any, reward_values: Any) -> Episodes:
    assert model.horizon is not None
    played: list[Episodes] = []
    if under_jit() or is_traced(model, who, key):
        if reward_values is None and is_traced(model.hidden_reward):
            # The rewards' values cannot be listed, so they stay numbers.
            spaces = dataclasses.replace(
                model.spaces, ends=bool(model.spaces.ends or model.terminal)
            )
        else:
            spaces = agent_spaces(model, reward_values)
        data = _traced(model, who, spaces, model.horizon, episodes, key)
    elif who is None or isinstance(who, Policy):
        Simulator(model, reward_values).play(who, episodes, key, played)
        return played[0]
    else:
        spaces = agent_spaces(model, reward_values)
        lane = ModelLane(Simulator(joint(model), reward_values))
        Player(lane, model.horizon).play(who, episodes, key, played)
        data = played[0]
    seen, rewards = data.observations, data.rewards if has_reward(model) else None
    if spaces.channels is not None:
        xp, sizes = namespace(seen), tuple(len(labels) for _, labels in spaces.channels)
        parts = xp.stack(xp.unravel_index(xp.maximum(seen, 0), sizes), -1)
        seen = xp.where(seen[..., None] < 0, -1, parts).astype(seen.dtype)
    return Episodes(seen, data.actions, data.steps, data.endings, spaces, rewards)


def _traced(env: Any, who: Any, spaces: Spaces, horizon: int, episodes: int, key: Any) -> Episodes:
    policy = Policy.uniform(spaces, horizon) if who is None else who
    if not isinstance(policy, Policy):
        raise ValueError(
            "an agent with start and act cannot be traced by jit, vmap or grad; use a Policy, or "
            "simulate outside them"
        )
    check_policy(policy, horizon)
    size = _BYTES_PER_TRACED_STEP * episodes * (horizon + 1)
    check_memory(f"simulating {episodes:,} episodes of {horizon:,} actions", size)
    policy = indexed_for(policy, spaces, "the environment")
    played = jax.vmap(lambda key: rollout(env, policy, horizon, key))(
        jax.random.split(key, episodes)
    )
    return Episodes(*played[:2], played.steps, played.ending, spaces, played.rewards)


def _less_cost(data: Episodes, cost: Any) -> Episodes:
    if cost is None or data.spaces.rewards is not None:
        return data
    net = (0 if data.rewards is None else data.rewards) - costs_of(cost, data.actions)
    return Episodes(data.observations, data.actions, data.steps, data.endings, data.spaces, net)
