import gymnasium
import jax
import numpy as np
import pytest
from stepping import run_learner

import omle_jax as om
from omle_jax.learners.deterministic import Deterministic

LEARNER = Deterministic(xi=0.5)


def reachable(model):
    """The states that can be reached at each step."""
    layers = [np.asarray(model.initial) > 0]
    for _ in range(model.horizon):
        layers.append(np.asarray(model.transition)[:, layers[-1]].any((0, 1)))
    return layers


@pytest.mark.parametrize("seed", range(3))
def test_it_recovers_the_reachable_states_and_the_optimum(seed):
    model = om.problems.random_deterministic(key=jax.random.key(seed))
    state, data, proposals = run_learner(model, LEARNER, 100_000, seed)
    answer = LEARNER.recommend(state)
    assert state.graph.found.tolist() == [layer.sum() for layer in reachable(model)]
    assert answer.model.states == state.graph.found.max()
    for step, layer in enumerate(reachable(model)):
        learned = np.asarray(answer.model.emission)[step, : layer.sum(), None]
        assert (
            np.linalg.norm(learned - np.asarray(model.emission)[layer], axis=2).min(0).max() < 0.1
        )
    value = float(om.evaluate(model, answer.policy))
    assert value >= om.plan(model, seconds=None).value - 0.05
    assert float(om.evaluate(answer.model, answer.policy)) == pytest.approx(value, abs=0.1)
    assert sum(sum(proposal.episodes) for proposal in proposals) == len(data) == 100_000
    assert sum(sum(proposal.episodes) for proposal in proposals[:6]) < 50_000


def test_it_opens_a_lock():
    model, learner = om.problems.revealing_lock(5, alpha=0.6), Deterministic(xi=0.8)
    state = run_learner(model, learner, 8000)[0]
    assert state.graph.found.tolist() == [1, 2, 2, 2, 2, 2]
    assert om.evaluate(model, learner.recommend(state).policy) == pytest.approx(1)


@pytest.mark.parametrize("episodes", [100, 2000])
def test_a_small_budget_lasts_to_the_last_step(episodes):
    state, _, proposals = run_learner(om.problems.random_deterministic(), LEARNER, episodes)
    assert proposals[0].metrics["samples"] < proposals[0].metrics["samples_needed"]
    assert state.graph.found.max() <= 8
    assert state.explored == 6


@pytest.mark.parametrize("stop", [1, 500, 1500, 6000])
def test_it_recommends_after_a_round_that_was_cut_short(stop):
    model = om.problems.random_deterministic()
    state, data, _ = run_learner(model, LEARNER, 100_000, stop=stop)
    answer = LEARNER.recommend(state)
    assert answer.policy.horizon == 6 and answer.model.states == state.graph.found.max() + 1
    assert state.graph.counts[0].sum() == len(data) == stop
    assert all(isinstance(leaf, np.ndarray | int | float) for leaf in jax.tree.leaves(state))


def test_it_recommends_before_any_episode_and_needs_no_budget():
    task = om.Task(observations=2, actions=["a", "b"], horizon=3, reward=[0, 1])
    state = LEARNER.init(task, key=jax.random.key(0))
    assert LEARNER.recommend(state).policy.horizon == 3
    proposal = LEARNER.propose(state)[0]
    assert proposal.episodes == [proposal.metrics["samples_needed"]] * 2


def test_rewards_as_symbols_and_endings():
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    learner = Deterministic(xi=1.4, samples=1)
    state = run_learner(env, learner, 300, horizon=8, discount=0.9, reward_values=[0, 1])[0]
    answer = learner.recommend(state)
    data = om.simulate(env, answer.policy, episodes=1, key=jax.random.key(0))
    assert data.rewards.tolist() == [[0, 0, 0, 0, 0, 1]]
    assert om.evaluate(answer.model, answer.policy) == pytest.approx(0.9**5)


def test_nothing_seen_at_first():
    model = om.POMDP(
        [1, 0],
        np.eye(2)[[[0, 1], [1, 0]]],
        [[[0.9, 0.1], [0.2, 0.8]]] * 2,
        horizon=3,
        emission_given="action",
        hidden_reward=[[0, 2], [-1, 0]],
    )
    answer = LEARNER.recommend(run_learner(model, LEARNER, 10_000)[0])
    assert not answer.model.first_seen
    assert om.evaluate(model, answer.policy) == pytest.approx(3)


def test_what_does_not_suit_it_is_refused():
    with pytest.raises(ValueError, match="step 2 depends on what was seen at step 1; use OMLE"):
        run_learner(om.problems.tiger(3), LEARNER, 20_000)
    with pytest.raises(ValueError, match="at least 18 episodes, not 10"):
        run_learner(om.problems.random_deterministic(), LEARNER, 10)
    with pytest.raises(ValueError, match="xi must be a number from"):
        Deterministic(xi=0)
