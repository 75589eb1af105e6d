import numpy as np
import pytest
from oracles import FORMS, path_probabilities, random_model, random_tables

import omle_jax as om

OBSERVATIONS = [[0, 2, -1, 1], [1], [2, 0]]
ACTIONS = [[1, 0, 1], [], [1]]


def marginal(joint, *axes):
    kept = joint.sum(tuple(axis for axis in range(joint.ndim) if axis not in axes))
    return kept / kept.sum()


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("form", FORMS)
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
