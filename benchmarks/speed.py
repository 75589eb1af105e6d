"""Likelihood and gradient beside the matrix-product rate, dynamax, hmmlearn and a plain scan.

    python benchmarks/speed.py [PART ...]

Ours is `jax.jit(jax.value_and_grad(...))` of the public `log_likelihood`, with the episodes as an
argument. Whatever is compared takes turns, and the answers are checked to agree.
"""

import argparse
import functools
import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import peers
import records
from timing import fastest, in_turns, timed

import omle_jax as om

KEY = jax.random.key(0)
# States, actions, observations, observations an episode, episodes.
SHAPES = [(4, 3, 6, 10, 16384), (16, 4, 20, 50, 4096), (64, 4, 64, 50, 2048)]
WITHOUT_ACTIONS = [(states, 1, *rest) for states, _, *rest in SHAPES]
LONG = (8, 1, 8, 1_000_000, 1)
SHAPE_HEADER = "S, A, O, observations, episodes"


def problem(states, actions, observations, length, episodes):
    """A random model, and random episodes of which no two are alike."""
    rng = np.random.default_rng(0)
    rows = [(states,), (actions, states, states), (states, observations)]
    model = om.POMDP(*(rng.dirichlet(np.ones(shape[-1]), shape[:-1]) for shape in rows))
    seen = rng.integers(observations, size=(episodes + 50 * (episodes > 1), length), dtype=np.int8)
    if 1 < episodes < 100_000:
        seen = rng.permutation(np.unique(seen, axis=0))
    taken = rng.integers(actions, size=(episodes, length - 1), dtype=np.int8)
    return model, om.Episodes.from_sequences(seen[:episodes], taken)


def total(model, data):
    return om.log_likelihood(model, data).sum()


def ours(model, data, kernel=None):
    """A call that gives the total and the expected transition counts, compiled for one kernel."""

    def run(model, data):
        value, slopes = jax.value_and_grad(total)(model, data)
        return value, slopes.transition * model.transition, slopes

    jax.clear_caches()
    with mock.patch.dict(os.environ, {"OMLE_KERNEL": kernel} if kernel else {}):
        compiled = jax.jit(run).lower(model, data).compile()
    return functools.partial(compiled, *jax.device_put((model, data)))


def theirs(model, data, peer):
    run, tables = peer(model)
    arrays = data.observations, data.actions
    return functools.partial(run, tables, *(arrays if tables is None else jax.device_put(arrays)))


def race(calls, turns):
    """Each call's seconds, having checked that they agree."""
    (value, counts, *_), *others = (call() for call in calls)
    for other in others:
        np.testing.assert_allclose(other[0], value, rtol=1e-4)
        np.testing.assert_allclose(other[1], counts, rtol=1e-2, atol=1e-2)
    return fastest(calls, turns, 0.1)


def versus(seconds, ours):
    return f"{1e3 * seconds:.4g} ({seconds / ours:.1f}×)"


def shapes(turns):
    square, rows = jax.numpy.ones((2048, 2048)), []
    for shape in [*sorted(SHAPES + WITHOUT_ACTIONS), LONG]:
        model, data = problem(*shape)
        calls, began = [ours(model, data)], time.process_time()
        call, first = timed(functools.partial(ours, model, data, "xla"))
        first = f"{first:.1f} ({time.process_time() - began:.1f})"
        native, xla = race([*calls, call], turns)
        rate = 2 * 2048**3 / fastest([lambda: square @ square], turns, 0.1)[0]
        share = 6 * shape[0] ** 2 * (shape[3] - 1) * shape[4] / native / rate
        with jax.enable_x64():
            right = total(jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model), data)
        error = abs(float(calls[0]()[0]) / float(right) - 1)
        cells = f"{1e3 * native:.3g}", f"{share:.0%} of {rate / 1e9:.0f}", f"{error:.0e}"
        rows.append([str(shape)[1:-1], *cells, versus(xla, native), first])
    header = "Ours", "Share of GFLOP/s", "Error", "XLA kernel", "Its first call, s (CPU s)"
    print(records.table([SHAPE_HEADER, *header], rows), "\n")


