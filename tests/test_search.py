"""The search over the confidence set, on cases whose argmax is known."""

import math

import jax
import numpy as np
import pytest
from families import Coin
from scipy.optimize import brentq
from scipy.stats import chi2

import omle_jax as om
from omle_jax.model.spaces import Spaces

KEY = jax.random.key(0)


def bernoulli_bound(wins, trials, beta, side):
    """The end of the likelihood-ratio interval, by root finding."""

    def score(p):
        return wins * np.log(p) + (trials - wins) * np.log(1 - p)

    best = wins / trials
    return brentq(lambda p: score(best) - score(p) - beta, best, 1 - 1e-12 if side > 0 else 1e-12)


def bandit(*arms):
    """One-step episodes from (wins, trials) for each arm."""
    pulls = [(arm, i < wins) for arm, (wins, trials) in enumerate(arms) for i in range(trials)]
    return om.Episodes.from_sequences(
        [[-1, int(won)] for _, won in pulls], [[arm] for arm, _ in pulls]
    )


BANDIT = {"states": 1, "reward": [0, 1], "key": KEY}


@pytest.mark.parametrize("beta", [0.5, 3.0])
def test_on_a_bandit_it_is_kl_ucb(beta):
    arms = (60, 100), (2, 5), (10, 40)
    bounds = [bernoulli_bound(*arm, beta, +1) for arm in arms]
    found = om.optimistic(bandit(*arms), beta=beta, **BANDIT)
    assert max(bounds) - 0.005 <= found.value <= max(bounds) + 1e-4
    assert found.policy.act(found.policy.start(), None)[0] == np.argmax(bounds)


def test_the_result_lies_in_the_set_and_beats_the_truth():
    truth = om.problems.random_revealing(key=KEY)
    data = om.simulate(truth, None, episodes=200, key=KEY)
    alpha = 0.9 * om.revealing(truth)
    best = om.fit(data, states=truth.states, key=KEY).log_likelihood
    beta = best - float(om.log_likelihood(truth, data).sum()) + 0.5
    found = om.optimistic(
        data, states=truth.states, beta=beta, alpha=alpha, reward=truth.reward, key=KEY
    )
    assert found.gap <= beta
    assert found.value >= om.plan(truth).value
    assert found.value == pytest.approx(float(om.evaluate(found.model, found.policy)), rel=1e-4)
    assert np.linalg.svd(np.asarray(found.model.emission, float))[1][-1] >= alpha
    # The reference is the best revealing model, which is at least as likely as the truth.
    assert float(om.log_likelihood(found.model, data).sum()) >= best - 2 * beta
    assert float(om.log_likelihood(found.model, data).sum()) + found.gap <= best + 0.05


def test_it_finds_a_way_through_a_lock_that_no_episode_opened():
    lock = om.problems.revealing_lock(5, key=KEY)
    data = om.simulate(lock, None, episodes=30, key=KEY)
    data = data[data.rewards.sum(1) == 0]
    found = om.optimistic(
        data, states=2, stationary=False, alpha=0.25, beta=10, reward=lock.reward, key=KEY
    )
    assert found.value >= 0.99
    assert om.revealing(found.model) >= 0.25


def test_forbidden_transitions_stay_zero_through_the_search():
    backward = np.tril(np.ones((2, 2), bool), -1)
    family = om.SoftmaxFamily.random(
        states=2, actions=2, observations=2, key=KEY, forbidden={"transition": backward}
    )
    data = om.simulate(family(), None, episodes=50, horizon=3, key=KEY)
    found = om.optimistic(data, family=family, beta=3, alpha=0.5, reward=[0, 1], key=KEY)
    assert not np.asarray(found.model.transition)[:, 1, 0].any()
    assert found.sigma >= 0.5


def test_a_task_may_be_shorter_than_the_log():
    data = om.Episodes.from_sequences([[-1, int(i < 6), 0] for i in range(10)], [[0, 0]] * 10)
    found = om.optimistic(data, beta=1, stationary=False, horizon=1, **BANDIT)
    assert found.value == pytest.approx(bernoulli_bound(6, 10, 1, +1), abs=0.005)


