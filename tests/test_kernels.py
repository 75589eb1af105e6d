"""Both kernels against a log-space oracle, on models that a rescaled belief gets wrong too.

`.ci/run` repeats the native tests in each instruction set and under the sanitisers, with
`OMLE_TEST_SHAPES` raised.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from log_space import in_log_space, random_case, random_shape

import omle_jax as om
from omle_jax.base.arrays import take
from omle_jax.inference import native
from omle_jax.inference.batch import Batch, total_log_likelihood
from omle_jax.inference.encoding import encode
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