def against_peers(turns):
    for name, own_shapes, methods in [
        ("dynamax", WITHOUT_ACTIONS, [peers.dynamax_gradient, peers.dynamax_e_step]),
        ("hmmlearn", [*WITHOUT_ACTIONS, LONG], [peers.hmmlearn_e_step]),
        ("plain scan", SHAPES, [peers.plain_scan]),
    ]:
        rows, ratios = [], []
        for shape in own_shapes:
            case = problem(*shape)
            mine, *others = race([ours(*case), *(theirs(*case, peer) for peer in methods)], turns)
            rows.append([str(shape)[1:-1], f"{1e3 * mine:.3g}", versus(min(others), mine)])
            ratios.append(min(others) / mine)
        print(records.table([SHAPE_HEADER, "Ours", name], rows))
        print(f"\nGeometric mean of the first three: {np.prod(ratios[:3]) ** (1 / 3):.1f}×\n")


def relative(shapes, turns):
    """The time of each later shape over that of the first."""
    base, *more = fastest([ours(*problem(*shape)) for shape in shapes], turns, 0.1)
    return (more / base).round(2)


def actions(turns):
    for states, _, *rest in SHAPES[1:]:
        ratios = relative([(states, count, *rest) for count in (1, 4, 16)], turns)
        print(f"{states} states, 4 and 16 actions against 1: {ratios}")


def growth(turns):
    sizes = [(16, 4, 20, *size) for size in [(50, 4096), (50, 40960), (500, 4096)]]
    print(f"Ten times the episodes, and ten times the steps: {relative(sizes, turns)}")


def sticky(lengths):
    """Episodes of four symbols that tend to repeat."""
    rng = np.random.default_rng(0)
    return [np.cumsum(rng.integers(4, size=n) * (rng.random(n) < 0.3)) % 4 for n in lengths]


def ragged(turns):
    def seconds(short, long):
        data = om.Episodes.from_sequences(sticky([11] * short + [1001] * long))
        fit = functools.partial(om.fit, data, states=4, iterations=100, tolerance=0, key=KEY)
        return timed(lambda: fit().log_likelihood)[1]

    fits = [functools.partial(seconds, *counts) for counts in [(1000, 1), (1000, 0), (0, 1)]]
    both, *apart = in_turns(fits, turns + 1)
    print(f"A fit to short and long episodes: {both:.3f} s, {both / sum(apart):.2f}× the two apart")
    print(f"Reading and fitting a ragged log: {in_new_process(ragged_megabytes):.0f} MB above idle")


def ragged_megabytes():
    """The rise of the peak from reading and fitting 10,000 episodes of 5 rows and one of 20,000."""
    import pandas as pd

    lengths = [5] * 10_000 + [20_000]
    log = pd.DataFrame({"id": np.repeat(range(10_001), lengths), "y": np.hstack(sticky(lengths))})
    read, fit = om.read_episodes, om.fit
    idle = peak()
    fit(read(log, episode="id", observation="y"), states=3, key=KEY)
    return peak() - idle


def huge(_turns):
    print("A fit to 100 million steps: {:.0f} s, peak {:.0f} MB".format(*in_new_process(huge_fit)))


def huge_fit():
    model, data = problem(16, 4, 20, 100, 1_000_000)
    return timed(lambda: om.fit(data, start=model, iterations=1, key=KEY).model)[1], peak()


def in_new_process(function):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function)


def peak():
    """In megabytes, on Linux. `getrusage` would count the parent process too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


PARTS = {
    "shapes": shapes,
    "peers": against_peers,
    "actions": actions,
    "growth": growth,
    "ragged": ragged,
    "huge": huge,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {list(PARTS)}; left out, all of them")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}")
    print(f"Device: {records.machine()}. Times are in ms.\n")
    # Peers multiply at full float32 precision too, as ours always does.
    with jax.default_matmul_precision("highest"):
        for part in options.parts or PARTS:
            PARTS[part](options.turns)
