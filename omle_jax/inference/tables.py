"""A model's probabilities in the one layout that the kernels read, and the codes that index them.

A channel's symbols have three parts: observation, reward and ending. Each part that can be missed
has one more digit, for "not observed", so that partly seen steps need no special case.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import namespace, replaced, summed
from omle_jax.model import core
from omle_jax.model.pomdp import POMDP


class Channel(NamedTuple):
    """The number of values of each part of a symbol, and the number of digits in its code."""

    sizes: tuple[int, int, int]
    digits: tuple[int, int, int]

    @property
    def first(self) -> "Channel":
        """The channel before the first action, when there is no reward or ending yet."""
        return Channel((self.sizes[0], 1, 1), (self.digits[0], 1, 1))


class Tables(eqx.Module):
    """An axis of size 1 is shared. The channels' columns stand side by side on the last axes.

    Attributes:
        evidence: If given, a further log-probability for each state at each observation of the
            episodes that are scored: that of their measurements, say. It may be -inf.
    """

    initial: Float[Array, "*models S"]
    first: Float[Array, "*models S first_columns"]
    transition: Float[Array, "*models #steps A S S"]
    emission: Float[Array, "*models #steps #A #S S columns"]
    channels: tuple[Channel, ...] = eqx.field(static=True)
    evidence: Float[Array, "*models S N L+1"] | None = None

    @property
    def first_channels(self) -> tuple[Channel, ...]:
        return tuple(channel.first for channel in self.channels)

    @property
    def by_move(self) -> bool:
        """Whether emissions depend on the state left."""
        return self.emission.shape[-3] > 1


def code_counts(channels: tuple[Channel, ...]) -> np.ndarray:
    """Each channel's number of codes, of which the last means that nothing was observed."""
    return np.array([math.prod(channel.digits) for channel in channels], np.int32)


def code_columns(codes: Any, channels: tuple[Channel, ...]) -> Any:
    """Codes, with the channels on their last axis, as columns of `by_code`. One that is out of
    range counts as not observed."""
    counts = code_counts(channels).reshape(*(1,) * (codes.ndim - 1), -1)
    return clamped(codes, counts - 1) + (counts.cumsum(-1, np.int32) - counts)


def clamped(indices: Any, last: Any) -> Any:
    """Indices, with `last` for any that is negative or beyond it."""
    xp, indices = namespace(indices), indices.astype(np.int32)
    return xp.where(indices < 0, last, xp.minimum(indices, last))


def coded_channels(model: POMDP) -> list[tuple[core.Channel, Channel]]:
    """The model's categorical channels, each with its codes. The kernels need one, so a model that
    only measures has one that shows nothing."""
    spaces, channels = model.spaces, [own for own in core.channels_of(model) if not own.measured]
    nothing = core.Channel("", None, (1, 1, 1), None, np.ones((1,) * 3 + (model.states, 1), "f4"))

    def codes(own: core.Channel) -> Channel:
        paid = spaces.rewards is not None and own.name in (None, "reward")
        shown = own.labels is not None, paid, spaces.ends and own.name in (None, "ended")
        digits: Any = tuple(size + part for size, part in zip(own.sizes, shown, strict=True))
        return Channel(own.sizes, digits)

    return [(own, codes(own)) for own in channels or [nothing]]


def tables_of(model: POMDP) -> Tables:
    """The tables of a model whose endings and rewards, if any, are already symbols."""
    xp, (channels, codes) = namespace(model), zip(*coded_channels(model), strict=True)
    initial = xp.asarray(model.initial)

    def first(own: core.Channel) -> Any:
        shape = model.states, own.sizes[0]
        return xp.zeros(shape, initial.dtype) if own.first is None else own.first

    return Tables(
        initial,
        xp.concatenate([first(own) for own in channels], -1),
        core.stacked(model.transition, 3),
        xp.concatenate([own.later for own in channels], -1).astype(initial.dtype),
        codes,
    )


def by_code(tables: Tables) -> Tables:
    """The same tables with a column for every code."""
    return replaced(
        tables,
        first=_with_blanks(tables.first, tables.first_channels),
        emission=_with_blanks(tables.emission, tables.channels),
    )


def _with_blanks(table: Any, channels: tuple[Channel, ...]) -> Any:
    xp, columns, start = namespace(table), [], 0
    for sizes, digits in channels:
        own = table[..., start : start + math.prod(sizes)].reshape(*table.shape[:-1], *sizes)
        for axis in (-3, -2, -1):
            if digits[axis] > sizes[axis]:
                own = xp.concatenate([own, xp.expand_dims(summed(own, axis), axis)], axis)
        own = own.reshape(*table.shape[:-1], -1)
        # Seeing nothing has probability 1 whatever the parameters are, so it carries no gradient.
        columns += [own[..., :-1], xp.ones_like(own[..., -1:])]
        start += math.prod(sizes)
    return xp.concatenate(columns, -1)
