"""The arrays of some episodes: padded, or end to end so that their size follows their steps."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omle_jax.base.arrays import AnyArray, in_two_parts, is_traced
from omle_jax.base.checks import check_memory
from omle_jax.model.bins import overlap
from omle_jax.model.spaces import Labels, Measured, Spaces, as_reward_values, positions, show

# What an episode's ending holds. An ending on the horizon's last step is unseen, or a stationary
# model would learn a false hazard from environments that always end there.
TERMINATED, WENT_ON, UNSEEN = 1, 0, -1

# Each column's entries beyond one for each action, and what it holds past the end.
_LAYOUT = {
    "observations": (1, -1),
    "actions": (0, -1),
    "rewards": (0, 0),
    "masks": (0, True),
    "measurements": (1, np.nan),
    "covariates": (1, 0),
    "states": (1, -1),
    "remainders": (1, 0),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Columns:
    """The attributes of `Episodes` that have an entry for each action or each observation.

    Padded, each begins with the axes `[N, L]` or `[N, L + 1]`. End to end it begins with `[T]` or
    `[T + N]`, for T actions in all. All but the first two may be None.

    Attributes:
        remainders: What float32 rounds off each measurement, and then off each covariate. With
            them, a large offset costs no digits under `jit`. `Episodes` fills them in.
    """

    observations: AnyArray
    actions: AnyArray
    rewards: AnyArray = None
    masks: AnyArray = None
    measurements: AnyArray = None
    covariates: AnyArray = None
    states: AnyArray = None
    remainders: AnyArray = None

    def each(self, function: Callable[[AnyArray, int, Any], AnyArray]) -> "Columns":
        """`function(values, extra, blank)` of each, which is `extra` longer than the actions."""
        present = (name for name in _LAYOUT if getattr(self, name) is not None)
        return Columns(**{name: function(getattr(self, name), *_LAYOUT[name]) for name in present})

    def with_remainders(self) -> "Columns":
        """With `remainders` that fit its numbers, unless it has them."""
        numbers = [own for own in (self.measurements, self.covariates) if own is not None]
        if self.remainders is not None or not numbers or is_traced(numbers):
            return self
        exact = np.concatenate(numbers, -1, dtype=float)
        with jax.enable_x64(False):
            return dataclasses.replace(self, remainders=in_two_parts(exact)[1])

    def end_to_end(self, steps: np.ndarray) -> "Columns":
        """Padded columns, with only the first `steps` actions of each episode and no padding."""

        def kept(values: Any, extra: int, _: Any) -> np.ndarray:
            values, width = np.asarray(values), values.shape[1]
            if (steps + extra == width).all():
                return values.reshape(len(steps) * width, *values.shape[2:])
            return values[np.arange(width) < steps[:, None] + extra]

        return self.each(kept)

    def padded(self, steps: Any, width: int, chosen: Any = slice(None)) -> "Columns":
        """Columns that lie end to end, with a row of `width` actions for each `chosen` episode."""

        def table(values: Any, extra: int, blank: Any) -> Any:
            counts = steps + extra
            if is_traced(values, steps, chosen):
                starts, counts = (
                    jnp.asarray(own)[chosen, None] for own in (offsets(counts), counts)
                )
                place = jnp.arange(width + extra)[None]
                inside = jnp.where(place < counts, starts + place, len(values))
                return jnp.asarray(values).at[inside].get(mode="fill", fill_value=blank)
            shape = len(counts), width + extra, *values.shape[1:]
            if len(values) == shape[0] * shape[1]:
                return values.reshape(shape)[chosen]
            check_memory(f"padding {shape[0]:,} episodes to the longest", 4.0 * np.prod(shape))
            result = np.full(shape, blank, values.dtype)
            result[np.arange(shape[1]) < np.asarray(counts)[:, None]] = values
            return result[chosen]

        return self.each(table)

    @cached_property
    def padded_once(self) -> dict[None, "Columns"]:
        """A place for the padded columns: a loop may ask for them once for each episode."""
        return {}


def offsets(counts: Any) -> Any:
    """Where each run begins, when runs of these lengths are laid end to end."""
    return counts.cumsum() - counts


def spans(counts: np.ndarray, chosen: Any) -> np.ndarray:
    """The positions of all entries of the `chosen` runs."""
    lengths = counts[chosen]
    return np.repeat(offsets(counts)[chosen] - offsets(lengths), lengths) + np.arange(lengths.sum())


def positions_within(counts: np.ndarray) -> np.ndarray:
    """Each entry's position in its own run."""
    return np.arange(counts.sum()) - np.repeat(offsets(counts), counts)


