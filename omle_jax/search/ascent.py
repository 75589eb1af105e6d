"""Penalised gradient ascent over a likelihood confidence set (Liu et al., eq. 3).

Each start climbs log-likelihood + η·value. EM's bound says what a step costs in likelihood before
it is taken, so η is solved for afresh at every step: the largest that stays inside the set, or,
from outside, that still closes in. The projection follows each step.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import AnyArray, choose, namespace, replaced, take
from omle_jax.families.base import Family, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.model.core import binned, joint, step_reward
from omle_jax.model.dynamics import Dynamics, dynamics, planning_task
from omle_jax.model.pomdp import POMDP, shortened, with_task
from omle_jax.model.spaces import Spaces, as_label
from omle_jax.planning.evaluation import Controller, controller_value
from omle_jax.planning.point_based import AlphaVectors, no_vectors, replan, softened
from omle_jax.search.em import Fits

_SAMPLED_BELIEFS = 6

_AIM = 0.98  # of β, so that rounding does not put an iterate outside
_MOMENTUM = 0.5
_SOFTEST = 0.5  # the largest share of uniform actions in a policy that is differentiated


class Objective(eqx.Module):
    """The task in which a family's models are valued, with its rewards mapped to [0, 1].

    So no tolerance of a search has a unit. Where an episode can end early, the 0 that is earned
    from then on is mapped too.

    Args:
        family: The models.
        horizon, discount, reward, cost, covariates: As for `plan`, in place of the models' own.
        like: A policy's spaces, whose bins cut the measurements. Left out, those of the template.

    Attributes:
        changes: The checked rewards and costs that replace a model's own.
        low: The reward that is mapped to 0.
        scale: The difference of rewards that is mapped to 1.
    """

    horizon: Any = eqx.field(static=True)
    discount: Any
    changes: dict[str, Any]
    low: Float[AnyArray, ""]
    scale: Float[AnyArray, ""]
    ends: bool = eqx.field(static=True)
    first_pays: bool = eqx.field(static=True)
    covariates: Any = eqx.field(static=True)
    bins: Spaces | None = eqx.field(static=True)

    def __init__(
        self,
        family: Family,
        horizon: Any = None,
        discount: Any = None,
        reward: Any = None,
        cost: Any = None,
        covariates: Any = None,
        like: Spaces | None = None,
    ) -> None:
        template = family.template
        model = planning_task(template, horizon, discount, reward, cost, covariates, like=like)
        self.horizon, self.discount = model.horizon or math.inf, model.discount
        self.covariates = covariates and tuple((n, as_label(own)) for n, own in covariates.items())
        self.bins = model.spaces if template.spaces.measured else None
        self.changes = {} if cost is None else {"cost": model.cost}
        if reward is not None:
            own = with_task(template, model.horizon or 1, reward=reward).reward
            self.changes |= {"reward": own, "hidden_reward": None}
        self.ends = model.spaces.ends or bool(model.terminal)
        self.first_pays = model.reward is not None and model.first_seen
        xp = namespace(model)
        paid = [step_reward(model), *[xp.asarray(joint(model).reward)] * self.first_pays]
        paid = xp.concatenate([*map(xp.ravel, paid), xp.zeros(int(self.ends), paid[0].dtype)])
        self.low = xp.asarray(paid.min())
        self.scale = xp.where(paid.max() > paid.min(), paid.max() - paid.min(), 1)

    def task(self, model: POMDP) -> POMDP:
        """A model of the family in this task, in the user's units."""
        model = replaced(model, discount=self.discount, horizon=None, **self.changes)
        if self.horizon == math.inf:
            return model
        return replaced(shortened(model, self.horizon), horizon=self.horizon)

    def planned(self, model: POMDP) -> POMDP:
        """The same as a policy meets it: at the covariates' values, and with readings in bins."""
        return binned(self.task(model).at(dict(self.covariates or ())), self.bins)

    def dynamics(self, model: POMDP) -> Dynamics:
        """The planner's view of a model that emits whole symbols, in mapped units."""
        # The planner pays 0 after an ending, so there the shift is made up for at the start.
        shift = 0 if self.ends else self.low

        def pay(reward: Array) -> Array:
            mapped = (reward - shift) / self.scale
            # Rounded, so that a change of units does not change a run by its last digits.
            return mapped + jax.lax.stop_gradient(jnp.round(mapped * 2**20) / 2**20 - mapped)

        process = dynamics(self.planned(model), pay)
        lift = (shift - self.low) / self.scale * self._payments
        return replaced(process, opening_reward=process.opening_reward + lift)

    def in_user_units(self, value: Any) -> Any:
        """A mapped return as the user counts it."""
        return value * self.scale + self.low * self._payments

    def in_mapped_units(self, value: Any) -> Any:
        return (value - self.low * self._payments) / self.scale

    @property
    def _payments(self) -> Any:
        if self.horizon == math.inf:
            return self.first_pays + 1 / (1 - self.discount)
        steps = namespace(self.discount).arange(self.horizon, dtype=self.low.dtype)
        return self.first_pays + (self.discount**steps).sum()


