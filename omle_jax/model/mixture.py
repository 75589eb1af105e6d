"""Several models as one, for planning when it is not known which of them is true."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.model.core import joint
from omle_jax.model.pomdp import POMDP


def mixed(models: Sequence[POMDP], weights: Sequence[float]) -> POMDP:
    """A model that draws one of `models` before the episode, and keeps which one hidden.

    They have one shape and one reward by observation, and emit their endings as symbols.
    """
    models = [joint(model) for model in models]
    first, count = models[0], len(models)
    states = first.states

    def joined(name: str, axis: int, repeated: int | None = None) -> Any:
        if getattr(first, name) is None:
            return None
        tables = [np.asarray(getattr(model, name)) for model in models]
        tables = [np.repeat(t, states // t.shape[axis], axis) for t in tables]
        table = np.concatenate(tables, axis)
        # No move leads from one model to another, so those entries may hold anything.
        if repeated is not None and table.shape[repeated] > 1:
            table = np.concatenate([table] * count, repeated)
        return table

    same_model = np.kron(np.eye(count, dtype=bool), np.ones((states, states), bool))
    initial = joined("initial", -1)
    return replaced(
        first,
        initial=initial * np.repeat(weights, states).astype(initial.dtype),
        transition=joined("transition", -2, -1) * same_model,
        emission=joined("emission", -2, -3 if first.emission_given == "move" else None),
        first_emission=joined("first_emission", -2),
        hidden_reward=joined("hidden_reward", -3, -2),
        state_labels=range(count * states),
    )
