"""Take each of OMLE's rules out in turn, on problems that are not the learning benchmark's.

    python benchmarks/ablation.py

Runs are appended to OUT/ablation.jsonl and are not repeated. It prints the table.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import records
from suite import Case

import omle_jax as om
from omle_jax.base.arrays import replaced
from omle_jax.cli.choices import model_class
from omle_jax.learners.round import Rules

FIRST_SEED = 100
ALL = "lock", "tiger", "river"
RADIUS = np.array(Rules().radius)
# Each change, and the problems on which it can have an effect.
CHANGES = {
    "nothing": ({}, [*ALL, "long lock", "peek"]),
    "β's ln n": ({"radius": RADIUS * [1, 0, 1, 1]}, ["tiger", "river"]),
    "β's steps": ({"radius": RADIUS * [1, 1, 1, 0]}, ["lock", "long lock"]),
    "β's emission rows": ({"radius": RADIUS * [1, 1, 0, 1]}, ["tiger", "peek"]),
    "ties": ({"ties": 0}, [*ALL, "long lock"]),
    "the hedge": ({"hedge": 0}, ALL),
    "the hedge's fall": ({"slack": np.inf}, ["tiger", "river"]),
    "the smoothed fit": ({"smoothing": 0}, ALL),
    "the pseudo-counts": ({"prior": 0}, ["tiger", "river"]),
    "borrowed counts": ({"sharing": 0}, [*ALL[:2], "long lock"]),
    "short rounds": ({"shortest": 1}, ALL),
    "the factored start": ({"odds": 0}, ["tiger"]),
    "the odds that free an action": ({"odds": np.inf}, ["tiger", "peek"]),
    "freeing all at 50 steps": ({"min_count": np.inf}, ["peek"]),
}


class Varied(om.OMLE):
    """OMLE with its rules as arrays, so that one compilation serves every change."""

    rules: Rules = eqx.field(default=Rules(), kw_only=True)


def river(key):
    left, right = np.eye(5)[[0, 0, 1, 2, 3]], np.diag([0.55] * 5) + 0.35 * np.eye(5, k=1)
    right += 0.1 * np.eye(5, k=-1)
    right[0, 1] = right[4, 3] = 0.45
    emission = np.eye(5)
    emission[1:4, 1:4] = [[0.7, 0.3, 0], [0.15, 0.7, 0.15], [0, 0.3, 0.7]]
    return om.POMDP(np.eye(5)[0], [left, right], emission, {0: 0.01, 4: 1}, horizon=28)


def tiger(key):
    paid = np.float32([[-1, -1], [-80, 12], [12, -80]])[:, :, None, None]
    return replaced(om.problems.tiger(8, accuracy=0.88), hidden_reward=paid)


def peek(key):
    """No product: a peek shows the state that it leaves, and its reward tells whether it stayed."""
    emission = np.zeros((3, 2, 2, 2, 3))
    for left, reached in np.ndindex(2, 2):
        emission[0, left, reached, left, int(left == reached)] = 1
        emission[[1, 2], left, reached, 0, [2 * (left == 0), 2 * (left == 1)]] = 1
    return om.POMDP(
        [0.5, 0.5], np.full((3, 2, 2), 0.5), emission.reshape(3, 2, 2, 6),
        emission_given="move", reward_values=[-1, 0, 1], horizon=4,
    )  # fmt: skip


PROBLEMS = {
    "lock": Case(
        lambda key: om.problems.revealing_lock(6, alpha=0.35, key=key), 200, {"alpha": 0.28}
    ),
    "long lock": Case(
        lambda key: om.problems.revealing_lock(11, actions=3, key=key), 220, {"alpha": 0.25}
    ),
    "tiger": Case(tiger, 250),
    "river": Case(river, 150),
    "peek": Case(peek, 2000),
}


@functools.cache
def optimum(problem):
    """It is the same for every key."""
    model = PROBLEMS[problem].build(jax.random.key(0))
    return om.plan(model, beliefs=128, seconds=None, progress=False).value


def regret(problem, change, seed):
    case = PROBLEMS[problem]
    problem_key, key = jax.random.split(jax.random.key(seed))
    model, change = case.build(problem_key), dict(change)
    hedge = np.asarray(change.pop("hedge", om.OMLE().hedge), np.float32)
    rules = Rules(*(np.asarray(value, np.float32) for value in Rules(**change)))
    learner = Varied(**model_class(model, **case.facts), hedge=hedge, rules=rules)
    out = om.train(model, learner, episodes=case.episodes, key=key)
    return float((optimum(problem) - out.metrics["value"]).sum())


@dataclasses.dataclass
class Told:
    """A learner that is told whether episodes can end, whatever the truth."""

    learner: om.OMLE
    ends: bool

    def init(self, task, *, key):
        spaces = dataclasses.replace(task.spaces, ends=self.ends)
        return self.learner.init(replaced(task, spaces=spaces), key=key)

    def __getattr__(self, name):
        return getattr(self.learner, name)


def corridor_regret(ends, seed):
    """Every step costs 1, and the episode ends after four right actions in a row."""
    code = np.random.default_rng(seed).integers(3, size=4)
    moves = np.tile(np.eye(5)[0], (3, 5, 1))
    moves[code, np.arange(4)] = np.eye(5)[1:]
    model = om.POMDP(np.eye(5)[0], moves, np.eye(5), -np.ones(5), horizon=8, terminal=[4])
    learner = Told(om.OMLE(states=5), ends)
    run = om.learn(model, learner, episodes=100, key=jax.random.key(seed), progress=False)
    return run.history[-1]["regret"]


def summary(regrets):
    """The geometric mean, with its standard error."""
    logs = np.log(np.maximum(regrets, 1))
    return f"{np.exp(logs.mean()):,.0f} ± {logs.std(ddof=1) / len(logs) ** 0.5:.0%}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--out", type=Path, default=records.RESULTS)
    options = parser.parse_args()
    raw, seeds = options.out / "ablation.jsonl", range(FIRST_SEED, FIRST_SEED + options.seeds)
    done = {(r["problem"], r["without"]): r["regret"] for r in records.read(raw)}

    def cell(problem, without, measure, *arguments):
        if (problem, without) not in done:
            found = done[problem, without] = [round(measure(*arguments, s), 1) for s in seeds]
            records.append(raw, {"problem": problem, "without": without, "regret": found})
        return summary(done[problem, without])

    rows = [
        [name, *(cell(p, name, regret, p, change) if p in on else "" for p in PROBLEMS)]
        for name, (change, on) in CHANGES.items()
    ]
    print(records.table(["Without", *PROBLEMS], rows))
    for name, ends in ("nothing", True), ("the assumed ending", False):
        print(f"corridor, without {name}: {cell('corridor', name, corridor_regret, ends)}")


if __name__ == "__main__":
    main()
