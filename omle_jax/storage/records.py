"""What a saved file holds for each kind of thing: named fields, as JSON values and arrays.

The field names are the file format (docs/saved-files.md). Renaming an attribute of a class must
not rename its field.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.checks import check_distributions, check_horizon, normalised
from omle_jax.data.columns import Columns
from omle_jax.data.episodes import Episodes
from omle_jax.data.frames import RowIndex
from omle_jax.learners.protocol import History, Run
from omle_jax.model.covariates import DRIVEN, Effects, term_names
from omle_jax.model.emissions import KINDS, Emission
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import (
    Covariate,
    Labels,
    Measured,
    Spaces,
    as_label,
    as_labels,
    as_reward_values,
    nearest_reward,
)
from omle_jax.storage.migrations import Record

Saved = POMDP | Policy | Episodes | Run

_TABLES = ("initial", "transition", "emission", "first_emission", "reward", "hidden_reward", "cost")
_ROUNDINGS = 16  # by which a computed row may miss 1; a row further off was typed
_COLUMNS = ("observations", "actions", "rewards", "masks", "measurements", "covariates", "states")
_POLICY = ("weights", "opening", "action_probs", "successor")


def to_record(thing: Any) -> Record:
    """The fields of `thing`, with its kind. A run's parts are records too."""
    if isinstance(thing, POMDP):
        return {
            "kind": "model",
            **_spaces_fields(thing.spaces),
            "state_labels": _labels_field(thing.state_labels),
            "emission_given": thing.emission_given,
            "first_unseen": thing.first_unseen,
            "horizon": thing.horizon,
            "discount": float(thing.discount),
            "terminal": list(thing.terminal),
            "effects": thing.effects and _effects_record(thing.effects),
            **_table_fields(thing),
        }
    if isinstance(thing, Policy):
        arrays = {name: _array_field(getattr(thing, name)) for name in _POLICY}
        fields = {"planned_for": thing.planned_for, **_spaces_fields(thing.spaces)}
        return {"kind": "policy", **fields, **arrays}
    if isinstance(thing, Episodes):
        return {
            "kind": "episodes",
            **_spaces_fields(thing.spaces),
            "end_to_end": thing.ragged,
            **{name: _array_field(getattr(thing.stored, name)) for name in _COLUMNS},
            "steps": _array_field(thing.steps),
            "endings": _array_field(thing.endings),
            "ids": _array_field(thing.encoded_ids),
            **thing.index.to_record(),
        }
    if isinstance(thing, Run):
        return {
            "kind": "run",
            "policy": None if thing.policy is None else to_record(thing.policy),
            "model": None if thing.model is None else to_record(thing.model),
            "data": to_record(thing.data),
            "status": thing.status,
            "history": list(thing.history),
            "value": None if thing.value is None else float(thing.value),
        }
    parts = [f".{name}" for name in ("model", "policy") if hasattr(thing, name)]
    raise ValueError(
        f"only a POMDP, Policy, Episodes or Run can be saved, not a {type(thing).__name__}"
        + (f"; pass its {' or '.join(parts)}" if parts else "")
    )


def from_record(record: Record) -> Saved:
    """The thing that a record describes, checked as users' input is."""
    readers: Any = {"model": _model, "policy": _policy, "episodes": _episodes, "run": _run}
    return readers[record["kind"]](record)


def _table_fields(model: POMDP) -> Record:
    """A table by channel is the fields `emission_0`, `emission_1` and so on."""
    fields = {}
    for name in _TABLES:
        table = getattr(model, name)
        parts = table.values() if isinstance(table, Mapping) else ()
        fields[name] = None if parts else _array_field(table)
        fields.update({f"{name}_{place}": _part_field(part) for place, part in enumerate(parts)})
    return fields


def _part_field(part: Any) -> Any:
    if not isinstance(part, Emission):
        return _array_field(part)
    return {"kind": part.distribution, **jax.tree.map(_array_field, part.parameters)}


def _read_part(field: Any) -> Any:
    if not isinstance(field, dict):
        return field
    kind = KINDS[field["kind"]]
    return kind(**{name: field[name] for name in kind.arguments})


def _effects_record(effects: Effects) -> Record:
    slopes = {table: _array_field(effects.slopes.get(table)) for table in DRIVEN}
    return {"kind": "effects", "origin": _array_field(effects.origin), **slopes}


