"""The tabular POMDP, and the checks of the tables that users make it from."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from omle_jax.base.arrays import is_traced, replaced
from omle_jax.base.checks import (
    as_table,
    check_discount,
    check_distributions,
    check_horizon,
    normalised,
)
from omle_jax.base.display import Summarised
from omle_jax.model.covariates import Effects, covariate_values, read_effects, tables_at
from omle_jax.model.emissions import Emission
from omle_jax.model.spaces import (
    Labels,
    Measured,
    Spaces,
    as_label,
    as_labels,
    as_reward_values,
    show,
)

EmissionGiven = Literal["state", "action", "move"]
Reward = ArrayLike | Mapping[Any, Any] | list[Any]

EMISSION_AXES = {"state": "SO", "action": "ASO", "move": "ASSO"}
# A measurement depends on the state reached, and never on the state left.
MEASUREMENT_AXES = {"state": "S", "action": "AS", "move": "AS"}


class POMDP(Summarised, eqx.Module):
    """A partially observable Markov decision process with S states, A actions and O observations.

    The last axis of every probability table sums to 1. A table that changes with the step has one
    more axis, in front. Unless they are traced, values are checked, and rows that sum to 1 within
    1e-4 are scaled to do so exactly.

    With channels, which are independent given what `emission_given` names, `emission`,
    `first_emission`, `observation_labels` and `reward` are mappings by channel. Emitted rewards
    and endings then have tables of their own in `emission`, named "reward" and "ended". A channel
    of numbers is a `Gaussian` or a `Poisson` in place of a table, with arrays of shape `[S]`, or
    `[A, S]` unless the emission is by state. Its reward is what each unit of a reading pays.

    Args:
        initial: `[S]`, the distribution of the first state.
        transition: `[A, S, S]` or `[horizon, A, S, S]`.
        emission: By `emission_given`. "state": `[S, O]` or `[horizon + 1, S, O]`. "action":
            `[A, S, O]`, by the state arrived in. "move": `[A, S, S, O]`. The last two may have
            `horizon` in front. None if it will be given as `log_emissions`.
        reward: Reward by observation: `[O]`, `[horizon + 1, O]`, or a mapping from label to
            reward, in which a label left out pays 0. The first observation pays too.
        horizon: The number of actions in an episode. A step-dependent table implies it.
        discount: From 0 to 1. The first action's reward is not discounted.
        emission_given: What an observation depends on: "state", "action" or "move".
        first_emission: `[S, O]`, for the first observation of an "action" or "move" model. Left
            out, nothing is seen before the first action.
        first_unseen: Whether a "state" model shows nothing, and pays nothing, before the first
            action. It is so when fitted to a log that has no first observations.
        cost: What each action costs, taken from its reward: `[A]`, or a mapping from label.
        hidden_reward: Reward that depends on hidden state, in place of `reward`: `[A, S]` by the
            state left, or `[A, S, S, O]` or `[horizon, A, S, S, O]`; an axis may have size 1.
        terminal: The states, by label, that end the episode on arrival.
        state_labels: S names for the states. Left out, they are the indices.
        action_labels: A names for the actions.
        observation_labels: O names for the observations.
        reward_values: R rising rewards that are emitted with the observation, as in a model learned
            from them. The last axis of `emission` is then `[O, R]`, flattened.
        ends: Whether the ending is emitted too. The last axis is then `[O, R, 2]`, flattened.
        slopes: What covariates add to the log odds of "initial" and "transition", as in
            `{"transition": {"dose": table, "sex": {"f": 0, "m": table}}}`: for a number, the change
            for each unit, and for labels, the change at each. A table broadcasts to its own.
        origin: By name, the numeric covariates at which the tables themselves hold. Left out, 0.
    """

    initial: Float[Array, " S"]
    transition: Float[Array, "*horizon A S S"]
    # Each of the next three is an array or, with channels, an ordered dict of arrays.
    emission: Any
    first_emission: Any
    reward: Any
    cost: Float[Array, " A"] | None
    hidden_reward: Float[Array, "*horizon #A #S #S #O"] | None
    effects: Effects | None
    discount: float
    horizon: int | None = eqx.field(static=True)
    emission_given: EmissionGiven = eqx.field(static=True)
    first_unseen: bool = eqx.field(static=True)
    terminal: tuple[int, ...] = eqx.field(static=True)
    state_labels: Labels = eqx.field(static=True)
    spaces: Spaces = eqx.field(static=True)

    def __init__(
        self,
        initial: Any,
        transition: Any,
        emission: Any,
        reward: Reward | None = None,
        horizon: int | None = None,
        discount: float = 1.0,
        *,
        emission_given: EmissionGiven = "state",
        first_emission: Any = None,
        first_unseen: bool = False,
        cost: Reward | None = None,
        hidden_reward: Any = None,
        terminal: Any = (),
        state_labels: Any = None,
        action_labels: Any = None,
        observation_labels: Any = None,
        reward_values: Any = None,
        ends: bool = False,
        slopes: Mapping[str, Any] | None = None,
        origin: Mapping[Any, float] | None = None,
    ) -> None:
        check_emission_given(emission_given)
        if isinstance(emission, Emission):
            emission, first_emission, reward = (
                own if own is None or isinstance(own, Mapping) else {"observation": own}
                for own in (emission, first_emission, reward)
            )
        if first_emission is not None and emission_given == "state":
            raise ValueError('first_emission needs emission_given="action" or "move"')
        if first_emission is not None and first_unseen:
            raise ValueError("first_emission cannot be combined with first_unseen")
        if hidden_reward is not None and (reward is not None or reward_values is not None):
            raise ValueError("hidden_reward cannot be combined with reward or reward_values")
        shapes = Shapes(None if horizon is None else check_horizon(horizon))
        initial = shapes.probabilities("initial", initial, "S")
        transition = shapes.probabilities("transition", transition, "ASS", 0)
        if emission is None:
            emission = np.ones([shapes.sizes.get(n, 1) for n in EMISSION_AXES[emission_given]])
        # The observations' labels are not known until the emissions have been read.
        actions = as_labels("action_labels", action_labels, shapes.sizes["A"])
        spaces = Spaces((), actions, _emitted_rewards(reward_values), bool(ends))
        read = _by_channel if isinstance(emission, Mapping) else _by_symbol
        spaces, emission, first_emission = read(
            emission, first_emission, observation_labels, emission_given, spaces, shapes
        )
        self.state_labels = as_labels("state_labels", state_labels, shapes.sizes["S"])
        self.terminal = _terminal_indices(terminal, self.state_labels, initial)
        effects = None
        if slopes is not None or origin is not None:
            driven = {"initial": initial.shape, "transition": transition.shape}
            covariates, effects = read_effects(slopes, origin, driven)
            spaces = dataclasses.replace(spaces, covariates=covariates)
        self.spaces, self.effects = spaces, _on_device(effects)
        self.initial, self.transition = _on_device((initial, transition))
        self.emission, self.first_emission = _on_device((emission, first_emission))
        self.reward = None if reward is None else _on_device(by_observation(reward, spaces, shapes))
        self.cost = None if cost is None else _on_device(cost_table(cost, spaces))
        self.hidden_reward = _on_device(_hidden_reward(hidden_reward, spaces, shapes))
        self.discount = check_discount(discount)
        self.horizon = shapes.horizon
        self.emission_given = emission_given
        self.first_unseen = bool(first_unseen) and emission_given == "state"
        if not self.stationary and "transition" in (slopes or ()):
            raise ValueError("covariates on the transitions need tables that are stationary")

    @property
    def states(self) -> int:
        """The number of hidden states."""
        return len(self.state_labels)

    @property
    def stationary(self) -> bool:
        """Whether transitions and emissions are the same at every step."""
        return not {"transition", "emission"} & set(step_tables(self))

    @property
    def first_seen(self) -> bool:
        """Whether there is an observation before the first action."""
        by_state = self.emission_given == "state" and not self.first_unseen
        return by_state or self.first_emission is not None

    def at(self, covariates: Mapping[Any, Any] | None) -> "POMDP":
        """The model without covariates that this one is while they keep these values, by name."""
        if self.spaces.covariates is None:
            if covariates:
                raise ValueError("the model has no covariates; leave out covariates=")
            return self
        values = covariate_values(self.spaces.covariates, covariates)
        if values.ndim > 1:
            raise ValueError("covariates must give one value for each, which holds at every step")
        tables = _on_device(tables_at(self, values))
        spaces = dataclasses.replace(self.spaces, covariates=None)
        return replaced(self, **tables, effects=None, spaces=spaces)

    def _facts(self) -> dict[str, Any]:
        def counted(labels: Labels) -> str:
            return str(len(labels)) + ("" if isinstance(labels, range) else f" {show(labels)}")

        seen = self.spaces.observations
        paid = (
            "by observation" if self.reward is not None
            else "by hidden state" if self.hidden_reward is not None
            else f"emitted, one of {show(self.spaces.rewards)}" if self.spaces.rewards
            else "none"
        )  # fmt: skip
        return {
            "states": counted(self.state_labels),
            "actions": counted(self.spaces.actions),
            "observations": show(seen) if self.spaces.channels else counted(seen),
            "measured": ", ".join(f"{n} ({d})" for n, d in self.spaces.measured.items()) or None,
            "covariates": self.effects and show([own.name for own in self.spaces.covariates or ()]),
            "emission given": self.emission_given,
            "first observation": "not seen" if self.first_unseen else None,
            "tables": "stationary" if self.stationary else "step-dependent",
            "reward": paid,
            "cost": None if self.cost is None else "by action",
            "can end early": "yes" if self.terminal or self.spaces.ends else None,
            "horizon": self.horizon,
            "discount": self.discount,
        }


def check_emission_given(emission_given: Any) -> None:
    if emission_given not in tuple(EMISSION_AXES):
        raise ValueError(
            f'emission_given must be "state", "action" or "move", not {emission_given!r}'
        )


def step_tables(model: POMDP) -> dict[str, int]:
    """The step-dependent tables' names, each with how many steps it has beyond the horizon."""
    emission = jax.tree.leaves(model.emission, lambda node: isinstance(node, Emission))[0]
    stepped = {
        "transition": model.transition.ndim > 3,
        "emission": _by_step(emission, model.emission_given),
        "reward": any(table.ndim > 1 for table in jax.tree.leaves(model.reward)),
        "hidden_reward": model.hidden_reward is not None and model.hidden_reward.ndim > 4,
    }
    longer = "reward", "emission" * (model.emission_given == "state")
    return {name: int(name in longer) for name in stepped if stepped[name]}


