"""What the hidden states were, given episodes: filtering, smoothing, Viterbi and prediction."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from omle_jax.base.arrays import at_step, contract
from omle_jax.inference.encoding import Coded, Tables, encode, tables
from omle_jax.inference.scaling import reciprocal
from omle_jax.model.episodes import Episodes
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.symbols import emitting, step_emission

_MOST_ENTRIES = 2**24  # of the operators that are in memory at once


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
    return _each(_likeliest, model, data)


def predict(model: POMDP, data: Episodes) -> Float[Array, "N L+1 O"]:
    """P(observation t | everything before it, the action just taken included).

    To forecast, end an episode with the planned actions and unobserved steps. Rows are 0 past an
    episode's end, and at step 0 if the model emits nothing there.
    """
    return _each(_predicted, model, data)


def step_operator(table: Tables, step: Any, action: Any, symbol: Any) -> Float[Array, "S S"]:
    """P(symbol, s' | s, action) at one step."""
    emission = at_step(table.emission, step)
    emission = emission[action] if len(emission) > 1 else emission[0]
    return at_step(table.transition, step)[action] * emission[..., symbol]


def _each(function: Callable[[POMDP, Coded], Array], model: POMDP, data: Episodes) -> Array:
    check_model(model)
    model = emitting(model)
    return _mapped(function, model, encode(data, model))


@eqx.filter_jit
def _mapped(function: Callable[[POMDP, Coded], Array], model: POMDP, coded: Coded) -> Array:
    size = max(1, _MOST_ENTRIES // (model.states**2 * (coded.actions.shape[1] + 1)))
    coded = jax.tree.map(lambda leaf: leaf.astype(jnp.int32), coded)
    return jax.lax.map(lambda episode: function(model, episode), coded, batch_size=size)


def _parts(model: POMDP, episode: Coded) -> tuple[Float[Array, " S"], Float[Array, "L S S"], Array]:
    """P(o₀, s₀), each step's operator (the identity past the end), and which steps exist."""
    table, steps = tables(model), jnp.arange(len(episode.actions) + 1)
    inside = steps <= episode.steps
    operators = jax.vmap(step_operator, (None, 0, 0, 0))(
        table, steps[:-1], episode.actions, episode.symbols
    )
    operators = jnp.where(inside[1:, None, None], operators, jnp.eye(model.states))
    return table.initial * table.first[:, episode.first], operators, inside


def _beliefs(start: Float[Array, " S"], operators: Float[Array, "L S S"]) -> Float[Array, "L+1 S"]:
    def step(belief: Array, operator: Array) -> tuple[Array, Array]:
        mass = (belief[:, None] * operator).sum(0)
        return mass * reciprocal(mass.sum()), belief

    last, earlier = jax.lax.scan(step, start * reciprocal(start.sum()), operators)
    return jnp.concatenate([earlier, last[None]])


def _filtered(model: POMDP, episode: Coded) -> Array:
    start, operators, inside = _parts(model, episode)
    return _beliefs(start, operators) * inside[:, None]


def _posteriors(model: POMDP, episode: Coded) -> tuple[Array, Array]:
    start, operators, inside = _parts(model, episode)
    beliefs = _beliefs(start, operators)

    def step(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        joint = inputs[0][:, None] * inputs[1]
        pair = joint * reciprocal(joint.sum(0)) * later
        return pair.sum(1), pair

    pairs = jax.lax.scan(step, beliefs[-1], (beliefs[:-1], operators), reverse=True)[1]
    singles = jnp.concatenate([pairs.sum(2), beliefs[-1:]])
    return singles * inside[:, None], pairs * inside[1:, None, None]


def _smoothed(model: POMDP, episode: Coded) -> Array:
    return _posteriors(model, episode)[0]


def _smoothed_pairs(model: POMDP, episode: Coded) -> Array:
    return _posteriors(model, episode)[1]


def _likeliest(model: POMDP, episode: Coded) -> Array:
    start, operators, inside = _parts(model, episode)

    def forward(scores: Array, operator: Array) -> tuple[Array, Array]:
        # Scores are kept near 0, or float32 would lose their differences in a long episode.
        paths = (scores - jnp.nan_to_num(scores.max(), neginf=0))[:, None] + jnp.log(operator)
        return paths.max(0), paths.argmax(0)

    scores, origins = jax.lax.scan(forward, jnp.log(start), operators)
    first, rest = jax.lax.scan(
        lambda s, origin: (origin[s], s), scores.argmax(), origins, reverse=True
    )
    path = jnp.concatenate([first[None], rest])
    return jnp.where(inside & jnp.isfinite(scores.max()), path, -1)


def _predicted(model: POMDP, episode: Coded) -> Array:
    start, operators, inside = _parts(model, episode)
    table, emission = tables(model), step_emission(model).sum((-2, -1))

    def ahead(step: Array, belief: Array, action: Array) -> Array:
        emitted = at_step(emission, step)
        emitted = emitted[action] if len(emitted) > 1 else emitted[0]
        return contract("s,st,sto->o", belief, at_step(table.transition, step)[action], emitted)

    steps = jnp.arange(len(episode.actions))
    later = jax.vmap(ahead)(steps, _beliefs(start, operators)[:-1], episode.actions)
    first = contract("s,so->o", table.initial, table.first[:, :-1])
    return jnp.concatenate([first[None], later]) * inside[:, None]
