"""Boosting a learner's chance of success (Jin et al., Appendix E.3)."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, UInt32

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_count
from omle_jax.base.keys import generator
from omle_jax.data.episodes import Episodes
from omle_jax.environments.returns import episode_returns
from omle_jax.learners.budget import check_learner, exploiting, within
from omle_jax.learners.protocol import Learner, Proposal, Recommendation
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task


class BoostedState(eqx.Module):
    """Where boosting stands.

    Attributes:
        task: The whole task.
        keys: The data of each run's key.
        inner: The state of the latest run.
        played: The episodes so far.
        answers: Each finished run's policy and model.
        totals: The sum of each answer's returns in its trial.
        tried: The number of episodes in those sums.
    """

    task: Task
    keys: UInt32[np.ndarray, "runs key"]
    inner: Any
    played: int
    answers: tuple[tuple[Policy, POMDP | None], ...]
    totals: Float[np.ndarray, " runs"]
    tried: Int[np.ndarray, " runs"]


class Boosted(eqx.Module):
    """Runs a learner several times, tries each run's policy on fresh episodes, and keeps the best.

    If one run finds a good policy with probability p, some run does with 1 - (1 - p)^runs. The
    runs share no episodes, so each learns from a fraction of the budget.

    Args:
        learner: Any learner. Each run's task has an equal share of what the trials leave.
        runs: The number of independent runs.
        trial: The number of episodes on which each policy is tried. Left out, the trials together
            take a fifth of the budget.
    """

    learner: Learner
    runs: int = eqx.field(static=True)
    trial: int | None = eqx.field(static=True)

    def __init__(self, learner: Learner, *, runs: int = 3, trial: int | None = None) -> None:
        check_learner(learner)
        self.learner = learner
        self.runs = check_count("runs", runs)
        self.trial = None if trial is None else check_count("trial", trial)

    def init(self, task: Task, *, key: jax.Array) -> BoostedState:
        """The state before any episode."""
        self._shares(task)
        keys = generator(key).integers(2**32, size=(self.runs, 2), dtype=np.uint32)
        inner = self._start(task, keys[0])
        return BoostedState(task, keys, inner, 0, (), np.zeros(self.runs), np.zeros(self.runs, int))

    def propose(self, state: BoostedState) -> tuple[Proposal, BoostedState]:
        """A run's next round, or a trial. The metrics are `run`, from 0, and `trial`, 0 or 1."""
        run, learning, trying = self._stage(state)
        if run == self.runs:
            best = self._best(state)
            metrics = {"run": best, "trial": 0}
            policy = state.answers[best][0]
            return exploiting(policy, state.played, state.task.episodes, metrics), state
        if not learning:
            return Proposal([state.answers[run][0]], [trying], {"run": run, "trial": 1}), state
        proposal, inner = self.learner.propose(state.inner)
        return within(proposal, learning, run=run, trial=0), replaced(state, inner=inner)

    def observe(self, state: BoostedState, episodes: Episodes) -> BoostedState:
        """The state after a round. No run sees a trial's episodes."""
        run, learning, trying = self._stage(state)
        state = replaced(state, played=state.played + len(episodes))
        if run == self.runs:
            return state
        if learning:
            state = replaced(state, inner=self.learner.observe(state.inner, episodes))
            if len(episodes) < learning:
                return state
            answer = self.learner.recommend(state.inner)
            return replaced(state, answers=(*state.answers, (answer.policy, answer.model)))
        here = np.arange(self.runs) == run
        totals = state.totals + here * episode_returns(state.task, episodes).sum()
        state = replaced(state, totals=totals, tried=state.tried + here * len(episodes))
        if len(episodes) < trying or run + 1 == self.runs:
            return state
        return replaced(state, inner=self._start(state.task, state.keys[run + 1]))

    def recommend(self, state: BoostedState) -> Recommendation:
        """The answer with the best mean return in a whole trial; before that, the first run's."""
        if not state.answers:
            return self.learner.recommend(state.inner)
        return Recommendation(*state.answers[self._best(state)])

    def _best(self, state: BoostedState) -> int:
        # Whole trials are equally long, so their totals compare as their means do.
        whole = state.tried >= self._shares(state.task)[1]
        return int(np.where(whole, state.totals, -np.inf).argmax())

    def _start(self, task: Task, key: Any) -> Any:
        share = replaced(task, episodes=self._shares(task)[0])
        return self.learner.init(share, key=jax.random.wrap_key_data(key, impl="threefry2x32"))

    def _stage(self, state: BoostedState) -> tuple[int, int, int]:
        """The current run (`runs` after the last), and its episodes left to learn and to try."""
        share, trial = self._shares(state.task)
        run, spent = divmod(state.played, share + trial)
        return min(run, self.runs), max(share - spent, 0), min(trial, share + trial - spent)

    def _shares(self, task: Task) -> tuple[int, int]:
        """The episodes of one run, and of one trial."""
        if task.episodes is None:
            raise ValueError(
                "Boosted splits the budget among its runs; give the task its episodes="
            )
        trial = self.trial or max(1, task.episodes // (5 * self.runs))
        share = task.episodes // self.runs - trial
        if share < 1:
            raise ValueError(
                f"{self.runs} runs with trials of {trial:,} need at least "
                f"{self.runs * (trial + 1):,} episodes, not {task.episodes:,}; use more episodes, "
                "fewer runs or a shorter trial"
            )
        return share, trial
