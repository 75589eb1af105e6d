"""The maximum-likelihood model of a log, its size and form, and a report on how it was found."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import take
from omle_jax.base.checks import check_concrete, check_count
from omle_jax.base.display import Summarised
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.families.base import Family, Parameters
from omle_jax.families.custom import Custom
from omle_jax.families.model_class import public_model
from omle_jax.families.numeric import Numeric
from omle_jax.families.tabular import Tabular
from omle_jax.inference import sharding
from omle_jax.inference.likelihood import log_likelihood
from omle_jax.inference.residuals import CLEARLY, surprise
from omle_jax.model.core import emitting
from omle_jax.model.family import SoftmaxFamily
from omle_jax.model.parameters import TINY, axes_of, kinds_of, labels_of, reals_of, rows_of
from omle_jax.model.pomdp import POMDP, EmissionGiven
from omle_jax.offline.log import Log, checked_log
from omle_jax.offline.parameter_intervals import coefficient_intervals
from omle_jax.offline.restarts import Outcome, Settings, best_fits

if TYPE_CHECKING:
    import pandas as pd

MOST_STATES = 32  # that a fit grows to by itself
_LOOK_AHEAD = 3  # sizes past the best that are tried while its errors still show a pattern
_DOUBT = math.log(20)  # the `surprise` from which a wider form of emission is tried
_NO_DATA = 1e-3  # expected visits
_MOST_RANKED = 2000  # parameters of a user's family, past which they are only counted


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
        free_parameters: The number of parameters that are free, and that the episodes inform.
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
    _source: tuple[Family, Parameters, Log]

    @cached_property
    def family(self) -> Any:
        """The family at the fitted parameters: your own module, or else a `SoftmaxFamily`."""
        family, parameters, _ = self._source
        if isinstance(family, Custom):
            return family.filled(jax.device_put(parameters))
        assert isinstance(family, Tabular)
        known = dict.fromkeys(reals_of(self.model), True)
        return SoftmaxFamily(self.model, known=known | family.tables(~family.varied))

    @cached_property
    def coefficients(self) -> "pd.DataFrame":
        """What the covariates do, with 95% intervals: a row for each `table`, `state`, `to` and
        `covariate`, with `estimate`, `low` and `high`, and `action` if there are several.

        They are log odds of `to` against state 0, or against the row's first state that is not
        forbidden. "intercept" is those where every number is 0 and every label at its first level.
        A number's is the change for each of its own units, and "sex=male" the change at that level.
        """
        return coefficient_intervals(self.model, self._source[2], self.family)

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
    sizes = isinstance(states, Iterable) and sorted({check_count("states", n) for n in states})
    if not sizes:
        raise ValueError("states must list the numbers to compare, such as range(1, 6)")
    length = 0 if held_out is None else int(held_out.steps.max())

    def family_with(size: int | None, form: Any) -> Family:
        return log.family(length, states=size, stationary=stationary, emission_given=form)

    def cost(fit: Fit) -> float:
        return fit.bic if held_out is None else -float(np.sum(log_likelihood(fit.model, held_out)))

    search = Search(log, Settings(), generator(key), family_with, cost)
    fits = {n: found.fit for n, found in search.compare(sizes, log.forms(emission_given)).items()}
    costs = {size: cost(fit) for size, fit in fits.items()}
    best = min(costs, key=costs.__getitem__)
    if held_out is None:
        return Selection(best, "BIC", costs, fits)
    return Selection(best, "held-out log-likelihood", {n: -costs[n] for n in costs}, fits)


class Found:
    """One search's result in one family."""

    def __init__(self, family: Family, log: Log, outcome: Outcome) -> None:
        self.family, self.log, self.outcome = family, log, outcome

    @cached_property
    def fit(self) -> Fit:
        """The user's view."""
        family, log, history = self.family, self.log, self.outcome.history
        best, offset, unvisited = take(self.outcome.fits, 0), log.offset(family), []
        parameters, least = best.parameters, _NO_DATA * min(log.weights.mean(), 1)
        if isinstance(family, Tabular):
            layout = family.layout
            choices = np.where(layout.fixed.sum(1) < 1 - 1e-6, layout.free.sum(1), 0)
            visits = np.where(layout.free, best.counts, 0).sum(1, keepdims=True)
            empty = (visits < least) & (choices[:, None] > 1)
            if isinstance(family, Numeric):
                empty |= family.movable.any(1, keepdims=True) & (family.steps(best.counts) < least)
            unvisited = _row_names(family, empty)
            # Whichever start won, such a row is the prior's or else the given model's.
            has_prior = (layout.free * family.prior).any(1, keepdims=True)
            parameters = np.where(empty & ~has_prior, family.origin, parameters)
        progress = np.full((len(history), 1 + max(history[max(history)])), np.nan)
        for row, scores in zip(progress, history.values(), strict=True):
            row[list(scores)] = np.array(list(scores.values())) - offset
        status = f"converged after {max(history)} iterations"
        if not self.outcome.converged:
            status = f"stopped at the limit of {max(history)} iterations while still improving"
            status += "; raise iterations"
        if (
            isinstance(family, Numeric)
            and (family.movable & ~empty & (parameters <= family.lowest)).any()
        ):
            status += "; a state's readings are all but equal, so its spread is the least allowed"
        score = float(best.log_likelihood) - offset
        free = _free_parameters(family, parameters, best.counts, least)
        return Fit(
            public_model(family, parameters), score, self.outcome.converged, status, unvisited,
            progress, np.array(list(history)), free,
            free * math.log(max(log.observed, 1)) - 2 * score, (family, parameters, log),
        )  # fmt: skip

    @cached_property
    def surprise(self) -> float:
        """How clearly the past predicts the fit's errors, on any process."""
        log = self.log
        own = surprise(emitting(self.fit.model, log.data.spaces.rewards), log.counted())
        return float(sharding.gathered(log.mesh, np.float32(own)).max())

    @property
    def wants_states(self) -> bool:
        """Whether the episodes clearly want more states than the fit has."""
        # Unequal weights fit another distribution than the episodes', whose errors prove nothing.
        weights = self.log.weights
        uneven = sharding.largest(self.log.mesh, int(np.ptp(weights[weights > 0]) > 0))[0]
        return self.outcome.converged and not uneven and self.surprise > CLEARLY


