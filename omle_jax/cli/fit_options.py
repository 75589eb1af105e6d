"""The flags of `omle fit`. Nothing here imports JAX, so `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from omle_jax.cli.flags import Given, Json, Quiet, Seed, flag, switch
from omle_jax.cli.terminal import run_command

_TABLE = "A CSV, TSV, Parquet or Stata file, with a row per step or, with --wide, per subject."
_STATES = "The number of hidden states, or a list to choose from: 2,3,4. Left out, it is found."
_WIDE = (
    "The columns of the waves, as FIRST:LAST or A,B,C. Repeat it as NAME=COLS for each channel, "
    "and for action, reward and terminated."
)
_GAPS = (
    "What to do about missed steps: error; unobserved, to fill them in and keep the wave of a late "
    "entry; or within, to fill them in after each episode's first row."
)
_MISSING = "Codes for not observed, as NA,-9 or COL=NA,-9. Left out, NA; [] for none. Repeatable."
_BINS = "Cut a reading at edges, as COL=60,100 or COL=60.0, or into quantiles: COL=4. Repeatable."


def fit(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help=_TABLE)],
    states: Annotated[str | None, flag("N", _STATES)] = None,
    episode: Annotated[
        list[str] | None, flag("COL", "Names each row's episode. Repeat it for a key of several.")
    ] = None,
    observation: Annotated[
        list[str] | None, flag("COL", "The column of observations. Repeat it for several.")
    ] = None,
    channels: Annotated[
        bool | None,
        switch("--channels/--joint", "Give each observed column a table, or read them as one."),
    ] = None,
    wide: Annotated[list[str] | None, flag("COLS", _WIDE)] = None,
    action: Annotated[str | None, flag("COL", "The actions. Left out, it fits an HMM.")] = None,
    step: Annotated[str | None, flag("COL", "Evenly spaced numbers, dates or times.")] = None,
    gaps: Annotated[str, flag("HOW", _GAPS)] = "error",
    reward: Annotated[str | None, flag("COL", "Each action's reward.")] = None,
    terminated: Annotated[str | None, flag("COL", "True where an episode reached an end.")] = None,
    observation_first: Annotated[
        bool, switch("--observation-first", "A row's observation precedes its action.")
    ] = False,
    missing: Annotated[list[str] | None, flag("CODES", _MISSING)] = None,
    bins: Annotated[list[str] | None, flag("COL=X", _BINS)] = None,
    like: Annotated[
        str | None, flag("MODEL", "A saved model or a fit's folder, whose labels and bins to use.")
    ] = None,
    encoding: Annotated[str | None, flag("NAME", "Of a text file. Left out, UTF-8.")] = None,
    emission_given: Given = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, flag("DIR", "Keep the model, its tables, the decoded states and plots here.")
    ] = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Fit a model to logged episodes."""
    run_command("fit", dict(locals(), emission_given=emission_given and emission_given.value))
