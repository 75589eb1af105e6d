"""The planner's long loops: products in blocks, and large linear systems. They watch the clock."""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator

import numpy as np

# Batches are cut so that their temporaries hold about this many numbers, and so stay in the cache.
BLOCK = 1 << 17
_KRYLOV_STEPS = 25

_deadline = contextvars.ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """The deadline passed. Whatever was being improved is still valid."""


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """Within it, the loops raise `OutOfTime` once `time.monotonic` has passed `deadline`."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_clock(needed: float = 0.0) -> None:
    """Raise `OutOfTime` unless the seconds that are `needed` are left."""
    if _deadline.get() < math.inf and time.monotonic() + needed > _deadline.get():
        raise OutOfTime


def blocks(count: int, size: int) -> Iterator[slice]:
    """Cuts of `count` rows, each of which needs `size` numbers of working space."""
    # Too few rows waste more on Python than the cache saves, but memory has the last word.
    rows = max(1, BLOCK // size, min(32, 32 * BLOCK // size))
    for start in range(0, count, rows):
        check_clock()
        yield slice(start, start + rows)


def best_match(queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """For each row of `queries`, the index of the row of `vectors` with the largest product."""
    best = np.empty(len(queries), np.intp)
    for rows in blocks(len(queries), len(vectors)):
        best[rows] = (queries[rows].astype(vectors.dtype, copy=False) @ vectors.T).argmax(1)
    return best


def solve(
    later: Callable[[np.ndarray], np.ndarray],
    paid: np.ndarray,
    guess: np.ndarray,
    residual: float,
    abandon: Callable[[np.ndarray], bool] = lambda _: False,
) -> np.ndarray:
    """An `x` for which no entry of `paid + later(x) - x` exceeds `residual`, or rounding, in size.

    `later` is linear and contracts. BiCGSTAB does the work; where it stalls, plain iteration takes
    over for a while. An unfinished `x` that `abandon` accepts is returned as it is.
    """
    from scipy.sparse.linalg import LinearOperator, bicgstab

    def system(flat: np.ndarray) -> np.ndarray:
        check_clock()
        return flat - later(flat.reshape(guess.shape)).ravel()

    matrix, steps = LinearOperator((guess.size, guess.size), system, dtype=float), _KRYLOV_STEPS
    best, left = guess, paid + later(guess) - guess
    while True:
        goal, size = max(residual, 1e-14 * np.abs(best).max()), np.abs(left).max()
        if size <= goal or abandon(best):
            return best
        with np.errstate(all="ignore"):  # scaled, since SciPy's tests for a breakdown are absolute
            change = bicgstab(matrix, left.ravel() / size, rtol=goal / size, maxiter=steps)[0]
            trial = best + size * change.reshape(guess.shape)
            trial_left = paid + later(trial) - trial
        if np.abs(trial_left).max() < size:
            best, left = trial, trial_left
        else:
            for _ in range(steps):
                check_clock()
                best, left = best + left, later(left)
            left = paid + later(best) - best
        steps = min(2 * steps, 16 * _KRYLOV_STEPS)
