"""Check and time the package on the default device, in under 8 minutes.

    python benchmarks/accelerator.py

It checks float32 on the device against float64 on the CPU, times the likelihood beside dynamax, and
times `train` at 1 to 1,024 seeds. It leaves out the sizes that would not end in time.
"""

import argparse
import functools
import time

import jax
import numpy as np
import peers
import records
from timing import fastest, timed

import omle_jax as om

SHAPES = (4, 6, 10, 16384), (16, 20, 50, 4096), (64, 64, 50, 2048)  # S, O, steps, episodes
SEEDS = 1, 4, 16, 64, 256, 1024


def drawn(states, actions, observations, steps, episodes):
    rng = np.random.default_rng(0)
    shapes = (states,), (actions, states, states), (states, observations)
    tables = [rng.dirichlet(np.ones(shape[-1]), shape[:-1]) for shape in shapes]
    key = jax.random.key(0)
    return tables, om.simulate(om.POMDP(*tables), episodes=episodes, horizon=steps - 1, key=key)


@jax.jit
def total_and_counts(model, data):
    total, slope = jax.value_and_grad(lambda model: om.log_likelihood(model, data).sum())(model)
    return total, slope.transition * model.transition


def precision():
    rows = []
    for states in 4, 64:
        tables, data = drawn(states, 3, 8, 50, 256)
        found = jax.device_get(total_and_counts(om.POMDP(*tables), data))
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            right = jax.device_get(total_and_counts(om.POMDP(*tables), data))
        errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(found, right, strict=True)]
        assert max(errors) < 1e-4, f"float32 is off by {max(errors):.1e} at {states} states"
        rows.append([states, *(f"{error:.1e}" for error in errors)])
    return records.table(["States", "Error of the likelihood", "Of the counts"], rows)


def likelihood():
    rows = []
    for states, *sizes in SHAPES:
        tables, data = drawn(states, 1, *sizes)
        model, data = om.POMDP(*tables), jax.device_put(data)
        peer, parameters = peers.dynamax_gradient(model)
        calls = [
            functools.partial(total_and_counts, model, data),
            functools.partial(peer, parameters, data.observations, None),
        ]
        np.testing.assert_allclose(calls[0]()[0], calls[1]()[0], rtol=1e-4)
        ours, theirs = 1e3 * fastest(calls, turns=3)
        rows.append([(states, *sizes), f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.1f}"])
    return records.table(["S, O, steps, episodes", "Ours, ms", "dynamax, ms", "Ratio"], rows)


def training(deadline):
    lock, learner = om.problems.revealing_lock(7), om.OMLE(states=2, alpha=0.25, stationary=False)
    runs = jax.jit(jax.vmap(lambda key: om.train(lock, learner, episodes=600, key=key).value))
    rows, expected = [], 0.0
    for count in SEEDS:
        if time.monotonic() + expected > deadline:
            rows.append([count, "left out", "", "", ""])
            continue
        keys = jax.random.split(jax.random.key(0), count)
        compiled, compiling = timed(lambda keys=keys: runs.lower(keys).compile())
        values, seconds = timed(functools.partial(compiled, keys))
        opened = f"{np.mean(values > 0.95):.0%}"
        rows.append([count, f"{compiling:.0f}", f"{seconds:.1f}", f"{seconds / count:.3f}", opened])
        expected = 1.5 * compiling + 5 * seconds
    return records.table(["Seeds", "Compiling, s", "Running, s", "A seed, s", "Opened"], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=450, help="the time budget")
    deadline = time.monotonic() + parser.parse_args().seconds
    print(records.machine())
    for table in precision, likelihood, functools.partial(training, deadline):
        print(f"\n{table()}", flush=True)


if __name__ == "__main__":
    main()
