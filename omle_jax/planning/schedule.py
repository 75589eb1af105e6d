"""Which sweep to run next, how wide, and when to stop."""

import contextlib
import dataclasses
import enum
import math
import time

from omle_jax.planning.sweeps import NARROWEST, Bounds, OutOfTime

# A kind of sweep that has stopped paying runs at this fraction of the width.
IDLE_SHARE = 1 / 16
# A sweep pays if it moves its bound by this share of the gap. A better policy is worth more than
# a better certificate, and its sweeps cost less.
USEFUL_TIGHTENING, USEFUL_IMPROVEMENT = 0.15, 0.003
# The rounds at the full size budget. Each draws its beliefs from the bounds that the last left.
FULL_ROUNDS = 2


class Stop(enum.Enum):
    """Why refinement ended."""

    CLOSED = enum.auto()
    TIME = enum.auto()
    SIZE = enum.auto()


@dataclasses.dataclass
class _Track:
    """One kind of sweep, and how its last run went."""

    tightens: bool
    width: int = 0
    seconds: float = 0.0
    pays: bool = True

    def next_width(self, wanted: int, seconds_left: float) -> int:
        """The width to run at, or 0 if no sweep is worthwhile or would end in time."""
        if not self.pays:
            wanted = int(wanted * IDLE_SHARE)
            if wanted < 2 * self.width:
                return 0
        if not self.seconds or math.isinf(seconds_left):
            return wanted
        # Cost grows at most as the width squared. A sweep cut short is wasted, hence the margin.
        growth = math.sqrt(0.8 * max(seconds_left, 0) / self.seconds)
        return min(wanted, math.ceil(growth * self.width)) if growth > 0.5 else 0


def refine(bounds: Bounds, tolerance: float, widest: int, deadline: float) -> Stop:
    """Run ever wider sweeps until the gap closes or a budget ends.

    `deadline` is a reading of `time.monotonic`, or infinite; then the clock affects nothing.
    """

    def allowed() -> float:
        return tolerance * max(1.0, abs(bounds.value))

    def gap() -> float:
        return bounds.upper_bound - bounds.value

    tracks = [_Track(tightens=True), _Track(tightens=False)]
    wanted, full_rounds = min(NARROWEST, widest), 0
    if gap() <= allowed():
        # A blind policy is optimal, but should still respond to what the model rules out.
        with contextlib.suppress(OutOfTime):
            bounds.improve(wanted)
    while gap() > allowed():
        if full_rounds == FULL_ROUNDS:
            return Stop.SIZE
        widths = []
        for track in sorted(tracks, key=lambda track: not track.pays):
            began, value, upper_bound = time.monotonic(), bounds.value, bounds.upper_bound
            width = track.next_width(wanted, deadline - began)
            if not width or gap() <= allowed():
                continue
            try:
                if track.tightens:
                    bounds.tighten(width, allowed() / 2)
                else:
                    bounds.improve(width)
            except OutOfTime:
                return Stop.TIME
            widths.append(width)
            track.width, track.seconds = width, time.monotonic() - began
            if track.tightens:
                track.pays = upper_bound - bounds.upper_bound > USEFUL_TIGHTENING * gap()
            else:
                track.pays = bounds.value - value > max(allowed(), USEFUL_IMPROVEMENT * gap())
        if not widths and all(track.pays for track in tracks):
            return Stop.TIME
        if not widths or not any(track.pays for track in tracks):
            for track in tracks:
                track.pays = True
        full_rounds += widest in widths
        reached = max(track.width for track in tracks)
        wanted = min(widest, reached * (4 if reached < 256 else 2))
    return Stop.CLOSED
