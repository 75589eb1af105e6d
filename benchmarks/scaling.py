"""Episodes that OMLE needs against 1/α (Liu et al., Theorem 6) and against m (Theorem 9).

    python benchmarks/scaling.py

A run ends with the round in which an episode first opens the lock. Runs are appended to
OUT/scaling.jsonl and are not repeated; the figures go to OUT/alpha.png and OUT/window.png.
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import records
from learning import FIRST_SEED

import omle_jax as om

BUDGET = 2000
SWEEPS = {"alpha": [0.4, 0.2, 0.1, 0.05], "window": [2, 3, 4, 5]}
AXES = {"alpha": "1 / α (revealing lock, 6 of 4 actions)", "window": "m (m-step lock, 3 actions)"}


def episodes_needed(sweep, size, seed):
    problem_key, key = jax.random.split(jax.random.key(seed))
    if sweep == "alpha":
        lock = om.problems.revealing_lock(6, alpha=size, key=problem_key)
        learner = om.OMLE(states=2, alpha=0.8 * size, stationary=False)
    else:
        lock = om.problems.multistep_lock(size - 1, actions=3, key=problem_key)
        learner = om.OMLE(states=2, alpha=0.8, window=size, stationary=False)
    task = om.Task(
        observations=lock.spaces.observations, actions=lock.spaces.actions,
        horizon=lock.horizon, reward=lock.reward,
    )  # fmt: skip
    state, played = learner.init(task, key=key), 0
    while played < BUDGET:
        proposal, state = learner.propose(state)
        episodes = om.Episodes.join(
            [
                om.simulate(lock, policy, episodes=count, key=jax.random.fold_in(key, played + i))
                for i, (policy, count) in enumerate(
                    zip(proposal.policies, proposal.episodes, strict=True)
                )
            ]
        )
        played += len(episodes)
        if episodes.rewards.any():
            return played
        state = learner.observe(state, episodes)
    return BUDGET


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=records.RESULTS)
    options = parser.parse_args()
    raw = options.out / "scaling.jsonl"
    done = {(r["sweep"], r["size"], r["seed"]): r["episodes"] for r in records.read(raw)}
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    for sweep, sizes in SWEEPS.items():
        for size in sizes:
            for seed in seeds:
                if (sweep, size, seed) not in done:
                    needed = done[sweep, size, seed] = episodes_needed(sweep, size, seed)
                    records.append(
                        raw, {"sweep": sweep, "size": size, "seed": seed, "episodes": needed}
                    )
        needed = np.array([[done[sweep, size, seed] for seed in seeds] for size in sizes])
        x = 1 / np.array(sizes) if sweep == "alpha" else np.array(sizes)
        figure, ax = plt.subplots(figsize=(4.6, 3.4), layout="constrained")
        ax.plot(x, needed, ".", color="C0", alpha=0.35)
        ax.plot(x, np.median(needed, 1), "o-", label="OMLE (median)")
        if sweep == "window":
            ax.plot(x, 3.0 ** (x - 1), "k--", label="codes, A^(m-1)")
        ax.set(xlabel=AXES[sweep], ylabel="episodes until it first opens", yscale="log", xticks=x)
        ax.legend()
        figure.savefig(options.out / f"{sweep}.png", dpi=100)
        print(sweep, dict(zip(sizes, np.median(needed, 1).tolist(), strict=True)))


if __name__ == "__main__":
    main()
