import errno
import io
import itertools
import json
import os
import zipfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import FORMS, random_model

import omle_jax as om
from omle_jax.base.arrays import replaced
from omle_jax.data.columns import Columns, positions_within
from omle_jax.data.frames import RowIndex
from omle_jax.learners.protocol import History, Run
from omle_jax.model.spaces import Spaces
from omle_jax.storage.archive import read_archive, write_archive

SAVED = Path(__file__).parent / "saved"


def examples():
    """What the version-1 files in tests/saved hold. Neither they nor these values may change."""
    model = om.POMDP(
        [0.25, 0.75, 0],
        [[[0.5, 0.25, 0.25], [0, 1, 0], [0, 0, 1]], np.eye(3)],
        [[[1, 0], [0.5, 0.5], [0, 1]]] * 2,
        horizon=2,
        discount=0.5,
        emission_given="action",
        first_emission=[[1, 0], [0, 1], [0, 1]],
        hidden_reward=[[1, 2, 0], [-4, 8, 0]],
        terminal=["end"],
        state_labels=["a", "b", "end"],
        action_labels=["wait", "gö"],
        observation_labels=[7, (1.5, ("x", True))],
    )
    policy = om.Policy.mixture(
        [om.Policy.from_actions(model.spaces, ["gö", "wait"]), om.Policy.uniform(model.spaces, 2)]
    )
    data = om.Episodes.from_sequences(
        [[0, -1, 1], [1, 1]],
        [[1, 0], [0]],
        rewards=[[-4, np.nan], [2]],
        terminated=[False, True],
        observation_labels=model.spaces.observations,
        action_labels=model.spaces.actions,
        ids=["007", 7],
    )
    history = History([{"round": 0, "gap": np.nan}, {"round": 1, "return": -np.inf, "beta": 2.0}])
    run = Run(policy, model, data, history, 1.25)
    return {"model": model, "policy": policy, "episodes": data, "run": run}


def examples_2():
    """The same for version 2, which adds channels, costs, ragged logs, cycles and open spaces."""
    labels = {"mood": ["bad", "good"], "pulse": ["(-inf, 60]", "(60, inf]"]}
    halves, sure = [[[0.5, 0.5]], [[0.25, 0.75]]], [[[1, 0]], [[0, 1]]]
    model = om.POMDP(
        [1],
        [[[1]], [[1]]],
        {"mood": halves, "pulse": sure, "reward": halves, "ended": sure},
        reward={"mood": {"good": 2}},
        emission_given="action",
        first_emission={"mood": [[1, 0]], "pulse": [[0, 1]]},
        cost={"visit": 0.25},
        action_labels=["wait", "visit"],
        observation_labels=labels,
        reward_values=[0, 1],
        ends=True,
    )
    found = Spaces((("door", 1),), ("wait", "visit"), (0.0, 1.0), False, None, True, True)
    policy = om.Policy(
        np.ones(1, np.float32),
        np.zeros((1, 2), np.int32),
        np.eye(2, dtype=np.float32)[None],
        np.array([1] * 4 + [0] * 4, np.int32).reshape(1, 2, 1, 2, 2),
        found,
    )
    steps = np.array([2000] + [1] * 600, np.int32)
    seen = (np.arange(2 * 3201, dtype=np.int32) % 3 - 1).reshape(-1, 2)
    rows = Columns(seen, np.ones(2600, np.int32), np.zeros(2600))
    index = RowIndex(
        (("site", ""), ("day", "date")),
        positions_within(steps + 1).astype(np.int32),
        np.arange(2001),
        "int64",
    )
    data = om.Episodes.from_rows(rows, steps, np.zeros(601, np.int8), model.spaces, None, index)
    run = Run(
        policy, model, data[1:3], History([{"round": 0, "states": 1}]), None, "too few states"
    )
    return {"model": model, "policy": policy, "episodes": data, "run": run}


