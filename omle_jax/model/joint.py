"""A model with channels as ordinary ones: a channel at a time, or all of them as tuples."""

from typing import Any

from omle_jax.base.arrays import replaced
from omle_jax.model.core import joint as joint
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces


def channel_models(model: POMDP) -> dict[Any, POMDP]:
    """For each table in `emission`, the ordinary model, without rewards, that emits only it."""
    return {
        name: replaced(
            model,
            emission=model.emission[name],
            first_emission=(model.first_emission or {}).get(name),
            reward=None,
            spaces=Spaces(labels, model.spaces.actions),
        )
        for name, labels in model.spaces.emitted
    }
