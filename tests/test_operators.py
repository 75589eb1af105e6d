import itertools

import jax
import numpy as np
import pytest
from oracles import path_probabilities, random_model, random_tables

import omle_jax as om
from omle_jax.analysis.operators import one_step_operators

CASES = [(2, 3, 1), (3, 3, 1), (3, 2, 2), (3, 2, 3)]


def ragged_episodes(observations, longest):
    rng = np.random.default_rng(0)
    lengths = [*range(longest + 1)] * 4
    seen = [rng.integers(-1, observations, length + 1) for length in lengths]
    taken = [rng.integers(2, size=length) for length in lengths]
    data = om.Episodes.from_sequences(seen, taken, observation_labels=observations, action_labels=2)
    return seen, taken, data


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize(("states", "observations", "window"), CASES)
def test_probabilities_match_enumeration_and_the_likelihood(states, observations, window, horizon):
    model = random_model(1, states, 2, observations, horizon=horizon)
    seen, taken, data = ragged_episodes(observations, 3)
    found = om.observable_operators(model, window).probability(data)
    expected = [path_probabilities(model, *pair).sum() for pair in zip(seen, taken, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_allclose(found, np.exp(om.log_likelihood(model, data)), rtol=1e-4)


def test_the_first_vector_lists_the_first_windows_probabilities():
    model = random_model(2, 3, 2, 2, horizon=3)
    operators = om.observable_operators(model, 3)
    expected = [
        path_probabilities(model, index[2:], index[:2]).sum()
        for index in itertools.product(range(2), repeat=5)
    ]
    np.testing.assert_allclose(operators.b0, expected, rtol=1e-6)
    assert operators.B.shape == (1, 2, 2, 32, 32)


def test_a_window_as_long_as_the_episode_needs_no_operator():
    model = om.problems.multistep_lock(2)
    data = om.simulate(model, episodes=10, key=jax.random.key(0))
    operators = om.observable_operators(model, 3)
    assert len(operators.B) == 0
    np.testing.assert_allclose(operators.probability(data), 1)


def test_one_step_operators_are_the_papers_formula():
    tables = random_tables(3, 2, 2, 3, horizon=2)
    initial, transition, emission = (tables[n] for n in ("initial", "transition", "emission"))
    b0, operators = jax.jit(one_step_operators)(initial, transition, emission)
    np.testing.assert_allclose(b0, initial @ emission[0], rtol=1e-5)
    for h, a, o in np.ndindex(2, 2, 3):
        now, then = emission[h].T, emission[h + 1].T
        expected = then @ transition[h, a].T @ np.diag(now[o]) @ np.linalg.pinv(now)
        np.testing.assert_allclose(operators[h, a, o], expected, atol=1e-4)


def test_the_gradient_is_right_where_singular_values_repeat():
    rng = np.random.default_rng(0)
    transition, emission = rng.dirichlet(np.ones(3), (1, 2, 3)), np.stack([np.eye(3)] * 2)
    weights, direction = rng.normal(size=(1, 2, 3, 3, 3)), rng.normal(size=emission.shape)

    def score(table):
        return (one_step_operators(np.ones(3) / 3, transition, table)[1] * weights).sum()

    slope = (score(emission + 1e-6 * direction) - score(emission - 1e-6 * direction)) / 2e-6
    gradient = np.asarray(jax.jit(jax.grad(score))(emission))
    assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-4)


def test_a_traced_model_gives_the_same_operators():
    model = om.problems.revealing_lock(2, actions=2)
    traced = jax.jit(lambda m: om.observable_operators(m, 2))(model)
    np.testing.assert_allclose(traced.B, om.observable_operators(model, 2).B, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "window", "message"),
    [
        (random_model(0, 3, 2, 2), 1, "not revealing at window 1: at step 0 .* 2 of its 3"),
        (om.problems.multistep_lock(2), 2, "not revealing at window 2"),
        (om.problems.multistep_lock(2), 4, "window is 4, but the limit is 3"),
        (om.problems.tiger(), 1, 'need emission_given="state"'),
        (random_model(0), 30, "needs about .* GB"),
    ],
)
def test_unsuitable_models(model, window, message):
    with pytest.raises(ValueError, match=message):
        om.observable_operators(model, window)


def test_an_episode_longer_than_the_model():
    with pytest.raises(ValueError, match="episode 3 has 3 actions, but the operators cover only 2"):
        om.observable_operators(random_model(0, horizon=2)).probability(ragged_episodes(3, 3)[2])
