"""Writes a DataFrame as CSV that a spreadsheet opens without running any of it."""

from pathlib import Path
from typing import Any

import pandas as pd

from omle_jax.formats.atomic import replacing


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` as UTF-8. Text that would be taken for a formula gets a leading apostrophe."""
    columns = [
        cells
        if cells.dtype.kind in "biufmM"
        else pd.Series(map(_inert, cells), cells.index, object)
        for _, cells in frame.items()
    ]
    with replacing(path) as file:
        header = list(map(_inert, frame.columns))
        pd.concat(columns, axis=1).to_csv(file, header=header, index=False, encoding="utf-8")


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