def _read_effects(record: Record, model: POMDP, covariates: tuple[Covariate, ...]) -> Effects:
    def finite(name: str, *shape: int) -> jax.Array:
        return jax.device_put(_checked(record, name, "f", shape, np.finfo(float).min))

    terms = {table: len(term_names(covariates, table)) for table in DRIVEN}
    slopes = {t: finite(t, *getattr(model, t).shape, terms[t]) for t in DRIVEN if terms[t]}
    return Effects(finite("origin", len(covariates)), slopes)


def _model(record: Record) -> POMDP:
    spaces, states = _read_spaces(record), as_labels("state_labels", record["state_labels"])
    tables = {}
    for name in _TABLES:
        parts = spaces.emitted if name == "emission" else spaces.channels or ()
        tables[name] = record[name]
        if f"{name}_0" in record:
            tables[name] = OrderedDict(
                (channel, _read_part(record[f"{name}_{place}"]))
                for place, (channel, _) in enumerate(parts)
            )
    model = POMDP(
        **tables,
        horizon=record["horizon"],
        discount=record["discount"],
        emission_given=record["emission_given"],
        first_unseen=record["first_unseen"],
        terminal=[states[index] for index in record["terminal"]],
        state_labels=states,
        action_labels=spaces.actions,
        observation_labels=dict(spaces.channels) if spaces.channels else spaces.observations,
        reward_values=spaces.rewards,
        ends=spaces.ends,
    )

    # The constructor would widen float32 tables and move the last bit of a computed row.
    def as_saved(name: str, saved: Any, built: Any) -> Any:
        if isinstance(saved, Mapping):
            return OrderedDict((key, as_saved(name, saved[key], built[key])) for key in built)
        if saved is None or isinstance(saved, Emission):
            return built
        if saved.dtype not in (np.float32, float_type()) or saved.shape != built.shape:
            return built
        return jax.device_put(normalised(saved, _ROUNDINGS) if name in _TABLES[:4] else saved)

    kept = {name: as_saved(name, tables[name], getattr(model, name)) for name in _TABLES}
    effects = spaces.covariates and _read_effects(record["effects"], model, spaces.covariates)
    return replaced(model, spaces=spaces, effects=effects, **kept)


def _policy(record: Record) -> Policy:
    spaces = _read_spaces(record)
    seen, paid, _ = spaces.symbol_shape
    actions = len(spaces.actions)
    horizon, nodes, _ = _checked(record, "action_probs", "f", (None, None, actions), 0).shape
    mixed = len(_checked(record, "weights", "f", (None,), 0))
    by_action = 1 if record["successor"].shape[2:3] == (1,) else actions
    _checked(record, "opening", "iu", (mixed, seen + 1), 0, nodes)
    # A policy with cycles has one layer, which leads back to itself.
    layers = 1 if horizon == len(record["successor"]) == 1 else horizon - 1
    _checked(record, "successor", "iu", (layers, nodes, by_action, seen + 1, paid), 0, nodes)
    for name in ("weights", "action_probs"):
        check_distributions(name, record[name])
    planned_for = record["planned_for"] and check_horizon(record["planned_for"])
    return Policy(
        **{name: record[name] for name in _POLICY}, spaces=spaces, planned_for=planned_for
    )


def _episodes(record: Record) -> Episodes:
    spaces, ragged = _read_spaces(record), record["end_to_end"]
    steps = _checked(record, "steps", "iu", (None,), 0)
    count = len(steps)
    acted: Any = (int(steps.sum()),) if ragged else (count, record["actions"].shape[-1])
    shown = (acted[0] + count,) if ragged else (count, acted[1] + 1)
    sizes = np.array([len(own) for _, own in spaces.channels or ()] or len(spaces.observations))
    levels = [len(own.levels or ()) for own in spaces.covariates or ()]
    expected: dict[str, Any] = {
        "observations": ("i", (*shown, *sizes.shape), -1, sizes),
        "actions": ("i", acted, -1, len(spaces.actions)),
        "rewards": ("f", acted),
        "masks": ("b", (*acted, len(spaces.actions))),
        "measurements": ("f", (*shown, len(spaces.measured))),
        "covariates": ("f", (*shown, len(levels))),
        "states": ("i", shown, -1),
    }
    needed = {"measurements": spaces.measured, "covariates": levels}
    for name in _COLUMNS:
        if record[name] is not None or needed.get(name):
            _checked(record, name, *expected[name])
    _checked(record, "steps", "iu", (count,), 0, acted[-1] + 1)
    endings, ids = _checked(record, "endings", "i", (count,), -1, 2), record["ids"]
    if ids is not None:
        _checked(record, "ids", "u", (count, None))
    columns, index = {name: record[name] for name in _COLUMNS}, RowIndex.from_record(record, steps)
    if ragged:
        data = Episodes.from_rows(Columns(**columns), steps, endings, spaces, ids, index)
    else:
        data = Episodes(**columns, steps=steps, endings=endings, spaces=spaces, encoded_ids=ids)
    rows = data.rows()
    if (rows.actions < 0).any():
        raise ValueError("actions has a gap within an episode")
    if rows.rewards is not None and spaces.rewards and not spaces.open_rewards:
        declared = nearest_reward(rows.rewards, spaces.rewards)[1]
        if not (declared | np.isnan(rows.rewards)).all():
            raise ValueError("rewards holds a value that is not among reward_values")
    return replaced(data, index=index)


