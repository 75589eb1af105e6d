"""One interface to single and vector Gymnasium environments: lanes that are reset together."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

# One lane's observation, reward, terminated and truncated.
Step = tuple[Any, Any, Any, Any]


def _seed(rng: np.random.Generator) -> int:
    # Some environments hand their seed to code that takes only 32 bits.
    return int(rng.integers(1 << 31))


class SingleLane:
    """An ordinary environment."""

    count = 1

    def __init__(self, env: gymnasium.Env) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, rng: np.random.Generator) -> list[Any]:
        """Each lane's first observation."""
        return [self.env.reset(seed=_seed(rng))[0]]

    def step(self, actions: list[Any], rng: np.random.Generator) -> list[Step]:
        """Take one action in each lane."""
        # The action is copied, since an environment may write to an array that it is given.
        return [self.env.step(copy.deepcopy(actions[0]))[:4]]


class VectorLanes:
    """A vector environment in any autoreset mode.

    What a lane returns after its episode's end, until the next `reset`, is to be ignored.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        # The attribute comes first: vector environments over one class can share their metadata.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        # In this one set-up Gymnasium's workers still restart an ended episode after a reset, so
        # the first step of the next one would be a restart that nothing marks.
        unshared = isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
        if unshared and self._mode == AutoresetMode.NEXT_STEP:
            raise ValueError(
                "an AsyncVectorEnv with shared_memory=False cannot be reset cleanly in next-step "
                "autoreset mode; pass shared_memory=True or another autoreset_mode"
            )

    def reset(self, rng: np.random.Generator) -> list[Any]:
        """Each lane's first observation."""
        return list(iterate(self.env.observation_space, self.env.reset(seed=_seed(rng))[0]))

    def step(self, actions: list[Any], rng: np.random.Generator) -> list[Step]:
        """Take one action in each lane."""
        empty: Any = create_empty_array(self.action_space, self.count)
        batch = concatenate(self.action_space, actions, empty)
        observations, rewards, terminated, truncated, info = self.env.step(batch)
        seen = list(iterate(self.env.observation_space, copy.deepcopy(observations)))
        steps = zip(rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        over = np.logical_or(terminated, truncated)
        if self._mode == AutoresetMode.SAME_STEP:
            for lane in np.flatnonzero(over):
                seen[lane] = info["final_obs"][lane]
        elif self._mode == AutoresetMode.DISABLED and over.any():
            self.env.reset(seed=_seed(rng), options={"reset_mask": over})
        return [(observation, *rest) for observation, rest in zip(seen, steps, strict=True)]


def open_lanes(env: Any) -> SingleLane | VectorLanes:
    """The lanes of a Gymnasium environment, or of a new one made from its id."""
    if isinstance(env, str):
        try:
            env = gymnasium.make(env)
        except (gymnasium.error.Error, ImportError, ValueError) as error:
            raise ValueError(f"cannot make the Gymnasium environment {env!r}: {error}") from error
    if isinstance(env, VectorEnv):
        return VectorLanes(env)
    if isinstance(env, gymnasium.Env):
        return SingleLane(env)
    hint = "; pass its .model" if hasattr(env, "model") else ""
    raise ValueError(
        f"env must be a POMDP, a Gymnasium environment or its id, not a {type(env).__name__}{hint}"
    )
