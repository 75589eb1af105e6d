"""A condition that stays a branch under `vmap`."""

import jax
from jaxtyping import Array, Bool


def everywhere(flags: Array) -> Bool[Array, ""]:
    """Whether all flags hold, across any `vmap` too, under which `cond` would run both sides."""
    return _across_maps(flags.all())


@jax.custom_batching.custom_vmap
def _across_maps(flag: Array) -> Array:
    return flag


@_across_maps.def_vmap
def _(_size: int, _batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return everywhere(flags), False
