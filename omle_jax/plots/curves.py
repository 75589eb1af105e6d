"""Curves over the rounds of a run and the iterations of a fit."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.learners.run import History
from omle_jax.plots.canvas import axes, legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS = "os^DvPX"


def regret(runs: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Cumulative regret, in the rewards' units, against episodes.

    Args:
        runs: A run or its history; a list of them over seeds, drawn as the median with a band
            between the quartiles, as far as the shortest goes; or a mapping from a name to either.
            Where the optimum was not certified, a dashed line gives the upper end of the range.
        ax: The axes to draw on. Left out, a new figure's.
    """
    named = isinstance(runs, Mapping)
    groups = {name: _regrets(group) for name, group in (runs if named else {"": runs}).items()}
    if not groups:
        raise ValueError("there are no runs to plot")
    ax = axes(ax)
    entries = []
    for place, (name, (episodes, low, high)) in enumerate(groups.items()):
        (line,) = ax.plot(episodes, np.median(low, 0))
        if len(groups) > 1:
            # Learners that never succeed share one line, and staggered marks show them all.
            first = 0.2 * (place + 1) / len(groups)
            line.set(marker=_MARKS[place % len(_MARKS)], markersize=5, markevery=(first, 0.2))
        entries.append((line, str(name)))
        if len(low) > 1:
            quartiles = np.quantile(low, [0.25, 0.75], axis=0)
            ax.fill_between(episodes, *quartiles, color=line.get_color(), alpha=0.2, linewidth=0)
        if (high - low).max() > 1e-3 * max(1, high.max()):
            ax.plot(episodes, np.median(high, 0), "--", color=line.get_color(), linewidth=1)
    banded = any(len(low) > 1 for _, low, _ in groups.values())
    _finish(ax, "episodes", "cumulative regret" + " (median and quartiles)" * banded)
    if named:
        legend(ax, entries)
    return ax


def optimism(run: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Each round's optimistic value beside the true value of what it played, and the optimum.

    Where the environment was not a model, the round's mean return stands in for the true value.

    Args:
        run: A run of an optimistic learner, or its history.
        ax: The axes to draw on. Left out, a new figure's.
    """
    history = _history(run, "optimistic_value", "only optimistic learners, such as OMLE, record it")
    played = ("value", "true value") if "value" in history.columns else ("return", "mean return")
    ax = axes(ax)
    entries = [
        (ax.plot(history["episodes"], history[column], marker=".", markersize=4)[0], name)
        for column, name in (("optimistic_value", "optimistic value"), played)
    ]
    if "optimal_value" in history.columns:
        best = history["optimal_value"][-1]
        entries.append((ax.axhline(best, color="black", linestyle="--", linewidth=1), "optimum"))
    _finish(ax, "episodes", "expected return")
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
    _finish(ax, "iterations", "log-likelihood")
    legend(ax, [*entries, (returned, f"model returned: {score:,.2f}")])
    return ax


def _history(run: Any, column: str, why_absent: str) -> History:
    history = getattr(run, "history", run)
    if not isinstance(history, History):
        raise ValueError(f"expected a run or its history, not a {type(run).__name__}")
    if not len(history):
        raise ValueError("the history has no rounds")
    if column not in history.columns:
        raise ValueError(f"the history has no {column}; {why_absent}")
    return history


def _regrets(runs: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Episode counts `[E]`, and both ends of each run's regret at them, `[runs, E]`."""
    histories = [
        _history(run, "regret", "it is known only when the environment is a model")
        for run in (runs if isinstance(runs, list | tuple) else [runs])
    ]
    if not histories:
        raise ValueError("there are no runs to plot")
    counts = [np.append(0, history["episodes"]) for history in histories]
    episodes = np.unique(np.concatenate(counts))
    episodes = episodes[episodes <= min(count[-1] for count in counts)]

    def at_episodes(column: str) -> np.ndarray:
        return np.array(
            [
                np.interp(
                    episodes, count, np.append(0, h[column if column in h.columns else "regret"])
                )
                for count, h in zip(counts, histories, strict=True)
            ]
        )

    return episodes, at_episodes("regret"), at_episodes("regret_high")


def _finish(ax: "Axes", across: str, up: str) -> None:
    ax.set(xlabel=across, ylabel=up)
    ax.grid(alpha=0.25)
    if ax.get_xscale() == ax.get_yscale() == "linear":
        ax.locator_params(axis="x", integer=True)
        ax.ticklabel_format(useOffset=False)
