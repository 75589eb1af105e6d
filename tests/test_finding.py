"""Learning without `states`. Most problems here share one compiled size."""

import math
from unittest import mock

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import omle_jax as om
from omle_jax.base.arrays import replaced
from omle_jax.base.compilation import quick_jit
from omle_jax.learners import finding
from omle_jax.memory.registers import cues
from omle_jax.storage.states import decode_state, encode_state

KEY = jax.random.key(0)
MAZE = om.problems.t_maze(2, horizon=7)


@pytest.fixture(scope="module")
def maze_run():
    return om.learn(MAZE, om.OMLE(), episodes=120, key=KEY)


def wandering(model, episodes):
    uniform = om.Policy.uniform(model.spaces, model.horizon)
    return om.simulate(model, uniform, episodes=episodes, key=KEY)


def given(learner, model, episodes):
    """The learner's state after some uniform episodes."""
    task = om.Task(
        observations=model.spaces.observations, actions=model.spaces.actions,
        horizon=model.horizon, reward=model.reward, first_seen=model.first_seen, episodes=episodes,
    )  # fmt: skip
    return learner.observe(learner.init(task, key=KEY), wandering(model, episodes))


def paying(maze, change):
    return om.POMDP(
        maze.initial, maze.transition, maze.emission, horizon=maze.horizon, terminal=maze.terminal,
        hidden_reward=change(np.asarray(maze.hidden_reward)),
    )  # fmt: skip


def chain(length, offset=0.0, scale=1.0):
    """Going back pays a little at once, and going on pays much at the far end."""
    place = np.arange(length)
    moves = np.eye(length)[[0 * place, np.minimum(place + 1, length - 1)]]
    paid = np.zeros((2, length))
    paid[0], paid[1, -1] = 0.0625, 1
    reward = scale * paid + offset
    return om.POMDP(
        np.eye(length)[0], moves, np.eye(length), horizon=length + 1, hidden_reward=reward
    )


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


def test_a_maze_is_solved_by_a_small_policy_within_the_radius(maze_run):
    history = maze_run.history[1:]
    assert maze_run.value == pytest.approx(4) and maze_run.status is None
    assert maze_run.policy.horizon == math.inf
    assert (history["gap"] <= history["beta"]).all() and history["gap"].max() > 0.5
    assert history["states"][0] <= len(MAZE.spaces.observations) < history["states"][-1]


def test_the_model_is_small_reads_the_episodes_and_keeps_its_promise(maze_run):
    model = maze_run.model
    assert model.states <= 3 * MAZE.states and "corridor:0" in model.state_labels
    assert np.isfinite(om.log_likelihood(model, maze_run.data)).all()
    assert om.evaluate(model, maze_run.policy) == pytest.approx(4, abs=0.05)


def test_the_results_can_be_planned_in_saved_and_written(maze_run, tmp_path):
    policy = om.plan(maze_run.model, seconds=None, beliefs=64).policy
    assert om.evaluate(MAZE, policy) == pytest.approx(4)
    om.save(maze_run, tmp_path / "run.npz")
    loaded = om.load(tmp_path / "run.npz")
    np.testing.assert_array_equal(loaded.policy.successor, maze_run.policy.successor)
    assert loaded.policy.planned_for == 7
    om.write_policy(loaded.policy, tmp_path / "found.json")
    om.write_pomdp(loaded.model, tmp_path / "found.POMDP", opening_step=True)
    again = om.read_pomdp(tmp_path / "found.POMDP", horizon=8)
    assert om.plan(again, seconds=None, beliefs=64).value == pytest.approx(4, abs=0.05)


def test_noisy_observations_get_soft_states():
    tiger, learner = om.problems.tiger(), om.learners.Greedy()
    best = learner.recommend(given(learner, tiger, 400))
    assert best.model.states <= 5
    assert om.evaluate(tiger, best.policy) > 0.5 * om.plan(tiger).value


def test_a_short_plan_counts_its_steps_only_where_that_pays():
    def plan(horizon):
        # Sowing pays nothing, and trebles the next harvest, so it is wrong on the last step.
        moves, paid = np.eye(2)[[[0, 0], [1, 1]]], np.array([[1.0, 3], [0, 0]])
        field = om.POMDP([1, 0], moves, np.eye(2), horizon=horizon, hidden_reward=paid)
        policy = om.learners.Greedy().recommend(given(om.learners.Greedy(), field, 60)).policy
        return float(om.evaluate(field, policy)), policy.nodes

    (odd, timed), (even, plain) = plan(5), plan(14)
    assert (odd, even) == pytest.approx((7, 21)) and plain < timed


def test_only_optimism_finds_the_far_reward():
    def value(learner):
        return om.learn(chain(13), learner, episodes=30, key=KEY).value

    assert value(om.OMLE()) == pytest.approx(2)
    assert value(om.OMLE(beta=0)) == pytest.approx(14 * 0.0625)


