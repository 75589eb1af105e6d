"""Plans in the models near a cloned fit: the best that the counts allow, the worst, or a draw.

Each row of the fit moves by itself, in two ways: among the outcomes that it has had, and towards
a surprise, one that it never had. Value iteration then picks the model and the policy together.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from omle_jax.families.cloned.contexts import Contexts, log_rising, residue
from omle_jax.families.cloned.graph import Graph
from omle_jax.families.cloned.prefixes import (
    ACTION,
    FIRST_LABEL,
    HERE,
    MOVED,
    PAID,
    SEEN,
    START,
    Edges,
    Prefixes,
)
from omle_jax.model.task import Task

Values = Float[np.ndarray, "horizon+1 N A"]

# Over a whole episode, a reward loses this share by coming late: enough to settle ties.
_IMPATIENCE = 1e-3
# The rows' concentration is one of these: from all but deterministic to very noisy.
_CONCENTRATIONS = np.geomspace(0.01, 2, 12)[:, None]


class Hope(NamedTuple):
    """How far a row may move, for each nat of the radius β. Rewards are in units of their range.

    Attributes:
        spread: The square of its mean's shift, in standard errors. An episode's noisy steps share
            it, as they would share one radius.
        trial_spread: The same under a memory on trial, which must outbid the detour that tests it.
        surprise: The chance of a new outcome, as a share of its posterior mean.
        trial_surprise: That chance under a value of the memory on trial that the row has not met.
        tries: A decisive row counts as untried until it has been tried this often.
        margin: A surprise may pay this much more than any reward so far. It does not grow with β.
    """

    spread: float = 0.08
    trial_spread: float = 0.3
    surprise: float = 0.1
    trial_surprise: float = 0.015
    tries: float = 2.0
    margin: float = 0.2


HOPE = Hope()


class Outlook(NamedTuple):
    """What plans in one fit have in common. Step 0 brings the first observation.

    Attributes:
        unit: The range of the rewards, in which all values here are measured.
        pay: Of each edge.
        low, high: The least and the most that a step is known to pay.
        steps_left: From each step on, discounted.
        tries: How often each context's row was tried.
        decisive: Whether that row has ended an episode, or left its place with an unusual reward.
        constant: Whether it has had one outcome only.
        concentration: Of the Dirichlet process that new outcomes come from in rows of its kind.
        noisy_steps: The steps of an episode whose outcome the fit leaves to chance; at least 1.
    """

    unit: float
    discount: float
    pay: Float[np.ndarray, "horizon+1 X"]
    low: float
    high: float
    steps_left: Float[np.ndarray, "horizon+1 1 1"]
    tries: Float[np.ndarray, " C"]
    decisive: Bool[np.ndarray, " C"]
    constant: Bool[np.ndarray, " C"]
    concentration: Float[np.ndarray, " C"]
    noisy_steps: float

    @property
    def worst(self) -> Float[np.ndarray, "horizon+1 1 1"]:
        """The least that the rest of an episode can be worth."""
        return np.minimum(self.low * self.steps_left, self.low)


class Tilt(NamedTuple):
    """How a model differs from the fit, for each node and action.

    Attributes:
        deviations: By how many standard deviations of its outcomes' values a row's mean moves.
        surprise: The chance of a new outcome. The steps cycle through the first axis.
        worth: What such an outcome is worth, with all that follows it.
    """

    deviations: Float[np.ndarray, "N A"] | float
    surprise: Float[np.ndarray, "_ N A"]
    worth: Float[np.ndarray, "horizon+1 #N #A"]


def outlook(task: Task, tree: Prefixes, fitted: Contexts, graph: Graph) -> Outlook:
    """The stakes of a task, and what its rows' counts say about further surprises."""
    edges, (pay, known) = tree.edges, _pay(task, tree.edges)
    unit = float(np.ptp(known)) or abs(known[0]) or 1.0
    left = np.cumsum(task.discount ** np.arange(task.horizon))[::-1]
    paid, acted = edges.parts[:, PAID], edges.parts[:, HERE] != START
    unusual = acted & (paid != np.bincount(paid[acted]).argmax()) & (edges.parts[:, MOVED] > 0)
    decisive = np.isin(fitted.row, edges.row[edges.ended | unusual])
    visits, outcomes = fitted.counts.sum(1), (fitted.counts > 0).sum(1)
    used, concentration = np.unique(graph.context), np.empty(len(visits))
    for kind in decisive, ~decisive:
        # Ewens's formula, with a Gamma(2, 2) prior for where the rows are few.
        own, grid = used[kind[used]], _CONCENTRATIONS
        scores = (outcomes[own].sum() + 1) * np.log(grid) - 2 * grid
        concentration[kind] = grid[np.argmax(scores[:, 0] - log_rising(grid, visits[own]).sum(1))]
    noisy = residue(tree, fitted).counts.sum() / tree.weight[tree.levels[0]].sum()
    return Outlook(
        unit, task.discount, pay / unit, known.min() / unit, known.max() / unit,
        np.append(left[0], left)[:, None, None], visits[fitted.row], decisive,
        outcomes[fitted.row] == 1, concentration, max(noisy - 1, 1),
    )  # fmt: skip


