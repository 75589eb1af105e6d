"""The package as a layer in a user's own traced program."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import path_probabilities, random_model

import omle_jax as om
from omle_jax.base.arrays import replaced

MODEL = random_model(0)
SEEN, TAKEN = np.array([[0, 2, 1], [1, -1, 2], [2, 0, -1]]), np.array([[1, 0], [0, 1], [1, -1]])
DATA = om.Episodes.from_sequences(SEEN, TAKEN)


def test_a_belief_is_updated_under_jit_and_vmap():
    def last(seen, taken):
        def step(belief, pair):
            return om.update_belief(MODEL, belief, *pair), None

        first = om.update_belief(MODEL, None, None, seen[0])
        return jax.lax.scan(step, first, (taken, seen[1:]))[0]

    right = [path_probabilities(MODEL, SEEN[n], TAKEN[n]).sum((0, 1)) for n in (0, 1)]
    found = jax.jit(jax.vmap(last))(SEEN[:2], TAKEN[:2])
    np.testing.assert_allclose(found, right / np.sum(right, 1, keepdims=True), atol=1e-6)
    tiger = om.problems.tiger()
    heard = jax.jit(lambda belief: om.update_belief(tiger, belief, "listen", "tiger-left"))
    np.testing.assert_allclose(heard(jnp.array([0.5, 0.5])), [0.85, 0.15], atol=1e-6)


def test_episodes_are_made_from_traced_arrays():
    def scores(seen, taken, lengths=None):
        return om.log_likelihood(MODEL, om.Episodes.from_sequences(seen, taken, lengths=lengths))

    right = om.log_likelihood(MODEL, DATA)
    np.testing.assert_allclose(jax.jit(scores)(SEEN, TAKEN), right, rtol=1e-6)
    junk = np.where(np.arange(3) < [[3], [3], [2]], SEEN, 1), abs(TAKEN), np.array([3, 3, 2])
    np.testing.assert_allclose(jax.jit(scores)(*junk), right, rtol=1e-6)
    with pytest.raises(ValueError, match=r"actions has shape \[3, 3\], not \[3, 2\]"):
        jax.jit(scores)(SEEN, SEEN)


def test_a_traced_minibatch_is_those_episodes():
    lopsided = om.Episodes.from_sequences([[0, 1]] * 600 + [[2, 1] * 1000], ids=range(601))
    assert lopsided.ragged
    for data, chosen in ((DATA, np.array([2, 0, 2])), (lopsided, np.array([600, 7]))):
        for picked in (jax.jit(lambda d, i: d[i])(data, chosen), jax.jit(data.__getitem__)(chosen)):
            np.testing.assert_array_equal(picked.observations, data.observations[chosen])
            np.testing.assert_array_equal(picked.actions, data.actions[chosen])
            np.testing.assert_array_equal(picked.steps, data.steps[chosen])


@pytest.mark.parametrize("function", [om.filter_beliefs, om.smooth_beliefs, om.predict])
def test_each_filter_has_a_gradient_even_with_exact_zeros(function):
    def output(stay):
        moves = jnp.array([[stay, 1 - stay, 0], [0, 1, 0], [0, 0, 1]])
        model = replaced(MODEL, initial=jnp.array([1.0, 0, 0]), transition=jnp.stack([moves] * 2))
        return (function(model, DATA) ** 2).sum()

    right = float(output(0.61) - output(0.59)) / 0.02
    assert jax.grad(output)(0.6) == pytest.approx(right, rel=2e-3)


def test_log_emissions_stand_for_the_emission():
    logs = np.where(SEEN[..., None] < 0, 0, np.log(MODEL.emission).T[SEEN]) - 300
    bare, inside = om.POMDP(MODEL.initial, MODEL.transition, None), DATA.steps + 1
    found = om.log_likelihood(bare, DATA, log_emissions=logs)
    np.testing.assert_allclose(found, om.log_likelihood(MODEL, DATA) - 300 * inside, rtol=1e-6)
    smoothed = om.smooth_beliefs(MODEL, DATA)
    np.testing.assert_allclose(
        om.smooth_beliefs(bare, DATA, log_emissions=logs), smoothed, atol=1e-4
    )
    slopes = jax.grad(lambda logs: om.log_likelihood(bare, DATA, log_emissions=logs).sum())(logs)
    np.testing.assert_allclose(slopes, smoothed, atol=1e-4)
    live = om.update_belief(bare, None, None, None, log_emissions=logs[0, 0])
    np.testing.assert_allclose(live, om.filter_beliefs(MODEL, DATA)[0, 0], atol=1e-4)
    with pytest.raises(ValueError, match=r"must be \[N, L \+ 1, S\] = \[3, 3, 3\]"):
        om.log_likelihood(bare, DATA, log_emissions=logs[:, 1:])


def test_the_example_trains_an_encoder():
    script = Path(__file__).parents[1] / "examples" / "encoder.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert float(done.stdout.split()[-1]) > 0.9
