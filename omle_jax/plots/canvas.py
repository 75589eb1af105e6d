"""Axes to draw on, users' labels as text, and heat maps side by side."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For every text that may hold a user's label; matplotlib would read `$x$` as mathematics.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST_LABEL = 32
# Inches. A cell is as large as the picture allows; lines of text need LINE between them.
WIDEST, TALLEST, LARGEST_CELL, LINE, LETTER, GAP = 13.0, 12.5, 0.7, 0.115, 0.075, 0.35


def axes(ax: "Axes | None", width: float = 6.4, height: float = 4.0) -> "Axes":
    """The caller's axes, or those of a new figure of this size in inches."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def text_of(label: Any) -> str:
    """A label as the user wrote it. A very long one loses its middle."""
    text = f"({', '.join(map(text_of, label))})" if isinstance(label, tuple) else str(label)
    half = LONGEST_LABEL // 2
    return text if len(text) <= LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def named(kind: str, label: Any) -> str:
    """A label that stands alone. A bare number would not say what kind of thing it names."""
    return text_of(label) if isinstance(label, str) else f"{kind} {text_of(label)}"


def state_colours(count: int) -> np.ndarray:
    """`[count, 4]`, the colour of each state in every picture."""
    from matplotlib import colormaps

    if count > 20:
        return colormaps["turbo"](np.linspace(0, 1, count))
    return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))


def state_legend(ax: "Axes", labels: Sequence[Any]) -> None:
    """The states' colours and names, beside the axes."""
    from matplotlib.patches import Patch

    patches = [Patch(color=colour) for colour in state_colours(len(labels))]
    entries = [(patch, named("state", label)) for patch, label in zip(patches, labels, strict=True)]
    legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=-(-len(labels) // 20))


def legend(ax: "Axes", entries: Sequence[tuple[Any, str]], **place: Any) -> None:
    """A legend of (artist, name) pairs."""
    # The names go in afterwards, since matplotlib may skip one that starts with an underscore.
    artists = [artist for artist, _ in entries]
    box = ax.legend(artists, ["-"] * len(entries), fontsize="small", **place)
    for text, (_, name) in zip(box.get_texts(), entries, strict=True):
        text.set(text=name, **AS_TYPED)


def finish(ax: "Axes", across: str, up: str) -> None:
    """Name the axes of a curve over counts, and give it a grid."""
    ax.set(xlabel=across, ylabel=up)
    ax.grid(alpha=0.25)
    if ax.get_xscale() == ax.get_yscale() == "linear":
        ax.locator_params(axis="x", integer=True)
        ax.ticklabel_format(useOffset=False)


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
