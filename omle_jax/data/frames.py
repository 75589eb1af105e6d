"""Episodes as a DataFrame, and what a log called its rows, so that answers join back to it."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from omle_jax.data.columns import TERMINATED, UNSEEN, offsets, positions_within, spans
from omle_jax.model.spaces import Labels, as_label

if TYPE_CHECKING:
    import pandas as pd

    from omle_jax.data.episodes import Episodes

_RESERVED = ("episode", "step", "action", "reward", "terminated", "id")


@dataclasses.dataclass(frozen=True, eq=False)
class RowIndex:
    """The log's own step for each of the T + N observations, in the order of `Episodes.rows`.

    It stays on the host: a JAX transformation gives back an empty one, so that logs with other
    dates share a compilation.

    Attributes:
        key: The name and the `type_name` of each column that makes up an episode's id.
        codes: `[T + N]` indices into `values`, with -1 where the log has no such row. None if the
            log has no steps of its own.
        values: The distinct steps: numbers, or text as objects. Dates, durations and periods are
            counts of their unit.
        dtype: The `type_name` that gives `values` back as the log had them.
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
        values: Any = self.values
        return {
            "key_columns": list(self.key),
            "step_codes": self.codes,
            "step_values": values.tolist()
            if values is not None and values.dtype == object
            else values,
            "step_type": self.dtype,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], steps: np.ndarray) -> "RowIndex":
        """The inverse of `to_record`, for episodes of `steps` actions."""
        key = tuple(map(as_label, record["key_columns"]))
        codes, values = record["step_codes"], record["step_values"]
        if codes is None:
            return cls(key)
        values = np.array(values, object) if isinstance(values, list) else values
        fits = codes.shape == (steps.sum() + len(steps),) and codes.dtype.kind == "i"
        if not fits or ((codes < -1) | (codes >= len(values))).any():
            raise ValueError("step_codes does not fit the episodes")
        return cls(key, codes, values, record["step_type"])


jax.tree_util.register_pytree_node(RowIndex, lambda _: ((), None), lambda *_: RowIndex())


def type_name(cells: Any) -> str:
    """What `unpacked` needs to know of a pandas Index whose cells are not plain; else ""."""
    if cells is None:
        return ""
    if cells.dtype.kind in "mM" or cells.inferred_type == "period" or cells.dtype == np.float32:
        return str(cells.dtype)
    return cells.inferred_type if cells.inferred_type in ("date", "time") else ""


def packed(cells: Any) -> np.ndarray:
    """A pandas Index as the `values` of a `RowIndex`."""
    if getattr(cells, "asi8", None) is not None:
        return cells.asi8
    numeric = cells.dtype.kind in "iuf"
    return cells.to_numpy() if numeric else np.array(list(map(str, cells)), object)


def unpacked(values: Any, dtype: str) -> Any:
    """Counts, or the text of cells, as a pandas Index of the type that the log had."""
    import pandas as pd

    cells = pd.Index(list(values) if values.dtype == object else values, tupleize_cols=False)
    if dtype in ("date", "time"):
        return pd.Index([getattr(pd.Timestamp(text), dtype)() for text in cells])
    if dtype in ("", "object"):
        return cells
    kind = pd.api.types.pandas_dtype(dtype)
    if isinstance(kind, pd.PeriodDtype) and values.dtype != object:
        return pd.PeriodIndex.from_ordinals(values, freq=kind.freq)
    if kind.kind == "M" and values.dtype == object:
        zoned = isinstance(kind, pd.DatetimeTZDtype)
        cells = pd.to_datetime(cells, format="ISO8601", utc=zoned)
    return cells.astype(kind)


def episodes_frame(data: "Episodes") -> "pd.DataFrame":
    """The layout that `read_episodes` reads by default; `docs/tables.md` lists the columns."""
    import pandas as pd

    spaces, ids, steps = data.spaces, data.ids, np.asarray(data.steps)
    owner, step = np.arange(len(steps)).repeat(steps + 1), positions_within(steps + 1)
    kept = (step > 0) | has_opening_rows(data)

    def by_row(values: Any, extra: int, _: Any) -> np.ndarray:
        return (values if extra else np.insert(values, offsets(steps), -1, axis=0))[kept]

    rows: Any = data.rows().each(by_row)
    owner, step, repeated = owner[kept], step[kept], len(set(ids)) < len(ids)
    columns: dict[Any, Any] = {"episode": owner if repeated else labelled(owner, ids), "step": step}
    if spaces.actions != range(1):
        columns["action"] = labelled(rows.actions, spaces.actions)
    if spaces.channels is None:
        columns["observation"] = labelled(rows.observations, spaces.observations)
    for place, (name, labels) in enumerate(spaces.channels or ()):
        columns[f"observation {name}" if name in _RESERVED else name] = (
            rows.measurements[:, list(spaces.measured).index(name)]
            if name in spaces.measured
            else labelled(rows.observations[:, place], labels)
        )
    for place, own in enumerate(spaces.covariates or ()):
        values = rows.covariates[:, place]
        title = f"covariate {own.name}" if own.name in (*_RESERVED, *columns) else own.name
        columns[title] = labelled(values.astype(int), own.levels) if own.levels else values
    if rows.rewards is not None:
        columns["reward"] = np.where(step > 0, rows.rewards, np.nan)
    if (data.endings != UNSEEN).any():
        ending = np.where(step == steps[owner], np.asarray(data.endings)[owner], 0)
        columns["terminated"] = pd.arrays.BooleanArray(ending == TERMINATED, ending == UNSEEN)
    if rows.states is not None:
        columns["hidden state" if "state" in columns else "state"] = rows.states
    if repeated:
        columns["id"] = labelled(owner, ids)
    return pd.DataFrame(columns)


def has_opening_rows(data: "Episodes") -> bool:
    """Whether a table of these episodes needs rows for step 0, which comes before any action."""
    if data.spaces.actions == range(1) or (data.steps == 0).any():
        return True
    rows, opening = data.rows(), offsets(np.asarray(data.steps) + 1)
    values = np.zeros(len(rows.observations)) if rows.covariates is None else rows.covariates
    changes = values[opening] != values[opening + 1]
    return bool(changes.any() or (rows.observations[opening] >= 0).any())


def labelled(indices: np.ndarray, labels: Labels) -> Any:
    """Labels by index, missing where it is -1. Whole numbers stay whole beside missing ones."""
    import pandas as pd

    column = pd.Series(list(labels), dtype=object)
    if len(set(map(type, labels))) == 1:
        column = column.infer_objects()
    if column.dtype == object:
        return np.append(column.to_numpy(), np.array([None]))[indices]
    if (indices < 0).any() and column.dtype.kind in "iub":
        column = column.convert_dtypes()
    return column.array.take(indices, allow_fill=True)
