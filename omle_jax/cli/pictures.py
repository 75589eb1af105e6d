"""The plots that `--out` saves."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import omle_jax as om
from omle_jax.cli.terminal import say
from omle_jax.formats.atomic import opens_with, replacing
from omle_jax.learners.protocol import Run

Drawings = dict[str, Callable[[], Any]]

_DECODED, _TABLES = ["beliefs", "states", "state_shares", "series"], ["transition", "emission"]
FIT_PLOTS = ("progress", *_DECODED, *_TABLES)


def save_run_plots(run: Run, folder: Path) -> list[str]:
    """Draw what applies to a finished run. Returns the files' names."""
    drawings = _drawings(["regret" if "regret" in run.history.columns else "returns"], run)
    if "optimistic_value" in run.history.columns:
        drawings |= _drawings(["optimism"], run)
    if run.policy is not None:
        drawings |= _drawings(["policy"], run.policy, model=run.model)
    if run.model is not None:
        drawings |= _drawings(_TABLES, run.model)
    return _saved(drawings, folder)


def save_fit_plots(fitted: Any, data: Any, folder: Path) -> list[str]:
    """Draw a fit's progress, its tables, its states, and its beliefs along the first episode."""
    decoded = [name for name in _DECODED if name != "series" or data.spaces.measured]
    drawings: Drawings = {"progress": partial(om.plots.fit_progress, fitted)}
    drawings |= _drawings(decoded, fitted.model, data) | _drawings(_TABLES, fitted.model)
    return _saved(drawings, folder)


def is_ours(picture: Path) -> bool:
    """Whether a command drew this file, and so may draw it again."""
    return picture.is_file() and opens_with(picture, rb"\x89PNG(?s:.{,100})Software\0omle_jax")


def _drawings(names: list[str], *arguments: Any, **keywords: Any) -> Drawings:
    return {name: partial(getattr(om.plots, name), *arguments, **keywords) for name in names}


def _saved(drawings: Drawings, folder: Path) -> list[str]:
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    names = []
    for name, draw in drawings.items():
        try:
            if (path := folder / f"{name}.png").exists() and not is_ours(path):
                raise ValueError("another file has that name")
            figure = draw().figure
            with replacing(path) as file, warnings.catch_warnings():
                # A character that the font lacks shows as a box, and would warn each time.
                warnings.filterwarnings("ignore", "Glyph .* missing from")
                figure.savefig(file, format="png", dpi=150, metadata={"Software": "omle_jax"})
            names.append(f"{name}.png")
        # The result is saved already, and is worth more than a picture of it, whatever went wrong.
        except Exception as error:
            say(f"{name}.png is left out: {getattr(error, 'strerror', None) or error}")
        plt.close("all")
    return names
