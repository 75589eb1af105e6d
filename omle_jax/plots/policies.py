"""A policy as a graph, and a plan's value over all beliefs."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb, to_rgba_array
from matplotlib.patches import Patch, Polygon

from omle_jax.base.checks import check_count
from omle_jax.model.policy import Policy, check_policy, unrolled
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.plots.canvas import AS_TYPED, axes, legend, named
from omle_jax.plots.outline import Box, arrow_texts, box_text, explore, folded, merged

# What stays readable: steps across, arrows from one step to the next, and nodes in a ring.
_MOST_STEPS, _MOST_ARROWS, _MOST_NODES = 6, 16, 12
_LONGEST = 30
# Arrows bend by this share of their length, so that two between the same nodes stay apart.
_BEND = 0.16
_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_POINTS, _MOST_LINES = 601, 50
_CENTRED = {"ha": "center", "va": "center", **AS_TYPED}
_ARROW = {"arrowstyle": "-|>", "color": "0.45", "linewidth": 0.9}

_Pair = tuple[float, float]


def policy(
    policy: Policy,
    *,
    model: POMDP | None = None,
    steps: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The policy's first steps: a box for each action, and an arrow for what is then seen.

    Only reachable nodes are drawn, and nodes that act alike in the steps shown share a box. An
    arrow without a label is taken whatever is seen. A policy that acts for ever is drawn whole,
    with its cycles, if it is small enough and `steps` is left out.

    Args:
        model: Leaves out the arrows that this model rules out or makes very rare.
        steps: How many actions to show, at most 30. Left out, as many as stay readable, up to 6.
    """
    check_policy(policy, 1)
    horizon = whole = policy.horizon
    if model is not None:
        check_model(model)
        horizon = min(horizon, model.horizon or horizon)
    most = _MOST_STEPS if steps is None else check_count("steps", steps, most=_LONGEST)
    if whole == math.inf and steps is None and (model is None or model.stationary):
        ring = folded(unrolled(policy, _MOST_NODES + 2), model, _MOST_NODES)
        if ring is not None and _arrow_count(ring[1]) <= 2 * _MOST_ARROWS:
            return _draw_cycles(*ring, ax)
    policy, reached = explore(unrolled(policy, most), model, min(most, horizon))
    layers = merged(policy, reached)
    while steps is None and len(layers) > 2 and max(map(_arrow_count, layers)) > _MOST_ARROWS:
        layers = merged(policy, reached[: len(layers) - 1])

    names = [[box_text(policy, box) for box in layer] for layer in layers]
    arrows = [[arrow_texts(policy, box) for box in layer] for layer in layers]
    tallest = max(max(len(layer), 0.6 * _arrow_count(layer)) for layer in layers)
    heights = _heights(layers)
    # Each step is as wide, in inches, as its boxes and the labels that leave them.
    halves = np.array([0.04 * _text_width(texts) + 0.1 for texts in names])
    spans = [
        0.06 * _text_width([t for box in layer for t in box.values()]) for layer in arrows[:-1]
    ]
    across = np.cumsum([0, *(halves[:-1] + halves[1:] + 1.4 * np.array(spans) + 0.75)])
    ax = axes(ax, max(4.0, across[-1] + 2 * halves.max()), min(1.5 + 0.7 * tallest, 30))

    places = [(x, y) for x, layer in zip(across, heights, strict=True) for y in layer]
    drawn = iter(_draw_boxes(ax, places, list(itertools.chain(*names))))
    patches = [[next(drawn) for _ in layer] for layer in layers]
    for step, (left, right) in enumerate(itertools.pairwise(across)):
        placed: list[_Pair] = []
        lines = [
            (heights[step][source] * tallest, heights[step + 1][target] * tallest)
            for source, texts in enumerate(arrows[step])
            for target in texts
        ]
        for source, texts in enumerate(arrows[step]):
            for target, text in texts.items():
                y0, y1 = heights[step][source], heights[step + 1][target]
                ends = patches[step + 1][target], patches[step][source]
                ax.annotate("", (0, 0.5), (1, 0.5), *ends, _ARROW | {"shrinkB": 4}, zorder=1)
                if text:
                    along = _clear_spot((y0 * tallest, y1 * tallest), lines, placed)
                    x0, x1 = left + halves[step], right - halves[step + 1]
                    _draw_label(ax, x0 + along * (x1 - x0), y0 + along * (y1 - y0), text)

    ax.set(xlim=(-halves[0], across[-1] + halves[-1]), ylim=(1, 0), yticks=[], xlabel="step")
    ax.set_xticks(across[1:], [str(step) for step in range(len(layers) - 1)])
    ax.tick_params(length=0)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    shown, total = len(layers) - 1, "" if whole == math.inf else f" of {whole}"
    ax.set_title("Policy" + f", first {shown}{total} actions" * (shown < whole))
    return ax


