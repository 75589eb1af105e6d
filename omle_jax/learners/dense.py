"""The four steps of OMLE and its baselines, given `states` or `family`: `decide` from the host."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import float_type, replaced, take
from omle_jax.base.compilation import quick_jit
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family
from omle_jax.families.model_class import public_model, unusable
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch, make_batch, merge_equal
from omle_jax.inference.encoding import encode
from omle_jax.learners import round as rounds
from omle_jax.learners.open_tasks import in_symbols, widened
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.core import emitting
from omle_jax.model.dynamics import mixed
from omle_jax.model.policy import Policy, repeated, then_uniform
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
    """The state before any episode."""
    task = replaced(task, mesh=sharding.checked_mesh(task.mesh))
    if task.continuing and (not learner.stationary or getattr(learner, "mixture", False)):
        raise ValueError("a continuing task allows neither stationary=False nor mixture=True")
    if not (task.spaces.open_observations or task.spaces.open_rewards):
        learner.models(task)
    elif sharding.spans_processes(task.mesh):
        raise ValueError("with several processes, declare the observations and the rewards")
    return State(task, generator(key).integers(2**32, size=2, dtype=np.uint32))


def propose(learner: Any, state: State) -> tuple[Proposal, State]:
    """The policies of one round."""
    if state.data is None:
        # With no data every policy is as good as any other.
        return Proposal([Policy.uniform(state.task.spaces, state.task.horizon)], [1]), state
    return offer(learner, state)[:2]


def offer(learner: Any, state: State) -> tuple[Proposal, State, np.ndarray]:
    """`propose` after the first episode, with the decision's `values`."""
    task, data = state.task, state.data
    assert data is not None
    family, objective, decision, state = _decided(learner, state, exploring=True)
    policy = as_policy(decision.policy, emitting(family.template, family.rewards).spaces)
    policies = [then_uniform(policy, steps) for steps in learner.switches(task.longest)]
    policies = [repeated(own) if task.continuing else own for own in policies]
    returns = objective.in_mapped_units(episode_returns(task, data))
    size = learner.round_size(decision.values, returns, len(returns))
    each = max(1, sharding.largest(task.mesh, int(size))[0] // len(policies))
    metrics = jax.tree.map(float, learner.reported(family, decision))
    if getattr(learner, "mixture", False):
        state = replaced(state, played=(*state.played, (policy, len(data))))
    return Proposal(policies, [each] * len(policies), metrics), state, decision.values


def observe(learner: Any, state: State, episodes: Episodes) -> State:
    """The state with a round's episodes added, and with any new symbols that they show."""
    task = state.task
    news = np.array([len(episodes), episodes.terminated.any()])
    count, ended = sharding.gathered(task.mesh, news).sum(0)
    data = episodes if state.data is None else state.data + episodes
    count = state.episodes + int(count)
    wider = widened(task, data, bool(ended), count.bit_length() > state.episodes.bit_length())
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


def refitted(learner: Any, state: State, times: int) -> tuple[State, float, float]:
    """The state after some refits, its log-likelihood, and its log evidence (Cheeseman–Stutz)."""
    family, _, memory, batch = _inputs(learner, state)
    for _ in range(times):
        memory, likelihood, penalty = _refit(family, memory, batch, learner.rules)
    state = replaced(state, memory=jax.device_get(memory))
    return state, float(likelihood), float(likelihood) - float(penalty)


@quick_jit
def _refit(family: Family, memory: rounds.Memory, batch: Batch, rules: rounds.Rules) -> tuple:
    memory = rounds.refit(family, memory, batch, rules)[0]
    best, family = take(memory.fits, 0), replaced(family, structure=memory.structure)
    return memory, best.log_likelihood, family.occam_penalty(best.parameters, best.counts)


def _inputs(learner: Any, state: State) -> tuple[Family, Objective, rounds.Memory, Batch]:
    assert state.data is not None
    task, (family, objective) = state.task, state.models or learner.models(state.task)
    model = emitting(family.template, family.rewards)
    distinct = merge_equal(encode(in_symbols(task, state.data), model))
    batch = make_batch(*distinct, mesh=task.mesh, width=task.longest)
    return family, objective, state.memory or rounds.first_memory(family, state.key_bits), batch


def _decided(
    learner: Any, state: State, exploring: bool
) -> tuple[Family, Objective, rounds.Decision, State]:
    family, objective, memory, batch = _inputs(learner, state)
    beta = learner.radius(state.task, family, state.episodes)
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
