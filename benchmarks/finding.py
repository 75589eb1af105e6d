"""Run `OMLE()`, told only the horizon, on mazes, noisy problems and MiniGrid.

    python benchmarks/finding.py --models FOLDER   # FOLDER holds the public .POMDP files
    python benchmarks/finding.py --problems t-maze-10 --seeds 2

Each run is appended to OUT/finding.jsonl when it ends, and runs found there are not repeated. The
table goes to OUT/finding.md. The MiniGrid tasks need `pip install minigrid`.
"""

import argparse
import functools
import importlib.util
import time
from pathlib import Path

import jax
import mazes
import numpy as np
import records

import omle_jax as om
from omle_jax.model.core import as_learner_sees

FIRST_SEED = 3000  # the defaults were tuned on seeds below 200
PUBLIC = {"tmaze5": 500, "light_maze": 500} | dict.fromkeys(
    ["cheese.95", "shuttle.95", "paint.95", "network", "4x3.95"], 300
)
MINIGRID = "MiniGrid-DoorKey-5x5-v0", "MiniGrid-MemoryS7-v0"
MINIGRID_HORIZON = 30
AGAINST_PPO = "tmaze5", "heaven-and-hell", "MiniGrid-MemoryS7-v0"


def cases(folder=None):
    """By name: a function that makes the environment, and the budget of episodes."""
    found = {
        "t-maze-10": (om.problems.t_maze, 2000),
        "heaven-and-hell": (om.problems.heaven_and_hell, 2000),
        "tiger": (om.problems.tiger, 300),
    }
    for name, episodes in PUBLIC.items() if folder else ():
        path = folder / f"{name}.POMDP"
        found[name] = functools.partial(om.read_pomdp, path, horizon=10, discount=1), episodes
    for name in MINIGRID if importlib.util.find_spec("minigrid") else ():
        found[name] = functools.partial(str, f"minigrid:{name}"), 3000
    return found | {name: (build, 1000) for name, build in (mazes.TUNING | mazes.KEPT_BACK).items()}


class Scale:
    """A policy's score: 0 for uniform play and 1 for the optimum, or MiniGrid's success rate."""

    def __init__(self, env):
        self.env, self.exact = env, isinstance(env, om.POMDP)
        self.horizon = env.horizon if self.exact else MINIGRID_HORIZON
        self.solved = 0.95 if self.exact else 0.9
        if self.exact:
            self.low = float(om.evaluate(env, om.Policy.uniform(env.spaces, env.horizon)))
            self.high = om.plan(as_learner_sees(env), beliefs=256, seconds=None).value

    def of_returns(self, returns):
        if not self.exact:
            return float(np.mean(np.asarray(returns) > 0))
        return float((np.mean(returns) - self.low) / (self.high - self.low))

    def of_policy(self, policy, episodes):
        key = jax.random.key(0)
        data = om.simulate(self.env, policy, horizon=self.horizon, episodes=episodes, key=key)
        return self.of_returns(data.rewards.sum(1))


class Watched:
    """`OMLE()`, whose recommendation is scored each time that the episodes have grown by half."""

    def __init__(self, scale):
        self.learner, self.scale, self.curve, self.seconds = om.OMLE(), scale, [], 0.0
        self.init, self.propose = self.learner.init, self.learner.propose
        self.recommend = self.learner.recommend

    def observe(self, state, episodes):
        state = self.learner.observe(state, episodes)
        if len(state.data) >= 20 * 1.5 ** len(self.curve):
            began = time.process_time()
            score = self.scale.of_policy(self.recommend(state).policy, 100)
            self.curve.append((len(state.data), score))
            self.seconds += time.process_time() - began
        return state


def episodes_to_solve(curve, solved):
    """The first checkpoint from which every one is solved; infinite if the last is not."""
    failed = max((episodes for episodes, score in curve if score < solved), default=0)
    return min((episodes for episodes, _ in curve if episodes > failed), default=np.inf)


def measure(name, scale, episodes, seed):
    watched = Watched(scale)
    learner = watched if name in AGAINST_PPO else watched.learner
    key, began = jax.random.key(seed), time.process_time()
    run = om.learn(
        scale.env, learner, horizon=scale.horizon, episodes=episodes, key=key, progress=False
    )
    seconds = time.process_time() - began - watched.seconds
    score = scale.of_returns([run.value]) if scale.exact else scale.of_policy(run.policy, 300)
    return {
        "problem": name, "seed": seed, "episodes": episodes, "score": score,
        "solved": score >= scale.solved, "states": run.model.states, "seconds": seconds,
        "regret": float(run.history["regret"][-1]) if scale.exact else None,
        "late_score": scale.of_returns(run.data.rewards[-episodes // 10 :].sum(1)),
        "threshold": scale.solved, "curve": watched.curve,
    }  # fmt: skip


def summary(results):
    rows = []
    for name in dict.fromkeys(result["problem"] for result in results):
        group = [result for result in results if result["problem"] == name]
        score, states, seconds, regret = (
            [result[key] for result in group] for key in ("score", "states", "seconds", "regret")
        )
        rows.append([
            name, f"{group[0]['episodes']:,}", f"{sum(r['solved'] for r in group)} of {len(group)}",
            f"{min(score):.2f}", "" if None in regret else f"{np.median(regret):,.0f}",
            f"{np.median(states):.0f}", f"{np.median(seconds):.0f}", f"{max(seconds):.0f}",
        ])  # fmt: skip
    header = "Problem", "Episodes", "Solved", "Least score", "Regret", "States", "CPU s", "Most"
    return records.table(header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=Path, help="folder of public .POMDP files")
    parser.add_argument("--problems", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, default=10, help="0 only rewrites the table")
    parser.add_argument("--episodes", type=int, help="in place of each problem's budget")
    parser.add_argument("--out", type=Path, default=records.RESULTS)
    options = parser.parse_args()
    known, path = cases(options.models), options.out / "finding.jsonl"
    if unknown := set(options.problems or ()) - set(known):
        parser.error(f"no problem {min(unknown)}; with these options there are {', '.join(known)}")
    done = {(result["problem"], result["seed"]) for result in records.read(path)}
    scale = functools.cache(lambda name: Scale(known[name][0]()))
    for name in options.problems or known:
        for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
            if (name, seed) not in done:
                episodes = options.episodes or known[name][1]
                records.append(path, measure(name, scale(name), episodes, seed))
    print(table := summary(records.read(path)))
    (options.out / "finding.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
