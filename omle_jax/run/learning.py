"""`learn`: the learning loop with a progress bar, a callback and checkpoints."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from omle_jax.base.arrays import is_traced, replaced
from omle_jax.base.checks import check_count, check_key, check_memory, check_number
from omle_jax.base.compilation import under_jit
from omle_jax.environments.environment import open_environment
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.inference.sharding import checked_mesh, spans_processes
from omle_jax.learners.driver import BYTES_PER_STEP, Budget, Driver, Metrics, Progress
from omle_jax.learners.earlier import adopted
from omle_jax.learners.protocol import Learner, Run, check_learner
from omle_jax.model.dynamics import goes_on_for_ever
from omle_jax.model.policy import Horizon
from omle_jax.model.pomdp import POMDP, Reward
from omle_jax.model.task import Task
from omle_jax.run.progress import check_show, progress_bar
from omle_jax.storage.folder import RunFolder, open_folder, saved_earlier
from omle_jax.storage.settings import run_settings


def learn(
    env: Any,
    learner: Learner,
    *,
    key: Any,
    episodes: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    data: Any = None,
    horizon: Horizon | None = None,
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

    The run ends once any of `episodes`, `steps` and `seconds` is spent. After Ctrl-C, or an
    exception from the environment, the learner or the callback, the finished episodes and the best
    policy so far are on the exception as `error.run`, and in `out` if that is given.

    Args:
        env: A POMDP, a `JaxEnv`, or a Gymnasium environment: single, vector or an id.
        learner: Such as `OMLE(states=2)`: anything with `init`, `propose`, `observe` and
            `recommend`.
        key: A JAX key. It seeds the learner, the policies and every reset.
        episodes: How many episodes to draw from the environment in all.
        steps: How many actions to take in all. With a finite horizon, episodes are played whole.
        seconds: How long the run may take, over all its resumes, the last recommendation included.
        data: Earlier `Episodes`, or a run, for the learner to start from. Labels are matched by
            value. They count in neither the budget nor the regret, and are not in `run.data`.
        horizon: The most actions in an episode, in place of the environment's. `math.inf`, with a
            discount, makes it a continuing task, which is reset only when it ends.
        discount: From 0 to 1. Left out, the model's, or else 1.
        reward: Reward by observation: `[O]`, `[horizon + 1, O]` or a mapping from label.
        reward_values: In place of `reward`, the rewards that can occur. With neither, they are
            the model's, or are found as they come.
        cost: What each action costs, in place of the model's: `[A]` or a mapping from label.
        callback: Called after each round with its row of the history, as a dict.
        progress: Whether to show a progress bar. Left out, only in a terminal or a notebook.
        out: A folder for the checkpoint `run.omle` and for `metrics.jsonl`. It must not hold a
            run, unless `resume` is true.
        resume: Go on with the run in `out`, which must have the same settings, but may be given a
            larger budget. If there is none, start it; if it has finished, return it.
        mesh: A `jax.sharding.Mesh` to spread the learner's work over. If it spans processes, each
            plays `episodes` episodes of its own, and the learner fits them all.

    Returns:
        The run: `.policy`, `.model`, `.data` (the episodes), `.history` (a row per round) and,
        if `env` is a model, `.value` (the policy's exact expected return).
    """
    reached = Progress(time.monotonic())
    closes_over_tracers = isinstance(env, JaxEnv) and env.traced
    if under_jit() or closes_over_tracers or is_traced(env, learner, key, discount, reward, cost):
        raise ValueError("learn cannot be traced by jit, vmap or grad; use om.train")
    budget, key, mesh = _budget(episodes, steps, seconds), check_key(key), checked_mesh(mesh)
    check_learner(learner)
    check_show(progress)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of a round's metrics, not {callback!r}")
    if out is not None and not isinstance(out, str | os.PathLike):
        raise ValueError(f"out must be the path of a folder, not {out!r}")
    if resume and out is None:
        raise ValueError("resume=True needs out=, the folder of the run")
    may_go_on = horizon is None and episodes is None and isinstance(env, POMDP)
    if may_go_on and goes_on_for_ever(env, discount, reward):
        horizon = math.inf
    environment = open_environment(
        env, horizon=horizon, discount=discount, reward=reward, reward_values=reward_values,
        cost=cost,
    )  # fmt: skip
    with contextlib.ExitStack() as stack:
        stack.callback(environment.close)
        task, folder = replaced(environment.task, mesh=mesh), None
        _check_size(task, budget)
        reached.earlier = None if data is None else adopted(data, environment)
        if out is not None:
            path = stack.enter_context(open_folder(out, mesh, resume))
            if data is None and (data := saved_earlier(path)) is not None:
                reached.earlier = adopted(data, environment)
            made = env if isinstance(env, POMDP | JaxEnv) else environment.env
            folder = RunFolder(path, environment, budget, reached, mesh)
            stack.callback(folder.close)
            folder.restore(
                functools.partial(run_settings, made, learner, task, key, reached.earlier)
            )
            if folder.finished is not None:
                return folder.finished
        task = _told(task, budget if folder is None else folder.planned, len(reached.earlier or ()))
        driver = Driver(environment, learner, task, key, budget, reached)
        unit = "seconds" if seconds else "steps" if steps else "episodes"
        bar = progress_bar(
            "Learning", getattr(budget, unit), progress, getattr(reached.spent, unit), unit
        )
        update = stack.enter_context(bar)

        def after_round(metrics: Metrics) -> None:
            if folder is not None:
                folder.after_round(driver.update_best)
            update(getattr(reached.spent, unit), round_note(metrics))
            if callback is not None:
                callback(metrics)

        try:
            run = driver.run(after_round)
            if folder is not None:
                folder.finish(run)
        except BaseException as error:
            if reached.parts:
                # The episodes come first, since the learner may be slow, or be interrupted again.
                _keep(error, reached, folder)
                if not spans_processes(mesh):
                    with contextlib.suppress(KeyboardInterrupt):
                        driver.update_best()
                    del error.__notes__[-1 - (folder is not None) :]
                    _keep(error, reached, folder)
            raise
        return run


