"""Sharp memory: registers, whose value is known at every step.

A register is a few rules. Where a step's bits match a rule's event, and the value is the one that
the rule needs, the value becomes `times * value + plus + reads * field`. Flags, sequences, counts,
streaks, latches and shift registers are all values of that one array.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from omle_jax.base.arrays import AnyArray
from omle_jax.memory.arrays import at, uniform

# A step is two words: the last symbol's code and the action; the new code, the reward's bin and
# whether the symbol changed.
CODE_BITS = 20
CODE, ACTION, PAID, CHANGED = 2**CODE_BITS - 1, 1023 << CODE_BITS, 63 << CODE_BITS, 1 << 26
RULES, MOST_VALUES = 6, 128
ANY, OFF = -1, -2
MASK0, MASK1, MATCH0, MATCH1, OLD, TIMES, PLUS, READS = range(8)  # a rule's columns
SIZE, WRAPS, WORD, SHIFT, BITS, RADIX = range(6)  # the last row's: its values, and its field

Register = Int[AnyArray, "*registers 7 8"]
EMPTY = np.zeros((RULES + 1, 8), np.int32)
EMPTY[:RULES, OLD], EMPTY[RULES, SIZE], EMPTY[RULES, RADIX] = OFF, 1, 1

# The prior: how often each shape is drawn, its least and largest size, whether it wraps, and its
# rules. A rule has a kind of event, the value that it needs, `times` and `plus`.
_ALWAYS, _MOVED, _DRAWN, _ACTED, _PUSH = -1, -2, 1, 2, 9
_SHAPES: Any = (
    (0.30, 2, 2, 0, (_DRAWN, ANY, 0, 1)),  # a flag
    (0.20, 3, 7, 0, *((_DRAWN, i, 0, i + 1) for i in range(RULES))),  # events in order
    (0.06, 3, 6, 0, (_DRAWN, ANY, 1, 1)),  # a count
    (0.07, 2, 6, 1, (_DRAWN, ANY, 1, 1)),  # a count that wraps
    (0.04, 2, 2, 0, (_ALWAYS, ANY, 0, 0), (_DRAWN, ANY, 0, 1)),  # a flag for one step
    (0.12, 32, 32, 0, (_ALWAYS, ANY, 0, 0), (_ACTED, ANY, 1, 1)),  # a streak
    (0.04, 16, 32, 1, (_ACTED, ANY, 1, 1), (_ACTED, ANY, 1, -1), (_MOVED, ANY, 0, 0)),  # distance
    (0.06, 1, 1, 1, (_DRAWN, ANY, _PUSH, 0)),  # a latch
    (0.08, 1, 4, 1, (_ALWAYS, ANY, _PUSH, 0)),  # a shift register
    (0.03, 1, 2, 1, (_MOVED, ANY, _PUSH, 0)),  # the same, of changes
)
_SHAPES = tuple((*shape, *[(_ALWAYS, OFF, 0, 0)] * (4 + RULES - len(shape))) for shape in _SHAPES)
# How often an event names each of the last symbol, the action, the new symbol and the reward.
_EVENTS = (
    (0.42, 0, 0, 1, 0), (0.28, 1, 1, 0, 0), (0.08, 1, 1, 1, 0), (0.07, 0, 1, 0, 0),
    (0.05, 0, 0, 0, 1), (0.05, 1, 0, 0, 0), (0.05, 0, 1, 1, 0),
)  # fmt: skip


class Proven(NamedTuple):
    """A register whose trial paid, and the nats that this is worth to it.

    A policy that uses a register well seldom fails, so its episodes tell little for the register.
    """

    register: Register
    nats: Any


def size_of(registers: Register) -> Array:
    """The number of values."""
    return registers[..., RULES, SIZE]


def inert(registers: Register) -> Bool[Array, "..."]:
    """Whether a register can only ever hold 0, as one may that has lost a rule."""
    rules = registers[..., :RULES, :]
    starts = (rules[..., OLD] == ANY) | (rules[..., OLD] == 0)
    return ~(starts & ((rules[..., PLUS] != 0) | (rules[..., READS] != 0))).any(-1)


def reads_rewards(registers: Register) -> Bool[Array, ""]:
    """Whether any value depends on a reward."""
    rules, head = registers[..., :RULES, :], registers[..., RULES:, :]
    copies = (rules[..., READS] > 0) & (head[..., WORD] == 1) & (head[..., SHIFT] == CODE_BITS)
    return ((rules[..., OLD] != OFF) & (copies | (rules[..., MASK1] & PAID > 0))).any()


def words_of(last: Any, action: Any, code: Any, paid: Any, changed: Any) -> Int[Array, "... 2"]:
    """Steps as the bits that registers read."""
    first, second = last | action << CODE_BITS, code | paid << CODE_BITS | changed * CHANGED
    return jnp.stack(jnp.broadcast_arrays(first, second), -1)


def following(registers: Register, values: Int[Array, "... C"], words: Array) -> Array:
    """The table `next[value, step]` of each of C registers."""
    shape = RULES + 1, 8, *(1,) * (values.ndim - 1), -1
    *rules, head = jnp.moveaxis(registers, 0, -1).reshape(shape)
    first, second = words[..., :1], words[..., 1:]
    field = (jnp.where(head[WORD] == 0, first, second) >> head[SHIFT]) & head[BITS]
    field, new = jnp.minimum(field, head[RADIX] - 1), values
    for rule in rules:
        applies = (first & rule[MASK0] == rule[MATCH0]) & (second & rule[MASK1] == rule[MATCH1])
        applies &= (rule[OLD] == ANY) | (rule[OLD] == values)
        new = jnp.where(applies, rule[TIMES] * values + rule[PLUS] + rule[READS] * field, new)
    # A float division, since an integer remainder is not vectorised.
    turns = jnp.floor((new + 0.5) / head[SIZE]).astype(jnp.int32)
    return jnp.clip(new - head[WRAPS] * turns * head[SIZE], 0, head[SIZE] - 1)


def remembered(registers: Register, words: Int[Array, "E L 2"]) -> Int[Array, "E L C"]:
    """Each register's value after each step."""

    def advance(values: Array, step: Array) -> tuple[Array, Array]:
        values = following(registers, values, step)
        return values, values

    start = jnp.zeros((len(words), len(registers)), jnp.int32)
    return jax.lax.scan(advance, start, words.swapaxes(0, 1))[1].swapaxes(0, 1)


