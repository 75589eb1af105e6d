"""Filtering one step at a time, for an agent that is acting."""

from typing import Any

import numpy as np
from jaxtyping import Float

from omle_jax.base.arrays import at_step
from omle_jax.base.checks import as_table, check_count, check_distributions
from omle_jax.inference.tables import Channel, by_code, code_counts, tables_of
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import Spaces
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
        observation: By label; None if nothing was seen. With channels, a tuple or a mapping.
        reward: The action's reward, if the model emits rewards.
        step: The number of actions before this one. A step-dependent model needs it.

    Raises:
        ValueError: If the model gives the observation probability 0.
    """
    check_model(model)
    model = emitting(model)
    spaces, tables = model.spaces, by_code(tables_of(model))
    if belief is None:
        if action is not None:
            raise ValueError("an episode starts before its first action, so pass action=None")
        codes = _codes(tables.first_channels, spaces, observation, -1, -1)
        mass = _log(tables.initial) + _log(tables.first[:, codes]).sum(-1)
    else:
        logs = _logs_of(belief, model.states)
        if not model.stationary:
            check_count("step, for a step-dependent model,", step, 0, (model.horizon or 1) - 1)
        taken = 0 if action is None and len(spaces.actions) == 1 else spaces.action_index(action)
        paid = -1 if reward is None or spaces.rewards is None else spaces.reward_index(reward)
        codes = _codes(tables.channels, spaces, observation, paid, 0)
        emitted = _log(at_step(at_step(tables.emission, step), taken)[..., codes]).sum(-1)
        moved = _log(at_step(tables.transition, step)[taken])
        mass = np.logaddexp.reduce(logs[:, None] + moved + emitted)
    if not mass.max() > -np.inf:
        raise ValueError(f"the model gives the observation {observation!r} probability 0 here")
    logs = mass - np.logaddexp.reduce(mass)
    result = np.exp(logs)
    if (np.isfinite(logs) & (result < np.finfo(float).tiny)).any():
        result = result.view(_Remembering)
        result.logs = logs
    return result


class _Remembering(np.ndarray):
    """A belief with its logarithms, for states that are possible but too unlikely for a float."""

    logs: np.ndarray | None = None


def _logs_of(belief: Any, states: int) -> np.ndarray:
    logs = getattr(belief, "logs", None)
    if logs is not None and len(logs) == states and (np.exp(logs) == belief).all():
        return logs
    table = as_table("belief", belief)
    if table.shape != (states,):
        raise ValueError(f"belief has shape {list(table.shape)}, not [{states}]")
    check_distributions("belief", table)
    return _log(belief)


def _codes(
    channels: tuple[Channel, ...], spaces: Spaces, observation: Any, paid: int, ended: int
) -> np.ndarray:
    """A symbol's column of `by_code` in each channel. An index of -1 means not observed."""
    counts = code_counts(channels)
    if spaces.channels is None:
        parts = spaces.observation_index(observation), paid, ended
        return np.ravel_multi_index(np.array(parts)[:, None], channels[0].digits, mode="wrap")
    rest = [paid] * (spaces.rewards is not None) + [ended] * spaces.ends
    return (
        np.array([*spaces.channel_indices(observation), *rest]) % counts + counts.cumsum() - counts
    )


def _log(values: Any) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, float))
