"""Writes a DataFrame as CSV that a spreadsheet opens without running any of it."""

from pathlib import Path
from typing import Any

import pandas as pd

from omle_jax.formats.atomic import replacing
from omle_jax.formats.tables.columns import spaced


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` as UTF-8. Text that would be taken for a formula gets a leading apostrophe."""
    columns = [
        cells
        if cells.dtype.kind in "biufmM"
        else pd.Series(map(_inert, cells), cells.index, object)
        for _, cells in frame.items()
    ]
    with replacing(path) as file:
        # A cell is quoted if it holds a character of the line end, so that has both.
        pd.concat(columns, axis=1).to_csv(
            file, header=list(map(_inert, frame.columns)), index=False, lineterminator="\r\n"
        )


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and spaced(cell, "NFKC").startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
