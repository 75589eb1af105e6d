import chex
import jax
import numpy as np
import pytest
from families import UnknownAccuracy

import omle_jax as om
from omle_jax.learners.oom_ucb import squared_residuals

KEY = jax.random.key(0)
LOCK = om.problems.revealing_lock(3, actions=3, key=KEY)
CLASS = {"states": 2, "alpha": 0.25, "stationary": False}


@pytest.fixture(scope="module")
def run():
    return om.learn(LOCK, om.OMLE(**CLASS), episodes=80, key=KEY)


def test_omle_opens_a_lock_and_keeps_a_true_history(run):
    history = run.history
    assert om.evaluate(LOCK, run.policy) == pytest.approx(1)
    assert len(run.data) == history[-1]["episodes"] == 80
    assert (history["gap"][1:] <= history["beta"][1:]).all()
    assert (history["sigma"][1:] >= 0.25).all()
    assert om.revealing(run.model) >= 0.25
    # On a lock a deterministic policy's regret can be counted from the episodes.
    assert history[-1]["regret"] == pytest.approx(80 - run.data.rewards.sum(), abs=3)


def test_the_same_key_gives_the_same_run(run):
    again = om.learn(LOCK, om.OMLE(**CLASS), episodes=80, key=KEY)
    assert again.history == run.history
    chex.assert_trees_all_equal(again.policy, run.policy)


def test_through_gymnasium():
    env = om.problems.to_gymnasium(LOCK)
    run = om.learn(env, om.OMLE(**CLASS), horizon=3, episodes=80, reward=LOCK.reward, key=KEY)
    assert om.evaluate(LOCK, run.policy) == pytest.approx(1)
    assert "regret" not in run.history.columns


def test_the_papers_options():
    learner = om.OMLE(**CLASS, beta="theory", growth=0, mixture=True)
    run = om.learn(LOCK, learner, episodes=6, key=KEY)
    assert run.history["episodes"].tolist() == [1, 2, 3, 4, 5, 6]
    assert run.history[1]["beta"] == pytest.approx(
        4 * 18 * np.log(2 * 3 * 3 * 4 * 6) + np.log(6 / 0.05)
    )
    assert run.value == pytest.approx(run.history["value"][1:].mean(), abs=1e-5)
    scheduled = om.learn(LOCK, om.OMLE(**CLASS, beta=lambda n: n / 2), episodes=3, key=KEY)
    assert scheduled.history["beta"][1:].tolist() == [0.5, 1]


def test_optimism_is_what_opens_a_lock_soon():
    def regret(beta):
        locks = [om.problems.revealing_lock(5, key=jax.random.key(seed)) for seed in range(5)]
        runs = [
            om.learn(lock, om.OMLE(**CLASS, beta=beta), episodes=150, key=KEY) for lock in locks
        ]
        return np.mean([run.history[-1]["regret"] for run in runs])

    assert regret(8) < 90 < regret(0)


def test_rounds_are_short_only_while_the_returns_fall_short_of_the_promise():
    size, promised = om.OMLE(**CLASS).round_size, np.array([1, 0.5])
    assert size(promised, np.zeros(600), 600) == 10
    assert size(promised, np.ones(600), 600) == 60


def test_a_mixture_weights_each_policy_by_its_episodes():
    run = om.learn(LOCK, om.OMLE(**CLASS, mixture=True), episodes=400, key=KEY)
    counts, values = np.diff(run.history["episodes"]), run.history["value"][1:]
    assert run.value == pytest.approx(np.average(values, weights=counts), abs=1e-5)
    assert run.value != pytest.approx(values.mean(), abs=0.05)


@pytest.mark.parametrize(("scale", "shift"), [(1e-5, 0), (1e6, 0), (1, 64), (1, -64)])
def test_the_rewards_units_change_no_action(run, scale, shift):
    reward = scale * np.asarray(LOCK.reward) + shift
    other = om.learn(LOCK, om.OMLE(**CLASS), episodes=80, reward=reward, key=KEY)
    np.testing.assert_array_equal(other.data.actions, run.data.actions)
    found = (other.history["optimistic_value"] - 4 * shift) / scale
    np.testing.assert_allclose(found, run.history["optimistic_value"], atol=1e-3)
    assert om.evaluate(LOCK, other.policy) == pytest.approx(1)


