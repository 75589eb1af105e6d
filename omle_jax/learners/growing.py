"""The four steps of OMLE and its baselines when they are told neither `states` nor `family`."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_number
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes, reindexed
from omle_jax.families.cloned.memories import Memory
from omle_jax.families.cloned.prefixes import prefixes
from omle_jax.inference.sharding import spans_processes
from omle_jax.learners import cloned_round, dense_rivals
from omle_jax.learners.dense_rivals import Rivals
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import match
from omle_jax.model.task import Task
from omle_jax.search.structure import grown

_SHORTLIST = 3  # memories that are scored again in the next round, so that support can build up
_SEARCHES = 8  # before a recommendation, and where the clones have sat out some rounds
# A round of clones is this many times shorter than `growth` allows. It costs milliseconds, and
# each can put only a few memories on trial.
_SHORT_ROUNDS = 4
# There is always another memory to hope in. So that regret does not grow in step with the episodes,
# only a share _BOLD / √episodes of the rounds do so in full.
_BOLD = 4.0


class State(eqx.Module):
    """A growing learner's memory. Treat it as opaque: pass it from one step to the next.

    Attributes:
        memories: Those of the cloned fit.
        shortlist: The best supported of those that it lacks.
        rivals: The dense learners, and whether one of them plays.
        played: The policy of a learner that has committed to one.
    """

    task: Task
    seed: np.ndarray
    rounds: int = 0
    data: Episodes | None = None
    memories: tuple[Memory, ...] = ()
    shortlist: tuple[Memory, ...] = ()
    rivals: Rivals = eqx.field(default_factory=lambda: Rivals(0, {}, None))
    played: tuple[Any, ...] = ()


def init(learner: Any, task: Task, key: jax.Array) -> State:
    """The state before any episode."""
    if task.spaces.channels is not None:
        raise ValueError("observations in channels need states=, the number of hidden states")
    if spans_processes(task.mesh):
        raise ValueError("a mesh of several processes needs states=, the number of hidden states")
    return State(task, generator(key).integers(2**32, size=2, dtype=np.uint32))


def propose(learner: Any, state: State) -> tuple[Proposal, State]:
    """What to play next, with the number of `states` among its metrics."""
    if state.data is None:
        uniform = Policy.uniform(state.task.spaces, state.task.horizon)
        return Proposal([uniform], [1], {"states": 1}), state
    data, played, rng = state.data, len(state.data), _generator(state)
    state = replaced(state, rounds=state.rounds + 1)
    due = dense_rivals.due(state.rivals, data)
    if due or state.rivals.winner is None:
        now, state = _searched(state, 1 if state.rivals.winner is None else _SEARCHES, rng)
        state = _contested(learner, state, now, dense_rivals.PLAYING) if due else state
    if state.rivals.winner is not None:
        proposal, rivals = dense_rivals.proposal(learner, state.rivals, data)
        return proposal, replaced(state, rivals=rivals)
    beta, bold = _radius(learner, played), rng.random() < _BOLD / math.sqrt(played)
    size = max(1, int(learner.growth * played / _SHORT_ROUNDS))
    return cloned_round.proposal(learner, now, beta, bold, size, rng), state


def observe(learner: Any, state: State, episodes: Episodes) -> State:
    """The state with a round's episodes added."""
    episodes = _in_task(state.task, episodes)
    return replaced(state, data=episodes if state.data is None else state.data + episodes)


def recommend(learner: Any, state: State) -> Recommendation:
    """The model of highest evidence and its plan."""
    now, state = _searched(state, _SEARCHES, _generator(state))
    # Dense plans that have been played are tested already, and need no second opinion.
    tested = state.rivals.winner is not None
    state = _contested(learner, state, now, dense_rivals.RECOMMENDING)
    if state.rivals.winner is None:
        return cloned_round.recommendation(now)
    cloned = None if tested else cloned_round.recommendation(now)
    return dense_rivals.recommendation(learner, state.rivals, cloned)


def _contested(
    learner: Any, state: State, now: cloned_round.Clones, terms: dense_rivals.Terms
) -> State:
    assert state.data is not None
    key = jax.random.wrap_key_data(jax.device_put(state.seed), impl="threefry2x32")
    return replaced(
        state, rivals=dense_rivals.contest(learner, state.rivals, now, state.data, key, terms)
    )


def _searched(
    state: State, times: int, rng: np.random.Generator
) -> tuple[cloned_round.Clones, State]:
    """The cloned fit after some rounds of the search for its structure."""
    assert state.data is not None
    tree = prefixes(state.data, rewarded=state.task.reward is None)
    memories, shortlist = state.memories, state.shortlist
    for _ in range(times):
        fitted, graph, support = grown(tree, memories, shortlist, rng)
        memories = fitted.memories
        shortlist = tuple(sorted(support, key=support.__getitem__)[-_SHORTLIST:])
    spaces = dataclasses.replace(state.task.spaces, observations=state.data.spaces.observations)
    now = cloned_round.Clones(state.task, spaces, tree, fitted, graph, support)
    return now, replaced(state, memories=memories, shortlist=shortlist)


def _radius(learner: Any, played: int) -> float:
    """The user's β, or a few nats that grow slowly."""
    beta = getattr(learner, "beta", None)
    if callable(beta):
        return check_number(f"beta({played})", beta(played))
    return 1 + 0.4 * math.log(played) if beta is None else float(beta)


def _generator(state: State) -> np.random.Generator:
    return np.random.default_rng([*state.seed, state.rounds])


def _in_task(task: Task, episodes: Episodes) -> Episodes:
    """Checked episodes, indexed as the task is as far as that declares its labels."""
    if episodes.steps.min() == 0:
        raise ValueError(f"episode {int(episodes.steps.argmin())} has no action")
    rewards, own, spaces = episodes.rewards, episodes.spaces, task.spaces
    if task.reward is None and (rewards is None or not np.isfinite(rewards).all()):
        raise ValueError("the task has no reward table, so the episodes need every step's reward")
    if spaces.open_observations:
        spaces = dataclasses.replace(spaces, observations=own.observations)
    owners = "an episode", "the task"
    match("observation", own.observations, spaces.observations, owners)
    match("action", own.actions, spaces.actions, owners)
    seen = reindexed(episodes.observations, own.observations, spaces.observations)
    actions = reindexed(episodes.actions, own.actions, spaces.actions)
    return Episodes(seen, actions, episodes.steps, episodes.endings, spaces, rewards)
