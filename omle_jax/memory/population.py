"""Refit the kept models, let new starts challenge them, and give the one of highest evidence.

Three members of the family are kept: registers alone, soft states alone, and both. The first is
the case of one soft state, which needs no inference.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from omle_jax.base.arrays import AnyArray, choose, take
from omle_jax.memory import states as soft_memory
from omle_jax.memory.arrays import (
    TINY,
    hashed,
    in_chunks,
    places,
    put,
    rows,
    summed_by,
    uniform,
)
from omle_jax.memory.contexts import Cells, root_cells, roots
from omle_jax.memory.registers import EMPTY, Proven, Register, size_of
from omle_jax.memory.rules import Rules
from omle_jax.memory.search import Search, searched
from omle_jax.memory.sizes import REGISTERS, Sizes
from omle_jax.memory.starts import varied
from omle_jax.memory.steps import REWARD, UNUSED, Steps, World
from omle_jax.memory.tables import Matrix, complete_likelihood, layout_of, scored, totals

_GROWN = 1.3  # all members are refitted when the episodes have grown so much
_HANDICAP = 2.0  # nats, for soft states and again for registers beside them
_SETBACK = 10.0  # nats that a revision of the registers may lose
# Effort: the steps that a search for a register and the exact iterations of a fit may read, and
# those beyond which half as many variations are tried.
_SEARCHED, _FITTED, _MUCH = 80_000, 40_000, 10_000
_ROUGH, _MOST_TRIES = 10, 12  # a variation's iterations on samples; tries of a fit
SHARP, SOFT, BOTH = range(3)
# A round's jobs, in order. There are several new starts.
_SHARP, _OTHER_SIGHT, _SOFT, _NEW_START, _BOTH = 0, 1, 2, 3, 7


class Member(NamedTuple):
    """What is kept of a model.

    Attributes:
        sees: Which channels depend on the last symbol.
        gain: The part of the evidence that the registers add.
    """

    sees: Int[AnyArray, " 2"]
    registers: Register
    spare: Register
    evidence: Any
    gain: Any


class Population(NamedTuple):
    """The three members, stacked.

    Attributes:
        path: The soft states of the first `covered` episodes.
        refitted: The episodes that there were when all the members were last refitted.
    """

    members: Member
    path: Int[AnyArray, "E L"]
    covered: Any
    refitted: Any
    leader: Any


class Fit(NamedTuple):
    """Tables, with their log evidence and the episodes' log-likelihood.

    Without soft states they are one column, which is stored row by row in a `Matrix`.
    """

    probs: Matrix
    counts: Matrix
    evidence: Any
    likelihood: Any


class Model(NamedTuple):
    """A fitted model. `of` has each step's cells, and `trial` is as in `Found`."""

    soft: Any
    sees: Array
    registers: Register
    trial: Array
    cells: Cells
    of: Int[Array, "E L 2"]
    fit: Fit
    path: Int[Array, "E L"]
    beliefs: soft_memory.Beliefs


class Effort(NamedTuple):
    """What a refit is to do.

    Attributes:
        thorough: Whether to search longer.
        settled: Whether to keep to the model that has been played, unless much is new since.
        trial, near, again: Whether a register goes on trial, whether on a near one, and which
            register, unless it is empty.
    """

    thorough: Any
    settled: Any
    trial: Any
    near: Any
    again: Register
    proven: Proven


def first_population(sizes: Sizes) -> Population:
    """Before any episode."""
    members = Member(
        np.array([[1, 1], [0, 0], [0, 0]], np.int32), np.tile(EMPTY, (3, REGISTERS, 1, 1)),
        np.tile(EMPTY, (3, 1, 1)), np.full(3, -np.inf, np.float32), np.zeros(3, np.float32),
    )  # fmt: skip
    zero = np.int32(0)
    return Population(members, np.zeros((sizes.episodes, sizes.length), np.int16), zero, zero, zero)


