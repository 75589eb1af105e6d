"""Episodes as the memory reads them: symbols, reward bins and scaled pay."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from omle_jax.base.arrays import AnyArray, namespace
from omle_jax.memory.arrays import at, hashed, in_chunks, places, put, rows, with_rows
from omle_jax.memory.registers import words_of
from omle_jax.memory.sizes import REWARDS, Sizes

REWARD, SEEN, MOVE = range(3)  # the channels
UNUSED = np.iinfo(np.int32).max


class Log(NamedTuple):
    """The first `episodes` rows are real. Position t holds the step that led to observation t.

    Attributes:
        rewards: Less the price of the symbol, and before costs.
        lengths: The observations of each episode; 0 for an unused row.
        ended: Whether it terminated.
        masks: The actions that were allowed after each observation, if the environment says.
    """

    seen: Int[AnyArray, "E L"]
    actions: Int[AnyArray, "E L"]
    rewards: Float[AnyArray, "E L"]
    lengths: Int[AnyArray, " E"]
    ended: Bool[AnyArray, " E"]
    episodes: Int[AnyArray, ""]
    masks: Bool[AnyArray, "E L A"] | None = None


def log_of(sizes: Sizes, played: Any, seen: Any, rewards: Any, count: Any) -> Log:
    """The first `count` of the `Episodes` that were `played`, with these symbols and rewards."""
    xp, shape = namespace(played), (sizes.episodes, sizes.length, sizes.actions)

    def padded(values: Any, kind: Any, first: int = 0) -> Any:
        sides = zip((0, first, 0), shape, values.shape, strict=False)
        room = [(front, size - front - own) for front, size, own in sides]
        return xp.pad(values, room).astype(kind)

    return Log(
        padded(seen, np.int32),
        padded(played.actions.clip(0), np.int32, 1),
        padded(xp.nan_to_num(rewards), np.float32, 1),
        padded(played.steps + 1, np.int32) * (np.arange(sizes.episodes) < count),
        padded(played.terminated, bool),
        count,
        None if played.masks is None else padded(played.masks, bool),
    )


class World(NamedTuple):
    """What is known of the task, by symbol and action.

    Attributes:
        codes: Each symbol's bits, in which each of its parts has a field.
        fields: The fields of a step that a register may copy: word, shift, mask and values. The
            reward's values are 0 until `informed` counts them.
        masks: The bits of a code that an event may name.
        prices: What each symbol is known to pay.
        highest: The highest reward that was declared, or -inf.
        horizon: A large number in a continuing task.
    """

    codes: Int[AnyArray, " Y"]
    fields: Int[AnyArray, "F 4"]
    masks: Int[AnyArray, " K"]
    allowed: Bool[AnyArray, "Y A"]
    prices: Float[AnyArray, " Y"]
    costs: Float[AnyArray, " A"]
    highest: Any
    horizon: Any
    discount: Any


class Steps(NamedTuple):
    """A log, coded. The first position of an episode has the action `sizes.actions`.

    Attributes:
        outcomes: The reward's bin, plus `REWARDS` if the episode ended.
        pay: Scaled, after costs, and without the symbol's price unless the episode ended.
        words: The bits that registers read.
    """

    seen: Int[Array, "E L"]
    actions: Int[Array, "E L"]
    outcomes: Int[Array, "E L"]
    pay: Float[Array, "E L"]
    words: Int[Array, "E L 2"]
    lengths: Int[Array, " E"]
    episodes: Int[Array, ""]


class Scale(NamedTuple):
    """A reward is `shift + unit * pay`, and a step's pay lies between `low` and `high`.

    It is `flat` while every step has paid the same, whatever rewards were declared.
    """

    shift: Array
    unit: Array
    low: Array
    high: Array
    flat: Array


class Vocabulary(NamedTuple):
    """What the first `episodes` have shown.

    Attributes:
        rewards: The centres of the bins, in the order met; inf for those not in use.
        width: How far a reward may lie from its bin's centre.
        edges: The rising keys of the distinct steps; see `edge_key`.
        endings: A hash of the symbols that are taken to end an episode.
    """

    rewards: Float[AnyArray, " R"]
    width: Any
    edges: Int[AnyArray, " X"]
    endings: Any
    episodes: Any


def first_vocabulary(sizes: Sizes) -> Vocabulary:
    """Before any episode."""
    rewards, edges = np.full(REWARDS, np.inf, np.float32), np.full(sizes.cells, UNUSED, np.int32)
    return Vocabulary(rewards, np.float32(0), edges, np.uint32(0), np.int32(0))


def inside(steps: Steps | Log) -> Bool[Array, "E L"]:
    """The positions that hold an observation."""
    return steps.lengths[:, None] > np.arange(steps.seen.shape[1], dtype=np.int32)[None]


def going(steps: Steps) -> Bool[Array, "E L"]:
    """Those after which the episode had not ended."""
    return inside(steps) & (steps.outcomes < REWARDS)


def before(values: Array) -> Array:
    """The values one step earlier, with 0 at the start."""
    return jnp.concatenate([jnp.zeros_like(values[:, :1]), values[:, :-1]], 1)


def edge_key(sizes: Sizes, channel: Any, sees: Any, symbol: Any, action: Any, outcome: Any) -> Any:
    """An outcome of a row. A row is an action and, if the channel `sees` it, the last symbol."""
    row = ((2 * channel + sees) * sizes.symbols + symbol * sees) * (sizes.actions + 1) + action
    return row * sizes.outcomes + outcome


def step_keys(sizes: Sizes, steps: Steps, sees: Any) -> Int[Array, "E L 2"]:
    """Each step's edge in both channels; `UNUSED` where it has none."""
    last = before(steps.seen)
    paid = edge_key(sizes, REWARD, sees[REWARD], last, steps.actions, steps.outcomes)
    seen = edge_key(sizes, SEEN, sees[SEEN], last, steps.actions, steps.seen)
    paid = jnp.where(inside(steps) & (steps.actions < sizes.actions), paid, UNUSED)
    return jnp.stack([paid, jnp.where(going(steps), seen, UNUSED)], -1)


