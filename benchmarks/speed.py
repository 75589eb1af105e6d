"""Likelihood and gradient beside dynamax, hmmlearn and a plain scan, on JAX's default device.

    python benchmarks/speed.py [peers] [actions] [long] [repeats] [growth] [huge]

Ours is `jax.jit(jax.value_and_grad(...))` of the public `log_likelihood`, with the episodes as an
argument. Answers are checked against the peers', and against float64 on the CPU.
"""

import argparse
import resource
import subprocess
import sys
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import peers
import records
from omle_jax.families.space import around
from omle_jax.search.evidence import distinct_episodes
from timing import fastest, timed

import omle_jax as om
from omle_jax.inference.batch import make_batch
from omle_jax.search.em import expectation_maximisation

KEY = jax.random.key(0)
# States, actions (when there are several), observations, observations an episode, episodes.
SHAPES = [(4, 3, 6, 10, 16384), (16, 4, 20, 50, 4096), (64, 4, 64, 50, 2048)]
ours = jax.jit(jax.value_and_grad(lambda model, data: om.log_likelihood(model, data).sum()))


def problem(states, actions, observations, length, episodes, distinct=True):
    rng = np.random.default_rng(0)
    rows = [(states,), (actions, states, states), (states, observations)]
    model = om.POMDP(*(rng.dirichlet(np.ones(shape[-1]), shape[:-1]) for shape in rows))
    seen = rng.integers(observations, size=(episodes + 50 * (episodes > 1), length), dtype=np.int8)
    if distinct and episodes > 1:
        seen = rng.permutation(np.unique(seen, axis=0))
    taken = rng.integers(actions, size=(episodes, length - 1), dtype=np.int8)
    return model, om.Episodes.from_sequences(seen[:episodes], taken)


def in_float64(model, data):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model)
        return float(om.log_likelihood(wide, jax.device_get(data)).sum())


def compare(shape, rivals, rate):
    """A row of the table, and our speed-up over each rival, having checked that all agree."""
    model, data = problem(*shape)
    on_device = jax.device_put(data)
    calls = [("ours", partial(ours, model, on_device))]
    (total, slopes), first = timed(calls[0][1])
    error = abs(float(total) / in_float64(model, data) - 1)
    for name, makers in rivals.items():
        for maker in makers:
            run, tables = maker(model)
            arrays = data if tables is None else on_device
            calls.append((name, partial(run, tables, arrays.observations, arrays.actions)))
            result = calls[-1][1]()
            np.testing.assert_allclose(total, result[0], rtol=1e-4)
            np.testing.assert_allclose(
                slopes.transition * model.transition, result[1], rtol=1e-2, atol=1e-2
            )
    times = {}
    for (name, _), seconds in zip(calls, fastest([call for _, call in calls]), strict=True):
        times[name] = min(seconds, times.get(name, np.inf))
    ours_seconds = times.pop("ours")
    share = 6 * shape[0] ** 2 * (shape[3] - 1) * shape[4] / ours_seconds / rate
    versus = [f"{1e3 * seconds:.1f} ({seconds / ours_seconds:.1f}×)" for seconds in times.values()]
    row = [
        ", ".join(map(str, shape)),
        f"{1e3 * ours_seconds:.2f}",
        *versus,
        f"{share:.0%}",
        f"{first:.1f}",
        f"{error:.0e}",
    ]
    return row, next(iter(times.values())) / ours_seconds


def race(shapes, rivals):
    square = jnp.ones((2048, 2048))
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    rate = 2 * 2048**3 / fastest([partial(product, square)])[0]
    rows, ratios = zip(*(compare(shape, rivals, rate) for shape in shapes), strict=True)
    header = [
        "S, A, O, length, episodes",
        "Ours, ms",
        *rivals,
        "Share of product rate",
        "First call, s",
        "Error",
    ]
    print(records.table(header, rows))
    mean = np.exp(np.mean(np.log(ratios)))
    print(f"\nGeometric mean: {mean:.1f}×. Matrix products: {rate / 1e9:.0f} GFLOP/s.\n")


