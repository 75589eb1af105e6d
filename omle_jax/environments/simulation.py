"""Episodes from a policy and an environment, and their returns."""

import contextlib
from typing import Any

import numpy as np
from jaxtyping import Float

from omle_jax.base.checks import check_count, check_discount, check_key, check_memory
from omle_jax.environments.source import check_declaration
from omle_jax.environments.tabular import Simulator
from omle_jax.model.episodes import Episodes, reindexed
from omle_jax.model.policy import Policy, check_policy
from omle_jax.model.pomdp import POMDP, Reward, with_task
from omle_jax.model.task import Task


def simulate(
    env: Any,
    policy: Policy | None = None,
    *,
    episodes: int,
    key: Any,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
) -> Episodes:
    """Play a policy and record what happens. It runs on the host and compiles nothing.

    Args:
        env: A POMDP, or a Gymnasium environment with discrete spaces: single, vector or an id.
        policy: None takes uniform actions.
        episodes: How many to play.
        key: A JAX key. It seeds the policy, the model and every reset.
        horizon: The most actions in an episode. Left out, it is the model's, else the policy's,
            else the Gymnasium environment's step limit.
        discount: Checked, and otherwise without effect: rewards are recorded undiscounted.
        reward: Reward by observation, in place of the model's. A Gymnasium environment must pay
            the same, or always pay 0.
        reward_values: The rewards that can occur, which makes a Gymnasium environment's rewards
            symbols. Left out, they are those that the policy reads, if it reads any.

    Returns:
        The episodes. Their `rewards`, `[episodes, L]`, are what each action paid, or None for a
        model without rewards. Rewards that are symbols are recorded as the agent saw them, even
        where `reward` replaces them.
    """
    episodes, key = check_count("episodes", episodes), check_key(key)
    check_declaration(reward, reward_values)
    if discount is not None:
        check_discount(discount)
    read = None
    if policy is not None:
        check_policy(policy, 1)
        read = policy.spaces.rewards
        if horizon is None and not (isinstance(env, POMDP) and env.horizon):
            horizon = policy.horizon
    played: list[Episodes] = []
    if isinstance(env, POMDP):
        model = with_task(env, horizon, discount, reward)
        if read is not None and env.hidden_reward is not None:
            model = with_task(env, model.horizon)
        assert model.horizon is not None
        policy = policy or Policy.uniform(model.spaces, model.horizon)
        Simulator(model, reward_values).play(policy, episodes, key, played)
        return played[0]

    from omle_jax.environments.gym_player import GymPlayer

    check_memory(f"playing {episodes:,} episodes", 500 * episodes)
    values = read if reward_values is None else reward_values
    with contextlib.closing(GymPlayer(env, horizon, reward, values)) as player:
        player.play(policy or Policy.uniform(player.spaces, player.horizon), episodes, key, played)
    return played[0]


def episode_returns(task: Task, episodes: Episodes) -> Float[np.ndarray, " N"]:
    """Each episode's discounted return. A reward table pays for the first observation too."""
    weights = task.discount ** np.arange(episodes.actions.shape[1], dtype=float)
    if task.reward is None:
        if episodes.rewards is None:
            raise ValueError("the episodes have no rewards, and the task has no reward table")
        return episodes.rewards @ weights
    seen = reindexed(episodes.observations, episodes.spaces.observations, task.spaces.observations)
    table = np.broadcast_to(task.reward, (task.horizon + 1, len(task.spaces.observations)))
    paid = np.where(seen >= 0, table[np.arange(seen.shape[1]), seen], 0)
    return paid[:, 0] + paid[:, 1:] @ weights
