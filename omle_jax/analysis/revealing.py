"""How well a window of observations tells the states apart (Liu et al., Assumptions 1 and 2)."""

from typing import Any

import numpy as np

from omle_jax.base.arrays import contract, is_traced, namespace
from omle_jax.base.checks import check_count, check_memory, check_number
from omle_jax.model.core import emitting, joint, stacked, step_emission
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import as_reward_values

MAX_WINDOW = 64
_FEW_STATES = 8  # up to here, a batch of tiny matrix products costs more than it saves


def revealing(model: POMDP, window: int = 1) -> Any:
    """σ: the smallest, over steps, of the S-th singular value of the `window`-step emission matrix.

    `window` is the papers' m. Where emissions depend on the action or the move, the matrix is that
    of the next `window` actions and symbols. Hidden rewards and endings count as symbols, since a
    learner sees them. The result is a float, worked out in float64, unless the model is traced;
    in float32 it then cannot resolve σ below about 3e-4.
    """
    check_model(model)
    check_count("window", window, most=MAX_WINDOW)
    xp = namespace(model)
    smallest = xp.linalg.eigvalsh(grams(model, window))[:, 0].min()
    if is_traced(model):
        return xp.where(smallest > 0, xp.sqrt(xp.where(smallest > 0, smallest, 1)), 0)
    return float(np.sqrt(smallest)) if smallest > 1e-14 else 0.0


def grams(model: POMDP, window: int) -> Any:
    """The S×S Gram matrix of each step's emission matrix, which is itself never built."""
    model, same_reward = _with_rewards_seen(joint(model))
    xp = namespace(model)
    kind = model.initial.dtype if is_traced(model) else np.float64
    by_state = model.emission_given == "state" and same_reward is None
    if not model.stationary and window > (model.horizon or 0) + by_state:
        raise ValueError(f"window is {window}, but the model has only {model.horizon} actions")
    transition = stacked(model.transition, 3).astype(kind)
    emission = stacked(model.emission, 2) if by_state else step_emission(model)
    given = emission.shape[: 2 if by_state else 4]
    emission = emission.reshape(*given, -1, 1 + model.spaces.ends).astype(kind)
    going, ended = emission[..., 0], emission[..., -1] * model.spaces.ends
    count = 1 if model.stationary else (model.horizon or 0) + by_state - window + 1

    def at(table: Any, offset: int) -> Any:
        return table if len(table) == 1 else table[offset : offset + count]

    def overlap(table: Any) -> Any:
        given, table = table.shape[:-1], table.reshape(-1, *table.shape[-2:])
        if model.states <= _FEW_STATES:
            return (table[:, :, None] * table[:, None]).sum(-1).reshape(*given, -1)
        return contract("xsy,xty->xst", table, table).reshape(*given, -1)

    def carried(moves: Any, inner: Any) -> Any:
        return contract("...su,...tu->...st", contract("...sv,...vu->...su", moves, inner), moves)

    gram = xp.ones((1, model.states, model.states), kind)
    for offset in reversed(range(window)):
        moves, goes, ends = at(transition, offset), at(going, offset), at(ended, offset)
        if by_state:
            ahead = gram if offset == window - 1 else carried(moves, gram[:, None]).sum(1)
            gram = overlap(goes) * ahead + (overlap(ends) if model.spaces.ends else 0)
        elif goes.shape[2] == 1:
            inner = overlap(goes[:, :, 0]) * gram[:, None] + overlap(ends[:, :, 0])
            alike = 1 if same_reward is None else at(same_reward, offset)
            gram = (carried(moves, inner) * alike).sum(1)
        else:
            # Few axes, for the reason that `base/compilation.py` gives.
            shape = max(len(moves), len(goes)), -1, model.states, model.states
            moves = moves.reshape(len(moves), -1, model.states, 1)
            goes, ends = (moves * t.reshape(len(t), -1, *t.shape[3:]) for t in (goes, ends))
            by_symbol = xp.moveaxis(goes.reshape(*shape, goes.shape[-1]), 4, 2).reshape(shape)
            gram = carried(by_symbol, gram[:, None]).sum(1)
            if model.spaces.ends:
                gram += overlap(ends.sum(2).reshape(*shape[:3], ends.shape[-1])).sum(1)
    return gram


def _with_rewards_seen(model: POMDP) -> tuple[POMDP, Any]:
    """The model with rewards as symbols, or with a table of which states an action pays alike."""
    if model.hidden_reward is None:
        return emitting(model), None
    paid = stacked(model.hidden_reward, 4)
    if paid.shape[3:] == (1, 1) and model.emission_given != "move" and len(paid) == 1:
        # A reward by the state left needs no table by move, which a large model has no room for.
        return emitting(model), paid[:, :, :, None, 0, 0] == paid[:, :, None, :, 0, 0]
    if is_traced(paid):
        raise ValueError("the revealing strength of a traced model needs hidden_reward as [A, S]")
    rewards = as_reward_values(paid.ravel())
    entries = len(model.spaces.actions) * paid.shape[2] * model.states * model.spaces.symbols
    check_memory("treating this model's rewards as symbols", 40.0 * entries * len(rewards))
    return emitting(model, rewards), None


def check_alpha(alpha: float, window: int, model: POMDP) -> None:
    """Refuse an α that no model of this one's shape can meet, and say what would work."""
    check_number("alpha", alpha)
    check_count("window", window, most=MAX_WINDOW)
    if alpha == 0:
        return
    actions, symbols, states = len(model.spaces.actions), model.spaces.symbols, model.states
    if model.hidden_reward is not None:
        symbols *= len(np.unique(model.hidden_reward))
    free = int(model.emission_given == "state" and model.hidden_reward is None)

    def rows(window: int) -> int:
        return actions ** (window - free) * symbols**window

    if symbols == 1 < states:
        raise ValueError(
            f"one symbol cannot tell {states} states apart, so only alpha=0 can be met"
        )
    if rows(window) < states:
        enough = next(m for m in range(window, MAX_WINDOW) if rows(m) >= states)
        raise ValueError(
            f"alpha={alpha:g} cannot be met: with window={window}, {symbols} symbols cannot tell "
            f"{states} states apart. Use window={enough}, at most {rows(window)} states, or alpha=0"
        )
    most = actions ** ((window - free) / 2)
    if alpha > most:
        raise ValueError(
            f"alpha={alpha:g} cannot be met: with window={window} no model of this size reveals "
            f"more than {most:.4g}. Use a smaller alpha"
        )
