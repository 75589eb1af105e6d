"""`learn`: the learning loop with a progress bar, a callback and checkpoints."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from omle_jax.base.arrays import is_traced, replaced
from omle_jax.base.checks import check_count, check_key, check_memory
from omle_jax.base.compilation import under_jit
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.environments.source import open_environment
from omle_jax.inference.sharding import checked_mesh, spans_processes
from omle_jax.learners.budget import check_learner
from omle_jax.learners.driver import Metrics, Progress, drive
from omle_jax.learners.protocol import Learner
from omle_jax.learners.run import Run
from omle_jax.model.pomdp import Reward
from omle_jax.model.task import Task
from omle_jax.run.progress import progress_bar
from omle_jax.storage.folder import RunFolder, open_folder, run_so_far
from omle_jax.storage.settings import run_settings

# An observation, an action and a reward, held by the run and the learner and copied on joining.
_BYTES_PER_STEP = 4 * 12


def learn(
    env: Any,
    learner: Learner,
    *,
    episodes: int,
    key: Any,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    cost: Reward | None = None,
    callback: Callable[[Metrics], Any] | None = None,
    progress: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    mesh: Mesh | None = None,
) -> Run:
    """Let a learner explore an environment, and return its policy and model with the record.

    After Ctrl-C, or an exception from the environment, the learner or the callback, the finished
    episodes and rounds are on the exception as `error.run`, and in `out` if that is given.

    Args:
        env: A POMDP, a `JaxEnv`, or a Gymnasium environment: single, vector or an id.
        learner: Such as `OMLE(states=2)`: anything with `init`, `propose`, `observe` and
            `recommend`.
        episodes: How many episodes to draw from the environment in all.
        key: A JAX key. It seeds the learner, the policies and every reset.
        horizon: The most actions in an episode, in place of the environment's.
        discount: From 0 to 1. Left out, the model's, or else 1.
        reward: Reward by observation: `[O]`, `[horizon + 1, O]` or a mapping from label.
        reward_values: In place of `reward`, the rewards that can occur. With neither, they are
            the model's, or are found as they come.
        cost: What each action costs, in place of the model's: `[A]` or a mapping from label.
        callback: Called after each round with its row of the history, as a dict.
        progress: Whether to show a progress bar. Left out, only in a terminal or a notebook.
        out: A folder for the checkpoint `run.omle` and for `metrics.jsonl`. It must not hold a
            run, unless `resume` is true.
        resume: Go on with the run in `out`, which must have the same settings. If there is none,
            start it; if it has finished, return it.
        mesh: A `jax.sharding.Mesh` to spread the learner's work over. If it spans processes, each
            plays `episodes` episodes of its own, and the learner fits them all.

    Returns:
        The run: `.policy`, `.model`, `.data` (the episodes), `.history` (a row per round) and,
        if `env` is a model, `.value` (the policy's exact expected return).
    """
    closes_over_tracers = isinstance(env, JaxEnv) and env.traced
    if under_jit() or closes_over_tracers or is_traced(env, learner, key, discount, reward, cost):
        raise ValueError("learn cannot be traced by jit, vmap or grad; use om.train")
    episodes, key, mesh = check_count("episodes", episodes), check_key(key), checked_mesh(mesh)
    check_learner(learner)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of a round's metrics, not {callback!r}")
    if out is not None and not isinstance(out, str | os.PathLike):
        raise ValueError(f"out must be the path of a folder, not {out!r}")
    if resume and out is None:
        raise ValueError("resume=True needs out=, the folder of the run")
    environment = open_environment(
        env,
        horizon=horizon,
        discount=discount,
        reward=reward,
        reward_values=reward_values,
        cost=cost,
        episodes=episodes,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(environment.close)
        task = replaced(environment.task, mesh=mesh)
        if task.spaces.open_observations and spans_processes(mesh):
            raise ValueError(
                "observations that are found as they come cannot be shared between processes; use "
                "a mesh within one process, or a wrapper that gives a Discrete space"
            )
        size = _BYTES_PER_STEP * episodes * (task.horizon + 1)
        check_memory(f"keeping {episodes:,} episodes of {task.horizon:,} actions", size)
        folder = None
        if out is not None:
            made = env if environment.gymnasium is None else environment.gymnasium
            settings = run_settings(made, learner, task, key)
            folder = stack.enter_context(open_folder(out, settings, mesh, resume))
            if folder.finished is not None:
                return folder.finished
        reached = Progress() if folder is None else folder.progress
        if reached.count:
            environment.continue_from(reached.data)
        update = stack.enter_context(progress_bar("Learning", episodes, progress))
        update(reached.count)

        def after_round(metrics: Metrics) -> None:
            if folder is not None:
                folder.after_round()
            update(metrics["episodes"], round_note(metrics))
            if callback is not None:
                callback(metrics)

        run = None
        try:
            run = _opened(drive(environment, learner, task, key, reached, after_round), task)
            if folder is not None:
                folder.finish(run)
        except BaseException as error:
            if reached.count:
                _keep(error, run or run_so_far(reached), folder)
            raise
        return run


def round_note(metrics: Metrics) -> str:
    """A round in a few words, to stand beside the count of episodes."""
    names = [name for name in ("return", "regret") if name in metrics]
    parts = [f"{name} {metrics[name]:,.2f}" for name in names]
    if "states" in metrics:
        parts.append(f"states {metrics['states']:,.0f}")
    return ", ".join(parts)


def _opened(run: Run, task: Task) -> Run:
    """The run, with a policy and a model that expect what the task left to be found."""
    flags = {name: getattr(task.spaces, name) for name in ("open_observations", "open_rewards")}
    if not any(flags.values()):
        return run

    def opened(thing: Any) -> Any:
        return thing and replaced(thing, spaces=dataclasses.replace(thing.spaces, **flags))

    return dataclasses.replace(run, policy=opened(run.policy), model=opened(run.model))


def _keep(error: BaseException, run: Run, folder: RunFolder | None) -> None:
    """Put the finished episodes on the exception and in the folder, and say so."""
    noun, are = ("episode", "is") if len(run.data) == 1 else ("episodes", "are")
    episodes = f"The {len(run.data):,} finished {noun}"
    vars(error)["run"] = run
    error.add_note(f"{episodes} {are} in this exception's .run (sys.last_value.run in a notebook).")
    if folder is not None:
        try:
            folder.interrupted()
        except (OSError, ValueError) as failure:
            error.add_note(f"{episodes} could not all be saved: {failure}.")
        else:
            error.add_note(
                f"{episodes} {are} saved in {folder.path}; to go on, add resume=True to the same "
                "settings."
            )
