"""Moves a model into the α-revealing set. That set is not convex, so results are checked."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from omle_jax.analysis.alignment import assigned
from omle_jax.analysis.revealing import check_alpha, grams, revealing
from omle_jax.base.arrays import is_traced, summed
from omle_jax.model.family import SoftmaxFamily, all_free, at_model, refilled
from omle_jax.model.parameters import (
    Layout,
    Matrix,
    Tables,
    layout_of,
    reals_of,
    rows_of,
    totals,
    with_rows,
)
from omle_jax.model.pomdp import POMDP, check_model

Projected = TypeVar("Projected", bound=Any)  # a POMDP or a SoftmaxFamily

# What counts as α in float32, so that a float64 check of the result agrees.
_ROUNDING = 2e-6

_MOST_TRIES = 200_000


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
    own = model.template if isinstance(model, SoftmaxFamily) else model
    check_model(own)
    if reals_of(own):
        raise ValueError("project takes a model with neither measurements nor covariates")
    check_alpha(alpha, window, own)
    if isinstance(model, SoftmaxFamily):
        if revealing(model(), window) >= alpha:
            return model
        # Logits round differently from probabilities, so aim a little higher.
        for aim in (alpha * (1 + 1e-5), alpha):
            found = nearest_revealing(model(), model.free, aim, window)
            if found is not None and revealing(at_model(model, found)(), window) >= alpha:
                return cast(Projected, at_model(model, found))
    else:
        free = all_free(own)
        for moves in (np.asarray(own.transition) > 0, free["transition"]):
            found = nearest_revealing(own, {**free, "transition": moves}, alpha, window)
            if found is not None:
                return cast(Projected, found)
    raise none_found(alpha, window)


def none_found(alpha: float, window: int) -> ValueError:
    return ValueError(
        f"no model with revealing strength alpha={alpha:g} at window={window} was found with these "
        "sizes and fixed entries. Use a smaller alpha, a longer window, or alpha=0"
    )


def nearest_revealing(model: POMDP, free: Tables, alpha: float, window: int) -> POMDP | None:
    """Climb σ by small steps, then mix toward a revealing model as far as is still needed."""
    if revealing(model, window) >= alpha:
        return model
    target = None if model.spaces.channels else anchor(model, free, window)
    rng = np.random.default_rng(0)
    noise = {name: rng.exponential(size=table.shape) ** 3 for name, table in rows_of(model).items()}
    # Equal rows are a saddle point of σ, so first push them slightly apart.
    start = _mixed(model, target or refilled(model, free, noise), 0.01)
    climbed = with_rows(model, _climbed(start, free, alpha, window))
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

    return with_rows(model, jax.tree.map(mix, rows_of(model), rows_of(other)))


def _climbed(model: POMDP, free: Tables, alpha: float, window: int) -> Tables:
    layout = layout_of(model, free)

    # The model's other arrays stay out of the trace, because hidden rewards decide the symbols.
    def gram(rows: Matrix) -> Array:
        return grams(with_rows(model, layout.unpack(rows)), window)

    def climb(rows: Matrix) -> Matrix:
        return lifted(gram, layout, rows, jnp.ones_like(rows), alpha, window, 200, 1.003)[0]

    return layout.unpack(jax.jit(climb)(layout.pack(rows_of(model))))


def meets(sigma: Array, alpha: Any) -> Array:
    """Whether a σ worked out in the working precision is safely at least α."""
    return (alpha == 0) | (sigma**2 >= alpha**2 * (1 + _ROUNDING) + _ROUNDING)


def lifted(
    gram: Callable[[Matrix], Array],
    layout: Layout,
    rows: Matrix,
    counts: Matrix,
    alpha: float,
    window: int,
    steps: int = 4,
    overshoot: float = 1.02,
) -> tuple[Matrix, Bool[Array, ""]]:
    """Raise the singular values that are below α, at the least cost in likelihood.

    Each step is the linearised projection in the Fisher metric, so a row with few `counts` moves
    first and a spare state is kept distinct for nothing. It may stop short, and says whether it
    got there. It can be traced, but not differentiated.
    """

    def spectrum(rows: Matrix) -> tuple[Array, Array]:
        squares, vectors = _eigh(gram(rows))
        return jnp.sqrt(jnp.maximum(squares, 1e-8)), vectors

    def short(state: tuple) -> Array:
        return (state[0] < steps) & ~meets(state[2].min(), alpha)

    def lift(state: tuple) -> tuple:
        done, rows, sigmas, vectors = state
        deficit = jnp.maximum(alpha * overshoot + 1e-3 - sigmas, 0)
        scaled = vectors * (deficit / (2 * sigmas))[:, None]
        (slope,) = jax.vjp(gram, rows)[1](summed(scaled[:, :, None] * vectors[:, None], -1))
        # An entry at 0 may still rise, but must not take a share of a fall.
        ease = jnp.where(layout.free, rows, 0)
        mean = totals(ease * slope) / (totals(ease) + 1e-12)
        ease += jnp.where(layout.free & (slope > mean), 0.02, 0)
        mean = totals(ease * slope) / (totals(ease) + 1e-12)
        direction = ease * (slope - mean) / (totals(counts) + 0.01)
        # With a window of 1, each step's constraint has its own rows, and its own multiplier.
        separate = window == 1 and {"transition", "emission"} <= set(layout.stepped)
        groups = np.arange(len(sigmas))[:, None] == layout.steps if separate else True
        gain = (groups * totals(direction * slope).T).sum(1)
        size = (deficit**2).reshape(len(gain), -1).sum(1) / (gain + 1e-20)
        change = (groups * size[:, None]).sum(0)[:, None] * direction
        change /= jnp.maximum(jnp.abs(change).max(-1, keepdims=True) / 0.25, 1)
        rows = layout.normalised(jnp.maximum(rows + change, 0.1 * rows))
        return done + 1, rows, *spectrum(rows)

    _, rows, sigmas, _ = jax.lax.while_loop(short, lift, (0, rows, *spectrum(rows)))
    return rows, meets(sigmas.min(), alpha)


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


def anchor(model: POMDP, free: Tables, window: int) -> POMDP | None:
    """A strongly revealing model with the same fixed entries, or None if none can be spelled.

    With enough symbols, each state emits its own and never moves. Otherwise the states form a
    cycle whose windows spell distinct words.
    """
    states, symbols = model.states, model.spaces.symbols
    weights = {name: np.asarray(table, float) for name, table in rows_of(model).items()}
    if symbols >= states:
        # Each state gets the symbol that is nearest to what it emits now.
        now = weights["emission"]
        gains = np.where(np.asarray(free["emission"]) | (now > 0), now, -states)
        by_move = model.emission_given == "move"
        weights["emission"] = assigned(gains.mean(-3, keepdims=True) if by_move else gains)
        if model.emission_given != "state" or window > 1:
            weights["transition"] = np.eye(states)
    else:
        letters = _cycle_of_words(states, symbols, window)
        if letters is None:
            return None
        weights["emission"] = np.eye(symbols)[letters]
        weights["transition"] = np.roll(np.eye(states), 1, axis=1)
    # The small share fills a row whose chosen entry is fixed, and vanishes in rounding elsewhere.
    small = {name: 1e-30 * np.asarray(table, float) for name, table in rows_of(model).items()}
    return refilled(model, free, {name: weights[name] + small[name] for name in small})


def _cycle_of_words(length: int, letters: int, window: int) -> list[int] | None:
    """A cyclic word whose windows all differ, by a bounded depth-first search."""
    window = next((m for m in range(1, window + 1) if letters**m >= length), 0)
    stack = [[0] * (window - 1)] if window else []
    for _ in range(_MOST_TRIES):
        if not stack:
            break
        word = stack.pop()
        closed = word + word[: window - 1] if len(word) == length else word
        windows = [tuple(closed[i : i + window]) for i in range(len(closed) - window + 1)]
        if len(set(windows)) == len(windows):
            if len(word) == length:
                return word
            stack.extend([*word, letter] for letter in range(letters))
    return None
