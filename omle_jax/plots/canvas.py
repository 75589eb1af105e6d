"""Axes to draw on, and users' labels as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For every text that may hold a user's label; matplotlib would read `$x$` as mathematics.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST_LABEL = 32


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


def legend(ax: "Axes", entries: Sequence[tuple[Any, str]]) -> None:
    """A legend of (artist, name) pairs."""
    # The names go in afterwards, since matplotlib may skip one that starts with an underscore.
    box = ax.legend([artist for artist, _ in entries], ["-"] * len(entries), fontsize="small")
    for text, (_, name) in zip(box.get_texts(), entries, strict=True):
        text.set(text=name, **AS_TYPED)


def finish(ax: "Axes", across: str, up: str) -> None:
    """Name the axes of a curve over counts, and give it a grid."""
    ax.set(xlabel=across, ylabel=up)
    ax.grid(alpha=0.25)
    if ax.get_xscale() == ax.get_yscale() == "linear":
        ax.locator_params(axis="x", integer=True)
        ax.ticklabel_format(useOffset=False)
