"""Learners that share a budget of episodes between another learner and its recommendations."""

import abc
import functools
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, UInt32

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_count
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes
from omle_jax.learners.protocol import (
    Learner,
    Proposal,
    Recommendation,
    check_learner,
    exploiting,
    preview,
    within,
)
from omle_jax.model.task import Task, episode_returns


class Wrapper(eqx.Module):
    """A learner around another. Its state's `played` starts below 0, by the task's `earlier`."""

    learner: Learner

    @property
    def off_policy(self) -> bool:
        """Whether `observe` takes any episodes, as the inner learner's does."""
        return getattr(self.learner, "off_policy", False)

    def observe(self, state: Any, episodes: Episodes) -> Any:
        """The state after some episodes. Each goes to the stage that it falls in."""
        while len(episodes):
            count = min(len(episodes), self._left(state))
            state, episodes = self._observed(state, episodes[:count]), episodes[count:]
        return state

    def recommend(self, state: Any) -> Recommendation:
        """The answer that it has settled on; before that, the inner learner's best so far."""
        return self._answer(state) or self.learner.recommend(state.inner)

    def preview(self, state: Any) -> Recommendation:
        """`recommend`, as quickly as the inner learner can."""
        return self._answer(state) or preview(self.learner, state.inner)

    @abc.abstractmethod
    def _left(self, state: Any) -> Any:
        """The episodes until the stage ends."""

    @abc.abstractmethod
    def _observed(self, state: Any, episodes: Episodes) -> Any:
        """The state after episodes of one stage."""

    @abc.abstractmethod
    def _answer(self, state: Any) -> Recommendation | None:
        """What it has settled on."""


class CommitState(eqx.Module):
    """The inner learner's state, the episodes so far, and its answer once exploring is over."""

    task: Task
    inner: Any
    played: int
    answer: Recommendation | None = None


class ExploreThenCommit(Wrapper):
    """Runs a learner for a while, then plays its recommendation for the rest of the budget.

    This turns a learner that only promises a good final policy, such as multi-step OMLE, into one
    whose regret over K episodes grows as K^(2/3).

    Args:
        learner: Any learner. Its task has `explore` as its budget.
        explore: The number of episodes to explore for. Left out, it is 2 K^(2/3), and at most half
            of the budget K.
    """

    explore: int | None = eqx.field(static=True)

    def __init__(self, learner: Learner, *, explore: int | None = None) -> None:
        check_learner(learner)
        self.learner = learner
        self.explore = None if explore is None else check_count("explore", explore)

    def init(self, task: Task, *, key: jax.Array) -> CommitState:
        """The state before any episode."""
        share = replaced(task, episodes=self._share(task))
        return CommitState(task, self.learner.init(share, key=key), -task.earlier)

    def propose(self, state: CommitState) -> tuple[Proposal, CommitState]:
        """The inner learner's next round, or the committed policy. `committed` is 0 or 1."""
        if state.answer is not None:
            policy, budget = state.answer.policy, state.task.episodes
            return exploiting(policy, state.played, budget, {"committed": 1}), state
        proposal, inner = self.learner.propose(state.inner)
        return within(proposal, self._left(state), committed=0), replaced(state, inner=inner)

    def _left(self, state: CommitState) -> Any:
        return math.inf if state.answer else self._share(state.task) - state.played

    def _observed(self, state: CommitState, episodes: Episodes) -> CommitState:
        state = replaced(state, played=state.played + len(episodes))
        if state.answer is not None:
            return state
        state = replaced(state, inner=self.learner.observe(state.inner, episodes))
        if self._left(state):
            return state
        return replaced(state, answer=self.learner.recommend(state.inner))

    def _answer(self, state: CommitState) -> Recommendation | None:
        return state.answer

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


