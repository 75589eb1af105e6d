"""An interval for each parameter of a fitted model, from the curvature of the likelihood.

The curvature is taken at the nearest fit under a weak prior, which lies inside the simplex even
where the estimate is on its boundary. An entry's variance is then a binomial part, as if the states
were seen, and a part that comes from their being hidden. The interval holds the probabilities
within z standard errors of the estimate, with the binomial part taken at each of them. It is
Wilson's interval where the states can be read off, and Wald's where they are well hidden. Means,
log scales, log rates and coefficients get Wald's.
"""

import math
import warnings
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from omle_jax.base.arrays import replaced, take
from omle_jax.base.checks import check_concrete, normal_quantile
from omle_jax.base.compilation import quick_jit
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family
from omle_jax.families.custom import Custom
from omle_jax.families.model_class import around
from omle_jax.families.numeric import unit_errors
from omle_jax.inference.batch import Batch
from omle_jax.model.family import SoftmaxFamily
from omle_jax.model.parameters import (
    TINY,
    Tables,
    against,
    coefficients,
    entries_frame,
    estimates_of,
    kinds_of,
    reals_of,
    rows_of,
)
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.offline.log import Log, checked_log
from omle_jax.offline.restarts import climbed
from omle_jax.search.em import Fits

if TYPE_CHECKING:
    import pandas as pd

MAX_ENTRIES = 4000
_NUDGE = 1e-4  # of a logit, in central differences of the gradient
_LOOSE = 0.05  # the standard error from which an entry that rests on the prior is undetermined
_WEAK = 0.01  # of one step's information: the prior of a parameter that is no probability
_AT_ONCE = 16  # models in one pass over the episodes
_BLOCKS, _BLOCK = 20, 100  # of EM iterations toward the fit under the prior


def parameter_intervals(
    model: POMDP,
    data: Episodes,
    *,
    level: float = 0.95,
    family: Any = None,
    weights: Any = None,
) -> "pd.DataFrame":
    """An interval for each parameter of a model that was fitted to `data`.

    Coverage is approximate. It assumes that the model class is right, and says nothing of other
    optima of the likelihood. Exact zeros count as forbidden, as they do in `fit(start=)`.

    Args:
        model: The fitted model, of at most 4,000 free parameters.
        data: The episodes.
        level: The nominal coverage of each interval.
        family: The family that was fitted, if it is your own or has known entries.
        weights: `[N]`, how many times each episode counts.

    Returns:
        A row for each probability, each table's in the order of its `ravel()`: `table`, the
        entry's labels, `estimate`, `low`, `high` and `note`. That is "boundary" for an estimate
        of practically 0 or 1, "undetermined" where the data do not fix the entry (its interval is
        then 0 to 1), "fixed" for one that was not fitted, and otherwise empty. Then come a
        row for each state and `parameter` of a measurement, and the tables "initial_slopes" and
        "transition_slopes", with a row for each `covariate` as `Fit.coefficients` describes.
    """
    check_concrete("parameter_intervals", "log_likelihood can be", model, data, level, weights)
    check_model(model)
    return _intervals(model, checked_log(data, weights), family, normal_quantile(level))


def coefficient_intervals(model: POMDP, log: Log, family: Any) -> "pd.DataFrame":
    """`Fit.coefficients`."""
    import pandas as pd

    columns = ["table", "action", "state", "to", "covariate", "estimate", "low", "high"]
    columns = [name for name in columns if name != "action" or len(model.spaces.actions) > 1]
    if model.effects is None:
        return pd.DataFrame(columns=columns)
    frame = _intervals(model, log, family, normal_quantile(0.95))
    frame = frame[frame.table.str.endswith("_slopes")]
    # The reference state and level have no coefficient, nor has a move that is forbidden.
    possible = [
        np.repeat(np.ravel(getattr(model, name)) > 0, slopes.shape[-1] + 1)
        for name, slopes in model.effects.slopes.items()
    ]
    frame = frame[np.concatenate(possible) & ((frame.note != "fixed") | (frame.estimate != 0))]
    first = frame.table == "initial_slopes"
    frame = frame.assign(
        table=frame.table.str.removesuffix("_slopes"),
        to=frame.state.where(first, frame.next_state),
        state=frame.state.where(~first, None),
    )
    return frame[columns].reset_index(drop=True)


