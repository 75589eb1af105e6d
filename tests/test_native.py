"""Seeded property tests of the C++ kernel. CI repeats them in each instruction set, under the
sanitisers. `OMLE_TEST_SHAPES` sets the number of random shapes."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from kernel_checks import (
    PLAIN,
    assert_copies,
    assert_counts,
    assert_evidence,
    assert_shape,
    random_evidence,
    stacked,
    totals_and_gradient,
    weighted_gradient,
)
from log_space import in_log_space, random_case, random_shape

import omle_jax as om
from omle_jax.base.arrays import replaced, take
from omle_jax.inference import native
from omle_jax.inference.batch import Batch
from omle_jax.inference.encoding import Coded, encode

SHAPES = int(os.environ.get("OMLE_TEST_SHAPES", 15))
pytestmark = pytest.mark.skipif(not native.available(), reason="the native kernel is absent")


@pytest.mark.parametrize("seed", range(SHAPES))
def test_on_random_shapes(seed):
    shape = random_shape(seed)
    if shape["form"] == "move" and shape["parts"] == "channels":
        shape["parts"] = "symbol"
    wide = seed % 4 == 3
    with jax.enable_x64(wide):
        models = [9, 3][seed // 15 % 2] if shape["states"] <= 16 else 1
        assert_shape(shape, models, 1e-9 if wide else 1e-4)
        for case in range(3):
            (model,), data = random_case(case, **shape)
            right = in_log_space(model, data).scores
            np.testing.assert_allclose(om.log_likelihood(model, data), right, 1e-5, 1e-5)


@pytest.mark.parametrize("seed", range(0, SHAPES, 3))
def test_evidence_on_random_shapes(seed):
    shape = random_shape(seed + 1)
    shape["form"] = "action" if shape["parts"] == "channels" else shape["form"]
    wide, models = seed % 2 == 1, 5 if shape["states"] <= 8 else 1
    with jax.enable_x64(wide):
        for case in range(3):
            stack, data = random_case(case // 2, **shape, models=models, length=70 if wide else 6)
            assert_evidence(stack, data, random_evidence(case, stack, data), 1e-9 if wide else 2e-4)


@pytest.mark.parametrize(("states", "actions"), [(13, 3), (13, 400), (37, 400)])
def test_one_model_in_runs_and_in_tiles_that_read_its_own_tables(states, actions):
    for seed in range(3):
        case = random_case(seed, states, actions, "action", False, "observation", 20)
        assert_copies(*case, 3)


@pytest.mark.parametrize(("states", "models"), [(2, 1), (5, 9), (14, 1)])
def test_merges_steps(states, models):
    for seed in range(3):
        case = random_case(seed, states, 1, **PLAIN, episodes=9, models=models, length=11)
        assert_copies(*case, 1000)


@pytest.mark.parametrize(
    ("states", "models", "length", "copies"), [(8, 8, 1100, 8), (70, 1, 420, 66)]
)
def test_recomputes_long_episodes_in_segments(states, models, length, copies):
    stack, data = random_case(0, states, 2, **PLAIN, episodes=2, models=models, length=length)
    assert_copies(stack, data, copies)


@pytest.mark.parametrize(("states", "stay"), [(3, 0), (20, 0), (3, 0.9999)])
def test_one_long_episode_goes_in_pieces_only_where_the_chain_forgets(states, stay):
    (model,), data = random_case(0, states, 2, **PLAIN, episodes=1, length=8200)
    moves, emission = (1 - stay) * model.transition + stay * np.eye(states), model.emission
    model = om.POMDP(model.initial, moves, 0.02 * emission + 0.98 / 3 if stay else emission)
    if states == 3 and not stay:
        assert_copies([model] * 5, data, 1)  # without evidence, steps are merged
    assert_evidence([model], data, 0.01 * random_evidence(0, [model], data), 3e-4)


def test_evidence_of_long_episodes_is_counted_once():
    stack, data = random_case(0, 8, 1, **PLAIN, episodes=1, models=5, length=700)
    data = data[np.zeros(8, int)]
    assert_evidence(stack, data, random_evidence(0, stack, data), 3e-4)


@pytest.mark.parametrize("seed", range(SHAPES // 3))
def test_survives_any_indices_and_tables(seed):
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


def test_maps_over_models_episodes_and_cotangents():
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
sharded = jax.jit(jax.grad(lambda model, data: scores(model, data).sum()))
np.testing.assert_allclose(sharded(model, data).transition, slopes.transition, 1e-4)
if len(jax.devices()) > 1:
    sharded.trace(model, data).lower(lowering_platforms=("cuda",))  # the XLA kernel can be too
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the cores cannot be chosen")
def test_gives_the_same_bits_on_any_number_of_threads_and_can_be_sharded():
    def run(cores):
        command = [sys.executable, "-c", ON_DEVICES, cores]
        return subprocess.check_output(command, cwd=os.path.dirname(__file__))

    assert run("1") == run("2")


def test_an_exported_program_does_without_it():
    (model,), data = random_case(0, 3, 1, **PLAIN, episodes=4)

    @jax.jit
    def scores(initial):
        return om.log_likelihood(replaced(model, initial=initial), data)

    assert "omle_likelihood" in scores.lower(model.initial).as_text()
    exported = jax.export.export(scores)(model.initial)
    assert "@omle_likelihood" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(model.initial), scores(model.initial), 1e-5)
