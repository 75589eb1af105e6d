"""Fitting and intervals from logs.

python benchmarks/offline.py mvad --table mvad.csv    # twenty seeds
python benchmarks/offline.py race --table mvad.csv    # beside hmmlearn, for up to 5 minutes
python benchmarks/offline.py random                   # is the fit as likely as the truth?
python benchmarks/offline.py coverage                 # do 95% intervals cover the true value?
python benchmarks/offline.py entries                  # and the true probabilities?
python benchmarks/offline.py states                   # does a fit find the number of states?
python benchmarks/offline.py channels                 # and choose_states, with five channels?
python benchmarks/offline.py columns                  # time and memory for twenty channels
python benchmarks/offline.py ragged                   # many short episodes and a long one
python benchmarks/offline.py speed --table mvad.csv   # seconds for whole fits
python benchmarks/offline.py published --table logs/  # speed, earthquakes and balance, ten seeds
python benchmarks/offline.py numbers                  # do they cover means, rates and coefficients?
python benchmarks/offline.py gaussian                 # an EM iteration beside dynamax and hmmlearn
python benchmarks/offline.py covariate                # time and memory for ten times the rows
"""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from timing import in_turns, timed

import omle_jax as om

FIRST_SEED = 1000  # the defaults were tuned on seeds below 100
MVAD_TARGET = -16250.1
MVAD_SEEDS = range(2000, 2020)  # the informed starts were tuned on lower ones
RACE_SECONDS = 300


def fitted(data, seed, **model_class):
    began = time.perf_counter()
    result = om.fit(data, key=jax.random.key(seed), progress=False, **model_class)
    return result.log_likelihood, time.perf_counter() - began


def mvad(data):
    for seed in MVAD_SEEDS:
        print("seed {}: {:.2f} in {:.1f} s".format(seed, *fitted(data, seed, states=5)), flush=True)


def race(data):
    from hmmlearn.hmm import CategoricalHMM

    fitted(data, 0, states=5)
    print(
        "ours, once compiled: {:.2f} in {:.1f} s".format(*fitted(data, FIRST_SEED, states=5)),
        flush=True,
    )
    symbols, lengths = data.observations.reshape(-1, 1), data.steps + 1
    began, best, starts = time.process_time(), -np.inf, 0
    while best < MVAD_TARGET and time.process_time() - began < RACE_SECONDS:
        peer = CategoricalHMM(
            5, n_iter=500, tol=0.01, implementation="scaling", random_state=starts
        )
        best, starts = max(best, peer.fit(symbols, lengths).score(symbols, lengths)), starts + 1
    print(
        f"hmmlearn: {best:.2f} after {starts} starts and {time.process_time() - began:.0f} s of CPU"
    )


def random_model(rng, states, observations):
    shapes = [(states,), (2, states, states), (states, observations)]
    tables = (rng.dirichlet(np.full(shape[-1], 0.5), shape[:-1]) for shape in shapes)
    return om.POMDP(*tables, horizon=9)


def random_models(_):
    margins = []
    for index, states in enumerate(sorted(3 + index % 6 for index in range(20))):
        seed = FIRST_SEED + index
        truth = random_model(np.random.default_rng(seed), states, 8)
        data = om.simulate(truth, None, episodes=5000, key=jax.random.key(seed))
        score, seconds = fitted(data, seed, states=states)
        margins.append(score - float(om.log_likelihood(truth, data).sum()))
        print(
            f"{states} states: {margins[-1]:+.1f} nats against the truth, {seconds:.0f} s",
            flush=True,
        )
    print(f"at least as likely as the truth: {np.sum(np.array(margins) >= 0)} of 20")


