import itertools
import re

import jax
import numpy as np
import pytest
from oracles import FORMS, random_model, random_tables
from planning_oracles import KINDS, optimal_value, varied_model

import omle_jax as om
from omle_jax.formats import pomdp_writer


def blind_start(seed=0, states=3, actions=2, observations=2, **extra):
    """A model that the format holds as it is."""
    tables = random_tables(seed, states, actions, observations, "action")
    del tables["first_emission"]
    return om.POMDP(**tables, **extra)


def assert_same(read, model):
    assert jax.tree.structure(read) == jax.tree.structure(model)
    for got, expected in zip(jax.tree.leaves(read), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_a_round_trip_changes_no_bit(tmp_path, tolerance):
    for seed, varies in enumerate(itertools.product([0, 1], repeat=4)):
        rng = np.random.default_rng(seed)
        shape = np.where(varies, (2, 3, 3, 2), 1)
        paid = rng.normal(size=shape) * 10.0 ** rng.integers(-20, 20, shape)
        model = blind_start(seed, hidden_reward=paid, discount=0.9, state_labels=["a", "b-1", "c_"])
        assert om.write_pomdp(model, tmp_path / "model.POMDP") == []
        assert_same(om.read_pomdp(tmp_path / "model.POMDP"), model)


def test_every_public_model_survives_a_round_trip(public_data, tmp_path):
    paths = [path for path in (public_data / "pomdp").iterdir() if path.suffix.lower() == ".pomdp"]
    assert len(paths) == 30
    for path in paths:
        model = om.read_pomdp(path)
        om.write_pomdp(model, tmp_path / path.name)
        assert_same(om.read_pomdp(tmp_path / path.name), model)


@pytest.mark.parametrize(("form", "kind"), list(itertools.product(FORMS, KINDS)))
def test_conversions_keep_the_optimal_value(form, kind, tmp_path):
    path = tmp_path / "model.POMDP"
    for seed, (stepwise, first, sparse) in enumerate(itertools.product([False, True], repeat=3)):
        model = varied_model(seed, form, kind, stepwise, 3, first, sparse)
        om.write_pomdp(model, path, opening_step=True)
        read = om.read_pomdp(path, horizon=3 + model.first_seen)
        assert om.plan(read, tolerance=1e-7).value == pytest.approx(optimal_value(model), abs=1e-5)


@pytest.mark.parametrize("first_pays", [0, 0.5])
def test_a_terminal_state_pays_once(first_pays, tmp_path):
    model = om.POMDP(
        [1, 0], [[[0.5, 0.5], [0, 1]]], np.eye(2), [first_pays, 10], terminal=[1], discount=0.9
    )
    notes = om.write_pomdp(model, tmp_path / "model.POMDP")
    assert any("absorb" in note for note in notes)
    expected = first_pays + (5 + first_pays / 2) * (1 - 0.45**20) / (1 - 0.45)
    assert om.plan(om.read_pomdp(tmp_path / "model.POMDP", 20)).value == pytest.approx(expected)


def test_an_informative_first_observation_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(ValueError, match="first observation.*opening_step=True"):
        om.write_pomdp(random_model(0, reward=[0, 1, 2]), tmp_path / "model.POMDP")
    assert not list(tmp_path.iterdir())


def test_a_conversion_past_the_limits_is_refused(tmp_path):
    model = om.POMDP([1, 0], [np.eye(2)], np.eye(2), np.arange(40_002).reshape(-1, 2))
    with pytest.raises(ValueError, match="only with 40,002 states"):
        om.write_pomdp(model, tmp_path / "model.POMDP")


def test_illegal_labels_are_mapped_visibly(tmp_path):
    labels = ["a b", "a_b", "R", 1.5, -1, "é\nT: * uniform", ("x", 2), "", "a.b"]
    model = blind_start(states=9, state_labels=labels, action_labels=[1, 0])
    notes = om.write_pomdp(model, tmp_path / "model.POMDP")
    read = om.read_pomdp(tmp_path / "model.POMDP")
    np.testing.assert_array_equal(read.transition, model.transition)
    assert read.state_labels[:5] == ("a_b_2", "a_b", "s_R", "s_1_5", "s_-1")
    assert read.spaces.actions == ("a_1", "a_0")
    assert all(re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) for name in read.state_labels)
    assert len(notes) == 10 and "The state 'a b' is written as a_b_2." in notes
    text = (tmp_path / "model.POMDP").read_text("ascii")
    assert all(f"# {note}\n" in text for note in notes)


def test_rows_are_written_within_the_sum_that_other_tools_demand(tmp_path):
    model = om.POMDP([0.5, 0.49995], [np.eye(2)], np.ones((2, 1)))
    om.write_pomdp(model, tmp_path / "model.POMDP")
    start = re.search(r"start: (.*)", (tmp_path / "model.POMDP").read_text())[1]
    assert sum(map(float, start.split())) == pytest.approx(1, abs=1e-6)


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "model.POMDP"
    path.write_text("the old file")
    monkeypatch.setattr(pomdp_writer, "MAX_BYTES", 150)
    with pytest.raises(ValueError, match="past the limit"):
        om.write_pomdp(blind_start(), path, overwrite=True)
    assert path.read_text() == "the old file" and list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="is a folder"):
        om.write_pomdp(blind_start(), tmp_path)
    with pytest.raises(ValueError, match="does not exist"):
        om.write_pomdp(blind_start(), tmp_path / "absent" / "model.POMDP")
