import dataclasses
import itertools
import math
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from oracles import FORMS, path_probabilities, random_model, random_tables

import omle_jax as om
from omle_jax.base.compilation import quick_jit
from omle_jax.base.draws import draw
from omle_jax.data.episodes import TERMINATED, UNSEEN
from omle_jax.environments.environment import open_environment
from omle_jax.model.spaces import Spaces
from omle_jax.model.task import episode_returns

KEY = jax.random.key(0)


def assert_mean(samples, expected):
    assert abs(samples.mean() - expected) <= 4.5 * samples.std() / len(samples) ** 0.5 + 1e-5


def random_policy(seed, spaces, horizon, nodes=3):
    rng = np.random.default_rng(seed)
    observations, rewards, _ = spaces.symbol_shape
    actions = len(spaces.actions)
    return om.Policy(
        rng.dirichlet(np.ones(2)),
        rng.integers(nodes, size=(2, observations + 1)),
        rng.dirichlet(np.full(actions, 0.3), (horizon, nodes)),
        rng.integers(nodes, size=(horizon - 1, nodes, actions, observations + 1, rewards)),
        spaces,
    )


def paying_model(form, paid):
    rng = np.random.default_rng(2)
    tables = random_tables(2, form=form, observations=12 if paid == "emitted" else 3)
    tables["initial"] = [0.6, 0.4, 0]
    tables.pop("first_emission", None)
    extra = {
        "table": {"reward": rng.normal(size=3), "terminal": [2]},
        "steps": {"reward": rng.normal(size=(5, 3))},
        "hidden": {"hidden_reward": rng.integers(3, size=(4, 2, 3, 3, 3)), "terminal": [2]},
        "emitted": {"reward_values": [-1, 2], "ends": True},
    }[paid]
    return om.POMDP(**tables, **extra, horizon=4, discount=0.8)


def coin_with_an_end(horizon):
    """Each step pays 1 and ends with probability 1/2."""
    return om.POMDP(
        [1, 0],
        [[[0.5, 0.5], [0, 1]]],
        np.eye(2),
        None,
        horizon,
        hidden_reward=[[1, 1]],
        terminal=[1],
    )


@pytest.mark.parametrize("count", [40, 20_000])
@pytest.mark.parametrize("width", [1, 2, 7, 64])
def test_draws_follow_each_row_and_never_hit_a_zero(count, width):
    rng = np.random.default_rng(width)
    table = rng.dirichlet(np.ones(width), (3, 1)) * (np.arange(width) % 3 == 1 % width)
    table = (table / table.sum(-1, keepdims=True) * 0.9999).astype(np.float32)
    rows = rng.integers(3, size=count)
    drawn = draw(table, (rows, rows), rng.random(count))
    assert (table[rows, 0, drawn] > 0).all()
    for row in range(3):
        assert_mean(drawn[rows == row], table[row, 0] @ np.arange(width) / 0.9999)


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("form", FORMS)
def test_frequencies_match_enumeration(form, steps):
    model = random_model(1, 2, 2, 2, form, steps)
    data = om.simulate(model, episodes=100_000, key=KEY, horizon=2)
    assert data.rewards is None
    for seen in itertools.product((0, 1) if model.first_seen else (-1,), (0, 1), (0, 1)):
        for taken in itertools.product(range(2), repeat=2):
            hits = (data.observations == seen).all(1) & (data.actions == taken).all(1)
            assert_mean(hits, path_probabilities(model, seen, taken).sum() / 4)


@pytest.mark.parametrize("paid", ["table", "steps", "hidden", "emitted"])
@pytest.mark.parametrize("form", FORMS)
def test_mean_return_is_the_exact_value(form, paid):
    model = paying_model(form, paid)
    source, played = open_environment(model), []
    policy = random_policy(3, source.task.spaces, 4)
    source.play(policy, 50_000, KEY, played)
    assert played[0].spaces == source.task.spaces == source.model.spaces
    assert_mean(episode_returns(source.task, played[0]), float(om.evaluate(model, policy)))


def test_only_endings_before_the_horizon_are_seen():
    data = om.simulate(coin_with_an_end(3), episodes=20_000, key=KEY)
    np.testing.assert_array_equal(data.endings, np.where(data.steps < 3, TERMINATED, UNSEEN))
    np.testing.assert_array_equal(data.rewards, data.in_episode)
    np.testing.assert_array_equal(data.actions >= 0, data.in_episode)
    np.testing.assert_array_equal(data.observations[:, 1:] >= 0, data.in_episode)
    assert_mean(data.steps, 1.75)


def test_padding_stops_at_the_longest_episode():
    data = om.simulate(coin_with_an_end(10_000), episodes=10, key=KEY)
    assert data.actions.shape[1] == data.steps.max() == data.observations.shape[1] - 1


def test_the_key_decides_the_episodes():
    first, again, other = (
        om.simulate(om.problems.tiger(), episodes=20, key=key).observations
        for key in (KEY, jax.random.PRNGKey(0), jax.random.key(1))
    )
    assert (first == again).all() and (first != other).any()
    assert (first[:, 0] == -1).all()


