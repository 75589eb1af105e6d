"""`omle fit`."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import omle_jax as om
from omle_jax.cli.model_tables import model_tables
from omle_jax.cli.table_flags import table_keywords
from omle_jax.cli.terminal import Result, facts
from omle_jax.data.episodes import Episodes
from omle_jax.formats.atomic import claimed_folder
from omle_jax.formats.tables.writer import write_csv
from omle_jax.model.entries import entries_frame
from omle_jax.storage.archive import MODEL_FILE, RUN_FILE

_TABLES = ("decoded", "initial", "transition", "emission", "first_emission")
_MOST_LISTED = 5
_SAME_FIT = 0.1  # nats


def run(
    *,
    table: Path,
    states: str | None,
    emission_given: Any,
    seed: int,
    out: Path | None,
    quiet: bool,
    **columns: Any,
) -> Result:
    """Read the table, fit it, and show the model."""
    sizes, folder = _sizes(states), out and out.expanduser()
    data = om.read_episodes(table, **table_keywords(columns))
    progress = not quiet and sys.stderr.isatty()
    settings = {"key": jax.random.key(seed), "emission_given": emission_given, "progress": progress}
    with claimed_folder(folder) if folder else contextlib.nullcontext():
        for name in (MODEL_FILE, RUN_FILE, *(f"{name}.csv" for name in _TABLES)):
            if folder and (folder / name).exists():
                raise ValueError(f"{out} already holds {name}; use another folder, or delete that")
        scores = None
        if len(sizes) > 1:
            choice = om.choose_states(data, states=sizes, **settings)
            fitted, scores = choice.fits[choice.states], choice.scores
        else:
            fitted = om.fit(data, states=sizes[0], **settings)
        files = _save(fitted, data, folder) if folder else []

    model = fitted.model
    score, starts = float(fitted.log_likelihood), np.asarray(fitted.restart_log_likelihoods)
    empty = list(fitted.rows_without_data)
    more = f"; and {len(empty) - _MOST_LISTED:,} more" * (len(empty) > _MOST_LISTED)
    rows = {
        "data": f"{len(data):,} episodes with {data.observed:,} observations",
        "emission given": model.emission_given,
        "log-likelihood": f"{score:.2f}",
        "BIC by states": scores and ", ".join(f"{n}: {bic:.1f}" for n, bic in scores.items()),
        "status": fitted.status,
        "starts": f"{(starts >= score - _SAME_FIT).sum()} of {len(starts)} came within "
        f"{_SAME_FIT} of it",
        "rows without data": "; ".join(empty[:_MOST_LISTED]) + more or None,
        "saved": out and f"{', '.join(files)} in {out}",
    }
    fields = {
        "log_likelihood": score,
        "converged": bool(fitted.converged),
        "status": fitted.status,
        "episodes": len(data),
        "states": model.states,
        "scores": {str(size): bic for size, bic in scores.items()} if scores else None,
        "emission_given": model.emission_given,
        "restart_log_likelihoods": starts,
        "rows_without_data": empty,
        "out": out,
    }
    title = f"Fitted {model.states} state{'s' * (model.states > 1)} to {table}"
    return Result([facts(title, rows), *model_tables(model)], fields)


def _sizes(text: str | None) -> list[Any]:
    """The numbers of `--states`; `[None]` if the fit is to find one."""
    if text is None or text == "auto":
        return [None]
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError(
            f"--states takes a number of at least 1, or a list like 2,3,4, not {text!r}"
        )
    return list(map(int, parts))


def _save(fitted: Any, data: Episodes, folder: Path) -> list[str]:
    """Write the model, and then its tables, the decoded states and the plots; give their names."""
    from omle_jax.cli.pictures import save_fit_plots

    om.save(fitted.model, folder / MODEL_FILE, overwrite=False)
    unused = ["table", "action"][: 1 + (data.spaces.actions == range(1))]
    tables = {
        f"{name}.csv": rows.drop(columns=unused).dropna(axis=1, how="all")
        for name, rows in entries_frame(fitted.model).groupby("table", sort=False)
    }
    tables["decoded.csv"] = om.decode(fitted.model, data)
    for name, frame in tables.items():
        write_csv(frame, folder / name)
    return [MODEL_FILE, *tables, *save_fit_plots(fitted, data, folder)]
