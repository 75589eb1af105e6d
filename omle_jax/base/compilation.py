"""`jit` for programs of hundreds of small loops, which take longer to compile than to run."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import is_traced

# On a CPU these compile a learner's round in a third of the time, and it runs as fast.
_CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


def under_jit() -> bool:
    """Whether the caller is being compiled, though its arguments may all be constants."""
    return is_traced(jax.device_put(np.int32(0)))


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`equinox.filter_jit`, with less optimisation where it is the outermost one on a CPU."""
    plain = eqx.filter_jit(function)
    quick = eqx.filter_jit(function, compiler_options=_CPU_OPTIONS)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        chosen = quick if not under_jit() and jax.default_backend() == "cpu" else plain
        return chosen(*arguments, **keywords)

    return call