def test_too_few_states_are_named_in_the_status(run):
    sticky = om.POMDP([0.5, 0.5], [0.9 * np.eye(2) + 0.05], np.eye(2), [0, 1], horizon=8)
    short = om.learn(sticky, om.learners.Greedy(states=1), episodes=100, key=KEY)
    assert "more states" in short.status and run.status is None


def test_rewards_need_not_be_declared():
    env = om.problems.to_gymnasium(om.problems.blind_lock(1, actions=3, key=KEY))
    run = om.learn(env, om.OMLE(states=1), episodes=20, key=KEY)
    assert run.model.spaces.rewards == (0, 1) and run.data.rewards[-5:].all()


def test_rounds_do_not_compile_again(run):
    compiled = []

    def note(event, _seconds, **_details):
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    om.learn(LOCK, om.OMLE(**CLASS), episodes=600, key=jax.random.key(1))
    for_rounds = sum(compiled)
    jax.jit(lambda x: x + 1)(0)
    jax.monitoring.unregister_event_duration_listener(note)
    assert (for_rounds, sum(compiled)) == (0, 1)


def test_multi_step_omle_learns_more_states_than_observations():
    problem = om.problems.random_overcomplete(horizon=3, key=KEY)
    learner = om.OMLE(states=4, alpha=0.2, window=2)
    task = om.Task(observations=3, actions=2, horizon=3, reward=problem.reward)
    state = learner.init(task, key=KEY)
    state = learner.observe(state, om.simulate(problem, None, episodes=3000, key=KEY))
    proposal, state = learner.propose(state)
    uniform_steps = [(p.action_probs == 0.5).all((1, 2)).sum() for p in proposal.policies]
    assert uniform_steps == [3, 2, 1]
    best = learner.recommend(state)
    floor, optimum = om.evaluate(problem, proposal.policies[0]), om.plan(problem).value
    assert om.revealing(best.model, 2) >= 0.2
    assert om.evaluate(problem, best.policy) >= floor + 0.9 * (optimum - floor)


def test_a_continuing_task_gives_a_policy_for_ever():
    tiger, settings = om.problems.tiger(discount=0.95), {"horizon": np.inf, "key": KEY}
    log = om.simulate(tiger, None, horizon=5000, episodes=1, key=KEY)
    run = om.learn(tiger, om.learners.Greedy(states=2), steps=300, data=log, **settings)
    assert run.policy.default_horizon == np.inf and run.model.horizon is None and run.value > 15
    assert run.history[-1]["value"] > 10 and run.data.steps.tolist() == [100] * 3
    with pytest.raises(ValueError, match="stationary=False"):
        om.learn(tiger, om.OMLE(states=2, stationary=False), steps=300, **settings)


def test_an_environment_that_ends_early():
    lake = {"desc": ["SF", "HG"], "is_slippery": False}
    env = pytest.importorskip("gymnasium").make("FrozenLake-v1", **lake)
    run = om.learn(env, om.OMLE(states=4), horizon=4, episodes=40, reward={3: 1}, key=KEY)
    assert run.data.terminated.any()
    assert om.simulate(env, run.policy, episodes=5, key=KEY).rewards.sum() == 5


def test_tiger_with_one_unknown_accuracy():
    tiger = om.problems.tiger(horizon=4)
    run = om.learn(tiger, om.OMLE(family=UnknownAccuracy(), growth=0.5), episodes=150, key=KEY)
    assert run.value == pytest.approx(om.plan(tiger).value, abs=0.01)
    assert float(run.model.emission[0, 0, 0]) == pytest.approx(0.85, abs=0.06)
    assert (run.history["gap"][1:] <= run.history["beta"][1:]).all()


