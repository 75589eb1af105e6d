"""A model's tables, and its beliefs along an episode, as heat maps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from omle_jax.base.arrays import in_two_parts
from omle_jax.base.checks import check_count
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.inference.posterior import filter_beliefs, smooth_beliefs
from omle_jax.model.bins import bin_labels
from omle_jax.model.core import Channel, channels_of, stacked
from omle_jax.model.emissions import Emission
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import Spaces, as_label, show
from omle_jax.plots.canvas import AS_TYPED, axes, named, state_colours, state_legend, text_of

_MOST_LABELLED_STEPS = 80
# Inches. A cell is as large as the picture allows; lines of text need _LINE between them.
_WIDEST, _TALLEST, _LARGEST_CELL, _LINE, _LETTER, _GAP = 13.0, 12.5, 0.7, 0.115, 0.075, 0.35


def transition(
    model: POMDP,
    *,
    action: Any = None,
    step: int = 0,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """P(next state | state, action) as a heat map for each action.

    Args:
        action: One action, by label. Left out, all of them.
        step: Which action of the episode, from 0, if the table changes with the step.
        covariates: The value of each covariate, by name. Left out, those at which the model's own
            table holds: for a fit, the means and the first levels.
    """
    check_model(model)
    model = model if covariates is None else model.at(covariates)
    table, when = _at(stacked(model.transition, 3), step)
    when += "\nat reference values" * (model.spaces.covariates is not None)
    actions, titles = _actions(model.spaces, action)
    states = _texts(model.state_labels)
    ax = _draw_panels(ax, table[actions], titles, states, states)
    return _titled(ax, f"Transitions{when}", "next state", "state", any(titles))


def emission(
    model: POMDP,
    *,
    action: Any = None,
    step: int = 0,
    state: Any = None,
    first: bool = False,
    channel: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """What each state emits, as a heat map; one for each action if emissions depend on it.

    Where rewards or endings are emitted too, symbols below 0.001 in every row are left out. A
    measurement on its own is drawn as each state's density, and beside others it is cut into bins.

    Args:
        action: One action, by label. Left out, all of them.
        step: The index, from 0, into a table that changes with the step.
        state: For emissions given the move, the state left, by label; rows are then the states
            arrived in. Left out, rows are the states left, averaged over where they lead.
        first: Draw the table of the first observation instead.
        channel: One channel, by name. Left out, they stand side by side.
    """
    check_model(model)
    spaces, form, states = model.spaces, model.emission_given, _texts(model.state_labels)
    if state is not None and (form != "move" or as_label(state) not in model.state_labels):
        raise ValueError(
            f'state= needs emission_given="move" and one of {show(model.state_labels)}, but it is '
            f"{state!r} and emissions are given the {form}"
        )
    if first and not model.first_seen:
        raise ValueError("the model sees nothing before the first action")
    parts = [own for own in channels_of(model) if own.first is not None or not first]
    parts = [own for own in parts if channel is None or own.name == channel]
    if not parts:
        raise ValueError(f"channel is {channel!r}, but the model has {show(spaces.observations)}")
    actions, titles = _actions(spaces, action)
    if first or form == "state":
        actions, titles = [0], [""]
    tables, columns = [], []
    for part in parts:
        table, row, when = _emitted(model, part, step, state, first)
        if part.measured and len(parts) == 1:
            return _densities(ax, table[actions], titles, model, part.name, when)
        table = table[actions]
        table, symbols = _binned(table) if part.measured else _shown(table, part, spaces, first)
        tables.append(table)
        alone = part.name is None or channel is not None
        columns += [symbol if alone else f"{text_of(part.name)}\n{symbol}" for symbol in symbols]
    dividers = list(itertools.accumulate(table.shape[-1] for table in tables[:-1]))
    ax = _draw_panels(ax, np.concatenate(tables, -1), titles, states, columns, dividers)
    paid = spaces.rewards is not None and not first
    across = "observation" + " and reward" * paid if channel is None else text_of(channel)
    title = "First observation" if first else f"Emissions{when}"
    return _titled(ax, title, across, row, any(titles))


def _emitted(
    model: POMDP, part: Channel, step: int, state: Any, first: bool
) -> tuple[Any, str, str]:
    """`[actions, S]` distributions, what their states are, and words for the title."""
    if first:
        return part.first[None], "state", ""
    if model.emission_given == "state":  # Its steps count the first observation.
        table: Any = model.emission if part.name is None else model.emission[part.name]
        stepped = len(table.shape) + part.measured > 2
        table, when = _at(table if stepped else table[None], step)
        return table[None], "state", when
    table, when = _at(part.later, step)
    if model.emission_given == "action" or part.measured:
        return table[:, 0], "new state", when
    if state is None:
        moves, moved_when = _at(stacked(model.transition, 3), step)
        return (moves[..., None] * table).sum(2), "old state", when or moved_when
    table = table[:, model.state_labels.index(as_label(state))]
    return table, "new state", f" on leaving {text_of(as_label(state))}{when}"


def _shown(table: Any, part: Channel, spaces: Spaces, first: bool) -> tuple[np.ndarray, list[str]]:
    """The columns worth drawing, and their symbols."""
    if first or part.name is not None:
        return table, _texts(part.labels or dict(spaces.emitted)[part.name])
    paid = [""] if spaces.rewards is None else [f"\n{reward:+g}" for reward in spaces.rewards]
    ended = ["", "\nends"][: 1 + spaces.ends]
    symbols = list(map("".join, itertools.product(_texts(spaces.observations), paid, ended)))
    least = 0 if len(symbols) == len(spaces.observations) else min(1e-3, table.max())
    kept = table.max((0, 1)) >= least
    return table[..., kept], list(itertools.compress(symbols, kept))


def _reach(kind: Emission, tail: float) -> tuple[Any, Any]:
    """The lowest and the highest reading of any state, but for this share at each end."""
    readings = kind[..., None].sample(np.array([tail, 1 - tail]))
    return readings.min(), readings.max()


def _binned(kind: Emission) -> tuple[np.ndarray, list[str]]:
    """The chances of a few round intervals of a measurement, and their texts."""
    whole = not kind.supports(np.array(0.5))
    edges = MaxNLocator(5, integer=whole).tick_values(*_reach(kind, 0.1))[1:-1]
    edges = [float(f"{edge:.12g}") for edge in edges] or [0.0]
    below = kind[..., None].cdf(*in_two_parts(np.array(edges)))
    return np.diff(below, prepend=0, append=1), list(bin_labels(edges))


def _densities(
    ax: Axes | None, kind: Emission, titles: list[str], model: POMDP, name: Any, when: str
) -> Axes:
    """A curve for each state of `[actions, S]` distributions, in a style for each action."""
    whole = not kind.supports(np.array(0.5))
    # Each state's own quantiles are among the readings, so that a narrow peak is not missed.
    own = kind[..., None].sample(np.linspace(0.001, 0.999, 61))
    readings = np.append(np.linspace(*_reach(kind, 0.001), 400), own)
    readings = np.unique(readings.round() if whole else readings)
    heights = np.exp(kind[..., None].log_prob(*in_two_parts(readings)))
    ax, styles = axes(ax, 7.2), ["-", "--", ":", "-."]
    for (action, state), _ in np.ndenumerate(heights[..., 0]):
        colour, style = state_colours(model.states)[state], styles[action % len(styles)]
        ax.plot(readings, heights[action, state], style, color=colour, marker="." * whole)
    state_legend(ax, model.state_labels)
    key = [f"{styles[at % len(styles)]} {title}" for at, title in enumerate(titles) if title]
    title = f"Emissions{when}" + f" ({', '.join(key)})" * bool(key)
    return _titled(ax, title, text_of(name), "probability" if whole else "density", False)


def beliefs(
    model: POMDP,
    episodes: Episodes,
    episode: int = 0,
    *,
    smoothed: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The probability of each state along one episode, over what was done and seen at each step.

    Args:
        episode: Which of them, by position from 0.
        smoothed: Use the whole episode at every step, rather than only what came before.
    """
    check_model(model)
    check_episodes(episodes)
    one = episodes[check_count("episode", episode, 0, len(episodes) - 1)]
    spaces, count = one.spaces, int(one.steps[0]) + 1
    table = np.asarray((smooth_beliefs if smoothed else filter_beliefs)(model, one))[0, :count]
    across, columns = "step", _texts(range(count))
    if count <= _MOST_LABELLED_STEPS:
        channels = spaces.channels or [("observation", spaces.observations)]
        seen = np.asarray(one.observations[0, :count]).reshape(count, -1).T
        lines = {
            text_of(name): ["–" if index < 0 else text_of(labels[index]) for index in indices]
            for (name, labels), indices in zip(channels, seen.tolist(), strict=True)
        }
        for place, name in enumerate(spaces.measured):
            readings = one.measurements[0, :count, place]
            lines[text_of(name)] = ["–" if np.isnan(x) else f"{x:.4g}" for x in readings]
        if len(spaces.actions) > 1:
            taken = [spaces.actions[index] for index in one.actions[0, : count - 1]]
            lines = {"action": ["start", *_texts(taken)], **lines}
        if one.rewards is not None:
            paid = np.append(np.nan, one.rewards[0, : count - 1])
            lines["reward"] = ["" if np.isnan(reward) else f"{reward:+g}" for reward in paid]
        across = f"{', '.join(lines)} at each step"
        columns = ["\n".join(parts) for parts in zip(*lines.values(), strict=True)]
    ax = _draw_panels(ax, table.T[None], [""], _texts(model.state_labels), columns)
    name = text_of(episode if one.encoded_ids is None else one.ids[0])
    title = f"{'Smoothed beliefs' if smoothed else 'Beliefs'} in episode {name}"
    return _titled(ax, title, across, "state", False)


