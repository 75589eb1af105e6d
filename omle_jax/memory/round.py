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

from omle_jax.memory import optimism
from omle_jax.memory.arrays import TINY, hashed, uniform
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
from omle_jax.memory.registers import EMPTY, reads_rewards, size_of
from omle_jax.memory.rules import Rules
from omle_jax.memory.sizes import REWARDS, Sizes
from omle_jax.memory.steps import (
    Log,
    Scale,
    Steps,
    Vocabulary,
    World,
    first_vocabulary,
    informed,
    inside,
    read,
)

FINAL_REFITS = 3
_LARGE = 64  # beliefs, beyond which a graph is costly and its soft states do the exploring


class Memory(NamedTuple):
    """What a round leaves to the next, besides the episodes.

    Attributes:
        credit: The scaled return that trials may still give up.
        refused: Whether the last round was a trial that the credit did not cover.
        large: Whether the last graph had many beliefs.
    """

    population: Population
    vocabulary: Vocabulary
    played: Any
    credit: Any
    refused: Any
    large: Any
    hope: Any
    again: Any
    far: Any
    promise: Any
    shortfall: Any
    seed: Any


class Settings(NamedTuple):
    """How to explore. All may be traced, so every learner shares one compilation.

    Attributes:
        beta: The radius of the confidence set: NaN for the default, and 0 for no optimism.
        sampled: Whether to plan in a draw from the posterior.
        played: The episodes so far, without any that were given.
        last: Whether the plan is a recommendation.
        thorough: Whether to spend more on the fit.
    """

    beta: Any
    sampled: Any
    epsilon: Any
    growth: Any
    played: Any
    last: Any
    thorough: Any


class Fitted(NamedTuple):
    """The best model, with the episodes as it read them, and whether this round is a trial."""

    model: Model
    steps: Steps
    world: World
    scale: Scale
    trial: Any


class Decision(NamedTuple):
    """What to play: the first policy for `counts[0]` episodes, and then the second.

    Attributes:
        probs: The optimistic policy and the near-greedy one.
        best: The best action of each node.
        reads_rewards: Whether the next node depends on the reward.
        states: The model's state after each step, as a code; -1 where the episode has ended.
    """

    links: Links
    probs: Float[Array, "2 N A"]
    best: Int[Array, " N"]
    counts: Int[Array, " 2"]
    reads_rewards: Any
    states: Int[Array, "E L"]
    metrics: dict[str, Any]


def first_memory(sizes: Sizes, seed: Any) -> Memory:
    """Before any episode."""
    counts = (
        np.int32(0),
        np.float32(0),
        np.False_,
        np.False_,
        np.zeros(2, np.float32),
        EMPTY,
        np.False_,
        np.zeros(2, np.float32),
        np.float32(0),
    )
    return Memory(first_population(sizes), first_vocabulary(sizes), *counts, seed)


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
    return Decision(
        no_links(sizes), jnp.zeros((2, sizes.nodes, sizes.actions), jnp.float32), nodes, nodes[:2], np.False_,
        jnp.zeros((sizes.episodes, sizes.length), jnp.int32), metrics | dict.fromkeys(("states", "soft_states"), nodes[0] + 1),
    )  # fmt: skip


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
    """The best model of the episodes so far.

    A model with one more register fits at least as well, so the confidence set holds it too, and
    its rows are untried again. Some rounds are trials of such a model.
    """
    steps, scale, vocabulary = read(sizes, log, world, memory.vocabulary)
    world = informed(world, log, scale, vocabulary)
    chance = jnp.where(memory.large | memory.refused, rules.trial_soft, rules.trial)
    trial = (uniform(memory.seed, 1) < chance) & (settings.beta != 0) & ~settings.last
    trial &= memory.population.refitted > 0
    population, model = refit(
        sizes, rules, steps, world, vocabulary.edges, memory.population,
        Effort(settings.thorough, trial, memory.again), hashed(memory.seed, 2),
    )  # fmt: skip
    earned = 2 * rules.allow * (jnp.sqrt(settings.played) - jnp.sqrt(memory.played))
    earned *= jnp.where(population.leader == SHARP, 1, rules.allow_soft)
    memory = memory._replace(
        population=population, vocabulary=vocabulary, credit=memory.credit + earned,
        played=settings.played, seed=hashed(memory.seed, 3),
    )  # fmt: skip
    return Fitted(model, steps, world, scale, trial), memory


