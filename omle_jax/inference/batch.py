"""Episodes made ready for many evaluations, and their total log-likelihood under many models."""

import functools

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from omle_jax.base.arrays import AnyArray, float_type, take
from omle_jax.inference import sharding
from omle_jax.inference.blocks import total_and_gradient
from omle_jax.inference.encoding import Coded, Tables, tables
from omle_jax.model.pomdp import POMDP


class Batch(eqx.Module):
    """Distinct episodes with their weights, on the device. Padding has weight 0."""

    coded: Coded
    weights: Float[AnyArray, " N"]
    growing: bool = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)


def merge_equal(coded: Coded, weights: np.ndarray | None = None) -> tuple[Coded, np.ndarray]:
    """Each distinct episode once, with the summed weight of its copies."""
    count = len(coded.steps)
    columns = [np.ascontiguousarray(leaf).reshape(count, -1) for leaf in jax.tree.leaves(coded)]
    text = np.concatenate([column.view(np.uint8) for column in columns], axis=1)
    _, first, copies = np.unique(
        text.view(f"V{text.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    summed = np.bincount(copies, weights).astype(float_type())
    return take(coded, first[summed > 0]), summed[summed > 0]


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

    def widened(leaf: np.ndarray) -> np.ndarray:
        return np.pad(leaf, [(0, 0), (0, length - leaf.shape[1])]) if leaf.ndim == 2 else leaf

    coded, weights = sharding.spread(mesh, jax.tree.map(widened, (coded, weights)), count)
    return Batch(coded, weights, width is not None, mesh)


def total_log_likelihood(models: POMDP, batch: Batch) -> Float[Array, " M"]:
    """The batch's log-likelihood under each of M stacked models. It has a first derivative."""
    return _total(jax.vmap(tables, out_axes=-1)(models), batch)


@jax.custom_vjp
def _total(stack: Tables, batch: Batch) -> Float[Array, " M"]:
    return _with_gradient(stack, batch)[0]


def _with_gradient(stack: Tables, batch: Batch) -> tuple[Float[Array, " M"], Tables]:
    local = functools.partial(total_and_gradient, growing=batch.growing)
    return sharding.summed(batch.mesh, local, stack, batch.coded, batch.weights)


def _scaled(gradient: Tables, weights: Float[Array, " M"]) -> tuple[Tables, None]:
    return jax.tree.map(lambda table: table * weights, gradient), None


_total.defvjp(_with_gradient, _scaled)