@pytest.mark.parametrize(
    "name", ["Greedy", "EpsilonGreedy", "PosteriorSampling", "UniformThenCommit"]
)
def test_baselines_learn_a_short_lock(name):
    settings = {"explore": 200} if name == "UniformThenCommit" else {}
    # Greedy does not explore, and without a log it settles on a wrong code in some runs.
    log = om.simulate(LOCK, None, episodes=200, key=KEY) if name == "Greedy" else None
    learner = getattr(om.learners, name)(**CLASS, **settings)
    run = om.learn(LOCK, learner, episodes=300, data=log, key=KEY)
    assert run.value == pytest.approx(1)
    if name == "EpsilonGreedy":
        assert run.history[-1]["value"] == pytest.approx((1 - 2 / 9) ** 3, abs=1e-4)


def test_oom_ucb_keeps_the_truth_in_its_set_and_improves():
    lock = om.problems.revealing_lock(2, actions=2, alpha=0.45, key=KEY)
    learner = om.learners.OOMUCB(states=2, alpha=0.4, stationary=False, growth=0.5)
    task = om.Task(observations=3, actions=2, horizon=2, reward=lock.reward, episodes=6000)
    state, values = learner.init(task, key=KEY), []
    while sum(state.lengths) < 1000:
        proposal, state = learner.propose(state)
        assert len(proposal.policies) == 6
        keys = jax.random.split(jax.random.key(len(values)), 6)
        played = [
            om.simulate(lock, policy, episodes=count, key=key)
            for policy, count, key in zip(proposal.policies, proposal.episodes, keys, strict=True)
        ]
        state = learner.observe(state, om.Episodes.join(played))
        assert squared_residuals(lock, learner.evidence(state)).max() <= 1
        values.append(float(om.evaluate(lock, learner.recommend(state).policy)))
    assert values[-1] >= 0.8


class EachActionInTurn:
    """A learner written with public names only."""

    def init(self, task, *, key):
        return task, []

    def propose(self, state):
        task, _ = state
        policies = [
            om.Policy.from_actions(task.spaces, [a] * task.horizon) for a in task.spaces.actions
        ]
        return om.learners.Proposal(policies, [5] * len(policies), {"answer": 42}), state

    def observe(self, state, episodes):
        return state[0], [*state[1], episodes]

    def recommend(self, state):
        task, data = state[0], om.Episodes.join(state[1])
        means = [
            data.rewards[data.actions[:, 0] == a].mean() for a in range(len(task.spaces.actions))
        ]
        best = task.spaces.actions[np.argmax(means)]
        return om.learners.Recommendation(
            om.Policy.from_actions(task.spaces, [best] * task.horizon)
        )


def test_a_users_own_learner():
    run = om.learn(om.problems.tiger(), EachActionInTurn(), episodes=37, key=KEY)
    assert run.history["episodes"].tolist() == [15, 30, 37]
    assert run.history["answer"].tolist() == [42] * 3
    assert run.value == pytest.approx(-10)
    assert run.history[-1]["regret"] == pytest.approx(37 * 9.438168 + 15 * 10 + 22 * 450, rel=1e-5)


@pytest.mark.parametrize(
    ("learner", "problem", "message"),
    [
        (om.OMLE(states=4, alpha=0.1), LOCK, "Use window=2, at most 3 states, or alpha=0"),
        (om.OMLE(states=2, alpha=1.5), LOCK, "cannot be met"),
        (om.OMLE(states=2, window=9), LOCK, "window is 9"),
        (om.learners.OOMUCB(states=2, alpha=0.1), om.problems.tiger(), "use OMLE"),
        (om.learners.OOMUCB(states=4, alpha=0.1), LOCK, "OMLE with window=2"),
        (om.OMLE, LOCK, "not its class"),
    ],
)
def test_what_a_learner_cannot_do_is_refused(learner, problem, message):
    with pytest.raises(ValueError, match=message):
        om.learn(problem, learner, episodes=5, key=KEY)


@pytest.mark.parametrize(
    "settings", [{"alpha": 0.1}, {"states": 2, "beta": -1}, {"states": 2, "alpha": np.nan}]
)
def test_settings_are_checked_at_construction(settings):
    with pytest.raises(ValueError, match="states|beta|alpha"):
        om.OMLE(**settings)
