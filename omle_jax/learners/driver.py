"""The one loop that runs a learner in an environment. It knows nothing of files or terminals."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_memory
from omle_jax.base.draws import seed_of
from omle_jax.data.episodes import Episodes
from omle_jax.environments.environment import Environment
from omle_jax.inference.residuals import too_few_states
from omle_jax.inference.sharding import gathered, spans_processes
from omle_jax.learners.protocol import (
    History,
    Learner,
    Proposal,
    Recommendation,
    Run,
    preview,
    within,
)
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task, costs_of, episode_returns
from omle_jax.planning.evaluation import host_value
from omle_jax.planning.solver import plan

Metrics = dict[str, Any]

UNFINISHED = "the run has not finished; its policy and model, if any, are the best so far"
# An observation, an action and a reward, held by the run and the learner and copied on joining.
BYTES_PER_STEP = 4 * 12
# A round is played in batches of at most this many steps, between which the clock is read.
_BATCH_STEPS = 1 << 19
# Of `seconds`, the shares that finding the optimum may take, and by which a last round may overrun.
_PLANNING, _OVERRUN = 0.1, 0.05
_MARGIN = 1.25  # on the time that `recommend` took before


class Budget(NamedTuple):
    """When a run ends: once any of those that are given is spent."""

    episodes: int | None = None
    steps: int | None = None
    seconds: float | None = None


@dataclasses.dataclass
class Progress:
    """How far a run has come. `Driver` updates it in place, so it is whole after an interrupt.

    Attributes:
        began: When the run would have begun, by `time.monotonic`, had it never been stopped.
        earlier: The episodes from elsewhere, in the task's labels.
        state: The learner's, after `learned` rounds; None if it must be worked out again.
        rows: The finished rounds' metrics.
        parts: Every finished episode. The last may belong to an unfinished round.
        best: The latest answer that the learner was asked for.
    """

    began: float
    earlier: Episodes | None = None
    state: Any = None
    learned: int = 0
    rows: list[Metrics] = dataclasses.field(default_factory=list)
    parts: list[Episodes] = dataclasses.field(default_factory=list)
    best: Recommendation | None = None

    @property
    def data(self) -> Episodes:
        if len(self.parts) > 1:
            self.parts[:] = [Episodes.join(self.parts)]
        return self.parts[0]

    @property
    def spent(self) -> Any:
        """The episodes, steps and seconds so far, as a `Budget`."""
        steps = sum(int(part.steps.sum()) for part in self.parts)
        return Budget(sum(map(len, self.parts)), steps, time.monotonic() - self.began)

    def unfinished(self) -> Run:
        policy, model = (self.best.policy, self.best.model) if self.best else (None, None)
        return Run(policy, model, self.data, History(self.rows), status=UNFINISHED)


class RegretMeter:
    """Scores policies against the best of an agent that is told as much as the learner is."""

    def __init__(self, model: POMDP, seconds: float | None) -> None:
        self._model = model
        # With a size budget and no clock, a resumed run scores as an unbroken one does.
        best = plan(model, beliefs=256, seconds=seconds, tolerance=1e-5)
        self._optimum = best.value
        self._bound = best.value if best.converged else best.upper_bound

    def value(self, policy: Policy) -> float:
        return host_value(self._model, policy)

    def score(self, played: list[tuple[Policy, float]], last: Metrics) -> Metrics:
        """A round's columns, from each policy's number of episodes and the last round's columns."""
        earned = sum(count * self.value(policy) for policy, count in played if count)
        count = sum(count for _, count in played)
        return {
            "value": earned / count,
            "optimal_value": self._optimum,
            "regret": last.get("regret", 0.0) + max(count * self._optimum - earned, 0.0),
            "regret_high": last.get("regret_high", 0.0) + max(count * self._bound - earned, 0.0),
        }


