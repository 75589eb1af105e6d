"""A decision as an ordinary `Policy` and `POMDP`.

These work in NumPy on the nodes and states in use, or traced on all that there is room for.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from omle_jax.base.arrays import AnyArray, float_type, is_traced, namespace, replaced
from omle_jax.memory.graph import Links
from omle_jax.memory.sizes import REWARDS, Sizes
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces
from omle_jax.model.task import Task

_LARGEST_BY_MOVE = 2**23  # entries of an emission table


def controller(
    sizes: Sizes, links: Links, actions: int, symbols: Int[AnyArray, " O+1"], bins: Any
) -> tuple[Int[AnyArray, "1 O+1"], Int[AnyArray, "1 N+1 A O+1 R"]]:
    """A policy's `opening` and `successor`. Its last node is for symbols that the graph lacks.

    `symbols` has each column's symbol, or `sizes.symbols` for none, and `bins` each reward's bin.
    Without `bins` it reads no rewards.
    """
    xp, traced = namespace(links), is_traced(links)
    count, slots = (sizes.nodes, sizes.slots) if traced else (int(links.used), int(links.slots))
    width = (
        sizes.symbols if traced else int(symbols.max(where=symbols < sizes.symbols, initial=0)) + 1
    )
    symbols, key, symbol = xp.minimum(symbols, width), links.key[:count], np.arange(width)
    # After a step that a node has not shown, it keeps its registers' values if it can.
    same = links.nodes[(key - key % sizes.symbols)[:, None] + symbol[None]]
    same = xp.pad(same, ((0, 1), (0, 0)), constant_values=sizes.nodes)
    same = xp.where(same < sizes.nodes, same, links.commonest[None, :width])
    # The last column but one is for no symbol, and the last takes the slots that are not in use.
    same = xp.pad(xp.minimum(same, count), ((0, 0), (0, 2)), constant_values=count).astype(np.int16)
    target, seen, paid = (own[:slots, :actions, :count] for own in links[3:6])
    target, seen = xp.minimum(target, count), xp.where(seen < width, seen, width + 1)
    index = np.arange(count)[None, None], np.arange(actions)[None, :, None], seen
    table = _set(xp.repeat(same[:, None], actions, 1), index, target)[..., None]
    if bins is not None:
        # Written in the policy's own columns, of which a bin takes its first.
        first = xp.argmax(xp.append(bins, 0)[None] == np.arange(REWARDS)[:, None], 1)
        first = xp.where(xp.isin(np.arange(REWARDS), bins), first, len(bins))
        table = _set(xp.repeat(table, len(bins) + 1, -1), (*index, first[paid]), target)
        table = table[..., first[bins]]
    opening = xp.minimum(xp.pad(links.opening[:width], (0, 1), constant_values=count), count)
    opening = opening[symbols]
    return opening[None].astype(np.int16), xp.take(table, symbols, 2)[None]


def as_policy(task: Task, tables: tuple[Any, Any], probs: Any, lost: Any, spaces: Spaces) -> Policy:
    """The policy of a `controller`. `lost` is what its last node does."""
    xp, (opening, successor) = namespace(tables, probs), tables
    probs = probs[: successor.shape[1] - 1, : len(lost)]
    # A node that is not in use has no actions of its own.
    probs = xp.where(probs.any(1, keepdims=True), probs, lost[None])
    probs = xp.concatenate([probs, lost[None]]).astype(float_type())
    spaces = dataclasses.replace(spaces, ends=False)
    horizon = None if task.continuing else task.horizon
    return Policy(np.ones(1, float_type()), opening, probs[None], successor, spaces, horizon)


def bins_of(values: tuple[float, ...], centres: Any) -> Int[AnyArray, " R"]:
    """The nearest bin of each reward."""
    return abs(np.array(values, np.float32)[:, None] - centres[None]).argmin(1)


def commonest(codes: Any, inside: Any, count: int) -> Any:
    """Traced codes as their ranks by frequency, below `count`; -1 where not `inside`."""
    _, inverse, counts = jnp.unique(codes, return_inverse=True, return_counts=True, size=codes.size)
    counts = jnp.zeros_like(counts).at[inverse].add(inside)
    return jnp.where(inside, jnp.minimum(jnp.argsort(jnp.argsort(-counts))[inverse], count - 1), -1)


def with_blanks(task: Task, states: Any, seen: Any) -> Any:
    """Codes that tell where an observation is missing. A POMDP cannot emit that, so a state of its
    own shows what any state might, and tells as little."""
    expected = (np.arange(seen.shape[1]) > 0) | task.first_seen
    return 2 * states + ((seen < 0) & expected[None])


def by_move(states: int, spaces: Spaces) -> bool:
    """Whether a model is small enough for its rewards to depend on the move, not the state."""
    return len(spaces.actions) * states**2 * spaces.symbols <= _LARGEST_BY_MOVE


def as_model(
    task: Task, spaces: Spaces, states: Any, count: int, steps: tuple, moves: bool
) -> POMDP:
    """The model of highest likelihood, had the episodes gone through these states.

    Args:
        states: `[N, L]`, each below `count - 1`; -1 past the end. The last state is where an
            action that was never tried leads. It pays the least, and ends the episode if
            that is worse.
        steps: The observations, and the action, reward's index and ending that led to each.
        moves: Whether emissions depend on the move. If not, a state must tell its reward.
    """
    xp, (seen, action, paid, ended) = namespace(task, states, steps), steps
    actions, (labels, rewards, endings) = len(spaces.actions), spaces.symbol_shape
    left, reached, real = states[:, :-1], states[:, 1:], states[:, 1:] >= 0
    action, outcome = action[:, 1:], paid[:, 1:] * endings + ended[:, 1:]
    prices = np.zeros((1, labels)) if task.reward is None else xp.atleast_2d(task.reward)
    least, untried = prices.sum(0).argmin(), np.eye(1, count, count - 1)[0]
    stops = (endings - 1) * ((spaces.rewards or (0,))[0] + prices.min() >= 0)
    worst = np.arange(rewards * endings) == stops
    transition = _shares(_counts((actions, count, count), (action, left, reached), real), untried)
    initial = _shares(_counts((count,), (states[:, 0],), states[:, 0] >= 0), untried)

    shown = _counts((count, labels), (states, seen), (states >= 0) & (seen >= 0))
    overall = _shares(shown.sum(0), np.full(labels, 1 / labels))
    overall = xp.where(untried[:, None] > 0, np.arange(labels)[None] == least, overall[None])
    first = None
    if moves:
        shape = actions, count, count, len(worst)
        outcomes = _shares(_counts(shape, (action, left, reached, outcome), real), worst)
        later = _counts(
            (actions, count, labels), (action, reached, seen[:, 1:]), real & (seen[:, 1:] >= 0)
        )
        shown = _shares(shown, overall)
        emission = _shares(later, shown[None])[:, None, :, :, None] * outcomes[:, :, :, None]
        if task.first_seen:
            opens = (states[:, 0] >= 0) & (seen[:, 0] >= 0)
            first = _shares(_counts((count, labels), (states[:, 0], seen[:, 0]), opens), shown)
    else:
        outcomes = _counts((count, len(worst)), (reached, outcome), real)
        outcomes = _shares(
            outcomes, xp.where(untried[:, None] > 0, worst[None], np.eye(1, len(worst)))
        )
        emission = _shares(shown, overall)[:, :, None] * outcomes[:, None]
    model = POMDP(
        initial, transition, emission.reshape(*emission.shape[:-2], -1), task.reward,
        None if task.continuing else task.horizon, task.discount,
        emission_given="move" if moves else "state", first_emission=first,
        first_unseen=not task.first_seen, cost=task.cost, action_labels=spaces.actions,
        observation_labels=spaces.observations, reward_values=spaces.rewards, ends=spaces.ends,
    )  # fmt: skip
    return replaced(model, spaces=spaces)


def _set(table: Any, index: tuple, values: Any) -> Any:
    if is_traced(table):
        return table.at[index].set(values)
    table[index] = values
    return table


def _counts(shape: tuple[int, ...], index: tuple, real: Any) -> Float[AnyArray, "..."]:
    xp, size = namespace(index, real), int(np.prod(shape))
    flat = xp.where(real, xp.ravel_multi_index(index, shape, mode="clip"), size).ravel()
    room = {"length" if is_traced(flat) else "minlength": size + 1}
    return xp.bincount(flat, **room)[:-1].reshape(shape).astype(float_type())


def _shares(counts: Any, otherwise: Any) -> Any:
    """Rows that sum to 1, with `otherwise` in place of those that have no counts."""
    xp, total = namespace(counts), counts.sum(-1, keepdims=True)
    otherwise = xp.broadcast_to(otherwise, counts.shape)
    return xp.where(total > 0, counts / xp.maximum(total, 1), otherwise).astype(counts.dtype)
