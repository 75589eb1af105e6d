"""The tabular POMDP."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from omle_jax.base.arrays import is_traced, replaced
from omle_jax.base.checks import as_table, check_discount, check_distributions, check_horizon
from omle_jax.base.display import Summarised
from omle_jax.model.shapes import Shapes
from omle_jax.model.spaces import Labels, Spaces, as_label, as_labels, as_reward_values, show

EmissionGiven = Literal["state", "action", "move"]
Reward = ArrayLike | Mapping[Any, float] | list[Any]

EMISSION_AXES = {"state": "SO", "action": "ASO", "move": "ASSO"}


class POMDP(Summarised, eqx.Module):
    """A partially observable Markov decision process with S states, A actions and O observations.

    The last axis of every probability table sums to 1. A table that changes with the step has one
    more axis, in front. Values are checked unless they are traced.

    Args:
        initial: `[S]`, the distribution of the first state.
        transition: `[A, S, S]` or `[horizon, A, S, S]`.
        emission: By `emission_given`. "state": `[S, O]` or `[horizon + 1, S, O]`. "action":
            `[A, S, O]`, by the state arrived in. "move": `[A, S, S, O]`. The last two may have
            `horizon` in front.
        reward: Reward by observation: `[O]`, `[horizon + 1, O]`, or a mapping from label to
            reward, in which a label left out pays 0. The first observation pays too.
        horizon: The number of actions in an episode. A step-dependent table implies it.
        discount: From 0 to 1. The first action's reward is not discounted.
        emission_given: What an observation depends on: "state", "action" or "move".
        first_emission: `[S, O]`, for the first observation of an "action" or "move" model. Left
            out, nothing is seen before the first action.
        hidden_reward: Reward that depends on hidden state, in place of `reward`: `[A, S]` by the
            state left, or `[A, S, S, O]` or `[horizon, A, S, S, O]`; an axis may have size 1.
        terminal: The states, by label, that end the episode on arrival.
        state_labels: S names for the states. Left out, they are the indices.
        action_labels: A names for the actions.
        observation_labels: O names for the observations.
        reward_values: R rising rewards that are emitted with the observation, as in a model learned
            from them. The last axis of `emission` is then `[O, R]`, flattened.
        ends: Whether the ending is emitted too. The last axis is then `[O, R, 2]`, flattened.
    """

    initial: Float[Array, " S"]
    transition: Float[Array, "*horizon A S S"]
    emission: Float[Array, "*given S symbols"]
    first_emission: Float[Array, "S O"] | None
    reward: Float[Array, "*steps O"] | None
    hidden_reward: Float[Array, "*horizon #A #S #S #O"] | None
    discount: float
    horizon: int | None = eqx.field(static=True)
    emission_given: EmissionGiven = eqx.field(static=True)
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
        hidden_reward: Any = None,
        terminal: Any = (),
        state_labels: Any = None,
        action_labels: Any = None,
        observation_labels: Any = None,
        reward_values: Any = None,
        ends: bool = False,
    ) -> None:
        check_emission_given(emission_given)
        if first_emission is not None and emission_given == "state":
            raise ValueError('first_emission needs emission_given="action" or "move"')
        if hidden_reward is not None and (reward is not None or reward_values is not None):
            raise ValueError("hidden_reward cannot be combined with reward or reward_values")
        given = {"initial": initial, "transition": transition, "emission": emission}
        if first_emission is not None:
            given["first_emission"] = first_emission
        tables = {name: as_table(name, table) for name, table in given.items()}

        shapes = Shapes(None if horizon is None else check_horizon(horizon))
        shapes.check("initial", tables["initial"], "S")
        shapes.check("transition", tables["transition"], "ASS", extra_steps=0)
        extra_steps = int(emission_given == "state")
        shapes.check("emission", tables["emission"], EMISSION_AXES[emission_given], extra_steps)
        rewards = _emitted_rewards(reward_values)
        parts = len(rewards or (0,)) * (1 + bool(ends))
        if shapes.sizes["O"] % parts:
            raise ValueError(
                f"the last axis of emission has size {shapes.sizes['O']}, but reward_values and "
                f"ends make it a multiple of {parts}"
            )
        shapes.sizes["O"] //= parts
        if first_emission is not None:
            shapes.check("first_emission", tables["first_emission"], "SO")
        for name, table in tables.items():
            check_distributions(name, table)

        self.spaces = Spaces(
            as_labels("observation_labels", observation_labels, shapes.sizes["O"]),
            as_labels("action_labels", action_labels, shapes.sizes["A"]),
            rewards,
            bool(ends),
        )
        self.state_labels = as_labels("state_labels", state_labels, shapes.sizes["S"])
        self.terminal = _terminal_indices(terminal, self.state_labels, tables["initial"])
        if reward is not None:
            tables["reward"] = _by_observation(reward, self.spaces, shapes)
        if hidden_reward is not None:
            table = as_table("hidden_reward", hidden_reward)
            if table.ndim == 2:
                table = table[:, :, None, None]
            shapes.check("hidden_reward", table, "ASSO", extra_steps=0, broadcast=True)
            tables["hidden_reward"] = table

        tables = {name: _on_device(table) for name, table in tables.items()}
        self.initial = tables["initial"]
        self.transition = tables["transition"]
        self.emission = tables["emission"]
        self.first_emission = tables.get("first_emission")
        self.reward = tables.get("reward")
        self.hidden_reward = tables.get("hidden_reward")
        self.discount = check_discount(discount)
        self.horizon = shapes.horizon
        self.emission_given = emission_given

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
        return self.emission_given == "state" or self.first_emission is not None

    def _facts(self) -> dict[str, Any]:
        def counted(labels: Labels) -> str:
            return str(len(labels)) + ("" if isinstance(labels, range) else f" {show(labels)}")

        paid = (
            "by observation" if self.reward is not None
            else "by hidden state" if self.hidden_reward is not None
            else f"emitted, one of {show(self.spaces.rewards)}" if self.spaces.rewards
            else "none"
        )  # fmt: skip
        return {
            "states": counted(self.state_labels),
            "actions": counted(self.spaces.actions),
            "observations": counted(self.spaces.observations),
            "emission given": self.emission_given,
            "tables": "stationary" if self.stationary else "step-dependent",
            "reward": paid,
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
    ranks = {
        "transition": (3, 0),
        "emission": (len(EMISSION_AXES[model.emission_given]), model.emission_given == "state"),
        "reward": (1, 1),
        "hidden_reward": (4, 0),
    }
    return {
        name: int(extra)
        for name, (rank, extra) in ranks.items()
        if getattr(model, name) is not None and getattr(model, name).ndim > rank
    }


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
) -> POMDP:
    """The model with a caller's horizon, discount and reward in place of its own.

    The result always has a horizon. Step-dependent tables are cut to it.
    """
    check_model(model)
    changes: dict[str, Any] = {}
    if reward is not None:
        model = replaced(model, reward=None, hidden_reward=None)
    if horizon is not None:
        horizon = check_horizon(horizon)
        for name, extra in step_tables(model).items():
            table = getattr(model, name)
            if len(table) < horizon + extra:
                raise ValueError(
                    f"horizon is {horizon}, but the model's {name} changes with the step and "
                    f"covers only {len(table) - extra} actions"
                )
            if len(table) > horizon + extra:
                changes[name] = table[: horizon + extra]
    shapes = Shapes(horizon or model.horizon)
    if reward is not None:
        changes["reward"] = _on_device(_by_observation(reward, model.spaces, shapes))
    if shapes.horizon is None:
        raise ValueError("the model has no horizon; pass horizon=, the number of actions")
    if discount is not None:
        changes["discount"] = check_discount(discount)
    return replaced(model, horizon=shapes.horizon, **changes)


def reward_table(reward: Reward, spaces: Spaces, horizon: int) -> Any:
    """A user's reward by observation as a checked table, `[O]` or `[horizon + 1, O]`."""
    return _by_observation(reward, spaces, Shapes(horizon))


def _by_observation(reward: Reward, spaces: Spaces, shapes: Shapes) -> Any:
    # A pandas Series is a mapping too: its index, not its order, says what pays.
    if hasattr(reward, "items") and getattr(reward, "ndim", 1) == 1:
        paid = {}
        for label, value in reward.items():
            if as_label(label) not in spaces.observations:
                raise ValueError(
                    f"reward names {label!r}, which is not among the observations "
                    f"{show(spaces.observations)}"
                )
            paid[as_label(label)] = value
        reward = [paid.get(label, 0.0) for label in spaces.observations]
    table = as_table("reward", reward)
    shapes.sizes["O"] = len(spaces.observations)
    shapes.check("reward", table, "O", extra_steps=1)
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


def _on_device(table: Any) -> Any:
    if is_traced(table):
        return table
    # Inside a user's traced function a constant table stays concrete, so it can still be read.
    with jax.ensure_compile_time_eval():
        return jax.device_put(table)
