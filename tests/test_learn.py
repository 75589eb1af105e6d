"""`learn` around any learner: its callback, its progress bar, and what a failure keeps."""

import sys

import jax
import numpy as np
import pytest
from bandits import Bandit, Failing, assert_same_run, stop_at
from gymnasium.envs.toy_text import FrozenLakeEnv

import omle_jax as om
from omle_jax.run.progress import progress_bar

KEY = jax.random.key(0)
TIGER = om.problems.tiger(horizon=3)


def test_the_callback_gets_each_row_and_the_budget_is_kept(capsys):
    rows = []
    run = om.learn(TIGER, Bandit(), episodes=10, key=KEY, callback=rows.append)
    assert [row["episodes"] for row in rows] == [4, 8, 10]
    np.testing.assert_equal(rows, list(run.history))
    assert len(run.data) == 10
    assert capsys.readouterr() == ("", "")


def test_the_key_decides_the_run():
    first, again, other = (
        om.learn(TIGER, Bandit(), episodes=20, key=jax.random.key(seed)) for seed in (1, 1, 2)
    )
    assert_same_run(first, again)
    assert not np.array_equal(first.data.observations, other.data.observations)


def test_a_forced_bar_goes_to_standard_error_and_leaves_printing_alone(capsys):
    om.learn(TIGER, Bandit(), episodes=8, key=KEY, progress=True, callback=lambda _: print("x"))
    out, err = capsys.readouterr()
    assert out == "x\nx\n"
    assert "8/8" in err and "regret" in err


@pytest.mark.parametrize(("show", "shown"), [(None, True), (False, False)])
@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_the_bar_is_shown_unless_silenced(place, show, shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    with progress_bar("{a}", 3, show) as update:
        update(3, "{b}")
    err = capsys.readouterr().err
    assert ("{a}" in err and "3/3" in err and "{b}" in err) if shown else err == ""


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("the robot fell")])
def test_a_failing_environment_keeps_every_finished_episode(error, tmp_path):
    env = Failing(om.problems.to_gymnasium(TIGER), 9, error)
    settings = {"episodes": 20, "key": KEY, "reward_values": [-100, -1, 10], "out": tmp_path}
    with pytest.raises(type(error)) as caught:
        om.learn(env, Bandit(), **settings)
    assert caught.value is error and ".run" in error.__notes__[0]
    for kept in (error.run, om.load(tmp_path)):
        assert (len(kept.data), len(kept.history), kept.policy.horizon) == (9, 2, 3)
        assert "has not finished" in kept.status

    env.at = None
    run = om.learn(env, Bandit(), resume=True, **settings)
    assert env.started == len(run.data) == 20
    assert_same_run(run, om.learn(env, Bandit(), **settings | {"out": None}))
    np.testing.assert_array_equal(run.data.observations[:9], error.run.data.observations)
    # The unfinished round had already counted itself in the learner's state.
    assert run.history["n"].tolist() == [1, 2, 3, 4, 5]


def test_episodes_are_kept_without_a_folder():
    class Forgetful(Bandit):
        def observe(self, state, episodes):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        om.learn(TIGER, Forgetful(), episodes=20, key=KEY)
    assert (len(caught.value.run.data), len(caught.value.run.history)) == (4, 0)
    with pytest.raises(KeyboardInterrupt) as caught:
        om.learn(TIGER, Bandit(), episodes=20, key=KEY, callback=stop_at(3))
    assert (len(caught.value.run.data), len(caught.value.run.history)) == (12, 3)


def test_an_environment_made_from_its_id_is_closed_after_a_failure(monkeypatch):
    closed = []
    monkeypatch.setattr(FrozenLakeEnv, "close", lambda env: closed.append(env))
    with pytest.raises(KeyboardInterrupt):
        om.learn(
            "FrozenLake-v1", Bandit(), episodes=8, key=KEY, reward={15: 1}, callback=stop_at(1)
        )
    assert len(closed) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": None}, "pass episodes=, steps= or seconds="),
        ({"seconds": 0}, "seconds must be above 0"),
        ({"seconds": float("inf")}, "seconds must be a number"),
        ({"steps": 1.5}, "steps must be"),
        ({"horizon": float("inf")}, "needs a discount below 1"),
        ({"horizon": float("inf"), "discount": 0.9}, "no episodes to count"),
        ({"data": [1]}, "expected Episodes"),
        ({"episodes": 10**13}, r"10,000,000,000,000 episodes of 3 actions needs about [\d,.]+ GB"),
        ({"key": 0}, "key must be"),
        ({"learner": Bandit}, "not its class"),
        ({"callback": 3}, "callback must be"),
        ({"progress": "yes"}, "progress must be"),
        ({"resume": True}, "needs out="),
        ({"out": 3}, "out must be"),
        ({"mesh": "gpu"}, "mesh must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        om.learn(TIGER, **{"learner": Bandit(), "episodes": 4, "key": KEY, **change})
