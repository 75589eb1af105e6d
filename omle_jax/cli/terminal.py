"""How every command speaks: one result on standard output, and all else on standard error."""

import contextlib
import dataclasses
import pkgutil
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from omle_jax.cli.interrupts import INTERRUPTED, interruptible
from omle_jax.formats.atomic import strict_json

BAD_INPUT = 2
SECONDS_BETWEEN_LINES = 5.0

# Set by each line on standard error.
_spoke = threading.Event()


@dataclasses.dataclass(frozen=True)
class Result:
    """A command's answer: `blocks` of text for a person, and `fields` for `--json`."""

    blocks: Sequence[str]
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def run_command(work: str, command: Any) -> None:
    """Import `work`, a `module:function`, call it with a command, and print what comes of it."""
    name, flags = type(command).__name__.lower(), vars(command)

    def one_line(message: Warning | str, *_: Any, **__: Any) -> str:
        return f"Warning: {_printable(_with_flags(str(message), flags))}\n"

    vars(warnings)["formatwarning"] = one_line
    try:
        function = pkgutil.resolve_name(work)
        silent = flags.get("quiet") or sys.stderr.isatty()
        # An environment's own printing must not end up in the result.
        with interruptible(), contextlib.redirect_stdout(sys.stderr), _signs_of_life(name, silent):
            result = function(command)
    except (ValueError, OSError, MemoryError) as error:
        cause = _with_flags(str(error), flags) or "there is not enough memory"
        say(f"Error: {cause}{_kept(error, flags)}")
        raise SystemExit(BAD_INPUT) from None
    except KeyboardInterrupt as error:
        unkept = "resume" in flags and not flags["out"] and hasattr(error, "run")
        hint = " With --out DIR a run is kept, and --resume goes on." * unkept
        say(f"Interrupted{_kept(error, flags) or f'.{hint}'}")
        raise SystemExit(INTERRUPTED) from None
    text = strict_json(result.fields) if flags.get("json") else "\n\n".join(result.blocks)
    _write(sys.stdout, text)


def say(text: str) -> None:
    """A line on standard error."""
    _spoke.set()
    # A reader of the log that has gone away is no reason to lose the work.
    with contextlib.suppress(BrokenPipeError):
        _write(sys.stderr, text)


def facts(title: str, rows: Mapping[str, Any]) -> str:
    """A title over aligned names and values. A value of None is left out."""
    shown = {name: value for name, value in rows.items() if value is not None}
    width = max(map(len, shown))
    return "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in shown.items())])


def grid(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """A title over a table, whose first `labels` columns are text and the others numbers."""
    from rich.cells import cell_len

    lines = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(cell: str, column: int) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < labels else gap + cell

    body = ["".join(f"  {padded(cell, i)}" for i, cell in enumerate(line)) for line in lines]
    return "\n".join([title, *body])


@contextlib.contextmanager
def _signs_of_life(name: str, silent: Any) -> Iterator[None]:
    """Where no bar can be drawn, break each long silence with the time spent."""
    over, began = threading.Event(), time.monotonic()

    def watch() -> None:
        while not over.wait(SECONDS_BETWEEN_LINES):
            if not (silent or _spoke.is_set()):
                say(f"omle {name}: working, {time.monotonic() - began:,.0f} s so far")
            _spoke.clear()

    _spoke.clear()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _write(stream: Any, text: str) -> None:
    text = "\n".join(map(_printable, text.split("\n")))
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _printable(text: str) -> str:
    """Control characters spelled out, so that a label cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _with_flags(message: str, flags: Mapping[str, Any]) -> str:
    """The library's message, with this command's flags in place of Python's keywords."""
    typed = " ".join(str(value) for value in flags.values())

    def flag(found: re.Match[str]) -> str:
        name, value = found.groups()
        if name not in flags or f"{name}={value}" in typed:
            return found[0]
        if (name, value) == ("stationary", "False"):
            return "--step-dependent"
        if (name, value) == ("channels", "False"):
            return "--joint"
        if value.startswith("{"):
            value = re.sub(r"[{}'\"]", "", value).replace(": ", "=")
        return f"--{name.replace('_', '-')} {'' if value == 'True' else value}".rstrip()

    return re.sub(r"(?<![^\s(])([a-z_]+)=(\[\]|\{[^{}]*\}|[\w\"]*)", flag, message)


def _kept(error: BaseException, flags: Mapping[str, Any]) -> str:
    """What `learn` noted of the episodes in its folder, as a further sentence."""
    if not (hasattr(error, "run") and flags.get("out")):
        return ""
    return f". {_with_flags(error.__notes__[-1], flags)}"
