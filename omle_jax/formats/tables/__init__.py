"""Logs as tables. `reader.py` is the place to start.

A table becomes columns (`sources`, `text`), the columns are put in order of episode and step
(`layouts`, with `ids`, `steps` and `wide`), and their cells become labels (`labels`, `bins`).
"""

from omle_jax.formats.tables.reader import read_episodes

__all__ = ["read_episodes"]
