"""The tabular POMDP."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import is_traced, replaced
from omle_jax.base.checks import as_table, check_discount, check_horizon
from omle_jax.base.display import Summarised
from omle_jax.model.covariates import Effects, covariate_values, read_effects, tables_at
from omle_jax.model.emissions import Emission
from omle_jax.model.spaces import Labels, Spaces, as_label, as_labels, as_reward_values, show
from omle_jax.model.tables import (
    EMISSION_AXES as EMISSION_AXES,
    Reward as Reward,
    Shapes,
    by_channel,
    by_observation,
    by_step,
    by_symbol,
    cost_table,
    probabilities,
)

EmissionGiven = Literal["state", "action", "move"]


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
        tables = {
            "initial": probabilities("initial", initial, shapes, "S"),
            "transition": probabilities("transition", transition, shapes, "ASS", 0),
        }
        if emission is None:
            emission = np.ones([shapes.sizes.get(n, 1) for n in EMISSION_AXES[emission_given]])
        # The observations' labels are not known until the emissions have been read.
        actions = as_labels("action_labels", action_labels, shapes.sizes["A"])
        spaces = Spaces((), actions, _emitted_rewards(reward_values), bool(ends))
        read = by_channel if isinstance(emission, Mapping) else by_symbol
        self.spaces, tables["emission"], tables["first_emission"] = read(
            emission, first_emission, observation_labels, emission_given, spaces, shapes
        )
        self.state_labels = as_labels("state_labels", state_labels, shapes.sizes["S"])
        self.terminal = _terminal_indices(terminal, self.state_labels, tables["initial"])
        if slopes is not None or origin is not None:
            covariates, tables["effects"] = read_effects(
                slopes, origin, {name: tables[name].shape for name in ("initial", "transition")}
            )
            self.spaces = dataclasses.replace(self.spaces, covariates=covariates)
        if reward is not None:
            tables["reward"] = by_observation(reward, self.spaces, shapes)
        if cost is not None:
            tables["cost"] = cost_table(cost, self.spaces)
        if hidden_reward is not None:
            table = as_table("hidden_reward", hidden_reward)
            if table.ndim == 2:
                table = table[:, :, None, None]
            if self.spaces.channels:
                shapes.sizes["O"] = 1
            shapes.check("hidden_reward", table, "ASSO", extra_steps=0, broadcast=True)
            tables["hidden_reward"] = table

        tables = jax.tree.map(_on_device, tables)
        self.initial = tables["initial"]
        self.transition = tables["transition"]
        self.emission = tables["emission"]
        self.first_emission = tables.get("first_emission")
        self.reward = tables.get("reward")
        self.cost = tables.get("cost")
        self.hidden_reward = tables.get("hidden_reward")
        self.effects = tables.get("effects")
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
        tables = jax.tree.map(_on_device, tables_at(self, values))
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
    """Refuse anything but the three emission forms."""
    if emission_given not in tuple(EMISSION_AXES):
        raise ValueError(
            f'emission_given must be "state", "action" or "move", not {emission_given!r}'
        )


def step_tables(model: POMDP) -> dict[str, int]:
    """The step-dependent tables' names, each with how many steps it has beyond the horizon."""
    emission = jax.tree.leaves(model.emission, lambda node: isinstance(node, Emission))[0]
    stepped = {
        "transition": model.transition.ndim > 3,
        "emission": by_step(emission, model.emission_given),
        "reward": any(table.ndim > 1 for table in jax.tree.leaves(model.reward)),
        "hidden_reward": model.hidden_reward is not None and model.hidden_reward.ndim > 4,
    }
    longer = "reward", "emission" * (model.emission_given == "state")
    return {name: int(name in longer) for name in stepped if stepped[name]}


def check_model(model: Any) -> None:
    """Refuse anything but a POMDP, pointing to `.model` where a result was passed."""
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
    changes: dict[str, Any] = {}
    if reward is not None:
        model = replaced(model, reward=None, hidden_reward=None)
    if horizon is not None:
        horizon = check_horizon(horizon)
        model = shortened(model, horizon)
    shapes = Shapes(horizon or model.horizon)
    if reward is not None:
        changes["reward"] = jax.tree.map(_on_device, by_observation(reward, model.spaces, shapes))
    if cost is not None:
        changes["cost"] = _on_device(cost_table(cost, model.spaces))
    if shapes.horizon is None:
        raise ValueError("the model has no horizon; pass horizon=, the number of actions")
    if discount is not None:
        changes["discount"] = check_discount(discount)
    return replaced(model, horizon=shapes.horizon, **changes)


def shortened(model: POMDP, horizon: int) -> POMDP:
    """The model with its step-dependent tables cut to `horizon` actions."""
    return replaced(model, **{name: _cut(model, name, horizon) for name in step_tables(model)})


def reward_table(reward: Reward, spaces: Spaces, horizon: int) -> Any:
    """A user's reward by observation as a checked table, `[O]` or `[horizon + 1, O]`."""
    return by_observation(reward, spaces, Shapes(horizon))


def _cut(model: POMDP, name: str, horizon: int) -> Any:
    """The first steps of a step-dependent table, or of each channel's."""
    extra, tables = step_tables(model)[name], getattr(model, name)
    rank = 2 if name == "reward" else 0  # only some channels' rewards may have a step axis

    def cut(table: Any) -> Any:
        if table.ndim >= rank and len(table) < horizon + extra:
            raise ValueError(
                f"horizon is {horizon}, but the model's {name} changes with the step and "
                f"covers only {len(table) - extra} actions"
            )
        longer = table.ndim >= rank and len(table) > horizon + extra
        return table[: horizon + extra] if longer else table

    return jax.tree.map(cut, tables)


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


def _on_device(table: Any) -> Any:
    if is_traced(table):
        return table
    # Inside a user's traced function a constant table stays concrete, so it can still be read.
    with jax.ensure_compile_time_eval():
        return jax.device_put(table)