def check_model(model: Any) -> None:
    if not isinstance(model, POMDP):
        hint = "; pass its .model" if hasattr(model, "model") else ""
        raise ValueError(f"expected a POMDP, not a {type(model).__name__}{hint}")


def with_task(
    model: POMDP,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
) -> POMDP:
    """The model with a caller's horizon, discount, reward and cost in place of its own.

    The result always has a horizon. Step-dependent tables are cut to it.
    """
    check_model(model)
    if reward is not None:
        model = replaced(model, reward=None, hidden_reward=None)
    if horizon is not None:
        horizon = check_horizon(horizon)
        model = shortened(model, horizon)
    shapes = Shapes(horizon or model.horizon)
    if reward is not None:
        model = replaced(model, reward=_on_device(by_observation(reward, model.spaces, shapes)))
    if cost is not None:
        model = replaced(model, cost=_on_device(cost_table(cost, model.spaces)))
    if shapes.horizon is None:
        raise ValueError("the model has no horizon; pass horizon=, the number of actions")
    discount = model.discount if discount is None else check_discount(discount)
    return replaced(model, horizon=shapes.horizon, discount=discount)


def shortened(model: POMDP, horizon: int) -> POMDP:
    """The model with its step-dependent tables cut to `horizon` actions."""

    def cut(name: str, extra: int, table: Any) -> Any:
        if name == "reward" and table.ndim == 1:  # only some channels' may have a step axis
            return table
        if len(table) < horizon + extra:
            raise ValueError(
                f"horizon is {horizon}, but the model's {name} changes with the step and "
                f"covers only {len(table) - extra} actions"
            )
        return table[: horizon + extra] if len(table) > horizon + extra else table

    tables = {
        name: jax.tree.map(functools.partial(cut, name, extra), getattr(model, name))
        for name, extra in step_tables(model).items()
    }
    return replaced(model, **tables)


