import itertools

import jax
import numpy as np
import pytest
from oracles import FORMS, opening_probability, random_model, step_probability

import omle_jax as om


def explicit_sigma(model, window, start=0):
    """Builds the emission matrix row by row."""
    by_state, states = model.emission_given == "state", range(model.states)
    rows = []
    for actions in itertools.product(range(2), repeat=window - by_state):
        for seen in itertools.product(range(len(model.spaces.observations)), repeat=window):
            product = np.eye(model.states)
            if by_state and model.stationary:
                product = np.diag([opening_probability(model, s, seen[0]) for s in states])
            elif by_state:
                product = np.diag(np.asarray(model.emission)[start, :, seen[0]])
            for step, pair in enumerate(zip(actions, seen[by_state:], strict=True), start):
                product = product @ [
                    [step_probability(model, step, s, pair[0], t, pair[1]) for t in states]
                    for s in states
                ]
            rows.append(product.sum(1))
    values = np.linalg.svd(np.array(rows), compute_uv=False)
    return values[model.states - 1] if len(values) >= model.states else 0


@pytest.mark.parametrize("window", [1, 2, 3])
@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("form", FORMS)
def test_matches_the_explicit_matrix(form, horizon, window):
    model = random_model(1, observations=2, form=form, horizon=horizon)
    starts = range(horizon + (form == "state") - window + 1 if horizon else 1)
    expected = min(explicit_sigma(model, window, start) for start in starts)
    assert om.revealing(model, window=window) == pytest.approx(expected, abs=1e-6)


def test_can_be_traced():
    model = random_model(2)
    assert jax.jit(om.revealing)(model) == pytest.approx(om.revealing(model), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "window", "sigma"),
    [("tiger.95", 1, 1.22), ("paint.95", 1, 0.78), ("network", 1, 1.27), ("cheese.95", 2, 0.75),
     ("tmaze5", 3, 1.0), ("shuttle.95", 4, 0.0)],
)  # fmt: skip
def test_public_models_with_rewards_as_symbols(public_data, name, window, sigma):
    model = om.read_pomdp(public_data / "pomdp" / f"{name}.POMDP")
    assert om.revealing(model, window) == pytest.approx(sigma, abs=0.006)


def with_emission(emission):
    states = len(emission)
    return om.POMDP(np.full(states, 1 / states), np.full((2, states, states), 1 / states), emission)


@pytest.mark.parametrize("alpha", [0.2, 0.8, 1.0])
@pytest.mark.parametrize("emission", [np.eye(3), 0.7 * np.eye(3) + 0.1, np.full((3, 3), 1 / 3)])
def test_projects_matrices_with_repeated_singular_values(emission, alpha):
    result = om.project(with_emission(emission), alpha=alpha)
    assert np.linalg.svd(np.asarray(result.emission, float))[1][2] >= alpha - 1e-7
    assert np.all(result.emission >= 0)
    np.testing.assert_allclose(result.emission.sum(1), 1, atol=1e-6)
    np.testing.assert_array_equal(result.transition, np.float32(1 / 3))


def test_a_projection_moves_little():
    # The nearest matrix moves each entry by 0.05.
    result = om.project(with_emission([[0.6, 0.4], [0.4, 0.6]]), alpha=0.3)
    np.testing.assert_allclose(result.emission, [[0.65, 0.35], [0.35, 0.65]], atol=0.005)


@pytest.mark.parametrize(
    ("form", "horizon", "states", "window"),
    [
        ("state", 3, 2, 1),
        ("state", None, 4, 2),
        ("state", 3, 5, 3),
        ("action", None, 3, 2),
        ("move", 2, 2, 1),
    ],
)
def test_random_projections_reach_alpha(form, horizon, states, window):
    for seed, alpha in enumerate([0.1, 0.5, 0.9]):
        model = random_model(seed, states, observations=2, form=form, horizon=horizon)
        result = om.project(model, alpha=alpha, window=window)
        assert explicit_sigma(result, window) >= alpha - 1e-6
        np.testing.assert_allclose(result.transition.sum(-1), 1, atol=1e-5)


def test_forbidden_and_known_entries_survive():
    backward = np.tril(np.ones((3, 3), bool), -1)
    model = random_model(0, observations=2)
    family = om.SoftmaxFamily(model, known={"initial": True}, forbidden={"transition": backward})
    result = om.project(family, alpha=0.3, window=2)()
    assert om.revealing(result, 2) >= 0.3
    assert not np.asarray(result.transition)[:, backward].any()
    np.testing.assert_array_equal(result.initial, model.initial)


def test_hidden_rewards_are_kept():
    model = random_model(0, form="action", hidden_reward=np.arange(3).reshape(1, 1, 3, 1))
    result = om.project(model, alpha=0.6)
    assert om.revealing(result) >= 0.6
    np.testing.assert_array_equal(result.hidden_reward, model.hidden_reward)


def test_an_alpha_that_cannot_be_met_says_what_would_work():
    with pytest.raises(ValueError, match="more than 1"):
        om.project(random_model(0), alpha=1.5)
    with pytest.raises(ValueError, match="Use window=2, at most 3 states, or alpha=0"):
        om.project(random_model(0, states=4), alpha=0.1)
    with pytest.raises(ValueError, match="was found"):
        om.project(om.SoftmaxFamily(random_model(0), known={"emission": True}), alpha=0.9)
