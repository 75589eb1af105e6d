"""The commands. Each imports its work when it runs, so `--help` needs no JAX."""

import gc
from typing import Annotated

import typer

from omle_jax.cli.cache import cache_compilations
from omle_jax.cli.fit_options import fit
from omle_jax.cli.flags import MODEL_HELP
from omle_jax.cli.interrupts import exit_on_interrupt
from omle_jax.cli.learn_options import learn
from omle_jax.cli.plan_options import plan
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


def _show_version(asked: bool) -> None:
    if asked:
        run_command("version", {})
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
app.command()(fit)
app.command()(plan)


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
    cache_compilations()
    # Importing and tracing make millions of objects that live on. Searching them for garbage, then
    # and again at exit, would only slow a short command.
    gc.set_threshold(50_000)
    try:
        app(prog_name="omle")
    finally:
        gc.freeze()
