"""Each command, as the flags that it takes. Nothing here imports JAX, so `--help` is quick."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

# The value of --states that has the learner find them.
AUTO = "auto"
MODEL_CLASS = ("states", "alpha", "window", "stationary", "emission_given")
# Each learner's class in `omle_jax.learners`, and the settings that it takes.
LEARNERS = {
    "omle": ("OMLE", (*MODEL_CLASS, "beta")),
    "greedy": ("Greedy", MODEL_CLASS),
    "epsilon-greedy": ("EpsilonGreedy", MODEL_CLASS),
    "posterior-sampling": ("PosteriorSampling", MODEL_CLASS),
    "uniform-then-commit": ("UniformThenCommit", MODEL_CLASS),
    "explore-then-commit": ("ExploreThenCommit", (*MODEL_CLASS, "beta")),
    "boosted": ("Boosted", (*MODEL_CLASS, "beta")),
    "deterministic": ("Deterministic", ("xi",)),
    "oom-ucb": ("OOMUCB", ("states", "alpha", "stationary")),
}

_PROBLEM = "A built-in name such as tiger, a .POMDP file, a saved model or a Gymnasium id."
_MODEL = "A built-in name, a .POMDP file, a saved model, or the folder of a fit or a run."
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


def flag(metavar: str, text: str, **limits: Any) -> Any:
    """An option that takes a value."""
    return typer.Option(metavar=metavar, help=text, **limits)


def switch(name: str, text: str) -> Any:
    """An option that is on or off."""
    return typer.Option(name, help=text, show_default=False)


Form = enum.StrEnum("Form", ["state", "action", "move"])
Repeated = list[str] | None
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)]
Table = Annotated[Path, typer.Argument(metavar="TABLE", help=_TABLE)]
Discount = Annotated[float | None, flag("X", "From 0 to 1. Left out, the model's own, or 1.")]
Rewards = Annotated[Repeated, flag("LABEL=X", "An observation's reward; others pay 0. Repeatable.")]
Costs = Annotated[Repeated, flag("ACTION=X", "What an action costs; others cost 0. Repeatable.")]
Given = Annotated[Form | None, typer.Option(help="What an observation may depend on.")]
Seed = Annotated[int, flag("N", "Seeds all that is random.", min=0, max=2**32 - 1)]
Quiet = Annotated[bool, switch("--quiet", "Show no progress.")]
Json = Annotated[bool, switch("--json", "Print the result as one JSON object.")]


@dataclass(kw_only=True)
class Learn:
    """Explore a problem, and learn a model and a policy.

    Flags that are left out are chosen from the problem, and the summary says which.
    """

    problem: Annotated[str, typer.Argument(metavar="PROBLEM", help=_PROBLEM)]
    horizon: Annotated[
        str | None, flag("N|inf", "The number of actions in an episode; inf for no end.")
    ] = None
    discount: Discount = None
    episodes: Annotated[int | None, flag("N", "How many episodes to play.")] = None
    steps: Annotated[int | None, flag("N", "How many actions to take in all.")] = None
    seconds: Annotated[float | None, flag("X", "How long to learn for.")] = None
    seed: Seed = 0
    learner: Annotated[str, flag("NAME", f"One of {', '.join(LEARNERS)}.")] = "omle"
    states: Annotated[
        str | None,
        flag("N|auto", "Hidden states in the learner's models. Left out, it finds them."),
    ] = None
    alpha: Annotated[float | None, flag("X", "Their least revealing strength; 0 for any.")] = None
    window: Annotated[int | None, flag("M", "The steps over which that is measured.")] = None
    stationary: Annotated[
        bool | None, switch("--stationary/--step-dependent", "Whether all steps share tables.")
    ] = None
    emission_given: Given = None
    beta: Annotated[float | None, flag("X", "The confidence set's radius, in nats.")] = None
    xi: Annotated[
        float | None, flag("X", "For deterministic: the least distance between emission rows.")
    ] = None
    reward: Rewards = None
    reward_values: Annotated[str | None, flag("X,Y", "The rewards that can occur.")] = None
    cost: Costs = None
    out: Annotated[Path | None, flag("DIR", "Keep the run, its metrics and plots here.")] = None
    resume: Annotated[bool, switch("--resume", "Go on with, or extend, the run in --out.")] = False
    quiet: Quiet = False
    json: Json = False


@dataclass(kw_only=True)
class Layout:
    """What a table's columns are. A fit keeps these flags, for `decode` to take over."""

    episode: Annotated[Repeated, flag("COL", "Names each row's episode. Repeatable.")] = None
    observation: Annotated[Repeated, flag("COL", "What was seen. Repeatable.")] = None
    wide: Annotated[Repeated, flag("COLS", _WIDE)] = None
    action: Annotated[str | None, flag("COL", "The actions. Left out, the model is an HMM.")] = None
    step: Annotated[str | None, flag("COL", "Evenly spaced numbers, dates or times.")] = None
    step_format: Annotated[
        str | None, flag("FORMAT", "How steps are spelled, as %b-%y; or number.")
    ] = None
    gaps: Annotated[str | None, flag("HOW", _GAPS)] = None
    reward: Annotated[str | None, flag("COL", "Each action's reward.")] = None
    terminated: Annotated[str | None, flag("COL", "True where an episode reached an end.")] = None
    observation_first: Annotated[
        bool, switch("--observation-first", "A row's observation precedes its action.")
    ] = False
    missing: Annotated[Repeated, flag("CODES", _MISSING)] = None


