"""The record of a learning run."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP

if TYPE_CHECKING:
    import pandas as pd


class History(Summarised):
    """One row of metrics per round. `history[3]` is a row and `history["regret"]` a column.

    Every row has `round`, `episodes` (so far) and `return` (the round's mean), with `steps` (so
    far) in a continuing task or under a budget of them. When the environment is a model it also has
    `value` (exact, of what was played), `optimal_value`, `regret` (cumulative and exact) and
    `regret_high`, which is larger than `regret` only if the optimum could not be certified. The
    learner adds its own columns.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._rows = tuple(dict(row) for row in rows)

    @property
    def columns(self) -> list[str]:
        """The names of the metrics."""
        return list(dict.fromkeys(name for row in self._rows for name in row))

    def to_dataframe(self) -> "pd.DataFrame":
        """One row per round and one column per metric."""
        import pandas as pd

        return pd.DataFrame(list(self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(dict, self._rows)

    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, str):
            if index not in self.columns:
                raise KeyError(f"the history has no {index!r}; it has {self.columns}")
            return np.array([row.get(index, np.nan) for row in self._rows])
        return History(self._rows[index]) if isinstance(index, slice) else dict(self._rows[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self._rows == other._rows

    def _facts(self) -> dict[str, Any]:
        last = self._rows[-1] if self._rows else {}
        return {"rounds": len(self), **{f"last {k}": v for k, v in last.items() if k != "round"}}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run(Summarised):
    """What `learn` returns.

    Attributes:
        policy: The recommended policy. In an unfinished run it is the best so far, or None.
        model: The learned model, if the learner keeps one.
        data: Every episode drawn, in order; not those given as `data`.
        history: One row of metrics per round.
        value: The recommended policy's exact expected return, if the environment is a model.
        status: What the run showed to be amiss, and what to try; None if nothing.
    """

    policy: Policy | None
    model: POMDP | None
    data: Episodes
    history: History
    value: float | None = None
    status: str | None = None

    def _facts(self) -> dict[str, Any]:
        last = self.history[-1] if len(self.history) else {}
        regret = last.get("regret")
        if regret is not None and last["regret_high"] > regret:
            regret = f"{regret:.6g} to {last['regret_high']:.6g}"
        return {
            "episodes": len(self.data),
            "rounds": len(self.history),
            "model states": self.model and self.model.states,
            "last round's return": last.get("return"),
            "recommended policy's value": self.value,
            "optimal value": last.get("optimal_value"),
            "regret": regret,
            "status": self.status,
        }