def read(sizes: Sizes, log: Log, world: World, old: Vocabulary) -> tuple[Steps, Scale, Vocabulary]:
    """The log, coded, and the vocabulary with what its new episodes show."""
    position = np.arange(sizes.length, dtype=np.int32)[None]
    acted, last = inside(log) & (position > 0), position == log.lengths[:, None] - 1
    centres, width = _with_rewards(sizes, old, log, acted)

    # An ending at the horizon is hidden. It is assumed where the symbol only ever came with one.
    counted = jnp.where(last, log.ended[:, None] * 1, 2 * inside(log))
    endings = put(jnp.zeros(sizes.symbols, jnp.int32), log.seen, counted, "max") == 1
    ended = last & (log.ended[:, None] | (at(endings, log.seen) & (position == world.horizon)))

    price, unpriced = at(world.prices, log.seen), log.rewards - at(world.costs, log.actions)
    # Where episodes can end, 0 is what the rest of one pays, so rewards cannot be shifted.
    ends = log.ended.any()
    low = jnp.min(unpriced + price, where=acted, initial=jnp.where(ends, 0, jnp.inf))
    high = jnp.max(unpriced + price, where=acted, initial=jnp.where(ends, 0, -jnp.inf))
    flat, high, shift = high == low, jnp.maximum(high, world.highest), jnp.where(ends, 0, low)
    unit = jnp.where(high > low, high - low, 1)

    def binned(start: Array, bins: Array) -> Array:
        distances = jnp.abs(rows(log.rewards, start, sizes.chunk)[..., None] - centres[None, None])
        return with_rows(bins, start, distances.argmin(-1))

    bins = acted * in_chunks(log.episodes, sizes.chunk, binned, jnp.zeros_like(log.seen))
    actions, codes = jnp.where(position > 0, log.actions, sizes.actions), at(world.codes, log.seen)
    changed = (before(log.seen) != log.seen) | (position == 0)
    words = words_of(before(codes), actions, codes, bins, changed)
    pay = acted * (unpriced + ended * price - shift) / unit
    steps = Steps(log.seen, actions, bins + REWARDS * ended, pay, words, log.lengths, log.episodes)

    mark = (endings * hashed(np.arange(1, sizes.symbols + 1), 0)).sum(dtype=jnp.uint32)
    valid = (mark == old.endings) & ((width == 0) | (centres == old.rewards).all())
    edges = _with_edges(sizes, jnp.where(valid, old.edges, UNUSED), steps, old.episodes * valid)
    scale = Scale(shift, unit, (low - shift) / unit, (high - shift) / unit, flat)
    return steps, scale, Vocabulary(centres, width, edges, mark, log.episodes)


