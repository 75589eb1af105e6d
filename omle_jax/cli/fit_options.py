"""The flags of `omle fit`. Nothing here imports JAX, so `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from omle_jax.cli.flags import (
    Given,
    Json,
    Quiet,
    Seed,
    flag,
    switch,
)
from omle_jax.cli.terminal import run_command


def fit(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A CSV, TSV or Parquet file; a row per step.")
    ],
    states: Annotated[int, flag("N", "The number of hidden states.")],
    episode: Annotated[str, flag("COL", "The column that names each row's episode.")],
    observation: Annotated[
        list[str], flag("COL", "The column of observations. Repeat it to read several as one.")
    ],
    action: Annotated[str | None, flag("COL", "The actions. Left out, it fits an HMM.")] = None,
    step: Annotated[str | None, flag("COL", "Step numbers, for rows in any order.")] = None,
    reward: Annotated[str | None, flag("COL", "Each action's reward.")] = None,
    terminated: Annotated[str | None, flag("COL", "True where an episode reached an end.")] = None,
    observation_first: Annotated[
        bool, switch("--observation-first", "A row's observation precedes its action.")
    ] = False,
    emission_given: Given = None,
    seed: Seed = 0,
    out: Annotated[Path | None, flag("DIR", "Keep the model and its plots here.")] = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Fit a model to logged episodes."""
    run_command("fit", dict(locals(), emission_given=emission_given and emission_given.value))