def test_the_horizon_is_the_models_else_the_policys():
    model = random_model(0)
    policy = om.Policy.from_actions(model.spaces, [1, 0, 1])
    assert om.simulate(model, policy, episodes=1, key=KEY).actions.tolist() == [[1, 0, 1]]
    short = om.POMDP(**random_tables(0), horizon=2)
    assert om.simulate(short, policy, episodes=1, key=KEY).actions.tolist() == [[1, 0]]


def test_a_policy_is_matched_by_label():
    tiger = om.problems.tiger(2)
    task = om.Task(
        observations=["tiger-right", "tiger-left"],
        actions=["open-right", "listen"],
        horizon=2,
        reward=[0, 0],
    )
    policy = om.Policy.from_actions(task.spaces, ["listen", "open-right"])
    assert om.simulate(tiger, policy, episodes=1, key=KEY).actions.tolist() == [[0, 2]]


def test_a_reward_table_replaces_hidden_rewards_unless_the_policy_reads_them():
    tiger, table = om.problems.tiger(3), {"tiger-left": 1}
    data = om.simulate(tiger, episodes=50, key=KEY, reward=table)
    assert data.spaces.rewards is None
    np.testing.assert_array_equal(data.rewards, data.observations[:, 1:] == 0)
    reader = random_policy(0, open_environment(tiger).task.spaces, 3)
    data = om.simulate(tiger, reader, episodes=50, key=KEY, reward=table)
    assert data.spaces.rewards == (-100, -1, 10) == tuple(np.unique(data.rewards))


def test_costs_are_taken_from_rewards_unless_those_are_symbols():
    tiger, cost = om.problems.tiger(3), {"listen": 0.25}
    data = om.simulate(tiger, episodes=50, key=KEY, reward={"tiger-left": 1}, cost=cost)
    net = (data.observations[:, 1:] == 0) - 0.25 * (data.actions == 0)
    np.testing.assert_array_equal(data.rewards, net)
    data = om.simulate(tiger, episodes=50, key=KEY, cost=cost)
    assert data.spaces.rewards == (-100, -1, 10) == tuple(np.unique(data.rewards))
    returns = episode_returns(open_environment(tiger, cost=cost).task, data)
    np.testing.assert_allclose(returns, (data.rewards - 0.25 * (data.actions == 0)).sum(1))


@pytest.mark.parametrize("kind", [lambda model: model, om.problems.to_gymnasium])
def test_a_policy_with_cycles_plays_to_any_horizon(kind):
    model = random_model(0, 2, 2, 2)
    # Its node is its action, and it swaps the two at every step.
    successor = np.broadcast_to(np.array([1, 0]).reshape(1, 2, 1, 1, 1), (1, 2, 1, 3, 1))
    policy = om.Policy(np.ones(1), np.zeros((1, 3), int), np.eye(2)[None], successor, model.spaces)
    assert policy.horizon == math.inf
    with pytest.raises(ValueError, match="pass horizon="):
        om.simulate(kind(model), policy, episodes=1, key=KEY)
    env = om.POMDP(**random_tables(0, 2, 2, 2), reward=[0, 1])
    data = om.simulate(kind(env), policy, episodes=2, horizon=5, key=KEY)
    assert data.actions.tolist() == [[0, 1, 0, 1, 0]] * 2


def test_a_policy_that_found_its_rewards_reads_those_of_a_table():
    model = om.POMDP(**random_tables(0, 2, 2, 2), reward=[0.1, 0.8], horizon=2)
    spaces = dataclasses.replace(model.spaces, rewards=(0.0, 1.0), open_rewards=True)
    # Its second action is the index of its first reward.
    successor = np.broadcast_to([0, 1], (1, 2, 1, 3, 2))
    policy = om.Policy(
        np.ones(1), np.zeros((1, 3), int), np.eye(2)[None].repeat(2, 0), successor, spaces
    )
    data = om.simulate(model, policy, episodes=50, key=KEY)
    assert (data.actions[:, 1] == data.observations[:, 1]).all() and 0 < data.actions[
        :, 1
    ].mean() < 1


class Delegate:
    """An agent that asks a policy."""

    def __init__(self, policy):
        self.start, self.act = policy.start, policy.act


def two_channels():
    tables = random_tables(4, 2, 2, 2)
    emission = {"a": tables.pop("emission"), "b": [[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]]}
    return om.POMDP(**tables, emission=emission, reward={"a": [0, 1], "b": [3, 0, 1]}, horizon=3)


def played_as(how, model, policy, **settings):
    def play(key):
        who = Delegate(policy) if how == "agent" else policy
        return om.simulate(model, who, episodes=EPISODES[how], key=key, **settings)

    return jax.tree.map(np.asarray, (quick_jit(play) if how == "traced" else play)(KEY))


EPISODES = {"policy": 20_000, "agent": 300, "traced": 20_000}


