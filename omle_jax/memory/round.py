"""One round without `states`, as two pure functions: `refitted` and then `decided`.

`learn` calls them from the host, and `train` from inside its loop.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import AnyArray
from omle_jax.families.base import gamma
from omle_jax.memory import clock, optimism, schedule as schedules
from omle_jax.memory.arrays import TINY, hashed, put, uniform
from omle_jax.memory.branches import branches_of
from omle_jax.memory.graph import Links, graph_of, no_links, step_keys
from omle_jax.memory.population import (
    SHARP,
    Effort,
    Model,
    Population,
    first_population,
    refit,
    states_in_use,
)
from omle_jax.memory.registers import reads_rewards
from omle_jax.memory.rules import Rules
from omle_jax.memory.sizes import Sizes
from omle_jax.memory.steps import (
    Log,
    Scale,
    Steps,
    Vocabulary,
    World,
    first_vocabulary,
    going,
    informed,
    inside,
    read,
)

# The shares of a run after which the search is thorough. At its end, a new model could promise what
# no episode is left to refute.
_THOROUGH = np.array([0.65, 0.8], np.float32)
_LARGE = 64  # distinct beliefs


class Memory(NamedTuple):
    """What a round leaves to the next, besides the episodes."""

    population: Population
    vocabulary: Vocabulary
    schedule: schedules.Schedule
    seed: Any


class Settings(NamedTuple):
    """How to explore. All may be traced, so every learner shares one compilation.

    Attributes:
        beta: The radius of the confidence set: NaN for the default, and 0 for no optimism.
        sampled: Whether to plan in a draw from the posterior.
        played: The episodes so far, without any that were given.
        budget: All the episodes that there will be, or 0 if that is not known.
        last: Whether the plan is a recommendation.
        thorough: Whether to spend more on the fit, whatever the budget.
    """

    beta: Any
    sampled: Any
    epsilon: Any
    growth: Any
    played: Any
    budget: Any
    last: Any
    thorough: Any


class Fitted(NamedTuple):
    """The best model, with the episodes as it read them, and the kind of round."""

    model: Model
    steps: Steps
    world: World
    scale: Scale
    trial: Any
    far: Any


class Decision(NamedTuple):
    """What to play: the first policy for `counts[0]` episodes, and then the second.

    Attributes:
        probs: The optimistic policy and the near-greedy one.
        best: The best action of each node.
        reads_rewards: Whether the next node depends on the reward.
        states: The model's state after each step, as a code; -1 where the episode has ended.
    """

    links: Links
    probs: Float[AnyArray, "2 N A"]
    best: Int[AnyArray, " N"]
    counts: Int[AnyArray, " 2"]
    reads_rewards: Any
    states: Int[AnyArray, "E L"]
    metrics: dict[str, Any]


def first_memory(sizes: Sizes, seed: Any) -> Memory:
    """Before any episode."""
    return Memory(
        first_population(sizes), first_vocabulary(sizes), schedules.first_schedule(), seed
    )


def moved(old: Memory, first: Memory, sizes: Sizes) -> Memory:
    """A memory on the host in the arrays of `first`, which are for other sizes."""
    kept, path = old.population, first.population.path.copy()
    if kept.path.max() < sizes.states:
        path[: kept.covered] = kept.path[: kept.covered]
    kept = kept._replace(path=path, covered=kept.covered * path.any(), refitted=np.int32(0))
    vocabulary = first.vocabulary._replace(
        rewards=old.vocabulary.rewards, width=old.vocabulary.width
    )
    return old._replace(population=kept, vocabulary=vocabulary)


def blank_decision(sizes: Sizes) -> Decision:
    """Uniform play, in the shapes that `decided` gives: no symbol has a node."""
    nodes, nothing = jnp.zeros(sizes.nodes, jnp.int32), jnp.float32(jnp.nan)
    metrics = dict.fromkeys(
        ("planned_value", "optimistic_value", "log_likelihood", "gap", "beta"), nothing
    )
    metrics |= dict.fromkeys(("states", "soft_states"), nodes[0] + 1)
    probs = jnp.zeros((2, sizes.nodes, sizes.actions), jnp.float32)
    states = jnp.zeros((sizes.episodes, sizes.length), jnp.int32)
    return Decision(no_links(sizes), probs, nodes, nodes[:2], np.False_, states, metrics)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hashes and counts go through products here, so a GPU may not round them further."""

    def narrowed(leaf: Any) -> Any:
        return jnp.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic | jax.Array) else leaf

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(False), jax.default_matmul_precision("highest"):
            return function(*jax.tree.map(narrowed, arguments))

    return call


@_in_float32
def refitted(
    sizes: Sizes, rules: Rules, log: Log, world: World, memory: Memory, settings: Settings
) -> tuple[Fitted, Memory]:
    """The best model of the episodes so far, with one more register if this is a trial."""
    steps, scale, vocabulary = read(sizes, log, world, memory.vocabulary)
    world, schedule = informed(world, log, scale, vocabulary), memory.schedule
    trial, far = schedules.drawn_kind(rules, schedule, scale.flat, memory.seed)
    marks, refitted = _THOROUGH * settings.budget, memory.population.refitted
    thorough = ((refitted < marks) & (marks <= steps.episodes)).any() & ~settings.last
    thorough |= settings.thorough
    trial &= (settings.beta != 0) & ~settings.last & ~thorough & (refitted > 0)
    again, proven = schedule.again, schedule.record.proven
    effort = Effort(thorough, settings.last & ~thorough, trial, trial & ~far, again, proven)
    seed = hashed(memory.seed, 2)
    population, model = refit(
        sizes, rules, steps, world, vocabulary.edges, memory.population, effort, seed
    )
    schedule = schedules.credited(rules, schedule, settings.played, population.leader != SHARP)
    memory = Memory(population, vocabulary, schedule, hashed(memory.seed, 3))
    return Fitted(model, steps, world, scale, trial, far), memory


