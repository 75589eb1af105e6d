"""A fixed log's confidence set: how good a policy may be, and the cautious and optimistic ones."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from omle_jax.analysis.revealing import revealing
from omle_jax.base.arrays import float_type, replaced, take
from omle_jax.base.checks import check_concrete, check_horizon, check_number, normal_quantile
from omle_jax.base.compilation import quick_jit
from omle_jax.base.display import Summarised
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.families.base import Family, Parameters
from omle_jax.families.custom import Custom
from omle_jax.families.model_class import check_class, constrained, public_model
from omle_jax.families.numeric import Numeric
from omle_jax.model.dynamics import Horizon, mixed
from omle_jax.model.parameters import reals_of, rows_of, with_rows
from omle_jax.model.policy import Policy, check_policy
from omle_jax.model.pomdp import POMDP, EmissionGiven, Reward
from omle_jax.model.spaces import Spaces
from omle_jax.offline.fitting import Search
from omle_jax.offline.log import checked_log
from omle_jax.offline.restarts import Settings, best_first, climbed, device_key, distinct, varied
from omle_jax.planning.evaluation import host_value, padded_controller
from omle_jax.planning.solver import sized_plan
from omle_jax.search.ascent import (
    BestPolicy,
    FixedPolicy,
    Goal,
    Objective,
    Optimum,
    constrained_argmax,
)

_argmax = quick_jit(constrained_argmax)

_STAGES, _STEPS = 10, 8  # replans in a search, and steps between them
_LEAST_SEARCHES, _MOST_SEARCHES = 3, 12
_SETTLED = 0.005  # of the distance that the value has moved from the fit's
_LEADERS, _RANDOM = 4, 3  # of a search's starts
_CANDIDATES, _MOST_NODES = 5, 256  # of a cautious policy


class ConfidenceSet:
    """The α-revealing models of a log, ranked by likelihood.

    Args:
        caller: The public function, for messages.
        task: `plan`'s horizon, discount, reward, cost and covariates.
        others: Further labels that the models must know: a policy's.

    Attributes:
        family: The models.
        objective: The task in which they are valued.
        fits: The likeliest found so far. A search that meets a likelier one updates them.
    """

    def __init__(
        self,
        caller: str,
        data: Episodes,
        key: Any,
        task: tuple[Any, ...],
        *,
        alpha: float = 0.0,
        window: int = 1,
        others: Spaces | None = None,
        **model_class: Any,
    ) -> None:
        instead = "log_likelihood and evaluate can be"
        check_concrete(caller, instead, data, key, task, model_class)
        check_episodes(data)
        states, given = model_class["states"], model_class["family"]
        check_class(**model_class | {"states": 1} if states is given is None else model_class)
        horizon, discount, reward, cost, covariates = task
        log, self._rng = checked_log(_widened(data, others, reward)), generator(key)
        length = 0 if horizon in (None, math.inf) else check_horizon(horizon)

        def family_with(size: int | None, form: Any) -> Family:
            family = log.family(length, **model_class | {"states": size, "emission_given": form})
            objective(family)  # which refuses a bad task before any fit
            return constrained(family, alpha, window)

        def objective(family: Family) -> Objective:
            own = horizon or family.template.horizon or int(data.steps.max())
            return Objective(family, own, discount, reward, cost, covariates, others)

        search = Search(log, Settings(), self._rng, family_with)
        if given is not None:
            found = search.run(family := family_with(None, None), [family.origin])
        else:
            by_size = search.compare(states and [states], log.forms(**model_class))
            found = search.best(by_size.values())
        self.family, self.fits = found.family, found.outcome.fits
        self._batch = log.batch(found.family)
        if isinstance(self.family, Numeric):
            # Only natural gradients ascend parameters that are not probabilities.
            model, rewards = found.fit.model, log.data.spaces.rewards
            self.family = Custom.of(found.fit.family, model, rewards, log.scales_for(model))
            starts = np.stack([self.family.origin] * Settings.restarts)
            self.fits = climbed(self.family, starts, self._batch, _STEPS)
        valued = self.family
        if reals_of(valued.template):
            valued = replaced(valued, template=valued.model(self.fits.parameters[0]))
        self.objective = objective(valued)

    def model(self, parameters: Parameters) -> POMDP:
        """A member in the task, as the user knows it."""
        return self.objective.task(public_model(self.family, parameters))

    def seen(self, parameters: Parameters | None = None) -> POMDP:
        """A member in the task, emitting whole symbols. Left out, the likeliest."""
        chosen = self.fits.parameters[0] if parameters is None else parameters
        return self.objective.planned(self.family.seen(chosen))

    def bound(self, policy: Policy, beta: float, sign: int) -> tuple[float, Parameters]:
        """The policy's largest or, by `sign`, smallest value, and the model that gives it."""
        fitted, objective = self.seen(), self.objective
        controller = padded_controller(policy, fitted, 16)
        goal = FixedPolicy(objective, controller, np.asarray(sign, float_type()))
        value = sign * objective.in_mapped_units(host_value(fitted, policy))
        parameters = self.extreme(goal, beta, value).parameters
        return host_value(self.seen(parameters), policy), parameters

    def extreme(self, goal: Goal, beta: float, fitted_value: float) -> Optimum:
        """The goal's largest value within `beta` of the best log-likelihood.

        Values, with `fitted_value` that of the best fit, are in the objective's mapped units.
        """
        found = self._search(goal, beta, None)
        for done in range(2, _MOST_SEARCHES + 1):
            if found.reference > self.fits.log_likelihood[0] + 0.02 * beta:
                starts = np.concatenate([found.likeliest[None], self.fits.parameters[:-1]])
                self.fits = best_first(climbed(self.family, starts, self._batch, 200))
                found = self._search(goal, beta, found)
                continue
            last, found = found, self._search(goal, beta, found)
            rise = float(found.value) - float(last.value)
            if rise < 0 and found.reference - last.score <= beta:
                leaders = np.concatenate([last.parameters[None], found.leaders[:-1]])
                found = last._replace(reference=found.reference, leaders=leaders)
            if done >= _LEAST_SEARCHES and not rise > _SETTLED * abs(found.value - fitted_value):
                break
        return found

    def _search(self, goal: Goal, beta: float, last: Optimum | None) -> Optimum:
        """From the best fits, the `last` leaders, neighbours of the best fit and random models."""
        family, count = self.family, Settings.restarts
        afresh = np.arange(count) >= count - _RANDOM
        starts = varied(family, take(self.fits, np.zeros(count, int)), afresh, self._rng)
        kept = [self.fits.parameters[0], *(family.soften(p, 0.05) for p in distinct(self.fits)[:2])]
        if last is not None:
            kept += [last.leaders[0], *(family.soften(p, 0.02) for p in last.leaders[:_LEADERS])]
        starts[: len(kept)] = kept
        radius, key = np.asarray(beta, float_type()), device_key(self._rng)
        return jax.device_get(
            _argmax(
                family, goal, self._batch, take(self.fits, 0), starts, radius, key,
                stages=_STAGES, steps=_STEPS,
            )
        )  # fmt: skip


