import itertools
import math
import types

import jax
import numpy as np
import pytest
from oracles import FORMS, random_model
from planning_oracles import KINDS, informed_bound, optimal_value, varied_model

import omle_jax as om
from omle_jax.planning import finite, lower_bound, numerics, problem, solver

TIGER = {
    "initial": [0.5, 0.5],
    "transition": [np.eye(2), np.full((2, 2), 0.5), np.full((2, 2), 0.5)],
    "emission": [[[0.85, 0.15], [0.15, 0.85]], np.full((2, 2), 0.5), np.full((2, 2), 0.5)],
    "emission_given": "action",
    "hidden_reward": [[-1, -1], [-100, 10], [10, -100]],
    "action_labels": ["listen", "open-left", "open-right"],
    "observation_labels": ["left", "right"],
}


@pytest.fixture
def float64():
    """Rows then sum to 1 closely enough to compare values to nine digits."""
    with jax.enable_x64(True):
        yield


def hard_model(seed=0, horizon=6):
    """Rewards that depend on a state which the observations reveal only slowly."""
    paid = np.random.default_rng(seed).normal(size=(2, 4))
    model = random_model(seed, 4, 2, 2, "action")
    sticky = 0.3 * np.asarray(model.transition) + 0.7 * np.eye(4)
    return om.POMDP(
        model.initial, sticky, model.emission, None, horizon, emission_given="action",
        hidden_reward=paid - paid.mean(1, keepdims=True),
    )  # fmt: skip


@pytest.mark.parametrize(("form", "kind"), list(itertools.product(FORMS, KINDS)))
def test_plans_equal_exhaustive_search(form, kind, float64):
    for seed, (stepwise, first, sparse) in enumerate(itertools.product([False, True], repeat=3)):
        model = varied_model(seed, form, kind, stepwise, 4, first, sparse)
        planned = om.plan(model, tolerance=1e-8, seconds=None)
        assert planned.converged
        assert planned.value == pytest.approx(optimal_value(model), abs=1e-7)
        assert 0 <= planned.upper_bound - planned.value < 1e-7


