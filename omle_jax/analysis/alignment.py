"""Renumbers one model's states to match another's."""

from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.model.core import as_learner_sees, opening_emission, stacked, step_emission
from omle_jax.model.joint import channel_models
from omle_jax.model.pomdp import EMISSION_AXES, POMDP, check_model, step_tables
from omle_jax.model.spaces import match

# How many moves away the states that look alike may first differ.
_DEPTH = 12


def align(model: POMDP, reference: POMDP) -> POMDP:
    """`model` with its states in the order that brings its tables closest to `reference`'s.

    Only the numbering changes, so likelihoods and values do not. The two need the same number of
    states; their emission forms may differ, and labels are matched by value. Closeness is the sum
    of squared differences of probabilities, lowered by repeated optimal assignment, which is a
    local search.

    Each step gets its own order if both transitions and emissions change with the step and no
    state is terminal. State labels then follow the first step's order.
    """
    check_model(model)
    check_model(reference)
    if model.states != reference.states:
        raise ValueError(
            f"the model has {model.states} states and the reference has {reference.states}; "
            "align needs the same number"
        )
    if not model.stationary and not reference.stationary and model.horizon != reference.horizon:
        raise ValueError(
            f"both change with the step, but the model's horizon is {model.horizon} and the "
            f"reference's is {reference.horizon}"
        )
    by_step = {"transition", "emission"} <= set(step_tables(model)) and not model.terminal
    return _permuted(model, _Agreement(model, reference, by_step).best_orders())


class _Agreement:
    """The inner product of two models' tables, as a function of how their states are paired.

    Permuting keeps each table's norm, so the largest product is the least squared difference. A
    pairing is `[layers, S, S]`, the model's states by the reference's, with one layer for each
    step or one for all.
    """

    def __init__(self, model: POMDP, reference: POMDP, by_step: bool) -> None:
        if (model.spaces.rewards is None) != (reference.spaces.rewards is None):
            model, reference = as_learner_sees(model), as_learner_sees(reference)
        own, other = zip(*_comparable(model, reference), strict=True)
        (first, moves, emitted), (first_ref, moves_ref, emitted_ref) = own, other
        steps = max(len(moves), len(moves_ref), len(emitted), len(emitted_ref))
        self.left = np.arange(steps) * by_step
        self.arrived = self.left + by_step
        self.alone = np.zeros((1 + steps * by_step, model.states, model.states))
        self.alone[0] = first @ first_ref.T
        if emitted.shape[2] == emitted_ref.shape[2] == 1:
            seen = emitted[:, :, 0] @ emitted_ref[:, :, 0].swapaxes(-1, -2)
            np.add.at(self.alone, self.arrived, seen.mean(1))
        else:
            moves, moves_ref = _with_symbols(moves, emitted), _with_symbols(moves_ref, emitted_ref)
        self.moves, self.moves_ref = moves / len(model.spaces.actions), moves_ref

    def through_moves(self, pairing: np.ndarray) -> np.ndarray:
        """What pairing two states gains from their moves, given how all the others are paired."""
        gain = np.zeros_like(pairing)
        ahead = self.moves @ pairing[self.arrived, None] @ self.moves_ref.swapaxes(-1, -2)
        behind = self.moves.swapaxes(-1, -2) @ pairing[self.left, None] @ self.moves_ref
        np.add.at(gain, self.left, ahead.sum(1))
        np.add.at(gain, self.arrived, behind.sum(1))
        return gain

    def score(self, pairing: np.ndarray) -> float:
        return float((pairing * (self.alone + self.through_moves(pairing) / 2)).sum())

    def improved(self, pairing: np.ndarray) -> np.ndarray:
        """Reassign while that helps. Neighbouring steps take turns, since each moves the other."""
        while True:
            trial = pairing.copy()
            for turn in (slice(0, None, 2), slice(1, None, 2)):
                trial[turn] = _assigned((self.alone + self.through_moves(trial))[turn])
            if self.score(trial) <= self.score(pairing):
                return pairing
            pairing = trial

    def best_orders(self) -> np.ndarray:
        """`[layers, S]`: the model's state for each of the reference's."""
        # States that emit alike are told apart by where they lead and where they come from.
        likeness = self.alone
        for _ in range(_DEPTH):
            likeness = self.alone + self.through_moves(likeness / (likeness.max() or 1.0))
        unchanged = np.broadcast_to(np.eye(self.alone.shape[1]), self.alone.shape)
        starts = (unchanged, _assigned(self.alone), _assigned(likeness))
        return max(map(self.improved, starts), key=self.score).argmax(1)


