"""The `omle` program. A command's work is imported when it runs, so `--help` needs no JAX."""

import contextlib
import gc
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from omle_jax import __version__
from omle_jax.cli import commands
from omle_jax.cli.terminal import run_command

_CACHE = "JAX_COMPILATION_CACHE_DIR"
_CACHE_FAILED = "Error (reading|writing) persistent compilation cache entry for '(.*?)'"

# Where each command's work is. It is given the flags, and returns a `Result`.
_WORK = {
    commands.Learn: "omle_jax.cli.learn:run",
    commands.Fit: "omle_jax.cli.fit:run",
    commands.Decode: "omle_jax.cli.fit:decode",
    commands.Plan: "omle_jax.cli.plan:run",
    commands.Inspect: "omle_jax.cli.inspect:run",
}

app = typer.Typer(
    name="omle",
    help="Learn a tabular POMDP from experience and act well in it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    result_callback=lambda flags, version: run_command(_WORK[type(flags)], flags),
)
for _command in _WORK:
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        from omle_jax.inference.native import kernel_name

        print(f"omle {__version__}, CPU kernel {kernel_name()}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="Show the version and CPU kernel."),
    ] = False,
) -> None:
    """The flags that come before a command."""


def main() -> None:
    """Run the command that was typed."""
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
