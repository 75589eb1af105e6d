import itertools
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import omle_jax as om
from omle_jax.environments.environment import open_environment
from omle_jax.problems import BUILDERS

KEY = jax.random.key(0)
MODULE = "omle_jax.problems.gym:omle"


def optimum(model):
    return om.plan(model, seconds=None, beliefs=300).value


def sigma(model, window=1):
    return float(om.revealing(model, window))


@pytest.mark.parametrize(("horizon", "value"), [(3, 2.72), (10, 9.438168)])
def test_tiger(horizon, value):
    assert optimum(om.problems.tiger(horizon)) == pytest.approx(value, abs=1e-4)


def test_tiger_is_the_public_file(public_data):
    theirs = om.read_pomdp(public_data / "pomdp" / "tiger.95.POMDP", horizon=10)
    ours = om.problems.tiger(discount=0.95)
    assert ours.spaces == theirs.spaces and ours.first_seen == theirs.first_seen
    for name in ("initial", "transition", "emission", "hidden_reward", "discount"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6)


def test_tiger_is_differentiable_in_its_accuracy():
    # Listen twice, and open if both agree: -2 + 10 p² - 100 (1 - p)² - 2 p (1 - p).
    policy = om.plan(om.problems.tiger(3), seconds=None).policy
    slope = jax.jit(jax.grad(lambda p: om.evaluate(om.problems.tiger(3, accuracy=p), policy)))(0.85)
    assert slope == pytest.approx(20 * 0.85 + 200 * 0.15 - 2 + 4 * 0.85, rel=1e-4)


def test_river_swim():
    model = om.problems.river_swim()
    assert sigma(model) == pytest.approx(0.194, abs=5e-4)
    assert optimum(model) == pytest.approx(11.388, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("revealing-lock", 1),
        ("multistep-lock", 1),
        ("blind-lock", 1),
        ("overcomplete-lock", 0.5),
        ("undercomplete-lock", 0.5),
    ],
)
def test_exactly_one_code_opens_a_lock(name, value):
    model = BUILDERS[name](3, actions=2)
    values = [
        float(om.evaluate(model, om.Policy.from_actions(model.spaces, code)))
        for code in itertools.product(range(2), repeat=3)
    ]
    assert sorted(values) == pytest.approx([0] * 7 + [value])
    assert optimum(model) == pytest.approx(value)


def test_the_locks_revealing_strengths():
    problems = om.problems
    assert sigma(problems.revealing_lock(alpha=0.2)) == pytest.approx(0.2, abs=1e-4)
    strengths = [sigma(problems.multistep_lock(3), window) for window in (1, 2, 3, 4)]
    assert strengths == pytest.approx([0, 0, 0, 1], abs=1e-3)
    assert max(sigma(problems.blind_lock(3), window) for window in (1, 2, 3)) < 1e-3
    assert sigma(problems.overcomplete_lock()) == 0
    assert sigma(problems.undercomplete_lock()) < 1e-3
    values = np.linalg.svd(np.asarray(problems.overcomplete_lock().emission), compute_uv=False)
    np.testing.assert_allclose(values, 2**0.5, rtol=1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["revealing", "overcomplete", "deterministic"])
def test_random_problems_are_worth_learning(kind, seed):
    model = BUILDERS[f"random-{kind}"](key=jax.random.key(seed))
    actions, horizon = model.spaces.actions, model.horizon
    uniform = float(om.evaluate(model, om.Policy.uniform(model.spaces, horizon)))
    constant = max(
        float(om.evaluate(model, om.Policy.from_actions(model.spaces, [action] * horizon)))
        for action in actions
    )
    gap = optimum(model) - uniform
    assert model.stationary and gap >= 0.3 and constant - uniform <= 0.8 * gap
    emission = np.asarray(model.emission)
    if kind == "deterministic":
        assert np.isin(model.transition, (0, 1)).all() and np.isin(model.initial, (0, 1)).all()
        assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(emission, 2)) >= 0.5
    elif kind == "revealing":
        assert np.linalg.svd(emission, compute_uv=False)[model.states - 1] >= 0.3
    else:
        pairs = np.einsum("so,ast,tp->saop", emission, model.transition, emission).reshape(4, -1)
        assert emission.shape == (4, 3) and np.linalg.svd(pairs, compute_uv=False)[3] >= 0.25


@pytest.mark.parametrize("name", ["revealing-lock", "random-deterministic"])
def test_the_key_decides_the_problem(name):
    default, zero, one = (BUILDERS[name](5, key=key) for key in (None, KEY, jax.random.key(1)))
    assert default.horizon == 5
    assert np.array_equal(default.transition, zero.transition)
    assert not np.array_equal(default.transition, one.transition)
    made = gymnasium.make(f"{MODULE}/{name.title().replace('-', '')}-v0", horizon=5, seed=1)
    assert np.array_equal(made.unwrapped.model.transition, one.transition)


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("tiger", {"accuracy": 1.5}, "accuracy must be a number from 0 to 1"),
        ("revealing-lock", {"horizon": 0}, "horizon must be a whole number"),
        ("revealing-lock", {"key": 3}, "key must be one JAX key"),
        ("random-revealing", {"states": 5}, "random_overcomplete"),
        ("random-overcomplete", {"states": 3}, "random_revealing"),
        ("random-overcomplete", {"window": 9}, "window is 9, but the limit is 6"),
        ("random-deterministic", {"xi": 1.4}, "none of 2,000 random problems had emission rows"),
    ],
)
def test_bad_settings(name, keywords, message):
    with pytest.raises(ValueError, match=message):
        BUILDERS[name](**keywords)


@pytest.mark.parametrize("name", BUILDERS)
def test_registered_environments_pass_gymnasiums_checker(name):
    env = gymnasium.make(f"{MODULE}/{name.title().replace('-', '')}-v0", horizon=4)
    check_env(env.unwrapped)
    env.reset(seed=0)
    assert [env.step(0)[2:4] for _ in range(4)] == [(False, False)] * 3 + [(False, True)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_gymnasium_loads_only_when_it_is_used():
    program = (
        "import sys, omle_jax as om; om.problems.tiger(); assert 'gymnasium' not in sys.modules;"
        f"import gymnasium; print(gymnasium.make('{MODULE}/Tiger-v0').reset()[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "2"


@pytest.mark.parametrize("lanes", [None, 4])
def test_a_models_policy_plays_in_its_environment(lanes):
    policy = om.plan(om.problems.tiger(3, accuracy=0.99), seconds=None).policy
    make = gymnasium.make if lanes is None else gymnasium.make_vec
    env = make(f"{MODULE}/Tiger-v0", horizon=3, accuracy=1.0, **({"num_envs": 4} if lanes else {}))
    data = om.simulate(env, policy, episodes=10, key=KEY)
    assert (data.rewards.sum(1) == 8).all() and (data.observations[:, 0] == -1).all()
    task = open_environment(env, reward_values=[-100, -1, 10]).task
    assert (task.first_seen, task.horizon, task.spaces.observations) == (False, 3, (0, 1))


def test_numbers_as_labels_are_not_taken_for_positions():
    model = om.POMDP(
        [1, 0],
        np.eye(2)[[[0, 0], [1, 1]]],
        np.eye(2),
        [0, 1],
        2,
        action_labels=[1, 0],
        terminal=[1],
    )
    policy = om.Policy.from_actions(model.spaces, [0, 0])
    data = om.simulate(om.problems.to_gymnasium(model), policy, episodes=1, key=KEY)
    assert data.rewards.tolist() == [[1]] and data.terminated.all()
