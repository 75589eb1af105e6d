"""Playing one step at a time, where the simulator cannot: Gymnasium, agents and continuing tasks.

For a few episodes at once, plain Python is many times quicker than NumPy.
"""

import collections
import dataclasses
import functools
import inspect
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.draws import seed_of
from omle_jax.data.columns import Columns
from omle_jax.data.episodes import TERMINATED, UNSEEN, WENT_ON, Episodes
from omle_jax.environments.lanes import Lanes, Step
from omle_jax.environments.simulator import acting_in
from omle_jax.model.policy import Actor, Horizon, Policy, as_mask, check_policy, columns
from omle_jax.model.spaces import Spaces, as_label, nearest_reward, show
from omle_jax.model.task import STRETCH

# The stretches of a continuing task that a new policy reads before it acts.
_RECENT = 100


class Agent(Protocol):
    """Any object with `Policy`'s two methods can be played. It is given one episode at a time."""

    def start(self) -> Any:
        """The memory to pass to the first `act` of an episode."""

    def act(self, node: Any, observation: Any, *, reward: Any, key: Any) -> tuple[Any, Any]:
        """The next action's label, and the memory for the next call."""


def check_agent(agent: Any) -> None:
    """Refuse anything but a policy or an object with its two methods."""
    if isinstance(agent, Policy) or not (hasattr(agent, "start") and hasattr(agent, "act")):
        check_policy(agent, 1)
    elif not (_takes(agent) or _takes(agent, mask=None)):
        raise ValueError(
            "an agent must be an object with the methods start() -> node and "
            "act(node, observation, *, reward, key) -> action, node"
        )


def _takes(agent: Any, **further: Any) -> bool:
    try:
        inspect.signature(agent.act).bind(None, None, reward=None, key=None, **further)
    except TypeError:
        return False
    return True


@dataclasses.dataclass(slots=True)
class Trace:
    """One episode as it is played, in indices, with its actor's memory and the last thing shown.

    `masks` holds those of the steps that had one.
    """

    number: int
    observations: list[Any] = dataclasses.field(default_factory=list)
    actions: list[int] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    ending: int | None = None
    masks: dict[int, Any] = dataclasses.field(default_factory=dict)
    node: Any = None
    shown: Any = None


class _PolicyActor(dict[int, int]):
    """A policy in lanes. As a mapping, it holds the policy's column of each observation met."""

    def __init__(self, policy: Policy, lanes: Lanes, spaces: Spaces) -> None:
        policy = acting_in(lanes.relabelled(policy), spaces, "the environment")
        self._actor, self._own, self._found = Actor(policy), policy.spaces, lanes.found
        self[-1] = -1
        self._same = self._own.observations == spaces.observations and len(spaces.observations)
        if not self._same and (self._own.open_observations or self._found is None):
            self.update(enumerate(columns(self._own, spaces.observations, "the environment")[:-1]))

    def __missing__(self, seen: int) -> int:
        self[seen] = seen
        if self._found is not None and seen >= self._same:
            self[seen] = self._own.observation_index(self._found.labels[seen])
        return self[seen]

    def act(self, trace: Trace, mask: Any, rng: random.Random) -> int:
        actor, step, seen = self._actor, len(trace.actions), self[trace.observations[-1]]
        if step:
            trace.node = actor.follow(
                step - 1, trace.node, trace.actions[-1], seen, trace.rewards[-1]
            )
        elif trace.node is None:
            trace.node = actor.start(seen, rng.random())
        return actor.choose(step, trace.node, rng.random(), mask)

    def after(self, traces: Sequence[Trace], node: Any, rng: random.Random) -> Any:
        """The node that follows stretches, from `node` or the start, with the actions taken."""
        if node is None:
            node = self._actor.start(self[traces[0].observations[0]], rng.random())
        for past in traces:
            for action, seen, reward in zip(
                past.actions, past.observations[1:], past.rewards, strict=True
            ):
                node = self._actor.follow(0, node, action, self[seen], reward)
        return node


