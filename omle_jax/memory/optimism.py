"""The plan of the fit, and that of the best model within β of its likelihood.

The optimistic model maximises value - price * (loss of log-likelihood), where a row that was seen
n times loses n times its divergence from the fit. The gradient of that vanishes where each row's
logits have moved by its branches' values over price * n. So one backup takes the whole ascent for
a row, and the price is adjusted until the loss is within β. Every row also has a branch that it
has not yet shown. In a far round that pays more than any has. So large a hope hides all others, so
in a near round it is only as good as the best that any action has shown at the same node.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import choose
from omle_jax.memory import clock
from omle_jax.memory.arrays import at, in_chunks, put, rows, uniform, with_rows
from omle_jax.memory.branches import Branches
from omle_jax.memory.errors import value_errors
from omle_jax.memory.graph import Graph, block_of
from omle_jax.memory.population import Model
from omle_jax.memory.rules import Rules
from omle_jax.memory.sizes import REGISTERS, Sizes
from omle_jax.memory.steps import SEEN, World

MOST_SWEEPS = 256
_SETTLED = 1e-4  # a difference between sweeps
_PLAUSIBLE = 0.03  # the least chance of a branch that a near round hopes for
_BLOCK = 128  # nodes
# The passes, in order: the fit; the same with a clock or, failing room for one, with nodes timed by
# when it reaches them; two that set the temperature of near-greedy play; and one for each price.
_FIT, _RETIMED, _WARM, _WARMER, _PRICES = -3, -2, -1, 0, 4

ByAction = Float[Array, "A N"]


class Aims(NamedTuple):
    """What the plans are made for.

    Attributes:
        beta: The radius. With 0 no plan is optimistic.
        far: Whether the round is a far one.
        untried: What a step pays, in the fit, from a row that was never tried.
        high: What a branch pays that a row has not shown.
        caution: The standard errors that the fit's plan takes off each row's value.
        allowance: What near-greedy play may lose.
        impatience: The share of pay that a plan loses by waiting a whole horizon.
    """

    beta: Any
    far: Any
    untried: Any
    high: Any
    caution: Any
    allowance: Any
    impatience: Any


class Plan(NamedTuple):
    """A policy, with its values in scaled pay.

    Attributes:
        value: In the model that it was made for.
        earned: In the fit.
        promised: The same at the task's own discount, where the others prefer early pay a little.
        gap: The log-likelihood that its model gives up.
        blind: How often it takes a row that was never tried.
    """

    probs: ByAction
    value: Any
    earned: Any
    promised: Any
    gap: Any
    blind: Any


class Plans(NamedTuple):
    """The best action in the fit, with its plan; near-greedy play; the optimistic plan; and the
    stride of their clock."""

    best: Int[Array, " N"]
    greedy: Plan
    warm: ByAction
    optimistic: Plan
    stride: Any


class _Task(NamedTuple):
    """A graph to plan in.

    Attributes:
        counts: What each row's divergence is weighed by.
        unseen: The chance of its unshown branch.
        caution: The standard deviations of its value that the fit's plan takes off.
        curious: Whether the optimist seeks rows that were never tried. A near trial does not.
        ends: Whether any branch ends the episode.
        stride: That of the plan's clock, or 0.
    """

    graph: Graph
    allowed: ByAction
    counts: ByAction
    unseen: ByAction
    caution: ByAction
    errors: ByAction
    untried: Any
    high: Any
    far: Any
    curious: Any
    ends: Any
    horizon: Any
    sweeps: Any
    gamma: Any
    stride: Any


def planned(
    sizes: Sizes,
    rules: Rules,
    model: Model,
    branches: Branches,
    graph: Graph,
    world: World,
    aims: Aims,
    seed: Array,
) -> Plans:
    """The three plans of a round."""
    beta, far, untried, high, caution, allowance, impatience = aims
    gamma = world.discount * (1 - impatience / jnp.maximum(world.horizon, 2 * impatience))
    lasting = jnp.minimum(jnp.ceil(6 / (1 - gamma)), MOST_SWEEPS).astype(jnp.int32)
    sweeps, support = jnp.minimum(world.horizon, lasting), jnp.maximum(graph.support.T, 0)
    errors = value_errors(
        sizes,
        graph,
        branches,
        world,
        untried,
        gamma,
        model.soft * (rules.errors > 0) * jnp.minimum(sweeps, 48),
    )
    # Rows that have shown many outcomes are the likelier to show another, as in Ewens's formula.
    contexts = jnp.minimum(branches.visits, 1).sum() * jnp.where(model.soft, 1.5, 1)
    further = jnp.minimum(model.fit.counts, 1).sum() - contexts
    rate = jnp.clip((further + 2) / (jnp.log1p(branches.visits).sum() + 2), 0.005, 1)
    tries = jnp.maximum(support, ~model.soft * at(branches.tries, graph.contexts[..., SEEN].T))
    # A register may matter to any row, so only the steps under its own values count. A far round
    # grants that only for one on trial, or it would doubt every row under every value.
    on_trial = model.trial < REGISTERS
    counts = jnp.where(on_trial | ~far, jnp.minimum(support, graph.visits.T + 0.2), support)
    tries = jnp.where(~far | (on_trial & (counts < 1)), counts, tries)
    allowed = at(world.allowed, graph.links.key % sizes.symbols).T
    unseen, ends = rate / (rate + tries + 0.3), branches.slots > branches.rewards * branches.symbols
    room = clock.stride_of(graph.links, world.horizon, _BLOCK) * (sweeps == world.horizon)
    # What a plan's copies of the nodes need is copied with them.
    step, node = clock.originals(graph.links, room)
    allowed, never, counts, errors = (
        at(own.T, node).T for own in (allowed, graph.support.T < 0, counts + 0.3, errors)
    )
    task = _Task(
        graph, allowed, counts, unseen, caution / jnp.sqrt(support + 1), errors,
        untried, high, far, far | ~on_trial, ends, world.horizon, sweeps, gamma, 0,
    )  # fmt: skip
    errors *= (step + 1 < world.horizon)[None]
    blind, probing = allowed / allowed.sum(0, keepdims=True).clip(1), far & on_trial

    def one_pass(carry: tuple) -> tuple:
        index, price, tops, depth, warmth, plans = carry
        hoping, warming = index > _WARMER, (index == _WARM) | (index == _WARMER)
        own = task._replace(stride=jnp.where(index == _RETIMED, room, plans.stride))
        quality, divergence, value, new_tops = _backed_up(
            rules, own._replace(sweeps=sweeps * ~warming), hoping, price, tops, depth
        )
        quality = jnp.where(
            warming, plans.warm, quality - quality.max(0, keepdims=True).clip(-1e30)
        )
        hope = jnp.clip(0.3 * (value - plans.greedy.value), 0, 0.03) / sweeps
        probs = jnp.exp(quality / (1e-6 + hoping * hope + warming * warmth))
        probs /= probs.sum(0, keepdims=True).clip(1e-9)
        # Where a row is all but unknown, so is what follows it, and some actions are uniform.
        unknown = never | (far & (counts < 1)) | (probing & (divergence > 0.1))
        unknown &= hoping & task.curious
        probs += rules.mix * (probs * unknown).sum(0, keepdims=True) * (blind - probs)
        reached, timed, earned, promised = _played(own, probs, world.discount)
        used = reached[None] * probs
        # A row that hides an outcome under some value would show it at once, so in a far trial
        # each further visit is charged too.
        gap = (counts * divergence * jnp.where(probing, used, jnp.minimum(used, 1))).sum()
        value += price * gap
        error = (used * errors).sum()
        plan = Plan(
            probs,
            jnp.where(hoping, value, earned + error),
            earned + error,
            promised + error,
            gap,
            (used * never).sum(),
        )

        better = plan.earned > plans.greedy.earned + jnp.where(room > 0, rules.clock, 0)
        retimed = (index == _FIT) | ((index == _RETIMED) & better)
        bolder = (index == _FIT) | (hoping & (gap <= beta) & (value > plans.optimistic.value))
        fit = choose(retimed, Plans(quality.argmax(0), plan, quality, plan, own.stride), plans)
        plans = fit._replace(optimistic=choose(bolder, plan, plans.optimistic))
        mean = jnp.where(reached > 1e-4, jnp.round(timed / (reached + 1e-9)), 0).astype(jnp.int32)
        depth = jnp.maximum(graph.depth, mean * ((index == _FIT) & ~on_trial))
        lost = jnp.maximum(plans.greedy.earned - plan.earned, 1e-9)
        warmth *= jnp.where(warming, jnp.clip(allowance / lost, 0.05, 1 - 2 * index), 1)
        price *= jnp.where(
            hoping, jnp.clip(gap / (0.8 * beta), 0.1, 10) ** (0.6 / jnp.sqrt(index)), 1
        )
        # A trial has no near-greedy play, and no need of further prices once one has served.
        index = jnp.where(on_trial & (index == _FIT + (room > 0)), _WARMER, index)
        index = jnp.where(hoping & (gap <= beta) & (gap >= 0.4 * beta), _PRICES, index)
        return index + 1, price, jnp.where(hoping | warming, tops, new_tops), depth, warmth, plans

    zero = jnp.zeros(())
    nothing = Plan(0 * errors, zero, zero, zero, zero, zero)
    price = 0.5 / jnp.maximum(beta, 1e-3) * jnp.exp(2 * uniform(seed, 5) - 1)
    plans = Plans(0 * graph.depth, nothing, 0 * errors, nothing, jnp.int32(0))
    start = (
        jnp.int32(_FIT),
        price,
        jnp.zeros(MOST_SWEEPS + 1),
        graph.depth,
        allowance / 3 + zero,
        plans,
    )
    end = jnp.where(beta > 0, _PRICES + 1, _WARM).astype(jnp.int32)
    *_, warmth, plans = jax.lax.while_loop(lambda carry: carry[0] < end, one_pass, start)
    warm = jnp.exp(plans.warm / (1e-6 + (beta > 0) * warmth))
    return plans._replace(warm=warm / warm.sum(0, keepdims=True).clip(1e-9))


def _backed_up(
    rules: Rules, task: _Task, hoping: Array, price: Array, tops: Array, depth: Array
) -> tuple[ByAction, ByAction, Array, Array]:
    """Value iteration: each action's value and its row's divergence at the node's `depth` or,
    with a clock, at every step; the value of the start; and the best node's value after each sweep,
    which `tops` has for the fit."""
    graph, gamma, links = task.graph, task.gamma, task.graph.links
    reach, never = hoping / (price * task.counts) + 1e-9, graph.support.T < 0
    live = np.arange(len(depth)) < links.used

    known = live & (task.allowed & ~never).any(0)

    def sweep(carry: tuple) -> tuple:
        done, _, _, *state = carry
        values, left = state[0], series(gamma, done + 1.0)
        copy = task.stride * (task.horizon - 1 - done)
        unshown = jnp.maximum(task.high + gamma * tops[done], 0)
        # To the optimist a row that was never tried comes before all others.
        hoped = jnp.maximum(unshown, task.high * left) + rules.untried * task.sweeps
        untried = jnp.minimum(task.untried * left, task.untried)
        untried = jnp.where(hoping & task.curious, hoped, untried)

        def block(start: Array, state: tuple) -> tuple:
            own = (
                reach,
                task.unseen * hoping,
                task.errors,
                task.allowed,
                never,
                task.caution,
                depth,
                live,
            )
            tilt, unseen, errors, allowed, blind, caution, steps, real = rows(
                own, start, _BLOCK, -1
            )
            old = rows(state[1:], copy + start, _BLOCK, -1)

            def add(slot: Array, sums: tuple) -> tuple:
                top, mass, gain, plain, square = sums
                chance, pay, successor = (
                    block_of(table, slot, start, _BLOCK)
                    for table in (graph.chance, graph.pay, links.successor)
                )
                worth = pay + gamma * at(values, successor.astype(jnp.int32))
                counted = chance > jnp.where(task.far, 1e-9, _PLAUSIBLE)
                higher = jnp.where(counted, jnp.maximum(top, worth), top)
                kept = jnp.exp(tilt * (top - higher))
                weight = (1 - unseen) * chance * jnp.exp(tilt * jnp.minimum(worth - higher, 0))
                return (
                    higher,
                    mass * kept + weight,
                    gain * kept + weight * worth,
                    plain + chance * worth,
                    square + chance * worth**2,
                )

            sums = 0 * unseen - left - 1, *[0 * unseen] * 4
            shown, mass, gain, plain, square = jax.lax.fori_loop(0, links.slots, add, sums)
            best = jnp.where(allowed & ~blind, shown, -left - 1).max(0, keepdims=True)
            further = jnp.where(task.far, unshown, best)
            top = jnp.maximum(shown, further)
            kept, weight = jnp.exp(tilt * (shown - top)), unseen * jnp.exp(tilt * (further - top))
            mass = mass * kept + weight
            mean = (gain * kept + weight * further) / (mass + 1e-30)
            # Below this tilt the difference is rounding.
            divergence = (tilt > 1e-2) * jnp.maximum(tilt * (mean - top) - jnp.log(mass + 1e-30), 0)
            cautious = plain - caution * jnp.sqrt(jnp.maximum(square - plain**2 * 1.00001, 0))
            value = jnp.where(hoping, jnp.maximum(mean - divergence / tilt, plain), cautious)
            value += errors * (done > 0)
            value = jnp.where(allowed, jnp.where(blind, untried, value), -jnp.inf)
            passed = jnp.where(task.stride > 0, ~real, (done >= task.horizon - steps) & (done > 0))
            passed = passed[None]
            new = jnp.where(passed, old[0], value), jnp.where(passed, old[1], divergence * ~blind)
            value = with_rows(state[0], start, jnp.where(allowed.any(0), value.max(0), 0))
            return value, *with_rows(state[1:], copy + start, new, -1)

        values, quality, divergence = in_chunks(links.used, _BLOCK, block, tuple(state[:3]))
        top = jnp.where(live, values[:-1], -jnp.inf).max()
        gains = (values - state[0])[:-1]
        most = jnp.max(gains, where=known, initial=jnp.where(task.ends, 0, -jnp.inf))
        least = jnp.min(gains, where=known, initial=jnp.where(task.ends, 0, jnp.inf))
        spread = jnp.where((done > 0) & (task.stride == 0), most - least, jnp.inf)
        gain = gains @ graph.starts
        return done + 1, spread, gain, values, quality, divergence, state[3].at[done + 1].set(top)

    def unsettled(carry: tuple) -> Array:
        return (carry[0] < task.sweeps) & (jnp.abs(carry[1]) > _SETTLED)

    # Once all nodes gain alike from a sweep, further sweeps would only add to them all.
    start = jnp.int32(0), jnp.inf, 0.0, jnp.zeros(len(depth) + 1), 0 * reach, 0 * reach, tops
    done, _, gain, values, quality, divergence, tops = jax.lax.while_loop(unsettled, sweep, start)
    further = gain * gamma * series(gamma, np.arange(len(tops), dtype=np.int32) - done)
    tops = jnp.where(np.arange(len(tops)) > done, at(tops, done) + further, tops)
    return quality, divergence, values[:-1] @ graph.starts + at(further, task.sweeps), tops


def series(ratio: Any, terms: Any) -> Array:
    """1 + ratio + ratio² + ..."""
    return jnp.where(ratio < 1, (1 - ratio**terms) / (1 - ratio + 1e-30), terms)


def _played(task: _Task, probs: ByAction, discount: Any) -> tuple[Array, Array, Any, Any]:
    """A policy in the fit: each node's visits, the sum of their steps, and its return at the
    planner's discount and at the task's."""
    graph, links = task.graph, task.graph.links

    def advance(state: tuple) -> tuple:
        done, mass, reached, timed, earned, promised = state
        copy = task.stride * done

        def block(start: Array, sums: tuple) -> tuple:
            own = rows(mass, start, _BLOCK)[None] * rows(probs, copy + start, _BLOCK, -1)

            def add(slot: Array, sums: tuple) -> tuple:
                chance, pay, successor = (
                    block_of(table, slot, start, _BLOCK)
                    for table in (graph.chance, graph.pay, links.successor)
                )
                moved = put(sums[0], successor.astype(jnp.int32), own * chance)
                return moved, sums[1] + own * chance * pay

            return jax.lax.fori_loop(0, links.slots, add, sums)

        new, paid = in_chunks(links.used, _BLOCK, block, (0 * mass, 0 * probs[:, :_BLOCK]))
        # Once the distribution over nodes has settled, this step stands for all that are left.
        settled = (jnp.abs(new - mass)[:-1].sum() < 10 * _SETTLED) & (task.stride == 0)
        steps = jnp.where(settled, task.sweeps - done, 1)
        own, true = (ratio**done * series(ratio, steps) for ratio in (task.gamma, discount))
        visits, paid = own * jnp.roll(mass[:-1], copy), paid.sum()
        sums = (
            timed + (done + (steps - 1) / 2) * visits,
            earned + own * paid,
            promised + true * paid,
        )
        return done + steps, new, reached + visits, *sums

    start = jnp.int32(0), jnp.append(graph.starts, 0), 0 * graph.starts, 0 * graph.starts, 0.0, 0.0
    return jax.lax.while_loop(lambda state: state[0] < task.sweeps, advance, start)[2:]
