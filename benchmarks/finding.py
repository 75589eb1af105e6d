"""Run `OMLE()`, told only the horizon, on generated worlds, mazes, public models and Gymnasium.

    python benchmarks/finding.py --models FOLDER --worlds FILE
    python benchmarks/finding.py --problems t-maze-10 --seeds 2

FOLDER holds the public .POMDP files, and FILE is a module of generated worlds. Each run is appended
to OUT/finding.jsonl when it ends, and runs found there are not repeated. The table goes to
OUT/finding.md. MiniGrid and POPGym come with `pip install ".[benchmarks]"`.
"""

import argparse
import functools
import importlib.util
import resource
import runpy
import time
import warnings
from pathlib import Path

import jax
import mazes
import numpy as np
import records
import tasks

import omle_jax as om
from omle_jax.model.core import as_learner_sees

FIRST_SEED = 8000  # the defaults were tuned on lower seeds
PUBLIC = {"tmaze5": 500, "light_maze": 500} | dict.fromkeys(
    ["cheese.95", "shuttle.95", "paint.95", "network", "4x3.95"], 300
)
MINIGRID = "MiniGrid-DoorKey-5x5-v0", "MiniGrid-MemoryS7-v0"
# Each task's horizon, and the mean return that counts as solved.
POPGYM = {
    "RepeatFirst": (51, 0.95), "RepeatPrevious": (51, 0.95), "HigherLower": (51, 0.47),
    "CountRecall": (51, 0.95), "MineSweeper": (14, 0.95), "Autoencode": (103, 0.95),
    "Battleship": (64, 0.95), "MultiarmedBandit": (200, 0.95), "Concentration": (104, 0.95),
}  # fmt: skip
AGAINST_PPO = "tmaze5", "heaven-and-hell", "MiniGrid-MemoryS7-v0"


class Scale:
    """An environment and its scores: 0 at the return `low`, and 1 at `high`.

    A model's are uniform play and the optimum. With `success`, a score is the share of episodes
    that pay anything.
    """

    def __init__(self, env, horizon=None, low=0, high=1, solved=0.95, success=False):
        self.env, self.horizon, self.exact = env, horizon or env.horizon, isinstance(env, om.POMDP)
        self.low, self.high, self.solved, self.success = low, high, solved, success
        if self.exact:
            self.low = float(om.evaluate(env, om.Policy.uniform(env.spaces, env.horizon)))
            self.high = om.plan(as_learner_sees(env), beliefs=256, seconds=None).value

    def of_returns(self, returns):
        if self.success:
            return float(np.mean(np.asarray(returns) > 0))
        return float((np.mean(returns) - self.low) / (self.high - self.low))

    def of_policy(self, policy, episodes):
        key = jax.random.key(0)
        data = om.simulate(self.env, policy, horizon=self.horizon, episodes=episodes, key=key)
        return self.of_returns(data.rewards.sum(1))


class WorldScale(Scale):
    """A generated world's. A policy's value is exact, from tables that the learner never sees."""

    def __init__(self, make, solved, seed):
        self.world = world = make(seed=seed)
        super().__init__(world.gymnasium(), world.horizon, world.uniform, world.best, solved)

    def of_policy(self, policy, episodes):
        world, paid = self.world, self.world.paid[None, None, :, None]
        model = om.POMDP(
            world.initial, world.transition, world.emission, horizon=world.horizon,
            hidden_reward=paid, terminal=np.flatnonzero(world.ended).tolist(),
        )  # fmt: skip
        return world.scaled(om.evaluate(model, policy))


def cases(folder=None, worlds=None):
    """By name: a function from a seed to a `Scale`, and the budget of episodes."""

    def fixed(make, *scale, **settings):
        once = functools.cache(
            lambda: Scale(make() if callable(make) else make, *scale, **settings)
        )
        return lambda seed: once()

    def own(task):
        return lambda seed: Scale(env := task(seed), env.horizon, env.low, env.high)

    found = {}
    if worlds:
        module = runpy.run_path(worlds)
        large = functools.partial(module["room"], size=12, colours=8, noise=0.1)
        for name, make in (module["FAMILIES"] | {"large-room": large}).items():
            episodes = {"hallway": 5000, "large-room": 20_000}.get(name, 3000)
            found[name] = (
                functools.partial(WorldScale, make, 0.9 if episodes > 3000 else 0.95),
                episodes,
            )
    found |= {
        "deep-sea": (own(tasks.DeepSea), 1000),
        "lights": (own(tasks.Lights), 1000),
        "weather": (own(tasks.Weather), 1000),
        "t-maze-10": (fixed(om.problems.t_maze), 2000),
        "heaven-and-hell": (fixed(om.problems.heaven_and_hell), 2000),
        "tiger": (fixed(om.problems.tiger), 300),
    }
    for name, episodes in PUBLIC.items() if folder else ():
        read = functools.partial(om.read_pomdp, folder / f"{name}.POMDP", horizon=10, discount=1)
        found[name] = fixed(read), episodes
    found |= {name: (fixed(build), 1000) for name, build in mazes.KEPT_BACK.items()}
    for name in MINIGRID if importlib.util.find_spec("minigrid") else ():
        found[name] = fixed(f"minigrid:{name}", 30, solved=0.9, success=True), 3000
    for name, (horizon, solved) in POPGYM.items() if importlib.util.find_spec("popgym") else ():
        found[f"{name}Easy"] = fixed(f"popgym:popgym-{name}Easy-v0", horizon, solved=solved), 2000
    taxi = max(name for name in importlib.import_module("gymnasium").registry if "Taxi-v" in name)
    return found | {"Taxi": (fixed(taxi, 200, solved=7), 2000)}


