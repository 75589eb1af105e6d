"""What a model shows and pays after a move, drawn on the host for a batch of episodes."""

from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.arrays import at_step
from omle_jax.environments.sampling import draw
from omle_jax.model.joint import channel_models
from omle_jax.model.pomdp import POMDP
from omle_jax.model.symbols import has_reward, opening_emission, stacked, step_emission, step_reward

# Each episode's action, the state that it left and the state that it arrived in.
Move = tuple[np.ndarray, np.ndarray, np.ndarray]


class Emitted(NamedTuple):
    """One step's observations, rewards and endings."""

    seen: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray


class Emitter:
    """Draws from a model's own tables, so a hidden reward never widens them."""

    def __init__(self, model: POMDP) -> None:
        self._shape = model.spaces.symbol_shape
        self._opening = opening_emission(model)
        emission = step_emission(model)
        self._emission = emission.reshape(*emission.shape[:4], -1)
        self._reward = None
        if has_reward(model):
            # Emitted rewards are recorded as they were seen, whatever table is paid in their place.
            values = model.spaces.rewards
            paid = step_reward(model) if values is None else np.reshape(values, (1,) * 5 + (-1,))
            sizes = (len(model.spaces.actions), model.states, model.states, *self._shape[:2])
            self._reward = np.broadcast_to(paid, (len(paid), *sizes))

    def first(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The first observations; -1 if nothing is seen."""
        if self._opening is None:
            return np.full(len(states), -1)
        return draw(self._opening, (states,), rng)

    def after(self, step: int, move: Move, rng: np.random.Generator) -> Emitted:
        """What follows the action of this step."""
        symbols = draw(at_step(self._emission, step), move, rng)
        seen, paid, ended = np.unravel_index(symbols, self._shape)
        rewards = np.zeros(len(seen))
        if self._reward is not None:
            rewards = at_step(self._reward, step)[*move, seen, paid]
        return Emitted(seen, rewards, ended > 0)


class ChannelEmitter:
    """Draws a channel at a time, so their combinations are never listed. `seen` is `[N, C]`."""

    def __init__(self, model: POMDP) -> None:
        self._model = model
        self._emitters = {name: Emitter(one) for name, one in channel_models(model).items()}
        self._channels = list(dict(model.spaces.channels or ()))

    def first(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The first observations; -1 if nothing is seen."""
        return np.stack([self._emitters[name].first(states, rng) for name in self._channels], -1)

    def after(self, step: int, move: Move, rng: np.random.Generator) -> Emitted:
        """What follows the action of this step."""
        drawn = {name: one.after(step, move, rng).seen for name, one in self._emitters.items()}
        spaces, nothing = self._model.spaces, np.zeros(len(move[0]), int)
        tables: Any = self._model.reward or {}
        if spaces.rewards is not None:
            tables = {"reward": spaces.rewards}
        rewards = np.zeros(len(nothing))
        for name, table in tables.items():
            rewards += at_step(stacked(table, 1), step + 1)[drawn[name]]
        seen = np.stack([drawn[name] for name in self._channels], -1)
        return Emitted(seen, rewards, (drawn["ended"] if spaces.ends else nothing) > 0)
