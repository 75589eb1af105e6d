"""Episodes as codes into a model's tables, matched by their labels and checked."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from omle_jax.base.arrays import AnyArray, float_type, is_traced, namespace, replaced, summed, take
from omle_jax.data.columns import TERMINATED, UNSEEN, Columns
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.inference.tables import Tables, coded_channels, tables_of
from omle_jax.model.core import channels_of
from omle_jax.model.covariates import Effects, rows_by_step
from omle_jax.model.emissions import Emission
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Covariate, Labels, Spaces, nearest_reward, positions, show

_FREE_PADDING = 2**16  # steps, which cost less than compiling for another shape


class Numbers(NamedTuple):
    """What episodes hold besides codes, in a model's order. Each may be None.

    Attributes:
        readings: `[N, L + 1, K]` twice: the measurements, with NaN for a blank, and what their
            rounding left over.
        covariates: The same for the covariates.
        log_emissions: A caller's own log-probability of each observation in each state.
    """

    readings: Any = None
    covariates: Any = None
    log_emissions: Float[AnyArray, "N L+1 S"] | None = None


class Coded(eqx.Module):
    """Episodes in a model's indices. A model with channels has a code for each, on a last axis.

    `encode` pads with action 0 and the code for nothing observed; the kernels ignore the padding.
    They take no `numbers`, which `kernel_inputs` turns into tables.
    """

    first: Int[AnyArray, "N *channels"]
    symbols: Int[AnyArray, "N L *channels"]
    actions: Int[AnyArray, "N L"]
    steps: Int[AnyArray, " N"]
    numbers: Numbers | None = None

    def padded(self, extra: int) -> "Coded":
        """With room for so many more actions."""

        def pad(leaf: Any) -> Any:
            return namespace(leaf).pad(leaf, [(0, 0), (0, extra), (0, 0)][: leaf.ndim])

        symbols, actions, numbers = jax.tree.map(pad, (self.symbols, self.actions, self.numbers))
        return Coded(self.first, symbols, actions, self.steps, numbers)


class Process(eqx.Module):
    """All that scoring needs of a model whose endings and rewards are symbols.

    Attributes:
        measurements: For each, its distributions before the first action, if any, and after.
        shared: Whether those are the same at every step.
    """

    tables: Tables
    measurements: tuple[tuple[Any, Any], ...]
    effects: Effects | None
    covariates: tuple[Covariate, ...] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)

    def __init__(self, model: POMDP) -> None:
        self.tables, self.effects = tables_of(model), model.effects
        self.measurements = tuple((c.first, c.later) for c in channels_of(model) if c.measured)
        self.covariates = model.spaces.covariates or ()
        self.shared = model.emission_given == "state" and model.stationary


def kernel_inputs(process: Process, coded: Coded) -> tuple[Tables, Coded]:
    """One model and some episodes as the kernels take them: with only rows and indices.

    A measurement is a row of `evidence`, and so is what covariates do to the first state. Where
    they drive the moves, each step is an action with a table of its own.
    """
    tables, effects, numbers = process.tables, process.effects, coded.numbers
    if numbers is None:
        return tables, coded
    xp, (count, length) = namespace(process, coded), coded.actions.shape
    coded, states, evidence = replaced(coded, numbers=None), len(tables.initial), []
    if numbers.log_emissions is not None:
        evidence.append(xp.moveaxis(numbers.log_emissions, -1, 0))
    for place, (first, later) in enumerate(process.measurements):
        value, rest = (part[None, ..., place] for part in numbers.readings)
        if process.shared:
            score = log_densities if later.offset is None else _summed_at_once
            evidence.append(score(later[0, 0, 0, :, None, None], value, rest))
            continue
        step = xp.minimum(xp.arange(length), later.shape[0] - 1)[None]
        kinds = later[step, xp.clip(coded.actions, 0, later.shape[1] - 1), 0]
        kinds = jax.tree.map(lambda leaf: xp.moveaxis(leaf, -1, 0), kinds)
        opening = (later[0, 0, 0] if first is None else first)[:, None, None]
        parts = (opening, slice(1)), (kinds, slice(1, None))
        logs = [log_densities(own, value[..., at], rest[..., at]) for own, at in parts]
        evidence.append(xp.concatenate(logs, -1))

    if effects is not None and "initial" in effects.slopes:
        terms = effects.terms(process.covariates, "initial", *take(numbers.covariates, np.s_[:, 0]))
        rows = rows_by_step(effects, "initial", tables.initial[None, None], terms, 0 * coded.steps)
        evidence.append(xp.pad(logarithm(rows[0])[..., None], ((0, 0), (0, 0), (0, length))))
        tables = replaced(tables, initial=xp.ones_like(tables.initial))
    if effects is not None and "transition" in effects.slopes and length:
        values = take(numbers.covariates, np.s_[:, :-1])
        terms = effects.terms(process.covariates, "transition", *values).reshape(count * length, -1)
        taken = xp.clip(coded.actions.ravel(), 0, tables.transition.shape[1] - 1)
        rows = rows_by_step(effects, "transition", tables.transition[0], terms, taken)
        emission = tables.emission if tables.emission.shape[1] == 1 else tables.emission[:, taken]
        tables = replaced(tables, transition=xp.moveaxis(rows, -1, 0)[None], emission=emission)
        coded = replaced(coded, actions=xp.arange(len(taken), dtype=np.int32).reshape(count, -1))
    if evidence:
        total = xp.broadcast_to(sum(evidence[1:], evidence[0]), (states, count, length + 1))
        tables = replaced(tables, evidence=total.astype(tables.initial.dtype))
    return tables, coded


def log_densities(kinds: Any, value: Any, remainder: Any) -> Any:
    """What an `Emission` makes of readings: 0 for a blank."""
    xp, blank = namespace(kinds, value), value != value
    logs = kinds.log_prob(xp.where(blank, 0, value), remainder)
    return xp.where(blank, 0, logs if kinds.offset is None else logs + kinds.offset)


@jax.custom_vjp
def _summed_at_once(kinds: Any, value: Any, remainder: Any) -> Any:
    """`log_densities` of `[S, 1, 1]` distributions, for a fit. Its gradient adds up terms as
    it makes them, where JAX's own stores each and takes twice as long."""
    return log_densities(kinds, value, remainder)


