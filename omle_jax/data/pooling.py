"""Joins episodes whose labels differ, matching the labels by value."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from omle_jax.data.flat import Flat
from omle_jax.model.bins import overlap
from omle_jax.model.spaces import Labels, Spaces, as_reward_values, positions, show


def reindexed(indices: np.ndarray, source: Labels, target: Labels) -> np.ndarray:
    """Indices into `source` as indices into `target`. -1 stays -1."""
    if source == target:
        return indices
    return np.append(positions(source, target), -1).astype(np.int32)[indices]


def pooled(parts: Sequence[Flat], described: Sequence[Spaces]) -> tuple[Flat, Spaces]:
    """The parts one after another, in spaces that hold all their labels."""
    spaces = _pooled_spaces(described)
    paid = any(part.rewards is not None for part in parts)

    def moved(part: Flat, own: Spaces) -> tuple[Any, ...]:
        return (
            _observations(part.first, own, spaces),
            _observations(part.observations, own, spaces),
            reindexed(part.actions, own.actions, spaces.actions),
            np.full(len(part.actions), np.nan) if paid and part.rewards is None else part.rewards,
            part.steps,
        )

    columns = zip(*map(moved, parts, described), strict=True)
    joined: list[Any] = [None if each[0] is None else np.concatenate(each) for each in columns]
    return Flat(*joined), spaces


def _observations(indices: np.ndarray, own: Spaces, pool: Spaces) -> np.ndarray:
    if own.channels is None or pool.channels is None:
        return reindexed(indices, own.observations, pool.observations)
    column = {name: (indices[:, at], labels) for at, (name, labels) in enumerate(own.channels)}
    return np.stack([reindexed(*column[name], labels) for name, labels in pool.channels], axis=1)


def _pooled_spaces(described: Sequence[Spaces]) -> Spaces:
    first = described[0]
    if len({own.rewards is None for own in described}) > 1:
        raise ValueError("cannot join episodes whose rewards are symbols with others")
    channels = [dict(own.channels or ()) for own in described]
    for own in channels:
        if own.keys() != channels[0].keys():
            raise ValueError(
                f"cannot join episodes with the channels {list(channels[0])} and {list(own)}"
            )
    values = [value for own in described for value in own.rewards or ()]
    pools = tuple((name, _pool([own[name] for own in channels])) for name in channels[0])
    return dataclasses.replace(
        first,
        observations=() if pools else _pool([own.observations for own in described]),
        channels=pools or None,
        actions=_pool([own.actions for own in described]),
        rewards=as_reward_values(values) if values else None,
        ends=any(own.ends for own in described),
        open_observations=any(own.open_observations for own in described),
        open_rewards=any(own.open_rewards for own in described),
    )


def _pool(label_sets: list[Labels]) -> Labels:
    pool = max(label_sets, key=lambda labels: (not isinstance(labels, range), len(labels)))
    for labels in label_sets:
        if labels is pool or not len(labels):
            continue
        missing = [labels[i] for i in np.flatnonzero(positions(labels, pool) < 0).tolist()]
        if missing and isinstance(labels, range):
            raise ValueError(
                f"cannot join {len(labels)} plain indices with the labels {show(pool)}"
            )
        if missing and overlap((*pool, *missing)):
            raise ValueError(
                f"cannot join the bins {show(labels)} with {show(pool)}, since they overlap; read "
                "one table with like= the other"
            )
        pool = (*pool, *missing) if missing else pool
    return pool
