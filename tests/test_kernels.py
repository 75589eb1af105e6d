"""Both kernels against a log-space oracle, on models that a rescaled belief gets wrong too.

`.ci/run` repeats the native tests in each instruction set and under the sanitisers, with
`OMLE_TEST_SHAPES` raised.
"""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from log_space import in_log_space, random_case, random_shape

import omle_jax as om
from omle_jax.base.arrays import replaced, take
from omle_jax.inference import native
from omle_jax.inference.batch import Batch, episode_batch, total_log_likelihood
from omle_jax.inference.encoding import Coded, encode
from omle_jax.model.family import rows_of

SHAPES = int(os.environ.get("OMLE_TEST_SHAPES", 15))
needs_native = pytest.mark.skipif(not native.available(), reason="the native kernel is absent")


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


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@jax.jit
def totals_and_gradient(stack, batch):
    totals, backward = jax.vjp(lambda stack: total_log_likelihood(stack, batch), stack)
    return totals, backward(jnp.ones_like(totals))[0]


def assert_counts(model, slopes, expected, tolerance=1e-4):
    for (name, table), slope in zip(rows_of(model).items(), rows_of(slopes).values(), strict=True):
        counts = np.asarray(table, float) * np.asarray(slope)
        np.testing.assert_allclose(counts, expected[name], tolerance, tolerance / 10, err_msg=name)


def assert_population(models, data, weights, tolerance=1e-4):
    batch = Batch(encode(data, models[0]), weights)
    totals, slopes = jax.device_get(totals_and_gradient(stacked(models), batch))
    for m, model in enumerate(models):
        right = in_log_space(model, data, weights)
        total = np.where(weights > 0, right.scores, 0) @ weights
        np.testing.assert_allclose(totals[m], total, tolerance / 10, tolerance)
        assert_counts(model, take(slopes, m), right.counts, tolerance)


def assert_shape(shape, models, tolerance):
    for seed in range(3):
        stack, data = random_case(seed, **shape, models=models)
        weights = np.random.default_rng(seed).choice([0, 1, 2.5], len(data))
        assert_population(stack, data, weights, tolerance)


