import jax
import numpy as np
import pytest
from kernel_checks import TURNING, left_to_right
from log_space import in_log_space, random_case
from oracles import path_probabilities, random_model, random_tables

import omle_jax as om

OBSERVATIONS = [[0, 2, -1, 1], [1], [2, 0]]
ACTIONS = [[1, 0, 1], [], [1]]


def marginal(joint, *axes):
    kept = joint.sum(tuple(axis for axis in range(joint.ndim) if axis not in axes))
    return kept / kept.sum()


@pytest.mark.parametrize(("form", "horizon"), [("state", 3), ("action", None), ("move", 3)])
def test_match_enumeration_with_actions(form, horizon):
    model = random_model(0, form=form, horizon=horizon)
    observations = [[row[0] if model.first_seen else -1, *row[1:]] for row in OBSERVATIONS]
    data = om.Episodes.from_sequences(observations, ACTIONS)
    filtered, smoothed, pairs, paths, predicted = map(
        np.asarray,
        (
            om.filter_beliefs(model, data),
            om.smooth_beliefs(model, data),
            om.smooth_beliefs(model, data, pairs=True),
            om.viterbi(model, data),
            om.predict(model, data),
        ),
    )
    for n, (seen, taken) in enumerate(zip(observations, ACTIONS, strict=True)):
        joint, live = path_probabilities(model, seen, taken), None
        np.testing.assert_array_equal(
            paths[n, : len(seen)], np.unravel_index(joint.argmax(), joint.shape)
        )
        for t in range(len(seen)):
            so_far = marginal(path_probabilities(model, seen[: t + 1], taken[:t]), t)
            label = None if seen[t] < 0 else seen[t]
            live = om.update_belief(model, live, taken[t - 1] if t else None, label, step=t - 1)
            np.testing.assert_allclose([filtered[n, t], live], [so_far, so_far], atol=1e-5)
            np.testing.assert_allclose(smoothed[n, t], marginal(joint, t), atol=1e-5)
            if t:
                np.testing.assert_allclose(pairs[n, t - 1], marginal(joint, t - 1, t), atol=1e-5)
            if t or model.first_seen:
                odds = [
                    path_probabilities(model, [*seen[:t], o], taken[:t]).sum() for o in range(3)
                ]
                np.testing.assert_allclose(predicted[n, t], odds / np.sum(odds), atol=1e-5)
        # Nothing is invented past the end.
        assert (paths[n, len(seen) :] == -1).all()
        assert not any(table[n, len(seen) :].any() for table in (filtered, smoothed, predicted))
        assert not pairs[n, len(taken) :].any()


def test_match_hmmlearn_without_actions():
    from hmmlearn.hmm import CategoricalHMM

    tables = random_tables(1, 4, 1, 5)
    observations = np.random.default_rng(0).integers(5, size=200)
    peer = CategoricalHMM(4, n_features=5)
    peer.startprob_, peer.emissionprob_ = tables["initial"], tables["emission"]
    peer.transmat_ = tables["transition"][0]
    model, data = om.POMDP(**tables), om.Episodes.from_sequences([observations])
    expected = peer.predict_proba(observations[:, None])
    np.testing.assert_allclose(om.smooth_beliefs(model, data)[0], expected, atol=1e-5)
    np.testing.assert_allclose(om.filter_beliefs(model, data)[0, -1], expected[-1], atol=1e-5)
    np.testing.assert_array_equal(om.viterbi(model, data)[0], peer.predict(observations[:, None]))


def test_an_impossible_episode_gives_no_nan():
    model = om.POMDP([1, 0], [np.eye(2)], np.eye(2))
    data = om.Episodes.from_sequences([[0, 1, 0], [0, 0, 0]])
    np.testing.assert_array_equal(om.filter_beliefs(model, data)[..., 0], [[1, 0, 0], [1, 1, 1]])
    np.testing.assert_array_equal(om.smooth_beliefs(model, data)[..., 0], [[0, 0, 0], [1, 1, 1]])
    np.testing.assert_array_equal(om.viterbi(model, data), [[-1, -1, -1], [0, 0, 0]])
    with pytest.raises(ValueError, match="probability 0"):
        om.update_belief(model, [1, 0], None, 1)


def test_a_live_agent_uses_its_own_labels():
    tiger = om.problems.tiger()
    belief = om.update_belief(tiger, None, None, None)
    belief = om.update_belief(tiger, belief, "listen", tiger.spaces.observations[0])
    np.testing.assert_allclose(belief, [0.85, 0.15], atol=1e-6)
    with pytest.raises(ValueError, match="step"):
        om.update_belief(random_model(0, horizon=2), [1, 0, 0], 0, 0)