def _sums(given: tuple, weights: Any) -> tuple:
    leaves, tree = jax.tree.flatten(given[0])

    def term(place: int) -> Any:
        def moved(leaf: Any) -> Any:
            kinds = jax.tree.unflatten(tree, [*leaves[:place], leaf, *leaves[place + 1 :]])
            return log_densities(kinds, *given[1:])

        terms = weights * jax.jvp(moved, (leaves[place],), (0 * leaves[place] + 1,))[1]
        folded = summed(terms.reshape(len(terms), math.gcd(terms[0].size, 8), -1), 1)
        return folded.sum(1)[:, None, None]

    return jax.tree.unflatten(tree, list(map(term, range(len(leaves))))), None, None


_summed_at_once.defvjp(lambda *given: (log_densities(*given), given), _sums)


def logarithm(values: Any) -> Any:
    """-inf at 0, with no warning, and with a gradient of 0 there."""
    xp = namespace(values)
    return xp.where(values > 0, xp.log(xp.where(values > 0, values, 1)), -np.inf)


def length_groups(steps: np.ndarray) -> list[np.ndarray]:
    """The episodes' places, in a few groups that can each be padded without much waste."""
    sizes = np.asarray(steps, np.int64) + 1
    groups, rest = [], np.arange(len(sizes))
    while len(rest) * (longest := sizes[rest].max()) > 2 * sizes[rest].sum() + _FREE_PADDING:
        long = 4 * sizes[rest] > longest
        if long.all():
            break
        groups.append(rest[long])
        rest = rest[~long]
    return [rest, *groups[::-1]]


def encode_groups(data: Episodes, model: POMDP) -> list[tuple[np.ndarray, Coded]]:
    """`encode` for each of the `length_groups`, with its episodes' places."""
    check_episodes(data)
    groups = [np.arange(len(data))] if is_traced(data) else length_groups(data.steps)
    if len(groups) == 1:
        return [(groups[0], encode(data, model))]
    return [(own, _Encoder(data[own].trimmed(), model, (data, own)).coded()) for own in groups]


def encode(data: Any, model: POMDP, log_emissions: Any = None) -> Coded:
    """Match episodes to a model by value, checking them unless they are traced.

    `log_emissions` take the place of their observations, and then they may be left out.
    """
    if log_emissions is None:
        check_episodes(data)
        return _Encoder(data, model).coded()
    logs = jax.numpy.asarray(log_emissions) if is_traced(log_emissions) else np.array(log_emissions)
    if data is None and logs.ndim == 3:
        if len(model.spaces.actions) > 1:
            raise ValueError("the model has several actions, so pass the episodes that took them")
        data = Episodes.from_sequences(list(np.full(logs.shape[:2], -1)))
    check_episodes(data)
    if logs.shape != (shape := (len(data), data.width + 1, model.states)):
        raise ValueError(
            f"log_emissions has shape {list(logs.shape)}, but must be [N, L + 1, S] = {list(shape)}"
        )
    encoder = _Encoder(data, model)
    logs = logs[:, : encoder.width + 1]
    inside = (np.arange(encoder.width + 1)[None] <= data.steps[:, None])[..., None]
    logs = namespace(logs, inside).where(inside, logs, 0).astype(float_type())
    encoder.refuse(~(logs < np.inf).all(-1), lambda _: "log_emissions holds NaN or infinity")
    return encoder.coded(logs)


