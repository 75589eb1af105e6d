"""Two standard problems: Tiger and RiverSwim."""

from typing import Any

import numpy as np

from omle_jax.base.arrays import is_traced
from omle_jax.base.checks import check_number
from omle_jax.model.pomdp import POMDP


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

    Args:
        horizon: The number of actions in an episode.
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
