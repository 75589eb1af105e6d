"""The kinds of measurement. Each is a module of its own, and is named in `KINDS`."""

from typing import Any

import numpy as np

from omle_jax.model.emissions import gaussian, poisson
from omle_jax.model.emissions.base import Emission as Emission

_KINDS: list[type[Emission]] = [gaussian.Gaussian, poisson.Poisson]
KINDS = {kind.distribution: kind for kind in _KINDS}

_FEW = 12  # distinct numbers, which may be labels however rare they are
_RARE, _RARE_SHARE = 10, 0.2  # the rows of a label that is rare, and the most that those may have


def kind_named(distribution: Any) -> type[Emission]:
    """The kind of measurement that has this name."""
    if distribution not in tuple(KINDS):
        raise ValueError(
            f"a distribution must be one of {['categorical', *KINDS]}, not {distribution!r}"
        )
    return KINDS[distribution]


def default_distribution(name: Any, values: np.ndarray) -> str:
    """What a column of numbers, without its blanks, is taken for.

    Fractions are measurements, unless they are a few that keep recurring. Whole numbers are labels,
    unless they are too many and too rare for that, and then only the user can say what they are.
    """
    counts = np.unique(values, return_counts=True)[1]
    if (values != np.floor(values)).any():
        recurring = len(counts) <= _FEW and len(values) >= 3 * len(counts)
        return "categorical" if recurring else "gaussian"
    if len(counts) > _FEW and counts[counts < _RARE].sum() > _RARE_SHARE * len(values):
        raise ValueError(
            f"{name!r} holds {len(counts):,} different whole numbers in {len(values):,} rows, too "
            f'rare to be learned as labels; pass distribution={{{name!r}: "gaussian"}} for '
            'measurements, "poisson" for counts or "categorical" for codes, or cut them with bins='
        )
    return "categorical"
