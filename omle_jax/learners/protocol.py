"""What a learner is: four steps over an explicit state."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax

from omle_jax.base.checks import check_count
from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes
from omle_jax.model.policy import Policy, check_policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task


@dataclasses.dataclass(frozen=True)
class Proposal:
    """What to play in one round.

    Attributes:
        policies: The policies, played in order.
        episodes: How many episodes to play with each. `learn` stops at its budget, so the last
            round may bring fewer.
        metrics: Numbers for this round's row of the history.
    """

    policies: Sequence[Policy]
    episodes: Sequence[int]
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        listed = hasattr(self.policies, "__len__") and hasattr(self.episodes, "__len__")
        if not listed or not 0 < len(self.policies) == len(self.episodes):
            raise ValueError("a Proposal needs a list of policies and as many episode counts")
        for policy, count in zip(self.policies, self.episodes, strict=True):
            check_policy(policy, 1)
            check_count("a Proposal's episode count", count)


@dataclasses.dataclass(frozen=True, repr=False)
class Recommendation(Summarised):
    """A learner's answer so far.

    Attributes:
        policy: The policy to use.
        model: The learned model, or None if the learner keeps none.
    """

    policy: Policy
    model: POMDP | None = None

    def _facts(self) -> dict[str, Any]:
        return {"horizon": self.policy.horizon, "states": self.model and self.model.states}


def check_declared(task: Task, learner: str) -> None:
    """Refuse a task whose observations or rewards are found as they come."""
    if task.spaces.open_observations or task.spaces.open_rewards:
        raise ValueError(
            f"{learner} needs listed observations, and reward= or reward_values=; OMLE finds them "
            "as they come"
        )


class Learner(Protocol):
    """Any object with these four methods can be passed to `learn`."""

    def init(self, task: Task, *, key: jax.Array) -> Any:
        """The state before any episode."""

    def propose(self, state: Any) -> tuple[Proposal, Any]:
        """What to play next, and the new state."""

    def observe(self, state: Any, episodes: Episodes) -> Any:
        """The state after a round's episodes, which come in the order proposed."""

    def recommend(self, state: Any) -> Recommendation:
        """The best policy and model so far."""
