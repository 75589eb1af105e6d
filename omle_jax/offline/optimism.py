"""The best model that a log still allows, and its policy."""

import dataclasses
import math
from typing import Any

import jax

from omle_jax.analysis.revealing import revealing
from omle_jax.base.checks import check_number
from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP, EmissionGiven, Reward
from omle_jax.offline.confidence_set import ConfidenceSet
from omle_jax.planning.solver import sized_plan
from omle_jax.search.goals import BestPolicy


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Optimistic(Summarised):
    """What `optimistic` returns.

    Attributes:
        model: A model that was verified to lie in the confidence set.
        policy: Its plan.
        value: That policy's exact expected return in that model.
        gap: How far the model's log-likelihood is below the best found, in nats; at most `beta`.
        sigma: The model's revealing strength; at least `alpha`.
    """

    model: POMDP
    policy: Policy
    value: float
    gap: float
    sigma: float

    def _facts(self) -> dict[str, Any]:
        return {"value": self.value, "likelihood gap": self.gap, "sigma": self.sigma}


def optimistic(
    data: Episodes,
    *,
    beta: float,
    key: jax.Array,
    states: int | None = None,
    alpha: float = 0.0,
    window: int = 1,
    stationary: bool = True,
    emission_given: EmissionGiven | None = None,
    family: Any = None,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
) -> Optimistic:
    """The model of highest value found in a log's confidence set, and its plan.

    The set holds the `alpha`-revealing models whose log-likelihood is within `beta` nats of the
    best such model's. The log is fitted from scratch, and the search is repeated until the value
    stops rising. It is local, so its value is a lower bound on the true maximum. This is eq. 3 of
    Liu et al. alone: a round of `OMLE` searches once, from its last round's models, and hedges its
    plan. The model class is given as for `fit`, and the task as for `plan`; `horizon` must be
    finite, and defaults to the longest episode's.
    """
    beta = check_number("beta", beta)
    if horizon == math.inf:
        raise ValueError("optimistic needs a finite horizon; pass horizon=, the number of actions")
    allowed = ConfidenceSet(
        "optimistic", data, key, (horizon, discount, reward, cost), alpha=alpha, window=window,
        states=states, stationary=stationary, emission_given=emission_given, family=family,
    )  # fmt: skip
    fitted_value = allowed.objective.in_mapped_units(sized_plan(allowed.seen()).value)
    found = allowed.extreme(BestPolicy(allowed.objective), beta, fitted_value)
    planned, model = sized_plan(allowed.seen(found.parameters)), allowed.model(found.parameters)
    gap = float(found.reference - found.score)
    return Optimistic(model, planned.policy, planned.value, gap, revealing(model, window))
