import itertools
import math

import gymnasium
import jax
import numpy as np
import pytest

import omle_jax as om
from omle_jax.families.cloned import contexts, export
from omle_jax.families.cloned.graph import unfolded
from omle_jax.families.cloned.memories import Distance, Recall, Register, Rule, Streak, remembered
from omle_jax.families.cloned.prefixes import ANY, FIRST_LABEL, prefixes
from omle_jax.learners import dense_rivals
from omle_jax.model.reward_bins import MOST_REWARDS, reward_bins
from omle_jax.search.structure import grown
from omle_jax.storage.states import decode_state, encode_state

KEY = jax.random.key(0)
MAZE = om.problems.t_maze(2, horizon=7)


def flag(observation):
    return Register((Rule((ANY, ANY, FIRST_LABEL + observation, ANY, ANY), ANY, 1),))


def wandering(model, episodes):
    return om.simulate(
        model, om.Policy.uniform(model.spaces, model.horizon), episodes=episodes, key=KEY
    )


@pytest.fixture(scope="module")
def walks():
    return wandering(MAZE, 4000)


@pytest.fixture(scope="module")
def maze_run():
    return om.learn(MAZE, om.OMLE(), episodes=80, key=KEY, progress=False)


@pytest.fixture
def clones_only(monkeypatch):
    monkeypatch.setattr(dense_rivals, "_SIZES", ())


def stepped(learner, model, episodes, state=None):
    """The learner's state after some episodes, with no regret to compile. Rewards are not told."""
    data = wandering(model, 1)
    task = om.Task(
        observations=model.spaces.observations, actions=model.spaces.actions,
        horizon=model.horizon, reward=model.reward, first_seen=model.first_seen,
    )  # fmt: skip
    state = state or learner.observe(learner.init(task, key=KEY), data)
    while len(state.data) < episodes:
        proposal, state = learner.propose(state)
        for policy, count in zip(proposal.policies, proposal.episodes, strict=True):
            key = jax.random.key(len(state.data))
            state = learner.observe(state, om.simulate(model, policy, episodes=count, key=key))
    return state


def test_the_mazes_optimal_values():
    def optimum(model):
        return om.plan(model, seconds=None, beliefs=64).value

    assert optimum(om.problems.t_maze(3, horizon=5)) == pytest.approx(4)
    assert optimum(om.problems.t_maze(3, horizon=4)) == pytest.approx(0)
    assert optimum(om.problems.heaven_and_hell(horizon=11)) == pytest.approx(1)
    assert optimum(om.problems.heaven_and_hell(horizon=10)) == pytest.approx(0, abs=1e-6)
    assert [om.problems.heaven_and_hell(size).states for size in (1, 2)] == [12, 20]
    with pytest.raises(ValueError, match="length"):
        om.problems.t_maze(0)


def test_the_t_maze_moves_as_the_public_file_does(public_data):
    theirs = om.read_pomdp(public_data / "pomdp" / "tmaze5.POMDP")
    ours, order = om.problems.t_maze(5), [*range(0, 14, 2), *range(1, 14, 2), 14]
    np.testing.assert_array_equal(ours.transition, theirs.transition[:, order][:, :, order])
    np.testing.assert_array_equal(ours.emission, theirs.emission[0, order, :])


def test_many_rewards_go_into_bins_that_pay_their_mean():
    assert reward_bins(np.array([0.5, -1, 0.5])) == (-1, 0.5)
    rewards = np.random.default_rng(0).exponential(size=500)
    values = np.array(reward_bins(rewards))
    nearest = np.abs(rewards[:, None] - values).argmin(1)
    assert 1 < len(values) <= MOST_REWARDS
    assert values == pytest.approx([rewards[nearest == k].mean() for k in range(len(values))])


def test_memories_hold_what_they_say():
    seen, actions = [0, 1, 1, 1, 1, 1, 2, 1], [0, 0, 0, 1, 0, 0, 1]
    tree = prefixes(om.Episodes.from_sequences([seen], [actions]), rewarded=False)

    def values(memory):
        return remembered(tree, [memory.table(tree.edges)])[:-1, 0].tolist()

    assert values(flag(2)) == [0, 0, 0, 0, 0, 0, 1, 1]
    assert values(Streak(0, 2)) == [0, 1, 2, 2, 0, 1, 2, 0]
    assert values(Distance(0, 1, 4)) == [0, 1, 2, 3, 2, 3, 1, -1 % 9]
    assert values(Recall((1,), moved=True)) == [0, 1, 1, 1, 1, 1, 1, 2]


