"""Which sweep to run next, how wide, and when to stop."""

import dataclasses
import enum
import math
import time

from omle_jax.planning.sweeps import NARROWEST, Bounds, OutOfTime

# A kind of sweep that has stopped paying runs at this fraction of the width.
IDLE_SHARE = 1 / 8
# Tightening pays while a sweep removes this much of the gap.
USEFUL_TIGHTENING = 0.1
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
        """The width to run at, or 0 if no worthwhile sweep would end in time."""
        if not self.pays:
            wanted = max(int(wanted * IDLE_SHARE), min(wanted, NARROWEST))
        if not self.seconds or math.isinf(seconds_left):
            return wanted
        # Cost grows at most as the width squared. A sweep cut short is wasted, hence the margin.
        growth = math.sqrt(0.7 * max(seconds_left, 0) / self.seconds)
        return min(wanted, math.ceil(growth * self.width)) if growth > 0.7 else 0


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
    while gap() > allowed():
        if full_rounds == FULL_ROUNDS:
            return Stop.SIZE
        widths = []
        for track in tracks:
            began, before = time.monotonic(), gap()
            width = track.next_width(wanted, deadline - began)
            if not width or before <= allowed():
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
            enough = USEFUL_TIGHTENING * before if track.tightens else allowed()
            track.pays = before - gap() > enough
        if not widths:
            return Stop.TIME
        if not any(track.pays for track in tracks):
            for track in tracks:
                track.pays = True
        full_rounds += max(widths) == widest
        wanted = min(widest, wanted * (4 if wanted < 256 else 2))
    return Stop.CLOSED
