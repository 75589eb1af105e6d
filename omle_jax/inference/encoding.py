"""Episodes as codes into a model's tables, matched by their labels and checked."""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from omle_jax.base.arrays import AnyArray, is_traced, namespace
from omle_jax.data.episodes import TERMINATED, UNSEEN, Episodes, check_episodes
from omle_jax.inference.tables import code_shape
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Labels, Spaces, nearest_reward, positions, show

_FREE_PADDING = 2**16  # steps, which cost less than compiling for another shape


class Coded(eqx.Module):
    """Episodes in a model's indices. A model with channels has a code for each, on a last axis.

    `encode` pads with action 0 and the code for nothing observed; the kernels ignore the padding.
    """

    first: Int[AnyArray, "N *channels"]
    symbols: Int[AnyArray, "N L *channels"]
    actions: Int[AnyArray, "N L"]
    steps: Int[AnyArray, " N"]


def length_groups(steps: np.ndarray) -> list[np.ndarray]:
    """The episodes' places, in a few groups that can each be padded without much waste."""
    sizes = np.asarray(steps, np.int64) + 1
    groups, rest = [], np.arange(len(sizes))
    while len(rest) * (longest := sizes[rest].max()) > 2 * sizes[rest].sum() + _FREE_PADDING:
        long = 4 * sizes[rest] > longest
        if long.all():
            break
        groups.append(rest[long])
        rest = rest[~long]
    return [rest, *groups[::-1]]


def encode_groups(data: Episodes, model: POMDP) -> list[tuple[np.ndarray, Coded]]:
    """`encode` for each of the `length_groups`, with its episodes' places."""
    check_episodes(data)
    groups = [np.arange(len(data))] if is_traced(data) else length_groups(data.steps)
    if len(groups) == 1:
        return [(groups[0], encode(data, model))]
    return [(group, encode(data[group].trimmed(), model, group)) for group in groups]


def encode(data: Episodes, model: POMDP, numbers: Any = None) -> Coded:
    """Match episodes to a model by value, checking them unless they are traced.

    `numbers` are what messages call the episodes, if not their places.
    """
    check_episodes(data)
    xp, spaces = namespace(data), model.spaces
    numbers = range(len(data)) if numbers is None else numbers
    width, steps = _width(data, model, numbers), xp.asarray(data.steps)
    inside = xp.arange(width) < steps[:, None]
    columns = _columns(data.observations[:, : width + 1], data.spaces, spaces)
    blanks = [len(labels) for _, labels in spaces.emitted]
    if spaces.channels is None:
        blanks = [math.prod(code_shape(spaces)) - 1]
    # Small integers keep a hundred million steps in a few hundred megabytes.
    kind = np.min_scalar_type(-max(*blanks, len(spaces.actions)) - 2)

    first, parts = [], []
    for what, indices, own, labels in columns:
        seen = _matched(what, indices, own, labels, kind, numbers)
        if not model.first_seen and not is_traced(data) and (seen[:, 0] >= 0).any():
            raise ValueError(
                f"episode {numbers[np.argmax(seen[:, 0] >= 0)]}, step 0: there is an "
                "observation, but the model emits none before the first action (use -1)"
            )
        seen = xp.where(seen < 0, len(labels), seen)
        first.append(seen[:, 0])
        parts.append((seen[:, 1:], len(labels) + 1))
    if spaces.rewards is not None:
        paid = _reward_codes(data, spaces.rewards, inside, numbers)
        parts.append((paid.astype(kind), len(spaces.rewards) + 1))
    if spaces.ends:
        last = ((data.endings == TERMINATED) * 1 + (data.endings == UNSEEN) * 2).astype(kind)
        parts.append((xp.where(xp.arange(width) == steps[:, None] - 1, last[:, None], 0), 3))
    taken = data.actions[:, :width]
    taken = _matched("action", taken, data.spaces.actions, spaces.actions, kind, numbers)
    taken = xp.where(inside, taken, 0)

    if spaces.channels is not None:
        first += [xp.full(len(steps), blank, kind) for blank in blanks[len(first) :]]
        symbols = xp.stack([xp.where(inside, codes, digits - 1) for codes, digits in parts], -1)
        return Coded(xp.stack(first, -1), symbols, taken, steps)
    symbols = parts[0][0]
    for codes, digits in parts[1:]:
        symbols = symbols * digits + codes
    return Coded(first[0], xp.where(inside, symbols, blanks[0]), taken, steps)


def _width(data: Episodes, model: POMDP, numbers: Any) -> int:
    if model.stationary or model.horizon is None or data.width <= model.horizon:
        return data.width
    limit = f"but the model changes with the step and covers only {model.horizon}"
    if is_traced(data):
        raise ValueError(f"the episodes are padded to {data.width} actions, {limit}")
    longest = np.argmax(data.steps)
    if data.steps[longest] > model.horizon:
        raise ValueError(f"episode {numbers[longest]} has {data.steps[longest]} actions, {limit}")
    return model.horizon


def _columns(seen: Any, source: Spaces, target: Spaces) -> list[tuple[str, Any, Labels, Labels]]:
    """For each of the model's channels: a name, the episodes' indices, and both sides' labels."""
    if source.channels is None and target.channels is None:
        return [("observation", seen, source.observations, target.observations)]
    own, theirs = dict(source.channels or ()), dict(target.channels or ())
    if set(own) != set(theirs):
        ours, models = (f"the channels {show(list(c))}" if c else "none" for c in (own, theirs))
        raise ValueError(
            f"the channels differ: the episodes have {ours} and the model has {models}; "
            "read the episodes with like=model"
        )
    return [
        (str(name), seen[..., list(own).index(name)], own[name], labels)
        for name, labels in theirs.items()
    ]


def _matched(what: str, indices: Any, own: Labels, theirs: Labels, kind: Any, numbers: Any) -> Any:
    found = positions(own, theirs)
    xp = namespace(indices)
    indices = xp.asarray(indices)
    if (found < 0).any():
        label, where = own[int(found.argmin())], "the episodes' spaces"
        unknown = None if is_traced(indices) else np.append(found < 0, False)[indices]
        if unknown is not None and unknown.any():
            episode, step = np.unravel_index(unknown.argmax(), unknown.shape)
            label, where = own[indices[episode, step]], f"episode {numbers[episode]}, step {step}"
        if unknown is None or unknown.any():
            raise ValueError(f"{where}: {what} {label!r} is not among the model's {show(theirs)}")
    if (found == np.arange(len(found))).all():
        return indices.astype(kind)
    return xp.asarray(np.append(found, -1).astype(kind))[indices]


def _reward_codes(data: Episodes, values: tuple[float, ...], inside: Any, numbers: Any) -> Any:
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
            f"episode {numbers[episode]}, step {step}: reward {paid[episode, step]:g} is not "
            f"among the model's {show(values)}"
        )
    return xp.where(declared, index, len(values))
