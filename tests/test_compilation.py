"""Programs that are compiled with fewer optimisations, and where they run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omle_jax.base import compilation
from omle_jax.base.compilation import quick_jit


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


def test_an_option_that_xla_has_dropped_is_left_out(monkeypatch):
    monkeypatch.setitem(compilation._CPU_OPTIONS, "xla_cpu_no_longer_there", True)
    monkeypatch.setattr(compilation, "_known_options", compilation._known_options.__wrapped__)
    assert quick_jit(cube)(np.array(2.0)) == 8
    assert "xla_backend_optimization_level" in compilation._known_options()
