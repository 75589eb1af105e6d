"""Bins of a continuous reading. A bin's label is its interval, such as "(60, 100]".

The edges therefore go wherever labels go: into models, policies and saved files.
"""

import functools
import itertools
import math
import numbers
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

_EDGE = r"(-?inf|-?[0-9]+(?:\.[0-9]+)?(?:e[+-][0-9]+)?)"
_INTERVAL = re.compile(rf"\({_EDGE}, {_EDGE}(?:\]|(?<=inf)\))")


def bin_labels(edges: Sequence[float]) -> tuple[str, ...]:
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
