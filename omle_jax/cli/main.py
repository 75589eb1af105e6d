"""The commands and their flags. Each imports its work when it runs, so `--help` needs no JAX."""

import contextlib
import gc
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from omle_jax.cli.flags import (
    MODEL_HELP,
    Costs,
    Discount,
    Given,
    Json,
    Quiet,
    Rewards,
    Seed,
    flag,
    switch,
)
from omle_jax.cli.interrupts import exit_on_interrupt
from omle_jax.cli.learn_options import learn
from omle_jax.cli.terminal import run_command

_CACHE = "JAX_COMPILATION_CACHE_DIR"
_CACHE_FAILED = "Error (reading|writing) persistent compilation cache entry for '(.*?)'"
_TABLE = "A CSV, TSV, Excel, Parquet or Stata file, with a row per step or (--wide) per subject."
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
_DISTRIBUTION = "categorical, gaussian or poisson; or COL=gaussian, once for each column."
_COVARIATES = "Columns that drive the moves, as A,B; or transition=A,B and initial=C. Repeatable."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Table = Annotated[Path, typer.Argument(metavar="TABLE", help=_TABLE)]
Episode = Annotated[list[str] | None, flag("COL", "Names each row's episode. Repeatable.")]
Observation = Annotated[list[str] | None, flag("COL", "What was seen. Repeatable.")]
Wide = Annotated[list[str] | None, flag("COLS", _WIDE)]
Action = Annotated[str | None, flag("COL", "The actions. Left out, the model is an HMM.")]
Step = Annotated[str | None, flag("COL", "Evenly spaced numbers, dates or times.")]
StepFormat = Annotated[str | None, flag("FORMAT", "How steps are spelled, as %b-%y; or number.")]
Gaps = Annotated[str | None, flag("HOW", _GAPS)]
Reward = Annotated[str | None, flag("COL", "Each action's reward.")]
Terminated = Annotated[str | None, flag("COL", "True where an episode reached an end.")]
First = Annotated[bool, switch("--observation-first", "A row's observation precedes its action.")]
Missing = Annotated[list[str] | None, flag("CODES", _MISSING)]
Sheet = Annotated[str | None, flag("NAME", "Of a workbook. Left out, the one with the columns.")]
Encoding = Annotated[str | None, flag("NAME", "Of a text file. Left out, UTF-8.")]
Decimal = Annotated[str | None, flag("MARK", "The decimal mark, where it is in doubt: . or ,")]

app = typer.Typer(
    name="omle",
    help="Learn a tabular POMDP from experience and act well in it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        run_command("version", {}, "inspect")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="Show the version and CPU kernel."),
    ] = False,
) -> None:
    """The flags that come before a command."""


app.command()(learn)


@app.command()
def fit(
    table: Table,
    states: Annotated[str | None, flag("N", _STATES)] = None,
    episode: Episode = None,
    observation: Observation = None,
    channels: Annotated[
        bool | None,
        switch("--channels/--joint", "Give each observed column a table, or read them as one."),
    ] = None,
    distribution: Annotated[list[str] | None, flag("KIND", _DISTRIBUTION)] = None,
    covariates: Annotated[list[str] | None, flag("COLS", _COVARIATES)] = None,
    wide: Wide = None,
    action: Action = None,
    step: Step = None,
    step_format: StepFormat = None,
    gaps: Gaps = None,
    reward: Reward = None,
    terminated: Terminated = None,
    observation_first: First = False,
    missing: Missing = None,
    bins: Annotated[list[str] | None, flag("COL=X", _BINS)] = None,
    like: Annotated[
        str | None, flag("MODEL", "A saved model or a fit's folder, whose labels and bins to use.")
    ] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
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


@app.command()
def decode(
    model: Model,
    table: Table,
    out: Annotated[Path | None, flag("FILE", "Write the answer here, as CSV.")] = None,
    ahead: Annotated[
        int | None, flag("N", "Forecast this many steps past each episode instead.", min=1)
    ] = None,
    actions: Annotated[str | None, flag("A,B", "The actions of the steps ahead.")] = None,
    given: Annotated[
        str, flag("WHAT", "episode, or past for what was known at each row.")
    ] = "episode",
    path: Annotated[bool, switch("--path", "Give the likeliest whole sequence.")] = False,
    episode: Episode = None,
    observation: Observation = None,
    wide: Wide = None,
    action: Action = None,
    step: Step = None,
    step_format: StepFormat = None,
    gaps: Gaps = None,
    reward: Reward = None,
    terminated: Terminated = None,
    observation_first: First = False,
    missing: Missing = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace any file at --out.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Score and decode new rows under a saved model, or forecast them.

    For a model that omle fit wrote, the flags of the table that are left out are the fit's.
    """
    run_command("decode", dict(locals()), "fit")


@app.command()
def plan(
    model: Model,
    horizon: Annotated[
        str | None,
        flag("N|inf", "The number of actions. Left out, the model's, or inf if it is discounted."),
    ] = None,
    discount: Discount = None,
    reward: Rewards = None,
    cost: Costs = None,
    covariates: Annotated[
        list[str] | None, flag("NAME=X", "A covariate's value throughout. Repeatable.")
    ] = None,
    bins: Annotated[int | None, flag("N", "The most intervals of each measurement.")] = None,
    tolerance: Annotated[
        float, flag("X", "Stop once the gap is this share of what is at stake.")
    ] = 1e-5,
    seconds: Annotated[
        float | None, flag("X", "The time budget, or inf. Left out, 4 to 20 by the model's size.")
    ] = None,
    beliefs: Annotated[
        int | None, flag("N", "The most beliefs for a step. Left out, as many as fit in 1 GB.")
    ] = None,
    out: Annotated[
        Path | None, flag("FILE", "Write the policy: .alpha, .pg, .policy, .json, or else .omle.")
    ] = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Plan in a model, with a bound on the optimal value."""
    run_command("plan", dict(locals()))


@app.command()
def inspect(
    source: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_RUN", help=f"{MODEL_HELP} Or a saved policy or episodes."),
    ],
) -> None:
    """Describe a model or a run, and say which learner suits it."""
    run_command("inspect", dict(locals()))


def main() -> None:
    """Run the command that was typed."""
    exit_on_interrupt()
    _cache_compilations()
    # Importing and tracing make millions of objects that live on. Searching them for garbage, then
    # and again at exit, would only slow a short command.
    gc.set_threshold(50_000)
    try:
        app(prog_name="omle")
    finally:
        gc.freeze()


def _cache_compilations() -> None:
    """Turn on JAX's persistent cache, through the variables that it reads when it is imported."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault(_CACHE, os.path.join(home, "omle_jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show = warnings.showwarning

    # A cache that cannot be read or written only costs time, so JAX's warning is not shown.
    def mend_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        failed = re.match(_CACHE_FAILED, str(message))
        if failed is None:
            show(message, *details, **more)
        elif failed[1] == "reading":
            _forget(failed[2])

    warnings.filterwarnings("always", _CACHE_FAILED)
    warnings.showwarning = mend_or_show


def _forget(function: str) -> None:
    """Remove a function's entries: JAX names no file, and never overwrites a damaged one."""
    for file in Path(os.environ[_CACHE]).glob(f"{glob.escape(function)}-*-cache"):
        with contextlib.suppress(OSError):
            file.unlink()
