"""An environment as the player steps it: copies side by side, which are reset together."""

import dataclasses
import functools
import random
from typing import Any

import jax
import numpy as np

from omle_jax.environments.jax_env import JaxEnv, Outcome
from omle_jax.environments.simulator import ModelEnv
from omle_jax.model.core import bin_indices
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces

# The most different observations that may be found as they come.
MAX_MET = 10_000
FEWER = "make them coarser with a wrapper, such as gymnasium.wrappers.TransformObservation"

# One lane's observation, reward, terminated, truncated and action mask.
Step = tuple[Any, ...]


class Numbering:
    """Labels that are numbered when first met. All have the parts of the label `example`."""

    def __init__(self, example: Any) -> None:
        self.example, self.labels = example, list[Any]()
        self._indices: dict[Any, int] = {}

    def index(self, label: Any) -> int:
        """A label's number."""
        if label not in self._indices:
            if len(self.labels) == MAX_MET:
                raise ValueError(
                    f"the environment has shown {MAX_MET:,} different observations, which is the "
                    f"limit; {FEWER}"
                )
            self._indices[label] = len(self.labels)
            self.labels.append(label)
        return self._indices[label]


class Lanes:
    """The defaults serve an environment whose observations are indices.

    What a lane returns after its episode's end, until the next `reset`, is to be ignored.

    Attributes:
        count: The number of lanes.
        first_seen: Whether `reset` shows anything.
        found: The observations met so far, if they are found as they come.
        simulated: Whether the seeds decide all that happens, and `now` holds the whole state.
        now: The last outcome of a simulated environment.
    """

    count: int = 1
    first_seen: bool
    found: Numbering | None = None
    simulated: bool = True
    now: Any = None
    _listed: Spaces

    @property
    def spaces(self) -> Spaces:
        """The labels so far. It is the same object until they grow."""
        if self.found is not None and len(self.found.labels) > len(self._listed.observations):
            self._listed = dataclasses.replace(self._listed, observations=self.found.labels)
        return self._listed

    def reset(self, seed: int) -> list[Step]:
        """Start an episode in each lane."""
        raise NotImplementedError

    def step(self, actions: list[int]) -> list[Step]:
        """Take one action, by index, in each lane; -1 where it does not matter."""
        raise NotImplementedError

    def reseed(self, seed: int) -> None:
        """Seed the next steps of an episode that goes on, if that can be done."""

    def shown(self) -> list[Step]:
        """`now`, as `step` returned it."""
        raise NotImplementedError

    def read(self, observation: Any, first: bool) -> tuple[int, Any]:
        """An observation's index, and what an agent is shown of it; -1 and None if nothing is."""
        labels = self._listed.observations
        if not -1 <= observation < len(labels):
            raise ValueError(
                f"the observation {observation} is outside the environment's space, 0 to "
                f"{len(labels) - 1}"
            )
        return observation, None if observation < 0 else labels[observation]

    def relabelled(self, policy: Policy) -> Policy:
        """A policy in the environment's own labels, if it may have others."""
        return policy

    def close(self) -> None:
        """Release whatever was opened for these lanes."""


class ModelLane(Lanes):
    """A POMDP, an episode at a time. Channels are shown as tuples.

    Args:
        model: The POMDP.
        spaces: Its agent's. If their observations are open, the tuples are numbered as they come.
        bins: The spaces with the intervals that stand for readings. Left out, readings are shown.
        covariates: Those of each episode in turn.

    Attributes:
        outcomes: If it is set to a list, every outcome is appended to it.
    """

    def __init__(
        self, model: POMDP, spaces: Spaces, bins: Spaces | None = None, covariates: Any = ()
    ) -> None:
        self._env, self._listed, self._own, self._bins = ModelEnv(model), spaces, model.spaces, bins
        self._covariates, self.first_seen = iter(covariates), model.first_seen
        self.outcomes: list[Outcome] | None = None
        if spaces.open_observations:
            self.found = Numbering((0,) * len(model.spaces.channels or ()))

    def reset(self, seed: int) -> list[Step]:
        self.reseed(seed)
        return self._moved(self._env.reset(self._uniforms, next(self._covariates, None)))

    def step(self, actions: list[int]) -> list[Step]:
        return self._moved(self._env.step(self._uniforms, self.now.state, actions[0]))

    def reseed(self, seed: int) -> None:
        self._uniforms = iter(random.Random(seed).random, None)

    def shown(self) -> list[Step]:
        return [self.now[1:6]]

    def read(self, observation: Any, first: bool) -> tuple[int, Any]:
        if self._own.channels is None:
            return super().read(observation, first)
        if observation[0] < 0:
            return -1, None
        spaces, readings = self._bins or self._own, self.now.readings
        indices = (
            bin_indices(observation, readings, self._own, spaces) if self._bins else observation
        )
        parts = {
            name: own[at] for (name, own), at in zip(spaces.channels or (), indices, strict=True)
        }
        if spaces.measured:
            parts.update(zip(spaces.measured, readings.tolist(), strict=True))
        label = tuple(parts.values())
        return 0 if self.found is None else self.found.index(label), label

    def _moved(self, outcome: Outcome) -> list[Step]:
        self.now = outcome
        if self.outcomes is not None:
            self.outcomes.append(outcome)
        return self.shown()


class JaxLanes(Lanes):
    """A `JaxEnv`, stepped from the host, so that no policy's shape is ever compiled for."""

    def __init__(self, env: JaxEnv, count: int) -> None:
        self._env, self._listed, self.count = env, env.spaces, count
        self.first_seen = env.first_seen

    def reset(self, seed: int) -> list[Step]:
        self.reseed(seed)
        self.now = _reset_all(self._env, self._bits, self.count)
        return self.shown()

    def step(self, actions: list[int]) -> list[Step]:
        self._bits: np.ndarray = self._bits + np.array([0, 1], np.uint32)
        self.now = _step_all(self._env, self._bits, self.now.state, np.array(actions, np.int32))
        return self.shown()

    def reseed(self, seed: int) -> None:
        self._bits = np.array([seed, 0], np.uint32)

    def shown(self) -> list[Step]:
        masks = [None] * self.count if self.now.mask is None else np.asarray(self.now.mask)
        return list(zip(*(np.asarray(part).tolist() for part in self.now[1:5]), masks, strict=True))


def _keys(bits: jax.Array, count: int) -> jax.Array:
    return jax.random.split(jax.random.wrap_key_data(bits, impl="threefry2x32"), count)


@functools.partial(jax.jit, static_argnames="count")
def _reset_all(env: JaxEnv, bits: jax.Array, count: int) -> Outcome:
    return jax.vmap(env.reset)(_keys(bits, count))


@jax.jit
def _step_all(env: JaxEnv, bits: jax.Array, states: Any, actions: jax.Array) -> Outcome:
    return jax.vmap(env.step)(_keys(bits, len(actions)), states, actions.clip(0))
