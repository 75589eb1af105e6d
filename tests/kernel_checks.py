"""Comparisons of a kernel with the log-space oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from log_space import in_log_space, random_case

import omle_jax as om
from omle_jax.base.arrays import replaced, take
from omle_jax.base.compilation import quick_jit
from omle_jax.inference import passes
from omle_jax.inference.batch import Batch, total_log_likelihood
from omle_jax.inference.encoding import encode
from omle_jax.inference.tables import tables_of
from omle_jax.model.family import rows_of


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@quick_jit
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


@quick_jit
def _with_evidence(stack, evidence, coded, weights, apart):
    tables, pullback = jax.vjp(jax.vmap(tables_of), stack)
    run = functools.partial(passes.run, replaced(tables, evidence=evidence), coded, weights[None])
    totals, scores, slopes = run(gradient=True, scores=not apart)
    scores = run(scores=True).scores if apart else scores
    return totals, scores, pullback(replaced(slopes, evidence=None))[0], slopes.evidence


def assert_evidence(models, data, evidence, tolerance=1e-4, apart=True):
    """`evidence` is `[M, S, N, L + 1]`. Whatever lies past an episode's end is made NaN. Scores and
    gradient come from one pass, unless `apart`."""
    weights = np.resize([1, 2.5, 0], len(data))
    inside = np.arange(evidence.shape[-1]) <= data.steps[:, None]
    evidence = np.where(inside, evidence, np.nan).astype(models[0].initial.dtype)
    results = _with_evidence(stacked(models), evidence, encode(data, models[0]), weights, apart)
    for m, model in {0: models[0], len(models) - 1: models[-1]}.items():
        total, scores, slopes, posterior = take(jax.device_get(results), m)
        right = in_log_space(model, data, weights, evidence[m].astype(float))
        np.testing.assert_allclose(scores, right.scores, tolerance / 10, tolerance)
        np.testing.assert_allclose(total, np.where(weights > 0, scores, 0) @ weights, tolerance)
        assert_counts(model, slopes, right.counts, tolerance)
        expected = np.zeros(posterior.T.shape)
        for n, smoothed in enumerate(right.smoothed):
            expected[: len(smoothed), n] = weights[n] * np.reshape(smoothed, (-1, model.states))
        np.testing.assert_allclose(posterior.T, expected, atol=tolerance)


def random_evidence(seed, models, data):
    """By the seed it is ordinary, rules states out, or is so sharp that rescaling loses states."""
    rng = np.random.default_rng(seed)
    logs = rng.normal(size=(len(models), models[0].states, len(data), data.width + 1))
    logs *= [2, 2, 60][seed % 3]
    return np.where(rng.random(logs.shape) < 0.1 * (seed % 3 == 1), -np.inf, logs)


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


def left_to_right(stay=0.99, rare=0.1):
    return om.POMDP([1, 0], [[[stay, 1 - stay], [0, 1]]], [[1 - rare, rare], [rare, 1 - rare]])


# The first state falls 1e-380 behind, and then explains everything. The second episode is ordinary.
TURNING = om.Episodes.from_sequences([np.repeat([1, 0], [400, 800]), np.repeat([0, 1], 600)])
weighted_gradient = quick_jit(jax.value_and_grad(lambda m, d, w: om.log_likelihood(m, d) @ w))
