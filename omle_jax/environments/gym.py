"""Gymnasium's environments as the player's lanes, and its discrete spaces as labels."""

import contextlib
import copy
import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import TimeLimit

from omle_jax.base.arrays import replaced
from omle_jax.environments.lanes import FEWER, Lanes, Numbering, Step
from omle_jax.model.policy import Policy, as_mask, in_spaces
from omle_jax.model.spaces import Spaces, as_label

# The key, in an environment's metadata, of a `Wrapped`.
WRAPPED = "omle_jax.wrapped"
# A space of at most this many values is listed. A value of any other has at most this many numbers.
MAX_VALUES, MAX_ENTRIES = 100_000, 4_096
_OLD = "for an environment written for the old Gym, use shimmy.GymV21CompatibilityV0"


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
        wrapped: The facts of the POMDP that it was made from, if it was.
    """

    simulated = False

    def __init__(self, env: Any) -> None:
        self._made_here = isinstance(env, str)
        self.env = env = _made(env)
        self._vector = isinstance(env, VectorEnv)
        self.count = env.num_envs if self._vector else 1
        self._mode = _autoreset_mode(env) if self._vector else None
        prefix = "single_" * self._vector
        self._action_space = getattr(env, f"{prefix}action_space")
        self._actions = _actions_of(self._action_space)
        self._space = space = getattr(env, f"{prefix}observation_space")
        seen, actions = _observations_of(space), tuple(map(as_label, self._actions))
        self._listed = Spaces(seen, actions, open_observations=not seen)
        self.wrapped = _still_wrapped(env, self._listed)
        self.first_seen = self.wrapped is None or self.wrapped.first_seen
        if not self.first_seen:
            self._listed = Spaces(seen[:-1], actions)
        self.found = None if seen else Numbering(as_label(copy.deepcopy(space).sample()))
        self._indices = {label: index for index, label in enumerate(seen)}
        self._masks: list[Any] = []

    def own_horizon(self) -> int | None:
        """The most actions that it allows an episode, if it says."""
        limits = _step_limit(self.env), self.wrapped and self.wrapped.horizon
        return min((limit for limit in limits if limit), default=None)

    def reset(self, seed: int) -> list[Step]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])):
            raise ValueError(f"reset must return (observation, info), not {result!r}; {_OLD}")
        self._seed, self._masks = seed, self._masks_in(result[1])
        seen = iterate(self.env.observation_space, result[0]) if self._vector else [result[0]]
        return [(one, 0.0, False, False, mask) for one, mask in zip(seen, self._masks, strict=True)]

    def step(self, actions: list[int]) -> list[Step]:
        if not self._vector:
            action = self._actions[actions[0]]
            # The action is copied, since an environment may write to an array that it is given.
            *outcome, info = _stepped(
                self.env, action if type(action) is int else copy.deepcopy(action)
            )
            return [(*outcome, info.get("action_mask") if info else None)]
        values = [
            self._actions[action if action >= 0 else self._first_allowed(mask)]
            for action, mask in zip(actions, self._masks, strict=True)
        ]
        empty: Any = create_empty_array(self._action_space, self.count)
        batch = concatenate(self._action_space, values, empty)
        observations, rewards, terminated, truncated, info = _stepped(self.env, batch)
        seen = list(iterate(self.env.observation_space, copy.deepcopy(observations)))
        rest = rewards.tolist(), terminated.tolist(), truncated.tolist()
        over, self._masks = np.logical_or(terminated, truncated), self._masks_in(info)
        if self._mode == AutoresetMode.SAME_STEP:
            for lane in np.flatnonzero(over):
                listed = isinstance(info, list)
                seen[lane] = info[lane]["final_obs"] if listed else info["final_obs"][lane]
        elif self._mode == AutoresetMode.DISABLED and over.any():
            fresh = self._masks_in(self.env.reset(seed=self._seed, options={"reset_mask": over})[1])
            for lane in np.flatnonzero(over):
                self._masks[lane] = fresh[lane]
        return list(zip(seen, *rest, self._masks, strict=True))

    def read(self, observation: Any, first: bool) -> tuple[int, Any]:
        if first and not self.first_seen:
            return -1, None
        try:
            if (index := self._indices.get(key := _key(observation))) is not None:
                return index, observation
            label = as_label(observation)
            index = self._indices.get(label)
            if self.found is not None and label is not None:
                index = self.found.index(label)
        except TypeError:
            index = None
        if index is None:
            raise ValueError(
                f"the observation {observation!r} is outside the environment's space, {self._space}"
            )
        return self._indices.setdefault(key, index), observation

    def _masks_in(self, info: Any) -> list[Any]:
        """Each lane's action mask as the environment gives it, or None."""
        if not self._vector or isinstance(info, list):
            return [(one or {}).get("action_mask") for one in (info if self._vector else [info])]
        if "action_mask" not in (info or {}):
            return [None] * self.count

        def of_lane(masks: Any, lane: int) -> Any:
            if not isinstance(masks, dict):
                return masks[lane]
            return {name: of_lane(masks[name], lane) for name in masks if name[0] != "_"}

        given = enumerate(info.get("_action_mask", [True] * self.count))
        return [of_lane(info["action_mask"], lane) if has else None for lane, has in given]

    def _first_allowed(self, mask: Any) -> int:
        return 0 if mask is None else int(as_mask(mask, len(self._actions)).argmax())

    def relabelled(self, policy: Policy) -> Policy:
        """A policy may use the labels of the model that the environment was made from."""
        own, theirs = self.spaces, policy.spaces
        same = (theirs.observations, theirs.actions) == (own.observations, own.actions)
        if self.wrapped is None or same:
            return policy
        named = dataclasses.replace(self.wrapped.spaces, rewards=theirs.rewards)
        own = dataclasses.replace(own, rewards=theirs.rewards, open_rewards=theirs.open_rewards)
        return replaced(in_spaces(policy, named, "the environment"), spaces=own)

    def close(self) -> None:
        """Close the environment if it was made from an id. The user's own stays open."""
        if self._made_here:
            self.env.close()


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


