"""Run every applicable learner on every problem, and report regret.

    python benchmarks/learning.py --models FOLDER   # FOLDER holds the public .POMDP files
    python benchmarks/learning.py --quick

Each run is appended to OUT/learning.jsonl when it ends, and runs found there are not repeated, so
the same command resumes. The table goes to OUT/learning.md and the curves to OUT/regret.png.
"""

import argparse
import dataclasses
import itertools
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import records
import suite

import omle_jax as om
from omle_jax.learners.oom_ucb import squared_residuals
from omle_jax.learners.protocol import History
from omle_jax.model.core import as_learner_sees

FIRST_SEED = 2000  # the defaults were tuned on seeds below 200
PLANS = {}


class Watched:
    """OOM-UCB, with the true model's largest residual added to each round's metrics."""

    def __init__(self, learner, model):
        self.learner, self.model = learner, model
        self.init, self.observe, self.recommend = learner.init, learner.observe, learner.recommend

    def propose(self, state):
        residual = jax.jit(squared_residuals)(self.model, self.learner.evidence(state)).max() ** 0.5
        proposal, state = self.learner.propose(state)
        return dataclasses.replace(proposal, metrics={**proposal.metrics, "truth": residual}), state


def trained(model, learner, episodes, key):
    """The episodes, the last policy's value, and columns with an entry for each episode."""
    out = jax.device_get(om.train(model, learner, episodes=episodes, key=key))
    return out.data, float(out.value), out.metrics


def learned(model, learner, episodes, key):
    """The same, for a learner that `train` does not serve."""
    run = om.learn(model, learner, episodes=episodes, key=key, progress=False)
    sizes = np.diff(run.history["episodes"], prepend=0)
    return run.data, run.value, {n: run.history[n].repeat(sizes) for n in run.history.columns}


def optimum(model):
    """The best plan of an agent that sees its rewards. Seeds often share a problem."""
    name = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model))
    if name not in PLANS:
        PLANS[name] = om.plan(as_learner_sees(model), beliefs=256, seconds=None, progress=False)
    return PLANS[name]


def measure(case, learner, seed):
    problem_key, key = jax.random.split(jax.random.key(seed))
    model = case.build(problem_key)
    player = case.learner(learner, model)
    player = Watched(player, model) if learner == "oom-ucb" else player
    began = time.process_time()
    play = trained if learner in suite.TRAINED else learned
    data, value, columns = play(model, player, case.episodes, key)
    seconds = time.process_time() - began
    best = optimum(model)
    regret = np.cumsum(np.maximum(best.value - columns["value"], 0), dtype=float)
    slack = 0 if best.converged else case.episodes * (best.upper_bound - best.value)
    kept = np.unique(np.linspace(0, case.episodes - 1, 20).astype(int))
    firsts = np.flatnonzero(np.diff(columns["round"])) + 1  # of the rounds after the first
    record = {
        "episodes": (kept + 1).tolist(),
        "regret": regret[kept].round(1).tolist(),
        "regret_high": round(regret[-1] + slack, 1),
        "optimum": round(best.value, 5),
        "value": round(value, 5),
        "uniform": round(
            float(om.evaluate(model, om.Policy.uniform(model.spaces, model.horizon))), 5
        ),
        "seconds": round(seconds, 2),
    }
    if "optimistic_value" in columns:
        values = columns["optimistic_value"][firsts]
        record["optimism"] = float(np.mean(values[~np.isnan(values)] >= best.value - case.slack))
    if learner == "omle":
        truth = np.cumsum(np.asarray(om.log_likelihood(as_learner_sees(model), data), float))
        gaps = columns["log_likelihood"][firsts] - truth[firsts - 1]
        record["truth_in_set"] = float(np.mean(gaps <= columns["beta"][firsts]))
    if learner == "oom-ucb":
        record["truth_in_set"] = float((columns["truth"] <= 1).all())
    return record


