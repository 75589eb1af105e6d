"""Learners without optimism, on OMLE's own fitter, projection and planner."""

from typing import Any

import equinox as eqx
import jax

from omle_jax.base.arrays import is_traced, replaced, take
from omle_jax.base.checks import check_count, check_number
from omle_jax.learners.dense import State
from omle_jax.learners.likelihood_based import LikelihoodLearner
from omle_jax.learners.protocol import Proposal, exploiting
from omle_jax.learners.round import Choice, Round
from omle_jax.learners.wrappers import default_share
from omle_jax.model.policy import Policy
from omle_jax.model.task import Task

_SWEEPS = 8


class Greedy(LikelihoodLearner):
    """Each round, play the plan of the best-fitting model.

    It takes `states`, `alpha`, `window`, `stationary`, `emission_given`, `family` and `growth`, as
    `OMLE` does.
    """

    def choose(self, now: Round) -> Choice:
        """The best fit."""
        best = take(now.fits, 0)
        return Choice(best.parameters, now.starts[-len(now.leaders) :], best.counts, {})


class EpsilonGreedy(Greedy):
    """`Greedy`, but each action is uniform with probability `epsilon`.

    Args:
        epsilon: From 0 to 1. Left out, 1 / horizon: one random action an episode.
    """

    epsilon: float | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        if not is_traced(self.epsilon):
            check_number("epsilon", self.epsilon or 0, most=1)

    def exploration(self, task: Task, episodes: Any) -> dict[str, Any]:
        """Some uniform actions."""
        return {"epsilon": 1 / task.longest if self.epsilon is None else self.epsilon}

    def choose(self, now: Round) -> Choice:
        """The best fit, with some uniform actions."""
        epsilon = 1 / now.objective.horizon if self.epsilon is None else self.epsilon
        return super().choose(now)._replace(epsilon=epsilon)


class PosteriorSampling(Greedy):
    """Each round, play the plan of a model drawn from an approximate posterior.

    The draw alternates expected counts and Dirichlet rows, starting from the best fit: a Gibbs
    sampler with expected counts in place of sampled paths. The arguments are `Greedy`'s.
    """

    def exploration(self, task: Task, episodes: Any) -> dict[str, Any]:
        """Dirichlet rows, given the fit's expected counts."""
        return {"sampled": True}

    def choose(self, now: Round) -> Choice:
        """A model that the data finds about as likely as the truth."""
        family, best = now.family, take(now.fits, 0)

        def sweep(state: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], None]:
            drawn = family.project(family.draw(*state, key), state[1])[0]
            return (drawn, family.expected_counts(drawn[None], now.batch)[1][0]), None

        keys = jax.random.split(now.key, _SWEEPS)
        drawn = jax.lax.scan(sweep, (best.parameters, best.counts), keys)[0][0]
        return super().choose(now)._replace(parameters=drawn)


class UniformThenCommit(Greedy):
    """Act uniformly for a while, fit once, and play that model's plan from then on.

    Args:
        explore: The number of uniform episodes. Left out, 2 K^(2/3) of a budget of K, and at most
            half of it. The other arguments are `Greedy`'s.
    """

    explore: int | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_count("explore", 1 if self.explore is None else self.explore)

    def propose(self, state: State) -> tuple[Proposal, State]:
        """Uniform play, or the committed policy."""
        task, played = state.task, len(state.data or ())
        explore = self.explore or default_share(task)
        if played < explore:
            uniform = Policy.uniform(task.spaces, task.horizon)
            return exploiting(uniform, played, explore, {"committed": 0}), state
        state = replaced(state, played=state.played or ((self.recommend(state).policy, played),))
        return exploiting(state.played[0][0], played, task.episodes, {"committed": 1}), state
