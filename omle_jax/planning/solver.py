"""Planning with a certificate: a policy, its exact value and a bound on every other policy's."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from omle_jax.base.arrays import is_traced
from omle_jax.base.checks import check_count, check_memory, check_number
from omle_jax.base.display import Summarised
from omle_jax.model.dynamics import Dynamics, dynamics
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP, Reward, step_tables, with_task
from omle_jax.planning.lower_bound import as_policy
from omle_jax.planning.schedule import Stop, refine
from omle_jax.planning.sweeps import Bounds

# With no size budget given, a sweep's beliefs and what is kept for them stay within these bytes.
WORKING_MEMORY = 1e9
_QUICK_SWEEPS, _QUICK_BELIEFS = 3, 32


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan(Summarised):
    """A policy and its certificate: the optimal value lies from `value` to `upper_bound`.

    Attributes:
        policy: A deterministic `Policy` in the model's spaces.
        value: Its exact expected return, in the rewards' units.
        upper_bound: No policy's expected return is higher.
        converged: Whether the gap between the two closed to the tolerance.
        status: Why planning stopped and, if the gap is open, what to try.
    """

    policy: Policy
    value: float
    upper_bound: float
    converged: bool
    status: str

    def _facts(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "upper bound": self.upper_bound,
            "horizon": self.policy.horizon,
            "nodes per step": self.policy.nodes,
            "status": self.status,
        }


def plan(
    model: POMDP,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
    tolerance: float = 1e-5,
    seconds: float | Literal["auto"] | None = "auto",
    beliefs: int | None = None,
) -> Plan:
    """The best policy found for `model`, with its exact value and an upper bound on the optimum.

    It refines both until their gap closes or a budget ends. It runs on the host in float64, so it
    cannot be traced.

    Args:
        model: The POMDP to plan in.
        horizon: The number of actions, in place of the model's.
        discount: In place of the model's.
        reward: Reward by observation, in place of the model's rewards.
        tolerance: Stop once `upper_bound - value` is at most this times `max(1, abs(value))`.
        seconds: The time budget. "auto" is 4 s to 20 s, by the size of the problem.
            None turns the clock off, and the same call then always gives the same plan.
        beliefs: The size budget: the most beliefs that a sweep draws for each step. Left out, it
            is as many as fit in about 1 GB.
    """
    began = time.monotonic()
    model = with_task(model, horizon, discount, reward, cost)
    assert model.horizon is not None
    if is_traced(model):
        raise ValueError("plan cannot run under jit, vmap or grad; plan outside, then use evaluate")
    tolerance = check_number("tolerance", tolerance)
    if seconds is None:
        budget = math.inf
    elif isinstance(seconds, str) and seconds == "auto":
        budget = _time_budget(model, model.horizon)
    else:
        budget = check_number("seconds", seconds)
    widest = _size_budget(model, model.horizon, beliefs)

    with _first_bounds(model, began + budget) as bounds:
        stop = refine(bounds, tolerance, widest, began + budget)

    gap = f"the policy is within {bounds.upper_bound - bounds.value:.3g} of optimal"
    status = {
        Stop.CLOSED: f"the gap closed: {gap}",
        Stop.TIME: f"the time budget of {budget:g} s ended; {gap}. Raise seconds to narrow that",
        Stop.SIZE: f"the size budget of {widest:,} beliefs a step ended; {gap}. "
        "Raise beliefs to narrow that",
    }[stop]
    policy = as_policy(bounds.nodes, bounds.start, model.spaces)
    return Plan(policy, bounds.value, bounds.upper_bound, stop is Stop.CLOSED, status)


@contextlib.contextmanager
def _first_bounds(model: POMDP, deadline: float) -> Iterator[Bounds]:
    process: Dynamics = dynamics(jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model))
    # The products are too small to gain from threads, whose spinning is slow on a busy host.
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield Bounds(process, deadline)


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """Finding the loaded libraries takes longer than a small plan, so it is done once."""
    return ThreadpoolController()


def _time_budget(model: POMDP, horizon: int) -> float:
    """Whole seconds, in step with the work of following one belief through every step."""
    work = horizon * model.states * len(model.spaces.actions) * model.spaces.symbols
    return min(max(work // 20_000, 4), 20)


def sized_plan(model: POMDP) -> Plan:
    """A plan under a size budget and no clock, so that the same key gives the same run."""
    return plan(model, beliefs=128, seconds=None, tolerance=1e-4)


def quick_plan(model: POMDP) -> tuple[Policy, float]:
    """A policy for one round of learning, and its exact value. No time goes on the upper bound."""
    with _first_bounds(model, math.inf) as bounds:
        for sweep in range(_QUICK_SWEEPS):
            before = bounds.value
            bounds.improve(_QUICK_BELIEFS)
            room = min(
                bounds.upper_bound - bounds.value, bounds.value - before if sweep else math.inf
            )
            if room <= 1e-3 * abs(bounds.value):
                break
    return as_policy(bounds.nodes, bounds.start, model.spaces), bounds.value


def _size_budget(model: POMDP, horizon: int, beliefs: int | None) -> int:
    """The most beliefs a step, having refused a problem or a budget that memory cannot hold."""
    states, actions, seen = model.states, len(model.spaces.actions), model.spaces.symbols
    # A belief leaves a point, a witness, a value vector and links, and sweeps add up to 4 times.
    per_belief = 4 * horizon * (4 * 8 * states + 4 * seen)
    step = 8 * actions * states * (3 * states + 2 * seen)
    if model.emission_given == "move":
        step += 8 * actions * states**2 * seen
    fixed = step * (horizon if step_tables(model) else 1) + actions * per_belief / 4
    fixed += 3 * 8 * actions * actions * states * seen
    what = f"planning {horizon:,} steps with {states:,} states"
    if beliefs is None:
        beliefs = max(1, int(WORKING_MEMORY / per_belief))
    else:
        what += f" and {check_count('beliefs', beliefs):,} beliefs a step"
    check_memory(what, fixed + beliefs * per_belief)
    return int(beliefs)
