"""Policies as controllers, with a layer of nodes for each step or with cycles."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from omle_jax.base.arrays import AnyArray, float_type, is_traced, namespace, replaced
from omle_jax.base.checks import check_horizon, check_key
from omle_jax.base.display import Summarised
from omle_jax.base.draws import draw, generator
from omle_jax.model.spaces import Labels, Spaces, match, nearest_reward, show

# A number of actions, or `math.inf`.
Horizon: TypeAlias = Any

_NEEDS_KEY = "this policy is stochastic here; pass key="


class Node(NamedTuple):
    """Where a policy stands: actions taken so far, its last node and its last action's index."""

    step: Any
    node: Any
    action: Any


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
        planned_for: With cycles, the horizon that it was made for, if any. It is used where
            neither the caller nor the environment gives one.
    """

    weights: Float[AnyArray, " K"]
    opening: Int[AnyArray, "K O+1"]
    action_probs: Float[AnyArray, "horizon N A"]
    successor: Int[AnyArray, "moves N #A O+1 R"]
    spaces: Spaces = eqx.field(static=True)
    planned_for: int | None = eqx.field(default=None, static=True)

    @classmethod
    def uniform(cls, spaces: Spaces, horizon: Horizon) -> "Policy":
        """Every action equally likely for `horizon` steps. `spaces` is a model's or a task's."""
        count, cycles = len(_checked(spaces).actions), is_endless(horizon)
        layers = 1 if cycles else check_horizon(horizon)
        return _blind(np.full((layers, count), 1 / count), spaces, cycles)

    @classmethod
    def from_actions(cls, spaces: Spaces, actions: Sequence[Any]) -> "Policy":
        """The given actions, by label and in order, whatever is seen."""
        check_horizon(len(actions))
        indices = [_checked(spaces).action_index(action) for action in actions]
        return _blind(np.eye(len(spaces.actions))[indices], spaces, cycles=False)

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
    def default_horizon(self) -> Horizon:
        """How long it acts where nothing else says."""
        return self.planned_for or self.horizon

    @property
    def nodes(self) -> int:
        """The number of nodes in a layer."""
        return self.action_probs.shape[-2]

    def start(self) -> Node:
        """The node to pass to the first `act` or `step` of an episode."""
        return Node(0, 0, 0)

    def act(
        self,
        node: Node,
        observation: Any,
        *,
        reward: float | None = None,
        key: Any = None,
        mask: Any = None,
    ) -> tuple[Any, Node]:
        """The next action, in the user's own labels, and the node for the next call.

        Args:
            node: From `start` or the last `act`.
            observation: What was just seen, by label; None if nothing was.
            reward: The last action's reward. Needed, after the first step, if rewards are symbols.
            key: A JAX key, needed where the policy is stochastic. One key can serve a whole
                episode, since the step is folded into it.
            mask: `[A]`, nonzero for the actions that are allowed now, as Gymnasium's
                `info["action_mask"]` is. They share the others' probability in proportion. If
                they have none, one is drawn uniformly or, without a key, the first is taken.
        """
        if is_traced(self, node, observation, reward, key, mask):
            raise ValueError("act works on labels and cannot be traced; use policy.step, by index")
        _check_step(self, node, reward)
        actor, step, seen = Actor(self), int(node.step), self.spaces.observation_index(observation)
        if step == 0:
            index = actor.start(seen, _host_uniform(self.weights, key, 0, 1))
        else:
            index = actor.follow(step - 1, node.node, node.action, seen, reward)
        probs = actor.probs(step, index)
        if mask is not None:
            mask = as_mask(mask, len(probs), step)
            spurned = key is None and not probs[mask].any()
            probs = np.arange(len(mask)) == mask.argmax() if spurned else masked(probs, mask)
        action = draw(probs, (), _host_uniform(probs, key, step))
        return self.spaces.actions[action], Node(step + 1, int(index), action)

    def step(
        self, node: Node, observation: Any, *, reward: Any = None, key: Any = None, mask: Any = None
    ) -> tuple[Int[AnyArray, ""], Node]:
        """`act` by index, for use under `jit`, `vmap` and `scan`.

        Traced values cannot be checked. A traced observation out of range counts as not observed,
        and a traced reward as the nearest that the policy reads. The action is -1 past the horizon,
        where a traced policy is stochastic and has no key, and where a traced mask allows nothing.

        Args:
            node: From `start` or the last `step`.
            observation: The index of what was just seen; -1 or None if nothing was.
            reward: The last action's reward, as a number. It is ignored at the first step.
            key: As for `act`.
            mask: As for `act`.
        """
        _check_step(self, node, reward)
        count = len(self.spaces.observations)
        seen: Any = -1 if observation is None else observation
        seen = seen if is_traced(seen) else np.asarray(seen)
        if jnp.shape(seen) != () or seen.dtype.kind not in "iub":
            raise ValueError(
                f"step takes one observation's index, not {observation!r}; use act for labels, "
                "and jax.vmap for several episodes"
            )
        if not (is_traced(seen) or self.spaces.open_observations or -1 <= seen < count):
            raise ValueError(f"observation {seen} is out of range: the policy has {count}")
        if key is None and not is_traced(self):
            tables = self.weights, self.action_probs
            if any((np.count_nonzero(np.asarray(table), axis=-1) > 1).any() for table in tables):
                raise ValueError(_NEEDS_KEY)
        mask = None if mask is None else as_mask(mask, len(self.spaces.actions), node.step)
        return _step(self, node, seen, reward, None if key is None else check_key(key), mask)

    def _facts(self) -> dict[str, Any]:
        mixed = self.weights.shape[-1]
        return {
            "stacked": self.weights.shape[:-1] or None,
            "horizon": self.horizon,
            "planned for": self.planned_for,
            "nodes" if self.horizon == math.inf else "nodes per step": self.nodes,
            "controllers mixed": mixed if mixed > 1 else None,
            "actions": show(self.spaces.actions),
            "observations": show(self.spaces.observations),
            "rewards read": self.spaces.rewards and show(self.spaces.rewards),
        }


def _check_step(policy: Policy, node: Any, reward: Any) -> None:
    """Refuse a step that cannot be taken from `node`, as far as that is not traced."""
    check_policy(policy, 1)
    if not isinstance(node, Node):
        raise ValueError(f"node must come from start() or the last act(), not be {node!r}")
    if np.ndim(node.step):
        raise ValueError("a policy steps one episode at a time; use jax.vmap for several")
    known = not is_traced(node.step)
    if known and int(node.step) >= policy.horizon:
        raise ValueError(f"the policy has taken all {policy.horizon} actions of its horizon")
    if policy.spaces.rewards is None or (known and node.step == 0):
        return
    if reward is None:
        where = f"step {node.step}: " if known else ""
        raise ValueError(f"{where}this policy reads rewards; pass reward=")
    if known and not is_traced(reward):
        policy.spaces.reward_index(reward)


class Actor:
    """The step of a policy, by index: for one episode or a batch, in NumPy or traced.

    An observation is its column in the policy, with -1 for none. Nothing is checked or copied.
    """

    def __init__(self, policy: Policy, xp: Any = np) -> None:
        self._weights, self._opening = xp.asarray(policy.weights), xp.asarray(policy.opening)
        self._probs, self._successor = xp.asarray(policy.action_probs), xp.asarray(policy.successor)
        self._moves, _, self._by_action = self._successor.shape[:3]
        self._rewards = values = policy.spaces.rewards or ()
        self._midpoints = [(low + high) / 2 for low, high in itertools.pairwise(values)]

    def start(self, seen: Any, uniform: Any) -> Any:
        """The first node. A uniform number draws one of the mixed controllers."""
        return self._opening[draw(self._weights, (), uniform), seen]

    def probs(self, step: Any, node: Any) -> Any:
        return self._probs[step % len(self._probs), node]

    def choose(self, step: Any, node: Any, uniform: Any, mask: Any = None) -> Any:
        """The action that a uniform number draws. One episode may have a `mask`."""
        if mask is None and not isinstance(uniform, float):
            return draw(self._probs[step % len(self._probs)], (node,), uniform)
        probs = self.probs(step, node)
        return draw(probs if mask is None else masked(probs, mask), (), uniform)

    def follow(self, step: Any, node: Any, action: Any, seen: Any, reward: Any) -> Any:
        """The node after the action of `step`. A reward counts as the nearest that it reads."""
        if not self._moves:
            return node
        if isinstance(reward, float) or not self._midpoints:
            paid = bisect.bisect_left(self._midpoints, reward)
        else:
            paid = nearest_reward(reward, self._rewards)[0]
        return self._successor[step % self._moves, node, action % self._by_action, seen, paid]


@jax.jit
def _step(
    policy: Policy, node: Node, seen: Any, reward: Any, key: Any, mask: Any
) -> tuple[jax.Array, Node]:
    actor, seen = Actor(policy, jnp), jnp.asarray(seen, jnp.int32)
    seen = jnp.where((seen >= 0) & (seen < len(policy.spaces.observations)), seen, -1)
    uniforms = jnp.zeros(2)
    if key is not None:
        uniforms = jax.random.uniform(jax.random.fold_in(key, node.step), (2,))
    later = actor.follow(node.step - 1, *node[1:], seen, 0.0 if reward is None else reward)
    index = jnp.where(node.step == 0, actor.start(seen, uniforms[0]), later)
    able = (node.step < policy.horizon) & (mask is None or mask.any())
    if key is None:
        able &= ((actor.probs(node.step, index) > 0).sum() == 1) & ((policy.weights > 0).sum() == 1)
    action = jnp.where(able, actor.choose(node.step, index, uniforms[1], mask), -1)
    moved = Node(*(jnp.asarray(part, jnp.int32) for part in (node.step + 1, index, action)))
    return moved.action, moved


def _host_uniform(probs: Any, key: Any, *salt: int) -> float:
    """A number to draw from `probs` with. A certain draw needs no key."""
    if np.count_nonzero(np.asarray(probs)) == 1:
        return 0.0
    if key is None:
        raise ValueError(_NEEDS_KEY)
    return generator(key, *salt).random()


def masked(probs: Any, mask: Any) -> Any:
    """The allowed actions' weights: their probabilities or, if they have none, equal ones."""
    kept = probs * mask
    return kept + (mask & ~kept.any(-1, keepdims=True))