def _key(observation: Any) -> Any:
    """What an observation is looked up by. An array's bytes are far quicker than its label."""
    if isinstance(observation, np.ndarray):
        return observation.dtype, observation.shape, observation.tobytes()
    if isinstance(observation, dict):
        return tuple([(name, _key(part)) for name, part in observation.items()])
    if isinstance(observation, tuple | list):
        return tuple(map(_key, observation))
    return observation if isinstance(observation, int | np.generic) else as_label(observation)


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


def _still_wrapped(env: Any, listed: Spaces) -> Wrapped | None:
    """The facts of a wrapped model, unless further wrappers have changed its spaces."""
    wrapped = env.metadata.get(WRAPPED)
    if wrapped is None:
        return None
    seen = len(wrapped.spaces.observations) + (not wrapped.first_seen)
    own = tuple(range(seen)), tuple(range(len(wrapped.spaces.actions)))
    return wrapped if (listed.observations, listed.actions) == own else None


def wrapper_stacks(env: Any) -> list[list[Any]]:
    """The wrappers of each environment that `env` steps, from the outside in."""
    stack = []
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        stack.append(env)
        env = env.env
    if isinstance(env, SyncVectorEnv):
        return [stack + wrapper_stacks(lane)[0] for lane in env.envs]
    if not isinstance(env, AsyncVectorEnv):
        return [stack]
    # The lanes are in other processes, so each is made once more here.
    stacks = []
    for make in env.env_fns:
        with contextlib.closing(make()) as lane:
            stacks.append(stack + wrapper_stacks(lane)[0])
    return stacks


def _step_limit(env: Any) -> int | None:
    """The smallest time limit on an environment. Lanes whose limits differ are refused."""
    limits = {
        min((one._max_episode_steps for one in stack if isinstance(one, TimeLimit)), default=None)
        for stack in wrapper_stacks(env)
    }
    if len(limits) > 1:
        raise ValueError("the sub-environments have different step limits; pass horizon=")
    spec = env.unwrapped.spec
    if limits == {None} and spec is not None:
        # An environment that vectorises itself is given its limit as an argument.
        limit = spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
        return limit if limit is not None and limit > 0 else None
    return limits.pop()


def _actions_of(space: Space) -> list[Any]:
    """Every value of an action space, as the environment takes it."""
    for part in _leaves(space):
        if not _is_whole(part):
            raise _refusal("action", part)
    if not _can_list(space):
        raise ValueError(
            f"the action space {space} has more than {MAX_VALUES:,} values, which is the limit"
        )
    return _values(space)


def _observations_of(space: Space) -> tuple[Any, ...]:
    """Every label of an observation space; none if they are to be found as they come."""
    leaves = _leaves(space)
    for part in leaves:
        if part.dtype is None or part.dtype.kind not in "iubU":
            raise _refusal("observation", part)
    # A Box's bounds are mostly its type's, and say little of what it will show.
    if not any(isinstance(part, spaces.Box) for part in leaves) and _can_list(space):
        return tuple(map(as_label, _values(space)))
    if (entries := sum(math.prod(part.shape or ()) for part in leaves)) > MAX_ENTRIES:
        raise ValueError(
            f"an observation has {entries:,} numbers; the limit is {MAX_ENTRIES:,}, so {FEWER}"
        )
    return ()


def _refusal(name: str, part: Space) -> ValueError:
    if part.dtype is not None and part.dtype.kind == "f":
        return ValueError(
            f"the {name} space has the continuous part {part}; discretise it with a wrapper, such "
            f"as gymnasium.wrappers.Discretize{name.title()} or Transform{name.title()}"
        )
    return ValueError(
        f"the {name} space has the unsupported part {part}; make it a Discrete with a wrapper, "
        f"such as gymnasium.wrappers.Transform{name.title()}"
    )


def _is_whole(space: Space) -> bool:
    box = isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind in "iub"
    return box or isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def _can_list(space: Space) -> bool:
    if not all(map(_is_whole, leaves := _leaves(space))):
        return False
    return math.prod(float(n) for part in leaves for n in _bounds(part)[1]) <= MAX_VALUES


def _values(space: Any) -> list[Any]:
    if isinstance(space, spaces.Discrete):
        return list(range(int(space.start), int(space.start) + int(space.n)))
    if _is_whole(space):
        ranges = [range(int(s), int(s) + int(n)) for s, n in zip(*_bounds(space), strict=True)]
        rows = np.array(list(itertools.product(*ranges)), space.dtype)
        return list(rows.reshape(-1, *space.shape))
    combinations = itertools.product(*map(_values, _parts(space)))
    if isinstance(space, spaces.Dict):
        return [dict(zip(space.spaces, row, strict=True)) for row in combinations]
    return list(combinations)


def _bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's first value and number of values."""
    if isinstance(space, spaces.Discrete):
        return np.ravel(space.start), np.ravel(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel(), space.nvec.ravel()
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel().astype(float) - space.low.ravel() + 1
    count = math.prod(space.shape)
    return np.zeros(count, int), np.full(count, 2)


def _parts(space: Any) -> list[Space]:
    return list(space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces)


def _leaves(space: Space) -> list[Space]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return [leaf for part in _parts(space) for leaf in _leaves(part)]
    return [space]
