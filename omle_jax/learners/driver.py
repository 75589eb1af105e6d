"""The one loop that runs a learner in an environment. It knows nothing of files or terminals."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from omle_jax.base.keys import seed_of
from omle_jax.data.episodes import Episodes
from omle_jax.environments.returns import episode_returns
from omle_jax.environments.source import Environment
from omle_jax.inference.residuals import too_few_states
from omle_jax.inference.sharding import spans_processes
from omle_jax.learners.budget import within
from omle_jax.learners.protocol import Learner, Proposal
from omle_jax.learners.regret import RegretMeter
from omle_jax.learners.run import History, Run
from omle_jax.model.task import Task

Metrics = dict[str, Any]


@dataclasses.dataclass
class Progress:
    """How far a run has come. `drive` updates it in place, so it is whole when that is interrupted.

    Attributes:
        state: The learner's, after the last finished round; None if it must be worked out again.
        rows: The finished rounds' metrics.
        parts: Every finished episode. The last may belong to an unfinished round.
    """

    state: Any = None
    rows: list[Metrics] = dataclasses.field(default_factory=list)
    parts: list[Episodes] = dataclasses.field(default_factory=list)

    @property
    def data(self) -> Episodes:
        """All the episodes as one."""
        self.parts[:] = [Episodes.join(self.parts)]
        return self.parts[0]

    @property
    def count(self) -> int:
        """The number of episodes."""
        return sum(len(part) for part in self.parts)


def drive(
    environment: Environment,
    learner: Learner,
    task: Task,
    key: jax.Array,
    progress: Progress,
    after_round: Callable[[Metrics], None],
) -> Run:
    """Play rounds, from where `progress` stands, until the task's episodes are spent."""
    assert task.episodes is not None
    seed = seed_of(key)
    if progress.state is None:
        progress.state = _replayed(learner, task, _key(seed, 0), progress)
    meter = None if environment.model is None else RegretMeter(environment.model)
    # Each process of a mesh plays episodes of its own.
    player = 1 + (jax.process_index() if spans_processes(task.mesh) else 0)

    while (done := progress.rows[-1]["episodes"] if progress.rows else 0) < task.episodes:
        proposal, state = learner.propose(progress.state)
        if not isinstance(proposal, Proposal):
            raise ValueError("propose must return a learners.Proposal and the new state")
        proposal = within(proposal, task.episodes - done)
        ends = (done + np.cumsum(proposal.episodes)).tolist()
        for policy, end in zip(proposal.policies, ends, strict=True):
            # Episodes kept from an interrupted round are not played again.
            if (count := progress.count) < end:
                environment.play(policy, end - count, _key(seed, player, count), progress.parts)
        episodes = progress.data[done : ends[-1]]
        row: Metrics = {"round": len(progress.rows) + 1, "episodes": ends[-1]}
        row["return"] = float(episode_returns(task, episodes).mean())
        row |= {name: _plain(value) for name, value in proposal.metrics.items() if name not in row}
        if meter is not None:
            row |= meter.score(proposal, progress.rows[-1] if progress.rows else {})
        state = learner.observe(state, episodes)
        progress.state, progress.rows = state, [*progress.rows, row]
        after_round(dict(row))

    best = learner.recommend(progress.state)
    value = None if meter is None else meter.value(best.policy)
    model, status = getattr(best, "model", None), None
    if model is not None and _was_told_states(learner) and too_few_states(model, progress.data):
        status = (
            f"the episodes show more than a model of {model.states} states explains; use more "
            "states, or leave states out to have them found"
        )
    return Run(best.policy, model, progress.data, History(progress.rows), value, status)


def _was_told_states(learner: Any) -> bool:
    inner = getattr(learner, "learner", None)
    return _was_told_states(inner) if inner else getattr(learner, "states", None) is not None


def _replayed(learner: Learner, task: Task, key: jax.Array, progress: Progress) -> Any:
    """The learner's state after the finished rounds, from their episodes alone."""
    state, done = learner.init(task, key=key), 0
    for row in progress.rows:
        state = learner.observe(learner.propose(state)[1], progress.data[done : row["episodes"]])
        done = row["episodes"]
    return state


def _key(seed: np.ndarray, *path: int) -> jax.Array:
    bits = np.random.SeedSequence([*seed.tolist(), *path]).generate_state(2)
    return jax.random.wrap_key_data(jax.device_put(bits), impl="threefry2x32")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
