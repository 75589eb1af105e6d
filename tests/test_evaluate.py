"""The value of a policy with cycles, on the host and under JAX."""

import itertools
import math
import tracemalloc

import jax
import numpy as np
import pytest
from oracles import FORMS
from planning_oracles import KINDS, cyclic_value, varied_model

import omle_jax as om
from omle_jax.base.arrays import replaced
from omle_jax.planning import evaluation


def stochastic_policy(spaces, nodes=5):
    rng, (seen, paid, _) = np.random.default_rng(0), spaces.symbol_shape
    probs = rng.dirichlet(np.ones(len(spaces.actions)), (1, nodes))
    probs[0, 0] = np.eye(len(spaces.actions))[0]
    opening = np.repeat([[0], [3]], seen + 1, 1)
    successor = rng.integers(nodes, size=(1, nodes, len(spaces.actions), seen + 1, paid))
    return om.Policy(np.array([0.25, 0.75]), opening, probs, successor, spaces)


@pytest.mark.parametrize(("form", "kind"), list(itertools.product(FORMS, KINDS)))
def test_on_the_host(form, kind):
    for seed, sparse in enumerate([False, True]):
        model = replaced(varied_model(seed, form, kind, sparse=sparse), discount=0.5)
        policy = stochastic_policy(model.spaces)
        for horizon in 1, 2, 7, math.inf:
            right = cyclic_value(model, policy, min(horizon, 30))
            assert om.evaluate(model, policy, horizon=horizon) == pytest.approx(right, abs=1e-5)


@pytest.mark.parametrize(("form", "horizon"), [("move", 7), ("action", math.inf), ("state", 1)])
def test_a_chain_too_large_for_the_host_goes_in_blocks_of_nodes(form, horizon, monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_EDGES", -1)
    monkeypatch.setattr(evaluation, "_MOST_LOOKED_UP", 100)
    model = replaced(varied_model(0, form, "emitted"), discount=0.5)
    policy = stochastic_policy(model.spaces, 11)
    right = cyclic_value(model, policy, min(horizon, 30))
    assert om.evaluate(model, policy, horizon=horizon) == pytest.approx(right, abs=1e-5)


def test_memory_follows_what_can_be_reached_and_not_the_horizon():
    """Every twentieth state of a ring pays, and the policy moves at every other step."""
    at, node = np.eye(200), np.arange(4000)
    model = om.POMDP(at[0], [np.roll(at, 1, 1), at], np.eye(20)[np.arange(200) % 20])
    successor = np.broadcast_to((node + 1)[None, :, None, None, None] % 4000, (1, 4000, 1, 21, 1))
    probs, opening = np.eye(2)[None, node % 2], np.zeros((1, 21), int)
    policy = om.Policy(np.ones(1), opening, probs, successor, model.spaces)
    task = {"reward": np.eye(20)[0], "horizon": 400}
    om.evaluate(model, policy, **task | {"horizon": 2})  # which loads SciPy
    tracemalloc.start()
    value, peak = om.evaluate(model, policy, **task), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value == 21 and peak < 2e7
    traced = jax.jit(lambda model, policy: om.evaluate(model, policy, **task))
    assert traced.lower(model, policy).compile().memory_analysis().temp_size_in_bytes < 5e7