def description_length(registers: Register, symbols: Array, actions: Array) -> Array:
    """In nats: each rule names its event and its values."""
    rules = registers[..., :RULES, :]
    seen = (rules[..., MASK0] & CODE > 0) | (rules[..., MASK1] & CODE > 0)
    each = 1.5 + seen * jnp.log(symbols) + (rules[..., MASK0] & ACTION > 0) * jnp.log(actions)
    return (each * (rules[..., OLD] != OFF)).sum(-1) + jnp.log(size_of(registers))


def drawn_shapes(seed: Array, count: int, longest: Any) -> tuple[Array, Array]:
    """Rows of the prior, and a size for each."""
    noise = uniform(seed, 4, 2, count)
    shape = _pick(_SHAPES, noise[0])
    size = shape[:, 0] + _below(noise[1], shape[:, 1] - shape[:, 0] + 1)
    return shape, jnp.minimum(size, longest)


def drawn(
    parent: Register,
    fresh: Bool[Array, " C"],
    shapes: tuple[Array, Array],
    words: Int[Array, "C 6 2"],
    fields: Int[Array, "F 4"],
    masks: Int[Array, " K"],
    seed: Array,
) -> Register:
    """A register of each shape where `fresh`, and else the parent with one rule changed.

    Events are taken from the steps `words`. `fields` and `masks` are as in `World`.
    """
    (shape, size), count = shapes, len(fresh)
    noise = uniform(seed, 0, 4, count)
    rules = shape[:, 3:].reshape(count, RULES, 4)
    kind = jnp.where(fresh[:, None], rules[..., 0], _DRAWN)[..., None]
    alike = jnp.where(noise[0, :, None] < 0.5, noise[1, :, None], uniform(seed, 5, count, RULES))
    named = jnp.where(kind == _ACTED, np.array([[[0, 1, 0, 0]]]), _pick(_EVENTS, alike))
    part = at(masks, _below(noise[2], len(masks)))[:, None]
    bits = named[..., ::2] * part[..., None] + named[..., 1::2] * np.array([[[ACTION, PAID]]])
    bits = jnp.where(kind < 0, (kind == _MOVED) * np.array([[[0, CHANGED]]]), bits)
    events = jnp.concatenate([bits, jnp.where(kind < 0, bits, words & bits)], -1)

    field = at(fields, _below(noise[3], len(fields)))
    radix, pushes = field[:, 3], rules[..., 2] == _PUSH
    power = jnp.round(radix.astype(jnp.float32) ** size)
    held = jnp.where(power > 2 * MOST_VALUES, jnp.minimum(radix, MOST_VALUES), power)
    size = jnp.where(pushes[:, 0], held.astype(jnp.int32), size)
    old = jnp.where(rules[..., 1] < size[:, None] - 1, rules[..., 1], OFF)
    times = jnp.where(pushes, radix[:, None], rules[..., 2])
    effects = jnp.stack([old, times, rules[..., 3], pushes], -1)
    head = jnp.column_stack([size, shape[:, 2], field, 0 * field[:, :2]])
    new = jnp.concatenate([jnp.concatenate([events, effects], -1), head[:, None]], 1)
    return jnp.where(fresh[:, None, None], new, _changed(parent, events[:, 0], seed))


