"""Episodes made ready for many evaluations, and their total log-likelihood under many models."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from omle_jax.base.arrays import AnyArray, device_for, float_type, replaced, split, take
from omle_jax.data.episodes import Episodes
from omle_jax.inference import passes, sharding
from omle_jax.inference.encoding import Coded, Process, encode, encode_groups, kernel_inputs
from omle_jax.inference.tables import Tables
from omle_jax.model.pomdp import POMDP

_BLOCK_ENTRIES = 2**17  # of a block's evidence and tables by step, which stay in a CPU's cache
_MOST_ENTRIES = 2**26  # of the same, past which the models take turns


class Batch(eqx.Module):
    """Episodes with their weights. Rows of weight 0 are skipped.

    Attributes:
        growing: Whether most rows may be unused ones at the end, as in a learner's buffer.
        longer: More episodes, so much longer than these that they are padded apart.
    """

    coded: Coded
    weights: Float[AnyArray, " N"]
    growing: bool = eqx.field(static=True, default=True)
    mesh: Mesh | None = eqx.field(static=True, default=None)
    longer: tuple["Batch", ...] = ()

    @property
    def observations(self) -> Float[AnyArray, ""]:
        """The weighted number of observations, seen or not."""
        return sum((part.weights * (part.coded.steps + 1)).sum() for part in (self, *self.longer))


def episode_batch(
    model: POMDP, data: Episodes, weights: np.ndarray | None = None, mesh: Mesh | None = None
) -> Batch:
    """A fixed log in a model's codes, with equal episodes merged and unequal lengths kept apart."""
    weights = np.ones(len(data)) if weights is None else np.asarray(weights)
    if sharding.spans_processes(mesh):  # which would not agree on the groups
        return make_batch(*merge_equal(encode(data, model), weights), mesh=mesh)
    first, *longer = (
        make_batch(*merge_equal(coded, weights[places]), mesh=mesh)
        for places, coded in encode_groups(data, model)
        if weights[places].any()
    )
    return replaced(first, longer=tuple(longer))


def merge_equal(coded: Coded, weights: np.ndarray | None = None) -> tuple[Coded, np.ndarray]:
    """Each distinct episode once, with the summed weight of its copies."""
    count = len(coded.steps)
    columns = [np.ascontiguousarray(leaf).reshape(count, -1) for leaf in jax.tree.leaves(coded)]
    text = np.concatenate([column.view(np.uint8) for column in columns], axis=1)
    _, first, copies = np.unique(
        text.view(f"V{text.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    summed = np.bincount(copies, weights).astype(float_type())
    kept = np.flatnonzero(summed > 0)
    # Longest first, which is the order that the native kernel would sort them into at every call.
    kept = kept[np.argsort(-coded.steps[first[kept]], kind="stable")]
    return take(coded, first[kept]), summed[kept]


def make_batch(
    coded: Coded, weights: np.ndarray, *, mesh: Mesh | None = None, width: int | None = None
) -> Batch:
    """Put this process's episodes on the device, or on its share of a mesh.

    They are padded to one of a few sizes, so that logs of similar size share a compilation. Give
    `width`, the horizon, for data that grows: the sizes are then far apart, and the number of
    compilations grows only with the logarithm of the data.
    """
    count, length = sharding.largest(mesh, *coded.actions.shape)
    if width is not None:
        count, length = next(4**k for k in range(5, 32) if 4**k >= count), width
    else:
        count += -count % 2 ** max(count.bit_length() - 3, 0)
    coded = coded.padded(length - coded.actions.shape[1])
    coded, weights = sharding.spread(mesh, (coded, weights), count)
    return Batch(coded, weights, width is not None, mesh)


def total_log_likelihood(models: POMDP, batch: Batch) -> Float[Array, " M"]:
    """The batch's log-likelihood under each of M stacked models, differentiable in the models."""
    return _total(jax.vmap(Process)(models), batch)


def _summed(stack: Process, batch: Batch, gradient: bool) -> tuple[Array, Process | None]:
    def run(stack: Process, coded: Coded, weights: Array) -> tuple[Array, Process | None]:
        def inputs(stack: Process) -> tuple[Tables, Coded]:
            return jax.vmap(kernel_inputs, (0, None), (0, None))(stack, coded)

        tables, backward, plain = jax.vjp(inputs, stack, has_aux=True)
        result = passes.run(tables, plain, weights[None], gradient=gradient, growing=batch.growing)
        return result.totals, backward(result.gradient)[0] if gradient else None

    def share(stack: Process, *parts: tuple[Coded, Array]) -> tuple[Array, Process | None]:
        results = [_in_blocks(run, stack, *part) for part in parts]
        return jax.tree.map(lambda *terms: functools.reduce(jnp.add, terms), *results)

    parts = [(part.coded, part.weights) for part in (batch, *batch.longer)]
    return sharding.summed(batch.mesh, share, stack, *parts)


def _in_blocks(run: Callable, stack: Process, coded: Coded, weights: Array) -> Any:
    """`run`, on so few episodes and models at a time that what it makes for each step is small."""
    if coded.numbers is None:
        return run(stack, coded, weights)
    (count, length), (models, states) = coded.actions.shape, stack.tables.initial.shape
    by_step = stack.effects is not None and "transition" in stack.effects.slopes
    entries = (length + 1) * states * (4 * states if by_step else 1)
    most = _BLOCK_ENTRIES if device_for().platform == "cpu" else _MOST_ENTRIES
    size = min(2 ** max((most // (models * entries)).bit_length() - 1, 5), count)

    def block(episodes: tuple[Coded, Array]) -> Any:
        if models == 1 or models * size * entries <= _MOST_ENTRIES:
            return run(stack, *episodes)
        return jax.lax.map(lambda one: take(run(take(one, None), *episodes), 0), stack)

    if size == count:
        return block((coded, weights))
    results = jax.lax.map(block, split((coded, weights), size))
    return jax.tree.map(lambda leaf: leaf.sum(0), results)


@jax.custom_jvp
def _total(stack: Process, batch: Batch) -> Float[Array, " M"]:
    return _summed(stack, batch, gradient=False)[0]


@_total.defjvp
def _differentiated(primals: Any, tangents: Any) -> tuple[Array, Array]:
    totals, gradient = _summed(primals[0], primals[1], gradient=True)
    terms = jax.tree.leaves(jax.tree.map(jnp.multiply, gradient, tangents[0]))
    return totals, functools.reduce(jnp.add, (t.reshape(len(t), -1).sum(1) for t in terms))