class Shapes:
    """The sizes seen so far, against which each further table is checked."""

    def __init__(self, horizon: int | None, **sizes: int) -> None:
        self.horizon, self.sizes = horizon, sizes

    def check(
        self,
        name: str,
        table: Any,
        axes: str,
        extra_steps: int | None = None,
        broadcast: bool = False,
    ) -> None:
        """Refuse a table that lacks these `axes`, one letter each.

        Unless `extra_steps` is None it may have a step axis in front, that much longer than the
        horizon. With `broadcast`, any axis may have size 1.
        """
        shape = table.shape
        fits = len(shape) == len(axes) or (len(shape) == len(axes) + 1 and extra_steps is not None)
        fits = fits and 0 not in shape
        if fits and len(shape) > len(axes):
            actions = shape[0] - (extra_steps or 0)
            self.horizon = self.horizon or actions or None
            fits = actions == self.horizon
        for axis, size in zip(axes, shape[-len(axes) :], strict=False) if fits else ():
            fits &= (broadcast and size == 1) or self.sizes.setdefault(axis, size) == size
        if not fits:
            forms = [", ".join(axes)]
            if extra_steps is not None:
                forms.append(("horizon + 1, " if extra_steps else "horizon, ") + forms[0])
            known = {axis: size for axis, size in self.sizes.items() if axis in axes}
            if self.horizon and extra_steps is not None:
                known["horizon"] = self.horizon
            raise ValueError(
                f"{name} has shape {list(shape)}, but must be "
                + " or ".join(f"[{form}]" for form in forms)
                + (" with " if known else "")
                + ", ".join(f"{axis} = {size}" for axis, size in known.items())
            )

    def probabilities(
        self, name: str, given: Any, axes: str, extra_steps: int | None = None
    ) -> Any:
        """A checked table of distributions. Rows typed with few digits are made to sum to 1."""
        table = as_table(name, given)
        self.check(name, table, axes, extra_steps)
        check_distributions(name, table)
        return table if is_traced(table) else normalised(table)