def round_note(metrics: Metrics) -> str:
    """A round in a few words, to stand beside the count of episodes."""
    names = [name for name in ("return", "regret") if name in metrics]
    parts = [f"{name} {metrics[name]:,.2f}" for name in names]
    if "states" in metrics:
        parts.append(f"states {metrics['states']:,.0f}")
    return ", ".join(parts)


def _budget(episodes: Any, steps: Any, seconds: Any) -> Budget:
    if episodes is None and steps is None and seconds is None:
        raise ValueError("learn needs a budget; pass episodes=, steps= or seconds=")
    if seconds is not None and check_number("seconds", seconds) == 0:
        raise ValueError("seconds must be above 0")
    return Budget(
        None if episodes is None else check_count("episodes", episodes),
        None if steps is None else check_count("steps", steps),
        None if seconds is None else float(seconds),
    )


def _check_size(task: Task, budget: Budget) -> None:
    if task.continuing and budget.episodes:
        raise ValueError("a continuing task has no episodes to count; pass steps= or seconds=")
    if task.spaces.open_observations and spans_processes(task.mesh):
        raise ValueError(
            "observations that are found as they come cannot be shared between processes; use a "
            "mesh within one process, or a wrapper that gives a Discrete space"
        )
    if budget.steps and not budget.seconds:
        check_memory(f"keeping {budget.steps:,} steps", BYTES_PER_STEP * budget.steps)
    elif budget.episodes and not budget.seconds:
        what = f"keeping {budget.episodes:,} episodes of {task.horizon:,} actions"
        check_memory(what, BYTES_PER_STEP * budget.episodes * (task.horizon + 1))


def _told(task: Task, budget: Budget, earlier: int) -> Task:
    """The task with what the learner can expect."""
    stretches = math.ceil(budget.steps / task.longest) if budget.steps and task.continuing else None
    return replaced(
        task, episodes=budget.episodes or stretches, seconds=budget.seconds, earlier=earlier
    )


def _keep(error: BaseException, reached: Progress, folder: RunFolder | None) -> None:
    """Put the run so far on the exception and in the folder, and say so."""
    vars(error)["run"] = run = reached.unfinished()
    noun, are = ("episode", "is") if len(run.data) == 1 else ("episodes", "are")
    episodes = f"The {len(run.data):,} finished {noun}"
    error.add_note(f"{episodes} {are} in this exception's .run (sys.last_value.run in a notebook).")
    if folder is not None:
        try:
            folder.save()
        except (OSError, ValueError) as failure:
            error.add_note(f"{episodes} could not all be saved: {failure}.")
        else:
            error.add_note(
                f"{episodes} {are} saved in {folder.path}; to go on, add resume=True to the same "
                "settings."
            )
