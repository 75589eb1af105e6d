import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import path_probabilities, random_model
from test_simulation import assert_mean, coin_with_an_end, paying_model, random_policy

import omle_jax as om
from omle_jax.base.compilation import quick_jit
from omle_jax.data.episodes import TERMINATED, UNSEEN, WENT_ON
from omle_jax.environments.environment import task_of
from omle_jax.environments.simulator import rollout
from omle_jax.model.task import returns_of

KEY = jax.random.key(0)


def traced(env, policy=None, **settings):
    data = quick_jit(lambda key: om.simulate(env, policy, key=key, **settings))(KEY)
    return jax.tree.map(np.asarray, data)


def untraced(env, policy=None, **settings):
    return om.simulate(env, policy, key=KEY, **settings)


def countdown(shown=lambda left: left, paid=lambda left, action: (left == 0) * (1.0 + action)):
    """Starts at 1, 2 or 3, counts down, and pays for the action that ends it."""

    def reset(key):
        left = jax.random.randint(key, (), 1, 4)
        return left, {"left": left}

    def step(key, state, action):
        left = state["left"] - 1
        return shown(left), {"left": left}, paid(left, action), left == 0, {"ignored": 0}

    return om.JaxEnv(reset, step, observations=4, actions=["small", "large"])


COUNTDOWN = countdown()


def test_traced_frequencies_match_enumeration():
    model = random_model(1, 2, 2, 2, "move", 2)
    data = traced(model, episodes=50_000, horizon=2)
    assert data.rewards is None
    for seen in itertools.product((0, 1) if model.first_seen else (-1,), (0, 1), (0, 1)):
        for taken in itertools.product(range(2), repeat=2):
            hits = (data.observations == seen).all(1) & (data.actions == taken).all(1)
            assert_mean(hits, path_probabilities(model, seen, taken).sum() / 4)


@pytest.mark.parametrize(
    ("form", "paid"), [("state", "steps"), ("action", "emitted"), ("move", "hidden")]
)
def test_a_rollout_earns_the_exact_value(form, paid):
    model, task = task_of(paying_model(form, paid), cost=[0.5, 2])
    policy = random_policy(3, task.spaces, 4)

    def earned(key):
        return returns_of(task, *rollout(model, policy, 4, key)[:3])

    returns = quick_jit(lambda key: jax.vmap(earned)(jax.random.split(key, 50_000)))(KEY)
    assert_mean(np.asarray(returns), float(om.evaluate(model, policy)))


def test_only_traced_endings_before_the_horizon_are_seen():
    data = traced(coin_with_an_end(3), episodes=20_000)
    np.testing.assert_array_equal(data.endings, np.where(data.steps < 3, TERMINATED, UNSEEN))
    np.testing.assert_array_equal(data.rewards, data.in_episode)
    np.testing.assert_array_equal(data.observations[:, 1:] >= 0, data.in_episode)
    assert_mean(data.steps, 1.75)


def test_models_of_one_shape_are_played_in_one_vmap():
    models = [om.problems.tiger(3, accuracy=accuracy) for accuracy in (0.6, 0.95)]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    policy = om.plan(models[1]).policy

    def play(model):
        return om.simulate(model, policy, episodes=20_000, key=KEY).rewards.sum(1)

    for model, returns in zip(models, quick_jit(jax.vmap(play))(stack), strict=True):
        assert_mean(np.asarray(returns), float(om.evaluate(model, policy)))
    with pytest.raises(ValueError, match="hidden_reward is traced.*pass reward_values="):
        jax.vmap(lambda model: task_of(model)[1].horizon)(stack)


@pytest.mark.parametrize("play", [traced, untraced])
def test_a_jax_environment_is_recorded_as_it_ran(play):
    data = play(COUNTDOWN, episodes=70, horizon=3, cost={"large": 0.25})
    starts = data.observations[:, :1]
    expected = np.maximum(starts - np.arange(4), -1)
    assert set(starts.ravel()) == {1, 2, 3} and data.spaces.ends
    np.testing.assert_array_equal(data.observations, expected)
    paid = (expected[:, 1:] == 0) * (1 + data.actions) - 0.25 * (data.actions == 1)
    np.testing.assert_array_equal(data.rewards, paid)
    np.testing.assert_array_equal(data.endings, np.where(starts[:, 0] < 3, TERMINATED, UNSEEN))


@pytest.mark.parametrize("play", [traced, untraced])
def test_a_jax_environments_step_limit_and_masks_are_obeyed(play):
    def step(key, time, action):
        info = {"action_mask": jnp.arange(3) == time}
        return 0, time + 1, 1.0, False, time == 2, info

    data = play(om.JaxEnv(lambda key: (0, 0), step, 1, 3), episodes=20, horizon=5)
    assert (data.steps == 3).all() and (data.endings == WENT_ON).all()
    assert (data.actions[:, 1:3] == [0, 1]).all() and set(data.actions[:, 0]) == {0, 1, 2}
    assert (data.masks.sum(-1)[:, :3] == [3, 1, 1]).all() and data.rewards.sum() == 60


def test_a_fault_is_named_on_the_host_and_is_nan_when_traced():
    env, settings = (
        countdown(shown=lambda left: left + 4 * (left == 2)),
        {"episodes": 70, "horizon": 3},
    )
    with pytest.raises(ValueError, match=r"step 1: the observation 6 is outside .* 0 to 3"):
        untraced(env, **settings)
    data = traced(env, reward_values=[0, 1], **settings)
    outside = (data.observations[:, :1] == 3) & (np.arange(3) == 0)
    undeclared = (data.observations[:, 1:] == 0) & (data.actions == 1)
    np.testing.assert_array_equal(np.isnan(data.rewards), outside | undeclared)
    assert data.observations.max() == 3


def test_constants_say_what_is_never_seen_and_never_ends():
    env = om.JaxEnv(lambda key: (-1, ()), lambda key, state, a: (a, (), 0.0, False), 2, 2)
    assert not env.first_seen and not env.spaces.ends
    assert COUNTDOWN.first_seen and COUNTDOWN.spaces.ends


@pytest.mark.parametrize(
    ("reset", "step", "message"),
    [
        (lambda key: 0, None, "reset must return observation, state"),
        (lambda key: (jnp.zeros(3), 0), None, r"one integer index, not float32\[3\]"),
        (
            None,
            lambda key, state, a: (a, state, 0.0),
            "step must return observation, state, reward",
        ),
        (None, lambda key, state, a: (a, (state, 1), 0.0, False), "keep the state's structure"),
        (None, lambda key, state, a: (a, state, 0.0, {}), "one number as terminated"),
    ],
)
def test_bad_jax_environments(reset, step, message):
    with pytest.raises(ValueError, match=message):
        om.JaxEnv(reset or (lambda key: (0, 0)), step or (lambda k, s, a: (a, s, 0.0, False)), 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: om.learn(COUNTDOWN, om.OMLE(states=1), episodes=1, key=KEY), "use om.train"),
        (lambda: om.simulate("FrozenLake-v1", episodes=1, key=KEY), "write it as an om.JaxEnv"),
    ],
)
def test_what_cannot_be_traced_says_what_to_use(call, message):
    with pytest.raises(ValueError, match=f"cannot be traced .*{message}"):
        jax.jit(call)()
