"""A policy as a graph, drawn from left to right."""

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.checks import check_count
from omle_jax.model.policy import Policy, check_policy
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.plots.canvas import AS_TYPED, axes, named, text_of
from omle_jax.plots.outline import Box, Event, explore, merged

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# What stays readable: steps across, and arrows from one step to the next.
_MOST_STEPS, _MOST_ARROWS, _MOST_NAMED = 6, 16, 3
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
    arrow without a label is taken whatever is seen.

    Args:
        policy: The policy.
        model: Leaves out the arrows that this model rules out or makes very rare.
        steps: How many actions to show, at most 30. Left out, as many as stay readable, up to 6.
        ax: The axes to draw on. Left out, a new figure's.
    """
    check_policy(policy, 1)
    horizon = policy.horizon
    if model is not None:
        check_model(model)
        horizon = min(horizon, model.horizon or horizon)
    most = _MOST_STEPS if steps is None else check_count("steps", steps, most=_LONGEST)
    policy, reached = explore(policy, model, min(most, horizon))
    layers = merged(policy, reached)
    while steps is None and len(layers) > 2 and max(map(_arrow_count, layers)) > _MOST_ARROWS:
        layers = merged(policy, reached[: len(layers) - 1])

    names = [[_box_text(policy, box) for box in layer] for layer in layers]
    arrows = [[_arrow_texts(policy, box) for box in layer] for layer in layers]
    tallest = max(max(len(layer), 0.6 * _arrow_count(layer)) for layer in layers)
    heights = _heights(layers)
    # Each step is as wide, in inches, as its boxes and the labels that leave them.
    halves = np.array([0.04 * _width(texts) + 0.1 for texts in names])
    spans = [0.06 * _width([t for box in layer for t in box.values()]) for layer in arrows[:-1]]
    across = np.cumsum([0, *(halves[:-1] + halves[1:] + 1.4 * np.array(spans) + 0.75)])
    ax = axes(ax, max(4.0, across[-1] + 2 * halves.max()), min(1.5 + 0.7 * tallest, 30))

    palette = {text: n for n, text in enumerate(sorted({t for ts in names[1:] for t in ts}))}
    patches = [
        [
            _box(ax, x, y, text, f"C{palette[text]}" if step else "0.5")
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
                    ax.text(
                        x0 + along * (x1 - x0), y0 + along * (y1 - y0), text, ha="center",
                        va="center", fontsize=8, zorder=2, **AS_TYPED,
                        bbox={"facecolor": "white", "linewidth": 0, "pad": 1, "alpha": 0.9},
                    )  # fmt: skip

    ax.set(xlim=(-halves[0], across[-1] + halves[-1]), ylim=(1, 0), yticks=[], xlabel="step")
    ax.set_xticks(across[1:], [str(step) for step in range(len(layers) - 1)])
    ax.tick_params(length=0)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    cut = len(layers) - 1 < policy.horizon
    ax.set_title("Policy" + f", first {len(layers) - 1} of {policy.horizon} actions" * cut)
    return ax


def _box(ax: "Axes", x: float, y: float, text: str, colour: str) -> Any:
    from matplotlib.colors import to_rgb

    pale = 0.75 + 0.25 * np.array(to_rgb(colour))
    frame = {"boxstyle": "round", "facecolor": pale, "edgecolor": colour}
    return ax.text(x, y, text, ha="center", va="center", fontsize=9, bbox=frame, **AS_TYPED)


def _box_text(policy: Policy, box: Box) -> str:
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


def _arrow_texts(policy: Policy, box: Box) -> dict[int, str]:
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


def _width(texts: list[str]) -> int:
    return max((len(line) for text in texts for line in text.split("\n")), default=0)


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