@pytest.mark.parametrize("how", EPISODES)
def test_readings_covariates_and_the_hidden_path(how):
    moves = [[[0.5, 0.5, 0], [0.4, 0.4, 0.2], [0, 0, 1]]] * 2
    emission = {"size": om.Gaussian([-2, 3, 0], [1, 0.5, 1]), "count": om.Poisson([1, 6, 1])}
    slopes = {"initial": {"dose": [0, 1, 0]}, "transition": {"dose": [0, -2, 0]}}
    model = om.POMDP([0.5, 0.5, 0], moves, emission, {"size": [2]}, 2, terminal=[2], slopes=slopes)
    # It takes action 1 after a size above 0.
    bins = Spaces(
        (), range(2), channels=(("size", ("(-inf, 0]", "(0, inf)")), ("count", ("(-inf, inf)",)))
    )
    follows = np.array([[0, 1, 0]])
    policy = om.Policy(
        np.ones(1), follows, np.eye(2)[None], np.tile(follows[..., None], (1, 2, 1, 1, 1)), bins
    )
    dose = np.arange(EPISODES[how])[:, None] % 2 * np.array([1.0, 0, 5])
    data = played_as(how, model, policy, covariates={"dose": dose})

    states, (size, count) = data.states, np.moveaxis(data.measurements, -1, 0)
    dosed, inside = dose[:, 0] == 1, data.in_episode
    np.testing.assert_array_equal(data.covariates[..., 0], dose * (states >= 0))
    np.testing.assert_array_equal(data.actions[inside], size[:, :-1][inside] > 0)
    np.testing.assert_allclose(data.rewards[inside], 2 * size[:, 1:][inside], rtol=1e-5)
    np.testing.assert_array_equal(np.isnan(size), states < 0)
    np.testing.assert_array_equal(data.terminated, states[:, 1] == 2)
    assert_mean(states[dosed, 0], 1 / (1 + np.exp(-1)))
    assert_mean(states[dosed & (states[:, 0] == 0), 1], 1 / (1 + np.exp(2)))
    assert_mean(states[states[:, 1] == 0, 2], 0.5)
    assert_mean(size[states == 1], 3)
    assert_mean((size[states == 0] + 2) ** 2, 1)
    assert_mean(count[states == 1], 6)


@pytest.mark.parametrize("how", EPISODES)
def test_a_model_with_channels_earns_its_exact_value(how):
    model = two_channels()
    policy = random_policy(1, model.spaces, 3)
    data = played_as(how, model, policy)
    paid = data.observations[..., 0] + np.array([3, 0, 1])[data.observations[..., 1]]
    np.testing.assert_array_equal(data.rewards, paid[:, 1:])
    assert data.spaces == model.spaces
    assert_mean(paid.sum(1), float(om.evaluate(model, policy)))


def test_channels_too_many_to_combine_are_drawn_one_by_one():
    chances = np.linspace(0.1, 0.9, 30)
    emission = {f"c{place}": [[1 - p, p]] for place, p in enumerate(chances)}
    data = om.simulate(om.POMDP([1], [[[1]]], emission), episodes=2000, horizon=4, key=KEY)
    np.testing.assert_allclose(data.observations.mean((0, 1)), chances, atol=0.025)


def test_an_agent_gets_labels_rewards_and_keys():
    tiger = om.problems.tiger(3)
    policy = random_policy(5, open_environment(tiger).task.spaces, 3)
    data = om.simulate(tiger, Delegate(policy), episodes=500, key=KEY)
    assert data.spaces.rewards == (-100, -1, 10)
    assert_mean(data.rewards.sum(1), float(om.evaluate(tiger, policy)))


def test_declared_rewards_may_exceed_the_models():
    source = open_environment(om.problems.tiger(), reward_values=[10, 5, -1, -100], episodes=7)
    assert source.task.spaces.rewards == source.model.spaces.rewards == (-100, -1, 5, 10)
    assert (source.task.first_seen, source.task.episodes) == (False, 7)


def test_a_large_model_is_played_without_its_move_table(public_data):
    model = om.read_pomdp(public_data / "pomdp" / "TagAvoid.pomdp", horizon=5)
    tracemalloc.start()
    source, played = open_environment(model), []
    source.play(om.Policy.uniform(source.task.spaces, 5), 100, KEY, played)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(played[0]) == 100 and peak < 50e6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episodes": 0}, "episodes must be a whole number"),
        ({"episodes": 10**13}, "needs about .* GB"),
        ({"covariates": {"dose": 1}}, "has no covariates"),
        ({"horizon": math.inf}, "horizon must be"),
        ({"key": 0}, "key must be one JAX key"),
        ({"env": [1]}, "env must be a POMDP, a Gymnasium environment"),
        ({"env": random_model(0)}, "no horizon"),
        ({"policy": om.Policy.uniform(om.problems.tiger().spaces, 2)}, "policy has 2 actions"),
        ({"policy": SimpleNamespace(start=dict, act=lambda node, seen: 0)}, "reward, key"),
        (
            {"policy": SimpleNamespace(start=dict, act=lambda *_, **__: ("jump", None))},
            "episode 0, step 0: action 'jump' is not among",
        ),
        ({"reward_values": [-1, 10]}, "can pay -100, which is not among reward_values"),
        ({"reward": [0, 1], "reward_values": [0, 1]}, "not both"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        om.simulate(**{"env": om.problems.tiger(), "episodes": 1, "key": KEY, **changes})