class BestPolicy(eqx.Module):
    """The value of a model's best policy: optimism."""

    objective: Objective

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The uniform numbers that `slope` needs."""
        return self.objective.horizon, 3, _SAMPLED_BELIEFS

    def start(self, family: Family, parameters: Parameters) -> AlphaVectors:
        """What `slope` remembers between calls."""
        return no_vectors(self.objective.dynamics(family.seen(parameters)), _SAMPLED_BELIEFS)

    def slope(
        self, family: Family, now: Parameters, last: AlphaVectors, noise: Array, softness: Array
    ) -> tuple[Parameters, Array, AlphaVectors]:
        """The gradient to climb, the goal's exact value, and the new memory.

        The gradient is that of a softened plan: a greedy one gives none to actions it never takes.
        """
        process, backward = jax.vjp(lambda now: self.objective.dynamics(family.seen(now)), now)
        policy, value, vectors = replan(process, last, noise)
        slope = jax.grad(controller_value)(process, softened(policy, softness))
        return backward(slope)[0], value, vectors


class FixedPolicy(eqx.Module):
    """The value of one policy, times `sign`: the ends of an interval."""

    objective: Objective
    policy: Controller
    sign: Float[AnyArray, ""]
    noise_shape = (0,)

    def start(self, family: Family, parameters: Parameters) -> None:
        """It needs no memory."""

    def slope(
        self, family: Family, now: Parameters, last: None, noise: Array, softness: Array
    ) -> tuple[Parameters, Array, None]:
        """As `BestPolicy.slope`."""

        def value(now: Parameters) -> Array:
            process = self.objective.dynamics(family.seen(now))
            return self.sign * controller_value(process, self.policy)

        return *jax.value_and_grad(value)(now)[::-1], None


Goal = BestPolicy | FixedPolicy


class Iterates(NamedTuple):
    """The models that a search checked, as `[stages, M]`.

    Attributes:
        score: The evidence for each: its log-likelihood, in a likelihood confidence set.
        value: The goal's exact value in each.
        allowed: Whether each is a valid, α-revealing model.
        merit: What decides between iterates of equal value.
        counts: The expected counts of each, in a likelihood confidence set.
    """

    parameters: Parameters
    score: Float[AnyArray, "stages M"]
    value: Float[AnyArray, "stages M"]
    allowed: Bool[AnyArray, "stages M"]
    merit: Float[AnyArray, "stages M"]
    counts: Any = None


class Optimum(NamedTuple):
    """The best model that a search verified to be in the set.

    Attributes:
        value: The goal's value in it; -inf if it is the fitted model, for want of any other.
        score: Its log-likelihood.
        reference: The best log-likelihood known, which the search may have raised.
        leaders: Each start's best iterate, best first: the next search's warm starts.
        likeliest: The parameters that reach `reference`.
        counts: The first leader's expected counts.
    """

    parameters: Parameters
    value: AnyArray
    score: AnyArray
    reference: AnyArray
    leaders: Parameters
    likeliest: Parameters
    counts: Any


def constrained_argmax(
    family: Family,
    goal: Goal,
    batch: Batch,
    fit: Fits,
    starts: Parameters,
    beta: AnyArray,
    key: Array,
    *,
    stages: int,
    steps: int,
    ties: Any = 0.0,
) -> Optimum:
    """Maximise the goal over the α-revealing models within `beta` of the best log-likelihood.

    `fit` is the one best fit. At each of the `stages` the goal replans, the iterates are checked,
    and `steps` steps are taken. `ties` is as for `verified`.
    """
    count, dtype = len(starts), starts.dtype
    kept: AnyArray = np.linspace(0.9, 0.3, count, dtype=dtype)

    def aim(now: Parameters, memory: Any, noise: Array, softness: Array) -> tuple:
        slope, value, memory = goal.slope(family, now, memory, noise, softness)
        return family.direction(now, slope), value, memory

    def stage(state: tuple, inputs: tuple) -> tuple[tuple, Iterates]:
        (climbers, best, memory), (index, noise, softness) = state, inputs
        first, allowed = climbers[:2]
        direction, value, memory = jax.vmap(aim)(first, memory, noise, softness)

        def iterate(done: Array, state: tuple) -> tuple:
            (now, allowed, plain, promised), best, checked = state
            scores, counts = family.expected_counts(now, batch)
            best = jnp.maximum(best, jnp.where(allowed, scores, -jnp.inf).max())
            # Allow for what the projection cost last time, which EM's bound does not foresee.
            needed = best - _AIM * beta + jnp.clip(promised - scores, 0, beta / 2) - scores
            step, gain = jax.vmap(family.ascend)(now, counts, direction, needed, kept)
            # The iterate that is checked must come from a plain step, whose gain is guaranteed.
            momentum = jnp.where((done == steps - 1) | (index == 0), 0, _MOMENTUM).astype(dtype)
            ahead = jax.vmap(family.extrapolate, (0, 0, None))(step, plain, momentum)
            climbers = *jax.vmap(family.project)(ahead, counts), step, scores + gain
            return climbers, best, choose(done == 0, (scores, counts), checked)

        blank = value, jnp.zeros((count, *fit.counts.shape), dtype)
        climbers, best, (scores, counts) = jax.lax.fori_loop(
            0, jnp.where(index == stages - 1, 1, steps), iterate, (climbers, best, blank)
        )
        merit = scores - jax.vmap(family.occam_penalty)(first, counts)
        return (climbers, best, memory), Iterates(first, scores, value, allowed, merit, counts)

    # Until they are projected, only a start that is the fit itself is known to be allowed.
    allowed = (starts == fit.parameters).reshape(count, -1).all(1) & jnp.isfinite(fit.objective)
    climbers = starts, allowed, starts, jnp.full(count, -jnp.inf, dtype)
    memory = jax.vmap(lambda start: goal.start(family, start))(starts)
    noise = jax.random.uniform(key, (stages, count, *goal.noise_shape), dtype)
    inputs = np.arange(stages), noise, annealed(stages, count).astype(dtype)
    iterates = jax.lax.scan(stage, (climbers, fit.log_likelihood, memory), inputs)[1]
    return verified(iterates, fit.parameters, fit.log_likelihood, beta, ties)


def annealed(stages: int, count: int) -> Float[np.ndarray, "stages M"]:
    """Each start's policy softness by stage. It reaches 0 with a third of the stages left."""
    spread = _SOFTEST * ((0.5 + 0.618 * np.arange(count)) % 1)
    return np.outer(np.maximum(1 - 1.5 * np.arange(stages) / stages, 0), spread)


