"""Playing policies in a POMDP on the host, many episodes at once."""

import dataclasses
from typing import Any

import numpy as np

from omle_jax.base.arrays import at_step, float_type, is_traced, replaced
from omle_jax.base.checks import check_concrete, check_memory
from omle_jax.base.keys import generator
from omle_jax.data.episodes import TERMINATED, UNSEEN, Episodes
from omle_jax.environments.emitters import ChannelEmitter, Emitted, Emitter
from omle_jax.environments.sampling import Controller, draw, indexed_for
from omle_jax.model.policy import Policy, check_policy, unrolled
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, as_reward_values, nearest_reward, show
from omle_jax.model.symbols import has_reward, learner_spaces, stacked, step_reward

# Episodes are drawn this many at a time, so that the working arrays stay in the cache.
_BLOCK = 1 << 15


class Simulator:
    """A model's episodes, drawn in NumPy. Rewards are recorded before any cost.

    Attributes:
        model: The model.
        spaces: What its agent sees, with `reward_values` in place of its hidden rewards' own.
    """

    def __init__(self, model: POMDP, reward_values: Any = None) -> None:
        check_concrete("playing a model on the host", "use om.simulate with a Policy", model)
        self.model = model
        self.spaces = agent_spaces(model, reward_values)
        self._initial = np.asarray(model.initial)[None]
        self._transition = stacked(model.transition, 3)
        self._terminal = np.isin(np.arange(model.states), model.terminal)
        emitter = Emitter if model.spaces.channels is None else ChannelEmitter
        self._emitter = emitter(replaced(model, cost=None))

    def start(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`count` first states and first observations (-1 if nothing is seen)."""
        states = draw(self._initial, (np.zeros(count, int),), rng)
        return states, self._emitter.first(states, rng)

    def step(
        self, step: int, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Emitted]:
        """Take one action in each episode. Returns the states arrived in, and what they show."""
        arrivals = draw(at_step(self._transition, step), (actions, states), rng)
        seen, rewards, ended = self._emitter.after(step, (actions, states, arrivals), rng)
        return arrivals, Emitted(seen, rewards, ended | self._terminal[arrivals])

    def play(self, policy: Policy | None, episodes: int, key: Any, into: list[Episodes]) -> None:
        """Append `episodes` episodes to `into`; if interrupted, those that were finished.

        Without a policy, actions are uniform.
        """
        horizon = self.model.horizon
        assert horizon is not None
        channels = () if self.spaces.channels is None else (len(self.spaces.channels),)
        size = episodes * (horizon + 1) * (4 + 4 * max(channels, default=1) + float_type().itemsize)
        check_memory(f"simulating {episodes:,} episodes of {horizon:,} actions", size)
        if policy is None:
            policy = Policy.uniform(Spaces((), self.spaces.actions), horizon)
        else:
            check_policy(policy, horizon)
            policy = unrolled(indexed_for(policy, self.spaces, "the model"), horizon)
        rng = generator(key)
        controller = Controller(policy, rng)
        data = Episodes(
            np.full((episodes, horizon + 1, *channels), -1, np.int32),
            np.full((episodes, horizon), -1, np.int32),
            np.full(episodes, horizon, np.int32),
            np.full(episodes, UNSEEN, np.int8),
            self.spaces,
            np.zeros((episodes, horizon), float_type()) if has_reward(self.model) else None,
        )
        finished = 0
        try:
            while finished < episodes:
                rows = np.arange(finished, min(finished + _BLOCK, episodes))
                self._fill(data, rows, controller, rng)
                finished += len(rows)
        finally:
            if finished:
                into.append((data if finished == episodes else data[:finished]).trimmed())

    def close(self) -> None:
        """A model holds nothing open."""

    def _fill(
        self, data: Episodes, rows: np.ndarray, controller: Controller, rng: np.random.Generator
    ) -> None:
        observations, taken, earned = data.observations, data.actions, data.rewards
        horizon = taken.shape[1]
        states, seen = self.start(len(rows), rng)
        observations[rows, 0] = seen
        nodes = controller.start(seen)
        for step in range(horizon):
            actions = controller.act(step, nodes)
            states, (seen, rewards, ended) = self.step(step, states, actions, rng)
            taken[rows, step] = actions
            observations[rows, step + 1] = seen
            if earned is not None:
                earned[rows, step] = rewards
            if step == horizon - 1:
                return
            nodes = controller.advance(step, nodes, actions, seen, rewards)
            if ended.any():
                data.steps[rows[ended]] = step + 1
                data.endings[rows[ended]] = TERMINATED
                rows, states, nodes = rows[~ended], states[~ended], nodes[~ended]
                if not len(rows):
                    return


def agent_spaces(model: POMDP, reward_values: Any) -> Spaces:
    """What the model's agent sees, with `reward_values` in place of its hidden rewards' own."""
    if model.hidden_reward is not None and is_traced(model):
        return _traced_spaces(model, reward_values)
    spaces = learner_spaces(model)
    if reward_values is None:
        return spaces
    declared = as_reward_values(reward_values)
    if not is_traced(model):
        own = np.ravel(spaces.rewards or step_reward(replaced(model, cost=None)))
        known = nearest_reward(own, declared)[1]
        if not known.all():
            raise ValueError(
                f"the model can pay {own[known.argmin()]:g}, which is not among reward_values "
                f"{show(declared)}"
            )
    return spaces if model.hidden_reward is None else dataclasses.replace(spaces, rewards=declared)


def _traced_spaces(model: POMDP, reward_values: Any) -> Spaces:
    """With traced tables any move may be possible, so every hidden reward counts."""
    if reward_values is None:
        if is_traced(model.hidden_reward):
            raise ValueError(
                "the model's hidden_reward is traced, so its values cannot be read; pass "
                "reward_values=, the rewards that can occur"
            )
        reward_values = np.unique(np.asarray(model.hidden_reward))
    ends = model.spaces.ends or bool(model.terminal)
    return dataclasses.replace(model.spaces, rewards=as_reward_values(reward_values), ends=ends)
