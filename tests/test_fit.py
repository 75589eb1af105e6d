import chex
import jax
import numpy as np
import optax
import pytest
from families import Coin, UnknownAccuracy
from oracles import random_model

import omle_jax as om
from omle_jax.offline import restarts

KEY = jax.random.key(0)
TRUTH = om.POMDP(
    [0.6, 0.4],
    [[[0.9, 0.1], [0.2, 0.8]], [[0.3, 0.7], [0.6, 0.4]]],
    [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]],
    horizon=8,
)
DATA = om.simulate(TRUTH, None, episodes=400, key=KEY)


def score(model, data=DATA):
    return float(om.log_likelihood(model, data).sum())


def assert_valid(model):
    for table in (model.initial, model.transition, model.emission):
        np.testing.assert_allclose(np.sum(table, -1), 1, atol=1e-5)


@pytest.fixture(scope="module")
def fitted():
    return om.fit(DATA, states=2, key=KEY)


def test_recovers_the_model(fitted):
    assert fitted.converged
    assert fitted.log_likelihood == pytest.approx(score(fitted.model), abs=0.01)
    assert score(TRUTH) <= fitted.log_likelihood <= score(TRUTH) + 15
    np.testing.assert_allclose(om.align(fitted.model, TRUTH).emission, TRUTH.emission, atol=0.07)
    assert fitted.rows_without_data == []


def test_the_same_key_gives_the_same_fit_and_reports_the_spread(fitted):
    chex.assert_trees_all_equal(om.fit(DATA, states=2, key=KEY).model, fitted.model)
    assert len(fitted.restart_log_likelihoods) >= 16
    assert fitted.restart_log_likelihoods[0] == pytest.approx(fitted.log_likelihood)
    assert "converged" in repr(fitted)


def test_an_iteration_limit_is_reported():
    stopped = om.fit(DATA, states=2, key=KEY, iterations=2)
    assert not stopped.converged
    assert "raise iterations" in stopped.status
    assert stopped.log_likelihood == pytest.approx(score(stopped.model), abs=0.01)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:hmmlearn")
def test_one_iteration_is_hmmlearns_em_step():
    from hmmlearn.hmm import CategoricalHMM

    start = random_model(0, 2, 1, 3)
    observations = np.asarray(DATA.observations)
    peer = CategoricalHMM(2, n_features=3, n_iter=1, init_params="")
    peer.startprob_, peer.transmat_, peer.emissionprob_ = (
        np.asarray(table, float) for table in (start.initial, start.transition[0], start.emission)
    )
    peer.fit(observations.reshape(-1, 1), [9] * 400)
    ours = om.fit(
        om.Episodes.from_sequences(observations), start=start, iterations=1, key=KEY
    ).model
    np.testing.assert_allclose(ours.transition[0], peer.transmat_, atol=1e-5)
    np.testing.assert_allclose(ours.emission, peer.emissionprob_, atol=1e-5)


