"""Turns users' ragged lists and padded arrays into checked, uniformly padded arrays."""

from typing import Any

import numpy as np

from omle_jax.base.checks import check_memory
from omle_jax.model.spaces import (
    Labels,
    Spaces,
    as_labels,
    as_reward_values,
    nearest_reward,
    show,
)

MAX_SYMBOLS = 1_000_000


def index_arrays(
    observations: Any, actions: Any, lengths: Any, observation_labels: Any, action_labels: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Spaces]:
    """Observations `[N, L + 1]`, actions `[N, L]`, actions per episode `[N]`, and their spaces."""
    seen, counts = _padded("observations", observations)
    if lengths is not None:
        given = np.asarray(lengths)
        if given.shape != counts.shape or given.dtype.kind not in "iu":
            raise ValueError(f"lengths must be {len(counts)} whole numbers, one for each episode")
        _refuse(given > counts, "episode {}: lengths gives more observations than there are")
        counts = given
    _refuse(counts < 1, "episode {} has no observation; use -1 for one that was not observed")
    steps = (counts - 1).astype(np.int32)

    if actions is None:
        taken = np.zeros((len(steps), steps.max()), np.int32)
    else:
        taken = _matching("actions", actions, steps, lengths is not None)
        if lengths is None and taken.size and taken.min() < 0:
            # Trailing steps that hold -1 for both action and observation are padding.
            used = (taken != -1) | (seen[:, 1:] != -1)
            steps = (used * np.arange(1, used.shape[1] + 1, dtype=np.int32)).max(1)

    seen, seen_labels = _indices("observation", seen, steps + 1, -1, observation_labels)
    taken, taken_labels = _indices("action", taken, steps, 0, action_labels)
    return seen, taken, steps, Spaces(seen_labels, taken_labels)


def reward_array(
    rewards: Any, steps: np.ndarray, padded: bool, reward_values: Any
) -> tuple[np.ndarray, tuple[float, ...]]:
    """Rewards `[N, L]` and the values that they can take."""
    paid = _matching("rewards", rewards, steps, padded)
    paid = paid[:, : steps.max()]
    observed = (np.arange(paid.shape[1]) < steps[:, None]) & ~np.isnan(paid)
    _refuse(observed & np.isinf(paid), "episode {}, step {}: the reward is infinite")
    if reward_values is None and not observed.any():
        raise ValueError("rewards holds no reward; leave it out, or pass reward_values")
    values = as_reward_values(paid[observed] if reward_values is None else reward_values)
    undeclared = observed & ~nearest_reward(paid, values)[1]
    _refuse(undeclared, f"episode {{}}, step {{}}: reward {{}} is not among {show(values)}", paid)
    return np.where(np.arange(paid.shape[1]) < steps[:, None], paid, 0).astype(float), values


def entry_count(sequences: Any) -> int:
    """How many entries the rows hold in all, padding included."""
    return sequences.size if getattr(sequences, "ndim", None) == 2 else sum(map(len, sequences))


def _padded(name: str, sequences: Any) -> tuple[np.ndarray, np.ndarray]:
    """One row per episode, padded with -1, and each row's length."""
    if not hasattr(sequences, "__len__") or getattr(sequences, "ndim", 1) == 0:
        raise ValueError(f"{name} must be a list of sequences, one for each episode")
    if len(sequences) == 0:
        raise ValueError("there are no episodes")
    if getattr(sequences, "ndim", None) == 2:
        table = np.asarray(sequences)
        return _numeric(name, table), np.full(len(table), table.shape[1])
    rows = []
    for episode, sequence in enumerate(sequences):
        row = np.asarray(sequence)
        if row.ndim != 1:
            raise ValueError(
                f"{name} must hold one flat sequence for each episode, and entry {episode} is not "
                f"one; for a single episode pass [{name}]"
            )
        rows.append(_numeric(f"episode {episode} of {name}", row))
    counts = np.array([len(row) for row in rows])
    check_memory(f"padding {len(rows):,} episodes to the longest", 8.0 * len(rows) * counts.max())
    flat = np.concatenate([row for row in rows if len(row)] or rows)
    table = np.full((len(rows), counts.max()), -1, np.result_type(flat, np.int8))
    table[np.arange(counts.max()) < counts[:, None]] = flat
    return table, counts


def _numeric(name: str, array: np.ndarray) -> np.ndarray:
    if array.size and array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers; read_episodes takes labels")
    return array


def _matching(name: str, sequences: Any, steps: np.ndarray, padded: bool) -> np.ndarray:
    """A table with an entry for every action."""
    table, counts = _padded(name, sequences)
    if len(counts) != len(steps):
        raise ValueError(f"observations has {len(steps)} episodes, but {name} has {len(counts)}")
    wrong = counts < steps if padded else counts != steps
    if wrong.any():
        episode = int(wrong.argmax())
        raise ValueError(
            f"episode {episode} has {steps[episode] + 1} observations, so it needs "
            f"{steps[episode]} {name}, not {counts[episode]} (if nothing is seen before the first "
            "action, start the observations with -1)"
        )
    return table


def _indices(
    what: str, table: np.ndarray, counts: np.ndarray, least: int, labels: Any
) -> tuple[np.ndarray, Labels]:
    table = table[:, : counts.max()]
    inside = np.arange(table.shape[1]) < counts[:, None]
    where = f"episode {{}}, step {{}}: {what} {{}}"
    if table.dtype.kind == "f":
        _refuse(inside & (table != np.floor(table)), f"{where} is not a whole number", table)
    known = None if labels is None else as_labels(f"{what}_labels", labels)
    limit = MAX_SYMBOLS if known is None else len(known)
    outside = inside & ((table < least) | (table >= limit))
    _refuse(outside, f"{where} is out of range ({least} to {limit - 1:,})", table)
    indices = np.full(table.shape, -1, np.int32)
    np.copyto(indices, table, casting="unsafe", where=inside)
    return indices, known or range(int(indices.max(initial=0)) + 1)


def _refuse(wrong: np.ndarray, message: str, values: np.ndarray | None = None) -> None:
    if wrong.any():
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        raise ValueError(message.format(*index, None if values is None else values[index]))
