"""The exact expected return of a policy in a model."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import AnyArray, at_step, contract, is_traced, replaced, summed
from omle_jax.model.dynamics import Dynamics, dynamics, planning_task
from omle_jax.model.policy import Horizon, Policy, check_policy, in_spaces, unrolled
from omle_jax.model.pomdp import POMDP, Reward, check_model
from omle_jax.model.symbols import emitting, learner_spaces
from omle_jax.planning.fixed_point import fixed_point
from omle_jax.planning.problem import Problem


def evaluate(
    model: POMDP,
    policy: Policy,
    *,
    horizon: Horizon | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
) -> Float[Array, ""]:
    """The exact expected return of `policy` in `model`, in the rewards' units.

    It works under `jit`, `vmap` and `grad`. The policy may come from any model with the same
    spaces. `horizon`, `discount`, `reward` and `cost` override the model's; a model with no
    horizon takes the policy's, which may be `math.inf`.
    """
    check_model(model)
    check_policy(policy, 1)
    if horizon is None and model.horizon is None:
        horizon = policy.horizon
    task = planning_task(model, horizon, discount, reward, cost)
    read = policy.spaces.rewards
    if read is None or model.hidden_reward is None:
        arrays = controller(policy, task)
        if _solves_on_host(task, arrays):
            return jnp.asarray(_host_solution(task, arrays), task.initial.dtype)
        return controller_value(dynamics(task), arrays)
    # The policy reads the hidden rewards as symbols, even where `reward` replaces what is paid.
    if policy.spaces.open_rewards and not is_traced(model):
        read = learner_spaces(model).rewards
    shown = emitting(planning_task(model, task.horizon or math.inf, task.discount), read)
    paid = dynamics(task)
    process = replaced(dynamics(shown), reward=paid.reward, opening_reward=paid.opening_reward)
    return controller_value(process, controller(policy, shown))


class Controller(NamedTuple):
    """A policy's arrays, indexed as one model's `Dynamics` are. For ever, each has one layer."""

    weights: Float[AnyArray, " K"]
    opening: Int[AnyArray, "K first"]
    action_probs: Float[AnyArray, "horizon N A"]
    successor: Int[AnyArray, "moves N #A seen"]


def controller(policy: Policy, model: POMDP) -> Controller:
    """The policy as a controller for the model's horizon, or for ever if it has none."""
    horizon: Horizon = model.horizon or math.inf
    check_policy(policy, horizon)
    policy = in_spaces(policy, model.spaces)
    probs, successor = policy.action_probs, policy.successor
    if horizon < math.inf:
        policy = unrolled(policy, horizon)
        probs, successor = policy.action_probs[:horizon], policy.successor[: horizon - 1]
    successor = successor[:, :, :, :-1]
    return Controller(
        policy.weights,
        policy.opening[:, :-1] if model.first_seen else policy.opening[:, -1:],
        probs,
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
    if model.horizon is None and _solves_on_host(model, arrays := controller(policy, model)):
        return _host_solution(model, arrays)
    return float(controller_value(dynamics(model), padded_controller(policy, model, 64)))


def _solves_on_host(model: POMDP, policy: Controller) -> bool:
    """Whether the planner's own solver applies, which is sparse and works in float64."""
    if model.horizon is not None or is_traced(model, policy):
        return False
    return bool((np.count_nonzero(policy.action_probs, axis=-1) == 1).all())


def _host_solution(model: POMDP, policy: Controller) -> float:
    from omle_jax.planning.policy_graph import PolicyGraph

    problem, policy = Problem(model), jax.device_get(policy)
    step, actions = problem.steps[0], policy.action_probs[0].argmax(1)
    successors = policy.successor[0, np.arange(len(actions)), actions % policy.successor.shape[2]]
    links = np.column_stack([actions, successors, successors[:, 0]])
    values = PolicyGraph.solved(step, links, 1e-13 / (1 - step.discount) ** 2).vectors
    earned = policy.weights[:, None, None] * problem.opening * values[policy.opening]
    return problem.returned(earned.sum() / policy.weights.sum(dtype=np.float64))


@jax.jit
def controller_value(process: Dynamics, policy: Controller) -> Float[Array, ""]:
    """The exact expected return, from the value of each first node in each state."""

    def later(values: Array, step: Any, probs: Array, successor: Array) -> Float[Array, "N S"]:
        ahead = expected(process, step, values, successor)
        return process.discount * (probs[..., None] * ahead).sum(1)

    def paid(step: Any, probs: Array) -> Float[Array, "N S"]:
        return contract("na,as->ns", probs, at_step(process.reward, step))

    def back_up(values: Array, inputs: tuple) -> tuple[Float[Array, "N S"], None]:
        return paid(*inputs[:2]) + later(values, *inputs), None

    if process.horizon == math.inf:
        layer = 0, policy.action_probs[0], policy.successor[0]
        values = fixed_point(lambda ahead: later(ahead, *layer), paid(*layer[:2]), process.discount)
    else:
        last = process.horizon - 1
        inputs = jnp.arange(last), policy.action_probs[:last], policy.successor
        values = paid(last, policy.action_probs[last])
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
