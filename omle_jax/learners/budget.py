"""Sharing a budget of episodes, for learners that run other learners or stop exploring."""

from collections.abc import Mapping
from typing import Any

from omle_jax.learners.protocol import Proposal
from omle_jax.model.policy import Policy

_STEPS = ("init", "propose", "observe", "recommend")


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


def within(proposal: Proposal, budget: int, **metrics: float) -> Proposal:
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