def informed(world: World, log: Log, scale: Scale, vocabulary: Vocabulary) -> World:
    """The world with scaled prices, and without actions that a symbol has never allowed."""
    allowed = world.allowed
    if log.masks is not None:
        acts = np.arange(log.seen.shape[1])[None] < log.lengths[:, None] - 1
        ever = put(jnp.zeros_like(allowed), log.seen, log.masks & acts[..., None], "max")
        allowed &= ever | ~ever.any(1, keepdims=True)
    rewards = jnp.max(jnp.isfinite(vocabulary.rewards) * np.arange(1, REWARDS + 1))
    fields = jnp.where((world.fields == 0) & (np.arange(4) == 3)[None], rewards, world.fields)
    return world._replace(fields=fields, allowed=allowed, prices=world.prices / scale.unit)


def _with_rewards(sizes: Sizes, old: Vocabulary, log: Log, acted: Array) -> tuple[Array, Array]:
    """A new reward gets a bin. Too many are taken for a continuum, and the bins are widened."""
    earlier = np.tri(REWARDS, k=-1, dtype=bool)

    def add(start: Array, bins: tuple) -> tuple:
        rewards, real = (part.ravel() for part in rows((log.rewards, acted), start, sizes.chunk))

        def farthest(state: tuple) -> tuple:
            centres, width, _ = state
            distances = jnp.where(real, jnp.abs(rewards[:, None] - centres[None]).min(1), 0)
            reward = at(rewards, distances.argmax())
            new = distances.max() > jnp.maximum(width, 3e-7 * jnp.abs(reward))
            full = new & jnp.isfinite(centres).all()
            width = jnp.where(full, jnp.ptp(centres) / (REWARDS - 3), width)
            close = (earlier & (jnp.abs(centres[:, None] - centres[None]) <= width)).any(1)
            added = put(centres, jnp.where(new, centres.argmax(), REWARDS), reward, "set")
            return jnp.where(full, jnp.where(close, jnp.inf, centres), added), width, new

        return jax.lax.while_loop(lambda state: state[2], farthest, (*bins, True))[:2]

    return in_chunks(log.episodes, sizes.chunk, add, (old.rewards, old.width), old.episodes)


def _with_edges(sizes: Sizes, edges: Array, steps: Steps, known: Array) -> Array:
    """The edges, with those of the episodes from `known` on."""

    def add(start: Array, edges: Array) -> Array:
        chunk = rows(steps, start, sizes.chunk)
        found = [step_keys(sizes, chunk, np.full(2, sees)).ravel() for sees in (0, 1)]
        keys = jnp.sort(jnp.concatenate([edges, *found]), stable=False)
        new = (jnp.diff(keys, prepend=-1) > 0) & (keys < UNUSED)
        return put(jnp.full_like(edges, UNUSED), places(new, len(edges))[0], keys, "set")

    return in_chunks(steps.episodes, sizes.chunk, add, edges, known)
