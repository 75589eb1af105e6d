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


class Pace(NamedTuple):
    """How near-greedy play has borne out its plans.

    Attributes:
        promise, tested: The last such policy's value, and its episodes.
        shortfall: By how much such episodes have lately fallen short.
        haste: The impatience that plans have been given for falling short.
    """

    promise: Any
    tested: Any
    shortfall: Any
    haste: Any


class Record(NamedTuple):
    """The trials that pay: those whose plain plan promises more than the plan without them.

    Attributes:
        standing: The value of that plan.
        pays: Whether the trial that is to be repeated is one.
        first, count: The episodes of its last round.
        streak: Its episodes that bore its promise out, less three for each that did not.
        proven: The register that has had the longest streak.
    """

    standing: Any
    pays: Any
    first: Any
    count: Any
    streak: Any
    proven: Proven


class Schedule(NamedTuple):
    """What earlier rounds have shown.

    Attributes:
        credit: The scaled return that trials may still give up, after `played` episodes.
        poor: Whether it did not cover the last trial.
        large: Whether the last graph had many beliefs, which makes a round costly.
        hopes: What near and far trials usually hope for.
        again, far: The last trial's register, if it is to be tried again, and its kind.
    """

    played: Any
    credit: Any
    poor: Any
    large: Any
    hopes: Float[Any, " 2"]
    again: Register
    far: Any
    pace: Pace
    record: Record


class Round(NamedTuple):
    """The round to be scheduled.

    Attributes:
        trial, far, register: Whether it is a trial, whether a far one, and of what.
        hoping: Whether the learner is optimistic.
        flat: Whether every step so far has paid the same.
        returns: The scaled returns, of which the first `count` are real.
        most: The most episodes that it may have.
    """

    trial: Any
    far: Any
    register: Register
    hoping: Any
    flat: Any
    returns: Float[Array, " E"]
    count: Any
    most: Any


def first_schedule() -> Schedule:
    """Before any episode."""
    count, zero, no = np.int32(0), np.float32(0), np.False_
    pace = Pace(zero, count, zero, zero)
    record = Record(zero, no, count, count, zero, Proven(EMPTY, zero))
    return Schedule(count, zero, no, no, np.zeros(2, np.float32), EMPTY, no, pace, record)


def drawn_kind(rules: Rules, old: Schedule, flat: Array, seed: Array) -> tuple[Array, Array]:
    """Whether a round is a trial, and whether it is a far one.

    While all pay is `flat`, trials cost nothing, and only what was never shown can do better.
    """
    faint = old.hopes[0] < _FAINT
    far = flat | (uniform(seed, 9) < jnp.where(faint, jnp.sqrt(rules.far), rules.far))
    far = jnp.where(size_of(old.again) > 1, old.far, far)
    # A near trial loses little, so it needs little credit.
    seldom = old.poor & (far | faint | old.large)
    free = old.record.pays | (flat & (old.hopes[1] > _HOPEFUL))
    often = jnp.where(free, rules.trials**0.25, rules.trials * jnp.where(seldom, 0.3, 1))
    trial = uniform(seed, 1) < often
    return trial, jnp.where(trial, far, flat | (uniform(seed, 10) < rules.far))


def credited(rules: Rules, old: Schedule, played: Array, soft: Array) -> Schedule:
    """With the credit for new episodes. Soft states earn a quarter, as they find most memory."""
    earned = 2 * rules.credit * (jnp.sqrt(played) - jnp.sqrt(old.played)) / (1 + 3 * soft)
    return old._replace(played=played, credit=old.credit + earned)