def _intervals(model: POMDP, log: Log, family: Any, z: float) -> "pd.DataFrame":
    frame = entries_frame(model).astype({"estimate": float})
    # Telling a flat direction from a weakly curved one takes float64.
    with jax.enable_x64(True):
        model, family = jax.tree.map(_widened, (model, family))
        models = _family_at(model, log, family)
        models, batch = replaced(models, prior=np.asarray(models.unit_prior)), log.batch(models)
        fit, likelier = _regularised(models, batch)
        if likelier is not None:
            models, model = replaced(models, origin=likelier), models.model(likelier)
        errors = unit_errors(model, log.scales_for(model))
        variance, from_prior = _variances(models, fit.parameters, batch, against(model), errors)
        rows = _of_probabilities(models, fit, variance.pop(""), from_prior.pop(""), z)
        found = {
            name: [own[name] for own in map(models.layout.unpack, rows)] for name in rows_of(model)
        }
        if any(np.isin(found[n][2], ["boundary", "undetermined"]).any() for n in against(model)):
            # The prior's fit is then far from the estimate, and its curvature would fix the log
            # odds of a move that is never seen.
            faint = replaced(models, prior=_WEAK * models.prior)
            near = models.soften(models.origin, 1e-12)
            spreads, shares = _variances(faint, near, batch, against(model), errors)
            for name in (f"{table}_slopes" for table in against(model)):
                variance[name], from_prior[name] = spreads[name], shares[name]
        kinds, estimates = kinds_of(model), estimates_of(model)
        for name, spread in variance.items():
            flat = (from_prior[name] > 0.5) & (spread > 0)
            half = np.where(flat, np.inf, z * np.sqrt(spread))
            centre = kinds[name].coordinates if name in kinds else estimates[name]
            ends = [centre - half, centre + half]
            if name in kinds:
                ends = [np.stack([*kinds[name].at(end).parameters.values()], -1) for end in ends]
            found[name] = [*ends, np.select([spread == 0, flat], ["fixed", "undetermined"], "")]
    columns = zip(*(found[name] for name in estimates), strict=True)
    for name, tables in zip(("low", "high", "note"), columns, strict=True):
        frame[name] = np.concatenate([np.ravel(table) for table in tables])
    return frame


def _widened(leaf: Any) -> Any:
    return np.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf


def _family_at(model: POMDP, log: Log, family: Any) -> Family:
    """The family that was fitted, with the model as its origin."""
    tables = rows_of(model) | reals_of(model)
    if family is None or type(family) is SoftmaxFamily:
        free = {name: table > 0 for name, table in rows_of(model).items()}
        free = free if family is None else jax.device_get(family.free)
        names = {*rows_of(model), *free.keys() & tables}
        if any(np.shape(free.get(name, ())) != tables[name].shape for name in names):
            raise ValueError("family must be the one that the model was fitted in")
        scales = log.scales_for(model)
        scales = scales if model.effects else scales._replace(covariates=())
        found: Family = around(model, log.data.spaces, free, scales)
    else:
        found = _matching(log.family(family=family), model)
    if (count := int(found.varied.sum())) > MAX_ENTRIES:
        raise ValueError(
            f"the model has {count:,} free parameters, but the limit is {MAX_ENTRIES:,}; "
            "resample the episodes and fit them with start= instead"
        )
    return found


def _matching(family: Any, model: POMDP) -> Family:
    """A user's family, fitted or not, at the parameters that give this model."""
    from scipy.optimize import least_squares

    def outputs(own: POMDP) -> Any:
        tables = rows_of(own) | reals_of(own)
        for name, kind in kinds_of(own).items():
            ends = kinds_of(model)[name][..., None].sample(np.array([0.01, 0.99]))
            spread = np.ptp(ends, axis=-1)
            tables[name] = [x / np.where(spread > 0, spread, 1) for x in kind.parameters.values()]
        return ravel_pytree(tables)[0]

    if jax.tree.map(np.shape, rows_of(family.template)) == jax.tree.map(np.shape, rows_of(model)):
        misfit = jax.jit(lambda own: outputs(family.model(own)) - outputs(model))
        found = least_squares(misfit, family.origin, jax.jit(jax.jacfwd(misfit)), gtol=1e-14)
        if np.abs(found.fun).max() < 1e-3:
            return replaced(family, origin=found.x)
    raise ValueError("family does not give this model; pass the fit's own, fitted.family")


def _regularised(family: Family, batch: Batch) -> tuple[Fits, Any]:
    """The nearest optimum under the family's prior; and without it, if the origin is not that."""
    given = take(climbed(family, family.origin[None], batch, 0), 0)
    start = np.asarray(family.soften(family.origin, 1e-3))
    fit = given._replace(parameters=start, objective=-np.inf)
    for _ in range(_BLOCKS):
        last, fit = fit, take(climbed(family, fit.parameters[None], batch, _BLOCK), 0)
        if fit.objective - last.objective < 1e-6:
            break
    if fit.log_likelihood < given.log_likelihood + 2:
        return fit, None
    warnings.warn(
        f"a model near this one is {fit.log_likelihood - given.log_likelihood:.1f} nats likelier, "
        "so the intervals lie around that one",
        stacklevel=4,
    )
    plain = replaced(family, prior=0 * family.prior)
    return fit, climbed(plain, fit.parameters[None], batch, _BLOCK).parameters[0]


