"""`omle fit` and `omle decode`: the flags that describe a table, and what `--out` writes."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import omle_jax as om
from omle_jax.cli import pictures
from omle_jax.cli.main import app
from omle_jax.formats.atomic import claimed_folder

PANEL = "site,n,m1,m2,m3,p1,p2,p3\n=a,1,@é,low,-9,50,70,-9\n=a,2,low,low,low,,90,95\n"
LINE = (
    "log.csv --episode site --episode n --wide mood=m1:m3 --wide pulse=p1,p2,p3 --missing -9 "
    "--bins pulse=60.0 --encoding cp1252 --quiet"
)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pictures, "_saved", lambda *_: [])
    (tmp_path / "log.csv").write_text(PANEL, "cp1252")
    return lambda line: omle(f"fit {line}")


def omle(line):
    return CliRunner().invoke(app, shlex.split(line))


def test_a_wide_table_with_channels_gives_its_answers_as_tables(fit):
    done = fit(f"{LINE} --states 1,2 --out fit")
    assert done.exit_code == 0 and "Fitted 1 state " in done.stdout, done.output
    assert "BIC by states" in done.stdout and "Emission of pulse" in done.stdout
    emission = pd.read_csv("fit/emission.csv").set_index(["channel", "observation"]).estimate
    expected = {"'@é": 0.2, "low": 0.8, "(-inf, 60]": 0.25, "(60, inf)": 0.75}
    assert emission.droplevel(0).to_dict() == pytest.approx(expected, abs=1e-3)
    decoded = pd.read_csv("fit/decoded.csv")
    rows = [["'=a", n, step] for n, waves in ((1, 2), (2, 3)) for step in range(waves)]
    assert decoded[["site", "n", "step"]].to_numpy().tolist() == rows
    other = fit(f"{LINE.replace('60.0', '80.0')} --like fit")
    assert other.exit_code == 2 and "not those of --bins" in other.stderr


def test_a_folder_is_refused_before_the_fit(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(om, "fit", pytest.fail, raising=False)
    with claimed_folder(tmp_path / "busy"):
        assert "another run is writing" in fit(f"{LINE} --out busy").stderr
    for name in ("states.png", "decoded.csv"):
        (tmp_path / name).write_text("mine")
        assert f"already holds {name}" in fit(f"{LINE} --out .").stderr


def test_a_picture_replaces_only_one_that_a_command_drew(tmp_path):
    drawings = dict.fromkeys("ab", lambda: Figure((1, 1)).subplots())
    Figure((1, 1)).savefig(tmp_path / "a.png")
    mine = (tmp_path / "a.png").read_bytes()
    assert pictures._saved(drawings, tmp_path) == pictures._saved(drawings, tmp_path) == ["b.png"]
    assert (tmp_path / "a.png").read_bytes() == mine


def test_the_same_command_finishes_a_fit_that_was_cut_off_while_saving(fit, monkeypatch):
    line = f"{LINE} --states 1 --out fit"
    with monkeypatch.context() as patch:
        patch.setattr(om, "decode", lambda *_: 1 / 0)
        assert fit(line).exit_code == 1 and Path("fit/model.omle").exists()
    assert "already holds model.omle" in fit(f"{line} --seed 1").stderr
    assert fit(line).exit_code == 0 and Path("fit/decoded.csv").exists()
    assert "already holds model.omle" in fit(line).stderr


def test_a_label_stays_one_cell_of_text(fit):
    labels = ["\u200b=1", "a\r=2+2", "b\n@x", "＝3"]
    pd.DataFrame({"y": labels}).to_parquet("log.parquet")
    assert fit("log.parquet --observation y --states 1 --out fit").exit_code == 0
    with open("fit/emission.csv", newline="", encoding="utf-8") as file:
        written = [row["observation"] for row in csv.DictReader(file)]
    assert sorted(written) == sorted(["'\u200b=1", "a\r=2+2", "b\n@x", "'＝3"])


def test_measurements_are_fitted_and_new_people_decoded_with_the_fits_flags(fit):
    rng = np.random.default_rng(0)
    high = rng.random(240) < 0.5
    log = pd.DataFrame({"who": np.arange(240) // 6, "dose": rng.random(240)})
    log["month"] = np.tile(pd.period_range("2024-10", periods=6, freq="M").strftime("%b-%y"), 40)
    log["rt"], log["n"] = rng.normal(300 + 200 * high, 20).round(), rng.poisson(2 + 6 * high)
    with pd.ExcelWriter("log.xlsx") as book:
        log[:228].to_excel(book, sheet_name="old"), log[:1].to_excel(book, sheet_name="other")
    log[228:].to_csv("new.csv")
    line = "log.xlsx --sheet old --episode who --step month --step-format %b-%y --states 2 --quiet"
    line += " --observation rt --observation n --covariates dose"
    assert "pass --distribution rt=gaussian" in fit(line).stderr
    done = fit(f"{line} --distribution rt=gaussian --distribution n=poisson --out fit")
    assert "Emission of rt" in done.stdout and "Log odds against" in done.stdout, done.output
    means = pd.read_csv("fit/emission.csv").query("parameter == 'mean'").estimate
    assert sorted(means) == pytest.approx([300, 500], abs=6)
    assert set(pd.read_csv("fit/coefficients.csv").covariate) == {"intercept", "dose"}

    scored = json.loads(omle("decode fit new.csv --out answer.csv --json").stdout)
    answer = pd.read_csv("answer.csv")
    assert answer.state.tolist() == list(np.where(high[228:], means.argmax(), means.argmin()))
    assert answer.step.tolist() == log.month[228:].tolist() and scored["ids"] == [38, 39]
    data = om.read_episodes(log[228:], episode="who", like=om.load("fit"))
    np.testing.assert_allclose(scored["log_likelihoods"], om.log_likelihood(om.load("fit"), data))
    assert omle("decode fit/model.omle new.csv --out answer.csv --ahead 2").exit_code == 0
    assert pd.read_csv("answer.csv").ahead.tolist() == [1, 2, 1, 2]
    assert "pass --overwrite" in omle("decode fit new.csv --out new.csv").stderr
    planned = omle("plan fit --horizon 1 --reward n=1 --covariates dose=0.5 --json")
    assert json.loads(planned.stdout)["value"] == pytest.approx(10, abs=2)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--states 2,x", "--states takes a number"),
        ("--bins pulse=high", "--bins takes edges"),
        ("--wide m1:m3", "needs a NAME="),
        ("--gaps fill", "--gaps must be one of"),
    ],
)
def test_bad_flags(fit, flags, cause):
    done = fit(f"{LINE} {flags}")
    assert done.exit_code == 2 and cause in done.stderr
