"""Playing policies in a Gymnasium environment, and checking what it returns."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_horizon
from omle_jax.base.keys import generator
from omle_jax.environments.gym_lanes import open_lanes
from omle_jax.environments.gym_spaces import values_of
from omle_jax.environments.sampling import Controller
from omle_jax.model.episodes import TERMINATED, UNSEEN, WENT_ON, Episodes
from omle_jax.model.policy import Policy, check_policy, in_spaces
from omle_jax.model.pomdp import Reward, reward_table
from omle_jax.model.spaces import Spaces, as_label, as_reward_values, nearest_reward, show

# The key, in an environment's metadata, of a `Wrapped`.
WRAPPED = "omle_jax.wrapped"


class Wrapped(NamedTuple):
    """What an environment made from a POMDP says of it. Its own values are the labels' positions.

    Where nothing is seen at first, `reset` returns one value more than there are observations.
    """

    spaces: Spaces
    first_seen: bool
    horizon: int | None


@dataclasses.dataclass
class _Trace:
    """One episode, as it is played."""

    number: int
    observations: list[int] = dataclasses.field(default_factory=list)
    actions: list[int] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    ending: int | None = None

    @property
    def place(self) -> str:
        return f"episode {self.number}, step {len(self.actions)}"


class GymPlayer:
    """A Gymnasium environment with discrete spaces, and what the user declared of its rewards.

    Attributes:
        spaces: The environment's own values, and the declared reward values.
        horizon: The most actions in an episode.
        first_seen: Whether `reset` returns an observation.
        reward: The declared reward by observation, or None.
    """

    def __init__(
        self, env: Any, horizon: int | None, reward: Reward | None, reward_values: Any
    ) -> None:
        self._lanes = open_lanes(env)
        self._made_here = isinstance(env, str)
        observations = values_of("observation", self._lanes.observation_space)
        self._actions = values_of("action", self._lanes.action_space)
        self._wrapped = self._still_wrapped(observations)
        self.first_seen = self._wrapped is None or self._wrapped.first_seen
        self.spaces = Spaces(
            tuple(map(as_label, observations if self.first_seen else observations[:-1])),
            tuple(map(as_label, self._actions)),
            None if reward_values is None else as_reward_values(reward_values),
        )
        self.horizon = check_horizon(self._own_horizon() if horizon is None else horizon)
        self.reward = None if reward is None else reward_table(reward, self.spaces, self.horizon)
        self._played = 0
        self._has_paid = False
        self._contradiction: str | None = None

    def close(self) -> None:
        """Close the environment if it was made from an id. The user's own stays open."""
        if self._made_here:
            self._lanes.env.close()

    def play(self, policy: Policy, episodes: int, key: Any, into: list[Episodes]) -> None:
        """Append `episodes` episodes to `into`; after any exception, those that were finished."""
        check_policy(policy, self.horizon)
        rng = generator(key)
        controller = Controller(self._indexed(policy), rng)
        traces: list[_Trace] = []
        try:
            # Each lane gives one episode per wave. Taking episodes in the order in which they
            # finish would favour short ones.
            while len(traces) < episodes:
                count = min(self._lanes.count, episodes - len(traces))
                wave = [_Trace(self._played + len(traces) + lane) for lane in range(count)]
                traces += wave
                self._play_wave(wave, controller, rng)
        finally:
            finished = [trace for trace in traces if trace.ending is not None]
            self._played += len(finished)
            if finished:
                into.append(self._episodes(finished))

    def _play_wave(
        self, wave: list[_Trace], controller: Controller, rng: np.random.Generator
    ) -> None:
        for trace, first in zip(wave, self._lanes.reset(rng), strict=False):
            trace.observations.append(self._observation(trace, first) if self.first_seen else -1)
        seen, paid = np.array([trace.observations[0] for trace in wave]), np.zeros(len(wave), int)
        nodes = controller.start(seen)
        idle = [self._actions[0]] * (self._lanes.count - len(wave))
        for step in range(self.horizon):
            actions = controller.act(step, nodes)
            outcomes = self._lanes.step([self._actions[a] for a in actions] + idle, rng)
            for lane, trace in enumerate(wave):
                if trace.ending is not None:
                    continue
                observation, reward, terminated, truncated = outcomes[lane]
                trace.actions.append(actions[lane])
                trace.observations.append(self._observation(trace, observation))
                seen[lane], paid[lane] = trace.observations[-1], self._record_reward(trace, reward)
                if step == self.horizon - 1:
                    trace.ending = UNSEEN
                elif terminated or truncated:
                    trace.ending = TERMINATED if terminated else WENT_ON
            if all(trace.ending is not None for trace in wave):
                return
            nodes = controller.advance(step, nodes, actions, seen, paid)

    def _observation(self, trace: _Trace, observation: Any) -> int:
        try:
            index = self.spaces.observation_index(observation)
        except (TypeError, ValueError):
            index = -1
        if index < 0:
            raise ValueError(
                f"{trace.place}: the observation {observation!r} is outside the environment's "
                f"space, {self._lanes.observation_space}"
            )
        return index

    def _record_reward(self, trace: _Trace, given: Any) -> int:
        """Check a reward and add it to the trace. Returns its index among the reward values."""
        try:
            reward = float(np.asarray(given).item())
        except (TypeError, ValueError):
            reward = math.nan
        if not math.isfinite(reward):
            raise ValueError(f"{trace.place}: the reward {given!r} is not a finite number")
        index = 0
        if self.spaces.rewards is not None:
            index, declared = nearest_reward(np.asarray(reward), self.spaces.rewards)
            if not declared:
                raise ValueError(
                    f"{trace.place}: the environment paid {reward:.9g}, which is not among "
                    f"reward_values {show(self.spaces.rewards)}"
                )
        elif self.reward is not None:
            reward = self._reward_by_table(trace, reward, self.reward)
        trace.rewards.append(reward)
        return index

    def _reward_by_table(self, trace: _Trace, reward: float, table: np.ndarray) -> float:
        """The table's reward. The environment must agree with it, unless it only ever pays 0."""
        seen = trace.observations[-1]
        due = float(table[seen] if table.ndim == 1 else table[len(trace.actions), seen])
        self._has_paid |= reward != 0
        if reward != due and not nearest_reward(np.asarray(reward), [due])[1]:
            self._contradiction = self._contradiction or (
                f"{trace.place}: the environment paid {reward:.9g} with the observation "
                f"{self.spaces.observations[seen]!r}, but reward= says {due:.7g}; if rewards "
                "depend on more than the observation, pass reward_values= in its place"
            )
        if self._has_paid and self._contradiction:
            raise ValueError(self._contradiction)
        return due

    def _episodes(self, traces: list[_Trace]) -> Episodes:
        steps = np.array([len(trace.actions) for trace in traces], np.int32)
        endings = np.array([trace.ending for trace in traces], np.int8)

        def padded(name: str, fill: int, dtype: Any, extra: int = 0) -> np.ndarray:
            array = np.full((len(steps), steps.max() + extra), fill, dtype)
            filled = np.arange(array.shape[1]) < steps[:, None] + extra
            array[filled] = [value for trace in traces for value in getattr(trace, name)]
            return array

        return Episodes(
            padded("observations", -1, np.int32, extra=1),
            padded("actions", -1, np.int32),
            steps,
            endings,
            dataclasses.replace(self.spaces, ends=bool((endings == TERMINATED).any())),
            padded("rewards", 0, float),
        )

    def _indexed(self, policy: Policy) -> Policy:
        """The policy in this environment's indices, though it may use a wrapped model's labels."""
        own, theirs = self.spaces, policy.spaces
        if self._wrapped and (theirs.observations, theirs.actions) != (
            own.observations,
            own.actions,
        ):
            named = dataclasses.replace(self._wrapped.spaces, rewards=own.rewards)
            return replaced(in_spaces(policy, named, "the environment"), spaces=own)
        return in_spaces(policy, own, "the environment")

    def _still_wrapped(self, observations: list[Any]) -> Wrapped | None:
        """The facts of a wrapped model, unless further wrappers have changed its spaces."""
        wrapped = self._lanes.env.metadata.get(WRAPPED)
        if wrapped is None:
            return None
        sizes = len(wrapped.spaces.observations) + (not wrapped.first_seen)
        own = (tuple(range(sizes)), tuple(range(len(wrapped.spaces.actions))))
        return wrapped if as_label([observations, self._actions]) == own else None

    def _own_horizon(self) -> int:
        limits = [
            getattr(self._lanes.env.spec, "max_episode_steps", None),
            self._wrapped.horizon if self._wrapped else None,
        ]
        if not any(limits):
            raise ValueError(
                "the environment has no step limit; pass horizon=, the number of actions"
            )
        return min(limit for limit in limits if limit)
