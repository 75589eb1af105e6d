"""The commands. Each imports its work when it runs, so `--help` needs no JAX."""

import os
import warnings
from typing import Annotated

import typer

from omle_jax.cli.fit_options import fit
from omle_jax.cli.flags import MODEL_HELP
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
