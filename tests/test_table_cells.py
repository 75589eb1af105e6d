"""What the reader makes of cells: missing codes, types, bins, channels and episode names."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from logs import contents, read, seen

import omle_jax as om

PLAIN = {"episode": "id", "observation": "y"}
LEVELS = ("low", "medium", "high")


def column(cells, **keywords):
    return read(pd.DataFrame({"id": 1, "y": cells}), **PLAIN, **keywords)


def test_na_is_not_observed_with_one_warning():
    text = '"id","a","y","z"\n1,NA,1,NA\n1,"go",NA,"x"\n1,"go",2,NA\n'
    with pytest.warns(UserWarning, match="missing=") as told:
        data = read(text, episode="id", action="a", observation=["y", "z"], channels=True)
    assert len(told) == 1 and told[0].filename.endswith("logs.py")
    assert contents(data) == [(1, [(1, None), (None, "x"), (2, None)], ["go", "go"], None, -1)]
    kept = read(text, **PLAIN, missing=[])
    assert seen(kept) == seen(read(text, **PLAIN, like=kept)) == [["1", "NA", "2"]]


def test_missing_codes_match_any_spelling_and_spare_ids_and_steps():
    text = "id,t,y,r\n-9,-9,-9.0,1\n-9,-8,?,-9\n-9,-7,3,1\n"
    for table in (
        text,
        pd.DataFrame({"id": -9, "t": [-9, -8, -7], "y": [-9, "?", 3], "r": [1, -9, 1]}),
    ):
        for missing, paid in (([-9, "?"], "nan"), ({"y": ["-9", "?"]}, "-9.0")):
            data = read(table, **PLAIN, step="t", reward="r", missing=missing)
            assert contents(data) == [
                (-9, [None, None, None, 3], [0] * 3, ["1.0", paid, "1.0"], -1)
            ]
    assert seen(column(["n/a", "n"], missing="n/a")) == [[None, "n"]]
    with pytest.raises(ValueError, match="missing= names 'why'"):
        column([1], missing={"why": [1]})


@pytest.mark.parametrize(
    "cells, labels",
    [
        (pd.array([0.1, None, 0.2], "Float32"), (0.1, 0.2)),
        (pd.array([0.1, 2], "float32[pyarrow]"), (0.1, 2)),
        (pd.Categorical(np.float32([0.2, 0.1])), (0.1, 0.2)),
        (pd.array([[2, 1], None, [1, 2]], pd.ArrowDtype(pa.list_(pa.int64()))), ((1, 2), (2, 1))),
        (pd.array([[0.1]], pd.ArrowDtype(pa.list_(pa.float32()))), ((0.1,),)),
        ([Decimal("10"), Decimal("2.50"), Decimal("NaN"), Fraction(1, 4)], (0.25, 2.5, 10)),
        (pd.array([Decimal("10"), Decimal("9")], pd.ArrowDtype(pa.decimal128(4, 1))), (9, 10)),
        (pd.array([True, None, False], "boolean"), (False, True)),
        (pd.array([2**60 + 1, None], "Int64"), (2**60 + 1,)),
        (pd.Categorical(["high", "low"], LEVELS, ordered=True), LEVELS),
        (pd.arrays.ArrowExtensionArray(pa.array(pd.Categorical(["high"], LEVELS))), LEVELS),
    ],
)
def test_typed_columns(cells, labels):
    data = column(cells)
    assert repr(data.spaces.observations) == repr(labels)
    assert [label is None for label in seen(data)[0]] == pd.Series(cells).isna().tolist()


def test_stata_keeps_its_value_labels_in_order(tmp_path):
    mood = pd.Categorical(["high", None, "low", "medium"], LEVELS, ordered=True)
    frame = pd.DataFrame({"id": [1, 1, 1, 2], "y": mood})
    frame.to_stata(tmp_path / "log.dta", write_index=False)
    data = om.read_episodes(tmp_path / "log.dta", **PLAIN)
    assert data.spaces.observations == LEVELS and seen(data) == [["high", None, "low"], ["medium"]]
    whole = (tmp_path / "log.dta").read_bytes()
    for size in (0, 50, 200):
        (tmp_path / "log.dta").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="not a whole Stata file"):
            om.read_episodes(tmp_path / "log.dta", **PLAIN)


def test_stata_codes_count_and_its_labels_show(tmp_path):
    waves = {1: "spring", 2: "summer", 3: "autumn", 4: "winter"}
    columns = {"t": [1, 2, 4], "y": [1, -9, 3], "job": [1, 2, 2], "r": [1, 0, 1], "over": [2, 2, 1]}
    labels = {
        "t": waves,
        "y": {-9: "refused", 1: "low", 2: "medium", 3: "high"},
        "job": {1: "other", 2: "other"},
        "r": {0: "loss", 1: "win"},
        "over": {1: "yes", 2: "no"},
    }
    pd.DataFrame(columns).to_stata(path := tmp_path / "log.dta", value_labels=labels)
    for missing in ([-9], "refused"):
        data = om.read_episodes(path, step="t", observation="y", missing=missing, gaps="within")
        assert data.spaces.observations == LEVELS and seen(data) == [["low", None, None, "high"]]
    assert data.index.values[data.index.codes].tolist() == list(waves.values())
    data = om.read_episodes(path, observation="job", reward="r", terminated="over")
    assert data.spaces.observations == ("other (1)", "other (2)")
    assert data.rewards.tolist() == [[1, 0, 1]] and data.terminated.all()


@pytest.mark.parametrize(
    "text",
    [
        '"id" "y"\n"1" 7 "very \\"good\\""\n"2" 7 NA\n"5" 8 "bad"\n',
        'id y \n1 7 "very \\"good\\"" \n2 7 NA \n3 8 bad \n',
        '"id" "y"\n7 "very \\"good\\""\n7 NA\n8 "bad"\n',
        '"id"\t"y"\n"a"\t7\t"very \\"good\\""\n"b"\t7\tNA\n"c"\t8\t"bad"\n',
    ],
)
def test_write_table(text):
    data = read(text, **PLAIN, missing="NA")
    assert data.ids == [7, 8] and seen(data) == [['very "good"', None], ["bad"]]


def test_an_encoding_is_given_and_not_guessed():
    text = "id,y\n1,très\n".encode("cp1252")
    assert seen(read(text, **PLAIN, encoding="cp1252")) == [["très"]]
    for encoding in (None, "klingon"):
        with pytest.raises(ValueError, match="encoding="):
            read(text, **PLAIN, encoding=encoding)


@pytest.mark.parametrize(
    "table, message",
    [
        ("1,0,0\n1,1,1\n", "it has no header"),
        ("id,y\n1,0,5\n2,1,5\n", "line 2: it has 3 cells"),
        ("id y\n1 very good\n1 very bad\n", "line 2: it has 3 cells"),
        (pd.DataFrame({"id": ["1", "ID", "2"], "y": ["a", "y", "b"]}), "row 1.*second header"),
        ("id;y\n1;25\n1;1.250\n", "line 3.*'1.250' is ambiguous; pass decimal="),
        ("id;y\n1;a\n1.000;b\n", "line 3.*'1.000' is ambiguous"),
        ("id,y\nAnn Lee,a\nann\xa0lee,a\n", "line 3.*two episodes"),
        ("id,y\n1,a\n１,b\n", "line 3.*two episodes"),
        ("id,y\n1,2\nSubtotal,2\n2,3\n", "line 3.*a row of totals"),
        ("id,y\n" + "".join(f"1,{n}.5%\n" for n in range(20)), "'0.5%' is not a finite number"),
        ("id,y\n1,a\nNA,b\n", "line 3.*'NA' stands among numbered episodes"),
        (pd.DataFrame({"id": 1, "y": [1, "n/a"]}), "row 1.*'n/a' stands among numbers"),
        (pd.DataFrame({"id": [1, 1, "Total"], "y": 1}), "row 2.*a row of totals"),
        ("id,y\n1,2\n1,.\n", "line 3.*'.' stands among numbers; name it in missing="),
        ("id,y\n1,2\n1,3\nTotal,5\n", "line 4.*a row of totals"),
        ("id,y\n1,a\nid,outcome\n2,b\n", "line 3.*'id' stands among numbered episodes"),
        ("id,y\n" + "1,a\n1,b\n2,a\n2,b\n" * 2, "line 6.*episode '1' comes back"),
        ("id,y\n1,a\n1,b\nid,y\n1,a\n", "line 5.*episode '1' comes back"),
        ("id,y\n" + "0,a\n0,b\n1,a\n" * 3, "seems to mark where episodes end"),
        (pd.DataFrame({"id": [False, False, True], "y": 1}), "seems to mark where episodes end"),
    ],
)
def test_what_would_be_misread_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        read(table, **PLAIN)


def test_ids_that_differ_in_spaces_are_one_and_generated_ones_keep_their_case():
    ids = ["ward 1", "ward\xa01", "ward 1 ", "aB3x", "Ab3X"]
    assert read(pd.DataFrame({"id": ids, "y": 1}), **PLAIN).ids == ["ward 1", "aB3x", "Ab3X"]


@pytest.mark.parametrize(
    "cells, decimal, labels",
    [
        ("1.250 25", ",", (25, 1250)),
        ("1.250 25", ".", (1.25, 25)),
        ("1,250 25", ",", (1.25, 25)),
        ("1,250 25", ".", (25, 1250)),
        ("1.250,5 1.250 0,5", None, (0.5, 1250, 1250.5)),
        ("1.250 0.125", None, (0.125, 1.25)),
    ],
)
def test_the_decimal_mark_is_given_or_shown(cells, decimal, labels):
    text = "id;y\n" + "".join(f"1;{cell}\n" for cell in cells.split())
    assert read(text, **PLAIN, decimal=decimal).spaces.observations == labels


def test_a_key_of_several_columns_or_of_none():
    text = "site,n,t,y\nb,1,2,x\na,10,1,y\nb,1,1,z\na,2,1,x\n"
    data = read(text, episode=["site", "n"], step="t", observation="y")
    assert data.ids == [("a", 2), ("a", 10), ("b", 1)] and seen(data) == [["x"], ["y"], ["z", "x"]]
    assert seen(read(text, observation="y")) == [["x", "y", "z", "x"]]
    assert seen(read(pd.DataFrame({"y": [1, None, 2]}), observation="y")) == [[1, None, 2]]
    with pytest.warns(UserWarning, match="line 3.*a blank row is read as a step"):
        assert seen(read("y\n1\n\n2\n\n", observation="y")) == [[1, None, 2]]


def test_bins_at_edges_stay_with_the_labels():
    low, middle, high = "(-inf, 0.1]", "(0.1, 100]", "(100, inf)"
    data = column([0.1, 0.2, None, 100, -9], bins={"y": [0.1, 100]}, missing=[-9])
    assert data.spaces.observations == (low, middle, high)
    assert seen(data) == [[low, middle, None, middle, None]]
    assert seen(read("id,y\n1,1e3\n1,-4\n", **PLAIN, like=data)) == [[high, low]]
    policy = om.Policy.uniform(data.spaces, 2)
    live = map(policy.spaces.observation_index, [np.float32(0.1), 0.11, 101, middle])
    assert list(live) == [0, 1, 2, 1]
    with pytest.raises(ValueError, match="not those of bins="):
        column([1], bins=[5], like=data)
    with pytest.raises(ValueError, match="overlap"):
        data + column([1], bins=[5])


@pytest.mark.parametrize("count", [2, 4, 7])
def test_quantiles_cut_as_pandas_does(count):
    readings = np.random.default_rng(count).normal(size=3001)
    data = column(readings, bins=count)
    np.testing.assert_array_equal(data.observations[0], pd.qcut(readings, count, labels=False))
    held = column(readings[:50], bins=count, like=data)
    np.testing.assert_array_equal(held.observations[0], data.observations[0, :50])


@pytest.mark.parametrize("bins", [1, True, [], [2, 1], [1, np.nan], "3", 2.5, {"x": 2}])
def test_bad_bins(bins):
    with pytest.raises(ValueError, match="bins="):
        column([1, 2, 3], bins=bins)


def test_channels():
    text = "id,mood,pulse\n1,good,55\n1,,80\n1,bad,\n2,,\n"
    data = read(
        text, episode="id", observation=["mood", "pulse"], channels=True, bins={"pulse": [60]}
    )
    slow, fast = "(-inf, 60]", "(60, inf)"
    assert data.spaces.channels == (("mood", ("bad", "good")), ("pulse", (slow, fast)))
    assert seen(data) == [[("good", slow), (None, fast), ("bad", None)], [(None, None)]]
    assert data.observed == 3 and data.spaces.channel_indices({"pulse": 61}).tolist() == [-1, 1]
    held = read("id,pulse,mood\n5,90,bad\n", episode="id", observation=["pulse", "mood"], like=data)
    assert held.spaces == data.spaces and seen(held) == [[("bad", fast)]]
    again = read(data.to_dataframe(), episode="episode", step="step", like=data)
    assert contents(again) == contents(data)
    other = read(
        "pulse,mood\n1,fine\n", observation=["pulse", "mood"], channels=True, bins={"pulse": [60]}
    )
    assert seen(data + other) == [*seen(data), [("fine", slow)]]
    with pytest.raises(ValueError, match=r"like= has the channels \['mood', 'pulse'\]"):
        read(text, episode="id", observation="mood", like=data)


def test_many_joint_symbols_point_to_channels():
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (4000, 7)))
    with pytest.warns(UserWarning, match="81 symbols; with channels=True"):
        read(frame, observation=[0, 1, 2, 3])
    with pytest.raises(ValueError, match="combinations.*channels=True.*wide="):
        read(frame, observation=list(range(7)))
    with pytest.warns(UserWarning, match="every episode has one row.*wide="):
        read(frame.reset_index(), episode="index", observation=[0, 1])
