"""The search for registers. Their values are known, so counts score many at once.

A register earns its place by Dirichlet evidence: the contexts that it splits must repay its
description length and the nodes that it adds. Beside soft states, a draw of their path completes
the data.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from omle_jax.memory import registers as sharp
from omle_jax.memory.arrays import (
    at,
    hashed,
    in_chunks,
    log_rising,
    places,
    put,
    rows,
    summed_by,
    uniform,
    with_rows,
)
from omle_jax.memory.contexts import CONCENTRATION, Cells, descended, follows_action, split
from omle_jax.memory.registers import EMPTY, RULES, Register, remembered, size_of
from omle_jax.memory.rules import Rules
from omle_jax.memory.sizes import REGISTERS, Sizes
from omle_jax.memory.steps import REWARD, SEEN, UNUSED, Steps, World, before, edge_key

# Candidates in a batch, all their values together, and the uncertain outcomes that they are scored
# on.
_CANDIDATES, _VALUES, _OUTCOMES = 16, 256, 1024
_SLACK = 5.0  # nats
_BLOCK = 64  # outcomes


class Found(NamedTuple):
    """The registers, in order, with empty ones last.

    Attributes:
        spare: The best of those that earned no place. The next search starts from it.
        trial: The place of one that is only on trial, or `REGISTERS`.
        gain: The log evidence that they add.
    """

    registers: Register
    spare: Register
    trial: Int[Array, ""]
    gain: Any


class Search(NamedTuple):
    """What a search is given.

    Attributes:
        path: The soft states of the first `covered` episodes, which are all that it reads.
        batches: For each new register. With 0 there are no registers.
        tries: Whether to put on trial a register that has not earned its place.
        near: Whether that trial is a near one, for which cues are preferred.
        again: The one to try, unless it is empty.
        proven: One that is always a candidate, and starts with some merit.
        keeps: Whether the registers stay as they are, and only their splits are found again.
        hints: Those of another model, which are candidates too.
    """

    sizes: Sizes
    rules: Rules
    steps: Steps
    world: World
    edges: Array
    soft: Array
    path: Int[Array, "E L"]
    covered: Array
    batches: Array
    tries: Array
    near: Array
    again: Register
    proven: sharp.Proven
    keeps: Array
    hints: Register


class _Residue(NamedTuple):
    """The outcomes, by cell and soft state, that the model so far leaves to chance.

    Attributes:
        place: By cell and soft state: its index here, or `_OUTCOMES`.
        row, group: Its context with its state, and its context alone, by their last outcomes.
        plain: By row, the log evidence without a further register.
        stake: By row, its share of all surprise.
        shocks: A running sum, over the episodes, of how surprising each is.
    """

    size: Array
    place: Array
    context: Array
    row: Array
    group: Array
    prior: Array
    plain: Array
    surprise: Array
    stake: Array
    shocks: Array


class _Best(NamedTuple):
    """A register, how good it is, and the log odds that it matters to each context."""

    register: Register
    merit: Any
    odds: Array


def searched(
    search: Search, cells: Cells, of: Array, registers: Register, spare: Register, seed: Array
) -> tuple[Cells, Array, Found]:
    """Revise each register in turn and then seek one more. `of` has each step's cells."""
    sizes, steps, odds_of_edges = search.sizes, search.steps, _odds_of_edges(search)

    def place_one(carry: tuple) -> tuple:
        index, tried, cells, of, found, product = carry
        residue, current = _residue(search, cells, of), at(found.registers, index)

        def batch(done: Array, kept: tuple[_Best, _Best]) -> tuple[_Best, _Best]:
            salt = hashed(seed, 1000 * tried + done)
            candidates, fresh, cue = _candidates(search, residue, of, odds_of_edges, kept[0], salt)
            other = jnp.where(done == 0, found.spare, at(found.registers, index + 1))
            other = jnp.where(done < 2, other, candidates[1])
            candidates = candidates.at[0].set(kept[0].register).at[1].set(other)
            repeats = (done == 0) & last & (size_of(search.again) > 1)
            candidates = candidates.at[2].set(jnp.where(repeats, search.again, candidates[2]))
            proven = search.proven.register
            offered = (done == 0) & last & (search.proven.nats > 0)
            candidates = candidates.at[3].set(jnp.where(offered, proven, candidates[3]))
            hinted = ((done == 1) & last & (size_of(search.hints) > 1))[:, None, None]
            tail = jnp.where(hinted, search.hints, candidates[-REGISTERS:])
            candidates = candidates.at[-REGISTERS:].set(tail)
            odds, merits, novelty = _scored(search, residue, of, candidates, product, cells.used)
            placed = (found.registers == proven[None]).all((1, 2)) & (np.arange(REGISTERS) < index)
            merits += search.proven.nats * ~placed.any() * (candidates == proven[None]).all((1, 2))
            # What tells of the rewards is not lost, nor crowded out, for what tells of the symbols.
            paid = (at(cells.channel, residue.context) == REWARD) @ jnp.maximum(odds, 0)
            later = jnp.prod(size_of(found.registers), where=np.arange(REGISTERS) > index)
            fits = 2 * product * later * size_of(candidates) <= _most_values(search)
            sound = (fits | (size_of(candidates) <= size_of(current))) & (paid > paid[0] / 2 - 5)
            merits = jnp.where(last | sound | (paid > paid[0] + 10), merits, -jnp.inf)
            merits = jnp.where(search.keeps & (np.arange(_CANDIDATES) > 0), -jnp.inf, merits)
            lots = novelty - ~fresh * 1.0 - jnp.log(-jnp.log(uniform(salt, 7, _CANDIDATES)))
            lots = (lots + 2.0 * (search.near & cue)).at[2].add(repeats * 100.0)
            best, trial = (
                _Best(candidates[own.argmax()], own.max(), odds[:, own.argmax()])
                for own in (merits, lots)
            )
            better = trial.merit > kept[1].merit
            return best, jax.tree.map(lambda a, b: jnp.where(better, a, b), trial, kept[1])

        last, nothing = size_of(current) == 1, _Best(current, -jnp.inf, jnp.zeros(_OUTCOMES))
        batches = jnp.where(last, search.batches, 2 - search.tries)
        best, trial = jax.lax.fori_loop(0, batches, batch, (nothing, nothing))
        # A draw of the soft states makes merit uncertain, so a register keeps its place on less.
        held, paying = search.soft & ~last, at(cells.channel, residue.context) == REWARD
        steers = held & (paying & (best.odds > 0)).any()
        merit = best.merit + steers * search.rules.tenure * steps.episodes
        earned = merit > jnp.where(held & (best.odds > 0).any(), -_SLACK, 0)
        earned = jnp.where(search.keeps, ~last, earned & (index < REGISTERS - 1))
        on_trial = last & search.tries & ~earned
        register = jnp.where(on_trial, trial.register, best.register)
        # A near trial splits every uncertain reward, so what a value earns steers the next plan.
        odds = jnp.where(on_trial, trial.odds + 1 + 1e3 * (paying & search.near), best.odds)
        accepted, values = earned | on_trial, size_of(register)
        matters = (residue.group == np.arange(_OUTCOMES)) & (odds > 0) & accepted
        contexts = put(jnp.zeros(sizes.cells, bool), residue.context, matters, "max")
        cells = split(cells, contexts, index, values, _room(search))

        def descend(start: Array, of: Array) -> Array:
            words, cell = rows((steps.words, of), start, sizes.chunk)
            value = before(remembered(register[None], words))
            return with_rows(of, start, descended(cells, index, cell, value))

        # One that has given way is tried again at the later places.
        displaced = ~last & ((register != current).any(1).sum() > 1)
        slot = np.arange(REGISTERS)[:, None, None]
        later = jnp.concatenate([found.registers[1:], EMPTY[None]])
        with_it = jnp.where(slot == index, register[None], found.registers)
        found = Found(
            jnp.where(accepted, with_it, jnp.where(slot >= index, later, found.registers)),
            jnp.where(earned, jnp.where(displaced, current, found.spare), best.register),
            jnp.where(on_trial, index, found.trial),
            found.gain + jnp.where(earned, jnp.maximum(merit, -_SLACK), 0),
        )
        of = in_chunks(steps.episodes * accepted, sizes.chunk, descend, of)
        tried, product = jnp.where(last, REGISTERS, tried + 1), product * values**accepted
        return index + accepted, tried, cells, of, found, product

    wanted = search.batches > 0
    found = Found(jnp.where(wanted, registers, EMPTY[None]), spare, jnp.int32(REGISTERS), 0.0)
    start = jnp.int32(0), jnp.where(wanted, 0, REGISTERS), cells, of, found, jnp.int32(1)
    return jax.lax.while_loop(lambda carry: carry[1] < REGISTERS, place_one, start)[2:5]


