"""Episodes from a log or another run, as if they had been played in this environment."""

import dataclasses
from typing import Any

import jax
import numpy as np

from omle_jax.data.columns import positions_within
from omle_jax.data.episodes import TERMINATED, UNSEEN, WENT_ON, Episodes, check_episodes
from omle_jax.environments.environment import Environment
from omle_jax.model.core import bin_indices
from omle_jax.model.spaces import Labels, as_label, nearest_reward, positions, show
from omle_jax.model.task import Task, paid_by


def adopted(data: Any, environment: Environment) -> Episodes:
    """`data` in the task's labels, cut to its horizon or, if it is continuing, into stretches."""
    data, task = getattr(data, "data", data), environment.task
    check_episodes(data)
    if not data.steps.any():
        raise ValueError("data has no actions")
    spaces, longest = task.spaces, task.longest
    pieces = -(-data.steps // longest) if task.continuing else np.minimum(data.steps, 1)
    rows, begins = np.repeat(np.arange(len(data)), pieces), longest * positions_within(pieces)
    steps = np.minimum(data.steps[rows] - begins, longest).astype(np.int32)

    def cut(array: Any, fill: Any, extra: int = 0) -> np.ndarray:
        places = np.arange(steps.max() + extra)
        columns = np.minimum(begins[:, None] + places, array.shape[1] - 1)
        part = np.asarray(array)[rows[:, None], columns]
        part[places >= steps[:, None] + extra] = fill
        return part

    seen = cut(_observations(data, environment), -1, 1)
    follows = np.append(seen[np.arange(len(seen)), steps][:-1] == seen[1:, 0], False)
    if not task.first_seen:
        seen[:, 0] = -1
    actions = _matched("action", cut(data.actions, -1), data.spaces.actions, spaces.actions)
    paid = None if data.rewards is None else cut(data.rewards, 0)
    rewards = _rewards(task, seen, paid, data, rows)
    endings = np.where(begins + steps == data.steps[rows], data.endings[rows], UNSEEN)
    if task.continuing:
        endings[(endings == UNSEEN) & ~follows] = WENT_ON
    else:
        endings[steps == longest] = UNSEEN
    labels = environment.found.labels if environment.found else spaces.observations
    ends = spaces.ends or bool((endings == TERMINATED).any())
    spaces = dataclasses.replace(spaces, observations=labels, ends=ends)
    masks = None
    if data.masks is not None:
        own = positions(spaces.actions, data.spaces.actions)
        masks = cut(data.masks[..., own] & (own >= 0), True)
    return Episodes(seen, actions, steps, endings.astype(np.int8), spaces, rewards, masks=masks)


def _observations(data: Episodes, environment: Environment) -> np.ndarray:
    """Channels are the parts of a tuple, or of a `Dict` by name. A row with a blank is not seen."""
    labels, found, listed = data.spaces.observations, environment.found, environment.task.spaces
    example = found.example if found else listed.observations[0]
    shape: Any = jax.tree.structure
    seen, channels = np.asarray(data.observations), dict(data.spaces.channels or ())
    known = dict(environment.parts and environment.parts.channels or ())
    for name in set(data.spaces.measured) - set(known):
        raise ValueError(f"data has the measurement {name!r}, which the environment does not show")
    if data.spaces.measured:
        channels |= {name: known[name] for name in data.spaces.measured}
        bins = dataclasses.replace(data.spaces, channels=tuple(channels.items()))
        seen = bin_indices(seen, data.measurements, data.spaces, bins)
    if channels:
        whole = (seen >= 0).all(-1)
        distinct, inverse = np.unique(seen[whole], axis=0, return_inverse=True)
        seen = np.full(whole.shape, -1)
        seen[whole] = inverse.ravel()
        parts = [
            {name: own[at] for (name, own), at in zip(channels.items(), row, strict=True)}
            for row in distinct
        ]
        order = known if set(known) == set(channels) else channels
        by_name = parts and shape(as_label(parts[0])) == shape(example)
        labels = tuple(as_label(one if by_name else [one[name] for name in order]) for one in parts)
        if len(channels) == 1 and not isinstance(example, tuple):
            labels = tuple(as_label(*one.values()) for one in parts)
    if found is None:
        return _matched("observation", seen, labels, listed.observations)
    numbers = np.full(len(labels) + 1, -1, np.int32)
    for index in np.unique(seen[seen >= 0]).tolist():
        if shape(labels[index]) != shape(example):
            raise ValueError(
                f"data has the observation {show([labels[index]])}, but the environment's are "
                f"like {show([example])}"
            )
        numbers[index] = found.index(labels[index])
    return numbers[seen]


def _matched(what: str, indices: np.ndarray, own: Labels, labels: Labels) -> np.ndarray:
    """Indices into `own` as indices into `labels`, which need hold only those that occur."""
    moved = np.append(positions(own, labels), -1).astype(np.int32)[indices]
    if (lacking := (moved < 0) & (indices >= 0)).any():
        raise ValueError(
            f"data has the {what} {own[int(indices[lacking][0])]!r}, but the environment has only "
            f"{show(labels)}"
        )
    return moved


def _rewards(task: Task, seen: np.ndarray, paid: Any, data: Episodes, rows: np.ndarray) -> Any:
    if task.reward is not None:
        return paid_by(task.reward, seen)[:, 1:]
    if paid is None:
        raise ValueError("data has no rewards; read it with reward=, or pass reward= to learn")
    if not np.isfinite(paid).all():
        name = data.name(rows[np.isfinite(paid).all(1).argmin()])
        raise ValueError(f"{name} of data lacks a reward; every step needs one")
    if task.spaces.rewards is not None:
        own = np.unique(np.asarray(data.rows().rewards))
        if not (known := nearest_reward(own, task.spaces.rewards)[1] | np.isnan(own)).all():
            raise ValueError(
                f"data has the reward {own[known.argmin()]:.9g}, but the environment pays only "
                f"{show(task.spaces.rewards)}"
            )
    return paid
