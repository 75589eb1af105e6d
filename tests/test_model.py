import chex
import jax
import numpy as np
import pandas as pd
import pytest
from oracles import FORMS, random_model, random_tables

import omle_jax as om
from omle_jax.model.pomdp import with_task
from omle_jax.model.spaces import as_reward_values, positions

TABLES = {"initial": [1, 0], "transition": [np.eye(2)] * 3, "emission": np.full((2, 4), 0.25)}
TASK = {"observations": ["dry", "wet"], "actions": 3, "horizon": 2}


@pytest.mark.parametrize("horizon", [None, 1, 4])
@pytest.mark.parametrize("form", FORMS)
def test_tables_come_back_as_given(form, horizon, tolerance):
    tables = random_tables(0, form=form, horizon=horizon)
    model = om.POMDP(**tables)
    for name in ("initial", "transition", "emission"):
        assert getattr(model, name).shape == tables[name].shape
        np.testing.assert_allclose(getattr(model, name), tables[name], rtol=tolerance)
    assert (model.states, model.horizon, model.stationary) == (3, horizon, horizon is None)
    assert model.first_seen == (form != "move")


def test_a_shape_never_decides_the_emission_form():
    tables = TABLES | {"emission": np.full((3, 2, 4), 0.25)}
    assert om.POMDP(**tables).horizon == 2
    assert om.POMDP(**tables, emission_given="action").stationary


def test_changing_the_given_array_later_leaves_the_model_alone():
    initial = np.array([1, 0], np.float32)
    model = om.POMDP(**TABLES | {"initial": initial})
    initial[:] = 7
    assert model.initial.tolist() == [1, 0]


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_rewards_by_label(kind):
    labels = ["a", "b", np.int64(7), "d"]
    model = om.POMDP(**TABLES, reward=kind({7: 2.0, "a": -1.0}), observation_labels=labels)
    assert model.reward.tolist() == [-1, 0, 2, 0]
    assert repr(model.spaces.observations) == "('a', 'b', 7, 'd')"


