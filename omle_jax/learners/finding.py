"""The four steps of OMLE and its baselines without `states`: the memory's round, from the host.

Between rounds it numbers new observations, and moves to larger arrays when it must.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_memory
from omle_jax.base.compilation import quick_jit
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes, reindexed
from omle_jax.inference import sharding
from omle_jax.learners import found
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.memory import round as rounds, symbols
from omle_jax.memory.sizes import MOST_STATES, Sizes, most_symbols, sizes_for
from omle_jax.memory.steps import Log, World, log_of
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import match, nearest_reward
from omle_jax.model.task import Task, paid_by

_refitted, _decided = quick_jit(rounds.refitted), quick_jit(rounds.decided)
_FIRST_STEPS = 2**19  # the most that arrays are first sized for
_MOST_LISTED = 512  # observations that are given room before they are met


class State(eqx.Module):
    """A learner's memory. Treat it as opaque: pass it from one step to the next.

    Attributes:
        met: The observations' indices in the order met, with -1 for none.
        noise: The parts of an observation that are left out.
        soft_states: Those in use in the last round.
        bold: The spans of the episodes that an optimistic policy played.
        played: The policy of a learner that has committed to one.
    """

    task: Task
    seed: np.ndarray
    data: Episodes | None = None
    met: tuple[int, ...] = ()
    noise: tuple[int, ...] = ()
    sizes: Sizes | None = None
    memory: rounds.Memory | None = None
    soft_states: int = 1
    bold: tuple[tuple[int, int], ...] = ()
    played: tuple[Any, ...] = ()


class _Inputs(NamedTuple):
    sizes: Sizes
    log: Log
    world: World
    memory: rounds.Memory
    symbols: np.ndarray


def init(learner: Any, task: Task, key: jax.Array) -> State:
    """The state before any episode."""
    task = replaced(task, mesh=sharding.checked_mesh(task.mesh))
    if task.spaces.open_observations and sharding.spans_processes(task.mesh):
        raise ValueError("with several processes, declare the observations")
    sizes_for(1, task.longest, 1, len(task.spaces.actions), None, None)
    return State(task, np.asarray(generator(key).integers(2**32, dtype=np.uint32)))


def propose(learner: Any, state: State) -> tuple[Proposal, State]:
    """What to play next, with the number of `states` among its metrics."""
    task = state.task
    if state.data is None:
        return Proposal([Policy.uniform(task.spaces, task.horizon)], [1], {"states": 1}), state
    answer, state = _round(learner, state, last=False)
    while not answer.decision.counts.any():
        answer, state = _round(learner, state, last=False)
    decision, count = answer.decision, len(answer.data)
    metrics = {name: decision.metrics[name].item() for name in learner.columns}
    # Each process plays its share.
    counts = -(-decision.counts // _processes(task))
    # The fit reads each stretch as an episode. A policy that remembered earlier ones could stay in
    # nodes that get no data, and never test what it hopes for.
    policies = [
        replaced(policy, planned_for=task.longest)
        for policy in found.playing(answer, decision.probs[counts > 0])
    ]
    if counts[0]:
        state = replaced(state, bold=(*state.bold[-100:], (count, count + int(counts[0]))))
    return Proposal(policies, counts[counts > 0].tolist(), metrics), state


def observe(learner: Any, state: State, episodes: Episodes) -> State:
    """The state with a round's episodes added, those of other processes too."""
    episodes = _of_all_processes(state.task, _in_task(state.task, episodes))
    data = episodes if state.data is None else state.data + episodes
    inside = np.arange(episodes.width + 1) <= episodes.steps[:, None]
    seen, first = np.unique(episodes.observations[inside], return_index=True)
    met = tuple(dict.fromkeys([*state.met, *seen[first.argsort()].tolist()]))
    doubled = len(data).bit_length() > (len(data) - len(episodes)).bit_length()
    state = replaced(state, data=data, met=met)
    if doubled and (noise := _noise(state)) != state.noise:
        return replaced(state, noise=noise, memory=None)
    return state


