"""What OMLE and its baselines share: the model class, fitter, projection and planner."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.analysis.revealing import MAX_WINDOW, revealing
from omle_jax.base.arrays import replaced, take
from omle_jax.base.checks import check_count, check_number
from omle_jax.base.keys import seed_of
from omle_jax.families import factors, starts
from omle_jax.families.space import (
    ModelSpace,
    Parameters,
    check_class,
    check_size,
    constrained,
    model_space,
    valued,
)
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.episodes import Episodes, check_episodes
from omle_jax.model.mixture import mixed
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP, EmissionGiven, check_emission_given
from omle_jax.model.spaces import match
from omle_jax.model.symbols import emitting
from omle_jax.model.task import Task
from omle_jax.planning.solver import sized_plan
from omle_jax.search import population
from omle_jax.search.em import Climb
from omle_jax.search.evidence import growing_batch

_FINAL_REFITS = 4
_SECOND_OPINIONS = 0.02


class State(eqx.Module):
    """A learner's memory. Treat it as opaque: pass it from one step to the next."""

    task: Task
    seed: np.ndarray
    rounds: int = 0
    episodes: int = 0
    data: Episodes | None = None
    fits: Climb | None = None
    factored: np.ndarray | None = None
    leaders: tuple[Parameters, ...] = ()
    played: tuple[Policy, ...] = ()


@dataclasses.dataclass(frozen=True)
class Round:
    """What a learner works with while it chooses: its models, its data and a fresh fit."""

    space: ModelSpace
    batch: Batch
    fits: Climb
    rng: starts.Rng

    @property
    def sober(self) -> Parameters:
        """The best fit with one more count spread over each row, so that it rules nothing out."""
        best = take(self.fits, 0)
        if best.counts is None:
            return best.parameters
        counts = factors.pooled(self.space, best.counts)
        return factors.from_pooled(self.space, {n: c + 1 / c.shape[-1] for n, c in counts.items()})

    def ended(self, state: State, **changes: Any) -> State:
        """The learner's state once this round's policy is chosen."""
        kept = {"fits": self.fits, "factored": self.space.factored}
        return replaced(state, rounds=state.rounds + 1, **kept, **changes)


class LikelihoodLearner(eqx.Module):
    """Refits by maximum likelihood every round. A subclass says what to play."""

    states: int | None = None
    alpha: float = 0.0
    window: int = 1
    stationary: bool = True
    emission_given: EmissionGiven | None = eqx.field(default=None, kw_only=True)
    family: Any = eqx.field(default=None, kw_only=True)
    growth: float = eqx.field(default=0.1, kw_only=True)

    def __check_init__(self) -> None:
        check_class(self.states, self.stationary, self.emission_given, self.family)
        check_emission_given(self.emission_given or "state")
        check_number("alpha", self.alpha)
        check_count("window", self.window, most=MAX_WINDOW)
        check_number("growth", self.growth)

    @abc.abstractmethod
    def propose(self, state: State) -> tuple[Proposal, State]:
        """The policies to play next, for how many episodes, and this round's metrics."""

    def init(self, task: Task, *, key: jax.Array) -> State:
        """The state before any episode. It refuses a task that these settings cannot learn."""
        if self.window > task.horizon + 1:
            raise ValueError(f"window is {self.window}, but an episode has {task.horizon} actions")
        task = replaced(task, mesh=sharding.checked_mesh(task.mesh))
        paid = task.spaces.rewards if task.reward is None else task.reward
        # Where every step costs, ending is the best that could happen, so optimism must allow it.
        state = State(_ending(task) if np.asarray(paid).max() < 0 else task, seed_of(key))
        check_size(self._space(state), 2 * population.SIZE)
        return state

    def observe(self, state: State, episodes: Episodes) -> State:
        """The state with a round's episodes added."""
        check_episodes(episodes)
        if episodes.steps.max() > state.task.horizon:
            raise ValueError(
                f"episode {int(episodes.steps.argmax())} has {episodes.steps.max()} actions, but "
                f"the task's horizon is {state.task.horizon}"
            )
        news = np.array([len(episodes), episodes.terminated.any()])
        count, ended = sharding.gathered(state.task.mesh, news).sum(0)
        if ended and not state.task.spaces.ends:
            # The first early ending adds symbols, so the fits begin again.
            state = replaced(state, task=_ending(state.task), fits=None, leaders=())
        data = episodes if state.data is None else state.data + episodes
        return replaced(state, data=data, episodes=state.episodes + int(count))

    def recommend(self, state: State) -> Recommendation:
        """The best-fitting model and its plan. Before any episode, uniform play and no model."""
        if state.data is None:
            return Recommendation(Policy.uniform(state.task.spaces, state.task.horizon))
        now = self._refit(state, _FINAL_REFITS)
        best = take(now.fits.parameters, 0)
        # Where the best fit values two actions alike, a trace of other likely models decides, so
        # that the policy does not rest on one fit's reading of an action that was seldom tried.
        others = [take(now.fits.parameters, i) for i in population.distinct(now.fits, 3)[1:]]
        others += [now.sober, *state.leaders[:1]]
        weights = [1 - _SECOND_OPINIONS, *[_SECOND_OPINIONS / len(others)] * len(others)]
        pooled = mixed([now.space.seen(parameters) for parameters in [best, *others]], weights)
        return Recommendation(sized_plan(pooled).policy, now.space.public(best))

    def _space(self, state: State) -> ModelSpace:
        task = state.task
        space = model_space(
            task.spaces,
            task.first_seen,
            task.horizon,
            states=self.states,
            stationary=self.stationary,
            emission_given=self.emission_given,
            family=self.family,
        )
        reward, own = task.reward, space.template.spaces
        if reward is not None:
            owners = "the family", "the environment"
            reward = reward[
                ..., match("observation", own.observations, task.spaces.observations, owners)
            ]
        space = valued(space, task.horizon, task.discount, reward)
        return constrained(space, self.alpha, self.window)

    def _refit(self, state: State, times: int = 1) -> Round:
        assert state.data is not None
        space, rng = self._space(state), np.random.default_rng([*state.seed, state.rounds])
        batch = growing_batch(space, state.data, state.task.mesh)
        if self.family is None:
            first = factors.all_factored(space)
            space = replaced(space, factored=first if state.factored is None else state.factored)
        fits = state.fits
        for _ in range(times):
            counts = None if fits is None else take(fits, 0).counts
            if counts is not None and space.factored is not None:
                space = replaced(space, factored=factors.still_factored(space, counts))
            fits = population.refit(space, batch, fits, list(state.leaders), rng)
        assert fits is not None
        return Round(space, batch, fits, rng)

    def _round_size(self, state: State) -> int:
        """Episodes for the next round: `growth` times those so far, and at least 1."""
        return max(1, int(self.growth * len(state.data or ())))

    def _first_round(self, state: State) -> tuple[Proposal, State]:
        """With no data every policy is as good as any other, so play uniformly."""
        uniform = Policy.uniform(state.task.spaces, state.task.horizon)
        return Proposal([uniform], [1]), replaced(state, rounds=state.rounds + 1)

    def _sigma(self, space: ModelSpace, model: POMDP) -> float:
        return revealing(emitting(model, space.rewards), self.window)


def _ending(task: Task) -> Task:
    return replaced(task, spaces=dataclasses.replace(task.spaces, ends=True))
