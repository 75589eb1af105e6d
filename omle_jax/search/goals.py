"""What a search over the confidence set maximises."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from omle_jax.base.arrays import AnyArray
from omle_jax.families.space import ModelSpace, Parameters
from omle_jax.model.dynamics import dynamics
from omle_jax.model.symbols import step_reward
from omle_jax.planning.evaluation import Controller, controller_value
from omle_jax.planning.point_based import Sketch, blank_sketch, replan, softened


class Trail(NamedTuple):
    """The iterates that a search checked, as `[stages, M]`.

    Attributes:
        score: The evidence for each: its log-likelihood, in a likelihood confidence set.
        value: The goal's exact value in each.
        allowed: Whether each is a valid, α-revealing model.
        merit: What decides between iterates of equal value.
    """

    parameters: Parameters
    score: Float[AnyArray, "stages M"]
    value: Float[AnyArray, "stages M"]
    allowed: Bool[AnyArray, "stages M"]
    merit: Float[AnyArray, "stages M"]


class BestPolicy(eqx.Module):
    """The value of a model's best policy: optimism."""

    nodes: int = eqx.field(static=True)

    @classmethod
    def for_space(cls, space: ModelSpace) -> "BestPolicy":
        """With a node for every state and some for beliefs between them."""
        return cls(min(max(12, 2 * space.template.states), 32))

    def start(self, space: ModelSpace, parameters: Parameters) -> Sketch:
        """What `respond` remembers between calls."""
        return blank_sketch(dynamics(space.seen(parameters)), self.nodes)

    def respond(
        self, space: ModelSpace, parameters: Parameters, sketch: Sketch, key: Array, softness: Array
    ) -> tuple[Controller, Array, Sketch]:
        """The policy to differentiate, the goal's value, and the new memory.

        The policy is softened: a greedy one gives no gradient to actions that it never takes.
        """
        process = dynamics(space.seen(parameters))
        noise = jax.random.uniform(key, (process.horizon * 3 * self.nodes,), process.opening.dtype)
        policy, value, sketch = replan(process, sketch, noise.reshape(process.horizon, 3, -1))
        return softened(policy, softness), value, sketch

    def height(self, space: ModelSpace, parameters: Parameters, policy: Controller) -> Array:
        """What the search climbs."""
        return _log_margin(space, parameters, policy, 1.0)


class FixedPolicy(eqx.Module):
    """The value of one policy, times `sign`: the ends of an interval."""

    policy: Controller
    sign: Float[AnyArray, ""]

    def start(self, space: ModelSpace, parameters: Parameters) -> None:
        """It needs no memory."""

    def respond(
        self, space: ModelSpace, parameters: Parameters, memory: None, key: Array, softness: Array
    ) -> tuple[None, Array, None]:
        """As `BestPolicy.respond`."""
        return (
            None,
            self.sign * controller_value(dynamics(space.seen(parameters)), self.policy),
            None,
        )

    def height(self, space: ModelSpace, parameters: Parameters, policy: None) -> Array:
        """What the search climbs."""
        return _log_margin(space, parameters, self.policy, self.sign)


Goal = Any  # BestPolicy or FixedPolicy


def _log_margin(space: ModelSpace, parameters: Parameters, policy: Controller, sign: Any) -> Array:
    """The logarithm of how far the signed value is above the least that the rewards allow.

    On a lock the value is a product of small numbers, and its logarithm is far better scaled.
    """
    model = space.seen(parameters)
    process = dynamics(model)
    paid = jax.lax.stop_gradient(sign * step_reward(model))
    least = jnp.minimum(paid.reshape(len(paid), -1).min(1), 0)
    floor = jnp.broadcast_to(least, process.horizon).sum()
    if model.reward is not None:
        floor += jnp.minimum(jax.lax.stop_gradient(sign * jnp.atleast_2d(model.reward)[0]).min(), 0)
    margin = sign * controller_value(process, policy) - floor
    return jnp.log(jnp.maximum(margin, 0) + 1e-6 * jnp.abs(floor) + 1e-20)
