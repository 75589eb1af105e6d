"""The decoded states of all episodes over time."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from omle_jax.base.arrays import at_step
from omle_jax.base.checks import check_count
from omle_jax.data.columns import positions_within, reindexed
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.model.core import stacked
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import show
from omle_jax.offline.decoding import decoded_states, logged_steps
from omle_jax.plots.canvas import AS_TYPED, axes, state_colours, state_legend, text_of

_MOST_DRAWN = 2000  # episodes, and steps; a figure has fewer pixels
_MOST_NAMED = 30
_MOST_TICKS = 8
_ALWAYS_LAST = 0.95  # of the rows of a state that episodes do not leave


def states(
    model: POMDP,
    episodes: Episodes,
    *,
    sort: bool = True,
    path: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Every episode's decoded states as a line of colours, with time running to the right.

    Of more than 2,000 episodes or steps, evenly spaced ones are drawn.

    Args:
        sort: Put like episodes together, rather than keep their order.
        path: Draw the likeliest whole sequence, rather than each step's likeliest state.
    """
    found = decoded_states(model, episodes, path)[0]
    sizes = np.asarray(episodes.steps) + 1
    rows, columns = (_spaced(count, _MOST_DRAWN) for count in (len(sizes), sizes.max()))
    inside = columns < sizes[rows, None]
    table = np.where(
        inside, found[np.where(inside, (sizes.cumsum() - sizes)[rows, None] + columns, 0)], -1
    )
    order = np.lexsort(table.T[::-1]) if sort else np.arange(len(rows))
    colours = state_colours(model.states)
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
    return _finished(ax, model, episodes)


def state_shares(model: POMDP, episodes: Episodes, *, ax: Axes | None = None) -> Axes:
    """Each state's share of all the episodes at each step: the mean of its probabilities there.

    An episode that terminated stays where it ended. One that was cut short goes on as the model
    expects, except from a state in which the log's episodes always stop, such as death.
    """
    probabilities = np.nan_to_num(decoded_states(model, episodes, False)[1])
    steps = positions_within(np.asarray(episodes.steps) + 1)
    totals = np.stack([np.bincount(steps, column) for column in probabilities.T])
    totals += _after_last_rows(model, episodes, probabilities).T
    drawn = _spaced(totals.shape[1], _MOST_DRAWN)
    shares = totals[:, drawn] / np.maximum(totals[:, drawn].sum(0), 1e-30)
    edges, tops = np.append(drawn, drawn[-1] + 1) - 0.5, shares.cumsum(0)
    colours = state_colours(model.states)
    ax = axes(ax, 8, 4)
    for top, share, colour in zip(tops, shares, colours, strict=True):
        ax.stairs(top, edges, baseline=top - share, fill=True, color=colour, linewidth=0)
    ax.set(title="States by step", ylabel="share of episodes", xlim=edges[[0, -1]], ylim=(0, 1))
    return _finished(ax, model, episodes)


def series(
    model: POMDP,
    episodes: Episodes,
    episode: int = 0,
    *,
    channel: Any = None,
    path: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """One episode's readings over time, each in the colour of its decoded state.

    Args:
        episode: Which of them, by position from 0.
        channel: What to draw, by name. Left out, the first measurement, or else the first labels.
        path: Colour by the likeliest whole sequence, rather than by each step's likeliest state.
    """
    check_episodes(episodes)
    one = episodes[check_count("episode", episode, 0, len(episodes) - 1)]
    spaces, rows, found = one.spaces, one.rows(), decoded_states(model, one, path)[0]
    labels = dict(spaces.channels or [("observation", spaces.observations)])
    channel = [*spaces.measured, *labels][0] if channel is None else channel
    if channel not in labels:
        raise ValueError(f"channel is {channel!r}, but the episodes have {show(list(labels))}")
    ax = axes(ax, 9, 3.4)
    if channel in spaces.measured:
        readings = np.asarray(rows.measurements)[:, list(spaces.measured).index(channel)]
    else:
        seen = rows.observations.reshape(len(found), -1)[:, list(labels).index(channel)]
        readings, ticks = np.where(seen < 0, np.nan, seen), _spaced(len(labels[channel]), 20)
        ax.set_yticks(ticks, [text_of(labels[channel][at]) for at in ticks], **AS_TYPED)
    colours = np.vstack([state_colours(model.states), [0.6, 0.6, 0.6, 1]])[found]
    size, crowded = np.clip(8000 / len(found), 2, 24), len(found) > _MOST_DRAWN
    ax.plot(readings, color="0.8", linewidth=0.8, zorder=1, visible=not crowded)
    ax.scatter(np.arange(len(found)), readings, size, colours, linewidths=0, rasterized=crowded)
    ax.set_title(f"States in {episodes.name(episode)}", **AS_TYPED)
    ax.set_ylabel(text_of(channel), **AS_TYPED)
    return _finished(ax, model, one)


def _after_last_rows(model: POMDP, episodes: Episodes, probabilities: np.ndarray) -> np.ndarray:
    """`[steps, S]`, how many of the episodes whose rows are over are in each state."""
    steps, longest = np.asarray(episodes.steps), int(episodes.steps.max())
    last = probabilities[np.cumsum(steps + 1) - 1]
    stays = last.sum(0) > _ALWAYS_LAST * probabilities.sum(0)
    stays[list(model.terminal)] = True
    leaving = np.zeros((2, longest + 2, model.states))
    np.add.at(leaving, (np.asarray(episodes.terminated, int), steps + 1), last)
    going, actions = leaving[0], model.spaces.actions
    taken = reindexed(episodes.rows().actions, episodes.spaces.actions, actions)
    shares = np.bincount(taken, minlength=len(actions)) / max(len(taken), 1)
    moves = np.einsum("a,hast->hst", shares, stacked(model.transition, 3))
    moves = np.where(stays[:, None], np.eye(model.states), moves)
    for step in range(steps.min() + 1, longest + 1):
        going[step] = (going[step - 1] + going[step]) @ at_step(moves, step - 1)
    return (going + leaving[1].cumsum(0))[:-1]


def _spaced(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _finished(ax: Axes, model: POMDP, episodes: Episodes) -> Axes:
    """Add the legend, and name the steps as the log does if all episodes start together."""
    kept, steps = logged_steps(episodes[int(np.argmax(episodes.steps))])
    ticks = np.arange(0, len(steps), -(-len(steps) // _MOST_TICKS))
    places = np.flatnonzero(kept)[ticks]
    together = len(np.unique(episodes.index.first_steps(episodes.steps))) == 1
    names = list(map(text_of, steps[ticks].astype(str) if together else places))
    slant: Any = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 7 else {}
    ax.set_xticks(places, names, **slant, **AS_TYPED)
    ax.set_xlabel("step" if together else "steps from the episode's start")
    state_legend(ax, model.state_labels)
    return ax
