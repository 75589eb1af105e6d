"""Optimistic maximum likelihood estimation (Liu et al., Algorithms 1 and 2)."""

import math
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import numpy as np

from omle_jax.base.arrays import take
from omle_jax.base.checks import check_number
from omle_jax.environments.simulation import episode_returns
from omle_jax.families.space import ModelSpace
from omle_jax.inference import sharding
from omle_jax.learners.likelihood_based import LikelihoodLearner, Round, State
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.mixture import mixed
from omle_jax.model.policy import Policy, then_uniform
from omle_jax.planning.evaluation import host_value
from omle_jax.planning.solver import quick_plan
from omle_jax.search.confidence import Found, search
from omle_jax.search.goals import BestPolicy

_FAILURE_PROBABILITY = 0.05  # the theorems' δ
_TIES = 0.005  # values this close to the best, as a share of it, count as equal
_SMALLEST_ROUND = 6  # a round is at least a full one divided by this
_LEADERS = 4


class OMLE(LikelihoodLearner):
    """Each round, play the best policy of the best model that the data still allows.

    Args:
        states: The number of hidden states in the learner's models.
        alpha: The least revealing strength σ that a model may have. 0 turns the constraint off.
        window: The papers' m: over how many steps σ is measured. Above 1 it gives Algorithm 2,
            for more states than observations.
        stationary: False gives every step its own tables.
        emission_given: "state", "action" or "move". Left out: "move" if rewards are symbols, else
            "state" if the first observation is seen, else "action".
        family: A model family, in place of `states`, `stationary` and `emission_given`.
        growth: A round has at most this many episodes for each one so far, and at least 1. 0
            replans after every episode, as the paper does.
        beta: The confidence set's radius, in nats: a number, a function of the episodes so far, or
            "theory" for that of Theorems 4 and 7 at c = 1. Left out, it is 1 + 0.4 ln(episodes),
            plus 2.5 (√k - 1) if a state has k emission rows, plus 1.6 for each action of the
            horizon if the tables change with the step.
        hedge: The policy is planned as if the fitted model, not the optimistic one, were true with
            this probability. So it backs off within an episode that refutes the optimistic model.
            It is lowered in a round where it would stop exploration. 0 is the paper's algorithm.
        uniform_tails: Whether to follow the policy for 0, 1, ... steps and then act uniformly, as
            Algorithm 2 does. Left out, true if `window` is above 1.
        mixture: Recommend the uniform mixture of the rounds' policies (Corollaries 5 and 8), not
            the plan of the best-fitting model.
    """

    beta: float | Callable[[int], float] | Literal["theory"] | None = eqx.field(
        default=None, kw_only=True
    )
    hedge: float = eqx.field(default=0.5, kw_only=True)
    uniform_tails: bool | None = eqx.field(default=None, kw_only=True)
    mixture: bool = eqx.field(default=False, kw_only=True)

    def __check_init__(self) -> None:
        check_number("hedge", self.hedge, most=1)
        if not (self.beta is None or callable(self.beta) or str(self.beta) == "theory"):
            check_number("beta", self.beta)

    def propose(self, state: State) -> tuple[Proposal, State]:
        """The optimistic policy, with its model's value, likelihood gap and σ as metrics."""
        if state.data is None:
            return self._first_round(state)
        now = self._refit(state)
        space, beta = now.space, self._radius(state, now.space)
        goal, leaders = BestPolicy.for_space(space), list(state.leaders)
        found = search(space, now.batch, now.fits, goal, beta, leaders, now.rng, ties=_TIES)
        policy, value, fitted_value = self._hedged(now, found)
        metrics = {
            "optimistic_value": max(value, found.value),
            "gap": found.reference - found.score,
            "sigma": self._sigma(space, space.model(found.parameters)),
            "beta": beta,
            "log_likelihood": found.reference,
        }

        policies = [policy]
        if self.window > 1 if self.uniform_tails is None else self.uniform_tails:
            switches = range(state.task.horizon + 2 - self.window)
            policies = [then_uniform(policy, steps) for steps in switches]
        last = [host_value(space.seen(leader), policy) for leader in leaders[:1]]
        doubt = value - min([fitted_value, *last])
        each = max(1, self._trial_size(state, doubt) // len(policies))

        leaders = found.leaders[:_LEADERS]
        if found.reference > now.fits.log_likelihood[0] + 0.1:
            leaders.insert(2, found.likeliest)
        played = (*state.played, policy) if self.mixture else ()
        state = now.ended(state, leaders=tuple(leaders), played=played)
        return Proposal(policies, [each] * len(policies), metrics), state

    def recommend(self, state: State) -> Recommendation:
        """The best-fitting model, with its plan or the mixture of the rounds' policies."""
        best = super().recommend(state)
        return Recommendation(Policy.mixture(state.played), best.model) if state.played else best

    def _hedged(self, now: Round, found: Found) -> tuple[Policy, float, float]:
        """The policy to play, and its values in the optimistic and in the fitted model."""
        hoped, fitted, sober = map(
            now.space.seen, (found.parameters, take(now.fits.parameters, 0), now.sober)
        )
        for hedge in (self.hedge, self.hedge / 3, self.hedge / 12, 0):
            policy = quick_plan(mixed([hoped, sober], [1 - hedge, hedge]) if hedge else hoped)[0]
            value, fitted_value = host_value(hoped, policy), host_value(fitted, policy)
            # A policy that gives up more optimism than it puts to the test might never refute it.
            if not hedge or found.value - value <= value - fitted_value + _TIES * abs(value):
                break
        return policy, value, fitted_value

    def _trial_size(self, state: State, doubt: float) -> int:
        """A full round, or fewer episodes if they would show that the optimism is misplaced.

        `doubt` is how much less the policy earns in the fitted or the last optimistic model.
        """
        assert state.data is not None
        most = self._round_size(state)
        returns = episode_returns(state.task, state.data[-max(10, 2 * most) :])
        spread = returns.std() + 0.05 * np.abs(returns).mean()
        enough = (spread / doubt) ** 2 if doubt > 1e-6 else most
        size = int(np.clip(enough, max(1, most // _SMALLEST_ROUND), most))
        return sharding.largest(state.task.mesh, size)[0]

    def _radius(self, state: State, space: ModelSpace) -> float:
        if self.beta is None:
            return default_radius(state.episodes, space)
        if callable(self.beta):
            return check_number(f"beta({state.episodes})", self.beta(state.episodes))
        if not isinstance(self.beta, str):
            return float(self.beta)
        s, a, o = space.template.states, len(state.task.spaces.actions), state.task.spaces.symbols
        h, k = state.task.horizon + 1, state.task.episodes or state.episodes
        inside, outside = (k, k) if self.window == 1 else (1, k * h)
        size = h * (s * s * a + s * o)
        return size * math.log(s * a * o * h * inside) + math.log(outside / _FAILURE_PROBABILITY)


def default_radius(episodes: int, space: ModelSpace) -> float:
    """A radius of a few nats, widened by how far the best fit can outrun the truth.

    Every separate emission table is one more place where hidden states can fit noise. A model that
    needs those states for something real gives up that gain, and must still be in the set.
    """
    model, radius = space.template, 1 + 0.4 * math.log(episodes)
    if not space.tabular:
        return radius
    actions = len(model.spaces.actions)
    free = actions * (1 if space.factored is None else 1 - space.factored.mean())
    by_move = actions + free * (model.states - 1)
    rows = {"state": 1, "action": actions, "move": by_move}[model.emission_given]
    steps = 0 if model.stationary else model.horizon or 0
    return radius + 2.5 * (math.sqrt(rows) - 1) + 1.6 * steps