def test_the_odds_of_a_split_are_those_of_two_urns():
    cues, outcomes = [0] * 9 + [1] * 7, [3] * 8 + [4] * 8
    data = om.Episodes.from_sequences([[c, 2, o] for c, o in zip(cues, outcomes, strict=True)])
    tree = prefixes(data, rewarded=False)

    def urn(draws):
        weight = contexts.CONCENTRATION
        chances = [(draws[:n].count(d) + weight / 2) / (n + weight) for n, d in enumerate(draws)]
        return sum(map(math.log, chances))

    odds = contexts.MATTERS + urn(outcomes[:9]) + urn(outcomes[9:]) - urn(outcomes)
    assert contexts.fit(tree, [flag(0)]).evidence == pytest.approx(odds - flag(0).cost(tree.edges))


def test_the_right_memories_give_the_true_model(walks):
    tree = prefixes(walks, rewarded=True)
    graph = unfolded(tree.edges, contexts.fit(tree, [flag(0), Distance(2, 3, 7)]), 500)
    task = om.Task(observations=5, actions=4, horizon=7)
    model = export.as_model(graph, tree.edges, walks.spaces, task)
    assert model.states == export.count_states(graph, tree.edges)
    # Only the cue is left to chance, also where the horizon hid an ending.
    np.testing.assert_allclose(om.log_likelihood(model, walks[:200]), math.log(0.5), atol=0.15)
    assert unfolded(tree.edges, contexts.fit(tree, [flag(0)]), 4) is None


def test_a_memory_that_nothing_reads_makes_no_states(walks):
    tree = prefixes(walks, rewarded=True)
    once, twice = (contexts.fit(tree, m) for m in ([flag(0)], [flag(0), Streak(0, 7)]))
    twice = twice._replace(splits=(once.splits[0], np.tile(np.c_[: len(once.counts)], 8)))
    assert len(unfolded(tree.edges, twice, 500).seen) == len(unfolded(tree.edges, once, 500).seen)


def searched(data, memories=(), rounds=25):
    tree, rng = prefixes(data, rewarded=data.rewards is not None), np.random.default_rng(0)
    for _ in range(rounds):
        fitted, graph, _ = grown(tree, memories, (), rng)
        memories = fitted.memories
    return tree, fitted, graph


def test_the_search_drops_memories_that_noise_does_not_bear_out():
    data = om.Episodes.from_sequences(np.random.default_rng(0).integers(3, size=(300, 8)))
    assert searched(data, (flag(0), Streak(0, 7)))[1].memories == ()


def test_the_search_finds_a_switch():
    actions = np.random.default_rng(0).integers(4, size=(200, 10))
    # Action 0 turns it on, 1 turns it off, 2 does nothing, and 3 shows it.
    on = [[*itertools.accumulate(row, lambda on, a: a == 0 or (on and a > 1), initial=False)]
          for row in actions]  # fmt: skip
    seen = np.array(on) * np.pad(actions == 3, [(0, 0), (1, 0)])
    tree, fitted, graph = searched(om.Episodes.from_sequences(seen.astype(int), actions))
    assert contexts.log_likelihood(tree, fitted) == 0
    assert len(graph.seen) <= 5


def test_a_maze_is_solved_with_no_states_given(maze_run):
    assert maze_run.value == pytest.approx(4)
    states = maze_run.history["states"]
    assert states[0] < 9 <= states[-1]


def test_the_model_can_be_planned_in_saved_and_written(maze_run, tmp_path):
    policy = om.plan(maze_run.model, seconds=None, beliefs=64).policy
    assert om.evaluate(MAZE, policy) == pytest.approx(4)
    om.save(maze_run, tmp_path / "run.npz")
    loaded = om.load(tmp_path / "run.npz")
    np.testing.assert_array_equal(loaded.policy.successor, maze_run.policy.successor)
    om.write_pomdp(loaded.model, tmp_path / "found.POMDP", opening_step=True)
    again = om.read_pomdp(tmp_path / "found.POMDP", horizon=8)
    assert om.plan(again, seconds=None, beliefs=64).value == pytest.approx(4, abs=0.01)


