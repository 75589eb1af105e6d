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

_STEPS = ("init", "propose", "observe", "recommend")


@dataclasses.dataclass(frozen=True)
class Proposal:
    """What to play in one round.

    Attributes:
        policies: The policies, played in order.
        episodes: How many episodes to play with each. `learn` stops at its budget, so the last
            round may bring fewer. In a continuing task they are stretches.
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Recommendation(Summarised):
    """A learner's answer so far.

    Attributes:
        policy: The policy to use.
        model: The learned model, or None if the learner keeps none.
        status: Why they should not be trusted, and what to try; None if there is no reason.
    """

    policy: Policy
    model: POMDP | None = None
    status: str | None = dataclasses.field(default=None, metadata={"static": True})

    def _facts(self) -> dict[str, Any]:
        return {"horizon": self.policy.horizon, "states": self.model and self.model.states}


class Learner(Protocol):
    """Any object with these four methods can be passed to `learn`.

    It may also have `preview(state)`, a `recommend` that is quick enough for every round, and a
    true `off_policy`, if `observe` takes any episodes, proposed or not.
    """

    def init(self, task: Task, *, key: jax.Array) -> Any:
        """The state before any episode."""

    def propose(self, state: Any) -> tuple[Proposal, Any]:
        """What to play next, and the new state."""

    def observe(self, state: Any, episodes: Episodes) -> Any:
        """The state after a round's episodes, which come in the order proposed."""

    def recommend(self, state: Any) -> Recommendation:
        """The best policy and model so far."""


def check_learner(learner: Any) -> None:
    """Refuse anything but an object with a learner's four methods."""
    if isinstance(learner, type):
        raise ValueError(f"expected a learner, not its class; write {learner.__name__}(...)")
    missing = [name for name in _STEPS if not callable(getattr(learner, name, None))]
    if missing:
        raise ValueError(
            f"a learner has the methods {', '.join(_STEPS)}, but a {type(learner).__name__} has "
            f"no {missing[0]}"
        )


def within(proposal: Proposal, budget: Any, **metrics: float) -> Proposal:
    """The first `budget` episodes of a proposal, with further metrics."""
    counts = []
    for count in proposal.episodes:
        if budget > 0:
            counts.append(min(count, budget))
            budget -= count
    return Proposal(list(proposal.policies)[: len(counts)], counts, {**proposal.metrics, **metrics})


def exploiting(
    policy: Policy, played: int, budget: int | None, metrics: Mapping[str, float]
) -> Proposal:
    """A round of one policy. Rounds grow with the episodes played, so that there are few."""
    count = max(1, played // 4)
    if budget is not None and played < budget:
        count = min(count, budget - played)
    return Proposal([policy], [count], metrics)


def preview(learner: Any, state: Any) -> Recommendation:
    """A learner's best so far, as quickly as it can give it."""
    return getattr(learner, "preview", learner.recommend)(state)


def check_plain(task: Task, learner: str) -> None:
    """Refuse all but a task of listed symbols and a finite horizon, begun without episodes."""
    if task.spaces.open_observations or task.spaces.open_rewards:
        raise ValueError(
            f"{learner} needs listed observations, and reward= or reward_values=; OMLE finds them "
            "as they come"
        )
    if task.continuing or task.earlier:
        raise ValueError(
            f"{learner} learns only from whole episodes of its own design, so it takes neither "
            "data= nor an infinite horizon; use OMLE"
        )
