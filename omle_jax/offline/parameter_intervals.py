"""An interval for each probability of a fitted model, from the curvature of the likelihood.

The curvature is taken at the nearest fit under a weak prior, which lies inside the simplex even
where the estimate is on its boundary. An entry's variance is then a binomial part, as if the states
were seen, and a part that comes from their being hidden. The interval holds the probabilities
within z standard errors of the estimate, with the binomial part taken at each of them. It is
Wilson's interval where the states can be read off, and Wald's where they are well hidden.
"""

import warnings
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import replaced, take
from omle_jax.base.checks import check_concrete, normal_quantile
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family
from omle_jax.families.model_class import around
from omle_jax.inference.batch import Batch
from omle_jax.model.entries import entries_frame
from omle_jax.model.family import SoftmaxFamily, rows_of, with_rows
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.offline.log import checked_log
from omle_jax.offline.restarts import climbed
from omle_jax.search.em import Fits

if TYPE_CHECKING:
    import pandas as pd

MAX_ENTRIES = 4000
_NUDGE = 1e-4  # of a log-probability, in central differences of the expected counts
_LOOSE = 0.05  # the standard error from which an entry that rests on the prior is undetermined
_AT_ONCE = 16  # models in one pass over the episodes
_BLOCKS, _BLOCK = 20, 100  # of EM iterations toward the fit under the prior


def parameter_intervals(
    model: POMDP,
    data: Episodes,
    *,
    level: float = 0.95,
    family: SoftmaxFamily | None = None,
    weights: Any = None,
) -> "pd.DataFrame":
    """An interval for each probability of a model that was fitted to `data`.

    Coverage is approximate. It assumes that the model class is right, and says nothing of other
    optima of the likelihood. Exact zeros count as forbidden, as they do in `fit(start=)`.

    Args:
        model: The fitted model, of at most 4,000 free probabilities.
        data: The episodes.
        level: The nominal coverage of each interval.
        family: The `SoftmaxFamily` that was fitted, if it has known entries.
        weights: `[N]`, how many times each episode counts.

    Returns:
        A row for each probability, each table's in the order of its `ravel()`: `table`, the
        entry's labels, `estimate`, `low`, `high` and `note`. That is "boundary" for an estimate
        of practically 0 or 1, "undetermined" where the data do not fix the entry (its interval is
        then 0 to 1), "fixed" for one that was not fitted, and otherwise empty.
    """
    check_concrete("parameter_intervals", "log_likelihood can be", model, data, level, weights)
    check_model(model)
    z, frame = normal_quantile(level), entries_frame(model)
    tables = {name: np.asarray(table, float) for name, table in rows_of(model).items()}
    free = _free_entries(tables, family)
    # Telling a flat direction from a weakly curved one takes float64, which every CPU has.
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        log = checked_log(data, weights)
        models = around(with_rows(jax.device_get(model), tables), data.spaces, free)
        models = replaced(models, prior=np.asarray(models.unit_prior))
        batch = log.batch(models)
        fit = _regularised(models, batch)
        variance, from_prior = _variances(models, fit, batch)

    layout, estimate, centre = models.layout, models.origin, fit.parameters
    visits = np.where(layout.free, fit.counts, 0).sum(1, keepdims=True) + 1e-9
    room = 1 - layout.fixed.sum(1, keepdims=True)
    hidden = np.maximum(variance - centre * (room - centre) / (visits + 1), 0)
    hidden /= 1 - np.minimum(from_prior, 0.6)  # near the boundary, the prior narrowed it
    low, high = _roots(estimate, room, z**2 / visits, z**2 * hidden)
    fixed = ~layout.free | (layout.free.sum(1, keepdims=True) < 2) | (room < 1e-6)
    boundary = np.minimum(estimate, room - estimate) < 0.1 * np.minimum(centre, room - centre)
    # The prior also holds up an entry that the data press against 0, but that one cannot move far.
    counted = np.minimum(fit.counts, visits - fit.counts) > 0.5
    flat = (from_prior > 0.5) & (variance > _LOOSE**2) & counted
    undetermined = flat | (visits < 0.5) | (high - low > 0.9 * room)
    columns = {
        "low": np.select([fixed, undetermined], [estimate, 0], low),
        "high": np.select([fixed, undetermined], [estimate, room], high),
        "note": np.select(
            [fixed, undetermined, boundary], ["fixed", "undetermined", "boundary"], ""
        ),
    }
    for name, matrix in {"estimate": estimate, **columns}.items():
        frame[name] = np.concatenate([table.ravel() for table in layout.unpack(matrix).values()])
    return frame


