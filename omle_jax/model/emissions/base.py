"""What a kind of measurement says about itself. Categorical channels are plain tables."""

import abc
from types import ModuleType
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np

from omle_jax.base.arrays import AnyArray, is_traced


class Emission(eqx.Module):
    """A distribution of readings for each state. Its arrays have one shape, and broadcast.

    Methods run in NumPy unless something is traced. A reading comes in two parts, `value` and the
    `remainder` that the working precision rounds off, so that a large offset costs no digits.

    Attributes:
        distribution: Its name in `read_episodes(distribution=)` and in saved files.
        arguments: The constructor's arguments, which are attributes too. Each has a coordinate.
        support: The readings that it takes, in words.
        offset: If given, it is added to each reading's score. A fit takes the readings' unit out of
            its scores with it, and its gradient is the expected number of readings.
    """

    distribution: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]
    support: ClassVar[str] = "a finite number"

    offset: AnyArray | None = eqx.field(default=None, kw_only=True)

    @classmethod
    def supports(cls, values: np.ndarray) -> np.ndarray:
        """Which of these readings can occur."""
        return np.isfinite(values)

    @classmethod
    @abc.abstractmethod
    def covering(cls, values: np.ndarray) -> tuple[Self, np.ndarray]:
        """One distribution for all of a log's readings, and the least coordinates of any fit."""

    @abc.abstractmethod
    def log_prob(self, value: AnyArray, remainder: AnyArray = 0.0) -> AnyArray:
        """The log-probability or log-density of a reading. It is always finite."""

    @abc.abstractmethod
    def cdf(self, value: AnyArray, remainder: AnyArray = 0.0) -> AnyArray:
        """The probability of a reading of at most `value`."""

    @abc.abstractmethod
    def sample(self, uniform: AnyArray) -> AnyArray:
        """The readings at these quantiles, which makes draws of uniform numbers."""

    @property
    @abc.abstractmethod
    def mean(self) -> AnyArray:
        """The expected reading."""

    @property
    @abc.abstractmethod
    def coordinates(self) -> AnyArray:
        """`[..., arguments]`, the parameters as numbers that may take any value."""

    @abc.abstractmethod
    def at(self, coordinates: AnyArray) -> Self:
        """The distributions that have these coordinates."""

    @property
    @abc.abstractmethod
    def errors(self) -> AnyArray:
        """Each coordinate's standard error from one reading. The coordinates are orthogonal."""

    @abc.abstractmethod
    def updated(self, score: AnyArray) -> AnyArray:
        """EM's step: the likeliest coordinates, given the weighted mean over the readings of the
        gradient of `log_prob` by the coordinates, times `errors`."""

    @abc.abstractmethod
    def estimated(self, values: np.ndarray) -> np.ndarray:
        """The likeliest coordinates of a single distribution for these readings."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its arrays."""
        return jax.tree.leaves(self)[0].shape

    @property
    def parameters(self) -> dict[str, AnyArray]:
        """The keywords that make it again."""
        return {name: getattr(self, name) for name in self.arguments}

    def __getitem__(self, index: Any) -> Self:
        convert = jax.numpy.asarray if is_traced(self, index) else np.asarray
        return jax.tree.map(lambda leaf: convert(leaf)[index], self)

    def __repr__(self) -> str:
        parts = (f"{name}={values}" for name, values in self.parameters.items())
        return f"{type(self).__name__}({', '.join(parts)})"


def special(*values: Any) -> ModuleType:
    """SciPy's special functions, or JAX's if a value is traced."""
    if is_traced(values):
        return jax.scipy.special
    import scipy.special

    return scipy.special


def normal(uniform: AnyArray) -> AnyArray:
    """Standard normal draws from uniform ones. Those of exactly 0 or 1 stay finite."""
    edge = np.finfo(uniform.dtype).epsneg
    return special(uniform).ndtri(uniform.clip(edge, 1 - edge))
