"""What a learner is: four steps over an explicit state. And the record of its run."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np

from omle_jax.base.checks import check_count
from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes
from omle_jax.model.policy import Policy, check_policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task

if TYPE_CHECKING:
    import pandas as pd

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


class History(Summarised):
    """One row of metrics per round. `history[3]` is a row and `history["regret"]` a column.

    Every row has `round`, `episodes` (so far) and `return` (the round's mean), with `steps` (so
    far) in a continuing task or under a budget of them. When the environment is a model it also has
    `value` (exact, of what was played), `optimal_value`, `regret` (cumulative and exact) and
    `regret_high`, which is larger than `regret` only if the optimum could not be certified. The
    learner adds its own columns.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._rows = tuple(dict(row) for row in rows)

    @property
    def columns(self) -> list[str]:
        """The names of the metrics."""
        return list(dict.fromkeys(name for row in self._rows for name in row))

    def to_dataframe(self) -> "pd.DataFrame":
        """One row per round and one column per metric."""
        import pandas as pd

        return pd.DataFrame(list(self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(dict, self._rows)

    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, str):
            if index not in self.columns:
                raise KeyError(f"the history has no {index!r}; it has {self.columns}")
            return np.array([row.get(index, np.nan) for row in self._rows])
        return History(self._rows[index]) if isinstance(index, slice) else dict(self._rows[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self._rows == other._rows

    def _facts(self) -> dict[str, Any]:
        last = self._rows[-1] if self._rows else {}
        return {"rounds": len(self), **{f"last {k}": v for k, v in last.items() if k != "round"}}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run(Summarised):
    """What `learn` returns.

    Attributes:
        policy: The recommended policy. In an unfinished run it is the best so far, or None.
        model: The learned model, if the learner keeps one.
        data: Every episode drawn, in order; not those given as `data`.
        history: One row of metrics per round.
        value: The recommended policy's exact expected return, if the environment is a model.
        status: What the run showed to be amiss, and what to try; None if nothing.
    """

    policy: Policy | None
    model: POMDP | None
    data: Episodes
    history: History
    value: float | None = None
    status: str | None = None

    def _facts(self) -> dict[str, Any]:
        last = self.history[-1] if len(self.history) else {}
        regret = last.get("regret")
        if regret is not None and last["regret_high"] > regret:
            regret = f"{regret:.6g} to {last['regret_high']:.6g}"
        return {
            "episodes": len(self.data),
            "rounds": len(self.history),
            "model states": self.model and self.model.states,
            "last round's return": last.get("return"),
            "recommended policy's value": self.value,
            "optimal value": last.get("optimal_value"),
            "regret": regret,
            "status": self.status,
        }
