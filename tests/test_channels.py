"""Models whose observation is several columns, independent given the state."""

import itertools

import equinox as eqx
import jax
import numpy as np
import pytest

import omle_jax as om
from omle_jax.inference.residuals import too_few_states
from omle_jax.model.core import joint
from omle_jax.model.family import rows_of, with_rows
from omle_jax.model.pomdp import with_task
from omle_jax.model.spaces import Spaces

LABELS = {"mood": ["bad", "good"], "diet": ["low", "usual", "high"]}


def clinic(seed=0, given="state", states=2, **more):
    rng = np.random.default_rng(seed)
    front = {"state": (states,), "action": (2, states), "move": (2, states, states)}[given]
    return om.POMDP(
        rng.dirichlet(np.ones(states)),
        rng.dirichlet(np.ones(states), (2, states)),
        {name: rng.dirichlet(np.ones(len(own)), front) for name, own in LABELS.items()},
        emission_given=given,
        observation_labels=LABELS,
        action_labels=["wait", "visit"],
        **more,
    )


def test_the_joint_model_multiplies_the_channels():
    model = clinic(given="action")
    together = joint(model)
    assert together.spaces.observations == tuple(itertools.product(*LABELS.values()))
    column = together.spaces.observations.index(("good", "low"))
    assert model.spaces.observation_index({"diet": "low", "mood": "good"}) == column
    right = model.emission["mood"][..., 1] * model.emission["diet"][..., 0]
    np.testing.assert_allclose(together.emission[..., column], right, rtol=1e-6)


def test_rewards_by_channel_add_up_and_actions_are_charged():
    same = np.full((2, 1, 1), 1.0)
    emission = {"mood": [[[0.5, 0.5]], [[0.1, 0.9]]], "diet": [[[0.2, 0.3, 0.5]]] * 2}
    model = om.POMDP(
        [1], same, emission, emission_given="action", observation_labels=LABELS,
        action_labels=["wait", "visit"],
    )  # fmt: skip
    reward = {"mood": {"good": 1.0}, "diet": {"high": -1.0}}
    for price, each in ((0.25, 0.9 - 0.5 - 0.25), (0.5, 0.0)):
        tasked = with_task(model, 3, None, reward, {"visit": price})
        assert om.plan(tasked).value == pytest.approx(3 * each, abs=1e-6)
    with pytest.raises(ValueError, match=r"channels \['mood', 'diet'\]"):
        with_task(model, 3, None, {"good": 1.0})
    with pytest.raises(ValueError, match="cost names 'call'"):
        with_task(model, 3, None, reward, {"call": 1.0})


def test_many_channels_are_refused_only_where_they_are_taken_jointly():
    model = om.POMDP([1], [[[1]]], {f"c{n}": [[0.2] * 5] for n in range(40)})
    assert "channels ['c0'" in repr(model)
    assert list(jax.jit(lambda m: m)(model).emission) == [f"c{n}" for n in range(40)]
    with pytest.raises(ValueError, match="limit is 10,000"):
        om.plan(model, horizon=2, reward={"c0": [0, 1, 2, 3, 4]})


def test_rows_go_out_and_back():
    model, other = clinic(0), clinic(1)
    assert list(rows_of(model)) == ["initial", "transition", "emission/mood", "emission/diet"]
    assert jax.tree.all(jax.tree.map(np.array_equal, with_rows(model, rows_of(other)), other))


def test_masks_name_a_channel():
    model = clinic()
    family = om.SoftmaxFamily(
        model,
        known={"emission": {"mood": True}},
        forbidden={"emission": {"diet": [True, False, False]}},
    )
    moved = eqx.tree_at(lambda f: f.logits, family, jax.tree.map(lambda x: 2 * x, family.logits))()
    np.testing.assert_array_equal(moved.emission["mood"], model.emission["mood"])
    squares = np.asarray(model.emission["diet"]) ** 2 * [0, 1, 1]
    np.testing.assert_allclose(moved.emission["diet"], squares / squares.sum(1)[:, None], atol=1e-6)


@pytest.mark.parametrize("given", ["state", "action", "move"])
def test_align_undoes_a_renumbering(given):
    model, order = clinic(3, given, states=4), np.array([2, 0, 3, 1])
    emission = {name: np.asarray(t)[..., order, :] for name, t in reversed(model.emission.items())}
    shuffled = om.POMDP(
        np.asarray(model.initial)[order],
        np.asarray(model.transition)[:, order][..., order],
        {name: t[:, order] if given == "move" else t for name, t in emission.items()},
        emission_given=given,
        observation_labels=LABELS,
        action_labels=model.spaces.actions,
    )
    for name, table in rows_of(om.align(shuffled, model)).items():
        np.testing.assert_array_equal(table, rows_of(model)[name])


def test_channels_are_drawn_side_by_side():
    plt = pytest.importorskip("matplotlib.pyplot")
    model = clinic()
    drawn = om.plots.emission(model).images[0].get_array()
    np.testing.assert_array_equal(drawn[:, 2:], model.emission["diet"])
    alone = om.plots.emission(model, channel="mood")
    assert [text.get_text() for text in alone.get_xticklabels()] == LABELS["mood"]
    plt.close("all")


def test_channels_are_fitted_with_blanks_left_out():
    seen = np.array([[[0, 2], [1, -1], [1, 0]], [[-1, 2], [1, 1], [-1, -1]]])
    spaces = Spaces((), range(1), channels=tuple(LABELS.items()))
    data = om.Episodes(seen, np.zeros((2, 2), int), np.array([2, 2]), np.array([-1, -1]), spaces)
    fitted = om.fit(data, states=1, prior={"emission": {"diet": [0, 0, 4]}}, key=jax.random.key(0))
    np.testing.assert_allclose(fitted.model.emission["mood"], [[1 / 4, 3 / 4]], atol=1e-5)
    np.testing.assert_allclose(fitted.model.emission["diet"], [[1 / 8, 1 / 8, 6 / 8]], atol=1e-5)
    assert fitted.bic == pytest.approx(3 * np.log(5) - 2 * fitted.log_likelihood)


def test_channels_that_agree_within_a_step_want_more_states():
    even = np.full((2, 2, 2), 0.5)
    tied = om.POMDP([0.5, 0.5], even, {"a": np.eye(2), "b": [[0.8, 0.2], [0.2, 0.8]]})
    apart = om.POMDP([0.5, 0.5], even, {"a": even[0], "b": even[0]})
    data = om.simulate(tied, episodes=200, horizon=4, key=jax.random.key(0))
    assert too_few_states(apart, data)
    assert not too_few_states(tied, data)
