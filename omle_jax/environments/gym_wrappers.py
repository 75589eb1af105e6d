"""What the wrappers around a Gymnasium environment say of it."""

import contextlib
from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit


def wrapper_stacks(env: Any) -> list[list[Any]]:
    """The wrappers of each environment that `env` steps, from the outside in."""
    stack = []
    while isinstance(env, Wrapper | VectorWrapper):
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


def step_limit(env: Any) -> int | None:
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
