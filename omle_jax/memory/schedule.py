"""Which rounds are trials of a register, and how many episodes each policy of a round gets.

A model with one more register fits at least as well, so the confidence set holds it too, and its
rows are untried again. There is always another register to hope in, so trials draw on a credit that
grows as the square root of the episodes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import choose
from omle_jax.memory.arrays import uniform
from omle_jax.memory.optimism import Plans
from omle_jax.memory.registers import EMPTY, Proven, Register, size_of
from omle_jax.memory.rules import Rules

# A round's size as a share of the largest: a trial's or a doubtful round's, and an ordinary one's.
_SHORT, _ORDINARY = 0.2, 0.6
_TESTED, _MOST_HASTE = 5, 1.5  # the episodes that can show a promise false, and the limit of haste
_FAINT, _HOPEFUL = 0.02, 0.05  # a hope that is not worth an episode, and one worth short rounds


class Schedule(NamedTuple):
    """What earlier rounds have shown.

    Attributes:
        credit: The scaled return that trials may still give up, after `played` episodes.
        poor: Whether it did not cover the last trial.
        large: Whether the last graph had many beliefs, which makes a round costly.
        hopes: What near and far trials usually hope for.
        again, far: The last trial's register, if it is to be tried again, and its kind.
        promise, tested: The last near-greedy policy's value, and its episodes.
        shortfall: By how much such episodes have lately fallen short.
        standing: The best plan's value in the last round without a trial.
        haste: The impatience that plans have been given for falling short.
        pays: Whether the trial that is to be repeated promises more than `standing`.
        streak: Its episodes that bore that out, less three for each that did not.
        proven: The register that has had the longest streak.
    """

    played: Any
    credit: Any
    poor: Any
    large: Any
    hopes: Float[Any, " 2"]
    again: Register
    far: Any
    promise: Any
    tested: Any
    shortfall: Any
    standing: Any
    haste: Any
    pays: Any
    streak: Any
    proven: Proven


def first_schedule() -> Schedule:
    """Before any episode."""
    count, zero, no = np.int32(0), np.float32(0), np.False_
    return Schedule._make([zero] * len(Schedule._fields))._replace(
        played=count, poor=no, large=no, hopes=np.zeros(2, np.float32), again=EMPTY, far=no,
        tested=count, pays=no, proven=Proven(EMPTY, zero),
    )  # fmt: skip


def drawn_kind(rules: Rules, old: Schedule, flat: Array, seed: Array) -> tuple[Array, Array]:
    """Whether a round is a trial, and whether it is a far one.

    While all pay is `flat`, trials cost nothing, and only what was never shown can do better.
    """
    free = old.pays | (flat & (old.hopes[1] > _HOPEFUL))
    often = jnp.where(free, rules.trials**0.25, rules.trials * jnp.where(old.poor, 0.3, 1))
    trial = uniform(seed, 1) < often
    share = jnp.where(trial & (old.hopes[0] < _FAINT), jnp.sqrt(rules.far), rules.far)
    far = flat | (uniform(seed, 9) < share)
    return trial, jnp.where(trial & (size_of(old.again) > 1), old.far, far)


def credited(rules: Rules, old: Schedule, played: Array, soft: Array) -> Schedule:
    """With the credit for new episodes. Soft states earn a quarter, as they find most memory."""
    earned = 2 * rules.credit * (jnp.sqrt(played) - jnp.sqrt(old.played)) / (1 + 3 * soft)
    return old._replace(played=played, credit=old.credit + earned)


def scheduled(
    rules: Rules,
    old: Schedule,
    plans: Plans,
    trial: tuple[Array, Array, Register],
    returns: Float[Array, " E"],
    count: Array,
    most: Array,
    hoping: Array,
    seed: Array,
) -> tuple[Int[Array, " 2"], Array, Schedule]:
    """The episodes of the optimistic and of the near-greedy policy, at `most` together,
    and the uniform actions that each of the first should have.

    `trial` says whether this is one, whether a far one, and of what. `returns` are scaled, and the
    first `count` are real.
    """
    (tries, far, register), age = trial, count - np.arange(len(returns), dtype=np.int32)
    missed = old.promise - returns.mean(where=(age > 0) & (age <= old.tested))
    shortfall = jnp.where(old.tested > 0, 0.7 * old.shortfall + 0.3 * missed, old.shortfall)
    notable = rules.doubt * returns.std(where=(age > 0) & (age <= 100)) + 1e-3
    doubts = shortfall > notable
    haste = jnp.minimum(0.97 * old.haste + rules.haste * doubts, _MOST_HASTE)
    # While trials are cheap and hopeful, episodes are kept for them.
    short = tries | (~old.poor & (old.hopes.max() > _HOPEFUL))
    share = jnp.where(short, _SHORT, jnp.where(old.large, 1, _ORDINARY))
    share = jnp.where(hoping, jnp.where(doubts, _SHORT * (1 + old.large), share), 1)
    size = jnp.maximum(jnp.floor(most * share + 1e-4), 1)

    # A trial is measured against the plan that would be played without it.
    standing = jnp.where(tries, old.standing, plans.greedy.earned)
    gain = jnp.maximum(plans.greedy.earned - standing, 0)
    hope = jnp.clip(plans.optimistic.value - plans.greedy.value + gain, 0, 1)
    loss = jnp.maximum(plans.greedy.earned - gain - plans.optimistic.earned, 1e-9)

    # Optimism gets the episodes that would refute it, or that its hope is worth, if fewer.
    bold = jnp.ceil(jnp.minimum(hope / loss, 2 / (hope + 1e-3) ** 2))
    # A hope can outlast them, if the model takes different states for one.
    least = jnp.floor(rules.persistence * hope * size / jnp.sqrt(count + 100))
    bold = hoping * jnp.clip(jnp.maximum(bold, least), 1, size)
    usual = old.hopes[far * 1]
    worthy = hope >= jnp.maximum(rules.skip * usual, _FAINT)
    # Any round would seek the rows that were never tried, so a trial does not pay for that.
    cost = loss * jnp.maximum(1 - plans.optimistic.blind, 1e-3)
    bold = jnp.where(tries, worthy * jnp.minimum(bold, jnp.floor(old.credit / cost)), bold)
    # A trial whose plain plan promises more is played, and seldom dropped while that holds.
    pays = tries & (gain > jnp.maximum(notable, _HOPEFUL))
    counts = jnp.stack([bold, (~tries | pays) * (size - bold)]).astype(jnp.int32)
    borne_out = returns.sum(where=age == 1) >= standing + gain / 2
    repeats = jnp.where(
        pays, jnp.where(borne_out, rules.again**0.125, 0.5), rules.again * (hope >= usual)
    )
    again = (uniform(seed, 8) < repeats) & counts.any()
    streak = old.pays * pays * jnp.clip(old.streak + 4 * borne_out - 3, 0, rules.proof)
    proven = choose(streak > old.proven.nats, Proven(register, streak), old.proven)
    stray = rules.stray * jnp.clip((least - 2) / jnp.maximum(bold, 1), 0, 1)
    new = old._replace(
        credit=jnp.maximum(old.credit - tries * bold * cost, 0),
        poor=jnp.where(tries, old.credit < cost * size, old.poor),
        hopes=old.hopes.at[far * 1].add(0.2 * tries * (hope - usual)),
        again=jnp.where(tries, jnp.where(again, register, EMPTY), old.again),
        far=jnp.where(tries, far, old.far),
        promise=plans.greedy.promised,
        tested=counts[1] * ~tries,
        shortfall=shortfall,
        standing=standing,
        streak=jnp.where(tries, streak, old.streak),
        proven=proven,
        pays=jnp.where(tries, pays & again, old.pays),
        haste=jnp.where(old.tested >= _TESTED, haste, old.haste),
    )
    return counts, stray, new