def _arrow_count(layer: list[Box]) -> int:
    return sum(len(set(box.exits.values())) for box in layer)


def _heights(layers: list[list[Box]]) -> list[np.ndarray]:
    """Each box's height from 0 to 1, near those of the boxes that lead to it."""
    heights = [np.array([0.5])]
    for before, layer in itertools.pairwise(layers):
        sources: list[list[float]] = [[] for _ in layer]
        for box, height in zip(before, heights[-1], strict=True):
            for target in set(box.exits.values()):
                sources[target].append(height)
        rank = np.argsort(np.argsort([np.mean(found) for found in sources], kind="stable"))
        heights.append((rank + 0.5) / len(layer))
    return heights


def _clear_spot(own: _Pair, lines: list[_Pair], placed: list[_Pair]) -> float:
    """How far along an arrow its label is clear of other arrows and of the labels `placed`.

    An arrow is its heights at both ends. The label joins `placed`, as (how far along, height).
    """

    def height(line: _Pair, along: float) -> float:
        return line[0] + along * (line[1] - line[0])

    def room(along: float) -> float:
        y = height(own, along)
        to_labels = [max(abs(y - other), 0.5 * abs(along - x)) for x, other in placed]
        to_arrows = [0.1 + abs(y - height(line, along)) for line in lines if line != own]
        return min([0.4, *to_labels, *to_arrows])

    best = max((0.5, 0.4, 0.6, 0.3, 0.7, 0.22), key=room)
    placed.append((best, height(own, best)))
    return best


def _draw_cycles(policy: Policy, boxes: list[Box], ax: Axes | None) -> Axes:
    """The first box is the start, and exits index `boxes`."""
    names = [box_text(policy, box) for box in boxes]
    arrows = [arrow_texts(policy, box) for box in boxes]
    longest = _text_width([*names, *(text for texts in arrows for text in texts.values())])
    inches = 3.6 + 0.3 * len(boxes)
    ax = axes(ax, inches + 1.2 + 0.12 * longest, inches)
    turns = np.pi - 2 * np.pi * np.arange(len(boxes) - 1) / (len(boxes) - 1)
    places = np.column_stack([np.cos(turns), np.sin(turns)])
    places = np.vstack([[-1.55, 0.6], places])
    _draw_boxes(ax, places, names)
    ax.set(xlim=(-1.8, 1.5), ylim=(-1.35, 1.35), title="Policy, for ever")
    ax.set_axis_off()
    along = np.linspace(0, 1, 40)[:, None]
    for source, texts in enumerate(arrows):
        for target, text in texts.items():
            start, end = places[source], places[target]
            if source == target:
                path = start * (1 + 0.3 * np.sin(np.pi * along))
                path += 0.1 * np.sin(2 * np.pi * along) * start[::-1] * [1, -1]
                middle = 1.3 * start
            else:
                aside = 2 * _BEND * (end - start)[::-1] * [-1, 1]
                path = start + along * (end - start) + along * (1 - along) * aside
                middle = path[16]
            ax.plot(*path.T, color="0.45", linewidth=0.9, zorder=1)
            head = _ARROW | {"shrinkB": 0}
            ax.annotate("", tuple(path[28]), tuple(path[27]), arrowprops=head, zorder=1)
            if text:
                _draw_label(ax, middle[0], middle[1], text)
    return ax


def _draw_label(ax: Axes, x: float, y: float, text: str) -> None:
    """Words on an arrow."""
    clear = {"facecolor": "white", "linewidth": 0, "pad": 1, "alpha": 0.9}
    ax.text(x, y, text, fontsize=8, zorder=2, bbox=clear, **_CENTRED)


