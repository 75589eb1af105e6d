"""The C++ kernel, whose source is in `kernel/`: finding it and calling it."""

import ctypes
import functools
import importlib.util
import os
import warnings
from typing import Any

import jax
import numpy as np

from omle_jax.inference.encoding import Coded
from omle_jax.inference.tables import Tables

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
    """Whether the kernel takes these tables, on a CPU."""
    fits = tables.initial.dtype in (np.float32, np.float64)
    return available() and fits and not (tables.by_move and len(tables.channels) > 1)


def run(tables: Tables, coded: Coded, weights: Any, outputs: list[jax.ShapeDtypeStruct]) -> Any:
    """The totals, the scores and the gradient of each table, for several sets of episodes.

    The tables' axis of sets may have size 1. An output that is not wanted is empty.
    """
    absent = [np.zeros(0, tables.initial.dtype)] if tables.evidence is None else []
    return jax.ffi.ffi_call(_TARGET, outputs + absent)(
        *jax.tree.leaves((tables, absent, coded, weights)),
        first_channels=np.array(tables.first_channels, np.int64).ravel(),
        channels=np.array(tables.channels, np.int64).ravel(),
    )[: len(outputs)]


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