def as_mask(mask: Any, count: int, step: Any = None) -> Any:
    """`[count]` booleans. An action with parts may have a mask for each, as in Gymnasium.

    Given the `step` at which it is to be used, a mask that allows nothing is refused.
    """
    xp = np if isinstance(mask, np.ndarray) else namespace(mask)

    def flat(parts: Any) -> Any:
        if isinstance(parts, Mapping):
            parts = tuple(parts.values())
        if not (isinstance(parts, tuple) and parts and not np.isscalar(parts[0])):
            return xp.asarray(parts).ravel()
        return functools.reduce(lambda a, b: xp.outer(a, b).ravel(), map(flat, parts))

    allowed = flat(mask)
    if len(allowed) != count or allowed.dtype.kind not in "biuf":
        raise ValueError(f"an action mask needs a 0 or 1 for each of {count} actions, not {mask!r}")
    if step is not None and xp is np and not allowed.any():
        raise ValueError(f"step {step}: the action mask allows no action")
    return allowed != 0


def is_endless(horizon: Any) -> bool:
    return isinstance(horizon, float) and horizon == math.inf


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
    same_labels = own.observations == spaces.observations and own.actions == spaces.actions
    if same_labels and own.rewards == spaces.rewards:
        return replaced(policy, spaces=spaces)
    seen = columns(own, spaces.observations, owner)
    actions = match("action", own.actions, spaces.actions, ("the policy", owner))
    paid = reward_columns(own, spaces, owner)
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
        policy.planned_for,
    )


