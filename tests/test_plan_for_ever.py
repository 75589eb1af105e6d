import itertools
import math
import types

import jax
import numpy as np
import pytest
from oracles import FORMS
from planning_oracles import KINDS, controller_values, varied_model
from test_plan import TIGER, float64, hard_model  # noqa: F401

import omle_jax as om
from omle_jax.planning import belief_graph, discounted, numerics, policy_graph, problem, solver
from omle_jax.planning.belief_graph import mixtures

pytestmark = pytest.mark.usefixtures("float64")


def check_certificate(model, planned, discount):
    """The value and the vectors solve the controller's equations, and the vectors are pruned."""
    value, vectors = controller_values(model, planned.policy, discount)
    assert planned.value == pytest.approx(value, abs=1e-6)
    evaluated = om.evaluate(model, planned.policy, horizon=math.inf, discount=discount)
    assert evaluated == pytest.approx(value, abs=1e-6)
    np.testing.assert_allclose(planned.alpha_vectors, vectors, atol=1e-6)
    assert (planned.alpha_actions == planned.policy.action_probs[0].argmax(1)).all()
    covers = (vectors[:, None] >= vectors).all(-1)
    assert covers.sum() == len(vectors)


def long_plan(model, discount):
    return om.plan(model, horizon=40, discount=discount, beliefs=16, seconds=None)


def test_tiger_closes_with_a_small_controller_that_acts_for_ever():
    model = om.POMDP(**TIGER, discount=0.95)
    planned = om.plan(model)
    assert planned.converged and planned.policy.horizon == math.inf and planned.policy.nodes == 5
    assert (planned.value, planned.upper_bound) == pytest.approx((19.37137, 19.37137), abs=1e-5)
    for evaluate in om.evaluate, jax.jit(om.evaluate):
        assert evaluate(model, planned.policy) == pytest.approx(planned.value)
    action, node = planned.policy.act(planned.policy.start(), None)
    actions = []
    for _ in range(300):
        action, node = planned.policy.act(node, "left")
        actions.append(action)
    assert actions == ["listen", "open-right", "listen"] * 100


@pytest.mark.parametrize(("form", "kind"), list(itertools.product(FORMS, KINDS)))
def test_every_kind_of_model_gets_a_true_certificate(form, kind):
    for seed, (first, sparse) in enumerate([(False, True), (True, False)]):
        model = varied_model(seed, form, kind, first=first, sparse=sparse)
        planned = om.plan(model, horizon=math.inf, discount=0.6, seconds=None, tolerance=1e-4)
        assert planned.converged and planned.upper_bound - planned.value < 1e-3
        check_certificate(model, planned, 0.6)
        finite = long_plan(model, 0.6)
        assert finite.value <= planned.upper_bound + 1e-7
        assert planned.value <= finite.upper_bound + 1e-7


@pytest.mark.parametrize("seed", range(2))
def test_a_deadline_at_any_moment_leaves_a_true_certificate(seed, monkeypatch):
    model = hard_model(seed)
    best = om.plan(model, horizon=math.inf, discount=0.9, beliefs=8, seconds=None)
    for ticks in (0, 200, 500, 1500):
        clock = types.SimpleNamespace(monotonic=itertools.count().__next__)
        monkeypatch.setattr(solver, "GRACE", math.inf)
        monkeypatch.setattr(numerics, "time", clock)
        monkeypatch.setattr(solver, "time", clock)
        planned = om.plan(model, horizon=math.inf, discount=0.9, tolerance=0, seconds=ticks)
        check_certificate(model, planned, 0.9)
        assert best.value <= planned.upper_bound + 1e-9 and planned.value <= best.upper_bound + 1e-9


