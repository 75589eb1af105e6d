import dataclasses
import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_checks import PLAIN, assert_counts, assert_shape, stacked, totals_and_gradient
from log_space import in_log_space, random_case
from oracles import FORMS, path_probabilities, random_model, random_tables

import omle_jax as om
from omle_jax.base.arrays import replaced, take
from omle_jax.inference.batch import episode_batch


def total(model, data):
    return om.log_likelihood(model, data).sum()


gradient = jax.jit(jax.grad(total))


def ragged(seed, model, lengths=(1, 3, 5, 4)):
    rng = np.random.default_rng(seed)
    observations = [rng.integers(-1, 3, n) for n in lengths]
    for row in observations:
        row[0] = row[0] if model.first_seen else -1
    return observations, [rng.integers(2, size=n - 1) for n in lengths]


def enumerated(model, observations, actions):
    pairs = zip(observations, actions, strict=True)
    return np.log([path_probabilities(model, *pair).sum() for pair in pairs])


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.parametrize("form", FORMS)
def test_value_and_gradient_match_enumeration(form, horizon, tolerance):
    model = random_model(0, form=form, horizon=horizon)
    sequences = ragged(1, model)
    data = om.Episodes.from_sequences(*sequences)
    np.testing.assert_allclose(
        om.log_likelihood(model, data),
        enumerated(model, *sequences),
        rtol=tolerance,
        atol=tolerance,
    )
    slopes, rng = gradient(model, data), np.random.default_rng(2)
    for name in ("initial", "transition", "emission"):
        table = np.asarray(getattr(model, name), float)
        nudge = 1e-5 * table * rng.normal(size=table.shape)
        up, down = (
            enumerated(replaced(model, **{name: table + sign * nudge}), *sequences).sum()
            for sign in (1, -1)
        )
        slope = (np.asarray(getattr(slopes, name)) * nudge).sum()
        assert slope == pytest.approx(
            (up - down) / 2, rel=max(tolerance, 1e-7), abs=1e-5 * tolerance
        )


def test_padding_is_ignored_whatever_it_holds():
    model = random_model(3)
    observations, actions = ragged(4, model)
    padded = [np.pad(row, (0, 5 - len(row)), constant_values=99) for row in observations]
    taken = [np.pad(row, (0, 4 - len(row)), constant_values=-7) for row in actions]
    data = om.Episodes.from_sequences(np.array(padded), np.array(taken), lengths=[1, 3, 5, 4])
    alone = [
        om.Episodes.from_sequences([o], [a]) for o, a in zip(observations, actions, strict=True)
    ]
    summed = jax.tree.map(lambda *parts: sum(parts), *(gradient(model, one) for one in alone))
    chex.assert_trees_all_close(gradient(model, data), summed, rtol=1e-4)


def test_hessian_matches_differences_of_the_gradient():
    with jax.enable_x64():
        model = random_model(5)
        data = om.Episodes.from_sequences(*ragged(6, model))

        def score(logits):
            return total(replaced(model, transition=jax.nn.softmax(logits)), data)

        logits, nudge = jnp.log(model.transition), np.random.default_rng(0).normal(size=(2, 3, 3))
        slope = jax.jit(jax.grad(score))
        expected = (slope(logits + 1e-5 * nudge) - slope(logits - 1e-5 * nudge)) / 2e-5
        hessian = jax.jit(jax.hessian(score))(logits)
        np.testing.assert_allclose(np.tensordot(hessian, nudge, 3), expected, atol=1e-7)


def test_models_of_one_shape_share_a_trace_and_can_be_mapped():
    models = [random_model(seed, discount=1 / (seed + 1)) for seed in range(3)]
    data = om.Episodes.from_sequences(*ragged(0, models[0]))
    scored = jax.jit(chex.assert_max_traces(lambda m, d: om.log_likelihood(m, d), n=1))
    stack = jax.tree.map(lambda *leaves: jnp.array(leaves), *models)
    mapped = jax.vmap(om.log_likelihood, (0, None))(stack, data)
    np.testing.assert_allclose(mapped, [scored(model, data) for model in models], rtol=1e-5)