def test_a_radius_of_zero_gives_the_fit():
    found = om.optimistic(bandit((60, 100), (2, 5), (10, 40)), beta=0, **BANDIT)
    assert (found.value, found.gap) == (pytest.approx(0.6, abs=1e-3), 0)


@pytest.mark.parametrize(
    "model_class", [{"states": 1}, {"family": Coin()}], ids=["tables", "family"]
)
def test_an_interval_is_the_likelihood_ratio_interval(model_class):
    data = bandit((30, 100))
    policy = om.Policy.uniform(data.spaces, 1)
    interval = om.value_interval(data, policy, reward=[0, 1], level=0.9, key=KEY, **model_class)
    # A user's own family says what is seen, so a coin's first observation pays too.
    paid = 2 if "family" in model_class else 1
    expected = [paid * bernoulli_bound(30, 100, chi2.ppf(0.9, 1) / 2, side) for side in (-1, 1)]
    np.testing.assert_allclose([interval.low, interval.high], expected, atol=0.003 * paid)
    assert interval.estimate == pytest.approx(0.3 * paid, abs=1e-3)


def test_an_interval_is_wide_for_an_action_that_the_log_never_took():
    spaces = om.Task(observations=2, actions=2, horizon=1, reward=[0, 1]).spaces
    interval = om.value_interval(bandit((30, 100)), om.Policy.from_actions(spaces, [1]), **BANDIT)
    assert interval.low < 0.01
    assert interval.high > 0.99


def test_intervals_and_caution_without_a_horizon():
    data, task = bandit((60, 100), (4, 5), (10, 40)), {"discount": 0.9, "cost": [0.1, 0.1, 0]}
    found = om.cautious(data, horizon=math.inf, **task, **BANDIT)
    assert found.policy.horizon == math.inf
    interval = om.value_interval(data, found.policy, **task, **BANDIT)
    ends = [bernoulli_bound(60, 100, chi2.ppf(0.95, 1) / 2, side) for side in (-1, 1)]
    np.testing.assert_allclose(
        [interval.low, interval.high], 10 * (np.array(ends) - 0.1), atol=0.03
    )
    assert found.value == pytest.approx(interval.low, abs=0.02)


def test_an_interval_with_rewards_by_channel():
    single = bandit((30, 100))
    seen = np.stack([single.observations, single.observations[::-1]], -1)
    spaces = Spaces((), range(1), channels=(("won", range(2)), ("other", range(2))))
    data = om.Episodes(seen, single.actions, single.steps, single.endings, spaces)
    policy = om.Policy.uniform(spaces, 1)
    interval = om.value_interval(data, policy, states=1, reward={"won": {1: 1.0}}, key=KEY)
    ends = [bernoulli_bound(30, 100, chi2.ppf(0.95, 1) / 2, side) for side in (-1, 1)]
    np.testing.assert_allclose([interval.low, interval.high], ends, atol=0.003)


def test_the_cautious_policy_avoids_a_lucky_arm():
    data = bandit((60, 100), (4, 5), (10, 40))
    found = om.cautious(data, **BANDIT)
    assert found.policy.act(found.policy.start(), None)[0] == 0
    assert found.value == pytest.approx(
        bernoulli_bound(60, 100, chi2.ppf(0.95, 1) / 2, -1), abs=0.003
    )


def test_bad_arguments():
    data = bandit((1, 2))
    with pytest.raises(ValueError, match="no rewards"):
        om.optimistic(data, states=1, beta=1, key=KEY)
    with pytest.raises(ValueError, match="beta must be"):
        om.optimistic(data, beta=-1, **BANDIT)
    with pytest.raises(ValueError, match="cannot be met"):
        om.optimistic(data, beta=1, alpha=2, **BANDIT)
    with pytest.raises(ValueError, match="level"):
        om.value_interval(data, om.Policy.uniform(data.spaces, 1), level=95, **BANDIT)
