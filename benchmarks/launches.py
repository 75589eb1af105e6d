"""Kernel launches and scratch memory on an NVIDIA H100, counted from a compile. Nothing is run.

    python benchmarks/launches.py [PROGRAM ...] [--target FILE]

It needs no card, only `ptxas` from the CUDA toolkit, JAX's CUDA plugin (`pip install ".[cuda]"`)
and XLA's description of the card, `h100_sxm.txtpb`. Without one of them it is skipped. Launches are
a lower bound, since a loop whose length depends on the data counts once, and a branch counts as its
cheapest side. Autotuning is off. `noisy-room` also needs `../shared/worlds.py`, which is not
shipped.
"""

import argparse
import functools
import importlib.util
import os
import re
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import records
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

import omle_jax as om

SHARED = Path(__file__).resolve().parents[2] / "shared"
TARGET, WORLDS = SHARED / "data" / "h100.txtpb", SHARED / "worlds.py"
COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)", re.MULTILINE)
# The instructions that start work on the device.
LAUNCH = re.compile(r" (fusion|custom-call|copy|copy-start|async-start|sort|dot|scatter|reduce)\(")


def launches(text):
    """Of a compiled program's text, whose last computation is its entry."""
    computations = dict(COMPUTATION.findall(text))

    def of_instruction(line):
        named = dict(re.findall(r"(body|condition|to_apply)=%([\w.-]+)", line))
        if " while(" in line:
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            body = of_computation(named["body"])
            return body * int(turns[1]) if turns else body + of_computation(named["condition"])
        if " conditional(" in line:
            mentioned = re.findall(r"%([\w.-]+)", line)
            return min(of_computation(name) for name in mentioned if name in computations)
        return of_computation(named["to_apply"]) if " call(" in line else bool(LAUNCH.search(line))

    @functools.cache
    def of_computation(name):
        return sum(map(of_instruction, computations[name].splitlines()))

    return of_computation(list(computations)[-1])


def gradient(states, actions, steps, episodes):
    shapes = (states,), (actions, states, states), (states, 8)
    model = om.POMDP(*(np.full(shape, 1 / shape[-1]) for shape in shapes))
    data = om.simulate(model, episodes=episodes, horizon=steps, key=jax.random.key(0))
    return jax.value_and_grad(lambda model, data: om.log_likelihood(model, data).sum()), model, data


def river_swim(runs, episodes):
    def value(seed):
        model, key = om.problems.river_swim(), jax.random.key(seed)
        return om.train(model, om.OMLE(states=6), episodes=episodes, key=key).value

    return jax.vmap(value), np.arange(runs, dtype=np.uint32)


def world(family, runs, episodes):
    drawn = runpy.run_path(str(WORLDS))["FAMILIES"][family](seed=0)
    task = {"horizon": drawn.horizon, "reward_values": np.unique(drawn.paid), "episodes": episodes}

    def learned(seed):
        trained = om.train(drawn.jax_env(), om.OMLE(), key=jax.random.key(seed), **task)
        return trained.returns, trained.policy

    return jax.vmap(learned), np.arange(runs, dtype=np.uint32)


PROGRAMS = {
    "series": ("Gradient, 1 series of 100,000 steps, 4 states", gradient, 4, 1, 100_000, 1),
    "two-series": ("Gradient, 2 series of 60,000 steps, 6 states", gradient, 6, 2, 60_000, 2),
    "few-states": ("Gradient, 4,096 episodes of 50 steps, 6 states", gradient, 6, 2, 50, 4096),
    "batch": ("Gradient, 4,096 episodes of 50 steps, 64 states", gradient, 64, 4, 50, 4096),
    "river-swim": ("1,024 mapped RiverSwim runs of 2,000 episodes", river_swim, 1024, 2000),
    "noisy-room": ("256 mapped noisy-room runs of 3,000 episodes", world, "noisy-room", 256, 3000),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("programs", nargs="*", help=f"of {list(PROGRAMS)}; left out, all of them")
    parser.add_argument("--target", type=Path, default=TARGET, help="XLA's description of the card")
    options, ptxas = parser.parse_args(), shutil.which("ptxas")
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"no program {unknown.pop()!r}")
    plugin = importlib.util.find_spec("jax_cuda13_plugin")
    needs = {"ptxas": ptxas, "JAX's CUDA plugin": plugin, options.target: options.target.exists()}
    if missing := [str(name) for name, found in needs.items() if not found]:
        return print(f"Skipped, for lack of {' and '.join(missing)}")

    toolkit = Path(ptxas).resolve().parent.parent
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={toolkit}"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # which loads the plugin
    card = topologies.get_topology_desc(
        platform="cuda", target_config=options.target.read_text(), topology="1x1x1"
    )
    rows, there = [], SingleDeviceSharding(card.devices[0])
    for name in options.programs or PROGRAMS:
        title, build, *sizes = PROGRAMS[name]
        if build is world and not WORLDS.exists():
            rows.append([title, f"Skipped, for lack of {WORLDS}", ""])
            continue
        function, *arguments = build(*sizes)
        shapes = jax.eval_shape(lambda *leaves: leaves, *arguments)
        shapes = jax.tree.map(lambda shape: shape.update(sharding=there), shapes)
        program = jax.jit(function).lower(*shapes).compile()
        scratch = program.memory_analysis().temp_size_in_bytes / 1e9
        rows.append([title, f"{launches(program.as_text()):,}", f"{scratch:.2f}"])
    print(f"Counts from a compile with JAX {jax.__version__}, not times on a card.\n")
    return print(records.table(["Program", "Launches", "Scratch memory, GB"], rows))


if __name__ == "__main__":
    main()
