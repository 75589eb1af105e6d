"""A progress bar for long calls, on standard error in a terminal and inline in a notebook."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

Update = Callable[..., None]


def check_show(show: Any) -> bool | None:
    """Return a user's `progress` argument."""
    if show is not None and not isinstance(show, bool):
        raise ValueError(f"progress must be True, False or None, not {show!r}")
    return show


@contextlib.contextmanager
def progress_bar(description: str, total: int | None, show: bool | None) -> Iterator[Update]:
    """Yields `update(completed, note="")`, which moves the bar and sets the text beside it.

    Args:
        description: The text in front of the bar.
        total: The value of `completed` at the end, or None if that is not known.
        show: True or False. None shows the bar only in a terminal or a notebook.
    """
    console = _console(check_show(show))
    if console is None:
        yield lambda completed, note="": None
        return
    from rich import progress
    from rich.table import Column

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        *([] if total is None else [progress.MofNCompleteColumn()]),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False, table_column=Column(no_wrap=True)),
        console=console,
        refresh_per_second=4,
        # Redirecting would send what a callback prints to standard error, with the bar.
        redirect_stdout=console.is_terminal and sys.stdout.isatty(),
    )
    task = bar.add_task(description, total=total, note="")
    with _in_notebook(bar) if console.is_jupyter else _in_terminal(bar) as draw:

        def update(completed: float, note: str = "") -> None:
            bar.update(task, completed=completed, note=note)
            draw()

        yield update


def _console(show: bool | None) -> Any:
    """Where the bar is drawn, or None if it is not."""
    if show is False:
        return None
    from rich.console import Console

    console = Console(stderr=True)
    return console if show or console.is_jupyter or console.is_terminal else None


@contextlib.contextmanager
def _in_terminal(bar: Any) -> Iterator[Callable[[], None]]:
    with bar:
        yield lambda: None


@contextlib.contextmanager
def _in_notebook(bar: Any) -> Iterator[Callable[[], None]]:
    """One output that is redrawn in place. rich's own live display would need ipywidgets."""
    from IPython.display import display

    handle = display(bar.make_tasks_table(bar.tasks), display_id=True)
    drawn = bar.get_time()

    def draw() -> None:
        nonlocal drawn
        if bar.get_time() - drawn > 0.25:
            handle.update(bar.make_tasks_table(bar.tasks))
            drawn = bar.get_time()

    try:
        yield draw
    finally:
        handle.update(bar.make_tasks_table(bar.tasks))