class _AgentActor:
    """A user's own agent. It is shown what the environment shows, and gets a new key each step."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        self._agent, self._spaces = agent, spaces
        self._takes_mask, self._needs_mask = _takes(agent, mask=None), not _takes(agent)

    def act(self, trace: Trace, mask: Any, rng: random.Random) -> int:
        bits = jax.device_put(np.frombuffer(rng.randbytes(8), np.uint32))
        given = {"key": jax.random.wrap_key_data(bits, impl="threefry2x32")}
        if self._needs_mask or (self._takes_mask and mask is not None):
            given["mask"] = mask
        node = trace.node if trace.actions else self._agent.start()
        reward = trace.rewards[-1] if trace.rewards else None
        result = self._agent.act(node, trace.shown, reward=reward, **given)
        try:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise ValueError(f"act must return (action, node), not {result!r}")
            action, trace.node = result
            return self._spaces.action_index(action)
        except ValueError as error:
            raise ValueError(f"{_place(trace)}: {error}") from None


class Player:
    """Plays policies and agents in lanes, and checks what those return.

    Args:
        lanes: The environment.
        horizon: The most actions in an episode. If it is infinite, episodes are played in
            stretches, and each goes on from the last unless the environment has ended.
        reward: The declared reward by observation, or None.
        reward_values: The declared rewards that can occur, or None.

    Attributes:
        played: The number of episodes so far. With the key, it seeds the next.
        position: The arrays from which a continuing task would go on, if the lanes give them.
        journal: If set, it is called with a record, made of JSON values, of each finished episode.
    """

    def __init__(
        self, lanes: Lanes, horizon: Horizon, reward: Any = None, reward_values: Any = None
    ) -> None:
        self.lanes, self._horizon, self._values = lanes, horizon, reward_values
        self._table = None if reward is None else np.asarray(reward)
        self._actions = len(lanes.spaces.actions)
        self.played, self._labels_recorded, self._has_paid = 0, 0, False
        self.position: list[Any] | None = None
        self.journal: Callable[[list[Any]], None] | None = None
        self._contradiction: str | None = None
        # Of an episode that goes on: its latest stretches, and what the lanes last returned.
        self._recent: collections.deque[Trace] = collections.deque(maxlen=_RECENT)
        self._last: list[Step] = []

    @property
    def spaces(self) -> Spaces:
        """The environment's labels so far, and what was declared of its rewards."""
        found = self._table is None and self._values is None
        return dataclasses.replace(self.lanes.spaces, rewards=self._values, open_rewards=found)

    def play(
        self,
        who: Policy | Agent | None,
        episodes: int,
        key: Any,
        into: list[Episodes],
        steps: float = math.inf,
        deadline: float = math.inf,
    ) -> None:
        """Append `episodes` episodes to `into`; after any exception, those that were finished.

        Without a policy or an agent, actions are uniform. None but the first starts after the
        `deadline` of `time.monotonic`. A continuing task stops there, or after `steps` actions.
        """
        actor: Any
        spaces, endless = self.spaces, self._horizon == math.inf
        who = Policy.uniform(spaces, math.inf) if who is None else who
        if isinstance(who, Policy):
            check_policy(who, self._horizon)
            actor, width = _PolicyActor(who, self.lanes, spaces), self.lanes.count
        else:
            # An agent may keep its memory in itself, so its episodes must not overlap.
            actor, width = _AgentActor(who, spaces), 1
        seed, first = int.from_bytes(seed_of(key).tobytes()) << 64, self.played
        traces: list[Trace] = []
        node, unread = None, list(self._recent)
        afresh = getattr(who, "planned_for", None) == STRETCH
        try:
            # Each lane gives one episode per wave. Taking episodes in the order in which they
            # finish would favour short ones.
            while len(traces) < episodes and steps and (not traces or time.monotonic() < deadline):
                number = first + len(traces)
                rng = random.Random(seed + number)
                wave = [Trace(number + lane) for lane in range(min(width, episodes - len(traces)))]
                traces += wave
                if not endless:
                    self._play_wave(wave, actor, rng, self._horizon, math.inf)
                    continue
                remembers = self._recent and not afresh
                node = wave[0].node = actor.after(unread, node, rng) if remembers else None
                self._play_wave(wave, actor, rng, int(min(STRETCH, steps)), deadline)
                steps, unread = steps - len(wave[0].actions), wave
        finally:
            if finished := [trace for trace in traces if trace.ending is not None]:
                self.played += len(finished)
                into.append(self._episodes(finished))

    def take_up(self, parts: list[Episodes], records: Iterable[list[Any]], position: Any) -> None:
        """Go on after the episodes in `parts`, and add those of `journal`'s records that follow.

        A continuing task goes on from `position`. With none it must be reset, and so its last
        stretch is marked as truncated.
        """
        found, traces = self.lanes.found, []
        labels = [label for part in parts for label in part.spaces.observations] if found else []
        for number, seen, actions, rewards, ending, masks, met in records:
            labels += map(as_label, met)
            if number >= self.played:
                allowed = {step: np.array(list(text)) == "1" for step, text in masks}
                traces.append(Trace(number, seen, actions, rewards, ending, allowed))
        if found is not None:
            for label in labels:
                found.index(label)
        self.played += len(traces)
        parts += [self._episodes(traces)] if traces else []
        if self._horizon < math.inf or not parts or (data := parts[-1]).endings[-1] != UNSEEN:
            return
        if position is None:
            parts[-1] = replaced(data, endings=np.append(data.endings[:-1], np.int8(WENT_ON)))
            return
        self.lanes.reset(0)
        self.lanes.step([0])
        self.lanes.now = jax.tree.unflatten(jax.tree.structure(self.lanes.now), position)
        self._last, self.position = self.lanes.shown(), position
        begins = max([len(data) - _RECENT, *np.flatnonzero(data.endings != UNSEEN) + 1, 0])
        for one in (episode.trimmed() for episode in data[begins:]):
            rows = one.observations, one.actions, one.rewards
            self._recent.append(Trace(0, *(row[0].tolist() for row in rows)))

    def _play_wave(
        self, wave: list[Trace], actor: Any, rng: random.Random, length: int, deadline: float
    ) -> None:
        # Some environments hand their seed to code that takes only 32 bits.
        lanes, seed, endless = self.lanes, rng.getrandbits(31), self._horizon == math.inf
        lanes.reseed(seed)
        outcomes = self._last if self._recent else lanes.reset(seed)
        for trace, outcome in zip(wave, outcomes, strict=False):
            self._record_observation(trace, outcome[0], not self._recent)
            if not lanes.first_seen:
                # A stretch begins as an episode does, so that the environment's models read it.
                trace.observations[0] = -1
        live, actions = list(enumerate(wave)), [-1] * lanes.count
        for step in range(length):
            for lane, trace in live:
                mask = outcomes[lane][4]
                actions[lane] = actor.act(
                    trace, mask if mask is None else self._mask(trace, mask), rng
                )
            outcomes = lanes.step(actions)
            last = step == length - 1 or (endless and time.monotonic() > deadline)
            for lane, trace in live:
                observation, reward, terminated, truncated, _ = outcomes[lane]
                trace.actions.append(actions[lane])
                self._record_observation(trace, observation, False)
                self._record_reward(trace, reward)
                if last or terminated or truncated:
                    ending = TERMINATED if terminated else WENT_ON if truncated else UNSEEN
                    self._finish(trace, UNSEEN if last and not endless else ending, outcomes)
                    actions[lane] = -1
                    live = [pair for pair in live if pair[0] != lane]
            if not live:
                return

    def _finish(self, trace: Trace, ending: int, outcomes: list[Step]) -> None:
        trace.ending, trace.shown = ending, None
        if self._horizon == math.inf:
            self._recent.append(trace) if ending == UNSEEN else self._recent.clear()
            self._last, self.position = outcomes, jax.tree.leaves(self.lanes.now) or None
        if self.journal is not None:
            labels = self.lanes.found.labels[self._labels_recorded :] if self.lanes.found else []
            masks = [(at, (m.view("u1") + 48).tobytes().decode()) for at, m in trace.masks.items()]
            steps = trace.observations, trace.actions, trace.rewards
            self.journal([trace.number, *steps, ending, masks, labels])
            self._labels_recorded += len(labels)

    def _mask(self, trace: Trace, given: Any) -> np.ndarray:
        step = len(trace.actions)
        try:
            trace.masks[step] = as_mask(given, self._actions, step)
        except ValueError as error:
            raise ValueError(f"episode {trace.number}, {error}") from None
        return trace.masks[step]

    def _record_observation(self, trace: Trace, observation: Any, first: bool) -> None:
        try:
            index, trace.shown = self.lanes.read(observation, first)
        except ValueError as error:
            raise ValueError(f"{_place(trace)}: {error}") from None
        trace.observations.append(index)

    def _record_reward(self, trace: Trace, given: Any) -> None:
        try:
            reward = float(given if isinstance(given, float | int) else np.asarray(given).item())
        except (TypeError, ValueError):
            reward = math.nan
        if not math.isfinite(reward):
            raise ValueError(f"{_place(trace)}: the reward {given!r} is not a finite number")
        if self._values is not None and not _is_among(reward, self._values):
            raise ValueError(
                f"{_place(trace)}: the environment paid {reward:.9g}, which is not among "
                f"reward_values {show(self._values)}"
            )
        trace.rewards.append(reward if self._table is None else self._by_table(trace, reward))

    def _by_table(self, trace: Trace, reward: float) -> float:
        """The table's reward. The environment must agree with it, unless it only ever pays 0."""
        table, seen = self._table, trace.observations[-1]
        assert table is not None
        due = float((table if table.ndim == 1 else table[len(trace.actions)])[seen]) * (seen >= 0)
        self._has_paid |= reward != 0
        if self._contradiction is None and not _is_among(reward, (due,)):
            label = self.spaces.observations[seen] if seen >= 0 else None
            self._contradiction = (
                f"{_place(trace)}: the environment paid {reward:.9g} with the observation "
                f"{label!r}, but reward= says {due:.7g}; if rewards depend on more than the "
                "observation, leave it out or pass reward_values= in its place"
            )
        if self._has_paid and self._contradiction:
            raise ValueError(self._contradiction)
        return due

    def _episodes(self, traces: list[Trace]) -> Episodes:
        steps = np.array([len(trace.actions) for trace in traces], np.int32)
        endings = np.array([trace.ending for trace in traces], np.int8)

        def joined(name: str, dtype: Any) -> np.ndarray:
            return np.array([value for trace in traces for value in getattr(trace, name)], dtype)

        masks, every = None, np.ones(self._actions, bool)
        if any(trace.masks for trace in traces):
            masks = np.array([t.masks.get(n, every) for t in traces for n in range(len(t.actions))])
        seen, actions = joined("observations", np.int32), joined("actions", np.int32)
        rows = Columns(seen, actions, joined("rewards", float), masks).padded(steps, steps.max())
        spaces = self.spaces
        spaces = dataclasses.replace(spaces, ends=spaces.ends or TERMINATED in endings)
        return Episodes(**vars(rows), steps=steps, endings=endings, spaces=spaces)


@functools.lru_cache(maxsize=1024)
def _is_among(reward: float, values: tuple[float, ...]) -> bool:
    return bool(nearest_reward(np.asarray(reward), values)[1])


def _place(trace: Trace) -> str:
    return f"episode {trace.number}, step {len(trace.actions)}"
