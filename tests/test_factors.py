import itertools

import jax
import numpy as np
import pytest
from scipy.stats import dirichlet_multinomial, kstest

import omle_jax as om
from omle_jax.base.arrays import replaced
from omle_jax.families.base import Statistics, gamma
from omle_jax.families.model_class import family_of
from omle_jax.families.tabular import Factored
from omle_jax.model.core import as_learner_sees
from omle_jax.model.family import rows_of

# Tiger as a learner sees it: 3 actions, 2 states, and 2 observations by 3 rewards.
TIGER = as_learner_sees(om.problems.tiger(4))
FAMILY = Factored.of(family_of(TIGER.spaces, False, 4, states=2))


def pooled(family, counts):
    return family.pooled(family.origin, Statistics(counts, {}, {}, {}))


def still_factored(structure, emission):
    family = replaced(FAMILY, structure=np.array(structure))
    counts = pooled(family, {**rows_of(TIGER), "emission": emission.astype(np.float32)})
    return jax.jit(Factored.restructured)(family, counts, 20, 50).structure.tolist()


def test_factored_rows_are_the_likeliest_product_and_the_others_are_free():
    family = replaced(FAMILY, structure=np.array([True, False, True]))
    rng = np.random.default_rng(0)
    counts = {n: rng.exponential(size=t.shape) for n, t in rows_of(family.template).items()}
    fitted = family.model(np.asarray(family.update(family.origin, pooled(family, counts))))
    found = fitted.emission.reshape(3, 2, 2, 2, 3)
    c = counts["emission"].reshape(found.shape)
    for a, s, t, o, r in itertools.product(*map(range, found.shape)):
        product = c[a, :, t, o].sum() / c[a, :, t].sum() * c[a, s, :, :, r].sum() / c[a, s].sum()
        expected = c[a, s, t, o, r] / c[a, s, t].sum() if a == 1 else product
        assert found[a, s, t, o, r] == pytest.approx(expected, rel=1e-4)


def test_the_marginal_likelihood_is_scipys_without_the_orderings():
    family = family_of(om.Task(observations=3, actions=1, horizon=1).spaces, True, 1, states=1)
    counts, orderings = np.array([[2, 0, 0], [4, 0, 0], [3, 0, 1]], np.float32), 4
    expected = dirichlet_multinomial.logpmf(counts[2], np.full(3, 1 / 6), 4) - np.log(orderings)
    found = jax.jit(type(family).log_evidence)(family, counts)
    np.testing.assert_allclose(found, [0, 0, expected], atol=1e-4)


def test_an_emission_row_borrows_from_its_like_until_its_own_counts_dissent():
    spaces = om.Task(observations=2, actions=1, horizon=3).spaces
    family = replaced(family_of(spaces, True, 3, states=1, stationary=False), sharing=2.5)

    def last_row(own):
        emission = np.float32([[900, 100]] * 3 + [own])[:, None]
        counts = pooled(family, {**rows_of(family.template), "emission": emission})
        return family.model(np.asarray(family.update(family.origin, counts))).emission[-1, 0]

    np.testing.assert_allclose(last_row([0, 0]), [0.9, 0.1], atol=1e-3)
    assert last_row([0, 1])[0] == pytest.approx(0.9 * 7.5 / 8.5, abs=0.01)
    assert last_row([0, 1000])[0] < 2e-4


@pytest.mark.parametrize("shape", [0.2, 1.0, 30.0])
def test_draws_are_close_to_gamma(shape):
    uniform = np.random.default_rng(0).random((2, 20_000), np.float32)
    assert kstest(jax.jit(gamma)(shape, uniform) - 1e-6, "gamma", (shape,)).statistic < 0.07


def test_only_the_action_whose_counts_are_no_product_is_freed():
    table = np.array(TIGER.emission, float)
    table[1] = [0.5, 0, 0, 0, 0, 0.5]  # the observation gives the reward away
    counts = np.random.default_rng(0).multinomial(50, table / table.sum(-1, keepdims=True))
    assert still_factored([True, True, False], counts) == [True, False, False]


def test_all_actions_are_freed_once_the_episodes_are_many():
    assert all(still_factored([True] * 3, 100 * np.asarray(TIGER.emission)))
    assert not any(still_factored([True] * 3, 1000 * np.asarray(TIGER.emission)))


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
