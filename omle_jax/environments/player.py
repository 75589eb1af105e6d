"""Playing an environment step by step from the host, and checking what it returns."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from omle_jax.base.keys import generator
from omle_jax.data.episodes import TERMINATED, UNSEEN, WENT_ON, Episodes
from omle_jax.environments.actors import Agent, AgentActor, PolicyActor, Trace
from omle_jax.environments.lanes import Lanes
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces, nearest_reward, show


class Player:
    """Plays policies and agents in lanes.

    Args:
        lanes: The environment.
        horizon: The most actions in an episode.
        reward: The declared reward by observation, or None.
        reward_values: The declared rewards that can occur, or None.
    """

    def __init__(
        self,
        lanes: Lanes,
        horizon: int,
        reward: Any = None,
        reward_values: tuple[float, ...] | None = None,
    ) -> None:
        self.lanes, self._horizon, self._values = lanes, horizon, reward_values
        self._table = None if reward is None else np.asarray(reward)
        self._played = 0
        self._has_paid = False
        self._contradiction: str | None = None

    @property
    def spaces(self) -> Spaces:
        """The environment's labels so far, and what was declared of its rewards."""
        found = self._table is None and self._values is None
        return dataclasses.replace(self.lanes.spaces, rewards=self._values, open_rewards=found)

    def play(
        self, who: Policy | Agent | None, episodes: int, key: Any, into: list[Episodes]
    ) -> None:
        """Append `episodes` episodes to `into`; after any exception, those that were finished.

        Without a policy or an agent, actions are uniform.
        """
        who = Policy.uniform(self.spaces, self._horizon) if who is None else who
        actor: PolicyActor | AgentActor
        if isinstance(who, Policy):
            actor = PolicyActor(self.lanes.relabelled(who), self.spaces, self._horizon)
            width = self.lanes.count
        else:
            # An agent may keep its memory in itself, so its episodes must not overlap.
            actor, width = AgentActor(who, self.spaces), 1
        rng = generator(key)
        traces: list[Trace] = []
        try:
            # Each lane gives one episode per wave. Taking episodes in the order in which they
            # finish would favour short ones.
            while len(traces) < episodes:
                count = min(width, episodes - len(traces))
                wave = [Trace(self._played + len(traces) + lane) for lane in range(count)]
                traces += wave
                self._play_wave(wave, actor, rng)
        finally:
            finished = [trace for trace in traces if trace.ending is not None]
            self._played += len(finished)
            if finished:
                into.append(self._episodes(finished))

    def close(self) -> None:
        """Close a Gymnasium environment that was made from its id."""
        self.lanes.close()

    def _play_wave(
        self, wave: list[Trace], actor: PolicyActor | AgentActor, rng: np.random.Generator
    ) -> None:
        for trace, first in zip(wave, self.lanes.reset(rng), strict=False):
            self._record_observation(trace, first)
        actor.start(wave, rng)
        idle = [0] * (self.lanes.count - len(wave))
        for step in range(self._horizon):
            actions = actor.act(step, wave, rng)
            outcomes = self.lanes.step(actions + idle, rng)
            for trace, action, outcome in zip(wave, actions, outcomes, strict=False):
                if trace.ending is not None:
                    continue
                observation, reward, terminated, truncated = outcome
                trace.actions.append(action)
                self._record_observation(trace, observation)
                self._record_reward(trace, reward)
                if step == self._horizon - 1 or terminated or truncated:
                    early = TERMINATED if terminated else WENT_ON
                    trace.ending = UNSEEN if step == self._horizon - 1 else early
                    trace.shown = None
            if all(trace.ending is not None for trace in wave):
                return

    def _record_observation(self, trace: Trace, observation: Any) -> None:
        try:
            index, trace.shown = self.lanes.read(observation, not trace.actions)
        except ValueError as error:
            raise ValueError(f"{_place(trace)}: {error}") from None
        trace.observations.append(index)

    def _record_reward(self, trace: Trace, given: Any) -> None:
        try:
            reward = float(np.asarray(given).item())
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

        def padded(name: str, fill: int, dtype: Any, extra: int = 0) -> np.ndarray:
            array = np.full((len(steps), steps.max() + extra), fill, dtype)
            filled = np.arange(array.shape[1]) < steps[:, None] + extra
            array[filled] = [value for trace in traces for value in getattr(trace, name)]
            return array

        ends = self.spaces.ends or bool((endings == TERMINATED).any())
        return Episodes(
            padded("observations", -1, np.int32, extra=1),
            padded("actions", -1, np.int32),
            steps,
            endings,
            dataclasses.replace(self.spaces, ends=ends),
            padded("rewards", 0, float),
        )


@functools.lru_cache(maxsize=1024)
def _is_among(reward: float, values: tuple[float, ...]) -> bool:
    return bool(nearest_reward(np.asarray(reward), values)[1])


def _place(trace: Trace) -> str:
    return f"episode {trace.number}, step {len(trace.actions)}"
