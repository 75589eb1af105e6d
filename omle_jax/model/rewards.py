"""Users' rewards and costs, given by position or by label, as checked tables."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from jaxtyping import ArrayLike

from omle_jax.base.checks import as_table
from omle_jax.model.shapes import Shapes
from omle_jax.model.spaces import Labels, Spaces, as_label, show

Reward = ArrayLike | Mapping[Any, Any] | list[Any]


def by_observation(reward: Reward, spaces: Spaces, shapes: Shapes) -> Any:
    """`[O]` or `[horizon + 1, O]`; with channels, one such table for each."""
    if spaces.channels is None:
        return _table("reward", reward, "observations", spaces.observations, shapes)
    channels = dict(spaces.channels)
    if not isinstance(reward, Mapping) or not all(name in channels for name in reward):
        name, labels = spaces.channels[0]
        raise ValueError(
            f"reward must map some of the channels {list(channels)} to what their labels pay, as "
            f"in { {name: {labels[0]: 1.0}} }, not {reward!r}"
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
    table = _listed(name, given, what, labels)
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
