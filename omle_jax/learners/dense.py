"""The four steps of OMLE and its baselines, given `states` or `family`: `decide` from the host."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.compilation import quick_jit
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family
from omle_jax.families.model_class import public_model, unusable
from omle_jax.inference import sharding
from omle_jax.inference.batch import make_batch, merge_equal
from omle_jax.inference.encoding import encode
from omle_jax.learners import round as rounds
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.learners.reward_bins import MOST_REWARDS, reward_bins
from omle_jax.model.dynamics import mixed
from omle_jax.model.policy import Policy, repeated, then_uniform
from omle_jax.model.spaces import nearest_reward
from omle_jax.model.task import Task, episode_returns
from omle_jax.planning.point_based import as_policy
from omle_jax.planning.solver import sized_plan
from omle_jax.search.ascent import Objective

_decide = quick_jit(rounds.decide)


class State(eqx.Module):
    """A learner's memory. Treat it as opaque: pass it from one step to the next.

    Attributes:
        memory: None before the first fit, and after the symbols have changed.
        models: Those of the last round, which take a while to build.
        episodes: The episodes so far, on all processes.
        played: Each round's policy, with the episodes before it, where they are needed again.
    """

    task: Task
    key_bits: np.ndarray
    memory: rounds.Memory | None = None
    models: tuple[Family, Objective] | None = None
    episodes: int = 0
    data: Episodes | None = None
    played: tuple[tuple[Policy, int], ...] = ()


def init(learner: Any, task: Task, key: jax.Array) -> State:
    task = replaced(task, mesh=sharding.checked_mesh(task.mesh))
    if task.continuing and (not learner.stationary or getattr(learner, "mixture", False)):
        raise ValueError("a continuing task allows neither stationary=False nor mixture=True")
    if not (task.spaces.open_observations or task.spaces.open_rewards):
        learner.models(task)
    elif sharding.spans_processes(task.mesh):
        raise ValueError("with several processes, declare the observations and the rewards")
    return State(task, generator(key).integers(2**32, size=2, dtype=np.uint32))


def propose(learner: Any, state: State) -> tuple[Proposal, State]:
    task, data = state.task, state.data
    if data is None:
        # With no data every policy is as good as any other.
        return Proposal([Policy.uniform(task.spaces, task.horizon)], [1]), state
    family, objective, decision, state = _decided(learner, state, exploring=True)
    policy = as_policy(decision.policy, family.seen_template.spaces)
    policies = [then_uniform(policy, steps) for steps in learner.switches(task.longest)]
    policies = [repeated(own) if task.continuing else own for own in policies]
    returns = objective.in_mapped_units(episode_returns(task, data))
    size = learner.round_size(decision.values, returns, len(returns))
    each = max(1, sharding.largest(task.mesh, int(size))[0] // len(policies))
    metrics = jax.tree.map(float, learner.reported(family, decision))
    if getattr(learner, "mixture", False):
        state = replaced(state, played=(*state.played, (policy, len(data))))
    return Proposal(policies, [each] * len(policies), metrics), state


def observe(learner: Any, state: State, episodes: Episodes) -> State:
    """The state with a round's episodes added, and with any new symbols that they show."""
    task = state.task
    news = np.array([len(episodes), episodes.terminated.any()])
    count, ended = sharding.gathered(task.mesh, news).sum(0)
    data = episodes if state.data is None else state.data + episodes
    count = state.episodes + int(count)
    wider = _widened(task, data, bool(ended), count.bit_length() > state.episodes.bit_length())
    state = replaced(state, data=data, episodes=count)
    if wider.spaces == task.spaces:
        return state
    return replaced(state, task=wider, memory=None, models=None)


def recommend(learner: Any, state: State) -> Recommendation:
    """The best-fitting model and its plan."""
    for _ in range(rounds.FINAL_REFITS):
        family, objective, decision, state = _decided(learner, state, exploring=False)
    if state.memory is None or not np.isfinite(state.memory.fits.objective[0]):
        raise unusable(family)
    objective = replaced(objective, horizon=state.task.horizon)
    models = [objective.task(family.seen(p)) for p in (decision.parameters, decision.smoothed)]
    policy = sized_plan(mixed(models, [1 - rounds.LAST_HEDGE, rounds.LAST_HEDGE])).policy
    return Recommendation(policy, objective.task(public_model(family, decision.parameters)))


def _decided(
    learner: Any, state: State, exploring: bool
) -> tuple[Family, Objective, rounds.Decision, State]:
    assert state.data is not None
    task = state.task
    family, objective = state.models or learner.models(task)
    memory = state.memory or rounds.first_memory(family, state.key_bits)
    distinct = merge_equal(encode(_in_symbols(task, state.data), family.seen_template))
    batch = make_batch(*distinct, mesh=task.mesh, width=task.longest)
    beta = learner.radius(task, family, state.episodes)
    decision, memory = jax.device_get(
        _decide(
            learner.without_radius(), family, objective, memory, batch,
            np.asarray(state.episodes, np.int32),
            None if beta is None else np.asarray(beta, float_type()), np.asarray(exploring),
        )
    )  # fmt: skip
    # A user's own module cannot be written to a checkpoint, so it is not kept.
    models = None if learner.family is not None else (family, objective)
    state = replaced(state, memory=memory, models=models)
    return replaced(family, structure=memory.structure), objective, decision, state


def _widened(task: Task, data: Episodes, ended: bool, doubled: bool) -> Task:
    """The task with the symbols that `data` has shown.

    Each change of shape costs a compilation and restarts the fits. So a new ending or one of a few
    rewards is taken in at once, and the rest whenever the episodes have doubled.
    """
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


def _in_symbols(task: Task, data: Episodes) -> Episodes:
    """The episodes, with an unknown observation as none and a reward as the nearest known one."""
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
