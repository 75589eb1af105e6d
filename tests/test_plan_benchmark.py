import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import omle_jax as om

BENCHMARK = Path(__file__).resolve().parents[1] / "benchmarks" / "planning.py"


def benchmark(folder, out, *options):
    status = runpy.run_path(str(BENCHMARK))["main"]([str(folder), "--out", str(out), *options])
    return status, [json.loads(line) for line in out.read_text().splitlines()]


def test_the_benchmark_reports_a_missed_optimum(tmp_path):
    (tmp_path / "coin.POMDP").write_text(
        "states: 2 actions: 2 observations: 2 T: * identity O: * identity\n"
        "R: 0 : 0 : * : * 1 R: 1 : 1 : * : * 1"
    )
    status, records = benchmark(tmp_path, tmp_path / "out.jsonl")
    assert (status, records[0]["value"], records[0]["upper_bound"]) == (0, 9.5, 9.5)
    (tmp_path / "optimal-values.tsv").write_text(
        "file\thorizon\tdiscount\tvalue\ncoin.POMDP\t2\t0.5\t1\ncoin.POMDP\t2\t1\t1.6\n"
    )
    status, records = benchmark(tmp_path, tmp_path / "out.jsonl")
    assert (status, [record["met"] for record in records]) == (1, [True, False])


def test_published_optima_are_met_and_certified(public_data, tmp_path):
    names = ["4x3", "bridge", "cheng", "hallway", "network", "query", "line4-2goals.POMDP"]
    status, records = benchmark(public_data / "pomdp", tmp_path / "out.jsonl", "--only", *names)
    assert (status, len(records)) == (0, 52)
    assert max(record["gap"] for record in records) < 1e-3


@pytest.mark.parametrize(
    ("name", "horizon", "reference"),
    [("tiger.95", 300, 19.371), ("shuttle.95", 300, 32.889), ("4x3.95", 300, 1.890)],
)
def test_long_horizons_agree_with_sarsop(public_data, name, horizon, reference):
    model = om.read_pomdp(public_data / "pomdp" / f"{name}.POMDP", horizon, 0.95)
    planned = om.plan(model, beliefs=64, seconds=None)
    assert planned.value == pytest.approx(reference, rel=0.005)
    assert planned.upper_bound > reference - 5e-4


def test_evaluation_and_simulation_agree_with_an_open_plan(public_data):
    model = om.read_pomdp(public_data / "pomdp" / "hallway.POMDP", 12, 1)
    planned = om.plan(model, beliefs=32, seconds=None)
    assert float(om.evaluate(model, planned.policy)) == pytest.approx(planned.value, rel=1e-5)
    played = om.simulate(model, planned.policy, episodes=4000, key=jax.random.key(0))
    returns = np.asarray(played.rewards).sum(1)
    assert abs(returns.mean() - planned.value) < 4 * returns.std() / np.sqrt(len(returns))
