"""What the hidden states were, given episodes: filtering, smoothing, Viterbi and prediction.

Beliefs are computed in plain floats, and again in `Wide` numbers where the plain ones may have lost
a state to underflow. Viterbi's algorithm adds logarithms, which cannot.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from omle_jax.base.arrays import at_step, contract, is_traced, summed
from omle_jax.base.compilation import quick_jit
from omle_jax.data.episodes import Episodes
from omle_jax.inference.encoding import Coded, encode
from omle_jax.inference.tables import Tables, by_code, tables_of
from omle_jax.inference.xla.exact import first_factors, step_factors
from omle_jax.inference.xla.guards import everywhere, in_bounds, rescaling, tiny, trusted
from omle_jax.inference.xla.wide import Wide
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.symbols import emitting, opening_emission, stacked, step_emission

_MOST_ENTRIES = 2**24  # of the operators that are in memory at once

Numbers = Any  # an array, or `Wide`


def filter_beliefs(model: POMDP, data: Episodes) -> Float[Array, "N L+1 S"]:
    """P(state at step t | everything up to and including observation t).

    Rows are 0 past an episode's end, and from an observation that the model rules out.
    """
    return _each(_filtered, model, data)


def smooth_beliefs(model: POMDP, data: Episodes, *, pairs: bool = False) -> Float[Array, "N ..."]:
    """P(state at step t | the whole episode), as `[N, L + 1, S]`.

    With `pairs`, P(states at t and t + 1 | the whole episode), as `[N, L, S, S]`. Rows are 0 past
    an episode's end, and throughout an episode that the model rules out.
    """
    return _each(_smoothed_pairs if pairs else _smoothed, model, data)


def viterbi(model: POMDP, data: Episodes) -> Int[Array, "N L+1"]:
    """The likeliest sequence of states, as indices into `model.state_labels`.

    It is -1 past an episode's end, and throughout an episode that the model rules out.
    """
    return _likeliest(*_encoded(model, data))


def predict(model: POMDP, data: Episodes) -> Float[Array, "N L+1 O"]:
    """P(observation t | everything before it, the action just taken included).

    To forecast, end an episode with the planned actions and unobserved steps. Rows are 0 past an
    episode's end, and at step 0 if the model emits nothing there. Channels are taken jointly.
    """
    return _each(_predicted, model, data)


class _Chain(eqx.Module):
    """One episode under one model: each step's operator, and the filter's beliefs."""

    model: POMDP
    episode: Coded
    operators: Numbers
    beliefs: Numbers
    inside: Bool[Array, " L+1"]


def _encoded(model: POMDP, data: Episodes) -> tuple[POMDP, Coded]:
    check_model(model)
    model = emitting(model)
    return model, encode(data, model)


def _by_episode(function: Callable, tables: Tables, coded: Coded) -> Any:
    """`function(episode, steps)` of each episode, where `steps` counts the padded actions."""
    episodes = in_bounds(coded, tables)
    steps = jnp.arange(episodes.actions.shape[1])
    size = _MOST_ENTRIES // (len(tables.initial) ** 2 * len(steps) * len(tables.channels))
    return jax.lax.map(lambda one: function(one, steps), episodes, batch_size=max(size, 1))


def _each(function: Callable[[_Chain], Array], model: POMDP, data: Episodes) -> Array:
    model, coded = _encoded(model, data)
    result, sound = _mapped(function, False, model, coded)

    def exact() -> Array:
        return _mapped(function, True, model, coded)[0]

    # Outside a trace, the exact version is compiled only if it is needed.
    if is_traced(sound):
        return jax.lax.cond(everywhere(sound), lambda: result, exact)
    return result if sound else exact()


@quick_jit
def _mapped(function: Callable, wide: bool, model: POMDP, coded: Coded) -> tuple[Array, Array]:
    """Every episode's result, and whether underflow cannot have changed any."""
    tables, length = by_code(tables_of(model)), coded.actions.shape[1]

    def one(episode: Coded, steps: Array) -> tuple[Array, Array]:
        later = jax.vmap(step_factors, (None, None, 0))(tables, episode, steps)
        start, operators = _product(first_factors(tables, episode), wide), _product(later, wide, 1)
        beliefs, totals = _filter(start, operators)
        inside = jnp.arange(len(steps) + 1) <= episode.steps
        chain = _Chain(model, episode, operators, beliefs, inside)
        result = function(chain)[: length + (function is not _smoothed_pairs)]
        return result, jnp.array(True) if wide else _sound(tables, beliefs, totals)

    results, sound = _by_episode(one, tables, coded)
    return results, sound.all()


