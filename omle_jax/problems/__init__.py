"""Built-in problems. Each function returns a `POMDP` that has rewards and a horizon."""

from typing import TYPE_CHECKING

from omle_jax.problems.classic import heaven_and_hell, river_swim, t_maze, tiger
from omle_jax.problems.drawn import random_deterministic, random_overcomplete, random_revealing
from omle_jax.problems.locks import (
    blind_lock,
    multistep_lock,
    overcomplete_lock,
    revealing_lock,
    undercomplete_lock,
)

if TYPE_CHECKING:
    import gymnasium

    from omle_jax.model.pomdp import POMDP

__all__ = [
    "blind_lock",
    "heaven_and_hell",
    "multistep_lock",
    "overcomplete_lock",
    "random_deterministic",
    "random_overcomplete",
    "random_revealing",
    "revealing_lock",
    "river_swim",
    "t_maze",
    "tiger",
    "to_gymnasium",
    "undercomplete_lock",
]


def to_gymnasium(model: "POMDP") -> "gymnasium.Env":
    """Any POMDP as a Gymnasium environment.

    Actions are `Discrete(A)` and observations `Discrete(O)`, numbered as the model's labels are.
    Where nothing is seen before the first action, `reset` returns the extra value O. An episode is
    truncated at the model's horizon, if it has one. `reset` cannot pay, so a reward for the first
    observation is left out, and rewards are not discounted.
    """
    from omle_jax.problems.gym import ModelEnv

    return ModelEnv(model)
