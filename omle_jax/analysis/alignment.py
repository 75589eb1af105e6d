"""Renumbers one model's states to match another's."""

import dataclasses
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.model.core import as_learner_sees, binned, channels_of, joint, stacked
from omle_jax.model.emissions import Emission
from omle_jax.model.parameters import axes_of, with_each
from omle_jax.model.pomdp import POMDP, check_model, step_tables
from omle_jax.model.spaces import match

# How many moves away the states that look alike may first differ.
_DEPTH = 12


def align(model: POMDP, reference: POMDP) -> POMDP:
    """`model` with its states in the order that brings its tables closest to `reference`'s.

    The states take the reference's names, if it has any. Likelihoods and values do not change. The
    two need the same number of states; their emission forms may differ, and labels are matched by
    value. Closeness is the sum of squared differences of probabilities, with measurements in bins,
    lowered by repeated optimal assignment, which is a local search.

    Each step gets its own order if both transitions and emissions change with the step and no
    state is terminal. The model's own names then follow the first step's order.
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
    model = _permuted(model, _Agreement(model, reference, by_step).best_orders())
    names = reference.state_labels
    return model if isinstance(names, range) else replaced(model, state_labels=names)


class _Agreement:
    """The inner product of two models' tables, as a function of how their states are paired.

    Permuting keeps each table's norm, so the largest product is the least squared difference. A
    pairing is `[layers, S, S]`, the model's states by the reference's, with one layer for each
    step or one for all.
    """

    def __init__(self, model: POMDP, reference: POMDP, by_step: bool) -> None:
        if (model.spaces.rewards is None) != (reference.spaces.rewards is None):
            model, reference = as_learner_sees(model), as_learner_sees(reference)
        (first, moves, emitted), (first_ref, moves_ref, emitted_ref) = _comparable(model, reference)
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
                trial[turn] = assigned((self.alone + self.through_moves(trial))[turn])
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
        starts = (unchanged, assigned(self.alone), assigned(likeness))
        return max(map(self.improved, starts), key=self.score).argmax(1)


def _comparable(model: POMDP, reference: POMDP) -> list[list[np.ndarray]]:
    """Each one's opening, transitions and emissions, over the model's labels. The channels that
    they share stand side by side."""
    model, reference = (
        replaced(
            one, effects=None, reward=None, spaces=dataclasses.replace(one.spaces, covariates=None)
        )
        for one in (model, reference)
    )
    if len(model.spaces.measured) == len(reference.spaces.measured) == 1:  # whatever their names
        reference = _renamed(reference, *reference.spaces.measured, *model.spaces.measured)
    reference = binned(reference)
    model = binned(model, reference.spaces)
    if (model.spaces.channels is None) != (reference.spaces.channels is None):
        model, reference = joint(model), joint(reference)
    own, other = ({c.name: c for c in channels_of(one)} for one in (model, reference))
    shared, owners = [name for name in own if name in other], ("the model", "the reference")
    if not shared:
        raise ValueError(f"the model has the channels {list(own)}, the reference {list(other)}")

    def tables(source: POMDP, channels: dict[Any, Any]) -> list[np.ndarray]:
        actions = match("action", model.spaces.actions, source.spaces.actions, owners)
        first, emitted = [np.asarray(source.initial)[:, None]], []
        for name in shared:
            channel = channels[name]
            seen = match("observation", own[name].labels or [0], channel.labels or [0], owners)
            if own[name].first is not None and other[name].first is not None:
                first.append(channel.first[:, seen])
            table = channel.later.reshape(*channel.later.shape[:4], *channel.sizes)
            table = table.sum(-1)[..., seen, :]
            same_rewards = own[name].sizes[1] == other[name].sizes[1]
            emitted.append(table.reshape(*table.shape[:4], -1) if same_rewards else table.sum(-1))
        later = np.concatenate(emitted, -1)
        later = later[:, actions] if later.shape[1] > 1 else later
        moves = stacked(source.transition, 3)[:, actions]
        return [table.astype(float) for table in (np.hstack(first), moves, later)]

    return [tables(model, own), tables(reference, other)]


def _renamed(model: POMDP, old: Any, new: Any) -> POMDP:
    def named(tables: Any) -> Any:
        return tables and {new if name == old else name: own for name, own in dict(tables).items()}

    spaces = dataclasses.replace(model.spaces, channels=tuple(named(model.spaces.channels).items()))
    first = named(model.first_emission)
    return replaced(model, emission=named(model.emission), first_emission=first, spaces=spaces)


def _with_symbols(moves: np.ndarray, emitted: np.ndarray) -> np.ndarray:
    """P(symbol, s' | s, a) as `[step, A * symbols, S, S]`, in which moves never made weigh 0."""
    joint = np.moveaxis(moves[..., None] * emitted, -1, 2)
    return joint.reshape(len(joint), -1, *joint.shape[-2:])


def assigned(gains: np.ndarray) -> np.ndarray:
    """For each matrix on the last two axes, the one-hot rows of most gain that share no column."""
    from scipy.optimize import linear_sum_assignment

    pairing = np.zeros(gains.shape)
    for index in np.ndindex(gains.shape[:-2]):
        pairing[index][linear_sum_assignment(gains[index], maximize=True)] = 1
    return pairing


def _permuted(model: POMDP, orders: np.ndarray) -> POMDP:
    """The model whose state j at step t is `orders[t, j]`. One row of `orders` serves all steps."""
    orders = orders[:1] if (orders == orders[0]).all() else orders
    first = orders[0]
    left, arrived = (orders[:-1], orders[1:]) if len(orders) > 1 else (orders, orders)

    def reordered(table: Any, axes: tuple[str, ...], by_state: np.ndarray) -> np.ndarray:
        stepped = "step" in axes
        result = np.asarray(table) if stepped else np.asarray(table)[None]
        for axis, kind in enumerate(axes[stepped:], 1):
            order = {"state": by_state, "next_state": arrived}.get(kind)
            if order is not None and result.shape[axis] > 1:
                others = tuple(n for n in range(1, result.ndim) if n != axis)
                result = np.take_along_axis(result, np.expand_dims(order, others), axis)
        return result if stepped or len(result) > 1 else result[0]

    def permuted(name: str, table: Any) -> Any:
        own = axes[name][: -1 if isinstance(table, Emission) else None]
        later = orders if model.emission_given == "state" else arrived
        arrivals = later if name.startswith("emission") else orders[:1]
        by_state = left if "next_state" in own else arrivals
        return jax.device_put(jax.tree.map(lambda leaf: reordered(leaf, own, by_state), table))

    axes, labels, paid = axes_of(model), model.state_labels, model.hidden_reward
    if paid is not None:
        own = ("step",) * (paid.ndim > 4) + ("action", "state", "next_state", "symbol")
        paid = jax.device_put(reordered(paid, own, left))
    return replaced(
        with_each(model, permuted),
        hidden_reward=paid,
        terminal=tuple(np.flatnonzero(np.isin(first, model.terminal)).tolist()),
        state_labels=labels if isinstance(labels, range) else tuple(labels[s] for s in first),
    )
