"""Models that are known to reveal their states, for a projection to fall back on."""

import numpy as np

from omle_jax.model.family import Tables, refilled, rows_of
from omle_jax.model.pomdp import POMDP

_MOST_TRIES = 200_000


def anchor(model: POMDP, free: Tables, window: int) -> POMDP | None:
    """A strongly revealing model with the same fixed entries, or None if none can be spelled.

    With enough symbols, each state emits its own and never moves. Otherwise the states form a
    cycle whose windows spell distinct words.
    """
    states, symbols = model.states, model.spaces.symbols
    weights = {name: np.asarray(table, float) for name, table in rows_of(model).items()}
    if symbols >= states:
        weights["emission"] = _matched(model, free["emission"])
        if model.emission_given != "state" or window > 1:
            weights["transition"] = np.eye(states)
    else:
        letters = _cycle_of_words(states, symbols, window)
        if letters is None:
            return None
        weights["emission"] = np.eye(symbols)[letters]
        weights["transition"] = np.roll(np.eye(states), 1, axis=1)
    # The small share fills a row whose chosen entry is fixed, and vanishes in rounding elsewhere.
    weights = {
        n: weights[n] + 1e-30 * np.asarray(table, float) for n, table in rows_of(model).items()
    }
    return refilled(model, free, weights)


def _matched(model: POMDP, free: np.ndarray) -> np.ndarray:
    """One-hot rows that give each state the distinct symbol nearest to what it emits now."""
    from scipy.optimize import linear_sum_assignment

    emission = np.asarray(model.emission, float)
    score = np.where(np.asarray(free) | (emission > 0), emission, -model.states)
    if model.emission_given == "move":
        score = score.mean(-3, keepdims=True)
    result = np.zeros_like(score)
    for index in np.ndindex(score.shape[:-2]):
        result[index][linear_sum_assignment(score[index], maximize=True)] = 1
    return result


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
