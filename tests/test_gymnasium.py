import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import omle_jax as om
from omle_jax.environments.returns import episode_returns
from omle_jax.environments.source import open_environment
from omle_jax.model.episodes import TERMINATED, UNSEEN, WENT_ON
from omle_jax.model.spaces import as_label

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
        return gymnasium.make_vec("FrozenLake-v1", 2, mode, vector_kwargs=keywords)

    here, there = lanes("sync"), lanes("async", context="spawn")
    expected, data = (om.simulate(env, episodes=9, key=KEY) for env in (here, there))
    np.testing.assert_array_equal(data.observations, expected.observations)
    assert isinstance(there, AsyncVectorEnv)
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
        (Countdown(), {"horizon": 3, "reward": {9: 1}}, "reward names 9"),
        ("Nowhere-v0", {}, "cannot make the Gymnasium environment 'Nowhere-v0'"),
        ("no_such_module:Env-v0", {}, "No module named 'no_such_module'"),
    ],
)
def test_bad_environments(env, settings, message):
    with pytest.raises(ValueError, match=message):
        open_environment(env, **settings)
