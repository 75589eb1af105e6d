"""Models as functions of parameters."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from omle_jax.base.arrays import namespace, replaced
from omle_jax.base.checks import check_count, check_horizon, check_memory
from omle_jax.base.display import Summarised
from omle_jax.base.draws import generator
from omle_jax.model.emissions import Emission
from omle_jax.model.parameters import Tables, by_name, kinds_of, reals_of, rows_of, with_rows
from omle_jax.model.pomdp import POMDP, EmissionGiven, check_emission_given, check_model
from omle_jax.model.spaces import Spaces, as_labels

_LEAST = 1e-30  # stands in for a free probability of 0, which has no logit


class SoftmaxFamily(Summarised, eqx.Module):
    """Holds μ₁, T and O as softmax logits. Calling it gives the `POMDP`.

    Any `equinox.Module` whose call returns a `POMDP` is a family; this is the tabular one.

    Args:
        model: The model to start from. It gives the shapes, labels and rewards.
        known: Entries that keep the model's values, by table name ("initial", "transition",
            "emission", "first_emission"): True for a whole table, or a mask that broadcasts to it.
            With channels, the last two take True or a mapping by channel; a measurement's mask is
            over its states and then its parameters. Covariates move only the free entries.
        forbidden: Entries that are exactly 0, given in the same way.

    Attributes:
        logits: The parameters, by table name. Those of fixed entries have no effect. A
            measurement's are its distance from `model`, in the standard errors of one reading.
    """

    logits: dict[str, Array]
    free: dict[str, Array]
    template: POMDP

    def __init__(
        self,
        model: POMDP,
        *,
        known: Mapping[str, Any] | None = None,
        forbidden: Mapping[str, Any] | None = None,
    ) -> None:
        check_model(model)
        tables = {name: np.asarray(table) for name, table in rows_of(model).items()}
        reals = reals_of(model)
        kept = _masks("known", known, tables | reals)
        banned = _masks("forbidden", forbidden, tables)
        free = {name: ~kept[name] & ~banned[name] for name in tables}
        tables = {name: np.where(banned[name], 0, table) for name, table in tables.items()}
        for name, table in tables.items():
            stuck = ~free[name].any(-1) & (np.abs(table.sum(-1) - 1) > 1e-4)
            if stuck.any():
                raise ValueError(
                    f"row {np.argwhere(stuck)[0].tolist()} of {name} cannot sum to 1: it has no "
                    "entry that is neither known nor forbidden"
                )
        weights = {name: np.maximum(table, _LEAST) for name, table in tables.items()}
        self.template = jax.device_put(refilled(with_rows(model, tables), free, weights))
        self.template = replaced(self.template, discount=model.discount)
        self.logits = {name: jnp.asarray(np.log(table)) for name, table in weights.items()}
        self.logits |= {name: jnp.zeros_like(table) for name, table in reals.items()}
        self.free = jax.device_put(
            {name: mask & ~kept[name] for name, mask in with_reals(model, free).items()}
        )

    @classmethod
    def random(
        cls,
        *,
        states: int,
        actions: Any,
        observations: Any,
        key: jax.Array,
        horizon: int | None = None,
        stationary: bool = True,
        emission_given: EmissionGiven = "state",
        forbidden: Mapping[str, Any] | None = None,
    ) -> "SoftmaxFamily":
        """A family at a random model.

        `actions` and `observations` are labels or their number. For channels, `observations` maps
        each name to those.
        """
        actions = as_labels("actions", actions)
        if isinstance(observations, Mapping):
            channels = tuple((name, as_labels(name, own)) for name, own in observations.items())
            spaces = Spaces((), actions, channels=channels)
        else:
            spaces = Spaces(as_labels("observations", observations), actions)
        steps = None if stationary else horizon
        model = blank_model(spaces, states, emission_given, emission_given == "state", steps)
        if not stationary and horizon is None:
            raise ValueError("stationary=False needs a horizon")
        rng = generator(key)
        draws = {name: rng.exponential(size=t.shape) for name, t in rows_of(model).items()}
        model = refilled(model, all_free(model), draws)
        return cls(replaced(model, horizon=horizon and check_horizon(horizon)), forbidden=forbidden)

    def __call__(self) -> POMDP:
        def weights(logits: Array, free: Array) -> Array:
            top = jnp.where(free, logits, -jnp.inf).max(-1, keepdims=True)
            return jnp.exp(jnp.where(free, logits - jax.lax.stop_gradient(top), 0))

        arrays, rest = eqx.partition(self.template, eqx.is_array)
        template = eqx.combine(jax.lax.stop_gradient(arrays), rest)
        shares = {name: weights(self.logits[name], self.free[name]) for name in rows_of(template)}
        errors = {name: kind.errors for name, kind in kinds_of(template).items()}
        moved = {
            name: table + jnp.where(self.free[name], self.logits[name] * errors.get(name, 1), 0)
            for name, table in reals_of(template).items()
        }
        return with_rows(refilled(template, self.free, shares), moved)

    def _facts(self) -> dict[str, Any]:
        return self.template._facts()


def all_free(model: POMDP) -> Tables:
    """Masks under which every entry may change."""
    return {name: np.ones(table.shape, bool) for name, table in rows_of(model).items()}


def with_reals(model: POMDP, free: Tables) -> Tables:
    """Masks of the probabilities, with those of `reals_of` added: all but fixed entries' slopes."""
    masks = {name: np.ones(table.shape, bool) for name, table in reals_of(model).items()}
    for name in model.effects.slopes if model.effects else ():
        masks[f"{name}_slopes"] &= np.asarray(free[name])[..., None]
    return masks | free


