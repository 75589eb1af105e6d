"""The `omle` command, as a person or a script uses it."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from bandits import Bandit, assert_same_run

import omle_jax as om
from omle_jax.cli import learn as learn_command, pictures, terminal
from omle_jax.cli.choices import make_learner, model_class
from omle_jax.cli.commands import LEARNERS
from omle_jax.cli.main import app
from omle_jax.run.learning import round_note


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def omle(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 1e6)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            app(shlex.split(line), prog_name="omle")
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def bandit(monkeypatch):
    """Puts a learner that compiles nothing in every learner's place, and draws no plots."""
    monkeypatch.setattr(learn_command, "make_learner", lambda *_, **__: Bandit())
    monkeypatch.setattr(pictures, "_saved", lambda *_: [])


def python(*arguments, **variables):
    own = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=own | variables, capture_output=True, text=True, check=True)


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "omle_jax", "learn", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--reward-values" in done.stdout and "typer" in imported
    assert not imported & {"jax", "numpy", "pandas", "matplotlib", "gymnasium"}


CACHED = """
import os, pathlib, sys, types
from omle_jax.cli import main, terminal

def run(flags):
    import jax

    found, entries = [], pathlib.Path(os.environ["XDG_CACHE_HOME"], "omle_jax")
    for _ in range(3):
        jax.clear_caches()
        found.append(int(jax.jit(lambda x: -x)(-7)))
        for file in entries.glob("*lambda*-cache"):
            found.append("whole" if file.stat().st_size > 20 else "damaged")
            file.write_bytes(file.read_bytes()[:20])
    return terminal.Result([" ".join(map(str, found))])

sys.argv = ["omle", "inspect", "tiger"]
sys.modules["omle_jax.cli.inspect"] = types.SimpleNamespace(run=run, __spec__=None)
main.main()
"""


def test_compilations_are_cached_and_a_damaged_or_unwritable_cache_is_harmless(tmp_path):
    (tmp_path / "file").touch()
    for home, said in ((tmp_path, "7 whole 7 whole 7 whole\n"), (tmp_path / "file", "7 7 7\n")):
        done = python("-c", CACHED, XDG_CACHE_HOME=str(home))
        assert done.stdout == said and all("working" in line for line in done.stderr.splitlines())


def test_the_version_names_the_kernel(omle, monkeypatch):
    monkeypatch.setattr("omle_jax.inference.native.kernel_name", lambda: "xla")
    assert omle("--version") == (0, f"omle {om.__version__}, CPU kernel xla\n", "")


