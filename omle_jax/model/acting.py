"""One step of a policy: its checks, its draws, and the version that can be traced."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omle_jax.base.arrays import at_step, is_traced
from omle_jax.base.checks import check_key
from omle_jax.base.keys import generator
from omle_jax.model.spaces import nearest_reward

if TYPE_CHECKING:
    from omle_jax.model.policy import Policy

_NEEDS_KEY = "this policy is stochastic here; pass key="


class Node(NamedTuple):
    """Where a policy stands: actions taken so far, its last node and its last action's index."""

    step: Any
    node: Any
    action: Any


def check_node(policy: "Policy", node: Any, reward: Any) -> None:
    """Refuse a step that the policy cannot take from `node`, as far as that is not traced."""
    if not isinstance(node, Node):
        raise ValueError(f"node must come from start() or the last act(), not be {node!r}")
    if np.ndim(node.step):
        raise ValueError("a policy steps one episode at a time; use jax.vmap for several")
    known = not is_traced(node.step)
    if known and int(node.step) >= policy.horizon:
        raise ValueError(f"the policy has taken all {policy.horizon} actions of its horizon")
    if reward is None and policy.spaces.rewards is not None and not (known and node.step == 0):
        where = f"step {node.step}: " if known else ""
        raise ValueError(f"{where}this policy reads rewards; pass reward=")


def host_draw(probs: Any, key: Any, *salt: int) -> int:
    """One index drawn from `probs`. A certain one needs no key."""
    probs = np.asarray(probs)
    if np.count_nonzero(probs) == 1:
        return int(probs.argmax())
    if key is None:
        raise ValueError(_NEEDS_KEY)
    return int(generator(key, *salt).choice(len(probs), p=probs / probs.sum()))


def traced_step(
    policy: "Policy", node: Node, observation: Any, reward: Any, key: Any
) -> tuple[jax.Array, Node]:
    """`Policy.step`, after the checks that it shares with `act`."""
    count = len(policy.spaces.observations)
    index = observation if is_traced(observation) else np.asarray(observation)
    if jnp.shape(index) != () or index.dtype.kind not in "iub":
        raise ValueError(
            f"step takes one observation's index, not {observation!r}; use act for labels, "
            "and jax.vmap for several episodes"
        )
    if not (is_traced(index) or policy.spaces.open_observations or -1 <= index < count):
        raise ValueError(f"observation {index} is out of range: the policy has {count}")
    if key is None and not is_traced(policy):
        tables = policy.weights, policy.action_probs
        if any((np.count_nonzero(np.asarray(table), axis=-1) > 1).any() for table in tables):
            raise ValueError(_NEEDS_KEY)
    return _step(policy, node, index, reward, None if key is None else check_key(key))


@jax.jit
def _step(
    policy: "Policy", node: Node, observation: jax.Array, reward: Any, key: Any
) -> tuple[jax.Array, Node]:
    uniform = None if key is None else jax.random.uniform(jax.random.fold_in(key, node.step), (2,))
    return indexed_step(policy, node, observation, reward, uniform)


def indexed_step(
    policy: "Policy", node: Node, observation: Any, reward: Any, uniform: jax.Array | None
) -> tuple[jax.Array, Node]:
    """`Policy.step` without checks. `uniform` `[2]` draws the controller and the action."""
    policy = jax.tree.map(jnp.asarray, policy)
    count, seen = len(policy.spaces.observations), jnp.asarray(observation, jnp.int32)
    seen = jnp.where((seen >= 0) & (seen < count), seen, count)
    quantiles = jnp.zeros(2) if uniform is None else uniform
    index = policy.opening[quantile_index(policy.weights, quantiles[0]), seen]
    if len(policy.successor):
        paid = 0
        if policy.spaces.rewards is not None and reward is not None:
            paid = nearest_reward(reward, policy.spaces.rewards)[0]
        moves, _, by_action = policy.successor.shape[:3]
        layer, action = jnp.clip(node.step - 1, 0, moves - 1), node.action % by_action
        later = policy.successor[layer, node.node, action, seen, paid]
        index = jnp.where(node.step == 0, index, later)
    probs = at_step(policy.action_probs, node.step)[index]
    able = node.step < policy.horizon
    if uniform is None:
        able &= ((probs > 0).sum() == 1) & ((policy.weights > 0).sum() == 1)
    action = jnp.where(able, quantile_index(probs, quantiles[1]), -1)
    moved = Node(*(jnp.asarray(part, jnp.int32) for part in (node.step + 1, index, action)))
    return moved.action, moved


def quantile_index(probs: jax.Array, uniform: jax.Array) -> jax.Array:
    """The index at a quantile. An entry of probability zero is never drawn, despite rounding."""
    totals = jnp.cumsum(probs)
    beyond = (probs > 0) & (totals > uniform * totals[-1])
    return jnp.where(beyond.any(), beyond.argmax(), probs.argmax())