def earned(model, learner, episodes):
    policy = learner.recommend(stepped(learner, model, episodes)).policy
    return om.simulate(model, policy, episodes=200, key=KEY).rewards.sum(1).mean()


def paying(maze, change):
    return om.POMDP(
        maze.initial, maze.transition, maze.emission, horizon=maze.horizon, terminal=maze.terminal,
        hidden_reward=change(np.asarray(maze.hidden_reward)),
    )  # fmt: skip


def test_only_optimism_reaches_the_end_of_a_long_corridor(clones_only):
    # With no cost for walls, nothing leads a learner along it.
    corridor = paying(om.problems.t_maze(9), lambda reward: reward.clip(0))
    assert earned(corridor, om.OMLE(), 90) == pytest.approx(4)
    assert earned(corridor, om.OMLE(beta=0), 90) == 0


def test_the_baselines_need_no_states(walks, clones_only):
    def proposed(learner, episodes):
        state = learner.observe(stepped(learner, MAZE, 1), walks[:episodes])
        for _ in range(8):
            proposal, state = learner.propose(state)
            yield proposal

    *_, greedy = proposed(om.learners.Greedy(), 4000)
    assert greedy.metrics["planned_value"] == pytest.approx(4, abs=0.05)
    assert greedy.policies[0].action_probs.min() == 0
    noisy = next(proposed(om.learners.EpsilonGreedy(epsilon=0.2), 50))
    assert noisy.policies[0].action_probs.min() == pytest.approx(0.05)
    draws = proposed(om.learners.PosteriorSampling(), 50)
    assert np.ptp([proposal.metrics["planned_value"] for proposal in draws]) > 1


def test_uniform_play_finds_the_cue_before_it_commits(clones_only):
    learner = om.learners.UniformThenCommit(explore=600)
    assert earned(om.problems.t_maze(1), learner, 601) == pytest.approx(4)


def test_the_rewards_unit_changes_nothing(clones_only):
    scaled = paying(MAZE, lambda reward: 1024 * reward)
    one, other = (stepped(om.OMLE(), model, 40).data for model in (MAZE, scaled))
    np.testing.assert_array_equal(one.actions, other.actions)


def test_rewards_by_observation_are_used_as_known(clones_only):
    moves = np.eye(3)[[[0, 0, 1], [1, 2, 2]]]
    chain = om.POMDP([1, 0, 0], moves, np.eye(3), reward=[0.1, 0, 1], horizon=4)
    best = om.OMLE().recommend(stepped(om.OMLE(), chain, 10))
    assert om.plan(best.model, seconds=None, beliefs=64).value == pytest.approx(3.1)


def test_a_policy_reads_rewards_where_only_they_tell():
    # The first reward names the action that pays next.
    arms = np.random.default_rng(0).integers(2, size=(2, 200))
    rewards = np.c_[arms[0] + 2, arms[0] == arms[1]]
    data = om.Episodes.from_sequences(
        [[0, 1, 1]] * 200, np.c_[0 * arms[1], arms[1]], rewards=rewards
    )
    learner = om.learners.Greedy()
    state = learner.init(om.Task(observations=2, actions=2, horizon=2), key=KEY)
    policy = learner.recommend(learner.observe(state, data)).policy
    node = policy.act(policy.start(), 0)[1]
    assert [policy.act(node, 1, reward=paid)[0] for paid in (2, 3)] == [0, 1]


class Pictures(gymnasium.Wrapper):
    """Observations as dictionaries of arrays, and rewards with noise."""

    observation_space = gymnasium.spaces.Dict(image=gymnasium.spaces.Box(0, 255, (3, 3), np.uint8))

    def reset(self, **options):
        seen, info = self.env.reset(**options)
        return {"image": np.full((3, 3), seen, np.uint8)}, info

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        reward += 0.01 * self.np_random.random()
        return {"image": np.full((3, 3), seen, np.uint8)}, reward, *rest


