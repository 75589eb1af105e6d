"""Axes to draw on, users' labels as text, and legends."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch

# For every text that may hold a user's label; matplotlib would read `$x$` as mathematics.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST_LABEL = 32


def axes(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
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
    if count > 20:
        return colormaps["turbo"](np.linspace(0, 1, count))
    return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))


def state_legend(ax: Axes, labels: Sequence[Any]) -> None:
    """The states' colours and names, beside the axes."""
    patches = [Patch(color=colour) for colour in state_colours(len(labels))]
    entries = [(patch, named("state", label)) for patch, label in zip(patches, labels, strict=True)]
    legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=-(-len(labels) // 20))


def legend(ax: Axes, entries: Sequence[tuple[Any, str]], **place: Any) -> None:
    """A legend of (artist, name) pairs."""
    # The names go in afterwards, since matplotlib may skip one that starts with an underscore.
    artists = [artist for artist, _ in entries]
    box = ax.legend(artists, ["-"] * len(entries), fontsize="small", **place)
    for text, (_, name) in zip(box.get_texts(), entries, strict=True):
        text.set(text=name, **AS_TYPED)


def finish(ax: Axes, across: str, up: str) -> None:
    """Name the axes of a curve over counts, and give it a grid."""
    ax.set(xlabel=across, ylabel=up)
    ax.grid(alpha=0.25)
    if ax.get_xscale() == ax.get_yscale() == "linear":
        ax.locator_params(axis="x", integer=True)
        ax.ticklabel_format(useOffset=False)
