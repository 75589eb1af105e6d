"""Brings a saved file to today's format as it is opened. No other code knows of versions.

Each function takes a file of one version to the next, in place. A change to the format adds a
function here and files to `tests/saved/`.
"""

import inspect
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from omle_jax.storage.settings import made_from

Record = dict[str, Any]

# Fields that version 2's checksums left out while they were unset, and fields that it lacked.
_OPTIONAL_IN_2 = {"cost", "first_unseen", "channels", "open_observations", "open_rewards"}
_ADDED_IN_3 = {"effects", "covariates", "planned_for"}


def _from_version_1(content: Record, extras: Record) -> None:
    spaces = {"channels": None, "open_observations": False, "open_rewards": False}
    index: Record = {"key_columns": [], "step_codes": None, "step_values": None, "step_type": ""}
    added: dict[str, Record] = {
        "model": {**spaces, "cost": None, "first_unseen": False},
        "policy": spaces,
        "episodes": {**spaces, **index, "first": None},
        "run": {"status": None},
    }
    for record in _records(content):
        record.update(added[record["kind"]])
    if "settings" in extras:
        extras["settings"]["cost"] = "None"


def _from_version_2(content: Record, extras: Record) -> None:
    added: dict[str, Record] = {
        "model": {"effects": None},
        "policy": {"planned_for": None},
        "episodes": dict.fromkeys(("masks", "measurements", "covariates", "states")),
    }
    for record in _records(content):
        record.update(added.get(record["kind"], {}), covariates_used=[])
        if record["kind"] == "episodes":
            # Episodes that lay end to end held their first observations apart.
            first, steps = record.pop("first"), record["steps"]
            record["end_to_end"] = first is not None
            if first is not None:
                seen = np.insert(record["observations"], steps.cumsum() - steps, first, axis=0)
                record["observations"] = seen
    if "settings" in extras:
        # A checkpoint had only a budget of episodes, among its settings, and a policy only at the
        # end. Its learner's state is dropped, and is worked out again from the episodes.
        budget = [int(extras["settings"].pop("episodes")), None, None]
        extras["settings"]["data"] = "None"
        extras.update(budget=budget, planned=budget, finished=content["policy"] is not None)
        extras.update(seconds=0.0, state=None, learned=0, position=None, fields=fields_of_version_2)


def fields_of_version_2(value: Any) -> dict[str, Any]:
    """What its checksums were made of, since one cannot be brought up to date."""
    found = made_from(value)
    if inspect.isfunction(value):
        held = found["closure"].items()
        del found["globals"]
        found["closure"] = {name: item for name, item in held if isinstance(item, numbers.Number)}
    optional = _OPTIONAL_IN_2 | (_ADDED_IN_3 if "omle_jax" in type(value).__module__ else set())
    unset = {name for name, item in found.items() if item is None or item is False}
    return {name: item for name, item in found.items() if name not in unset & optional}


_MIGRATIONS = (_from_version_1, _from_version_2)
VERSION = len(_MIGRATIONS) + 1


def migrate(version: int, content: Record, extras: Record) -> None:
    """Bring the content of a file, and a checkpoint's extras, from `version` to `VERSION`."""
    for migration in _MIGRATIONS[version - 1 :]:
        migration(content, extras)


def _records(content: Record) -> Iterator[Record]:
    """A record and, for a run, those of its parts."""
    yield content
    if content["kind"] == "run":
        yield from filter(None, (content["policy"], content["model"], content["data"]))
