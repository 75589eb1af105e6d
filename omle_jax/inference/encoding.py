"""Episodes as indices into a model's tables, and the tables that they index.

Each part of a symbol (observation, reward, ending) gets one extra index that means "not observed",
so that partly seen steps need no special case in the kernels.
"""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import AnyArray, is_traced, namespace, summed
from omle_jax.model.episodes import TERMINATED, UNSEEN, Episodes, check_episodes
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, nearest_reward, positions, show
from omle_jax.model.symbols import opening_emission, stacked, step_emission


class Coded(eqx.Module):
    """Episodes in a model's indices. Padding holds action 0 and the wholly unobserved symbol."""

    first: Int[AnyArray, " N"]
    symbols: Int[AnyArray, "N L"]
    actions: Int[AnyArray, "N L"]
    steps: Int[AnyArray, " N"]


class Tables(eqx.Module):
    """A model's probabilities, with a column for every code. An axis of size 1 is shared."""

    initial: Float[Array, " S"]
    first: Float[Array, "S O+1"]
    transition: Float[Array, "#horizon A S S"]
    emission: Float[Array, "#horizon #A #S S codes"]


def code_shape(spaces: Spaces) -> tuple[int, int, int]:
    """The number of codes for each part of a symbol."""
    observations, rewards, endings = spaces.symbol_shape
    return observations + 1, rewards + (spaces.rewards is not None), endings + spaces.ends


def tables(model: POMDP) -> Tables:
    """The tables of a model whose endings and rewards, if any, are already symbols."""
    xp = namespace(model)
    emission = step_emission(model)
    for axis, size in zip((-3, -2, -1), code_shape(model.spaces), strict=True):
        if size > emission.shape[axis]:
            emission = xp.concatenate(
                [emission, xp.expand_dims(summed(emission, axis), axis)], axis
            )
    emission = emission.reshape(*emission.shape[:4], -1)
    # Seeing nothing has probability 1 whatever the parameters are, so it carries no gradient.
    emission = xp.concatenate([emission[..., :-1], xp.ones_like(emission[..., -1:])], -1)
    first = opening_emission(model)
    if first is None:
        first = xp.zeros((model.states, len(model.spaces.observations)), emission.dtype)
    first = xp.concatenate([first, xp.ones_like(first[:, :1])], -1)
    return Tables(xp.asarray(model.initial), first, stacked(model.transition, 3), emission)


def encode(data: Episodes, model: POMDP) -> Coded:
    """Match episodes to a model by value, checking them unless they are traced."""
    check_episodes(data)
    xp, spaces = namespace(data), model.spaces
    width = data.actions.shape[1]
    if not model.stationary and model.horizon is not None:
        width = min(width, model.horizon)
        if not is_traced(data) and np.max(data.steps) > model.horizon:
            episode = int(np.argmax(data.steps))
            raise ValueError(
                f"episode {episode} has {data.steps[episode]} actions, but the model changes "
                f"with the step and covers only {model.horizon}"
            )
        if is_traced(data) and data.actions.shape[1] > width:
            raise ValueError(
                f"the episodes are padded to {data.actions.shape[1]} actions, but the model "
                f"changes with the step and covers only {model.horizon}"
            )
    steps = xp.asarray(data.steps)
    step = xp.arange(width)
    inside = step < steps[:, None]
    observations, rewards, endings = code_shape(spaces)
    # Small integers keep a hundred million steps in a few hundred megabytes.
    small = np.min_scalar_type(-max(observations * rewards * endings, len(spaces.actions)) - 1)
    kind = np.int32 if is_traced(data) else small

    seen = _matched("observation", data.observations[:, : width + 1], data.spaces, spaces, kind)
    seen = xp.where(seen < 0, observations - 1, seen)
    if not model.first_seen and not is_traced(data) and (seen[:, 0] < observations - 1).any():
        raise ValueError(
            f"episode {int(np.argmax(seen[:, 0] < observations - 1))}, step 0: there is an "
            "observation, but the model emits none before the first action (use -1)"
        )
    symbols = seen[:, 1:]
    if spaces.rewards is not None:
        symbols = symbols * rewards + _reward_codes(data, spaces.rewards, inside).astype(kind)
    if spaces.ends:
        last = (data.endings == TERMINATED) * 1 + (data.endings == UNSEEN) * 2
        ended = xp.where(step == steps[:, None] - 1, last.astype(kind)[:, None], 0)
        symbols = symbols * endings + ended
    actions = _matched("action", data.actions[:, :width], data.spaces, spaces, kind)
    return Coded(
        seen[:, 0],
        xp.where(inside, symbols, observations * rewards * endings - 1),
        xp.where(inside, actions, 0),
        steps,
    )


def _matched(what: str, indices: Any, source: Spaces, target: Spaces, kind: Any) -> Any:
    own, theirs = getattr(source, f"{what}s"), getattr(target, f"{what}s")
    found = positions(own, theirs)
    xp = namespace(indices)
    indices = xp.asarray(indices)
    if (found < 0).any():
        label, where = own[int(found.argmin())], "the episodes' spaces"
        unknown = None if is_traced(indices) else np.append(found < 0, False)[indices]
        if unknown is not None and unknown.any():
            episode, step = np.unravel_index(unknown.argmax(), unknown.shape)
            label, where = own[indices[episode, step]], f"episode {episode}, step {step}"
        if unknown is None or unknown.any():
            raise ValueError(f"{where}: {what} {label!r} is not among the model's {show(theirs)}")
    if (found == np.arange(len(found))).all():
        return indices.astype(kind)
    return xp.asarray(np.append(found, -1).astype(kind))[indices]


def _reward_codes(data: Episodes, values: tuple[float, ...], inside: Any) -> Any:
    xp = namespace(data)
    if data.rewards is None:
        return xp.full(inside.shape, len(values))
    paid = xp.asarray(data.rewards)[:, : inside.shape[1]]
    index, declared = nearest_reward(paid, values)
    if is_traced(data):
        possible = np.asarray(data.spaces.rewards or ())
        unknown = possible[~nearest_reward(possible, values)[1]]
        if len(unknown):
            raise ValueError(f"reward {unknown[0]:g} is not among the model's {show(values)}")
    elif (wrong := inside & ~declared & ~np.isnan(paid)).any():
        episode, step = np.unravel_index(wrong.argmax(), wrong.shape)
        raise ValueError(
            f"episode {episode}, step {step}: reward {paid[episode, step]:g} is not among the "
            f"model's {show(values)}"
        )
    return xp.where(declared, index, len(values))
