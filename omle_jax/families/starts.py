"""Starting points for fits and searches, drawn on the host where they cost no compilation."""

from collections.abc import Sequence

import jax
import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.families.factors import from_pooled, normalised, pooled
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.model.family import Rows
from omle_jax.model.pomdp import step_tables

Rng = np.random.Generator


def stack(starts: Sequence[Parameters]) -> Parameters:
    """Several models' parameters along a new first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves).astype(float_type()), *starts)


def fresh(space: ModelSpace, rng: Rng) -> Parameters:
    """A random model. Some are flat and some sharp, and some tend to stay in their state."""
    if not space.tabular:
        return _jittered(space.origin, rng, rng.choice([0.3, 1.0, 2.0]))
    sharpness = rng.choice([0.3, 1.0, 3.0])
    tables = pooled(space, space.origin)
    weights = {name: rng.gamma(sharpness, size=t.shape) + 1e-3 for name, t in tables.items()}
    if rng.random() < 0.5:
        states = space.template.states
        weights["transition"] += np.eye(states) * states * sharpness * rng.uniform(1, 5)
    return from_pooled(space, weights)


def varied(
    space: ModelSpace, parameters: Parameters, counts: Rows | None, rng: Rng, redraw: float = 0.4
) -> Parameters:
    """A neighbour of a model that may lie in another basin. `counts` are its expected counts.

    With probability `redraw` it is a draw around them; otherwise its structure changes.
    """
    if counts is None:
        return _jittered(parameters, rng, rng.choice([0.03, 0.1, 0.3, 1.0]))
    kind = rng.random()
    if kind < redraw or space.template.states == 1:
        return redrawn(space, counts, rng, temper=10 ** rng.uniform(-1.5, 0))
    if kind < 0.7 and not space.template.stationary:
        return _restarted(space, parameters, rng)
    return split_and_merged(space, counts, rng)


def softened(space: ModelSpace, parameters: Parameters, share: float) -> Parameters:
    """A tabular model with a little of every row spread evenly, so that no entry is stuck at 0."""
    if not space.tabular:
        return parameters
    return normalised(space, {name: t + share / t.shape[-1] for name, t in parameters.items()})


def redrawn(space: ModelSpace, counts: Rows, rng: Rng, temper: float = 1.0) -> Rows:
    """A Dirichlet draw around `temper` times the counts: rows without data are drawn anew."""
    counts = pooled(space, counts)
    draws = {n: rng.gamma(temper * np.maximum(c, 0) + 1 / c.shape[-1]) for n, c in counts.items()}
    return from_pooled(space, {name: draw + 1e-6 for name, draw in draws.items()})


def split_and_merged(space: ModelSpace, counts: Rows, rng: Rng) -> Rows:
    """Merge two states that are alike or little used, and split a busy one into the freed place."""
    states = space.template.states
    profile = np.concatenate(
        [
            np.moveaxis(counts[name], -2, 0).reshape(states, -1)
            for name in ("emission", "transition")
        ],
        axis=1,
    ).astype(float)
    use = profile.sum(1) + 1e-9
    roots = np.sqrt(profile / use[:, None])
    loss = (1 - roots @ roots.T + 0.02) * np.minimum.outer(use, use)
    odds = (1 - np.eye(states)) / np.maximum(loss, 1e-9)
    kept, freed = divmod(rng.choice(states**2, p=odds.ravel() / odds.sum()), states)
    odds = np.sqrt(use) * (np.arange(states) != freed)
    split = rng.choice(states, p=odds / odds.sum())

    share = np.eye(states)
    share[freed] = share[kept]
    share[:, [split, freed]] = share[:, [split]] / 2
    touched = np.isin(np.arange(states), [split, freed])
    spread, weights = rng.choice([0.5, 1.5]), {}
    for name, count in counts.items():
        noisy = np.zeros(count.shape, bool)
        for axis in _state_axes(name, space):
            count = np.moveaxis(np.moveaxis(count, axis, -1) @ share, -1, axis)
            noisy |= touched.reshape(-1, *(1,) * (-axis - 1))
        count = count + (0.01 * count.sum(-1, keepdims=True) + 0.01) / count.shape[-1]
        weights[name] = count * np.exp(noisy * rng.normal(0, spread, count.shape))
    if rng.random() < 0.5:
        weights["transition"][..., [split, freed], [freed, split]] *= 0.05
    return normalised(space, weights)


def _state_axes(name: str, space: ModelSpace) -> tuple[int, ...]:
    if name == "emission" and space.template.emission_given == "move":
        return -3, -2
    return {"initial": (-1,), "transition": (-2, -1)}.get(name, (-2,))


def _restarted(space: ModelSpace, rows: Rows, rng: Rng) -> Rows:
    """A step-dependent model with a run of its steps drawn anew."""
    horizon = space.template.horizon or 1
    first = rng.integers(horizon)
    last = horizon if rng.random() < 0.5 else first + rng.integers(1, 4)
    other, result = fresh(space, rng), softened(space, rows, 0.02)
    for name, extra in step_tables(space.template).items():
        if name in result:
            result[name][first + extra : last + extra] = other[name][first + extra : last + extra]
    return result


def _jittered(parameters: Parameters, rng: Rng, size: float) -> Parameters:
    return jax.tree.map(lambda leaf: leaf + size * rng.normal(size=np.shape(leaf)), parameters)