def scheduled(
    rules: Rules, old: Schedule, plans: Plans, now: Round, seed: Array
) -> tuple[Int[Array, " 2"], Array, Schedule]:
    """The episodes of the optimistic and of the near-greedy policy, and the uniform actions that
    each of the first should have."""
    tries, far, greedy = now.trial, now.far, plans.greedy
    notable = rules.doubt * now.returns.std(where=_among(now, now.count - 100, 100)) + 1e-3
    pace, size = _paced(rules, old, now, notable)
    record, gain, borne_out = _judged(rules, old.record, now, greedy.promised, notable)
    hope = jnp.clip(plans.optimistic.value - greedy.value + gain, 0, 1)
    loss = jnp.maximum(greedy.earned - gain - plans.optimistic.earned, 1e-9)

    # Optimism gets the episodes that would refute it, or that its hope is worth, if fewer.
    bold = jnp.ceil(jnp.minimum(hope / loss, 2 / (hope + 1e-3) ** 2))
    # A hope can outlast them, if the model takes different states for one.
    least = jnp.floor(rules.persistence * hope * size / jnp.sqrt(now.count + 100))
    bold = now.hoping * jnp.clip(jnp.maximum(bold, least), 1, size)
    usual = old.hopes[far * 1]
    worthy = hope >= jnp.maximum(rules.skip * usual, _FAINT)
    # Any round would seek the rows that were never tried, so a trial does not pay for that.
    cost = loss * jnp.maximum(1 - plans.optimistic.blind, 1e-3)
    # A far trial leaves half of the credit to the near ones.
    covered = jnp.floor(old.credit / (1 + far) / cost)
    bold = jnp.where(tries, worthy * jnp.minimum(bold, covered), bold)
    # A trial that pays is played, and seldom dropped while its episodes bear it out.
    pays = record.pays
    counts = jnp.stack([bold, (~tries | pays) * (size - bold)]).astype(jnp.int32)
    keen = jnp.where(borne_out, rules.again**0.125, 0.5)
    again = uniform(seed, 8) < jnp.where(pays, keen, rules.again * (hope >= usual))
    again &= counts.any()

    record = record._replace(pays=pays & again, first=now.count, count=counts.sum(dtype=jnp.int32))
    tried = old._replace(
        credit=jnp.maximum(old.credit - bold * cost, 0),
        poor=old.credit < cost * size,
        hopes=old.hopes.at[far * 1].add(0.2 * (hope - usual)),
        again=jnp.where(again, now.register, EMPTY),
        far=far,
        record=record,
    )
    plain = old._replace(record=old.record._replace(standing=record.standing))
    pace = pace._replace(promise=greedy.promised, tested=counts[1] * ~tries)
    stray = rules.stray * jnp.clip((least - 2) / jnp.maximum(bold, 1), 0, 1)
    return counts, stray, choose(tries, tried, plain)._replace(pace=pace)


def _among(now: Round, first: Any, count: Any) -> Array:
    """Which returns are those of so many episodes."""
    index = np.arange(len(now.returns), dtype=np.int32)
    return (index >= first) & (index < first + count)


def _paced(rules: Rules, old: Schedule, now: Round, notable: Array) -> tuple[Pace, Array]:
    """The pace with the last round's returns, and the round's size."""
    pace = old.pace
    missed = pace.promise - now.returns.mean(
        where=_among(now, now.count - pace.tested, pace.tested)
    )
    shortfall = jnp.where(pace.tested > 0, 0.7 * pace.shortfall + 0.3 * missed, pace.shortfall)
    doubts = shortfall > notable
    haste = jnp.minimum(0.97 * pace.haste + rules.haste * doubts, _MOST_HASTE)
    haste = jnp.where(pace.tested >= _TESTED, haste, pace.haste)
    # While trials are cheap and hopeful, episodes are kept for them.
    short = now.trial | (~old.poor & (old.hopes.max() > _HOPEFUL))
    share = jnp.where(short, _SHORT, jnp.where(old.large, 1, _ORDINARY))
    share = jnp.where(doubts, _SHORT * (1 + old.large), share)
    # Until something pays, the number of registers tried is all that counts.
    most = jnp.where(now.flat, jnp.minimum(now.most, jnp.sqrt(now.count) / 2), now.most)
    size = jnp.maximum(jnp.floor(jnp.where(now.hoping, most * share, now.most) + 1e-4), 1)
    return pace._replace(shortfall=shortfall, haste=haste), size


def _judged(
    rules: Rules, old: Record, now: Round, value: Array, notable: Array
) -> tuple[Record, Array, Array]:
    """The record with a plan of this value, what a trial gains by it, and whether the trial's last
    episodes bore that out."""
    # The plan without a trial that pays learns from its episodes too, which is allowed for.
    own = jnp.clip(old.standing, value - 0.9 * notable * old.pays, value)
    standing = jnp.where(now.trial, old.standing, own)
    gain = now.trial * jnp.maximum(value - standing, 0)
    pays, count = gain > jnp.maximum(notable, _HOPEFUL), old.pays * old.count
    good = (now.returns >= standing + gain / 2).sum(where=_among(now, old.first, count))
    streak = old.pays * pays * jnp.clip(old.streak + 4 * good - 3 * count, 0, rules.proof)
    proven = choose(streak > old.proven.nats, Proven(now.register, streak), old.proven)
    record = old._replace(standing=standing, pays=pays, streak=streak, proven=proven)
    return record, gain, 2 * good >= count
