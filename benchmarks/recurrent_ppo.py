"""Compare the episodes that recurrent PPO and `OMLE()` need to solve a task.

    pip install sb3-contrib minigrid
    python benchmarks/finding.py --models FOLDER
    python benchmarks/recurrent_ppo.py --models FOLDER

On each task PPO runs once with each of SETTINGS, and the best goes on to further seeds. Its
deterministic policy is scored as OMLE's recommendation is. Runs go to OUT/ppo.jsonl and are not
repeated, the table to OUT/ppo.md and the curves to OUT/ppo.png.
"""

import argparse
import time
from pathlib import Path

import finding
import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import records

import omle_jax as om

TUNED = "learning_rate", "ent_coef", "n_steps", "batch_size", "n_epochs"
SETTINGS = {
    "fast": (3e-3, 0.01, 32, 256, 4),
    "curious": (3e-3, 0.05, 32, 256, 4),
    "steady": (1e-3, 0.02, 64, 256, 4),
    "bold": (1e-2, 0.02, 32, 256, 4),
    "thorough": (1e-3, 0.02, 32, 256, 10),
}
BUDGETS = dict(zip(finding.AGAINST_PPO, (20_000, 5_000, 10_000), strict=True))
COPIES, FIRST_SEED = 8, 3000


def environment(scale):
    """The task in Gymnasium. MiniGrid's view is one-hot, which suits a network."""
    if scale.exact:
        return om.problems.to_gymnasium(scale.env)
    from minigrid.wrappers import ImgObsWrapper, OneHotPartialObsWrapper

    env = gymnasium.make(scale.env, max_episode_steps=scale.horizon)
    return gymnasium.wrappers.FlattenObservation(ImgObsWrapper(OneHotPartialObsWrapper(env)))


def measure(name, scale, setting, episodes, seed):
    """Train until two checkpoints in a row are solved, or the episodes are spent."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    env, test = (make_vec_env(lambda: environment(scale), COPIES, seed=s) for s in (seed, 0))
    model = RecurrentPPO(
        "MlpLstmPolicy", env, seed=seed, device="cpu",
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64]},
        **dict(zip(TUNED, SETTINGS[setting], strict=True)),
    )  # fmt: skip
    curve, began = [], time.process_time()

    def played():
        return sum(map(len, env.env_method("get_episode_rewards")))

    while played() < episodes and sum(score >= scale.solved for _, score in curve[-2:]) < 2:
        checkpoint = min(max(1.5 * played(), 60), episodes)
        while played() < checkpoint:
            model.learn(COPIES * model.n_steps, reset_num_timesteps=False)
        returns = evaluate_policy(model, test, 100, return_episode_rewards=True)[0]
        curve.append((played(), scale.of_returns(returns)))
    return {
        "problem": name, "setting": setting, "seed": seed, "threshold": scale.solved,
        "curve": curve, "seconds": time.process_time() - began,
    }  # fmt: skip


def needed(group):
    """The median episodes to solve, as a number and as text."""
    median = np.median([finding.episodes_to_solve(r["curve"], r["threshold"]) for r in group])
    budget = min(result["curve"][-1][0] for result in group)
    return median, f"{median:,.0f}" if np.isfinite(median) else f"over {budget:,}"


def best_setting(runs):
    """That of the first seed's run that is solved soonest, or else scores most on the way."""

    def rank(run):
        return needed([run])[0], -np.mean([score for _, score in run["curve"][-3:]])

    return min((run for run in runs if run["seed"] == FIRST_SEED), key=rank)["setting"]


def report(out):
    ours, theirs = (records.read(out / name) for name in ("finding.jsonl", "ppo.jsonl"))
    names = [name for name in finding.AGAINST_PPO if any(r["problem"] == name for r in theirs)]
    figure, axes = plt.subplots(
        1, len(names), figsize=(3.4 * len(names), 2.9), sharey=True, squeeze=False
    )
    rows = []
    for name, ax in zip(names, axes[0], strict=True):
        own, ppo = ([r for r in runs if r["problem"] == name] for runs in (ours, theirs))
        best = [run for run in ppo if run["setting"] == best_setting(ppo)]
        rows.append([name, needed(own)[1], len(own), needed(best)[1], len(best), best_setting(ppo)])
        for label, group, colour in ("OMLE()", own, "C0"), ("recurrent PPO", best, "C1"):
            lines = [ax.plot(*np.transpose(r["curve"]), colour, alpha=0.6)[0] for r in group]
            lines[0].set_label(label)
        ax.set(title=name, xscale="log", xlabel="episodes")
    axes[0, 0].set_ylabel("score of the policy so far")
    axes[0, 0].legend(frameon=False)
    figure.tight_layout()
    figure.savefig(out / "ppo.png", dpi=110)
    print(table := records.table(["Task", "OMLE", "Runs", "PPO", "Runs", "Best setting"], rows))
    (out / "ppo.md").write_text(table + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=Path, required=True, help="folder of .POMDP files")
    parser.add_argument("--problems", nargs="+", default=finding.AGAINST_PPO)
    parser.add_argument("--seeds", type=int, default=3, help="0 only redraws the report")
    parser.add_argument("--episodes", type=int, help="in place of each task's budget")
    parser.add_argument("--out", type=Path, default=records.RESULTS)
    options = parser.parse_args()
    known, path = finding.cases(options.models), options.out / "ppo.jsonl"
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        for name in options.problems:
            runs = [run for run in records.read(path) if run["problem"] == name]
            scale, episodes = known[name][0](seed), options.episodes or BUDGETS[name]
            for setting in SETTINGS if seed == FIRST_SEED else [best_setting(runs)]:
                if (setting, seed) not in {(run["setting"], run["seed"]) for run in runs}:
                    records.append(path, measure(name, scale, setting, episodes, seed))
    report(options.out)


if __name__ == "__main__":
    main()
