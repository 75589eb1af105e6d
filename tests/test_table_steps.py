"""Steps that are dates or times, missed waves, wide tables, and the way back to the log."""

import datetime

import numpy as np
import pandas as pd
import pytest
from logs import contents, read, seen

import omle_jax as om

LONG = {"episode": "id", "step": "t", "observation": "y"}
MODEL = om.POMDP(
    [0.6, 0.4], [[[0.8, 0.2], [0.3, 0.7]]], [[0.9, 0.1], [0.2, 0.8]], observation_labels=[0, 1]
)
DAYS = pd.date_range("2024-03-29", periods=4)
STEPS = {
    "years": [2000, 2002, 2004, 2006],
    "fractions": [0.1, 0.2, 0.3, 0.4],
    "float32": np.float32([0.1, 0.2, 0.3, 0.4]),
    "nanoseconds": [2**60 + 5 * n for n in range(4)],
    "packed months": [202311, 202312, 202401, 202402],
    "packed days": [20240228, 20240229, 20240301, 20240302],
    "days": DAYS,
    "days over a change of the clocks": DAYS.tz_localize("Europe/Paris"),
    "hours over one": pd.date_range("2024-03-31", periods=4, freq="h", tz="Europe/Paris"),
    "weeks": pd.date_range("2024-01-01 09:30", periods=4, freq="7D"),
    "month starts": pd.date_range("2024-01-01", periods=4, freq="MS"),
    "month ends": pd.date_range("2023-12-31", periods=4, freq="ME"),
    "every 30th": ["2023-12-30", "2024-01-30", "2024-02-29", "2024-03-30"],
    "years as dates": pd.date_range("2019-01-01", periods=4, freq="YS"),
    "Arrow dates": pd.array(list(DAYS.date), "date32[pyarrow]"),
    "Arrow times": pd.array(DAYS, "timestamp[us][pyarrow]"),
    "date objects": DAYS.date,
    "time objects": [datetime.time(9, minute) for minute in (0, 15, 30, 45)],
    "durations": pd.to_timedelta([0, 90, 180, 270], "s"),
    "periods": pd.period_range("2023Q3", periods=4, freq="Q"),
    "quarters": ["2023Q3", "2023Q4", "2024Q1", "2024Q2"],
    "months": ["2023-11", "2023-12", "2024-01", "2024-02"],
    "months by name": ["Apr 2024", "May 2024", "Jun 2024", "Jul 2024"],
    "months in full": ["May 2024", "June 2024", "July 2024", "August 2024"],
    "months first": ["11/2024", "12/2024", "01/2025", "02/2025"],
    "Stata's months": ["2024m10", "2024m11", "2024m12", "2025m1"],
    "ISO weeks": ["2020-W52", "2020-W53", "2021-W01", "2021-W02"],
    "packed hours": [2024013122, 2024013123, 2024020100, 2024020101],
    "parts of years": [2023.25, 2023.5, 2023.75, 2024.0],
    "day first": list(DAYS.strftime("%d/%m/%Y")),
    "month first": list(DAYS.strftime("%m/%d/%Y")),
    "month names": list(DAYS.strftime("%d %b %Y")),
    "clock": ["09:30", "10:00", "10:30", "11:00"],
    "levels": pd.Categorical.from_codes(range(4), ["before", "during", "after", "later"], True),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_order_the_rows_show_gaps_and_come_back(name, tmp_path):
    log = pd.DataFrame({"id": "a", "t": STEPS[name], "y": [0, 1, 1, 0]})
    assert seen(read(log[::-1], **LONG)) == [[0, 1, 1, 0]]
    with pytest.raises(ValueError, match='row 3.* has a gap .*gaps="unobserved"'):
        read(log.drop(2), **LONG)
    late = log[1:2].assign(id="b")
    data = read(pd.concat([late, log.drop(2)]), **LONG, gaps="unobserved")
    assert seen(data) == [[0, 1, None, 0], [None, 1]]
    om.save(data, tmp_path / "data.omle")
    decoded = om.decode(MODEL, om.load(tmp_path / "data.omle"))
    assert len(decoded) == 6
    assert len(log.merge(decoded, left_on=["id", "t"], right_on=["episode", "step"])) == 4
    if name != "levels":
        text = log.drop(2).to_csv(index=False)
        assert seen(read(text, **LONG, gaps="unobserved")) == [[0, 1, None, 0]]


@pytest.mark.parametrize(
    "steps, form",
    [
        ("2024.11 2024.12 2025.02", "%Y.%m"),
        ("2024.8 2024.9 2024.11", "%Y.%m"),
        ("2024.9 2024.10 2024.12", "%Y.%m"),
        ("2023.3 2023.4 2024.2", "%Y.%q"),
        ("20233 20234 20242", "%Y%q"),
        ("202451 202452 202502", "%Y%V"),
        ("2024365 2024366 2025002", "%Y%j"),
        ("202303 202304 202402", "%Y%q"),
        ("241231 250101 250103", "%y%m%d"),
        ("2411 2412 2502", "%y%m"),
        ("1030 1045 1115", "%H%M"),
        ("Nov-24 Dec-24 Feb-25", "%b-%y"),
        ("01/11/2024 01/12/2024 01/02/2025", "%d/%m/%Y"),
    ],
)
def test_steps_that_need_their_format_are_refused_without_it(steps, form):
    text = "id,t,y\n" + "".join(f"1,{step},x\n" for step in steps.split())
    with pytest.raises(ValueError, match="step_format="):
        read(text, **LONG, gaps="unobserved")
    assert seen(read(text, **LONG, gaps="unobserved", step_format=form)) == [["x", "x", None, "x"]]


def test_years_and_months_that_were_floats():
    log = pd.DataFrame({"id": 1, "t": [2024.09, 2024.1, 2024.12], "y": [0, 1, 0]})
    data = read(log, **LONG, gaps="within", step_format="%Y.%m")
    assert om.decode(MODEL, data)["step"].tolist() == [2024.09, 2024.1, 2024.11, 2024.12]
    with pytest.raises(ValueError, match="2025.1 may be period 1 or 10"):
        read(log.assign(t=[2024.11, 2024.12, 2025.1]), **LONG, step_format="%Y.%m")
    plain = read(
        log.assign(t=[202411, 202412, 202501]), **LONG, gaps="within", step_format="number"
    )
    assert plain.steps.tolist() == [90]


def test_episodes_that_share_no_waves_start_at_their_own_first_rows():
    text = "id,t,y\n1,2024-01-01,a\n1,2024-01-08,b\n2,2024-01-03,a\n2,2024-01-17,b\n"
    assert seen(read(text, **LONG, gaps="within")) == [["a", "b"], ["a", None, "b"]]
    with pytest.warns(UserWarning, match="7 days apart, and the episodes share no waves"):
        assert seen(read(text, **LONG, gaps="unobserved")) == [["a", "b"], ["a", None, "b"]]


@pytest.mark.parametrize(
    "steps, keywords, message",
    [
        ("01/02/2024 01/03/2024 01/04/2024", {}, "line 2.*ambiguous.*day or the month"),
        ("2024-01-01 2024-01-02 2024-02-30", {}, "line 4.*'2024-02-30' is not a number, a date"),
        ("23:00 23:30 00:00", {}, "line 2.*from step 00:00 to step 23:00.*give whole dates"),
        ("Nov Dec Jan", {"step_format": "%b"}, "line 2.*give whole dates"),
        ("Nov-24 Dec", {"step_format": "%b-%y"}, "line 3.*'Dec' is not a step_format="),
        ("1 2", {"step_format": "%Q"}, "step_format='%Q' is not a format"),
        ("2024-01-31 2024-02-29 2024-03-28", {}, "line 3.*no two rows are so close"),
        ("w1 w2 w3", {}, "line 2.*leave out step="),
        ("0.5 1.5 2.8", {}, "line 4.*goes from step 1.5 to step 2.8"),
        ("1 2 4", {"action": "a"}, "line 4.*actions of the missed steps are not known"),
        ("1 2 1000000000000", {}, "would add 999,999,999,997 steps"),
        ("1 2 3", {"gaps": "fill"}, "gaps= must be one of"),
        ("1 2 3", {"step": None}, "gaps= needs step="),
    ],
)
def test_bad_steps(steps, keywords, message):
    text = "id,t,a,y\n" + "".join(f"1,{step},go,x\n" for step in steps.split())
    with pytest.raises(ValueError, match=message):
        read(text, **LONG | {"gaps": "unobserved"} | keywords)


def test_late_entry_needs_the_earlier_actions():
    text = "id,t,a,y\n1,1,go,x\n1,2,go,x\n2,2,go,x\n"
    with pytest.raises(ValueError, match="line 4.*episode 2 enters late.*not known"):
        read(text, **LONG, action="a", gaps="unobserved")
    data = read(text, **LONG, action="a")
    assert data.steps.tolist() == [2, 1] and len(set(data.index.first_steps(data.steps))) == 2


@pytest.mark.parametrize("seed", range(6))
def test_a_wide_table_reads_as_its_long_form(seed):
    rng = np.random.default_rng(seed)
    cells = rng.choice(["a", "b", "c", None], (9, 12), p=[0.2, 0.2, 0.1, 0.5])
    cells[:, 4], cells[0, :2] = "a", "b"
    waves = [f"w{n}" for n in range(12)]
    table = pd.DataFrame(cells, columns=waves).assign(id=range(9))
    long = table.melt("id", var_name="t", value_name="y").dropna()
    expected = contents(read(long.assign(t=long.t.str[1:].astype(int)), **LONG, gaps="unobserved"))
    coded = table.fillna("-9")[sorted(table.columns)].to_csv(index=False)
    assert contents(read(table, wide=waves)) == expected
    assert contents(read(table, episode="id", wide="w0:w11")) == expected
    assert contents(read(coded, episode="id", wide="W0:w11", missing=[-9])) == expected


WIDE = "id,arm,m1,p1,a1,m2,p2,a2,m3,p3\nx,A,good,50,rest,,90,run,bad,70\ny,B,bad,,run,bad,55,,,\n"


def test_a_mapping_gives_each_channel_and_the_action_its_columns():
    wide = {"mood": "m1:m3", "pulse": ["p1", "p2", "p3"], "action": "a1:a2"}
    expected = [
        ("x", [("good", 50), (None, 90), ("bad", 70)], ["rest", "run"], None, -1),
        ("y", [("bad", None), ("bad", 55)], ["run"], None, -1),
    ]
    for first in (False, True):
        data = read(WIDE, episode="id", wide=wide, observation_first=first)
        assert contents(data) == expected
    assert contents(read(WIDE, episode="id", wide=wide, like=data)) == expected
    wide["did"] = wide.pop("action")
    named = read(WIDE, episode="id", wide=wide, action="did", observation=["mood", "pulse"])
    assert contents(named) == expected
    arms = read(WIDE, episode="id", wide=["m1", "m2", "m3"], action="arm")
    assert [actions for _, _, actions, *_ in contents(arms)] == [["A"] * 3, ["B"] * 2]


def test_the_waves_levels_are_put_in_one_order():
    orders = {"w1": ["low", "high"], "w2": ["low", "medium"], "w3": ["medium", "high"]}
    table = pd.DataFrame({name: pd.Categorical(own, own) for name, own in orders.items()})
    assert read(table, wide="w1:w3").spaces.observations == ("low", "medium", "high")


@pytest.mark.parametrize(
    "text, keywords, message",
    [
        (WIDE, {"wide": "m1:m3"}, "unclear whether m1:m3 takes in the column 'p1'"),
        (WIDE, {"wide": "m3:arm"}, "runs backwards"),
        (WIDE, {"wide": "m1:m4"}, "no column 'm4'"),
        (WIDE, {"wide": ["m1", "m1"]}, "more than once"),
        (WIDE, {"wide": {"m": ["m1", "m2"], "p": ["p1"]}}, "1 columns for 'p', but 2 for 'm'"),
        (WIDE, {"wide": ["m1", "m2"], "step": "arm"}, "leave out step="),
        (WIDE.replace("y,B", "x,B"), {"wide": ["m1", "m2"]}, "line 3.*has an earlier row too"),
        (
            WIDE.replace("rest", ""),
            {"wide": {"m": ["m1", "m2", "m3"], "action": ["a1", "a2"]}},
            "line 2, column 'a1': the action is missing",
        ),
    ],
)
def test_bad_wide_tables(text, keywords, message):
    with pytest.raises(ValueError, match=message):
        read(text, episode="id", **keywords)


def test_lopsided_logs_are_read_without_padding():
    ids = np.repeat(np.arange(2001), [5] * 2000 + [3000])
    data = read(
        pd.DataFrame({"id": ids, "y": np.arange(len(ids)) % 2}), episode="id", observation="y"
    )
    assert data.ragged and data.rows().observations.tolist() == [0, 1] * 6500
