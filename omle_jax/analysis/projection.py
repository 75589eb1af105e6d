"""Moves a model into the α-revealing set. That set is not convex, so results are checked."""

from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.analysis.anchors import anchor
from omle_jax.analysis.revealing import check_alpha, grams, revealing
from omle_jax.base.arrays import is_traced, replaced
from omle_jax.model.family import Rows, SoftmaxFamily, all_free, at_model, refilled, rows_of
from omle_jax.model.pomdp import POMDP, check_model, step_tables

Projected = TypeVar("Projected", bound=Any)  # a POMDP or a SoftmaxFamily

# What counts as α in float32, so that a float64 check of the result agrees.
_ROUNDING = 2e-6


def project(model: Projected, alpha: float, window: int = 1) -> Projected:
    """A nearby model with `revealing(result, window) >= alpha`; the model itself if it has that.

    Given a `SoftmaxFamily` it returns one, with known and forbidden entries untouched. Given a
    `POMDP`, transitions of probability 0 stay 0 if they can. It runs on the host, so call it
    outside `jit` and `grad`.

    Raises:
        ValueError: If no model of this shape can reach `alpha`, or none was found.
    """
    if is_traced(model):
        raise ValueError("project checks its result on the host; call it outside jit and grad")
    if isinstance(model, SoftmaxFamily):
        # Logits round differently from probabilities, so aim a little higher.
        check_alpha(alpha, window, model.template)
        if revealing(model(), window) >= alpha:
            return model
        for aim in (alpha * (1 + 1e-5), alpha):
            found = nearest_revealing(model(), model.free, aim, window)
            if found is not None and revealing(at_model(model, found)(), window) >= alpha:
                return cast(Projected, at_model(model, found))
        raise none_found(alpha, window)
    return _projected_model(model, alpha, window)


def _projected_model(model: POMDP, alpha: float, window: int) -> Any:
    check_model(model)
    check_alpha(alpha, window, model)
    free = all_free(model)
    for moves in (np.asarray(model.transition) > 0, free["transition"]):
        found = nearest_revealing(model, {**free, "transition": moves}, alpha, window)
        if found is not None:
            return found
    raise none_found(alpha, window)


def none_found(alpha: float, window: int) -> ValueError:
    """The error for an α that was not reached."""
    return ValueError(
        f"no model with revealing strength alpha={alpha:g} at window={window} was found with these "
        "sizes and fixed entries. Use a smaller alpha, a longer window, or alpha=0"
    )


def nearest_revealing(model: POMDP, free: Rows, alpha: float, window: int) -> POMDP | None:
    """Climb σ by small steps, then mix toward a revealing model as far as is still needed."""
    if revealing(model, window) >= alpha:
        return model
    target = anchor(model, free, window)
    rng = np.random.default_rng(0)
    noise = {name: rng.exponential(size=table.shape) ** 3 for name, table in rows_of(model).items()}
    # Equal rows are a saddle point of σ, so first push them slightly apart.
    start = _mixed(model, target or refilled(model, free, noise), 0.01)
    climbed = replaced(model, **_climbed(start, free, alpha, window))
    if revealing(climbed, window) >= alpha:
        return climbed
    if target is None:
        return None
    weights = np.linspace(0, 1, 33)
    enough = (w for w in weights if revealing(_mixed(climbed, target, w), window) >= alpha)
    high = next(enough, None)
    if high is None:
        return None
    low = high - weights[1]
    for _ in range(10):
        middle = (low + high) / 2
        reached = revealing(_mixed(climbed, target, middle), window) >= alpha
        low, high = (low, middle) if reached else (middle, high)
    return _mixed(climbed, target, high)


def _mixed(model: POMDP, other: POMDP, weight: float) -> POMDP:
    def mix(own: Any, theirs: Any) -> Array:
        own, theirs = np.asarray(own), np.asarray(theirs)
        mixed = np.where(own == theirs, own, (1 - weight) * own + weight * theirs)
        return jnp.asarray(mixed.astype(own.dtype))

    return replaced(model, **jax.tree.map(mix, rows_of(model), rows_of(other)))


def _climbed(model: POMDP, free: Rows, alpha: float, window: int) -> Rows:
    def climb(rows: Rows) -> Rows:
        return _climb(replaced(model, **rows), free, alpha, window)

    if model.hidden_reward is None:
        return eqx.filter_jit(_climb)(model, free, np.asarray(alpha, model.initial.dtype), window)
    # Hidden rewards stay out of the trace, because their values decide the symbols.
    return jax.jit(climb)(rows_of(model))


