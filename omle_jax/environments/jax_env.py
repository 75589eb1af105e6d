"""An environment written in JAX."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import float_type, is_traced
from omle_jax.base.display import Summarised
from omle_jax.model.policy import as_mask
from omle_jax.model.spaces import Spaces, as_labels, show


class Outcome(NamedTuple):
    """What a reset or a step gives: in a `JaxEnv`, and in a model. `seen` is -1 if nothing is."""

    state: Any
    seen: Any
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    mask: Any = None
    readings: Any = None


class JaxEnv(Summarised, eqx.Module):
    """An environment given by two pure functions, with their arguments in gymnax's order.

    Observations and actions are indices. An observation of None or -1 means that nothing is seen.
    Either function may return a dict `info` last, whose "action_mask" is obeyed.

    Args:
        reset: `reset(key) -> observation, state`. The state is any tree of arrays.
        step: `step(key, state, action) -> observation, state, reward, terminated`, and then
            `truncated`, a boolean, if the environment has a step limit.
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

    def reset(self, key: Array) -> Outcome:
        """The start of an episode."""
        observation, state, *rest = self._reset(key)
        return Outcome(state, _index(observation), mask=self._mask(rest))

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        """What follows an action."""
        observation, after, reward, terminated, *rest = self._step(key, state, action)
        has_limit = rest and eqx.is_array_like(rest[0]) and jnp.result_type(rest[0]) == np.bool_
        return Outcome(
            after,
            _index(observation),
            jnp.asarray(reward, float_type()).reshape(()),
            jnp.asarray(terminated, bool).reshape(()),
            jnp.asarray(rest[0] if has_limit else False).reshape(()),
            self._mask(rest),
        )

    @property
    def masked(self) -> bool:
        """Whether its steps come with action masks."""
        key = jax.eval_shape(jax.random.key, 0)
        after = jax.eval_shape(lambda key: self.step(key, self.reset(key).state, jnp.int32(0)), key)
        return after.mask is not None

    def _mask(self, rest: list[Any]) -> Array | None:
        mask = rest[-1].get("action_mask") if rest and isinstance(rest[-1], Mapping) else None
        return None if mask is None else jnp.asarray(as_mask(mask, len(self.spaces.actions)))

    def _facts(self) -> dict[str, Any]:
        return {
            "actions": show(self.spaces.actions),
            "observations": show(self.spaces.observations),
            "can end early": "yes" if self.spaces.ends else None,
        }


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
