"""A model's probabilities as a long table, in the user's labels."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.model.family import rows_of
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Labels

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "channel", "step", "action", "state", "next_state", "observation", "reward", "ended"
_GIVEN = {
    "state": ("state",),
    "action": ("action", "state"),
    "move": ("action", "state", "next_state"),
}


def row_axes(model: POMDP, name: str) -> dict[str, Labels]:
    """What the axes of a table of `rows_of` stand for, but the last, with their labels."""
    table = rows_of(model)[name]
    kind = name.partition("/")[0]
    given = {"initial": (), "transition": _GIVEN["action"], "first_emission": _GIVEN["state"]}
    names = given.get(kind, _GIVEN[model.emission_given])
    axes = {
        axis: model.spaces.actions if axis == "action" else model.state_labels for axis in names
    }
    return {"step": range(len(table)), **axes} if table.ndim > len(axes) + 1 else axes


def entries_frame(model: POMDP) -> "pd.DataFrame":
    """A row for each probability: its table, labels and `estimate`, in the order of `ravel`.

    A label that does not apply to a table is None, and a column that applies to none is left out.
    """
    import pandas as pd

    tables, rows = rows_of(model), []
    for name in tables:
        axes = {
            "table": [name.partition("/")[0]],
            **row_axes(model, name),
            **_outcomes(model, name),
        }
        rows += [
            dict(zip(axes, labels, strict=True)) for labels in itertools.product(*axes.values())
        ]
    used = [column for column in ("table", *_COLUMNS) if any(column in row for row in rows)]
    # As objects, so that whole numbers beside None do not become floats.
    frame = pd.DataFrame({c: pd.Series([row.get(c) for row in rows], dtype=object) for c in used})
    return frame.assign(estimate=np.concatenate([np.ravel(t) for t in tables.values()]))


def _outcomes(model: POMDP, name: str) -> dict[str, Any]:
    """The parts of a table's last axis, with their labels."""
    spaces, (kind, _, channel) = model.spaces, name.partition("/")
    if kind in ("initial", "transition"):
        return {"state" if kind == "initial" else "next_state": model.state_labels}
    if spaces.channels:
        own, labels = next(pair for pair in spaces.emitted if str(pair[0]) == channel)
        return {"channel": [own], "observation": labels}
    outcomes = spaces.emitted if kind == "emission" else ()
    return {"observation": spaces.observations, **{str(part): own for part, own in outcomes}}
