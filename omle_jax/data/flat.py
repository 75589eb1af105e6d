"""`Flat`, until its last users take `Columns`."""

from typing import Any, NamedTuple

import numpy as np

from omle_jax.data.columns import (  # noqa: F401
    TERMINATED,
    UNSEEN,
    WENT_ON,
    offsets,
    positions_within,
    spans,
)


class Flat(NamedTuple):
    first: Any
    observations: Any
    actions: Any
    rewards: Any
    steps: Any

    @classmethod
    def of_rows(cls, rows: Any, actions: Any, rewards: Any, steps: Any) -> "Flat":
        opening = offsets(steps + 1)
        return cls(rows[opening], np.delete(rows, opening, axis=0), actions, rewards, steps)

    @property
    def starts(self) -> Any:
        return offsets(self.steps)

    def rows(self) -> np.ndarray:
        return np.insert(np.asarray(self.observations), self.starts, self.first, axis=0)
