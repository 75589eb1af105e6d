"""Budgets of time and steps, stopping, extending, warm starts and continuing tasks."""

import math
import shutil
import time
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from bandits import Bandit, assert_same_run, stop_at
from gymnasium import spaces
from test_gymnasium import Countdown, Echo, Rooms, Strict, room_of
from test_simulation import two_channels

import omle_jax as om
from omle_jax.base.arrays import replaced
from omle_jax.data.episodes import TERMINATED, UNSEEN, WENT_ON
from omle_jax.model.core import binned
from omle_jax.storage import folder

KEY = jax.random.key(0)
TIGER = om.problems.tiger(horizon=3)
FOR_EVER = {"horizon": math.inf, "discount": 0.9, "key": KEY}


class Spy(Bandit):
    """Keeps its task and whatever it observes."""

    def __init__(self):
        vars(self).update(each=2, given=[])

    def init(self, task, *, key):
        vars(self)["task"] = task
        return super().init(task, key=key)

    def observe(self, state, episodes):
        self.given.append(episodes)
        return super().observe(state, episodes)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to `now`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


def slow(clock, step=0.0, propose=0.0, recommend=0.0, each=2, compiling=0.0, growing=0.0):
    class Slow(Bandit):
        def propose(self, state):
            clock.now += propose + compiling * (clock.now == 3)
            state["n"] += 1
            return om.learners.Proposal(
                [self.preview(state).policy], [int(each * 1.1 ** (state["n"] * bool(growing)))]
            ), state

        def preview(self, state):
            return super().recommend(state)

        def recommend(self, state):
            clock.now += recommend + growing * (env.episode + 1)
            return self.preview(state)

    def waiting(episode, left, outcome):
        clock.now += step
        return outcome

    env = Countdown(waiting)
    return env, Slow()


@pytest.mark.parametrize(
    "costs",
    [
        {"propose": 1},
        {"propose": 9},
        {"propose": 2, "growing": 0.015},
        {"propose": 1, "compiling": 60},
        {"propose": 1, "recommend": 15},
        {"step": 0.1, "recommend": 5, "each": 10**6},
    ],
)
def test_a_run_ends_within_a_tenth_of_its_seconds(costs, clock, capsys):
    run = om.learn(*slow(clock, **costs), horizon=5, seconds=100, key=KEY, progress=True)
    assert 90 <= clock.now <= 110 and run.status is None
    assert run.history[-1]["episodes"] == len(run.data)
    assert "/100 seconds" in (bar := capsys.readouterr().err) and "left, return" in bar


