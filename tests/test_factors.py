import itertools

import jax
import numpy as np
import pytest
from omle_jax.families.space import model_space
from scipy.stats import dirichlet_multinomial

import omle_jax as om
from omle_jax.base.arrays import replaced
from omle_jax.families import factors, starts
from omle_jax.model.symbols import as_learner_sees

# Tiger as a learner sees it: 3 actions, 2 states, and 2 observations by 3 rewards.
TIGER = as_learner_sees(om.problems.tiger(4))


def space_with(factored):
    space = model_space(
        TIGER.spaces, False, 4, states=2, stationary=True, emission_given="move", family=None
    )
    return replaced(space, factored=np.array(factored))


def test_factored_rows_are_the_likeliest_product_and_the_others_are_free():
    space, rng = space_with([True, False, True]), np.random.default_rng(0)
    counts = {name: rng.exponential(size=table.shape) for name, table in space.origin.items()}
    found = factors.normalised(space, counts)["emission"].reshape(3, 2, 2, 2, 3)
    c = counts["emission"].reshape(found.shape)
    for a, s, t, o, r in itertools.product(*map(range, found.shape)):
        product = c[a, :, t, o].sum() / c[a, :, t].sum() * c[a, s, :, :, r].sum() / c[a, s].sum()
        expected = c[a, s, t, o, r] / c[a, s, t].sum() if a == 1 else product
        assert found[a, s, t, o, r] == pytest.approx(expected, rel=1e-5)


def test_starts_stay_among_the_products():
    space, rng = space_with([True] * 3), np.random.default_rng(0)
    for _ in range(10):
        drawn = starts.fresh(space, rng)
        for point in drawn, starts.varied(space, drawn, drawn, rng):
            again = factors.normalised(space, point)
            np.testing.assert_allclose(again["emission"], point["emission"], atol=1e-6)


def test_the_marginal_likelihood_is_scipys_without_the_orderings():
    counts, orderings = np.array([3, 0, 1]), 4
    expected = dirichlet_multinomial.logpmf(counts, np.full(3, 1 / 3), 4) - np.log(orderings)
    assert factors.marginal_log_likelihood(counts) == pytest.approx(expected)
    assert jax.jit(factors.marginal_log_likelihood)(counts) == pytest.approx(expected, rel=1e-5)


def test_only_the_action_whose_counts_are_no_product_is_freed():
    rng = np.random.default_rng(0)
    table = np.array(TIGER.emission, float)
    table[1] = [0.5, 0, 0, 0, 0, 0.5]  # the observation gives the reward away
    counts = rng.multinomial(50, table / table.sum(-1, keepdims=True))
    kept = factors.still_factored(space_with([True, True, False]), {"emission": counts})
    assert kept.tolist() == [True, False, False]


def test_all_actions_are_freed_once_the_episodes_are_many():
    counts = {"emission": 1000 * np.asarray(TIGER.emission)}
    assert not factors.still_factored(space_with([True] * 3), counts).any()


def test_a_learner_finds_a_truth_that_is_no_product_in_the_end():
    # A peek shows the state that it leaves, and stays there or swaps as its reward tells.
    moves = np.full((3, 2, 2), 0.5)
    emission = np.zeros((3, 2, 2, 2, 3))  # rewards -1, 0 and 1
    for s, t in itertools.product(range(2), repeat=2):
        emission[0, s, t, s, int(s == t)] = 1
        for guess in range(2):
            emission[1 + guess, s, t, 0, 2 * (s == guess)] = 1
    truth = om.POMDP(
        [0.5, 0.5], moves, emission.reshape(3, 2, 2, 6),
        emission_given="move", reward_values=[-1, 0, 1], horizon=4,
    )  # fmt: skip
    run = om.learn(truth, om.OMLE(states=2), episodes=2000, key=jax.random.key(0), progress=False)
    assert om.plan(truth).value == pytest.approx(1)
    assert run.value == pytest.approx(1, abs=0.05)
