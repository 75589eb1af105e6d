"""One round of learning as a pure function: refit, choose a model, and plan in it.

`learn` calls `decide` from the host, and `train` from inside its loop.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import AnyArray, choose, namespace, replaced, take
from omle_jax.families.base import Family, Parameters
from omle_jax.inference.batch import Batch
from omle_jax.planning.evaluation import Controller
from omle_jax.planning.point_based import hedged_plan, softened, uniform_controller
from omle_jax.search.ascent import Objective
from omle_jax.search.em import Fits, expectation_maximisation, new_starts, ranked, unscored

FINAL_REFITS = 3  # rounds without episodes, before a recommendation
LAST_HEDGE = 0.02  # in a recommendation, this decides where the best fit sees no difference
# What each new start is a neighbour of.
_FIT_STARTS = ("fit",) * 6 + ("random",) * 3
_SEARCH_STARTS = "leader", "leader", "fit", "random"
_KEPT, LEADERS = 4, 3  # the best fits and the last search's best models start the next fit too
POPULATION = _KEPT + LEADERS + len(_FIT_STARTS)
_ITERATIONS = 16


class Rules(NamedTuple):
    """The constants of a round. docs/benchmarks.md shows what each one is worth.

    Attributes:
        radius: β's constant, and its weights on ln(episodes), ln(emission rows) and the steps.
        ties: Values this close to the best, as a share of its optimism, count as equal.
        slack: The value that a hedge may give up for nothing, in mapped units.
        smoothing: The counts spread over each row of the fit that a policy is hedged with.
        prior: A count in every entry, so that a row without data is uniform, wherever it started.
        sharing: The counts that an emission row borrows from each of the same state's other rows.
        shortest: The least size of a round, as a share of the largest.
        odds, min_count: When emissions stop being factored; see `Factored`.
    """

    radius: Any = (0.3, 0.25, 1.9, 2.4)
    ties: Any = 0.01
    slack: Any = 1e-3
    smoothing: Any = 1.0
    prior: Any = 1e-6
    sharing: Any = 2.5
    shortest: Any = 1 / 6
    odds: Any = 20.0
    min_count: Any = 50.0


class Memory(NamedTuple):
    """What a learner carries from one round to the next, besides the episodes.

    Attributes:
        leaders: The best models of the last search.
        leader_counts: The first one's expected counts.
    """

    fits: Fits
    leaders: Parameters
    leader_counts: AnyArray
    structure: Any
    key: Any  # its bits


class Round(NamedTuple):
    """What a rule of exploration has to go on.

    Attributes:
        fits: This round's, best first.
        starts: New starts for a search: neighbours of the best fit and of the first leader, and
            random models.
        leaders: The best models of the last search.
        episodes: How many have been played.
        beta: The user's radius for this round, if there is one.
    """

    family: Family
    objective: Objective
    batch: Batch
    fits: Fits
    starts: Parameters
    leaders: Parameters
    episodes: Array
    beta: Any
    key: Array


class Choice(NamedTuple):
    """The model to plan in.

    Attributes:
        leaders, leader_counts: For the next round's `Memory`.
        metrics: For the history, beside the plan's value.
        value: The best value that was found in the model.
        hedge: The weight of the smoothed fit in the plan.
        epsilon: The share of uniform actions.
    """

    parameters: Parameters
    leaders: Parameters
    leader_counts: AnyArray
    metrics: dict[str, Any]
    value: Any = -np.inf
    hedge: Any = 0.0
    epsilon: Any = 0.0


class Decision(NamedTuple):
    """What to play, with the model that it was planned in.

    Attributes:
        policy: It has a last observation for "not observed", as `as_policy` needs.
        smoothed: The best fit, with some counts spread over each row.
        values: The policy's value in that model and in the smoothed fit, in mapped units.
    """

    policy: Controller
    parameters: Parameters
    smoothed: Parameters
    values: Float[AnyArray, " 2"]
    metrics: dict[str, Any]


def first_memory(family: Family, key_bits: Any) -> Memory:
    fits = unscored(family, namespace(family).stack([family.origin] * POPULATION))
    return Memory(fits, fits.parameters[:LEADERS], fits.counts[0], family.structure, key_bits)


def blank_decision(learner: Any, family: Family, objective: Objective) -> Decision:
    """Uniform play, in the shapes that `decide` gives, with no model behind it."""
    seen = family.seen(family.origin)
    nothing = jnp.full((), jnp.nan, family.origin.dtype)
    policy = uniform_controller(objective.dynamics(seen), seen.spaces.symbol_shape[1])
    metrics = dict.fromkeys(learner.metrics, nothing)
    return Decision(policy, family.origin, family.origin, jnp.stack([nothing] * 2), metrics)


def _refit(family: Family, memory: Memory, batch: Batch, key: Array) -> tuple[Fits, Parameters]:
    """The population of fits after new episodes, and further new starts for a search."""
    best = take(memory.fits, 0)
    origins = np.array(_FIT_STARTS + _SEARCH_STARTS)
    leader = best._replace(parameters=memory.leaders[0], counts=memory.leader_counts)
    parents = choose(origins == "leader", take(leader, None), take(best, None))
    drawn = new_starts(family, parents, origins == "random", key)
    for_fit, for_search = jnp.split(drawn, [len(_FIT_STARTS)])
    kept = jnp.concatenate([memory.fits.parameters[1:_KEPT], memory.leaders])
    starts = [memory.fits.parameters[:1], jax.vmap(family.soften, (0, None))(kept, 0.02), for_fit]
    fits = ranked(expectation_maximisation(family, jnp.concatenate(starts), batch, _ITERATIONS))
    return fits, for_search


def decide(
    learner: Any,
    family: Family,
    objective: Objective,
    memory: Memory,
    batch: Batch,
    episodes: AnyArray,
    beta: Any,
    exploring: AnyArray,
) -> tuple[Decision, Memory]:
    """The next policy. Unless `exploring`, it is the best fit's, which is the recommendation."""
    rules = learner.rules
    fit_key, key = jax.random.split(jax.random.wrap_key_data(memory.key, impl="threefry2x32"))
    keys = jax.random.split(key, 3)
    # Borrowed counts guide exploration. The recommended model is of plain maximum likelihood.
    family = replaced(family, sharing=exploring * rules.sharing, structure=memory.structure)
    family = family.restructured(memory.fits.counts[0], rules.odds, rules.min_count)
    fits, starts = _refit(family, memory, batch, fit_key)
    choice = learner.choose(
        Round(family, objective, batch, fits, starts, memory.leaders, episodes, beta, keys[0])
    )
    best = take(fits, 0)
    chosen = jnp.where(exploring, choice.parameters, best.parameters)
    smoothed = family.update(best.parameters, best.counts + rules.smoothing * family.unit_prior)
    hedge, promised = jnp.where(exploring, choice.hedge, LAST_HEDGE), choice.value
    seen = [family.seen(model) for model in (chosen, smoothed)]
    first, second = map(objective.dynamics, seen)
    least = jnp.where(exploring, promised - rules.slack, -jnp.inf)
    rewards = seen[0].spaces.symbol_shape[1]
    policy, values = hedged_plan(first, second, rewards, hedge, least, keys[1])
    planned = objective.in_user_units(jnp.maximum(values[0], promised))
    decision = Decision(
        softened(policy, (exploring * choice.epsilon).astype(values.dtype)),
        chosen,
        smoothed,
        values,
        {learner.metrics[0]: planned, "log_likelihood": best.log_likelihood, **choice.metrics},
    )
    key = jax.random.key_data(keys[2])
    return decision, Memory(fits, choice.leaders, choice.leader_counts, family.structure, key)
