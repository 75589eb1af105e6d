"""Both kernels against a log-space oracle, on models that a rescaled belief gets wrong too."""

import jax
import numpy as np
import pytest
from kernel_checks import (
    PLAIN,
    TURNING,
    assert_copies,
    assert_counts,
    assert_evidence,
    assert_shape,
    left_to_right,
    random_evidence,
    stacked,
    totals_and_gradient,
    weighted_gradient,
)
from log_space import in_log_space, random_case

import omle_jax as om
from omle_jax.base.arrays import replaced, take
from omle_jax.base.compilation import _known_options, quick_jit
from omle_jax.inference import native
from omle_jax.inference.batch import Batch
from omle_jax.inference.encoding import Coded, encode
from omle_jax.inference.xla import blocks

scored = quick_jit(om.log_likelihood)
needs_native = pytest.mark.skipif(not native.available(), reason="the native kernel is absent")


def test_forward_mode_agrees_with_reverse_mode():
    model = left_to_right()
    scores = jax.jit(lambda t: om.log_likelihood(replaced(model, transition=t), TURNING))
    direction = model.transition * np.array([[1, -3], [0, 2]], np.float32)[None]
    expected = [
        (in_log_space(model, TURNING, weights).counts["transition"] * [[1, -3], [0, 2]]).sum()
        for weights in np.eye(2)
    ]
    slopes = quick_jit(jax.jvp)(scores, (model.transition,), (direction,))[1]
    np.testing.assert_allclose(slopes, expected, 1e-3)


@pytest.fixture(scope="module", params=[pytest.param("native", marks=needs_native), "xla"])
def kernel(request):
    if request.param == "native" or not native.available():
        yield request.param
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMLE_KERNEL", "xla")
        jax.clear_caches()
        yield "xla"
    jax.clear_caches()


@pytest.mark.parametrize(
    ("states", "actions", "form", "by_step", "parts", "models", "wide"),
    [
        (3, 2, "move", True, "symbol", 2, False),
        (17, 2, "action", True, "observation", 1, True),
    ],
)
def test_each_form_of_step(kernel, states, actions, form, by_step, parts, models, wide):
    shape = {"states": states, "actions": actions, "form": form, "by_step": by_step, "parts": parts}
    with jax.enable_x64(wide):
        assert_shape(shape | {"episodes": 40}, models, 1e-9 if wide else 1e-4)


