"""Checks of users' input. They run on the host, because JAX clamps a bad index silently."""

import contextlib
import math
import numbers
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omle_jax.base.arrays import float_type, is_traced
from omle_jax.base.compilation import under_jit
from omle_jax.base.memory import memory_limit

MAX_HORIZON = 100_000
ROW_SUM_TOLERANCE = 1e-4
_NEGLIGIBLE = 2**24  # bytes, for which reading the limits would cost more than the work


def check_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, refusing anything but a whole number in range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} is {value:,}, but the limit is {most:,}")
    return int(value)


def check_number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    """Return `value` as a float, refusing anything but a finite number in range."""
    number = np.asarray(value)
    is_number = number.shape == () and number.dtype.kind in "fiu" and np.isfinite(number)
    if not (is_number and least <= number <= most):
        span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be a number {span}, not {value!r}")
    return float(number)


def check_horizon(horizon: Any) -> int:
    return check_count("horizon", horizon, most=MAX_HORIZON)


def check_discount(discount: Any) -> Any:
    return discount if is_traced(discount) else check_number("discount", discount, most=1.0)


def normal_quantile(level: Any) -> float:
    """The z for which ±z holds the share `level` of a normal distribution."""
    if not 0 < check_number("level", level, most=1) < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, not {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def check_key(key: Any) -> jax.Array:
    """Return a typed JAX key, from either of JAX's two kinds."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape is not None and len(shape) == 1:
        with contextlib.suppress(TypeError):  # the default generator's keys have another length
            return jax.random.wrap_key_data(key)
    raise ValueError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}")


def check_concrete(name: str, instead: str, *arguments: Any) -> None:
    """Refuse a call that runs on the host if an argument is traced; `instead` says what to use."""
    if under_jit() or is_traced(arguments):
        raise ValueError(f"{name} cannot be traced by jit, vmap or grad; {instead}")


def check_memory(what: str, size: float) -> None:
    """Refuse work that needs more memory than this process may have; `size` estimates bytes."""
    if size < _NEGLIGIBLE:
        return
    have, whose = memory_limit()
    if size > have:
        raise ValueError(
            f"{what} needs about {size / 1e9:,.1f} GB, and {whose} {have / 1e9:,.1f} GB"
        )


def _refuse_entry(name: str, values: np.ndarray, wrong: np.ndarray, message: str) -> None:
    """Raise `message` about the first `wrong` value, named as the user would index it."""
    if wrong.any():
        index = np.argwhere(wrong)[0].tolist()
        raise ValueError(f"{name}{index or ''} {message.format(values[*index])}")


def as_table(name: str, values: Any) -> Any:
    """Return finite floats: a NumPy array, or a JAX one if they are traced."""
    if is_traced(values):
        return jnp.asarray(values) * 1.0
    try:
        with np.errstate(over="ignore"):
            # A JAX array cannot change, so a large one need not be held twice.
            table = np.array(values, float_type(), copy=not isinstance(values, jax.Array) or None)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    _refuse_entry(name, table, ~np.isfinite(table), "is {}; it must be a finite number")
    return table


def check_positive(name: str, values: Any) -> Any:
    """`as_table`, refusing an entry that is not above 0."""
    table = as_table(name, values)
    if not is_traced(table):
        _refuse_entry(name, table, table <= 0, "is {:g}; it must be positive")
    return table


def check_distributions(name: str, table: Any) -> None:
    """Refuse a table whose rows, along the last axis, are not probability distributions."""
    if is_traced(table):
        return
    _refuse_entry(name, table, table < 0, "is {:g}, a negative probability")
    sums = np.asarray(table.sum(-1, dtype=np.float64))
    wrong = np.abs(sums - 1) > ROW_SUM_TOLERANCE
    _refuse_entry(name, sums, wrong, "sums to {:.6g}, not 1 (the last axis must sum to 1)")


def normalised(table: np.ndarray, slack: float = 1.0) -> np.ndarray:
    """Rows that sum to 1. Those within `slack` roundings of it keep their bits."""
    sums = table.sum(-1, keepdims=True, dtype=np.float64)
    off = np.abs(sums - 1) > slack * np.finfo(table.dtype).eps
    return np.where(off, table / sums, table).astype(table.dtype) if off.any() else table
