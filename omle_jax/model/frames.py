"""Episodes as a DataFrame."""

from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.model.episodes import TERMINATED, UNSEEN, Episodes
from omle_jax.model.spaces import Labels

if TYPE_CHECKING:
    import pandas as pd


def episodes_frame(episodes: Episodes) -> "pd.DataFrame":
    """One row per step, in the layout that `read_episodes` reads by default.

    The columns are `episode`, `step`, `action`, `observation`, `reward` and `terminated`, less
    those that the episodes have nothing for. Step t holds the t-th action and what followed it.
    Step 0, which has no action, is there if any episode needs it. Where ids repeat, `episode` is
    the position and a further column, `id`, has them.
    """
    import pandas as pd

    spaces, steps = episodes.spaces, np.asarray(episodes.steps)
    observations, endings = np.asarray(episodes.observations), np.asarray(episodes.endings)
    has_actions = spaces.actions != range(1)
    present = np.arange(observations.shape[1]) <= steps[:, None]
    present[:, 0] = not has_actions or (observations[:, 0] >= 0).any() or (steps == 0).any()
    owner, step = np.nonzero(present)

    def by_row(table: Any, blank: float) -> np.ndarray:
        return np.pad(table, ((0, 0), (1, 0)), constant_values=blank)[present]

    ids = episodes.ids
    repeated = len(set(ids)) < len(ids)
    columns = {"episode": owner if repeated else _labelled(owner, ids), "step": step}
    if has_actions:
        columns["action"] = _labelled(by_row(episodes.actions, -1), spaces.actions)
    columns["observation"] = _labelled(observations[present], spaces.observations)
    if episodes.rewards is not None:
        columns["reward"] = by_row(episodes.rewards, np.nan)
    if (endings != UNSEEN).any():
        ending = np.where(step == steps[owner], endings[owner], 0)
        columns["terminated"] = pd.arrays.BooleanArray(ending == TERMINATED, ending == UNSEEN)
    if repeated:
        columns["id"] = _labelled(owner, ids)
    return pd.DataFrame(columns)


def _labelled(indices: np.ndarray, labels: Labels) -> Any:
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
