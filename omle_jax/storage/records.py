"""What a saved file holds for each kind of thing: named fields, as JSON values and arrays.

The field names are the file format (docs/saved-files.md). Renaming an attribute of a class must
not rename its field.
"""

from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_distributions
from omle_jax.learners.run import History, Run
from omle_jax.model.episodes import Episodes
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Labels, Spaces, as_labels, as_reward_values, nearest_reward

Saved = POMDP | Policy | Episodes | Run
Record = dict[str, Any]

_TABLES = ("initial", "transition", "emission", "first_emission", "reward", "hidden_reward")
_POLICY = ("weights", "opening", "action_probs", "successor")
_EPISODES = ("observations", "actions", "steps", "endings", "rewards")


def to_record(thing: Any) -> Record:
    """The fields of `thing`, with its kind. A run's parts are records too."""
    if isinstance(thing, POMDP):
        return {
            "kind": "model",
            **_spaces_record(thing.spaces),
            "state_labels": _labels_record(thing.state_labels),
            "emission_given": thing.emission_given,
            "horizon": thing.horizon,
            "discount": float(thing.discount),
            "terminal": list(thing.terminal),
            **{name: _array(getattr(thing, name)) for name in _TABLES},
        }
    if isinstance(thing, Policy):
        arrays = {name: _array(getattr(thing, name)) for name in _POLICY}
        return {"kind": "policy", **_spaces_record(thing.spaces), **arrays}
    if isinstance(thing, Episodes):
        arrays = {name: _array(getattr(thing, name)) for name in _EPISODES}
        arrays["ids"] = _array(thing.encoded_ids)
        return {"kind": "episodes", **_spaces_record(thing.spaces), **arrays}
    if isinstance(thing, Run):
        return {
            "kind": "run",
            "policy": None if thing.policy is None else to_record(thing.policy),
            "model": None if thing.model is None else to_record(thing.model),
            "data": to_record(thing.data),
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
    readers: dict[str, Any] = {
        "model": _model,
        "policy": _policy,
        "episodes": _episodes,
        "run": _run,
    }
    return readers[record["kind"]](record)


def _model(record: Record) -> POMDP:
    tables = {name: record[name] for name in _TABLES}
    spaces, states = _spaces(record), as_labels("state_labels", record["state_labels"])
    model = POMDP(
        **tables,
        horizon=record["horizon"],
        discount=record["discount"],
        emission_given=record["emission_given"],
        terminal=[states[index] for index in record["terminal"]],
        state_labels=states,
        action_labels=spaces.actions,
        observation_labels=spaces.observations,
        reward_values=spaces.rewards,
        ends=spaces.ends,
    )
    # The constructor widens float32 tables where float64 is enabled.
    narrow = {k: t for k, t in tables.items() if t is not None and t.dtype == np.float32}
    return replaced(model, **jax.device_put(narrow))


def _policy(record: Record) -> Policy:
    spaces = _spaces(record)
    seen, paid, _ = spaces.symbol_shape
    actions = len(spaces.actions)
    horizon, nodes, _ = _checked(record, "action_probs", "f", (None, None, actions), 0).shape
    mixed = len(_checked(record, "weights", "f", (None,), 0))
    by_action = 1 if record["successor"].shape[2:3] == (1,) else actions
    _checked(record, "opening", "iu", (mixed, seen + 1), 0, nodes)
    _checked(record, "successor", "iu", (horizon - 1, nodes, by_action, seen + 1, paid), 0, nodes)
    for name in ("weights", "action_probs"):
        check_distributions(name, record[name])
    return Policy(**{name: record[name] for name in _POLICY}, spaces=spaces)


def _episodes(record: Record) -> Episodes:
    spaces = _spaces(record)
    count, longest = _checked(record, "actions", "i", (None, None), -1, len(spaces.actions)).shape
    _checked(record, "observations", "i", (count, longest + 1), -1, len(spaces.observations))
    _checked(record, "steps", "iu", (count,), 0, longest + 1)
    _checked(record, "endings", "i", (count,), -1, 2)
    if record["ids"] is not None:
        _checked(record, "ids", "u", (count, None))
    data = Episodes(
        **{name: record[name] for name in _EPISODES}, spaces=spaces, encoded_ids=record["ids"]
    )
    if (data.in_episode & (data.actions < 0)).any():
        raise ValueError("actions has a gap within an episode")
    if record["rewards"] is not None:
        paid = _checked(record, "rewards", "f", (count, longest))[data.in_episode]
        if spaces.rewards and not (nearest_reward(paid, spaces.rewards)[1] | np.isnan(paid)).all():
            raise ValueError("rewards holds a value that is not among reward_values")
    return data


def _run(record: Record) -> Run:
    return Run(
        None if record["policy"] is None else _policy(record["policy"]),
        None if record["model"] is None else _model(record["model"]),
        _episodes(record["data"]),
        History(record["history"]),
        None if record["value"] is None else float(record["value"]),
    )


def _checked(
    record: Record,
    name: str,
    kinds: str,
    shape: tuple[int | None, ...],
    least: float | None = None,
    beyond: float = np.inf,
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
    if least is not None and array.size and not (least <= array.min() and array.max() < beyond):
        raise ValueError(f"{name} holds values out of range, from {array.min()} to {array.max()}")
    return array


def _array(values: Any) -> np.ndarray | None:
    return None if values is None else np.asarray(values)


def _spaces_record(spaces: Spaces) -> Record:
    return {
        "observation_labels": _labels_record(spaces.observations),
        "action_labels": _labels_record(spaces.actions),
        "reward_values": None if spaces.rewards is None else list(spaces.rewards),
        "ends": bool(spaces.ends),
    }


def _spaces(record: Record) -> Spaces:
    rewards = record["reward_values"]
    return Spaces(
        as_labels("observation_labels", record["observation_labels"]),
        as_labels("action_labels", record["action_labels"]),
        None if rewards is None else as_reward_values(rewards),
        bool(record["ends"]),
    )


def _labels_record(labels: Labels) -> int | list[Any]:
    """The number of plain indices, or else the labels."""
    if isinstance(labels, range):
        return len(labels)
    for part in jax.tree.leaves(tuple(labels)):
        if not isinstance(part, int | float | str):
            raise ValueError(
                f"the label {part!r} cannot be saved; labels must be numbers, text, True, False "
                "or tuples of those"
            )
    return list(labels)
