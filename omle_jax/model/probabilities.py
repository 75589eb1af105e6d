"""Users' probability tables, checked, and the spaces that their emissions imply."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from omle_jax.base.checks import as_distributions, as_table
from omle_jax.model.shapes import Shapes
from omle_jax.model.spaces import Spaces, as_labels

EMISSION_AXES = {"state": "SO", "action": "ASO", "move": "ASSO"}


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
    for argument, mapping in (("first_emission", first), ("observation_labels", labels)):
        if mapping is not None and (not isinstance(mapping, Mapping) or set(mapping) != set(names)):
            raise ValueError(f"{argument} must be a mapping with the channels {names}")
    tables, firsts, channels = OrderedDict(), OrderedDict(), []
    for name in (*names, *outcomes):
        shapes.sizes.pop("O", None)
        if name in outcomes:
            shapes.sizes["O"] = len(outcomes[name])
        tables[name] = probabilities(
            f"emission[{name!r}]", emission[name], shapes, EMISSION_AXES[given], given == "state"
        )
        if name in outcomes:
            continue
        if first is not None:
            firsts[name] = probabilities(f"first_emission[{name!r}]", first[name], shapes, "SO")
        own = labels and labels[name]
        channels.append((name, as_labels(f"observation_labels[{name!r}]", own, shapes.sizes["O"])))
    if len({table.ndim for table in tables.values()}) > 1:
        raise ValueError("either every channel's emission changes with the step, or none does")
    return dataclasses.replace(spaces, channels=tuple(channels)), tables, firsts or None
