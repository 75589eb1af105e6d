"""Planning with a certificate: a policy, its exact value and a bound on every other policy's."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from threadpoolctl import ThreadpoolController

from omle_jax.base.checks import check_concrete, check_number
from omle_jax.base.display import Summarised
from omle_jax.model.dynamics import goes_on_for_ever, planning_task
from omle_jax.model.policy import Horizon, Policy
from omle_jax.model.pomdp import POMDP, Reward, check_model
from omle_jax.model.spaces import Labels
from omle_jax.planning.budgets import size_budget, time_budget
from omle_jax.planning.finite import FiniteBounds
from omle_jax.planning.problem import Problem
from omle_jax.planning.schedule import Stop, check_clock, refine


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan(Summarised):
    """A policy and its certificate: the optimal value lies from `value` to `upper_bound`.

    Attributes:
        policy: A deterministic `Policy` in the model's spaces.
        value: Its exact expected return, in the rewards' units.
        upper_bound: No policy's expected return is higher.
        converged: Whether the gap between the two closed to the tolerance.
        status: Why planning stopped and, if the gap is open, what to try.
        alpha_vectors: `[N, S]`, values by state from the first action on. With no horizon, row n
            is the policy's node n. None is as good as another in every state.
        alpha_actions: `[N]`, the index of the action that each starts with.
        state_labels: The model's, for the vectors' columns.
    """

    policy: Policy
    value: float
    upper_bound: float
    converged: bool
    status: str
    alpha_vectors: np.ndarray
    alpha_actions: np.ndarray
    state_labels: Labels

    def _facts(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "upper bound": self.upper_bound,
            "horizon": self.policy.horizon,
            "nodes" if self.policy.horizon == math.inf else "nodes per step": self.policy.nodes,
            "status": self.status,
        }


def plan(
    model: POMDP,
    *,
    horizon: Horizon | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
    tolerance: float = 1e-5,
    seconds: float | Literal["auto"] | None = "auto",
    beliefs: int | None = None,
    watch: Callable[[float, float], None] | None = None,
) -> Plan:
    """`run.searches.plan` without its progress bar.

    `watch` is told the value and the upper bound before each round. Only a search that is watched
    has a person waiting for it, so only there does an interrupt give the best plan so far.
    """
    began = time.monotonic()
    check_model(model)
    if horizon is None and goes_on_for_ever(model, discount, reward):
        horizon = math.inf
    model = planning_task(model, horizon, discount, reward, cost)
    check_concrete("plan", "plan outside, then use evaluate", model)
    tolerance, budget = check_number("tolerance", tolerance), time_budget(model, seconds)
    widest, memory = size_budget(model, beliefs)
    deadline = began + budget

    def check() -> None:
        check_clock(deadline - bounds.reserve)

    # The products are too small to gain from threads, whose spinning is slow on a busy host.
    with _thread_pools().limit(limits=1, user_api="blas"):
        problem = Problem(model)
        if model.horizon is None:
            from omle_jax.planning.discounted import DiscountedBounds

            bounds: Any = DiscountedBounds(problem, check, tolerance, memory)
        else:
            bounds = FiniteBounds(problem, check)

        def report() -> None:
            if watch is not None:
                watch(problem.returned(bounds.value), problem.returned(bounds.upper_bound))

        stop, width = Stop.INTERRUPT, 0
        with contextlib.suppress(*[KeyboardInterrupt] if watch and not model.horizon else []):
            stop, width = refine(bounds, tolerance, problem.spread, widest, deadline, report)
        policy, value, vectors, actions = bounds.result(model.spaces)

    # Rounding can leave a closed bound a hair to either side of the value.
    bound = value if bounds.upper_bound < value + 1e-13 * abs(value) else bounds.upper_bound
    value, upper_bound = problem.returned(value), problem.returned(bound)
    gap = f"the policy is within {upper_bound - value:.3g} of optimal"
    status = {
        Stop.CLOSED: f"the gap closed: {gap}",
        Stop.TIME: f"the time budget of {budget:g} s ended; {gap}. Raise seconds to narrow that",
        Stop.SIZE: f"the size budget of {width:,} beliefs a step ended; {gap}. "
        "Raise beliefs to narrow that",
        Stop.INTERRUPT: f"interrupted; {gap}",
    }[stop]
    alphas = problem.by_state(vectors), actions.astype(int), model.state_labels
    return Plan(policy, value, upper_bound, stop is Stop.CLOSED, status, *alphas)


def sized_plan(model: POMDP) -> Plan:
    """A plan under a size budget and no clock, so that the same key gives the same run."""
    return plan(model, beliefs=128 if model.horizon else 16, seconds=None, tolerance=1e-4)


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """Finding the loaded libraries takes longer than a small plan, so it is done once."""
    return ThreadpoolController()