def reindexed(indices: np.ndarray, source: Labels, target: Labels) -> np.ndarray:
    """Indices into `source` as indices into `target`. -1 stays -1."""
    if source == target:
        return indices
    return np.append(positions(source, target), -1).astype(np.int32)[indices]


def pooled(parts: Sequence[Columns], described: Sequence[Spaces]) -> tuple[Columns, Spaces]:
    """Columns that lie end to end, one after another, in spaces that hold all their labels."""
    pool = _pooled_spaces(described)
    anywhere = {name: any(getattr(p, name) is not None for p in parts) for name in _LAYOUT}
    with_states = all(part.states is not None for part in parts)

    def moved(part: Columns, own: Spaces) -> Columns:
        paid, masks, count = part.rewards, None, len(part.actions)
        if anywhere["rewards"] and paid is None:
            paid = np.full(count, np.nan)
        if anywhere["masks"]:
            masks = np.full((count, len(pool.actions)), part.masks is None)
            masks[:, positions(own.actions, pool.actions)] = True if masks.all() else part.masks
        if pool.channels is None:
            seen = reindexed(part.observations, own.observations, pool.observations)
        else:
            seen = _by_name(part.observations, dict(own.channels or ()), dict(pool.channels))
        return Columns(
            seen,
            reindexed(part.actions, own.actions, pool.actions),
            paid,
            masks,
            _by_name(part.measurements, dict.fromkeys(own.measured), dict.fromkeys(pool.measured)),
            _by_name(part.covariates, _levels(own), _levels(pool)),
            part.states if with_states else None,
        )

    return jax.tree.map(lambda *own: np.concatenate(own), *map(moved, parts, described)), pool


def _levels(spaces: Spaces) -> dict[Any, Any]:
    return {own.name: own.levels for own in spaces.covariates or ()}


def _by_name(table: Any, source: dict[Any, Any], target: dict[Any, Any]) -> Any:
    """A table with a column for each name of `source`, in the order and labels of `target`."""
    if table is None or list(source.items()) == list(target.items()):
        return table
    columns = dict(zip(source, table.T, strict=True))
    for name, labels in target.items():
        if labels is not None:
            columns[name] = reindexed(columns[name].astype(np.int32), source[name], labels)
    return np.stack([columns[name] for name in target], 1)


def _pooled_spaces(described: Sequence[Spaces]) -> Spaces:
    def by_name(what: str, each: list[dict[Any, Any]]) -> dict[Any, Any]:
        def form(own: dict[Any, Any]) -> dict[Any, Any]:
            return {n: own[n] if isinstance(own[n], Measured | None) else "labels" for n in own}

        for own in each:
            if form(own) != form(each[0]):
                raise ValueError(
                    f"cannot join episodes with the {what} {list(each[0])} and {list(own)}"
                    + ": they were read as different kinds" * (own.keys() == each[0].keys())
                )
        return {name: each[0][name] and _pool([own[name] for own in each]) for name in each[0]}

    if len({own.rewards is None for own in described}) > 1:
        raise ValueError("cannot join episodes whose rewards are symbols with others")
    channels = by_name("channels", [dict(own.channels or ()) for own in described])
    levels, first = by_name("covariates", list(map(_levels, described))), described[0]
    values = [value for own in described for value in own.rewards or ()]
    return dataclasses.replace(
        first,
        observations=() if channels else _pool([own.observations for own in described]),
        channels=tuple(channels.items()) or None,
        actions=_pool([own.actions for own in described]),
        rewards=as_reward_values(values) if values else None,
        ends=any(own.ends for own in described),
        open_observations=any(own.open_observations for own in described),
        open_rewards=any(own.open_rewards for own in described),
        covariates=tuple(c._replace(levels=levels[c.name]) for c in first.covariates or ()) or None,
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
