"""The C++ kernel, whose source is in `kernel/`: finding it, and calling it under `vmap`."""

import ctypes
import functools
import importlib.util
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from omle_jax.base.arrays import take
from omle_jax.inference.encoding import Coded
from omle_jax.inference.sharding import varying_with
from omle_jax.inference.tables import Channel, Tables
from omle_jax.inference.xla import blocks

_TARGET = "omle_likelihood"
_SETTINGS = ("native", "xla", "avx2", "portable")


def kernel_name() -> str:
    """The kernel that runs on a CPU: "xla", or "native" and its instructions in brackets."""
    return f"native ({_library().omle_instructions().decode()})" if available() else "xla"


def available() -> bool:
    """Whether the kernel was built, and `OMLE_KERNEL` does not turn it off."""
    setting = os.environ.get("OMLE_KERNEL") or "native"
    if setting not in _SETTINGS:
        raise ValueError(f"OMLE_KERNEL is {setting!r}, but must be one of {', '.join(_SETTINGS)}")
    return setting != "xla" and _library() is not None


def serves(tables: Tables) -> bool:
    """Whether the kernel takes these tables on the default device."""
    fits = tables.initial.dtype in (np.float32, np.float64)
    fits = fits and not (tables.by_move and len(tables.channels) > 1)
    return available() and fits and jax.default_backend() == "cpu"


def run(tables: Tables, coded: Coded, weights: Any, scores: bool, gradient: bool) -> tuple:
    """`passes.run`, without derivatives."""
    kind = jnp.result_type(coded.first, coded.symbols, coded.actions)
    kind = kind if kind in (np.int8, np.int16) else np.dtype(np.int32)
    coded = jax.tree.map(jnp.asarray, coded, Coded(kind, kind, kind, np.dtype(np.int32)))
    result = _caller(scores, gradient)(*take((tables, coded, weights), None))
    totals, each, slopes = varying_with((tables.initial, coded.steps, weights), take(result, 0))
    return totals, each if scores else None, slopes if gradient else None


@functools.cache
def _library() -> Any:
    found = importlib.util.find_spec("omle_jax.inference._kernel")
    if found is None:
        return None
    try:
        library = ctypes.CDLL(found.origin)
    except OSError as error:
        warnings.warn(f"the native kernel does not load, so XLA is used: {error}", stacklevel=1)
        return None
    library.omle_instructions.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library[_TARGET]), platform="cpu")
    return library


@functools.cache
def _caller(scores: bool, gradient: bool) -> Any:
    """The call itself. Every array has a first axis more, over sets of episodes; the tables' may
    have size 1. An output that is not wanted is empty."""

    @jax.custom_batching.custom_vmap
    def call(tables: Tables, coded: Coded, weights: Any) -> tuple:
        (sets, count), models = coded.steps.shape, tables.initial.shape[1]
        leaves, structure = jax.tree.flatten(tables)
        shapes = [(models,), (models, count * scores)]
        shapes += [(models * gradient, *leaf.shape[2:]) for leaf in leaves]
        totals, each, *slopes = _kernel.bind(
            *leaves,
            *jax.tree.leaves(coded),
            weights,
            shapes=tuple((sets, *shape) for shape in shapes),
            channels=tables.channels,
        )
        return totals, each, jax.tree.unflatten(structure, slopes)

    @call.def_vmap
    def mapped(size: int, batched: list, *arguments: Any) -> tuple:
        """A new axis joins the sets if the episodes differ along it, and else the models."""
        tables, coded, weights = arguments
        of_tables, of_episodes, of_weights = (any(jax.tree.leaves(flags)) for flags in batched)
        sets = jax.tree.leaves(coded)[0].shape[int(batched[1].first)]
        models = tables.initial.shape[1 + batched[0].initial]
        axis = 0 if of_episodes else 1

        def joined(index: int, *leading: int) -> Any:
            def join(leaf: Any, has_axis: bool) -> Any:
                rest = leaf.shape[has_axis + len(leading) :]
                leaf = jnp.moveaxis(jnp.broadcast_to(leaf, (size, *leading, *rest)), 0, axis)
                return jax.lax.collapse(leaf, axis, axis + 2)

            return jax.tree.map(join, arguments[index], batched[index])

        def parted(leaf: Any) -> Any:
            shape = *leaf.shape[:axis], size, leaf.shape[axis] // size, *leaf.shape[axis + 1 :]
            return jnp.moveaxis(leaf.reshape(shape), axis, 0)

        table_sets = tables.initial.shape[int(batched[0].initial)]
        if of_episodes:
            coded, weights = joined(1, sets), joined(2, sets)
            tables = joined(0, sets) if of_tables or table_sets > 1 else tables
        else:
            tables = joined(0, table_sets)
            weights = joined(2, sets, models) if of_weights or weights.shape[1] > 1 else weights
        result = jax.tree.map(parted, call(tables, coded, weights))
        return result, jax.tree.map(lambda _: True, result)

    return call


def _called(*arrays: Any, shapes: tuple, channels: tuple[Channel, ...]) -> Any:
    outputs = [jax.ShapeDtypeStruct(shape, arrays[0].dtype) for shape in shapes]
    return jax.ffi.ffi_call(_TARGET, outputs)(
        *arrays,
        first_channels=np.array([channel.first for channel in channels], np.int64).ravel(),
        channels=np.array(channels, np.int64).ravel(),
    )


def _imitated(*arrays: Any, shapes: tuple, channels: tuple[Channel, ...]) -> Any:
    """The same results from the XLA kernel."""
    sets, scores, gradient = shapes[0][0], 0 not in shapes[1], 0 not in shapes[2]

    def one(*own: Any) -> tuple:
        tables, coded = Tables(own[0], own[1], own[2], own[3], channels), Coded(*own[4:8])
        return blocks.run(tables, coded, own[8], scores, gradient, False, not scores)

    wanted = jax.vmap(one)(*(jnp.broadcast_to(array, (sets, *array.shape[1:])) for array in arrays))
    results = iter(jax.tree.leaves(wanted))
    return [jnp.zeros(shape, arrays[0].dtype) if 0 in shape else next(results) for shape in shapes]


def _lowered(context: Any, *arrays: Any, **sizes: Any) -> Any:
    """A program that is exported, or meant for another device, cannot call this process's code."""
    module = context.module_context
    here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    return mlir.lower_fun(_called if here else _imitated)(context, *arrays, **sizes)


# A primitive, unlike `jax.lax.platform_dependent`, traces only the side that is compiled.
_kernel = Primitive(_TARGET)
_kernel.multiple_results = True
_kernel.def_impl(_called)
_kernel.def_abstract_eval(
    lambda like, *_, shapes, channels: [jax.core.ShapedArray(shape, like.dtype) for shape in shapes]
)
mlir.register_lowering(_kernel, _lowered)
