"""`jit` and `vmap` for programs of hundreds of small loops.

They take longer to compile than to run. And on a CPU, jaxlib 0.10.2 and 0.11.0 crash on large sums
over arrays of seven or more axes. So a round keeps its own sums to four axes and the population's,
and the `vmap`s around a run are merged into one.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from omle_jax.base.arrays import device_for, is_traced

# On a CPU these compile a learner's round in a third of the time, and it runs as fast.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_experimental_ynn_fusion_type": "",
}
if jax.__version_info__ < (0, 11):
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


def under_jit() -> bool:
    """Whether the caller is being compiled, though its arguments may all be constants."""
    return is_traced(jax.device_put(np.int32(0)))


def quick_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`equinox.filter_jit`, with less optimisation where it is a whole program on a CPU.

    Under any transformation it may become part of another program, and so cannot have options.
    """
    plain = eqx.filter_jit(function)

    @functools.cache
    def quick() -> Callable[..., Any]:
        options: dict[str, Any] = {"compiler_options": _known_options()}
        return eqx.filter_jit(function, **options)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        alone = not _transformed() and device_for(arguments, keywords).platform == "cpu"
        return (quick() if alone else plain)(*arguments, **keywords)

    return call


def _transformed() -> bool:
    """Whether the caller runs under `jit`, `grad`, `vmap` or any other transformation."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


@functools.cache
def _known_options() -> dict[str, Any]:
    """Those of the options that this jaxlib has. XLA renames and drops them without notice."""
    nothing, known = jax.jit(lambda: None).lower(), {}
    for name, value in _CPU_OPTIONS.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            nothing.compile({name: value})
            known[name] = value
    return known


def with_one_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with any nest of `vmap`s around it run as one. It has no derivative."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        traced = [is_traced(leaf) for leaf in leaves]
        static: list[Any] = []

        def on_arrays(*arrays: Any) -> Any:
            given = iter(arrays)
            whole = [next(given) if t else leaf for leaf, t in zip(leaves, traced, strict=True)]
            result, rest = eqx.partition(
                function(*jax.tree.unflatten(structure, whole)), eqx.is_array
            )
            static.append(rest)
            return result

        if not any(traced):
            return function(*arguments)
        arrays = list(itertools.compress(leaves, traced))
        program, shapes = jax.make_jaxpr(jax.jit(on_arrays), return_shape=True)(*arrays)
        # What the arguments' own functions close over may be traced or mapped too.
        captured = [constant for constant in program.consts if is_traced(constant)]

        def closed(*given: Any) -> Any:
            rest = iter(given)
            own = [next(rest) if is_traced(constant) else constant for constant in program.consts]
            return jax.core.eval_jaxpr(program.jaxpr, own, *rest)

        results = _merging(closed, None)(*captured, *arrays)
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), results), static[0])

    return call


def _merging(function: Callable[..., Any], mapped: list[bool] | None) -> Callable[..., Any]:
    """`function`, mapped over the first axis of the `mapped` arguments if there are any."""
    axes = mapped and tuple(0 if flag else None for flag in mapped)

    def in_turn(*arrays: Any) -> Any:
        def one(own: list[Any]) -> Any:
            return function(*(a if b is None else b for a, b in zip(arrays, own, strict=True)))

        return jax.lax.map(
            one, [a if flag else None for a, flag in zip(arrays, mapped or (), strict=True)]
        )

    def by_device(*arrays: Any) -> Any:
        # A CPU gains nothing from a batch, in which every run waits for the slowest search.
        return jax.lax.platform_dependent(*arrays, cpu=in_turn, default=jax.vmap(function, axes))

    whole = jax.custom_batching.custom_vmap(by_device if axes else function)

    @whole.def_vmap
    def rule(outer: int, batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        shardings = [jax.typeof(array).sharding for array in itertools.compress(arrays, batched)]
        for split in (sharding for sharding in shardings if sharding.spec[0] is not None):
            # An axis that is sharded explicitly: each device maps its own share.
            spec = jax.P(split.spec[0])
            specs = tuple(spec if flag else jax.P() for flag in batched)
            result = jax.shard_map(
                jax.vmap(whole, tuple(0 if flag else None for flag in batched)),
                mesh=split.mesh, in_specs=specs, out_specs=spec, check_vma=False,
            )(*map(jax.reshard, arrays, (split.update(spec=each) for each in specs)))  # fmt: skip
            return result, jax.tree.map(lambda _: True, result)
        if mapped is None:
            result = _merging(function, list(batched))(*arrays)
            return result, jax.tree.map(lambda _: True, result)
        inner = arrays[mapped.index(True)].shape[batched[mapped.index(True)]]

        def merged(array: Any, by_outer: bool, by_inner: bool) -> Any:
            if not (by_outer or by_inner):
                return array
            rest = array.shape[by_outer + by_inner :]
            array = array.reshape(outer if by_outer else 1, inner if by_inner else 1, *rest)
            return jax.lax.collapse(jnp.broadcast_to(array, (outer, inner, *rest)), 0, 2)

        either = [a or b for a, b in zip(batched, mapped, strict=True)]
        result = _merging(function, either)(*map(merged, arrays, batched, mapped))
        result = jax.tree.map(lambda leaf: leaf.reshape(outer, inner, *leaf.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return whole
