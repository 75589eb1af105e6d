"""A checkpoint's part of each migration: its settings and its learner's state, changed in place."""

import inspect
import numbers
from typing import Any

from omle_jax.storage.settings import made_from

# Fields that version 2's checksums left out while they were unset, and fields that it lacked.
_OPTIONAL_IN_2 = {"cost", "first_unseen", "channels", "open_observations", "open_rewards"}
_ADDED_IN_3 = {"effects", "covariates", "planned_for"}


def from_version_1(run: dict[str, Any], extras: dict[str, Any]) -> None:
    """Version 1 had no costs."""
    extras["settings"]["cost"] = "None"


def from_version_2(run: dict[str, Any], extras: dict[str, Any]) -> None:
    """Version 2 had only a budget of episodes, among its settings, and a policy only at the end.

    A checksum cannot be brought up to date, so `fields` says how to make one like it. The
    learner's state is dropped, and is worked out again from the episodes.
    """
    settings = extras["settings"]
    budget = [int(settings.pop("episodes")), None, None]
    settings["data"] = "None"
    extras.update(budget=budget, planned=budget, seconds=0.0, finished=run["policy"] is not None)
    extras.update(state=None, learned=0, position=None, fields=_fields_of_version_2)


def _fields_of_version_2(value: Any) -> dict[str, Any]:
    found = made_from(value)
    if inspect.isfunction(value):
        held = found["closure"].items()
        del found["globals"]
        found["closure"] = {name: item for name, item in held if isinstance(item, numbers.Number)}
    optional = _OPTIONAL_IN_2 | (_ADDED_IN_3 if "omle_jax" in type(value).__module__ else set())
    unset = {name for name, item in found.items() if item is None or item is False}
    return {name: item for name, item in found.items() if name not in unset & optional}