def test_evidence_is_one_more_channel(kernel):
    for seed in range(6):
        stack, data = random_case(seed // 2, 17, 2, "state", False, "channels", 40)
        assert_evidence(stack, data, random_evidence(seed, stack, data), 2e-4, apart=False)


def test_an_outlier_that_only_an_unreachable_state_explains_is_scored(kernel):
    moves = [[[0.7, 0.3, 0], [0.4, 0.6, 0], [0, 0, 1]]]
    model = om.POMDP([0.2, 0.8, 0], moves, [[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]])
    data = om.Episodes.from_sequences([[0, 1, 1, 0]] * 3)
    evidence = np.zeros((1, 3, 3, 4))
    evidence[0, :2, 0, 1], evidence[0, :2, 1, 2:] = -1e9, [[-3e8], [-2e8]]
    assert_evidence([model], data, evidence)


def test_many_episodes_go_several_steps_at_a_time(kernel):
    for seed in range(3):
        assert_copies(*random_case(seed, 3, 2, **PLAIN, episodes=9, length=11), 4000)


def test_a_state_that_fell_far_behind_still_counts(kernel):
    model = left_to_right()
    for weights in np.array([[1.0, 1.0], [0.5, -2.0]]):
        right = in_log_space(model, TURNING, weights)
        total, slopes = weighted_gradient(model, TURNING, weights)
        assert total == pytest.approx(right.scores @ weights, 1e-5)
        assert_counts(model, slopes, right.counts, 3e-4)
    np.testing.assert_allclose(scored(model, TURNING), right.scores, 1e-6)


def test_tiny_steps_are_not_impossible(kernel):
    seen = np.repeat([0, 1], [1199, 1])
    data = om.Episodes.from_sequences([seen, seen])
    for move, emitted in [(1e-20, 1e-20), (1e-3, 1e-40)]:
        model = om.POMDP([1, 0], [[[1 - move, move], [0, 1]]], [[1, 0], [1, emitted]])
        right = in_log_space(model, data)
        np.testing.assert_allclose(scored(model, data), right.scores, 1e-5)
        if emitted > 1e-38:  # or else its derivative is beyond float32
            assert_counts(model, weighted_gradient(model, data, np.ones(2))[1], right.counts, 1e-3)


def test_no_index_or_length_leaves_the_tables(kernel):
    """Out of range, a code is not observed, an action is the last, and a length is cut."""
    stack, data = random_case(0, 3, 2, "move", True, "symbol", 40, models=2)
    clean, rng = encode(data, stack[0]), np.random.default_rng(0)
    wild = jax.tree.map(
        lambda leaf: np.where(
            rng.random(leaf.shape) < 0.3, rng.choice([-128, -1, 127], leaf.shape), leaf
        ).astype(leaf.dtype),
        clean,
    )
    first, symbols, actions = (
        np.where(leaf < 0, last, np.minimum(leaf, last)).astype(leaf.dtype)
        for leaf, last in ((wild.first, 3), (wild.symbols, 35), (wild.actions, 1))
    )
    tame = Coded(first, symbols, actions, np.clip(wild.steps, 0, 6))
    got, right = (totals_and_gradient(stacked(stack), Batch(c, np.ones(40))) for c in (wild, tame))
    assert np.isfinite(right[0]).all()
    jax.tree.map(
        np.testing.assert_array_equal, jax.tree.leaves(got)[:4], jax.tree.leaves(right)[:4]
    )


@pytest.fixture(scope="module")
def accelerator():
    """The program that an accelerator gets, run on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMLE_KERNEL", "xla")
        patch.setattr(blocks, "CPU", blocks.ACCELERATOR)
        jax.clear_caches()
        yield
    jax.clear_caches()


def test_long_episodes_advance_in_chunks(accelerator):
    for seed in range(3):
        stack, data = random_case(seed, 2, 2, **PLAIN, episodes=2, length=700)
        assert_evidence(stack, data, random_evidence(seed, stack, data), 3e-4, apart=False)
    # The first state falls 1e-190 behind, and then explains everything.
    model = om.POMDP([1, 0], [left_to_right().transition[0]] * 2, [[0.9, 0.1, 0], [0.1, 0.9, 0]])
    data = om.Episodes.from_sequences([np.repeat([1, 0], [200, 501])] * 2, [np.arange(700) % 2] * 2)
    assert_evidence([model], data, np.zeros((1, 2, 2, 701)), 3e-4, apart=False)
    program = jax.jit(totals_and_gradient).lower(
        stacked([model]), Batch(encode(data, model), np.ones(2))
    )
    assert "tensor<117x" in program.as_text(), "701 steps are 6 chunks of 117"


def test_mapped_runs_share_one_bound_on_memory(accelerator, monkeypatch):
    """The bound is so low here that blocks are small, and the exact pass takes them in parts."""
    monkeypatch.setattr(blocks, "_MOST", 64 * 3 * 16**2)
    cases = [random_case(seed, 16, 2, "action", False, "channels", 61) for seed in range(3)]
    weights = np.arange(61) < np.array([[61], [30], [45]])
    batches = [Batch(encode(d, m), 1.0 * w) for ((m,), d), w in zip(cases, weights, strict=True)]
    arguments = stacked([stacked(stack) for stack, _ in cases]), stacked(batches)
    program = jax.jit(jax.vmap(totals_and_gradient)).lower(*arguments)
    assert "x61x16xf32" not in program.as_text(), "no array holds every episode's belief"
    slopes = program.compile(_known_options())(*arguments)[1]
    for run, ((model,), data) in enumerate(cases):
        right = in_log_space(model, data, weights[run])
        assert_counts(model, take(slopes, (run, 0)), right.counts)