class BoostedState(eqx.Module):
    """Where boosting stands.

    Attributes:
        task: The whole task.
        keys: The data of each run's key.
        inner: The state of the latest run.
        played: The episodes so far.
        answers: Each finished run's recommendation.
        totals: The sum of each answer's returns in its trial.
        tried: The number of episodes in those sums.
        earlier: The episodes from elsewhere, which every run is given.
    """

    task: Task
    keys: UInt32[np.ndarray, "runs key"]
    inner: Any
    played: int
    answers: tuple[Recommendation, ...]
    totals: Float[np.ndarray, " runs"]
    tried: Int[np.ndarray, " runs"]
    earlier: tuple[Episodes, ...] = ()


class Boosted(Wrapper):
    """Runs a learner several times, tries each run's policy on fresh episodes, and keeps the best.

    If one run finds a good policy with probability p, some run does with 1 - (1 - p)^runs. The
    runs share no episodes, so each learns from a fraction of the budget.

    Args:
        learner: Any learner. Each run's task has an equal share of what the trials leave.
        runs: The number of independent runs.
        trial: The number of episodes on which each policy is tried. Left out, the trials together
            take a fifth of the budget.
    """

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
        inner, none = self._start(task, keys[0], ()), np.zeros(self.runs, int)
        return BoostedState(task, keys, inner, -task.earlier, (), 0.0 * none, none)

    def propose(self, state: BoostedState) -> tuple[Proposal, BoostedState]:
        """A run's next round, or a trial. The metrics are `run`, from 0, and `trial`, 0 or 1."""
        run, learning, trying = self._stage(state)
        if run == self.runs:
            best = self._best(state)
            metrics = {"run": best, "trial": 0}
            policy = state.answers[best].policy
            return exploiting(policy, state.played, state.task.episodes, metrics), state
        if not learning:
            return Proposal([state.answers[run].policy], [trying], {"run": run, "trial": 1}), state
        proposal, inner = self.learner.propose(state.inner)
        return within(proposal, learning, run=run, trial=0), replaced(state, inner=inner)

    def _left(self, state: BoostedState) -> Any:
        run, learning, trying = self._stage(state)
        if run < 0:
            return -state.played
        return math.inf if run == self.runs else learning or trying

    def _observed(self, state: BoostedState, episodes: Episodes) -> BoostedState:
        """No run sees a trial's episodes."""
        run, learning, trying = self._stage(state)
        state = replaced(state, played=state.played + len(episodes))
        if run < 0:
            inner = self.learner.observe(state.inner, episodes)
            return replaced(state, inner=inner, earlier=(*state.earlier, episodes))
        if run == self.runs:
            return state
        if learning:
            state = replaced(state, inner=self.learner.observe(state.inner, episodes))
            if len(episodes) < learning:
                return state
            return replaced(state, answers=(*state.answers, self.learner.recommend(state.inner)))
        here = np.arange(self.runs) == run
        totals = state.totals + here * episode_returns(state.task, episodes).sum()
        state = replaced(state, totals=totals, tried=state.tried + here * len(episodes))
        if len(episodes) < trying or run + 1 == self.runs:
            return state
        return replaced(state, inner=self._start(state.task, state.keys[run + 1], state.earlier))

    def _answer(self, state: BoostedState) -> Recommendation | None:
        """The one with the best mean return in a whole trial; before that, the first run's."""
        return state.answers[self._best(state)] if state.answers else None

    def _best(self, state: BoostedState) -> int:
        # Whole trials are equally long, so their totals compare as their means do.
        whole = state.tried >= self._shares(state.task)[1]
        return int(np.where(whole, state.totals, -np.inf).argmax())

    def _start(self, task: Task, bits: Any, earlier: tuple[Episodes, ...]) -> Any:
        share = replaced(task, episodes=self._shares(task)[0])
        inner = self.learner.init(share, key=jax.random.wrap_key_data(bits, impl="threefry2x32"))
        return functools.reduce(self.learner.observe, earlier, inner)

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
