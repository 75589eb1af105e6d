"""One round with cloned states: refit, put some further memories on trial, and plan."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from omle_jax.families.cloned import export
from omle_jax.families.cloned.contexts import Contexts
from omle_jax.families.cloned.graph import Graph, refined
from omle_jax.families.cloned.memories import Memory
from omle_jax.families.cloned.prefixes import Prefixes
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.spaces import Spaces
from omle_jax.model.task import Task
from omle_jax.search import graph_optimism as tilts
from omle_jax.search.graph_optimism import Outlook, Values, action_values
from omle_jax.search.structure import MOST_NODES

Rng = np.random.Generator

# Values are in units of the rewards' range.
_TRIALS = 4  # memories planned for in a round
_PROMISE = 0.02  # a trial that promises less is about a row that has been tried
# Support counts up to this many nats, so that one near miss does not crowd out all other trials.
_MOST_SUPPORT = 2.0
_MILD = 0.15  # the share of the hope in trials that is left in a round that is not bold
# An episode's soft choices may cost about this share of what is hoped for, and at most this much.
_SOFT, _SOFTEST = 0.3, 0.03


class Clones(NamedTuple):
    """A round's fit, with the log Bayes factors of some memories that it lacks."""

    task: Task
    spaces: Spaces
    tree: Prefixes
    fitted: Contexts
    graph: Graph
    support: Mapping[Memory, float]


class Plan(NamedTuple):
    """A model of the confidence set, and its action values."""

    graph: Graph
    quality: Values

    @property
    def value(self) -> float:
        """Of a whole episode."""
        return float(self.quality[0, 0, 0])


def proposal(learner: Any, now: Clones, beta: float, bold: bool, size: int, rng: Rng) -> Proposal:
    """`size` episodes of the learner's rule of exploration."""
    graph, view = now.graph, tilts.outlook(now.task, now.tree, now.fitted, now.graph)
    fit = Plan(graph, action_values(graph, view, tilts.untilted(graph, view, view.worst)))
    epsilon, weights, temperature = 0.0, np.ones(1), 1e-9
    if learner.exploration == "optimistic":
        plans, weights = _optimistic(now, view, fit, beta, 1.0 if bold else _MILD, rng)
        # Episodes differ, and so try more, at a loss that is small beside what is hoped for.
        hoped = max(plans[0].value - fit.value, 0)
        temperature += min(_SOFT * hoped, _SOFTEST) / now.task.horizon
    elif learner.exploration == "sampled":
        plans = [_sampled(now, view, fit, beta, rng)]
    else:
        typical = fit.quality.max(2).mean(1)[:, None, None]
        plans = [Plan(graph, action_values(graph, view, tilts.untilted(graph, view, typical)))]
        if learner.exploration == "epsilon":
            epsilon = 1 / now.task.horizon if learner.epsilon is None else learner.epsilon

    counts = rng.multinomial(size, weights / weights.sum())
    policies = []
    for plan in (plan for plan, count in zip(plans, counts, strict=True) if count):
        probs = np.exp((plan.quality[1:] - plan.quality[1:].max(-1, keepdims=True)) / temperature)
        probs /= probs.sum(-1, keepdims=True)
        # An untried action that turns out to change nothing must not fill the rest of the episode.
        blind = (probs * (view.tries[plan.graph.context] == 0)).sum(-1, keepdims=True) / 2
        probs += np.maximum(blind, epsilon) * (1 / probs.shape[-1] - probs)
        policies.append(export.as_policy(plan.graph, now.tree.edges, now.spaces, probs))
    value = view.unit * float(counts @ [plan.value for plan in plans]) / size
    metrics: dict[str, float] = {"states": export.count_states(graph, now.tree.edges)}
    if learner.exploration == "optimistic":
        metrics |= {"optimistic_value": value, "beta": beta}
    else:
        metrics |= {"planned_value": value}
    return Proposal(policies, counts[counts > 0].tolist(), metrics)


def recommendation(now: Clones) -> Recommendation:
    """The fit as a model, and a plan that keeps to what the episodes have borne out."""
    graph, edges = now.graph, now.tree.edges
    view = tilts.outlook(now.task, now.tree, now.fitted, graph)
    actions = action_values(graph, view, tilts.cautious(graph, view))[1:].argmax(-1)
    policy = export.as_plain_policy(graph, edges, now.spaces, actions)
    return Recommendation(policy, export.as_model(graph, edges, now.spaces, now.task))


def _optimistic(
    now: Clones, view: Outlook, fit: Plan, beta: float, boldness: float, rng: Rng
) -> tuple[list[Plan], np.ndarray]:
    """The plans of the trials that promise more than the fit's own structure, and by how much.

    A model with a further memory fits at least as well, so the confidence set holds all of them.
    The one that promises most is often not the one that matters, so they share the round.
    """

    def plan(graph: Graph, visits: np.ndarray | None = None) -> Plan:
        tilt = tilts.optimistic(graph, view, fit.quality, beta, rng, visits, boldness)
        return Plan(graph, action_values(graph, view, tilt))

    plain = plan(now.graph)
    trials = [plan(*trial) for trial in _trials(now, _TRIALS if beta else 0, rng)]
    trials = [trial for trial in trials if trial.value > plain.value + boldness * _PROMISE]
    if not trials:
        return [plain], np.ones(1)
    return trials, np.array([trial.value - plain.value for trial in trials])


def _sampled(now: Clones, view: Outlook, fit: Plan, beta: float, rng: Rng) -> Plan:
    """The plan of a model with one drawn memory more, and drawn rows."""
    graph, visits = (*_trials(now, 1, rng), (now.graph, None))[0]
    bound = tilts.optimistic(graph, view, fit.quality, beta, rng, visits)
    return Plan(graph, action_values(graph, view, tilts.sampled(graph, view, bound, rng)))


def _trials(now: Clones, count: int, rng: Rng) -> list[tuple[Graph, np.ndarray]]:
    """Graphs with one more memory each, drawn by their support.

    A memory that the fit has is among them, since it may matter to more rows than it is known to.
    """
    support = {**now.support, **dict.fromkeys(now.fitted.memories, 0.0)}
    scores = np.minimum(list(support.values()), _MOST_SUPPORT) + rng.gumbel(size=len(support))
    memories = [list(support)[index] for index in np.argsort(-scores)[:count]]
    tables = [memory.table(now.tree.edges) for memory in memories]
    fitting = [table for table in tables if len(table) * len(now.graph.seen) <= MOST_NODES]
    return [refined(now.graph, now.tree, now.fitted, table) for table in fitting]
