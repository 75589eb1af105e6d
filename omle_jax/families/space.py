"""The set of models that a fit or a search ranges over."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from omle_jax.analysis.projection import lifted, meets
from omle_jax.analysis.revealing import check_alpha, grams
from omle_jax.base.arrays import float_type, replaced
from omle_jax.base.checks import check_count, check_distributions, check_memory
from omle_jax.inference.batch import Batch, total_log_likelihood
from omle_jax.inference.sharding import largest
from omle_jax.model.episodes import Episodes
from omle_jax.model.family import Rows, SoftmaxFamily, all_free, blank_model, rows_of
from omle_jax.model.pomdp import POMDP, Reward, with_task
from omle_jax.model.spaces import Spaces
from omle_jax.model.symbols import emitting

# One model's parameters, or several models' stacked on a first axis.
Parameters = Any


class ModelSpace(eqx.Module):
    """Models of one shape, the task that they are valued in, and the α that they must meet.

    A tabular space has `free`, and its parameters are the probability tables themselves. Any other
    has `family`, and its parameters are that module's floating-point arrays.

    Attributes:
        origin: The parameters of the model that was given, or of a uniform one.
        template: That model.
        rewards: The values through which hidden rewards are seen, if they are.
        factored: The actions whose emission rows are held to be products; see `factors.py`.
    """

    origin: Parameters
    template: POMDP
    free: Rows | None
    family: Any
    rewards: tuple[float, ...] | None = eqx.field(static=True)
    alpha: Float[np.ndarray, ""] | None = None
    window: int = eqx.field(static=True, default=1)
    horizon: int | None = eqx.field(static=True, default=None)
    discount: float = eqx.field(static=True, default=1.0)
    reward: Any = None
    factored: Bool[np.ndarray, "*steps A"] | None = None

    @property
    def tabular(self) -> bool:
        """Whether the parameters are the tables, so that EM and the projection apply."""
        return self.free is not None

    def model(self, parameters: Parameters) -> POMDP:
        """The model as the user knows it, with the task if there is one."""
        return self._in_task(self._bare(parameters))

    def public(self, parameters: Parameters) -> POMDP:
        """`model`, with its arrays on the device like those of any other `POMDP`."""
        arrays, rest = eqx.partition(self.model(parameters), eqx.is_array)
        return eqx.combine(jax.device_put(arrays), rest)

    def seen(self, parameters: Parameters) -> POMDP:
        """The model as a learner sees it, emitting whole symbols."""
        return self._in_task(emitting(self._bare(parameters), self.rewards))

    def log_likelihood(self, stack: Parameters, batch: Batch) -> Float[Array, " M"]:
        """The batch's log-likelihood under each of a stack of parameters."""
        # Without the task, whose horizon may be shorter than the episodes.
        models = jax.vmap(lambda parameters: emitting(self._bare(parameters), self.rewards))(stack)
        return total_log_likelihood(models, batch)

    def expected_counts(self, stack: Rows, batch: Batch) -> tuple[Float[Array, " M"], Rows]:
        """Log-likelihoods, and EM's expected counts, which are parameter times gradient."""
        scores, backward = jax.vjp(lambda stack: self.log_likelihood(stack, batch), stack)
        return scores, jax.tree.map(jnp.multiply, stack, backward(jnp.ones_like(scores))[0])

    def lift(self, rows: Rows, counts: Rows) -> tuple[Rows, Bool[Array, ""]]:
        """A few steps of the projection, and whether they reached the α-revealing set."""
        if self.alpha is None or self.free is None:
            return rows, jnp.array(True)
        model, sigma = lifted(self._bare(rows), self.free, counts, self.alpha, self.window, 4, 1.02)
        return rows_of(model), meets(sigma, self.alpha)

    def shortfall(self, parameters: Parameters) -> tuple[Float[Array, ""], Bool[Array, ""]]:
        """A penalty for revealing less than α, and whether the model is valid and meets α."""
        model = self._bare(parameters)
        # A user's parameters may leave the simplex, where a "likelihood" can exceed any real one.
        valid = jnp.array(
            [
                (t >= 0).all() & (jnp.abs(t.sum(-1) - 1) < 1e-3).all()
                for t in rows_of(model).values()
            ]
        ).all()
        if self.alpha is None:
            return jnp.zeros((), model.initial.dtype), valid
        gram = grams(emitting(model, self.rewards), self.window)
        sigmas = jnp.sqrt(jnp.maximum(jnp.linalg.eigvalsh(gram), 1e-8))
        penalty = (jnp.maximum(1.05 - sigmas / self.alpha, 0) ** 2).sum()
        return penalty, valid & meets(sigmas.min(), self.alpha)

    def _bare(self, parameters: Parameters) -> POMDP:
        if self.tabular:
            return replaced(self.template, **parameters)
        return eqx.combine(parameters, self.family)()

    def _in_task(self, model: POMDP) -> POMDP:
        if self.horizon is None:
            return model
        return with_task(model, self.horizon, self.discount, self.reward)


