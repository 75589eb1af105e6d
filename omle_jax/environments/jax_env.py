"""An environment written in JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import float_type, is_traced, replaced
from omle_jax.base.display import Summarised
from omle_jax.model.pomdp import Reward, reward_table
from omle_jax.model.spaces import Spaces, as_labels, as_reward_values, show


class JaxEnv(Summarised, eqx.Module):
    """An environment given by two pure functions, with their arguments in gymnax's order.

    Observations and actions are indices. An observation of None or -1 means that nothing is seen.
    Further return values are ignored.

    Args:
        reset: `reset(key) -> observation, state`. The state is any tree of arrays.
        step: `step(key, state, action) -> observation, state, reward, terminated`.
        observations: The number of observations, or their labels.
        actions: The number of actions, or their labels.

    Attributes:
        spaces: The labels, and whether an episode can end before the horizon.
        first_seen: Whether `reset` shows anything.
        traced: Whether the functions close over traced values, and so cannot run from the host.
    """

    _reset: Callable[..., Any] = eqx.field(static=True)
    _step: Callable[..., Any] = eqx.field(static=True)
    spaces: Spaces = eqx.field(static=True)
    first_seen: bool = eqx.field(static=True)
    traced: bool = eqx.field(static=True)
    reward: Float[Array, "*steps O"] | None

    def __init__(
        self,
        reset: Callable[..., Any],
        step: Callable[..., Any],
        observations: Any,
        actions: Any,
    ) -> None:
        if not (callable(reset) and callable(step)):
            raise ValueError("JaxEnv takes two functions: reset(key) and step(key, state, action)")
        # A partial is hashed by identity, so `jit` takes it whatever the function holds.
        self._reset, self._step = functools.partial(reset), functools.partial(step)
        self.reward = None
        self.first_seen, ends, self.traced = _probe(reset, step)
        self.spaces = Spaces(
            as_labels("observations", observations), as_labels("actions", actions), ends=ends
        )

    def reset(self, key: Array) -> tuple[Array, Any]:
        """The first observation's index and the first state."""
        observation, state, *_ = self._reset(key)
        return _index(observation), state

    def step(self, key: Array, state: Any, action: Array) -> tuple[Array, Any, Array, Array]:
        """The observation's index, the state, the reward and whether the episode has ended."""
        observation, after, reward, terminated, *_ = self._step(key, state, action)
        reward = jnp.asarray(reward, float_type()).reshape(())
        return _index(observation), after, reward, jnp.asarray(terminated, bool).reshape(())

    def _facts(self) -> dict[str, Any]:
        return {
            "actions": show(self.spaces.actions),
            "observations": show(self.spaces.observations),
            "can end early": "yes" if self.spaces.ends else None,
        }


def with_rewards(env: JaxEnv, horizon: int, reward: Reward | None, reward_values: Any) -> JaxEnv:
    """The environment with what the caller declared of its rewards."""
    values = None if reward_values is None else as_reward_values(reward_values)
    table = None if reward is None else reward_table(reward, env.spaces, horizon)
    return replaced(env, spaces=dataclasses.replace(env.spaces, rewards=values), reward=table)


def _index(observation: Any) -> Array:
    return jnp.asarray(-1 if observation is None else observation, jnp.int32).reshape(())


def _probe(reset: Callable[..., Any], step: Callable[..., Any]) -> tuple[bool, bool, bool]:
    """Trace one step, to check what the functions return.

    Returns:
        Whether `reset` shows anything, whether `step` can end an episode, and whether they close
        over traced values. A constant -1 and a constant False settle the first two.
    """
    facts = []

    def first_step(key: Array, action: Array) -> None:
        first, state = _returned("reset", reset(key), "observation, state")
        seen, after, reward, terminated = _returned(
            "step", step(key, state, action), "observation, state, reward, terminated"
        )
        _check_observation("reset", first)
        _check_observation("step", seen)
        for name, value in (("reward", reward), ("terminated", terminated)):
            if not eqx.is_array_like(value) or np.size(value) != 1:
                raise ValueError(f"step must return one number as {name}, not {_kind(value)}")
        if _kind(after, types=False) != _kind(state, types=False):
            raise ValueError(
                f"step must keep the state's structure and shapes; reset returns {_kind(state)} "
                f"and step returns {_kind(after)}"
            )
        facts.append(first is not None and (is_traced(first) or np.asarray(first).item() != -1))
        facts.append(is_traced(terminated) or bool(np.asarray(terminated).item()))

    key = jax.eval_shape(jax.random.key, 0)
    closed_over = jax.make_jaxpr(first_step)(key, np.int32(0)).consts
    return facts[0], facts[1], is_traced(closed_over)


def _returned(function: str, values: Any, names: str) -> Any:
    count = len(names.split())
    if not isinstance(values, tuple | list) or len(values) < count:
        raise ValueError(f"{function} must return {names}, not {_kind(values)}")
    return values[:count]


def _check_observation(function: str, value: Any) -> None:
    one = eqx.is_array_like(value) and np.size(value) == 1
    if value is not None and not (one and jnp.result_type(value).kind in "iub"):
        raise ValueError(
            f"{function} must return the observation first, as one integer index, not "
            f"{_kind(value)}; make one with jnp.argmax, jnp.digitize or jnp.ravel_multi_index"
        )


def _kind(tree: Any, types: bool = True) -> str:
    """A tree's structure and shapes, as text."""

    def leaf(value: Any) -> str:
        dtype = getattr(value, "dtype", type(value).__name__) if types else ""
        return f"{dtype}{list(np.shape(value))}"

    return str(jax.tree.map(leaf, tree)).replace("'", "")
