"""`train`: a whole run as one JAX program."""

from typing import Any

import jax
from jax.sharding import Mesh

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_count, check_key, check_memory
from omle_jax.environments.environment import task_of
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.inference.sharding import checked_mesh
from omle_jax.learners import OMLE, Greedy, UniformThenCommit
from omle_jax.learners.protocol import check_learner
from omle_jax.learners.training import Trained, run
from omle_jax.model.pomdp import POMDP, Reward

_BYTES_PER_STEP = 64


def train(
    env: POMDP | JaxEnv,
    learner: Any,
    *,
    episodes: int,
    key: jax.Array,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    cost: Reward | None = None,
    mesh: Mesh | None = None,
) -> Trained:
    """`learn` as a pure function, which runs under `jit` and `vmap` and never visits the host.

    Map it over keys, over models of one shape, or over a learner's `beta`, `hedge` or `epsilon`.
    It has no progress bar or checkpoints, and cannot change the size of its model.

    Args:
        env: A POMDP or a `JaxEnv`.
        learner: `OMLE`, `Greedy`, `EpsilonGreedy` or `PosteriorSampling`, with `states=` or
            `family=`.
        episodes: How many episodes to play.
        key: A JAX key.
        horizon: The most actions in an episode. A `JaxEnv` needs it.
        discount: From 0 to 1. Left out, the model's, or 1.
        reward: Reward by observation: `[O]`, `[horizon + 1, O]` or a mapping from label.
        reward_values: In place of `reward`, the rewards that can occur. A `JaxEnv` needs one of
            the two, and so does a model whose `hidden_reward` is traced.
        cost: What each action costs: `[A]` or a mapping from label.
        mesh: A `jax.sharding.Mesh` to spread one run's likelihood over, as for `fit`. To spread
            many runs, leave it out and shard the keys.

    Returns:
        `.returns`, `.policy`, `.model`, `.data`, `.metrics` and, if `env` is a model, `.value`.
    """
    episodes, key = check_count("episodes", episodes), check_key(key)
    check_learner(learner)
    if not isinstance(learner, OMLE | Greedy) or isinstance(learner, UniformThenCommit):
        raise ValueError(
            f"a {type(learner).__name__} cannot be traced; use learn in place of train"
        )
    if learner.states is None and learner.family is None:
        raise ValueError(
            "train compiles one size of model, so give the learner states= or family=, or use "
            "learn to have the states found"
        )
    env, task = task_of(
        env, horizon=horizon, discount=discount, reward=reward, reward_values=reward_values,
        cost=cost, episodes=episodes,
    )  # fmt: skip
    task = replaced(task, mesh=checked_mesh(mesh))
    if task.spaces.open_rewards:
        raise ValueError(
            "train compiles its rewards, so pass reward= (by observation) or reward_values= (the "
            "rewards that can occur), or use learn to have them found"
        )
    size = _BYTES_PER_STEP * episodes * (task.horizon + 1)
    check_memory(f"keeping {episodes:,} episodes of {task.horizon:,} actions", size)
    return run(env, task, learner, *learner.models(task), key)
