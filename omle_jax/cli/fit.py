"""`omle fit`."""

import itertools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import omle_jax as om
from omle_jax.cli.sources import label_text
from omle_jax.cli.terminal import Result, facts, grid
from omle_jax.model.pomdp import POMDP
from omle_jax.storage.archive import MODEL_FILE, RUN_FILE
from omle_jax.storage.folder import make_folder

_MOST_ROWS, _MOST_COLUMNS = 40, 12
_MOST_LISTED = 5
_SAME_FIT = 0.1  # nats


def run(
    *,
    table: Path,
    states: int,
    observation: list[str],
    emission_given: Any,
    seed: int,
    out: Path | None,
    quiet: bool,
    **columns: Any,
) -> Result:
    """Read the table, fit it, and show the model."""
    folder = out and out.expanduser()
    for name in (MODEL_FILE, RUN_FILE):
        if folder and (folder / name).exists():
            raise ValueError(f"{out} already holds {name}; use another folder, or delete that")
    seen = observation[0] if len(observation) == 1 else observation
    data = om.read_episodes(table, observation=seen, **columns)
    if folder:
        make_folder(folder)
    fitted = om.fit(
        data,
        states=states,
        key=jax.random.key(seed),
        emission_given=emission_given,
        progress=not quiet and sys.stderr.isatty(),
    )
    model, files = fitted.model, []
    if folder:
        from omle_jax.cli.pictures import save_fit_plots

        om.save(model, folder / MODEL_FILE, overwrite=False)
        files = [MODEL_FILE, *save_fit_plots(fitted, data, folder)]

    score, starts = float(fitted.log_likelihood), np.asarray(fitted.restart_log_likelihoods)
    empty = list(fitted.rows_without_data)
    more = f"; and {len(empty) - _MOST_LISTED:,} more" * (len(empty) > _MOST_LISTED)
    observed = int((data.observations >= 0).sum())
    rows = {
        "data": f"{len(data):,} episodes with {observed:,} observations",
        "emission given": model.emission_given,
        "log-likelihood": f"{score:.2f}",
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
        "emission_given": model.emission_given,
        "restart_log_likelihoods": starts,
        "rows_without_data": empty,
        "out": out,
    }
    return Result([facts(f"Fitted {states} states to {table}", rows), *_tables(model)], fields)


def _tables(model: POMDP) -> list[str]:
    """The model's tables with their labels, each if it is small enough to read."""
    spaces = model.spaces
    states, observations = (
        list(map(label_text, x)) for x in (model.state_labels, spaces.observations)
    )
    acting = {"action": list(map(label_text, spaces.actions))} if spaces.actions != range(1) else {}
    paid = [""] if spaces.rewards is None else [f" {reward:+g}" for reward in spaces.rewards]
    symbols = list(
        map("".join, itertools.product(observations, paid, ["", " ends"][: 1 + spaces.ends]))
    )
    given = {
        "state": {"state": states},
        "action": {**acting, "state": states},
        "move": {**acting, "from": states, "to": states},
    }[model.emission_given]
    tables = [
        ("First state", model.initial, {}, states),
        ("Next state", model.transition, {**acting, "from": states}, states),
        ("First observation", model.first_emission, {"state": states}, observations),
        ("Emission", model.emission, given, symbols),
    ]
    return [_table(*parts) for parts in tables if parts[1] is not None]


def _table(title: str, values: Any, axes: dict[str, list[str]], columns: list[str]) -> str:
    rows = np.reshape(np.asarray(values), (-1, len(columns)))
    if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        return f"{title}: {len(rows):,} by {len(columns):,} is too large to print; --out plots it"
    lines = [
        [*labels, *(f"{p:.3f}" for p in row)]
        for labels, row in zip(itertools.product(*axes.values()), rows, strict=True)
    ]
    return grid(title, [*axes, *columns], lines, len(axes))
