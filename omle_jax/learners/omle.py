"""Optimistic maximum likelihood estimation (Liu et al., Algorithms 1 and 2)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from omle_jax.analysis.revealing import revealing
from omle_jax.base.arrays import is_traced, namespace, replaced, take
from omle_jax.base.checks import check_number
from omle_jax.families.base import Family
from omle_jax.learners import round as rounds
from omle_jax.learners.dense import State
from omle_jax.learners.likelihood_based import LikelihoodLearner
from omle_jax.learners.protocol import Recommendation
from omle_jax.model.policy import Policy
from omle_jax.model.task import Task
from omle_jax.search.ascent import BestPolicy, constrained_argmax

_FAILURE_PROBABILITY = 0.05  # the theorems' δ
_STAGES, _STEPS = 6, 4


class OMLE(LikelihoodLearner):
    """Each round, play the best policy of the best model that the data still allows.

    Args:
        states: The number of hidden states in the learner's models. Left out, the learner finds
            its states, and `alpha`, `window`, `stationary`, `emission_given`, `uniform_tails`,
            `mixture` and a `beta` of "theory" cannot be given.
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
            "theory" for that of Theorems 4 and 7 at c = 1. Left out, it is 0.3 + 0.25 ln(episodes),
            plus 1.9 ln k if a state has k emission rows, plus 2.4 for each action of the horizon
            if the tables change with the step. For `train` a number may be traced.
        hedge: The policy is planned as if the fitted model, not the optimistic one, were true with
            this probability. So it backs off within an episode that refutes the optimistic model.
            It is lowered in a round where it would stop exploration. 0 is the paper's algorithm.
        uniform_tails: Whether to follow the policy for 0, 1, ... steps and then act uniformly, as
            Algorithm 2 does. Left out, true if `window` is above 1.
        mixture: Recommend the policy of an episode drawn uniformly (Corollaries 5 and 8), not the
            plan of the best-fitting model.
    """

    beta: float | Callable[[int], float] | Literal["theory"] | None = eqx.field(
        default=None, kw_only=True
    )
    hedge: float = eqx.field(default=0.5, kw_only=True)
    uniform_tails: bool | None = eqx.field(default=None, kw_only=True, static=True)
    mixture: bool = eqx.field(default=False, kw_only=True, static=True)
    metrics: ClassVar[tuple[str, ...]] = "optimistic_value", "log_likelihood", "gap", "beta"

    def __check_init__(self) -> None:
        theory, tails = str(self.beta) == "theory", bool(self.uniform_tails)
        self._needs_states(beta=theory, uniform_tails=tails, mixture=self.mixture)
        if not is_traced(self.hedge):
            check_number("hedge", self.hedge, most=1)
        if not (theory or self.beta is None or callable(self.beta) or is_traced(self.beta)):
            check_number("beta", self.beta)

    def choose(self, now: rounds.Round) -> rounds.Choice:
        """The model of highest value in the confidence set."""
        family, best = now.family, take(now.fits, 0)
        beta = self._default_radius(family, now.episodes) if now.beta is None else now.beta
        beta = jnp.asarray(beta, best.objective.dtype)
        softened = jax.vmap(family.soften, (0, None))(now.leaders[:2], 0.03)
        starts = [best.parameters[None], now.leaders[:1], softened, now.starts]
        found = constrained_argmax(
            family, BestPolicy(now.objective), now.batch, best, jnp.concatenate(starts),
            beta, now.key,
            stages=_STAGES, steps=_STEPS, ties=self.rules.ties,
        )  # fmt: skip
        # A likelier model that the search met is a start for the next fit.
        likelier = found.reference > best.log_likelihood + 0.1
        leaders = found.leaders[: rounds.LEADERS]
        leaders = leaders.at[-1].set(jnp.where(likelier, found.likeliest, leaders[-1]))
        gap = found.reference - found.score
        metrics = {"gap": gap, "beta": beta, "log_likelihood": found.reference}
        return rounds.Choice(
            found.parameters, leaders, found.counts, metrics, found.value, self.hedge
        )

    def exploration(self, task: Task, episodes: Any) -> dict[str, Any]:
        """Optimism, within the user's β or the default."""
        beta = self.radius(task, None, episodes)
        return {"beta": np.nan if beta is None else beta}

    def recommend(self, state: State) -> Recommendation:
        """The best-fitting model, with its plan or the mixture of the episodes' policies."""
        best = super().recommend(state)
        if not state.played or state.data is None:
            return best
        policies, before = zip(*state.played, strict=True)
        counts = np.diff([*before, len(state.data)])
        if not counts.any():
            return best
        mixture = Policy.mixture(policies)
        shares = (counts / counts.sum()).astype(mixture.weights.dtype)
        return Recommendation(replaced(mixture, weights=shares), best.model)

    def switches(self, horizon: int) -> range:
        """Algorithm 2's schedule, if it is followed."""
        tails = self.window > 1 if self.uniform_tails is None else self.uniform_tails
        return range(horizon + 2 - self.window) if tails else super().switches(horizon)

    def round_size(self, values: Any, returns: Any, played: Any) -> Any:
        """A full round, or fewer episodes if they would show that the optimism is misplaced.

        It is misplaced by no more than a decision's `values` differ, nor than the latest episodes
        fall short of the first. The first `played` of `returns` are those so far, in mapped units.
        """
        xp, most = namespace(values, returns, played), super().round_size(values, returns, played)
        age = played - xp.arange(len(returns))
        recent = (age > 0) & (age <= xp.maximum(10, 2 * most))
        mean, deviation = returns.mean(where=recent), returns.std(where=recent)
        gap = values[0] - xp.maximum(values[1], mean - deviation / xp.sqrt(recent.sum()))
        spread = deviation + 0.05 * xp.abs(returns).mean(where=recent)
        enough = xp.where(gap > 1e-6, (spread / xp.maximum(gap, 1e-6)) ** 2, most)
        return xp.clip(enough, xp.maximum(self.rules.shortest * most, 1), most).astype(xp.int32)

    def radius(self, task: Task, family: Any, episodes: Any) -> Any:
        """The user's β after some episodes; None if there is none."""
        if callable(self.beta):
            try:
                beta = self.beta(episodes)
            except jax.errors.JAXTypeError as error:
                raise ValueError(
                    "train traces the function beta, so write it with jax.numpy, or use learn"
                ) from error
            return beta if is_traced(beta) else check_number(f"beta({episodes})", beta)
        if not isinstance(self.beta, str):
            return self.beta
        s, a, o = family.template.states, len(task.spaces.actions), task.spaces.symbols
        h, k = task.longest + 1, task.episodes or episodes
        inside, outside = (k, k) if self.window == 1 else (1, k * h)
        size = h * (s * s * a + s * o)
        return size * math.log(s * a * o * h * inside) + math.log(outside / _FAILURE_PROBABILITY)

    def reported(self, family: Family, decision: rounds.Decision) -> dict[str, Any]:
        """A round's columns in the history, with the optimistic model's σ."""
        sigma = revealing(family.seen(decision.parameters), self.window)
        return {**decision.metrics, "sigma": sigma}

    def without_radius(self) -> "OMLE":
        """The settings that `decide` is compiled for. β is an argument of it."""
        return replaced(self, beta=None)

    def _default_radius(self, family: Family, episodes: Any) -> Any:
        """A radius of a few nats, widened by how far the best fit can outrun the truth.

        Every separate emission table is one more place where hidden states can fit noise. A model
        that needs those states for something real gives up that gain, and must still be in the set.
        """
        rows, steps = family.overfit()
        terms = 1, jnp.log(episodes), jnp.log(rows), steps
        return sum(weight * term for weight, term in zip(self.rules.radius, terms, strict=True))
