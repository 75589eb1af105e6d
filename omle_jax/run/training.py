"""`train`: a whole run as one JAX program."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_count, check_key
from omle_jax.base.memory import within_memory
from omle_jax.environments.environment import task_of
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.inference.sharding import checked_mesh
from omle_jax.learners import OMLE, Greedy, UniformThenCommit
from omle_jax.learners.protocol import check_learner
from omle_jax.learners.traced_rounds import Found, Rounds, Told
from omle_jax.learners.training import Trained, run
from omle_jax.memory.sizes import MOST_STATES, most_symbols, sizes_for
from omle_jax.model.pomdp import POMDP, Reward
from omle_jax.model.task import Task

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
    max_states: int | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
) -> Trained:
    """`learn` as a pure function, which runs under `jit` and `vmap`.

    Map it over keys, over models of one shape, or over a learner's `beta`, `hedge` or `epsilon`.
    It has no progress bar or checkpoints, and visits the host only for `callback`. Arguments that
    are not listed here are `learn`'s.

    Args:
        env: A POMDP or a `JaxEnv`.
        learner: `OMLE`, `Greedy`, `EpsilonGreedy` or `PosteriorSampling`.
        horizon: The most actions in an episode. A `JaxEnv` needs it.
        reward_values: A `JaxEnv` needs this or `reward`, and so does a model whose
            `hidden_reward` is traced.
        mesh: A `jax.sharding.Mesh` to spread one run's likelihood over, as for `fit`. To spread
            many runs, leave it out and shard the keys.
        max_states: For a learner without `states`, the room for soft hidden states, at most 256.
            Left out, 64; 32 for a short run or over 31 observations; and 8 for over 127.
        callback: Called with each round's row as it comes, as in `learn`. Under `vmap` it is
            called for each run.

    Returns:
        `.returns`, `.policy`, `.model`, `.data`, `.metrics` and, if `env` is a model, `.value`.
    """
    episodes, key = check_count("episodes", episodes), check_key(key)
    check_learner(learner)
    if not isinstance(learner, OMLE | Greedy) or isinstance(learner, UniformThenCommit):
        raise ValueError(
            f"a {type(learner).__name__} cannot be traced; use learn in place of train"
        )
    if max_states is not None and not learner.finds_states:
        raise ValueError("max_states is for a learner without states= or family=")
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function, not {callback!r}")
    env, task = task_of(
        env, horizon=horizon, discount=discount, reward=reward, reward_values=reward_values,
        cost=cost, episodes=episodes,
    )  # fmt: skip
    task = replaced(task, mesh=checked_mesh(mesh))
    if task.continuing:
        raise ValueError("train needs a finite horizon; pass horizon=, or use learn")
    if task.spaces.open_observations:
        raise ValueError("train compiles its observations, and these cannot be listed; use learn")
    if task.spaces.open_rewards:
        raise ValueError(
            "train compiles its rewards, so pass reward= (by observation) or reward_values= (the "
            "rewards that can occur), or use learn to have them found"
        )
    size, rounds = _rounds(learner, task, max_states)
    size += _BYTES_PER_STEP * episodes * (task.horizon + 1)
    what = f"keeping {episodes:,} episodes of {task.horizon:,} actions"
    env, task, rounds, key = within_memory(what, size, (env, task, rounds, key))
    return run(env, task, rounds, key, callback)


def _rounds(learner: Any, task: Task, max_states: int | None) -> tuple[int, Rounds]:
    """The bytes of a round, where they are known to be many, and its steps."""
    if not learner.finds_states:
        return 0, Told(learner, *learner.models(task))
    if max_states is not None:
        check_count("max_states", max_states, most=MOST_STATES)
    observations, actions = len(task.spaces.observations), len(task.spaces.actions)
    if observations >= most_symbols(actions):
        raise ValueError(
            f"train has room for {most_symbols(actions) - 1:,} observations, and the environment "
            f"lists {observations:,}; use learn, which keeps only those that it meets"
        )
    sizes = sizes_for(
        task.episodes or 1, task.horizon, observations + 1, actions, max_states, task.mesh
    )
    return sizes.bytes + 8 * sizes.nodes * actions * task.spaces.symbols, Found(learner, sizes)
