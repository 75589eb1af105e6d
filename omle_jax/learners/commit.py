"""Explore with any learner, then commit to what it recommends."""

import math
from typing import Any

import equinox as eqx
import jax

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_count
from omle_jax.data.episodes import Episodes
from omle_jax.learners.budget import check_learner, exploiting, within
from omle_jax.learners.protocol import Learner, Proposal, Recommendation
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task


class CommitState(eqx.Module):
    """The inner learner's state, the episodes so far, and its answer once exploring is over."""

    task: Task
    inner: Any
    played: int = 0
    policy: Policy | None = None
    model: POMDP | None = None


class ExploreThenCommit(eqx.Module):
    """Runs a learner for a while, then plays its recommendation for the rest of the budget.

    This turns a learner that only promises a good final policy, such as multi-step OMLE, into one
    whose regret over K episodes grows as K^(2/3).

    Args:
        learner: Any learner. Its task has `explore` as its budget.
        explore: The number of episodes to explore for. Left out, it is 2 K^(2/3), and at most half
            of the budget K.
    """

    learner: Learner
    explore: int | None = eqx.field(static=True)

    def __init__(self, learner: Learner, *, explore: int | None = None) -> None:
        check_learner(learner)
        self.learner = learner
        self.explore = None if explore is None else check_count("explore", explore)

    def init(self, task: Task, *, key: jax.Array) -> CommitState:
        """The state before any episode."""
        share = replaced(task, episodes=self._share(task))
        return CommitState(task, self.learner.init(share, key=key))

    def propose(self, state: CommitState) -> tuple[Proposal, CommitState]:
        """The inner learner's next round, or the committed policy. `committed` is 0 or 1."""
        if state.policy is not None:
            metrics = {"committed": 1}
            return exploiting(state.policy, state.played, state.task.episodes, metrics), state
        proposal, inner = self.learner.propose(state.inner)
        left = self._share(state.task) - state.played
        return within(proposal, left, committed=0), replaced(state, inner=inner)

    def observe(self, state: CommitState, episodes: Episodes) -> CommitState:
        """The state after a round. The inner learner sees only the exploring ones."""
        state = replaced(state, played=state.played + len(episodes))
        if state.policy is not None:
            return state
        state = replaced(state, inner=self.learner.observe(state.inner, episodes))
        if state.played < self._share(state.task):
            return state
        answer = self.learner.recommend(state.inner)
        return replaced(state, policy=answer.policy, model=answer.model)

    def recommend(self, state: CommitState) -> Recommendation:
        """The committed policy and its model; before that, the inner learner's best so far."""
        if state.policy is None:
            return self.learner.recommend(state.inner)
        return Recommendation(state.policy, state.model)

    def _share(self, task: Task) -> int:
        if self.explore is not None:
            return min(self.explore, task.episodes or self.explore)
        return default_share(task)


def default_share(task: Task) -> int:
    """How long to explore before committing: 2 K^(2/3) of K episodes, and at most half."""
    if task.episodes is None:
        raise ValueError(
            "cannot tell how long to explore; pass explore=, or give the task its episodes="
        )
    return math.ceil(min(2 * task.episodes ** (2 / 3), task.episodes / 2))
