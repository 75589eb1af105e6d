"""A whole run as one program."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families import UnknownAccuracy

import omle_jax as om
from omle_jax.base.compilation import quick_jit

KEY = jax.random.key(0)
CLASS = {"states": 2, "alpha": 0.25, "stationary": False}
LOCKS = [om.problems.revealing_lock(4, key=jax.random.key(seed)) for seed in range(6)]
SHORT = om.problems.revealing_lock(2, actions=3, key=KEY)


def pick(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


@pytest.fixture(scope="module")
def sweep():
    """Under `jit`: β of 0 and 8, by six locks with a key each."""

    def run(beta, lock, key):
        return om.train(lock, om.OMLE(**CLASS, beta=beta), episodes=120, key=key)

    locks = jax.tree.map(lambda *leaves: np.stack(leaves), *LOCKS)
    runs = quick_jit(jax.vmap(jax.vmap(run, (None, 0, 0)), (0, None, None)))
    return jax.device_get(runs(np.float32([0, 8]), locks, jax.random.split(KEY, 6)))


def test_optimism_opens_every_lock_and_sooner_than_none(sweep):
    assert sweep.returns.shape == (2, 6, 120)
    np.testing.assert_allclose(sweep.value[1], 1, atol=1e-5)
    lost = (1 - sweep.returns).sum(-1).mean(-1)
    assert lost[1] < 0.8 * lost[0]


def test_the_record_is_that_of_the_episodes(sweep):
    out, lock = pick(sweep, 1, 2), LOCKS[2]
    code = np.asarray(lock.transition)[:, :, 0, 0].argmax(1)
    np.testing.assert_array_equal(out.returns, (out.data.actions == code).all(1))
    assert out.metrics["value"][0] == pytest.approx(4.0**-4)
    assert (out.metrics["gap"][1:] <= 8).all() and (np.diff(out.metrics["round"]) >= 0).all()
    assert om.evaluate(lock, out.policy) == pytest.approx(out.value)
    assert om.revealing(out.model) >= 0.25
    assert om.log_likelihood(out.model, out.data).sum() >= om.log_likelihood(lock, out.data).sum()


def test_a_result_acts_and_is_saved_like_any_other(sweep, tmp_path):
    out = pick(sweep, 1, 0)
    assert out.policy.act(out.policy.start(), "dummy")[0] == out.data.actions[-1, 0]
    for name in ("policy", "model", "data"):
        om.save(getattr(out, name), tmp_path / name)
    assert om.plan(om.load(tmp_path / "model")).value == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["EpsilonGreedy", "PosteriorSampling"])
def test_baselines_learn_a_short_lock(name):
    learner = getattr(om.learners, name)(states=2, stationary=False)
    out = om.train(SHORT, learner, episodes=200, key=KEY)
    assert out.value == pytest.approx(1)
    if name == "EpsilonGreedy":
        assert out.metrics["value"][-1] == pytest.approx((1 - 1 / 3) ** 2, abs=1e-4)


def test_several_steps_follow_algorithm_2_and_the_mixture_weights_episodes():
    learner = om.OMLE(states=2, alpha=0.3, window=2, stationary=False, mixture=True)
    out = om.train(SHORT, learner, episodes=81, key=KEY)
    # The lock has two steps, so half of each round acts uniformly at once, and half after one.
    values = np.asarray(out.metrics["value"][1:])
    assert np.isclose(values, 1 / 9).mean() == pytest.approx(0.5, abs=0.03)
    assert values.max() == pytest.approx(1 / 3)
    assert 0.3 < out.value <= np.isclose(values, 1 / 3).mean() * 2 + 0.03


def test_a_family_of_ones_own_over_tigers_whose_rewards_are_traced():
    def run(accuracy):
        return om.train(
            om.problems.tiger(4, accuracy=accuracy), om.OMLE(family=UnknownAccuracy(), growth=0.5),
            episodes=200, reward_values=[-100, -1, 10], key=KEY,
        )  # fmt: skip

    out = eqx.filter_vmap(run)(jnp.array([0.75, 0.95]))
    np.testing.assert_allclose(out.model.emission[:, 0, 0, 0], [0.75, 0.95], atol=0.06)
    assert out.value[1] == pytest.approx(om.plan(om.problems.tiger(4, accuracy=0.95)).value, 1e-3)


def recall():
    """Shows a bit, hides it for a step, and ends with a reward of 1 for naming it."""

    def reset(key):
        bit = jax.random.randint(key, (), 0, 2)
        return bit, (bit, 0)

    def step(key, state, action):
        bit, time = state
        return 2, (bit, time + 1), (time == 1) * (action == bit) * 1.0, time == 1

    return om.JaxEnv(reset, step, observations=3, actions=2)


def test_an_environment_in_jax_that_ends_early():
    learner = om.OMLE(states=4, growth=0.2)
    out = om.train(recall(), learner, episodes=200, horizon=3, reward_values=[0, 1], key=KEY)
    assert out.value is None and out.data.terminated.all()
    assert om.simulate(recall(), out.policy, episodes=20, key=KEY).rewards.sum() == 20


@pytest.mark.parametrize(
    ("env", "learner", "message"),
    [
        ("FrozenLake-v1", om.OMLE(states=2), "om.learn for Gymnasium"),
        (recall(), om.OMLE(), "reward_values="),
        (SHORT, om.learners.UniformThenCommit(states=2), "use learn"),
        (SHORT, om.learners.Deterministic(xi=0.5), "use learn"),
        (recall(), om.OMLE(states=2), "reward_values="),
        (SHORT, om.OMLE(states=2, beta=lambda n: math.log(n)), "jax.numpy"),
    ],
)
def test_what_cannot_be_traced_names_what_to_use(env, learner, message):
    with pytest.raises(ValueError, match=message):
        om.train(env, learner, episodes=5, horizon=2, key=KEY)
