"""Episodes as a DataFrame."""

from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.data.flat import TERMINATED, UNSEEN, Flat, positions_within
from omle_jax.model.spaces import Labels, Spaces

if TYPE_CHECKING:
    import pandas as pd

_RESERVED = ("episode", "step", "action", "reward", "terminated", "id")


def episodes_frame(
    flat: Flat, endings: np.ndarray, spaces: Spaces, ids: list[Any]
) -> "pd.DataFrame":
    """One row per step, in the layout that `read_episodes` reads by default.

    The columns are `episode`, `step`, `action`, `observation`, `reward` and `terminated`, less
    those that the episodes have nothing for. Step t holds the t-th action and what followed it.
    Step 0, which has no action, is there if any episode needs it. Where ids repeat, `episode` is
    the position and a further column, `id`, has them. Channels stand in for `observation`, each
    under its name.
    """
    import pandas as pd

    steps, has_actions = np.asarray(flat.steps), spaces.actions != range(1)
    opens = has_opening_rows(flat, spaces)
    owner, step = np.arange(len(steps)).repeat(steps + opens), positions_within(steps + opens)
    step += not opens
    seen = flat.rows() if opens else np.asarray(flat.observations)

    def by_row(values: Any, blank: float) -> np.ndarray:
        return np.insert(np.asarray(values), flat.starts, blank) if opens else np.asarray(values)

    repeated = len(set(ids)) < len(ids)
    columns: dict[Any, Any] = {"episode": owner if repeated else labelled(owner, ids), "step": step}
    if has_actions:
        columns["action"] = labelled(by_row(flat.actions, -1), spaces.actions)
    if spaces.channels is None:
        columns["observation"] = labelled(seen, spaces.observations)
    for place, (name, labels) in enumerate(spaces.channels or ()):
        title = f"observation {name}" if name in _RESERVED else name
        columns[title] = labelled(seen[:, place], labels)
    if flat.rewards is not None:
        columns["reward"] = by_row(flat.rewards, np.nan)
    if (endings != UNSEEN).any():
        ending = np.where(step == steps[owner], endings[owner], 0)
        columns["terminated"] = pd.arrays.BooleanArray(ending == TERMINATED, ending == UNSEEN)
    if repeated:
        columns["id"] = labelled(owner, ids)
    return pd.DataFrame(columns)


def has_opening_rows(flat: Flat, spaces: Spaces) -> bool:
    """Whether a table of these episodes needs rows for step 0, which comes before any action."""
    return bool(spaces.actions == range(1) or (flat.first >= 0).any() or (flat.steps == 0).any())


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
