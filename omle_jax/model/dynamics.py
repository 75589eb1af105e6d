"""A model reduced to what planning needs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import contract, is_traced, namespace, replaced
from omle_jax.base.checks import check_discount
from omle_jax.model.core import binned, joint, opening_emission, stacked, step_emission, step_reward
from omle_jax.model.policy import Horizon, is_endless
from omle_jax.model.pomdp import (
    POMDP,
    Reward,
    Shapes,
    by_observation,
    check_model,
    step_tables,
    with_task,
)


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
    horizon: Horizon = eqx.field(static=True)


def dynamics(model: POMDP, pay: Callable[[Any], Any] | None = None) -> Dynamics:
    """The planner's view of a model: for ever if it has no horizon. NumPy's unless traced.

    `pay` maps each table of rewards before it is averaged.
    """
    model, pay = joint(model), pay or (lambda rewards: rewards)
    xp = namespace(model)
    initial, transition = xp.asarray(model.initial), stacked(model.transition, 3)
    emission, first = step_emission(model), opening_emission(model)

    opening = initial[None] if first is None else first.T * initial
    opening_reward = xp.zeros((), initial.dtype)
    if first is not None and model.reward is not None:
        opening_reward = (opening.sum(1) * pay(stacked(model.reward, 1)[0])).sum()

    goes_on = emission[..., 0].reshape(*emission.shape[:4], -1)
    if model.terminal:
        goes_on = xp.where(np.isin(np.arange(model.states), model.terminal)[:, None], 0, goes_on)
    reward = _expected(transition, emission, pay(step_reward(model)))
    horizon = model.horizon or math.inf
    return Dynamics(opening, opening_reward, transition, goes_on, reward, model.discount, horizon)


def goes_on_for_ever(model: POMDP, discount: float | None, reward: Reward | None) -> bool:
    """Whether the task is discounted, and neither the model nor `reward` gives it a horizon."""
    shapes = Shapes(None)
    if reward is not None:
        by_observation(reward, model.spaces, shapes)
    discount = model.discount if discount is None else check_discount(discount)
    return not (model.horizon or shapes.horizon) and (is_traced(discount) or discount < 1)


def planning_task(
    model: POMDP,
    horizon: Horizon = None,
    discount: Any = None,
    reward: Any = None,
    cost: Any = None,
    covariates: Any = None,
    **bins: Any,
) -> POMDP:
    """`open_task` as a policy meets it: at fixed `covariates`, and with its readings `binned`."""
    check_model(model)
    return binned(open_task(model.at(covariates), horizon, discount, reward, cost), **bins)


def open_task(
    model: POMDP, horizon: Horizon, discount: Any, reward: Reward | None, cost: Reward | None
) -> POMDP:
    """`with_task`, where `horizon` may be `math.inf`. The result then has no horizon."""
    if not is_endless(horizon):
        return with_task(model, horizon, discount, reward, cost)
    check_model(model)
    task = with_task(model, None if model.horizon else 1, discount, reward, cost)
    for name in step_tables(task):
        raise ValueError(
            f"the model's {name} changes with the step, so the horizon cannot be infinite; "
            f"it can be at most {task.horizon}"
        )
    if not is_traced(task.discount) and task.discount >= 1:
        raise ValueError(
            "an infinite horizon needs a discount below 1, and the discount is 1; "
            "pass discount=, or a finite horizon"
        )
    return replaced(task, horizon=None)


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


def _expected(transition: Any, emission: Any, paid: Any) -> Any:
    """Average the reward over arrivals and symbols without forming their full product."""
    xp = namespace(emission, paid)
    if paid.shape[-2:] == (1, 1):
        by_move = paid[..., 0, 0]
    elif xp is np:
        paid = np.broadcast_to(paid, paid.shape[:4] + emission.shape[4:6])
        by_move = contract("...or,...or->...", emission.sum(-1), paid)
    else:
        # Few axes, for the reason that `base/compilation.py` gives.
        given = np.broadcast_shapes(emission.shape[1:4], paid.shape[1:4])
        paid = xp.broadcast_to(paid[..., None], (len(paid), *given, *emission.shape[4:]))
        paid = paid.reshape(len(paid), math.prod(given), -1)
        emission = emission.reshape(*emission.shape[:4], -1)
        emission = xp.broadcast_to(emission, (len(emission), *given, paid.shape[-1]))
        by_move = (emission.reshape(-1, *paid.shape[1:]) * paid).sum(-1).reshape(-1, *given)
    if is_traced(transition, by_move):
        return (transition * by_move).sum(-1)
    return np.einsum("...t,...t->...", transition, by_move)
