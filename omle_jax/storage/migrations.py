"""Brings a saved file to today's format as it is opened. No other code knows of versions.

Each function takes a file of one version to the next, in place. A change to the format adds a
function here and files to `tests/saved/`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from omle_jax.storage import old_checkpoints

Record = dict[str, Any]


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
        old_checkpoints.from_version_1(content, extras)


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
        old_checkpoints.from_version_2(content, extras)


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
