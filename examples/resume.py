"""One long run: RiverSwim on every device of one or several hosts, with resuming.

One host, on its GPUs if JAX has them (`pip install "omle-jax[cuda]"`):

    python examples/resume.py --out runs/river

Several hosts, the same command on each with its own `--process`:

    python examples/resume.py --out runs/river --coordinator HOST:1234 --processes 2 --process 0

Under Slurm or on a TPU pod, `--distributed` lets JAX find those three for itself. After a kill, run
the same command again. `--own-loop` takes the learner's steps in this script instead of in `learn`.
"""

import argparse
import json
from pathlib import Path

import jax

import omle_jax as om


def with_learn(env, learner, episodes, key, mesh, out):
    """`learn` keeps the checkpoint and metrics.jsonl, and goes on from them if they exist."""
    run = om.learn(
        env, learner, episodes=episodes, key=key, mesh=mesh, callback=log, out=out, resume=True
    )
    return run.policy


def with_own_loop(env, learner, episodes, key, mesh, out):
    """The four steps by hand. Each round's episodes are saved, and a rerun replays them."""
    task = om.Task(
        observations=env.spaces.observations,
        actions=env.spaces.actions,
        horizon=env.horizon,
        reward=env.reward,
        episodes=episodes,
        mesh=mesh,
    )
    # All processes give the learner the same key, and each plays with a key of its own.
    learner_key, play_key = jax.random.split(key)
    play_key = jax.random.fold_in(play_key, jax.process_index())
    state, played = learner.init(task, key=learner_key), 0
    while played < episodes:
        proposal, state = learner.propose(state)
        file = out / f"episodes-{jax.process_index()}-{played:07}.omle"
        if not file.exists():
            om.save(
                play(env, proposal, episodes - played, jax.random.fold_in(play_key, played)), file
            )
        data = om.load(file)
        state, played = learner.observe(state, data), played + len(data)
        log({"episodes": played, "return": data.rewards.sum(1).mean(), **proposal.metrics})
    return learner.recommend(state).policy


def play(env, proposal, most, key):
    """A proposal's episodes, in its order, and no more than `most`."""
    parts = []
    for policy, count in zip(proposal.policies, proposal.episodes, strict=True):
        if count := min(count, most - sum(map(len, parts))):
            part_key = jax.random.fold_in(key, len(parts))
            parts.append(om.simulate(env, policy, episodes=count, key=part_key))
    return om.Episodes.join(parts)


def log(metrics):
    """Stands where a TensorBoard or Weights & Biases writer would."""
    if jax.process_index() == 0:
        print(json.dumps(metrics, default=float), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--episodes", type=int, default=200, help="for each process")
    parser.add_argument("--horizon", type=int, default=39)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--own-loop", action="store_true")
    parser.add_argument("--distributed", action="store_true")
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    args = parser.parse_args()

    # This must come before anything that touches a device.
    if args.distributed or args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process)
    # Each process plays and holds its own episodes; the learner fits all of them together.
    mesh = jax.make_mesh((jax.device_count(),), ("episodes",))

    env = om.problems.river_swim(horizon=args.horizon)
    learner = om.OMLE(states=6, alpha=0.15)
    train = with_own_loop if args.own_loop else with_learn
    policy = train(env, learner, args.episodes, jax.random.key(args.seed), mesh, args.out)

    log({"value": om.evaluate(env, policy), "devices": jax.device_count()})
    if jax.process_index() == 0:
        om.save(policy, args.out / "policy.omle")


if __name__ == "__main__":
    main()
