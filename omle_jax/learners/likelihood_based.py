"""What OMLE and its baselines share: their settings, and the models that those describe."""

import abc
from types import ModuleType
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from omle_jax.analysis.revealing import MAX_WINDOW
from omle_jax.base.arrays import namespace, replaced
from omle_jax.base.checks import check_count, check_number
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.families.base import Family
from omle_jax.families.model_class import check_class, check_size, constrained, family_of
from omle_jax.families.tabular import Factored
from omle_jax.learners import dense, finding, round as rounds
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.memory.round import Settings
from omle_jax.memory.rules import Rules
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import EmissionGiven, check_emission_given
from omle_jax.model.spaces import match
from omle_jax.model.task import Task
from omle_jax.search.ascent import Objective


class LikelihoodLearner(eqx.Module):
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
    rules: ClassVar[rounds.Rules] = rounds.Rules()
    memory_rules: ClassVar[Rules] = Rules()
    # The first is the plan's value, and `choose` gives any after two.
    metrics: ClassVar[tuple[str, ...]] = "planned_value", "log_likelihood"

    def __check_init__(self) -> None:
        self._needs_states(
            alpha=self.alpha > 0, window=self.window != 1, stationary=not self.stationary,
            emission_given=self.emission_given is not None,
        )  # fmt: skip
        if not self.finds_states:
            check_class(self.states, self.stationary, self.emission_given, self.family)
        check_emission_given(self.emission_given or "state")
        check_count("window", self.window, most=MAX_WINDOW)

    @property
    def finds_states(self) -> bool:
        """Whether it finds its own states, having been told neither `states` nor `family`."""
        return self.states is None and self.family is None

    @property
    def off_policy(self) -> bool:
        """Whether `observe` takes any episodes, proposed or not."""
        return not getattr(self, "mixture", False)

    def _needs_states(self, **given: bool) -> None:
        for name in given:
            if given[name] and self.finds_states:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} needs states=, the number of hidden states"
                )

    @property
    def _steps(self) -> ModuleType:
        return finding if self.finds_states else dense

    def init(self, task: Task, *, key: jax.Array) -> Any:
        """The state before any episode. It refuses a task that these settings cannot learn."""
        return self._steps.init(self, task, key)

    def propose(self, state: Any) -> tuple[Proposal, Any]:
        """The policies to play next, for how many episodes, and this round's metrics."""
        return self._steps.propose(self, state)

    def observe(self, state: Any, episodes: Episodes) -> Any:
        """The state with a round's episodes added."""
        check_episodes(episodes)
        if episodes.steps.max() > state.task.longest:
            raise ValueError(
                f"episode {int(episodes.steps.argmax())} has {episodes.steps.max()} actions, but "
                f"the task's horizon is {state.task.longest}"
            )
        return self._steps.observe(self, state, episodes)

    def recommend(self, state: Any) -> Recommendation:
        """The best-fitting model and its plan. Before any episode, uniform play and no model."""
        if state.data is None:
            return Recommendation(Policy.uniform(state.task.spaces, state.task.horizon))
        return self._steps.recommend(self, state)

    def preview(self, state: Any) -> Recommendation:
        """`recommend` for a run that is not finished. It does not wait for a first compilation."""
        early = self.finds_states and state.sizes is None
        return self.recommend(replaced(state, data=None) if early else state)

    @property
    def columns(self) -> tuple[str, ...]:
        """A round's columns in the history, without `states`."""
        return *self.metrics, "states"

    @abc.abstractmethod
    def choose(self, now: rounds.Round) -> rounds.Choice:
        """The model to plan in, given `states` or `family`. It is traced."""

    def exploration(self, task: Task, episodes: Any) -> dict[str, Any]:
        """How it explores without `states`: the fields of `Settings` that differ from greed's."""
        return {}

    def settings(self, task: Task, episodes: Any, budget: int, last: Any) -> Settings:
        """Those of a round without `states`, after so many episodes of a `budget`."""
        given = Settings(0, False, 0, self.growth, episodes - task.earlier, budget, last, False)
        given = given._replace(**self.exploration(task, episodes))
        kinds = np.float32, bool, np.float32, np.float32, np.int32, np.float32, bool, bool
        return Settings(*map(namespace(given).asarray, given, kinds))

    def models(self, task: Task) -> tuple[Family, Objective]:
        """The models that these settings describe in a task, and how they are valued.

        A continuing task is explored a stretch at a time.
        """
        if self.window > task.longest + 1:
            raise ValueError(f"window is {self.window}, but an episode has {task.longest} actions")
        family = family_of(
            task.spaces, task.first_seen, task.longest, states=self.states,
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
        return family, Objective(family, task.longest, task.discount, reward, task.cost)

    def switches(self, horizon: int) -> range:
        """The steps from which a round's policies, one for each, act uniformly."""
        return range(horizon, horizon + 1)

    def radius(self, task: Task, family: Any, episodes: Any) -> Any:
        """The user's β after some episodes; None if there is none."""

    def round_size(self, values: Any, returns: Any, played: Any) -> Any:
        """Episodes for the next round: `growth` times those so far, and at least 1."""
        xp = namespace(played)
        return xp.maximum(xp.asarray(self.growth * played + 1e-4).astype(xp.int32), 1)

    def reported(self, family: Family, decision: rounds.Decision) -> dict[str, Any]:
        """A round's columns in the history."""
        return decision.metrics

    def without_radius(self) -> "LikelihoodLearner":
        """The settings that `decide` is compiled for."""
        return self
