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

from omle_jax.base.arrays import take
from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla.guards import varying_with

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
    codes = (jnp.asarray(leaf, kind) for leaf in (coded.first, coded.symbols, coded.actions))
    coded = Coded(*codes, jnp.asarray(coded.steps, np.int32))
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
        outputs = [jax.ShapeDtypeStruct((sets, *shape), weights.dtype) for shape in shapes]
        totals, each, *slopes = jax.ffi.ffi_call(_TARGET, outputs)(
            *leaves,
            *jax.tree.leaves(coded),
            weights,
            first_channels=np.array(tables.first_channels, np.int64).ravel(),
            channels=np.array(tables.channels, np.int64).ravel(),
        )
        return totals, each, structure.unflatten(slopes)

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