def verified(
    iterates: Iterates, fitted: Parameters, reference: Array, beta: Any, ties: Any = 0.0
) -> Optimum:
    """The best iterate in the set. `fitted` scores `reference`, and is the fallback.

    Values that give up at most the share `ties` of the best one's gain over the first iterate count
    as equal, and their merit decides. On a lock many models reach the largest possible value, and
    most of them only by fitting noise.
    """
    usable = iterates.allowed & jnp.isfinite(iterates.value) & jnp.isfinite(iterates.score)
    scores = jnp.where(usable, iterates.score, -jnp.inf)
    likeliest = iterates.parameters[jnp.divmod(scores.argmax(), scores.shape[1])]
    likeliest = jnp.where(scores.max() > reference, likeliest, fitted)
    reference = jnp.maximum(reference, scores.max())
    inside = reference - scores <= beta
    values = jnp.where(inside, iterates.value, -jnp.inf)
    optimism = jnp.maximum(values.max() - iterates.value[0, 0], 0)
    values = jnp.fmin(values, values.max() - ties * optimism)
    # Iterates that are outside rank last, by how close they came.
    merit = jnp.where(inside, iterates.merit, scores)
    best = jnp.where(values == values.max(0), merit, -jnp.inf).argmax(0), jnp.arange(len(merit[0]))
    order = jnp.lexsort((-merit[best], -values[best]))
    leaders = take(iterates, (best[0][order], order))
    first = leaders.parameters[0], leaders.value[0], leaders.score[0]
    found = choose(inside.any(), first, (likeliest, -jnp.inf, reference))
    return Optimum(*found, reference, leaders.parameters, likeliest, take(leaders.counts, 0))
