"""The flags of `omle plan`. Nothing here imports JAX, so `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from omle_jax.cli.flags import MODEL_HELP, Costs, Discount, Json, Quiet, Rewards, flag
from omle_jax.cli.terminal import run_command


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    horizon: Annotated[
        str | None,
        flag("N|inf", "The number of actions. Left out, the model's, or inf if it is discounted."),
    ] = None,
    discount: Discount = None,
    reward: Rewards = None,
    cost: Costs = None,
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
