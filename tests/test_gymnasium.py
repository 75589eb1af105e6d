import dataclasses
from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest
from bandits import Bandit, assert_same_run, stop_at
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import omle_jax as om
from omle_jax.data.episodes import TERMINATED, UNSEEN, WENT_ON
from omle_jax.environments.environment import open_environment
from omle_jax.model.spaces import as_label
from omle_jax.model.task import episode_returns

KEY = jax.random.key(0)


class Echo(gymnasium.Env):
    """Shows the action that it was given, after checking that it is one of its own."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0.0, False, False, {}


class Countdown(gymnasium.Env):
    """Starts at 1, 2 or 5, counts down, and pays 1 for ending at 0."""

    def __init__(self, fault=lambda episode, left, outcome: outcome):
        self.metadata = {}
        self.observation_space, self.action_space = spaces.Discrete(6), spaces.Discrete(2, start=-1)
        self.fault, self.episode = fault, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.left = int(self.np_random.choice([1, 2, 5]))
        return self.left, {}

    def step(self, action):
        assert action in (-1, 0) and self.left > 0
        self.left -= 1
        outcome = self.left, float(self.left == 0), self.left == 0, False, {}
        return self.fault(self.episode, self.left, outcome)


def assert_countdowns(data, horizon):
    starts = data.observations[:, 0]
    np.testing.assert_array_equal(data.steps, np.minimum(starts, horizon))
    expected = np.maximum(starts[:, None] - np.arange(horizon + 1), -1)
    np.testing.assert_array_equal(data.observations, expected)
    np.testing.assert_array_equal(data.rewards, expected[:, 1:] == 0)
    np.testing.assert_array_equal(data.endings, np.where(starts < horizon, TERMINATED, UNSEEN))


@pytest.mark.parametrize(
    ("space", "size"),
    [
        (spaces.Discrete(3, start=2), 3),
        (spaces.MultiDiscrete([2, 3], start=[-1, 4]), 6),
        (spaces.MultiDiscrete([[2, 1], [1, 2]]), 4),
        (spaces.MultiBinary([1, 2]), 4),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]), 8),
        (spaces.Dict([("b", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.Discrete(2)]))]), 4),
    ],
)
@pytest.mark.parametrize("vector", [False, True])
def test_spaces_keep_the_environments_own_values(space, size, vector):
    env = SyncVectorEnv([lambda: Echo(space)] * 3) if vector else Echo(space)
    data = om.simulate(env, episodes=20, key=KEY, horizon=4)
    np.testing.assert_array_equal(data.observations[:, 1:], data.actions)
    assert len(np.unique(data.actions)) == len(data.spaces.actions) == size
    space.seed(0)
    assert set(data.spaces.observations) == {as_label(space.sample()) for _ in range(200)}


@pytest.mark.parametrize("horizon", [2, 3, 5])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_no_step_spans_a_reset(mode, horizon):
    env = SyncVectorEnv([Countdown] * 4, autoreset_mode=mode, copy=False) if mode else Countdown()
    data, again = (om.simulate(env, episodes=30, key=KEY, horizon=horizon) for _ in range(2))
    assert len(data) == 30 and data.spaces.ends
    assert_countdowns(data, horizon)
    np.testing.assert_array_equal(data.observations, again.observations)
    np.testing.assert_array_equal(data.actions, again.actions)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_lanes_do_not_favour_short_episodes(mode):
    env = SyncVectorEnv([Countdown] * 8, autoreset_mode=mode)
    steps = [
        om.simulate(env, episodes=3, key=jax.random.key(s), horizon=5).steps for s in range(80)
    ]
    assert abs(np.mean(steps) - 8 / 3) < 4 * np.std([1, 2, 5]) / 240**0.5


def test_lanes_in_other_processes(monkeypatch):
    # The workers import the environment afresh, so it is one that Gymnasium ships.
    def lanes(mode, **keywords):
        return gymnasium.make_vec("FrozenLake-v1", 2, mode, keywords, max_episode_steps=7)

    here, there = lanes("sync"), lanes("async", context="spawn")
    expected, data = (om.simulate(env, episodes=9, key=KEY) for env in (here, there))
    np.testing.assert_array_equal(data.observations, expected.observations)
    assert isinstance(there, AsyncVectorEnv)
    assert open_environment(there).task.horizon == 7
    monkeypatch.setattr(there, "shared_memory", False)
    with pytest.raises(ValueError, match="shared_memory=True"):
        om.simulate(there, episodes=1, key=KEY)
    there.close()


def test_truncation_is_not_an_ending():
    env = gymnasium.wrappers.TimeLimit(Echo(spaces.Discrete(2)), 3)
    data = om.simulate(env, episodes=2, key=KEY, horizon=5)
    assert data.steps.tolist() == [3, 3] and (data.endings == WENT_ON).all()
    assert not data.spaces.ends


def test_an_id_brings_its_step_limit():
    source = open_environment("FrozenLake-v1", reward={15: 1})
    assert (source.task.horizon, source.task.spaces.ends, source.model) == (100, False, None)
    source.close()


@pytest.mark.parametrize(
    ("make", "horizon"),
    [
        (lambda: TimeLimit(gymnasium.make("FrozenLake-v1", max_episode_steps=6), 9), 6),
        (lambda: TimeLimit(TimeLimit(Countdown(), 9), 4), 4),
        (lambda: gymnasium.make_vec("FrozenLake-v1", 2, max_episode_steps=200), 200),
        (lambda: gymnasium.make_vec("FrozenLake-v1", 2, wrappers=[lambda e: TimeLimit(e, 3)]), 3),
        (lambda: SyncVectorEnv([lambda: TimeLimit(Countdown(), 4)] * 2), 4),
    ],
)
def test_the_horizon_is_the_limit_that_is_enforced(make, horizon):
    assert open_environment(make()).task.horizon == horizon


def test_listed_infos_keep_the_last_observation():
    env = SyncVectorEnv([Countdown] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    listed = gymnasium.wrappers.vector.DictInfoToList(env)
    assert_countdowns(om.simulate(listed, episodes=20, key=KEY, horizon=5), 5)


def test_the_old_gym_interface_is_refused():
    old = Countdown(lambda episode, left, outcome: (*outcome[:3], {"lives": 3}))
    for env in (old, TimeLimit(old, 3)):
        with pytest.raises(ValueError, match="step must return .* truncated.*shimmy"):
            om.simulate(env, episodes=1, key=KEY, horizon=3)
    old.reset = lambda seed: 1
    with pytest.raises(ValueError, match=r"reset must return \(observation, info\)"):
        om.simulate(old, episodes=1, key=KEY, horizon=3)


def test_where_every_step_costs_an_ending_is_allowed_for():
    tasks = (
        open_environment(Countdown(), horizon=2, reward_values=[-1, top]).task for top in (-2, 0)
    )
    assert [task.spaces.ends for task in tasks] == [True, False]


class Rooms(gymnasium.Env):
    """Shows a mission and a room's picture, in one buffer. Naming the room's parity pays."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 2, 3), np.uint8), mission=spaces.Text(20)
    )

    def __init__(self, rooms=50):
        self.rooms, self.image = rooms, np.zeros((2, 2, 3), np.uint8)

    def shown(self):
        self.image[:] = self.np_random.integers(self.rooms)
        return {"mission": "name the parity", "image": self.image}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shown(), {}

    def step(self, action):
        room = int(self.image[0, 0, 0])
        return self.shown(), (room + 1) / 7 * (action == room % 2), False, False, {}


