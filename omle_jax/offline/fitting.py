"""The maximum-likelihood model of a log, and a report on how it was found."""

import dataclasses
import math
from typing import Any

import numpy as np

from omle_jax.base.arrays import take
from omle_jax.base.display import Summarised
from omle_jax.families.base import Family
from omle_jax.families.model_class import public_model
from omle_jax.families.tabular import Tabular
from omle_jax.inference.residuals import too_few_states
from omle_jax.model.entries import row_axes
from omle_jax.model.pomdp import POMDP
from omle_jax.model.symbols import emitting
from omle_jax.offline.log import Log
from omle_jax.offline.restarts import Outcome

_NO_DATA = 1e-3  # expected visits


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Summarised):
    """What `fit` returns.

    Attributes:
        model: The best model found.
        log_likelihood: Its summed (and weighted) log-likelihood, in nats, without any prior.
        converged: Whether its score had stopped rising.
        status: Why the fit stopped, and what to try if it did not converge or has too few states.
        rows_without_data: The rows that no episode informs. They sum to 1, and mean nothing.
        progress: `[checks, starts]`, each start's log-likelihood; NaN where it was not running.
        progress_iterations: `[checks]`, the iterations done at each check.
        free_parameters: The number of free parameters. Known and forbidden entries are not.
        bic: -2 log-likelihood + free parameters × ln(observed steps). Lower is better.
    """

    model: POMDP
    log_likelihood: float
    converged: bool
    status: str
    rows_without_data: list[str]
    progress: np.ndarray
    progress_iterations: np.ndarray
    free_parameters: int
    bic: float

    @property
    def restart_log_likelihoods(self) -> np.ndarray:
        """`[starts]`, where each start ended, best first. Hopeless starts were stopped early."""
        return -np.sort(-np.nanmax(self.progress, axis=0))

    def _facts(self) -> dict[str, Any]:
        ends = self.restart_log_likelihoods
        return {
            "states": self.model.states,
            "emission given": self.model.emission_given,
            "log-likelihood": self.log_likelihood,
            "BIC": self.bic,
            "starts": f"{len(ends)}, with {(ends >= ends[0] - 1).sum()} within 1 of the best",
            "median start": float(np.median(ends)),
            "rows without data": len(self.rows_without_data) or None,
            "status": self.status,
        }


def reported(family: Family, log: Log, outcome: Outcome) -> Fit:
    """The user's view of a search."""
    best, history = take(outcome.fits, 0), outcome.history
    parameters, free, unvisited = best.parameters, family.origin.size, []
    if isinstance(family, Tabular):
        layout = family.layout
        choices = np.where(layout.fixed.sum(1) < 1 - 1e-6, layout.free.sum(1), 0)
        free = int(np.maximum(choices - 1, 0).sum())
        visits = np.where(layout.free, best.counts, 0).sum(1, keepdims=True)
        empty = (visits < _NO_DATA * min(log.weights.mean(), 1)) & (choices[:, None] > 1)
        unvisited = _row_names(family, empty)
        # Whichever start won, such a row is the prior's or else the given model's.
        has_prior = (layout.free * family.prior).any(1, keepdims=True)
        parameters = np.where(empty & ~has_prior, family.origin, parameters)
    progress = np.full((len(history), 1 + max(history[max(history)])), np.nan)
    for row, scores in zip(progress, history.values(), strict=True):
        row[list(scores)] = list(scores.values())
    status = (
        f"converged after {max(history)} iterations"
        if outcome.converged
        else f"stopped at the limit of {max(history)} iterations while still improving; raise "
        "iterations"
    )
    score = float(best.log_likelihood)
    bic = free * math.log(max(log.observed(), 1)) - 2 * score
    model, checks = public_model(family, parameters), np.array(list(history))
    return Fit(model, score, outcome.converged, status, unvisited, progress, checks, free, bic)


def misses_patterns(fit: Fit, log: Log) -> bool:
    """Whether the episodes clearly want more states than the fit has."""
    # Unequal weights fit another distribution than the episodes', whose errors then prove nothing.
    if not fit.converged or np.ptp(log.weights[log.weights > 0]) > 0:
        return False
    return too_few_states(emitting(fit.model, log.data.spaces.rewards), log.counted())


def noted(fit: Fit, note: str) -> Fit:
    """The fit with more said in its status."""
    return dataclasses.replace(fit, status=f"{fit.status}; {note}")


def _row_names(family: Family, chosen: np.ndarray) -> list[str]:
    """Rows of the layout as in "transition[action 'stay', state 2]"."""
    names = []
    tables = family.layout.unpack(np.broadcast_to(chosen, family.layout.free.shape))
    for name, table in tables.items():
        axes = row_axes(family.template, name)
        for index in np.argwhere(table[..., 0]).tolist() if axes else ():
            parts = zip(axes.items(), index, strict=True)
            words = (f"{axis.removeprefix('next_')} {labels[i]!r}" for (axis, labels), i in parts)
            names.append(f"{name}[{', '.join(words)}]")
    return names
