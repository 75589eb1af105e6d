"""A model with channels as ordinary ones: a channel at a time, or all of them as tuples."""

import dataclasses
import functools
from typing import Any

from omle_jax.base.arrays import namespace, replaced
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


def joint(model: POMDP) -> POMDP:
    """The same process with one emission table. A model without channels is returned as it is.

    It works on a traced model, and refuses more combinations than `MAX_COMBINATIONS`.
    """
    if model.spaces.channels is None:
        return model
    spaces = dataclasses.replace(
        model.spaces, observations=tuple(model.spaces.observations), channels=None
    )
    xp = namespace(model)

    def combined(tables: Any, combine: Any) -> Any:
        def outer(a: Any, b: Any) -> Any:
            a, b = (a[None], b) if a.ndim < b.ndim else (a, b[None] if b.ndim < a.ndim else b)
            both = combine(a[..., :, None], b[..., None, :])
            return both.reshape(*both.shape[:-2], -1)

        return None if tables is None else functools.reduce(outer, map(xp.asarray, tables.values()))

    return replaced(
        model,
        emission=combined(model.emission, xp.multiply),
        first_emission=combined(model.first_emission, xp.multiply),
        reward=combined(model.reward, xp.add),
        spaces=spaces,
    )