def refit(
    sizes: Sizes,
    rules: Rules,
    steps: Steps,
    world: World,
    edges: Array,
    old: Population,
    effort: Effort,
    seed: Array,
) -> tuple[Population, Model]:
    """Refit the leader, and the others too if the episodes have grown by enough since."""
    amount, plain, hidden = steps.lengths.sum(), ~effort.trial, old.leader != SHARP
    outgrown = roots(sizes, edges, old.members.sees[SOFT]).sum() > sizes.soft_cells
    grown = steps.episodes >= jnp.where(effort.settled, _GROWN**2, _GROWN) * old.refitted
    due = (grown | effort.thorough) & plain
    keeps = effort.settled & ~due
    sometimes = plain & ~effort.settled & (hashed(seed, 9) % 4 == 0)
    starts = jnp.where(due, rules.starts + 2 * effort.thorough, hidden & sometimes)
    wanted = [due | ~hidden | outgrown, due | (~hidden & sometimes), due | (hidden & plain)]
    wanted += [starts > done for done in range(_BOTH - _NEW_START)]
    first = old.members.registers[BOTH, 0]
    promising = (sometimes | (first == effort.proven.register).all()) & (size_of(first) > 1)
    wanted += [due | (old.leader == BOTH) | (hidden & (effort.trial | promising))]

    def job(carry: tuple) -> tuple:
        done, undone, now, best = carry
        index = order[done]
        soft, salt = index >= _SOFT, hashed(seed, index + 100)
        noise, kind = uniform(salt, 0, 3), soft.astype(jnp.int32) + (index == _BOTH)
        member = take(now.members, kind)
        # A new start has more states than it needs, which gets the gradient past poor optima.
        fresh = (kind == SOFT) & ((now.covered == 0) | (index >= _NEW_START))
        size = 2 * jnp.minimum(0.9 * sizes.states, amount / 8) ** jnp.sqrt(noise[0])
        visible = (noise[1] < 0.15) & (2 * (edges < UNUSED).sum() < sizes.soft_cells)
        size = jnp.where(visible, 2 + 3 * noise[0], jnp.clip(size, 2, sizes.states))
        sees = now.members.sees[soft * 1] ^ (index == _OTHER_SIGHT) * np.array([1, 0], np.int32)
        sees, path = jnp.where(fresh, visible, sees), now.path * ~fresh
        covered = jnp.where(soft & ~fresh, now.covered, steps.episodes)

        batches = jnp.clip(_SEARCHED / amount, 2, 5) * (1 + effort.thorough)
        batches = jnp.where(kind == SOFT, 0, jnp.where(soft & plain, 2, batches.astype(jnp.int32)))
        trial = ~plain, effort.near, effort.again, effort.proven
        hints = jnp.where(soft & plain, now.members.registers[SHARP], EMPTY[None])
        search = Search(
            sizes, rules, steps, world, edges, soft, path, covered, batches, *trial,
            keeps | undone, hints,
        )  # fmt: skip
        cells, of = root_cells(sizes, edges, steps, sees)
        cells, of, found = searched(search, cells, of, member.registers, member.spare, salt)
        handicap, stays = kind * _HANDICAP - found.gain, keeps & (kind == old.leader)

        def with_states() -> tuple:
            variations = jnp.where(fresh | due, rules.variations, ~effort.settled)
            variations = variations.astype(jnp.int32)
            halved = (variations + (noise[2] < 0.5)) // 2
            tries = 1 + jnp.where(amount > _MUCH, halved, variations)
            tries = jnp.where(kind == SOFT, tries, (size_of(found.registers[0]) > 1) | ~plain)
            start = fresh, size.astype(jnp.int32), tries * (cells.used <= sizes.soft_cells), due
            fit = _fitted(search, cells, of, start, effort.thorough, salt)
            rival = jnp.where(kind == SOFT, member.evidence, best.fit.evidence)
            read = steps.episodes * ((index == _SOFT) | stays | (fit.evidence - handicap > rival))
            return fit, *soft_memory.sampled_path(
                sizes, fit.probs, found.registers, steps, of, read, salt
            )

        def without() -> tuple:
            fit, paid = _counted(search, cells, of)
            return fit, 0 * path, best.beliefs._replace(paid=paid)

        fit, path, beliefs = jax.lax.cond(soft, with_states, without)
        fit = fit._replace(evidence=fit.evidence - handicap)
        on_trial = (np.arange(REGISTERS) == found.trial)[:, None, None]
        registers = jnp.where(on_trial, EMPTY[None], found.registers)
        # Registers are revised one by one, so a change can cost the later ones more than it gains.
        # The job is then done again without it.
        revised = ((index == _SHARP) | (index == _BOTH)) & (registers != member.registers).any()
        undo = revised & ~undone & (found.gain < 0.99 * member.gain - _SETBACK)
        wins = (index == _SHARP) | (index == _SOFT) | (index == _BOTH)
        wins = (wins | (fit.evidence > member.evidence)) & ~undo
        new = Member(sees, registers, found.spare, fit.evidence, found.gain)
        member = choose(wins, new, member)
        # No gain on the observations makes up for rewards that the registers alone predict better.
        worse = beliefs.paid < 1.2 * best.beliefs.paid - rules.veto
        # Nor does a smaller Occam penalty alone, since trials among sharp states explore best.
        counts = best.fit.counts.ravel()[: sizes.cells]
        free = (counts > 0).sum() - (summed_by(counts, best.cells.context, sizes.cells) > 0).sum()
        worse |= fit.likelihood < best.fit.likelihood - free / 2 + rules.explains
        worse &= soft & ~best.soft
        better = (fit.evidence > best.fit.evidence) & ~worse
        better |= stays & (fit.evidence > -jnp.inf)
        leads = wins & (better | (best.fit.evidence == -jnp.inf))
        now = Population(
            jax.tree.map(lambda all_, own: all_.at[kind].set(own), now.members, member),
            *choose(wins & (kind == SOFT), (path, steps.episodes), (now.path, now.covered)),
            now.refitted,
            jnp.where(leads & plain, kind, now.leader),
        )
        model = Model(soft, sees, found.registers, found.trial, cells, of, fit, path, beliefs)
        return done + ~undo, undo, now, choose(leads, model, best)

    order, jobs = places(jnp.stack(wanted), len(wanted))
    order = put(jnp.zeros(len(wanted), jnp.int32), order, jnp.arange(len(wanted)), "set")
    now = old._replace(refitted=jnp.where(due, steps.episodes, old.refitted))
    start = jnp.int32(0), np.False_, now, blank_model(sizes)
    return jax.lax.while_loop(lambda carry: carry[0] < jobs, job, start)[2:]


