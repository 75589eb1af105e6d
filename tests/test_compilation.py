"""Programs that are compiled with fewer optimisations, where they run, and whether they fit."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omle_jax.base import compilation, memory
from omle_jax.base.compilation import quick_jit
from omle_jax.base.memory import within_memory


def cube(x):
    return x**3


@pytest.mark.parametrize(
    "slope",
    [
        jax.grad,
        jax.jacfwd,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: lambda x: jax.linearize(f, x)[1](1.0),
        lambda f: jax.grad(lambda x: jax.vmap(f)(x[None])[0]),
        lambda f: jax.grad(jax.checkpoint(f)),
    ],
)
def test_a_quick_program_can_be_part_of_any_other(slope):
    assert slope(quick_jit(cube))(jnp.array(2.0)) == 12


@pytest.mark.parametrize("outer", [jax.jit, lambda function: function])
def test_a_mapped_program_may_be_given_a_function_that_closes_over_traced_values(outer):
    @quick_jit
    @compilation.with_one_vmap
    def apply(function, x):
        return {"result": function(x), "text": "kept"}

    def scaled(scale, x):
        table = jnp.log(np.full(2, np.e))
        return apply(lambda x: scale * table[0] * x, x)["result"]

    values = jnp.arange(1.0, 4)
    grid = outer(jax.vmap(jax.vmap(scaled, (None, 0)), (0, None)))(values, values)
    np.testing.assert_allclose(grid, np.outer(values, values), rtol=1e-6)


def test_an_option_that_xla_has_dropped_is_left_out(monkeypatch):
    monkeypatch.setitem(compilation._CPU_OPTIONS, "xla_cpu_no_longer_there", True)
    monkeypatch.setattr(compilation, "_known_options", compilation._known_options.__wrapped__)
    assert quick_jit(cube)(np.array(2.0)) == 8
    assert "xla_backend_optimization_level" in compilation._known_options()


def run(key):
    return jax.random.uniform(within_memory("a run", 1e9, (key, "text"))[0])


@pytest.mark.parametrize(
    "mapped", [lambda f: jax.vmap(jax.vmap(f)), lambda f: jax.jit(jax.vmap(jax.jit(jax.vmap(f))))]
)
def test_memory_counts_every_mapped_run(mapped, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: (5e9, "this machine has"))
    keys = jax.random.split(jax.random.key(0), (2, 3))
    np.testing.assert_array_equal(mapped(run)(keys[:, :2]), mapped(jax.random.uniform)(keys[:, :2]))
    with pytest.raises(ValueError, match="a run, in 6 mapped runs, needs about 6.0 GB"):
        mapped(run)(keys)
    assert jax.grad(lambda x: cube(within_memory("a cube", 1, x)))(2.0) == 12


def test_memory_is_that_of_the_device_that_runs_the_program(monkeypatch):
    card = types.SimpleNamespace(
        platform="gpu", device_kind="card", memory_stats=lambda: {"bytes_limit": 5e8}
    )
    traced = jax.jit(run).trace(jax.random.key(0))
    traced.lower(lowering_platforms=("tpu",))  # where there is no such device to ask
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
    with pytest.raises(ValueError, match="of the card, 0.5 GB"):
        traced.lower(lowering_platforms=("cuda",))
