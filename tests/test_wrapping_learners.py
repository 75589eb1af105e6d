import jax
import numpy as np
import pytest
from stepping import run_learner

import omle_jax as om
from omle_jax.learners.deterministic import Deterministic
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.learners.wrappers import Boosted, ExploreThenCommit

# One step, in which action 1 pays with probability 0.9 and action 0 with 0.1.
BANDIT = om.POMDP([1, 0], np.eye(2)[[[0, 0], [1, 1]]], [[0.9, 0.1], [0.1, 0.9]], [0, 1], horizon=1)


class Guesser:
    """Plays each action in rounds of 7, and recommends one that its key picks."""

    def __init__(self):
        self.budgets, self.guesses, self.seen = [], [], []

    def init(self, task, *, key):
        self.budgets.append(task.episodes)
        self.guesses.append(int(jax.random.key_data(key).sum()) % 2)
        self.seen.append(0)
        return task, self.guesses[-1]

    def propose(self, state):
        policies = [om.Policy.from_actions(state[0].spaces, [action]) for action in (0, 1)]
        return Proposal(policies, [3, 4], {"own": 5}), state

    def observe(self, state, episodes):
        self.seen[-1] += len(episodes)
        return state

    def recommend(self, state):
        return Recommendation(om.Policy.from_actions(state[0].spaces, [state[1]]))


def action(learner, state):
    policy = learner.recommend(state).policy
    return policy.act(policy.start(), 0)[0]


@pytest.mark.parametrize("seed", range(6))
def test_boosting_keeps_the_best_of_independent_runs(seed):
    inner = Guesser()
    learner = Boosted(inner, runs=4)
    state, data, proposals = run_learner(BANDIT, learner, 1003, seed)
    assert inner.budgets == inner.seen == [200] * 4
    assert len(np.unique(state.keys, axis=0)) == 4
    assert action(learner, state) == max(inner.guesses)
    assert sum(sum(proposal.episodes) for proposal in proposals) == len(data)
    assert proposals[0].metrics == {"own": 5, "run": 0, "trial": 0}
    assert [p.episodes for p in proposals if p.metrics["trial"]] == [[50]] * 4


@pytest.mark.parametrize("stop", [3, 80, 81, 100, 150, 181])
def test_boosting_trusts_only_whole_trials(stop):
    inner = Guesser()
    learner = Boosted(inner, runs=2, trial=20)
    state = run_learner(BANDIT, learner, 200, stop=stop)[0]
    assert action(learner, state) == inner.guesses[0]


@pytest.mark.parametrize(("explore", "share"), [(None, 200), (17, 17), (5000, 1000)])
def test_commit_explores_then_plays_its_recommendation(explore, share):
    inner = Guesser()
    learner = ExploreThenCommit(inner, explore=explore)
    state, data, proposals = run_learner(BANDIT, learner, 1000)
    assert inner.budgets == inner.seen == [share]
    assert (data.actions[share:] == inner.guesses[0]).all()
    assert action(learner, state) == inner.guesses[0]
    assert sum(sum(p.episodes) for p in proposals if p.metrics["committed"]) == 1000 - share


def test_earlier_episodes_reach_every_run_and_count_in_no_share():
    settings = {"episodes": 100, "key": jax.random.key(0)}
    log = om.simulate(BANDIT, episodes=500, key=jax.random.key(1))
    for wrap, seen in (lambda one: Boosted(one, runs=2), [540] * 2), (ExploreThenCommit, [544]):
        om.learn(BANDIT, wrap(inner := Guesser()), data=log, **settings)
        assert inner.seen == seen
    with pytest.raises(ValueError, match="neither data= nor"):
        om.learn(BANDIT, Deterministic(xi=1.0), data=log, **settings)


def test_commit_recommends_while_it_explores():
    inner = Guesser()
    learner = ExploreThenCommit(inner)
    assert action(learner, run_learner(BANDIT, learner, 1000, stop=5)[0]) == inner.guesses[0]


def test_they_nest_around_a_real_learner():
    learner = ExploreThenCommit(Boosted(Deterministic(xi=1.0)), explore=600)
    state, data, _ = run_learner(BANDIT, learner, 1000)
    assert (data.actions[600:] == 1).all() and learner.recommend(state).model.states == 2
    assert all(isinstance(x, np.ndarray | jax.Array | int | float) for x in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("make", "episodes", "message"),
    [
        (lambda: Boosted(Guesser()), None, "give the task its episodes="),
        (lambda: Boosted(Guesser(), trial=10), 32, "at least 33 episodes, not 32"),
        (lambda: Boosted(Guesser(), runs=0), 10, "runs must be a whole number"),
        (lambda: Boosted(Guesser), 10, r"write Guesser\(...\)"),
        (lambda: ExploreThenCommit("omle"), 10, "a str has no init"),
        (lambda: ExploreThenCommit(Guesser()), None, "pass explore="),
    ],
)
def test_bad_settings(make, episodes, message):
    task = om.Task(observations=2, actions=2, horizon=1, reward=[0, 1], episodes=episodes)
    with pytest.raises(ValueError, match=message):
        make().init(task, key=jax.random.key(0))
