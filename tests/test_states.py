"""A learner's state comes back exactly, or not at all."""

import collections
import json

import jax
import numpy as np
import pytest
from bandits import Bandit

import omle_jax as om
from omle_jax.model.policy import Node
from omle_jax.storage.states import decode_state, encode_state


def through_json(state, before=None, after=None):
    saved, arrays = encode_state(state, before)
    return decode_state(json.loads(json.dumps(saved)), arrays, after)


def test_values_and_their_types_come_back():
    model = om.problems.tiger(horizon=2)
    state = {
        "plain": [None, True, 2**70, 0.1, -np.inf, "tuple", ("list", []), {(1, "a"): range(3)}],
        "arrays": (
            np.float32(0.1),
            np.array(3),
            np.zeros((0, 2), bool),
            jax.device_put(np.ones(2)),
        ),
        "ours": [model, om.Policy.uniform(model.spaces, 2), Node(1, 2, 3)],
        "data": om.simulate(model, episodes=3, key=jax.random.key(0)),
    }
    (leaves, tree), (found, found_tree) = map(jax.tree.flatten, (state, through_json(state)))
    assert tree == found_tree
    for leaf, copy in zip(leaves, found, strict=True):
        assert type(leaf) is type(copy)
        np.testing.assert_array_equal(leaf, copy, strict=True)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_keep_their_kind(impl):
    key = jax.random.key(5, impl=impl)
    assert through_json([key])[0] == key


def test_a_mesh_stands_for_the_current_one():
    old, new = (jax.sharding.Mesh(np.array(jax.devices()[:1]), (name,)) for name in "ab")
    task = om.Task(observations=2, actions=2, horizon=2, reward=[0, 1], mesh=old)
    assert through_json(task, old, new).mesh == new
    assert through_json(task, old, None) is None


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "foreign",
    [Bandit(), np.random.default_rng(0), collections.Counter(), np.array([None]), print, LOOP],
)
def test_anything_else_is_left_out(foreign):
    assert encode_state({"ours": np.ones(2), "theirs": foreign}, None) == (None, {})


@pytest.mark.parametrize(
    "tree",
    [
        ["record", ["bandits", "Bandit", {"each": 1}]],
        ["record", ["omle_jax.storage.states", "Mesh", {}]],
        ["record", ["omle_jax.model.policy", "Node", {"step": 1}]],
        ["record", ["omle_jax.gone", "State", {}]],
        ["numpy", "missing"],
        ["unknown", 1],
    ],
)
def test_a_state_that_this_version_did_not_write_is_left_out(tree):
    saved = {**encode_state(1, None)[0], "tree": tree}
    assert decode_state(saved, {}, None) is None
