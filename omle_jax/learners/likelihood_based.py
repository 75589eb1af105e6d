"""What OMLE and its baselines share: their settings, and the four steps around `decide`."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from omle_jax.analysis.revealing import MAX_WINDOW
from omle_jax.base.arrays import float_type, replaced, take
from omle_jax.base.checks import check_count, check_number
from omle_jax.base.compilation import quick_jit
from omle_jax.base.keys import generator
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.environments.returns import episode_returns
from omle_jax.families.base import Family
from omle_jax.families.factored import Factored
from omle_jax.families.model_class import (
    check_class,
    check_size,
    constrained,
    family_of,
    public_model,
    unusable,
)
from omle_jax.inference import sharding
from omle_jax.inference.batch import Batch, make_batch, merge_equal
from omle_jax.inference.encoding import encode
from omle_jax.learners import growing, round as rounds
from omle_jax.learners.open_tasks import in_symbols, widened
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.mixture import mixed
from omle_jax.model.policy import Policy, then_uniform
from omle_jax.model.pomdp import EmissionGiven, check_emission_given
from omle_jax.model.spaces import match
from omle_jax.model.symbols import emitting
from omle_jax.model.task import Task
from omle_jax.planning.point_based import as_policy
from omle_jax.planning.solver import sized_plan
from omle_jax.search.goals import Objective

_decide = quick_jit(rounds.decide)


class State(eqx.Module):
    """A learner's memory. Treat it as opaque: pass it from one step to the next.

    Attributes:
        memory: None before the first fit, and after the symbols have changed.
        models: Those of the last round, which take a while to build.
        episodes: The episodes so far, on all processes.
        played: Each round's policy, with the episodes before it, where they are needed again.
    """

    task: Task
    key_bits: np.ndarray
    memory: rounds.Memory | None = None
    models: tuple[Family, Objective] | None = None
    episodes: int = 0
    data: Episodes | None = None
    played: tuple[tuple[Policy, int], ...] = ()


class LikelihoodLearner(rounds.Explorer):
    """Refits by maximum likelihood every round. A subclass says which model to plan in."""

    states: int | None = eqx.field(default=None, static=True)
    alpha: float = eqx.field(default=0.0, static=True, converter=lambda a: check_number("alpha", a))
    window: int = eqx.field(default=1, static=True)
    stationary: bool = eqx.field(default=True, static=True)
    emission_given: EmissionGiven | None = eqx.field(default=None, kw_only=True, static=True)
    family: Any = eqx.field(default=None, kw_only=True)
    growth: float = eqx.field(
        default=0.1, kw_only=True, static=True, converter=lambda g: check_number("growth", g)
    )
    # The rule by which a learner that finds its own states explores.
    exploration: ClassVar[str]

    def __check_init__(self) -> None:
        self._needs_states(
            alpha=self.alpha > 0, window=self.window != 1, stationary=not self.stationary,
            emission_given=self.emission_given is not None,
        )  # fmt: skip
        if not self.grows:
            check_class(self.states, self.stationary, self.emission_given, self.family)
        check_emission_given(self.emission_given or "state")
        check_count("window", self.window, most=MAX_WINDOW)

    @property
    def grows(self) -> bool:
        """Whether it finds its own states, having been told neither `states` nor `family`."""
        return self.states is None and self.family is None

    def _needs_states(self, **given: bool) -> None:
        for name in given:
            if given[name] and self.grows:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} needs states=, the number of hidden states"
                )

    def init(self, task: Task, *, key: jax.Array) -> Any:
        """The state before any episode. It refuses a task that these settings cannot learn."""
        if self.grows:
            return growing.init(self, task, key)
        task = replaced(task, mesh=sharding.checked_mesh(task.mesh))
        if not (task.spaces.open_observations or task.spaces.open_rewards):
            self.models(task)
        elif sharding.spans_processes(task.mesh):
            raise ValueError("with several processes, declare the observations and the rewards")
        return State(task, generator(key).integers(2**32, size=2, dtype=np.uint32))

    def propose(self, state: Any) -> tuple[Proposal, Any]:
        """The policies to play next, for how many episodes, and this round's metrics."""
        if self.grows:
            return growing.propose(self, state)
        task = state.task
        if state.data is None:
            # With no data every policy is as good as any other.
            return Proposal([Policy.uniform(task.spaces, task.horizon)], [1]), state
        family, objective, decision, state = self._decided(state, exploring=True)
        policy = as_policy(decision.policy, emitting(family.template, family.rewards).spaces)
        policies = [then_uniform(policy, steps) for steps in self.switches(task.horizon)]
        returns = objective.in_mapped_units(episode_returns(task, state.data))
        size = self.round_size(decision.values, returns, len(returns))
        each = max(1, sharding.largest(task.mesh, int(size))[0] // len(policies))
        metrics = jax.tree.map(float, self._metrics(family, decision))
        return Proposal(policies, [each] * len(policies), metrics), self._noted(state, policy)

    def observe(self, state: Any, episodes: Episodes) -> Any:
        """The state with a round's episodes added."""
        check_episodes(episodes)
        task = state.task
        if episodes.steps.max() > task.horizon:
            raise ValueError(
                f"episode {int(episodes.steps.argmax())} has {episodes.steps.max()} actions, but "
                f"the task's horizon is {task.horizon}"
            )
        if self.grows:
            return growing.observe(self, state, episodes)
        news = np.array([len(episodes), episodes.terminated.any()])
        count, ended = sharding.gathered(task.mesh, news).sum(0)
        data = episodes if state.data is None else state.data + episodes
        count = state.episodes + int(count)
        wider = widened(task, data, bool(ended), count.bit_length() > state.episodes.bit_length())
        state = replaced(state, data=data, episodes=count)
        return (
            state
            if wider.spaces == task.spaces
            else replaced(state, task=wider, memory=None, models=None)
        )

    def recommend(self, state: Any) -> Recommendation:
        """The best-fitting model and its plan. Before any episode, uniform play and no model."""
        if self.grows:
            return growing.recommend(self, state)
        if state.data is None:
            return Recommendation(Policy.uniform(state.task.spaces, state.task.horizon))
        for _ in range(rounds.FINAL_REFITS):
            family, objective, decision, state = self._decided(state, exploring=False)
        if state.memory is None or not np.isfinite(state.memory.fits.objective[0]):
            raise unusable(family)
        models = [objective.task(family.seen(p)) for p in (decision.parameters, decision.smoothed)]
        policy = sized_plan(mixed(models, [1 - rounds.LAST_HEDGE, rounds.LAST_HEDGE])).policy
        return Recommendation(policy, objective.task(public_model(family, decision.parameters)))

    def models(self, task: Task) -> tuple[Family, Objective]:
        """The models that these settings describe in a task, and how they are valued."""
        if self.window > task.horizon + 1:
            raise ValueError(f"window is {self.window}, but an episode has {task.horizon} actions")
        family = family_of(
            task.spaces, task.first_seen, task.horizon, states=self.states,
            stationary=self.stationary, emission_given=self.emission_given, family=self.family,
        )  # fmt: skip
        check_size(family, 2 * rounds.POPULATION)
        model, reward = family.template, task.reward
        if self.family is None and model.emission_given == "move" and model.spaces.rewards:
            family = Factored.of(family)
        if reward is not None and self.family is not None:
            own, owners = model.spaces.observations, ("the family", "the environment")
            reward = reward[..., match("observation", own, task.spaces.observations, owners)]
        family = replaced(family, prior=self.rules.prior, sharing=self.rules.sharing)
        family = constrained(family, self.alpha, self.window)
        return family, Objective(family, task.horizon, task.discount, reward, task.cost)

    def switches(self, horizon: int) -> range:
        """The steps from which a round's policies, one for each, act uniformly."""
        return range(horizon, horizon + 1)

    def radius(self, task: Task, family: Family, episodes: Any) -> Any:
        """The user's β after some episodes; None if there is none."""

    def round_size(self, values: Any, returns: Any, played: Any) -> Any:
        """Episodes for the next round: `growth` times those so far, and at least 1."""
        return rounds.largest_round(self.growth, played)

    def _metrics(self, family: Family, decision: rounds.Decision) -> dict[str, Any]:
        return decision.metrics

    def _noted(self, state: State, policy: Policy) -> State:
        return state

    def refitted(self, state: State, times: int) -> tuple[State, float]:
        """The state after some refits, and the log evidence for the family (Cheeseman–Stutz)."""
        family, _, memory, batch = self._inputs(state)
        for _ in range(times):
            memory, evidence = _refit(family, memory, batch, self.rules)
        return replaced(state, memory=jax.device_get(memory)), float(evidence)

    def _inputs(self, state: State) -> tuple[Family, Objective, rounds.Memory, Batch]:
        assert state.data is not None
        task, (family, objective) = state.task, state.models or self.models(state.task)
        model = emitting(family.template, family.rewards)
        distinct = merge_equal(encode(in_symbols(task, state.data), model))
        batch = make_batch(*distinct, mesh=task.mesh, width=task.horizon)
        return family, objective, state.memory or rounds.first_memory(family, state.key_bits), batch

    def _decided(
        self, state: State, exploring: bool
    ) -> tuple[Family, Objective, rounds.Decision, State]:
        family, objective, memory, batch = self._inputs(state)
        beta = self.radius(state.task, family, state.episodes)
        decision, memory = jax.device_get(
            _decide(
                self.without_radius(), family, objective, memory, batch,
                np.asarray(state.episodes, np.int32),
                None if beta is None else np.asarray(beta, float_type()), np.asarray(exploring),
            )
        )  # fmt: skip
        # A user's own module cannot be written to a checkpoint, so it is not kept.
        state = replaced(
            state, memory=memory, models=None if self.family is not None else (family, objective)
        )
        return replaced(family, structure=memory.structure), objective, decision, state

    def without_radius(self) -> "LikelihoodLearner":
        """The settings that `decide` is compiled for."""
        return self


@quick_jit
def _refit(
    family: Family, memory: rounds.Memory, batch: Batch, rules: rounds.Rules
) -> tuple[rounds.Memory, jax.Array]:
    memory = rounds.refit(family, memory, batch, rules)[0]
    best, family = take(memory.fits, 0), replaced(family, structure=memory.structure)
    return memory, best.log_likelihood - family.occam_penalty(best.parameters, best.counts)
