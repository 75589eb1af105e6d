"""The training script runs in both of its ways, and goes on from its own files."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import omle_jax as om

SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"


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
    value = om.evaluate(om.problems.river_swim(horizon=2), om.load(tmp_path / "policy.omle"))
    assert first[-1]["value"] == pytest.approx(value)
