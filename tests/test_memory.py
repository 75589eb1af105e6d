"""The parts of the memory family, against independent oracles."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaln

import omle_jax as om
from omle_jax.families.base import log_gamma
from omle_jax.learners.reward_bins import MOST_REWARDS, reward_bins
from omle_jax.memory import registers as sharp, schedule, states, symbols
from omle_jax.memory.arrays import log_rising, uniform
from omle_jax.memory.contexts import root_cells
from omle_jax.memory.folding import folded
from omle_jax.memory.optimism import Plan, Plans
from omle_jax.memory.rules import Rules
from omle_jax.memory.sizes import REWARDS, Sizes, sizes_for
from omle_jax.memory.steps import Log, first_vocabulary, read
from omle_jax.memory.tables import estimated, layout_of, split_tables

SIZES = Sizes(episodes=64, length=16, symbols=32, actions=4, states=8)
TASK = om.Task(observations=3, actions=2, horizon=3)
WORLD = symbols.world_of(TASK, SIZES, np.arange(3)[:, None], np.zeros(3))
FIRST = first_vocabulary(SIZES)


@jax.jit
def coded_log(log, old=FIRST, highest=-np.inf):
    return read(SIZES, log, WORLD._replace(highest=highest), old)


def log_of(seen, actions, rewards):
    def padded(values, first, kind=np.int32):
        room = SIZES.length - first - np.shape(values)[1]
        return np.pad(values, [(0, SIZES.episodes - len(values)), (first, room)]).astype(kind)

    lengths = (np.arange(SIZES.episodes) < len(seen)) * np.int32(len(seen[0]))
    columns = padded(seen, 0), padded(actions, 1), padded(rewards, 1, np.float32)
    return Log(*columns, lengths, np.zeros(SIZES.episodes, bool), np.int32(len(seen)))


def test_the_series_are_the_gamma_functions():
    x, counts = np.float32([0.01, 0.5, 3, 900])[:, None], np.float32([0, 1, 2, 7, 4000])
    np.testing.assert_allclose(log_gamma(x), gammaln(x), rtol=1e-5, atol=1e-4)
    expected = gammaln(np.float64(x) + counts) - gammaln(np.float64(x))
    np.testing.assert_allclose(log_rising(x, counts), expected, rtol=1e-5, atol=2e-3)


def test_hashed_numbers_are_uniform_and_independent():
    first, second = (np.asarray(uniform(np.uint32(1), salt, 20_000)) for salt in (0, 1))
    cells = np.histogram2d(first, second, 4, [(0, 1)] * 2)[0]
    assert first.min() > 0 and first.max() < 1 and np.abs(cells / 1250 - 1).max() < 0.12


def register(size, wraps, *rules, field=(0, 0, 0, 1)):
    result = sharp.EMPTY.copy()
    result[: len(rules)], result[-1, :6] = rules, (size, wraps, *field)
    return result


def test_registers_hold_what_their_rules_say():
    seen, actions = np.array([[0, 1, 1, 2, 1, 0, 2, 2]]), np.array([[3, 0, 0, 1, 0, 0, 0, 1]])
    words = sharp.words_of(np.roll(seen, 1), actions, seen, 0, False)
    always, acts = (0, 0, 0, 0, sharp.ANY), (sharp.ACTION, 0, 0, 0, sharp.ANY)
    stack = [
        register(2, 0, (0, sharp.CODE, 0, 2, sharp.ANY, 0, 1, 0)),
        register(3, 0, (0, sharp.CODE, 0, 2, 0, 0, 1, 0), (0, sharp.CODE, 0, 0, 1, 0, 2, 0)),
        register(3, 0, (*always, 0, 0, 0), (*acts, 1, 1, 0)),
        register(9, 1, (*always, 3, 0, 1), field=(1, 0, sharp.CODE, 3)),
    ]
    flag, order, streak, shifted = sharp.remembered(jnp.stack(stack), words)[0].T.tolist()
    assert flag == [0, 0, 0, 1, 1, 1, 1, 1] and order == [0, 0, 0, 1, 1, 2, 2, 2]
    assert streak == [0, 1, 2, 0, 1, 2, 2, 0]
    assert shifted == [3 * a + b for a, b in itertools.pairwise([0, *seen[0]])]


def test_a_cue_holds_the_last_of_its_symbols():
    seen = np.array([[0, 4, 1, 0, 2, 3, 4]])
    cue = sharp.cues(np.arange(6)[None], np.isin(np.arange(6), [2, 4])[None])
    held = sharp.remembered(cue, sharp.words_of(np.roll(seen, 1), 0, seen, 0, False))
    assert held.ravel().tolist() == [0, 2, 2, 2, 1, 1, 2] and sharp.size_of(cue) == 3


def test_a_register_that_cannot_leave_0_is_inert():
    sets, needs_1 = (register(3, 0, [0, 0, 0, 0, old, 0, 2, 0]) for old in (0, 1))
    assert sharp.inert(np.stack([sets, needs_1, sharp.EMPTY])).tolist() == [False, True, True]


@jax.jit
def scheduled(old, trial, promised, earned, hope=0.0, flat=False, count=100):
    """After episodes that each earned the same, with a hope that costs 1 an episode to test."""
    plan, returns = Plan(0, promised, promised, promised, 0, 0), jnp.full(1024, earned)
    plans = Plans(0, plan, 0, plan._replace(value=promised + hope, earned=promised - (hope > 0)), 0)
    flag = register(2, 0, sharp.EMPTY[0])
    now = schedule.Round(trial, False, flag, True, flat, returns, count, count / 2)
    counts, stray, new = schedule.scheduled(Rules(), old, plans, now, np.uint32(1))
    return counts, new, stray


def test_plans_grow_impatient_only_while_they_fall_short():
    def haste(old, earned, rounds):
        for _ in range(rounds):
            old = scheduled(old, False, 1.0, earned)[1]
        return old

    assert haste(schedule.first_schedule(), 1.0, 5).pace.haste == 0
    hasty = haste(schedule.first_schedule(), 0.5, 5)
    assert hasty.pace.haste > 0.5 > haste(hasty, 1.0, 80).pace.haste


def test_a_trial_is_played_without_credit_if_it_promises_more_than_the_standing_plan():
    old = scheduled(schedule.first_schedule(), False, 0.5, 0.5)[1]
    counts, after, _ = scheduled(old, True, 1.0, 1.0)
    assert counts.sum() == 10 and after.record.pays and sharp.size_of(after.again) == 2
    counts, after, _ = scheduled(old, True, 0.5, 0.5)
    assert counts.sum() == 0 and not after.record.pays


@pytest.mark.parametrize(("earned", "nats"), [(1.0, 10), (0.5, 0)])
def test_a_register_is_proven_by_its_own_episodes_though_a_plain_round_comes_between(earned, nats):
    old = scheduled(schedule.first_schedule(), False, 0.5, earned)[1]
    old = scheduled(old, True, 1.0, earned)[1]
    old = scheduled(old, False, 0.7, earned, count=110)[1]
    assert scheduled(old, True, 1.0, earned, count=130)[1].record.proven.nats == nats


def test_a_trial_stops_paying_once_the_plan_without_it_is_as_good():
    old = scheduled(schedule.first_schedule(), False, 0.5, 1.0)[1]
    old = scheduled(old, True, 1.0, 1.0)[1]
    old = scheduled(old, False, 1.0, 1.0, count=110)[1]
    assert old.record.pays and not scheduled(old, True, 1.0, 1.0, count=130)[1].record.pays


def test_a_large_hope_gets_more_episodes_than_would_refute_it_and_they_differ():
    first = schedule.first_schedule()
    small, large = (scheduled(first, False, 0.0, 0.0, hope, count=1000) for hope in (0.01, 1.0))
    assert (small[0][0], small[2]) == (1, 0) and large[0][0] > 10 and large[2] > 0.5


def test_rounds_stay_short_while_nothing_has_paid():
    first = schedule.first_schedule()
    paid, flat = (scheduled(first, False, 0.0, 0.0, flat=f, count=1000)[0] for f in (False, True))
    assert paid.sum() == 300 and flat.sum() < 10


def test_pay_is_flat_until_it_has_differed_whatever_was_declared():
    blank = np.zeros((2, 4))
    assert coded_log(log_of(blank, blank[:, 1:], blank[:, 1:]), highest=1.0)[1].flat
    assert not coded_log(log_of(blank, blank[:, 1:], [[0, 0, 0], [0, 1, 0]]))[1].flat


def test_a_far_reward_gets_a_bin_though_all_are_taken():
    close, blank = np.arange(60.0).reshape(20, 3) % REWARDS, np.zeros((21, 4))
    vocabulary = coded_log(log_of(blank[:20], blank[:20, 1:], close))[2]
    assert sorted(vocabulary.rewards) == list(range(REWARDS))
    steps = coded_log(log_of(blank, blank[:, 1:], [*close, [500, 0, 0]]), vocabulary)[0]
    assert (steps.outcomes[:21, 1:4] == steps.outcomes[20, 1]).sum() == 1


def test_many_rewards_go_into_bins_that_keep_close_ones_apart():
    assert reward_bins(np.array([0.5, -1, 0.5])) == (-1, 0.5)
    rewards = np.append(np.random.default_rng(0).uniform(size=500), -1000)
    values = np.array(reward_bins(rewards))
    assert len(values) == MOST_REWARDS and np.abs(rewards[:, None] - values).min(1).max() < 0.1


def soft_pass(sizes):
    """A few episodes, their cells, and a random model's probabilities, score and counts."""
    rng = np.random.default_rng(0)
    seen, actions, paid = (rng.integers(n, size=(5, k)) for n, k in ((3, 4), (2, 3), (2, 3)))
    steps, _, vocabulary = coded_log(log_of(seen, actions, paid))
    cells, of = jax.jit(root_cells, static_argnums=0)(
        SIZES, vocabulary.edges, steps, np.zeros(2, int)
    )

    @jax.jit
    def passed(start):
        layout = layout_of(SIZES, cells, SIZES.soft_cells, SIZES.states)
        probs = estimated(SIZES, layout, start, jnp.ones(3))[0]
        return probs, *states.expected_counts(
            sizes, probs, states.coded(sizes, steps, of), steps.lengths / 4
        )

    return steps, of, *jax.device_get(passed(rng.gamma(1, size=(SIZES.soft_cells + 40, 8))))