@pytest.mark.parametrize("terminal", ["end", ["end"], {"end"}])
def test_terminal_states_are_given_by_label(terminal):
    assert om.POMDP(**TABLES, state_labels=["go", "end"], terminal=terminal).terminal == (1,)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"initial": [0.5, 0.4]}, "initial sums to 0.9, not 1"),
        ({"transition": [np.eye(2), [[1, 0], [0.5, 0.6]]]}, r"transition\[1, 1\] sums to 1.1"),
        ({"initial": [1.5, -0.5]}, r"initial\[1\] is -0.5, a negative probability"),
        ({"emission": [[1, 0], [np.nan, 1]]}, r"emission\[1, 0\] is nan"),
        ({"reward": [0, 0, np.inf, 0]}, r"reward\[2\] is inf"),
        ({"emission": [[1, 0], [1]]}, "emission must be a rectangular array"),
        ({"transition": np.eye(2)}, r"transition has shape \[2, 2\], but must be \[A, S, S\]"),
        ({"emission": np.eye(3)}, r"emission has shape \[3, 3\].* S = 2"),
        ({"initial": []}, r"initial has shape \[0\]"),
        ({"reward": [1, 2]}, r"reward has shape \[2\].* O = 4"),
        ({"reward": np.ones((3, 4)), "horizon": 3}, "reward has shape .* horizon = 3"),
        ({"reward": {"win": 1}}, "reward names 'win', which is not among"),
        ({"hidden_reward": np.ones((2, 2))}, "hidden_reward has shape .* A = 3"),
        ({"hidden_reward": np.ones((3, 2)), "reward": np.ones(4)}, "cannot be combined"),
        ({"horizon": 0}, "horizon must be a whole number of at least 1"),
        ({"horizon": 2.5}, "horizon must be a whole number"),
        ({"horizon": 10**12}, "the limit is 100,000"),
        ({"discount": 1.5}, "discount must be a number from 0 to 1"),
        ({"discount": np.nan}, "discount must be a number"),
        ({"emission_given": "step"}, "emission_given must be"),
        ({"first_emission": np.eye(2)}, "first_emission needs"),
        ({"terminal": [5]}, "terminal names 5"),
        ({"terminal": [0]}, r"initial\[0\] is positive, but state 0 is terminal"),
        ({"state_labels": ["a"]}, "state_labels has 1 entries, but the tables have 2"),
        ({"state_labels": ["a", "a"]}, "holds 'a' more than once"),
        ({"state_labels": ["a", None]}, "cannot hold None"),
        ({"state_labels": ["a", np.nan]}, "cannot hold nan"),
        ({"state_labels": "ab"}, "must be a list of labels"),
        ({"state_labels": {"a", "b"}}, "must be a list of labels, in order"),
        ({"reward_values": [1, 0]}, "distinct and rising"),
        ({"reward_values": [0.3, 0.1 + 0.2]}, "distinct and rising"),
        ({"reward_values": [0, 1, 2]}, "a multiple of 3"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        om.POMDP(**TABLES | change)


def test_two_models_of_one_shape_share_one_trace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def first_reward(model):
        return model.discount * (model.initial[:, None] * model.emission)[:, 1].sum()

    for seed, discount in ((0, 1), (1, 0.5)):
        labels = ["x", "y", "z"]
        model = random_model(seed, reward={"y": 1}, discount=discount, observation_labels=labels)
        expected = discount * np.asarray(model.initial) @ np.asarray(model.emission)[:, 1]
        np.testing.assert_allclose(first_reward(model), expected, rtol=1e-5)


def test_a_model_can_be_built_from_traced_values():
    def mass(p):
        return om.POMDP(**TABLES | {"initial": [p**2, 1 - p**2]}).initial[0]

    assert float(jax.jit(jax.grad(mass))(0.25)) == 0.5


def test_a_callers_task_replaces_the_models():
    model = random_model(0, horizon=4, hidden_reward=np.ones((2, 3)))
    short = with_task(model, 2, 0.5, {1: 3})
    assert (short.horizon, short.discount, short.hidden_reward) == (2, 0.5, None)
    assert short.reward.tolist() == [0, 3, 0]
    np.testing.assert_array_equal(short.emission, np.asarray(model.emission)[:3])
    with pytest.raises(ValueError, match="covers only 4 actions"):
        with_task(model, 5)
    with pytest.raises(ValueError, match="no horizon; pass horizon="):
        with_task(random_model(0))


@pytest.mark.parametrize(
    "source, target, expected",
    [
        (("b", "a", "c"), ("a", "b"), [1, 0, -1]),
        (range(2), ("a", "b", "c"), [0, 1]),
        ((0, 1), ("a", "b"), [0, 1]),
        ((1, 2), ("a", "b"), [-1, -1]),
        ((2, 0), range(3), [2, 0]),
    ],
)
def test_labels_match_by_value_and_plain_indices_by_position(source, target, expected):
    assert positions(source, target).tolist() == expected


def test_reward_values_are_free_of_rounding_noise():
    assert as_reward_values(np.array([0.1, -0.0, 0.1], np.float32)) == (0.0, 0.1)
    assert as_reward_values([0.1 + 0.2, 0.3, -2]) == (-2.0, 0.3)


def test_a_task_holds_spaces_and_rewards():
    assert om.Task(**TASK, reward={"wet": 2}).reward.tolist() == [0, 2]
    spaces = om.Task(**TASK, reward_values=[10, -1], ends=True).spaces
    assert (spaces.actions, spaces.rewards, spaces.symbols) == (range(3), (-1, 10), 8)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"reward": [1, 2, 3]}, "reward has shape"),
        ({"reward_values": []}, "must be a list of numbers"),
        ({"reward_values": [np.nan]}, "must be finite"),
        ({"reward": [0, 1], "actions": 0}, "actions is empty"),
        ({"reward": [0, 1], "episodes": 0}, "episodes must be a whole number"),
    ],
)
def test_a_bad_task_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        om.Task(**TASK | change)


def test_summaries_are_short_and_keep_labels_as_text():
    model = random_model(0, states=50, action_labels=["<b>", "$1"], state_labels=range(1, 51))
    assert "['<b>', '$1']" in repr(model) and len(repr(model)) < 500
    assert "&lt;b&gt;" in model._repr_html_() and "<b>" not in model._repr_html_()
