"""A model's parameters as tables by name, as one matrix, and as a long table in the user's labels.

A search treats every distribution alike, so on one matrix with a row for each, every step of it is
one array operation, however many tables the model has.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from omle_jax.base.arrays import AnyArray, namespace, replaced, summed
from omle_jax.model.core import channels_of
from omle_jax.model.covariates import term_names
from omle_jax.model.emissions import Emission
from omle_jax.model.pomdp import POMDP, step_tables

if TYPE_CHECKING:
    import pandas as pd

# A model's tables, or anything of their shapes, by name. A channel's is as in "emission/mood".
Tables = dict[str, Any]
Matrix = Float[AnyArray, "rows width"]

TABLES = ("initial", "transition", "emission", "first_emission")
# Far below any count or probability that matters, and far above the subnormal numbers.
TINY = 1e-30

_GIVEN = {"state": (), "action": ("action",), "move": ("action", "state")}
_COLUMNS = (
    "table", "channel", "step", "action", "state", "next_state", "observation", "reward", "ended",
    "parameter", "covariate",
)  # fmt: skip


def by_name(tables: Mapping[str, Any]) -> Tables:
    """Tables, or mappings of them by channel, under one name each."""
    found = {}
    for name, table in tables.items():
        if isinstance(table, Mapping):
            found.update({f"{name}/{channel}": part for channel, part in table.items()})
        elif table is not None:
            found[name] = table
    return found


def rows_of(model: POMDP) -> Tables:
    """The model's probability tables."""
    tables = by_name({name: getattr(model, name) for name in TABLES})
    return {name: table for name, table in tables.items() if not isinstance(table, Emission)}


def kinds_of(model: POMDP) -> dict[str, Emission]:
    """The distributions of the model's measurements."""
    tables = by_name({name: getattr(model, name) for name in TABLES})
    return {name: table for name, table in tables.items() if isinstance(table, Emission)}


def reals_of(model: POMDP) -> Tables:
    """The parameters that may be any number: the measurements' coordinates, and the slopes."""
    slopes = model.effects.slopes if model.effects else {}
    coordinates = {name: kind.coordinates for name, kind in kinds_of(model).items()}
    return coordinates | {f"{name}_slopes": table for name, table in slopes.items()}


def with_each(model: POMDP, function: Callable[[str, Any], Any]) -> POMDP:
    """The model with `function(name, own)` for each table and each measurement, unchecked."""

    def table(name: str, own: Any) -> Any:
        if isinstance(own, Mapping):
            return OrderedDict((key, table(f"{name}/{key}", part)) for key, part in own.items())
        return None if own is None else function(name, own)

    effects = model.effects
    if effects is not None:
        slopes = {name: function(f"{name}_slopes", own) for name, own in effects.slopes.items()}
        effects = replaced(effects, slopes=slopes)
    tables = {name: table(name, getattr(model, name)) for name in TABLES}
    return replaced(model, **tables, effects=effects)


def with_rows(model: POMDP, tables: Tables) -> POMDP:
    """The model with these of `rows_of` and `reals_of` in place of its own, unchecked."""

    def table(name: str, own: Any) -> Any:
        if name in tables and isinstance(own, Emission):
            return own.at(tables[name])
        return tables.get(name, own)

    return with_each(model, table)


def axes_of(model: POMDP) -> dict[str, tuple[str, ...]]:
    """What each axis of `rows_of` and `reals_of` stands for: "step", "action", "state" and
    "next_state", and last "symbol", "parameter" or "covariate"."""
    stepped, kinds, axes = step_tables(model), kinds_of(model), {}
    for name in (*rows_of(model), *kinds, *reals_of(model).keys() - kinds.keys()):
        table, given = name.partition("/")[0].removesuffix("_slopes"), _GIVEN[model.emission_given]
        given = () if table == "first_emission" else given[:1] if name in kinds else given
        reached = "next_state" if "state" in given else "state"
        last = reached, "parameter" if name in kinds else "symbol"
        own = {"initial": ("state",), "transition": ("action", "state", "next_state")}
        slopes = ("covariate",) * name.startswith(f"{table}_slopes")
        axes[name] = ("step",) * (table in stepped) + own.get(table, given + last) + slopes
    return axes


def labels_of(model: POMDP, name: str) -> dict[str, Any]:
    """The labels along a table's axes. Its "symbol" is in parts, after the channel's name."""
    table, _, channel = name.partition("/")
    spaces, sizes = model.spaces, (rows_of(model) | reals_of(model))[name].shape
    known: Any = {"step": range(sizes[0]), "action": spaces.actions}
    labels = {axis: known.get(axis, model.state_labels) for axis in axes_of(model)[name]}
    if "covariate" in labels:
        labels["covariate"] = term_names(spaces.covariates or (), table.removesuffix("_slopes"))
    if labels.pop("symbol", None) is None and labels.pop("parameter", None) is None:
        return labels
    own = next(own for own in channels_of(model) if not channel or str(own.name) == channel)
    if own.measured:
        return labels | {"channel": [own.name], "parameter": own.later.arguments}
    if channel:
        return labels | {"channel": [own.name], "observation": dict(spaces.emitted)[own.name]}
    outcomes = spaces.emitted if table == "emission" else ()
    return labels | {"observation": spaces.observations, **{str(n): o for n, o in outcomes}}


