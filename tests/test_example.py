"""The example scripts run."""

import json
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import omle_jax as om

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPT = EXAMPLES / "resume.py"
RIVER = om.problems.river_swim(horizon=2)


def test_the_sweep_saves_its_best_policy(tmp_path, monkeypatch, capsys):
    flags = ["--out", str(tmp_path), "--episodes", "3", "--horizon", "2", "--seeds", "2"]
    monkeypatch.setattr(sys, "argv", ["train.py", *flags])
    runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
    plt.close("all")
    values = json.loads(capsys.readouterr().out)["values"]
    assert len(values) == 2 and (tmp_path / "returns.png").exists()
    assert om.evaluate(RIVER, om.load(tmp_path / "policy.omle")) == pytest.approx(max(values))


@pytest.mark.parametrize("way", [[], ["--own-loop"]])
def test_the_script_trains_and_a_rerun_gives_the_same_policy(way, tmp_path, monkeypatch, capsys):
    flags = ["--out", str(tmp_path), "--episodes", "3", "--horizon", "2", *way]
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags])
    logs = []
    for _ in range(2):
        runpy.run_path(str(SCRIPT), run_name="__main__")
        logs.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    first, again = logs
    assert [row["episodes"] for row in first[:-1]] == [1, 2, 3]
    assert again == (first if way else first[-1:])
    value = om.evaluate(RIVER, om.load(tmp_path / "policy.omle"))
    assert first[-1]["value"] == pytest.approx(value)
