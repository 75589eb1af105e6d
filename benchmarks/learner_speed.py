"""Time the learner against another checkout of the package, in turns.

    python benchmarks/learner_speed.py --baseline CHECKOUT --models FOLDER

Each timing has its own process, with nothing cached. The baseline need not have `train`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import records

LOCK = """
import time, jax, omle_jax as om
lock, learner = om.problems.revealing_lock(7), om.OMLE(states=2, alpha=0.25, stationary=False)
keys = jax.random.split(jax.random.key(0), 16)
if hasattr(om, "train"):
    runs = jax.vmap(lambda key: om.train(lock, learner, episodes=600, key=key).value)
    run, count = jax.jit(runs).lower(keys).compile(), 16
else:
    om.learn(lock, learner, episodes=5, key=keys[0])
    run, count = lambda keys: [om.learn(lock, learner, episodes=600, key=k) for k in keys[:2]], 2
began = time.perf_counter()
jax.block_until_ready(run(keys))
print((time.perf_counter() - began) / count)
"""
PUBLIC = """
import sys, time, jax, omle_jax as om
from omle_jax.cli.choices import model_class
model = om.read_pomdp(sys.argv[1], horizon=10, discount=1)
began = time.perf_counter()
om.learn(model, om.OMLE(**model_class(model)), episodes=300, key=jax.random.key(0))
print(time.perf_counter() - began)
"""


def seconds(checkout, arguments):
    """What the program prints, if that is a number, and else its whole time."""
    with tempfile.TemporaryDirectory() as empty:
        env = os.environ | {"XDG_CACHE_HOME": empty}
        env |= {"PYTHONPATH": str(checkout.resolve())} if checkout else {}
        began = time.perf_counter()
        said = subprocess.check_output([sys.executable, *arguments], env=env, cwd=empty)
        return float(said) if arguments[0] == "-c" else time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--models", type=Path, help="folder of public .POMDP files")
    options = parser.parse_args()
    checks = {
        "omle learn tiger": ["-m", "omle_jax", "learn", "tiger", "--quiet"],
        "a seed of the lock of 7, compiled": ["-c", LOCK],
    }
    for name in ("cheese.95", "shuttle.95") if options.models else ():
        checks[name] = ["-c", PUBLIC, str(options.models.resolve() / f"{name}.POMDP")]
    print(records.table(["Check", "Seconds", "Baseline", "Ratio"], []))
    for name, arguments in checks.items():
        ours, theirs = (seconds(checkout, arguments) for checkout in (None, options.baseline))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