def test_large_batches_match_a_plain_scan():
    states, actions = 20, 5
    model, rng = random_model(7, states, actions), np.random.default_rng(8)
    observations, taken = rng.integers(3, size=(1501, 9)), rng.integers(actions, size=(1501, 8))
    weights = rng.normal(size=1501)

    def plain(model, observations, taken):
        def step(mass, pair):
            return (mass @ model.transition[pair[0]]) * model.emission[:, pair[1]], None

        start = model.initial * model.emission[:, observations[0]]
        return jnp.log(jax.lax.scan(step, start, (taken, observations[1:]))[0].sum())

    data = om.Episodes.from_sequences(observations, taken)
    ours = jax.value_and_grad(lambda m: om.log_likelihood(m, data) @ weights)
    theirs = jax.value_and_grad(
        lambda m: jax.vmap(plain, (None, 0, 0))(m, observations, taken) @ weights
    )
    chex.assert_trees_all_close(jax.jit(ours)(model), jax.jit(theirs)(model), rtol=2e-3, atol=2e-2)


def test_agrees_with_hmmlearn():
    from hmmlearn.hmm import CategoricalHMM

    with jax.enable_x64():
        tables = random_tables(9, 4, 1, 5)
        observations = np.random.default_rng(0).integers(5, size=(7, 30))
        peer = CategoricalHMM(4, n_features=5)
        peer.startprob_, peer.emissionprob_ = tables["initial"], tables["emission"]
        peer.transmat_ = tables["transition"][0]
        ours = total(om.POMDP(**tables), om.Episodes.from_sequences(observations))
        assert ours == pytest.approx(peer.score(observations.reshape(-1, 1), [30] * 7), rel=1e-10)