def _fitted(search: Search, cells: Cells, of: Array, start: tuple, thorough: Any, seed: Any) -> Fit:
    """The best of some tries: from the search's path or a new start, and then variations of it."""
    (sizes, rules, steps), (fresh, size, tries, due) = search[:3], start
    layout = layout_of(sizes, cells, sizes.soft_cells, sizes.states)
    codes = soft_memory.coded(sizes, steps, of)
    exact = jnp.clip(_FITTED / steps.lengths.sum(), 2, 8).astype(jnp.int32) * (1 + thorough)

    def attempt(carry: tuple) -> tuple:
        done, end, kept = carry
        salt = hashed(seed, done)
        near = varied(sizes, cells, layout, kept.counts, done == 0, size, salt)
        rough = (jnp.where(done > 0, 1, 3 * fresh) * _ROUGH).astype(jnp.int32)
        counts = jnp.where((done == 0) & ~fresh, kept.counts, near)
        counts, entropy = soft_memory.fitted(
            sizes, rules, layout, counts, codes, steps, (rough, exact), salt
        )
        # Cheeseman and Stutz's evidence.
        probs, evidence = scored(sizes, layout, counts)
        complete = complete_likelihood(layout, counts)
        evidence = complete + rules.occam * (evidence - complete)
        evidence += rules.spare * jnp.log(jnp.maximum(states_in_use(sizes, counts), 1) / 2)
        fit = Fit(probs, counts, entropy + evidence, entropy + complete)
        # While variations pay, more are tried.
        pays = (done > 0) & (fit.evidence > kept.evidence + 10) & (end < _MOST_TRIES) & due
        return done + 1, end + pays, choose((done == 0) | (fit.evidence > kept.evidence), fit, kept)

    counts = soft_memory.path_counts(sizes, steps, of, search.path, search.covered)
    first = jnp.int32(0), tries, Fit(counts, counts, -jnp.inf, 0.0)
    return jax.lax.while_loop(lambda carry: carry[0] < carry[1], attempt, first)[2]


def _counted(search: Search, cells: Cells, of: Array) -> tuple[Fit, Array]:
    """The exact fit without soft states, and how well it predicts each reward from the others."""
    sizes, _, steps = search[:3]
    layout, shape = layout_of(sizes, cells, sizes.cells, 1), _matrix_shape(sizes)

    def tally(start: Array, counts: Array) -> Array:
        return put(counts, rows(of, start, sizes.chunk), 1.0)

    def stored(column: Array) -> Matrix:
        return jnp.pad(column[: sizes.cells, 0], (0, shape[0] * shape[1] - sizes.cells)).reshape(
            shape
        )

    counts = in_chunks(steps.episodes, sizes.chunk, tally, jnp.zeros(sizes.cells))
    counts = jnp.pad(counts, (0, sizes.actions + 1))[:, None]
    probs, evidence = scored(sizes, layout, counts)
    left_out = jnp.log((counts - 0.75).clip(TINY) / (totals(layout, counts) - 0.5).clip(TINY))
    fit = Fit(stored(probs), stored(counts), evidence, complete_likelihood(layout, counts))
    return fit, (counts * left_out * (layout.channel == REWARD)[:, None]).sum()


def states_in_use(sizes: Sizes, counts: Matrix) -> Array:
    """The soft states that emit more than once."""
    return (counts[: sizes.soft_cells].sum(0) > 1).sum()


def _matrix_shape(sizes: Sizes) -> tuple[int, int]:
    return sizes.soft_cells + (sizes.actions + 1) * sizes.states, sizes.states


def blank_model(sizes: Sizes) -> Model:
    """A model's shapes, with no evidence."""

    def zeros(*shape: int) -> Any:
        return jnp.zeros(shape, jnp.int32)

    by_cell: Any = [zeros(sizes.cells)] * 6
    cells = Cells._make([*by_cell, zeros(REGISTERS, sizes.cells), zeros()])
    matrix, by_step = jnp.zeros(_matrix_shape(sizes)), (sizes.episodes, sizes.length)
    return Model(
        np.False_, zeros(2), zeros(REGISTERS, *EMPTY.shape), zeros(), cells, zeros(*by_step, 2),
        Fit(matrix, matrix, -jnp.inf, 0.0), jnp.zeros(by_step, jnp.int16),
        soft_memory.no_beliefs(sizes),
    )  # fmt: skip