def _comparable(model: POMDP, reference: POMDP) -> list[tuple[np.ndarray, np.ndarray]]:
    """Both models' openings, transitions and emissions, over the model's labels."""
    if model.spaces.channels and reference.spaces.channels:
        return _side_by_side(channel_models(model), channel_models(reference))
    own, other, owners = model.spaces, reference.spaces, ("the model", "the reference")
    actions = match("action", own.actions, other.actions, owners)
    seen = match("observation", own.observations, other.observations, owners)
    same_rewards = own.symbol_shape[1] == other.symbol_shape[1]

    def tables(source: POMDP, actions: Any, seen: Any) -> list[np.ndarray]:
        first = np.asarray(source.initial)[:, None]
        if model.first_seen and reference.first_seen:
            first = np.hstack([first, opening_emission(source)[:, seen]])
        emitted = step_emission(source).sum(-1)[..., seen, :]
        emitted = emitted.reshape(*emitted.shape[:4], -1) if same_rewards else emitted.sum(-1)
        emitted = emitted[:, actions] if emitted.shape[1] > 1 else emitted
        moves = stacked(source.transition, 3)[:, actions]
        return [table.astype(float) for table in (first, moves, emitted)]

    everything = slice(None)
    pairs = tables(model, everything, everything), tables(reference, actions, seen)
    return list(zip(*pairs, strict=True))


def _side_by_side(own: dict[Any, POMDP], other: dict[Any, POMDP]) -> list[Any]:
    """`_comparable` for the channels that two models share, as the columns of one table."""
    shared = [_comparable(own[name], other[name]) for name in own if name in other]
    if not shared:
        raise ValueError(f"the model has the channels {list(own)}, the reference {list(other)}")
    firsts, moves, emitted = zip(*shared, strict=True)

    def joined(pairs: Any) -> list[np.ndarray]:
        return [np.concatenate(tables, -1) for tables in zip(*pairs, strict=True)]

    return [joined(firsts), moves[0], joined(emitted)]


def _with_symbols(moves: np.ndarray, emitted: np.ndarray) -> np.ndarray:
    """P(symbol, s' | s, a) as `[step, A * symbols, S, S]`, in which moves never made weigh 0."""
    joint = np.moveaxis(moves[..., None] * emitted, -1, 2)
    return joint.reshape(len(joint), -1, *joint.shape[-2:])


def _assigned(gains: np.ndarray) -> np.ndarray:
    """The permutation matrix of most gain in each layer."""
    from scipy.optimize import linear_sum_assignment

    pairing = np.zeros(gains.shape)
    for layer, gain in zip(pairing, gains, strict=True):
        layer[linear_sum_assignment(gain, maximize=True)] = 1
    return pairing


def _permuted(model: POMDP, orders: np.ndarray) -> POMDP:
    """The model whose state j at step t is `orders[t, j]`. One row of `orders` serves all steps."""
    orders = orders[:1] if (orders == orders[0]).all() else orders
    first = orders[0]
    left, arrived = (orders[:-1], orders[1:]) if len(orders) > 1 else (orders, orders)

    def reordered(table: Any, rank: int, by_axis: dict[int, np.ndarray]) -> np.ndarray:
        result = stacked(table, rank)
        for axis, order in by_axis.items():
            if result.shape[axis] > 1:
                others = tuple(n for n in range(1, rank + 1) if n != axis % (rank + 1))
                result = np.take_along_axis(result, np.expand_dims(order, others), axis)
        return result[0] if table.ndim == rank and len(result) == 1 else result

    form = model.emission_given
    axes = {"state": {-2: orders}, "action": {-2: arrived}, "move": {-3: left, -2: arrived}}
    tables = {
        "initial": np.asarray(model.initial)[first],
        "transition": reordered(model.transition, 3, {-2: left, -1: arrived}),
        "emission": jax.tree.map(
            lambda table: reordered(table, len(EMISSION_AXES[form]), axes[form]), model.emission
        ),
        "first_emission": jax.tree.map(lambda t: np.asarray(t)[first], model.first_emission),
    }
    if model.hidden_reward is not None:
        tables["hidden_reward"] = reordered(model.hidden_reward, 4, axes["move"])
    labels = model.state_labels
    return replaced(
        model,
        **jax.device_put(tables),
        terminal=tuple(np.flatnonzero(np.isin(first, model.terminal)).tolist()),
        state_labels=labels if isinstance(labels, range) else tuple(labels[s] for s in first),
    )