@needs_native
@pytest.mark.parametrize("seed", range(SHAPES))
def test_native_on_random_shapes(seed):
    shape = random_shape(seed)
    if shape["form"] == "move" and shape["parts"] == "channels":
        shape["parts"] = "symbol"
    wide = seed % 4 == 3
    with jax.enable_x64(wide):
        models = [9, 3, 1][seed // 15 % 3] if shape["states"] <= 16 else 1
        assert_shape(shape, models, 1e-9 if wide else 1e-4)
        for case in range(3):
            (model,), data = random_case(case, **shape)
            right = in_log_space(model, data).scores
            np.testing.assert_allclose(om.log_likelihood(model, data), right, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("states", "actions", "form", "by_step", "parts", "models", "wide"),
    [
        (3, 2, "move", True, "symbol", 2, False),
        (17, 2, "action", True, "observation", 1, True),
        (3, 1, "state", False, "channels", 2, False),
        (2, 2, "move", False, "channels", 1, False),
    ],
)
def test_each_form_of_step(kernel, states, actions, form, by_step, parts, models, wide):
    shape = {"states": states, "actions": actions, "form": form, "by_step": by_step, "parts": parts}
    with jax.enable_x64(wide):
        assert_shape(shape | {"episodes": 40}, models, 1e-9 if wide else 1e-4)


def repeated(data, copies):
    return data[np.tile(np.arange(len(data)), copies)]


def assert_copies(models, data, copies):
    """Many copies of a few episodes, each with its own weight, are cheap for the oracle."""
    weights = np.random.default_rng(0).uniform(0, 2 / copies, (copies, len(data)))
    batch = Batch(encode(repeated(data, copies), models[0]), weights.ravel(), growing=False)
    totals, slopes = jax.device_get(totals_and_gradient(stacked(models), batch))
    for m in {0, len(models) - 1}:
        right = in_log_space(models[m], data, weights.sum(0))
        np.testing.assert_allclose(totals[m], right.scores @ weights.sum(0), 1e-5)
        assert_counts(models[m], take(slopes, m), right.counts, 3e-4)


PLAIN = {"form": "state", "by_step": False, "parts": "observation"}


@pytest.mark.parametrize("models", [1, pytest.param(9, marks=needs_native)])
def test_many_episodes_go_several_steps_at_a_time(kernel, models):
    if kernel == "xla" and models > 1:
        pytest.skip("the XLA kernel has no layout of its own for many models")
    for seed in range(3):
        stack, data = random_case(seed, 3, 2, **PLAIN, episodes=9, models=models, length=11)
        assert_copies(stack, data, 4000)


@needs_native
@pytest.mark.parametrize(("states", "models", "copies"), [(8, 8, 3), (70, 1, 22)])
def test_native_recomputes_long_episodes_in_segments(states, models, copies):
    stack, data = random_case(0, states, 2, **PLAIN, episodes=3, models=models, length=2200)
    assert_copies(stack, data, copies)


def left_to_right(stay=0.99, rare=0.1):
    return om.POMDP([1, 0], [[[stay, 1 - stay], [0, 1]]], [[1 - rare, rare], [rare, 1 - rare]])


# The first state falls 1e-380 behind, and then explains everything. The second episode is ordinary.
TURNING = om.Episodes.from_sequences([np.repeat([1, 0], [400, 800]), np.repeat([0, 1], 600)])
weighted_gradient = jax.jit(jax.value_and_grad(lambda m, d, w: om.log_likelihood(m, d) @ w))


def test_a_state_that_fell_far_behind_still_counts(kernel):
    model = left_to_right()
    for weights in np.array([[1.0, 1.0], [0.5, -2.0]]):
        right = in_log_space(model, TURNING, weights)
        total, slopes = weighted_gradient(model, TURNING, weights)
        assert total == pytest.approx(right.scores @ weights, 1e-5)
        assert_counts(model, slopes, right.counts, 3e-4)
    np.testing.assert_allclose(om.log_likelihood(model, TURNING), right.scores, 1e-6)


def test_tiny_steps_are_not_impossible(kernel):
    seen = np.repeat([0, 1], [1199, 1])
    data = om.Episodes.from_sequences([seen, seen])
    for move, emitted in [(1e-20, 1e-20), (1e-3, 1e-40)]:
        model = om.POMDP([1, 0], [[[1 - move, move], [0, 1]]], [[1, 0], [1, emitted]])
        right = in_log_space(model, data)
        np.testing.assert_allclose(om.log_likelihood(model, data), right.scores, 1e-5)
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


@needs_native
@pytest.mark.parametrize("seed", range(SHAPES // 3))
def test_native_survives_any_indices_and_tables(seed):
    shape = random_shape(3 * seed + 1) | {"episodes": 20}
    shape["form"] = "action" if shape["parts"] == "channels" else shape["form"]
    (model, sound), data = random_case(seed, **shape, models=2)
    rng, kind = np.random.default_rng(seed), (np.int8, np.int16, np.int32)[seed % 3]
    extremes = [np.iinfo(kind).min, -1, 0, 1, 2, 50, np.iinfo(kind).max]
    coded = jax.tree.map(lambda a: rng.choice(extremes, a.shape).astype(kind), encode(data, model))
    # Longer than a step-dependent model, too.
    symbols, actions = (np.concatenate([a, a], 1) for a in (coded.symbols, coded.actions))
    batch = Batch(Coded(coded.first, symbols, actions, coded.steps), np.ones(20))
    odd = [np.nan, np.inf, -1, 0, 0.5, 1e30]
    broken = jax.tree.map(lambda a: rng.choice(odd, np.shape(a)).astype(np.float32), model)
    got, right = (totals_and_gradient(stacked([m, sound]), batch) for m in (broken, sound))
    np.testing.assert_allclose(got[0][1], right[0][1], 1e-6)
    np.testing.assert_allclose(got[1].transition[1], right[1].transition[1], 1e-6)


@needs_native
def test_native_maps_over_models_episodes_and_cotangents():
    stack, data = random_case(0, 3, 2, **PLAIN, episodes=4, models=3)
    halves, weights = [data[:2], data[2:]], np.array([[1.0, 0.0], [0.5, 3.0]])

    def weighted(model, data):
        return jax.vmap(weighted_gradient, (None, None, 0))(model, data, weights)

    by_model = jax.vmap(jax.vmap(weighted, (None, 0)), (0, None))
    by_half = jax.vmap(jax.vmap(weighted, (0, None)), (None, 0), 1)
    for mapped in (by_model, by_half):
        totals, slopes = jax.device_get(jax.jit(mapped)(stacked(stack), stacked(halves)))
        for index in np.ndindex(3, 2, 2):
            right = in_log_space(stack[index[0]], halves[index[1]], weights[index[2]])
            assert totals[index] == pytest.approx(right.scores @ weights[index[2]], 1e-5)
            assert_counts(stack[index[0]], take(slopes, index), right.counts)


def test_forward_mode_agrees_with_reverse_mode(kernel):
    model = left_to_right()
    scores = jax.jit(lambda t: om.log_likelihood(replaced(model, transition=t), TURNING))
    direction = model.transition * np.array([[1, -3], [0, 2]], np.float32)[None]
    expected = [
        (in_log_space(model, TURNING, weights).counts["transition"] * [[1, -3], [0, 2]]).sum()
        for weights in np.eye(2)
    ]
    np.testing.assert_allclose(
        jax.jvp(scores, (model.transition,), (direction,))[1], expected, 1e-3
    )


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


ON_DEVICES = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
from jax.sharding import Mesh, PartitionSpec as P
from log_space import om, random_case
(model,), data = random_case(0, 20, 3, "state", False, "observation", 6000, length=20)
both = jax.value_and_grad(lambda model, data: om.log_likelihood(model, data).sum())
total, slopes = jax.jit(both)(model, data)
print(hashlib.sha1(np.append(total, slopes.transition).tobytes()).hexdigest())
mesh = Mesh(jax.devices(), ("n",))
scores = jax.shard_map(om.log_likelihood, mesh=mesh, in_specs=(P(), P("n")), out_specs=P("n"))
sharded = jax.jit(jax.grad(lambda model, data: scores(model, data).sum()))(model, data)
np.testing.assert_allclose(sharded.transition, slopes.transition, 1e-4)
"""


@needs_native
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the cores cannot be chosen")
def test_native_gives_the_same_bits_on_any_number_of_threads_and_can_be_sharded():
    def run(cores):
        command = [sys.executable, "-c", ON_DEVICES, cores]
        return subprocess.check_output(command, cwd=os.path.dirname(__file__))

    assert run("1") == run("2")