def _by_symbol(
    emission: Any, first: Any, labels: Any, given: str, spaces: Spaces, shapes: Shapes
) -> tuple[Spaces, Any, Any]:
    """The spaces, emission and first emission of a model without channels."""
    emission = shapes.probabilities("emission", emission, EMISSION_AXES[given], given == "state")
    parts = len(spaces.rewards or (0,)) * (1 + spaces.ends)
    if shapes.sizes["O"] % parts:
        raise ValueError(
            f"the last axis of emission has size {shapes.sizes['O']}, but reward_values and "
            f"ends make it a multiple of {parts}"
        )
    shapes.sizes["O"] //= parts
    if first is not None:
        first = shapes.probabilities("first_emission", first, "SO")
    labels = as_labels("observation_labels", labels, shapes.sizes["O"])
    return dataclasses.replace(spaces, observations=labels), emission, first


def _by_channel(
    emission: Any, first: Any, labels: Any, given: str, spaces: Spaces, shapes: Shapes
) -> tuple[Spaces, Any, Any]:
    """The same for a model with channels."""
    outcomes = dict(spaces.emitted)
    names = [name for name in emission if name not in outcomes]
    if not names or not all(name in emission for name in outcomes):
        raise ValueError(f"emission must hold a table for each of {['a channel', *outcomes]}")
    labelled = [name for name in names if not isinstance(emission[name], Emission)]
    if first is not None and (not isinstance(first, Mapping) or set(first) != set(names)):
        raise ValueError(f"first_emission must be a mapping with the channels {names}")
    fits = isinstance(labels, Mapping) and set(labelled) <= set(labels) <= set(names)
    if labels is not None and not fits:
        raise ValueError(f"observation_labels must be a mapping with the channels {labelled}")

    def read(argument: str, name: Any, table: Any, form: str, steps: int | None) -> Any:
        if name in labelled or name in outcomes:
            return shapes.probabilities(f"{argument}[{name!r}]", table, EMISSION_AXES[form], steps)
        if type(table) is not type(emission[name]):
            raise ValueError(f"{argument}[{name!r}] must be a {type(emission[name]).__name__} too")
        shapes.check(f"{argument}[{name!r}]", table, MEASUREMENT_AXES[form], steps)
        return table

    tables, firsts, channels = OrderedDict(), OrderedDict(), []
    for name in (*names, *outcomes):
        shapes.sizes.pop("O", None)
        if name in outcomes:
            shapes.sizes["O"] = len(outcomes[name])
        tables[name] = read("emission", name, emission[name], given, given == "state")
        if first is not None and name in names:
            firsts[name] = read("first_emission", name, first[name], "state", None)
        if name in labelled:
            own = labels and labels[name]
            own = as_labels(f"observation_labels[{name!r}]", own, shapes.sizes["O"])
            channels.append((name, own))
        elif name in names:
            channels.append((name, Measured(emission[name].distribution)))
    if len({_by_step(table, given) for table in tables.values()}) > 1:
        raise ValueError("either every channel's emission changes with the step, or none does")
    return dataclasses.replace(spaces, channels=tuple(channels)), tables, firsts or None


