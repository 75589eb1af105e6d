"""Bins of a continuous reading. A bin's label is its interval, such as "(60, 100]".

The edges therefore go wherever labels go: into models, policies and saved files.
"""

import functools
import itertools
import math
import numbers
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

_EDGE = r"(-?inf|-?[0-9]+(?:\.[0-9]+)?(?:e[+-][0-9]+)?)"
_INTERVAL = re.compile(rf"\({_EDGE}, {_EDGE}(?:\]|(?<=inf)\))")
_MOST_ROWS = 64  # distributions that are compared, of a table with more


def bin_labels(edges: Iterable[float]) -> tuple[str, ...]:
    """The labels of the bins below, between and above rising edges."""
    texts = [repr(float(edge) + 0.0).removesuffix(".0") for edge in edges]
    closed = (f"({low}, {high}]" for low, high in zip(["-inf", *texts], texts, strict=False))
    return (*closed, f"({['-inf', *texts][-1]}, inf)")


def in_bins(value: Any, labels: Sequence[Hashable]) -> Any:
    """The label whose interval holds a number, and else the value. Tuples go part by part."""
    if isinstance(value, tuple):
        alike = [label for label in labels if isinstance(label, tuple) and len(label) == len(value)]
        if not alike:
            return value
        return tuple(map(in_bins, value, zip(*alike, strict=True)))
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        return value
    bins = intervals(tuple(labels))
    # A float32 reading of 0.1 is a little over 0.1, but stands for that edge.
    reading = next((high for *_, high in bins if float(np.float32(high)) == value), float(value))
    holding = [label for label, low, high in bins if low < reading <= high]
    return holding[0] if len(holding) == 1 else value


def overlap(labels: tuple[Hashable, ...]) -> bool:
    """Whether two of the labels, or of their parts in one place, are bins that share readings."""
    if all(isinstance(label, tuple) for label in labels):
        return any(map(overlap, zip(*labels, strict=False)))
    bins = sorted((low, high) for _, low, high in intervals(labels))
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(bins))


@functools.lru_cache(maxsize=64)
def intervals(labels: tuple[Hashable, ...]) -> list[tuple[str, float, float]]:
    """The distinct labels that are intervals, each with its ends."""
    found = (_INTERVAL.fullmatch(text) for text in dict.fromkeys(labels) if isinstance(text, str))
    return [(match[0], float(match[1]), float(match[2])) for match in found if match]


def informative_edges(kinds: Sequence[Any], most: int) -> list[float]:
    """Edges of at most `most` bins that tell the distributions of some `Emission`s apart.

    They start as many quantiles of each. Then the edge whose loss costs the least mutual
    information between bin and distribution is dropped, again and again.
    """
    parts = [kind for kind in kinds if kind is not None]
    rows = jax.tree.map(lambda *leaves: np.concatenate(leaves, None, dtype=float), *parts)
    rows = rows[np.unique(np.linspace(0, rows.shape[0] - 1, _MOST_ROWS).astype(int)), None]
    quantiles = rows.sample(1 / (1 + np.exp(np.linspace(8, -8, max(65, most + 1))))[None])
    # Rounded to a few digits of each distribution's spread, which keeps the labels short.
    digits = -np.floor(np.log10(np.ptp(quantiles, axis=1) / 200 + 1e-300)).clip(-30, 30)
    pairs = zip(quantiles.tolist(), digits.astype(int).tolist(), strict=True)
    edges = np.unique([round(edge, places) for row, places in pairs for edge in row])
    mass = np.diff(rows.cdf(edges[None]), prepend=0, append=1).clip(1e-300).T

    def information(mass: np.ndarray) -> np.ndarray:
        return (mass * np.log(mass / mass.mean(-1, keepdims=True))).mean(-1)

    def losses(mass: np.ndarray) -> np.ndarray:
        return information(mass[:-1]) + information(mass[1:]) - information(mass[:-1] + mass[1:])

    loss = losses(mass)
    while len(edges) and (len(edges) >= most or loss.min() < 1e-7):
        at = int(loss.argmin())
        mass[at + 1] += mass[at]
        edges, loss, mass = (np.delete(values, at, 0) for values in (edges, loss, mass))
        loss[max(at - 1, 0) : at + 1] = losses(mass[max(at - 1, 0) : at + 2])
    return edges.tolist()
