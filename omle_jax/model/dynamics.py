"""A model reduced to what planning needs."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import contract, namespace
from omle_jax.model.pomdp import POMDP
from omle_jax.model.symbols import opening_emission, stacked, step_emission, step_reward


class Dynamics(eqx.Module):
    """Expected rewards, and the probabilities of going on and of what is then seen.

    A step axis has size 1 where the table is stationary (see `at_step`). What is seen is the pair
    (observation, reward), numbered `o * R + r`. Probability that ends the episode is left out of
    `emission`, so its rows may sum to less than 1.

    Attributes:
        opening: P(first observation, first state). One row if nothing is seen at first.
        opening_reward: The expected reward of the first observation.
        transition: P(s' | s, a).
        emission: P(seen, not ended | s, a, s'), with size 1 on axes that it does not depend on.
        reward: The expected reward of an action in a state.
    """

    opening: Float[Array, "first S"]
    opening_reward: Float[Array, ""]
    transition: Float[Array, "#horizon A S S"]
    emission: Float[Array, "#horizon #A #S S seen"]
    reward: Float[Array, "#horizon A S"]
    discount: float
    horizon: int = eqx.field(static=True)


def dynamics(model: POMDP) -> Dynamics:
    """The planner's view of a model that has a horizon. The arrays are NumPy's unless traced."""
    assert model.horizon is not None
    xp = namespace(model)
    initial, transition = xp.asarray(model.initial), stacked(model.transition, 3)
    emission, first = step_emission(model), opening_emission(model)

    opening = initial[None] if first is None else first.T * initial
    opening_reward = xp.zeros((), initial.dtype)
    if first is not None and model.reward is not None:
        opening_reward = (opening.sum(1) * stacked(model.reward, 1)[0]).sum()

    goes_on = emission[..., 0].reshape(*emission.shape[:4], -1)
    if model.terminal:
        goes_on = xp.where(np.isin(np.arange(model.states), model.terminal)[:, None], 0, goes_on)
    reward = _expected(transition, emission.sum(-1), step_reward(model))
    return Dynamics(
        opening, opening_reward, transition, goes_on, reward, model.discount, model.horizon
    )


def _expected(transition: Any, emission: Any, paid: Any) -> Any:
    """Average the reward over arrivals and symbols without forming their full product."""
    if paid.shape[-2:] == (1, 1):
        by_move = paid[..., 0, 0]
    else:
        xp = namespace(emission, paid)
        paid = xp.broadcast_to(paid, paid.shape[:4] + emission.shape[4:])
        by_move = contract("...or,...or->...", emission, paid)
    return (transition * by_move).sum(-1)
