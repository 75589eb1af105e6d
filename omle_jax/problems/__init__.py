"""Built-in problems. Each function returns a `POMDP` that has rewards and a horizon."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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

# By their command-line names.
BUILDERS: dict[str, Callable[..., POMDP]] = {
    "tiger": tiger,
    "river-swim": river_swim,
    "t-maze": t_maze,
    "heaven-and-hell": heaven_and_hell,
    "revealing-lock": revealing_lock,
    "multistep-lock": multistep_lock,
    "blind-lock": blind_lock,
    "overcomplete-lock": overcomplete_lock,
    "undercomplete-lock": undercomplete_lock,
    "random-revealing": random_revealing,
    "random-overcomplete": random_overcomplete,
    "random-deterministic": random_deterministic,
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


def build(name: str, horizon: int | None = None, key: Any = None, **keywords: Any) -> POMDP:
    """A problem by name. None leaves a default in place; a fixed problem has no use for `key`."""
    if horizon is not None:
        keywords["horizon"] = horizon
    if is_drawn(name):
        keywords["key"] = key
    return BUILDERS[name](**keywords)


def is_drawn(name: str) -> bool:
    """Whether a problem depends on a key."""
    return "key" in inspect.signature(BUILDERS[name]).parameters


# Each is a function of (horizon or None, key).
PROBLEMS: dict[str, Callable[..., POMDP]] = {
    name: functools.partial(build, name) for name in BUILDERS
}