def _run(record: Record) -> Run:
    return Run(
        None if record["policy"] is None else _policy(record["policy"]),
        None if record["model"] is None else _model(record["model"]),
        _episodes(record["data"]),
        History(record["history"]),
        None if record["value"] is None else float(record["value"]),
        status=record["status"],
    )


def _array_field(values: Any) -> np.ndarray | None:
    return None if values is None else np.asarray(values)


def _checked(
    record: Record,
    name: str,
    kinds: str,
    shape: tuple[int | None, ...],
    least: float | None = None,
    beyond: Any = np.inf,
) -> np.ndarray:
    """An array field, given its dtype's kinds, its shape (None: any size) and its range."""
    array = record[name]
    fits = array.ndim == len(shape) and all(
        size in (None, found) for size, found in zip(shape, array.shape, strict=True)
    )
    if not fits or array.dtype.kind not in kinds:
        raise ValueError(
            f"{name} is {array.dtype} of shape {list(array.shape)}, which does not fit the rest"
        )
    if least is not None and not ((least <= array) & (array < beyond)).all():
        raise ValueError(f"{name} holds values out of range, from {array.min()} to {array.max()}")
    return array


def _spaces_fields(spaces: Spaces) -> Record:
    channels = [[_saveable(name), _labels_field(own)] for name, own in spaces.channels or ()]
    return {
        "observation_labels": None if channels else _labels_field(spaces.observations),
        "action_labels": _labels_field(spaces.actions),
        "reward_values": None if spaces.rewards is None else list(spaces.rewards),
        "ends": bool(spaces.ends),
        "channels": channels or None,
        "open_observations": bool(spaces.open_observations),
        "open_rewards": bool(spaces.open_rewards),
        "covariates_used": [
            [_saveable(own.name), own.levels and _labels_field(own.levels), list(own.tables)]
            for own in spaces.covariates or ()
        ],
    }


def _read_spaces(record: Record) -> Spaces:
    seen, rewards = record["observation_labels"], record["reward_values"]
    channels = tuple(
        (as_label(name), Measured(own) if own in [*KINDS] else as_labels(f"channel {name!r}", own))
        for name, own in record["channels"] or ()
    )
    covariates = tuple(
        Covariate(as_label(name), levels and as_labels(f"covariate {name!r}", levels), (*tables,))
        for name, levels, tables in record["covariates_used"]
    )
    is_open = bool(record["open_observations"])
    return Spaces(
        () if channels or (is_open and not seen) else as_labels("observation_labels", seen),
        as_labels("action_labels", record["action_labels"]),
        None if rewards is None else as_reward_values(rewards),
        bool(record["ends"]),
        channels or None,
        is_open,
        bool(record["open_rewards"]),
        covariates or None,
    )


def _labels_field(labels: Labels) -> int | str | list[Any]:
    """The number of plain indices, a measurement's distribution, or else the labels."""
    if isinstance(labels, Measured):
        return labels.distribution
    return len(labels) if isinstance(labels, range) else list(map(_saveable, labels))


def _saveable(label: Any) -> Any:
    for part in jax.tree.leaves(label):
        if not isinstance(part, int | float | str):
            raise ValueError(
                f"the label {part!r} cannot be saved; labels must be numbers, text, True, False "
                "or tuples of those"
            )
    return label