def recommend(learner: Any, state: State) -> Recommendation:
    """The model that has been played, fitted to all the episodes, and its plan."""
    return found.recommendation(_round(learner, state, last=True)[0], state.bold)


def _round(learner: Any, state: State, last: bool) -> tuple[found.Answer, State]:
    assert state.data is not None
    task, data = state.task, state.data
    sizes, log, world, memory, numbers = _inputs(state)
    count, rules = len(data), learner.memory_rules
    budget = (task.episodes or 0) * _processes(task) + task.earlier
    settings = learner.settings(task, count, budget, last)
    # Episodes that came all at once get the searches that their rounds would have had.
    known = 0 if state.memory is None else int(state.memory.vocabulary.episodes)
    log, world = jax.device_put((log, world))
    catching_up = settings._replace(last=np.True_, thorough=np.True_)
    for _ in range((count // max(known, 4) // 2).bit_length()):
        memory = _refitted(sizes, rules, log, world, memory, catching_up)[1]
    fitted, memory = _refitted(sizes, rules, log, world, memory, settings)
    decision, memory = jax.device_get(_decided(sizes, rules, fitted, memory, settings))
    answer = found.Answer(task, data, sizes, decision, numbers, memory.vocabulary.rewards)
    soft = int(decision.metrics["soft_states"])
    return answer, replaced(state, sizes=sizes, memory=memory, soft_states=soft)


def _processes(task: Task) -> int:
    return len(sharding.gathered(task.mesh, np.zeros(())))


def _parts(state: State) -> np.ndarray:
    assert state.data is not None
    labels = state.data.spaces.observations
    return symbols.parts_of([None if index < 0 else labels[index] for index in state.met])


def _noise(state: State) -> tuple[int, ...]:
    """Where the observations are many, the parts that the latest episodes show to be noise."""
    assert state.data is not None
    if (
        len(state.met) <= 16
        or state.task.reward is not None
        or (parts := _parts(state)).shape[1] == 1
    ):
        return ()
    data = state.data[-max(2**17 // state.data.width, 1) :]
    by_label = np.zeros((len(data.spaces.observations) + 1, parts.shape[1]), int)
    by_label[list(state.met)] = parts
    paid = nearest_reward(data.rewards, found.reward_values(data))[0]
    ended = data.terminated[:, None] & (np.arange(data.width) == data.steps[:, None] - 1)
    actions, outcomes = (
        np.pad(own, [(0, 0), (1, 0)]) for own in (data.actions.clip(0), 2 * paid + ended)
    )
    return symbols.noise_parts(by_label[data.observations], actions, outcomes, data.steps + 1)


def _inputs(state: State) -> _Inputs:
    assert state.data is not None
    task, data, met = state.task, state.data, np.array(state.met)
    parts = np.delete(_parts(state), state.noise, 1)
    # Observations beyond the limit share the last symbol.
    own = np.minimum(symbols.numbered(parts), most_symbols(len(task.spaces.actions)) - 1)
    first, sizes = np.unique(own, return_index=True)[1], _sizes(state, int(own.max()) + 1)
    numbers = np.full(len(data.spaces.observations) + 1, sizes.symbols, np.int32)
    numbers[met] = own
    prices = np.zeros(len(first)) if task.reward is None else symbols.prices_of(task)[met[first]]
    seen, rewards = numbers[data.observations] % sizes.symbols, data.rewards
    if task.reward is not None:
        rewards = (paid_by(task.reward, data.observations) - prices[seen])[:, 1:]
    log = log_of(sizes, data, seen, rewards, np.int32(len(data)))
    world = symbols.world_of(task, sizes, parts[first], prices)
    memory = rounds.first_memory(sizes, state.seed)
    if state.memory is not None:
        memory = state.memory if sizes == state.sizes else rounds.moved(state.memory, memory, sizes)
    return _Inputs(sizes, log, world, memory, numbers)


def _sizes(state: State, met: int) -> Sizes:
    """Room for the whole run if that is known. Growth is in long strides, as each compiles."""
    assert state.data is not None
    task, old, count = state.task, state.sizes, len(state.data)
    if old is not None and count <= old.episodes:
        episodes = old.episodes // 2 + 1
    else:
        budget = (task.episodes or _FIRST_STEPS // 4 // task.longest) * _processes(task)
        episodes = min(budget + task.earlier, _FIRST_STEPS // task.longest)
        episodes = episodes if count <= episodes else 2 * count + 1
    listed = len(task.spaces.observations)
    if task.spaces.open_observations or listed > _MOST_LISTED or state.noise:
        met = met if met <= 32 else max(met, _MOST_LISTED) if met > 128 else 128
    else:
        met = max(met, listed)
    sizes = sizes_for(episodes, task.longest, met, len(task.spaces.actions), None, task.mesh)
    if old is not None and count <= old.episodes:
        sizes = sizes._replace(episodes=old.episodes)
    if old is not None and old.symbols == sizes.symbols:
        full = (
            state.soft_states >= 0.9 * old.states and state.data.steps.sum() >= 32 * old.states**2
        )
        sizes = sizes._replace(
            states=max(sizes.states, min(old.states * (1 + bool(full)), MOST_STATES))
        )
    if sizes != old:
        check_memory(
            f"learning from {sizes.episodes:,} episodes of {task.longest:,} actions", sizes.bytes
        )
    return sizes


def _in_task(task: Task, episodes: Episodes) -> Episodes:
    """Checked episodes, indexed as the task is as far as that declares its labels."""
    if episodes.steps.min() == 0:
        raise ValueError(f"episode {int(episodes.steps.argmin())} has no action")
    rewards, masks, own, spaces = episodes.rewards, episodes.masks, episodes.spaces, task.spaces
    if task.reward is None and (rewards is None or not np.isfinite(rewards).all()):
        raise ValueError("the task has no reward table, so the episodes need every step's reward")
    if spaces.open_observations:
        spaces = dataclasses.replace(spaces, observations=own.observations)
    owners = "an episode", "the task"
    match("observation", own.observations, spaces.observations, owners)
    places = match("action", own.actions, spaces.actions, owners)
    if masks is not None:
        masks = masks @ np.eye(len(spaces.actions), dtype=bool)[places]
    seen = reindexed(episodes.observations, own.observations, spaces.observations)
    actions = reindexed(episodes.actions, own.actions, spaces.actions)
    return Episodes(seen, actions, episodes.steps, episodes.endings, spaces, rewards, masks=masks)


def _of_all_processes(task: Task, episodes: Episodes) -> Episodes:
    """Every process holds all the episodes, and the devices share the likelihood."""
    if not sharding.spans_processes(task.mesh):
        return episodes
    count = sharding.largest(task.mesh, len(episodes))[0]

    def padded(own: np.ndarray, fill: Any, extra: int = 0) -> np.ndarray:
        room = np.maximum(np.array([count, task.longest + extra, 0][: own.ndim]) - own.shape, 0)
        return np.pad(own, [(0, size) for size in room], constant_values=fill)

    columns = (
        episodes.observations,
        episodes.actions,
        episodes.steps,
        episodes.endings,
        episodes.rewards,
        episodes.masks,
    )
    own = [
        None if column is None else padded(column, fill, column is columns[0])
        for column, fill in zip(columns, (-1, -1, 0, 0, 0, True), strict=True)
    ]
    whole: Any = sharding.gathered(task.mesh, own)
    seen, actions, steps, endings, rewards, masks = jax.tree.map(
        lambda each: each[whole[2] > 0], whole
    )
    return Episodes(seen, actions, steps, endings, episodes.spaces, rewards, masks=masks)