def test_an_interrupt_gives_the_best_so_far_but_only_to_a_person(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(discounted.DiscountedBounds, "tighten", interrupt)
    model = om.POMDP(**TIGER, discount=0.95)
    planned = om.plan(model)
    assert "interrupted" in planned.status and not planned.converged and planned.value > -20
    check_certificate(model, planned, 0.95)
    with pytest.raises(KeyboardInterrupt):
        solver.sized_plan(model)


def ring(states):
    """A walk round a ring with a few landmarks, paid for stopping at one place."""
    at = np.eye(states)
    moves = [0.8 * np.roll(at, way, 1) + 0.2 * at for way in (1, -1)]
    seen = np.eye(3)[np.arange(states) % 7 // 5 + (np.arange(states) == 9)] * 0.9 + 0.1 / 3
    paid = np.stack([0 * at[0], 0 * at[0], 2 * at[9] - 1])
    return om.POMDP(
        at[2:5].mean(0), [*moves, at[[3] * states]], [seen] * 3, None, None, 0.9,
        emission_given="action", hidden_reward=paid,
    )  # fmt: skip


def test_sparse_tables_blocks_and_unlinked_states_change_nothing(monkeypatch):
    model, options = ring(16), {"seconds": None, "tolerance": 0.03}
    dense = om.plan(model, **options)
    monkeypatch.setattr(problem, "is_sparse", lambda _: True)
    monkeypatch.setattr(problem, "SPARSE_FROM", 0)
    monkeypatch.setattr(policy_graph, "_BLOCK_UNKNOWNS", 0)
    monkeypatch.setattr(belief_graph, "LINKED_UP_TO", 0)
    sparse = om.plan(model, **options)
    assert dense.converged and sparse.converged and dense.value > 0.1
    assert dense.value <= sparse.upper_bound and sparse.value <= dense.upper_bound
    assert om.evaluate(model, sparse.policy) == pytest.approx(sparse.value, abs=1e-6)


def test_a_controller_counts_steps_where_nothing_is_seen():
    """A machine wears slowly and unseen, so the best policy renews it every so many steps."""
    wear = np.array([[0.995, 0.005], [0, 1]])
    model = om.POMDP(
        [1, 0], [wear, [[1, 0]] * 2], np.ones((2, 2, 1)), None, None, 0.999,
        emission_given="action", hidden_reward=[[1, 0], [-3, -3]],
    )  # fmt: skip
    periods = np.arange(1, 200)
    earned = np.cumsum((0.999 * 0.995) ** (periods - 1)) - 3 * 0.999**periods
    best = (earned / (1 - 0.999 ** (periods + 1))).max()
    planned = om.plan(model, seconds=None, beliefs=64)
    assert best * (1 - 1e-4) <= planned.value <= best + 1e-6 <= planned.upper_bound + 2e-6


@pytest.mark.parametrize("horizon", [10, math.inf])
def test_a_large_avoidable_penalty_does_not_loosen_the_tolerance(horizon):
    """Two copies of the actions take turns to be forbidden, so every blind policy is ruinous."""
    swap, paid = np.eye(2)[::-1], np.array(TIGER["hidden_reward"])
    model = om.POMDP(
        [0.5, 0.5, 0, 0], [np.kron(swap, table) for table in TIGER["transition"]] * 2,
        np.tile(TIGER["emission"], (2, 2, 1)), emission_given="action",
        hidden_reward=np.kron(np.eye(2), paid) - 1e6 * np.kron(swap, np.ones((3, 2))),
    )  # fmt: skip
    planned, plain = (om.plan(m, horizon=horizon, discount=0.9) for m in (model, om.POMDP(**TIGER)))
    assert (planned.value, planned.upper_bound) == pytest.approx([plain.value] * 2, abs=1e-3)


def test_mixtures_never_overfill_and_reach_the_linear_programs_optimum():
    from scipy.optimize import linprog

    rng = np.random.default_rng(0)
    beliefs, points = (rng.dirichlet(np.full(3, 0.7), count) for count in (30, 4))
    gains = rng.random(4)
    found = mixtures(beliefs, points, gains)
    assert found.shares.min() >= 0 and found.rest.min() >= 0
    whole = np.einsum("mk,mks->ms", found.shares, points[found.points]) + found.rest
    np.testing.assert_allclose(whole, beliefs, atol=1e-14)
    best = [-linprog(-gains, points.T, belief).fun for belief in beliefs]
    np.testing.assert_allclose((found.shares * gains[found.points]).sum(1), best, atol=1e-9)


@pytest.mark.parametrize("discount", [0, 0.5, 0.99999])
def test_one_state_one_action_one_observation(discount):
    planned = om.plan(om.POMDP([1], [[[1]]], [[1]]), reward=[2], discount=discount)
    assert planned.converged
    assert planned.value == planned.upper_bound == pytest.approx(2 + 2 / (1 - discount))


def test_a_reward_for_each_step_still_gives_the_horizon():
    assert om.plan(om.POMDP([1], [[[1]]], [[1]]), reward=[[1]] * 4, discount=0.5).value == 2.75


def test_a_log_is_fitted_and_planned_in_for_ever():
    model, key = om.POMDP(**TIGER), jax.random.key(0)
    fitted = om.fit(om.simulate(model, episodes=2000, horizon=4, key=key), states=2, key=key).model
    policy = om.plan(fitted, discount=0.95, beliefs=16, seconds=None).policy
    assert om.evaluate(model, policy, discount=0.95) > 15
    assert om.simulate(model, policy, episodes=2, horizon=50, key=key).actions.shape == (2, 50)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: om.plan(om.POMDP(**TIGER), horizon=math.inf), "needs a discount below 1"),
        (
            lambda: om.plan(varied_model(0, "state", "hidden", True), horizon=math.inf),
            "transition changes with the step",
        ),
        (lambda: om.plan(om.POMDP(**TIGER), horizon=-math.inf), "horizon must be"),
        (lambda: om.plan(om.POMDP(**TIGER), discount=0.9, beliefs=10**12), "needs about"),
        (
            lambda: om.evaluate(
                model := om.POMDP(**TIGER, discount=0.9),
                om.Policy.uniform(model.spaces, 3),
                horizon=math.inf,
            ),
            "the policy has 3 actions",
        ),
    ],
)
def test_what_cannot_go_on_for_ever_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
