import json
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from omle_jax.families.space import around, constrained, valued
from omle_jax.search.evidence import growing_batch
from oracles import random_model

import omle_jax as om
from omle_jax.families import starts
from omle_jax.model.dynamics import dynamics
from omle_jax.planning.point_based import blank_sketch, replan
from omle_jax.search.ascent import Manner, ascend
from omle_jax.search.em import expectation_maximisation
from omle_jax.search.goals import BestPolicy


def results(*argument_lists):
    script = [sys.executable, str(Path(__file__).with_name("on_a_mesh.py"))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*script, *arguments], **pipes) for arguments in argument_lists]
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    reports = [json.loads(out.splitlines()[-1]) for out, _ in outputs]
    for report in reports:
        np.testing.assert_allclose(report["sharded"], report["alone"], rtol=1e-4, atol=1e-4)
        assert report["value"] == pytest.approx(1)
    return reports


def test_four_devices_match_one():
    results([])


def test_two_processes_with_a_share_each_match_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    first, second = results([port, "0"], [port, "1"])
    assert first == second


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("states", [3, 20])
def test_inner_loops_lower_for_accelerators(platform, states, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if platform == "cuda" else "tpu")
    jax.clear_caches()
    model = random_model(0, states, 2, states, reward=np.arange(states))
    data = om.simulate(model, None, episodes=50, horizon=4, key=jax.random.key(0))
    space = constrained(valued(around(model, data.spaces), 4, None, None), 0.1, 1)
    batch, stack = growing_batch(space, data, None), starts.stack([space.origin] * 2)
    process = dynamics(space.seen(space.origin))
    one, steps = np.ones((), np.float32), np.asarray(3)
    manner = Manner(np.zeros((2, 2), np.float32), np.ones(2, np.float32), steps)
    calls = [
        (jax.value_and_grad(lambda model: om.log_likelihood(model, data).sum()), model),
        (lambda stack: expectation_maximisation(space, stack, batch, steps), stack),
        (
            lambda process: replan(process, blank_sketch(process, 8), jax.numpy.zeros((4, 3, 8))),
            process,
        ),
        (
            lambda stack: ascend(
                space, stack, batch, BestPolicy(8), one, one, manner, np.asarray(0)
            ),
            stack,
        ),
    ]
    for function, argument in calls:
        leaves, shape = jax.tree.flatten(argument)

        def flat(*leaves, function=function, shape=shape):
            return jax.tree.leaves(eqx.filter(function(shape.unflatten(leaves)), eqx.is_array))

        text = jax.export.export(jax.jit(flat), platforms=[platform])(*leaves).mlir_module()
        products = [line for line in text.splitlines() if "dot_general" in line and "xf32>" in line]
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
        assert "callback" not in text
    jax.clear_caches()
