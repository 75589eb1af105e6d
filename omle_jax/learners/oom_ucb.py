"""OOM-UCB (Jin et al., Algorithm 1), reconstructed from the constraints in their Appendix C."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.analysis.operators import one_step_operators
from omle_jax.analysis.revealing import revealing
from omle_jax.base.arrays import contract, float_type, replaced, take
from omle_jax.base.checks import check_count, check_key, check_number
from omle_jax.base.compilation import quick_jit
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family, Parameters, unit
from omle_jax.families.model_class import constrained, family_of, public_model
from omle_jax.inference.encoding import encode
from omle_jax.learners.protocol import Proposal, Recommendation, check_plain
from omle_jax.model.core import stacked
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task
from omle_jax.planning.solver import plan
from omle_jax.search.ascent import BestPolicy, Iterates, Objective, annealed, verified
from omle_jax.search.em import new_starts, unscored

_LEADERS, _STEPS = 4, 128
# A few counts have heavier tails than √k allows for, and would put the truth outside the set.
_HEAD_START = 4


class Moments(NamedTuple):
    """Counts of observations around each probed step, and the radii of the set (Jin et al., C.2).

    Attributes:
        first: The first observations of all episodes; the paper's n.
        pairs: N_h(a, ã), by step, action, earlier action, observation and earlier observation.
        triples: M_h(o, a, ã), by step, action, earlier action, observation, next and earlier one.
        radii: β_k and γ_k.
        rounds: The paper's k.
    """

    first: Float[np.ndarray, " O"]
    pairs: Float[np.ndarray, "horizon A A O O"]
    triples: Float[np.ndarray, "horizon A A O O O"]
    radii: Float[np.ndarray, " 2"]
    rounds: Float[np.ndarray, ""]


def squared_residuals(model: POMDP, moments: Moments) -> Float[Array, " constraints"]:
    """Each constraint's residual over its radius, squared. In the set all are at most 1."""
    horizon = len(moments.pairs)
    transition, emission = stacked(model.transition, 3), stacked(model.emission, 2)
    b0, operators = one_step_operators(
        model.initial,
        jnp.broadcast_to(transition, (horizon, *transition.shape[1:])),
        jnp.broadcast_to(emission, (horizon + 1, *emission.shape[1:])),
    )
    # Every episode shows a first observation, so k rounds' worth is scaled from all of them.
    start = moments.rounds * (b0 - moments.first / jnp.maximum(moments.first.sum(), 1))
    steps = contract("haonp,habpe->habone", operators, moments.pairs) - moments.triples
    return jnp.append(
        (steps**2).sum((-2, -1)) / moments.radii[1] ** 2, (start**2).sum() / moments.radii[0] ** 2
    )


@quick_jit
def moment_search(
    family: Family, goal: BestPolicy, moments: Moments, leaders: Parameters, key: Array
) -> tuple[Parameters, Array, Parameters]:
    """The best model found in the set or else the closest, its residual, and the leaders.

    The starts are the last `leaders`, and as many random models. The gradients of the value and of
    the largest residual are scaled to one length and mixed by where the iterate stands: all value
    well inside the set, all residual well outside.
    """
    import optax

    adam, keys = optax.scale_by_adam(b1=0.7, b2=0.99), jax.random.split(key)
    drawn = new_starts(family, unscored(family, leaders), np.ones(len(leaders), bool), keys[0])
    starts = jnp.concatenate([jax.vmap(family.soften, (0, None))(leaders, 0.01), drawn])

    def largest_square(now: Parameters) -> tuple[Array, Array]:
        squares = squared_residuals(family.model(now), moments)
        weights = jax.lax.stop_gradient(jax.nn.softmax(8 * squares / (squares.max() + 1e-9)))
        return (weights * squares).sum(), squares.max()

    def step(state: tuple, noise: Array, softness: Any, rate: Any) -> tuple[tuple, Iterates]:
        start, moment, memory = state
        now, allowed = family.project(start, jnp.ones_like(start))
        upward, value, memory = goal.slope(family, now, memory, noise, softness)
        outward, square = jax.grad(largest_square, has_aux=True)(now)
        logits = family.to_logits(now)
        backward = jax.vjp(family.from_logits, logits)[1]
        share = jnp.clip(0.5 + 2 * (square - 0.97), 0, 0.9)
        slope = (1 - share) * unit(backward(upward)[0]) - share * unit(backward(outward)[0])
        direction, moment = adam.update(slope, moment)
        moved = family.from_logits(logits + rate * direction)
        return (moved, moment, memory), Iterates(now, -square, value, allowed, value)

    def climb(start: Parameters, noise: Array, softness: Any) -> Iterates:
        state = start, adam.init(start), goal.start(family, start)
        rates = np.geomspace(0.3, 0.003, _STEPS, dtype=start.dtype)
        return jax.lax.scan(lambda s, x: step(s, *x), state, (noise, softness, rates))[1]

    noise = jax.random.uniform(keys[1], (_STEPS, len(starts), *goal.noise_shape), starts.dtype)
    softness = annealed(_STEPS, len(starts)).astype(starts.dtype)
    iterates = jax.vmap(climb, (0, 1, 1), 1)(starts, noise, softness)
    nearness = jnp.nan_to_num(iterates.score - 1e6 * ~iterates.allowed, nan=-jnp.inf)
    closest = take(iterates, jnp.divmod(nearness.argmax(), len(starts)))
    found = verified(iterates, closest.parameters, jnp.zeros((), starts.dtype), 1.0)
    score = jnp.where(jnp.isfinite(found.value), found.score, closest.score)
    return found.parameters, jnp.sqrt(-score), found.leaders[: len(leaders)]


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
        check_plain(task, "OOM-UCB")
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
        actions, seen = len(task.spaces.actions), len(task.spaces.observations)
        pairs = task.horizon, actions, actions, seen, seen
        counts = (np.zeros(shape, float_type()) for shape in (seen, pairs, (*pairs, seen), 2, ()))
        return MomentState(task, check_key(key), Moments(*counts), leaders)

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
        probes = [_probing(planned.policy, *probe) for probe in _probes(state.task)]
        length = max(1, int(self.growth * sum(state.lengths)))
        metrics = {"optimistic_value": planned.value, "residual": float(residual)}
        metrics["sigma"] = revealing(model)
        played, lengths = (*state.played, planned.policy), (*state.lengths, length)
        state = replaced(state, leaders=leaders, model=model, played=played, lengths=lengths)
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
        place = step, action, earlier, seen[rows, step]
        np.add.at(pairs, (*place, before), 1)
        np.add.at(triples, (*place, seen[rows, step + 1], before), 1)
        moments = state.moments._replace(first=first, pairs=pairs, triples=triples)
        return replaced(state, moments=moments)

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
