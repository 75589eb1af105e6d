"""Regret and returns against episodes, over seeds and for several learners at once."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.checks import check_count
from omle_jax.data.episodes import Episodes
from omle_jax.learners.run import History
from omle_jax.plots.canvas import axes, finish, legend
from omle_jax.plots.curves import history_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS = "os^DvPX"
# Left out, the window of the moving mean is this share of the longest run.
_SHARE_SMOOTHED = 0.05


def regret(runs: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Cumulative regret, in the rewards' units, against episodes.

    Args:
        runs: A run or its history; a list of them over seeds, drawn as the median with a band
            between the quartiles, as far as the shortest goes; or a mapping from a name to either.
            Where the optimum was not certified, a dashed line gives the upper end of the range.
        ax: The axes to draw on. Left out, a new figure's.
    """
    groups = _groups(runs, _regrets)
    ax = axes(ax)
    lines = _bands(ax, {name: group[:2] for name, group in groups.items()}, "cumulative regret")
    for line, (episodes, low, high) in zip(lines, groups.values(), strict=True):
        if (high - low).max() > 1e-3 * high.max():
            ax.plot(episodes, np.median(high, 0), "--", color=line.get_color(), linewidth=1)
    return ax


def returns(runs: Any, *, smooth: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """Each episode's return, as a moving mean, against episodes. It needs no model.

    Args:
        runs: A run or its history, the result of `train` (vmapped over seeds or not), `Episodes`,
            or an array `[episodes]` or `[seeds, episodes]`; a list of them over seeds, drawn as the
            median with a band between the quartiles, as far as the shortest goes; or a mapping from
            a name to any of those. The return of `Episodes` is the plain sum of their rewards.
        smooth: How many episodes, up to each one, are averaged. Left out, 5% of the longest run.
        ax: The axes to draw on. Left out, a new figure's.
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


def _bands(ax: "Axes", curves: dict[Any, tuple[np.ndarray, np.ndarray]], what: str) -> list[Any]:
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
    histories = [history_of(run, "regret", why) for run in runs]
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


def _returns(runs: list[Any]) -> np.ndarray:
    """`[seeds, episodes]`, as far as the shortest goes."""
    rows = [row for run in runs for row in np.atleast_2d(_returns_of(run))]
    shortest = min(map(len, rows))
    return np.array([row[:shortest] for row in rows])


def _returns_of(run: Any) -> np.ndarray:
    if isinstance(getattr(run, "history", run), History):
        history = history_of(run, "return", "learn records it")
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
