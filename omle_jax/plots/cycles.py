"""A small controller with cycles, drawn whole: its nodes round a ring."""

from typing import TYPE_CHECKING

import numpy as np

from omle_jax.model.policy import Policy
from omle_jax.plots.boxes import arrow_texts, box_text, draw_box, draw_label, text_width
from omle_jax.plots.canvas import axes
from omle_jax.plots.outline import Box

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Arrows bend by this share of their length, so that two between the same nodes stay apart.
_BEND = 0.16


def draw_cycles(policy: Policy, boxes: list[Box], ax: "Axes | None") -> "Axes":
    """The first box is the start, and exits index `boxes`."""
    names = [box_text(policy, box) for box in boxes]
    arrows = [arrow_texts(policy, box) for box in boxes]
    longest = text_width([*names, *(text for texts in arrows for text in texts.values())])
    inches = 3.6 + 0.3 * len(boxes)
    ax = axes(ax, inches + 1.2 + 0.12 * longest, inches)
    turns = np.pi - 2 * np.pi * np.arange(len(boxes) - 1) / (len(boxes) - 1)
    places = np.column_stack([np.cos(turns), np.sin(turns)])
    places = np.vstack([[-1.55, 0.6], places])
    palette = {text: number for number, text in enumerate(sorted(set(names[1:])))}
    for number, ((x, y), text) in enumerate(zip(places, names, strict=True)):
        draw_box(ax, x, y, text, f"C{palette[text]}" if number else "0.5")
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
            head = {"arrowstyle": "-|>", "color": "0.45", "linewidth": 0.9, "shrinkB": 0}
            ax.annotate("", tuple(path[28]), tuple(path[27]), arrowprops=head, zorder=1)
            if text:
                draw_label(ax, middle[0], middle[1], text)
    return ax
