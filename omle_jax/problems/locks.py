"""The papers' combination locks.

Each has a secret code of one action per step. The state stays good while the code is followed, and
is bad for good after one slip. Only the last observation pays: 1 if it shows a good state.
"""

from typing import Any

import jax
import numpy as np

from omle_jax.base.checks import check_count, check_horizon, check_memory, check_number
from omle_jax.base.keys import generator
from omle_jax.model.pomdp import POMDP

_GOOD_BAD = ("good", "bad")
_PAIRS = ("good-1", "good-2", "bad-1", "bad-2")


def revealing_lock(
    horizon: int = 7, *, actions: int = 4, alpha: float = 0.3, key: Any = None
) -> POMDP:
    """A lock that sometimes shows its state (Liu et al., G.1): 2 states, 3 observations.

    σ is `alpha` and the optimal value is 1.

    Args:
        horizon: The length of the code, in actions.
        actions: The number of actions.
        alpha: The probability of seeing the state in place of "dummy". The last step always does.
        key: A JAX key for the code; None means `jax.random.key(0)`.
    """
    alpha = check_number("alpha", alpha, most=1.0)
    early = [[alpha, 0, 1 - alpha], [0, alpha, 1 - alpha]]
    return _lock(horizon, actions, key, early, np.eye(2, 3), _GOOD_BAD, (*_GOOD_BAD, "dummy"))


def multistep_lock(horizon: int = 2, *, actions: int = 2, key: Any = None) -> POMDP:
    """A lock that shows "dummy" until its last step (Liu et al., G.2): 2 states, 3 observations.

    σ is 1 at the window m = `horizon + 1` and 0 at any shorter one. The optimal value is 1.

    Args:
        horizon: The length of the code, in actions.
        actions: The number of actions.
        key: A JAX key for the code; None means `jax.random.key(0)`.
    """
    return revealing_lock(horizon, actions=actions, alpha=0.0, key=key)


def blind_lock(horizon: int = 4, *, actions: int = 2, key: Any = None) -> POMDP:
    """A lock that shows coin flips until its last step (Liu et al., 3.1): 2 states, 2 observations.

    σ is 0 at every window up to `horizon`. The optimal value is 1.

    Args:
        horizon: The length of the code, in actions.
        actions: The number of actions.
        key: A JAX key for the code; None means `jax.random.key(0)`.
    """
    return _lock(horizon, actions, key, np.full((2, 2), 0.5), np.eye(2), _GOOD_BAD, _GOOD_BAD)


def overcomplete_lock(horizon: int = 4, *, actions: int = 2, key: Any = None) -> POMDP:
    """The hard case of Jin et al., Proposition 1: 4 states, 2 observations.

    It starts in any state, and until the last step shows only which of a pair it is in. σ is 0 and
    the optimal value is 1/2.

    Args:
        horizon: The length of the code, in actions.
        actions: The number of actions.
        key: A JAX key for the code; None means `jax.random.key(0)`.
    """
    return _paired_lock(horizon, actions, key, np.eye(2), ("u1", "u2"))


def undercomplete_lock(horizon: int = 4, *, actions: int = 2, key: Any = None) -> POMDP:
    """The hard case of Jin et al., Proposition 2: 4 states, 5 observations.

    It is `overcomplete_lock` with the second observation split evenly into four. σ is still 0 and
    the optimal value is 1/2.

    Args:
        horizon: The length of the code, in actions.
        actions: The number of actions.
        key: A JAX key for the code; None means `jax.random.key(0)`.
    """
    signals = np.array([[1, 0, 0, 0, 0], [0, 0.25, 0.25, 0.25, 0.25]])
    return _paired_lock(horizon, actions, key, signals, ("u1", "q1", "q2", "q3", "q4"))


def problem_generator(key: Any) -> np.random.Generator:
    """The source of a problem's random choices."""
    return generator(jax.random.key(0) if key is None else key)


def _paired_lock(
    horizon: int, actions: int, key: Any, signals: np.ndarray, labels: tuple[str, ...]
) -> POMDP:
    early, last = signals[[0, 1, 0, 1]], signals[[0, 0, 1, 1]]
    return _lock(horizon, actions, key, early, last, _PAIRS, labels, initial=np.full(4, 0.25))


def _lock(
    horizon: int,
    actions: int,
    key: Any,
    early: Any,
    last: np.ndarray,
    states: tuple[str, ...],
    observations: tuple[str, ...],
    initial: Any = (1.0, 0.0),
) -> POMDP:
    """The first half of `states` are good, and the first observation is the one that pays."""
    horizon, actions = check_horizon(horizon), check_count("actions", actions)
    check_memory(f"a lock with {actions:,} actions", 24 * horizon * actions * len(states) ** 2)
    code = problem_generator(key).integers(actions, size=horizon)
    half = len(states) // 2
    transition = np.zeros((horizon, actions, len(states), len(states)))
    transition[..., half:] = 1 / half
    transition[np.arange(horizon), code, :half] = np.repeat([1 / half, 0], half)
    reward = np.zeros((horizon + 1, len(observations)))
    reward[-1, 0] = 1
    return POMDP(
        initial,
        transition,
        np.concatenate([np.broadcast_to(early, (horizon, *last.shape)), last[None]]),
        reward,
        state_labels=states,
        observation_labels=observations,
    )