def action_values(graph: Graph, view: Outlook, tilt: Tilt) -> Values:
    """The optimal action values at each step. That of the whole episode is `[0, 0, 0]`."""
    shape, size, steps = graph.context.shape, graph.context.size, len(view.pay)
    discount = view.discount * (1 - _IMPATIENCE / steps)
    quality, values = np.empty((steps, *shape)), np.zeros(shape[0] + 1)
    for step, pay in reversed(list(enumerate(view.pay[:, graph.edge]))):
        worth = pay + (discount if step else 1) * values[graph.target]
        weighted = graph.chance * worth
        mean = np.bincount(graph.source, weighted, size).reshape(shape)
        variance = np.bincount(graph.source, weighted * worth, size).reshape(shape) - mean**2
        mean = mean + tilt.deviations * np.sqrt(np.maximum(variance - 1e-12, 0))
        quality[step] = mean + tilt.surprise[step % len(tilt.surprise)] * (tilt.worth[step] - mean)
        values[:-1] = quality[step].max(1)
    return quality


def untilted(graph: Graph, view: Outlook, untried: Float[np.ndarray, "horizon+1 1 1"]) -> Tilt:
    """The fit itself, in which an action that was never tried is worth `untried`."""
    return Tilt(0.0, 1.0 * (view.tries[graph.context] == 0)[None], untried)


def cautious(graph: Graph, view: Outlook) -> Tilt:
    """Half a standard error below the fit, so that a recommendation rests on what was tried."""
    concentration = view.concentration[graph.context]
    surprise = concentration / (concentration + view.tries[graph.context])
    return Tilt(-0.5 / np.sqrt(graph.visits + 1), surprise[None], view.worst)


def optimistic(
    graph: Graph,
    view: Outlook,
    fitted: Values,
    beta: float,
    rng: np.random.Generator,
    trial_visits: Float[np.ndarray, "N A"] | None = None,
    boldness: float = 1.0,
) -> Tilt:
    """The best rows that the radius allows. `fitted` holds the action values of the fit itself."""
    hope = HOPE
    tries = np.where(view.decisive & (view.tries < hope.tries * beta), 0, view.tries)[graph.context]
    weight = hope.surprise * beta * view.concentration[graph.context] + 1e-9
    surprise = (weight / (weight + tries))[None]
    spread = hope.spread / (graph.visits + 1)
    if trial_visits is not None:
        spread = np.maximum(spread, boldness * hope.trial_spread / (trial_visits + 1))
        # One try settles a row, which a plan cannot foresee. So a node's actions take turns.
        nodes, actions = tries.shape
        turns = rng.permutation(actions) + rng.integers(actions, size=(nodes, 1))
        due = turns % actions == np.arange(actions)[:, None, None]
        # An exit that has always paid the same may pay otherwise to one who knows better.
        suspect = (view.decisive & view.constant)[graph.context]
        chance = np.where(suspect, 0.7, min(hope.trial_surprise * beta, 0.7) * due)
        surprise = np.maximum(surprise, boldness * chance / (trial_visits + 1) ** 2)
    # A surprise leads to the best node. What was never tried may lead to rewards without end.
    best, after = view.high + hope.margin, np.append(fitted[1:].max((1, 2)), 0)[:, None, None]
    near = np.maximum(best + view.discount * after, 0)
    worth = np.where(tries == 0, np.maximum(near, best * view.steps_left), near)
    return Tilt(np.sqrt(beta * spread / view.noisy_steps), surprise, worth)


def sampled(graph: Graph, view: Outlook, bound: Tilt, rng: np.random.Generator) -> Tilt:
    """A draw for each context: a normal shift, and a surprise worth anything up to the `bound`."""
    cells = graph.context, graph.values[:, -1:] if graph.values.size else 0
    shape = len(view.tries), graph.values[:, -1:].max(initial=0) + 1
    shift, share = rng.normal(size=shape)[cells], rng.random(shape)[cells]
    worth = view.worst + share * (bound.worth - view.worst)
    return Tilt(2 * shift * bound.deviations, bound.surprise, worth)


def _pay(task: Task, edges: Edges) -> tuple[np.ndarray, np.ndarray]:
    """What each edge pays at each step, and the pays that are known to be possible."""
    if task.reward is None:
        pay = np.tile(np.take(edges.rewards or (), edges.parts[:, PAID]), (task.horizon + 1, 1))
        pay[0], known = 0, np.array(task.spaces.rewards or edges.rewards)
    else:
        table = np.broadcast_to(task.reward, (task.horizon + 1, task.reward.shape[-1]))
        pay = np.pad(table.astype(float), [(0, 0), (FIRST_LABEL, 0)])[:, edges.parts[:, SEEN]]
        known = np.unique(table).astype(float)
    if task.cost is not None:
        pay[1:] -= task.cost[edges.parts[:, ACTION]]
        known = np.subtract.outer(known, task.cost).ravel()
    return pay, np.append(known, [0.0] * int(edges.ended.any()))
