"""Fitting and intervals from logs.

python benchmarks/offline.py mvad --table mvad.csv    # twenty seeds
python benchmarks/offline.py race --table mvad.csv    # beside hmmlearn, for up to 5 minutes
python benchmarks/offline.py random                   # is the fit as likely as the truth?
python benchmarks/offline.py coverage                 # do 95% intervals cover the true value?
"""

import argparse
import time

import jax
import numpy as np
from learning import FIRST_SEED

import omle_jax as om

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


PARTS = {"mvad": mvad, "race": race, "random": random_models, "coverage": coverage}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--table", help="the mvad log, with columns episode and observation")
    options = parser.parse_args()
    if options.part in ("mvad", "race") and not options.table:
        parser.error(f"{options.part} needs --table")
    columns = {"episode": "episode", "observation": "observation"}
    PARTS[options.part](options.table and om.read_episodes(options.table, **columns))
