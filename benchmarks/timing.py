"""Timing that keeps compilation apart and waits for the device."""

import time

import jax


def timed(function, *arguments, seconds=1.0):
    """(the result, the first call's seconds, the best of the later calls' seconds)."""
    times = []
    while len(times) < 3 or (sum(times[1:]) < seconds and len(times) < 200):
        began = time.perf_counter()
        result = jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - began)
    return result, times[0], min(times[1:])
