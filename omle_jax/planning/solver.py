"""Planning with a certificate: a policy, its exact value and a bound on every other policy's."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from omle_jax.base.checks import check_concrete, check_count, check_memory, check_number
from omle_jax.base.display import Summarised
from omle_jax.model.dynamics import goes_on_for_ever, planning_task
from omle_jax.model.policy import Horizon, Policy
from omle_jax.model.pomdp import POMDP, Reward, check_model, step_tables
from omle_jax.model.spaces import Labels
from omle_jax.planning.finite import FiniteBounds
from omle_jax.planning.numerics import OutOfTime, until
from omle_jax.planning.problem import Problem, is_sparse
from omle_jax.planning.sampling import NARROWEST, belief_bytes

# With no size budget given, the process stays within about this many bytes, of which Python and
# its libraries take the second figure. Planning gets the third even where the model takes all.
MEMORY, _LIBRARIES, _LEAST_MEMORY = 1e9, 3.2e8, 1.5e8
# With no horizon, a sweep counts as this many steps at the most.
_LONGEST = 100
# The first bounds may end this many seconds after the time budget.
GRACE = 1.0
# A round counts as at least this long, so the clock has no say in a small problem's plan.
SHORTEST_ROUND = 0.1
# Closing the gap with a better policy is worth this many times closing it with a better bound.
POLICY_WORTH = 3
# However little they pay, improving and tightening get these shares of the time.
LEAST_SHARES = 0.25, 0.1


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan(Summarised):
    """A policy and its certificate: the optimal value lies from `value` to `upper_bound`.

    Attributes:
        policy: A deterministic `Policy` in the model's spaces.
        value: Its exact expected return, in the rewards' units.
        upper_bound: No policy's expected return is higher, if it sees readings in the same bins.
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
    covariates: Any = None,
    bins: int | None = None,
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
    best = (
        "the best that sees the readings in the same bins" if model.spaces.measured else "optimal"
    )
    model = planning_task(model, horizon, discount, reward, cost, covariates, bins=bins)
    check_concrete("plan", "plan outside, then use evaluate", model)
    tolerance, budget = check_number("tolerance", tolerance), time_budget(model, seconds)
    widest, memory = size_budget(model, beliefs)
    deadline = began + budget

    # The products are too small to gain from threads, whose spinning is slow on a busy host.
    with _thread_pools().limit(limits=1, user_api="blas"):
        # A budget that the user did not choose is no reason to refuse, nor to skip the first sweep.
        chosen = not isinstance(seconds, str)
        latest = deadline + GRACE if chosen else math.inf
        problem, bounds = _first_bounds(model, tolerance, memory, latest)

        def report() -> None:
            if watch is not None:
                watch(problem.returned(bounds.value), problem.returned(bounds.upper_bound))

        stop, width = "interrupt", 0
        with contextlib.suppress(*[KeyboardInterrupt] if watch and not model.horizon else []):
            stop, width = refine(
                bounds, tolerance, problem.spread, widest, deadline, chosen, report
            )
        policy, value, vectors, actions = bounds.result(model.spaces)

    # Rounding can leave a closed bound a hair to either side of the value.
    bound = value if bounds.upper_bound < value + 1e-13 * abs(value) else bounds.upper_bound
    value, upper_bound = problem.returned(value), problem.returned(bound)
    gap = f"the policy is within {upper_bound - value:.3g} of {best}"
    status = {
        "closed": f"the gap closed: {gap}",
        "time": f"the time budget of {budget:g} s ended; {gap}. Raise seconds to narrow that",
        "size": f"the size budget of {width:,} beliefs a step ended; {gap}. "
        "Raise beliefs to narrow that",
        "interrupt": f"interrupted; {gap}",
    }[stop]
    alphas = problem.by_state(vectors), actions.astype(int), model.state_labels
    return Plan(policy, value, upper_bound, stop == "closed", status, *alphas)


def _first_bounds(
    model: POMDP, tolerance: float, memory: float, deadline: float
) -> tuple[Problem, Any]:
    # Only layers follow tables that change with the step. With no horizon cycles earn more: in 4 s
    # on `tiger-grid` 2.30, against 2.16 for 150 layers.
    try:
        with until(deadline):
            problem = Problem(model)
            if model.horizon is not None:
                return problem, FiniteBounds(problem)
            from omle_jax.planning.discounted import DiscountedBounds

            return problem, DiscountedBounds(problem, tolerance, memory)
    except OutOfTime:
        raise ValueError(
            f"{_described(model)} needs more time than seconds= allows, even for its first bounds; "
            "raise seconds, or leave it out"
        ) from None


def sized_plan(model: POMDP) -> Plan:
    """A plan under a size budget and no clock, so that the same key gives the same run."""
    return plan(model, beliefs=128 if model.horizon else 16, seconds=None, tolerance=1e-4)


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """Finding the loaded libraries takes longer than a small plan, so it is done once."""
    return ThreadpoolController()


