"""The exact expected return of a policy in a model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from omle_jax.model.arrays import at_step, contract
from omle_jax.model.dynamics import Dynamics, dynamics
from omle_jax.model.policy import Policy, check_policy, in_spaces
from omle_jax.model.pomdp import POMDP, Reward, check_model, with_task
from omle_jax.model.symbols import emitting


def evaluate(
    model: POMDP,
    policy: Policy,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
) -> Float[Array, ""]:
    """The exact expected return of `policy` in `model`, in the rewards' units.

    It works under `jit`, `vmap` and `grad`. The policy may come from any model with the same
    spaces. `horizon`, `discount` and `reward` override the model's; a model with no horizon takes
    the policy's.
    """
    check_model(model)
    check_policy(policy, 1)
    if horizon is None and model.horizon is None:
        horizon = policy.horizon
    # Hidden rewards become symbols first: the policy still reads them when `reward` replaces them.
    model = with_task(emitting(model, policy.spaces.rewards), horizon, discount, reward)
    process = dynamics(model)
    check_policy(policy, process.horizon)
    return policy_value(process, in_spaces(policy, model.spaces))


@jax.jit
def policy_value(process: Dynamics, policy: Policy) -> Float[Array, ""]:
    """The value of a policy that is already indexed as the model is."""
    last = process.horizon - 1

    def back_up(values: Float[Array, "N S"], step: Array) -> tuple[Float[Array, "N S"], None]:
        successor = policy.successor[step, :, :, :-1]
        ahead = values[successor.reshape(*successor.shape[:2], -1)]
        by_action = at_step(process.reward, step) + process.discount * expected(
            process, step, ahead
        )
        return (policy.action_probs[step][..., None] * by_action).sum(1), None

    values = contract("na,as->ns", policy.action_probs[last], at_step(process.reward, last))
    if last:
        values = jax.lax.scan(back_up, values, jnp.arange(last), reverse=True)[0]
    seen = len(process.opening) == policy.opening.shape[1] - 1
    first = policy.opening[:, :-1] if seen else policy.opening[:, -1:]
    total = (policy.weights[:, None, None] * process.opening * values[first]).sum()
    return process.opening_reward + total


def expected(
    process: Dynamics, step: Array, ahead: Float[Array, "N #A seen S"]
) -> Float[Array, "N A S"]:
    """Carry values of (what is seen, next state) back through one step, for every action."""
    transition, emission = at_step(process.transition, step), at_step(process.emission, step)
    if emission.shape[1] > 1:
        ahead = jnp.broadcast_to(ahead, (len(ahead), len(transition), *ahead.shape[2:]))
        return contract("asty,nayt->nas", transition[..., None] * emission, ahead)
    arrived = (jnp.swapaxes(emission[:, 0], 1, 2) * ahead).sum(2)
    arrived = jnp.broadcast_to(arrived, (len(ahead), *transition.shape[:2]))
    return contract("ast,nat->nas", transition, arrived)
