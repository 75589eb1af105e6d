"""Runs that survive: a resumed run is compared with an unbroken one."""

import dataclasses
import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bandits import Bandit, Failing, PrivateBandit, assert_same_run, stop_at

import omle_jax as om
from omle_jax.learners import Boosted, Deterministic, ExploreThenCommit
from omle_jax.storage import folder, migrations, states
from omle_jax.storage.settings import differences, run_settings

TIGER = om.problems.tiger(horizon=3)


def learn(out=None, env=TIGER, learner=None, seed=0, **settings):
    settings = {"episodes": 30, "key": jax.random.key(seed), "out": out, **settings}
    return om.learn(env, learner or Bandit(), **settings)


def broken(out, round=3, **settings):
    with pytest.raises(KeyboardInterrupt):
        learn(out, callback=stop_at(round), **settings)


def metrics(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def contents(out):
    return {file.name: file.read_bytes() for file in out.iterdir()}


def test_each_round_is_on_the_disk_before_the_callback(tmp_path):
    def check(row):
        assert len(om.load(tmp_path).data) == row["episodes"]
        assert metrics(tmp_path)[row["round"] - 1 :] == [{**row, "unknown": None}]

    run = learn(tmp_path, callback=check)
    assert len(run.history) == 8
    assert_same_run(om.load(tmp_path), run)


CASES = {
    "plain state": {},
    "own class": {"learner": PrivateBandit()},
    "wrapped": {"learner": ExploreThenCommit(Bandit(), explore=14)},
    "boosted": {"learner": Boosted(PrivateBandit(), runs=2)},
    "deterministic": {
        "learner": Deterministic(xi=0.5),
        "env": om.problems.random_deterministic(horizon=3),
        "episodes": 400,
    },
    "gymnasium": {"env": "FrozenLake-v1", "horizon": 4, "reward": {15: 1}},
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_stopped_after_every_round_equals_an_unbroken_one(case, tmp_path):
    unbroken = learn(tmp_path / "whole", **CASES[case])
    out = tmp_path / "not" / "there"
    for round in unbroken.history["round"]:
        broken(out, round, resume=True, **CASES[case])
    assert_same_run(learn(out, resume=True, **CASES[case]), unbroken)
    assert metrics(out) == metrics(tmp_path / "whole")
    assert_same_run(learn(out, resume=True, callback=pytest.fail, **CASES[case]), unbroken)


class Counting(Bandit):
    """Reports how many times it has been given episodes, and how many."""

    off_policy = True

    def propose(self, state):
        proposal, state = super().propose(state)
        return dataclasses.replace(proposal, metrics={"given": state.get("given", [])}), state

    def observe(self, state, episodes):
        return state | {"given": [*state.get("given", []), len(episodes)]}


def test_a_learner_that_takes_any_episodes_gets_all_at_once_if_its_state_is_lost(
    tmp_path, monkeypatch
):
    broken(tmp_path, learner=Counting())
    monkeypatch.setattr(states, "_RELEASE", "another")
    assert learn(tmp_path, learner=Counting(), resume=True).history[3]["given"] == [12]


def test_omle_resumes_exactly_from_its_state(tmp_path, monkeypatch):
    settings = {**EARLIER_RELEASES["omle-v1"], "episodes": 6}
    unbroken = learn(**settings)
    broken(tmp_path, **settings)
    assert om.load(tmp_path).model.states == 2
    monkeypatch.setattr(om.OMLE, "init", lambda *_, **__: pytest.fail("the learner was replayed"))
    assert_same_run(learn(tmp_path, resume=True, **settings), unbroken)


KILLED = """
import os, signal, sys
import jax, omle_jax as om
from bandits import Bandit

def replace(*paths, real=os.replace, calls=[]):
    calls.append(paths)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    real(*paths)

os.replace = replace
env = om.problems.tiger(horizon=3)
om.learn(env, Bandit(), episodes=30, key=jax.random.key(0), out=sys.argv[1], resume=True)
"""


def test_a_process_killed_while_it_writes_resumes_exactly(tmp_path):
    # The kill comes within the fourth checkpoint.
    command = [sys.executable, "-c", KILLED, str(tmp_path), "5"]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == -signal.SIGKILL
    assert len(om.load(tmp_path).history) == 3
    with (tmp_path / "metrics.jsonl").open("a") as lines:
        lines.write('{"round": 4, "epi')
    assert_same_run(learn(tmp_path, resume=True), learn())
    assert [row["round"] for row in metrics(tmp_path)] == list(range(1, 9))


def test_slow_writing_skips_checkpoints_but_no_metrics_and_no_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_WRITING", (0, 0))

    def check(row):
        assert (len(om.load(tmp_path).history), len(metrics(tmp_path))) == (1, row["round"])
        stop_at(3)(row)

    with pytest.raises(KeyboardInterrupt):
        learn(tmp_path, callback=check)
    assert len(om.load(tmp_path).data) == 12
    assert_same_run(learn(tmp_path, resume=True), learn())


def test_processes_killed_at_different_rounds_go_back_to_the_earliest(tmp_path, monkeypatch):
    broken(tmp_path, 4)
    monkeypatch.setattr(
        folder, "gathered", lambda _, own: np.array([own, [2, 2, 0]][: 1 + own.ndim])
    )
    rounds = []
    run = learn(tmp_path, resume=True, callback=lambda row: rounds.append(row["round"]))
    assert rounds[0] == 3
    assert_same_run(run, learn())


def test_each_process_has_a_folder_of_its_own(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(folder, "spans_processes", lambda _: True)
        for process in (0, 1):
            patch.setattr(folder, "process_index", lambda process=process: process)
            broken(tmp_path, 1 + process)
    assert [len(om.load(path).history) for path in sorted(tmp_path.iterdir())] == [1, 2]
    with pytest.raises(ValueError, match="another number of processes"):
        learn(tmp_path, resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, r"key \(the seed\) was \[0, 0\] and is now \[0, 1\]"),
        ({"episodes": 11}, "has played 12 episodes, more than episodes=11"),
        ({"data": om.simulate(TIGER, episodes=2, key=jax.random.key(0))}, "data was None"),
        ({"horizon": 4}, r"settings: horizon was 3 and is now 4\."),
        ({"discount": 0.5}, "discount was 1 and is now 0.5"),
        ({"learner": Bandit(3)}, "learner.each was 2 and is now 3"),
        ({"learner": PrivateBandit(3)}, r"learner was Bandit and is now PrivateBandit\."),
        ({"env": om.problems.tiger(horizon=3, accuracy=0.8)}, "environment was POMDP"),
        ({"reward_values": [-100, -1, 0, 10]}, "reward_values was"),
        ({"resume": False}, "already holds a run; pass resume=True"),
    ],
)
def test_a_run_is_left_alone_unless_it_is_resumed_as_it_was(change, message, tmp_path):
    broken(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        learn(tmp_path, **{"resume": True, **change})
    assert contents(tmp_path) == before


def test_settings_follow_values_and_not_identity():
    task = om.Task(observations=2, actions=2, horizon=2, reward=[0, 1], episodes=5)

    def changed(*pairs):
        one, other = (run_settings(*pair, task, jax.random.key(0)) for pair in pairs)
        return [phrase.split()[0] for phrase in differences(one, other)]

    def scheduled(scale):
        return TIGER, Boosted(om.OMLE(states=2, beta=lambda k: scale * k))

    def family(accuracy):
        return TIGER, om.OMLE(family=om.SoftmaxFamily(om.problems.tiger(accuracy=accuracy)))

    def lake(wrap=lambda env: env, **options):
        return wrap(gymnasium.make("FrozenLake-v1", **options)), Bandit()

    def clipped(most):
        return lake(lambda env: gymnasium.wrappers.ClipReward(env, 0, most))

    assert changed(scheduled(1), scheduled(1.0)) == changed(family(0.8), family(0.8)) == []
    assert changed(scheduled(1), scheduled(2)) == ["learner.learner.beta"]
    assert changed(family(0.8), family(0.7)) == ["learner.family"]
    assert changed(lake(render_mode="ansi"), lake(gymnasium.wrappers.RecordEpisodeStatistics)) == []
    assert changed(clipped(1), clipped(1)) == []
    for other in (lake(max_episode_steps=3), lake(), clipped(2)):
        assert changed(clipped(1), other) == ["environment's"]
    assert changed(lake(), lake(is_slippery=False)) == ["environment"]

    def bandit(pays):
        # Nothing but a trace finds what the function reads from another object.
        held = SimpleNamespace(pays=jnp.array(pays))
        return om.JaxEnv(
            lambda key: (0, 0), lambda k, s, a: (0, 0, held.pays[a], False), 1, 2
        ), Bandit()

    def table(*values):
        return TIGER, om.OMLE(states=2, beta=(lambda betas: lambda k: betas[k])(np.array(values)))

    for other, name in ((bandit, "environment.program"), (Paying, "environment.pays")):
        pair = [
            other(pays) for pays in ([0.0] * 999 + [1], [0.0] * 999 + [1], [0.0] * 998 + [1, 0])
        ]
        pair = [one if other is bandit else (one, Bandit()) for one in pair]
        assert changed(*pair[:2]) == [] and changed(*pair[1:]) == [name]
    assert changed(table(1, 2), table(1, 3)) == ["learner.beta"]
    scripts = [(TIGER, om.OMLE(beta=eval("lambda k: SCALE", {"SCALE": one}))) for one in (1, 2)]
    assert changed(*scripts) == ["learner.beta"]
    failing = [lake(lambda env, at=at: Failing(env, at, None)) for at in (1, 2, None)]
    assert changed(*failing[:2]) == ["environment's"] and changed(*failing[1:]) == []


class Paying(gymnasium.Env):
    def __init__(self, pays):
        self.pays = pays


def test_the_checksums_of_version_2_can_still_be_made():
    env = om.POMDP([1], [[[1]]], {"a": [[0.5, 0.5]], "b": [[1, 0]]}, {"a": [0, 1]}, cost=[2])
    learner = om.OMLE(family=om.SoftmaxFamily(om.problems.tiger()))
    task = om.Task(observations=2, actions=2, horizon=2)
    made = run_settings(
        env, learner, task, jax.random.key(0), fields=migrations.fields_of_version_2
    )
    assert (made["environment"][-10:], made["learner.family"][-10:]) == ("2dd73d6e3e", "f5fd9951a4")


def test_a_folder_in_use_is_refused_by_a_lock_that_nfs_can_take(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def as_on_nfs(file, operation, real=fcntl.flock):
        writable = fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
        if not writable:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with pytest.raises(ValueError, match="another run is writing"):
        learn(tmp_path, callback=lambda _: learn(tmp_path, resume=True))
    assert set(contents(tmp_path)) == {"run.omle", "metrics.jsonl"}


@pytest.mark.parametrize(
    ("call", "refused"), [("replace", {3, 4}), ("open", {3}), ("chmod", range(99))]
)
def test_a_run_outlasts_refusals_by_the_file_system(call, refused, tmp_path, monkeypatch):
    broken(tmp_path)
    (tmp_path / "run.omle").chmod(0o600)
    real, calls = getattr(os, call), []

    def flaky(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) in refused:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real(*arguments, **keywords)

    monkeypatch.setattr(os, call, flaky)
    assert_same_run(learn(tmp_path, resume=True), om.load(tmp_path))
    assert len(calls) > 4 and stat.S_IMODE((tmp_path / "run.omle").stat().st_mode) == 0o600


def coin():
    def reset(key):
        side = jax.random.bernoulli(key).astype(int)
        return side, side

    def step(key, side, action):
        return 2, side, (action == side).astype(float), False

    return om.JaxEnv(reset, step, observations=3, actions=2)


LOCK, MAZE = om.problems.revealing_lock(horizon=2, actions=2), om.problems.t_maze(2)
EARLIER_RELEASES = {
    "omle-v1": {"env": LOCK, "learner": om.OMLE(states=2, stationary=False), "episodes": 12},
    "lake-v1": CASES["gymnasium"],
    "default-v2": {"env": MAZE, "learner": om.OMLE(), "episodes": 16},
    "finished-v2": {"env": MAZE, "learner": om.OMLE(), "episodes": 16},
    "blackjack-v2": {"env": "Blackjack-v1", "learner": om.OMLE(), "episodes": 16, "horizon": 3},
    "states-v2": {"env": LOCK, "learner": om.OMLE(states=2), "episodes": 12},
    "jax-env-v2": {"env": coin(), "learner": om.OMLE(), "episodes": 16, "horizon": 2},
    "default-v3": {"env": MAZE, "learner": om.OMLE(), "episodes": 16},
}


@pytest.mark.parametrize("name", EARLIER_RELEASES)
def test_a_run_of_an_earlier_release_goes_on_with_all_its_episodes(name, tmp_path, monkeypatch):
    if name == "jax-env-v2" and sys.version_info[:2] != (3, 11):
        pytest.skip("its checksum is of Python 3.11's bytecode")
    shutil.copytree(Path(__file__).parent / "checkpoints" / name, tmp_path, dirs_exist_ok=True)
    old, settings = om.load(tmp_path), EARLIER_RELEASES[name]
    if name == "finished-v2":
        assert_same_run(learn(tmp_path, resume=True, **settings | {"episodes": 8}), old)
    if name not in ("omle-v1", "default-v3"):
        # Each shape of OMLE takes seconds to compile, and its steps are not what is tested.
        for step in ("init", "propose", "observe", "recommend", "preview"):
            quick = getattr(Bandit(), step, Bandit().recommend)
            monkeypatch.setattr(om.OMLE, step, staticmethod(quick), raising=False)
    with pytest.raises(ValueError, match="horizon was"):
        learn(tmp_path, resume=True, **settings | {"horizon": 1})
    run = learn(tmp_path, resume=True, **settings)
    assert len(old.data) < len(run.data) == settings.get("episodes", 30)
    kept = run.data[: len(old.data)].trimmed()
    np.testing.assert_equal(jax.tree.leaves(kept), jax.tree.leaves(old.data.trimmed()))
    np.testing.assert_equal(list(run.history)[: len(old.history)], list(old.history))


def test_a_bad_checkpoint_is_named_and_left_alone(tmp_path):
    broken(tmp_path)
    file = tmp_path / "run.omle"

    def refused(message):
        before = contents(tmp_path)
        with pytest.raises(ValueError, match=message):
            learn(tmp_path, resume=True)
        assert contents(tmp_path) == before

    file.write_bytes(file.read_bytes()[:-200])
    refused("damaged")
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("manifest.json", '{"format": "omle_jax", "version": 99}')
    refused("newer")
    om.save(learn(), file, overwrite=True)
    refused("not a checkpoint")
    with pytest.raises(ValueError, match="is a file"):
        learn(file)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        learn(tmp_path, callback=lambda row: row["round"] == 2 and patch.setattr(os, "fsync", full))
    assert len(caught.value.run.data) == 12 and "could not" in caught.value.__notes__[-1]
    assert len(om.load(tmp_path).data) == 8
    assert_same_run(learn(tmp_path, resume=True), learn())