class Watched:
    """`OMLE()`, whose best so far is scored each time that the episodes have grown by half."""

    def __init__(self, scale):
        self.learner, self.scale, self.curve, self.seconds = om.OMLE(), scale, [], 0.0
        self.init, self.propose = self.learner.init, self.learner.propose
        self.recommend = self.learner.recommend

    def observe(self, state, episodes):
        state = self.learner.observe(state, episodes)
        if len(state.data) >= 20 * 1.5 ** len(self.curve):
            began = time.process_time()
            score = self.scale.of_policy(self.learner.preview(state).policy, 100)
            self.curve.append((len(state.data), score))
            self.seconds += time.process_time() - began
        return state


def episodes_to_solve(curve, solved):
    """The first checkpoint from which every one is solved; infinite if the last is not."""
    failed = max((episodes for episodes, score in curve if score < solved), default=0)
    return min((episodes for episodes, _ in curve if episodes > failed), default=np.inf)


def measure(name, scale, episodes, seed, seconds):
    watched = Watched(scale)
    learner = watched if name in AGAINST_PPO else watched.learner
    settings = {"horizon": scale.horizon, "episodes": episodes, "seconds": seconds}
    began, result = time.process_time(), {"problem": name, "seed": seed}
    try:
        run = om.learn(scale.env, learner, key=jax.random.key(seed), progress=False, **settings)
    except ValueError as error:
        run, result["refused"] = error.run, str(error)
    result["seconds"] = time.process_time() - began - watched.seconds
    score = scale.of_returns([run.value]) if scale.exact else scale.of_policy(run.policy, 300)
    regret = float(run.history["regret"][-1]) if scale.exact else None
    returns = [scale.high - regret / len(run.data)] if scale.exact else run.data.rewards.sum(1)
    return result | {
        "episodes": len(run.data), "score": score, "solved": score >= scale.solved,
        "learning": scale.of_returns(returns), "regret": regret,
        "states": run.model.states if run.model else 0, "status": run.status,
        "true_states": len(scale.world.initial) if hasattr(scale, "world") else None,
        "process_peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "threshold": scale.solved, "curve": watched.curve,
    }  # fmt: skip


def summary(results, order):
    rows = []
    for name in sorted({result["problem"] for result in results}, key=[*order, None].index):
        group = [result for result in results if result["problem"] == name]
        episodes, score, learning, states, seconds, regret = (
            [result[key] for result in group]
            for key in ("episodes", "score", "learning", "states", "seconds", "regret")
        )
        rows.append([
            name + " (refused)" * any("refused" in result for result in group),
            f"{np.median(episodes):,.0f}", f"{sum(r['solved'] for r in group)} of {len(group)}",
            f"{np.median(score):.2f}", f"{min(score):.2f}", f"{np.mean(learning):.2f}",
            "" if None in regret else f"{np.median(regret):,.0f}",
            f"{np.median(states):.0f}", f"{np.median(seconds):.0f}", f"{max(seconds):.0f}",
        ])  # fmt: skip
    header = "Problem, Episodes, Solved, Score, Least, While learning, Regret, States, CPU s, Most"
    return records.table(header.split(", "), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=Path, help="folder of public .POMDP files")
    parser.add_argument("--worlds", help="module of generated worlds")
    parser.add_argument("--problems", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, default=5, help="0 only rewrites the table")
    parser.add_argument("--episodes", type=int, help="in place of each problem's budget")
    parser.add_argument("--seconds", type=float, help="a budget of time for each run, as well")
    parser.add_argument("--out", type=Path, default=records.RESULTS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="gymnasium")
    known, path = cases(options.models, options.worlds), options.out / "finding.jsonl"
    if unknown := set(options.problems or ()) - set(known):
        parser.error(f"no problem {min(unknown)}; with these options there are {', '.join(known)}")
    done = {(result["problem"], result["seed"]) for result in records.read(path)}
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        for name in options.problems or known:
            if (name, seed) not in done:
                scale, episodes = known[name][0](seed), options.episodes or known[name][1]
                records.append(path, measure(name, scale, episodes, seed, options.seconds))
    results = records.read(path)
    print(table := summary(results, [*known, *(result["problem"] for result in results)]))
    (options.out / "finding.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