def _climb(model: POMDP, free: Rows, alpha: Any, window: int) -> Rows:
    counts = {name: jnp.ones_like(table) for name, table in rows_of(model).items()}
    return rows_of(lifted(model, free, counts, alpha, window, steps=200, overshoot=1.003)[0])


def meets(sigma: Array, alpha: Any) -> Array:
    """Whether a σ worked out in the working precision is safely at least α."""
    return (alpha == 0) | (sigma**2 >= alpha**2 * (1 + _ROUNDING) + _ROUNDING)


def lifted(
    model: POMDP, free: Rows, counts: Rows, alpha: Any, window: int, steps: int, overshoot: float
) -> tuple[POMDP, Float[Array, ""]]:
    """Raise the singular values that are below α, at the least cost in likelihood; also give σ.

    Each step is the linearised projection in the Fisher metric, so a row with few `counts` moves
    first and a spare state is kept distinct for nothing. It may stop short: test σ with `meets`.
    It can be traced, but not differentiated.
    """
    # With a window of 1, each step's constraint has its own tables, and gets its own multiplier.
    separate = window == 1 and {"transition", "emission"} <= set(step_tables(model))
    names = (
        ["emission"]
        if window == 1 and model.emission_given == "state"
        else ["emission", "transition"]
    )

    def gram(rows: Rows) -> Array:
        return grams(replaced(model, **rows), window)

    def spectrum(rows: Rows) -> tuple[Array, Array]:
        squares, vectors = _eigh(gram(rows))
        return jnp.sqrt(jnp.maximum(squares, 1e-8)), vectors

    def short(state: tuple) -> Array:
        return (state[0] < steps) & ~meets(state[2].min(), alpha)

    def lift(state: tuple) -> tuple:
        done, rows, sigmas, vectors = state
        deficit = jnp.maximum(alpha * overshoot + 1e-3 - sigmas, 0)
        scaled = vectors * (deficit / (2 * sigmas))[:, None]
        pull = (scaled[:, :, None] * vectors[:, None]).sum(-1)
        (slopes,) = jax.vjp(gram, rows)[1](pull)
        directions, gain = {}, 0.0
        for name, slope in slopes.items():
            # An entry at 0 may still rise, but must not take a share of a fall.
            ease = jnp.where(free[name], rows[name], 0)
            mean = (ease * slope).sum(-1, keepdims=True) / (ease.sum(-1, keepdims=True) + 1e-12)
            ease += jnp.where(free[name] & (slope > mean), 0.02, 0)
            mean = (ease * slope).sum(-1, keepdims=True) / (ease.sum(-1, keepdims=True) + 1e-12)
            directions[name] = ease * (slope - mean) / (counts[name].sum(-1, keepdims=True) + 0.01)
            gains = directions[name] * slope
            gain += gains.reshape(len(gains) if separate else 1, -1).sum(1)
        size = (deficit**2).reshape(jnp.size(gain), -1).sum(1) / (gain + 1e-20)
        moved = rows_of(model)
        for name, direction in directions.items():
            change = size.reshape(-1, *(1,) * (direction.ndim - 1)) * direction
            change /= jnp.maximum(jnp.abs(change).max(-1, keepdims=True) / 0.25, 1)
            moved[name] = jnp.maximum(rows[name] + change, 0.1 * rows[name])
        result = rows_of(refilled(model, free, moved))
        rows = {name: result[name] for name in names}
        return done + 1, rows, *spectrum(rows)

    rows = {name: getattr(model, name) for name in names}
    _, rows, sigmas, _ = jax.lax.while_loop(short, lift, (0, rows, *spectrum(rows)))
    return replaced(model, **rows), sigmas.min()


def _eigh(grams: Float[Array, "steps S S"]) -> tuple[Array, Array]:
    """Eigenvalues and vectors. For two states one rotation is far quicker than a library call."""
    if grams.shape[-1] != 2:
        return jnp.linalg.eigh(grams, symmetrize_input=False)
    first, off, second = grams[:, 0, 0], grams[:, 0, 1], grams[:, 1, 1]
    middle, radius = (first + second) / 2, jnp.hypot((first - second) / 2, off)
    angle = jnp.arctan2(2 * off, first - second) / 2
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    vectors = jnp.stack([jnp.stack([-sin, cos], -1), jnp.stack([cos, sin], -1)], -1)
    return jnp.stack([middle - radius, middle + radius], -1), vectors