def estimates_of(model: POMDP) -> Tables:
    """`rows_of`, each measurement's parameters along a last axis, and the `coefficients`."""
    measured = {
        name: np.stack(list(kind.parameters.values()), -1) for name, kind in kinds_of(model).items()
    }
    return rows_of(model) | measured | coefficients(model, against(model))


def against(model: POMDP) -> Tables:
    """For each row that covariates drive, the state that its log odds are against: the first that
    is possible."""
    driven = model.effects.slopes if model.effects else ()
    return {name: (np.asarray(getattr(model, name)) > 0).argmax(-1) for name in driven}


def coefficients(model: POMDP, references: Tables) -> Tables:
    """For each table of slopes, the log odds where the covariates are 0, and then each slope."""
    xp, found = namespace(model), {}
    for name, reference in references.items():
        effects, covariates = model.effects, model.spaces.covariates
        assert effects is not None and covariates is not None
        slopes = xp.asarray(effects.slopes[name])
        at_zero = effects.terms(covariates, name, 0 * effects.origin)
        level = xp.log(getattr(model, name) + TINY) + slopes @ at_zero
        table = xp.concatenate([level[..., None], slopes], -1)
        found[f"{name}_slopes"] = table - xp.take_along_axis(table, reference[..., None, None], -2)
    return found


def entries_frame(model: POMDP) -> "pd.DataFrame":
    """A row for each of `estimates_of`: its table, labels and `estimate`, in the order of `ravel`.

    A label that does not apply to a table is None, and a column that applies to none is left out.
    """
    import pandas as pd

    tables, rows = estimates_of(model), []
    for name in tables:
        axes = {"table": [name.partition("/")[0]], **labels_of(model, name)}
        if "covariate" in axes:
            axes["covariate"] = ["intercept", *axes["covariate"]]
        rows += [dict(zip(axes, own, strict=True)) for own in itertools.product(*axes.values())]
    used = [column for column in _COLUMNS if any(column in row for row in rows)]
    # As objects, so that whole numbers beside None do not become floats.
    frame = pd.DataFrame({c: pd.Series([row.get(c) for row in rows], dtype=object) for c in used})
    return frame.assign(estimate=np.concatenate([np.ravel(t) for t in tables.values()]))


class Layout(eqx.Module):
    """Where each table lies in the matrix, and which entries may change.

    Args:
        tables: The tables by name. Entries that are not free keep these values.
        free: For each table, the entries that may change. Left out, all.
        stepped: The names of the tables whose first axis is the step.

    Attributes:
        free: The entries that may change. A row shorter than the matrix is padded with fixed zeros.
        fixed: The other entries' values, and 0 where `free`.
    """

    free: Bool[AnyArray, "rows width"]
    fixed: Matrix
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    stepped: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, tables: Tables, free: Tables | None = None, stepped: Any = ()) -> None:
        self.shapes = tuple((name, table.shape) for name, table in tables.items())
        self.stepped = tuple(stepped)
        self.free = self.pack(free or {name: np.ones(shape, bool) for name, shape in self.shapes})
        self.fixed = self.pack(tables) * ~self.free

    def pack(self, tables: Tables) -> Matrix:
        """The tables, or anything of their shapes, as a matrix."""
        xp, width = namespace(tables), max(shape[-1] for _, shape in self.shapes)
        parts = [xp.asarray(tables[name]).reshape(-1, shape[-1]) for name, shape in self.shapes]
        return xp.concatenate([xp.pad(p, ((0, 0), (0, width - p.shape[1]))) for p in parts])

    def unpack(self, matrix: Matrix) -> Tables:
        """The inverse of `pack`."""
        tables, end = {}, 0
        for name, shape in self.shapes:
            start, end = end, end + math.prod(shape[:-1])
            tables[name] = matrix[start:end, : shape[-1]].reshape(shape)
        return tables

    def normalised(self, weights: Matrix) -> Matrix:
        """Share what each row's fixed entries leave among its free ones, by `weights`."""
        xp = namespace(self, weights)
        weights = xp.where(self.free, weights + TINY, 0)
        left = xp.maximum(1 - totals(self.fixed), 0)
        return self.fixed + weights * (left / xp.maximum(totals(weights), TINY))

    @property
    def steps(self) -> Int[np.ndarray, " rows"]:
        """Each row's step, or -1 if it serves every step."""
        parts = []
        for name, shape in self.shapes:
            rows = math.prod(shape[:-1])
            step = np.arange(rows) * shape[0] // rows
            parts.append(step if name in self.stepped else np.full(rows, -1))
        return np.concatenate(parts)


def totals(matrix: Matrix) -> Float[AnyArray, "rows 1"]:
    """The sum of each row, as a column."""
    return summed(matrix, -1)[..., None]


def layout_of(model: POMDP, free: Tables | None = None, reals: Tables | None = None) -> Layout:
    """The layout of a model's own probabilities, and after them any `reals`, which are not free."""
    tables, axes = rows_of(model), axes_of(model)
    masks = {name: np.ones(table.shape, bool) for name, table in tables.items()} | (free or {})
    for name, table in (reals or {}).items():
        tables[name], masks[name] = 0 * table, np.zeros(table.shape, bool)
    return Layout(tables, masks, [name for name in tables if "step" in axes[name]])
