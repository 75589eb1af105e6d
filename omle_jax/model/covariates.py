"""Known values that shift the log odds of the first state and of each move."""

from collections.abc import Hashable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import AnyArray, contract, float_type, in_two_parts, is_traced, namespace
from omle_jax.base.checks import as_table
from omle_jax.model.spaces import Covariate, as_label, as_labels, show

DRIVEN = ("initial", "transition")
_LEAST_LOG_ODDS = -60.0  # so that no covariate, however far out, rules a move out by underflow


class Effects(eqx.Module):
    """A row of a table is in proportion to its own entries times exp(slopes · terms).

    A number has one term, its distance from `origin`. A label has one for each level, which is 0
    or 1.

    Attributes:
        origin: `[covariates]`, the values at which the model's own tables hold; 0 for labels.
        slopes: By table, its own axes and then its terms.
        probes: If given, zeros by table, whose gradient is what Newton's step needs. For each
            entry, that is a bound on the information about its logarithm and its slopes, flattened,
            and then its expected count.
    """

    origin: AnyArray
    slopes: dict[str, AnyArray]
    probes: dict[str, AnyArray] | None = None

    def terms(
        self, covariates: tuple[Covariate, ...], table: str, values: Any, remainders: Any = 0.0
    ) -> AnyArray:
        """`[..., terms]` of one table, from `[..., covariates]` numbers and indices of levels."""
        xp = namespace(self.origin, values)
        origin = jax.lax.stop_gradient(self.origin) if is_traced(self.origin) else self.origin
        shifted = (values - xp.broadcast_to(origin, values.shape)) + remainders
        columns = [
            shifted[..., place] == level if own.levels else shifted[..., place]
            for place, own in enumerate(covariates)
            for level in range(len(own.levels or [0]) * (table in own.tables))
        ]
        return xp.stack(columns, -1).astype(shifted.dtype)


def rows_by_step(effects: Effects, name: str, table: AnyArray, terms: Any, taken: Any) -> AnyArray:
    """A table `[A, rows, S]` as `[rows, S, T]`, for T steps' `[T, terms]` and `[T]` actions.

    The steps come last, since a short last axis wastes a processor's vectors.
    """
    xp = namespace(effects, table, terms, taken)
    chosen = (xp.arange(len(table))[:, None] == taken[None]).astype(terms.dtype)

    def applied(weights: Any, features: Any) -> Any:
        by_action = (chosen[:, None] * features[None]).reshape(-1, len(taken))
        weights = xp.moveaxis(weights.reshape(*table.shape, -1), 0, 2)
        return contract("suk,kt->sut", weights.reshape(*table.shape[1:], -1), by_action)

    own = xp.moveaxis(table, 0, 2)
    own = own if len(table) == 1 else own[..., taken]
    rows = shifted_rows(own, applied(effects.slopes[name], terms.T), 1)
    if effects.probes is None:
        return rows
    probe, now = effects.probes[name], jax.lax.stop_gradient(rows)
    ones = xp.concatenate([xp.ones_like(terms.T[:1]), terms.T])
    pairs = (ones[:, None] * ones[None]).reshape(-1, len(taken))
    # Twice the diagonal bounds a softmax's curvature, and is exact where there are two states.
    bound = 2 * now * (1 - now) * applied(probe[..., :-1], pairs)
    return rows * (1 + (bound + now * applied(probe[..., -1:], ones[:1])).sum(1, keepdims=True))


def term_names(covariates: tuple[Covariate, ...], table: str) -> list[Hashable]:
    """What each of a table's terms is called: "dose", or "sex=male"."""
    return [
        own.name if own.levels is None else f"{own.name}={level}"
        for own in covariates
        if table in own.tables
        for level in own.levels or [None]
    ]