def test_exact_zeros_give_finite_gradients_and_no_counts():
    model = om.POMDP([1, 0], [np.eye(2)], [[0.1, 0.9], [0.9, 0.1]])
    slopes = gradient(model, om.Episodes.from_sequences([[0] * 300]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
    np.testing.assert_allclose(slopes.emission * model.emission, [[300, 0], [0, 0]], rtol=1e-4)


@pytest.mark.parametrize("places", [(10, 500, 900), (10, 11, 12)])
def test_tiny_emissions_match_log_space(places):
    model = om.POMDP([1, 0], [np.eye(2)], [[0.5, 0.5, 1e-30], [0.3, 0.3, 0.4]])
    observations = np.random.default_rng(0).integers(2, size=1000)
    observations[list(places)] = 2
    data = om.Episodes.from_sequences([observations] * 8)
    scores = om.log_likelihood(model, data)
    np.testing.assert_allclose(scores, in_log_space(model, data[:1]).scores * 8, rtol=1e-5)


def test_an_impossible_episode_scores_minus_infinity_alone():
    model = om.POMDP([0.5, 0.5], [np.full((2, 2), 0.5)], [[0.2, 0.8, 0], [0.6, 0.4, 0]])
    data = om.Episodes.from_sequences([[0, 1, 0], [0, 2, 1]])
    np.testing.assert_allclose(om.log_likelihood(model, data), [np.log(0.096), -np.inf], rtol=1e-5)
    chex.assert_trees_all_close(gradient(model, data), gradient(model, data[:1]), rtol=1e-5)


def test_rewards_and_endings_are_scored_where_they_are_symbols():
    emission = np.arange(1, 9).reshape(1, 8) / 36  # [observation, reward, ended]
    model = om.POMDP([1], [[[1]]], emission, reward_values=[0, 5], ends=True)
    data = om.Episodes.from_sequences(
        [[0, 1, 0], [1, -1], [1, 1]],
        rewards=[[5, 0], [5], [np.nan]],
        terminated=[True, False, False],
    )
    expected = [10 * 7 * 2 / 36**3, 26 * (3 + 7) / 36**2, 26 * (5 + 7) / 36**2]
    np.testing.assert_allclose(np.exp(om.log_likelihood(model, data)), expected, rtol=1e-5)


def test_channels_with_blanks_match_enumeration(tolerance):
    rng = np.random.default_rng(0)
    initial, moves = rng.dirichlet(np.ones(2)), rng.dirichlet(np.ones(2), (1, 2))
    sizes = {"mood": 2, "diet": 3, "reward": 2, "ended": 2}
    tables = {name: rng.dirichlet(np.ones(size), 2) for name, size in sizes.items()}
    model = om.POMDP(initial, moves, tables, reward_values=[0, 5], ends=True)
    steps = [{"mood": 1}, {"diet": 2, "reward": 1, "ended": 0}, {"mood": 0, "diet": 1, "ended": 1}]
    right = 0
    for path in itertools.product(range(2), repeat=3):
        emitted = [
            tables[c][s, o] for s, step in zip(path, steps, strict=True) for c, o in step.items()
        ]
        right += initial[path[0]] * moves[0, path[:-1], path[1:]].prod() * np.prod(emitted)
    # The episodes hold the channels in the other order.
    spaces = dataclasses.replace(model.spaces, channels=model.spaces.channels[::-1])
    seen, taken = np.array([[[-1, 1], [2, -1], [1, 0]]]), np.zeros((1, 2), int)
    data = om.Episodes(seen, taken, np.array([2]), np.array([1]), spaces, np.array([[5, np.nan]]))
    assert total(model, data) == pytest.approx(np.log(right), rel=tolerance)
    with pytest.raises(ValueError, match="channels differ"):
        total(model, om.Episodes.from_sequences([[0]]))


def test_episodes_without_an_action_are_scored():
    model, data = random_model(0), om.Episodes.from_sequences([[0], [2]])
    right = (model.initial @ model.emission)[::2]
    np.testing.assert_allclose(np.exp(om.log_likelihood(model, data)), right, rtol=1e-5)
    assert om.viterbi(model, data).shape == (2, 1)


def test_labels_are_matched_by_value():
    tables = random_tables(0)
    model = om.POMDP(**tables, observation_labels=list("xyz"), action_labels=["l", "r"])
    data = om.Episodes.from_sequences(
        [[0, 1]], [[0]], observation_labels=["z", "x"], action_labels=["r"]
    )
    assert total(model, data) == pytest.approx(enumerated(model, [[2, 0]], [[1]])[0], rel=1e-5)


def test_a_symbol_out_of_range_names_episode_and_step():
    data = om.Episodes.from_sequences([[0, 1], [0, 1, 7]], [[0], [0, 1]])
    with pytest.raises(ValueError, match="episode 1, step 2: observation 7"):
        om.log_likelihood(random_model(0), data)
    with pytest.raises(ValueError, match="not among the model's"):
        jax.jit(om.log_likelihood)(random_model(0), data)
    with pytest.raises(ValueError, match="no episodes"):
        om.log_likelihood(random_model(0), data[:0])


def test_a_model_that_found_its_symbols_reads_new_ones_as_its_policy_does():
    closed = om.POMDP(
        [1], [[[1]]], [[0.1, 0.2, 0.3, 0.4]], reward_values=[0, 1], observation_labels=["a", "b"]
    )
    spaces = dataclasses.replace(closed.spaces, open_observations=True, open_rewards=True)
    data = om.Episodes.from_sequences(
        [[0, 1, 2]], rewards=[[0.9, 0.2]], observation_labels=list("bac"), ids=["x"]
    )
    found = om.log_likelihood(replaced(closed, spaces=spaces), data)
    np.testing.assert_allclose(np.exp(found), 0.7 * 0.2 * (0.1 + 0.3), rtol=1e-5)
    with pytest.raises(ValueError, match="episode 'x', step 2: observation 'c'"):
        om.log_likelihood(closed, data)


def test_a_softmax_family_is_trained_by_its_logits():
    family = om.SoftmaxFamily(random_model(0), known={"emission": True})
    data = om.Episodes.from_sequences(*ragged(0, family()))
    slopes = eqx.filter_jit(eqx.filter_grad(lambda family: total(family(), data)))(family)
    counts = gradient(family(), data).transition * family().transition
    expected = counts - family().transition * counts.sum(-1, keepdims=True)
    np.testing.assert_allclose(slopes.logits["transition"], expected, atol=1e-5)
    assert not slopes.logits["emission"].any()
    assert not slopes.template.emission.any()


def test_a_ragged_log_is_padded_in_groups():
    (model,), long = random_case(0, 3, 2, **PLAIN, episodes=1, length=600)
    short = random_case(0, 3, 2, **PLAIN, episodes=9, length=4)[1]
    few, order = short + long, np.r_[np.tile(np.arange(9), 30), 9, np.tile(np.arange(9), 30)]
    right = in_log_space(model, few, np.bincount(order))
    np.testing.assert_allclose(
        om.log_likelihood(model, few[order]), np.take(right.scores, order), 1e-5
    )
    batch = episode_batch(model, few[order])
    assert [part.coded.actions.shape[1] for part in (batch, *batch.longer)] == [4, 600]
    assert batch.observations == (few[order].steps + 1).sum()
    assert_counts(model, take(totals_and_gradient(stacked([model]), batch)[1], 0), right.counts)
    wrong = om.Episodes.from_sequences([[0]] * 500 + [[0] * 600 + [7]])
    with pytest.raises(ValueError, match="episode 500, step 600: observation 7"):
        om.log_likelihood(model, wrong)


def test_channels_by_move():
    shape = {"states": 2, "actions": 2, "form": "move", "by_step": False, "parts": "channels"}
    assert_shape(shape | {"episodes": 9}, 1, 1e-4)