def _by_step(emission: Any, given: str) -> bool:
    """Whether one channel's emission has a step axis."""
    axes = MEASUREMENT_AXES if isinstance(emission, Emission) else EMISSION_AXES
    return len(emission.shape) > len(axes[given])


def by_observation(reward: Reward, spaces: Spaces, shapes: Shapes) -> Any:
    """`[O]` or `[horizon + 1, O]`; with channels, one such table for each.

    A measurement's has one entry: what each unit of its reading pays.
    """
    if spaces.channels is None:
        return _reward_table("reward", reward, "observations", spaces.observations, shapes)
    channels = dict(spaces.channels)
    if not isinstance(reward, Mapping) or not all(name in channels for name in reward):
        name, labels = spaces.channels[0]
        example = {name: 1.0 if name in spaces.measured else {labels[0]: 1.0}}
        raise ValueError(
            f"reward must map some of the channels {list(channels)} to what they pay, as in "
            f"{example}, not {reward!r}"
        )
    return OrderedDict(
        (name, _reward_table(f"reward[{name!r}]", reward.get(name, {}), "labels", labels, shapes))
        for name, labels in channels.items()
    )


def cost_table(cost: Reward, spaces: Spaces) -> Any:
    """What each action costs, as `[A]`."""
    table = _by_label("cost", cost, "actions", spaces.actions)
    Shapes(None, A=len(spaces.actions)).check("cost", table, "A")
    return table


def _reward_table(name: str, given: Any, what: str, labels: Labels, shapes: Shapes) -> Any:
    if isinstance(labels, Measured) and isinstance(given, Mapping) and given:
        raise ValueError(f"{name} must be a number: what each unit of the reading pays")
    table = _by_label(name, given, what, labels)
    table = table[None] if isinstance(labels, Measured) and np.ndim(table) == 0 else table
    shapes.sizes["O"] = len(labels)
    shapes.check(name, table, "O", extra_steps=1)
    return table


def _by_label(name: str, given: Any, what: str, labels: Labels) -> Any:
    # A pandas Series is a mapping too: its index, not its order, says what pays.
    if hasattr(given, "items") and getattr(given, "ndim", 1) == 1:
        amounts = {as_label(label): amount for label, amount in given.items()}
        for label in amounts:
            if label not in labels:
                raise ValueError(
                    f"{name} names {label!r}, which is not among the {what} {show(labels)}"
                )
        given = [amounts.get(label, 0.0) for label in labels]
    return as_table(name, given)


def _hidden_reward(given: Any, spaces: Spaces, shapes: Shapes) -> Any:
    if given is None:
        return None
    table = as_table("hidden_reward", given)
    table = table[:, :, None, None] if table.ndim == 2 else table
    if spaces.channels:
        shapes.sizes["O"] = 1
    shapes.check("hidden_reward", table, "ASSO", extra_steps=0, broadcast=True)
    return table


def _emitted_rewards(reward_values: Any) -> tuple[float, ...] | None:
    if reward_values is None:
        return None
    rewards = as_reward_values(reward_values)
    if len(rewards) < len(reward_values) or (np.diff(np.asarray(reward_values, float)) < 0).any():
        raise ValueError(f"reward_values must be distinct and rising, not {reward_values!r}")
    return rewards


def _terminal_indices(terminal: Any, labels: Labels, initial: Any) -> tuple[int, ...]:
    indices = set()
    listed = isinstance(terminal, Iterable) and not isinstance(terminal, str)
    for state in map(as_label, terminal if listed else () if terminal is None else [terminal]):
        if isinstance(state, bool) or state not in labels:
            raise ValueError(f"terminal names {state!r}, which is not among {show(labels)}")
        index = labels.index(state)
        if not is_traced(initial) and initial[index] > 0:
            raise ValueError(f"initial[{index}] is positive, but state {state!r} is terminal")
        indices.add(index)
    return tuple(sorted(indices))


def _on_device(tables: Any) -> Any:
    # Inside a user's traced function a constant table stays concrete, so it can still be read.
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda own: own if is_traced(own) else jax.device_put(own), tables)
