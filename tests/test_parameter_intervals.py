"""Intervals for a fitted model's probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binomtest

import omle_jax as om

KEY = jax.random.key(0)


def chain(stay, leave, right=0.9):
    moves = jnp.array([[[stay, 1 - stay], [leave, 1 - leave]]])
    return om.POMDP([0.5, 0.5], moves, jnp.array([[right, 1 - right], [0.2, 0.8]]))


def test_with_one_state_they_are_wilsons():
    data = om.Episodes.from_sequences([[0] * 7 + [1] * 33], observation_labels=["a", "b", "c"])
    model = om.POMDP([1], [[[1]]], [[7 / 40, 33 / 40, 1e-9]], observation_labels=["a", "b", "c"])
    table = om.parameter_intervals(model, data, level=0.9)
    assert table.note.tolist() == ["fixed", "fixed", "", "", "boundary"]
    assert table.observation.tolist() == [None, None, "a", "b", "c"]
    for row, count in zip(table[2:].itertuples(), (7, 33, 0), strict=True):
        right = binomtest(count, 40).proportion_ci(0.9, "wilson")
        np.testing.assert_allclose([row.low, row.high], right, atol=0.004)


def test_with_hidden_states_they_follow_the_hessian():
    data = om.simulate(chain(0.8, 0.3), episodes=4000, horizon=7, key=KEY)
    known = {"initial": True, "emission": np.array([[False], [True]])}
    family = om.SoftmaxFamily(chain(0.8, 0.3), known=known)
    model = om.fit(data, family=family, restarts=1, tolerance=0, iterations=200, key=KEY).model
    table = om.parameter_intervals(model, data, family=family)
    assert (table.note == "fixed").tolist() == [True] * 2 + [False] * 6 + [True] * 2

    def score(free):
        """The forward algorithm, written out."""
        tables, seen = chain(*free), np.asarray(data.observations).T
        mass = tables.initial * tables.emission.T[seen[0]]
        for symbols in seen[1:]:
            mass = (mass @ tables.transition[0]) * tables.emission.T[symbols]
        return jnp.log(mass.sum(1)).sum()

    free = table.iloc[[2, 4, 6]]
    information = -jax.jit(jax.hessian(score))(free.estimate.to_numpy())
    errors = np.sqrt(np.diag(np.linalg.inv(information)))
    np.testing.assert_allclose(free.high - free.low, 2 * 1.96 * errors, rtol=0.03)


def test_what_the_data_do_not_fix_is_marked():
    # Two binary observations give three numbers, and the model has five.
    data = om.simulate(chain(0.9, 0.2), episodes=2000, horizon=1, key=KEY)
    model = om.fit(data, start=chain(0.9, 0.2), key=KEY).model
    table = om.parameter_intervals(model, data)
    assert (table.note == "undetermined").all()
    assert (table.low == 0).all() and (table.high == 1).all()


def test_they_follow_the_episodes_where_the_model_is_not_their_fit():
    data = om.Episodes.from_sequences([[0] * 7 + [1] * 33], observation_labels=["a", "b", "c"])
    model = om.POMDP([1], [[[1]]], [[0.6, 0.3, 0.1]], observation_labels=["a", "b", "c"])
    with pytest.warns(UserWarning, match="nats likelier"):
        row = om.parameter_intervals(model, data, level=0.9).iloc[2]
    right = binomtest(7, 40).proportion_ci(0.9, "wilson")
    np.testing.assert_allclose([row.estimate, row.low, row.high], [0.6, *right], atol=0.004)


def test_a_large_model_is_refused():
    model = om.POMDP([1], [[[1]]], np.full((1, 5000), 1 / 5000))
    with pytest.raises(ValueError, match="limit is 4,000"):
        om.parameter_intervals(model, om.Episodes.from_sequences([[0]]))
