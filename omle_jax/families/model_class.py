"""From a user's `states=`, `stationary=`, `emission_given=` or `family=` to a `Family`."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.analysis.projection import none_found
from omle_jax.analysis.revealing import check_alpha, grams
from omle_jax.base.arrays import namespace, replaced
from omle_jax.base.checks import check_count, check_distributions, check_memory
from omle_jax.families.base import Family, Parameters
from omle_jax.families.custom import Custom
from omle_jax.families.numeric import Numeric, Scales
from omle_jax.families.tabular import Tabular
from omle_jax.model.family import SoftmaxFamily, all_free, blank_model
from omle_jax.model.parameters import Tables, layout_of, reals_of, rows_of
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces


def emission_forms(spaces: Spaces, first_seen: bool) -> list[str]:
    """The default form of emission, and then any wider one that the episodes may call for.

    A reward that is a symbol often depends on the state left, so it needs "move". Otherwise it is
    the papers' "state", unless labels only ever follow actions.
    """
    if spaces.rewards is not None:
        return ["move"]
    if not first_seen and not spaces.measured:
        return ["action"]
    return ["state", "action"] if len(spaces.actions) > 1 else ["state"]


def check_class(states: Any, stationary: bool, emission_given: Any, family: Any) -> None:
    """Refuse a model class that is described twice, or not at all."""
    if family is None:
        if states is None:
            raise ValueError("pass states=, the number of hidden states, or a model family=")
        check_count("states", states)
    elif states is not None or emission_given is not None or not stationary:
        raise ValueError(
            "family= replaces states=, stationary= and emission_given=; pass one or the other"
        )
    elif not callable(family) or not isinstance(family, eqx.Module):
        raise ValueError("family must be an equinox.Module whose call returns a POMDP")


def family_of(
    spaces: Spaces,
    first_seen: bool,
    length: int,
    *,
    states: int | None = None,
    stationary: bool = True,
    emission_given: Any = None,
    family: Any = None,
    scales: Scales | None = None,
) -> Family:
    """The models that a user's arguments describe, for episodes of at most `length` actions.

    Measurements and covariates need the log's `scales`.
    """
    check_class(states, stationary, emission_given, family)
    if family is None:
        form = emission_given or emission_forms(spaces, first_seen)[0]
        steps = None if stationary else max(length, 1)
        _check_shape(spaces, states or 0, form, steps)
        model = blank_model(spaces, states or 0, form, first_seen, steps, scales and scales.kinds)
        return around(model, spaces, None, scales)
    with jax.ensure_compile_time_eval():
        model = family()
    if not isinstance(model, POMDP):
        raise ValueError(f"calling the family must return a POMDP, not a {type(model).__name__}")
    for name, table in rows_of(model).items():
        check_distributions(f"the family's {name}", namespace(table).asarray(table))
    if scales is None and reals_of(model):
        raise ValueError("a learner's family can have neither measurements nor covariates")
    if type(family) is SoftmaxFamily:
        return around(model, spaces, family.free, scales)
    return Custom.of(family, model, spaces.rewards, scales)


def around(model: POMDP, spaces: Spaces, free: Tables | None, scales: Scales | None) -> Tabular:
    """The tabular family of a model's shape, with that model as its origin."""
    model = model if scales is None else scales.driven(model)
    if scales is None or not reals_of(model):
        layout = layout_of(model, free)
        return Tabular(layout.pack(rows_of(model)), model, layout, spaces.rewards)
    return Numeric.of(model, spaces.rewards, jax.device_get(free or all_free(model)), scales)


def constrained(family: Family, alpha: float, window: int) -> Family:
    """Only the α-revealing models of a family. An α of 0 keeps them all."""
    if alpha and reals_of(family.template):
        raise ValueError("alpha needs a model with neither measurements nor covariates")
    check_alpha(alpha, window, family.seen_template)
    if not family.template.stationary and not reals_of(family.template):
        grams(family.template, window)  # refuses a window that is longer than the model
    return replaced(family, alpha=float(alpha), window=window)


def check_size(family: Family, members: int) -> None:
    """Refuse a search whose tables, with their gradients and history, cannot fit in memory."""
    _check_entries(family.template.states, family.layout.free.size * members)


def _check_shape(spaces: Spaces, states: int, form: str, steps: int | None) -> None:
    """`check_size` for a small search, before any table is made."""
    actions = len(spaces.actions)
    sizes = [len(labels) for _, labels in spaces.emitted] if spaces.channels else [spaces.symbols]
    rows = actions + len(sizes) * {"action": actions, "move": actions * states}.get(form, 1)
    _check_entries(states, (steps or 1) * states * rows * max(states, *sizes))


def _check_entries(states: int, entries: int) -> None:
    check_memory(f"a search over {states:,} states", 100.0 * entries)


def public_model(family: Family, parameters: Parameters) -> POMDP:
    """A member as a model whose arrays are on the device, like those of any other `POMDP`."""
    arrays, rest = eqx.partition(family.model(np.asarray(parameters)), eqx.is_array)
    return eqx.combine(jax.device_put(arrays), rest)


def unusable(family: Family) -> ValueError:
    """The error for a population in which no member is a model that a search may use."""
    if family.alpha:
        return none_found(family.alpha, family.window)
    return ValueError(
        "every model that was tried gives the episodes probability 0; check the family's known "
        "and forbidden entries"
    )
