"""Likelihood and gradient beside another release, dynamax, hmmlearn and a plain scan.

    python benchmarks/speed.py [--baseline CHECKOUT] [PART ...]

Ours is `jax.jit(jax.value_and_grad(...))` of the public `log_likelihood`, with the episodes as an
argument. Each kernel and release has a process of its own, they take turns, and their answers are
checked to agree.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import records
from timing import in_turns

# States, actions, observations, observations an episode, episodes.
SHAPES = [(4, 3, 6, 10, 16384), (16, 4, 20, 50, 4096), (64, 4, 64, 50, 2048)]
WITHOUT_ACTIONS = [(states, 1, *rest) for states, _, *rest in SHAPES]
LONG = (8, 1, 8, 1_000_000, 1)
SHAPE_HEADER = "S, A, O, observations, episodes"


class Process:
    """workloads.py in some environment. Calling it runs one of its functions there."""

    def __init__(self, **environment):
        self.child = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("workloads.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )
        self.package = Path(json.loads(self.child.stdout.readline()))

    def __call__(self, *request):
        print(json.dumps(request), file=self.child.stdin, flush=True)
        return json.loads(self.child.stdout.readline())


def race(entries, turns):
    """Seconds for each (process, method, shape), having checked that equal shapes agree."""
    answers = {}
    for process, method, shape in entries:
        total, counts = process("answer", method, *shape)
        right = answers.setdefault(shape, (total, counts))
        np.testing.assert_allclose(total, right[0], rtol=1e-4)
        np.testing.assert_allclose(counts, right[1], rtol=1e-2, atol=1e-2)
    measures = [functools.partial(p, "gradient_seconds", m, *shape) for p, m, shape in entries]
    return in_turns(measures, turns)


def named(shape):
    return ", ".join(map(str, shape))


def versus(seconds, ours):
    return f"{1e3 * seconds:.4g} ({seconds / ours:.1f}×)"


def geometric_mean(ratios):
    return np.exp(np.mean(np.log(ratios), axis=0))


def shapes(ours, options):
    processes = {"Ours": ours, "XLA kernel": Process(OMLE_KERNEL="xla")}
    if options.baseline:
        processes["Baseline"] = Process(PYTHONPATH=str(options.baseline))
        if not processes["Baseline"].package.is_relative_to(options.baseline.absolute()):
            sys.exit("an editable install hides the baseline; install without -e")
    rows, ratios = [], []
    for shape in [*sorted(SHAPES + WITHOUT_ACTIONS), LONG]:
        times = race([(process, "ours", shape) for process in processes.values()], options.turns)
        rate = 2 * 2048**3 / min(ours("product_seconds", 2048) for _ in range(2))
        share = 6 * shape[0] ** 2 * (shape[3] - 1) * shape[4] / times[0] / rate
        error = abs(ours("answer", "ours", *shape)[0] / ours("in_float64", *shape) - 1)
        cells = [f"{1e3 * times[0]:.3g}", *(versus(seconds, times[0]) for seconds in times[1:])]
        rows.append([named(shape), *cells, f"{share:.0%} of {rate / 1e9:.0f}", f"{error:.0e}"])
        ratios.append(times[1:] / times[0])
    print(records.table([SHAPE_HEADER, *processes, "Share of GFLOP/s", "Error"], rows))
    print(f"\nGeometric means, without the long episode: {geometric_mean(ratios[:-1]).round(1)}\n")


def against_peers(ours, options):
    rivals = {
        "dynamax": (WITHOUT_ACTIONS, ["dynamax_gradient", "dynamax_e_step"]),
        "hmmlearn": ([*WITHOUT_ACTIONS, LONG], ["hmmlearn_e_step"]),
        "plain scan": (SHAPES, ["plain_scan"]),
    }
    for name, (own_shapes, methods) in rivals.items():
        rows, ratios = [], []
        for shape in own_shapes:
            mine, *theirs = race([(ours, m, shape) for m in ["ours", *methods]], options.turns)
            rows.append([named(shape), f"{1e3 * mine:.3g}", versus(min(theirs), mine)])
            ratios.append(min(theirs) / mine)
        print(records.table([SHAPE_HEADER, "Ours", name], rows))
        print(f"\nGeometric mean of the first three: {geometric_mean(ratios[:3]):.1f}×\n")


def actions(ours, options):
    for states, _, *rest in SHAPES[1:]:
        one, *more = race([(ours, "ours", (states, a, *rest)) for a in (1, 4, 16)], options.turns)
        print(f"{states} states, 4 and 16 actions against 1: {(more / one).round(2)}")


def growth(ours, options):
    sizes = [(50, 4096), (50, 40960), (500, 4096)]
    base, *more = race([(ours, "ours", (16, 4, 20, *size)) for size in sizes], options.turns)
    print(f"Ten times the episodes, and ten times the steps: {(more / base).round(1)}")


def ragged(ours, options):
    fits = [functools.partial(ours, "ragged_seconds", *n) for n in [(1000, 1), (1000, 0), (0, 1)]]
    both, *apart = in_turns(fits, options.turns + 1)
    print(f"A fit to short and long episodes: {both:.3f} s, {both / sum(apart):.2f}× the two apart")
    print(f"Reading and fitting a ragged log: {Process()('ragged_megabytes'):.0f} MB above idle")


def huge(_ours, _options):
    print("A fit to 100 million steps: {:.0f} s, peak {:.0f} MB".format(*Process()("huge_fit")))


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
    parser.add_argument("--baseline", type=Path, help="a checkout of another release")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}")
    print(f"Device: {records.machine()}. Times are in ms.\n")
    process = Process()
    for part in options.parts or PARTS:
        PARTS[part](process, options)