def room_of(label):
    return dict(label)["image"][0][0][0]


def test_observations_and_rewards_are_found_as_they_come_and_outlast_a_resume(tmp_path):
    settings = {"episodes": 12, "horizon": 3, "key": KEY}
    run = om.learn(Rooms(), Bandit(), **settings)
    data = run.data
    rooms = np.array([room_of(label) for label in data.spaces.observations])[data.observations]
    np.testing.assert_array_equal(
        data.rewards, (rooms[:, :-1] + 1) / 7 * (data.actions == rooms[:, :-1] % 2)
    )
    assert list(dict.fromkeys(data.observations.ravel())) == list(range(len(np.unique(rooms))))
    assert data.spaces.rewards is None and run.policy.spaces.open_observations

    class Watcher(Bandit):
        def observe(self, state, episodes):
            labels = episodes.spaces.observations
            assert labels == data.spaces.observations[: len(labels)]
            return super().observe(state, episodes)

    with pytest.raises(KeyboardInterrupt):
        om.learn(Rooms(), Watcher(), **settings, out=tmp_path, callback=stop_at(1))
    assert_same_run(om.learn(Rooms(), Watcher(), **settings, out=tmp_path, resume=True), run)


def test_a_policy_finds_its_labels_and_takes_the_nearest_reward(tmp_path):
    met = om.simulate(Rooms(3), episodes=9, horizon=3, key=KEY).spaces
    known = dataclasses.replace(met, rewards=(0.0, 0.4))
    # A node is its action: the room's parity, or in an unknown room whether 0.4 is the nearer.
    parity = [room_of(label) % 2 for label in known.observations]
    successor = np.array([*np.c_[parity, parity], [0, 1]]).reshape(1, 1, 1, 4, 2).repeat(2, 1)
    policy = om.Policy(
        np.ones(1), np.array([[*parity, 0]]), np.eye(2)[None].repeat(2, 0), successor, known
    )
    om.save(policy, tmp_path / "policy.omle")
    policy = om.load(tmp_path / "policy.omle")
    data = om.simulate(Rooms(5), policy, episodes=100, key=KEY)
    room = np.array([room_of(label) for label in data.spaces.observations])[data.observations[:, 1]]
    expected = np.where(room < 3, room % 2, data.rewards[:, 0] > 0.2)
    np.testing.assert_array_equal(data.actions[:, 1], expected)
    raw = {"image": np.ones((2, 2, 3), np.uint8), "mission": "name the parity"}
    assert policy.act(policy.start(), raw)[0] == 1


