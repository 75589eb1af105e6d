"""Choosing the number of hidden states."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.base.checks import check_concrete, check_count
from omle_jax.base.display import Summarised
from omle_jax.base.keys import generator
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.families.base import Family, Parameters
from omle_jax.inference import sharding
from omle_jax.inference.likelihood import log_likelihood
from omle_jax.model.entries import row_axes
from omle_jax.model.family import rows_of
from omle_jax.model.pomdp import POMDP, EmissionGiven
from omle_jax.offline.fitting import Fit, misses_patterns, noted, reported
from omle_jax.offline.log import Log, checked_log
from omle_jax.offline.restarts import Settings, best_fits

MOST_STATES = 32  # that a fit grows to by itself
_LOOK_AHEAD = 3  # sizes past the best that are tried while its errors still show a pattern


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Selection(Summarised):
    """What `choose_states` returns.

    Attributes:
        states: The chosen number of states.
        criterion: "BIC", where lower is better, or "held-out log-likelihood", where higher is.
        scores: The criterion by number of states.
        fits: The `Fit` by number of states.
    """

    states: int
    criterion: str
    scores: dict[int, float]
    fits: dict[int, Fit]

    def _facts(self) -> dict[str, Any]:
        scores = {f"{self.criterion} at {states}": score for states, score in self.scores.items()}
        return {"states": self.states, **scores}


def choose_states(
    data: Episodes,
    *,
    states: Iterable[int],
    key: jax.Array,
    held_out: Episodes | None = None,
    stationary: bool = True,
    emission_given: EmissionGiven | None = None,
    weights: Any = None,
) -> Selection:
    """Fit each number of `states`, and choose by BIC or by the likelihood of `held_out` episodes.

    BIC is -2 log-likelihood + parameters × ln(observed steps). The other arguments are `fit`'s.
    """
    check_concrete("choose_states", "call it outside them", data, key, held_out, weights)
    log = checked_log(data, weights)
    if held_out is not None:
        check_episodes(held_out)
    if not isinstance(states, Iterable) or not (
        sizes := sorted({check_count("states", n) for n in states})
    ):
        raise ValueError("states must list the numbers to compare, such as range(1, 6)")
    rng, length = generator(key), 0 if held_out is None else int(held_out.steps.max())
    fits: dict[int, Fit] = {}
    for size in sizes:
        family = log.family(
            length, states=size, stationary=stationary, emission_given=emission_given
        )
        fits[size] = _grown(family, log, Settings(), rng, fits[max(fits)] if fits else None)
    if held_out is None:
        scores = {size: fit.bic for size, fit in fits.items()}
        return Selection(min(scores, key=scores.__getitem__), "BIC", scores, fits)
    scores = {n: float(np.sum(log_likelihood(fit.model, held_out))) for n, fit in fits.items()}
    return Selection(max(scores, key=scores.__getitem__), "held-out log-likelihood", scores, fits)


def fit_any_size(
    family_with: Callable[[int], Family], log: Log, settings: Settings, rng: np.random.Generator
) -> Fit:
    """Add one state after another, each fit starting from the last, while they pay their way.

    A parameter costs ln ln n nats for n observed steps (Hannan and Quinn, 1979). That is still
    twice what fitting noise gains, whereas BIC's ln(n) / 2 passes over real states.
    """
    price = math.log(math.log(max(log.observed(), 16)))
    rough = dataclasses.replace(settings, tolerance=10 * settings.tolerance, patience=1)
    best = last = _grown(family_with(1), log, rough, rng, None)
    for size in range(2, MOST_STATES + 1):
        last = _grown(family_with(size), log, rough, rng, last)
        best = max(best, last, key=lambda fit: fit.log_likelihood - price * fit.free_parameters)
        if best is not last:
            unexplained = sharding.largest(log.mesh, int(misses_patterns(best, log)))[0]
            if not unexplained or size >= best.model.states + _LOOK_AHEAD:
                break
    family = family_with(best.model.states)
    start = family.layout.pack(jax.device_get(rows_of(best.model)))
    fit = reported(family, log, best_fits(family, log, settings, rng, [start]))
    if best is last:
        return noted(fit, f"more states still helped at the limit of {size}; pass states=")
    return noted(fit, f"chose {best.model.states} of 1 to {size} states")


def _grown(
    family: Family, log: Log, settings: Settings, rng: np.random.Generator, smaller: Fit | None
) -> Fit:
    """A fit of which half the starts are a `smaller` one with states split in two."""
    starts = []
    if smaller is not None:
        order = rng.permutation(smaller.model.states)
        splits = np.resize(order, (settings.restarts + 1) // 2).tolist()
        starts = [_split(smaller.model, state, family, rng) for state in splits]
    return reported(family, log, best_fits(family, log, settings, rng, starts))


def _split(model: POMDP, state: int, family: Family, rng: np.random.Generator) -> Parameters:
    """The model as a member of a larger family, with noisy copies of `state` and then of others."""
    more = rng.integers(model.states, size=family.template.states - model.states - 1)
    source = np.concatenate([np.arange(model.states), [state], more])
    copies, spread, tables = np.bincount(source)[source], rng.choice([0.3, 1.0]), {}
    for name, table in jax.device_get(rows_of(model)).items():
        over_states = name in ("initial", "transition")
        axes = [*row_axes(model, name), "state" if over_states else "symbol"]
        copied = np.zeros((), bool)
        for axis in (place for place, kind in enumerate(axes) if kind.endswith("state")):
            table = table.take(source, axis)
            copied = copied | (copies > 1).reshape(-1, *[1] * (len(axes) - axis - 1))
        table = (table + 0.01 / table.shape[-1]) / (copies if over_states else 1)
        tables[name] = table * np.exp(copied * rng.normal(0, spread, table.shape))
    return family.layout.normalised(family.layout.pack(tables)).astype(float_type())