def _sound(tables: Tables, beliefs: Float[Array, "L+1 S"], totals: Array) -> Bool[Array, ""]:
    """Either every state is so easily entered that nothing lost matters, or nothing was lost."""

    def least(values: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(values, f"int{jnp.finfo(values.dtype).bits}")
        return jnp.where(bits > 0, values, 1).min()  # subnormal values are positive too

    mixing = not tables.by_move and tables.transition.min() * totals.min() > 1 / trusted(totals)
    emitted = jnp.minimum(least(tables.first), least(tables.emission)) ** len(tables.channels)
    step = least(beliefs) * least(tables.transition)
    return mixing | (jnp.minimum(step, least(tables.initial)) * emitted > 2 * tiny(totals))


def _product(factors: Array, wide: bool, axis: int = 0) -> Numbers:
    if wide:
        return Wide.of(factors).prod(axis)
    return functools.reduce(jnp.multiply, jnp.unstack(factors, axis=axis))


def _ratio(part: Numbers, whole: Numbers) -> Numbers:
    return part / whole if isinstance(part, Wide) else part * rescaling(whole)[0]


def _floats(numbers: Numbers) -> Array:
    return numbers.value() if isinstance(numbers, Wide) else numbers


def _filter(start: Numbers, operators: Numbers) -> tuple[Numbers, Numbers]:
    def rescaled(mass: Numbers) -> tuple[Numbers, Numbers]:
        return _ratio(mass, mass.sum(0)), mass.sum(0)

    def step(before: tuple, operator: Numbers) -> tuple[tuple, tuple]:
        return rescaled((before[0][:, None] * operator).sum(0)), before

    last, earlier = jax.lax.scan(step, rescaled(start), operators)
    return jax.tree.map(lambda rest, end: jnp.concatenate([rest, end[None]]), earlier, last)


def _filtered(chain: _Chain) -> Array:
    return _floats(chain.beliefs) * chain.inside[:, None]


def _pairs(chain: _Chain) -> Float[Array, "L S S"]:
    def step(later: Array, inputs: tuple[Numbers, Numbers]) -> tuple[Array, Array]:
        joint = inputs[0][:, None] * inputs[1]
        pair = _floats(_ratio(joint, joint.sum(0)[None])) * later[None]
        return pair.sum(1), pair

    inputs = chain.beliefs[:-1], chain.operators
    return jax.lax.scan(step, _floats(chain.beliefs[-1]), inputs, reverse=True)[1]


def _smoothed(chain: _Chain) -> Array:
    singles = jnp.concatenate([_pairs(chain).sum(2), _floats(chain.beliefs[-1:])])
    return singles * chain.inside[:, None]


def _smoothed_pairs(chain: _Chain) -> Array:
    return _pairs(chain) * chain.inside[1:, None, None]


def _predicted(chain: _Chain) -> Array:
    model, actions = chain.model, chain.episode.actions
    transition, emission = (
        stacked(model.transition, 3),
        summed(summed(step_emission(model), -1), -1),
    )

    def ahead(step: Array, belief: Array, action: Array) -> Array:
        emitted = at_step(at_step(emission, step), action)
        return contract("s,st,sto->o", belief, at_step(transition, step)[action], emitted)

    later = jax.vmap(ahead)(jnp.arange(len(actions)), _floats(chain.beliefs[:-1]), actions)
    opening = opening_emission(model)
    first = 0 * later[0] if opening is None else contract("s,so->o", model.initial, opening)
    return jnp.concatenate([first[None], later]) * chain.inside[:, None]


@quick_jit
def _likeliest(model: POMDP, coded: Coded) -> Array:
    logs = jax.tree.map(lambda table: Wide.of(table).log(), by_code(tables_of(model)))
    stay = jnp.log(jnp.eye(model.states, dtype=logs.initial.dtype))

    def forward(scores: Array, operator: Array) -> tuple[Array, Array]:
        # Scores are kept near 0, or float32 would lose their differences in a long episode.
        paths = (scores - jnp.nan_to_num(scores.max(), neginf=0))[:, None] + operator
        return paths.max(0), paths.argmax(0)

    def one(episode: Coded, steps: Array) -> Array:
        later = jax.vmap(step_factors, (None, None, 0, None))(logs, episode, steps, stay)
        scores, origins = jax.lax.scan(
            forward, first_factors(logs, episode).sum(0), summed(later, 1)
        )
        first, rest = jax.lax.scan(
            lambda s, origin: (origin[s], s), scores.argmax(), origins, reverse=True
        )
        inside = jnp.arange(len(steps) + 1) <= episode.steps
        return jnp.where(inside & jnp.isfinite(scores.max()), jnp.append(first, rest), -1)

    return _by_episode(one, logs, coded)[:, : coded.actions.shape[1] + 1]