def summary(results):
    rows = []
    for (problem, learner), group in results.items():

        def column(name, group=group):
            return np.array([record[name] for record in group if name in record])

        shortfall = np.maximum(column("optimum") - column("value"), 0)
        regret, high = (
            np.median([record["regret"][-1] for record in group]),
            np.median(column("regret_high")),
        )
        rates = [
            f"{column(n).mean():.0%}" if len(column(n)) else ""
            for n in ("optimism", "truth_in_set")
        ]
        rows.append(
            [
                problem,
                learner,
                len(group),
                f"{regret:,.0f}" + (f" to {high:,.0f}" if high > 1.01 * regret + 1 else ""),
                f"{np.median(shortfall):.2f}",
                int((shortfall <= 0.05 * (column("optimum") - column("uniform"))).sum()),
                *rates,
                f"{np.median(column('seconds')):.1f}",
            ]
        )
    header = "Problem|Learner|Seeds|Regret|Shortfall|Solved|Optimism|Truth in set|CPU seconds"
    return records.table(header.split("|"), rows)


def draw(ax, problem, results):
    histories = {
        learner: [
            History(
                {"episodes": n, "regret": r, "regret_high": r}
                for n, r in zip(record["episodes"], record["regret"], strict=True)
            )
            for record in group
        ]
        for (name, learner), group in results.items()
        if name == problem
    }
    om.plots.regret(histories, ax=ax).set(title=problem, ylabel="regret")


def curves(results, out):
    """Every problem in one figure, and the first alone."""
    problems = list(dict.fromkeys(problem for problem, _ in results))
    columns = min(4, len(problems))
    lines = -(-len(problems) // columns)
    figure, axes = plt.subplots(
        lines, columns, figsize=(4.5 * columns, 3.4 * lines), layout="constrained"
    )
    for ax, problem in itertools.zip_longest(np.ravel(axes), problems):
        if problem is None:
            ax.set_visible(False)
        else:
            draw(ax, problem, results)
    figure.savefig(out / "regret.png", dpi=80)
    figure, ax = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    draw(ax, problems[0], results)
    figure.savefig(out / f"{problems[0]}.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", type=Path, help="folder of public .POMDP files")
    parser.add_argument("--problems", nargs="+", help="only these")
    parser.add_argument("--learners", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, default=10, help="0 only redraws the report")
    parser.add_argument("--quick", action="store_true", help="two seeds of one small problem")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    cases = suite.quick_cases() if options.quick else suite.cases(options.models)
    if unknown := set(options.problems or ()) - set(cases):
        parser.error(f"no problem {unknown.pop()!r}; there are {', '.join(cases)}")
    out = options.out or records.RESULTS / ("quick" if options.quick else "")
    raw = out / "learning.jsonl"

    done = {(r["problem"], r["learner"], r["seed"]) for r in records.read(raw)}
    seeds = range(FIRST_SEED, FIRST_SEED + (2 if options.quick else options.seeds))
    for problem in options.problems or cases:
        for learner, seed in itertools.product(cases[problem].learners, seeds):
            if (problem, learner, seed) not in done and learner in (options.learners or [learner]):
                record = measure(cases[problem], learner, seed)
                records.append(
                    raw, {"problem": problem, "learner": learner, "seed": seed, **record}
                )
                print(f"{problem} {learner} {seed}: regret {record['regret'][-1]:,.0f}", flush=True)
        jax.clear_caches()

    order = {
        name: place
        for place, name in enumerate([*cases, *suite.PUBLIC, *suite.LIKELIHOOD_LEARNERS])
    }
    results = {}
    for record in sorted(
        records.read(raw), key=lambda r: [order.get(r[k], 99) for k in ("problem", "learner")]
    ):
        results.setdefault((record["problem"], record["learner"]), []).append(record)
    if results:
        (out / "learning.md").write_text(summary(results) + "\n")
        curves(results, out)
        print(summary(results))


if __name__ == "__main__":
    main()
