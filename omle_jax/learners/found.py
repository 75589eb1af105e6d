"""What a learner without `states` hands over on the host: small policies, a small model, and why
they should not be trusted."""

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.data.episodes import Episodes
from omle_jax.learners.protocol import Recommendation
from omle_jax.learners.reward_bins import reward_bins
from omle_jax.memory import export
from omle_jax.memory.folding import folded
from omle_jax.memory.round import Decision
from omle_jax.memory.sizes import MOST_STATES, Sizes, most_symbols
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, as_reward_values, nearest_reward
from omle_jax.model.task import Task, episode_returns
from omle_jax.planning.evaluation import host_value

_MOST_LABELS = 2048  # of a longer list, only those that were met are kept
_MOST_ENTRIES = 2**27  # of a model's tables
_MOST_STATES = 1024  # beyond which the rarer states keep only their symbol and reward
_RECENT = 50  # episodes, against which a promise is checked


class Answer(NamedTuple):
    """A round's decision, with what is needed to read it.

    Attributes:
        symbols: For each of the episodes' labels, and last for none; `sizes.symbols` if not met.
        rewards: The centres of the bins.
    """

    task: Task
    data: Episodes
    sizes: Sizes
    decision: Decision
    symbols: np.ndarray
    rewards: np.ndarray


def reward_values(data: Episodes) -> tuple[float, ...]:
    """The rewards that a model of these episodes emits."""
    return reward_bins(data.rewards[data.in_episode], 32)


def playing(answer: Answer, probs: np.ndarray) -> list[Policy]:
    """A policy for each table of probabilities by node. They share their successors."""
    task, decision, (spaces, kept) = answer.task, answer.decision, _spaces(answer)
    values = None
    if task.reward is None and decision.reads_rewards:
        values = spaces.rewards or as_reward_values(answer.rewards[np.isfinite(answer.rewards)])
    spaces, symbols = (
        dataclasses.replace(spaces, rewards=values),
        answer.symbols[np.append(kept, -1)],
    )
    bins = None if values is None else export.bins_of(values, answer.rewards)
    tables = export.controller(answer.sizes, decision.links, len(spaces.actions), symbols, bins)
    uniform = np.full(len(spaces.actions), 1 / len(spaces.actions))
    return [export.as_policy(task, tables, own, uniform, spaces) for own in probs]


def recommendation(answer: Answer, bold: tuple[tuple[int, int], ...]) -> Recommendation:
    """The best plan and the model. `bold` spans the episodes that were played to explore."""
    best = answer.decision.best
    policy = playing(answer, np.eye(answer.sizes.actions)[best][None])[0]
    best = best[: policy.nodes - 1]
    best = np.append(best, np.bincount(best).argmax())
    # Where it may not get its way, it needs successors for the other actions too.
    overruled = answer.task.continuing or answer.data.masks is not None
    policy, model = _smallest(policy, best, overruled), _model(answer)
    return Recommendation(policy, model, _status(answer, policy, model, bold))


def _spaces(answer: Answer) -> tuple[Spaces, np.ndarray]:
    """The spaces of a policy or a model, and the indices of their observations."""
    spaces = answer.data.spaces
    if spaces.open_observations or len(spaces.observations) <= _MOST_LABELS:
        return spaces, np.arange(len(spaces.observations))
    kept = np.flatnonzero(answer.symbols[:-1] < answer.sizes.symbols)
    labels = tuple(spaces.observations[index] for index in kept.tolist())
    return dataclasses.replace(spaces, observations=labels, open_observations=True), kept


def _smallest(policy: Policy, actions: np.ndarray, overruled: bool) -> Policy:
    """The policy that takes these actions, without nodes that it cannot reach or tell apart."""
    successor, opening = policy.successor[0], policy.opening
    if not overruled:
        successor = successor[np.arange(len(actions)), actions][:, None]
    reached, new = np.zeros(len(actions), bool), opening
    while len(
        new := np.flatnonzero((np.bincount(new.ravel(), minlength=len(actions)) > 0) & ~reached)
    ):
        reached[new], new = True, successor[new]
    number, successor, actions = np.cumsum(reached) - 1, successor[reached], actions[reached]
    # Moore's refinement, with each row of successors as a random projection of it.
    successor, group = number[successor], np.unique(actions, return_inverse=True)[1]
    weights = np.random.default_rng(0).integers(2**62, size=successor[0].size + 1)
    while True:
        rows = np.column_stack([group, group[successor].reshape(len(group), -1)])
        _, first, finer = np.unique(rows @ weights, return_index=True, return_inverse=True)
        if len(first) == group.max() + 1:
            break
        group = finer
    successor, spaces = finer[successor[first]].astype(np.int32), policy.spaces
    if (successor == successor[..., :1]).all():
        successor, spaces = successor[..., :1], dataclasses.replace(spaces, rewards=None)
    probs = np.eye(len(spaces.actions), dtype=policy.action_probs.dtype)[actions[first]]
    opening = finer[number[opening]].astype(np.int32)
    return replaced(
        policy, opening=opening, action_probs=probs[None], successor=successor[None], spaces=spaces
    )


