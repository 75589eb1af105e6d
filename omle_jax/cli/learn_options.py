"""The flags of `omle learn`. Nothing here imports JAX, so `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from omle_jax.cli.flags import (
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
from omle_jax.cli.terminal import run_command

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


def learn(
    problem: Annotated[
        str,
        typer.Argument(
            metavar="PROBLEM",
            help="A built-in name such as tiger, a .POMDP file, a saved model or a Gymnasium id.",
        ),
    ],
    horizon: Annotated[
        float | None, flag("N|inf", "The number of actions in an episode; inf for no end.")
    ] = None,
    discount: Discount = None,
    episodes: Annotated[int | None, flag("N", "How many episodes to play.")] = None,
    steps: Annotated[int | None, flag("N", "How many actions to take in all.")] = None,
    seconds: Annotated[float | None, flag("X", "How long to learn for.")] = None,
    seed: Seed = 0,
    learner: Annotated[str, flag("NAME", f"One of {', '.join(LEARNERS)}.")] = "omle",
    states: Annotated[
        str | None,
        flag("N|auto", "Hidden states in the learner's models. Left out, it finds them."),
    ] = None,
    alpha: Annotated[float | None, flag("X", "Their least revealing strength; 0 for any.")] = None,
    window: Annotated[int | None, flag("M", "The steps over which that is measured.")] = None,
    stationary: Annotated[
        bool | None, switch("--stationary/--step-dependent", "Whether all steps share tables.")
    ] = None,
    emission_given: Given = None,
    beta: Annotated[float | None, flag("X", "The confidence set's radius, in nats.")] = None,
    xi: Annotated[
        float | None, flag("X", "For deterministic: the least distance between emission rows.")
    ] = None,
    reward: Rewards = None,
    reward_values: Annotated[str | None, flag("X,Y", "The rewards that can occur.")] = None,
    cost: Costs = None,
    out: Annotated[Path | None, flag("DIR", "Keep the run, its metrics and plots here.")] = None,
    resume: Annotated[bool, switch("--resume", "Go on with, or extend, the run in --out.")] = False,
    quiet: Quiet = False,
    json: Json = False,
) -> None:
    """Explore a problem, and learn a model and a policy.

    Flags that are left out are chosen from the problem, and the summary says which.
    """
    run_command("learn", dict(locals(), emission_given=emission_given and emission_given.value))