def test_too_many_observations_are_refused_and_the_episodes_kept(monkeypatch):
    monkeypatch.setattr("omle_jax.environments.lanes.MAX_MET", 20)
    with pytest.raises(
        ValueError, match="20 different observations.*TransformObservation"
    ) as caught:
        om.learn(Rooms(), Bandit(), episodes=40, horizon=3, key=KEY)
    assert len(caught.value.run.data) >= 5


def test_an_agent_sees_the_environments_own_values_one_episode_at_a_time():
    class Parity:
        def start(self):
            self.steps = 0

        def act(self, node, observation, *, reward, key):
            assert (reward is None) == (self.steps == 0) and self.steps < 3
            self.steps += 1
            return observation["image"][0, 0, 0] % 2, node

    data = om.simulate(SyncVectorEnv([Rooms] * 2), Parity(), episodes=5, horizon=3, key=KEY)
    assert data.rewards.shape == (5, 3) and (data.rewards > 0).all()


class Strict(Countdown):
    """Allows one action with each part, or two of the first, and fails on any other."""

    def __init__(self, space):
        super().__init__()
        self.action_space = space

    def info(self):
        first, second = np.arange(3) != self.left % 3, np.arange(2) == self.left % 2
        self.allowed = np.outer(first, second)
        parts = first.astype(np.int8), second.astype(np.int8)
        by_space = {
            spaces.Discrete: self.allowed.ravel().astype(np.int8),
            spaces.MultiDiscrete: parts,
        }
        return {
            "action_mask": by_space.get(
                type(self.action_space), dict(zip("ab", parts, strict=True))
            )
        }

    def reset(self, **keywords):
        return super().reset(**keywords)[0], self.info()

    def step(self, action):
        action = list(action.values()) if isinstance(action, dict) else action
        assert self.allowed[tuple(action) if np.ndim(action) else divmod(action, 2)]
        return *super().step(0)[:4], self.info()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(6),
        spaces.MultiDiscrete([3, 2]),
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(2)),
    ],
)
def test_masks_are_obeyed_in_every_lane_and_recorded(mode, space):
    env = SyncVectorEnv([lambda: Strict(space)] * 3, autoreset_mode=mode) if mode else Strict(space)
    settings = {"episodes": 20, "horizon": 5, "key": KEY}
    for data in (om.simulate(env, **settings), om.learn(env, Bandit(), **settings).data):
        left, action = data.observations[:, :-1, None], np.arange(6)
        allowed = (action // 2 != left % 3) & (action % 2 == left % 2)
        np.testing.assert_array_equal(data.masks, allowed | ~data.in_episode[..., None])
        assert len(np.unique(data.actions[data.in_episode])) > 3


def test_an_agent_that_takes_a_mask_is_given_it():
    agent = SimpleNamespace(
        start=dict, act=lambda node, seen, *, reward, key, mask: (mask.argmax(), node)
    )
    data = om.simulate(Strict(spaces.Discrete(6)), agent, episodes=3, horizon=5, key=KEY)
    assert (data.actions == data.masks.argmax(-1))[data.in_episode].all()


def test_a_learner_is_spared_the_way_to_the_limit_on_observations():
    class Wide(Rooms):
        observation_space = spaces.Box(0, 10**9, (2,), np.int64)

        def shown(self):
            return self.np_random.integers(self.rooms, size=2)

    settings = {"episodes": 3000, "horizon": 19, "key": KEY}
    with pytest.raises(ValueError, match="10,000 different observations") as caught:
        om.learn(Wide(1000), Bandit(), **settings)
    assert len(caught.value.run.data) > 490 and caught.value.run.history[-1]["episodes"] < 30
    few = om.learn(Wide(30), Bandit(), **settings | {"episodes": 100})
    assert len(few.data.spaces.observations) > 700 and len(few.history) == 25


def test_a_third_party_environment():
    pytest.importorskip("popgym")
    env, values = "popgym:popgym-RepeatFirstEasy-v0", [-1 / 51, 1 / 51]
    data = om.simulate(env, episodes=20, key=KEY, horizon=10, reward_values=values)
    np.testing.assert_array_equal(data.rewards > 0, data.actions == data.observations[:, :1])


def test_a_table_alone_defines_the_rewards_of_an_environment_that_pays_nothing():
    env, played = Echo(spaces.Discrete(2, start=7)), []
    source = open_environment(env, horizon=2, discount=0.5, reward={8: 4})
    source.play(om.Policy.from_actions(source.task.spaces, [7, 8]), 10, KEY, played)
    assert played[0].rewards.tolist() == [[0, 4]] * 10 and played[0].spaces.rewards is None
    expected = 4 * played[0].observations[:, 0] + 2
    np.testing.assert_array_equal(episode_returns(source.task, played[0]), expected)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_finished_episodes_outlive_an_exception(error):
    def fault(episode, left, outcome):
        if episode == 7:
            raise error
        return outcome

    source, played = open_environment(Countdown(fault), horizon=2, reward={0: 1}), []
    with pytest.raises(error):
        source.play(om.Policy.uniform(source.task.spaces, 2), 20, KEY, played)
    assert len(played[0]) == 7
    assert_countdowns(played[0], 2)


@pytest.mark.parametrize(
    ("observation", "reward", "declared", "message"),
    [
        (6, 0, {"reward": {0: 1}}, "the observation 6 is outside"),
        (None, 0, {"reward": {0: 1}}, "the observation None is outside"),
        (1, 0.5, {"reward_values": [0, 1]}, r"the environment paid 0.5, which is not among"),
        (1, 0.5, {"reward": {0: 1}}, "the environment paid 0.5 with the observation 1, but"),
        (0, 0, {"reward": {0: 1}}, "the environment paid 0 with the observation 0, but"),
        (1, np.nan, {"reward": {0: 1}}, "the reward nan is not a finite number"),
    ],
)
def test_a_bad_step_is_named(observation, reward, declared, message):
    def fault(episode, left, outcome):
        return (observation, reward, True, False, {}) if episode == 3 else outcome

    source, played = open_environment(Countdown(fault), horizon=5, **declared), []
    policy = om.Policy.uniform(source.task.spaces, 5)
    source.play(policy, 2, KEY, played)
    with pytest.raises(ValueError, match=f"episode 3, step 1: {message}"):
        source.play(policy, 2, KEY, played)
    assert sum(map(len, played)) == 3


def test_paying_nothing_is_a_contradiction_once_something_is_paid():
    with pytest.raises(ValueError, match="paid 0 with the observation 4, but reward= says 2"):
        om.simulate(Countdown(), episodes=20, key=KEY, horizon=5, reward={0: 1, 4: 2})


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"reward_values": [1]}, "continuous part.*DiscretizeObservation"),
        (Echo(spaces.Tuple([spaces.Text(3)])), {}, "unsupported part Text"),
        (Echo(spaces.MultiBinary(10**6)), {}, "more than 100,000 values"),
        (Echo(spaces.Discrete(10**12)), {}, "more than 100,000 values"),
        (Countdown(), {"reward": {0: 1}}, "pass horizon="),
        (Rooms(), {"horizon": 3, "reward": [1]}, "reward= needs a list of the observations"),
        (
            SyncVectorEnv([Countdown, lambda: TimeLimit(Countdown(), 4)]),
            {},
            "different step limits",
        ),
        (Countdown(), {"horizon": 3, "reward": {9: 1}}, "reward names 9"),
        ("Nowhere-v0", {}, "cannot make the Gymnasium environment 'Nowhere-v0'"),
        ("no_such_module:Env-v0", {}, "No module named 'no_such_module'"),
    ],
)
def test_bad_environments(env, settings, message):
    with pytest.raises(ValueError, match=message):
        open_environment(env, **settings)