def examples_3():
    """The same for version 3, which adds measurements, covariates, masks and hidden paths."""
    model = om.POMDP(
        [0.25, 0.75],
        [[[0.5, 0.5], [0.125, 0.875]]],
        {
            "pulse": om.Gaussian([1e9 + 0.5, 80], [2, 4]),
            "mood": [[0.5, 0.5], [0, 1]],
            "falls": om.Poisson([0.5, 3]),
        },
        reward={"falls": -2},
        observation_labels={"mood": ["bad", "good"]},
        slopes={"transition": {"dose": [0, 0.5]}, "initial": {"sex": {"f": 0, "m": [0, -1]}}},
        origin={"dose": 2},
    )
    data = om.Episodes(
        np.array([[[0, 1, -1], [0, -1, 0]]], np.int32),
        np.zeros((1, 1), np.int32),
        np.ones(1, np.int32),
        np.full(1, -1, np.int8),
        model.spaces,
        masks=np.ones((1, 1, 1), bool),
        measurements=np.array([[[1e9 + 0.25, np.nan], [79.5, 4]]]),
        covariates=np.array([[[1, 2.5], [1, 0.1]]]),
        states=np.array([[0, 1]], np.int32),
    )
    policy = examples_2()["policy"]
    run = Run(policy, model, data, History([{"round": 1}]), 0.5, "a status")
    return {"model": model, "policy": policy, "episodes": data, "run": run}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, Run):
        assert repr(list(found.history)) == repr(list(expected.history))
        assert (found.value, found.status) == (expected.value, expected.status)
        for name in ("policy", "model", "data"):
            assert_same(getattr(found, name), getattr(expected, name))
        return
    if isinstance(expected, om.Episodes):
        np.testing.assert_equal(found.index.to_record(), expected.index.to_record())
    # The text tells 1 from 1.0 and True, which compare equal.
    assert str(jax.tree.structure(found)) == str(jax.tree.structure(expected))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def rewritten(path, manifest=lambda manifest: None, **arrays):
    """Edit a saved file, leaving a sound zip."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    parsed = json.loads(members["manifest.json"])
    manifest(parsed)
    members["manifest.json"] = json.dumps(parsed)
    for name, array in arrays.items():
        np.save(buffer := io.BytesIO(), array)
        members[f"{parsed['content']['kind']}/{name}.npy"] = buffer.getvalue()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "thing.omle"


@pytest.mark.parametrize("kind", ["model", "policy", "episodes", "run"])
def test_files_of_every_version_open(kind):
    assert_same(om.load(SAVED / f"{kind}-v1.omle"), examples()[kind])
    assert_same(om.load(SAVED / f"{kind}-v2.omle"), examples_2()[kind])
    assert_same(om.load(SAVED / f"{kind}-v3.omle"), examples_3()[kind])


def test_a_version_2_log_and_its_fit_give_the_answers_that_they_gave():
    data, model = om.load(SAVED / "log-v2.omle"), om.load(SAVED / "fitted-v2.omle")
    np.testing.assert_allclose(om.log_likelihood(model, data), [-3.498595, -1.138832], rtol=1e-5)
    decoded = om.decode(model, data)
    assert decoded["step"].dt.day.tolist() == [1, 8, 15, 22, 1, 8]
    assert (decoded["site"].iloc[-1], decoded["ward"].iloc[-1]) == ("b", 2)
    assert decoded["state"].tolist() == [0, 1, 1, 0, 1, 1]


def test_every_kind_comes_back_the_same(path, tolerance):
    things = examples()
    unfinished = Run(None, None, things["episodes"][:0], History())
    models = [
        random_model(0, form=f, horizon=h, reward=[0, 1, 2]) for f in FORMS for h in (None, 2)
    ]
    symbols = random_model(0, observations=8, form="move", reward_values=[-1, 0.1], ends=True)
    typed = random_model(0, observation_labels=[1.0, "1", False], action_labels=[0, 1])
    models.append(random_model(0, first_unseen=True))
    bare = om.Episodes.from_sequences([[0]])
    for thing in (
        *things.values(),
        *examples_2().values(),
        *examples_3().values(),
        unfinished,
        *models,
        symbols,
        typed,
        bare,
    ):
        om.save(thing, path, overwrite=True)
        assert_same(om.load(path), thing)


def test_precision_is_kept_as_far_as_the_setting_allows(path):
    om.save(random_model(0), path)
    with jax.enable_x64(True):
        assert om.load(path).transition.dtype == np.float32
        om.save(random_model(0), path)
    assert_same(om.load(path), random_model(0))


def test_rows_saved_with_few_digits_open_as_distributions(path):
    om.save(examples()["model"], path)
    rewritten(path, initial=np.array([0.33333, 0.66666, 0], np.float32))
    np.testing.assert_allclose(om.load(path).initial, [1 / 3, 2 / 3, 0], rtol=2e-7)


def test_extras_travel_beside_the_thing(path):
    run, key = examples()["run"], np.array([1, 2], np.uint32)
    extras = {"settings": {"array": "x", "kind": [1, None]}, "beta": np.float32(0.5)}
    write_archive(run, path, extras, {"state/key": key, "../n": np.int8(3)})
    thing, found, arrays = read_archive(path)
    assert_same(thing, run)
    assert_same(om.load(path), run)
    assert found == extras and arrays["../n"] == 3
    np.testing.assert_array_equal(arrays["state/key"], key, strict=True)


def test_a_folder_opens_as_its_run_or_model(tmp_path):
    with pytest.raises(ValueError, match="neither run.omle nor model.omle"):
        om.load(tmp_path)
    for kind in ("model", "run"):
        om.save(examples()[kind], tmp_path / "new" / f"{kind}.omle")
        assert_same(om.load(tmp_path / "new"), examples()[kind])
    with pytest.raises(ValueError, match="is a folder"):
        om.save(examples()["model"], tmp_path)


def test_no_writer_replaces_a_run_or_a_file_of_another_kind_unasked(tmp_path):
    things, tiger = examples(), om.problems.tiger()
    planned = om.plan(tiger, horizon=np.inf, discount=0.5)
    writers = {f"{kind}.omle": partial(om.save, thing) for kind, thing in things.items()}
    writers["tiger.POMDP"] = partial(om.write_pomdp, tiger)
    for name in ("a.json", "a.alpha", "a.pg", "a.policy"):
        writers[name] = partial(om.write_policy, planned)
    contents = {"log": b"id,y\n1,a\n", "numbers": b"1\n2\n3\n", "settings": b"states: 2\n"}
    for name, write in writers.items():
        (tmp_path / name).touch()
        write(tmp_path / name)
        contents[name] = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match="exists; pass overwrite=True"):
            write(tmp_path / name, overwrite=False)
    for (name, write), (other, content) in itertools.product(writers.items(), contents.items()):
        (path := tmp_path / name).write_bytes(content)
        if other == name != "run.omle":
            write(path)
            continue
        with pytest.raises(ValueError, match="another kind of file; pass overwrite=True"):
            write(path)
        assert path.read_bytes() == content
        if other == "run.omle":
            write(path, overwrite=True)


@pytest.mark.parametrize("failing", [(os, "fsync"), (np.lib.format, "write_array")])
def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch, failing):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    om.save(examples()["model"], path)
    monkeypatch.setattr(*failing, full)
    with pytest.raises(OSError, match="cannot write .*thing.omle: No space.*unchanged"):
        om.save(examples()["run"], path, overwrite=True)
    assert list(path.parent.iterdir()) == [path]
    assert_same(om.load(path), examples()["model"])


def test_what_could_not_be_loaded_is_not_saved(path):
    model = random_model(0)
    for thing, message in [
        ({"a": 1}, "not a dict"),
        (random_model(0, action_labels=[b"x", b"y"]), "the label b'x' cannot be saved"),
        (replaced(model, initial=np.full(3, np.nan)), r"not saved: initial\[0\] is nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            om.save(thing, path)
    assert not list(path.parent.iterdir())


def test_a_cut_or_flipped_file_is_refused_or_unharmed(path):
    data = examples()["episodes"]
    om.save(data, path)
    whole, refused = path.read_bytes(), 0
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="thing.omle is damaged"):
            om.load(path)
    rng = np.random.default_rng(0)
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            found = om.load(path)
        except ValueError as error:
            assert "thing.omle" in str(error)
            refused += 1
        else:  # Dates, and the second copy of each size, do not bear on the contents.
            assert_same(found, data)
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    "kind, arrays, message",
    [
        ("model", {"initial": [0.5, 0.4, 0.0]}, "initial sums to 0.9"),
        ("model", {"transition": np.eye(3)}, "transition has shape"),
        ("model", {"initial": np.array([{}, 1, 2])}, "allow_pickle"),
        ("policy", {"opening": np.full((2, 3), 2)}, "opening holds values out of range"),
        ("policy", {"weights": [1.0]}, "opening is int32 of shape"),
        ("policy", {"weights": [np.nan, 1.0]}, "weights holds values out of range"),
        ("episodes", {"steps": [2, 2]}, "actions has a gap"),
        ("episodes", {"observations": np.full((2, 3), 2)}, "observations holds values out"),
        ("episodes", {"rewards": np.ones((2, 2))}, "not among reward_values"),
    ],
)
def test_inconsistent_arrays_are_damage(path, kind, arrays, message):
    om.save(examples()[kind], path)
    rewritten(path, **arrays)
    with pytest.raises(ValueError, match=f"is damaged.*{message}"):
        om.load(path)


def test_newer_foreign_and_missing_files(path):
    with pytest.raises(ValueError, match="cannot read .*thing.omle"):
        om.load(path)
    om.save(examples()["run"], path)
    rewritten(path, lambda manifest: manifest.update(version=4))
    with pytest.raises(ValueError, match="version 4, from a newer omle_jax"):
        om.load(path)
    with pytest.raises(ValueError, match="holds a saved run"):
        om.save(examples()["run"], path)
    np.savez(other := io.BytesIO(), x=np.ones(3))
    for content in (b"discount: 0.95\n", other.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a file that omle_jax saved"):
            om.load(path)
