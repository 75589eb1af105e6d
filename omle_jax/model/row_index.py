"""What a log called its rows, so that answers can be joined back to it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from omle_jax.model.flat import offsets, spans


@dataclasses.dataclass(frozen=True, eq=False)
class RowIndex:
    """The log's own step for each of the T + N observations, in the order of `Flat.rows`.

    It stays on the host: a JAX transformation gives back an empty one, so that logs with other
    dates share a compilation.

    Attributes:
        key: The names of the columns that make up an episode's id, if there are several.
        codes: `[T + N]` indices into `values`, with -1 where the log has no such row. None if the
            log has no steps of its own.
        values: The distinct steps in rising order: numbers, or text as objects. Dates and times
            are counts of their unit.
        dtype: The name of the pandas type that gives `values` back as the log had them.
    """

    key: tuple[Any, ...] = ()
    codes: np.ndarray | None = None
    values: np.ndarray | None = None
    dtype: str = ""

    def take(self, steps: np.ndarray, episodes: Any) -> "RowIndex":
        """The index of some of the episodes, which have `steps` actions each."""
        if self.codes is None:
            return self
        return dataclasses.replace(self, codes=self.codes[spans(np.asarray(steps) + 1, episodes)])

    def first_steps(self, steps: np.ndarray) -> np.ndarray:
        """`[N]`, the code of each episode's first row; zeros if the log has no steps."""
        if self.codes is None:
            return np.zeros(len(steps), np.int32)
        opening = offsets(np.asarray(steps) + 1)
        return self.codes[opening + (self.codes[opening] < 0)]

    @staticmethod
    def join(parts: Sequence["RowIndex"]) -> "RowIndex":
        """The index of joined episodes, as far as their logs are alike."""
        key = parts[0].key if len({part.key for part in parts}) == 1 else ()
        if len({part.dtype for part in parts}) > 1 or not parts[0].dtype:
            return RowIndex(key)
        tables: list[Any] = [part.values for part in parts]
        values, merged = np.unique(np.concatenate(tables), return_inverse=True)
        pieces = np.split(merged, np.cumsum([len(table) for table in tables])[:-1])
        codes = [np.append(new, -1)[part.codes] for new, part in zip(pieces, parts, strict=True)]
        return RowIndex(key, np.concatenate(codes).astype(np.int32), values, parts[0].dtype)

    def to_record(self) -> dict[str, Any]:
        """The fields as JSON values and arrays of numbers."""
        text = self.values is not None and self.values.dtype == object
        return {
            "key_columns": list(self.key),
            "step_codes": self.codes,
            "step_values": self.values.tolist()
            if self.values is not None and text
            else self.values,
            "step_type": self.dtype,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], steps: np.ndarray) -> "RowIndex":
        """The inverse of `to_record`, for episodes of `steps` actions."""
        key, codes, values = (record[name] for name in ("key_columns", "step_codes", "step_values"))
        if codes is None:
            return cls(tuple(key))
        values = np.array(values, object) if isinstance(values, list) else values
        fits = codes.shape == (steps.sum() + len(steps),) and codes.dtype.kind == "i"
        if not fits or ((codes < -1) | (codes >= len(values))).any():
            raise ValueError("step_codes does not fit the episodes")
        return cls(tuple(key), codes, values, record["step_type"])


jax.tree_util.register_pytree_node(RowIndex, lambda _: ((), None), lambda *_: RowIndex())
