"""What episodes earned, on the host or traced."""

from typing import Any

from jaxtyping import Float

from omle_jax.base.arrays import AnyArray, namespace
from omle_jax.data.episodes import Episodes, reindexed
from omle_jax.model.task import Task


def episode_returns(task: Task, episodes: Episodes) -> Float[AnyArray, " N"]:
    """Each episode's discounted return, less its costs. The episodes may have other labels."""
    if task.reward is None and episodes.rewards is None:
        raise ValueError("the episodes have no rewards, and the task has no reward table")
    seen, actions, spaces = episodes.observations, episodes.actions, episodes.spaces
    if task.reward is not None:
        seen = reindexed(seen, spaces.observations, task.spaces.observations)
    if task.cost is not None:
        actions = reindexed(actions, spaces.actions, task.spaces.actions)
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