@pytest.mark.parametrize(("form", "kind"), list(zip(itertools.cycle(FORMS), KINDS)))
def test_the_value_is_the_policys_even_on_a_small_budget(form, kind):
    model = varied_model(1, form, kind, stepwise=True, horizon=7, sparse=kind == "hidden")
    planned = om.plan(model, beliefs=3, seconds=None)
    assert planned.value == pytest.approx(float(om.evaluate(model, planned.policy)), abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_the_optimum_lies_between_the_bounds_on_any_budget(seed, float64):
    model = hard_model(seed)
    optimum, informed = optimal_value(model), informed_bound(model)
    for budget in [{"seconds": 0}, *({"beliefs": n, "seconds": None} for n in (1, 3, 8, 20))]:
        planned = om.plan(model, **budget)
        assert planned.value - 1e-9 <= optimum <= planned.upper_bound + 1e-9
        assert planned.upper_bound <= informed + 1e-9


def test_the_bound_holds_with_nearly_impossible_states(float64):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        model = om.POMDP(
            rng.dirichlet(np.full(3, 0.3)), rng.dirichlet(np.full(3, 0.04), (2, 3)),
            rng.dirichlet(np.full(2, 0.1), (2, 3)), horizon=6, emission_given="action",
            hidden_reward=1e4 * rng.normal(size=(2, 3)),
        )  # fmt: skip
        planned = om.plan(model, beliefs=6, tolerance=0, seconds=None)
        assert planned.value - 1e-8 <= optimal_value(model) <= planned.upper_bound + 1e-8


def test_sparse_tables_small_blocks_and_single_precision_choices_change_nothing(monkeypatch):
    monkeypatch.setattr(problem, "is_sparse", lambda _: True)
    monkeypatch.setattr(problem, "SPARSE_FROM", 0)
    monkeypatch.setattr(numerics, "BLOCK", 2)
    monkeypatch.setattr(lower_bound, "SINGLE_PRECISION_FROM", 0)
    model = hard_model()
    assert om.plan(model, seconds=None).value == pytest.approx(optimal_value(model), abs=1e-5)


@pytest.mark.parametrize(
    ("horizon", "discount", "value"), [(1, 1, -1), (3, 1, 2.72), (10, 1, 9.438168), (5, 0, -1)]
)
def test_tiger(horizon, discount, value):
    planned = om.plan(om.POMDP(**TIGER), horizon=horizon, discount=discount)
    assert (planned.value, planned.upper_bound) == pytest.approx((value, value), abs=2e-4)
    assert type(planned.value) is type(planned.upper_bound) is float
    assert planned.policy.horizon == horizon


def test_the_policy_acts_on_labels_and_on_missing_observations():
    policy = om.plan(om.POMDP(**TIGER), horizon=3).policy

    def play(*observations):
        node = policy.start()
        for observation in observations:
            action, node = policy.act(node, observation)
        return action

    assert play(None, "left", "left") == "open-right"
    assert play(None, "right", "right") == "open-left"
    assert play(None, "left", "right") == play(None, "left", None) == "listen"


def test_an_observation_that_the_belief_rules_out_is_believed():
    model = om.POMDP(
        [1, 0], [np.eye(2)] * 2, [np.eye(2)] * 2, horizon=2, emission_given="action",
        hidden_reward=np.eye(2),
    )  # fmt: skip
    policy = om.plan(model).policy
    _, node = policy.act(policy.start(), None)
    assert [policy.act(node, seen)[0] for seen in (0, 1, None)] == [0, 1, 0]


def test_the_widest_layer_has_no_unreachable_node():
    policy = om.plan(hard_model(horizon=8), beliefs=32, seconds=None).policy
    reached = [np.unique(policy.opening)]
    for table in policy.successor:
        reached.append(np.unique(table[reached[-1]]))
    assert max(map(len, reached)) == policy.nodes > 2
    assert (policy.action_probs.sum(-1) == 1).all()


def test_one_state_one_action_one_observation():
    planned = om.plan(om.POMDP([1], [[[1]]], [[1]]), horizon=4, reward=[2], discount=0.5)
    assert planned.value == planned.upper_bound == 2 + 2 * (1 + 0.5 + 0.25 + 0.125)


def test_a_size_budget_alone_is_repeatable_and_says_what_to_raise():
    first, second = (om.plan(hard_model(horizon=12), beliefs=8, seconds=None) for _ in range(2))
    assert (first.value, first.upper_bound) == (second.value, second.upper_bound)
    np.testing.assert_array_equal(first.policy.successor, second.policy.successor)
    assert not first.converged and "Raise beliefs" in first.status
    assert first.status in repr(first)


def test_a_deadline_at_any_moment_leaves_a_true_certificate(monkeypatch, float64):
    model = hard_model()
    optimum = optimal_value(model)
    for ticks in range(0, 300, 12):
        clock = types.SimpleNamespace(monotonic=itertools.count().__next__)
        monkeypatch.setattr(solver, "GRACE", math.inf)
        monkeypatch.setattr(numerics, "time", clock)
        monkeypatch.setattr(solver, "time", clock)
        planned = om.plan(model, tolerance=1e-9, beliefs=8, seconds=ticks)
        assert planned.value - 1e-9 <= optimum <= planned.upper_bound + 1e-9
        if ticks in (48, 144):
            assert planned.value == pytest.approx(float(om.evaluate(model, planned.policy)))
    monkeypatch.undo()
    assert "Raise seconds" in om.plan(model, seconds=0).status


@pytest.mark.parametrize("horizon", [600, math.inf])
def test_a_budget_that_cannot_hold_the_first_bounds_is_refused(horizon, monkeypatch):
    """By a clock that moves a hundredth of a second whenever it is read."""
    clock = types.SimpleNamespace(monotonic=itertools.count(step=0.01).__next__)
    clock.thread_time = clock.monotonic
    for module in finite, numerics, solver:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(solver, "GRACE", 0)
    seconds, began = 3 if horizon < math.inf else 0, clock.monotonic()
    with pytest.raises(ValueError, match="with 2 states needs more time than seconds= allows"):
        om.plan(om.POMDP(**TIGER), horizon=horizon, discount=0.9, seconds=seconds)
    assert clock.monotonic() - began < 1
    planned = om.plan(om.POMDP(**TIGER), horizon=horizon, discount=0.9)
    assert planned.value > 0, "left out, the budget allows one sweep, which beats listening"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no horizon"),
        ({"horizon": 10**9}, "the limit is 100,000"),
        ({"horizon": 0}, "horizon must be"),
        ({"horizon": 3, "seconds": -1}, "seconds must be"),
        ({"horizon": 3, "seconds": "soon"}, "seconds must be"),
        ({"horizon": 3, "tolerance": float("nan")}, "tolerance must be"),
        ({"horizon": 3, "beliefs": 0}, "beliefs must be"),
        ({"horizon": 1000, "beliefs": 10**12}, "beliefs a step needs about"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        om.plan(om.POMDP(**TIGER), **options)


@pytest.mark.parametrize("horizon", [12, math.inf])
@pytest.mark.parametrize(
    ("scale", "offset"), [(2.0**-30, 0), (2.0**20, 0), (1, 4096), (0.125, -64)]
)
def test_no_plan_depends_on_the_rewards_unit(horizon, scale, offset):
    def planned(scale, offset):
        paid = scale * np.array(TIGER["hidden_reward"]) + offset
        model = om.POMDP(**TIGER | {"hidden_reward": paid})
        found = om.plan(model, horizon=horizon, discount=0.9, tolerance=0.01, seconds=None)
        shift = offset * (1 - 0.9**horizon) / 0.1
        bounds = (np.array([found.value, found.upper_bound]) - shift) / scale
        return *bounds, found.converged, found.policy.nodes

    assert planned(scale, offset) == pytest.approx(planned(1, 0), abs=1e-6)


def test_costs_and_rewards_by_channel_are_paid():
    emission = {"mood": [[[0.8, 0.2]], [[0.3, 0.7]]], "pulse": [[[0.5, 0.5]]] * 2}
    labels = {"mood": ["bad", "good"], "pulse": ["low", "high"]}
    model = om.POMDP(
        [1], [[[1]]] * 2, emission, emission_given="action", observation_labels=labels,
        action_labels=["wait", "visit"],
    )  # fmt: skip
    for cost, best in (0.25, 0.45), (0.75, 0.2):
        task = {"reward": {"mood": {"good": 1.0}}, "cost": {"visit": cost}, "discount": 0.5}
        planned = om.plan(model, **task)
        assert planned.value == pytest.approx(2 * best)
        assert om.evaluate(model, planned.policy, **task) == pytest.approx(2 * best)


def test_a_model_without_rewards_or_under_jit_is_refused():
    with pytest.raises(ValueError, match="no rewards"):
        om.plan(random_model(0), horizon=2)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda model: om.plan(model).value)(om.POMDP(**TIGER, horizon=2))