def with_a_sign_behind():
    """A corridor of cells that look alike. Only a sign at its other end tells which exit pays."""
    cell, moves, paid = np.arange(5), np.zeros((4, 11, 11)), np.zeros((4, 11))
    for goal, state in enumerate([cell, cell + 5]):
        moves[0, state, state[np.maximum(cell - 1, 0)]] = 1
        moves[1, state, state[np.minimum(cell + 1, 4)]] = 1
        moves[2:, state, np.append(state[:-1], 10)] = 1
        paid[2:, state[-1]] = [1, -1] if goal else [-1, 1]
    moves[:, 10, 10], shown = 1, np.eye(5)[[0, 2, 2, 2, 3, 1, 2, 2, 2, 3, 4]]
    first = np.isin(np.arange(11), [2, 7]) / 2
    return om.POMDP(first, moves, shown, horizon=9, hidden_reward=paid, terminal=[10])


def test_a_sign_that_lies_off_the_way_is_read():
    run = om.learn(with_a_sign_behind(), om.OMLE(), episodes=150, key=KEY)
    assert run.value == pytest.approx(1)


def test_a_recommendation_keeps_the_registers_and_a_round_undoes_a_loss():
    learner = om.learners.Greedy()
    state = learner.propose(given(learner, chain(3), 30))[1]
    population, useless = state.memory.population, cues(np.ones((1, 6), int), np.eye(1, 6) > 0)[0]
    registers = population.members.registers.copy()
    registers[0, 0] = useless

    def kept(last, gain):
        members = population.members._replace(registers=registers, gain=np.float32([gain, 0, 0]))
        memory = state.memory._replace(population=population._replace(members=members))
        after = finding._round(learner, replaced(state, memory=memory), last)[1].memory
        return (after.population.members.registers[0, 0] == useless).all()

    assert kept(last=True, gain=0) and kept(last=False, gain=100) and not kept(last=False, gain=0)


def test_a_recommendation_has_more_beliefs_and_they_follow_any_symbol():
    moves, shown = np.full((2, 3, 3), 0.05) + 0.85 * np.eye(3), 0.04 + 0.26 * np.eye(3).repeat(3, 1)
    shown /= shown.sum(1, keepdims=True)
    model = om.POMDP(np.ones(3) / 3, moves, shown, horizon=15, hidden_reward=np.zeros((2, 3)))
    learner = om.learners.Greedy()
    state = learner.propose(given(learner, model, 300))[1]
    usual, final = (finding._round(learner, state, last)[0] for last in (False, True))
    assert final.decision.links.used > 2 * usual.decision.links.used
    links, symbols = final.decision.links, final.sizes.symbols
    seen, reached = links.seen[0, 0, : links.used], links.successor[0, 0, : links.used]
    assert (links.key[reached] % symbols != seen).any()


def test_an_untried_action_is_sought_though_every_step_there_pays_the_least():
    # Going back is free and ends the episode.
    place = np.arange(16)
    moves, paid = np.eye(16)[[0 * place + 15, np.minimum(place + 1, 15)]], np.zeros((2, 16))
    paid[1], paid[1, 14] = -0.01, 1
    model = om.POMDP(
        np.eye(16)[0], moves, np.eye(16), horizon=15, hidden_reward=paid, terminal=[15]
    )
    assert om.learn(model, om.OMLE(), episodes=50, key=KEY).value == pytest.approx(0.86)


def test_the_search_is_thorough_before_the_end_and_a_recommendation_tries_nothing_new():
    learner, refitted = om.learners.Greedy(), []
    state = given(learner, MAZE, 30)
    state = replaced(state, task=replaced(state.task, episodes=100))
    for count in 30, 6, 4, 11, 19:
        state = learner.propose(learner.observe(state, wandering(MAZE, count)))[1]
        refitted.append(int(state.memory.population.refitted))
    assert refitted == [60, 66, 66, 81, 81]
    state = finding._round(learner, learner.observe(state, wandering(MAZE, 20)), last=True)[1]
    assert state.memory.population.refitted == 81


def test_the_unit_and_offset_of_rewards_change_nothing():
    one, other = (
        om.learn(model, om.OMLE(), episodes=12, key=KEY).data.actions
        for model in (chain(5), chain(5, offset=-64, scale=8))
    )
    np.testing.assert_array_equal(one, other)


def test_close_rewards_are_told_apart_beside_a_far_one():
    # The first action chooses among four bandits, whose arms pay 0 to 15 but for one.
    paid = np.pad(np.arange(16.0).reshape(4, 4).T, [(0, 0), (1, 0)])
    paid[0, 1], moves = -1000, np.eye(5)[1:, None].repeat(5, 1)
    model = om.POMDP(np.eye(5)[0], moves, np.eye(5), horizon=2, hidden_reward=paid)
    assert om.learn(model, om.OMLE(), episodes=40, key=KEY).value == pytest.approx(15)


