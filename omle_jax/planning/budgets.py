"""How long a plan may take, and how many beliefs memory allows it."""

import math
from typing import Any

import jax
import numpy as np

from omle_jax.base.checks import check_count, check_memory, check_number
from omle_jax.model.pomdp import POMDP, step_tables
from omle_jax.planning.tables import is_sparse

# With no size budget given, the process stays within about this many bytes, of which Python and
# its libraries take the second figure. Planning gets the third even where the model takes all.
MEMORY, _LIBRARIES, _LEAST_MEMORY = 1e9, 3.2e8, 1.5e8
# With no horizon, a sweep counts as this many steps at the most.
_LONGEST = 100


def time_budget(model: POMDP, seconds: Any) -> float:
    """The user's seconds. "auto" is in step with following one belief through every step."""
    if seconds is None:
        return math.inf
    if not (isinstance(seconds, str) and seconds == "auto"):
        return check_number("seconds", seconds)
    work = _steps(model) * model.states * len(model.spaces.actions) * model.spaces.symbols
    return min(max(work // 20_000, 4), 20)


def size_budget(model: POMDP, beliefs: int | None) -> tuple[int, float]:
    """The most beliefs a step, and the bytes for them. What memory cannot hold is refused."""
    states, actions, seen = model.states, len(model.spaces.actions), model.spaces.symbols
    steps = _steps(model)
    if model.horizon is None:
        per_belief = steps * belief_bytes(states, seen)
    else:
        # At each step a belief leaves a point, a witness, a vector and links, from several sweeps.
        # While one step is worked on, it holds many more for a moment.
        per_belief = (4 * steps + 8) * (32 * states + 4 * seen + 32)
    step = 8 * actions * states * (2 * seen + (0 if is_sparse(model.transition) else 3 * states))
    if model.emission_given == "move":
        step += 8 * actions * states**2 * seen
    fixed = step * (steps if step_tables(model) else 1) + actions * per_belief / 4
    fixed += 3 * 8 * actions * actions * states * seen

    what = f"planning {f'{steps:,} steps' if model.horizon else 'for ever'} with {states:,} states"
    if beliefs is not None:
        beliefs = check_count("beliefs", beliefs)
        check_memory(f"{what} and {beliefs:,} beliefs a step", fixed + beliefs * per_belief)
        return beliefs, max(MEMORY, 2 * beliefs * per_belief)
    held = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(model))
    memory = max(MEMORY - _LIBRARIES - held - step, _LEAST_MEMORY)
    check_memory(what, fixed + max(memory, per_belief))
    # With no horizon, the bounds keep count of their own memory.
    return max(1, int(memory / per_belief)) if model.horizon else 1 << 30, memory


def belief_bytes(states: int, seen: int) -> int:
    """What one belief of a sweep with no horizon takes, with its node and that node's equations."""
    return states * (80 + 8 * min(seen, 10)) + 64 * seen


def _steps(model: POMDP) -> int:
    return model.horizon or min(math.ceil(3 / (1 - float(model.discount))), _LONGEST)
