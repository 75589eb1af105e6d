"""Optimistic maximum likelihood estimation (Liu et al., Algorithms 1 and 2)."""

import math
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import numpy as np

from omle_jax.environments.simulation import episode_returns
from omle_jax.estimation.confidence import search
from omle_jax.estimation.em import normalised
from omle_jax.model.mixture import mixed
from omle_jax.estimation.goals import BestPolicy
from omle_jax.estimation.space import ModelSpace
from omle_jax.learners.likelihood_based import LikelihoodLearner, State
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.arrays import replaced, take
from omle_jax.model.checks import check_number
from omle_jax.model.policy import Policy, then_uniform
from omle_jax.planning.evaluation import host_value

K = dict(b0=2.0, b1=0.5, nodes=12, eps=0.05, prior=1.0, dof=0.0, tell=1.0, least=6)
_FAILURE_PROBABILITY = 0.05  # the theorems' δ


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
        growth: A round has this many episodes for each one so far, and at least 1. 0 replans after
            every episode, as the paper does.
        beta: The confidence set's radius, in nats: a number, a function of the episodes so far, or
            "theory" for that of Theorems 4 and 7 at c = 1. Left out, 2 + ln(episodes) / 2.
        uniform_tails: Whether to follow the policy for 0, 1, ... steps and then act uniformly, as
            Algorithm 2 does. Left out, true if `window` is above 1.
        mixture: Recommend the uniform mixture of the rounds' policies (Corollaries 5 and 8), not
            the plan of the best-fitting model.
    """

    beta: float | Callable[[int], float] | Literal["theory"] | None = eqx.field(
        default=None, kw_only=True
    )
    uniform_tails: bool | None = eqx.field(default=None, kw_only=True)
    mixture: bool = eqx.field(default=False, kw_only=True)

    def __check_init__(self) -> None:
        if not (self.beta is None or callable(self.beta) or str(self.beta) == "theory"):
            check_number("beta", self.beta)

    def propose(self, state: State) -> tuple[Proposal, State]:
        """The optimistic policy, with its value, likelihood gap and σ as metrics."""
        if state.data is None:
            return self._first_round(state)
        now = self._refit(state)
        beta = self._radius(state, now.space) + K["dof"] * sum(
            np.maximum((c[0] > 0.5).sum(-1) - 1, 0).sum() for c in now.fits.counts.values()
        )
        goal = BestPolicy(K["nodes"])
        found = search(now.space, now.batch, now.fits, goal, beta, list(state.leaders), now.rng)
        hoped = now.space.seen(found.parameters)
        best = take(now.fits, 0)
        sober = (
            best.parameters
            if best.counts is None
            else normalised(
                now.space, {n: c + K["prior"] / c.shape[-1] for n, c in best.counts.items()}
            )
        )
        planned = self._plan(
            mixed([hoped, now.space.seen(sober)], [1 - K["eps"], K["eps"]]) if K["eps"] else hoped
        )
        value = host_value(hoped, planned.policy)
        metrics = {
            "optimistic_value": max(value, found.value),
            "gap": found.reference - found.score,
            "sigma": self._sigma(now.space, now.space.model(found.parameters)),
            "beta": beta,
            "log_likelihood": found.reference,
        }
        policies = [planned.policy]
        if self.window > 1 if self.uniform_tails is None else self.uniform_tails:
            switches = range(state.task.horizon + 2 - self.window)
            policies = [then_uniform(planned.policy, steps) for steps in switches]
        rivals = [take(now.fits.parameters, 0), *state.leaders[:1]]
        doubt = value - min(host_value(now.space.seen(r), planned.policy) for r in rivals)
        each = max(1, self._trial_size(state, doubt) // len(policies))
        leaders = found.leaders[:4]
        if found.reference > now.fits.log_likelihood[0] + 0.1:
            leaders.insert(2, found.likeliest)
        state = replaced(
            state,
            rounds=state.rounds + 1,
            fits=now.fits,
            leaders=tuple(leaders),
            played=(*state.played, planned.policy) if self.mixture else (),
        )
        return Proposal(policies, [each] * len(policies), metrics), state

    def recommend(self, state: State) -> Recommendation:
        """The best-fitting model, with its plan or the mixture of the rounds' policies."""
        best = super().recommend(state)
        return Recommendation(Policy.mixture(state.played), best.model) if state.played else best

    def _trial_size(self, state: State, doubt: float) -> int:
        """A full round, or fewer episodes if they would show that the optimism is misplaced.

        `doubt` is how much less the policy earns in the fitted or the last optimistic model.
        """
        assert state.data is not None
        most = self._round_size(state)
        returns = episode_returns(state.task, state.data[-max(10, 2 * most) :])
        spread = returns.std() + 0.05 * np.abs(returns).mean()
        enough = (spread / doubt) ** 2 * K["tell"] if doubt > 1e-6 else most
        return int(np.clip(enough, max(1, most // K["least"]), most))

    def _radius(self, state: State, space: ModelSpace) -> float:
        if self.beta is None:
            return K["b0"] + K["b1"] * math.log(state.episodes)
        if callable(self.beta):
            return check_number(f"beta({state.episodes})", self.beta(state.episodes))
        if not isinstance(self.beta, str):
            return float(self.beta)
        s, a, o = space.template.states, len(state.task.spaces.actions), state.task.spaces.symbols
        h, k = state.task.horizon + 1, state.task.episodes or state.episodes
        inside, outside = (k, k) if self.window == 1 else (1, k * h)
        size = h * (s * s * a + s * o)
        return size * math.log(s * a * o * h * inside) + math.log(outside / _FAILURE_PROBABILITY)