def columns(own: Spaces, labels: Labels, owner: str) -> Int[np.ndarray, " O+1"]:
    """A policy's column for each of `owner`'s observations, and last for none. That one is -1."""
    if not own.open_observations:
        return np.append(match("observation", labels, own.observations, (owner, "the policy")), -1)
    known = {label: column for column, label in enumerate(own.observations)}
    return np.array([*(known.get(label, -1) for label in labels), -1])


def reward_columns(own: Spaces, spaces: Spaces, owner: str) -> Int[np.ndarray, " R"]:
    """A policy's column for each of `owner`'s rewards. One that it cannot read is refused."""
    if own.rewards is None:
        return np.zeros(len(spaces.rewards or (0,)), int)
    if spaces.rewards is None:
        raise ValueError(f"the policy reads rewards, but {owner} does not emit them")
    paid, declared = nearest_reward(np.asarray(spaces.rewards), own.rewards)
    if not (own.open_rewards or declared.all()):
        raise ValueError(
            f"{owner} can pay {spaces.rewards[int(declared.argmin())]:g}, but the policy "
            f"reads only {show(own.rewards)}"
        )
    return paid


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


def repeated(policy: Policy) -> Policy:
    """A policy in layers as one with cycles, which starts again each time that it has run out."""
    layers, nodes, actions = policy.action_probs.shape
    first = nodes * np.arange(1, layers, dtype=np.int32).reshape(-1, 1, 1, 1, 1)
    again = np.broadcast_to(policy.opening[0][:, None], (1, *policy.successor.shape[1:]))
    successor = np.concatenate([policy.successor + first, again])
    return replaced(
        policy,
        action_probs=policy.action_probs.reshape(1, -1, actions),
        successor=successor.reshape(1, -1, *successor.shape[2:]),
        planned_for=layers,
    )


def _checked(spaces: Any) -> Spaces:
    if not isinstance(spaces, Spaces):
        raise ValueError(f"expected a model's or a task's .spaces, not a {type(spaces).__name__}")
    return spaces


def _blind(action_probs: np.ndarray, spaces: Spaces, cycles: bool) -> Policy:
    spaces = dataclasses.replace(spaces, rewards=None, ends=False)
    seen = len(spaces.observations) + 1
    return Policy(
        np.ones(1, float_type()),
        np.zeros((1, seen), np.int32),
        action_probs[:, None].astype(float_type()),
        np.zeros((len(action_probs) - 1 + cycles, 1, 1, seen, 1), np.int32),
        spaces,
    )
