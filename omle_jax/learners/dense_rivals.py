"""Dense tables of a few sizes, which compete with the clones by evidence.

Where observations are noisy, clones must spell a belief out state by state. A few hidden states
then explain the episodes far better, and the learner that is told their number takes over.
"""

import dataclasses
from typing import Any, NamedTuple

import jax

from omle_jax.base.arrays import replaced
from omle_jax.data.episodes import Episodes
from omle_jax.families.cloned.contexts import log_evidence, log_likelihood
from omle_jax.learners import dense
from omle_jax.learners.cloned_round import Clones
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.planning.evaluation import evaluate

_SIZES = 2, 4, 8, 12  # each costs seconds to compile
_FIRST, _SPACING = 8, 1.5  # the episodes at the first contest, and their growth until the next
# Clones that leave less than this to chance, in nats a step, leave dense tables nothing to win.
_LEAST_ENTROPY = 0.25
# Of an emission table. More would take minutes to fit, and more episodes than a run has.
_MOST_ENTRIES = 200_000
_TRUST = 0.25  # the weight of a plan's promise, beside its value in the smoothed fit


class Terms(NamedTuple):
    """Of a contest: the refits, and the share of each form's Occam penalty that counts."""

    refits: int
    dense: float
    cloned: float


# Between rounds the evidence decides, and a few refits follow the growing data. The penalty of
# dense tables counts their hidden states as observed, which overstates it.
PLAYING = Terms(3, 0.8, 1.0)
# A recommendation needs the model that predicts best, which evidence is slow to admit, as BIC is
# beside AIC.
RECOMMENDING = Terms(10, 0.3, 0.5)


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


def contest(
    learner: Any, rivals: Rivals, clones: Clones, data: Episodes, key: jax.Array, terms: Terms
) -> Rivals:
    """Refit ever larger tables until one is no better than the last, and choose among them all."""
    states, scores = dict(rivals.states), {}
    labels, actions = len(data.spaces.observations), len(data.spaces.actions)
    rewards = clones.task.spaces.rewards or clones.tree.edges.rewards or (0,)
    likelihood = log_likelihood(clones.tree, clones.fitted)
    cloned = _tempered(likelihood, log_evidence(clones.tree, clones.fitted), terms.cloned)
    for size in _SIZES if -likelihood > _LEAST_ENTROPY * clones.tree.weight.sum() else ():
        if size**2 * actions * labels * len(rewards) > _MOST_ENTRIES:
            break
        told = replaced(learner, states=size)
        state = states[size] if size in states else told.init(clones.task, key=key)
        states[size], *fit = dense.refitted(told, _caught_up(told, state, data), terms.refits)
        scores[size] = _tempered(fit[0], fit[1], terms.dense)
        if scores[size] < max(scores.values()):
            break
    best = max(scores, key=scores.__getitem__, default=None)
    return Rivals(len(data), states, best if best and scores[best] > cloned else None)


def proposal(learner: Any, rivals: Rivals, data: Episodes) -> tuple[Proposal, Rivals]:
    """A round of the winner or of the size above it, whichever plan is worth more.

    Larger models fit at least as well, so the confidence set holds them, and the winner's own plans
    may never bring the episodes that would show it to be too small. But spare states always promise
    something, so each plan is valued mostly in its smoothed fit, which says what trying it costs.
    """
    assert rivals.winner is not None
    states, offers = dict(rivals.states), []
    for size in [size for size in sorted(states) if size >= rivals.winner][:2]:
        told = replaced(learner, states=size)
        offered, states[size], values = dense.offer(told, _caught_up(told, states[size], data))
        offers.append((_TRUST * values[0] + (1 - _TRUST) * values[1], offered))
    chosen = max(offers, key=lambda offer: offer[0])[1]
    chosen = dataclasses.replace(chosen, metrics={"states": rivals.winner, **chosen.metrics})
    return chosen, rivals._replace(states=states)


def recommendation(learner: Any, rivals: Rivals, cloned: Recommendation | None) -> Recommendation:
    """That of the last contest's winner or of the clones, whichever earns more in both models.

    A model that predicts the episodes well may still plan through actions that they seldom hold.
    """
    assert rivals.winner is not None
    tabled = replaced(learner, states=rivals.winner).recommend(rivals.states[rivals.winner])
    if cloned is None:
        return tabled

    judges = tabled.model, cloned.model

    def value(candidate: Recommendation) -> float:
        # The two forms may have binned the rewards differently.
        spaces = dataclasses.replace(candidate.policy.spaces, open_rewards=True)
        policy = replaced(candidate.policy, spaces=spaces)
        return sum(float(evaluate(judge, policy)) for judge in judges if judge)

    return max(tabled, cloned, key=value)


def _tempered(likelihood: float, evidence: float, share: float) -> float:
    return float(likelihood + share * (evidence - likelihood))


def _caught_up(told: Any, state: dense.State, data: Episodes) -> dense.State:
    return told.observe(state, data[state.episodes :]) if state.episodes < len(data) else state
