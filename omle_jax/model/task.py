"""What a learner is told about its environment, and what episodes earn there."""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from omle_jax.base.arrays import AnyArray, namespace
from omle_jax.base.checks import check_count, check_discount, check_horizon, check_number
from omle_jax.base.display import Summarised
from omle_jax.model.policy import Horizon, is_endless
from omle_jax.model.pomdp import Reward, Shapes, by_observation, cost_table
from omle_jax.model.spaces import Spaces, as_labels, as_reward_values, positions, show

# The actions in a stretch of a continuing task: enough that a fit loses little at its start.
STRETCH = 100


class Task(Summarised, eqx.Module):
    """The spaces, horizon, discount and known rewards. It says nothing of the dynamics.

    `learn` makes one from the environment. Make your own to drive a learner's steps yourself.

    Args:
        observations: The observations' labels, or their number. None if they are found as they
            come: each round's episodes then bring the labels met so far.
        actions: The actions' labels, or their number.
        horizon: The number of actions in an episode, or `math.inf` for a continuing task. The
            learner's episodes are then stretches of at most `longest` actions. One whose ending
            is -1 goes on in the next, which begins with its last observation.
        discount: From 0 to 1.
        reward: Reward by observation: `[O]`, `[horizon + 1, O]` or a mapping from label.
        reward_values: In place of `reward`, the rewards that can occur. They become symbols.
            With neither, rewards are found as they come, in the episodes.
        cost: What each action costs: `[A]` or a mapping from label. It is taken from the return,
            and is never part of an episode's rewards.
        first_seen: Whether there is an observation before the first action.
        ends: Whether an episode is known to be able to end before the horizon.
        episodes: How many episodes the learner can expect to play, if that is known. A run may
            be stopped sooner, or extended.
        seconds: The run's budget of time, if it has one.
        earlier: How many episodes from elsewhere the first `observe` brings, before any proposal.
        mesh: A `jax.sharding.Mesh` for the learner to spread its work over.
    """

    spaces: Spaces = eqx.field(static=True)
    horizon: Horizon = eqx.field(static=True)
    discount: float
    reward: Float[np.ndarray, "*steps O"] | None
    cost: Float[np.ndarray, " A"] | None
    first_seen: bool = eqx.field(static=True)
    episodes: int | None = eqx.field(static=True)
    seconds: float | None = eqx.field(static=True)
    earlier: int = eqx.field(static=True)
    mesh: Any = eqx.field(static=True)

    def __init__(
        self,
        *,
        observations: Any,
        actions: Any,
        horizon: Horizon,
        discount: float = 1.0,
        reward: Reward | None = None,
        reward_values: Any = None,
        cost: Reward | None = None,
        first_seen: bool = True,
        ends: bool = False,
        episodes: int | None = None,
        seconds: float | None = None,
        earlier: int = 0,
        mesh: Any = None,
    ) -> None:
        if observations is None and reward is not None:
            raise ValueError(
                "reward= needs a list of the observations, and these are found as they come; "
                "leave it out, and the rewards will be found too"
            )
        self.spaces = Spaces(
            () if observations is None else as_labels("observations", observations),
            as_labels("actions", actions),
            None if reward_values is None else as_reward_values(reward_values),
            bool(ends),
            open_observations=observations is None,
            open_rewards=reward is None and reward_values is None,
        )
        self.horizon = horizon if is_endless(horizon) else check_horizon(horizon)
        self.discount = check_discount(discount)
        shapes = Shapes(self.longest)
        self.reward = None if reward is None else by_observation(reward, self.spaces, shapes)
        if self.continuing and self.discount == 1:
            raise ValueError("an infinite horizon needs a discount below 1; pass discount=")
        if self.continuing and self.reward is not None and self.reward.ndim > 1:
            raise ValueError("with an infinite horizon, reward cannot change with the step")
        self.cost = None if cost is None else cost_table(cost, self.spaces)
        self.first_seen = bool(first_seen)
        self.episodes = None if episodes is None else check_count("episodes", episodes)
        self.seconds = None if seconds is None else check_number("seconds", seconds)
        self.earlier = check_count("earlier", earlier, least=0)
        self.mesh = mesh

    @property
    def continuing(self) -> bool:
        """Whether the horizon is infinite."""
        return self.horizon == math.inf

    @property
    def longest(self) -> int:
        """The most actions in an episode that the learner is given."""
        return STRETCH if self.continuing else self.horizon

    def _facts(self) -> dict[str, Any]:
        spaces, found = self.spaces, "found as they come"
        declared = show(spaces.rewards) if spaces.rewards else "by observation"
        return {
            "actions": show(spaces.actions),
            "observations": found if spaces.open_observations else show(spaces.observations),
            "reward": found if spaces.open_rewards else declared,
            "cost": None if self.cost is None else "by action",
            "horizon": self.horizon,
            "discount": self.discount,
            "episodes": self.episodes,
        }


def episode_returns(task: Task, episodes: Any) -> Float[AnyArray, " N"]:
    """Each episode's discounted return, less its costs. The `Episodes` may have other labels."""
    if task.reward is None and episodes.rewards is None:
        raise ValueError("the episodes have no rewards, and the task has no reward table")
    seen, actions, spaces = episodes.observations, episodes.actions, episodes.spaces
    if task.reward is not None:
        seen = np.append(positions(spaces.observations, task.spaces.observations), -1)[seen]
    if task.cost is not None:
        actions = np.append(positions(spaces.actions, task.spaces.actions), -1)[actions]
    return returns_of(task, seen, actions, episodes.rewards if task.reward is None else None)


def returns_of(task: Task, observations: Any, actions: Any, rewards: Any) -> Float[AnyArray, "*N"]:
    """The same from arrays indexed as the task is, such as a `Trajectory`'s or many stacked.

    A reward table pays for the first observation too.
    """
    xp = namespace(task, observations, actions, rewards)
    opening = 0.0
    if task.reward is not None:
        paid = paid_by(task.reward, observations)
        # `rollout` marks a fault with NaN, which must reach the return.
        opening, rewards = paid[..., 0], paid[..., 1:] + (0 if rewards is None else 0 * rewards)
    if task.cost is not None:
        rewards = rewards - costs_of(task.cost, actions)
    return opening + (rewards * task.discount ** xp.arange(actions.shape[-1], dtype=float)).sum(-1)


def paid_by(table: Any, observations: Any) -> Float[AnyArray, "*N L+1"]:
    """What a reward table, `[O]` or `[steps, O]`, pays for each observation; 0 for none."""
    xp = namespace(table, observations)
    steps = () if table.ndim == 1 else (xp.arange(observations.shape[-1]),)
    return xp.where(observations >= 0, xp.asarray(table)[*steps, observations], 0)


def costs_of(cost: Any, actions: Any) -> Float[AnyArray, "*N L"]:
    """What each action cost; 0 past the end."""
    xp = namespace(cost, actions)
    return xp.where(actions >= 0, xp.asarray(cost)[actions], 0)