class _Encoder:
    """One set of episodes under one model. They may be `among` others, at some places."""

    def __init__(self, data: Any, model: POMDP, among: tuple[Episodes, Any] | None = None) -> None:
        self.data, self.model = data, model
        self.name = data.name if among is None else lambda n: among[0].name(among[1][n])
        self.xp, self.width = namespace(data), data.width
        if not model.stationary and model.horizon is not None and data.width > model.horizon:
            limit = f"but the model changes with the step and covers only {model.horizon}"
            if is_traced(data):
                raise ValueError(f"the episodes are padded to {data.width} actions, {limit}")
            if (most := data.steps.max()) > model.horizon:
                raise ValueError(f"{self.name(data.steps.argmax())} has {most} actions, {limit}")
            self.width = model.horizon
        self.columns: Columns = data.padded().each(
            lambda values, extra, _: self.xp.asarray(values)[:, : self.width + extra]
        )
        self.steps = self.xp.asarray(data.steps)
        self.inside = self.xp.arange(self.width)[None] < self.steps[:, None]

    def refuse(self, wrong: Any, message: Callable[[Any], str]) -> None:
        """Raise what `message` says of the first `[episode, step]` that is wrong."""
        if not is_traced(wrong) and wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            raise ValueError(f"{self.name(int(at[0]))}, step {at[1]}: {message(at)}")

    def coded(self, log_emissions: Any = None) -> Coded:
        xp, spaces, channels = self.xp, self.model.spaces, coded_channels(self.model)
        # Small integers keep a hundred million steps in a few hundred megabytes.
        most = max(len(spaces.actions), *(math.prod(codes.digits) for _, codes in channels))
        kind, shape = np.min_scalar_type(-most - 2), (len(self.steps), self.width + 1)
        places = None if log_emissions is not None else self._places()
        first, symbols = [], []
        for own, (sizes, digits) in channels:
            seen = xp.full(shape, digits[0] - 1, kind)
            if own.labels is not None and places is not None:
                seen = self._observations(own.name, own.labels, places, kind)
                seen = xp.where(seen < 0, sizes[0], seen)
            codes = seen[:, 1:]
            if digits[1] > sizes[1]:
                codes = codes * digits[1] + self._rewards().astype(kind)
            if digits[2] > sizes[2]:
                endings = (self.data.endings == TERMINATED) * 1 + (self.data.endings == UNSEEN) * 2
                last = xp.arange(self.width)[None] == self.steps[:, None] - 1
                codes = codes * 3 + xp.where(last, endings.astype(kind)[:, None], 0)
            first.append(seen[:, 0])
            symbols.append(xp.where(self.inside, codes, math.prod(digits) - 1))
        own_actions = self.data.spaces.actions
        taken = self._matched("action", self.columns.actions, own_actions, spaces.actions, kind)
        numbers = Numbers(self._readings(places), self._covariates(), log_emissions)
        opening, later = (
            own[0] if spaces.channels is None else xp.stack(own, -1) for own in (first, symbols)
        )
        given = numbers if jax.tree.leaves(numbers) else None
        return Coded(opening, later, xp.where(self.inside, taken, 0), self.steps, given)

    def _places(self) -> dict[Any, Any]:
        """For each of the model's channels, the name of the episodes' own."""
        ours, theirs = self.data.spaces, self.model.spaces
        own, wanted = list(dict(ours.channels or ())), list(dict(theirs.channels or ()))
        # A lone measurement that was never given a name stands for any other.
        lone = len(own) == len(wanted) == 1 and "observation" in own + wanted and theirs.measured
        places = dict(zip(wanted, own if lone else wanted, strict=True))
        measured = {places[name] for name in theirs.measured}
        if set(own) != set(places.values()) or measured != set(ours.measured):
            raise ValueError(
                f"the channels differ: the episodes have {_described(ours)} and the model has "
                f"{_described(theirs)}; read the episodes with like=model"
            )
        if not self.model.first_seen:
            seen = (self.columns.observations[:, :1] >= 0).reshape(len(self.steps), 1, -1).any(-1)
            early = "there is an observation, but the model emits none before the first action"
            self.refuse(seen, lambda _: f"{early} (use -1)")
        return places

    def _observations(self, name: Any, labels: Labels, places: dict[Any, Any], kind: Any) -> Any:
        seen, spaces = self.columns.observations, self.model.spaces
        if name is not None:
            own = dict(self.data.spaces.channels)
            column = seen[..., list(own).index(name)]
            return self._matched(str(name), column, own[name], labels, kind)
        own = self.data.spaces.observations
        if not spaces.open_observations or own == range(0):
            return self._matched("observation", seen, own, labels, kind)
        # As for its policy, an observation that the model never met counts as not observed.
        found = np.array([*map(spaces.observation_index, own), -1], kind)
        return self.xp.asarray(found)[seen]

    def _matched(self, what: str, indices: Any, own: Labels, theirs: Labels, kind: Any) -> Any:
        if own == range(0):  # traced indices, of a number that is not known
            return self.xp.where(indices < len(theirs), indices, -1).astype(kind)
        found, among = positions(own, theirs), f"is not among the model's {show(theirs)}"
        if (found < 0).any():
            if is_traced(indices):
                raise ValueError(
                    f"the episodes' spaces: {what} {own[int(found.argmin())]!r} {among}"
                )
            unknown = np.append(found < 0, False)[indices]
            self.refuse(unknown, lambda at: f"{what} {own[indices[at]]!r} {among}")
        if (found == np.arange(len(found))).all():
            return indices.astype(kind)
        return self.xp.asarray(np.append(found, -1).astype(kind))[indices]

    def _rewards(self) -> Any:
        spaces, paid = self.model.spaces, self.columns.rewards
        values = spaces.rewards or ()
        if paid is None:
            return self.xp.full(self.inside.shape, len(values))
        index, declared = nearest_reward(paid, values)
        among = f"is not among the model's {show(values)}"
        if spaces.open_rewards:  # as for its policy, any reward counts as the nearest
            declared = self.xp.isfinite(paid)
        elif is_traced(paid):
            possible = np.asarray(self.data.spaces.rewards or ())
            for unknown in possible[~nearest_reward(possible, values)[1]]:
                raise ValueError(f"reward {unknown:g} {among}")
        wrong = self.inside & ~declared & (paid == paid)
        self.refuse(wrong, lambda at: f"reward {paid[at]:g} {among}")
        return self.xp.where(declared, index, len(values))

    def _readings(self, places: dict[Any, Any] | None) -> Any:
        measured = [own for own in channels_of(self.model) if own.measured]
        if not measured:
            return None
        if places is None:
            blank = np.full((len(self.steps), self.width + 1, len(measured)), np.nan, float_type())
            return blank, np.zeros_like(blank)
        order = [list(self.data.spaces.measured).index(places[own.name]) for own in measured]
        values = self.columns.measurements[..., order]
        for place, own in enumerate(() if is_traced(values) else measured):
            self._check_readings(own.name, own.later, values[..., place])
        return self._in_two_parts(values, order)

    def _check_readings(self, name: Any, kind: Emission, values: np.ndarray) -> None:
        large = np.abs(values) > np.finfo(float_type()).max / 4
        self.refuse(large, lambda at: f"{name} is {values[at]:g}, too large for {float_type()}")
        wrong = ~np.isnan(values) & ~kind.supports(values)
        self.refuse(wrong, lambda at: f"{name} is {values[at]:g}, which is not {kind.support}")

    def _covariates(self) -> Any:
        wanted, own = self.model.spaces.covariates, self.data.spaces.covariates or ()
        if wanted is None:
            return None
        names, columns = [covariate.name for covariate in own], []
        for name, levels, _ in wanted:
            if name not in names or (levels is None) != (own[names.index(name)].levels is None):
                what = "labels" if levels else "numbers"
                raise ValueError(
                    f"the model needs the covariate {name!r}, as {what}, and the episodes have "
                    f"{show(names)}; read them with like=model"
                )
            column, theirs = self.columns.covariates[..., names.index(name)], own[names.index(name)]
            if levels is not None:
                counted = self.xp.arange(self.width + 1)[None] <= self.steps[:, None]
                indices = self.xp.where(counted, column.astype(np.int32), -1)
                column = self._matched(str(name), indices, theirs.levels, levels, np.int32)
            columns.append(column)
        order = [len(self.data.spaces.measured) + names.index(name) for name, *_ in wanted]
        return self._in_two_parts(self.xp.stack(columns, -1), order)

    def _in_two_parts(self, values: Any, order: list[int]) -> tuple[Any, Any]:
        rounded, rest = values.astype(float_type()), self.columns.remainders
        exact = rest is None or (values.dtype == float_type() == np.float64)
        return rounded, self.xp.zeros_like(rounded) if exact else rest[..., order]


def _described(spaces: Spaces) -> str:
    kinds = {name: f" ({distribution})" for name, distribution in spaces.measured.items()}
    parts = [repr(name) + kinds.get(name, "") for name, _ in spaces.channels or ()]
    return f"the channels [{', '.join(parts)}]" if parts else "none"
