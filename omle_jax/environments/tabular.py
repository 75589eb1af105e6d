"""Playing policies in a POMDP."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.arrays import at_step, float_type, is_traced
from omle_jax.base.checks import check_memory
from omle_jax.base.keys import generator
from omle_jax.environments.sampling import Controller, draw
from omle_jax.model.episodes import TERMINATED, UNSEEN, Episodes
from omle_jax.model.policy import Policy, check_policy, in_spaces
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, as_reward_values, nearest_reward, show
from omle_jax.model.symbols import (
    has_reward,
    learner_spaces,
    opening_emission,
    stacked,
    step_emission,
    step_reward,
)

# Episodes are drawn this many at a time, so that the working arrays stay in the cache.
_BLOCK = 1 << 15


class Outcome(NamedTuple):
    """What one action led to in each episode of a batch; `paid` indexes the reward values."""

    states: np.ndarray
    seen: np.ndarray
    paid: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray


class Simulator:
    """Draws from a model's own tables, so a hidden reward never widens them.

    Attributes:
        model: The model.
        spaces: What its agent sees, with `reward_values` in place of its hidden rewards' own.
    """

    def __init__(self, model: POMDP, reward_values: Any = None) -> None:
        if is_traced(model):
            raise ValueError("episodes are drawn on the host; simulate outside jit, vmap and grad")
        self.model = model
        self.spaces = _declared(model, reward_values)
        self._initial = np.asarray(model.initial)[None]
        self._opening = opening_emission(model)
        self._transition = stacked(model.transition, 3)
        emission = step_emission(model)
        self._emission = emission.reshape(*emission.shape[:4], -1)
        self._terminal = np.isin(np.arange(model.states), model.terminal)
        self._reward = None
        if has_reward(model):
            # Emitted rewards are recorded as they were seen, whatever table is paid in their place.
            values = model.spaces.rewards
            paid = step_reward(model) if values is None else np.reshape(values, (1,) * 5 + (-1,))
            sizes = (*self._transition.shape[1:], *model.spaces.symbol_shape[:2])
            self._reward = np.broadcast_to(paid, (len(paid), *sizes))

    def start(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`count` first states and first observations (-1 if nothing is seen)."""
        nothing = np.full(count, -1)
        states = draw(self._initial, (nothing,), rng)
        return states, nothing if self._opening is None else draw(self._opening, (states,), rng)

    def step(
        self, step: int, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> Outcome:
        """Take one action in each episode."""
        arrivals = draw(at_step(self._transition, step), (actions, states), rng)
        symbols = draw(at_step(self._emission, step), (actions, states, arrivals), rng)
        seen, paid, ended = np.unravel_index(symbols, self.model.spaces.symbol_shape)
        rewards = np.zeros(len(states))
        if self._reward is not None:
            rewards = at_step(self._reward, step)[actions, states, arrivals, seen, paid]
        if self.model.hidden_reward is not None:
            paid = nearest_reward(rewards, self.spaces.rewards or ())[0]
        return Outcome(arrivals, seen, paid, rewards, (ended > 0) | self._terminal[arrivals])

    def play(self, policy: Policy, episodes: int, key: Any, into: list[Episodes]) -> None:
        """Append `episodes` episodes to `into`; if interrupted, those that were finished."""
        horizon = self.model.horizon
        assert horizon is not None
        check_policy(policy, horizon)
        size = episodes * (horizon + 1) * (8 + float_type().itemsize)
        check_memory(f"simulating {episodes:,} episodes of {horizon:,} actions", size)
        rng = generator(key)
        controller = Controller(in_spaces(policy, self.spaces), rng)
        data = Episodes(
            np.full((episodes, horizon + 1), -1, np.int32),
            np.full((episodes, horizon), -1, np.int32),
            np.full(episodes, horizon, np.int32),
            np.full(episodes, UNSEEN, np.int8),
            self.spaces,
            None if self._reward is None else np.zeros((episodes, horizon), float_type()),
        )
        finished = 0
        try:
            while finished < episodes:
                self._fill(data[finished : finished + _BLOCK], controller, rng)
                finished += _BLOCK
        finally:
            if finished:
                into.append(data[:finished].trimmed())

    def _fill(self, block: Episodes, controller: Controller, rng: np.random.Generator) -> None:
        horizon = block.actions.shape[1]
        states, block.observations[:, 0] = self.start(len(block), rng)
        nodes = controller.start(block.observations[:, 0])
        rows = np.arange(len(block))
        for step in range(horizon):
            actions = controller.act(step, nodes)
            states, seen, paid, rewards, ended = self.step(step, states, actions, rng)
            block.actions[rows, step] = actions
            block.observations[rows, step + 1] = seen
            if block.rewards is not None:
                block.rewards[rows, step] = rewards
            if step == horizon - 1:
                return
            nodes = controller.advance(step, nodes, actions, seen, paid)
            if ended.any():
                block.steps[rows[ended]] = step + 1
                block.endings[rows[ended]] = TERMINATED
                rows, states, nodes = rows[~ended], states[~ended], nodes[~ended]
                if not len(rows):
                    return


def _declared(model: POMDP, reward_values: Any) -> Spaces:
    spaces = learner_spaces(model)
    if reward_values is None:
        return spaces
    declared = as_reward_values(reward_values)
    own = np.ravel(spaces.rewards or step_reward(model))
    known = nearest_reward(own, declared)[1]
    if not known.all():
        raise ValueError(
            f"the model can pay {own[known.argmin()]:g}, which is not among reward_values "
            f"{show(declared)}"
        )
    return spaces if model.hidden_reward is None else dataclasses.replace(spaces, rewards=declared)
