"""A model's tables, and its beliefs along an episode, as heat maps."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.arrays import at_step
from omle_jax.base.checks import check_count
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.model.joint import channel_models
from omle_jax.model.pomdp import EMISSION_AXES, POMDP, check_model
from omle_jax.model.spaces import Spaces, as_label, show
from omle_jax.model.symbols import opening_emission, stacked
from omle_jax.plots.canvas import AS_TYPED, named, text_of
from omle_jax.plots.panels import draw_panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELLED_STEPS = 80


def transition(
    model: POMDP, *, action: Any = None, step: int = 0, ax: "Axes | None" = None
) -> "Axes":
    """P(next state | state, action) as a heat map for each action.

    Args:
        model: The model.
        action: One action, by label. Left out, all of them.
        step: Which action of the episode, from 0, if the table changes with the step.
        ax: The axes to draw on. Left out, a new figure's.
    """
    check_model(model)
    table, when = _at(model.transition, 3, step)
    actions, titles = _actions(model.spaces, action)
    states = _texts(model.state_labels)
    ax = draw_panels(ax, table[actions], titles, states, states)
    return _titled(ax, f"Transitions{when}", "next state", "state", any(titles))


def emission(
    model: POMDP,
    *,
    action: Any = None,
    step: int = 0,
    state: Any = None,
    first: bool = False,
    channel: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """What each state emits, as a heat map; one for each action if emissions depend on it.

    Where rewards or endings are emitted too, symbols below 0.001 in every row are left out.

    Args:
        model: The model.
        action: One action, by label. Left out, all of them.
        step: The index, from 0, into a table that changes with the step.
        state: For emissions given the move, the state left, by label; rows are then the states
            arrived in. Left out, rows are the states left, averaged over where they lead.
        first: Draw the table of the first observation instead.
        channel: One channel, by name. Left out, they stand side by side.
        ax: The axes to draw on. Left out, a new figure's.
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
    parts = channel_models(model) if spaces.channels else {None: model}
    if channel is not None:
        if channel not in parts:
            raise ValueError(
                f"channel is {channel!r}, but the model has {show(spaces.observations)}"
            )
        parts = {None: parts[channel]}
    actions, titles = _actions(spaces, action)
    if first or form == "state":
        actions, titles = [0], [""]
    tables, columns, row, when = [], [], "state", ""
    for name, part in parts.items():
        if not first:
            table, row, when = _emitted(part, step, state)
            table, symbols = _shown(table[actions], part.spaces)
        elif name is None or name in dict(spaces.channels or ()):
            table, symbols = opening_emission(part)[None], _texts(part.spaces.observations)
        else:
            continue
        tables.append(table)
        columns += [s if name is None else f"{text_of(name)}\n{s}" for s in symbols]
    dividers = list(itertools.accumulate(table.shape[-1] for table in tables[:-1]))
    ax = draw_panels(ax, np.concatenate(tables, -1), titles, states, columns, dividers)
    paid = spaces.rewards is not None and not first
    across = "observation" + " and reward" * paid if channel is None else text_of(channel)
    title = "First observation" if first else f"Emissions{when}"
    return _titled(ax, title, across, row, any(titles))


def _emitted(model: POMDP, step: int, state: Any) -> tuple[np.ndarray, str, str]:
    """`[actions, S, symbols]`, what its rows are, and words for the title."""
    table, when = _at(model.emission, len(EMISSION_AXES[model.emission_given]), step)
    if model.emission_given == "state":
        return table[None], "state", when
    if model.emission_given == "action":
        return table, "new state", when
    if state is None:
        moves, moved_when = _at(model.transition, 3, step)
        return (moves[..., None] * table).sum(2), "old state", when or moved_when
    table = table[:, model.state_labels.index(as_label(state))]
    return table, "new state", f" on leaving {text_of(as_label(state))}{when}"


def _shown(table: np.ndarray, spaces: Spaces) -> tuple[np.ndarray, list[str]]:
    """The columns worth drawing, and their symbols."""
    paid = [""] if spaces.rewards is None else [f"\n{reward:+g}" for reward in spaces.rewards]
    ended = ["", "\nends"][: 1 + spaces.ends]
    symbols = list(map("".join, itertools.product(_texts(spaces.observations), paid, ended)))
    if len(symbols) == len(spaces.observations):
        return table, symbols
    kept = table.max((0, 1)) >= min(1e-3, table.max())
    return table[..., kept], list(itertools.compress(symbols, kept))


def beliefs(
    model: POMDP,
    episodes: Episodes,
    episode: int = 0,
    *,
    smoothed: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """The probability of each state along one episode, over what was done and seen at each step.

    Args:
        model: The model.
        episodes: Episodes over the model's spaces.
        episode: Which of them, by position from 0.
        smoothed: Use the whole episode at every step, rather than only what came before.
        ax: The axes to draw on. Left out, a new figure's.
    """
    from omle_jax.inference import posterior

    check_model(model)
    check_episodes(episodes)
    one = episodes[check_count("episode", episode, 0, len(episodes) - 1)]
    spaces, count = one.spaces, int(one.steps[0]) + 1
    table = np.asarray(
        (posterior.smooth_beliefs if smoothed else posterior.filter_beliefs)(model, one)
    )[0, :count]
    across, columns = "step", _texts(range(count))
    if count <= _MOST_LABELLED_STEPS:
        channels = spaces.channels or [("observation", spaces.observations)]
        seen = np.asarray(one.observations[0, :count]).reshape(count, -1).T
        lines = {
            text_of(name): ["–" if index < 0 else text_of(labels[index]) for index in indices]
            for (name, labels), indices in zip(channels, seen.tolist(), strict=True)
        }
        if len(spaces.actions) > 1:
            taken = [spaces.actions[index] for index in one.actions[0, : count - 1]]
            lines = {"action": ["start", *_texts(taken)], **lines}
        if one.rewards is not None:
            paid = np.append(np.nan, one.rewards[0, : count - 1])
            lines["reward"] = ["" if np.isnan(reward) else f"{reward:+g}" for reward in paid]
        across = f"{', '.join(lines)} at each step"
        columns = ["\n".join(parts) for parts in zip(*lines.values(), strict=True)]
    ax = draw_panels(ax, table.T[None], [""], _texts(model.state_labels), columns)
    name = text_of(episode if one.encoded_ids is None else one.ids[0])
    title = f"{'Smoothed beliefs' if smoothed else 'Beliefs'} in episode {name}"
    return _titled(ax, title, across, "state", False)


def _at(table: Any, rank: int, step: int) -> tuple[np.ndarray, str]:
    """One step's table, and words for the title if the step matters."""
    by_step = table.ndim > rank
    step = check_count("step", step, 0, len(table) - 1 if by_step else None)
    return at_step(stacked(table, rank), step), f" at step {step}" * by_step


def _actions(spaces: Spaces, action: Any) -> tuple[list[int], list[str]]:
    """The indices of the actions to draw, and their panels' titles."""
    chosen = list(range(len(spaces.actions))) if action is None else [spaces.action_index(action)]
    if spaces.actions == range(1):
        return chosen, [""]
    return chosen, [named("action", spaces.actions[index]) for index in chosen]


def _texts(labels: Any) -> list[str]:
    return list(map(text_of, labels))


def _titled(ax: "Axes", title: str, across: str, down: str, over_panels: bool) -> "Axes":
    ax.set_title(title, pad=22 if over_panels else 6, **AS_TYPED)
    ax.set(xlabel=across, ylabel=down)
    return ax
