"""Policies as layered controllers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from omle_jax.base.arrays import float_type, namespace, replaced
from omle_jax.base.checks import check_horizon
from omle_jax.base.display import Summarised
from omle_jax.base.keys import generator
from omle_jax.model.spaces import Spaces, match, nearest_reward, show


class Node(NamedTuple):
    """Where a policy stands: actions taken so far, its last node and its last action's index."""

    step: int
    node: int
    action: int


class Policy(Summarised, eqx.Module):
    """A controller with a layer of N nodes for each of its `horizon` actions.

    It refers to no model's states, so it can act in, and be evaluated in, anything with the same
    spaces. `plan` and the learners make policies; so do `Policy.uniform`, `Policy.from_actions`
    and `Policy.mixture`.

    Attributes:
        weights: `[K]`, the chance of each of the K controllers that it mixes.
        opening: `[K, O + 1]`, the first node by first observation. The last column is for None.
        action_probs: `[horizon, N, A]`, each node's distribution over actions.
        successor: `[horizon - 1, N, A, O + 1, R]`, the next node by action, observation and
            reward. The action axis may have size 1. R is 1 unless rewards are symbols.
        spaces: The labels, and the reward values if the policy reads rewards.
    """

    weights: Float[np.ndarray, " K"]
    opening: Int[np.ndarray, "K O+1"]
    action_probs: Float[np.ndarray, "horizon N A"]
    successor: Int[np.ndarray, "horizon-1 N #A O+1 R"]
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
        spaces = max((policy.spaces for policy in policies), key=lambda s: s.rewards is not None)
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
    def horizon(self) -> int:
        """The number of actions that it can take."""
        return self.action_probs.shape[0]

    @property
    def nodes(self) -> int:
        """The number of nodes in a layer."""
        return self.action_probs.shape[1]

    def start(self) -> Node:
        """The node to pass to the first `act` of an episode."""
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
        if not isinstance(node, Node):
            raise ValueError(f"node must come from start() or the last act(), not be {node!r}")
        if node.step >= self.horizon:
            raise ValueError(f"the policy has taken all {self.horizon} actions of its horizon")
        seen = self.spaces.observation_index(observation)
        if node.step == 0:
            index = self.opening[_draw(self.weights, key, self.horizon), seen]
        else:
            paid = 0
            if self.spaces.rewards is not None:
                if reward is None:
                    raise ValueError(f"step {node.step}: this policy reads rewards; pass reward=")
                paid = self.spaces.reward_index(reward)
            by_action = self.successor[node.step - 1, node.node]
            index = by_action[node.action % len(by_action), seen, paid]
        action = _draw(self.action_probs[node.step, index], key, node.step)
        return self.spaces.actions[action], Node(node.step + 1, int(index), action)

    def _facts(self) -> dict[str, Any]:
        return {
            "horizon": self.horizon,
            "nodes per step": self.nodes,
            "controllers mixed": len(self.weights) if len(self.weights) > 1 else None,
            "actions": show(self.spaces.actions),
            "observations": show(self.spaces.observations),
            "rewards read": self.spaces.rewards and show(self.spaces.rewards),
        }


def check_policy(policy: Any, horizon: int) -> None:
    """Refuse anything but a policy that can act for `horizon` steps."""
    if not isinstance(policy, Policy):
        hint = "; pass its .policy" if hasattr(policy, "policy") else ""
        raise ValueError(f"expected a Policy, not a {type(policy).__name__}{hint}")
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
    seen = match("observation", spaces.observations, own.observations, (owner, "the policy"))
    seen = np.append(seen, len(own.observations))
    actions = match("action", own.actions, spaces.actions, ("the policy", owner))
    paid = np.zeros(spaces.symbol_shape[1], int)
    if own.rewards is not None:
        if spaces.rewards is None:
            raise ValueError(f"the policy reads rewards, but {owner} does not emit them")
        paid, declared = nearest_reward(np.asarray(spaces.rewards), own.rewards)
        if not declared.all():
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
    spaces = Spaces(spaces.observations, spaces.actions)
    columns = len(spaces.observations) + 1
    return Policy(
        np.ones(1, float_type()),
        np.zeros((1, columns), np.int32),
        action_probs[:, None].astype(float_type()),
        np.zeros((len(action_probs) - 1, 1, 1, columns, 1), np.int32),
        spaces,
    )


def _draw(probs: Any, key: Any, salt: int) -> int:
    probs = np.asarray(probs)
    if np.count_nonzero(probs) == 1:
        return int(probs.argmax())
    if key is None:
        raise ValueError("this policy is stochastic here; pass key=")
    return int(generator(key, salt).choice(len(probs), p=probs / probs.sum()))
