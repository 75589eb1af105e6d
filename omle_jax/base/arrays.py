"""Helpers for code that runs both on the host and under a JAX transformation."""

import functools
import math
import operator
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Module = TypeVar("Module")
# What crosses between host and device: NumPy's on one side of a `jit`, and JAX's on the other.
AnyArray: TypeAlias = Any

# GPUs and TPUs multiply float32 matrices in TF32 or bfloat16 unless asked not to.
EXACT = jax.lax.Precision.HIGHEST


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a JAX tracer, whose values cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """`jax.numpy` for traced values, else NumPy, which has nothing to compile."""
    return jnp if is_traced(*trees) else np


def device_for(*arguments: Any) -> Any:
    """The device on which JAX would run work on these arguments, or one of them if several.

    Traced arguments do not say where they are, so they count as being on the default device.
    """
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            return next(iter(leaf.sharding.addressable_devices))
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def float_type() -> np.dtype:
    """float32, or float64 where the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def in_two_parts(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """float64 values as what the working precision holds of them, and the remainder."""
    exact = np.asarray(values, float)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = exact.astype(float_type())
        return rounded, np.nan_to_num(exact - rounded, posinf=0, neginf=0).astype(float_type())


def contract(pattern: str, *operands: Any) -> Any:
    """`einsum` at full precision, on the host where nothing is traced."""
    if is_traced(operands):
        return jnp.einsum(pattern, *operands, precision=EXACT)
    return np.einsum(pattern, *map(np.asarray, operands), optimize=True)


def summed(values: Any, axis: int) -> Any:
    """A sum over a short axis. On a CPU it is written out, which joins the loop that makes
    `values`; a reduction there goes to a library that is up to ten times slower at these sizes.

    Do not broadcast or index by the result unless it has been through a division or a reduction:
    the compiler would repeat the sum for each use.
    """
    if not is_traced(values):
        return values.sum(axis)
    if 0 < values.shape[axis] <= 32 and device_for().platform == "cpu":
        return functools.reduce(operator.add, jnp.unstack(values, axis=axis))
    # In three axes, as jaxlib 0.10.2 and 0.11.0 can crash in a sum of seven, `vmap`'s included.
    before, after = values.shape[:axis], values.shape[axis:][1:]
    flat = values.reshape(math.prod(before), values.shape[axis], math.prod(after))
    return flat.sum(1).reshape(before + after)


def at_step(table: Any, step: Any) -> Any:
    """One step's table from a stack that holds either every step or a single shared one."""
    return table[0] if table.shape[0] == 1 else table[step]


def replaced(module: Module, **fields: Any) -> Module:
    """An unchecked copy of an immutable module with some fields changed, static ones too."""
    # `copy.copy` would leave the copy in Equinox's table of modules being built, for good.
    result = object.__new__(type(module))
    vars(result).update(vars(module), **fields)
    return result


def take(tree: Module, index: Any) -> Module:
    """Index the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def split(tree: Module, most: int) -> Module:
    """The first axis as blocks of one size, at `most`, with zeros to fill the last."""
    count = len(jax.tree.leaves(tree)[0])
    blocks = -(-count // most)
    size = -(-count // blocks)

    def cut(leaf: jax.Array) -> jax.Array:
        padding = [(0, blocks * size - count)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding).reshape(blocks, size, *leaf.shape[1:])

    return jax.tree.map(cut, tree)


def joined(tree: Module, count: int) -> Module:
    """The inverse of `split`, for a first axis that had `count` entries."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:count], tree)


def choose(condition: Any, if_true: Module, if_false: Module) -> Module:
    """`where` on every leaf, with the condition along the leading axes."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        extra = (1,) * (jnp.ndim(a) - jnp.ndim(condition))
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + extra), a, b)

    return jax.tree.map(pick, if_true, if_false)