@_in_float32
def decided(
    sizes: Sizes, rules: Rules, fitted: Fitted, memory: Memory, settings: Settings
) -> tuple[Decision, Memory]:
    """The policies of the next round, and their numbers of episodes, which may both be 0."""
    (model, steps, world, scale, trial), seed = fitted, hashed(memory.seed, 4)
    count = steps.count.astype(float)
    sampled, noise = settings.sampled & ~settings.last, uniform(seed, 6, 2)
    probs = jnp.where(sampled, _posterior_draw(model, seed), model.fit.probs)
    branches = branches_of(sizes, model._replace(fit=model.fit._replace(probs=probs)), steps)
    met = step_keys(sizes, model.registers, steps)
    graph, points = graph_of(sizes, rules, model, branches, steps, world, met, seed)

    beta = jnp.where(
        jnp.isnan(settings.beta), rules.beta * (1 + 0.4 * jnp.log(count)), settings.beta
    )
    beta *= ~settings.last
    # Trials differ in how far they hope, so that near hopes are tested as well as far ones.
    radius = beta * jnp.where(trial, 0.1 + 0.9 * noise[0] ** 1.5, 1)
    # Without optimism, a row that was never tried pays what a step does on average, or a draw.
    taken = inside(steps) & (steps.actions < sizes.actions)
    untried = (taken * (steps.pay + world.prices[steps.seen])).sum() / taken.sum()
    untried = jnp.where(sampled, scale.low + noise[1] * (scale.high - scale.low), untried)
    untried = jnp.where((beta > 0) | settings.last, scale.low, untried)
    far = trial & jnp.where(size_of(memory.again) > 1, memory.far, uniform(seed, 9) < rules.own)
    caution = rules.caution * jnp.where(settings.last, 1, (beta > 0) * rules.x2)
    allowance = rules.budget / jnp.sqrt(count)
    plans = optimism.planned(
        sizes,
        rules,
        model,
        branches,
        graph,
        world,
        scale,
        untried,
        radius,
        allowance,
        far,
        caution,
        seed,
    )

    # Optimism gets the episodes that would refute it, or that its hope is worth, if fewer.
    hope = jnp.clip(plans.optimistic.value - plans.greedy.value, 0, 1)
    loss = jnp.maximum(plans.greedy.earned - plans.optimistic.earned, 1e-9)
    share = jnp.where(trial, rules.short, jnp.where(memory.large | (beta == 0), 1, rules.long))
    share = jnp.where(
        ~memory.refused & ~memory.large & (memory.hope.max() > 0.05) & (rules.idle > 0),
        rules.short,
        share,
    )
    returns = (
        taken * (steps.pay + ~(steps.outcomes >= REWARDS) * world.prices[steps.seen])
    ) @ world.discount ** (np.arange(sizes.length, dtype=np.float32) - 1).clip(0)
    age = steps.count - np.arange(sizes.episodes)
    latest = returns.mean(where=(age > 0) & (age <= memory.promise[1]))
    shortfall = jnp.where(
        memory.promise[1] > 0,
        0.7 * memory.shortfall + 0.3 * (memory.promise[0] - latest),
        memory.shortfall,
    )
    doubts = (beta > 0) & (
        shortfall > rules.doubt * returns.std(where=(age > 0) & (age <= 100)) + 1e-3
    )
    share = jnp.where(doubts, rules.short * (1 + memory.large), share)
    size = jnp.maximum(jnp.floor(settings.growth * settings.played * share + 1e-4), 1)
    bold = jnp.minimum(rules.explore * hope / loss, rules.kcap / (hope + 1e-3) ** 2)
    bold = (beta > 0) * jnp.clip(jnp.ceil(bold), 1, size)
    bold = jnp.where(trial, jnp.minimum(bold, jnp.floor(memory.credit / loss)), bold)
    usual = memory.hope[far * 1]
    bold *= ~trial | (hope >= jnp.maximum(rules.skip * usual, rules.faint))
    again = (bold > 0) & (hope >= usual) & (uniform(seed, 8) < rules.again)
    again = jnp.where(again, model.registers[model.trial], jnp.where(trial, EMPTY, memory.again))
    counts = jnp.stack([bold, ~trial * (size - bold)]).astype(jnp.int32)
    memory = memory._replace(
        credit=jnp.maximum(memory.credit - trial * bold * loss, 0), refused=jnp.where(trial, memory.credit < loss * size, memory.refused), again=again, far=jnp.where(trial, far, memory.far), hope=memory.hope.at[far * 1].add(0.2 * trial * (hope - usual)),
        large=points > _LARGE, promise=jnp.stack([plans.greedy.promised, counts[1]]), shortfall=shortfall,
    )  # fmt: skip

    allowed = world.allowed[graph.links.key % sizes.symbols]
    blind = settings.epsilon * allowed / allowed.sum(1, keepdims=True).clip(1)
    probs = jnp.stack([plans.optimistic.probs.T, (1 - settings.epsilon) * plans.warm.T + blind])
    span = jnp.where(
        world.discount < 1,
        (1 - world.discount**world.horizon) / (1 - world.discount + TINY),
        world.horizon,
    )
    opening = ((steps.lengths > 0) * world.prices[steps.seen[:, 0]]).sum() / count
    promised = scale.shift * span + scale.unit * (opening + plans.greedy.promised)
    # A model that does not see the last symbol has no need of it in its states.
    code = jnp.where(model.sees.any(), met, met - met % sizes.symbols) * sizes.states + model.path
    hidden = jnp.where(model.soft, states_in_use(sizes, model.fit.counts), 1)
    used = jnp.zeros(sizes.values, bool).at[met // sizes.symbols].set(True, mode="drop").sum()
    metrics = {
        "planned_value": promised,
        "optimistic_value": promised
        + scale.unit
        * (plans.optimistic.value - plans.greedy.value).clip(
            0, span * (scale.high + rules.margin) - plans.greedy.promised
        ),
        "log_likelihood": model.fit.likelihood,
        "gap": plans.optimistic.gap,
        "beta": beta,
        "states": hidden
        * jnp.where(model.sees.any(), (graph.links.nodes < sizes.nodes).sum(), used),
        "soft_states": hidden,
    }
    states = jnp.where(met < len(graph.links.nodes), code, -1)
    reads = model.soft | reads_rewards(model.registers)
    return Decision(graph.links, probs, plans.best, counts, reads, states, metrics), memory


def _posterior_draw(model: Model, seed: Array) -> Array:
    """Gamma variates whose rows, once scaled, are Dirichlet: Wilson and Hilferty's approximation
    for a shape one larger, brought down by a power of a uniform number."""
    shape = model.fit.counts + model.fit.probs + TINY
    noise = uniform(seed, 7, 2, *shape.shape)
    normal, ninth = (noise[0] ** 0.135 - (1 - noise[0]) ** 0.135) / 0.1975, 1 / (9 * shape + 9)
    larger = (shape + 1) * (1 - ninth + normal * jnp.sqrt(ninth)).clip(1e-3) ** 3
    return larger * noise[1] ** (1 / shape) + 1e-6 * model.fit.probs
