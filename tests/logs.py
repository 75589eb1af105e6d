"""Small tables for the tests of the reader."""

import tempfile
from pathlib import Path

import omle_jax as om


def read(table, **keywords):
    """Episodes from a DataFrame, or from the text or bytes of a file."""
    if not isinstance(table, str | bytes):
        return om.read_episodes(table, **keywords)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.txt")
        path.write_bytes(table if isinstance(table, bytes) else table.encode())
        return om.read_episodes(path, **keywords)


def seen(data):
    """Each episode's observations in labels, as tuples if there are channels."""
    channels = data.spaces.channels

    def label(index):
        if not channels:
            return (*data.spaces.observations, None)[index]
        return tuple((*labels, None)[at] for (_, labels), at in zip(channels, index, strict=True))

    rows = zip(data.observations, data.steps, strict=True)
    return [list(map(label, row[: steps + 1])) for row, steps in rows]


def contents(data):
    """Each episode in labels, which is all that a user can tell of it."""
    return [
        (
            name,
            labels,
            [data.spaces.actions[a] for a in data.actions[n, :steps]],
            None if data.rewards is None else list(map(str, data.rewards[n, :steps])),
            data.endings[n],
        )
        for n, (name, labels, steps) in enumerate(
            zip(data.ids, seen(data), data.steps, strict=True)
        )
    ]
