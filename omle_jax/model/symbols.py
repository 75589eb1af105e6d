"""A model's tables in one layout, and the model as a learner sees it: emitting whole symbols."""

import dataclasses
from typing import Any

import numpy as np

from omle_jax.base.arrays import is_traced, namespace, replaced
from omle_jax.model.joint import joint
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, as_reward_values, nearest_reward, show


def stacked(table: Any, rank: int) -> Any:
    """A table with a step axis in front, of size 1 if it is stationary."""
    table = namespace(table).asarray(table)
    return table[None] if table.ndim == rank else table


def step_emission(model: POMDP) -> Any:
    """P(observation, reward, ended | s, a, s'), as `[step, A, S, S, O, R, E]`.

    The first three axes have size 1 where the emission does not depend on them. Step 0 is the
    symbol that follows the first action. Channels are taken jointly.
    """
    model = joint(model)
    if model.emission_given == "state":
        table = stacked(model.emission, 2)
        table = (table[1:] if model.emission.ndim == 3 else table)[:, None, None]
    elif model.emission_given == "action":
        table = stacked(model.emission, 3)[:, :, None]
    else:
        table = stacked(model.emission, 4)
    return table.reshape(*table.shape[:-1], *model.spaces.symbol_shape)


def opening_emission(model: POMDP) -> Any:
    """P(first observation | s) as `[S, O]`, or None if nothing is seen before the first action."""
    model = joint(model)
    if model.emission_given != "state" or model.first_unseen:
        return None if model.first_emission is None else stacked(model.first_emission, 2)[0]
    table = stacked(model.emission, 2)[0]
    return table.reshape(model.states, len(model.spaces.observations), -1).sum(-1)


def step_reward(model: POMDP) -> Any:
    """What each step pays less its cost, as `[step, A, S, S, O, R]`; any axis may have size 1."""
    paid = _gross_reward(joint(model))
    if model.cost is None:
        return paid
    return paid - namespace(model).asarray(model.cost).reshape(1, -1, 1, 1, 1, 1)


def _gross_reward(model: POMDP) -> Any:
    if model.reward is not None:
        table = stacked(model.reward, 1)
        return (table[1:] if model.reward.ndim == 2 else table)[:, None, None, None, :, None]
    if model.hidden_reward is not None:
        return stacked(model.hidden_reward, 4)[..., None]
    if model.spaces.rewards is not None:
        return np.asarray(model.spaces.rewards, model.initial.dtype).reshape(1, 1, 1, 1, 1, -1)
    raise ValueError("the model has no rewards; pass reward=, by observation")


def has_reward(model: POMDP) -> bool:
    """Whether the model says what is paid."""
    return any(
        paid is not None for paid in (model.reward, model.hidden_reward, model.spaces.rewards)
    )


def learner_spaces(model: POMDP) -> Spaces:
    """The spaces of an agent that lives in the model: hidden rewards and endings are symbols."""
    rewards = model.spaces.rewards
    if model.hidden_reward is not None:
        paid = stacked(model.hidden_reward, 4)
        possible = stacked(model.transition, 3) > 0
        seen = step_emission(model).sum((-2, -1)) > 0
        # One observation at a time keeps this at the size of the transition table.
        found = []
        for o in range(seen.shape[-1] if paid.shape[-1] > 1 else 1):
            mask = possible & seen[..., o] if paid.shape[-1] > 1 else possible
            values, mask = np.broadcast_arrays(paid[..., o], mask)
            found.append(np.unique(values[mask]))
        rewards = as_reward_values(np.concatenate(found))
    ends = model.spaces.ends or bool(model.terminal)
    return dataclasses.replace(model.spaces, rewards=rewards, ends=ends)


def emitting(model: POMDP, rewards: tuple[float, ...] | None = None) -> POMDP:
    """The same process with its endings, and its hidden rewards if `rewards` is given, as symbols.

    The emission form widens only as far as the reward needs. It works on a traced model.
    """
    hidden = rewards is not None and model.hidden_reward is not None
    if not hidden and not model.terminal:
        return model
    xp = namespace(model)
    table = step_emission(model)
    spaces = model.spaces
    changes: dict[str, Any] = {"terminal": ()}
    if model.terminal:
        table = _with_endings(table, model, xp)
        spaces = dataclasses.replace(spaces, ends=True)
    if hidden and rewards is not None:
        table = table * _reward_indicator(model, rewards, xp)[..., None].astype(table.dtype)
        spaces = dataclasses.replace(spaces, rewards=rewards)
        changes["hidden_reward"] = None
    table = table.reshape(*table.shape[:4], -1)
    steps, actions, left = table.shape[:3]
    if model.emission_given == "state" and not hidden:
        if model.emission.ndim == 3:
            first = xp.asarray(model.emission)[0].reshape(model.states, *model.spaces.symbol_shape)
            first = _with_endings(first, model, xp).reshape(1, model.states, -1)
            return replaced(
                model, emission=xp.concatenate([first, table[:, 0, 0]]), spaces=spaces, **changes
            )
        return replaced(model, emission=table[0, 0, 0], spaces=spaces, **changes)
    table = xp.broadcast_to(table, (steps, len(spaces.actions), *table.shape[2:]))
    form = "move" if left > 1 or model.emission_given == "move" else "action"
    table = table if form == "move" else table[:, :, 0]
    return replaced(
        model,
        emission=table if steps > 1 else table[0],
        first_emission=opening_emission(model),
        emission_given=form,
        first_unseen=False,
        spaces=spaces,
        **changes,
    )


def as_learner_sees(model: POMDP) -> POMDP:
    """The model with everything that its agent is told, rewards and endings too, as symbols."""
    return emitting(model, learner_spaces(model).rewards)


def _with_endings(table: Any, model: POMDP, xp: Any) -> Any:
    """Mark the symbols of `[..., S, O, R, E]` that a terminal state emits as ended."""
    ended = np.isin(np.arange(model.states), model.terminal)[:, None, None]
    goes_on = xp.where(ended, 0, table[..., 0])
    return xp.stack([goes_on, table.sum(-1) - goes_on], -1)


def _reward_indicator(model: POMDP, rewards: tuple[float, ...], xp: Any) -> Any:
    if not is_traced(model):
        own = learner_spaces(model).rewards or ()
        declared = nearest_reward(np.asarray(own), rewards)[1]
        if not declared.all():
            raise ValueError(
                f"the model can pay {own[int(declared.argmin())]:g}, which is not among the "
                f"declared rewards {show(rewards)}"
            )
    index = nearest_reward(stacked(model.hidden_reward, 4), rewards)[0]
    return index[..., None] == xp.arange(len(rewards))
