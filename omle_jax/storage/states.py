"""A learner's state as JSON values and arrays, with no pickle.

A saved state only spares a resumed run the time of replaying its learner. So whatever cannot be
written, or read back exactly, is left out, and none of this is part of the file format's promise.
"""

import dataclasses
import importlib.metadata
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from omle_jax.base.arrays import replaced
from omle_jax.model.spaces import TypedLabels

Arrays = dict[str, np.ndarray]

# What a state means may change with any release.
_RELEASE = importlib.metadata.version("omle-jax")

_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (tuple, list, TypedLabels, dict, OrderedDict)
}


def encode_state(state: Any, mesh: Mesh | None, prefix: str = "") -> tuple[Any, Arrays]:
    """A copy of `state` as a JSON value and the arrays that it names; None if it cannot be made."""
    arrays: Arrays = {}
    try:
        return {"written_by": _writer(mesh), "tree": _encoded(state, arrays, prefix)}, arrays
    # JAX raises RuntimeError for an array that other processes hold part of; so does a cycle.
    except (TypeError, KeyError, AttributeError, RuntimeError):
        return None, {}


def decode_state(saved: Any, arrays: Mapping[str, np.ndarray], mesh: Mesh | None) -> Any:
    """The state that `encode_state` was given, on `mesh`; None if it cannot be had."""
    try:
        if saved["written_by"] == _writer(mesh):
            return _decoded(saved["tree"], arrays, mesh)
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
        pass
    return None


def _writer(mesh: Mesh | None) -> dict[str, Any]:
    return {"version": _RELEASE, "mesh": mesh is not None}


def _encoded(value: Any, arrays: Arrays, prefix: str) -> Any:
    """A JSON scalar as it is, and anything else as a list that starts with its kind."""

    def stored(array: Any) -> str:
        if array.dtype.kind not in "biufc":
            raise TypeError(f"an array of {array.dtype}")
        arrays[name := f"{prefix}{len(arrays)}"] = np.array(array)
        return name

    # Types are matched exactly, since a subclass would come back as its base.
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        items = value.items() if isinstance(value, dict) else value
        return [kind.__name__, [_encoded(item, arrays, prefix) for item in items]]
    if kind is range:
        return ["range", [value.start, value.stop, value.step]]
    if kind is np.ndarray or isinstance(value, np.generic):
        return ["numpy" if kind is np.ndarray else "scalar", stored(value)]
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return ["key", [stored(jax.random.key_data(value)), str(jax.random.key_impl(value))]]
        return ["jax", stored(value)]
    if isinstance(value, Mesh):
        return ["mesh", None]
    fields = {name: _encoded(getattr(value, name), arrays, prefix) for name in _field_names(kind)}
    return ["record", [kind.__module__, kind.__qualname__, fields]]


def _decoded(node: Any, arrays: Mapping[str, np.ndarray], mesh: Mesh | None) -> Any:
    match node:
        case [str(kind), items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](_decoded(item, arrays, mesh) for item in items)
        case ["range", bounds]:
            return range(*bounds)
        case ["numpy", name]:
            return arrays[name]
        case ["scalar", name]:
            return arrays[name][()]
        case ["jax", name]:
            return jax.device_put(arrays[name])
        case ["key", [name, impl]]:
            return jax.random.wrap_key_data(jax.device_put(arrays[name]), impl=impl)
        case ["mesh", None]:
            return mesh
        case ["record", [module, name, saved]]:
            # Nothing is imported and no constructor of a file's choosing is called.
            record: Any = vars(sys.modules[module])[name]
            if list(saved) != _field_names(record):
                raise TypeError(f"the fields of {name} have changed")
            fields = {field: _decoded(item, arrays, mesh) for field, item in saved.items()}
            if issubclass(record, tuple):
                return tuple.__new__(record, fields.values())
            return replaced(object.__new__(record), **fields)
        case list() | dict():
            raise TypeError("an unknown kind of value")
    return node


def _field_names(kind: Any) -> list[str]:
    """The fields of one of this package's dataclasses, Equinox modules or named tuples."""
    if not isinstance(kind, type) or not kind.__module__.startswith("omle_jax."):
        raise TypeError(f"{kind} is not a class of this package")
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(vars(kind)["_fields"])
