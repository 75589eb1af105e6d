"""Dense tables of a few sizes, which compete with the clones by evidence.

Where observations are noisy, clones must spell a belief out state by state. A few hidden states
then explain the episodes far better, and the learner that is told their number takes over.
"""

import dataclasses
from typing import Any, NamedTuple

import jax

from omle_jax.base.arrays import replaced
from omle_jax.families.cloned.contexts import entropy, log_evidence
from omle_jax.learners.cloned_round import Clones
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.model.episodes import Episodes

_SIZES = 2, 4, 8, 12  # each costs seconds to compile
_FIRST, _SPACING = 8, 1.5  # the episodes at the first contest, and their growth until the next
_REFITS = 3  # of 16 EM steps each: enough to follow that growth
# Clones that leave less than this to chance, in nats a step, leave dense tables nothing to win.
_LEAST_ENTROPY = 0.25
# Of an emission table. More would take minutes to fit, and more episodes than a run has.
_MOST_ENTRIES = 200_000


class Rivals(NamedTuple):
    """How the last contest came out.

    Attributes:
        episodes: How many it was held on.
        states: The state of the learner of each size that has taken part.
        winner: The size of highest evidence; None if the clones have more.
    """

    episodes: int
    states: dict[int, Any]
    winner: int | None


def due(rivals: Rivals, data: Episodes) -> bool:
    """Whether the episodes have grown enough for another contest."""
    return len(data) >= max(_FIRST, _SPACING * rivals.episodes)


def contest(learner: Any, rivals: Rivals, clones: Clones, data: Episodes, key: jax.Array) -> Rivals:
    """Refit ever larger tables until one is no better than the last, and choose among them all."""
    states, scores = dict(rivals.states), {}
    labels, actions = len(data.spaces.observations), len(data.spaces.actions)
    rewards = clones.task.spaces.rewards or clones.tree.edges.rewards or (0,)
    for size in _SIZES if entropy(clones.tree, clones.fitted) > _LEAST_ENTROPY else ():
        if size**2 * actions * labels * len(rewards) > _MOST_ENTRIES:
            break
        dense = replaced(learner, states=size)
        state = states[size] if size in states else dense.init(clones.task, key=key)
        states[size], scores[size] = dense.refitted(_caught_up(dense, state, data), _REFITS)
        if scores[size] < max(scores.values()):
            break
    best = max(scores, key=scores.__getitem__, default=None)
    wins = best is not None and scores[best] > log_evidence(clones.tree, clones.fitted)
    return Rivals(len(data), states, best if wins else None)


def proposal(learner: Any, rivals: Rivals, data: Episodes) -> tuple[Proposal, Rivals]:
    """A round of the size above the winner's.

    Such models fit at least as well, so the confidence set holds them. The winner's own plans may
    never bring the episodes that would show it to be too small.
    """
    assert rivals.winner is not None
    size = min((size for size in rivals.states if size > rivals.winner), default=rivals.winner)
    dense = replaced(learner, states=size)
    chosen, state = dense.propose(_caught_up(dense, rivals.states[size], data))
    chosen = dataclasses.replace(chosen, metrics={"states": rivals.winner, **chosen.metrics})
    return chosen, rivals._replace(states=rivals.states | {size: state})


def recommendation(learner: Any, rivals: Rivals) -> Recommendation:
    """That of the winner of a contest that was held on all the episodes."""
    assert rivals.winner is not None
    return replaced(learner, states=rivals.winner).recommend(rivals.states[rivals.winner])


def _caught_up(dense: Any, state: Any, data: Episodes) -> Any:
    return dense.observe(state, data[state.episodes :]) if state.episodes < len(data) else state
