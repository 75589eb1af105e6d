"""Timing that keeps compilation apart and waits for the device."""

import time

import jax
import numpy as np


def timed(call):
    """The result of one call, and its seconds."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began


def best_time(call, seconds=0.1):
    """The shortest of the calls that fit in so many seconds, of which there is at least one."""
    times = [timed(call)[1]]
    while sum(times) < seconds:
        times.append(timed(call)[1])
    return min(times)


def in_turns(measures, turns=5):
    """Each measure's least result. They take turns, so that the machine's slow spells meet all."""
    return np.min([[measure() for measure in measures] for _ in range(turns)], axis=0)


def fastest(calls, turns=5, seconds=0.3):
    """Each call's best time, after one call to compile."""
    for call in calls:
        timed(call)
    return in_turns([lambda call=call: best_time(call, seconds) for call in calls], turns)
