"""Two mazes in which what was seen early decides what pays late."""

from collections.abc import Mapping

import numpy as np

from omle_jax.base.checks import check_count
from omle_jax.model.pomdp import POMDP

_ACTIONS = ("north", "south", "east", "west")
_NORTH, _SOUTH, _EAST, _WEST = range(4)
_LONGEST = 500  # the tables are dense, so they grow with the square of this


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
    passages = {(a, way): b for way, path in paths for a, b in zip(path, path[1:], strict=False)}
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