def _draw_boxes(ax: Axes, places: Any, texts: list[str]) -> list[Any]:
    """The start in grey, and then a colour for each text."""
    palette, boxes = sorted(set(texts[1:])), list[Any]()
    for (x, y), text in zip(places, texts, strict=True):
        colour = f"C{palette.index(text)}" if boxes else "0.5"
        pale = 0.75 + 0.25 * np.array(to_rgb(colour))
        frame = {"boxstyle": "round", "facecolor": pale, "edgecolor": colour}
        boxes.append(ax.text(x, y, text, fontsize=9, bbox=frame, **_CENTRED))
    return boxes


def _text_width(texts: list[str]) -> int:
    return max((len(line) for text in texts for line in text.split("\n")), default=0)


def value(planned: Any, *, ax: Axes | None = None) -> Axes:
    """What the result of `plan` earns from each belief, coloured by the action taken there.

    With two states each α-vector is a line, and the value is their upper edge. With three, beliefs
    form a triangle and the value is drawn as contours.
    """
    if not hasattr(planned, "alpha_vectors"):
        raise ValueError(f"expected what plan returned, not a {type(planned).__name__}")
    states = [named("state", label) for label in planned.state_labels]
    if len(states) not in (2, 3):
        raise ValueError(
            f"beliefs can be drawn for 2 or 3 states, and the model has {len(states)}; "
            "om.plots.policy draws any plan's policy"
        )
    ax = axes(ax, 6.4, 4.0 if len(states) == 2 else 5.2)
    draw = _along_line if len(states) == 2 else _over_triangle
    taken = draw(ax, planned.alpha_vectors, planned.alpha_actions, states)
    actions = planned.policy.spaces.actions
    legend(ax, [(Patch(color=f"C{a}"), named("action", actions[a])) for a in np.unique(taken)])
    ax.set_title("Value of the plan")
    return ax


def _along_line(
    ax: Axes, vectors: np.ndarray, actions: np.ndarray, states: list[str]
) -> np.ndarray:
    across = np.linspace(0, 1, _POINTS)
    values = np.outer(1 - across, vectors[:, 0]) + np.outer(across, vectors[:, 1])
    best = (values[1:] + values[:-1]).argmax(1)
    for vector in np.unique(best)[:: -(-len(np.unique(best)) // _MOST_LINES)]:
        ax.plot([0, 1], vectors[vector], color=f"C{actions[vector]}", linewidth=0.7, alpha=0.4)
    edge = np.column_stack([across, values.max(1)])
    pieces = list(np.stack([edge[:-1], edge[1:]], 1))
    colours = [f"C{action}" for action in actions[best]]
    ax.add_collection(LineCollection(pieces, colors=colours, linewidths=2.5, capstyle="round"))
    low, high = edge[:, 1].min(), edge[:, 1].max()
    span = high - low or abs(high) or 1
    ax.set(xlim=(0, 1), ylim=(low - 0.4 * span, high + 0.15 * span), ylabel="value")
    ax.set_xlabel(f"probability of {states[1]}", **AS_TYPED)
    return actions[best]


def _over_triangle(
    ax: Axes, vectors: np.ndarray, actions: np.ndarray, states: list[str]
) -> np.ndarray:
    x, y = np.meshgrid(np.linspace(0, 1, _POINTS), np.linspace(0, _CORNERS[2, 1], _POINTS))
    third = y / _CORNERS[2, 1]
    beliefs = np.stack([1 - x - third / 2, x - third / 2, third], -1)
    best = np.array([(row @ vectors.T).argmax(1) for row in beliefs])
    outside = beliefs.min(-1) < 0
    pale = to_rgba_array([f"C{action}" for action in range(actions.max() + 1)], alpha=0.45)
    image = pale[actions[best]] * ~outside[..., None]
    ax.imshow(image, origin="lower", extent=(0, 1, 0, _CORNERS[2, 1]), interpolation="nearest")
    values = np.ma.array((beliefs * vectors[best]).sum(-1), mask=outside)
    if np.ptp(values) > 1e-9 * np.abs(values).max():
        ax.clabel(ax.contour(x, y, values, 7, colors="0.25", linewidths=0.6), fontsize=8)
    ax.add_patch(Polygon(_CORNERS, fill=False, edgecolor="0.25"))
    for (across, up), name, vector in zip(_CORNERS, states, vectors.max(0), strict=True):
        text, below = f"{name}: {vector:.4g}", up == 0
        ax.text(across, up - 0.04 if below else up + 0.02, text, ha="center", **AS_TYPED)
    ax.set(xlim=(-0.12, 1.12), ylim=(-0.08, 0.95))
    ax.set_axis_off()
    return actions[best][~outside]
