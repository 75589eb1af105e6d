"""An environment as the learning loop sees it: a task, and a way to play policies."""

import contextlib
import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.checks import check_count, check_memory
from omle_jax.data.episodes import Episodes
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.environments.lanes import JaxLanes
from omle_jax.environments.player import Player
from omle_jax.environments.tabular import Simulator
from omle_jax.environments.tasks import check_declaration, task_of
from omle_jax.model.pomdp import POMDP, Reward
from omle_jax.model.symbols import emitting, step_emission, step_reward
from omle_jax.model.task import Task

if TYPE_CHECKING:
    from omle_jax.environments.gym_lanes import GymLanes


class Environment:
    """Where a run's episodes come from. `open_environment` makes one.

    Attributes:
        task: What a learner is told.
        gymnasium: The Gymnasium environment, or None.
    """

    def __init__(
        self, task: Task, player: Simulator | Player, gym: "GymLanes | None" = None
    ) -> None:
        self.task = task
        self.gymnasium = None if gym is None else gym.env
        self._player, self._gym = player, gym

    @cached_property
    def model(self) -> POMDP | None:
        """The true model in the task's spaces, to score policies in. None if there is none."""
        if not isinstance(self._player, Simulator):
            return None
        model = self._player.model
        given = step_emission(model).shape[:4]
        if model.hidden_reward is not None:
            given = np.broadcast_shapes(given, step_reward(model).shape[:4])
        # The table, and one working copy of it.
        size = 2.0 * np.prod(given, dtype=float) * self.task.spaces.symbols * float_type().itemsize
        check_memory("the model with its rewards and endings as symbols", size)
        return emitting(model, self.task.spaces.rewards)

    def continue_from(self, data: Episodes) -> None:
        """Keep the numbers that earlier episodes gave to observations found as they came."""
        if self._gym is not None and self._gym.observations.open:
            self._gym.observations.add(data.spaces.observations)

    def play(self, policy: Any, episodes: int, key: Any, into: list[Episodes]) -> None:
        """Play `episodes` episodes and append them to `into`, as one `Episodes`.

        After an interrupt, or an exception from the environment, those that were finished are
        appended before it is raised again.
        """
        self._player.play(policy, check_count("episodes", episodes), key, into)

    def close(self) -> None:
        """Close a Gymnasium environment that was made from its id."""
        self._player.close()


def open_environment(env: Any, **settings: Any) -> Environment:
    """A POMDP, a `JaxEnv`, a Gymnasium environment or its id, with `task_of`'s settings."""
    if not isinstance(env, POMDP | JaxEnv):
        return _open_gymnasium(env, **settings)
    env, task = task_of(env, **settings)
    if isinstance(env, POMDP):
        return Environment(task, Simulator(env, task.spaces.rewards))
    return Environment(task, Player(JaxLanes(env), task.horizon, task.reward, task.spaces.rewards))


def _open_gymnasium(
    env: Any,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    **settings: Any,
) -> Environment:
    from omle_jax.environments.gym_lanes import GymLanes

    check_declaration(reward, reward_values)
    lanes = GymLanes(env)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(lanes.close)
        horizon = lanes.own_horizon() if horizon is None else horizon
        if horizon is None:
            raise ValueError(
                "the environment has no step limit; pass horizon=, the number of actions"
            )
        task = Task(
            observations=None if lanes.observations.open else lanes.spaces.observations,
            actions=lanes.spaces.actions,
            horizon=horizon,
            discount=1.0 if discount is None else discount,
            reward=reward,
            reward_values=reward_values,
            first_seen=lanes.first_seen,
            **settings,
        )
        on_failure.pop_all()
    # Where every step costs, an ending is the best that could happen, so a learner must allow for
    # one before it has seen any.
    paid = task.spaces.rewards if task.reward is None else task.reward
    if lanes.wrapped is None and paid is not None and np.max(paid) < 0:
        task = replaced(task, spaces=dataclasses.replace(task.spaces, ends=True))
    return Environment(task, Player(lanes, task.horizon, task.reward, task.spaces.rewards), lanes)
