"""Built-in problems. Each function returns a `POMDP` that has rewards and a horizon."""

from omle_jax.problems.classic import river_swim, tiger
from omle_jax.problems.locks import (
    blind_lock,
    multistep_lock,
    overcomplete_lock,
    revealing_lock,
    undercomplete_lock,
)

__all__ = [
    "blind_lock",
    "multistep_lock",
    "overcomplete_lock",
    "revealing_lock",
    "river_swim",
    "tiger",
    "undercomplete_lock",
]