def _free_entries(tables: dict[str, np.ndarray], family: Any) -> dict[str, np.ndarray]:
    free = {name: table > 0 for name, table in tables.items()}
    if family is not None:
        masks = family.free if isinstance(family, SoftmaxFamily) else {}
        if jax.tree.map(np.shape, masks) != jax.tree.map(np.shape, free):
            raise ValueError("family must be the SoftmaxFamily that the model was fitted in")
        free = {name: np.asarray(masks[name]) for name in tables}
    if (count := sum(int(mask.sum()) for mask in free.values())) > MAX_ENTRIES:
        raise ValueError(
            f"the model has {count:,} free probabilities, but the limit is {MAX_ENTRIES:,}; "
            "resample the episodes and fit them with start= instead"
        )
    return free


def _regularised(family: Family, batch: Batch) -> Fits:
    """The nearest optimum under the family's prior."""
    given = take(climbed(family, family.origin[None], batch, 0), 0)
    fit = given._replace(
        parameters=np.asarray(family.soften(family.origin, 1e-3)), objective=-np.inf
    )
    for _ in range(_BLOCKS):
        last, fit = fit, take(climbed(family, fit.parameters[None], batch, _BLOCK), 0)
        if fit.objective - last.objective < 1e-6:
            break
    if fit.log_likelihood > given.log_likelihood + 2:
        warnings.warn(
            f"a model near this one is {fit.log_likelihood - given.log_likelihood:.1f} nats "
            "likelier, so the intervals do not hold; pass a fit and its own episodes",
            stacklevel=3,
        )
    return fit


def _variances(family: Family, fit: Fits, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's variance, and the share of it that only the prior keeps finite."""
    free = family.layout.free
    rows, prior, centre = np.nonzero(free)[0], family.prior[free], fit.parameters[free]
    # Louis (1982): the information is that of the counts, less what hiding the states loses.
    information = np.diag(fit.counts[free]) - _count_covariance(family, fit.parameters, batch)
    # In these coordinates the prior's information is the identity.
    unit = centre / np.sqrt(prior)
    information /= np.sqrt(prior * prior[:, None])
    normal = (rows[:, None] == np.unique(rows)) * unit[:, None]
    tangent = np.linalg.qr(normal, mode="complete")[0][:, normal.shape[1] :]
    curvature, directions = np.linalg.eigh(tangent.T @ information @ tangent)
    parts, kept = (unit[:, None] * (tangent @ directions)) ** 2, 1 / (1 + curvature.clip(0))
    variance, from_prior = np.zeros((2, *free.shape))
    variance[free] = parts @ kept
    from_prior[free] = parts @ kept**2 / (variance[free] + 1e-300)
    return variance, from_prior


def _count_covariance(family: Family, parameters: np.ndarray, batch: Batch) -> np.ndarray:
    """The derivative of the free entries' expected counts by their logarithms."""
    free = family.layout.free
    rows, columns = np.nonzero(free)
    signs, slopes = np.repeat([1, -1], _AT_ONCE // 2), []
    for first in range(0, len(rows), _AT_ONCE // 2):
        entries = np.tile(first + np.arange(_AT_ONCE // 2), 2) % len(rows)
        nudged = np.stack([parameters] * _AT_ONCE)
        nudged[np.arange(_AT_ONCE), rows[entries], columns[entries]] *= np.exp(signs * _NUDGE)
        up, down = np.split(np.asarray(_expected_counts(family, nudged, batch)[1])[:, free], 2)
        slopes.append((up - down) / (2 * _NUDGE))
    covariance = np.concatenate(slopes)[: len(rows)]
    return (covariance + covariance.T) / 2


_expected_counts = eqx.filter_jit(Family.expected_counts)


def _roots(estimate: Any, room: Any, binomial: Any, constant: Any) -> tuple[Any, Any]:
    """The p from 0 to `room` with (p - estimate)² = binomial · p · (room - p) + constant."""
    middle = (estimate + binomial * room / 2) / (1 + binomial)
    half = np.sqrt(np.maximum(middle**2 - (estimate**2 - constant) / (1 + binomial), 0))
    return np.clip(middle - half, 0, estimate), np.clip(
        middle + half, estimate, np.maximum(room, estimate)
    )
