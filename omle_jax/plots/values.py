"""A plan's value over all beliefs, where two or three states make that a line or a triangle."""

from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.planning.steps import best_match
from omle_jax.plots.canvas import AS_TYPED, axes, legend, named

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_POINTS, _MOST_LINES = 601, 50


def value(planned: Any, *, ax: "Axes | None" = None) -> "Axes":
    """What the plan earns from each belief, coloured by the action that it takes there.

    With two states each α-vector is a line, and the value is their upper edge. With three, beliefs
    form a triangle and the value is drawn as contours.

    Args:
        planned: What `plan` returned.
        ax: The axes to draw on. Left out, a new figure's.
    """
    if not hasattr(planned, "alpha_vectors"):
        raise ValueError(f"expected what plan returned, not a {type(planned).__name__}")
    states = [named("state", label) for label in planned.state_labels]
    if len(states) not in (2, 3):
        raise ValueError(
            f"beliefs can be drawn for 2 or 3 states, and the model has {len(states)}; "
            "om.plots.policy draws any plan's policy"
        )
    from matplotlib.patches import Patch

    ax = axes(ax, 6.4, 4.0 if len(states) == 2 else 5.2)
    draw = _along_line if len(states) == 2 else _over_triangle
    taken = draw(ax, planned.alpha_vectors, planned.alpha_actions, states)
    actions = planned.policy.spaces.actions
    legend(ax, [(Patch(color=f"C{a}"), named("action", actions[a])) for a in np.unique(taken)])
    ax.set_title("Value of the plan")
    return ax


def _along_line(
    ax: "Axes", vectors: np.ndarray, actions: np.ndarray, states: list[str]
) -> np.ndarray:
    from matplotlib.collections import LineCollection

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
    ax: "Axes", vectors: np.ndarray, actions: np.ndarray, states: list[str]
) -> np.ndarray:
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Polygon

    x, y = np.meshgrid(np.linspace(0, 1, _POINTS), np.linspace(0, _CORNERS[2, 1], _POINTS))
    third = y / _CORNERS[2, 1]
    beliefs = np.stack([1 - x - third / 2, x - third / 2, third], -1)
    best = best_match(beliefs.reshape(-1, 3), vectors).reshape(x.shape)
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
