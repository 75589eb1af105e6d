"""Spreads episodes and restarts over a mesh of devices, which may span several processes.

A mesh axis named "restarts" splits the restarts, and every other axis splits the episodes. With no
mesh, each function here is the one-device case. `varying_with` and `everywhere` keep traced code
right under a caller's own `shard_map` or `vmap`.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool

Tree = TypeVar("Tree")

RESTARTS = "restarts"


def checked_mesh(mesh: Any) -> Mesh | None:
    """A user's mesh with automatic axes, so that code outside the kernel needs no annotations."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}")
    if RESTARTS in mesh.axis_names:
        owners = np.vectorize(lambda device: device.process_index)(mesh.devices)
        if np.ptp(owners, axis=mesh.axis_names.index(RESTARTS)).any():
            raise ValueError(
                'the "restarts" axis must lie within one process, since each process holds '
                "episodes of its own"
            )
    automatic = (jax.sharding.AxisType.Auto,) * mesh.devices.ndim
    return Mesh(mesh.devices, mesh.axis_names, axis_types=automatic)


def spans_processes(mesh: Mesh | None) -> bool:
    """Whether other processes hold episodes too."""
    return mesh is not None and len(mesh.local_devices) < mesh.size


def gathered(mesh: Mesh | None, tree: Tree) -> Tree:
    """Every process's copy of some host values, stacked along a new first axis."""
    if spans_processes(mesh):
        return multihost_utils.process_allgather(jax.tree.map(np.asarray, tree))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)


def agreed(mesh: Mesh | None, what: str, value: Any) -> None:
    """Refuse a value whose text differs between the processes."""
    if spans_processes(mesh) and np.ptp(gathered(mesh, np.uint32(crc32(repr(value).encode())))):
        raise ValueError(
            f"every process must pass the same {what}; if a share of the episodes lacks a label, "
            "declare the labels"
        )


def largest(mesh: Mesh | None, *sizes: int) -> list[int]:
    """The largest of each size over the processes."""
    return gathered(mesh, np.array(sizes)).max(0).tolist()


def spread(mesh: Mesh | None, tree: Tree, count: int) -> Tree:
    """Deal this process's rows to its devices, padded with zeros to at least `count` rows."""
    axes = _episode_axes(mesh)
    shares = 1 if mesh is None else len(mesh.local_devices) // mesh.shape.get(RESTARTS, 1)

    def place(leaf: np.ndarray) -> jax.Array:
        each = -(-count // shares)
        leaf = np.pad(leaf, [(0, each * shares - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))
        if mesh is None:
            return jax.device_put(leaf)
        # Dealt in turn, so that every device gets its part of the rows that are not padding.
        dealt = leaf.reshape(each, shares, *leaf.shape[1:]).swapaxes(0, 1).reshape(leaf.shape)
        sharding = NamedSharding(mesh, PartitionSpec(axes))
        return jax.make_array_from_process_local_data(sharding, dealt)

    return jax.tree.map(place, tree)


def summed(mesh: Mesh | None, function: Callable[..., Tree], models: Any, *episodes: Any) -> Tree:
    """`function(models, *episodes)`, added up over shares of the episodes.

    `models` and the result have the restarts on their first axis.
    """
    if mesh is None:
        return function(models, *episodes)
    axes, restarts = _episode_axes(mesh), RESTARTS if RESTARTS in mesh.axis_names else None
    count = len(jax.tree.leaves(models)[0])
    extra = -count % mesh.shape.get(RESTARTS, 1)

    def padded(leaf: jax.Array) -> jax.Array:
        return jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), "edge")

    def share(*arguments: Any) -> Tree:
        return jax.lax.psum(function(*arguments), axes) if axes else function(*arguments)

    result = jax.shard_map(
        share,
        mesh=mesh,
        in_specs=(PartitionSpec(restarts), *(PartitionSpec(axes) for _ in episodes)),
        out_specs=PartitionSpec(restarts),
        check_vma=False,
    )(jax.tree.map(padded, models), *episodes)
    whole = jax.lax.with_sharding_constraint(result, NamedSharding(mesh, PartitionSpec()))
    return jax.tree.map(lambda leaf: leaf[:count], whole)


def varying_with(arrays: Any, tree: Any) -> Any:
    """`tree`, typed inside `shard_map` as differing between devices wherever `arrays` do.

    It compiles to nothing.
    """
    anything = jnp.array([leaf.ravel()[:1].any() for leaf in jax.tree.leaves(arrays)]).any()
    return jax.tree.map(lambda leaf: jnp.where(anything, leaf, leaf), tree)


def everywhere(flags: Array) -> Bool[Array, ""]:
    """Whether all flags hold, across any `vmap` too, under which `cond` would run both sides."""
    return _across_maps(flags.all())


@jax.custom_batching.custom_vmap
def _across_maps(flag: Array) -> Array:
    return flag


@_across_maps.def_vmap
def _(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return everywhere(flags), False


def _episode_axes(mesh: Mesh | None) -> tuple[str, ...] | None:
    return tuple(name for name in (mesh.axis_names if mesh else ()) if name != RESTARTS) or None
