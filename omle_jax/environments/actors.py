"""Who picks the actions in the player's lanes: a `Policy`, or a user's own agent."""

import bisect
import dataclasses
import inspect
import itertools
from typing import Any, Protocol

import jax
import numpy as np

from omle_jax.environments.sampling import indexed_for
from omle_jax.model.policy import Policy, check_policy, unrolled
from omle_jax.model.spaces import Spaces


class Agent(Protocol):
    """Any object with `Policy`'s two methods can be played. It is given one episode at a time."""

    def start(self) -> Any:
        """The memory to pass to the first `act` of an episode."""

    def act(self, node: Any, observation: Any, *, reward: Any, key: Any) -> tuple[Any, Any]:
        """The next action's label, and the memory for the next call."""


def check_agent(agent: Any) -> None:
    """Refuse anything but a policy or an object with its two methods."""
    if isinstance(agent, Policy) or not (hasattr(agent, "start") and hasattr(agent, "act")):
        return check_policy(agent, 1)
    try:
        inspect.signature(agent.act).bind(None, None, reward=None, key=None)
    except TypeError:
        raise ValueError(
            "an agent must be an object with the methods start() -> node and "
            "act(node, observation, *, reward, key) -> action, node"
        ) from None
    return None


@dataclasses.dataclass
class Trace:
    """One episode as it is played, in indices, with its actor's memory and the last thing shown."""

    number: int
    observations: list[int] = dataclasses.field(default_factory=list)
    actions: list[int] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    ending: int | None = None
    node: Any = None
    shown: Any = None


class PolicyActor:
    """A policy, a step at a time in plain Python, which for a few lanes beats NumPy many times."""

    def __init__(self, policy: Policy, spaces: Spaces, horizon: int) -> None:
        check_policy(policy, horizon)
        self._own = own = policy.spaces
        # Where observations are found as they come, the policy's column of each one met.
        self._columns: dict[int, int] | None = None
        if spaces.open_observations:
            spaces, self._columns = dataclasses.replace(spaces, observations=own.observations), {}
        policy = jax.tree.map(np.asarray, indexed_for(policy, spaces, "the environment"))
        self._policy = unrolled(policy, horizon)
        values = policy.spaces.rewards or ()
        self._midpoints = [(low + high) / 2 for low, high in itertools.pairwise(values)]

    def start(self, wave: list[Trace], rng: np.random.Generator) -> None:
        """Give each episode its first node."""
        for trace, uniform in zip(wave, rng.random(len(wave)).tolist(), strict=True):
            controller = _drawn(self._policy.weights, uniform)
            trace.node = self._policy.opening[controller, self._column(trace)]

    def act(self, step: int, wave: list[Trace], rng: np.random.Generator) -> list[int]:
        """Each episode's next action."""
        uniforms = rng.random(len(wave)).tolist()
        return [self._act(step, *pair) for pair in zip(wave, uniforms, strict=True)]

    def _act(self, step: int, trace: Trace, uniform: float) -> int:
        if step and trace.ending is None:
            by_action = self._policy.successor[step - 1, trace.node]
            paid = bisect.bisect_left(self._midpoints, trace.rewards[-1])
            trace.node = by_action[trace.actions[-1] % len(by_action), self._column(trace), paid]
        return _drawn(self._policy.action_probs[step, trace.node], uniform)

    def _column(self, trace: Trace) -> int:
        seen = trace.observations[-1]
        if self._columns is None:
            return seen
        if seen not in self._columns:
            self._columns[seen] = self._own.observation_index(trace.shown)
        return self._columns[seen]


class AgentActor:
    """A user's own agent. It is shown what the environment shows, and gets a new key each step."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        self._agent, self._spaces = agent, spaces

    def start(self, wave: list[Trace], rng: np.random.Generator) -> None:
        """Give the one episode its first node."""
        (trace,) = wave
        trace.node = self._agent.start()

    def act(self, step: int, wave: list[Trace], rng: np.random.Generator) -> list[int]:
        """The one episode's next action."""
        (trace,) = wave
        bits = jax.device_put(rng.integers(1 << 32, size=2, dtype=np.uint32))
        key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        reward = trace.rewards[-1] if step else None
        result = self._agent.act(trace.node, trace.shown, reward=reward, key=key)
        try:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise ValueError(f"act must return (action, node), not {result!r}")
            action, trace.node = result
            return [self._spaces.action_index(action)]
        except ValueError as error:
            raise ValueError(f"episode {trace.number}, step {step}: {error}") from None


def _drawn(probs: np.ndarray, uniform: float) -> int:
    totals = list(itertools.accumulate(probs.tolist()))
    return bisect.bisect_right(totals, uniform * totals[-1])
