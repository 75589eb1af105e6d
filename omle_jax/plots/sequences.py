"""The decoded states of all episodes over time."""

from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.data.episodes import Episodes
from omle_jax.data.flat import positions_within
from omle_jax.model.pomdp import POMDP
from omle_jax.plots.canvas import AS_TYPED, axes, named, text_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DRAWN = 2000  # episodes, and steps; a figure has fewer pixels
_MOST_NAMED = 30
_MOST_TICKS = 8


def states(
    model: POMDP,
    episodes: Episodes,
    *,
    sort: bool = True,
    path: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Every episode's decoded states as a line of colours, with time running to the right.

    Of more than 2,000 episodes or steps, evenly spaced ones are drawn.

    Args:
        model: The model.
        episodes: Episodes over the model's spaces.
        sort: Put like episodes together, rather than keep their order.
        path: Draw the likeliest whole sequence, rather than each step's likeliest state.
        ax: The axes to draw on. Left out, a new figure's.
    """
    from omle_jax.offline.decoding import decoded_states

    found = decoded_states(model, episodes, path)[0]
    sizes = np.asarray(episodes.steps) + 1
    rows, columns = (_spaced(count, _MOST_DRAWN) for count in (len(sizes), sizes.max()))
    inside = columns < sizes[rows, None]
    table = np.where(
        inside, found[np.where(inside, (sizes.cumsum() - sizes)[rows, None] + columns, 0)], -1
    )
    order = np.lexsort(table.T[::-1]) if sort else np.arange(len(rows))
    colours = _colours(model.states)
    ax = axes(ax, 8, 4.8)
    ax.imshow(
        np.vstack([colours, np.zeros(4)])[table[order]],
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, sizes.max() - 0.5, len(sizes) - 0.5, -0.5),
    )
    ids = episodes.ids
    names = [text_of(ids[row]) for row in order] if len(sizes) <= _MOST_NAMED else []
    ax.set_yticks(range(len(names)), names, **AS_TYPED)
    ax.set(title="Decoded states", ylabel=f"{len(sizes):,} episodes" + ", sorted" * sort)
    return _finished(ax, model, episodes, colours)


def state_shares(model: POMDP, episodes: Episodes, *, ax: "Axes | None" = None) -> "Axes":
    """Each state's share of the episodes that reach a step: the mean of its probabilities there.

    Args:
        model: The model.
        episodes: Episodes over the model's spaces.
        ax: The axes to draw on. Left out, a new figure's.
    """
    from omle_jax.offline.decoding import decoded_states

    probabilities = np.nan_to_num(decoded_states(model, episodes, False)[1])
    steps = positions_within(np.asarray(episodes.steps) + 1)
    totals = np.stack([np.bincount(steps, column) for column in probabilities.T])
    drawn = _spaced(totals.shape[1], _MOST_DRAWN)
    shares = totals[:, drawn] / np.maximum(totals[:, drawn].sum(0), 1e-30)
    edges, tops = np.append(drawn, drawn[-1] + 1) - 0.5, shares.cumsum(0)
    colours = _colours(model.states)
    ax = axes(ax, 8, 4)
    for top, share, colour in zip(tops, shares, colours, strict=True):
        ax.stairs(top, edges, baseline=top - share, fill=True, color=colour, linewidth=0)
    ax.set(title="States by step", ylabel="share of episodes", xlim=edges[[0, -1]], ylim=(0, 1))
    return _finished(ax, model, episodes, colours)


def _spaced(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _colours(count: int) -> np.ndarray:
    from matplotlib import colormaps

    if count > 20:
        return colormaps["turbo"](np.linspace(0, 1, count))
    return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))


def _finished(ax: "Axes", model: POMDP, episodes: Episodes, colours: Any) -> "Axes":
    """Add the legend, and name the steps as the log does if all episodes start together."""
    from matplotlib.patches import Patch

    from omle_jax.offline.decoding import logged_steps

    kept, steps = logged_steps(episodes[int(np.argmax(episodes.steps))])
    ticks = np.arange(0, len(steps), -(-len(steps) // _MOST_TICKS))
    places = np.flatnonzero(kept)[ticks]
    together = len(np.unique(episodes.index.first_steps(episodes.steps))) == 1
    names = list(map(text_of, steps[ticks].astype(str) if together else places))
    slant: Any = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 7 else {}
    ax.set_xticks(places, names, **slant, **AS_TYPED)
    ax.set_xlabel("step" if together else "steps from the episode's start")
    box = ax.legend(
        [Patch(color=colour) for colour in colours],
        ["-"] * model.states,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize="small",
        ncols=-(-model.states // 20),
    )
    for text, label in zip(box.get_texts(), model.state_labels, strict=True):
        text.set(text=named("state", label), **AS_TYPED)
    return ax
