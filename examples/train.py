"""A training script: many seeds of RiverSwim as one program, spread over every device.

    python examples/train.py --out runs/river --seeds 64

It uses the GPUs if JAX has them (`pip install ".[cuda]"`). For one long run with checkpoints, or on
several hosts, see resume.py.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

import omle_jax as om


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=8, help="for each device")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--horizon", type=int, default=39)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    env, learner = om.problems.river_swim(horizon=args.horizon), om.OMLE(states=6, alpha=0.15)
    runs = jax.vmap(lambda key: om.train(env, learner, episodes=args.episodes, key=key))

    # Each device takes its share of the keys, and no device waits for another.
    mesh = jax.make_mesh((jax.device_count(),), ("seeds",))
    keys = jax.random.split(jax.random.key(args.seed), args.seeds * mesh.size)
    out = jax.device_get(runs(jax.device_put(keys, jax.NamedSharding(mesh, jax.P("seeds")))))

    best = int(np.argmax(out.value))
    om.save(jax.tree.map(lambda leaf: leaf[best], out.policy), args.out / "policy.omle")
    om.plots.returns(out).figure.savefig(args.out / "returns.png")
    print(json.dumps({"values": out.value.tolist(), "devices": mesh.size}))


if __name__ == "__main__":
    main()
