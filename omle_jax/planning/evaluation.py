"""The exact expected return of a policy in a model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import AnyArray, at_step, contract, summed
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
    return controller_value(dynamics(model), controller(policy, model))


class Controller(NamedTuple):
    """A policy's arrays, indexed as one model's `Dynamics` are."""

    weights: Float[AnyArray, " K"]
    opening: Int[AnyArray, "K first"]
    action_probs: Float[AnyArray, "horizon N A"]
    successor: Int[AnyArray, "horizon-1 N #A seen"]


def controller(policy: Policy, model: POMDP) -> Controller:
    """The policy as a controller in a model that has a horizon."""
    horizon = model.horizon or policy.horizon
    check_policy(policy, horizon)
    policy = in_spaces(policy, model.spaces)
    successor = policy.successor[: horizon - 1, :, :, :-1]
    return Controller(
        policy.weights,
        policy.opening[:, :-1] if model.first_seen else policy.opening[:, -1:],
        policy.action_probs[:horizon],
        successor.reshape(*successor.shape[:3], successor.shape[3] * successor.shape[4]),
    )


def padded_controller(policy: Policy, model: POMDP, least: int) -> Controller:
    """`controller` with idle nodes that bring it to one of a few sizes, each compiled once."""
    arrays = controller(policy, model)
    extra = next(4**k for k in range(32) if 4**k >= max(policy.nodes, least)) - policy.nodes
    return arrays._replace(
        action_probs=np.pad(arrays.action_probs, [(0, 0), (0, extra), (0, 0)]),
        successor=np.pad(arrays.successor, [(0, 0), (0, extra), (0, 0), (0, 0)]),
    )


def host_value(model: POMDP, policy: Policy) -> float:
    """`evaluate` for a loop that meets policies of many sizes, in a model that emits symbols."""
    return float(controller_value(dynamics(model), padded_controller(policy, model, 64)))


@jax.jit
def controller_value(process: Dynamics, policy: Controller) -> Float[Array, ""]:
    """The exact expected return, by backing node values up from the last step."""
    last = process.horizon - 1

    def back_up(values: Float[Array, "N S"], inputs: tuple) -> tuple[Float[Array, "N S"], None]:
        step, probs, successor = inputs
        ahead = expected(process, step, values, successor)
        by_action = at_step(process.reward, step) + process.discount * ahead
        return (probs[..., None] * by_action).sum(1), None

    values = contract("na,as->ns", policy.action_probs[last], at_step(process.reward, last))
    inputs = jnp.arange(last), policy.action_probs[:last], policy.successor
    values = jax.lax.scan(back_up, values, inputs, reverse=True)[0]
    total = (policy.weights[:, None, None] * process.opening * values[policy.opening]).sum()
    return process.opening_reward + total


def expected(
    process: Dynamics, step: Array, values: Float[Array, "_ S"], successor: Int[Array, "N #A seen"]
) -> Float[Array, "N A S"]:
    """Carry the values of each node's successors back through one step, for every action."""
    transition, emission = at_step(process.transition, step), at_step(process.emission, step)
    if emission.shape[1] > 1:
        # The look-up is the large array, so it is made in the order that the product reads.
        shape = len(transition), len(successor), successor.shape[2]
        ahead = values[jnp.broadcast_to(jnp.swapaxes(successor, 0, 1), shape)]
        joint = jnp.transpose(transition[..., None] * emission, (0, 3, 2, 1))
        by_action = contract(
            "ank,aks->ans",
            ahead.reshape(*shape[:2], -1),
            joint.reshape(shape[0], -1, values.shape[1]),
        )
        return jnp.swapaxes(by_action, 0, 1)
    arrived = summed(jnp.swapaxes(emission[:, 0], 1, 2) * values[successor], 2)
    arrived = jnp.broadcast_to(arrived, (len(successor), *transition.shape[:2]))
    return contract("ast,nat->nas", transition, arrived)