OPTIMIZERS = {
    "lbfgs": optax.lbfgs(),
    "lookahead": optax.lookahead(optax.adam(0.1), 5, 0.5),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gradient_ascent_reaches_the_same_optimum(fitted, name):
    climbed = om.fit(DATA, start=TRUTH, key=KEY, optimizer=OPTIMIZERS[name])
    assert climbed.log_likelihood == pytest.approx(fitted.log_likelihood, abs=0.1)
    assert climbed.log_likelihood == pytest.approx(score(climbed.model), abs=0.01)


FROZEN = optax.multi_transform(
    {True: optax.adam(0.1), False: optax.set_to_zero()},
    {"initial": False, "transition": True, "emission": True},
)


@pytest.mark.parametrize("how", [{"restarts": 16}, {"prior": 1.0}, {"optimizer": FROZEN}])
def test_a_start_keeps_its_zeros_and_the_rows_that_no_episode_informs(how):
    unused = [[0.95, 0.05], [0.7, 0.3]]
    start = om.POMDP([0.5, 0.5], [[[0.8, 0.2], [0, 1]], unused], TRUTH.emission, horizon=8)
    data = om.Episodes.from_sequences(DATA.observations, 0 * DATA.actions, action_labels=2)
    result = om.fit(data, start=start, key=KEY, **how)
    assert result.model.transition[0, 1, 0] == 0
    assert result.log_likelihood > score(start, data) + 1
    np.testing.assert_allclose(result.model.transition[1], 0.5 if "prior" in how else unused, 1e-5)
    assert (result.model.initial[0] == 0.5) == ("optimizer" in how)


def test_known_and_forbidden_entries_do_not_move():
    backward = np.array([[False, False], [True, False]])
    family = om.SoftmaxFamily(TRUTH, known={"emission": True}, forbidden={"transition": backward})
    result = om.fit(DATA, family=family, key=KEY)
    np.testing.assert_array_equal(result.model.emission, TRUTH.emission)
    assert not np.asarray(result.model.transition)[:, 1, 0].any()
    assert result.log_likelihood > score(family())
    assert result.free_parameters == 3  # the first state, and staying in state 0 under each action
    assert result.bic == pytest.approx(3 * np.log(3600) - 2 * result.log_likelihood)


def test_weights_count_episodes_and_a_prior_adds_counts():
    data = om.Episodes.from_sequences([[0, 0], [1, 1], [2, 2]])
    result = om.fit(data, states=1, key=KEY, weights=[3, 1, 0], prior={"emission": [0, 0, 2]})
    np.testing.assert_allclose(result.model.emission, [[0.6, 0.2, 0.2]], atol=1e-5)
    assert result.log_likelihood == pytest.approx(6 * np.log(0.6) + 2 * np.log(0.2), rel=1e-5)
    chosen = om.choose_states(data, states=[1], key=KEY, weights=[3, 1, 0])
    # The symbol that only an episode of weight 0 shows is no parameter.
    right = np.log(8) - 2 * (6 * np.log(0.75) + 2 * np.log(0.25))
    assert chosen.scores[1] == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize("given", ["states", "start"])
def test_a_first_observation_that_the_log_lacks_pays_nothing(given):
    data = om.Episodes.from_sequences([[-1, 1, 1, 1], [-1, 1, 0, 1]])
    start = {"start": om.POMDP([1], [[[1]]], [[0.5, 0.5]]), "restarts": 16}
    model_class = {"states": 1, "emission_given": "state"} if given == "states" else start
    model = om.fit(data, key=KEY, **model_class).model
    assert model.emission.shape == (1, 2)
    assert om.plan(model, reward=[0, 1], horizon=3).value == pytest.approx(2.5, rel=1e-5)


def test_a_users_family_is_fitted():
    data = om.simulate(om.problems.tiger(), None, episodes=1000, key=KEY)
    result = om.fit(data, family=UnknownAccuracy(), key=KEY, restarts=3)
    assert result.converged
    assert float(result.model.emission[0, 0, 0]) == pytest.approx(0.85, abs=0.02)


def test_a_start_outside_the_simplex_is_never_chosen():
    result = om.fit(om.Episodes.from_sequences([[1] * 9 + [0]]), family=Coin(), key=KEY)
    np.testing.assert_allclose(result.model.emission, [[0.1, 0.9]], atol=1e-5)


def test_one_repeated_symbol_and_an_action_never_taken():
    data = om.Episodes.from_sequences(
        [[0, 0, 0]] * 100,
        [[0, 0]] * 100,
        observation_labels=["x", "y"],
        action_labels=["go", "stay"],
    )
    result = om.fit(data, states=3, key=KEY)
    assert_valid(result.model)
    assert result.log_likelihood == pytest.approx(0, abs=1e-3)
    assert "transition[action 'stay', state 2]" in result.rows_without_data
    unseen = om.Episodes.from_sequences(
        [[1, 0]], [[1]], observation_labels=["x", "y"], action_labels=["go", "stay"]
    )
    assert -np.inf < score(result.model, unseen) < -10


def test_one_observation_one_state_and_one_episode():
    data = om.Episodes.from_sequences([[0]])
    model = om.fit(data, states=1, key=KEY).model
    assert om.filter_beliefs(model, data).tolist() == [[[1.0]]]
    assert om.plan(model, horizon=2, reward=[1.0]).value == pytest.approx(3)


def test_step_dependent_tables_with_rewards_and_endings():
    truth = om.POMDP(
        [1, 0], [[[0.7, 0.3], [0, 1]]], [[1], [1]], hidden_reward=[[2, 0]], terminal=[1], horizon=3
    )
    data = om.simulate(truth, None, episodes=3000, key=KEY)
    model = om.fit(data, states=1, stationary=False, key=KEY).model
    assert model.emission_given == "move"
    assert om.plan(model).value == pytest.approx(2 * (1 + 0.7 + 0.49), abs=0.1)


def test_starts_compete_on_a_sample_of_a_large_log(fitted, monkeypatch):
    monkeypatch.setattr(restarts, "_MOST_WORK", 1)
    monkeypatch.setattr(restarts, "_LEAST_SAMPLE", 100)
    assert om.fit(DATA, states=2, key=KEY).log_likelihood == pytest.approx(
        fitted.log_likelihood, abs=0.05
    )


def test_without_states_the_number_is_found(fitted):
    found = om.fit(DATA, key=KEY)
    assert found.model.states == 2
    assert found.log_likelihood == pytest.approx(fitted.log_likelihood, abs=0.05)
    assert "chose 2 of 1 to 3 states" in found.status


def test_the_status_says_when_more_states_are_wanted(fitted):
    assert "more states" in om.fit(DATA, states=1, key=KEY).status
    assert "more states" not in fitted.status


def test_emissions_depend_on_the_action_where_the_evidence_says_so(fitted):
    assert fitted.model.emission_given == "state"
    clear = np.asarray(TRUTH.emission)
    flipped = om.POMDP(
        TRUTH.initial, [[[0.95, 0.05], [0.05, 0.95]]] * 2, [clear, clear[::-1]],
        emission_given="action", first_emission=clear, horizon=8,
    )  # fmt: skip
    data = om.simulate(flipped, episodes=400, key=KEY)
    found = om.fit(data, states=2, key=KEY)
    assert found.model.emission_given == "action"
    assert found.log_likelihood >= score(flipped, data)
    # Four states by state would do too, by standing for the last action.
    assert om.choose_states(data, states=[2, 4], key=KEY).states == 2


def test_only_what_the_episodes_inform_is_counted(fitted):
    seen, taken = DATA.observations, DATA.actions
    more = om.Episodes.from_sequences(seen, taken, observation_labels=9, action_labels=3)
    assert om.fit(more, states=2, key=KEY).bic == pytest.approx(fitted.bic, abs=0.05)
    single = om.Episodes.from_sequences(list(seen[:, :1]))
    assert om.fit(single, states=2, key=KEY).free_parameters == 1 + 2 * 2


def test_an_impossible_episode_is_named_by_its_id():
    data = om.Episodes.from_sequences([[0, 1], [1, 0]], ids=["ann", "bo"])
    with pytest.raises(ValueError, match="gives episode 'bo' probability 0"):
        om.fit(data, start=om.POMDP([1, 0], [[[0.5, 0.5], [0, 1]]], np.eye(2)), key=KEY)


def test_fitting_cannot_be_traced():
    for call in (
        lambda key: om.fit(DATA, states=2, key=key),
        lambda key: om.choose_states(DATA, states=[2], key=key),
        lambda key: om.cautious(DATA, states=2, key=key),
        lambda key: om.fit(DATA, states=2, key=KEY),
    ):
        with pytest.raises(ValueError, match="cannot be traced"):
            jax.jit(call)(KEY)


def test_the_number_of_states_is_chosen():
    assert om.choose_states(DATA, states=[1, 2, 3], key=KEY).states == 2
    held_out = om.simulate(TRUTH, None, episodes=400, key=jax.random.key(1))
    chosen = om.choose_states(DATA, states=[1, 2], key=KEY, held_out=held_out)
    assert chosen.states == 2
    assert chosen.scores[2] == pytest.approx(score(chosen.fits[2].model, held_out), rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"states": 0}, "states must be a whole number"),
        ({"states": 2, "family": Coin()}, "one or the other"),
        ({"states": 2, "emission_given": "both"}, "emission_given must be"),
        ({"states": 2, "weights": [1, 2]}, "there are 400 episodes"),
        ({"states": 2, "prior": {"moves": 1}}, "the tables are"),
        ({"states": 10**6}, "GB"),
        ({"states": 2, "optimizer": "adam"}, "optax"),
        ({"start": om.POMDP([1], [[[1]]] * 2, [[1, 0, 0]])}, r"episode \d+ probability 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        om.fit(DATA, key=KEY, **arguments)


def test_no_episodes():
    with pytest.raises(ValueError, match="no episodes"):
        om.fit(DATA[:0], states=2, key=KEY)


def test_reaches_the_best_known_fit_to_mvad(public_data):
    data = om.read_episodes(
        public_data / "logs/mvad.csv", episode="episode", observation="observation"
    )
    assert om.fit(data, states=5, key=KEY).log_likelihood >= -16250.1


def test_from_the_reversal_log_to_a_saved_policy(public_data, tmp_path):
    data = om.read_episodes(
        public_data / "logs/reversal-learning.txt",
        episode="Subject_Block", step="trial", action="choice", observation="outcome",
    )  # fmt: skip
    result = om.fit(data, states=2, key=KEY)
    assert result.log_likelihood >= -1127.4
    planned = om.plan(result.model, horizon=200, reward={25: 25, -25: -25}, beliefs=8, seconds=None)
    om.save(planned.policy, tmp_path / "policy.omle")
    policy = om.load(tmp_path / "policy.omle")
    node, actions = policy.start(), set()
    for outcome in [None, *[25, -25, -25, -25] * 49]:
        action, node = policy.act(node, outcome)
        actions.add(action)
    assert actions == {1, 2}
