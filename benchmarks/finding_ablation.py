"""Take each rule out of the learner that finds its states, on problems that it was tuned on.

    python benchmarks/finding_ablation.py

Runs are appended to OUT/finding_ablation.jsonl and are not repeated. The table goes to
OUT/finding_ablation.md.
"""

import argparse
from pathlib import Path

import ablation
import equinox as eqx
import jax
import mazes
import numpy as np
import records

import omle_jax as om
from omle_jax.memory.rules import Rules

EPISODES = 200
PROBLEMS = {
    "three-exits": mazes.TUNING["three-exits"],
    "aliased": mazes.TUNING["aliased"],
    "tiger": lambda: ablation.tiger(None),
}
# The value that turns each rule off, and a problem on which it can have an effect.
EXITS, ALIASED, TIGER = ([name] for name in PROBLEMS)
CHANGES = {
    "nothing": (None, list(PROBLEMS)),
    "matters": (0, EXITS), "size_cost": (0, EXITS), "effect": (0, EXITS), "novelty": (0, EXITS),
    "cues": (0, EXITS), "trials": (0, EXITS), "far": (1, EXITS),
    "skip": (0, EXITS), "again": (0, EXITS), "proof": (0, EXITS),
    "explains": (-1e9, EXITS), "mix": (0, EXITS), "untried": (0, EXITS), "margin": (0, EXITS),
    "credit": (1e3, TIGER), "veto": (1e9, TIGER), "warmth": (1e-6, TIGER),
    "caution": (0, TIGER), "errors": (0, TIGER), "occam": (1, TIGER),
    "sharing": (1, ALIASED), "momentum": (0, ALIASED), "starts": (0, ALIASED),
    "variations": (0, ALIASED), "impatience": (1e-3, ALIASED), "doubt": (1e9, ALIASED),
    "haste": (0, ALIASED), "persistence": (0, ALIASED), "stray": (0, ALIASED),
    "tenure": (0, EXITS), "reach": (1, EXITS), "spare": (0, ALIASED),
    "clock": (1e9, TIGER),
}  # fmt: skip


class Varied(om.OMLE):
    """OMLE with its rules as arrays, so that one compilation serves every change."""

    memory_rules: Rules = eqx.field(default=Rules(), kw_only=True)


def regret(problem, rule, value, seed):
    rules = Rules() if value is None else Rules(**{rule: value})
    learner = Varied(memory_rules=jax.device_put(jax.tree.map(np.float32, rules)))
    key = jax.random.key(seed)
    run = om.learn(PROBLEMS[problem](), learner, episodes=EPISODES, key=key, progress=False)
    return round(run.history[-1]["regret"], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=records.RESULTS)
    options = parser.parse_args()
    raw, rows = options.out / "finding_ablation.jsonl", []
    done = {(r["problem"], r["without"]): r["regret"] for r in records.read(raw)}
    for rule, (value, problems) in CHANGES.items():
        rows.append([f"`{rule}`" if value is not None else rule])
        for problem in PROBLEMS:
            if problem in problems and (problem, rule) not in done:
                seeds = range(ablation.FIRST_SEED, ablation.FIRST_SEED + options.seeds)
                found = done[problem, rule] = [regret(problem, rule, value, s) for s in seeds]
                records.append(raw, {"problem": problem, "without": rule, "regret": found})
            rows[-1].append(ablation.summary(done[problem, rule]) if problem in problems else "")
    print(table := records.table(["Without", *PROBLEMS], rows))
    (options.out / "finding_ablation.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
