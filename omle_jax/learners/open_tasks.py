"""Symbols that a task did not declare, for a learner whose model has a fixed shape.

Each change of shape costs a compilation and restarts the fits. So a new ending or one of a few
rewards is taken in at once, and the rest whenever the episodes have doubled. Until then an unknown
observation counts as not observed, and a reward as the nearest known one.
"""

import dataclasses

import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.data.episodes import Episodes
from omle_jax.learners.reward_bins import MOST_REWARDS, reward_bins
from omle_jax.model.spaces import nearest_reward
from omle_jax.model.task import Task


def widened(task: Task, data: Episodes, ended: bool, doubled: bool) -> Task:
    """The task with the symbols that `data` has shown."""
    spaces = dataclasses.replace(task.spaces, ends=task.spaces.ends or ended)
    if spaces.open_observations and doubled:
        spaces = dataclasses.replace(spaces, observations=data.spaces.observations)
    if spaces.open_rewards:
        if data.rewards is None:
            raise ValueError("the episodes have no rewards, and the task declares none")
        paid = data.rewards[data.in_episode]
        if doubled or len(np.unique(paid)) <= MOST_REWARDS:
            values = reward_bins(paid)
            # With only one reward there would be nothing to hope for, and so no exploration.
            hoped = (values[0] + (abs(values[0]) or 1.0),) * (len(values) == 1)
            spaces = dataclasses.replace(spaces, rewards=values + hoped)
    return replaced(task, spaces=spaces)


def in_symbols(task: Task, data: Episodes) -> Episodes:
    """The episodes in the symbols that the task has so far."""
    spaces, seen, paid = task.spaces, data.observations, data.rewards
    if not (spaces.open_observations or spaces.open_rewards):
        return data
    labels = data.spaces.observations
    if spaces.open_observations:
        seen, labels = np.where(seen < len(spaces.observations), seen, -1), spaces.observations
    if spaces.open_rewards and spaces.rewards and paid is not None:
        paid = np.asarray(spaces.rewards)[nearest_reward(paid, spaces.rewards)[0]]
    own = dataclasses.replace(data.spaces, observations=labels)
    return Episodes(seen, data.actions, data.steps, data.endings, own, paid)