def test_seconds_count_over_resumes_and_can_be_extended(clock, tmp_path):
    settings = {"horizon": 5, "key": KEY, "out": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        om.learn(*slow(clock, propose=5), seconds=100, callback=stop_at(8), **settings)
    for seconds, rounds in (100, 20), (100, 20), (150, 30):
        clock.now += 1000
        assert len(om.learn(*slow(clock, propose=5), seconds=seconds, **settings).history) == rounds


def test_the_first_budget_that_is_spent_ends_the_run():
    run = om.learn(Countdown(), Bandit(), horizon=5, steps=100, episodes=1000, seconds=1e6, key=KEY)
    assert 100 <= run.data.steps.sum() == run.history[-1]["steps"] < 105
    assert len(om.learn(TIGER, Bandit(), steps=100, episodes=7, key=KEY).data) == 7
    assert len(om.learn(TIGER, Bandit(), seconds=1e-9, key=KEY).history) == 1


def test_a_stopped_run_has_the_quick_answer_and_outlasts_a_failing_one(tmp_path):
    class Quick(Bandit):
        def preview(self, state):
            return om.learners.Recommendation(self._always(state, 1 // (4 - state["n"])), TIGER)

    for round, action in (3, 1), (4, 1), (2, 0):
        out = tmp_path / str(round)
        with pytest.raises(KeyboardInterrupt) as caught:
            om.learn(TIGER, Quick(), episodes=99, key=KEY, out=out, callback=stop_at(round))
        for run in caught.value.run, om.load(out):
            assert run.policy.action_probs[0, 0, action] == 1 and run.model.states == 2
        assert len(caught.value.__notes__) == 2


def test_a_finished_run_is_extended_from_its_state(tmp_path):
    env, settings = Countdown(), {"horizon": 5, "key": KEY, "out": tmp_path, "resume": True}
    om.learn(env, Spy(), episodes=8, **settings)
    run = om.learn(env, spy := Spy(), episodes=20, **settings)
    assert env.episode + 1 == 20 and sum(map(len, spy.given)) == 12
    assert_same_run(run, om.learn(env, Spy(), episodes=20, horizon=5, key=KEY))


@pytest.mark.parametrize("make", [Rooms, lambda: Strict(spaces.Discrete(6))])
@pytest.mark.parametrize("writing", [(9, 0), (0, 0)])
def test_a_kill_loses_no_episode_of_gymnasium(make, writing, tmp_path, monkeypatch):
    class Copying(gymnasium.Wrapper):
        """Copies the folder before each episode, which is what a kill then would leave."""

        resets, source = 0, tmp_path / "run"

        def reset(self, **keywords):
            if self.source:
                shutil.copytree(self.source, tmp_path / str(self.resets))
            self.resets += 1
            return super().reset(**keywords)

    monkeypatch.setattr(folder, "_WRITING", writing)
    settings = {"episodes": 12, "horizon": 3, "key": KEY, "resume": True}
    unbroken = om.learn(Copying(make()), Bandit(), out=tmp_path / "run", **settings)
    Copying.source = None
    with pytest.raises(ValueError, match="horizon was 3"):
        om.learn(Copying(make()), Bandit(), out=tmp_path / "1", **settings | {"horizon": 2})
    for played in (0, 1, 4, 7, 11):
        with (tmp_path / str(played) / "journal.jsonl").open("a") as journal:
            journal.write("[3, [0,")
        run = om.learn(env := Copying(make()), Bandit(), out=tmp_path / str(played), **settings)
        assert env.resets == 12 - played
        assert_same_run(run, unbroken)
        assert run.data.spaces == unbroken.data.spaces


def test_a_log_is_matched_by_value_and_counts_in_nothing():
    rows = {"id": [1, 1, 1, 1, 2], "did": ["open-left", "listen", "listen", "listen", "listen"]}
    rows |= {"saw": ["tiger-right"] * 5, "paid": [10, -1, -1, -1, -1]}
    log = om.read_episodes(
        pd.DataFrame(rows), episode="id", action="did", observation="saw", reward="paid"
    )
    run = om.learn(TIGER, spy := Spy(), episodes=4, data=log, key=KEY)
    earlier = spy.given[0]
    assert earlier.spaces == spy.task.spaces and (spy.task.earlier, spy.task.episodes) == (2, 4)
    assert earlier.observations.tolist() == [[-1, 1, 1, 1], [-1, 1, -1, -1]]
    assert earlier.actions.tolist() == [[1, 0, 0], [0, -1, -1]]
    assert earlier.rewards.tolist() == [[10, -1, -1], [-1, 0, 0]]
    (row,) = run.history
    assert len(run.data) == 4 and row["regret"] == pytest.approx(4 * (2.72 - row["value"]))


def test_another_runs_episodes_share_their_labels_and_outlast_a_resume(tmp_path):
    settings = {"episodes": 12, "horizon": 3, "key": KEY}
    other = om.learn(Rooms(), Bandit(), **settings | {"key": jax.random.key(1)})
    unbroken = om.learn(Rooms(), spy := Spy(), data=other, **settings)
    rooms = np.array(list(map(room_of, unbroken.data.spaces.observations)))
    theirs = np.array(list(map(room_of, other.data.spaces.observations)))[other.data.observations]
    np.testing.assert_array_equal(rooms[spy.given[0].observations], theirs)

    class Unsaved(Spy):
        def init(self, task, *, key):
            return super().init(task, key=key) | {"own": self}

    settings |= {"out": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        om.learn(Rooms(), Unsaved(), data=other, callback=stop_at(1), **settings)
    with pytest.raises(ValueError, match="data was"):
        om.learn(Rooms(), Unsaved(), data=other.data[1:], **settings)
    assert_same_run(om.learn(Rooms(), Unsaved(), **settings), unbroken)


@pytest.mark.parametrize(
    ("space", "label"),
    [
        (spaces.MultiDiscrete([3, 2]), (2, 1)),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)), (("a", 1), ("b", 2))),
    ],
)
def test_a_logs_channels_are_the_parts_of_an_observation(space, label):
    env = Echo(space)
    env.action_space, env.step = spaces.Discrete(1), lambda _: (space.sample(), 0, False, False, {})
    rows = pd.DataFrame({"b": [2, 2], "a": [1, None], "did": 0, "paid": 0})
    log = om.read_episodes(rows, observation=["b", "a"], channels=True, action="did", reward="paid")
    om.learn(env, spy := Spy(), episodes=1, horizon=2, data=log, key=KEY)
    assert spy.given[0].observations.tolist() == [
        [-1, spy.task.spaces.observations.index(label), -1]
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation_labels": ["tiger-left", "lion", "cat"]}, "data has the observation 'lion'"),
        ({"action_labels": ["run"]}, "data has the action 'run'"),
        ({"rewards": None}, "data has no rewards"),
        ({"rewards": [[np.nan]], "reward_values": [1]}, "episode 0 of data lacks a reward"),
        ({"rewards": [[3]]}, "data has the reward 3, but"),
    ],
)
def test_a_log_of_something_else_is_refused(change, message):
    log = om.Episodes.from_sequences([[0, 1]], [[0]], **{"rewards": [[-1]], **change})
    with pytest.raises(ValueError, match=message):
        om.learn(TIGER, Bandit(), episodes=1, data=log, key=KEY)