def _model(answer: Answer) -> POMDP | None:
    """The model of the fit's own states, with those merged that are alike; None if too large."""
    task, data, sizes, decision = answer[:4]
    (spaces, kept), symbols = _spaces(answer), answer.symbols[data.observations]
    codes = decision.states[: len(data), : data.width + 1]
    inside = np.arange(data.width + 1) <= data.steps[:, None]
    ended, actions = inside & (codes < 0), np.pad(data.actions.clip(0), [(0, 0), (1, 0)])
    values, paid = None, 0 * actions
    if task.reward is None:
        values = spaces.rewards or reward_values(data)
        paid = nearest_reward(np.pad(data.rewards, [(0, 0), (1, 0)]), values)[0]
    spaces = dataclasses.replace(spaces, rewards=values, ends=bool(ended.any()))

    def ranked(codes: np.ndarray) -> tuple[np.ndarray, int]:
        distinct, inverse = np.unique(codes[inside], return_inverse=True)
        states = np.full(codes.shape, -1)
        states[inside] = inverse
        return states, len(distinct)

    states, count = ranked(
        np.where(ended, -1 - symbols, export.with_blanks(task, codes, data.observations))
    )
    soft = decision.metrics["soft_states"] > 1
    if not soft:
        kinds, shown = np.zeros(count, int), 2 * symbols + ended
        kinds[states[inside]] = shown[inside]
        outcomes = shown * spaces.symbol_shape[1] + paid
        states, count = ranked(folded(states, kinds, actions, outcomes)[states])
    moves = bool(soft) and export.by_move(count + 1, spaces)
    if not moves:
        states, count = ranked(states * spaces.symbol_shape[1] + paid)
    if count > _MOST_STATES:
        visits = np.bincount(states[inside])
        rare = visits[states] <= np.sort(visits)[-_MOST_STATES]
        states, count = ranked(
            np.where(rare, -1 - (2 * symbols + ended) * spaces.symbol_shape[1] - paid, states)
        )
    if count * (len(spaces.actions) * count + spaces.symbols) > _MOST_ENTRIES:
        return None
    if task.reward is not None:
        task = replaced(task, reward=task.reward[..., kept])
    seen = np.where(data.observations < 0, -1, np.searchsorted(kept, data.observations))
    model = export.as_model(task, spaces, states, count + 1, (seen, actions, paid, ended), moves)
    return replaced(model, state_labels=_names(states[inside], seen[inside], spaces.observations))


def _names(states: np.ndarray, seen: np.ndarray, labels: Any) -> tuple[str, ...]:
    """Each state's commonest observation, or its index if labels are long, and a number."""
    texts = [str(label) for label in labels]
    if max(map(len, texts), default=0) > 24:
        texts = [f"o{index}" for index in range(len(texts))]
    pairs, counts = np.unique(
        states * (len(texts) + 1) + seen % (len(texts) + 1), return_counts=True
    )
    commonest = dict(divmod(pair, len(texts) + 1) for pair in pairs[counts.argsort()].tolist())
    names, taken = [], Counter[str]()
    for state in range(len(commonest)):
        text = [*texts, "unseen"][commonest[state]]
        names.append(f"{text}:{taken[text]}")
        taken[text] += 1
    return (*names, "untried")


def _status(answer: Answer, policy: Policy, model: POMDP | None, bold: tuple) -> str | None:
    task, data, sizes, decision = answer[:4]
    returns, most = episode_returns(task, data), most_symbols(len(task.spaces.actions))
    paid = data.rewards[data.in_episode] if task.reward is None else returns
    if (
        np.ptp(paid) == 0
        and np.ptp(returns) == 0
        and task.cost is None
        and len(task.spaces.actions) > 1
    ):
        return "every episode was paid the same, so the policy is arbitrary; play more episodes"
    if (answer.symbols == most - 1).sum() > 1 or model is None:
        return (
            f"the observations are too many: at most {most:,} are told apart, and a model of over "
            f"{_MOST_ENTRIES:,} entries is not returned; show the learner fewer or coarser parts"
        )
    if decision.metrics["soft_states"] >= min(sizes.states, MOST_STATES):
        return (
            f"all {sizes.states} hidden states that the episodes could inform are in use, so the "
            "world may have more; play more episodes"
        )
    if task.continuing:
        return None
    # Episodes that were played for their reward test what the model promises, if any are recent.
    plain = np.arange(len(data)) >= len(data) // 2
    for span in bold:
        plain[slice(*span)] = False
    tested = plain.sum() > _RECENT // 5
    recent = (returns[plain] if tested else returns)[-_RECENT:]
    promised, earned = host_value(model, policy), recent.mean()
    slack, error = 0.1 * np.ptp(returns), recent.std() / np.sqrt(len(recent))
    # An untested promise that rests on chance may have been chosen for its luck.
    trusted = tested or promised >= returns.max() - slack
    if promised - earned > error + trusted * (slack + error) + 1e-5 * abs(earned):
        return (
            f"the model values the policy at {promised:.3g}, but the latest episodes earned "
            f"{earned:.3g}, so that is not yet borne out; play more episodes"
        )
    return None
