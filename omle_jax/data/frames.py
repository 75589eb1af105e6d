"""Episodes as a DataFrame."""

from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.data.columns import TERMINATED, UNSEEN, offsets, positions_within
from omle_jax.model.spaces import Labels

if TYPE_CHECKING:
    import pandas as pd

    from omle_jax.data.episodes import Episodes

_RESERVED = ("episode", "step", "action", "reward", "terminated", "id")


def episodes_frame(data: "Episodes") -> "pd.DataFrame":
    """One row per step, in the layout that `read_episodes` reads by default.

    The columns are `episode`, `step`, `action`, `observation`, `reward`, `terminated` and a
    simulation's hidden `state`, less those that the episodes have nothing for. Step t holds the
    t-th action and what followed it. Step 0, which has no action, is there if any episode needs
    it. Where ids repeat, `episode` is the position and a further column, `id`, has them. Channels
    stand in for `observation`, each under its name, and covariates follow under theirs.
    """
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