def test_observations_and_rewards_are_found_as_they_come(clones_only):
    env = Pictures(om.problems.to_gymnasium(om.problems.t_maze(1)))
    run = om.learn(env, om.OMLE(), horizon=5, episodes=80, key=KEY, progress=False)
    assert len(np.unique(run.data.rewards)) > 100 > len(run.model.spaces.rewards)
    for policy in run.policy, om.plan(run.model, seconds=None, beliefs=64).policy:
        assert om.simulate(env, policy, horizon=5, episodes=50, key=KEY).rewards.sum(1).min() > 3.7


@pytest.mark.parametrize(("actions", "horizon", "terminal"), [(1, 3, ()), (2, 1, ()), (2, 3, (1,))])
def test_the_smallest_problems(actions, horizon, terminal, clones_only):
    reward = np.arange(2 * actions).reshape(actions, 2) - 5.0
    model = om.POMDP(
        [1, 0], np.tile([0, 1], (actions, 2, 1)), np.eye(2, 3000), horizon=horizon,
        hidden_reward=reward, terminal=terminal,
    )  # fmt: skip
    best = reward[-1, 0] + (0 if terminal else (horizon - 1) * reward[-1, 1])
    assert earned(model, om.OMLE(), 12) == best


def test_a_saved_state_goes_on_as_it_would_have(clones_only):
    state = stepped(om.OMLE(), MAZE, 30)
    assert state.memories and state.shortlist
    restored = decode_state(*encode_state(state, None), None)
    assert restored is not None
    one, other = (stepped(om.OMLE(), MAZE, 40, start).data for start in (state, restored))
    np.testing.assert_array_equal(one.actions, other.actions)


def test_dense_tables_win_where_observations_are_noisy(monkeypatch):
    monkeypatch.setattr(dense_rivals, "_SIZES", (2,))
    tiger, learner = om.problems.tiger(), om.learners.Greedy()
    state = learner.observe(stepped(learner, tiger, 1), wandering(tiger, 300))
    proposal, state = learner.propose(state)
    assert proposal.metrics["states"] == 2
    best = learner.recommend(decode_state(*encode_state(state, None), None))
    assert best.model.states == 2
    assert om.simulate(tiger, best.policy, episodes=2000, key=KEY).rewards.sum(1).mean() > 0


@pytest.mark.parametrize(("fitted", "played"), [(0.9, 4), (0.2, 2)])
def test_a_larger_table_plays_only_if_its_promise_outweighs_the_cost(monkeypatch, fitted, played):
    def offer(told, state):
        proposal = om.learners.Proposal([om.Policy.uniform(MAZE.spaces, 7)], [told.states])
        return proposal, state, {2: [1, 1], 4: [2, fitted]}[told.states]

    monkeypatch.setattr(dense_rivals.dense, "offer", offer)
    state = dense_rivals.dense.State(None, None)
    rivals = dense_rivals.Rivals(0, {2: state, 4: state, 8: state}, 2)
    assert dense_rivals.proposal(om.OMLE(), rivals, [])[0].episodes == [played]


@pytest.mark.parametrize(
    "setting",
    [{"alpha": 0.1}, {"window": 2}, {"stationary": False}, {"emission_given": "state"},
     {"mixture": True}, {"uniform_tails": True}, {"beta": "theory"}],
)  # fmt: skip
def test_settings_that_need_states_say_so(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}=.* needs states="):
        om.OMLE(**setting)


def test_episodes_without_rewards_are_refused():
    state = om.OMLE().init(om.Task(observations=2, actions=1, horizon=2), key=KEY)
    with pytest.raises(ValueError, match="every step's reward"):
        om.OMLE().observe(state, om.Episodes.from_sequences([[0, 1]]))


def test_a_dense_plan_that_the_episodes_refute_is_not_recommended(monkeypatch, maze_run):
    hopeful = paying(MAZE, lambda reward: reward + np.c_[[0, 0, 0, 0.8]][:, :, None, None])
    westward = om.Policy.from_actions(MAZE.spaces, ["west"] * 7)
    dense = om.learners.Recommendation(westward, hopeful)
    cloned = om.learners.Recommendation(maze_run.policy, maze_run.model)
    assert om.evaluate(hopeful, westward) > om.evaluate(hopeful, cloned.policy)
    monkeypatch.setattr(om.OMLE, "recommend", lambda learner, state: dense)
    rivals = dense_rivals.Rivals(80, {2: None}, 2)
    assert dense_rivals.recommendation(om.OMLE(), rivals, cloned) is cloned