@dataclasses.dataclass(frozen=True)
class Search:
    """The one way in which a size and a form of emission are chosen: each is fitted, from the size
    before with a state split in two, and the least `cost` wins."""

    log: Log
    settings: Settings
    rng: np.random.Generator
    family_with: Callable[[int | None, Any], Family]
    cost: Callable[[Fit], float] = lambda fit: fit.bic

    def run(self, family: Family, starts: Iterable[Parameters] = ()) -> Found:
        """The best fit in one family."""
        outcome = best_fits(family, self.log, self.settings, self.rng, [*starts])
        return Found(family, self.log, outcome)

    def best(self, found: Iterable[Found]) -> Found:
        found = list(found)
        return min(found, key=lambda one: self.cost(one.fit)) if len(found) > 1 else found[0]

    def compare(self, sizes: list[int] | None, forms: list[Any]) -> dict[int, Found]:
        """The best form's fit at each size. With no `sizes`, states are added while they help.

        A wider form is tried where the past predicts the best fit's errors, or where a state may
        only stand for the last action.
        """
        found = self._grown(sizes, forms[0])
        for form in forms[1:]:
            best = self.best(found.values())
            if (len(found) > 1 and _has_copies(best.fit.model)) or best.surprise > _DOUBT:
                for size, wider in self._grown(sizes, form).items():
                    found[size] = self.best([found.get(size, wider), wider])
        return found

    def any_size(self, forms: list[Any]) -> Fit:
        """The fit at the best size, which rough fits find."""
        tolerance = 10 * self.settings.tolerance
        rough = dataclasses.replace(self.settings, tolerance=tolerance, patience=1)
        found = dataclasses.replace(self, settings=rough).compare(None, forms)
        best = self.best(found.values())
        fit = self.run(best.family, best.outcome.fits.parameters[:1]).fit
        note = f"chose {fit.model.states} of 1 to {max(found)} states"
        if fit.model.states == MOST_STATES:
            note = f"more states still helped at the limit of {MOST_STATES}; pass states="
        return noted(fit, note)

    def _grown(self, sizes: list[int] | None, form: Any) -> dict[int, Found]:
        found: dict[int, Found] = {}
        for size in sizes or range(1, MOST_STATES + 1):
            family, starts = self.family_with(size, form), []
            if found:
                assert isinstance(family, Tabular)
                smaller, count = found[max(found)].fit.model, (self.settings.restarts + 1) // 2
                order = np.resize(self.rng.permutation(smaller.states), count)
                starts = [_split(smaller, state, family, self.rng) for state in order.tolist()]
            found[size] = self.run(family, starts)
            best = self.best(found.values())
            if sizes is not None or best is found[size]:
                continue
            if size >= best.fit.model.states + _LOOK_AHEAD or not best.wants_states:
                break
        return found


def noted(fit: Fit, note: str) -> Fit:
    return dataclasses.replace(fit, status=f"{fit.status}; {note}")


