"""Curves over the episodes of runs, and over the iterations of a fit."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from omle_jax.base.checks import check_count
from omle_jax.data.episodes import Episodes
from omle_jax.learners.protocol import History
from omle_jax.plots.canvas import axes, finish, legend

_MARKS = "os^DvPX"
# Left out, the window of the moving mean is this share of the longest run.
_SHARE_SMOOTHED = 0.05


def regret(runs: Any, *, ax: Axes | None = None) -> Axes:
    """Cumulative regret, in the rewards' units, against episodes.

    Args:
        runs: A run or its history; a list of them over seeds, drawn as the median with a band
            between the quartiles, as far as the shortest goes; or a mapping from a name to either.
            Where the optimum was not certified, a dashed line gives the upper end of the range.
    """
    groups = _groups(runs, _regrets)
    ax = axes(ax)
    lines = _bands(ax, {name: group[:2] for name, group in groups.items()}, "cumulative regret")
    for line, (episodes, low, high) in zip(lines, groups.values(), strict=True):
        if (high - low).max() > 1e-3 * high.max():
            ax.plot(episodes, np.median(high, 0), "--", color=line.get_color(), linewidth=1)
    return ax


def returns(runs: Any, *, smooth: int | None = None, ax: Axes | None = None) -> Axes:
    """Each episode's return, as a moving mean, against episodes. It needs no model.

    Args:
        runs: A run or its history, the result of `train` (vmapped over seeds or not), `Episodes`,
            or an array `[episodes]` or `[seeds, episodes]`; a list of them over seeds, drawn as the
            median with a band between the quartiles, as far as the shortest goes; or a mapping from
            a name to any of those. The return of `Episodes` is the plain sum of their rewards.
        smooth: How many episodes, up to each one, are averaged. Left out, 5% of the longest run.
    """
    groups = _groups(runs, _returns)
    longest = max(group.shape[1] for group in groups.values())
    window = max(1, int(_SHARE_SMOOTHED * longest)) if smooth is None else smooth
    window = check_count("smooth", window)
    curves = {
        name: (np.arange(1, group.shape[1] + 1), _moving_mean(group, window))
        for name, group in groups.items()
    }
    ax = axes(ax)
    _bands(ax, curves, "return" + f", mean of the last {window:,}" * (window > 1))
    return ax


def optimism(run: Any, *, ax: Axes | None = None) -> Axes:
    """Each round's optimistic value beside the true value of what it played, and the optimum.

    `run` is a run of an optimistic learner, or its history. Where the environment was not a model,
    the round's mean return stands in for the true value.
    """
    history = _history_of(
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


def fit_progress(fitted: Any, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood of each start of a `fit` by iteration, with a dot where it stopped."""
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


def _history_of(run: Any, column: str, why_absent: str) -> History:
    """The history of a run, which must have a column."""
    history = getattr(run, "history", run)
    if not isinstance(history, History):
        raise ValueError(f"expected a run or its history, not a {type(run).__name__}")
    if not len(history):
        raise ValueError("the history has no rounds")
    if column not in history.columns:
        raise ValueError(f"the history has no {column}; {why_absent}")
    return history


def _groups(runs: Any, read: Callable[[list[Any]], Any]) -> dict[Any, Any]:
    """What `read` makes of each name's list of runs. A lone group's name is None."""
    given = runs if isinstance(runs, Mapping) else {None: runs}
    # A result of `train` may be a named tuple, and a list of numbers is one run's returns.
    lists = {
        name: list(group)
        if type(group) in (list, tuple) and not any(map(np.isscalar, group))
        else [group]
        for name, group in given.items()
    }
    if not lists or not all(lists.values()):
        raise ValueError("there are no runs to plot")
    return {name: read(group) for name, group in lists.items()}


def _bands(ax: Axes, curves: dict[Any, tuple[np.ndarray, np.ndarray]], what: str) -> list[Any]:
    """Draw each name's `[seeds, E]` values as their median and quartiles. Returns the lines."""
    lines = []
    for place, (episodes, values) in enumerate(curves.values()):
        (line,) = ax.plot(episodes, np.median(values, 0))
        if len(curves) > 1:
            # Learners that never succeed share one line, and staggered marks show them all.
            first = 0.2 * (place + 1) / len(curves)
            line.set(marker=_MARKS[place % len(_MARKS)], markersize=5, markevery=(first, 0.2))
        if len(values) > 1:
            quartiles = np.quantile(values, [0.25, 0.75], axis=0)
            ax.fill_between(episodes, *quartiles, color=line.get_color(), alpha=0.2, linewidth=0)
        lines.append(line)
    banded = any(len(values) > 1 for _, values in curves.values())
    finish(ax, "episodes", what + " (median and quartiles)" * banded)
    if list(curves) != [None]:
        legend(ax, list(zip(lines, map(str, curves), strict=True)))
    return lines


def _regrets(runs: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Episode counts `[E]`, and both ends of each run's regret at them, `[runs, E]`."""
    why = "it is known only when the environment is a model, so use plots.returns"
    histories = [_history_of(run, "regret", why) for run in runs]
    counts = [np.append(0, history["episodes"]) for history in histories]
    episodes = np.unique(np.concatenate(counts))
    episodes = episodes[episodes <= min(count[-1] for count in counts)]

    def at_episodes(column: str) -> np.ndarray:
        totals = [np.append(0, h[column if column in h.columns else "regret"]) for h in histories]
        return np.array([np.interp(episodes, *own) for own in zip(counts, totals, strict=True)])

    return episodes, at_episodes("regret"), at_episodes("regret_high")


def _returns(runs: list[Any]) -> np.ndarray:
    """`[seeds, episodes]`, as far as the shortest goes."""
    rows = [row for run in runs for row in np.atleast_2d(_returns_of(run))]
    shortest = min(map(len, rows))
    return np.array([row[:shortest] for row in rows])


def _returns_of(run: Any) -> np.ndarray:
    if isinstance(getattr(run, "history", run), History):
        history = _history_of(run, "return", "learn records it")
        return np.repeat(history["return"], np.diff(history["episodes"], prepend=0))
    if isinstance(run, Episodes):
        if run.rewards is None:
            raise ValueError("the episodes have no rewards; simulate them with reward=")
        run = np.asarray(run.rewards).sum(-1)
    values = np.asarray(getattr(run, "returns", run))
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"expected a run, the result of train, Episodes or returns, not a {type(run).__name__}"
        )
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"returns must be [episodes] or [seeds, episodes], not {list(values.shape)}; give a "
            "sweep as a mapping from a name to each setting's returns"
        )
    return values.astype(float)


def _moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Over the last `window` entries of each row that are known; NaN where none is."""
    known = np.isfinite(values)
    totals = np.cumsum([np.where(known, values, 0), known], axis=-1)
    totals[..., window:] -= totals[..., :-window].copy()
    return totals[0] / np.where(totals[1] > 0, totals[1], np.nan)
