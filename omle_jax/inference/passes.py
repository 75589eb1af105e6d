"""One pass over some episodes under a stack of models, by whichever kernel serves.

The pass is a primitive, so the kernel is chosen when a program is lowered. Only then is it known
where the program runs, and over how many models and sets of episodes any `vmap` has spread it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, Float

from omle_jax.base.arrays import device_for, take
from omle_jax.inference import native
from omle_jax.inference.encoding import Coded
from omle_jax.inference.sharding import varying_with
from omle_jax.inference.tables import Tables
from omle_jax.inference.xla import blocks


class Pass(NamedTuple):
    """Weighted totals, each episode's log-likelihood, and the gradient of each total."""

    totals: Float[Array, " M"]
    scores: Float[Array, "M N"] | None
    gradient: Tables | None


class _Request(NamedTuple):
    scores: bool
    gradient: bool
    growing: bool


def run(
    tables: Tables,
    coded: Coded,
    weights: Float[Array, "#M N"],
    *,
    scores: bool = False,
    gradient: bool = False,
    growing: bool = False,
) -> Pass:
    """Score the episodes. Those of weight 0 are skipped, unless `scores` are asked for.

    An episode that a model rules out scores -inf and adds nothing to the gradient. `growing` says
    that most of the rows may be unused ones at the end.
    """
    kind = jnp.result_type(float, *jax.tree.leaves(tables))
    tables, weights = jax.tree.map(lambda leaf: jnp.asarray(leaf, kind), (tables, weights))
    if coded.first.ndim == 1:
        coded = Coded(coded.first[..., None], coded.symbols[..., None], coded.actions, coded.steps)
    whole = jnp.result_type(coded.first, coded.symbols, coded.actions)
    whole = whole if whole in (np.int8, np.int16) else np.dtype(np.int32)
    coded = jax.tree.map(jnp.asarray, coded, Coded(whole, whole, whole, np.dtype(np.int32)))
    request = _Request(scores, gradient, growing)
    totals, each, slopes = take(_run(request, *take((tables, coded, weights), None)), 0)
    return Pass(totals, each if scores else None, slopes if gradient else None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(request: _Request, tables: Tables, coded: Coded, weights: Array) -> tuple:
    """Every array has a first axis more, over sets of episodes; the tables' may have size 1. An
    output that is not wanted is empty."""
    result = _mappable(request)(tables, coded, weights)
    return varying_with((tables, coded.steps, weights), result)


@_run.defjvp
def _differentiated(request: _Request, primals: Any, tangents: Any) -> tuple:
    """Forward mode and second derivatives go through the XLA kernel, which JAX can see into."""
    platforms, request = (device_for(primals).platform,), request._replace(growing=False)

    def plain(tables: Tables, weights: Array) -> tuple:
        return _by_xla(request, platforms, tables, primals[1], weights)

    return jax.jvp(plain, primals[::2], tangents[::2])


@functools.cache
def _mappable(request: _Request) -> Any:
    @jax.custom_batching.custom_vmap
    def call(*arguments: Any) -> tuple:
        leaves, structure = jax.tree.flatten(arguments)
        results = _pass.bind(*leaves, structure=structure, request=request)
        return jax.tree.unflatten(jax.tree.structure(_outputs(request, *arguments)), results)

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


def _outputs(request: _Request, tables: Tables, coded: Coded, _weights: Any) -> tuple:
    (sets, count), models = coded.steps.shape, tables.initial.shape[1]

    def output(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((sets, *shape), tables.initial.dtype)

    slopes = jax.tree.map(lambda leaf: output(models * request.gradient, *leaf.shape[2:]), tables)
    return output(models), output(models, count * request.scores), slopes


def _by_xla(
    request: _Request,
    platforms: tuple[str, ...],
    tables: Tables,
    coded: Coded,
    weights: Array,
) -> tuple:
    needed = (weights != 0).any(1) | request.scores
    device = blocks.CPU if platforms == ("cpu",) else blocks.ACCELERATOR
    options = {"gradient": request.gradient, "growing": request.growing, "device": device}
    totals, scores, slopes = blocks.run(tables, coded, weights, needed, **options)
    _, wanted, empty = _outputs(request, tables, coded, weights)
    return totals, scores[..., : wanted.shape[2]], slopes or jax.tree.map(jnp.zeros_like, empty)


def _computed(
    platforms: tuple[str, ...], exported: bool, *leaves: Array, structure: Any, request: _Request
) -> list[Array]:
    """A program that is exported, or meant for another device, cannot call this process's code."""
    tables, coded, weights = jax.tree.unflatten(structure, leaves)
    if platforms == ("cpu",) and not exported and native.serves(tables):
        outputs = jax.tree.leaves(_outputs(request, tables, coded, weights))
        return native.run(tables, coded, weights, outputs)
    return jax.tree.leaves(_by_xla(request, platforms, tables, coded, weights))


def _lowered(context: Any, *leaves: Any, **settings: Any) -> Any:
    module = context.module_context
    where = tuple(module.platforms), module.lowering_parameters.for_export
    return mlir.lower_fun(functools.partial(_computed, *where))(context, *leaves, **settings)


def _shapes(*leaves: Any, structure: Any, request: _Request) -> list:
    outputs = _outputs(request, *jax.tree.unflatten(structure, leaves))
    return [jax.core.ShapedArray(out.shape, out.dtype) for out in jax.tree.leaves(outputs)]


_pass = Primitive("omle_pass")
_pass.multiple_results = True
_pass.def_impl(lambda *a, **settings: _computed((device_for(a).platform,), False, *a, **settings))
_pass.def_abstract_eval(_shapes)
mlir.register_lowering(_pass, _lowered)
