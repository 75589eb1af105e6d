"""The commands and their flags. Each imports its work when it runs, so `--help` needs no JAX."""

import enum
import os
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from omle_jax.cli.registry import LEARNERS
from omle_jax.cli.terminal import run_command

app = typer.Typer(
    name="omle",
    help="Learn a tabular POMDP from experience and act well in it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Form(enum.StrEnum):
    """What an emission may depend on."""

    state = "state"
    action = "action"
    move = "move"


def _flag(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **limits)


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text, show_default=False)


Horizon = Annotated[int | None, _flag("N", "The number of actions in an episode.")]
Discount = Annotated[float | None, _flag("X", "From 0 to 1. Left out, the model's own, or 1.")]
Rewards = Annotated[
    list[str] | None, _flag("LABEL=X", "An observation's reward; others pay 0. Repeatable.")
]
Given = Annotated[Form | None, typer.Option(help="What an observation may depend on.")]
Seed = Annotated[int, _flag("N", "Seeds all that is random.", min=0, max=2**32 - 1)]
Quiet = Annotated[bool, _switch("--quiet", "Show no progress.")]
Json = Annotated[bool, _switch("--json", "Print the result as one JSON object.")]
_MODEL = "A built-in name, a .POMDP file, a saved model, or the folder of a fit or a run."


@app.command()
def learn(
    problem: Annotated[
        str,
        typer.Argument(
            metavar="PROBLEM",
            help="A built-in name such as tiger, a .POMDP file, a saved model or a Gymnasium id.",
        ),
    ],
    horizon: Horizon = None,
    discount: Discount = None,
    episodes: Annotated[int | None, _flag("N", "How many episodes to play.")] = None,
    seed: Seed = 0,
    learner: Annotated[str, _flag("NAME", f"One of {', '.join(LEARNERS)}.")] = "omle",
    states: Annotated[int | None, _flag("N", "Hidden states in the learner's models.")] = None,
    alpha: Annotated[float | None, _flag("X", "Their least revealing strength; 0 for any.")] = None,
    window: Annotated[int | None, _flag("M", "The steps over which that is measured.")] = None,
    stationary: Annotated[
        bool | None, _switch("--stationary/--step-dependent", "Whether all steps share tables.")
    ] = None,
    emission_given: Given = None,
    beta: Annotated[float | None, _flag("X", "The confidence set's radius, in nats.")] = None,
    xi: Annotated[
        float | None, _flag("X", "For deterministic: the least distance between emission rows.")
    ] = None,
    reward: Rewards = None,
    reward_values: Annotated[str | None, _flag("X,Y", "The rewards that can occur.")] = None,
    out: Annotated[Path | None, _flag("DIR", "Keep the run, its metrics and plots here.")] = None,
    resume: Annotated[bool, _switch("--resume", "Go on with the run in --out.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Explore a problem, and learn a model and a policy.

    Flags that are left out are chosen from the problem, and the summary says which.
    """
    run_command("learn", dict(locals(), emission_given=emission_given and emission_given.value))


@app.command()
def fit(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A CSV, TSV or Parquet file; a row per step.")
    ],
    states: Annotated[int, _flag("N", "The number of hidden states.")],
    episode: Annotated[str, _flag("COL", "The column that names each row's episode.")],
    observation: Annotated[
        list[str], _flag("COL", "The column of observations. Repeat it to read several as one.")
    ],
    action: Annotated[str | None, _flag("COL", "The actions. Left out, it fits an HMM.")] = None,
    step: Annotated[str | None, _flag("COL", "Step numbers, for rows in any order.")] = None,
    reward: Annotated[str | None, _flag("COL", "Each action's reward.")] = None,
    terminated: Annotated[str | None, _flag("COL", "True where an episode reached an end.")] = None,
    observation_first: Annotated[
        bool, _switch("--observation-first", "A row's observation precedes its action.")
    ] = False,
    emission_given: Given = None,
    seed: Seed = 0,
    out: Annotated[Path | None, _flag("DIR", "Keep the model and its plots here.")] = None,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Fit a model to logged episodes."""
    run_command("fit", dict(locals(), emission_given=emission_given and emission_given.value))


@app.command()
def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    horizon: Horizon = None,
    discount: Discount = None,
    reward: Rewards = None,
    seconds: Annotated[
        float | None, _flag("X", "The time budget. Left out, 4 to 20 by the model's size.")
    ] = None,
    out: Annotated[Path | None, _flag("FILE", "Save the policy here.")] = None,
    json: Json = False,
) -> None:
    """Plan in a model, with a bound on the optimal value."""
    run_command("plan", dict(locals()))


@app.command()
def inspect(
    source: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_RUN", help=f"{_MODEL} Or a saved policy or episodes."),
    ],
) -> None:
    """Describe a model or a run, and say which learner suits it."""
    run_command("inspect", dict(locals()))


def main() -> None:
    """The entry point of `omle`."""
    _cache_compilations()
    app(prog_name="omle")


def _cache_compilations() -> None:
    """Turn on JAX's persistent cache, through the variables that it reads when it is imported."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(home, "omle_jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # A cache that cannot be read or written only costs time, and JAX would warn at every function.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
