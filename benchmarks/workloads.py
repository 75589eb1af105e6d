"""What speed.py times. It runs this file once for each kernel or release, and sends it requests.

Only public names are used, so that any release can serve.
"""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
import peers
from timing import best_time, timed

import omle_jax as om

KEY = jax.random.key(0)
ours = jax.jit(jax.value_and_grad(lambda model, data: om.log_likelihood(model, data).sum()))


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


@functools.cache
def _gradient_call(method, *shape):
    model, data = problem(*shape)
    if method == "ours":
        return functools.partial(ours, model, jax.device_put(data))
    run, tables = getattr(peers, method)(model)
    arrays = data.observations, data.actions
    return functools.partial(run, tables, *(arrays if tables is None else jax.device_put(arrays)))


def answer(method, *shape):
    """The total log-likelihood and the expected transition counts."""
    result = _gradient_call(method, *shape)()
    counts = result[1].transition * problem(*shape)[0].transition if method == "ours" else result[1]
    return float(result[0]), np.ravel(counts).tolist()


def gradient_seconds(method, *shape):
    return best_time(_gradient_call(method, *shape))


def in_float64(*shape):
    model, data = problem(*shape)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model)
        return float(om.log_likelihood(wide, data).sum())


def product_seconds(size):
    square = jax.numpy.ones((size, size))
    return best_time(lambda: square @ square)


def _sticky(lengths):
    """Episodes of four symbols that tend to repeat."""
    rng = np.random.default_rng(0)
    return [np.cumsum(rng.integers(4, size=n) * (rng.random(n) < 0.3)) % 4 for n in lengths]


def ragged_seconds(short, long):
    """A fit of fixed length to so many episodes of 10 steps and of 1,000."""
    data = om.Episodes.from_sequences(_sticky([11] * short + [1001] * long))
    fit = functools.partial(om.fit, data, states=4, iterations=100, tolerance=0, key=KEY)
    return timed(lambda: fit().log_likelihood)[1]


def ragged_megabytes():
    """The rise of the peak from reading and fitting 10,000 episodes of 5 rows and one of 20,000."""
    import pandas as pd

    lengths = [5] * 10_000 + [20_000]
    log = pd.DataFrame({"id": np.repeat(range(10_001), lengths), "y": np.hstack(_sticky(lengths))})
    read, fit = om.read_episodes, om.fit
    idle = _peak()
    fit(read(log, episode="id", observation="y"), states=3, key=KEY)
    return _peak() - idle


def huge_fit():
    """Seconds and peak megabytes of one iteration on 100 million steps."""
    model, data = problem(16, 4, 20, 100, 1_000_000)
    return timed(lambda: om.fit(data, start=model, iterations=1, key=KEY).model)[1], _peak()


def _peak():
    """In megabytes, on Linux. `getrusage` would count the parent process too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    # Peers multiply at full float32 precision too, as ours always does.
    with jax.default_matmul_precision("highest"):
        print(json.dumps(om.__file__), flush=True)
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(globals()[name](*arguments)), flush=True)
