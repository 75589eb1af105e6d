"""`omle plan`, and the pictures of a plan."""

import json
import math
import signal
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from test_cli import omle  # noqa: F401

import omle_jax as om
from omle_jax.cli import interrupts
from omle_jax.planning.discounted import DiscountedBounds

TIGER = om.problems.tiger(discount=0.95)


def texts(ax):
    ax.figure.savefig("picture.png")
    return [text.get_text() for text in ax.texts if text.get_text()]


def test_the_command_plans_for_ever_and_writes_by_extension(omle):  # noqa: F811
    om.write_pomdp(TIGER, "t.POMDP")
    result = omle("plan t.POMDP --out t.json --json").json
    assert (result["horizon"], result["nodes"], result["converged"]) == (None, 5, True)
    assert json.loads(Path("t.json").read_text())["nodes"][0]["action"] == "listen"
    assert "19.3713" in omle("plan tiger --horizon inf --discount 0.95 --out t.omle").out
    assert om.evaluate(TIGER, om.load("t.omle"), horizon=math.inf) == pytest.approx(result["value"])
    assert omle("plan tiger --horizon 1 --cost listen=2 --json").json["value"] == -3
    assert "Raise --beliefs" in omle("plan tiger --beliefs 1 --seconds inf").out
    assert "pass --discount" in omle("plan tiger --horizon inf").err
    assert "whole number or inf" in omle("plan tiger --horizon soon").err
    assert "acts for ever" in omle("plan tiger --out t.pg").err


def test_ctrl_c_ends_the_search_and_the_command_goes_on(omle, monkeypatch):  # noqa: F811
    monkeypatch.setattr(DiscountedBounds, "tighten", lambda *_: signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, interrupts._exit)
    try:
        result = omle("plan tiger --horizon inf --discount 0.95 --out t.pg --json").json
    finally:
        signal.signal(signal.SIGINT, usual)
    assert "interrupted" in result["status"] and Path("t.pg").exists()


def test_two_states_give_a_line_coloured_by_action():
    ax = om.plots.value(om.plan(TIGER, horizon=math.inf), ax=Figure().subplots())
    [edge] = ax.collections
    middle = len(edge.get_segments()) // 2
    np.testing.assert_allclose(edge.get_segments()[middle][0], [0.5, 19.37137], atol=1e-5)
    assert [tuple(edge.get_colors()[at]) for at in (0, middle)] == [to_rgba("C2"), to_rgba("C0")]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(TIGER.spaces.actions)


def test_three_states_give_a_triangle_and_more_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def guessing(names):
        eye, count = np.eye(len(names)), len(names)
        return om.POMDP(
            eye.mean(0), [eye] * count, [eye] * count, None, None, 0.5, emission_given="action",
            hidden_reward=eye, state_labels=names,
        )  # fmt: skip

    ax = om.plots.value(om.plan(guessing(["$\\a$", "b", "c"])), ax=Figure().subplots())
    assert {"$\\a$: 2", "b: 2", "c: 2"} <= set(texts(ax))
    corners = ax.images[0].get_array()[[5, 5, -20], [20, -20, 300], :3]
    np.testing.assert_allclose(corners, [to_rgba(f"C{n}")[:3] for n in range(3)], atol=1e-6)
    with pytest.raises(ValueError, match="2 or 3 states, and the model has 4"):
        om.plots.value(om.plan(guessing(range(4))))


def test_a_small_controller_is_drawn_whole_or_by_its_first_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = om.plan(TIGER, horizon=math.inf).policy
    drawn = texts(om.plots.policy(policy, model=TIGER, ax=Figure().subplots()))
    boxes = ["start", *["listen"] * 3, "open-left", "open-right"]
    assert sorted(drawn) == sorted(boxes + ["tiger-left", "tiger-right"] * 3)
    ax = om.plots.policy(policy, steps=3, ax=Figure().subplots())
    assert ax.get_title() == "Policy, first 3 actions" and "open-left" in texts(ax)
