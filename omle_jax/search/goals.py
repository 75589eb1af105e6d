"""What a search over the confidence set maximises, in rewards mapped to [0, 1]."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.base.arrays import AnyArray, namespace, replaced
from omle_jax.families.base import Family, Parameters
from omle_jax.model.core import binned, joint, step_reward
from omle_jax.model.dynamics import Dynamics, dynamics, planning_task
from omle_jax.model.pomdp import POMDP, shortened, with_task
from omle_jax.model.spaces import Spaces, as_label
from omle_jax.planning.evaluation import Controller, controller_value
from omle_jax.planning.point_based import AlphaVectors, no_vectors, replan, softened

_SAMPLED_BELIEFS = 6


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
        model = planning_task(
            family.template, horizon, discount, reward, cost, covariates, like=like
        )
        self.horizon, self.discount = model.horizon or math.inf, model.discount
        self.covariates = covariates and tuple((n, as_label(own)) for n, own in covariates.items())
        self.bins = model.spaces if family.template.spaces.measured else None
        self.changes = {} if cost is None else {"cost": model.cost}
        if reward is not None:
            own = with_task(family.template, model.horizon or 1, reward=reward).reward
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
        """The inverse of `in_user_units`."""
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
    sampled: int = eqx.field(static=True, default=_SAMPLED_BELIEFS)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The uniform numbers that `slope` needs."""
        return self.objective.horizon, 3, self.sampled

    def start(self, family: Family, parameters: Parameters) -> AlphaVectors:
        """What `slope` remembers between calls."""
        return no_vectors(self.objective.dynamics(family.seen(parameters)), self.sampled)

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