def test_the_baselines_need_no_states():
    def proposed(learner, episodes, count=1):
        state = given(learner, MAZE, episodes)
        for _ in range(count):
            proposal, state = learner.propose(state)
            yield proposal

    (greedy,) = proposed(om.learners.Greedy(), 30)
    assert greedy.policies[0].action_probs.min() == 0
    (noisy,) = proposed(om.learners.EpsilonGreedy(epsilon=0.2), 30)
    assert noisy.policies[0].action_probs.min() == pytest.approx(0.05)
    draws = proposed(om.learners.PosteriorSampling(), 30, 8)
    assert np.ptp([proposal.metrics["planned_value"] for proposal in draws]) > 0.3
    committing = om.learners.UniformThenCommit(explore=400)
    assert om.learn(
        om.problems.t_maze(1), committing, episodes=401, key=KEY
    ).value == pytest.approx(4)


def test_known_rewards_and_costs_are_used():
    moves = np.eye(3)[[[0, 0, 1], [1, 2, 2]]]
    model = om.POMDP([1, 0, 0], moves, np.eye(3), reward=[0.1, 0, 1], horizon=4)
    for cost, value in ([0, 0], 3.1), ([0, 0.9], 0.5):
        run = om.learn(model, om.OMLE(), episodes=15, cost=cost, key=KEY)
        assert run.value == pytest.approx(value)
        assert om.plan(run.model, seconds=None, beliefs=64).value == pytest.approx(value)


def test_a_policy_reads_rewards_where_only_they_tell():
    # The first reward names the action that pays next.
    arms = np.random.default_rng(0).integers(2, size=(2, 200))
    rewards = np.c_[arms[0] + 2, arms[0] == arms[1]]
    data = om.Episodes.from_sequences(
        [[0, 1, 1]] * 200, np.c_[0 * arms[1], arms[1]], rewards=rewards
    )
    learner = om.learners.Greedy()
    state = learner.init(om.Task(observations=2, actions=2, horizon=2, episodes=200), key=KEY)
    policy = learner.recommend(learner.observe(state, data)).policy
    node = policy.act(policy.start(), 0)[1]
    assert [policy.act(node, 1, reward=paid)[0] for paid in (2, 3)] == [0, 1]


class Pictures(gymnasium.Wrapper):
    """Observations as dictionaries of arrays, and rewards with noise."""

    observation_space = gymnasium.spaces.Dict(image=gymnasium.spaces.Box(0, 255, (3, 3), np.uint8))

    def shown(self, seen):
        return {"image": np.full((3, 3), seen, np.uint8)}

    def reset(self, **options):
        seen, info = self.env.reset(**options)
        return self.shown(seen), info

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return self.shown(seen), reward + 0.01 * self.np_random.random(), *rest


class Distracted(Pictures):
    """Each observation comes with one of six colours, which mean nothing."""

    observation_space = gymnasium.spaces.MultiDiscrete([5, 6])

    def shown(self, seen):
        return np.array([seen, self.np_random.integers(6)])


@pytest.mark.parametrize("wrapper", [Pictures, Distracted])
def test_observations_and_rewards_are_found_as_they_come(wrapper):
    env = wrapper(om.problems.to_gymnasium(om.problems.t_maze(1)))
    run = om.learn(env, om.OMLE(), horizon=5, episodes=150, key=KEY)
    assert len(np.unique(run.data.rewards)) > 100 > len(run.model.spaces.rewards)
    assert np.isfinite(om.log_likelihood(run.model, run.data)).all()
    assert om.simulate(env, run.policy, episodes=50, key=KEY).rewards.sum(1).mean() > 3.7


@pytest.mark.parametrize(("actions", "horizon", "terminal"), [(1, 3, ()), (2, 1, ()), (2, 3, (1,))])
def test_the_smallest_problems(actions, horizon, terminal):
    reward = np.arange(2 * actions).reshape(actions, 2) - 5.0
    model = om.POMDP(
        [1, 0], np.tile([0, 1], (actions, 2, 1)), np.eye(2, 3000), horizon=horizon,
        hidden_reward=reward, terminal=terminal,
    )  # fmt: skip
    best = reward[-1, 0] + (0 if terminal else (horizon - 1) * reward[-1, 1])
    assert om.learn(model, om.OMLE(), episodes=8, key=KEY).value == pytest.approx(best)


