"""`learn`: the learning loop with a progress bar, a callback and checkpoints."""

import contextlib
from typing import Any

from omle_jax.environments.source import open_environment
from omle_jax.frontend.progress import progress_bar
from omle_jax.learners.driver import Metrics, Progress, drive
from omle_jax.learners.run import Run
from omle_jax.model.arrays import replaced
from omle_jax.model.checks import check_count


def learn(
    env: Any,
    learner: Any,
    *,
    episodes: int,
    key: Any,
    horizon: Any = None,
    discount: Any = None,
    reward: Any = None,
    reward_values: Any = None,
    callback: Any = None,
    progress: bool | None = None,
    mesh: Any = None,
) -> Run:
    """Run a learner in an environment."""
    episodes = check_count("episodes", episodes)
    environment = open_environment(
        env,
        horizon=horizon,
        discount=discount,
        reward=reward,
        reward_values=reward_values,
        episodes=episodes,
    )
    with contextlib.closing(environment), progress_bar("Learning", episodes, progress) as update:

        def after_round(metrics: Metrics) -> None:
            update(metrics["episodes"])
            if callback is not None:
                callback(metrics)

        return drive(
            environment,
            learner,
            replaced(environment.task, mesh=mesh),
            key,
            Progress(),
            after_round,
        )
