"""A model or a `JaxEnv` with the caller's settings, and what a learner is told of it."""

from typing import Any

from omle_jax.base.checks import check_horizon
from omle_jax.environments.jax_env import JaxEnv, with_rewards
from omle_jax.environments.tabular import agent_spaces
from omle_jax.model.joint import joint
from omle_jax.model.pomdp import POMDP, Reward, with_task
from omle_jax.model.symbols import has_reward
from omle_jax.model.task import Task


def task_of(
    env: Any,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    cost: Reward | None = None,
    episodes: int | None = None,
) -> tuple[POMDP | JaxEnv, Task]:
    """The environment to give to `rollout`, and its task. It works on a traced environment."""
    check_declaration(reward, reward_values)
    if isinstance(env, POMDP):
        env = joint(with_task(env, horizon, discount, reward, cost))
        if not has_reward(env):
            raise ValueError("the model has no rewards; pass reward=, by observation")
        spaces = agent_spaces(env, reward_values)
        horizon, discount, cost = env.horizon, env.discount, env.cost
    elif isinstance(env, JaxEnv):
        if horizon is None:
            raise ValueError("a JaxEnv has no horizon; pass horizon=, the number of actions")
        env = with_rewards(env, check_horizon(horizon), reward, reward_values)
        spaces = env.spaces
    else:
        hint = "pass its .model" if hasattr(env, "model") else "use om.learn for Gymnasium"
        raise ValueError(
            f"only a POMDP or an om.JaxEnv can be traced, not a {type(env).__name__}; {hint}"
        )
    assert horizon is not None
    return env, Task(
        observations=spaces.observations,
        actions=spaces.actions,
        horizon=horizon,
        discount=1.0 if discount is None else discount,
        reward=env.reward,
        reward_values=spaces.rewards,
        cost=cost,
        first_seen=env.first_seen,
        ends=spaces.ends,
        episodes=episodes,
    )


def check_declaration(reward: Reward | None, reward_values: Any) -> None:
    """Refuse rewards that are declared in both ways at once."""
    if reward is not None and reward_values is not None:
        raise ValueError(
            "pass reward= (by observation) or reward_values= (the rewards that can occur), not both"
        )