def coverage(_):
    def interval(seed, episodes):
        problem_key, data_key, key = jax.random.split(jax.random.key(seed), 3)
        truth = om.problems.random_revealing(4, states=2, observations=3, key=problem_key)
        policy = om.plan(truth, beliefs=4, seconds=None).policy
        data = om.simulate(truth, None, episodes=episodes, key=data_key)
        found = om.value_interval(data, policy, states=2, reward=truth.reward, key=key)
        return found.low <= om.evaluate(truth, policy) <= found.high, found.high - found.low

    for episodes in (200, 800, 3200):
        widths = [interval(seed, episodes)[1] for seed in range(FIRST_SEED, FIRST_SEED + 5)]
        print(f"{episodes} episodes: mean width {np.mean(widths):.3f}", flush=True)
    covered = [interval(seed, 200)[0] for seed in range(FIRST_SEED, FIRST_SEED + 200)]
    print(f"covered in {np.sum(covered)} of 200 logs")


def panel(rng, states, levels):
    """A model without actions whose states persist, with a channel for each number of levels."""
    moves = 0.6 * np.eye(states) + 0.4 * rng.dirichlet(np.ones(states), states)
    emission = {f"c{n}": rng.dirichlet(np.ones(size), states) for n, size in enumerate(levels)}
    return om.POMDP(rng.dirichlet(np.full(states, 5)), moves[None], emission)


def with_blanks(data, share, rng):
    seen = np.where(rng.random(data.observations.shape) < share, -1, data.observations)
    return om.Episodes(seen, data.actions, data.steps, data.endings, data.spaces)


def probabilities(model):
    tables = jax.tree.leaves([model.initial, model.transition, model.emission])
    return np.concatenate([np.ravel(table) for table in tables])


def entries(_):
    covered, undetermined = [], []
    for seed in range(FIRST_SEED, FIRST_SEED + 200):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        truth = panel(rng, 3, range(2, 7))
        data = with_blanks(om.simulate(truth, episodes=300, horizon=8, key=key), 0.15, rng)
        table = om.parameter_intervals(om.align(om.fit(data, states=3, key=key).model, truth), data)
        covered += list((table.low <= probabilities(truth)) & (probabilities(truth) <= table.high))
        undetermined += list(table.note == "undetermined")
    print(f"{np.mean(covered):.1%} covered, {np.mean(undetermined):.1%} undetermined")


def states(_, first=FIRST_SEED, sizes=(2, 3, 4, 5, 6, 7, 8, 4, 6, 8)):
    for seed, size in enumerate(sizes, first):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        while om.revealing(truth := random_model(rng, size, size + 4)) < 0.2:
            pass
        data = om.simulate(truth, episodes=5000, horizon=12, key=key)
        began = time.process_time()
        result = om.fit(data, key=key, progress=False)
        margin = result.log_likelihood - float(om.log_likelihood(truth, data).sum())
        print(
            f"{size} states: found {result.model.states}, {margin:+.1f} nats against the truth, "
            f"{time.process_time() - began:.0f} s of CPU",
            flush=True,
        )


def channels(_):
    chosen = []
    for seed in range(FIRST_SEED, FIRST_SEED + 10):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        data = om.simulate(panel(rng, 3, range(2, 7)), episodes=300, horizon=8, key=key)
        chosen += [
            om.choose_states(with_blanks(data, 0.15, rng), states=range(1, 6), key=key).states
        ]
    print("states chosen:", chosen)


def columns(_):
    truth = panel(np.random.default_rng(FIRST_SEED), 5, [5] * 20)
    data = om.simulate(truth, episodes=10_000, horizon=9, key=jax.random.key(FIRST_SEED))
    score, seconds = fitted(data, FIRST_SEED, states=5)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # Linux counts kilobytes
    margin = score - float(om.log_likelihood(truth, data).sum())
    print(f"{seconds:.1f} s with compilation, {peak:.0f} MB, {margin:+.0f} nats against the truth")