def test_soft_states_score_and_count_as_every_path_does():
    steps, of, probs, total, counts = soft_pass(SIZES)
    (emission, moves), expected, likelihood = split_tables(SIZES, np.float64(probs)), 0, 0
    reached = np.array(list(itertools.product(range(8), repeat=4)))
    left = np.pad(reached[:, :-1], [(0, 0), (1, 0)])
    for cell, action in zip(np.asarray(of[:5, :4]), np.asarray(steps.actions[:5, :4]), strict=True):
        chances = (moves[action, reached, left] * emission[cell[:, 1], reached]).prod(1)
        chances *= emission[cell[1:, 0], left[:, 1:]].prod(1)
        likelihood += math.log(chances.sum())
        own = np.zeros_like(moves)
        np.add.at(own, (action, reached, left), chances[:, None] / chances.sum())
        expected += own
    assert total == pytest.approx(likelihood, rel=1e-5)
    np.testing.assert_allclose(split_tables(SIZES, counts)[1], expected, atol=1e-4)


def test_folding_keeps_the_count_that_matters_and_no_more():
    # A counter of 12 values, of which the world shows only whether 3 divides it.
    actions = np.pad(np.random.default_rng(0).integers(2, size=(100, 30)), [(0, 0), (1, 0)])
    count = actions.cumsum(1) % 12
    merged = folded(count, np.arange(12) % 3 == 0, actions, count % 3 == 0)
    assert len(set(merged)) == 3 and (merged[:9] == merged[3:]).all()