@dataclass(kw_only=True)
class Reading(Layout):
    """With those, the flags that hold for one file alone."""

    sheet: Annotated[
        str | None, flag("NAME", "Of a workbook. Left out, the one with the columns.")
    ] = None
    encoding: Annotated[str | None, flag("NAME", "Of a text file. Left out, UTF-8.")] = None
    decimal: Annotated[
        str | None, flag("MARK", "The decimal mark, where it is in doubt: . or ,")
    ] = None


@dataclass(kw_only=True)
class Fit(Reading):
    """Fit a model to logged episodes."""

    table: Table
    channels: Annotated[
        bool | None,
        switch("--channels/--joint", "Give each observed column a table, or read them as one."),
    ] = None
    distribution: Annotated[Repeated, flag("KIND", _DISTRIBUTION)] = None
    covariates: Annotated[Repeated, flag("COLS", _COVARIATES)] = None
    bins: Annotated[Repeated, flag("COL=X", _BINS)] = None
    like: Annotated[
        str | None, flag("MODEL", "A saved model or a fit's folder, whose labels and bins to use.")
    ] = None
    states: Annotated[str | None, flag("N", _STATES)] = None
    emission_given: Given = None
    seed: Seed = 0
    out: Annotated[
        Path | None, flag("DIR", "Keep the model, its tables, the decoded states and plots here.")
    ] = None
    quiet: Quiet = False
    json: Json = False


@dataclass(kw_only=True)
class Decode(Reading):
    """Score and decode new rows under a saved model, or forecast them.

    For a model that omle fit wrote, the flags of the table that are left out are the fit's.
    """

    model: Model
    table: Table
    out: Annotated[Path | None, flag("FILE", "Write the answer here, as CSV.")] = None
    ahead: Annotated[
        int | None, flag("N", "Forecast this many steps past each episode instead.", min=1)
    ] = None
    actions: Annotated[str | None, flag("A,B", "The actions of the steps ahead.")] = None
    given: Annotated[str, flag("WHAT", "episode, or past for what was known at each row.")] = (
        "episode"
    )
    path: Annotated[bool, switch("--path", "Give the likeliest whole sequence.")] = False
    overwrite: Annotated[bool, switch("--overwrite", "Replace any file at --out.")] = False
    quiet: Quiet = False
    json: Json = False


@dataclass(kw_only=True)
class Plan:
    """Plan in a model, with a bound on the optimal value."""

    model: Model
    horizon: Annotated[
        str | None,
        flag("N|inf", "The number of actions. Left out, the model's, or inf if it is discounted."),
    ] = None
    discount: Discount = None
    reward: Rewards = None
    cost: Costs = None
    covariates: Annotated[
        Repeated, flag("NAME=X", "A covariate's value throughout. Repeatable.")
    ] = None
    bins: Annotated[int | None, flag("N", "The most intervals of each measurement.")] = None
    tolerance: Annotated[
        float, flag("X", "Stop once the gap is this share of what is at stake.")
    ] = 1e-5
    seconds: Annotated[
        float | None, flag("X", "The time budget, or inf. Left out, 4 to 20 by the model's size.")
    ] = None
    beliefs: Annotated[
        int | None, flag("N", "The most beliefs for a step. Left out, as many as fit in 1 GB.")
    ] = None
    out: Annotated[
        Path | None, flag("FILE", "Write the policy: .alpha, .pg, .policy, .json, or else .omle.")
    ] = None
    quiet: Quiet = False
    json: Json = False


@dataclass(kw_only=True)
class Inspect:
    """Describe a model or a run, and say which learner suits it."""

    source: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_RUN", help=f"{_MODEL} Or a saved policy or episodes."),
    ]
