"""Which bound to work on next, how widely, and when to stop."""

import dataclasses
import enum
import math
import time
from collections.abc import Callable
from typing import Protocol

from omle_jax.planning.sampling import NARROWEST

# A round counts as at least this long, so the clock has no say in a small problem's plan.
SHORTEST_ROUND = 0.1
# Closing the gap with a better policy is worth this many times closing it with a better bound.
POLICY_WORTH = 3
# However little they pay, improving and tightening get these shares of the time.
LEAST_SHARES = 0.25, 0.1


class Stop(enum.Enum):
    """Why refinement ended."""

    CLOSED = enum.auto()
    TIME = enum.auto()
    SIZE = enum.auto()
    INTERRUPT = enum.auto()


class OutOfTime(Exception):
    """The deadline passed during a round. Both bounds are still valid."""


class Bounds(Protocol):
    """A policy's value and a bound on every other's, in mapped rewards.

    Each round returns whether memory has room for a wider one. At the size budget, a kind of round
    ends once `patience` of them have each closed less than the share `useful` of the gap.
    """

    patience: int
    useful: float

    @property
    def value(self) -> float: ...
    @property
    def upper_bound(self) -> float: ...
    @property
    def precision(self) -> float:
        """A gap that rounding alone can leave."""

    @property
    def reserve(self) -> float:
        """About how many seconds the result will take, once the rounds have ended."""

    def wider(self, width: int, tightens: bool) -> int:
        """The width of the round after one of `width`."""

    def improve(self, width: int) -> bool:
        """Look for a better policy."""

    def tighten(self, width: int, slack: float) -> bool:
        """Lower the upper bound, leaving out what cannot add more than `slack` to the return."""


@dataclasses.dataclass
class _Track:
    """One kind of round: the width of its next one, and how the last ones went."""

    tightens: bool
    wanted: int
    patience: int
    width: int = 0
    seconds: float = 0.0
    spent: float = 0.0
    rate: float = math.inf

    def next_width(self, seconds_left: float) -> int:
        """The width to run at, or 0 if no round is worthwhile or would end in time."""
        if not self.patience:
            return 0
        if not self.seconds or math.isinf(seconds_left):
            return self.wanted
        # Cost grows at most as the width squared. A round cut short is wasted, hence the margin.
        growth = math.sqrt(0.8 * max(seconds_left, 0) / self.seconds)
        return min(self.wanted, math.ceil(growth * self.width)) if growth > 0.5 else 0


def check_clock(deadline: float) -> None:
    """Raise `OutOfTime` once `time.monotonic` has passed `deadline`."""
    if time.monotonic() > deadline:
        raise OutOfTime


def refine(
    bounds: Bounds,
    tolerance: float,
    spread: float,
    widest: int,
    deadline: float,
    report: Callable[[], None],
) -> tuple[Stop, int]:
    """Run ever wider rounds until the gap closes or a budget ends. Also gives the last width.

    The next round is of the kind that has lately closed more of the gap in a second. With an
    infinite `deadline` the clock affects nothing. `spread` is `Problem.spread`.
    """
    blind, informed = bounds.value, bounds.upper_bound

    def gap() -> float:
        return bounds.upper_bound - bounds.value

    def allowed() -> float:
        # The rewards' range is 1, but one large penalty must not excuse a wide gap.
        to_gain = max(bounds.upper_bound - blind, (informed - blind) / 10)
        at_stake = min(1, to_gain, max(spread, informed - bounds.value))
        return max(tolerance * at_stake, bounds.precision)

    tracks = [_Track(kind, min(NARROWEST, widest), bounds.patience) for kind in (False, True)]
    stop = Stop.CLOSED
    # Even where a blind policy is optimal, one round makes it respond to what it sees.
    while gap() > allowed() or not tracks[0].width:
        report()
        began, before, spent = time.monotonic(), gap(), sum(track.spent for track in tracks)
        left = deadline - began - bounds.reserve
        able = [track for track in tracks if track.next_width(left)]
        if not able:
            stop = Stop.TIME if any(track.patience for track in tracks) else Stop.SIZE
            break
        track = max(able, key=lambda t: (t.spent < LEAST_SHARES[t.tightens] * spent, t.rate))
        width = track.next_width(left)
        try:
            room = bounds.tighten(width, allowed() / 2) if track.tightens else bounds.improve(width)
        except OutOfTime:
            stop = Stop.TIME
            break
        track.width, track.seconds = width, time.monotonic() - began
        cost = SHORTEST_ROUND if math.isinf(deadline) else max(track.seconds, SHORTEST_ROUND)
        gain = max(before - gap(), 0) / max(before, bounds.precision)
        rate = gain / cost * (1 if track.tightens else POLICY_WORTH)
        track.rate = (track.rate + rate) / 2 if track.spent else rate
        track.spent += cost
        track.wanted = min(bounds.wider(width, track.tightens), widest) if room else width
        track.patience -= track.wanted == width and gain < bounds.useful
    return Stop.CLOSED if gap() <= allowed() else stop, tracks[0].width