def _at(table: Any, step: int) -> tuple[Any, str]:
    """One step of a table with steps in front, and words for the title if the step matters."""
    count = table.shape[0]
    step = check_count("step", step, 0, count - 1 if count > 1 else None)
    table = table if isinstance(table, Emission) else np.asarray(table)
    return table[step % count], f" at step {step}" * (count > 1)


def _actions(spaces: Spaces, action: Any) -> tuple[list[int], list[str]]:
    """The indices of the actions to draw, and their panels' titles."""
    chosen = list(range(len(spaces.actions))) if action is None else [spaces.action_index(action)]
    if spaces.actions == range(1):
        return chosen, [""]
    return chosen, [named("action", spaces.actions[index]) for index in chosen]


def _texts(labels: Any) -> list[str]:
    return list(map(text_of, labels))


def _titled(ax: Axes, title: str, across: str, down: str, over_panels: bool) -> Axes:
    ax.set_title(title, pad=22 if over_panels else 6, **AS_TYPED)
    ax.set_xlabel(across, **AS_TYPED)
    ax.set_ylabel(down)
    return ax


def _draw_panels(
    ax: Axes | None,
    tables: np.ndarray,
    titles: Sequence[str],
    rows: Sequence[str],
    columns: Sequence[str],
    dividers: Sequence[int] = (),
) -> Axes:
    """One heat map for each of `tables`, `[panels, rows, columns]`, on one colour scale.

    A line is drawn before each of the columns `dividers`.
    """
    count, height, width = tables.shape

    def cell_with(across: int) -> float:
        down = math.ceil(count / across)
        return min(_LARGEST_CELL, _WIDEST / (across * width), _TALLEST / (down * height))

    across = max(range(count, 0, -1), key=lambda n: min(cell_with(n), 0.5))
    down = math.ceil(count / across)
    across = math.ceil(count / down)
    # Many cells need room for a label each, but not for their numbers.
    upright = _LETTER * (_longest(columns) + 2) * width
    wide = max(min(_LARGEST_CELL * width, 6.0), 1.3 * _LINE * width, 1.2)
    wide = min(_WIDEST / across, max(wide, upright if upright * across <= _WIDEST else 0))
    tall = min(_TALLEST / down, max(min(0.5 * height, 5.0), 1.1 * _LINE * height, 1.0))
    left = _LETTER * _longest(rows)
    if ax is None:
        below = 0.5 if upright <= wide else _LETTER * max(map(len, columns))
        ax = axes(None, across * (wide + _GAP) + left + 1.4, down * (tall + _GAP) + below + 0.7)
    else:
        room = np.array(ax.bbox.size) / ax.figure.dpi
        wide, tall = np.maximum(room - (left, 0), room / 2) / (across, down) * 0.85
    pitch_x, pitch_y = width * (1 + _GAP / 2 / wide), height * (1 + _GAP / tall)

    # A table spread over many states would look blank on a scale that ran to 1.
    top = 1.0 if tables.max() >= 0.5 else float(tables.max()) or 1.0
    numbered = wide / width >= 0.36 and tall / height >= 0.2
    for panel, (table, title) in enumerate(zip(tables, titles, strict=True)):
        x, y = panel % across * pitch_x - 0.5, panel // across * pitch_y - 0.5
        extent = (x, x + width, y + height, y)
        image = ax.imshow(
            table, cmap="Blues", vmin=0, vmax=top, extent=extent, aspect="auto", origin="upper",
            interpolation="nearest",
        )  # fmt: skip
        for column in dividers:
            ax.plot(
                [x + column] * 2, [y, y + height], color="black", linewidth=1, solid_capstyle="butt"
            )
        if title:
            ax.annotate(
                title, (x + width / 2, y), (0, 4), textcoords="offset points", ha="center",
                fontsize=10, annotation_clip=False, **AS_TYPED,
            )  # fmt: skip
        for (row, column), p in np.ndenumerate(table) if numbered else ():
            if p >= 0.005:
                ax.text(
                    x + column + 0.5, y + row + 0.5, f"{p:.2f}", ha="center", va="center",
                    fontsize=9, color="white" if p > 0.6 * top else "black",
                )  # fmt: skip

    ax.set_xlim(-0.5, (across - 1) * pitch_x + width - 0.5)
    ax.set_ylim((down - 1) * pitch_y + height - 0.5, -0.5)
    places, names, size = _ticks(rows, down, pitch_y, tall / height)
    ax.set_yticks(places, names, fontsize=size, **AS_TYPED)
    places, names, size = _ticks(columns, across, pitch_x, wide / width)
    spacing = wide / width * (places[1] - places[0] if len(places) > 1 else 1)
    if _LETTER * size / 9 * _longest(names) > spacing:
        names = [name.replace("\n", "  ") for name in names]
        ax.set_xticks(places, names, fontsize=size, rotation=90, **AS_TYPED)
    else:
        ax.set_xticks(places, names, fontsize=size, **AS_TYPED)
    ax.tick_params(length=2)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    aspect = max(10, 6 * down * tall)
    ax.figure.colorbar(image, ax=ax, label="probability", pad=0.02, aspect=aspect)
    return ax


def _ticks(
    labels: Sequence[str], repeats: int, pitch: float, cell: float
) -> tuple[list[float], list[str], float]:
    """The places, texts and font size of as many labels as fit cells of `cell` inches."""
    stride = math.ceil(_LINE / cell)
    if stride > 1 and all(label.isdigit() for label in labels):
        stride = 5 * math.ceil(stride * 3 / 5)
    shown = range(0, len(labels), stride)
    places = [index + repeat * pitch for repeat in range(repeats) for index in shown]
    return places, [labels[index] for index in shown] * repeats, min(10, 62 * cell * stride)


def _longest(labels: Sequence[str]) -> int:
    return max(len(line) for label in labels for line in label.split("\n"))