def ragged(_):
    truth = om.POMDP([0.5, 0.5], [[[0.9, 0.1], [0.2, 0.8]]], [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
    short, long = (
        om.simulate(truth, episodes=count, horizon=length, key=jax.random.key(FIRST_SEED))
        for count, length in ((1000, 10), (1, 1000))
    )
    for name, data in {"short": short, "long": long, "both": short + long}.items():
        seconds = [fitted(data, FIRST_SEED + turn, states=2)[1] for turn in range(6)]
        print(f"{name}: {np.median(seconds[1:]):.3f} s once compiled")


def speed(data):
    truth = random_model(np.random.default_rng(FIRST_SEED), 8, 8)
    drawn = om.simulate(truth, episodes=5000, key=jax.random.key(FIRST_SEED))
    for name, log, size, turns in (("mvad", data, 5, 3), ("8 states", drawn, 8, 1)):
        fitted(log, 0, states=size, iterations=60)
        for seed in range(FIRST_SEED, FIRST_SEED + turns):
            print(
                "{}: {:.2f} in {:.2f} s".format(name, *fitted(log, seed, states=size)), flush=True
            )


def published(folder):
    def read(name, **columns):
        table = pd.read_csv(Path(folder) / f"{name}.csv")
        return om.read_episodes(table.assign(row=table.index), **columns)

    both = read("speed", episode="series", observation=["rt", "corr"], covariates=["Pacc"])
    quakes = read("earthquakes", observation="n", distribution={"n": "poisson"})
    balance = read("balance", episode="row", observation=["d1", "d2", "d3", "d4"], channels=True)
    keys = [jax.random.key(seed) for seed in range(FIRST_SEED, FIRST_SEED + 10)]
    for name, data, size, right in (
        ("speed", read("speed", observation="rt"), 2, -88.731),
        ("with the covariate", read("speed", observation="rt", covariates=["Pacc"]), 2, -44.199),
        ("with both channels", both, 2, -248.972),
        ("earthquakes", quakes, 2, -341.879),
        ("earthquakes", quakes, 3, -328.527),
        ("balance", balance, 2, -1083.036),
    ):
        fits = [om.fit(data, states=size, key=key, progress=False) for key in keys]
        worst = max(abs(fit.log_likelihood - right) for fit in fits)
        print(f"{name}, {size} states, {fits[0].free_parameters} parameters: within {worst:.4f}")
        if data is both:
            slopes = [
                sorted(abs(f.coefficients.query("covariate == 'Pacc'").estimate)) for f in fits
            ]
            print(f"its slopes: within {np.abs(np.subtract(slopes, [9.12, 15.81])).max():.4f}")
    for name, data in {"earthquakes": quakes, "balance": balance}.items():
        print(name, [om.choose_states(data, states=range(1, 5), key=key).states for key in keys])


def regimes():
    """Two states that a measurement and a count show, and that a dose and a sex drive."""
    return om.POMDP(
        [0.6, 0.4],
        [[[0.85, 0.15], [0.2, 0.8]]],
        {"x": om.Gaussian([10, 12], [1, 1.3]), "n": om.Poisson([2, 5])},
        slopes={
            "transition": {"dose": [[[0, 0.08], [0, -0.05]]]},
            "initial": {"sex": {"f": 0, "m": [0, 0.8]}},
        },
        origin={"dose": 50},
    )


def dosed(seed, episodes, horizon):
    rng = np.random.default_rng(seed)
    known = {
        "dose": rng.normal(50, 10, (episodes, horizon + 1)),
        "sex": rng.choice(["f", "m"], (episodes, 1)),
    }
    key = jax.random.key(seed)
    return om.simulate(regimes(), episodes=episodes, horizon=horizon, covariates=known, key=key)


def numbers(_):
    right = {
        "mean": [10, 12],
        "scale": [1, 1.3],
        "rate": [2, 5],
        "dose": [0.08, -0.05],
        "sex=m": [0.8],
    }
    covered = {name: [] for name in right}
    for seed in range(FIRST_SEED, FIRST_SEED + 200):
        data = dosed(seed, 100, 9)
        model = om.fit(data, states=2, key=jax.random.key(seed), progress=False).model
        table = om.parameter_intervals(om.align(model, regimes()), data)
        table = table[table.note != "fixed"]
        for name, values in right.items():
            rows = table[(table.parameter == name) | (table.covariate == name)]
            covered[name] += list((rows.low <= values) & (values <= rows.high))
    print(*(f"{name} {np.mean(own):.1%} of {len(own)}" for name, own in covered.items()), sep=", ")


def gaussian(_, shapes=((1000, 1000), (1, 1_000_000))):
    """An iteration is the difference between a longer and a shorter run, for all three."""
    from dynamax.hidden_markov_model import DiagonalGaussianHMM
    from hmmlearn.hmm import GaussianHMM

    def compared(states, count, length):
        rng, means, key = np.random.default_rng(0), 2.0 * np.arange(states), jax.random.key(0)
        path = (rng.random((count, length)) < 0.1).cumsum(1) % states
        values = means[path] + rng.normal(size=path.shape)
        first, moves = np.full(states, 1 / states), 0.5 * np.eye(states) + 0.5 / states
        data = om.Episodes.from_sequences(values, distribution="gaussian")
        start = om.POMDP(first, moves[None], om.Gaussian(means + 0.7, 2))

        def ours(iterations):
            found = om.fit(data, start=start, iterations=iterations, tolerance=0, key=key)
            assert found.progress_iterations[-1] == iterations

        def hmmlearn(iterations):
            peer = GaussianHMM(states, n_iter=iterations, init_params="", implementation="scaling")
            peer.startprob_, peer.transmat_ = first, moves
            peer.means_, peer.covars_ = means[:, None] + 0.7, np.full((states, 1), 4.0)
            peer.fit(values.reshape(-1, 1), [length] * count)

        peer, readings = DiagonalGaussianHMM(states, 1), jax.numpy.asarray(values[..., None])
        given, properties = peer.initialize(key, initial_probs=first, transition_matrix=moves)

        @jax.jit  # its own `fit_em` would compile at every call
        def step(own, readings):
            found, _ = jax.vmap(lambda one: peer.e_step(own, one))(readings)
            return peer.m_step(
                own, properties, found, peer.initialize_m_step_state(own, properties)
            )

        def each(run, short, long):
            seconds = in_turns([lambda n=n: timed(lambda: run(n))[1] for n in (short, long)], 3)
            return (seconds[1] - seconds[0]) / (long - short)

        own, other = each(ours, 1, 10), each(hmmlearn, 1, 2)
        third = in_turns([lambda: timed(lambda: step(given, readings))[1]], 4)[0]
        print(
            f"{states} states, {count} x {length} steps: {1e3 * own:.0f} ms, hmmlearn "
            f"{1e3 * other:.0f}, dynamax {1e3 * third:.0f}: {min(other, third) / own:.1f} times",
            flush=True,
        )

    for shape in shapes:
        for states in (4, 16):
            compared(states, *shape)


def _with_covariate(episodes):
    data, key = dosed(FIRST_SEED, episodes, 19), jax.random.key(FIRST_SEED)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    om.fit(data, states=2, key=key, progress=False, iterations=1)  # to compile
    seconds = timed(lambda: om.fit(data, states=2, key=key, progress=False))[1]
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def covariate(_):
    for episodes in (500, 5000):
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # for a peak of its own
            found = pool.apply(_with_covariate, [episodes])
        print("{:,} rows: {:.1f} s once compiled, {:.0f} MB".format(20 * episodes, *found))


PARTS = {"random": random_models} | {
    part.__name__: part
    for part in (
        mvad, race, coverage, entries, states, channels, columns, ragged, speed, published, numbers,
        gaussian, covariate,
    )
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument(
        "--table", help="the mvad log, with columns episode and observation; or the logs' folder"
    )
    options = parser.parse_args()
    if options.part in ("mvad", "race", "speed", "published") and not options.table:
        parser.error(f"{options.part} needs --table")
    if options.part in ("mvad", "race", "speed"):
        options.table = om.read_episodes(
            options.table, episode="episode", observation="observation"
        )
    PARTS[options.part](options.table)
