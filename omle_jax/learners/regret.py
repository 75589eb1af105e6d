"""Exact regret, for runs whose environment is a model. A learner never sees any of this."""

from collections.abc import Mapping
from typing import Any

from omle_jax.learners.protocol import Proposal
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.planning.evaluation import host_value
from omle_jax.planning.solver import plan

_BELIEFS = 256
_TOLERANCE = 1e-5


class RegretMeter:
    """Scores policies against the best of an agent that is told as much as the learner is."""

    def __init__(self, model: POMDP) -> None:
        self._model = model
        # A size budget and no clock, so that a resumed run scores as an unbroken one does.
        best = plan(model, beliefs=_BELIEFS, seconds=None, tolerance=_TOLERANCE)
        self._optimum = best.value
        self._bound = best.value if best.converged else best.upper_bound

    def value(self, policy: Policy) -> float:
        """A policy's exact expected return."""
        return host_value(self._model, policy)

    def score(self, proposal: Proposal, last: Mapping[str, Any]) -> dict[str, float]:
        """A round's columns of the history, given the last round's."""
        parts = zip(proposal.policies, proposal.episodes, strict=True)
        earned = sum(int(count) * self.value(policy) for policy, count in parts)
        played = int(sum(proposal.episodes))
        return {
            "value": earned / played,
            "optimal_value": self._optimum,
            "regret": last.get("regret", 0.0) + max(played * self._optimum - earned, 0.0),
            "regret_high": last.get("regret_high", 0.0) + max(played * self._bound - earned, 0.0),
        }
