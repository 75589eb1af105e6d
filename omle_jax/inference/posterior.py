"""What the hidden states were, given episodes: filtering, smoothing, Viterbi and prediction.

There is one filter, `filter_step`. It works in logarithms, so a state that the evidence has all but
ruled out still counts if the evidence turns. It serves whole episodes under `jit`, and a live agent
in NumPy.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import (
    AnyArray,
    at_step,
    contract,
    in_two_parts,
    is_traced,
    joined,
    namespace,
    replaced,
    split,
    summed,
    take,
)
from omle_jax.base.checks import as_table, check_count, check_distributions
from omle_jax.base.compilation import quick_jit
from omle_jax.data.episodes import Episodes
from omle_jax.inference.encoding import (
    Coded,
    Process,
    encode,
    kernel_inputs,
    log_densities,
    logarithm,
)
from omle_jax.inference.tables import Tables, by_code, code_columns
from omle_jax.model.core import Channel, channels_of, emitting, joint, stacked
from omle_jax.model.covariates import covariate_values, tables_at
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import label_index, nearest_reward

_MOST_ENTRIES = 2**24  # of the steps' moves that are in memory at once


def filter_beliefs(
    model: POMDP, data: Episodes | None = None, *, log_emissions: Any = None
) -> Float[Array, "N L+1 S"]:
    """P(state at step t | everything up to and including observation t).

    Rows are 0 past an episode's end, and from an observation that the model rules out. Like its
    kin it has a gradient, and takes `log_emissions` as `log_likelihood` does.
    """
    return _each(filtered, model, data, log_emissions)


def smooth_beliefs(
    model: POMDP, data: Episodes | None = None, *, pairs: bool = False, log_emissions: Any = None
) -> Float[Array, "N ..."]:
    """P(state at step t | the whole episode), as `[N, L + 1, S]`.

    With `pairs`, P(states at t and t + 1 | the whole episode), as `[N, L, S, S]`. Rows are 0 past
    an episode's end, and throughout an episode that the model rules out.
    """
    return _each(_smoothed_pairs if pairs else smoothed, model, data, log_emissions)


def viterbi(
    model: POMDP, data: Episodes | None = None, *, log_emissions: Any = None
) -> Int[Array, "N L+1"]:
    """The likeliest sequence of states, as indices into `model.state_labels`.

    It is -1 past an episode's end, and throughout an episode that the model rules out.
    """
    return _each(likeliest, model, data, log_emissions)


def predict(model: POMDP, data: Episodes) -> Any:
    """P(observation t | everything before it, the action just taken included), as `[N, L + 1, O]`.

    Rows are 0 past an episode's end, and at step 0 if the model emits nothing there. Channels are
    taken jointly, unless one is a measurement. Then this is a mapping by channel, of `[N, L + 1]`
    expected readings and of each other channel's own probabilities.
    """
    return _each(_predicted, model, data, None)


class Belief(NamedTuple):
    """Logarithms of probabilities, over a first axis of states. They are kept in two parts, or
    float32 would lose the digits of a state that is a thousand nats behind."""

    whole: AnyArray
    fraction: AnyArray

    @property
    def probabilities(self) -> AnyArray:
        return namespace(self).exp(self.whole + self.fraction)


def filter_step(belief: Belief, moves: AnyArray, seen: AnyArray) -> Belief:
    """The next belief, from the logarithms of a step's `[S, S, ...]` moves and of the `[S, ...]`
    chances of what was then seen. It is all 0 where that is impossible."""
    xp = namespace(belief, moves, seen)
    level, origins = _origins(belief, moves)
    fraction = logarithm(summed(origins, 0)) + (seen - _level(seen))
    whole = _level(fraction[None])[0]
    whole, fraction = level + whole, fraction - whole
    whole = whole - _level(whole + fraction)
    total = summed(xp.exp(whole + fraction), 0)[None]
    return Belief(whole, fraction - xp.log(xp.where(total > 0, total, 1)))


def _origins(belief: Belief, moves: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The chance of each move, as a whole logarithm for the state reached times a moderate rest."""
    whole, rest = belief.whole[:, None], belief.fraction[:, None] + moves
    level = _level(whole + rest)
    return level[0], namespace(belief, moves).exp((whole - level) + rest)


def _level(logs: AnyArray) -> AnyArray:
    """The whole number nearest the largest along the first axis; 0 if they are all -inf."""
    xp = namespace(logs)
    top = (logs if xp is np else jax.lax.stop_gradient(logs)).max(0, keepdims=True)
    return xp.where(top > -np.inf, xp.rint(top), 0)