def shifted_rows(table: AnyArray, log_odds: AnyArray, axis: int = -1) -> AnyArray:
    """Distributions along `axis` after a change of their log odds. Zeros stay 0."""
    xp = namespace(table, log_odds)
    top = xp.where(table > 0, log_odds, -np.inf).max(axis, keepdims=True)
    below = log_odds - (jax.lax.stop_gradient(top) if is_traced(top) else top)
    weights = table * xp.exp(xp.where(table > 0, xp.maximum(below, _LEAST_LOG_ODDS), 0))
    return weights / weights.sum(axis, keepdims=True)


def tables_at(model: Any, values: Any) -> dict[str, AnyArray]:
    """The tables that covariates drive, at `[..., covariates]` values, with `...` in front."""
    parts = (values, 0.0) if is_traced(values) else in_two_parts(values)
    tables = {}
    for name, slopes in model.effects.slopes.items():
        terms = model.effects.terms(model.spaces.covariates, name, *parts)
        flat = contract("nf,kf->nk", *(t.reshape(-1, t.shape[-1]) for t in (terms, slopes)))
        log_odds = flat.reshape(*terms.shape[:-1], *slopes.shape[:-1])
        own = namespace(model, values).broadcast_to(getattr(model, name), log_odds.shape)
        tables[name] = shifted_rows(own, log_odds)
    return tables


def covariate_values(covariates: tuple[Covariate, ...], given: Any) -> AnyArray:
    """`[..., covariates]` from a user's mapping by name, whose values broadcast together."""
    names = [own.name for own in covariates]
    if not hasattr(given, "keys") or set(given.keys()) != set(names):
        raise ValueError(
            f"the model has the covariates {show(names)}, and needs the value of each; pass "
            f"covariates={{{names[0]!r}: ...}}, or else use model.at with such a mapping"
        )

    def column(own: Covariate) -> Any:
        values, name = given[own.name], f"covariates[{own.name!r}]"
        if own.levels is None:
            table = as_table(name, values)
            return table if is_traced(table) else np.asarray(values, float)
        cells = np.asarray(values, object)
        for label in set(map(as_label, cells.flat)) - set(own.levels):
            raise ValueError(f"{name} is {label!r}, which is not among {show(own.levels)}")
        return np.vectorize(own.levels.index, [float])(cells)

    columns = list(map(column, covariates))
    xp = namespace(columns)
    return xp.stack(xp.broadcast_arrays(*columns), -1)


def read_effects(
    slopes: Any, origin: Any, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[tuple[Covariate, ...], Effects]:
    """`POMDP`'s `slopes` and `origin`, checked against the `shapes` of the tables."""
    named = isinstance(slopes, Mapping) and slopes and set(slopes) <= set(DRIVEN)
    if not named or not all(isinstance(own, Mapping) and own for own in slopes.values()):
        raise ValueError(f"slopes must map some of {list(DRIVEN)} to slopes by covariate")
    found: dict[Hashable, Covariate] = {}
    for table in sorted(slopes):
        for name, own in slopes[table].items():
            levels = as_labels(f"levels of {name!r}", own) if isinstance(own, Mapping) else None
            known = found.get(name, Covariate(name, levels, ()))
            if known.levels != levels:
                raise ValueError(f"the covariate {name!r} must have the same levels in each table")
            found[name] = known._replace(tables=(*known.tables, table))

    def packed(table: str) -> AnyArray:
        given = [(name, slopes[table][name]) for name in found if name in slopes[table]]
        parts = [
            as_table(f"slopes[{table!r}][{name!r}]", part)
            for name, own in given
            for part in (own.values() if isinstance(own, Mapping) else [own])
        ]
        xp = namespace(parts)
        try:
            return xp.stack([xp.broadcast_to(part, shapes[table]) for part in parts], -1)
        except ValueError:
            raise ValueError(f"slopes[{table!r}] must broadcast to {list(shapes[table])}") from None

    for name in set(origin or ()) - {name for name, own in found.items() if not own.levels}:
        raise ValueError(f"origin names {name!r}, which is no numeric covariate")
    centre = as_table("origin", [(origin or {}).get(name, 0.0) for name in found])
    tables = {table: packed(table) for table in sorted(slopes)}
    return tuple(found.values()), Effects(centre.astype(float_type()), tables)
