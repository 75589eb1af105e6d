"""The boxes and words of a policy's picture."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.model.policy import Policy
from omle_jax.plots.canvas import AS_TYPED, named, text_of
from omle_jax.plots.outline import Box, Event

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The most actions in a box, or events on an arrow, that are named.
_MOST_NAMED = 3


def draw_label(ax: "Axes", x: float, y: float, text: str) -> None:
    """Words on an arrow."""
    clear = {"facecolor": "white", "linewidth": 0, "pad": 1, "alpha": 0.9}
    ax.text(x, y, text, ha="center", va="center", fontsize=8, zorder=2, bbox=clear, **AS_TYPED)


def draw_box(ax: "Axes", x: float, y: float, text: str, colour: str) -> Any:
    from matplotlib.colors import to_rgb

    pale = 0.75 + 0.25 * np.array(to_rgb(colour))
    frame = {"boxstyle": "round", "facecolor": pale, "edgecolor": colour}
    return ax.text(x, y, text, ha="center", va="center", fontsize=9, bbox=frame, **AS_TYPED)


def box_text(policy: Policy, box: Box) -> str:
    probs = np.array(box.action_probs)
    if not len(probs):
        return "start"
    order = np.argsort(-probs, kind="stable")[: np.count_nonzero(probs)]
    names = [named("action", policy.spaces.actions[action]) for action in order]
    if len(names) == 1:
        return names[0]
    if np.ptp(probs) == 0:
        return "any action"
    return _listed([f"{name}: {p:.0%}" for name, p in zip(names, probs[order], strict=True)], "\n")


def arrow_texts(policy: Policy, box: Box) -> dict[int, str]:
    """For each box that this one leads to, the words for the events that lead there."""
    events: dict[int, list[Event]] = defaultdict(list)
    for event, target in box.exits.items():
        events[target].append(event)
    if len(events) <= 1:
        return dict.fromkeys(events, "")
    # Name only the parts of an event that the choice of arrow depends on.
    parts = [0, 1, 2]
    for part in (0, 2, 1):
        rest = [other for other in parts if other != part]
        keys = {(tuple(event[n] for n in rest), target) for event, target in box.exits.items()}
        parts = rest if len(keys) == len({key for key, _ in keys}) else parts
    spaces = policy.spaces
    if not box.action_probs and 0 in parts:
        return {target: _drawn_text(policy, own) for target, own in events.items()}
    words = (
        lambda a: f"after {named('action', spaces.actions[a])}:",
        lambda o: text_of(spaces.observations[o]),
        lambda r: f"{(spaces.rewards or ())[r]:+g}",
    )
    lists = {
        target: list(dict.fromkeys(" ".join(words[n](event[n]) for n in parts) for event in own))
        for target, own in events.items()
    }
    commonest = max(lists, key=lambda target: len(lists[target]))
    if len(lists[commonest]) >= _MOST_NAMED and "\n" in _listed(lists[commonest]):
        lists[commonest] = ["otherwise"]
    return {target: _listed(texts) for target, texts in lists.items()}


def _drawn_text(policy: Policy, events: list[Event]) -> str:
    """Words for an arrow from the start of a mixture: first observations, each with its chance."""
    chances: dict[int, float] = defaultdict(float)
    for controller, seen, _ in events:
        chances[seen] += float(policy.weights[controller])
    names = [*(f"{text_of(label)}: " for label in policy.spaces.observations), ""]
    return _listed([f"{names[seen]}{chance:.0%}" for seen, chance in chances.items()])


def _listed(texts: list[str], between: str = ", ") -> str:
    if len(between.join(texts)) <= 20:
        return between.join(texts)
    if len(texts) > _MOST_NAMED:
        texts = [*texts[: _MOST_NAMED - 1], f"and {len(texts) - _MOST_NAMED + 1} more"]
    return "\n".join(texts)


def text_width(texts: list[str]) -> int:
    return max((len(line) for text in texts for line in text.split("\n")), default=0)