class Alternating(Bandit):
    """Each round's policy is new, and takes the action that was not taken last."""

    def recommend(self, state):
        own = state["task"].spaces
        successor = np.zeros((1, 2, 2, *np.add(own.symbol_shape[:2], [1, 0])), int)
        successor[:, :, 0] = 1
        opening = np.zeros((1, successor.shape[3]), int)
        return om.learners.Recommendation(
            om.Policy(np.ones(1), opening, np.eye(2)[None], successor, own)
        )

    def propose(self, state):
        first = om.Policy.uniform(state["task"].spaces, math.inf)
        return om.learners.Proposal([first, self.recommend(state).policy], [1, 2]), state


def ring(kind):
    """Seven places in a ring, of which the first pays; action 1 now and then skips one."""
    moves = np.roll(np.eye(7), 1, 1)
    model = om.POMDP(np.eye(7)[0], [moves, (moves + moves @ moves) / 2], np.eye(7), np.eye(7)[0])

    def step(key, place, action):
        place = (place + 1 + action * jax.random.bernoulli(key)) % 7
        return place, place, (place == 0).astype(float), False

    if kind == "jax":
        return om.JaxEnv(lambda key: (0, jnp.int32(0)), step, 7, 2)
    return model if kind == "model" else om.problems.to_gymnasium(model)


@pytest.mark.parametrize("kind", ["model", "jax", "gymnasium"])
def test_a_continuing_task_is_never_reset_and_each_policy_catches_up(kind, tmp_path):
    env = ring(kind)
    run = om.learn(env, Alternating(), steps=850, **FOR_EVER)
    data = run.data
    assert data.steps.tolist() == [100] * 8 + [50] and (data.endings == UNSEEN).all()
    np.testing.assert_array_equal(data.observations[1:, 0], data.observations[:-1, -1])
    moved = np.diff(data.observations)[data.in_episode] % 7
    assert set(moved) == {1, 2} and (moved <= 1 + data.actions[data.in_episode]).all()
    taken = data.actions[data.in_episode]
    planned = np.arange(850) // 100 % 3 > 0
    assert (taken != np.roll(taken, 1))[planned].all() and run.policy.horizon == math.inf
    assert run.history[0]["return"] == pytest.approx(data.rewards[:3].mean() / 0.1)
    if kind == "model":
        shortfalls = np.diff(run.history["steps"], prepend=0) * (
            run.history[0]["optimal_value"] - run.history["value"]
        )
        assert run.history[-1]["regret"] == pytest.approx(0.1 * shortfalls.sum())

    settings = {"steps": 850, "out": tmp_path, "resume": True, **FOR_EVER}
    with pytest.raises(KeyboardInterrupt):
        om.learn(env, Alternating(), callback=stop_at(1), **settings)
    resumed = om.learn(env, Alternating(), **settings)
    if kind == "gymnasium":
        assert resumed.data.endings[1:4].tolist() == [UNSEEN, WENT_ON, UNSEEN]
        assert resumed.data.steps.sum() == 850 and resumed.data.observations[3, 0] == 0
    else:
        assert_same_run(resumed, run)