def _variances(
    family: Family, centre: Any, batch: Batch, references: Tables, errors: Tables
) -> tuple[Tables, Tables]:
    """The variance of the probabilities (under the name ""), of each measurement's coordinates and
    of the coefficients; and the share of each that only the prior keeps finite."""
    logits, places = np.asarray(family.to_logits(centre)), np.argwhere(family.varied)
    half, slopes = _AT_ONCE // 2, []
    for first in range(0, max(len(places), 1), half):
        nudged = np.stack([logits] * _AT_ONCE)
        for offset, place in enumerate(places[first : first + half]):
            nudged[[offset, half + offset], *place] += _NUDGE, -_NUDGE
        found = jax.device_get(_sensitivities(family, nudged, batch, references))
        slopes.append(jax.tree.map(lambda own: (own[:half] - own[half:]) / (2 * _NUDGE), found))
    hessian, outputs, reals = jax.tree.map(lambda *own: np.concatenate(own)[: len(places)], *slopes)

    def flat(table: np.ndarray) -> np.ndarray:
        return table.reshape(len(places), math.prod(table.shape[1:]))

    rows = np.asarray(family.probabilities(centre))
    of_rows = flat(outputs[""] * np.sqrt(family.prior) / np.where(rows > TINY, rows, np.inf))
    of_reals = np.hstack([of_rows[:, :0], *(flat(own / errors[n]) for n, own in reals.items())])
    weak, hessian = _WEAK * of_reals @ of_reals.T, hessian[:, family.varied]
    # In these coordinates the prior's information is the identity. Those without any, such as a
    # constant added to a row's logits, change nothing.
    sizes, axes = np.linalg.eigh(of_rows @ of_rows.T + weak)
    kept = sizes > 1e-10 * sizes.max(initial=0)
    axes = axes[:, kept] / np.sqrt(sizes[kept])
    curvature, directions = np.linalg.eigh(axes.T @ (weak - (hessian + hessian.T) / 2) @ axes)
    axes, kept, variance, from_prior = axes @ directions, 1 / curvature.clip(1), {}, {}
    for name, slope in outputs.items():
        parts = (flat(slope).T @ axes) ** 2
        variance[name] = (parts @ kept).reshape(slope.shape[1:])
        from_prior[name] = (parts @ kept**2).reshape(slope.shape[1:]) / (variance[name] + 1e-300)
    return variance, from_prior


@quick_jit
def _sensitivities(family: Family, logits: Any, batch: Batch, references: Tables) -> tuple:
    """For each of some members: the gradient of the objective, the estimates, and `reals_of`."""

    def objective(logits: Any) -> Any:
        members = jax.vmap(family.from_logits)(logits)
        return (family.log_likelihood(members, batch) + jax.vmap(family.log_prior)(members)).sum()

    def outputs(logits: Any) -> tuple[Tables, Tables]:
        model = family.model(parameters := family.from_logits(logits))
        own = {"": family.probabilities(parameters)} | reals_of(model)
        return own | coefficients(model, references), reals_of(model)

    return jax.grad(objective)(logits), *jax.vmap(outputs)(logits)


def _of_probabilities(
    family: Family, fit: Fits, variance: np.ndarray, from_prior: np.ndarray, z: float
) -> tuple[np.ndarray, ...]:
    """The low ends, high ends and notes, in the family's layout."""
    layout, counts = family.layout, fit.counts[: len(variance)]
    estimate = np.asarray(family.probabilities(family.origin))
    centre = np.asarray(family.probabilities(fit.parameters))
    visits = np.where(layout.free, counts, 0).sum(1, keepdims=True).clip(0) + 1e-9
    room = 1 - layout.fixed.sum(1, keepdims=True)
    fixed = ~layout.free | (layout.free.sum(1, keepdims=True) < 2) | (room < 1e-6)
    if isinstance(family, Custom):
        # Entries may be tied across rows, so each has the visits that its variance is worth.
        fixed = variance < 1e-20
        visits = np.maximum(centre * (1 - centre) / np.maximum(variance, 1e-20) - 1, 1e-9)
        counts = visits * estimate
    hidden = np.maximum(variance - centre * (room - centre) / (visits + 1), 0)
    hidden /= 1 - np.minimum(from_prior, 0.6)  # near the boundary, the prior narrowed it
    low, high = _roots(estimate, room, z**2 / visits, z**2 * hidden)
    boundary = np.minimum(estimate, room - estimate) < 0.1 * np.minimum(centre, room - centre)
    # The prior also holds up an entry that the data press against 0, but that one cannot move far.
    counted = np.minimum(counts, visits - counts) > 0.5
    flat = (from_prior > 0.5) & (variance > _LOOSE**2) & counted
    undetermined = flat | (visits < 0.5) | (high - low > 0.9 * room)
    return (
        np.select([fixed, undetermined], [estimate, 0], low),
        np.select([fixed, undetermined], [estimate, room], high),
        np.select([fixed, undetermined, boundary], ["fixed", "undetermined", "boundary"], ""),
    )


def _roots(estimate: Any, room: Any, binomial: Any, constant: Any) -> tuple[Any, Any]:
    """The p from 0 to `room` with (p - estimate)² = binomial · p · (room - p) + constant."""
    middle = (estimate + binomial * room / 2) / (1 + binomial)
    half = np.sqrt(np.maximum(middle**2 - (estimate**2 - constant) / (1 + binomial), 0))
    most = np.maximum(room, estimate)
    return np.clip(middle - half, 0, estimate), np.clip(middle + half, estimate, most)