def _widened(data: Episodes, others: Spaces | None, reward: Any) -> Episodes:
    """The episodes in spaces that also hold what a policy or a reward table knows of."""
    spaces = data.spaces
    if isinstance(spaces.observations, range) and np.ndim(reward) > 0:
        count = max(len(spaces.observations), np.shape(reward)[-1])
        spaces = dataclasses.replace(spaces, observations=range(count))
        data = replaced(data, spaces=spaces)
    if others is None:
        return data
    alike = (others.channels is None) == (spaces.channels is None)
    others = dataclasses.replace(
        others if alike and not spaces.measured else spaces,
        covariates=spaces.covariates,
        actions=others.actions,
        rewards=spaces.rewards and (others.rewards or spaces.rewards),
        ends=False,
    )
    return data + replaced(data[:0], spaces=others)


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
    covariates: Any = None,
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
    task = policy.horizon if horizon is None else horizon, discount, reward, cost, covariates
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
        low, high = (allowed.bound(policy, beta, sign)[0] for sign in (-1, 1))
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
    covariates: Any = None,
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
        "cautious", data, key, (horizon, discount, reward, cost, covariates),
        states=states, stationary=stationary, emission_given=emission_given, family=family,
    )  # fmt: skip
    policy, worst_cases, candidates = sized_plan(allowed.seen()).policy, [], []
    for _ in range(_CANDIDATES):
        value, parameters = allowed.bound(policy, beta, -1)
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
    covariates: Any = None,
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
        "optimistic", data, key, (horizon, discount, reward, cost, covariates), alpha=alpha,
        window=window, states=states, stationary=stationary, emission_given=emission_given,
        family=family,
    )  # fmt: skip
    fitted_value = allowed.objective.in_mapped_units(sized_plan(allowed.seen()).value)
    found = allowed.extreme(BestPolicy(allowed.objective), beta, fitted_value)
    planned, model = sized_plan(allowed.seen(found.parameters)), allowed.model(found.parameters)
    gap = float(found.reference - found.score)
    sigma = revealing(allowed.seen(found.parameters) if reals_of(model) else model, window)
    return Optimistic(model, planned.policy, planned.value, gap, sigma)
