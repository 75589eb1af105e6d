"""From a JAX key to the host's random numbers, which cost no compilation."""

from typing import Any

import jax
import numpy as np

from omle_jax.base.checks import check_key


def seed_of(key: Any) -> np.ndarray:
    """The key's bits."""
    return np.asarray(jax.random.key_data(check_key(key)))


def generator(key: Any, *salt: int) -> np.random.Generator:
    """A NumPy generator. Each `salt` gives another stream from the same key."""
    return np.random.default_rng([*seed_of(key).tolist(), *salt])