def _room(search: Search) -> Array:
    return jnp.where(search.soft, search.sizes.soft_cells, search.sizes.cells)


def _most_values(search: Search) -> Array:
    """The joint values of the registers for which a plan has nodes."""
    sizes, symbols = search.sizes, search.world.allowed.any(1).sum()
    # Among many symbols, each is met with only some of the values.
    nodes = (sizes.nodes - sizes.points) * (1 + (symbols > 32))
    return jnp.clip(nodes // symbols, 8, sizes.values)


def _entries(search: Search, cell: Array, path: Array, known: Any = True) -> Array:
    """The index of each step's cell and soft state, in both channels."""
    state = jnp.stack([before(path), path], -1).astype(jnp.int32)
    entry = jnp.where(search.soft, cell * search.sizes.states + state, cell)
    return jnp.where(known & (cell < _room(search)), entry, UNUSED)


def _chunk_entries(search: Search, of: Array, start: Array) -> Array:
    known = start + jnp.arange(search.sizes.chunk) < search.covered
    cell, path = rows((of, search.path), start, search.sizes.chunk)
    return _entries(search, cell, path, known[:, None, None])


def _evidence(counts: Array, totals: Array, prior: Array) -> Array:
    """Terms whose sum over a row is its log Dirichlet-multinomial probability."""
    return log_rising(prior, counts) - log_rising(CONCENTRATION, totals)


def _residue(search: Search, cells: Cells, of: Array) -> _Residue:
    sizes = search.sizes
    entries = max(sizes.cells, sizes.soft_cells * sizes.states)
    entry, stride = jnp.arange(entries, dtype=jnp.int32), jnp.where(search.soft, sizes.states, 1)
    cell = jnp.where(search.soft, entry // sizes.states, entry)

    def tally(start: Array, counts: Array) -> Array:
        return put(counts, _chunk_entries(search, of, start), 1.0)

    counts = in_chunks(search.covered, sizes.chunk, tally, jnp.zeros(entries))
    row = entry + (at(cells.context, cell) - cell) * stride
    total = at(summed_by(counts, row, entries), row)
    place, size = places((counts > 0) & (counts < total), _OUTCOMES)
    own = put(jnp.full(_OUTCOMES, entries - 1, jnp.int32), place, entry, "set")
    valid, context = at(place, own) < _OUTCOMES, at(cells.context, at(cell, own))
    count, total = at(counts, own) * valid, at(total, own) * valid

    def by_last(group: Array) -> Array:
        order, group = jnp.arange(_OUTCOMES, dtype=jnp.int32), jnp.where(valid, group, entries)
        last = put(jnp.zeros(entries, jnp.int32), group, order, "max")
        return jnp.where(valid, at(last, group), _OUTCOMES)

    # The prior is flattened, so that a rare outcome is not expected to be rare under every value.
    row, prior = by_last(at(row, own)), jnp.log1p(count) + 1e-9
    prior = CONCENTRATION * prior / (at(summed_by(prior, row, _OUTCOMES), row) + 1e-9)
    evidence = _evidence(count, summed_by(count, row, _OUTCOMES), prior)
    plain = jnp.stack([evidence, count * jnp.log(prior / CONCENTRATION)], 1)
    surprise = jnp.log((total + 1e-9) / (count + 1e-9))
    stake = summed_by(count * surprise * at(follows_action(sizes, cells), context), row, _OUTCOMES)
    place, surprise = jnp.append(place, _OUTCOMES + 1), jnp.append(surprise, 0)

    def shocked(start: Array, shocks: Array) -> Array:
        own = at(surprise, at(place, _chunk_entries(search, of, start)))
        return with_rows(shocks, start, (own**4).sum((1, 2)) + 1)

    shocks = in_chunks(search.covered, sizes.chunk, shocked, jnp.zeros(sizes.episodes))
    # Memory is scarce, so it is not spent on a slight drift in what is seen.
    slight = search.rules.effect * count * surprise[:-1] * (at(cells.channel, context) == SEEN)
    plain = summed_by(plain + slight[:, None], row, _OUTCOMES).max(1)
    return _Residue(
        size, place, context, row, by_last(context), prior, plain,
        surprise, stake / (stake.sum() + 1),
        jnp.cumsum(shocks * (np.arange(sizes.episodes) < search.covered)),
    )  # fmt: skip


def _odds_of_edges(search: Search) -> Array:
    """A running sum of how likely each distinct step is as an event: most if chance decided it."""
    row = search.edges // search.sizes.outcomes
    visible = (search.edges < UNUSED) & (search.edges >= edge_key(search.sizes, SEEN, 1, 0, 0, 0))
    telling = (jnp.diff(row, prepend=-1) == 0) | (jnp.diff(row, append=-1) == 0)
    return jnp.cumsum(visible * jnp.where(telling, 4.0, 1.0))


def _candidates(
    search: Search, residue: _Residue, of: Array, odds: Array, best: _Best, seed: Array
) -> tuple[Register, Array, Array]:
    """New registers and changes of the best, with events mostly from before a surprise; which of
    them are new; and which are cues."""
    sizes, _, steps, world = search[:4]
    each, by_rule = uniform(seed, 2, 4, _CANDIDATES, 1), uniform(seed, 8, 3, _CANDIDATES, RULES)
    episode = jnp.searchsorted(residue.shocks, uniform(seed, 9, _CANDIDATES) * residue.shocks[-1])
    entries = _entries(search, at(of, episode), at(search.path, episode))
    length = at(steps.lengths, episode)[:, None]
    shock = at(residue.surprise, at(residue.place, entries)).max(-1) ** 3
    shock += 0.01 * (np.arange(sizes.length)[None] < length)
    last = (shock / -jnp.log(uniform(seed, 3, *shock.shape))).argmax(1, keepdims=True)
    last = jnp.where(each[0] < 0.8, last, length)
    # One event from each of as many stretches as a sequence has events, or from any time.
    shapes = sharp.drawn_shapes(seed, _CANDIDATES, world.horizon + 1)
    events = jnp.clip(shapes[1] - 1, 1, RULES)[:, None]
    shares = jnp.minimum(np.arange(RULES)[None] + by_rule[0], events) / events
    times = (jnp.where(each[1] < 0.6, shares, by_rule[1]) * last).astype(jnp.int32)
    words = at(steps.words, episode[:, None], times)

    edge = jnp.searchsorted(odds, by_rule[2] * odds[-1])
    row, seen = jnp.divmod(at(search.edges, edge), sizes.outcomes)
    left, action = jnp.divmod(row % (sizes.symbols * (sizes.actions + 1)), sizes.actions + 1)
    distinct = sharp.words_of(at(world.codes, left), action, at(world.codes, seen), 0, np.True_)
    words = jnp.where((each[2] < 0.5 / events)[..., None], distinct, words)
    share = jnp.where(best.merit > -4, 0.3, 0.8)
    fresh = (each[3, :, 0] < share) | (size_of(best.register) == 1)
    drawn = sharp.drawn(best.register, fresh, shapes, words, world.fields, world.masks, seed)

    # A cue is one of the symbols that a row has shown by chance.
    first = jnp.maximum(edge[:, :1] - RULES // 2, 0)
    other, shown = jnp.divmod(at(search.edges, first + jnp.arange(RULES)[None]), sizes.outcomes)
    wanted = (other == row[:, :1]) & ((shown != left[:, :1]) | (action[:, :1] == sizes.actions))
    cue = uniform(seed, 11, _CANDIDATES) < search.rules.cues * jnp.where(search.near, 1, 0.25)
    cue &= wanted.sum(1) > 1
    cues = sharp.cues(at(world.codes, shown), wanted)
    return jnp.where(cue[:, None, None], cues, drawn), fresh | cue, cue


def _scored(
    search: Search, residue: _Residue, of: Array, candidates: Register, product: Any, cells: Any
) -> tuple[Array, Array, Array]:
    """Each candidate's log odds of mattering to each context, its merit, and its claim to a trial.

    A positive merit is the evidence that it adds. `product` is the earlier registers' values.
    """
    sizes, rules, steps, world = search[:4]
    width = size_of(candidates) * ~sharp.inert(candidates)
    width = jnp.where(product * width <= _most_values(search), width, 0)
    ends = jnp.cumsum(width)
    fits = (ends <= _VALUES) & (width > 1)
    offset = jnp.where(fits, ends - width, _VALUES * (_OUTCOMES + 2))

    def tally(start: Array, counts: Array) -> Array:
        words = rows(steps.words, start, sizes.chunk)
        values = before(remembered(candidates, words)) + offset[None, None]
        outcome = at(residue.place, _chunk_entries(search, of, start))
        return put(counts, outcome[..., None] * _VALUES + values[:, :, None], 1.0)

    counts = in_chunks(search.covered, sizes.chunk, tally, jnp.zeros((_OUTCOMES + 1) * _VALUES))
    counts = counts.reshape(-1, _VALUES)
    met, counts, value = counts.sum(0), counts[:-1], np.arange(_VALUES)[:, None]
    owner = ((value >= offset[None]) & (value < ends[None])).astype(jnp.float32)

    def add_rows(start: Array, totals: Array) -> Array:
        return put(totals, *rows((residue.row, counts), start, _BLOCK))

    def add_terms(start: Array, sums: tuple) -> tuple:
        own = counts, totals, residue.prior, residue.plain, residue.group, residue.stake
        count, total, prior, plain, group, stake = rows(own, start, _BLOCK)
        terms = _evidence(count, total, prior[:, None]) @ owner - plain[:, None]
        return put(sums[0], group, terms), sums[1] + stake @ (1 / (1 + total / 3))

    totals = in_chunks(residue.size, _BLOCK, add_rows, 0 * counts)
    sums = jnp.full((_OUTCOMES, _CANDIDATES), rules.matters), 0 * met
    odds, untested = in_chunks(residue.size, _BLOCK, add_terms, sums)

    symbols = world.allowed.any(1).sum()
    cost = sharp.description_length(candidates, symbols, world.allowed.any(0).sum())
    cost += rules.size_cost * jnp.sqrt(symbols * product) * (jnp.sqrt(width) - 1)
    # One that is kept leaves room for a flag on trial.
    gain = (
        jnp.where(2 * product * width <= _most_values(search), jnp.maximum(odds, 0).sum(0), 0)
        - cost
    )
    # Short of a place, the search climbs the support, to which every context adds.
    support = (jnp.logaddexp(0, odds) - jnp.logaddexp(0, rules.matters)).sum(0)
    merit = jnp.where(gain > 0, gain, jnp.clip(support - cost, gain, 0))

    untested = (met > 0) * (untested + 0.5 / (1 + met / cells))
    untested, varied = jnp.stack([untested, met > 0]) @ owner
    claim = rules.novelty * untested * 4 / jnp.maximum(width, 2) ** 2 - 3 * (varied < 2)
    claim += jnp.clip(support, -1, 2)
    return odds, jnp.where(fits, merit, -jnp.inf), jnp.where(fits, claim, -jnp.inf)