@_in_float32
def decided(
    sizes: Sizes, rules: Rules, fitted: Fitted, memory: Memory, settings: Settings
) -> tuple[Decision, Memory]:
    """The policies of the next round, and their numbers of episodes, which may both be 0."""
    (model, steps, world, scale, trial, far), seed = fitted, hashed(memory.seed, 4)
    count, sampled = steps.episodes.astype(float), settings.sampled & ~settings.last
    probs = jnp.where(sampled, _posterior_draw(model, seed), model.fit.probs)
    branches = branches_of(sizes, model._replace(fit=model.fit._replace(probs=probs)), steps)
    met = step_keys(sizes, model.registers, steps)
    graph = graph_of(sizes, model, branches, steps, world, met, settings.last, seed)

    beta = jnp.where(jnp.isnan(settings.beta), 1 + 0.4 * jnp.log(count), settings.beta)
    beta, noise = beta * ~settings.last, uniform(seed, 6, 3)
    taken = inside(steps) & (steps.actions < sizes.actions)
    pay = taken * (steps.pay + going(steps) * world.prices[steps.seen])
    # To a baseline, a row that was never tried pays what a step does on average, or a draw.
    drawn, careful = scale.low + noise[1] * (scale.high - scale.low), (beta > 0) | settings.last
    aims = optimism.Aims(
        # Trials differ in how far they hope, so that near hopes are tested as well as far ones.
        beta * jnp.where(trial, 0.1 + 0.9 * noise[0] ** 1.5, 1),
        far,
        jnp.where(careful, scale.low, jnp.where(sampled, drawn, pay.sum() / taken.sum())),
        scale.high + rules.margin * jnp.where(far, rules.reach ** noise[2] ** 2, 1),
        rules.caution * careful,
        rules.warmth / jnp.sqrt(count),
        rules.impatience + memory.schedule.pace.haste,
    )
    plans = optimism.planned(sizes, rules, model, branches, graph, world, aims, seed)
    returns = pay[:, 1:] @ world.discount ** np.arange(sizes.length - 1, dtype=np.float32)
    now = schedules.Round(
        trial, far, model.registers[model.trial], beta > 0, scale.flat, returns, steps.episodes,
        settings.growth * settings.played,
    )  # fmt: skip
    counts, stray, schedule = schedules.scheduled(rules, memory.schedule, plans, now, seed)

    links = clock.unrolled(graph.links, plans.stride, world.horizon)
    allowed = world.allowed[links.key % sizes.symbols]
    blind = allowed / allowed.sum(1, keepdims=True).clip(1)
    stray /= jnp.clip(world.horizon, 4, 100)
    probs = jnp.stack([plans.optimistic.probs.T, plans.warm.T])
    probs += jnp.stack([stray, settings.epsilon])[:, None, None] * (blind[None] - probs)
    # A model that does not see the last symbol has no need of it in its states.
    key = jnp.where(model.sees.any(), met, met - met % sizes.symbols)
    states = jnp.where(going(steps), key * sizes.states + model.path, -1)
    metrics = _metrics(sizes, fitted, plans, key, aims.high) | {"beta": beta}
    reads = model.soft | reads_rewards(model.registers)
    large = model.soft & ((model.beliefs.hits > 0).sum() > _LARGE)
    memory = memory._replace(schedule=schedule._replace(large=large))
    return Decision(links, probs, plans.best, counts, reads, states, metrics), memory


def _metrics(sizes: Sizes, fitted: Fitted, plans: optimism.Plans, key: Array, high: Any) -> dict:
    """A round's columns, with values in the user's units. `key` is each step's sharp state."""
    model, steps, world, scale = fitted[:4]
    span = optimism.series(world.discount, world.horizon)
    opening = ((steps.lengths > 0) * world.prices[steps.seen[:, 0]]).sum() / steps.episodes
    promised = scale.shift * span + scale.unit * (opening + plans.greedy.promised)
    hope = jnp.clip(
        plans.optimistic.value - plans.greedy.value, 0, span * high - plans.greedy.promised
    )
    soft = jnp.where(model.soft, states_in_use(sizes, model.fit.counts), 1)
    sharp = put(jnp.zeros(sizes.symbols * sizes.values, bool), key, True, "set").sum()
    return {
        "planned_value": promised,
        "optimistic_value": promised + scale.unit * hope,
        "log_likelihood": model.fit.likelihood,
        "gap": plans.optimistic.gap,
        "states": soft * sharp,
        "soft_states": soft,
    }


def _posterior_draw(model: Model, seed: Array) -> Array:
    """Gamma variates, whose rows are Dirichlet once scaled."""
    shape = model.fit.counts + model.fit.probs + TINY
    return (model.fit.probs > 0) * gamma(shape, uniform(seed, 7, 2, *shape.shape))