def refilled(model: POMDP, free: Tables, weights: Tables) -> POMDP:
    """Share what each row's fixed entries leave among its free ones, in proportion to `weights`.

    A row whose weights are all 0 stays as it is.
    """
    xp = namespace(model, free, weights)

    def refill(table: Any, free: Any, weights: Any) -> Any:
        table, weights = xp.asarray(table), xp.where(free, weights, 0)
        left = xp.maximum(1 - xp.where(free, 0, table).sum(-1, keepdims=True), 0)
        total = weights.sum(-1, keepdims=True)
        share = weights * (left / xp.where(total > 0, total, 1))
        return xp.where(xp.asarray(free) & (total > 0), share, table).astype(table.dtype)

    tables = rows_of(model)
    return with_rows(model, {n: refill(tables[n], free[n], weights[n]) for n in tables})


def at_model(family: SoftmaxFamily, model: POMDP) -> SoftmaxFamily:
    """The family with its logits moved to a model of the same shapes."""
    xp = namespace(model)
    logits = {name: xp.log(xp.maximum(xp.asarray(t), _LEAST)) for name, t in rows_of(model).items()}
    reals = reals_of(model)
    template = jax.device_put(with_rows(family.template, reals)) if reals else family.template
    logits |= {name: xp.zeros_like(table) for name, table in reals.items()}
    template = replaced(template, discount=family.template.discount)
    return replaced(family, logits=logits, template=template)


def blank_model(
    spaces: Spaces,
    states: int,
    emission_given: Any,
    first_seen: bool,
    horizon: int | None,
    kinds: Mapping[Any, Emission] | None = None,
) -> POMDP:
    """A model of uniform rows, in which every state has the measurements' one distribution of
    `kinds`. With a horizon its tables change with the step. It has no covariates yet."""
    check_emission_given(emission_given)
    count, actions = check_count("states", states), len(spaces.actions)
    given = {"state": (count,), "action": (actions, count), "move": (actions, count, count)}
    steps = (horizon,) if horizon else ()
    emission_steps = (horizon + (emission_given == "state"),) if horizon else ()
    emits = (*emission_steps, *given[emission_given])
    plain = spaces.channels is None
    symbols = spaces.symbols if plain else sum(len(own) for _, own in spaces.emitted)
    moves = (*steps, actions, count, count)
    entries = np.prod(moves, dtype=float) + np.prod(emits, dtype=float) * symbols
    check_memory(f"a model of {count:,} states and {symbols:,} symbols", 64 * entries)

    def uniform(*shape: int) -> np.ndarray:
        return np.full(shape, 1 / shape[-1])

    emission: Any
    first: Any
    if plain:
        emission, first = uniform(*emits, symbols), uniform(count, len(spaces.observations))
    else:
        emission = {name: uniform(*emits, len(own)) for name, own in spaces.emitted}
        first = {name: uniform(count, len(own)) for name, own in spaces.channels or ()}
        measured = emits[: len(emits) - (emission_given == "move")]
        for name, kind in (kinds or {}).items():
            emission[name], first[name] = (
                jax.tree.map(lambda leaf, shape=shape: np.full(shape, leaf), kind)
                for shape in (measured, count)
            )
    model = POMDP(
        uniform(count),
        uniform(*moves),
        emission,
        first_emission=first if first_seen and emission_given != "state" else None,
        first_unseen=not first_seen,
        emission_given=emission_given,
        action_labels=spaces.actions,
        observation_labels=spaces.observations if plain else dict(spaces.channels or ()),
        reward_values=spaces.rewards,
        ends=spaces.ends,
    )
    return replaced(model, spaces=dataclasses.replace(spaces, covariates=None))


def by_table(argument: str, given: Any, tables: Tables) -> Iterator[tuple[str, Any]]:
    """A user's values by table, or by table and channel, under the names of `rows_of`."""
    if not isinstance(given, Mapping):
        raise ValueError(f'{argument} must be a mapping by table name, such as "emission"')
    for key, value in by_name(given).items():
        names = [name for name in tables if key in (name, name.partition("/")[0])]
        if not names:
            raise ValueError(f"{argument} names {key!r}, but the tables are {list(tables)}")
        yield from ((name, value) for name in names)


def _masks(argument: str, masks: Mapping[str, Any] | None, tables: Tables) -> Tables:
    result = {name: np.zeros(table.shape, bool) for name, table in tables.items()}
    for name, mask in by_table(argument, {} if masks is None else masks, tables):
        try:
            result[name] |= np.asarray(mask)
        except (TypeError, ValueError):
            raise ValueError(
                f"{argument}[{name!r}] must be True or a boolean mask that broadcasts to "
                f"{list(tables[name].shape)}"
            ) from None
    return result