class Chain:
    """Some episodes under one model, step by step. Arrays have the episodes on their last axis."""

    def __init__(self, model: POMDP, coded: Coded) -> None:
        self.model, self.taken, self.numbers = model, coded.actions, coded.numbers
        tables, self.coded = kernel_inputs(Process(model), coded)
        xp = self.xp = namespace(tables, coded)
        self.tables: Tables = by_code(jax.tree.map(xp.asarray, tables))
        self._logs = {
            name: logarithm(getattr(self.tables, name)) for name in ("transition", "emission")
        }
        self.steps = xp.arange(coded.actions.shape[1])
        self.inside = xp.arange(len(self.steps) + 1)[None] <= coded.steps[:, None]
        channels = len(tables.channels)
        first, later = (xp.asarray(own) for own in (coded.first, coded.symbols))
        self.first = code_columns(first.reshape(len(first), channels), tables.first_channels)
        self.symbols = code_columns(later.reshape(*later.shape[:2], channels), tables.channels)

    def initial(self) -> Float[AnyArray, "N S"]:
        """Each episode's distribution of the first state."""
        model, initial = self.model, self.model.initial
        if self.numbers is not None and self.numbers.covariates is not None:
            initial = tables_at(model, self.numbers.covariates[0][:, 0]).get("initial", initial)
        return self.xp.broadcast_to(initial, (len(self.taken), model.states))

    def opening(self) -> tuple[Belief, AnyArray, AnyArray]:
        """The arguments of the filter's first step, which comes from one state of its own."""
        seen = logarithm(self.tables.first)[:, self.first].sum(-1) + self._evidence(0)
        nowhere = self.xp.zeros_like(seen[:1])
        return Belief(nowhere, nowhere), logarithm(self.tables.initial)[None, :, None], seen

    def step(self, step: Any) -> tuple[AnyArray, AnyArray]:
        """`moves` and `seen` for `filter_step`. Past an episode's end the state stays."""
        xp, action, live = self.xp, self.coded.actions[:, step], self.inside[:, step + 1]
        moves, emission = (at_step(table, step) for table in self._logs.values())
        moves = xp.moveaxis(moves[action], 0, -1)
        emitted = emission[action[:, None] % len(emission), ..., self.symbols[:, step]]
        emitted, seen = xp.moveaxis(summed(emitted, 1), 0, -1), self._evidence(step + 1)
        moves, seen = (moves + emitted, seen) if len(emitted) > 1 else (moves, seen + emitted[0])
        stay = logarithm(np.eye(len(moves), dtype=moves.dtype))[..., None]
        return xp.where(live[None, None], moves, stay), xp.where(live[None], seen, 0)

    def beliefs(self) -> Belief:
        """`[L + 1, S, N]`: the filter."""

        def advance(belief: Belief, step: Any) -> tuple[Belief, Belief]:
            return (belief := filter_step(belief, *self.step(step))), belief

        first = filter_step(*self.opening())
        later = jax.lax.scan(advance, first, self.steps)[1]
        return jax.tree.map(lambda one, rest: jnp.concatenate([one[None], rest]), first, later)

    def moves(self, beliefs: Float[AnyArray, "L S N"]) -> Float[AnyArray, "N L #S S"]:
        """The chance of each move after these beliefs, or of each arrival if only that shows."""
        moves, before = self.tables.transition, beliefs.transpose(2, 0, 1)
        moves = moves[self.steps[None] % len(moves), self.coded.actions]
        if self.tables.by_move:
            return moves * before[..., None]
        return contract("nls,nlst->nlt", before, moves)[:, :, None]

    def expected(self, moves: AnyArray, table: AnyArray) -> Float[AnyArray, "N L K"]:
        """The expectation of a `[step, A, S, S, K]` table at each step, under `moves`."""
        xp = self.xp
        moves = moves if table.shape[2] == moves.shape[2] else moves.sum(2, keepdims=True)
        if len(table) == 1:  # an action at a time, or a copy of the table is made for every step
            parts = (contract("nlst,stk->nlk", moves, own) for own in table[0])
            taken = self.taken[..., None] % table.shape[1]
            return sum(xp.where(taken == action, part, 0) for action, part in enumerate(parts))
        own = xp.asarray(table)[self.steps[None], self.taken % table.shape[1]]
        return contract("nlst,nlstk->nlk", moves, own)

    def _evidence(self, step: Any) -> AnyArray:
        evidence = self.tables.evidence
        return np.zeros((1, 1), np.float32) if evidence is None else evidence[..., step]


def _each(function: Callable[[Chain], Any], model: POMDP, data: Any, log_emissions: Any) -> Any:
    check_model(model)
    model = emitting(model)
    return over_episodes(function, model, encode(data, model, log_emissions))


