"""A checkpoint's part of each migration: its settings and its learner's state, changed in place."""

from typing import Any


def from_version_1(run: dict[str, Any], extras: dict[str, Any]) -> None:
    """Version 1 had no costs."""
    extras["settings"]["cost"] = "None"


def from_version_2(run: dict[str, Any], extras: dict[str, Any]) -> None:
    """Another release's learner is replayed over the episodes, so its state is dropped."""
    extras["state"] = None
