"""The test of whether a model has too few states."""

import jax
import numpy as np
import pytest
from oracles import FORMS, random_model

import omle_jax as om
from omle_jax.inference.residuals import too_few_states

KEY = jax.random.key(0)


@pytest.mark.parametrize("form", FORMS)
def test_the_true_model_passes(form):
    for seed in range(5):
        truth = random_model(seed, form=form)
        assert not too_few_states(truth, om.simulate(truth, episodes=2000, horizon=8, key=KEY))


def test_a_model_without_memory_fails_where_the_symbols_have_it():
    coin = om.POMDP([1], [[[1]]], [[0.5, 0.5]])
    rng = np.random.default_rng(0)
    sticky = np.cumsum(rng.random((200, 10)) < 0.3, 1) % 2
    assert too_few_states(coin, om.Episodes.from_sequences(sticky))
    # Each symbol is the parity of the two before it, which no single lag shows.
    parity = rng.integers(2, size=(200, 10))
    for step in range(2, 10):
        parity[:, step] = parity[:, step - 1] ^ parity[:, step - 2] ^ (rng.random(200) < 0.2)
    assert too_few_states(coin, om.Episodes.from_sequences(parity))
    assert not too_few_states(coin, om.Episodes.from_sequences(rng.integers(2, size=(200, 10))))
    assert not too_few_states(coin, om.Episodes.from_sequences([[0]]))