def default_emission(spaces: Spaces, first_seen: bool) -> str:
    """The smallest emission form that can hold the truth.

    A reward that is a symbol often depends on the state left, so it needs "move". Otherwise it is
    the papers' "state" if the first observation is seen, and "action" if it is not.
    """
    return "move" if spaces.rewards is not None else "state" if first_seen else "action"


def check_class(states: Any, stationary: bool, emission_given: Any, family: Any) -> None:
    """Refuse a model class that is described twice, or not at all."""
    if family is None:
        if states is None:
            raise ValueError("pass states=, the number of hidden states, or a model family=")
        check_count("states", states)
    elif states is not None or emission_given is not None or not stationary:
        raise ValueError(
            "family= replaces states=, stationary= and emission_given=; pass one or the other"
        )
    elif not callable(family) or not isinstance(family, eqx.Module):
        raise ValueError("family must be an equinox.Module whose call returns a POMDP")


def model_space(
    spaces: Spaces,
    first_seen: bool,
    length: int,
    *,
    states: int | None,
    stationary: bool,
    emission_given: Any,
    family: Any,
) -> ModelSpace:
    """The models that a user's arguments describe, for episodes of at most `length` actions."""
    check_class(states, stationary, emission_given, family)
    if family is None:
        form = emission_given or default_emission(spaces, first_seen)
        steps = None if stationary else max(length, 1)
        return around(blank_model(spaces, states or 0, form, first_seen, steps), spaces)
    model = family()
    if not isinstance(model, POMDP):
        raise ValueError(f"calling the family must return a POMDP, not a {type(model).__name__}")
    for name, table in rows_of(model).items():
        check_distributions(f"the family's {name}", np.asarray(table))
    if type(family) is SoftmaxFamily:
        return around(model, spaces, family.free)
    parameters, rest = eqx.partition(family, eqx.is_inexact_array)
    if not jax.tree.leaves(parameters):
        raise ValueError(
            "the family has nothing to learn: make its parameters floating-point arrays"
        )
    parameters = jax.tree.map(lambda leaf: np.asarray(leaf, float_type()), parameters)
    return ModelSpace(parameters, model, None, rest, spaces.rewards)


def around(model: POMDP, spaces: Spaces, free: Rows | None = None) -> ModelSpace:
    """The tabular space of a model's shape, with that model as its origin."""
    origin = {name: np.asarray(table) for name, table in rows_of(model).items()}
    return ModelSpace(origin, model, free or all_free(model), None, spaces.rewards)


def space_for(
    data: Episodes, length: int = 0, mesh: Mesh | None = None, **model_class: Any
) -> ModelSpace:
    """`model_space` for logged episodes. Step-dependent tables cover at least `length` actions."""
    seen, longest = largest(mesh, int(np.max(data.observations[:, 0]) >= 0), int(data.steps.max()))
    return model_space(data.spaces, bool(seen), max(length, longest), **model_class)


def constrained(space: ModelSpace, alpha: float, window: int) -> ModelSpace:
    """Only the α-revealing models of a space. An α of 0 keeps them all."""
    check_alpha(alpha, window, emitting(space.template, space.rewards))
    grams(space.template, window)  # refuses a window that is longer than the model
    return replaced(space, alpha=np.asarray(alpha, float_type()) if alpha else None, window=window)


def valued(
    space: ModelSpace, horizon: int | None, discount: float | None, reward: Reward | None
) -> ModelSpace:
    """The space with a task, in which its models can be planned."""
    model = with_task(space.template, horizon, discount, reward)
    table = None if reward is None else np.asarray(model.reward)
    return replaced(space, horizon=model.horizon, discount=model.discount, reward=table)


def check_size(space: ModelSpace, starts: int) -> None:
    """Refuse a search whose tables, with their gradients and history, cannot fit in memory."""
    model = space.template
    entries = sum(table.size for table in rows_of(model).values())
    if model.emission_given == "move" or model.states <= 16:
        entries += model.transition.size * model.spaces.symbols
    check_memory(
        f"a search over {model.states:,} states from {starts} starts", 100.0 * entries * starts
    )