def test_a_state_that_fell_far_behind_is_believed_again():
    model, data = left_to_right(), TURNING[:1]
    right, seen = in_log_space(model, data), data.observations[0]
    np.testing.assert_allclose(om.filter_beliefs(model, data), right.filtered, atol=2e-5)
    np.testing.assert_allclose(jax.jit(om.smooth_beliefs)(model, data), right.smoothed, atol=1e-4)
    ahead = np.asarray(right.filtered[0][:-1]) @ model.transition[0] @ model.emission
    np.testing.assert_allclose(om.predict(model, data)[0, 1:], ahead, atol=2e-5)
    assert not om.viterbi(model, data).any()
    live = None
    for observation in seen:
        live = om.update_belief(model, live, None, observation)
    np.testing.assert_allclose(live, right.filtered[0][-1], atol=1e-6)


def test_a_step_of_probability_1e_40_is_possible():
    model = om.POMDP([1, 0], [[[1, 1e-20], [0, 1]]], [[1, 0], [1, 1e-20]])
    data = om.Episodes.from_sequences([np.repeat([0, 1], [1199, 1])])
    np.testing.assert_allclose(om.filter_beliefs(model, data)[0, -2:, 1], [0, 1], atol=1e-6)
    assert om.viterbi(model, data)[0, -1] == 1
    np.testing.assert_allclose(om.update_belief(model, [1, 0], None, 1), [0, 1])


def test_channels_with_blanks_match_the_oracle():
    for seed in (0, 2):
        (model,), data = random_case(seed, 3, 2, "action", False, "channels", 6)
        right, smoothed = in_log_space(model, data), np.asarray(om.smooth_beliefs(model, data))
        for own, expected in zip(smoothed, right.smoothed, strict=True):
            np.testing.assert_allclose(
                own[: len(expected)], np.reshape(expected, (-1, 3)), atol=1e-5
            )
            assert not own[len(expected) :].any()
        live, taken = None, [None, *data.actions[0]]
        for action, seen, belief in zip(
            taken, data.observations[0], right.filtered[0], strict=False
        ):
            live = om.update_belief(model, live, action, [None if o < 0 else o for o in seen])
            np.testing.assert_allclose(live, belief, atol=1e-6)


def test_a_forecast_is_the_prediction_of_unobserved_steps():
    model = random_model(0, form="action", horizon=3)
    data = om.Episodes.from_sequences([[0, 2], [1]], [[1], []], ids=["a", "b"])
    table = om.forecast(model, data, steps=2, actions=[0, 1])
    assert table[["episode", "ahead"]].values.tolist() == [["a", 1], ["a", 2], ["b", 1], ["b", 2]]
    for rows, seen, taken in (table[:2], [0, 2], [1]), (table[2:], [1], []):
        joint = path_probabilities(model, [*seen, -1, -1], [*taken, 0, 1])
        right = [marginal(joint, len(seen) + ahead) for ahead in (0, 1)]
        np.testing.assert_allclose(rows[["p_0", "p_1", "p_2"]], right, atol=1e-5)
        shown = path_probabilities(model, [*seen, -1, 2], [*taken, 0, 1]).sum() / joint.sum()
        assert rows["p_observation=2"].iloc[1] == pytest.approx(shown, abs=1e-5)
    with pytest.raises(ValueError, match="episode 'a' would reach 4 actions"):
        om.forecast(model, data, steps=3, actions=[0, 0, 0])
    with pytest.raises(ValueError, match="actions must list"):
        om.forecast(model, data)


def test_a_forecast_leaves_out_those_who_ended_and_gives_the_chance_of_it():
    model = om.POMDP([1], [[[1]]], [[0.8, 0.2]], ends=True)
    table = om.forecast(model, om.Episodes.from_sequences([[0, 0]] * 2, terminated=[1, 0]), steps=2)
    assert table.episode.tolist() == [1, 1]
    np.testing.assert_allclose(table.p_ended, [0.2, 0.36], atol=1e-6)


def test_the_long_run_of_a_chain_and_of_a_policy():
    cycle = om.POMDP([1, 0], [[[0, 1], [1, 0]]], np.eye(2))
    np.testing.assert_allclose(om.stationary(cycle), [0.5, 0.5], atol=1e-5)
    forked = om.POMDP([1, 0, 0], [[[0.5, 0.1, 0.4], [0, 1, 0], [1, 0, 0]]], np.eye(3), terminal=[2])
    np.testing.assert_allclose(om.stationary(forked), [0, 0.2, 0.8], atol=1e-5)
    # A worn machine is seen at once, and mended.
    moves = [[[0.9, 0.1], [0, 1]], [[1, 0], [1, 0]]]
    machine = om.POMDP([1, 0], moves, np.eye(2), [1, 0], discount=0.9, cost=[0, 0.5])
    policy = om.plan(machine, seconds=None).policy
    np.testing.assert_allclose(om.stationary(machine, policy), [10 / 11, 1 / 11], atol=1e-5)
    uniform = om.Policy.uniform(machine.spaces, 3)
    np.testing.assert_allclose(om.stationary(machine, uniform), [10 / 11, 1 / 11], atol=1e-5)
    with pytest.raises(ValueError, match="pass the policy"):
        om.stationary(machine)
    with pytest.raises(ValueError, match="stops at its horizon"):
        om.stationary(machine, om.plan(machine, horizon=4).policy)
