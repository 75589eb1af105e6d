"""OOM-UCB (Jin et al., Algorithm 1), reconstructed from the constraints in their Appendix C."""

import math

import equinox as eqx
import jax
import numpy as np

from omle_jax.analysis.revealing import revealing
from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.checks import check_count, check_key, check_number
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family, Parameters
from omle_jax.families.model_class import constrained, family_of, public_model
from omle_jax.inference.encoding import encode
from omle_jax.learners.moments import Moments, moment_search, no_moments
from omle_jax.learners.protocol import Proposal, Recommendation, check_declared
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task
from omle_jax.planning.solver import plan
from omle_jax.search.goals import BestPolicy, Objective

_LEADERS = 4
# A few counts have heavier tails than √k allows for, and would put the truth outside the set.
_HEAD_START = 4


class MomentState(eqx.Module):
    """The counts so far, the last search's leaders, and each round's policy and length."""

    task: Task
    key: jax.Array
    moments: Moments
    leaders: Parameters
    model: POMDP | None = None
    played: tuple[Policy, ...] = ()
    lengths: tuple[int, ...] = ()


class OOMUCB(eqx.Module):
    """Optimism over the models whose observable operators agree with counts of three observations.

    Each of the paper's rounds probes every step with every pair of actions, so it costs
    `(horizon - 1) A² + A` episodes. It needs the papers' model: emissions by state, a first
    observation, reward by observation, and every step revealing. It recommends the mixture of its
    rounds' policies, and the last optimistic model.

    Args:
        states: The number of hidden states; at most the number of observations.
        alpha: The least revealing strength σ that a model may have; above 0.
        stationary: False gives every step its own tables.
        constant: The c in the radii β_k = c √((k + 4) log(KAOH)) and γ_k = √S β_k / α.
        growth: One search serves this many of the paper's rounds for each so far, and at least 1.
    """

    states: int
    alpha: float
    stationary: bool = True
    constant: float = eqx.field(default=0.3, kw_only=True)
    growth: float = eqx.field(default=0.1, kw_only=True)

    def __check_init__(self) -> None:
        check_count("states", self.states)
        check_number("growth", self.growth)
        for name in ("alpha", "constant"):
            if check_number(name, getattr(self, name)) == 0:
                raise ValueError(f"OOM-UCB's radii need {name} above 0; OMLE can do without")

    def init(self, task: Task, *, key: jax.Array) -> MomentState:
        """The state before any episode."""
        check_declared(task, "OOM-UCB")
        if task.spaces.rewards is not None or task.spaces.ends or not task.first_seen:
            raise ValueError(
                "OOM-UCB needs reward by observation, a first observation and episodes of full "
                "length; use OMLE for this task"
            )
        if self.states > len(task.spaces.observations):
            raise ValueError(
                "OOM-UCB needs at most as many states as observations; "
                f"for {self.states} states use OMLE with window=2 or more"
            )
        leaders = np.stack([self._models(task)[0].origin] * _LEADERS)
        return MomentState(task, check_key(key), no_moments(task), leaders)

    def propose(self, state: MomentState) -> tuple[Proposal, MomentState]:
        """The optimistic policy's probes. `residual` is at most 1 for a model inside the set."""
        family, objective = self._models(state.task)
        key = jax.random.fold_in(state.key, len(state.played))
        goal, moments = BestPolicy(objective), self.evidence(state)
        found, residual, leaders = jax.device_get(
            moment_search(family, goal, moments, state.leaders, key)
        )
        model = objective.task(public_model(family, found))
        planned = plan(model, beliefs=32, seconds=None, tolerance=1e-3)
        policy, value = planned.policy, planned.value
        probes = [_probing(policy, *probe) for probe in _probes(state.task)]
        length = max(1, int(self.growth * sum(state.lengths)))
        metrics = {
            "optimistic_value": value,
            "residual": float(residual),
            "sigma": revealing(model),
        }
        state = replaced(
            state,
            leaders=leaders,
            model=model,
            played=(*state.played, policy),
            lengths=(*state.lengths, length),
        )
        return Proposal(probes, [length] * len(probes), metrics), state

    def observe(self, state: MomentState, episodes: Episodes) -> MomentState:
        """The state with a round's counts added. The episodes come in the order proposed."""
        if (episodes.steps != state.task.horizon).any():
            raise ValueError("OOM-UCB needs episodes of full length, and one ended early; use OMLE")
        coded = encode(episodes, self._models(state.task)[0].template)
        seen = np.column_stack([coded.first, coded.symbols]).astype(int)
        probes = np.repeat(_probes(state.task), state.lengths[-1], axis=0)[: len(episodes)]
        first, pairs, triples = (np.array(counts) for counts in state.moments[:3])
        np.add.at(first, seen[:, 0], 1)
        (step, earlier, action), rows = probes.T, np.arange(len(probes))
        # Before the first step there is no observation; the first one stands in as a dummy.
        before = np.where(step > 0, seen[rows, step - 1], 0)
        np.add.at(pairs, (step, action, earlier, seen[rows, step], before), 1)
        np.add.at(
            triples, (step, action, earlier, seen[rows, step], seen[rows, step + 1], before), 1
        )
        return replaced(
            state, moments=state.moments._replace(first=first, pairs=pairs, triples=triples)
        )

    def recommend(self, state: MomentState) -> Recommendation:
        """One of the paper's rounds' policies, drawn uniformly at the start of each episode."""
        if not state.played:
            return Recommendation(Policy.uniform(state.task.spaces, state.task.horizon))
        shares = np.array(state.lengths, float_type()) / sum(state.lengths)
        policy = replaced(Policy.mixture(state.played), weights=shares)
        return Recommendation(policy, state.model)

    def evidence(self, state: MomentState) -> Moments:
        """The counts with their radii: the confidence set that the next search is held to."""
        task, rounds = state.task, sum(state.lengths)
        total = max((task.episodes or 0) // len(_probes(task)), rounds, 1)
        sizes = len(task.spaces.actions) * len(task.spaces.observations) * (task.horizon + 1)
        beta = self.constant * math.sqrt((rounds + _HEAD_START) * math.log(total * sizes))
        radii = np.array([beta, math.sqrt(self.states) * beta / self.alpha], float_type())
        return state.moments._replace(radii=radii, rounds=np.asarray(rounds, float_type()))

    def _models(self, task: Task) -> tuple[Family, Objective]:
        family = family_of(
            task.spaces, True, task.horizon,
            states=self.states, stationary=self.stationary, emission_given="state",
        )  # fmt: skip
        objective = Objective(family, task.horizon, task.discount, task.reward, task.cost)
        return constrained(family, self.alpha, 1), objective


def _probes(task: Task) -> list[tuple[int, int, int]]:
    """Every (step, earlier action, action). At the first step there is no earlier action."""
    actions = range(len(task.spaces.actions))
    steps = range(task.horizon)
    return [(h, earlier, a) for h in steps for earlier in (actions if h else [0]) for a in actions]


def _probing(policy: Policy, step: int, earlier: int, action: int) -> Policy:
    """The policy, except that it takes `earlier` just before `step` and `action` at it."""
    probs, choices = np.array(policy.action_probs), np.eye(policy.action_probs.shape[-1])
    probs[step] = choices[action]
    if step:
        probs[step - 1] = choices[earlier]
    return replaced(policy, action_probs=probs)
