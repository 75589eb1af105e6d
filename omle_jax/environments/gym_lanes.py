"""Single and vector Gymnasium environments as lanes."""

import copy
import dataclasses
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from omle_jax.base.arrays import replaced
from omle_jax.environments.gym_spaces import Observations, actions_of
from omle_jax.environments.gym_wrappers import step_limit
from omle_jax.environments.lanes import Lanes, Step
from omle_jax.model.policy import Policy, in_spaces
from omle_jax.model.spaces import Spaces, as_label

# The key, in an environment's metadata, of a `Wrapped`.
WRAPPED = "omle_jax.wrapped"


class Wrapped(NamedTuple):
    """What an environment made from a POMDP says of it. Its own values are the labels' positions.

    Where nothing is seen at first, `reset` returns one value more than there are observations.
    """

    spaces: Spaces
    first_seen: bool
    horizon: int | None


class GymLanes(Lanes):
    """An ordinary or a vector environment in any autoreset mode, or a new one made from its id.

    Attributes:
        env: The environment.
        observations: The numbering of its observations.
        wrapped: The facts of the POMDP that it was made from, if it was.
        first_seen: Whether `reset` returns an observation.
    """

    def __init__(self, env: Any) -> None:
        self._made_here = isinstance(env, str)
        self.env = env = _made(env)
        self._vector = isinstance(env, VectorEnv)
        self.count = env.num_envs if self._vector else 1
        self._mode = _autoreset_mode(env) if self._vector else None
        prefix = "single_" * self._vector
        self._action_space = getattr(env, f"{prefix}action_space")
        self._actions = actions_of(self._action_space)
        self.observations = Observations(getattr(env, f"{prefix}observation_space"))
        labels = tuple(map(as_label, self._actions))
        self._spaces = Spaces((), labels, open_observations=self.observations.open)
        self._spaces = self.observations.put_in(self._spaces)
        self.wrapped = _still_wrapped(env, self._spaces)
        self.first_seen = self.wrapped is None or self.wrapped.first_seen
        if not self.first_seen:
            self._spaces = Spaces(self._spaces.observations[:-1], labels)

    @property
    def spaces(self) -> Spaces:
        if self.observations.open:
            self._spaces = self.observations.put_in(self._spaces)
        return self._spaces

    def own_horizon(self) -> int | None:
        """The most actions that it allows an episode, if it says."""
        limits = step_limit(self.env), self.wrapped and self.wrapped.horizon
        return min((limit for limit in limits if limit), default=None)

    def reset(self, rng: np.random.Generator) -> list[Any]:
        result = self.env.reset(seed=_seed(rng))
        if not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])):
            raise ValueError(f"reset must return (observation, info), not {result!r}; {_OLD}")
        return list(iterate(self.env.observation_space, result[0])) if self._vector else [result[0]]

    def step(self, actions: list[int], rng: np.random.Generator) -> list[Step]:
        values = [self._actions[action] for action in actions]
        if not self._vector:
            # The action is copied, since an environment may write to an array that it is given.
            return [_stepped(self.env, copy.deepcopy(values[0]))[:4]]
        empty: Any = create_empty_array(self._action_space, self.count)
        batch = concatenate(self._action_space, values, empty)
        observations, rewards, terminated, truncated, info = _stepped(self.env, batch)
        seen = list(iterate(self.env.observation_space, copy.deepcopy(observations)))
        steps = zip(rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        over = np.logical_or(terminated, truncated)
        if self._mode == AutoresetMode.SAME_STEP:
            for lane in np.flatnonzero(over):
                listed = isinstance(info, list)
                seen[lane] = info[lane]["final_obs"] if listed else info["final_obs"][lane]
        elif self._mode == AutoresetMode.DISABLED and over.any():
            self.env.reset(seed=_seed(rng), options={"reset_mask": over})
        return [(observation, *rest) for observation, rest in zip(seen, steps, strict=True)]

    def read(self, observation: Any, first: bool) -> tuple[int, Any]:
        if first and not self.first_seen:
            return -1, None
        return self.observations.index(observation), observation

    def relabelled(self, policy: Policy) -> Policy:
        """A policy may use the labels of the model that the environment was made from."""
        own, theirs = self.spaces, policy.spaces
        same = (theirs.observations, theirs.actions) == (own.observations, own.actions)
        if self.wrapped is None or same:
            return policy
        named = dataclasses.replace(self.wrapped.spaces, rewards=theirs.rewards)
        spaces = dataclasses.replace(own, rewards=theirs.rewards, open_rewards=theirs.open_rewards)
        return replaced(in_spaces(policy, named, "the environment"), spaces=spaces)

    def close(self) -> None:
        """Close the environment if it was made from an id. The user's own stays open."""
        if self._made_here:
            self.env.close()


_OLD = "for an environment written for the old Gym, use shimmy.GymV21CompatibilityV0"


def _made(env: Any) -> Any:
    if isinstance(env, str):
        try:
            return gymnasium.make(env)
        except (gymnasium.error.Error, ImportError, ValueError) as error:
            raise ValueError(f"cannot make the Gymnasium environment {env!r}: {error}") from error
    if not isinstance(env, gymnasium.Env | VectorEnv):
        hint = "; pass its .model" if hasattr(env, "model") else ""
        raise ValueError(
            "env must be a POMDP, a Gymnasium environment or its id, or an om.JaxEnv, not a "
            f"{type(env).__name__}{hint}"
        )
    return env


def _stepped(env: Any, action: Any) -> Any:
    expected = "step must return (observation, reward, terminated, truncated, info)"
    try:
        result = env.step(action)
    except ValueError as error:
        # Gymnasium's own wrappers meet an old step first, and fail as they unpack it.
        if "(expected 5, got 4)" not in str(error):
            raise
        raise ValueError(f"{expected}, not four values; {_OLD}") from error
    if not (isinstance(result, tuple | list) and len(result) == 5) or isinstance(result[3], dict):
        raise ValueError(f"{expected}, not {result!r}; {_OLD}")
    return result


def _is_info(value: Any) -> bool:
    return value is None or isinstance(value, dict | list)


def _seed(rng: np.random.Generator) -> int:
    # Some environments hand their seed to code that takes only 32 bits.
    return int(rng.integers(1 << 31))


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first: vector environments over one class can share their metadata.
    given = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    mode = AutoresetMode(given or AutoresetMode.NEXT_STEP)
    # In this one set-up Gymnasium's workers still restart an ended episode after a reset, so the
    # first step of the next one would be a restart that nothing marks.
    unshared = isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
    if unshared and mode == AutoresetMode.NEXT_STEP:
        raise ValueError(
            "an AsyncVectorEnv with shared_memory=False cannot be reset cleanly in next-step "
            "autoreset mode; pass shared_memory=True or another autoreset_mode"
        )
    return mode


def _still_wrapped(env: Any, spaces: Spaces) -> Wrapped | None:
    """The facts of a wrapped model, unless further wrappers have changed its spaces."""
    wrapped = env.metadata.get(WRAPPED)
    if wrapped is None:
        return None
    seen = len(wrapped.spaces.observations) + (not wrapped.first_seen)
    own = tuple(range(seen)), tuple(range(len(wrapped.spaces.actions)))
    return wrapped if (spaces.observations, spaces.actions) == own else None
