"""Policies as controllers, with a layer of nodes for each step or with cycles."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from omle_jax.base.arrays import AnyArray, at_step, float_type, is_traced, namespace, replaced
from omle_jax.base.checks import check_horizon
from omle_jax.base.display import Summarised
from omle_jax.model.acting import Node, check_node, host_draw, traced_step
from omle_jax.model.spaces import Spaces, match, nearest_reward, show

# A number of actions, or `math.inf`.
Horizon: TypeAlias = Any


class Policy(Summarised, eqx.Module):
    """A controller with a layer of N nodes for each of its `horizon` actions.

    One that acts for ever has a single layer, whose successors lead back into it. A policy
    refers to no model's states, so it can act in, and be evaluated in, anything with the same
    spaces. `plan` and the learners make policies; so do `Policy.uniform`, `Policy.from_actions`
    and `Policy.mixture`.

    Attributes:
        weights: `[K]`, the chance of each of the K controllers that it mixes.
        opening: `[K, O + 1]`, the first node by first observation. The last column is for None.
        action_probs: `[horizon, N, A]`, each node's distribution over actions. With cycles,
            this and `successor` have one layer each.
        successor: `[horizon - 1, N, A, O + 1, R]`, the next node by action, observation and
            reward. The action axis may have size 1. R is 1 unless rewards are symbols.
        spaces: The labels, and the reward values if the policy reads rewards.
    """

    weights: Float[AnyArray, " K"]
    opening: Int[AnyArray, "K O+1"]
    action_probs: Float[AnyArray, "horizon N A"]
    successor: Int[AnyArray, "moves N #A O+1 R"]
    spaces: Spaces = eqx.field(static=True)

    @classmethod
    def uniform(cls, spaces: Spaces, horizon: int) -> "Policy":
        """Every action equally likely for `horizon` steps. `spaces` is a model's or a task's."""
        count = len(_checked(spaces).actions)
        return _blind(np.full((check_horizon(horizon), count), 1 / count), spaces)

    @classmethod
    def from_actions(cls, spaces: Spaces, actions: Sequence[Any]) -> "Policy":
        """The given actions, by label and in order, whatever is seen."""
        check_horizon(len(actions))
        indices = [_checked(spaces).action_index(action) for action in actions]
        return _blind(np.eye(len(spaces.actions))[indices], spaces)

    @classmethod
    def mixture(cls, policies: Sequence["Policy"]) -> "Policy":
        """Draws one of `policies` uniformly at the start of an episode and follows it."""
        for policy in policies:
            check_policy(policy, 1)
        if len({policy.horizon for policy in policies}) != 1:
            raise ValueError("a mixture needs at least one policy, and all of the same horizon")
        spaces = max(
            (policy.spaces for policy in policies),
            key=lambda s: (s.rewards is not None, s.open_observations * len(s.observations)),
        )
        parts = [in_spaces(policy, spaces, "the mixture") for policy in policies]
        offsets = np.cumsum([0] + [part.nodes for part in parts[:-1]], dtype=np.int32)
        by_action = max(part.successor.shape[2] for part in parts)
        successors = [
            np.repeat(part.successor, by_action // part.successor.shape[2], axis=2) + offset
            for part, offset in zip(parts, offsets, strict=True)
        ]
        return cls(
            np.concatenate([part.weights for part in parts]) / len(parts),
            np.concatenate([p.opening + offset for p, offset in zip(parts, offsets, strict=True)]),
            np.concatenate([part.action_probs for part in parts], axis=1),
            np.concatenate(successors, axis=1),
            spaces,
        )

    @property
    def horizon(self) -> Horizon:
        """The number of actions that it can take: `math.inf` if it has cycles."""
        layers = self.action_probs.shape[-3]
        return math.inf if self.successor.shape[-5] == layers else layers

    @property
    def nodes(self) -> int:
        """The number of nodes in a layer."""
        return self.action_probs.shape[-2]

    def start(self) -> Node:
        """The node to pass to the first `act` or `step` of an episode."""
        return Node(0, 0, 0)

    def act(
        self, node: Node, observation: Any, *, reward: float | None = None, key: Any = None
    ) -> tuple[Any, Node]:
        """The next action, in the user's own labels, and the node for the next call.

        Args:
            node: From `start` or the last `act`.
            observation: What was just seen, by label; None if nothing was.
            reward: The last action's reward. Needed, after the first step, if rewards are symbols.
            key: A JAX key, needed where the policy is stochastic. One key can serve a whole
                episode, since the step is folded into it.
        """
        if is_traced(self, node, observation, reward, key):
            raise ValueError("act works on labels and cannot be traced; use policy.step, by index")
        check_policy(self, 1)
        check_node(self, node, reward)
        step, seen = int(node.step), self.spaces.observation_index(observation)
        if step == 0:
            salt = (0, 1) if self.horizon == math.inf else (self.horizon,)
            index = self.opening[host_draw(self.weights, key, *salt), seen]
        else:
            by_action = at_step(self.successor, step - 1)[node.node]
            index = at_step(by_action, node.action)[seen, self._reward_index(reward)]
        action = host_draw(at_step(self.action_probs, step)[index], key, step)
        return self.spaces.actions[action], Node(step + 1, int(index), action)

    def step(
        self, node: Node, observation: Any, *, reward: Any = None, key: Any = None
    ) -> tuple[Int[AnyArray, ""], Node]:
        """`act` by index, for use under `jit`, `vmap` and `scan`.

        Traced values cannot be checked. A traced observation out of range counts as not observed,
        and a traced reward as the nearest that the policy reads. The action is -1 past the horizon,
        and where a traced policy is stochastic and has no key.

        Args:
            node: From `start` or the last `step`.
            observation: The index of what was just seen; -1 or None if nothing was.
            reward: The last action's reward, as a number. It is ignored at the first step.
            key: As for `act`.
        """
        check_policy(self, 1)
        check_node(self, node, reward)
        if not is_traced(node, reward) and node.step > 0:
            self._reward_index(reward)
        return traced_step(self, node, -1 if observation is None else observation, reward, key)

    def _reward_index(self, reward: Any) -> int:
        return 0 if self.spaces.rewards is None else self.spaces.reward_index(reward)

    def _facts(self) -> dict[str, Any]:
        mixed = self.weights.shape[-1]
        return {
            "stacked": self.weights.shape[:-1] or None,
            "horizon": self.horizon,
            "nodes" if self.horizon == math.inf else "nodes per step": self.nodes,
            "controllers mixed": mixed if mixed > 1 else None,
            "actions": show(self.spaces.actions),
            "observations": show(self.spaces.observations),
            "rewards read": self.spaces.rewards and show(self.spaces.rewards),
        }


def check_policy(policy: Any, horizon: Horizon) -> None:
    """Refuse anything but a policy that can act for `horizon` steps."""
    if not isinstance(policy, Policy):
        hint = "; pass its .policy" if hasattr(policy, "policy") else ""
        raise ValueError(f"expected a Policy, not a {type(policy).__name__}{hint}")
    if policy.weights.ndim > 1:
        raise ValueError(
            f"this is a stack of {len(policy.weights)} policies; use jax.vmap, or take one with "
            "jax.tree.map(lambda leaf: leaf[0], policy)"
        )
    if policy.horizon < horizon:
        raise ValueError(f"the horizon is {horizon}, but the policy has {policy.horizon} actions")


def in_spaces(policy: Policy, spaces: Spaces, owner: str = "the model") -> Policy:
    """The same behaviour, indexed as `spaces` is. `owner` names whose they are, for errors."""
    own = policy.spaces
    if (own.observations, own.actions, own.rewards) == (
        spaces.observations,
        spaces.actions,
        spaces.rewards,
    ):
        return replaced(policy, spaces=spaces)
    if own.open_observations:
        seen = np.array([own.observation_index(label) for label in spaces.observations], int)
    else:
        seen = match("observation", spaces.observations, own.observations, (owner, "the policy"))
    seen = np.append(seen, len(own.observations))
    actions = match("action", own.actions, spaces.actions, ("the policy", owner))
    paid = np.zeros(spaces.symbol_shape[1], int)
    if own.rewards is not None:
        if spaces.rewards is None:
            raise ValueError(f"the policy reads rewards, but {owner} does not emit them")
        paid, declared = nearest_reward(np.asarray(spaces.rewards), own.rewards)
        if not (own.open_rewards or declared.all()):
            raise ValueError(
                f"{owner} can pay {spaces.rewards[int(declared.argmin())]:g}, but the policy "
                f"reads only {show(own.rewards)}"
            )
    source = np.zeros(len(spaces.actions), int)
    source[actions] = np.arange(len(actions))
    offered = np.isin(np.arange(len(spaces.actions)), actions)
    successor = policy.successor[:, :, :, seen][..., paid]
    return Policy(
        policy.weights,
        policy.opening[:, seen],
        namespace(policy).where(offered, policy.action_probs[..., source], 0),
        successor if successor.shape[2] == 1 else successor[:, :, source],
        spaces,
    )


def unrolled(policy: Policy, horizon: int) -> Policy:
    """A policy with cycles as `horizon` layers that share their memory; any other as it is."""
    if policy.horizon < math.inf:
        return policy
    xp, probs, successor = namespace(policy), policy.action_probs, policy.successor
    return replaced(
        policy,
        action_probs=xp.broadcast_to(probs, (horizon, *probs.shape[1:])),
        successor=xp.broadcast_to(successor, (horizon - 1, *successor.shape[1:])),
    )


def then_uniform(policy: Policy, steps: int) -> Policy:
    """The policy for its first `steps` actions, and uniform actions after them."""
    probs = np.array(policy.action_probs)
    probs[steps:] = 1 / probs.shape[-1]
    return replaced(policy, action_probs=probs)


def _checked(spaces: Any) -> Spaces:
    if not isinstance(spaces, Spaces):
        raise ValueError(f"expected a model's or a task's .spaces, not a {type(spaces).__name__}")
    return spaces


def _blind(action_probs: np.ndarray, spaces: Spaces) -> Policy:
    spaces = dataclasses.replace(spaces, rewards=None, ends=False)
    columns = len(spaces.observations) + 1
    return Policy(
        np.ones(1, float_type()),
        np.zeros((1, columns), np.int32),
        action_probs[:, None].astype(float_type()),
        np.zeros((len(action_probs) - 1, 1, 1, columns, 1), np.int32),
        spaces,
    )
