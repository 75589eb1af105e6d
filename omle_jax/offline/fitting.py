"""The maximum-likelihood model of a log, and a report on how it was found."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from omle_jax.base.arrays import float_type, take
from omle_jax.base.checks import as_table
from omle_jax.base.display import Summarised
from omle_jax.families import starts
from omle_jax.families.space import ModelSpace, check_size
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch, make_batch
from omle_jax.model.episodes import Episodes
from omle_jax.model.family import Rows
from omle_jax.model.pomdp import EMISSION_AXES, POMDP
from omle_jax.offline.tournament import Outcome, Rules, first_starts, tournament
from omle_jax.search import population
from omle_jax.search.evidence import distinct_episodes

# Past this many multiplications an iteration, the starts compete on a sample of the episodes.
_MOST_WORK = 1e8
_LEAST_SAMPLE = 300
_NO_DATA = 1e-3  # expected visits


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Summarised):
    """What `fit` returns.

    Attributes:
        model: The best model found.
        log_likelihood: Its summed (and weighted) log-likelihood, in nats, without any prior.
        converged: Whether its score had stopped rising.
        status: Why the fit stopped and, if it did not converge, what to try.
        rows_without_data: The rows that no episode informs. They sum to 1, and mean nothing.
        progress: `[checks, starts]`, each start's log-likelihood; NaN where it was not running.
        progress_iterations: `[checks]`, the iterations done at each check.
    """

    model: POMDP
    log_likelihood: float
    converged: bool
    status: str
    rows_without_data: list[str]
    progress: np.ndarray
    progress_iterations: np.ndarray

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
            "starts": f"{len(ends)}, with {(ends >= ends[0] - 1).sum()} within 1 of the best",
            "median start": float(np.median(ends)),
            "rows without data": len(self.rows_without_data) or None,
            "status": self.status,
        }


def best_fits(
    space: ModelSpace,
    data: Episodes,
    rules: Rules,
    rng: starts.Rng,
    *,
    given: bool,
    weights: np.ndarray | None = None,
    mesh: Mesh | None = None,
) -> tuple[Outcome, Batch]:
    """Search a space for its likeliest models. With `given`, its origin is the first start."""
    check_size(space, rules.restarts)
    episodes = coded, summed = distinct_episodes(space, data, weights)
    batch = make_batch(coded, summed, mesh=mesh)
    count, length = sharding.largest(mesh, *coded.actions.shape)
    work = (length + 1) * space.template.states**2 * rules.restarts
    sample = max(int(_MOST_WORK / work), _LEAST_SAMPLE)
    points = first_starts(space, episodes, batch, rules.restarts, given, rng)
    if 2 * sample > count or rules.restarts == 1:
        return tournament(space, points, episodes, batch, rules, rng), batch

    chosen = rng.spawn(1)[0].permutation(len(summed))[:sample]
    part = take(coded, chosen), summed[chosen] * (summed.sum() / summed[chosen].sum())
    heats = dataclasses.replace(
        rules, iterations=max(rules.iterations // 2, 1), tolerance=10 * rules.tolerance
    )
    early = tournament(space, points, part, make_batch(*part, mesh=mesh), heats, rng)
    finalists = [
        take(early.fits.parameters, i) for i in (population.distinct(early.fits, 4) * 4)[:4]
    ]
    finalists = [starts.softened(space, point, 1e-3) for point in finalists]
    final = dataclasses.replace(rules, iterations=max(rules.iterations - early.checks[-1], 1))
    return tournament(space, finalists, None, batch, final, rng), batch


def reported(space: ModelSpace, outcome: Outcome, batch: Batch) -> Fit:
    """The user's view of a search."""
    best = take(outcome.fits, 0)
    if space.tabular and best.counts is None:
        best = take(population.climb(space, [best.parameters], batch, 1), 0)
    progress = np.full((len(outcome.scores), 1 + max(outcome.scores[-1])), np.nan)
    for row, scores in zip(progress, outcome.scores, strict=True):
        row[list(scores)] = list(scores.values())
    done = outcome.checks[-1]
    status = (
        f"converged after {done} iterations"
        if outcome.converged
        else f"stopped at the limit of {done} iterations while still improving; raise iterations"
    )
    return Fit(
        space.public(best.parameters),
        float(best.log_likelihood),
        outcome.converged,
        status,
        _rows_without_data(space, best.counts),
        progress,
        np.array(outcome.checks),
    )


def checked_prior(prior: Any, space: ModelSpace) -> Rows | None:
    """A user's pseudo-counts, as one table for each of the model's."""
    if prior is None:
        return None
    if not space.tabular:
        raise ValueError("prior needs a tabular model: states=, start= or a SoftmaxFamily")
    named = prior if isinstance(prior, Mapping) else dict.fromkeys(space.origin, prior)
    result = {name: np.zeros(table.shape, float_type()) for name, table in space.origin.items()}
    for name, counts in named.items():
        if name not in result:
            raise ValueError(f"prior names {name!r}, but the tables are {list(result)}")
        counts, shape = as_table(f"prior[{name!r}]", counts), result[name].shape
        fits = all(a in (1, b) for a, b in zip(counts.shape[::-1], shape[::-1], strict=False))
        if not fits or counts.ndim > len(shape) or (counts < 0).any():
            raise ValueError(
                f"prior[{name!r}] must be counts of at least 0 that broadcast to {list(shape)}"
            )
        result[name] += counts
    return result


def checked_weights(weights: Any, count: int) -> np.ndarray | None:
    """A user's episode weights."""
    if weights is None:
        return None
    table = as_table("weights", weights)
    if table.shape != (count,):
        raise ValueError(f"weights has shape {list(table.shape)}, but there are {count} episodes")
    if (table < 0).any():
        raise ValueError(f"weights[{int(table.argmin())}] is negative")
    if not table.any():
        raise ValueError("every weight is 0, so there are no episodes")
    return table


def _rows_without_data(space: ModelSpace, counts: Rows | None) -> list[str]:
    if counts is None or space.free is None:
        return []
    model, found = space.template, []
    axes = {
        "transition": "AS",
        "emission": EMISSION_AXES[model.emission_given][:-1],
        "first_emission": "S",
    }
    for name in filter(counts.__contains__, axes):
        empty = (counts[name].sum(-1) < _NO_DATA) & (jax.device_get(space.free[name]).sum(-1) > 1)
        kinds = axes[name].rjust(empty.ndim, "T")
        for index in np.argwhere(empty).tolist():
            words = [
                f"step {i}" if kind == "T"
                else f"action {model.spaces.actions[i]!r}" if kind == "A"
                else f"state {model.state_labels[i]!r}"
                for kind, i in zip(kinds, index, strict=True)
            ]  # fmt: skip
            found.append(f"{name}[{', '.join(words)}]")
    return found
