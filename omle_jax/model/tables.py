"""Users' tables, checked against each other, and the spaces that they imply."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from omle_jax.base.checks import as_distributions, as_table
from omle_jax.model.emissions import Emission
from omle_jax.model.spaces import Labels, Measured, Spaces, as_label, as_labels, show

Reward = ArrayLike | Mapping[Any, Any] | list[Any]

EMISSION_AXES = {"state": "SO", "action": "ASO", "move": "ASSO"}
# A measurement depends on the state reached, and never on the state left.
MEASUREMENT_AXES = {"state": "S", "action": "AS", "move": "AS"}


class Shapes:
    """The sizes seen so far, against which each further table is checked."""

    def __init__(self, horizon: int | None) -> None:
        self.horizon = horizon
        self.sizes: dict[str, int] = {}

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
    name: str, values: Any, shapes: Shapes, axes: str, extra_steps: int | None = None
) -> Any:
    """A table of distributions with these `axes`, as `Shapes.check` takes them."""
    table = as_table(name, values)
    shapes.check(name, table, axes, extra_steps)
    return as_distributions(name, table)


def by_symbol(
    emission: Any, first: Any, labels: Any, given: str, spaces: Spaces, shapes: Shapes
) -> tuple[Spaces, Any, Any]:
    """The spaces, emission and first emission of a model without channels."""
    emission = probabilities("emission", emission, shapes, EMISSION_AXES[given], given == "state")
    parts = len(spaces.rewards or (0,)) * (1 + spaces.ends)
    if shapes.sizes["O"] % parts:
        raise ValueError(
            f"the last axis of emission has size {shapes.sizes['O']}, but reward_values and "
            f"ends make it a multiple of {parts}"
        )
    shapes.sizes["O"] //= parts
    if first is not None:
        first = probabilities("first_emission", first, shapes, "SO")
    labels = as_labels("observation_labels", labels, shapes.sizes["O"])
    return dataclasses.replace(spaces, observations=labels), emission, first


def by_channel(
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
            return probabilities(f"{argument}[{name!r}]", table, shapes, EMISSION_AXES[form], steps)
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
    if len({by_step(table, given) for table in tables.values()}) > 1:
        raise ValueError("either every channel's emission changes with the step, or none does")
    return dataclasses.replace(spaces, channels=tuple(channels)), tables, firsts or None


def by_step(emission: Any, given: str) -> bool:
    """Whether one channel's emission has a step axis."""
    axes = MEASUREMENT_AXES if isinstance(emission, Emission) else EMISSION_AXES
    return len(emission.shape) > len(axes[given])


def by_observation(reward: Reward, spaces: Spaces, shapes: Shapes) -> Any:
    """`[O]` or `[horizon + 1, O]`; with channels, one such table for each.

    A measurement's has one entry: what each unit of its reading pays.
    """
    if spaces.channels is None:
        return _table("reward", reward, "observations", spaces.observations, shapes)
    channels = dict(spaces.channels)
    if not isinstance(reward, Mapping) or not all(name in channels for name in reward):
        name, labels = spaces.channels[0]
        example = {name: 1.0 if name in spaces.measured else {labels[0]: 1.0}}
        raise ValueError(
            f"reward must map some of the channels {list(channels)} to what they pay, as in "
            f"{example}, not {reward!r}"
        )
    return OrderedDict(
        (name, _table(f"reward[{name!r}]", reward.get(name, {}), "labels", labels, shapes))
        for name, labels in channels.items()
    )


def cost_table(cost: Reward, spaces: Spaces) -> Any:
    """What each action costs, as `[A]`."""
    table = _listed("cost", cost, "actions", spaces.actions)
    shapes = Shapes(None)
    shapes.sizes["A"] = len(spaces.actions)
    shapes.check("cost", table, "A")
    return table


def _table(name: str, given: Any, what: str, labels: Labels, shapes: Shapes) -> Any:
    if isinstance(labels, Measured) and isinstance(given, Mapping) and given:
        raise ValueError(f"{name} must be a number: what each unit of the reading pays")
    table = _listed(name, given, what, labels)
    table = table[None] if isinstance(labels, Measured) and np.ndim(table) == 0 else table
    shapes.sizes["O"] = len(labels)
    shapes.check(name, table, "O", extra_steps=1)
    return table


def _listed(name: str, given: Any, what: str, labels: Labels) -> Any:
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
