"""An environment as the learning loop sees it: a task, and a way to play policies."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.base.checks import check_count, check_memory
from omle_jax.environments.tabular import Simulator
from omle_jax.model.episodes import Episodes
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP, Reward, with_task
from omle_jax.model.symbols import emitting, step_emission, step_reward
from omle_jax.model.task import Task

if TYPE_CHECKING:
    from omle_jax.environments.gym_player import GymPlayer


class Environment:
    """Where a run's episodes come from. `open_environment` makes one.

    Attributes:
        task: What a learner is told.
    """

    def __init__(self, task: Task, player: "Simulator | GymPlayer") -> None:
        self.task = task
        self._player = player

    @cached_property
    def model(self) -> POMDP | None:
        """The true model in the task's spaces, to score policies in. None for Gymnasium."""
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

    def play(self, policy: Policy, episodes: int, key: Any, into: list[Episodes]) -> None:
        """Play `episodes` episodes and append them to `into`, as one `Episodes`.

        After an interrupt, or an exception from the environment, those that were finished are
        appended before it is raised again.
        """
        self._player.play(policy, check_count("episodes", episodes), key, into)

    def close(self) -> None:
        """Close a Gymnasium environment that was made from its id."""
        if not isinstance(self._player, Simulator):
            self._player.close()


def open_environment(
    env: Any,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    episodes: int | None = None,
) -> Environment:
    """A POMDP, a Gymnasium environment or its id, with the caller's settings in place of its own.

    `episodes` is the budget that the task tells the learner.
    """
    check_declaration(reward, reward_values)
    player: Simulator | GymPlayer
    if isinstance(env, POMDP):
        model = with_task(env, horizon, discount, reward)
        player = Simulator(model, reward_values)
        facts: Any = model
        discount = model.discount
    else:
        from omle_jax.environments import gym_player

        player = facts = gym_player.GymPlayer(env, horizon, reward, reward_values)
    task = Task(
        observations=player.spaces.observations,
        actions=player.spaces.actions,
        horizon=facts.horizon,
        discount=1.0 if discount is None else discount,
        reward=facts.reward,
        reward_values=player.spaces.rewards,
        first_seen=facts.first_seen,
        ends=player.spaces.ends,
        episodes=episodes,
    )
    return Environment(task, player)


def check_declaration(reward: Reward | None, reward_values: Any) -> None:
    """Refuse rewards that are declared in both ways at once."""
    if reward is not None and reward_values is not None:
        raise ValueError(
            "pass reward= (by observation) or reward_values= (the rewards that can occur), not both"
        )