def test_a_policy_planned_for_one_stretch_starts_afresh_in_each():
    class Afresh(Alternating):
        def propose(self, state):
            policy = self.recommend(state).policy
            latched = replaced(policy, successor=0 * policy.successor + 1, planned_for=100)
            return om.learners.Proposal([latched], [3]), state

    actions = om.learn(ring("model"), Afresh(), steps=300, **FOR_EVER).data.actions
    assert not actions[:, 0].any() and actions[:, 1:].all()


def test_a_continuing_task_is_reset_when_it_ends():
    data = om.learn(env := Countdown(), Bandit(), steps=40, **FOR_EVER).data
    assert data.steps.sum() == 40 and env.episode + 1 == len(data)
    assert (data.endings[:-1] == TERMINATED).all()
    with pytest.raises(ValueError, match="pass a single environment"):
        om.learn(gymnasium.vector.SyncVectorEnv([Countdown] * 2), Bandit(), steps=9, **FOR_EVER)


def test_a_long_log_is_cut_into_stretches():
    model = ring("model")
    log = om.simulate(model, episodes=2, horizon=150, key=KEY)
    om.learn(model, spy := Spy(), steps=1, discount=0.9, data=log, key=KEY)
    earlier = spy.given[0]
    assert spy.task.continuing and earlier.steps.tolist() == [100, 50] * 2
    np.testing.assert_array_equal(earlier.observations[1, :51], log.observations[0, 100:])
    assert earlier.endings[[0, 2, 3]].tolist() == [UNSEEN, UNSEEN, WENT_ON]


def test_a_logs_stretches_follow_on_where_no_first_observation_is_seen():
    log = om.simulate(TIGER, episodes=2, horizon=150, key=KEY)
    om.learn(TIGER, spy := Spy(), steps=1, data=log, **FOR_EVER)
    assert (spy.given[0].observations[:, 0] == -1).all()
    assert spy.given[0].endings.tolist() == [UNSEEN, WENT_ON] * 2


def many_channels():
    return om.POMDP([1], [[[1]]] * 2, {f"c{n}": [[0.5, 0.5]] for n in range(20)}, {"c0": [0, 1]}, 3)


def measured(**pays):
    emission = {"size": om.Gaussian([0, 3], 1), "c0": [[0.9, 0.1], [0.2, 0.8]]}
    return om.POMDP([0.5, 0.5], [np.eye(2)] * 2, emission, {"c0": [0, 1], **pays}, 3)


@pytest.mark.parametrize(
    ("model", "scored"),
    [
        (two_channels(), True),
        (measured(), True),
        (measured(size=[1]), False),
        (many_channels(), False),
    ],
)
def test_a_model_with_channels_shows_a_learner_their_tuples(model, scored):
    log = om.simulate(model, episodes=3, key=KEY)
    run = om.learn(model, spy := Spy(), episodes=8, data=log, key=KEY)
    for given in spy.given:
        assert {len(label) for label in given.spaces.observations} == {len(model.spaces.channels)}
        assert (given.observations >= 0).all()
    assert (run.value is not None) == scored
    again = om.simulate(model, run.policy, episodes=2, key=KEY)
    assert again.spaces.channels == model.spaces.channels
    if model.spaces.measured:
        assert run.policy.act(run.policy.start(), {"c0": 1, "size": 0.37})[0] == again.actions[0, 0]
    if scored:
        assert om.evaluate(binned(model), run.policy) == pytest.approx(run.value)
