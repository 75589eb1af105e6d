import itertools

import numpy as np
import pytest
from oracles import FORMS, path_probabilities, random_model, random_tables

import omle_jax as om


def shuffled(tables, orders):
    """The tables with step t's states in `orders[t]`; one order serves a stationary model."""
    form, result = tables["emission_given"], dict(tables)

    def each(table, reorder, steps=None):
        if len(orders) == 1:
            return reorder(table, orders[0], orders[0])
        pairs = steps or list(itertools.pairwise(orders))
        return np.array([reorder(t, *pair) for t, pair in zip(table, pairs, strict=True)])

    result["initial"] = tables["initial"][orders[0]]
    result["transition"] = each(tables["transition"], lambda t, a, b: t[:, a][:, :, b])
    if form == "state":
        result["emission"] = each(
            tables["emission"], lambda t, a, b: t[b], [(o, o) for o in orders]
        )
    elif form == "action":
        result["emission"] = each(tables["emission"], lambda t, a, b: t[:, b])
        result["first_emission"] = tables["first_emission"][orders[0]]
    else:
        result["emission"] = each(tables["emission"], lambda t, a, b: t[:, a][:, :, b])
    return result


def assert_same_tables(model, other, atol=0.0):
    for name in ("initial", "transition", "emission", "first_emission"):
        if getattr(other, name) is not None:
            np.testing.assert_allclose(getattr(model, name), getattr(other, name), atol=atol)


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_a_shuffle_is_undone_even_under_noise(seed, form, horizon):
    rng = np.random.default_rng(seed)
    tables, noise = (random_tables(s, 6, form=form, horizon=horizon) for s in (seed, seed + 9))
    orders = [rng.permutation(6) for _ in range(1 + (horizon or 0))]
    reference = om.POMDP(**tables)
    assert_same_tables(om.align(om.POMDP(**shuffled(tables, orders)), reference), reference)
    noisy = {k: t if isinstance(t, str) else 0.9 * t + 0.1 * noise[k] for k, t in tables.items()}
    aligned = om.align(om.POMDP(**shuffled(noisy, orders)), reference)
    assert_same_tables(aligned, om.POMDP(**noisy))


def test_states_that_emit_alike_are_told_apart_by_their_moves():
    tables = {
        "initial": np.full(8, 1 / 8),
        "transition": np.roll(np.eye(8), 1, axis=1)[None],
        "emission": np.eye(2)[[1, 0, 0, 0, 0, 0, 0, 0]],
        "emission_given": "state",
    }
    model = om.POMDP(**shuffled(tables, [np.random.default_rng(0).permutation(8)]))
    assert_same_tables(om.align(model, om.POMDP(**tables)), om.POMDP(**tables))


@pytest.mark.parametrize("horizon", [None, 2])
@pytest.mark.parametrize("form", FORMS)
def test_likelihood_and_value_do_not_change(form, horizon):
    paid = np.random.default_rng(0).normal(size=(2, 3))
    model = random_model(0, form=form, horizon=horizon, hidden_reward=paid)
    policy = om.Policy.from_actions(model.spaces, [1, 0])
    episode = ([-1 if form == "move" else 0, 2, 1], [1, 0])
    moved = False
    for seed, reference_form in enumerate(FORMS, 1):
        aligned = om.align(model, random_model(seed, form=reference_form, horizon=horizon))
        moved |= not np.array_equal(aligned.transition, model.transition)
        assert path_probabilities(aligned, *episode).sum() == pytest.approx(
            path_probabilities(model, *episode).sum()
        )
        values = om.evaluate(aligned, policy), om.evaluate(model, policy)
        np.testing.assert_allclose(*values, atol=1e-5)
    assert moved


def test_labels_and_terminal_states_move_and_spaces_match_by_value():
    tables = random_tables(0) | {"initial": np.array([0.3, 0.7, 0.0])}
    reference = om.POMDP(**tables, action_labels=["l", "r"], observation_labels=list("xyz"))
    mixed = shuffled(tables, [[2, 0, 1]])
    model = om.POMDP(
        mixed["initial"],
        mixed["transition"][::-1],
        mixed["emission"][:, ::-1],
        state_labels=["end", "a", "b"],
        terminal=["end"],
        action_labels=["r", "l"],
        observation_labels=list("zyx"),
    )
    aligned = om.align(model, reference)
    assert aligned.state_labels == ("a", "b", "end") and aligned.terminal == (2,)
    np.testing.assert_array_equal(aligned.emission, np.asarray(reference.emission)[:, ::-1])


def test_models_that_cannot_be_compared_are_refused():
    with pytest.raises(ValueError, match="3 states and the reference has 4"):
        om.align(random_model(0), random_model(0, states=4))
    with pytest.raises(ValueError, match="horizon is 2 and the reference's is 3"):
        om.align(random_model(0, horizon=2), random_model(0, horizon=3))
    with pytest.raises(ValueError, match="the model has the action 'l'"):
        om.align(random_model(0, action_labels=["l", "r"]), random_model(0, action_labels=[5, 6]))
