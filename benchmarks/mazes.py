"""Mazes drawn as text, for tuning the learner that finds its states and for checking it on others.

`#` is a wall, `S` a start, `.` floor, `G` a goal that pays 1 and `X` a pit that pays -1. A maze's
rules say what else its letters do. The actions are the four moves and, in some, "use".
"""

import numpy as np

import omle_jax as om

MOVES = (-1, 0), (1, 0), (0, 1), (0, -1)
END = "end"


def maze(picture, horizon, *, hidden=(0,), rule=None, view=None, walls=False, use=False, slip=0.0,
         cost=0.0, discount=1.0):  # fmt: skip
    """A POMDP whose state is a cell and a hidden value, drawn from `hidden` at first.

    `rule(letter, value, used)` gives the next value, the reward and whether the episode ends, or
    None to bar the cell. `view(letter, value)` gives what a cell shows, or None for the default:
    its place or, with `walls`, the walls around it. A move fails with chance `slip`.
    """
    rows = enumerate(picture.split())
    grid = {(y, x): c for y, row in rows for x, c in enumerate(row) if c != "#"}

    def outcomes(state, action):
        (y, x), value = state
        dy, dx = (*MOVES, (0, 0))[action]
        for cell, chance in ((y + dy, x + dx), 1 - slip), ((y, x), slip):
            cell = cell if cell in grid else (y, x)
            effect = {"G": (value, 1, True), "X": (value, -1, True)}.get(grid[cell])
            if effect is None and rule and (cell != (y, x) or action == 4):
                effect = rule(grid[cell], value, action == 4)
                cell = cell if effect else (y, x)
            after, reward, ends = effect or (value, 0, False)
            if chance:
                yield (END, reward) if ends else ((cell, after), reward), chance

    def shown(state):
        if state == END:
            return END
        (y, x), value = state
        around = tuple((y + dy, x + dx) in grid for dy, dx in MOVES)
        return str(view and view(grid[y, x], value) or (around if walls else (y, x)))

    starts = [(cell, value) for cell, c in grid.items() if c == "S" for value in hidden]
    states, entries = [(state, 0) for state in starts], []
    for index, (state, _) in enumerate(states):  # a state holds the reward that arriving paid
        for action in range(4 + use):
            for after, chance in [(states[index], 1)] if state == END else outcomes(state, action):
                states += [after] * (after not in states)
                entries.append((action, index, states.index(after), chance))
    transition = np.zeros((4 + use, len(states), len(states)))
    for *cell, chance in entries:
        transition[tuple(cell)] += chance
    labels, seen = np.unique([shown(state) for state, _ in states], return_inverse=True)
    return om.POMDP(
        (np.arange(len(states)) < len(starts)) / len(starts),
        transition,
        np.eye(len(labels))[seen],
        horizon=horizon,
        discount=discount,
        hidden_reward=np.array([paid - cost for _, paid in states]).reshape(1, 1, -1, 1),
        terminal=[index for index, (state, _) in enumerate(states) if state == END],
    )


def key_and_door(letter, held, used):
    """Walking over `k` or using `l` opens the door `D`."""
    opened = held or letter == "k" or (letter == "l" and used)
    return None if letter == "D" and not held else (int(opened), 0, False)


def switch(letter, on, used):
    """Using `l` opens the door `D`, or shuts it again."""
    return None if letter == "D" and not on else (on ^ (letter == "l" and used), 0, False)


def load_and_unload(letter, loaded, used):
    """Carrying a load from `L` to `U` pays 1."""
    return {"L": 1, "U": 0}.get(letter, loaded), int(letter == "U" and loaded), False


def exits(letter, goal, used):
    """The exit whose digit is the hidden value pays 1, and the others -1."""
    return (goal, 2 * (int(letter) == goal) - 1, True) if letter.isdigit() else (goal, 0, False)


def in_order(letter, done, used):
    """`a`, `b` and `c` in this order pay 1."""
    done += letter == "abc"[done]
    return done, int(done == 3), done == 3


def presses(letter, count, used):
    """The door `D` opens once `l` has been used three times."""
    count = min(3, count + (letter == "l" and used))
    return None if letter == "D" and count < 3 else (count, 0, False)


def sign(letter, goal):
    """`?` shows the hidden value."""
    return f"sign {goal}" if letter == "?" else None


def ends_only(letter, value):
    """Only lettered cells look different."""
    return letter if letter not in ".S" else "floor"


CUE = {"hidden": (0, 1), "rule": exits, "view": sign}
TUNING = {
    "key": lambda: maze("k..S..DG", 12, rule=key_and_door),
    "lever": lambda: maze("l.#G ..#D .S..", 14, rule=key_and_door, use=True),
    "load": lambda: maze("U.S..L", 20, rule=load_and_unload, view=ends_only),
    "three-exits": lambda: maze("###0# ?.S.1 ###2#", 9, **CUE | {"hidden": (0, 1, 2)}),
    "slippery-sign": lambda: maze("####0 ?.S.. ####1", 12, slip=0.15, **CUE),
    "order": lambda: maze("a.S.b ##c##", 12, rule=in_order),
    "aliased": lambda: maze("SSSSSSS S#S#S#S S#S#S#S S#G#S#S", 14, walls=True, cost=0.05),
    "costly-sign": lambda: maze("0.#.1 #...# ##S## ?..##", 15, cost=0.03, walls=True, **CUE),
}
KEPT_BACK = {
    "room-key": lambda: maze("k..#. .S.D. ...#G", 12, rule=key_and_door, discount=0.95),
    "switch": lambda: maze("l.S.D.G", 12, rule=switch, use=True),
    "presses": lambda: maze("lS.DG", 11, rule=presses, use=True),
    "far-sign": lambda: maze("#####0 ?.S... #####1", 11, walls=True, **CUE),
    "ring": lambda: maze("SSSSS S###S S#G#S SSSSS", 12, walls=True, cost=0.05, slip=0.1),
    "blind-key": lambda: maze("k..S..DG", 14, rule=key_and_door, view=ends_only),
}