def half_seen():
    """A coin is 1 one time in five, and is shown half the time. Naming it pays 1."""

    def reset(key):
        coin, hidden = jax.random.uniform(key, (2,)) < jnp.array([0.2, 0.5])
        return jnp.where(hidden, -1, coin * 1), coin * 1

    def step(key, coin, action):
        return coin, coin, (action == coin) * 1.0, False

    return om.JaxEnv(reset, step, observations=2, actions=2)


def first_actions(policy):
    return [policy.act(policy.start(), seen)[0] for seen in (0, 1, None)]


def test_a_missing_observation_is_one_more_thing_to_act_on():
    run = om.learn(half_seen(), om.OMLE(), episodes=60, horizon=1, key=KEY)
    assert first_actions(run.policy) == [0, 1, 0]
    assert om.evaluate(run.model, run.policy) < 0.97


def test_mapped_runs_find_their_states_and_report_their_rounds():
    rows = []

    def run(key):
        task = {"episodes": 100, "horizon": 1, "reward_values": [0, 1]}
        return om.train(half_seen(), om.OMLE(), key=key, callback=rows.append, **task)

    both = jax.block_until_ready(quick_jit(jax.vmap(run))(jax.random.split(KEY, 2)))
    jax.effects_barrier()
    assert len(rows) == both.metrics["round"][:, -1].sum()
    assert [row["episodes"] for row in rows].count(100) == 2
    for index in range(2):
        out = jax.tree.map(lambda leaf: leaf[index], both)  # noqa: B023
        assert first_actions(out.policy) == [0, 1, 0] and out.returns[50:].mean() > 0.7
        assert np.isfinite(om.log_likelihood(out.model, out.data)).all()


def test_a_promise_that_rests_on_chance_is_doubted_until_it_is_played():
    moves = np.tile([[[0, 0.7, 0.3]], [[0, 0.4, 0.6]]], (1, 3, 1))
    arms = om.POMDP([1, 0, 0], moves, np.eye(3), reward=[0, 0, 1], horizon=1)
    learner = om.learners.Greedy()
    state = given(learner, arms, 200)
    assert learner.recommend(state).status is None
    assert "not yet borne out" in learner.recommend(replaced(state, bold=((0, 200),))).status


def test_the_status_says_when_nothing_was_paid_or_a_promise_is_untested():
    unpaid = paying(MAZE, lambda reward: 0 * reward)
    assert "paid the same" in om.learn(unpaid, om.OMLE(), episodes=3, key=KEY).status
    learner = om.learners.Greedy()
    assert "not yet borne out" in learner.recommend(given(learner, chain(4), 100)).status


def test_a_promise_is_not_checked_against_the_earliest_episodes():
    learner, bandit = om.learners.Greedy(), chain(2)
    right = om.Policy.from_actions(bandit.spaces, [1] * 3)
    state = learner.observe(
        given(learner, bandit, 60), om.simulate(bandit, right, episodes=120, key=KEY)
    )
    assert learner.recommend(replaced(state, bold=((60, 180),))).status is None


def test_only_episodes_that_came_at_once_get_further_searches():
    def searches(state):
        with mock.patch.object(finding, "_refitted", wraps=finding._refitted) as refitted:
            return learner.propose(state)[1], refitted.call_count

    learner = om.learners.Greedy()
    state, first = searches(given(learner, MAZE, 64))
    # The arrays are taken to have been smaller, so the memory moves.
    moved = replaced(state, sizes=state.sizes._replace(states=8))
    assert first == 5 and searches(state)[1] == searches(moved)[1] == 1


def test_a_saved_state_goes_on_as_it_would_have_in_float64_too():
    learner = om.OMLE()
    state = learner.propose(given(learner, MAZE, 20))[1]
    restored = decode_state(*encode_state(state, None), None)
    one, other = (learner.propose(start)[0] for start in (state, restored))
    np.testing.assert_array_equal(one.policies[0].action_probs, other.policies[0].action_probs)
    with jax.enable_x64(True):
        assert learner.propose(state)[0].metrics == pytest.approx(one.metrics)


def test_a_continuing_task_is_learned_in_one_episode():
    run = om.learn(chain(5), om.OMLE(), horizon=math.inf, discount=0.9, steps=1500, key=KEY)
    assert run.value == pytest.approx(0.9**4 / 0.1, rel=1e-4)
    assert run.policy.default_horizon == math.inf


def test_a_continuing_task_does_not_take_its_one_hidden_start_for_the_rule():
    tiger = om.problems.tiger(discount=0.95)
    log = om.simulate(tiger, None, horizon=5000, episodes=1, key=KEY)
    run = om.learn(tiger, om.OMLE(), horizon=math.inf, steps=500, data=log, key=KEY)
    assert run.policy.act(run.policy.start(), None)[0] == "listen" and run.value > 0
    assert np.isfinite([om.log_likelihood(model, run.data) for model in (run.model, tiger)]).all()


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
