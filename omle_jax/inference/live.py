"""Filtering one step at a time, for an agent that is acting."""

from typing import Any

import numpy as np
from jaxtyping import Float

from omle_jax.base.checks import as_table, check_count, check_distributions
from omle_jax.inference.encoding import code_shape, tables
from omle_jax.inference.posterior import step_operator
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.symbols import emitting


def update_belief(
    model: POMDP,
    belief: Any,
    action: Any,
    observation: Any,
    *,
    reward: float | None = None,
    step: int | None = None,
) -> Float[np.ndarray, " S"]:
    """The belief after an action and what followed it, in an episode that goes on.

    Args:
        model: The POMDP.
        belief: `[S]`, the last belief. None starts an episode; `action` is then None too.
        action: By label. None will do if the model has one action.
        observation: By label; None if nothing was seen.
        reward: The action's reward, if the model emits rewards.
        step: The number of actions before this one. A step-dependent model needs it.

    Raises:
        ValueError: If the model gives the observation probability 0.
    """
    check_model(model)
    model = emitting(model)
    spaces, table = model.spaces, tables(model)
    observations, rewards, endings = code_shape(spaces)
    seen = spaces.observation_index(observation) % observations
    if belief is None:
        if action is not None:
            raise ValueError("an episode starts before its first action, so pass action=None")
        mass = table.initial * table.first[:, seen]
    else:
        belief = as_table("belief", belief)
        if belief.shape != (model.states,):
            raise ValueError(f"belief has shape {list(belief.shape)}, not [{model.states}]")
        check_distributions("belief", belief)
        if not model.stationary:
            check_count("step, for a step-dependent model,", step, 0, (model.horizon or 1) - 1)
        taken = 0 if action is None and len(spaces.actions) == 1 else spaces.action_index(action)
        paid = (
            rewards - 1 if reward is None or spaces.rewards is None else spaces.reward_index(reward)
        )
        mass = belief @ step_operator(table, step, taken, (seen * rewards + paid) * endings)
    if not mass.sum() > 0:
        raise ValueError(f"the model gives the observation {observation!r} probability 0 here")
    return np.asarray(mass / mass.sum())
