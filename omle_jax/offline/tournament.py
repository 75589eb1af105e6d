"""The search for the best fit to a fixed log.

A batch of starts climbs in blocks of iterations. A start that has settled, or cannot catch the
leader, gives its place to a new one: a split-and-merge of a good fit, or a fresh start.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import optax

from omle_jax.base.arrays import choose, take
from omle_jax.families import starts
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch
from omle_jax.inference.encoding import Coded
from omle_jax.model.family import Rows
from omle_jax.offline.initialisation import informed
from omle_jax.search import population
from omle_jax.search.em import Climb
from omle_jax.search.gradient import LBFGS, gradient_ascent

_BLOCK = 20  # iterations between visits to the host
_PATIENCE = 3  # the search ends after this many batches' worth of starts that did not win
_REACH = 8  # a start is dropped if this many more blocks like its last would leave it behind
_HANDOVER = 0.75  # of the iterations, after which no new start is begun


@dataclasses.dataclass(frozen=True)
class Rules:
    """How hard to search, and for what. `report` gets the iterations so far and the best score."""

    restarts: int = population.SIZE
    iterations: int = 3000
    tolerance: float = 1e-6
    prior: Rows | None = None
    optimizer: optax.GradientTransformation | None = None
    report: Callable[[int, float], None] = lambda iterations, score: None


@dataclasses.dataclass
class Outcome:
    """The fits, best first, and the log-likelihood of every start at every check."""

    fits: Climb
    converged: bool
    checks: list[int]
    scores: list[dict[int, float]]


def first_starts(
    space: ModelSpace,
    episodes: tuple[Coded, np.ndarray],
    batch: Batch,
    count: int,
    given: bool,
    rng: starts.Rng,
) -> list[Parameters]:
    """The model that was `given`, if one was, then informed and random starts in turn."""
    points = [space.origin] if given else []
    return points + [
        _new_start(space, episodes, batch, i % 3 < 2, rng) for i in range(count - given)
    ]


def tournament(
    space: ModelSpace,
    points: list[Parameters],
    episodes: tuple[Coded, np.ndarray] | None,
    batch: Batch,
    rules: Rules,
    rng: starts.Rng,
) -> Outcome:
    """Fit from `points`. New starts are drawn from `episodes`; with None there are none."""
    if rules.optimizer is not None or not space.tabular:
        return _by_gradient(space, points, batch, rules)
    names, last = list(range(len(points))), np.full(len(points), -np.inf)
    checks, scores = [0], []
    record, losers = -np.inf, 0
    while True:
        block = min(_BLOCK, rules.iterations - checks[-1])
        fits = population.climb(space, points, batch, block + 1, rules.prior, rank=False)
        checks.append(checks[-1] + block)
        scores.append(dict(zip(names, fits.log_likelihood.tolist(), strict=True)))
        leader = int(fits.objective.argmax())
        best, gains = fits.objective[leader], _gains(fits.objective, last)
        rules.report(checks[-1], float(fits.log_likelihood[leader]))
        close = rules.tolerance * max(1, abs(best))
        if best > record + 0.1 + 10 * close:
            record, losers = best, 0
        searching = episodes is not None and len(points) > 1 and losers < _PATIENCE * len(points)
        searching = searching and checks[-1] < _HANDOVER * rules.iterations
        spent = (gains <= close) | (fits.objective + _REACH * gains < best)
        converged = bool(gains[leader] <= close)
        if (converged and not searching and spent.all()) or checks[-1] >= rules.iterations:
            return Outcome(population.ranked(fits), converged, checks[1:], scores)

        points, last = [take(fits.parameters, i) for i in range(len(points))], fits.objective.copy()
        for place in np.flatnonzero(spent & searching):
            if place != leader and episodes is not None:
                if rng.random() < 0.7:
                    parent = take(
                        fits, leader if rng.random() < 0.7 or last[place] == -np.inf else place
                    )
                    points[place] = starts.varied(
                        space, parent.parameters, parent.counts, rng, 0.15
                    )
                else:
                    points[place] = _new_start(space, episodes, batch, rng.random() < 0.6, rng)
                names[place], last[place], losers = max(names) + 1, -np.inf, losers + 1


def _gains(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Each start's rise in the last block: huge if it is new, and 0 if it never scored."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(now.astype(float) - before, nan=0, posinf=1e100, neginf=0)


def _new_start(
    space: ModelSpace,
    episodes: tuple[Coded, np.ndarray],
    batch: Batch,
    from_data: bool,
    rng: starts.Rng,
) -> Parameters:
    # A generator of its own, since how much it draws depends on this process's episodes.
    (own,) = rng.spawn(1)
    if not from_data or not space.tabular:
        return starts.fresh(space, own)
    return take(sharding.gathered(batch.mesh, informed(space, *episodes, own)), 0)


def _by_gradient(
    space: ModelSpace, points: list[Parameters], batch: Batch, rules: Rules
) -> Outcome:
    stack, carried, best = starts.stack(points), None, None
    checks, scores, converged = [0], [], False
    while not converged and checks[-1] < rules.iterations:
        block = min(_BLOCK * (1 if rules.optimizer is None else 5), rules.iterations - checks[-1])
        fits, carried = gradient_ascent(
            space, stack, batch, np.asarray(block), rules.prior, rules.optimizer or LBFGS, carried
        )
        if best is not None:
            before = float(best.objective.max())
            converged = float(fits.objective.max()) - before <= rules.tolerance * max(
                1, abs(before)
            )
            fits = choose(fits.objective > best.objective, fits, best)
        best = population.usable(space, jax.device_get(fits))
        checks.append(checks[-1] + block)
        scores.append(dict(enumerate(best.log_likelihood.tolist())))
        rules.report(checks[-1], float(best.log_likelihood.max()))
    assert best is not None
    return Outcome(population.ranked(best), converged, checks[1:], scores)