def _has_copies(model: POMDP) -> bool:
    """Whether two states lead on alike, and are entered by different actions."""
    moves = np.asarray(model.transition)
    moves = moves if moves.ndim == 3 else moves.mean(0)
    entered = moves.mean(1) / (moves.mean(1).sum(0) + TINY)
    ahead = np.abs(moves[:, :, None] - moves[:, None]).sum(-1).mean(0) / 2
    apart = np.abs(entered[..., None] - entered[:, None]).sum(0) / 2
    return bool(((ahead < 0.25) & (apart > 0.5)).any())


def _split(model: POMDP, state: int, family: Tabular, rng: np.random.Generator) -> Parameters:
    """The model as a member of a larger family, with noisy copies of `state` and then of others."""
    more = rng.integers(model.states, size=family.template.states - model.states - 1)
    source = np.concatenate([np.arange(model.states), [state], more])
    copies, spread = np.bincount(source)[source], rng.choice([0.3, 1.0])
    model, tables, copied = jax.device_get(model), {}, {}
    for name, table in (rows_of(model) | reals_of(model)).items():
        axes, copied[name] = axes_of(model)[name], np.zeros((), bool)
        for axis in (place for place, kind in enumerate(axes) if kind.endswith("state")):
            table = table.take(source, axis)
            copied[name] = copied[name] | (copies > 1).reshape(-1, *[1] * (len(axes) - axis - 1))
        if name in rows_of(model):
            table = (table + 0.01 / table.shape[-1]) / (copies if axes[-1].endswith("state") else 1)
        tables[name] = table
    shapes = family.layout.shapes
    noise = family.layout.pack({n: copied[n] * rng.normal(0, spread, shape) for n, shape in shapes})
    return family.perturbed(family.member(tables), noise).astype(family.origin.dtype)


def _free_parameters(
    family: Family, parameters: Parameters, counts: np.ndarray, least: float
) -> int:
    """The parameters that the episodes can inform: not those of a step or an action that they do
    not have, nor of a label that never occurs."""
    layout, axes, informed = family.layout, axes_of(family.template), {}
    seen = np.abs(counts[: len(layout.free)])
    if isinstance(family, Numeric):
        seen = np.where(family.real, family.steps(counts), seen)
    for name, table in layout.unpack(seen).items():
        # Whatever the states do, since each size must count the same steps, actions and labels.
        given = tuple(n for n, axis in enumerate(axes[name]) if axis not in ("step", "action"))
        labels = tuple(n for n, axis in enumerate(axes[name]) if axis != "symbol")
        both = np.minimum(table.sum(given, keepdims=True), table.sum(labels, keepdims=True))
        informed[name] = np.broadcast_to(both > least, table.shape)
    mask = layout.pack(informed)
    if isinstance(family, Custom):
        return _rank(family, parameters, mask, counts[len(mask) + len(family.lowest) :, 0] > 0)
    choices = (mask & layout.free).sum(1) * (layout.fixed.sum(1) < 1 - 1e-6)
    free = np.maximum(choices - 1, 0).sum()
    if isinstance(family, Numeric):
        for name, table in family.tables(mask & family.movable).items():
            # As for a row's probabilities, only the differences between its slopes count.
            free += (np.maximum(table.sum(-2) - 1, 0) if "covariate" in axes[name] else table).sum()
    return int(free)


def _rank(family: Custom, parameters: Parameters, rows: np.ndarray, reals: np.ndarray) -> int:
    """The number of ways in which a user's parameters can change the informed entries."""
    if len(parameters) > _MOST_RANKED:
        return len(parameters)
    by_row, by_real = jax.device_get(_jacobian(family, parameters))
    slopes = np.concatenate([by_row[rows], by_real[reals]], dtype=float)
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + TINY
    return int(np.linalg.matrix_rank(slopes, 1e-4)) if slopes.size else 0


@eqx.filter_jit
def _jacobian(family: Custom, parameters: Parameters) -> Any:
    return jax.jacfwd(lambda own: (family.probabilities(own), family.contrasts(own)))(parameters)


def _row_names(family: Tabular, chosen: np.ndarray) -> list[str]:
    """Rows of the layout as in "transition[action 'stay', state 2]"."""
    names, model = [], family.template
    tables = family.layout.unpack(np.broadcast_to(chosen, family.layout.free.shape))
    for name in (*rows_of(model), *kinds_of(model).keys() & tables):
        axes = dict(itertools.islice(labels_of(model, name).items(), tables[name].ndim - 1))
        for index in np.argwhere(tables[name][..., 0]).tolist() if axes else ():
            parts = zip(axes.items(), index, strict=True)
            words = (f"{axis.removeprefix('next_')} {labels[i]!r}" for (axis, labels), i in parts)
            names.append(f"{name}[{', '.join(words)}]")
    return names
