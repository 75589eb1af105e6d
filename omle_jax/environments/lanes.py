"""An environment as the player steps it: copies side by side, which are reset together."""

import functools
from typing import Any, Protocol

import jax
import numpy as np

from omle_jax.environments.jax_env import JaxEnv
from omle_jax.environments.tabular import Simulator
from omle_jax.model.policy import Policy
from omle_jax.model.spaces import Spaces

# One lane's observation, reward, terminated and truncated.
Step = tuple[Any, Any, Any, Any]


class Lanes(Protocol):
    """What a lane returns after its episode's end, until the next `reset`, is to be ignored.

    The defaults serve an environment whose observations are indices.

    Attributes:
        count: The number of lanes.
    """

    count: int

    @property
    def spaces(self) -> Spaces:
        """The labels; where observations are found as they come, those met so far."""

    def reset(self, rng: np.random.Generator) -> list[Any]:
        """Each lane's first observation."""

    def step(self, actions: list[int], rng: np.random.Generator) -> list[Step]:
        """Take one action, by index, in each lane."""

    def read(self, observation: Any, first: bool) -> tuple[int, Any]:
        """An observation's index, and what an agent is shown of it; -1 and None if nothing is."""
        labels = self.spaces.observations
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
        return


class ModelLane(Lanes):
    """A POMDP without channels, an episode at a time."""

    count = 1

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator

    @property
    def spaces(self) -> Spaces:
        return self._simulator.spaces

    def reset(self, rng: np.random.Generator) -> list[Any]:
        self._states, seen = self._simulator.start(1, rng)
        self._steps = 0
        return seen.tolist()

    def step(self, actions: list[int], rng: np.random.Generator) -> list[Step]:
        self._states, shown = self._simulator.step(
            self._steps, self._states, np.array(actions), rng
        )
        self._steps += 1
        return [(shown.seen.item(), shown.rewards.item(), shown.ended.item(), False)]


class JaxLanes(Lanes):
    """A `JaxEnv`, stepped from the host, so that no policy's shape is ever compiled for."""

    count = 32

    def __init__(self, env: JaxEnv) -> None:
        self._env = env

    @property
    def spaces(self) -> Spaces:
        return self._env.spaces

    def reset(self, rng: np.random.Generator) -> list[Any]:
        seen, self._states = _reset_all(self._env, _key_bits(rng), self.count)
        return np.asarray(seen).tolist()

    def step(self, actions: list[int], rng: np.random.Generator) -> list[Step]:
        taken = np.array(actions, np.int32)
        seen, self._states, *rest = _step_all(self._env, _key_bits(rng), self._states, taken)
        columns = [np.asarray(column).tolist() for column in (seen, *rest)]
        return list(zip(*columns, [False] * self.count, strict=True))


def _key_bits(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(1 << 32, size=2, dtype=np.uint32)


def _keys(bits: jax.Array, count: int) -> jax.Array:
    return jax.random.split(jax.random.wrap_key_data(bits, impl="threefry2x32"), count)


@functools.partial(jax.jit, static_argnames="count")
def _reset_all(env: JaxEnv, bits: jax.Array, count: int) -> Any:
    return jax.vmap(env.reset)(_keys(bits, count))


@jax.jit
def _step_all(env: JaxEnv, bits: jax.Array, states: Any, actions: jax.Array) -> Any:
    return jax.vmap(env.step)(_keys(bits, len(actions)), states, actions)
