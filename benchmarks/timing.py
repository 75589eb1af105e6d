"""Timing that keeps compilation apart and waits for the device."""

import time

import jax
import numpy as np


def timed(call):
    """The result of one call, and its seconds."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began


def fastest(calls, turns=5, seconds=0.3):
    """Each call's best time. They take turns, so that the machine's slow spells meet all."""
    best = np.full(len(calls), np.inf)
    for call in calls:
        timed(call)
    for _ in range(turns):
        for index, call in enumerate(calls):
            times = [timed(call)[1]]
            while sum(times) < seconds:
                times.append(timed(call)[1])
            best[index] = min(best[index], *times)
    return best
