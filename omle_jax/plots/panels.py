"""Draws tables of probabilities as heat maps, side by side on one pair of axes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from omle_jax.plots.canvas import AS_TYPED, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Inches. A cell is as large as the picture allows; lines of text need LINE between them.
WIDEST, TALLEST, LARGEST_CELL, LINE, LETTER, GAP = 13.0, 12.5, 0.7, 0.115, 0.075, 0.35


def draw_panels(
    ax: "Axes | None",
    tables: np.ndarray,
    titles: Sequence[str],
    rows: Sequence[str],
    columns: Sequence[str],
    dividers: Sequence[int] = (),
) -> "Axes":
    """One heat map for each of `tables`, `[panels, rows, columns]`, on one colour scale.

    A line is drawn before each of the columns `dividers`.
    """
    count, height, width = tables.shape

    def cell_with(across: int) -> float:
        down = math.ceil(count / across)
        return min(LARGEST_CELL, WIDEST / (across * width), TALLEST / (down * height))

    across = max(range(count, 0, -1), key=lambda n: min(cell_with(n), 0.5))
    down = math.ceil(count / across)
    across = math.ceil(count / down)
    # Many cells need room for a label each, but not for their numbers.
    upright = LETTER * (_longest(columns) + 2) * width
    wide = max(min(LARGEST_CELL * width, 6.0), 1.3 * LINE * width, 1.2)
    wide = min(WIDEST / across, max(wide, upright if upright * across <= WIDEST else 0))
    tall = min(TALLEST / down, max(min(0.5 * height, 5.0), 1.1 * LINE * height, 1.0))
    left = LETTER * _longest(rows)
    if ax is None:
        below = 0.5 if upright <= wide else LETTER * max(map(len, columns))
        ax = axes(None, across * (wide + GAP) + left + 1.4, down * (tall + GAP) + below + 0.7)
    else:
        room = np.array(ax.bbox.size) / ax.figure.dpi
        wide, tall = np.maximum(room - (left, 0), room / 2) / (across, down) * 0.85
    pitch_x, pitch_y = width * (1 + GAP / 2 / wide), height * (1 + GAP / tall)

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
    if LETTER * size / 9 * _longest(names) > spacing:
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
    stride = math.ceil(LINE / cell)
    if stride > 1 and all(label.isdigit() for label in labels):
        stride = 5 * math.ceil(stride * 3 / 5)
    shown = range(0, len(labels), stride)
    places = [index + repeat * pitch for repeat in range(repeats) for index in shown]
    return places, [labels[index] for index in shown] * repeats, min(10, 62 * cell * stride)


def _longest(labels: Sequence[str]) -> int:
    return max(len(line) for label in labels for line in label.split("\n"))
