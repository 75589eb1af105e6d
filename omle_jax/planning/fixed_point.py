"""The linear system behind the value of a controller with cycles, under JAX's transformations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, ArrayLike

from omle_jax.base.arrays import contract

# Up to this many unknowns the matrix is formed and inverted.
DIRECT_UP_TO = 256


def fixed_point(later: Callable[[Array], Array], paid: Array, discount: ArrayLike) -> Array:
    """The `v` with `v = paid + later(v)`, where `later` is linear and contracts by `discount`.

    Derivatives come from the transposed system, so no iteration is stored. A traced discount of 1,
    which cannot be refused, gives NaN.
    """
    paid = jnp.where(jnp.less(discount, 1), paid, jnp.nan)

    def system(values: Array) -> Array:
        return values - later(values)

    def solve(system: Callable[[Array], Array], right: Array) -> Array:
        rounding = 4 * jnp.finfo(right.dtype).eps
        values = gmres(system, right, tol=rounding, restart=30, maxiter=8)[0]
        values = jnp.where(jnp.isfinite(values), values, 0)

        # GMRES can stall. The series of the residual always converges, so it finishes the work.
        def unsettled(state: tuple[Array, Array]) -> Array:
            return jnp.abs(state[1]).max() > rounding * jnp.abs(state[0]).max()

        def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return state[0] + state[1], state[1] - system(state[1])

        start = add_term((values, right - system(values)))
        return jax.lax.while_loop(unsettled, add_term, start)[0]

    if paid.size > DIRECT_UP_TO:
        return jax.lax.custom_linear_solve(system, paid, solve, solve)
    units = jnp.eye(paid.size, dtype=paid.dtype).reshape(-1, *paid.shape)
    matrix = jax.vmap(system)(units).reshape(paid.size, paid.size).T
    # One inverse serves the derivative too. Two batched LAPACK solves that do not depend on each
    # other can each wait for the other's thread, and then never return.
    inverse = jnp.linalg.inv(jax.lax.stop_gradient(matrix))

    def by(pattern: str) -> Callable[[Callable[[Array], Array], Array], Array]:
        return lambda _, right: contract(pattern, inverse, right.ravel()).reshape(right.shape)

    return jax.lax.custom_linear_solve(system, paid, by("ij,j->i"), by("ji,j->i"))
