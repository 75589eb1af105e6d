"""A policy as a graph, drawn from left to right."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from omle_jax.base.checks import check_count
from omle_jax.model.policy import Policy, check_policy, unrolled
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.plots.boxes import arrow_texts, box_text, draw_box, draw_label, text_width
from omle_jax.plots.canvas import axes
from omle_jax.plots.cycles import draw_cycles
from omle_jax.plots.outline import Box, explore, folded, merged

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# What stays readable: steps across, arrows from one step to the next, and nodes in a ring.
_MOST_STEPS, _MOST_ARROWS, _MOST_NODES = 6, 16, 12
_LONGEST = 30

_Pair = tuple[float, float]


def policy(
    policy: Policy,
    *,
    model: POMDP | None = None,
    steps: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The policy's first steps: a box for each action, and an arrow for what is then seen.

    Only reachable nodes are drawn, and nodes that act alike in the steps shown share a box. An
    arrow without a label is taken whatever is seen. A policy that acts for ever is drawn whole,
    with its cycles, if it is small enough and `steps` is left out.

    Args:
        policy: The policy.
        model: Leaves out the arrows that this model rules out or makes very rare.
        steps: How many actions to show, at most 30. Left out, as many as stay readable, up to 6.
        ax: The axes to draw on. Left out, a new figure's.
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
            return draw_cycles(*ring, ax)
    policy, reached = explore(unrolled(policy, most), model, min(most, horizon))
    layers = merged(policy, reached)
    while steps is None and len(layers) > 2 and max(map(_arrow_count, layers)) > _MOST_ARROWS:
        layers = merged(policy, reached[: len(layers) - 1])

    names = [[box_text(policy, box) for box in layer] for layer in layers]
    arrows = [[arrow_texts(policy, box) for box in layer] for layer in layers]
    tallest = max(max(len(layer), 0.6 * _arrow_count(layer)) for layer in layers)
    heights = _heights(layers)
    # Each step is as wide, in inches, as its boxes and the labels that leave them.
    halves = np.array([0.04 * text_width(texts) + 0.1 for texts in names])
    spans = [0.06 * text_width([t for box in layer for t in box.values()]) for layer in arrows[:-1]]
    across = np.cumsum([0, *(halves[:-1] + halves[1:] + 1.4 * np.array(spans) + 0.75)])
    ax = axes(ax, max(4.0, across[-1] + 2 * halves.max()), min(1.5 + 0.7 * tallest, 30))

    palette = {text: n for n, text in enumerate(sorted({t for ts in names[1:] for t in ts}))}
    patches = [
        [
            draw_box(ax, x, y, text, f"C{palette[text]}" if step else "0.5")
            for text, y in zip(names[step], heights[step], strict=True)
        ]
        for step, x in enumerate(across)
    ]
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
                ax.annotate(
                    "", (0, 0.5), (1, 0.5), patches[step + 1][target], patches[step][source],
                    {"arrowstyle": "-|>", "color": "0.45", "linewidth": 0.9, "shrinkB": 4},
                    zorder=1,
                )  # fmt: skip
                if text:
                    along = _clear_spot((y0 * tallest, y1 * tallest), lines, placed)
                    x0, x1 = left + halves[step], right - halves[step + 1]
                    draw_label(ax, x0 + along * (x1 - x0), y0 + along * (y1 - y0), text)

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