class Driver:
    """Plays a learner's rounds, from where `progress` stands until the budget is spent."""

    def __init__(
        self,
        environment: Environment,
        learner: Learner,
        task: Task,
        key: jax.Array,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self._environment, self._learner, self._task = environment, learner, task
        self._budget, self._progress = budget, progress
        # Each process of a mesh plays episodes of its own.
        player = 1 + (jax.process_index() if spans_processes(task.mesh) else 0)
        self._learner_key, self._play_key = (_key(seed_of(key), path) for path in (0, player))
        self._meter: RegretMeter | None = None
        # The seconds that the last two rounds spent before playing, and after it. The lesser is
        # what to expect, since a round that compiles says little of the next.
        self._before, self._after = [0.0], [0.0]
        # The seconds that `recommend` last took, and the steps played and seconds left by then.
        self._recommended: tuple[float | None, Any, float] = None, 0, math.inf

    def run(self, after_round: Callable[[Metrics], None]) -> Run:
        self._catch_up()
        seconds, model = self._budget.seconds, self._environment.model
        if model is not None:
            self._meter = RegretMeter(model, seconds and _PLANNING * seconds)
        self._recommended = None, 0, self._left().seconds
        more = self._goes_on()
        while True:
            while more:
                self._round(after_round)
                more = self._goes_on()
            began, run = time.monotonic(), self._result()
            self._recommended = time.monotonic() - began, run.data.steps.sum(), self._left().seconds
            if not (more := self._goes_on()):
                return run

    def update_best(self) -> None:
        """Put the learner's best so far in `progress`. If it has none to give, the last stays."""
        if self._progress.state is not None:
            with contextlib.suppress(Exception):
                self._progress.best = self._opened(preview(self._learner, self._progress.state))

    def _catch_up(self) -> None:
        """Bring the learner's state to the end of the finished rounds, from their episodes."""
        learner, progress = self._learner, self._progress
        ends, state = [0, *(row["episodes"] for row in progress.rows)], progress.state
        if state is None:
            state = learner.init(self._task, key=self._learner_key)
            if progress.earlier is not None:
                state = learner.observe(state, progress.earlier)
            if progress.rows and getattr(learner, "off_policy", False):
                state, ends = learner.observe(state, progress.data[: ends[-1]]), []
        else:
            ends = ends[progress.learned :]
        for first, end in itertools.pairwise(ends):
            state = learner.observe(learner.propose(state)[1], progress.data[first:end])
        progress.state, progress.learned = state, len(progress.rows)

    def _left(self) -> Any:
        pairs = zip(self._budget, self._progress.spent, strict=True)
        return Budget._make(math.inf if most is None else most - spent for most, spent in pairs)

    def _reserve(self) -> float:
        """The seconds to keep for `recommend`. What it takes is known only by trying, so it is
        tried halfway, and again halfway to the end if it may have grown with the steps."""
        cost, steps, left = self._recommended
        if cost is None or self._budget.seconds is None:
            return left / 2 if self._budget.seconds else 0.0
        return max(_MARGIN * cost, min(cost * self._progress.spent.steps / steps, left / 2))

    def _goes_on(self) -> bool:
        """Whether there is room for another round."""
        rows, left = self._progress.rows, self._left()
        owed = not rows or rows[-1]["episodes"] < self._progress.spent.episodes
        overrun = _OVERRUN * (self._budget.seconds or 0)
        thinking = max(min(self._before) + min(self._after) - overrun, 0)
        room = min(left.episodes, left.steps, left.seconds - self._reserve() - thinking) > 0
        flags = gathered(self._task.mesh, np.array([owed, room]))
        return bool(flags[:, 0].any() or flags[:, 1].all())

    def _round(self, after_round: Callable[[Metrics], None]) -> None:
        progress, task, began = self._progress, self._task, time.monotonic()
        last = progress.rows[-1] if progress.rows else {"episodes": 0}
        proposal, state = self._learner.propose(progress.state)
        if not isinstance(proposal, Proposal):
            raise ValueError("propose must return a learners.Proposal and the new state")
        done = last["episodes"]
        proposal = within(proposal, (self._budget.episodes or math.inf) - done)
        self._before = [self._before[-1], time.monotonic() - began]
        deadline = time.monotonic() + self._left().seconds - self._reserve() - min(self._after)

        ends = [done]
        for policy, count in zip(proposal.policies, proposal.episodes, strict=True):
            ends.append(self._play(policy, ends[-1] + int(count), done, deadline))
        # A learner would spend minutes and gigabytes on its way to the limit on observations.
        since = done
        while self._environment.outgrows(progress.data, since, self._steps_left(deadline)):
            since = progress.spent.episodes
            end = min(since + 1 + since // 8, self._budget.episodes or 2 * since)
            ends[-1] = self._play(policy, end, done, deadline)

        began, episodes = time.monotonic(), progress.data[done : ends[-1]]
        row: Metrics = {"round": len(progress.rows) + 1, "episodes": ends[-1]}
        if task.continuing or self._budget.steps:
            row["steps"] = int(progress.data.steps[: ends[-1]].sum())
        # In a continuing task, 1 / (1 - discount) steps count as one episode.
        sizes = episodes.steps * (1 - task.discount) if task.continuing else np.ones(len(episodes))
        row["return"] = float(_earned(task, episodes) / sizes.sum())
        row |= {name: _plain(value) for name, value in proposal.metrics.items() if name not in row}
        if self._meter is not None:
            parts = np.split(sizes, np.array(ends[1:-1], int) - done)
            counts = [float(part.sum()) for part in parts]
            row |= self._meter.score(list(zip(proposal.policies, counts, strict=True)), last)
        state = self._learner.observe(state, episodes)
        progress.state, progress.learned, progress.rows = state, row["round"], [*progress.rows, row]
        after_round(dict(row))
        self._after = [self._after[-1], time.monotonic() - began]

    def _play(self, policy: Policy, end: int, done: int, deadline: float) -> int:
        """Play until there are `end` episodes or the budget is spent, and return where that is.

        Episodes that were kept from an interrupted round are not played again. A round, which
        began with `done`, always gets one.
        """
        progress, longest = self._progress, self._task.longest
        while (count := progress.spent.episodes) < end:
            steps = min(self._left().steps, _BATCH_STEPS)
            if count > done and (steps <= 0 or time.monotonic() > deadline):
                break
            check_memory("keeping more episodes", BYTES_PER_STEP * progress.spent.steps)
            batch = min(end - count, max(math.ceil(steps / longest), 1))
            limits = {"steps": self._left().steps, "deadline": deadline}
            self._environment.play(policy, batch, self._play_key, progress.parts, **limits)
        return min(count, end)

    def _steps_left(self, deadline: float) -> float:
        left, in_time = self._left(), time.monotonic() < deadline
        return min(left.steps, left.episodes * self._task.longest) if in_time else 0

    def _result(self) -> Run:
        progress = self._progress
        progress.best = best = self._opened(self._learner.recommend(progress.state))
        value = None if self._meter is None else self._meter.value(best.policy)
        model, status = best.model, best.status
        checks = status is None and _was_told_states(self._learner)
        if checks and model is not None and too_few_states(model, progress.data):
            status = (
                f"the episodes show more than a model of {model.states} states explains; use more "
                "states, or leave states out to have them found"
            )
        return Run(best.policy, model, progress.data, History(progress.rows), value, status)

    def _opened(self, best: Any) -> Recommendation:
        """An answer whose policy and model expect what the task left to be found."""
        spaces = self._task.spaces
        flags = {name: True for name in ("open_observations", "open_rewards") if vars(spaces)[name]}

        def opened(thing: Any) -> Any:
            if thing is None or not flags:
                return thing
            return replaced(thing, spaces=dataclasses.replace(thing.spaces, **flags))

        policy = self._environment.in_parts(opened(best.policy))
        model, status = getattr(best, "model", None), getattr(best, "status", None)
        return Recommendation(policy, opened(model), status)


def _earned(task: Task, episodes: Episodes) -> Any:
    """The sum of the episodes' returns; in a continuing task, of their rewards less costs."""
    if not task.continuing:
        return episode_returns(task, episodes).sum()
    costs = 0 if task.cost is None else costs_of(task.cost, episodes.actions)
    return (episodes.rewards - costs).sum()


def _was_told_states(learner: Any) -> bool:
    inner = getattr(learner, "learner", None)
    return _was_told_states(inner) if inner else getattr(learner, "states", None) is not None


def _key(seed: np.ndarray, *path: int) -> jax.Array:
    bits = np.random.SeedSequence([*seed.tolist(), *path]).generate_state(2)
    return jax.random.wrap_key_data(jax.device_put(bits), impl="threefry2x32")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
