"""The large sparse systems of policy iteration, on the host."""

from collections.abc import Callable

import numpy as np

_KRYLOV_STEPS = 25


def solve(
    later: Callable[[np.ndarray], np.ndarray],
    paid: np.ndarray,
    guess: np.ndarray,
    residual: float,
    check: Callable[[], None],
    hopeless: Callable[[np.ndarray], bool] = lambda _: False,
) -> np.ndarray:
    """An `x` for which no entry of `paid + later(x) - x` exceeds `residual`, or rounding, in size.

    `later` is linear and contracts. BiCGSTAB (van der Vorst, 1992) does the work; where it stalls,
    plain iteration takes over for a while. `check` is called at every step, and may raise.
    An unfinished `x` that is `hopeless` is returned as it is.
    """
    best, left = guess, paid + later(guess) - guess
    steps = _KRYLOV_STEPS
    while True:
        goal = max(residual, 1e-14 * np.abs(best).max())
        size = np.abs(left).max()
        if size <= goal or hopeless(best):
            return best
        trial = best + _bicgstab(later, left, goal, steps, check)
        trial_left = paid + later(trial) - trial
        if np.abs(trial_left).max() < size:
            best, left = trial, trial_left
        else:
            for _ in range(steps):
                check()
                best = best + left
                left = later(left)
            left = paid + later(best) - best
        steps = min(2 * steps, 16 * _KRYLOV_STEPS)


def _bicgstab(
    later: Callable[[np.ndarray], np.ndarray],
    right: np.ndarray,
    goal: float,
    steps: int,
    check: Callable[[], None],
) -> np.ndarray:
    x, r, p = np.zeros_like(right), right.copy(), right.copy()
    shadow = right + np.abs(right).mean()
    rho = np.vdot(shadow, r)
    with np.errstate(all="ignore"):
        for _ in range(steps):
            check()
            v = p - later(p)
            alpha = rho / np.vdot(shadow, v)
            if not np.isfinite(alpha):
                break
            x += alpha * p
            r -= alpha * v
            t = r - later(r)
            omega = np.vdot(t, r) / np.vdot(t, t)
            if not np.isfinite(omega):
                break
            x += omega * r
            r -= omega * t
            if max(r.max(), -r.min()) <= goal:
                break
            last, rho = rho, np.vdot(shadow, r)
            p -= omega * v
            p *= rho / last * alpha / omega
            p += r
    return x