@quick_jit
def over_episodes(function: Callable[[Chain], Any], model: POMDP, coded: Coded) -> Any:
    """What `function` gives for a `Chain` of the episodes, worked out in blocks."""
    (count, length), cut = coded.actions.shape, slice(None)
    if length == 0:  # a step of padding, since an empty axis cannot be indexed
        coded, cut = coded.padded(1), slice(-1)
    size = max(_MOST_ENTRIES // (model.states**2 * (length + 1)), 1)

    def block(coded: Coded) -> Any:
        return jax.tree.map(lambda leaf: leaf[:, cut], function(Chain(model, coded)))

    return block(coded) if count <= size else joined(jax.lax.map(block, split(coded, size)), count)


def filtered(chain: Chain) -> Array:
    """`filter_beliefs`."""
    return chain.beliefs().probabilities.transpose(2, 0, 1) * chain.inside[..., None]


def smoothed(chain: Chain, pairs: bool = False) -> Array:
    """`smooth_beliefs`."""
    beliefs = chain.beliefs()

    def step(later: Array, step: Array) -> tuple[Array, Array]:
        origins = _origins(take(beliefs, step), chain.step(step)[0])[1]
        total = summed(origins, 0)
        pair = origins * (later / jnp.where(total > 0, total, 1))[None]
        return (earlier := summed(pair, 1)), pair if pairs else earlier

    last = take(beliefs, -1).probabilities
    found = jax.lax.scan(step, last, chain.steps, reverse=True)[1]
    if pairs:
        return jnp.moveaxis(found, -1, 0) * chain.inside[:, 1:, None, None]
    return jnp.moveaxis(jnp.concatenate([found, last[None]]), -1, 0) * chain.inside[..., None]


def _smoothed_pairs(chain: Chain) -> Array:
    return smoothed(chain, pairs=True)


def likeliest(chain: Chain) -> Array:
    """`viterbi`."""

    def forward(scores: Array, step: Array) -> tuple[Array, Array]:
        # Scores are kept near 0, or float32 would lose their differences in a long episode.
        moves, seen = chain.step(step)
        paths = (scores - _level(scores))[:, None] + moves
        return paths.max(0) + (seen - _level(seen)), paths.argmax(0)

    def backward(states: Array, origins: Array) -> tuple[Array, Array]:
        return jnp.take_along_axis(origins, states[None], 0)[0], states

    _, initial, seen = chain.opening()
    scores, origins = jax.lax.scan(forward, initial[0] + (seen - _level(seen)), chain.steps)
    first, rest = jax.lax.scan(backward, scores.argmax(0), origins, reverse=True)
    possible = chain.inside & jnp.isfinite(scores.max(0))[:, None]
    return jnp.where(possible, jnp.concatenate([first[None], rest]).T, -1)


def _predicted(chain: Chain) -> Any:
    model, initial = chain.model, chain.initial()
    moves = chain.moves(chain.beliefs().probabilities[:-1])

    def expected(channel: Channel) -> Array:
        first, later = observation_tables(channel)
        later = chain.expected(moves, later)
        first = 0 * later[:, 0] if first is None else contract("ns,so->no", initial, first)
        found = jnp.concatenate([first[:, None], later], 1) * chain.inside[..., None]
        return found[..., 0] if channel.measured else found

    if model.spaces.measured:
        return {own.name: expected(own) for own in channels_of(model) if own.labels is not None}
    plain = replaced(model, spaces=dataclasses.replace(model.spaces, covariates=None))
    return expected(channels_of(joint(plain))[0])


def observation_tables(channel: Channel) -> tuple[Any, Any]:
    """A channel's `first` and `later` with a last axis of its labels alone, or else of its mean."""
    if channel.measured:
        return channel.first and channel.first.mean[..., None], channel.later.mean[..., None]
    by_label = channel.later.reshape(*channel.later.shape[:4], channel.sizes[0], -1)
    return channel.first, summed(by_label, -1)


def update_belief(
    model: POMDP,
    belief: Any,
    action: Any,
    observation: Any,
    *,
    reward: float | None = None,
    step: int | None = None,
    covariates: Any = None,
    log_emissions: Any = None,
) -> Float[AnyArray, " S"]:
    """The belief after an action and what followed it, in an episode that goes on.

    It works under `jit`, `vmap` and `grad`. A traced action or label is then its index, with -1 for
    not observed, and an observation of probability 0 gives a belief of zeros.

    Args:
        model: The POMDP.
        belief: `[S]`, the last belief. None starts an episode; `action` is then None too.
        action: By label. None will do if the model has one action.
        observation: By label; None if nothing was seen. With channels, a tuple or a mapping, in
            which a measurement is its reading.
        reward: The action's reward, if the model emits rewards.
        step: The number of actions before this one. A step-dependent model needs it.
        covariates: By name, those of the row before this observation, or of the first.
        log_emissions: `[S]`, the observation's log-probability in each state, in place of it.

    Raises:
        ValueError: If the model gives the observation probability 0.
    """
    check_model(model)
    model = emitting(model)
    xp = namespace(model, belief, action, observation, reward, step, covariates, log_emissions)
    real = float if xp is np else model.initial.dtype
    spaces, tables = model.spaces, {"initial": model.initial, "transition": model.transition}
    if spaces.covariates is not None:
        tables |= tables_at(model, covariate_values(spaces.covariates, covariates))
    if belief is None and action is not None:
        raise ValueError("an episode starts before its first action, so pass action=None")
    paid = -1
    if belief is None:
        logs, moves = xp.zeros(1, real), xp.asarray(tables["initial"], real)[None]
    else:
        if not model.stationary and not is_traced(step):
            check_count("step, for a step-dependent model,", step, 0, (model.horizon or 1) - 1)
        if action is None and len(spaces.actions) == 1:
            action = 0
        elif not is_traced(action):
            action = spaces.action_index(action)
        if spaces.rewards is not None and is_traced(reward):
            paid = nearest_reward(reward, spaces.rewards)[0]
        elif spaces.rewards is not None and reward is not None:
            paid = spaces.reward_index(reward)
        logs = _logs_of(belief, model.states)
        moves = at_step(xp.asarray(stacked(tables["transition"], 3)), step)[action].astype(real)

    seen, moves = xp.zeros(model.states, real), logarithm(moves)
    if log_emissions is not None:
        seen, observation = xp.asarray(log_emissions, real), None
        if seen.shape != (model.states,):
            raise ValueError(f"log_emissions has shape {list(seen.shape)}, not [{model.states}]")
    parts: Any = spaces.channel_parts(observation) if spaces.channels else {None: observation}
    for channel in channels_of(model):
        index = part = parts.get(channel.name)
        if channel.name is None and not is_traced(part):
            index = spaces.observation_index(part)
        elif not is_traced(part):
            index = label_index(channel.name, part, channel.labels or ())
        table = jax.tree.map(xp.asarray, channel.first if belief is None else channel.later)
        if table is None and not is_traced(index) and index >= 0:
            raise ValueError("the model emits nothing before the first action, so pass None")
        if table is None:
            continue
        table = table[None] if belief is None else at_step(at_step(table, step), action)
        if channel.measured:
            seen = seen + _log_density(table[0], channel.name, part, index)
        else:
            sizes = (channel.sizes[0], 1, 1) if belief is None else channel.sizes
            moves = moves + logarithm(_chance(table.astype(real), sizes, (index, paid, 0)))

    found = filter_step(Belief(xp.zeros_like(logs), logs), moves, seen)
    result, logs = found.probabilities, found.whole + found.fraction
    if is_traced(result):
        return result
    if not result.any():
        raise ValueError(f"the model gives the observation {observation!r} probability 0 here")
    if (np.isfinite(logs) & (result < np.finfo(float).tiny)).any():
        remembering = result.view(_Remembering)
        remembering.logs = logs
        return remembering
    return result


def _chance(table: Any, sizes: tuple[int, ...], indices: tuple[Any, ...]) -> Any:
    """`[#S, S]`, that of a symbol's observation, reward and ending. One out of range is any."""
    xp, table = namespace(table, indices), table.reshape(*table.shape[:2], *sizes)
    for size, index in zip(sizes[::-1], indices[::-1], strict=True):
        known = (index >= 0) & (index < size)
        table = xp.where(known, table[..., xp.where(known, index, 0)], table.sum(-1))
    return table


def _log_density(kinds: Any, name: Any, reading: Any, index: Any) -> Any:
    if is_traced(reading):
        return log_densities(kinds, reading * 1.0, 0.0)
    if index < 0:
        return 0
    if not kinds.supports(np.asarray(reading, float)):
        raise ValueError(f"{name} is {reading!r}, which is not {kinds.support}")
    if is_traced(kinds):
        return kinds.log_prob(*in_two_parts(reading))
    return kinds.log_prob(np.float64(reading))


class _Remembering(np.ndarray):
    """A belief with its logarithms, for states that are possible but too unlikely for a float."""

    logs: np.ndarray | None = None


def _logs_of(belief: Any, states: int) -> Any:
    logs = getattr(belief, "logs", None)
    if logs is not None and len(logs) == states and (np.exp(logs) == belief).all():
        return logs
    table = as_table("belief", belief)
    if table.shape != (states,):
        raise ValueError(f"belief has shape {list(table.shape)}, not [{states}]")
    check_distributions("belief", table)
    return logarithm(table if is_traced(table) else np.asarray(belief, float))
