"""The searches that can take a while, each with a `progress` argument added."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from omle_jax.offline import intervals, optimism, selection
from omle_jax.planning import solver
from omle_jax.run.progress import check_show, progress_bar

Result = TypeVar("Result")

_PATIENCE = 2.0  # seconds before a bar appears unasked, so that quick calls leave no trace
_NOTE = """

`progress` is whether to show the time spent. Left out, a call that takes over two seconds shows it
in a terminal or a notebook.
"""


def _with_progress(function: Callable[..., Result], description: str) -> Callable[..., Result]:
    def watch(finished: threading.Event, show: bool | None) -> None:
        if show or not finished.wait(_PATIENCE):
            with progress_bar(description, None, show) as update:
                while not finished.wait(0.5):
                    update(0)

    @functools.wraps(function)
    def call(*arguments: Any, progress: bool | None = None, **keywords: Any) -> Result:
        if check_show(progress) is False:
            return function(*arguments, **keywords)
        finished = threading.Event()
        watcher = threading.Thread(target=watch, args=(finished, progress), daemon=True)
        watcher.start()
        try:
            return function(*arguments, **keywords)
        finally:
            finished.set()
            watcher.join()

    signature = inspect.signature(function)
    added = inspect.Parameter("progress", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(call)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), added]
    )
    call.__doc__, call.__module__ = inspect.cleandoc(function.__doc__ or "") + _NOTE, __name__
    return call


plan = _with_progress(solver.plan, "Planning")
choose_states = _with_progress(selection.choose_states, "Fitting each size")
optimistic = _with_progress(optimism.optimistic, "Searching the confidence set")
value_interval = _with_progress(intervals.value_interval, "Searching the confidence set")
cautious = _with_progress(intervals.cautious, "Searching the confidence set")
