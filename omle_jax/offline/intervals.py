"""How good a policy may be, judged from a fixed log, and the policy whose worst case is best."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.base.checks import check_concrete, normal_quantile
from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Parameters
from omle_jax.model.family import rows_of, with_rows
from omle_jax.model.mixture import mixed
from omle_jax.model.policy import Horizon, Policy, check_policy
from omle_jax.model.pomdp import POMDP, EmissionGiven, Reward
from omle_jax.offline.confidence_set import ConfidenceSet
from omle_jax.planning.evaluation import host_value, padded_controller
from omle_jax.planning.solver import sized_plan
from omle_jax.search.goals import FixedPolicy

_CANDIDATES, _MOST_NODES = 5, 256


@dataclasses.dataclass(frozen=True, repr=False)
class Interval(Summarised):
    """What `value_interval` returns, in the rewards' units.

    Attributes:
        low: The policy's smallest value found in the confidence set.
        high: Its largest.
        estimate: Its value in the best-fitting model.
        level: The nominal coverage.
    """

    low: float
    high: float
    estimate: float
    level: float

    def _facts(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Cautious(Summarised):
    """What `cautious` returns.

    Attributes:
        policy: The candidate whose smallest value over the confidence set was largest.
        value: That smallest value.
        model: The model in which the policy has it.
    """

    policy: Policy
    value: float
    model: POMDP

    def _facts(self) -> dict[str, Any]:
        return {"worst-case value": self.value, "horizon": self.policy.horizon}


def value_interval(
    data: Episodes,
    policy: Policy,
    *,
    key: jax.Array,
    states: int | None = None,
    level: float = 0.95,
    stationary: bool = True,
    emission_given: EmissionGiven | None = None,
    family: Any = None,
    horizon: Horizon | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
) -> Interval:
    """A profile-likelihood interval for the expected return of `policy`, from a log.

    Its ends are the policy's extreme values over the models within χ²₁(level) / 2 nats of the best
    fit. Coverage is approximate, and assumes that the model class is right, that the logged actions
    depended only on what was logged, and that the policy was not chosen on these episodes. The
    model class is given as for `fit`, and the task as for `plan`; `horizon` defaults to the
    policy's, which may be `math.inf`.
    """
    check_concrete("value_interval", "evaluate can be", policy, level)
    beta = normal_quantile(level) ** 2 / 2
    check_policy(policy, horizon or 1)
    task = policy.horizon if horizon is None else horizon, discount, reward, cost
    allowed = ConfidenceSet(
        "value_interval", data, key, task, others=policy.spaces,
        states=states, stationary=stationary, emission_given=emission_given, family=family,
    )  # fmt: skip
    reference = -np.inf
    # Both ends must be measured from one best fit, so a better one starts them again.
    for _ in range(3):
        if allowed.fits.log_likelihood[0] <= reference + 0.1 * beta:
            break
        reference = allowed.fits.log_likelihood[0]
        low, high = (_extreme(allowed, policy, beta, sign)[0] for sign in (-1, 1))
    estimate = host_value(allowed.seen(), policy)
    return Interval(min(low, estimate), max(high, estimate), estimate, level)


def cautious(
    data: Episodes,
    *,
    key: jax.Array,
    states: int | None = None,
    level: float = 0.95,
    stationary: bool = True,
    emission_given: EmissionGiven | None = None,
    family: Any = None,
    horizon: Horizon | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
) -> Cautious:
    """A policy for a fixed log that avoids what the log says little about.

    It approximates the policy whose smallest value over `value_interval`'s confidence set is
    largest. The first candidate is the best fit's plan; each next one is planned against the
    models that were worst for those before it. The policy is chosen on these episodes, so `value`
    is not a confidence bound at `level`. The arguments are `value_interval`'s; `horizon` defaults
    to the longest episode's, and may be `math.inf`.
    """
    beta = normal_quantile(level) ** 2 / 2
    allowed = ConfidenceSet(
        "cautious", data, key, (horizon, discount, reward, cost),
        states=states, stationary=stationary, emission_given=emission_given, family=family,
    )  # fmt: skip
    policy, worst_cases, candidates = sized_plan(allowed.seen()).policy, [], []
    for _ in range(_CANDIDATES):
        value, parameters = _extreme(allowed, policy, beta, -1)
        candidates.append(Cautious(policy, value, allowed.model(parameters)))
        worst_cases.append(allowed.seen(parameters))
        planned = sized_plan(mixed(worst_cases, [1 / len(worst_cases)] * len(worst_cases)))
        # No policy's worst case beats the best mean over these models.
        if planned.value <= max(c.value for c in candidates) + 1e-3 * allowed.objective.scale:
            break
        policy = planned.policy
        if policy.horizon == math.inf and policy.nodes > _MOST_NODES:
            # Telling the models apart for ever takes too many nodes, so plan for their mean.
            mean = jax.tree.map(lambda *tables: np.mean(tables, 0), *map(rows_of, worst_cases))
            policy = sized_plan(with_rows(worst_cases[0], mean)).policy
    return max(candidates, key=lambda candidate: candidate.value)


def _extreme(
    allowed: ConfidenceSet, policy: Policy, beta: float, sign: int
) -> tuple[float, Parameters]:
    """The policy's largest or, by `sign`, smallest value, and the model that gives it."""
    fitted, objective = allowed.seen(), allowed.objective
    goal = FixedPolicy(
        objective, padded_controller(policy, fitted, 16), np.asarray(sign, float_type())
    )
    found = allowed.extreme(
        goal, beta, sign * objective.in_mapped_units(host_value(fitted, policy))
    )
    return host_value(allowed.seen(found.parameters), policy), found.parameters