def cues(codes: Int[Array, "C 6"], wanted: Bool[Array, "C 6"]) -> Register:
    """Registers that hold which of some symbols was seen last."""
    value = jnp.cumsum(wanted, 1, dtype=jnp.int32)
    cue = jnp.tile(EMPTY, (len(codes), 1, 1)).at[:, RULES, SIZE].set(value[:, -1] + 1)
    rules = jnp.stack(jnp.broadcast_arrays(0, CODE, 0, codes, ANY, 0, value, 0), -1)
    return cue.at[:, :RULES].set(jnp.where(wanted[..., None], rules, EMPTY[None, :RULES]))


def _changed(parent: Register, events: Int[Array, "C 4"], seed: Array) -> Register:
    """The parent with a new rule, another event for a rule, or one rule less."""
    noise, size = uniform(seed, 6, 4, len(events)), size_of(parent)
    adds, on = noise[0] < 0.6, parent[None, :RULES, OLD] != OFF
    place = jnp.where(on != adds[:, None], uniform(seed, 1, len(events), RULES), 0).argmax(1)
    value = _below(noise[1], jnp.minimum(size + 1, MOST_VALUES))
    old = jnp.where(noise[2] < 0.4, ANY, _below(noise[3], size))
    effect = jnp.stack([old, 0 * value, value, 0 * value], -1)
    effect = jnp.where(adds[:, None], effect, at(parent, place)[:, OLD:])
    rule = jnp.where(noise[0, :, None] > 0.9, EMPTY[:1], jnp.concatenate([events, effect], -1))
    chosen = np.arange(RULES + 1)[None] == place[:, None]
    changed = jnp.where(chosen[..., None], rule[:, None], parent[None])
    return changed.at[:, RULES, SIZE].max(adds * (value + 1))


def _below(chance: Array, top: Any) -> Array:
    return (chance * top).astype(jnp.int32)


def _pick(table: Any, chance: Array) -> Array:
    """A row of `table`, by the weights in its first column, without them."""
    table = np.array([np.hstack(row) for row in table])
    edges = table[:-1, 0].cumsum().reshape(*(1,) * chance.ndim, -1)
    return at(jnp.asarray(table[:, 1:], jnp.int32), (chance[..., None] > edges).sum(-1))
