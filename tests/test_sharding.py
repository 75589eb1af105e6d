import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import random_model

import omle_jax as om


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
    (report,) = results([])
    assert report["devices"] == 4 and report["trained"] == pytest.approx([1] * 5)


def test_two_processes_with_a_share_each_match_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    first, second = results([port, "0"], [port, "1"])
    assert first == second and 2 <= first["states"] <= 5 and first["found"] > 0


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("states", [3, 20])
def test_train_lowers_for_accelerators_and_never_calls_the_host(platform, states):
    model = random_model(0, states, 2, states, reward=np.arange(states))
    learner = om.OMLE(states=states, alpha=0.1)

    def program(seed):
        out = om.train(model, learner, episodes=20, horizon=4, key=jax.random.key(seed))
        score = jax.grad(lambda model: om.log_likelihood(model, out.data).sum())(out.model)
        return out.returns, out.value, score.transition

    text = jax.export.export(jax.jit(program), platforms=[platform])(0).mlir_module()
    products = [line for line in text.splitlines() if "dot_general" in line and "xf32>" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    called = set(re.findall(r"custom_call @([\w.]+)", text))
    assert not [name for name in called if re.search("callback|omle|lapack", name)]
    assert not re.search("infeed|outfeed|stablehlo.(send|recv)", text)
