"""Columns that are measurements, counts or covariates."""

import numpy as np
import pandas as pd
import pytest
from logs import read, seen

import omle_jax as om

LOG = """\
id,t,rt,n,ok,dose,sex
a,1,0.51,3,yes,10,m
a,2,,0,no,20,
a,4,1.25,,no,5,
b,1,0.77,12,,0.5,f
"""
NAMES = {"episode": "id", "step": "t", "gaps": "within", "observation": ["rt", "ok", "n"]}
KINDS = {"rt": "gaussian", "n": "poisson"}
FULLY = NAMES | {
    "distribution": KINDS,
    "covariates": {"transition": "dose", "initial": ["sex", "dose"]},
}
READINGS = np.random.default_rng(0).normal(size=30).round(2)


def distribution(cells, **keywords):
    """What one column is read as, from a DataFrame and from its text alike."""
    frame = pd.DataFrame({"id": 1, "y": cells})
    found = [
        read(table, episode="id", observation="y", **keywords).spaces.measured.get("y", "labels")
        for table in (frame, frame.to_csv(index=False))
    ]
    assert found[0] == found[1]
    return found[0]


def test_what_numbers_are_taken_for():
    rng = np.random.default_rng(0)
    assert distribution(READINGS) == distribution([*READINGS, "n/a", "NaN"]) == "gaussian"
    assert distribution(rng.normal(size=5000).round(1)) == "gaussian"
    assert distribution(rng.choice([0.5, 1, 1.5, 2, 2.5], 100)) == "labels"
    assert distribution(rng.integers(300, size=20_000)) == "labels"
    for whole in (rng.poisson(20, 100), rng.normal(500, 90, 400).round()):
        with pytest.raises(ValueError, match="'y' holds .* distribution=.*bins="):
            distribution(whole)
        assert distribution(whole, distribution="poisson") == "poisson"
        assert distribution(whole, distribution="categorical") == "labels"


@pytest.mark.parametrize("cell", ["refused", "<0.1", "1.5 s", ".", "#DIV/0!", "inf", "(2.5)"])
def test_one_odd_cell_does_not_turn_measurements_into_labels(cell):
    with pytest.raises(ValueError, match="row 30, column 'y': .* is not a finite number"):
        distribution([*READINGS, cell])
    assert distribution([*READINGS, cell], missing=cell) == "gaussian"


def test_decimal_commas_among_tabs_need_saying():
    text = pd.DataFrame({"id": 1, "y": READINGS}).to_csv(sep="\t", decimal=",", index=False)
    with pytest.raises(ValueError, match='line 2.*decimal=","'):
        read(text, episode="id", observation="y")
    data = read(text, episode="id", observation="y", decimal=",")
    np.testing.assert_array_equal(data.measurements.ravel(), READINGS)


def test_measurements_and_covariates_beside_labels():
    data = read(LOG, **FULLY)
    rows = data.rows()
    assert data.spaces.measured == KINDS and rows.observations[:, 1].tolist() == [1, 0, -1, 0, -1]
    blank = np.nan
    readings = [[0.51, 3], [blank, 0], [blank, blank], [1.25, blank], [0.77, 12]]
    np.testing.assert_array_equal(rows.measurements, readings)
    np.testing.assert_array_equal(rows.observations[:, [0, 2]] < 0, np.isnan(readings))
    assert data.spaces.covariates == (
        ("dose", None, ("initial", "transition")),
        ("sex", ("f", "m"), ("initial",)),
    )
    assert rows.covariates.tolist() == [[10, 1], [20, 1], [20, 1], [5, 1], [0.5, 0]]
    again = read(data.to_dataframe(), episode="episode", step="step", like=data)
    assert again.spaces == data.spaces and seen(again) == seen(data)
    np.testing.assert_array_equal(again.measurements, data.measurements)
    np.testing.assert_array_equal(again.covariates, data.covariates)


def test_held_out_rows_are_read_as_a_model_says():
    slopes = {"transition": {"sex": {"m": 0, "f": [0, 1]}}}
    model = om.POMDP([1, 0], [np.eye(2)], om.Poisson([1, 9]), slopes=slopes)
    data = read("n,sex\n3,f\n0,f\n", observation="n", like=model)
    assert data.spaces == model.spaces and data.covariates.ravel().tolist() == [1, 1]
    with pytest.raises(ValueError, match="line 2, column 'sex': covariate 'x' is not among"):
        read("n,sex\n3,x\n", observation="n", like=model)


def test_a_wide_table_has_covariates_by_wave_and_by_subject():
    table = pd.DataFrame({"age": [30, 40], "y1": "a", "y2": ["b", None], "d1": 1, "d2": [2, None]})
    wide = {"y": ["y1", "y2"], "dose": ["d1", "d2"]}
    data = read(table, wide=wide, covariates=["dose", "age"])
    assert data.rows().covariates.tolist() == [[1, 30], [2, 30], [1, 40]]


@pytest.mark.parametrize(
    "old, new, keywords, message",
    [
        (",0,no", ",-1,no", {}, "line 3, column 'n': '-1' is not a whole number of at least 0"),
        (",0,no", ",0.5,no", {}, "line 3, column 'n': '0.5' is not a whole number"),
        ("no,20", "no,", {}, "line 3, column 'dose': a covariate cannot be blank"),
        ("no,20", "no,NA", {}, "line 3, column 'dose': a covariate cannot be blank"),
        ("no,20", "no,20 mg", {}, "line 3, column 'dose': '20 mg' is not a finite number"),
        ("0.5,f", "0.5,", {}, "line 5, column 'sex': a covariate cannot be blank"),
        ("", "", {"covariates": {"emission": "dose"}}, "covariates= names 'emission'"),
        ("", "", {"distribution": "normal"}, "distribution= must be one of"),
        ("", "", {"channels": False}, "'rt' is gaussian; pass channels=True"),
        ("", "", {"bins": {"n": 2}}, "bins= cannot cut it"),
    ],
)
def test_bad_readings(old, new, keywords, message):
    with pytest.raises(ValueError, match=message):
        read(LOG.replace(old, new), **FULLY | keywords)
