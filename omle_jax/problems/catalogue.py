"""The built-in problems by their command-line names."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from omle_jax.model.pomdp import POMDP
from omle_jax.problems import classic, drawn, locks

BUILDERS: dict[str, Callable[..., POMDP]] = {
    "tiger": classic.tiger,
    "river-swim": classic.river_swim,
    "t-maze": classic.t_maze,
    "heaven-and-hell": classic.heaven_and_hell,
    "revealing-lock": locks.revealing_lock,
    "multistep-lock": locks.multistep_lock,
    "blind-lock": locks.blind_lock,
    "overcomplete-lock": locks.overcomplete_lock,
    "undercomplete-lock": locks.undercomplete_lock,
    "random-revealing": drawn.random_revealing,
    "random-overcomplete": drawn.random_overcomplete,
    "random-deterministic": drawn.random_deterministic,
}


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
