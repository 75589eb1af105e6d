"""Built-in problems. Each function returns a `POMDP` that has rewards and a horizon."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from omle_jax.model.pomdp import POMDP
from omle_jax.problems.classic import (
    blind_lock,
    heaven_and_hell,
    multistep_lock,
    overcomplete_lock,
    revealing_lock,
    river_swim,
    t_maze,
    tiger,
    undercomplete_lock,
)
from omle_jax.problems.drawn import random_deterministic, random_overcomplete, random_revealing

if TYPE_CHECKING:
    import gymnasium

__all__ = [
    "tiger",
    "river_swim",
    "t_maze",
    "heaven_and_hell",
    "revealing_lock",
    "multistep_lock",
    "blind_lock",
    "overcomplete_lock",
    "undercomplete_lock",
    "random_revealing",
    "random_overcomplete",
    "random_deterministic",
    "to_gymnasium",
]

# By their command-line names.
BUILDERS: dict[str, Callable[..., POMDP]] = {
    name.replace("_", "-"): globals()[name] for name in __all__ if name != "to_gymnasium"
}


def to_gymnasium(model: POMDP) -> "gymnasium.Env":
    """Any POMDP as a Gymnasium environment.

    Actions are `Discrete(A)` and observations `Discrete(O)`, numbered as the model's labels are.
    Where nothing is seen before the first action, `reset` returns the extra value O. An episode is
    truncated at the model's horizon, if it has one. `reset` cannot pay, so a reward for the first
    observation is left out, and rewards are not discounted.
    """
    from omle_jax.problems.gym import ModelEnv

    return ModelEnv(model)
