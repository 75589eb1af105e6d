"""Learners without optimism, on OMLE's own fitter, projection and planner."""

import equinox as eqx

from omle_jax.base.arrays import replaced, take
from omle_jax.base.checks import check_count, check_number
from omle_jax.learners.budget import exploiting
from omle_jax.learners.commit import default_share
from omle_jax.learners.likelihood_based import LikelihoodLearner, Round, State
from omle_jax.learners.protocol import Proposal
from omle_jax.model.policy import Policy
from omle_jax.planning.solver import quick_plan
from omle_jax.planning.wandering import wandering_policy
from omle_jax.search.sampling import posterior_draw


class Greedy(LikelihoodLearner):
    """Each round, play the plan of the best-fitting model.

    It takes `states`, `alpha`, `window`, `stationary`, `emission_given`, `family` and `growth`, as
    `OMLE` does.
    """

    def propose(self, state: State) -> tuple[Proposal, State]:
        """The plan, with the value that the model gives it as `planned_value`."""
        if state.data is None:
            return self._first_round(state)
        now = self._refit(state)
        policy, value = self._choose(now)
        metrics = {"planned_value": value, "log_likelihood": float(now.fits.log_likelihood[0])}
        proposal = Proposal([policy], [self._round_size(state)], metrics)
        return proposal, now.ended(state)

    def _choose(self, now: Round) -> tuple[Policy, float]:
        return quick_plan(now.space.seen(take(now.fits.parameters, 0)))


class EpsilonGreedy(Greedy):
    """`Greedy`, but each action is uniform with probability `epsilon`.

    Args:
        epsilon: From 0 to 1. Left out, 1 / horizon: one random action an episode.
    """

    epsilon: float | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_number("epsilon", self.epsilon or 0, most=1)

    def _choose(self, now: Round) -> tuple[Policy, float]:
        model = now.space.seen(take(now.fits.parameters, 0))
        epsilon = 1 / (model.horizon or 1) if self.epsilon is None else self.epsilon
        return wandering_policy(model, epsilon, now.rng)


class PosteriorSampling(Greedy):
    """Each round, play the plan of a model drawn from an approximate posterior.

    The draw alternates expected counts and Dirichlet rows, starting from the best fit. For a user's
    own family it is a fit to randomly reweighted episodes. The arguments are `Greedy`'s.
    """

    def _choose(self, now: Round) -> tuple[Policy, float]:
        drawn = posterior_draw(now.space, now.batch, now.fits, now.rng)
        return quick_plan(now.space.seen(drawn))


class UniformThenCommit(LikelihoodLearner):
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
        state = replaced(state, rounds=state.rounds + 1)
        if played < explore:
            uniform = Policy.uniform(task.spaces, task.horizon)
            return exploiting(uniform, played, explore, {"committed": 0}), state
        state = replaced(state, played=state.played or (self.recommend(state).policy,))
        return exploiting(state.played[0], played, task.episodes, {"committed": 1}), state
