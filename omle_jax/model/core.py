"""The one form of a model that the rest of the package reads, whichever form the user wrote.

It is a first-state table, a transition table and some channels. A plain model has one channel,
whose symbols have three parts: observation, reward and ending. With several, each has one part.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import in_two_parts, is_traced, namespace, replaced
from omle_jax.base.checks import check_count
from omle_jax.model.bins import bin_labels, informative_edges, intervals
from omle_jax.model.emissions import Emission
from omle_jax.model.pomdp import POMDP, step_tables
from omle_jax.model.spaces import Labels, Measured, Spaces, as_reward_values, nearest_reward, show

_MOST_BINS, _MOST_JOINT_BINS = 32, 512  # of one measurement, and of all channels together


class Channel(NamedTuple):
    """One emission. Its tables are probabilities over a last axis, or else an `Emission`.

    Attributes:
        name: Its key in the model's `emission`, or None if that is a single table.
        labels: Its observations, or None if it shows only the reward or the ending.
        sizes: Its numbers of observations, rewards and endings, which its last axis flattens.
        first: `[S, O]`, before the first action; None if nothing is seen then.
        later: `[step, A, S, S, symbols]`, by the state left and the state reached, with size 1 on
            what it does not depend on. Step 0 follows the first action.
    """

    name: Hashable
    labels: Labels | None
    sizes: tuple[int, int, int]
    first: Any
    later: Any

    @property
    def measured(self) -> bool:
        """Whether it shows numbers."""
        return isinstance(self.later, Emission)


def channels_of(model: POMDP) -> list[Channel]:
    """The model's emissions, in the order of `spaces.emitted`. NumPy's unless they are traced."""
    spaces, by_state = model.spaces, model.emission_given == "state"
    stepped = "emission" in step_tables(model)

    def channel(name: Hashable, labels: Any, sizes: Any, table: Any, first: Any) -> Channel:
        table, first = jax.tree.map(lambda t: namespace(t).asarray(t), (table, first))
        table = table if stepped else table[None]
        if by_state and model.first_seen and labels is not None:
            first = table[0]
            if sizes[1:] != (1, 1):
                first = first.reshape(model.states, sizes[0], -1).sum(-1)
        if by_state:
            table = (table[1:] if stepped else table)[:, None, None]
        elif model.emission_given == "action" or isinstance(table, Emission):
            table = table[:, :, None]
        return Channel(name, labels, sizes, first, table)

    if spaces.channels is None:
        tables = model.emission, model.first_emission
        return [channel(None, spaces.observations, spaces.symbol_shape, *tables)]
    parts: list[Any] = [(name, own, (len(own), 1, 1)) for name, own in spaces.channels]
    parts += [("reward", None, (1, len(spaces.rewards), 1))] if spaces.rewards else []
    parts += [("ended", None, (1, 1, 2))] * spaces.ends
    firsts = model.first_emission or {}
    return [channel(n, own, sizes, model.emission[n], firsts.get(n)) for n, own, sizes in parts]


def stacked(table: Any, rank: int) -> Any:
    """A table with a step axis in front, of size 1 if it is stationary."""
    table = namespace(table).asarray(table)
    return table[None] if table.ndim == rank else table


def step_emission(model: POMDP) -> Any:
    """P(observation, reward, ended | s, a, s') of the `joint` model: `[step, A, S, S, O, R, E]`."""
    (channel,) = channels_of(joint(model))
    return channel.later.reshape(*channel.later.shape[:-1], *channel.sizes)


def opening_emission(model: POMDP) -> Any:
    """P(first observation | s) of the `joint` model as `[S, O]`, or None if there is none."""
    return channels_of(joint(model))[0].first


def step_reward(model: POMDP) -> Any:
    """What each step pays less its cost, as `[step, A, S, S, O, R]`; any axis may have size 1."""
    if not has_reward(model):
        raise ValueError("the model has no rewards; pass reward=, by observation")
    model, terms = joint(model), []
    if model.reward is not None:
        table = stacked(model.reward, 1)
        terms.append((table[1:] if model.reward.ndim == 2 else table)[:, None, None, None, :, None])
    if model.hidden_reward is not None:
        terms.append(stacked(model.hidden_reward, 4)[..., None])
    if not terms:
        terms.append(np.asarray(model.spaces.rewards, model.initial.dtype)[(None,) * 5])
    if model.cost is not None:
        terms.append(-namespace(model).asarray(model.cost).reshape(1, -1, 1, 1, 1, 1))
    return sum(terms[1:], terms[0])


def has_reward(model: POMDP) -> bool:
    """Whether the model says what is paid."""
    return any(
        paid is not None for paid in (model.reward, model.hidden_reward, model.spaces.rewards)
    )


def joint(model: POMDP) -> POMDP:
    """The same process with one emission table, and its measurements `binned`.

    It works on a traced model, and refuses more combinations than `MAX_COMBINATIONS`.
    """
    model = binned(model.at(None))
    if model.spaces.channels is None:
        return model
    spaces = dataclasses.replace(
        model.spaces, observations=tuple(model.spaces.observations), channels=None
    )
    xp = namespace(model)

    def combined(tables: Any, combine: Any) -> Any:
        def outer(a: Any, b: Any) -> Any:
            a, b = (a[None], b) if a.ndim < b.ndim else (a, b[None] if b.ndim < a.ndim else b)
            both = combine(a[..., :, None], b[..., None, :])
            return both.reshape(*both.shape[:-2], -1)

        return None if tables is None else functools.reduce(outer, map(xp.asarray, tables.values()))

    return replaced(
        model,
        emission=combined(model.emission, xp.multiply),
        first_emission=combined(model.first_emission, xp.multiply),
        reward=combined(model.reward, xp.add),
        spaces=spaces,
    )


def binned_spaces(model: POMDP, like: Spaces | None = None, bins: int | None = None) -> Spaces:
    """The model's spaces, with intervals for each measurement: those of a policy's spaces `like`,
    or at most `bins` that keep what they can of its information about the state."""
    spaces, given = model.spaces, dict(like and like.channels or ())
    if not spaces.measured:
        return spaces
    labels = dict(spaces.channels or ())
    room = _MOST_JOINT_BINS / np.prod([float(len(own)) for own in labels.values()])
    most = int(np.clip(room ** (1 / len(spaces.measured)), 4, _MOST_BINS))
    most = most if bins is None else check_count("bins", bins, most=1000)
    for channel in (channel for channel in channels_of(model) if channel.measured):
        own: Any = given.get(channel.name)
        if like is not None and (own is None or isinstance(own, Measured)):
            own = bin_labels([])  # the policy does not look at the reading
        elif like is None and is_traced(channel):
            raise ValueError(f"the measurement {channel.name!r} is traced, and so cannot be cut")
        elif like is None:
            own = bin_labels(informative_edges([channel.later, channel.first], most))
        elif own != bin_labels([high for *_, high in intervals(own)[:-1]]):
            raise ValueError(f"{channel.name!r} is a measurement, but the policy has {show(own)}")
        labels[channel.name] = own
    return dataclasses.replace(spaces, channels=tuple(labels.items()))


def binned(model: POMDP, like: Spaces | None = None, bins: int | None = None) -> POMDP:
    """The model of an agent that sees only each measurement's bin, which `binned_spaces` gives.

    What the readings pay keeps its expectation, as a `hidden_reward`.
    """
    if not model.spaces.measured:
        return model
    spaces, xp = binned_spaces(model, like, bins), namespace(model)
    tables = {name: getattr(model, name) for name in ("emission", "first_emission", "reward")}
    tables = {name: table.copy() for name, table in tables.items() if table is not None}
    hidden = model.hidden_reward

    def cut(kind: Emission, labels: Labels) -> Any:
        edges = in_two_parts([high for *_, high in intervals(labels)[:-1]])
        below = kind[..., None].cdf(*(part[(None,) * len(kind.shape)] for part in edges))
        ends = xp.ones((*kind.shape, 1), below.dtype)
        steps = xp.diff(xp.concatenate([0 * ends, below, ends], -1))
        return xp.maximum(steps, 0).astype(model.initial.dtype)

    for name, _, _, first, later in (channel for channel in channels_of(model) if channel.measured):
        labels = dict(spaces.channels or ())[name]
        table = cut(tables["emission"][name], labels)
        if model.emission_given == "move":
            table = xp.repeat(table[..., None, :, :], model.states, -3)
        tables["emission"][name] = table
        if "first_emission" in tables:
            tables["first_emission"][name] = cut(first, labels)
        if "reward" in tables:
            # Every label pays the first reading's expected worth, and later steps the difference.
            price, dtype = stacked(model.reward[name], 1)[:, 0], model.initial.dtype
            opening = 0 if first is None else price[0] * (model.initial * first.mean).sum()
            tables["reward"][name] = xp.full(len(labels), opening, dtype)
            if is_traced(price) or price.any():
                worth = price[min(len(price) - 1, 1) :, None, None, None] * later.mean - opening
                worth = (worth[0] if len(worth) == 1 else worth)[..., None].astype(dtype)
                hidden = worth if hidden is None else hidden + worth
    return replaced(model, **tables, hidden_reward=hidden, spaces=spaces)


def bin_indices(observations: Any, readings: Any, spaces: Spaces, bins: Spaces) -> Any:
    """`[..., C]` observations in `spaces` and their `[..., K]` readings, as indices into `bins`."""
    xp, columns = namespace(observations, readings), []
    for place, (name, labels) in enumerate(bins.channels or ()):
        columns.append(observations[..., place])
        if name in spaces.measured:
            edges = xp.asarray([high for *_, high in intervals(labels)[:-1]])
            found = (readings[..., list(spaces.measured).index(name), None] > edges).sum(-1)
            columns[-1] = xp.where(columns[-1] < 0, -1, found)
    return xp.stack(columns, -1)


def learner_spaces(model: POMDP) -> Spaces:
    """The spaces of an agent that lives in the model: hidden rewards and endings are symbols."""
    rewards = model.spaces.rewards
    if model.hidden_reward is not None:
        paid = stacked(model.hidden_reward, 4)
        possible = stacked(model.transition, 3) > 0
        seen = step_emission(model).sum((-2, -1)) > 0 if paid.shape[-1] > 1 else np.ones(1, bool)
        # One observation at a time keeps this at the size of the transition table.
        found = []
        for o in range(paid.shape[-1]):
            values, mask = np.broadcast_arrays(paid[..., o], possible & seen[..., o])
            found.append(np.unique(values[mask]))
        rewards = as_reward_values(np.concatenate(found))
    ends = model.spaces.ends or bool(model.terminal)
    return dataclasses.replace(model.spaces, rewards=rewards, ends=ends)


def as_learner_sees(model: POMDP) -> POMDP:
    """The model with everything that its agent is told, rewards and endings too, as symbols."""
    return emitting(model, learner_spaces(model).rewards)


def emitting(model: POMDP, rewards: tuple[float, ...] | None = None) -> POMDP:
    """The same process with its endings, and its hidden rewards if `rewards` is given, as symbols.

    The emission form widens only as far as the reward needs. It works on a traced model.
    """
    xp = namespace(model)
    if rewards is not None and model.hidden_reward is not None:
        paid = _reward_indicator(model, rewards).astype(model.initial.dtype)
        form = "move" if paid.shape[2] > 1 or model.emission_given == "move" else "action"
        model = widened(model, form, len(paid))
        paid = paid if form == "move" else paid[:, :, 0]
        paid = paid if "emission" in step_tables(model) else paid[0]
        if model.spaces.channels is None:
            table = _by_part(model) * paid[..., None]
            emission = table.reshape(*table.shape[:-3], -1)
        else:
            emission = _with_channel(model, "reward", paid[..., 0, :])
        spaces = dataclasses.replace(model.spaces, rewards=rewards)
        model = replaced(model, emission=emission, hidden_reward=None, spaces=spaces)
    if not model.terminal:
        return model
    ended = np.isin(np.arange(model.states), model.terminal)[:, None]
    if model.spaces.channels is None:
        table = _by_part(model)
        goes_on = xp.where(ended[..., None], 0, table[..., 0])
        emission = xp.stack([goes_on, table.sum(-1) - goes_on], -1).reshape(*table.shape[:-3], -1)
    else:
        either = np.eye(2, dtype=model.initial.dtype)
        table = xp.where(ended, either[1], model.emission.get("ended", either[0]))
        emission = _with_channel(model, "ended", table)
    spaces = dataclasses.replace(model.spaces, ends=True)
    return replaced(model, emission=emission, terminal=(), spaces=spaces)


def widened(model: POMDP, form: str, steps: int = 1) -> POMDP:
    """The same model with its emissions written by "action" or by "move", for at least `steps`."""
    channels, xp = channels_of(model), namespace(model)
    steps = max(steps, channels[0].later.shape[0])

    def written(channel: Channel) -> Any:
        by_move = form == "move" and not channel.measured
        given = steps, len(model.spaces.actions), model.states if by_move else 1
        table = jax.tree.map(lambda t: xp.broadcast_to(t, given + t.shape[3:]), channel.later)
        table = table if by_move else table[:, :, 0]
        return table if steps > 1 else table[0]

    emission: Any = OrderedDict((channel.name, written(channel)) for channel in channels)
    first: Any = OrderedDict((c.name, c.first) for c in channels if c.first is not None) or None
    if model.spaces.channels is None:
        emission, first = emission[None], channels[0].first
    return replaced(
        model, emission=emission, first_emission=first, emission_given=form, first_unseen=False
    )


def _by_part(model: POMDP) -> Any:
    """A plain model's emission, with the last axis as `[O, R, E]`."""
    table = namespace(model).asarray(model.emission)
    return table.reshape(*table.shape[:-1], *model.spaces.symbol_shape)


def _with_channel(model: POMDP, name: str, table: Any) -> Mapping[Any, Any]:
    """The model's emissions, with this table broadcast to their form as "reward" or "ended"."""
    other = next(iter(model.emission.values()))
    given = other.shape[:-1]
    if isinstance(other, Emission):
        given = other.shape + other.shape[-1:] * (model.emission_given == "move")
    tables = OrderedDict(model.emission)
    tables[name] = namespace(table).broadcast_to(table, (*given, table.shape[-1]))
    if "ended" in tables and (model.spaces.ends or name == "ended"):
        tables.move_to_end("ended")
    return tables


def _reward_indicator(model: POMDP, rewards: tuple[float, ...]) -> Any:
    """`[step, A, S, S, O, R]`: which of the declared `rewards` each move pays."""
    if not is_traced(model):
        own = learner_spaces(model).rewards or ()
        declared = nearest_reward(np.asarray(own), rewards)[1]
        if not declared.all():
            raise ValueError(
                f"the model can pay {own[int(declared.argmin())]:g}, which is not among the "
                f"declared rewards {show(rewards)}"
            )
    index = nearest_reward(stacked(model.hidden_reward, 4), rewards)[0]
    return index[..., None] == np.arange(len(rewards))[(None,) * 5]