INTERRUPTED = """
import signal, sys, time, types
signal.signal(signal.SIGINT, signal.default_int_handler)

class Dropper:
    "Ctrl-C comes in a destructor, where Python drops it."
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name == place:
            Dropper()

def run(flags):
    try:
        Dropper()
        time.sleep(0.5), time.sleep(0.5)
        print("went on")
    finally:
        time.sleep(0.3), time.sleep(0)
        print("saved")

place, sys.argv = sys.argv[1], ["omle", "inspect", "tiger"]
sys.meta_path.insert(0, Finder())
sys.modules["omle_jax.cli.inspect"] = types.SimpleNamespace(run=run, __spec__=None)
from omle_jax.__main__ import main
main()
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
@pytest.mark.parametrize(("place", "said"), [("typer", ""), ("the work", "saved\n")])
def test_one_ctrl_c_ends_the_command_wherever_it_lands(place, said):
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, place], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (130, "", f"{said}Interrupted.\n")


def test_a_long_command_shows_signs_of_life_in_a_pipe(omle, monkeypatch):
    spoke = threading.Event()
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(terminal, "say", lambda text: "working" in text and spoke.set())
    monkeypatch.setattr(
        "omle_jax.cli.inspect.run", lambda _: terminal.Result([f"{spoke.wait(30)}"])
    )
    assert omle("inspect tiger").out == "True\n"


def test_a_picture_that_cannot_be_written_does_not_withhold_the_result(omle, tmp_path, monkeypatch):
    monkeypatch.setattr(learn_command, "make_learner", lambda *_, **__: Bandit())
    monkeypatch.setattr(om.plots, "policy", lambda *_, **__: 1 / 0)
    (tmp_path / "run" / "returns.png").mkdir(parents=True)
    done = omle("learn FrozenLake-v1 --episodes 4 --cost 0=1 --json --out run")
    assert done.json["episodes"] == 4 and done.json["return"] < 0
    assert "returns.png is left out" in done.err and "policy.png is left out" in done.err


def test_learn_saves_a_run_that_plan_and_inspect_read(omle, tmp_path):
    line = "learn random_deterministic --horizon 2 --learner deterministic --out '[red]run'"
    learned = omle(f"{line} --json").json
    out = tmp_path / "[red]run"
    best = om.plan(om.problems.random_deterministic(horizon=2)).value
    assert learned["episodes"] == len(om.load(out).data) == 20_000
    assert learned["value"] == pytest.approx(best, abs=0.02)
    assert len((out / "metrics.jsonl").read_text().splitlines()) == learned["rounds"]
    assert {f.stem for f in out.glob("*.png")} == {"regret", "policy", "transition", "emission"}
    assert omle("plan '[red]run' --json").json["value"] == pytest.approx(best, abs=0.1)
    assert "Learned POMDP" in omle("inspect '[red]run'").out
    refused = omle(line)
    assert refused.status == 2 and "[red]run already holds a run; pass --resume" in refused.err


def test_learn_says_what_it_chose(omle, bandit):
    assert " --horizon 10 --discount 1 --states auto\n" in omle("learn tiger --episodes 8").out
    done = omle("learn tiger --episodes 8 --xi 0.3 --states 2")
    chosen = "--horizon 10 --discount 1 --alpha 0 --window 1 --stationary"
    assert f"{chosen} --emission-given move" in done.out and chosen in done.err
    assert "9.438" in done.out and "--xi 0.3" in done.out and "4/8 episodes" in done.err
    assert omle("learn tiger --episodes 8 --quiet").err == ""


def test_learn_takes_files_and_gymnasium_ids(omle, bandit):
    om.write_pomdp(om.problems.tiger(discount=0.9), "tiger.POMDP")
    settings = omle("learn tiger.POMDP --episodes 4 --json").json["settings"]
    assert (settings["horizon"], settings["discount"], settings["states"]) == (10, 0.9, "auto")
    endless = omle("learn tiger.POMDP --steps 250 --json").json
    assert (endless["steps"], endless["settings"]["horizon"]) == (250, None)
    assert omle("learn river-swim --alpha 0.1 --episodes 4 --json").json["settings"]["states"] == 6

    lake = omle("learn FrozenLake-v1 --reward 15=1 --episodes 4 --json").json
    assert "value" not in lake
    assert (lake["settings"]["horizon"], lake["settings"]["states"]) == (100, "auto")
    assert omle("learn CliffWalking-v1 --episodes 1 --json").json["settings"]["horizon"] == 200
    for flags in ("--alpha 0.1", "--step-dependent", "--learner oom-ucb"):
        assert (
            omle(f"learn FrozenLake-v1 --episodes 4 {flags} --json").json["settings"]["states"]
            == 16
        )
    settings = omle("learn revealing-lock --states auto --episodes 4 --json").json["settings"]
    assert settings == {"horizon": 7, "discount": 1, "episodes": 4, "states": "auto"}
    assert omle("learn t_maze --episodes 4 --json").json["settings"]["states"] == "auto"
    line = "learn omle_jax.problems.gym:omle/Tiger-v0 --reward-values -100,-1,10 --episodes 4"
    assert omle(f"{line} --json").json["settings"]["horizon"] == 10


@pytest.mark.parametrize(
    ("name", "line", "states"),
    [
        ("command-v1", "FrozenLake-v1 --reward 15=1 --horizon 3 --episodes 3 --learner greedy", 16),
        ("command-v2", "tiger --horizon 3 --episodes 12", 2),
    ],
)
def test_an_older_command_resumes_with_the_class_that_it_chose(
    omle, monkeypatch, name, line, states
):
    shutil.copytree(Path(__file__).parent / "checkpoints" / name, "run")

    def init(self, *_, **__):
        raise ValueError(f"resumed with {self.states} states")

    for learner in (om.learners.Greedy, om.OMLE):
        monkeypatch.setattr(learner, "init", init)
    assert f"resumed with {states} states" in omle(f"learn {line} --out run --resume").err


def test_the_summary_gives_the_states_and_the_status(omle, bandit, monkeypatch):
    def learn(*arguments, real=learn_command.learn, **settings):
        run = real(*arguments, **settings)
        return dataclasses.replace(run, model=om.problems.river_swim(), status="use more states")

    monkeypatch.setattr(learn_command, "learn", learn)
    line = "learn tiger --episodes 4"
    assert re.search(r"model's states +6\n +status +use more states", omle(line).out)
    assert {"states": 6, "status": "use more states"}.items() <= omle(f"{line} --json").json.items()
    assert round_note({"return": 1, "states": 12.0}) == "return 1.00, states 12"


def test_ctrl_c_says_how_to_resume_and_resuming_changes_nothing(omle, bandit, monkeypatch):
    def observe(self, state, episodes, real=Bandit.observe):
        print("an environment's chatter")
        if state["n"] == 3:
            raise KeyboardInterrupt
        return real(self, state, episodes)

    line = "learn tiger --episodes 20 --json --out"
    with monkeypatch.context() as patch:
        patch.setattr(Bandit, "observe", observe)
        stopped = omle(f"{line} tiger")
    assert (stopped.status, stopped.out) == (130, "")
    assert "12 finished episodes are saved in tiger; to go on, add --resume" in stopped.err
    assert "has not finished" in omle("inspect tiger").out
    assert omle(f"{line} tiger --resume").json | {"out": "whole"} == omle(f"{line} whole").json
    assert_same_run(om.load("tiger"), om.load("whole"))
    assert omle("learn tiger --out tiger --resume --json").json["episodes"] == 20
    assert omle("learn tiger --out tiger --resume --json --episodes 24").json["rounds"] == 6


def test_learn_takes_a_budget_of_time(omle, bandit):
    done = omle("learn tiger --seconds 0.2 --json").json
    assert done["settings"]["seconds"] == 0.2 and "episodes" not in done["settings"]


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_is_made_with_the_settings_that_it_takes(name):
    settings = {"states": 3, "alpha": 0.1, "window": 1, "stationary": False, "beta": 2, "xi": 0.4}
    learner = make_learner(name, **settings)
    inner = getattr(learner, "learner", learner)
    assert type(learner).__name__.lower() == name.replace("-", "")
    assert inner.xi == 0.4 if name == "deterministic" else (inner.states, inner.alpha) == (3, 0.1)


@pytest.mark.parametrize(
    ("problem", "given", "expected"),
    [
        ("tiger", {}, (2, 0, 1, True, "move")),
        ("revealing_lock", {}, (2, 0.24, 1, False, "state")),
        ("revealing_lock", {"states": 3}, (3, 0, 1, False, "state")),
        ("revealing_lock", {"stationary": True}, (2, 0, 1, True, "state")),
        ("revealing_lock", {"alpha": 0.1, "window": None}, (2, 0.1, 1, False, "state")),
        ("multistep_lock", {}, (2, 0.8, 3, False, "state")),
        ("multistep_lock", {"alpha": 0}, (2, 0, 1, False, "state")),
        ("multistep_lock", {"window": 2}, (2, 0, 2, False, "state")),
        ("blind_lock", {}, (2, 0, 1, False, "state")),
    ],
)
def test_the_model_class_holds_the_truth(problem, given, expected):
    assert tuple(model_class(getattr(om.problems, problem)(), **given).values()) == expected


def test_plan_matches_rewards_by_their_printed_labels(omle):
    labels = [-25, "a=b", ("[/x]", 1)]
    om.save(om.POMDP([1], [[[1]]], [[0.5, 0.25, 0.25]], observation_labels=labels), "m.omle")
    rewards = "--reward -25.0=-1 --reward a=b=4 --reward '([/x], 1)=8'"
    planned = omle(f"plan m.omle --horizon 3 {rewards} --out p.omle --json").json
    # Four observations, each worth -1/2 + 1 + 2.
    assert planned["value"] == planned["upper_bound"] == pytest.approx(10)
    assert om.load("p.omle").horizon == 3 and omle("inspect p.omle").out.startswith("Policy")
    assert "exists" in omle(f"plan m.omle --horizon 3 {rewards} --out p.omle").err
    assert "not a model" in omle("plan p.omle --horizon 3").err
    assert "pass --reward," in omle("plan m.omle --horizon 3").err
    assert "pass --horizon," in omle(f"plan m.omle {rewards}").err


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("revealing-lock", ["m = 1  0.3\n", "OMLE suits it", "--learner deterministic"]),
        ("multistep-lock", ["m = 2  0\n", "m = 3  1\n", "Multi-step OMLE", "--window 3"]),
        ("blind-lock", ["m = 3  0\n", "look alike"]),
        ("tiger", ["rewards as symbols", "--emission-given move"]),
    ],
)
def test_inspect_gives_sigma_and_a_learner(omle, name, words):
    out = omle(f"inspect {name}").out
    assert all(word in out or word in out.replace("\n", " ") for word in words), out


def test_channels_are_inspected_and_rewarded_by_name(omle, bandit):
    emission = {"mood": [[0.9, 0.1], [0.2, 0.8]], "pulse": [[0.5, 0.5], [0.5, 0.5]]}
    om.save(om.POMDP([1, 0], [np.eye(2)], emission), "two.omle")
    om.save(om.POMDP([1], [[[1]]], {f"c{i}": [[0.5, 0.5]] for i in range(20)}), "many.omle")
    assert "m = 1  0." in omle("inspect two.omle").out
    assert "1,048,576 combinations" in omle("inspect many.omle").out
    line = "learn two.omle --reward mood:0=1 --reward pulse:1=2 --cost 0=0.5 --horizon 2"
    value = omle(f"{line} --episodes 4 --json").json["value"]
    assert value == pytest.approx(3 * (0.9 + 1) - 2 * 0.5)


def test_fit_prints_labels_as_typed_and_saves_a_model_to_plan_in(omle, tmp_path):
    rows = ["1,:smile:,[/b]", "1,:smile:,\x1b[2J", "1,go,[/b]", "2,:smile:,[/b]", "2,go,[/b]"]
    (tmp_path / "log.csv").write_text("\n".join(["who,did,saw", *rows]))
    line = "fit log.csv --states 1 --episode who --action did --observation saw"
    done = omle(f"{line} --out fit")
    assert done.status == 0 and "\x1b" not in done.out
    assert ["action", "state", r"\x1b[2J", "[/b]"] in map(str.split, done.out.splitlines())
    assert [":smile:", "0", "0.333", "0.667"] in map(str.split, done.out.splitlines())
    assert len(list((tmp_path / "fit").glob("*.png"))) == 6
    score = omle(f"{line} --json").json["log_likelihood"]
    assert score == pytest.approx(np.log(4 / 27), abs=1e-3)
    planned = omle("plan fit --horizon 2 --reward [/b]=1 --json").json
    assert planned["value"] == pytest.approx(2, abs=1e-3)
    assert "already holds model.omle" in omle(f"{line} --out fit").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("learn tigr", "the built-in problems are tiger"),
        ("learn [/b].POMDP", "no file or built-in problem '[/b].POMDP'"),
        ("learn bad.POMDP", "bad.POMDP, line 1"),
        ("learn CartPole-v1 --reward-values 1", "continuous"),
        ("learn tiger --states many", "a whole number or auto"),
        ("learn tiger --states auto --learner oom-ucb", "pass --states N"),
        ("learn tiger --states auto --step-dependent", "--step-dependent needs --states"),
        ("learn tiger --cost jump=1", "'jump', which is not among the actions"),
        ("learn FrozenLake-v1 --reward-values 1,x", "'x' is not a finite number"),
        ("learn FrozenLake-v1 --reward-values 1,2", "paid 0"),
        ("learn tiger --learner best", "the learners are omle"),
        ("learn tiger --resume", "--resume needs --out"),
        ("learn tiger --episodes 0", "episodes must be"),
        ("learn tiger --out bad.POMDP", "is a file"),
        ("learn random-overcomplete --window 1 --alpha 0.2", "Use --window 2"),
        ("fit gone.csv --states 2 --episode e --observation o", "gone.csv"),
        ("plan tiger --horizon 1000000000", "limit"),
        ("plan tiger --reward tiger-left", "LABEL=X"),
        ("plan tiger --reward lion=1", "'tiger-left'"),
        ("plan tiger --reward tiger-left=1 --reward tiger-left=2", "more than once"),
        ("plan 'my horizon=3.POMDP'", "'my horizon=3.POMDP'"),
        ("inspect .", "holds neither"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(omle, tmp_path, line, cause):
    (tmp_path / "bad.POMDP").write_text("states 2\n")
    done = omle(line)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1), done.err
    assert cause in done.err