def time_budget(model: POMDP, seconds: Any) -> float:
    """The user's seconds. "auto" is in step with following one belief through every step."""
    if seconds is None:
        return math.inf
    if not (isinstance(seconds, str) and seconds == "auto"):
        return check_number("seconds", seconds)
    work = _steps(model) * model.states * len(model.spaces.actions) * model.spaces.symbols
    return min(max(work // 20_000, 4), 20)


def size_budget(model: POMDP, beliefs: int | None) -> tuple[int, float]:
    """The most beliefs a step, and the bytes for them. What memory cannot hold is refused."""
    states, actions, seen = model.states, len(model.spaces.actions), model.spaces.symbols
    steps = _steps(model)
    if model.horizon is None:
        per_belief = steps * belief_bytes(states, seen)
    else:
        # At each step a belief leaves a point, a witness, a vector and links, from several sweeps.
        # While one step is worked on, it holds many more for a moment.
        per_belief = (4 * steps + 8) * (32 * states + 4 * seen + 32)
    step = 8 * actions * states * (2 * seen + (0 if is_sparse(model.transition) else 3 * states))
    if model.emission_given == "move":
        step += 8 * actions * states**2 * seen
    fixed = step * (steps if step_tables(model) else 1) + actions * per_belief / 4
    fixed += 3 * 8 * actions * actions * states * seen

    what = _described(model)
    if beliefs is not None:
        beliefs = check_count("beliefs", beliefs)
        check_memory(f"{what} and {beliefs:,} beliefs a step", fixed + beliefs * per_belief)
        return beliefs, max(MEMORY, 2 * beliefs * per_belief)
    held = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(model))
    memory = max(MEMORY - _LIBRARIES - held - step, _LEAST_MEMORY)
    check_memory(what, fixed + max(memory, per_belief))
    # With no horizon, the bounds keep count of their own memory.
    return max(1, int(memory / per_belief)) if model.horizon else 1 << 30, memory


def _described(model: POMDP) -> str:
    steps = f"{model.horizon:,} steps" if model.horizon else "for ever"
    return f"planning {steps} with {model.states:,} states"


def _steps(model: POMDP) -> int:
    return model.horizon or min(math.ceil(3 / (1 - float(model.discount))), _LONGEST)


class Bounds(Protocol):
    """A policy's value and a bound on every other's, in mapped rewards.

    Each round returns whether memory has room for a wider one. At the size budget, a kind of round
    ends once `patience` of them have each closed less than the share `useful` of the gap.
    """

    patience: int
    useful: float
    value: float
    upper_bound: float
    precision: float  # a gap that rounding alone can leave
    reserve: float  # about how many seconds the result will take, once the rounds have ended

    def wider(self, width: int, tightens: bool) -> int:
        """The width of the round after one of `width`."""

    def improve(self, width: int) -> bool:
        """Look for a better policy."""

    def tighten(self, width: int, slack: float) -> bool:
        """Lower the upper bound, leaving out what cannot add more than `slack` to the return."""


@dataclasses.dataclass
class _Track:
    """One kind of round: the width of its next one, and how the last ones went."""

    tightens: bool
    wanted: int
    patience: int
    width: int = 0
    seconds: float = 0.0
    spent: float = 0.0
    rate: float = math.inf

    def next_width(self, seconds_left: float) -> int:
        """The width to run at, or 0 if no round is worthwhile or would end in time."""
        if not self.patience:
            return 0
        if not self.seconds or math.isinf(seconds_left):
            return self.wanted
        # Cost grows at most as the width squared. A round cut short is wasted, hence the margin.
        growth = math.sqrt(0.8 * max(seconds_left, 0) / self.seconds)
        return min(self.wanted, math.ceil(growth * self.width)) if growth > 0.5 else 0


def refine(
    bounds: Bounds,
    tolerance: float,
    spread: float,
    widest: int,
    deadline: float,
    strict: bool,
    report: Callable[[], None],
) -> tuple[str, int]:
    """Run ever wider rounds. Returns why they ended ("closed", "time" or "size") and their width.

    The next round is of the kind that has lately closed more of the gap in a second. With an
    infinite `deadline` the clock affects nothing. Unless it is `strict`, the first round ends
    whenever it does. `spread` is `Problem.spread`.
    """
    blind, informed = bounds.value, bounds.upper_bound

    def gap() -> float:
        return bounds.upper_bound - bounds.value

    def allowed() -> float:
        # The rewards' range is 1, but one large penalty must not excuse a wide gap.
        to_gain = max(bounds.upper_bound - blind, (informed - blind) / 10)
        at_stake = min(1, to_gain, max(spread, informed - bounds.value))
        return max(tolerance * at_stake, bounds.precision)

    tracks = [_Track(kind, min(NARROWEST, widest), bounds.patience) for kind in (False, True)]
    stop = "closed"
    # Even where a blind policy is optimal, one round makes it respond to what it sees.
    while gap() > allowed() or not tracks[0].width:
        report()
        began, before, spent = time.monotonic(), gap(), sum(track.spent for track in tracks)
        left = deadline - began - bounds.reserve
        able = [track for track in tracks if track.next_width(left)]
        if not able:
            stop = "time" if any(track.patience for track in tracks) else "size"
            break
        track = max(able, key=lambda t: (t.spent < LEAST_SHARES[t.tightens] * spent, t.rate))
        width = track.next_width(left)
        slack = allowed() / 2
        try:
            with until(deadline - bounds.reserve if strict or tracks[0].width else math.inf):
                room = bounds.tighten(width, slack) if track.tightens else bounds.improve(width)
        except OutOfTime:
            stop = "time"
            break
        track.width, track.seconds = width, time.monotonic() - began
        cost = SHORTEST_ROUND if math.isinf(deadline) else max(track.seconds, SHORTEST_ROUND)
        gain = max(before - gap(), 0) / max(before, bounds.precision)
        rate = gain / cost * (1 if track.tightens else POLICY_WORTH)
        track.rate = (track.rate + rate) / 2 if track.spent else rate
        track.spent += cost
        track.wanted = min(bounds.wider(width, track.tightens), widest) if room else width
        track.patience -= track.wanted == width and gain < bounds.useful
    return "closed" if gap() <= allowed() else stop, tracks[0].width