def test_only_the_part_that_nothing_depends_on_is_noise():
    rng = np.random.default_rng(0)
    noise, card, actions = rng.integers(3, size=(3, 200, 8))
    walk, outcomes = actions.cumsum(1) % 3, (actions == np.roll(card, 2, 1)) * 1
    parts = np.stack([walk, noise, card], -1)
    assert symbols.noise_parts(parts, actions, outcomes, np.full(200, 8)) == (1,)


def test_a_code_has_a_field_for_each_part():
    parts = symbols.parts_of(
        [(("cue", cue), ("place", place)) for cue in "ab" for place in range(3)]
    )
    world = symbols.world_of(TASK, SIZES, parts, np.zeros(6))
    held = {
        tuple(((world.codes[:6] >> shift) & mask).tolist())
        for _, shift, mask, _ in world.fields[:12]
    }
    assert held == {(0, 0, 0, 1, 1, 1), (0, 1, 2, 0, 1, 2)}


@pytest.mark.parametrize("horizon", [1, 15, 16, 23, 24, 100, 500])
def test_sizes_hold_what_is_asked_with_little_to_spare(horizon):
    sizes = sizes_for(700, horizon, 40, 3, None, None)
    assert horizon < sizes.length <= max(16, 1.5 * (horizon + 1))
    assert sizes.episodes >= 700 and sizes.episodes % sizes.chunk == 0 and sizes.symbols >= 40
