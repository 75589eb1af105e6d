"""The flags of `omle plan`. Nothing here imports JAX, so `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from omle_jax.cli.flags import (
    MODEL_HELP,
    Discount,
    Horizon,
    Json,
    Rewards,
    flag,
)
from omle_jax.cli.terminal import run_command


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    horizon: Horizon = None,
    discount: Discount = None,
    reward: Rewards = None,
    seconds: Annotated[
        float | None, flag("X", "The time budget. Left out, 4 to 20 by the model's size.")
    ] = None,
    out: Annotated[Path | None, flag("FILE", "Save the policy here.")] = None,
    json: Json = False,
) -> None:
    """Plan in a model, with a bound on the optimal value."""
    run_command("plan", dict(locals()))