def against_peers():
    rivals = {
        "dynamax": [peers.dynamax_gradient, peers.dynamax_e_step],
        "hmmlearn": [peers.hmmlearn_e_step],
    }
    race([(states, 1, *rest) for states, _, *rest in SHAPES], rivals)


def with_actions():
    race(SHAPES, {"plain scan": [peers.plain_scan]})
    one, many = fastest(
        [partial(ours, *jax.device_put(problem(64, a, 64, 50, 2048))) for a in (1, 16)]
    )
    print(f"64 states: 16 actions {1e3 * many:.1f} ms, 1 action {1e3 * one:.1f} ms\n")


def long_episode():
    race([(8, 1, 8, 1_000_000, 1)], {"hmmlearn": [peers.hmmlearn_e_step]})


def two_iterations(model, data):
    """The compiled step of `fit` and its arguments, for one start, with the episodes made ready."""
    space = around(model, data.spaces)
    step = jax.jit(lambda *arguments: expectation_maximisation(space, *arguments, jnp.array(2)))
    stack = jax.tree.map(lambda table: table[None], space.origin)
    return step, stack, make_batch(*distinct_episodes(space, data))


def repeats():
    model, data = problem(4, 1, 4, 7, 1_000_000, distinct=False)
    distinct = om.Episodes.from_sequences(np.unique(data.observations, axis=0))
    many, few = 500 * fastest([partial(*two_iterations(model, part)) for part in (data, distinct)])
    print(f"An iteration on a million: {many:.2f} ms; {len(distinct):,} distinct: {few:.2f} ms\n")


def growth():
    def compiled(function, *arguments):
        sizes = function.lower(*arguments).compile().memory_analysis()
        return partial(
            function, *arguments
        ), sizes.temp_size_in_bytes + sizes.argument_size_in_bytes

    def tasks(length, episodes):
        """The likelihood, the fit and the plan, each as a call and its bytes."""
        model, data = problem(16, 4, 20, length, episodes)
        task = {"horizon": length, "reward": np.arange(20)}
        plan = partial(om.plan, model, **task, beliefs=16, seconds=None, tolerance=0)
        tracemalloc.start()
        plan()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        likelihood = compiled(ours, model, jax.device_put(data))
        return likelihood, compiled(*two_iterations(model, data)), (plan, peak)

    def ratio(small, large):
        seconds = fastest([small[0], large[0]])
        return f"{seconds[1] / seconds[0]:.1f}× time, {large[1] / small[1]:.1f}× memory"

    base = tasks(50, 4096)
    rows = [
        ["Ten times the episodes", *map(ratio, base[:2], tasks(50, 40960)), ""],
        ["Ten times the horizon", *map(ratio, base, tasks(500, 4096))],
    ]
    print(records.table(["", "Likelihood", "Fit iteration", "Plan, 16 beliefs"], rows) + "\n")


def huge():
    """In a process of its own, so that the peak is this fit's."""
    subprocess.run([sys.executable, __file__, "huge-alone"], check=True)


def huge_alone():
    model, data = problem(16, 4, 20, 100, 1_000_000, distinct=False)
    seconds = timed(partial(om.fit, data, start=model, iterations=1, key=KEY))[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"Fit to 100 million steps: {seconds:.0f} s, peak {peak:.2f} GB\n")


PARTS = {
    "peers": against_peers,
    "actions": with_actions,
    "long": long_episode,
    "repeats": repeats,
    "growth": growth,
    "huge": huge,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="left out, all of them")
    chosen = parser.parse_args().parts or list(PARTS)
    if chosen == ["huge-alone"]:
        sys.exit(huge_alone())
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}")
    print(f"Device: {records.machine()}\n")
    # Peers multiply at full float32 precision too, as ours always does.
    with jax.default_matmul_precision("highest"):
        for part in chosen:
            PARTS[part]()
