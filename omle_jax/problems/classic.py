"""The standard problems: Tiger, RiverSwim, two mazes, and the papers' combination locks.

A lock has a secret code of one action per step. The state stays good while the code is followed,
and is bad for good after one slip. Only the last observation pays: 1 if it shows a good state.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import is_traced
from omle_jax.base.checks import check_count, check_horizon, check_memory, check_number
from omle_jax.base.draws import generator
from omle_jax.model.pomdp import POMDP

_ACTIONS = ("north", "south", "east", "west")
_NORTH, _SOUTH, _EAST, _WEST = range(4)
_LONGEST = 500  # the tables are dense, so they grow with the square of this

_GOOD_BAD = ("good", "bad")
_PAIRS = ("good-1", "good-2", "bad-1", "bad-2")


def tiger(horizon: int = 10, *, accuracy: Any = 0.85, discount: float = 1.0) -> POMDP:
    """A tiger is behind one of two doors: 2 states, 3 actions, 2 observations.

    Listening pays -1. Opening a door pays -100 if the tiger is there and 10 if not, and the tiger
    is then placed afresh. Nothing is seen before the first action. With the defaults the optimal
    value is 9.438.

    Args:
        horizon: The number of actions in an episode.
        accuracy: The probability of hearing the tiger on its true side. It may be traced, so a
            model family can have it as its one parameter.
        discount: From 0 to 1.
    """
    if not is_traced(accuracy):
        accuracy = check_number("accuracy", accuracy, most=1.0)
    even = np.full((2, 2), 0.5)
    heard = np.stack([2 * np.eye(2) - 1, 0 * even, 0 * even])
    sides = ("tiger-left", "tiger-right")
    return POMDP(
        initial=even[0],
        transition=np.stack([np.eye(2), even, even]),
        emission=0.5 + (accuracy - 0.5) * heard,
        horizon=horizon,
        discount=discount,
        emission_given="action",
        hidden_reward=[[-1, -1], [-100, 10], [10, -100]],
        state_labels=sides,
        action_labels=("listen", "open-left", "open-right"),
        observation_labels=sides,
    )


def river_swim(horizon: int = 39) -> POMDP:
    """RiverSwim with noisy positions: 6 states, 2 actions, 6 observations.

    The swimmer starts at 0. Going left always works; going right mostly fails. Seeing position 0
    pays 0.005 and seeing 5 pays 1. σ is 0.194, and the optimal value over 39 actions is 11.388.
    """
    left = np.eye(6)[[0, 0, 1, 2, 3, 4]]
    right = 0.05 * np.eye(6, k=-1) + 0.6 * np.eye(6) + 0.35 * np.eye(6, k=1)
    right[0, 1] = right[5, 4] = 0.4
    emission = [
        [1.0, 0.0, 0.0, 0.0, 0.0, 0.0],
        [0.0, 0.6, 0.4, 0.0, 0.0, 0.0],
        [0.0, 0.2, 0.6, 0.2, 0.0, 0.0],
        [0.0, 0.0, 0.2, 0.6, 0.2, 0.0],
        [0.0, 0.0, 0.0, 0.4, 0.6, 0.0],
        [0.0, 0.0, 0.0, 0.0, 0.0, 1.0],
    ]
    return POMDP(
        initial=np.eye(6)[0],
        transition=np.stack([left, right]),
        emission=emission,
        reward={0: 0.005, 5: 1.0},
        horizon=horizon,
        action_labels=("left", "right"),
    )


def t_maze(length: int = 10, *, horizon: int | None = None) -> POMDP:
    """Bakker's (2001) T-maze: 2 `length` + 5 states, 4 actions, 5 observations.

    The first cell shows on which side of the junction the goal is, and the corridor's cells all
    look alike. Turning at the junction ends the episode, and pays 4 towards the goal and -0.1 away
    from it. Walking into a wall pays -0.1. The optimal value is 4, in `length` + 2 actions.

    Args:
        length: The number of cells between the first one and the junction.
        horizon: The number of actions in an episode. Left out, `length` + 4.
    """
    junction = check_count("length", length, most=_LONGEST) + 1
    cells = junction + 1
    transition = _two_worlds(cells, {(cell, _EAST): cell + 1 for cell in range(junction)})
    transition = np.pad(transition, [(0, 0), (0, 1), (0, 1)])
    reward = -0.1 * transition.diagonal(axis1=1, axis2=2)
    transition[:, -1, -1] = 1
    for goal in _NORTH, _SOUTH:
        state = goal * cells + junction
        transition[[_NORTH, _SOUTH], state] = np.eye(2 * cells + 1)[-1]
        reward[goal, state] = 4
    beyond = [2] * length + [3]
    return POMDP(
        initial=np.isin(np.arange(2 * cells + 1), [0, cells]) / 2,
        transition=transition,
        emission=np.eye(5)[[0, *beyond, 1, *beyond, 4]],
        horizon=length + 4 if horizon is None else horizon,
        hidden_reward=reward + 0.0,
        terminal="end",
        state_labels=[*(f"{goal}-{cell}" for goal in _ACTIONS[:2] for cell in range(cells)), "end"],
        action_labels=_ACTIONS,
        observation_labels=("goal-north", "goal-south", "corridor", "junction", "end"),
    )


def heaven_and_hell(size: int = 2, *, horizon: int | None = None) -> POMDP:
    """Thrun's problem, after Geffner and Bonet (1998): 8 `size` + 4 states and 4 actions.

        heaven or hell  4 3 2 5 6  hell or heaven
                            1
                            0
                            7 8 9  priest

    The agent starts at 0 and sees its cell. Only the priest's cell shows on which side heaven is.
    Any action there pays 1, and in hell -1, and the problem then starts afresh. Asking the priest
    and walking to heaven takes 4 `size` + 3 actions, so the default horizon's optimal value is 1.

    Args:
        size: The length of each arm. The picture shows 2.
        horizon: The number of actions in an episode. Left out, 4 `size` + 6.
    """
    cells = 4 * check_count("size", size, most=_LONGEST // 4) + 2
    paths = [
        (_NORTH, [3 * size + 1, *range(size + 1)]),
        (_WEST, list(range(size, 2 * size + 1))),
        (_EAST, [size, *range(2 * size + 1, 3 * size + 1)]),
        (_EAST, list(range(3 * size + 1, cells))),
    ]
    passages = {(a, way): b for way, path in paths for a, b in itertools.pairwise(path)}
    transition = _two_worlds(cells, passages)
    initial = np.isin(np.arange(2 * cells), [0, cells]) / 2
    ends = [2 * size, 3 * size, cells + 2 * size, cells + 3 * size]
    transition[:, ends] = initial
    reward = np.zeros((len(_ACTIONS), 2 * cells))
    reward[:, ends] = 1, -1, -1, 1
    return POMDP(
        initial=initial,
        transition=transition,
        emission=np.eye(cells + 1)[[*range(cells), *range(cells - 1), cells]],
        horizon=4 * size + 6 if horizon is None else horizon,
        hidden_reward=reward,
        state_labels=[f"{side}-{cell}" for side in ("west", "east") for cell in range(cells)],
        action_labels=_ACTIONS,
        observation_labels=[*(f"cell-{c}" for c in range(cells - 1)), "heaven-west", "heaven-east"],
    )


def _two_worlds(cells: int, passages: Mapping[tuple[int, int], int]) -> np.ndarray:
    """The moves in two copies of a maze. A passage, (cell, action) to cell, leads both ways."""
    arrival = np.tile(np.arange(cells), (len(_ACTIONS), 1))
    for (cell, action), other in passages.items():
        arrival[action, cell], arrival[action ^ 1, other] = other, cell
    return np.kron(np.eye(2), np.eye(cells)[arrival])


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
    The arguments are `revealing_lock`'s.
    """
    return revealing_lock(horizon, actions=actions, alpha=0.0, key=key)


def blind_lock(horizon: int = 4, *, actions: int = 2, key: Any = None) -> POMDP:
    """A lock that shows coin flips until its last step (Liu et al., 3.1): 2 states, 2 observations.

    σ is 0 at every window up to `horizon`. The optimal value is 1. The arguments are
    `revealing_lock`'s.
    """
    return _lock(horizon, actions, key, np.full((2, 2), 0.5), np.eye(2), _GOOD_BAD, _GOOD_BAD)


def overcomplete_lock(horizon: int = 4, *, actions: int = 2, key: Any = None) -> POMDP:
    """The hard case of Jin et al., Proposition 1: 4 states, 2 observations.

    It starts in any state, and until the last step shows only which of a pair it is in. σ is 0 and
    the optimal value is 1/2. The arguments are `revealing_lock`'s.
    """
    return _paired_lock(horizon, actions, key, np.eye(2), ("u1", "u2"))


def undercomplete_lock(horizon: int = 4, *, actions: int = 2, key: Any = None) -> POMDP:
    """The hard case of Jin et al., Proposition 2: 4 states, 5 observations.

    It is `overcomplete_lock` with the second observation split evenly into four. σ is still 0 and
    the optimal value is 1/2. The arguments are `revealing_lock`'s.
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
