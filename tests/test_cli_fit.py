"""The flags of `omle fit` that describe a table, and what `--out` writes."""

import shlex

import pandas as pd
import pytest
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
    return lambda line: CliRunner().invoke(app, ["fit", *shlex.split(line)])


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
    (tmp_path / "decoded.csv").write_text("mine")
    assert "already holds decoded.csv" in fit(f"{LINE} --out .").stderr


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
