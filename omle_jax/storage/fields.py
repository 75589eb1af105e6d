"""The fields that several kinds of record share: arrays, labels and spaces."""

from typing import Any

import jax
import numpy as np

from omle_jax.model.spaces import Labels, Spaces, as_label, as_labels, as_reward_values

Record = dict[str, Any]


def array_field(values: Any) -> np.ndarray | None:
    """An array, or its absence, as a record holds it."""
    return None if values is None else np.asarray(values)


def checked(
    record: Record,
    name: str,
    kinds: str,
    shape: tuple[int | None, ...],
    least: float | None = None,
    beyond: Any = np.inf,
) -> np.ndarray:
    """An array field, given its dtype's kinds, its shape (None: any size) and its range."""
    array = record[name]
    fits = array.ndim == len(shape) and all(
        size in (None, found) for size, found in zip(shape, array.shape, strict=True)
    )
    if not fits or array.dtype.kind not in kinds:
        raise ValueError(
            f"{name} is {array.dtype} of shape {list(array.shape)}, which does not fit the rest"
        )
    if least is not None and not ((least <= array) & (array < beyond)).all():
        raise ValueError(f"{name} holds values out of range, from {array.min()} to {array.max()}")
    return array


def spaces_fields(spaces: Spaces) -> Record:
    """The fields that describe `spaces`."""
    channels = [[_saveable(name), labels_field(own)] for name, own in spaces.channels or ()]
    return {
        "observation_labels": None if channels else labels_field(spaces.observations),
        "action_labels": labels_field(spaces.actions),
        "reward_values": None if spaces.rewards is None else list(spaces.rewards),
        "ends": bool(spaces.ends),
        "channels": channels or None,
        "open_observations": bool(spaces.open_observations),
        "open_rewards": bool(spaces.open_rewards),
    }


def read_spaces(record: Record) -> Spaces:
    """The inverse of `spaces_fields`. Version 1 lacks the last three."""
    seen, rewards = record["observation_labels"], record["reward_values"]
    channels = tuple(
        (as_label(name), as_labels(f"channel {name!r}", own))
        for name, own in record.get("channels") or ()
    )
    is_open = bool(record.get("open_observations"))
    return Spaces(
        () if channels or (is_open and not seen) else as_labels("observation_labels", seen),
        as_labels("action_labels", record["action_labels"]),
        None if rewards is None else as_reward_values(rewards),
        bool(record["ends"]),
        channels or None,
        is_open,
        bool(record.get("open_rewards")),
    )


def labels_field(labels: Labels) -> int | list[Any]:
    """The number of plain indices, or else the labels."""
    return len(labels) if isinstance(labels, range) else list(map(_saveable, labels))


def _saveable(label: Any) -> Any:
    for part in jax.tree.leaves(label):
        if not isinstance(part, int | float | str):
            raise ValueError(
                f"the label {part!r} cannot be saved; labels must be numbers, text, True, False "
                "or tuples of those"
            )
    return label
