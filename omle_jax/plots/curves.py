"""Curves over the rounds of a run and the iterations of a fit."""

from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.learners.run import History
from omle_jax.plots.canvas import axes, finish, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def optimism(run: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Each round's optimistic value beside the true value of what it played, and the optimum.

    Where the environment was not a model, the round's mean return stands in for the true value.

    Args:
        run: A run of an optimistic learner, or its history.
        ax: The axes to draw on. Left out, a new figure's.
    """
    history = history_of(
        run, "optimistic_value", "only optimistic learners, such as OMLE, record it"
    )
    played = ("value", "true value") if "value" in history.columns else ("return", "mean return")
    ax = axes(ax)
    entries = [
        (ax.plot(history["episodes"], history[column], marker=".", markersize=4)[0], name)
        for column, name in (("optimistic_value", "optimistic value"), played)
    ]
    if "optimal_value" in history.columns:
        best = history["optimal_value"][-1]
        entries.append((ax.axhline(best, color="black", linestyle="--", linewidth=1), "optimum"))
    finish(ax, "episodes", "expected return")
    legend(ax, entries)
    return ax


def fit_progress(fitted: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Each start's log-likelihood, in nats, against iterations, with a dot where it stopped.

    Args:
        fitted: What `fit` returned.
        ax: The axes to draw on. Left out, a new figure's.
    """
    if not hasattr(fitted, "progress"):
        raise ValueError(f"expected the result of fit, not a {type(fitted).__name__}")
    iterations, progress = np.asarray(fitted.progress_iterations), np.asarray(fitted.progress)
    progress = np.where(np.isfinite(progress), progress, np.nan)
    progress = progress[:, ~np.isnan(progress).all(0)]
    starts, score = progress.shape[1], float(fitted.log_likelihood)
    ax = axes(ax)
    entries: list[tuple[Any, str]] = []
    if starts:
        last = len(progress) - 1 - np.argmax(~np.isnan(progress[::-1]), axis=0)
        final = progress[last, np.arange(starts)]
        lines = ax.plot(iterations, progress, color="0.6", linewidth=0.8)
        ax.plot(iterations[last], final, ".", color="0.4", markersize=4)
        lines[final.argmax()].set(color="C0", linewidth=2, zorder=3)
        entries.append((lines[final.argmax()], "best start"))
        if starts > 1:
            entries.append((lines[final.argmax() - 1], f"the other {starts - 1}"))
        # First iterations lie far below, and would flatten the differences that matter.
        top = max(score, final.max())
        span = top - min(final.min(), np.nanquantile(progress, 0.2))
        if span > 1e-6 * abs(top):
            ax.set_ylim(top - 1.15 * span, top + 0.05 * span)
    returned = ax.axhline(score, color="black", linestyle="--", linewidth=1)
    finish(ax, "iterations", "log-likelihood")
    legend(ax, [*entries, (returned, f"model returned: {score:,.2f}")])
    return ax


def history_of(run: Any, column: str, why_absent: str) -> History:
    """The history of a run, which must have a column."""
    history = getattr(run, "history", run)
    if not isinstance(history, History):
        raise ValueError(f"expected a run or its history, not a {type(run).__name__}")
    if not len(history):
        raise ValueError("the history has no rounds")
    if column not in history.columns:
        raise ValueError(f"the history has no {column}; {why_absent}")
    return history
