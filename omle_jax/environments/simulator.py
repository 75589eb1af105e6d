"""The simulator: a policy's episodes in a model or a `JaxEnv`.

`_advance` is one step of policy and environment. `rollout` scans it under `jit` and `vmap`, and
`Simulator` loops over it in NumPy, which compiles nothing.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from omle_jax.base.arrays import AnyArray, float_type, is_traced, namespace, replaced, take
from omle_jax.base.checks import check_memory
from omle_jax.base.draws import draw, entry, generator
from omle_jax.data.episodes import TERMINATED, UNSEEN, WENT_ON, Episodes
from omle_jax.environments.jax_env import JaxEnv, Outcome
from omle_jax.model.core import (
    bin_indices,
    binned_spaces,
    channels_of,
    learner_spaces,
    stacked,
    step_reward,
)
from omle_jax.model.covariates import tables_at
from omle_jax.model.emissions import Emission
from omle_jax.model.policy import Actor, Policy, check_policy, columns, in_spaces, reward_columns
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces, as_reward_values, nearest_reward, show
from omle_jax.model.task import paid_by

# Episodes are drawn this many at a time, so that the working arrays stay in the cache.
_BLOCK = 1 << 15


class ModelEnv:
    """A POMDP with `JaxEnv`'s two methods, which take uniform numbers in place of a key.

    Each number is a float for one episode, `[N]` for a batch, or traced if `xp` is `jax.numpy`.
    Channels are drawn one by one, so their combinations are never listed. Rewards are before any
    cost. The state is the step, the hidden state and the episode's `[H + 1, P]` covariates.

    Attributes:
        draws: The most numbers that a call takes.
    """

    def __init__(self, model: POMDP, xp: Any = np) -> None:
        self._model, self._xp, self._channels = model, xp, channels_of(model)
        self._initial = xp.asarray(model.initial)
        self._transition = xp.asarray(stacked(model.transition, 3))
        self._terminal = xp.asarray(np.isin(np.arange(model.states), model.terminal))
        self._shown = sum(channel.labels is not None for channel in self._channels)
        self.draws = 1 + len(self._channels)
        # Emitted rewards are recorded as they were seen, whatever table is paid in their place.
        emitted = model.spaces.rewards is not None
        self._values = xp.asarray(model.spaces.rewards or (0.0,))
        tables: Any = () if emitted or model.reward is None else jax.tree.leaves(model.reward)
        self._prices = [xp.asarray(stacked(table, 1)) for table in tables]
        hidden = model.hidden_reward
        self._hidden = None if hidden is None else xp.asarray(stacked(hidden, 4))

    def reset(self, uniforms: Iterable[Any], covariates: Any = None) -> Outcome:
        """The start of an episode."""
        uniforms, at = iter(uniforms), (0, None, covariates)
        state = draw(*self._rows("initial", self._initial, at, ()), next(uniforms))
        drawn = [
            (0 * state - 1, np.nan * state)
            if first is None
            else _drawn(first, (state,), next(uniforms))
            for *_, first, _ in self._channels[: self._shown]
        ]
        return self._outcome((0, state, covariates), drawn)

    def step(self, uniforms: Iterable[Any], at: Any, action: Any) -> Outcome:
        """What follows an action."""
        uniforms, (step, state, covariates) = iter(uniforms), at
        rows = self._rows("transition", self._transition, at, (step, action, state))
        arrival = draw(*rows, next(uniforms))
        move, drawn, paid, ended = (step, action, state, arrival), [], 0, self._terminal[arrival]
        for channel in self._channels:
            symbol, reading = _drawn(channel.later, move, next(uniforms))
            if channel.sizes[2] > 1:
                symbol, ended = symbol // 2, ended | (symbol % 2 > 0)
            if channel.sizes[1] > 1:
                symbol, paid = divmod(symbol, channel.sizes[1])
            drawn.append((symbol, reading))
        reward = self._values[paid]
        for table, (seen, reading) in zip(self._prices, drawn, strict=False):
            reward = reward + entry(table, step + 1, seen) * (1 if reading is None else reading)
        if self._hidden is not None:
            reward = reward + entry(self._hidden, *move, drawn[0][0])
        return self._outcome((step + 1, arrival, covariates), drawn[: self._shown], reward, ended)

    def _rows(self, name: str, table: Any, at: Any, index: tuple) -> tuple[Any, tuple]:
        """A table and an index into it; with covariates, each episode's own table."""
        (step, _, covariates), effects = at, self._model.effects
        if effects is None or name not in effects.slopes:
            return table, index
        episodes = covariates.shape[:-2]
        tables = tables_at(self._model, self._xp.asarray(covariates)[..., step, :])
        return tables[name].reshape(*episodes, *table.shape), (*map(np.arange, episodes), *index)

    def _outcome(self, at: Any, drawn: list[Any], *rest: Any) -> Outcome:
        if self._model.spaces.channels is None:
            return Outcome(at, drawn[0][0], *rest)
        seen, values = zip(*drawn, strict=True)
        read = [
            own for own, channel in zip(values, self._channels, strict=False) if channel.measured
        ]
        readings = self._xp.stack(read, -1) if read else None
        return Outcome(at, self._xp.stack(seen, -1), *rest)._replace(readings=readings)


def _drawn(table: Any, index: tuple, uniform: Any) -> tuple[Any, Any]:
    """A channel's symbol and, if it is a measurement, its reading."""
    if not isinstance(table, Emission):
        return draw(table, index, uniform), None
    return 0 * index[-1], entry(table, *index).sample(namespace(uniform).asarray(uniform))


class Playing(NamedTuple):
    """A policy's `Actor`, and the function from an `Outcome` to the policy's column."""

    actor: Actor
    column: Callable[[Outcome], Any]


def acting_in(policy: Policy, spaces: Spaces, owner: str) -> Policy:
    """The policy with `owner`'s actions, having checked that it can read what is paid there.

    It keeps its own observations and rewards, so that its large table need not be copied.
    """
    own = policy.spaces
    if spaces.rewards is not None or not (spaces.open_rewards or own.open_rewards):
        reward_columns(own, spaces, owner)
    if own.actions == spaces.actions:
        return policy
    return in_spaces(policy, dataclasses.replace(own, actions=spaces.actions), owner)


def _playing(policy: Policy | None, env: Any, spaces: Spaces, horizon: int, xp: Any) -> Playing:
    """Without a policy, actions are uniform."""
    if policy is None:
        blind = Policy.uniform(Spaces((), spaces.actions), np.inf)
        return Playing(Actor(blind, xp), lambda now: -1)
    check_policy(policy, horizon)
    own, owner = policy.spaces, "the model" if isinstance(env, POMDP) else "the environment"
    shown = binned_spaces(env, like=own) if spaces.measured else spaces
    count, same = len(shown.observations), own.observations == shown.observations
    table = None if same else xp.asarray(columns(own, shown.observations, owner))

    def column(now: Outcome) -> Any:
        seen = now.seen
        if spaces.measured:
            seen = bin_indices(seen, now.readings, spaces, shown)
        if shown.channels is not None:
            strides = count // np.cumprod([len(labels) for _, labels in shown.channels])
            seen = xp.where(seen[..., 0] < 0, -1, seen @ strides.astype(np.int32))
        elif isinstance(env, JaxEnv):
            seen = xp.where((seen >= 0) & (seen < count), seen, -1)
        return seen if table is None else table[seen]

    return Playing(Actor(acting_in(policy, spaces, owner), xp), column)


def _advance(
    env: Any, who: Playing, step: Any, now: Outcome, node: Any, uniform: Any, noise: Any
) -> tuple[Any, Outcome, Any]:
    """An action, what follows it, and the policy's next node."""
    action = who.actor.choose(step, node, uniform, now.mask)
    after = env.step(noise, now.state, action)
    return action, after, who.actor.follow(step, node, action, who.column(after), after.reward)


class Trajectory(NamedTuple):
    """One episode, padded to the horizon H, with the fields that `Episodes` has for many.

    Attributes:
        observations: Indices; -1 where nothing is seen, and past the end.
        actions: Indices; -1 past the end.
        rewards: What each action paid, before any cost; 0 past the end. NaN where the environment
            left its space, paid other than was declared or allowed no action, since a traced
            program cannot raise.
        steps: The number of actions taken.
        ending: `TERMINATED` or, if truncated, `WENT_ON` before the horizon; else `UNSEEN`.
        masks: The actions that were allowed, if the environment says; all past the end.
        states: A model's hidden states, if they were asked for; -1 past the end.
        measurements: A model's readings, if it has any; NaN past the end.
    """

    observations: Int[AnyArray, "H+1 *C"]
    actions: Int[AnyArray, " H"]
    rewards: Float[AnyArray, " H"]
    steps: Int[AnyArray, ""]
    ending: Int[AnyArray, ""]
    masks: Bool[AnyArray, "H A"] | None = None
    states: Int[AnyArray, " H+1"] | None = None
    measurements: Float[AnyArray, "H+1 K"] | None = None


def rollout(
    env: POMDP | JaxEnv,
    policy: Policy | None,
    horizon: int,
    key: Array,
    covariates: Float[Array, "H+1 P"] | None = None,
    hidden: bool = False,
) -> Trajectory:
    """One episode as a pure function, with a model's states if `hidden`. Map it over keys."""
    # All the noise is drawn at once, since each use of a key is slow to compile.
    world: Any = env
    if isinstance(env, POMDP):
        world = ModelEnv(env, jnp)
        chances, noise = jax.random.uniform(key, (2, horizon + 1, world.draws))
        first = world.reset(noise[0], covariates)
    else:
        keys = jax.random.split(key, horizon + 2)
        chances, noise = jax.random.uniform(keys[0], (horizon + 1, 2)), keys[1:]
        first = env.reset(noise[0])
        if env.masked and first.mask is None:
            first = first._replace(mask=np.ones(len(env.spaces.actions), bool))
    # Rewards are checked as they are paid.
    spaces = dataclasses.replace(env.spaces, rewards=None, open_rewards=True)
    who = _playing(policy, env, spaces, horizon, jnp)

    def rows(now: Outcome, over: Any) -> Any:
        indices = now.seen, now.state[1] if hidden else None
        indices = jax.tree.map(lambda own: jnp.where(over, -1, own).astype(jnp.int32), indices)
        return *indices, None if now.readings is None else jnp.where(over, jnp.nan, now.readings)

    def advance(carry: Any, given: Any) -> tuple[Any, Any]:
        (state, mask, node, over), (step, uniform, noise) = carry, given
        action, after, node = _advance(
            world, who, step, Outcome(state, None, mask=mask), node, uniform, noise
        )
        reward = after.reward if mask is None else jnp.where(mask.any(), after.reward, jnp.nan)
        taken = jnp.where(over, -1, action).astype(jnp.int32), jnp.asarray(reward, float_type())
        allowed = None if mask is None else mask | over
        row = rows(after, over), *taken, after.terminated & ~over, allowed
        mask = mask | True if after.mask is None and mask is not None else after.mask
        return (after.state, mask, node, over | after.terminated | after.truncated), row

    start = first.state, first.mask, who.actor.start(who.column(first), chances[1, 0]), np.False_
    inputs = np.arange(horizon, dtype=np.int32), chances[1:, 1], noise[1:]
    later, actions, rewards, ended, masks = jax.lax.scan(advance, start, inputs)[1]
    seen, *unseen = jax.tree.map(lambda a, b: jnp.append(a[None], b, 0), rows(first, False), later)
    if isinstance(env, JaxEnv):
        seen, rewards = _checked(env, seen, rewards)
    if policy is not None and policy.spaces.rewards and not policy.spaces.open_rewards:
        rewards = jnp.where(nearest_reward(rewards, policy.spaces.rewards)[1], rewards, jnp.nan)
    steps, rewards = (actions >= 0).sum(dtype=jnp.int32), jnp.where(actions >= 0, rewards, 0)
    ending = jnp.where(steps < horizon, jnp.where(ended.any(), TERMINATED, WENT_ON), UNSEEN)
    return Trajectory(seen, actions, rewards, steps, ending.astype(jnp.int8), masks, *unseen)


def _checked(env: JaxEnv, seen: Array, rewards: Array) -> tuple[Array, Array]:
    """The observations and rewards, with NaN for the reward of a step that breaks a declaration."""
    inside = (seen >= -1) & (seen < len(env.spaces.observations))
    seen, valid = jnp.where(inside, seen, -1), inside[0] & inside[1:]
    if env.spaces.rewards is not None:
        valid &= nearest_reward(rewards, env.spaces.rewards)[1]
    elif env.reward is not None:
        due = paid_by(env.reward, seen)[1:]
        # The table alone defines the rewards of an environment that pays nothing.
        valid &= jnp.isclose(rewards, due, rtol=1e-4, atol=0) | (rewards == 0).all()
        rewards = due.astype(rewards.dtype)
    return seen, jnp.where(valid, rewards, jnp.nan)


class Simulator:
    """A model's episodes, many at once in NumPy.

    Attributes:
        spaces: What its agent sees; see `agent_spaces`.
        played: The number of episodes so far. With the key, it seeds the next.
    """

    def __init__(self, model: POMDP, spaces: Spaces) -> None:
        self._model, self._env, self.spaces, self.played = model, ModelEnv(model), spaces, 0

    def run(
        self,
        policy: Policy | None,
        episodes: int,
        key: Any,
        covariates: Any = None,
        hidden: bool = False,
    ) -> Trajectory:
        """`rollout` for many episodes, stacked and padded only to the longest."""
        model, spaces, horizon = self._model, self.spaces, self._model.horizon
        assert horizon is not None
        shape, channels = (episodes, horizon + 1), [len(spaces.channels)] if spaces.channels else []
        size = 4 * (1 + hidden + max(channels, default=1)) + 8 * (1 + len(spaces.measured))
        check_memory(
            f"simulating {episodes:,} episodes of {horizon:,} actions", size * math.prod(shape)
        )
        who, rng = _playing(policy, model, spaces, horizon, np), generator(key, self.played)
        readings = np.full((*shape, len(spaces.measured)), np.nan) if spaces.measured else None
        out = Trajectory(
            np.full((*shape, *channels), -1, np.int32),
            np.full((episodes, horizon), -1, np.int32),
            np.zeros((episodes, horizon), float_type()),
            np.full(episodes, horizon, np.int32),
            np.full(episodes, UNSEEN, np.int8),
            states=np.full(shape, -1, np.int32) if hidden else None,
            measurements=readings,
        )
        # With covariates, each episode has tables of its own.
        block = _BLOCK if covariates is None else 1 + 64 * _BLOCK // model.transition.size
        for first in range(0, episodes, block):
            rows = np.arange(first, min(first + block, episodes))
            self._fill(out, rows, who, rng, take(covariates, rows))
        self.played += episodes
        spare = horizon - out.steps.max()
        return jax.tree.map(lambda x: x[:, :-spare].copy() if spare and x.ndim > 1 else x, out)

    def _fill(self, out: Any, rows: np.ndarray, who: Playing, rng: Any, covariates: Any) -> None:
        uniforms, horizon = (rng.random(len(rows)) for _ in itertools.count()), out.actions.shape[1]
        now = self._env.reset(uniforms, covariates)
        nodes = who.actor.start(who.column(now), next(uniforms))
        going: Any = slice(rows[0], rows[-1] + 1)  # quicker than `rows`, until an episode ends
        for step in range(horizon + 1):
            out.observations[going, step] = now.seen
            for column, values in (out.states, now.state[1]), (out.measurements, now.readings):
                if column is not None:
                    column[going, step] = values
            if step < horizon and np.any(ended := now.terminated):
                out.steps[rows[ended]], out.ending[rows[ended]] = step, TERMINATED
                rows, nodes, *state = take((rows, nodes, *now.state[1:]), ~ended)
                going, now = rows, now._replace(state=(step, *state))
            if step == horizon or not len(rows):
                return
            uniform = next(uniforms)
            actions, now, nodes = _advance(self._env, who, step, now, nodes, uniform, uniforms)
            out.actions[going, step], out.rewards[going, step] = actions, now.reward


def as_episodes(played: Trajectory, spaces: Spaces, **columns: Any) -> Episodes:
    """Stacked trajectories as `Episodes`, with further or other `columns`."""
    fields = played._asdict() | columns
    return Episodes(endings=fields.pop("ending"), spaces=spaces, **fields)


def agent_spaces(model: POMDP, reward_values: Any) -> Spaces:
    """What the model's agent sees, with `reward_values` in place of its hidden rewards' own."""
    if model.hidden_reward is not None and is_traced(model):
        if reward_values is None and is_traced(model.hidden_reward):
            raise ValueError(
                "the model's hidden_reward is traced, so its values cannot be read; pass "
                "reward_values=, the rewards that can occur"
            )
        # With traced tables any move may be possible, so every hidden reward counts.
        paid = np.ravel(np.asarray(model.hidden_reward)) if reward_values is None else reward_values
        return dataclasses.replace(unpaid_spaces(model), rewards=as_reward_values(paid))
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


def unpaid_spaces(model: POMDP) -> Spaces:
    """What the model's agent sees if hidden rewards stay numbers, as traced ones must."""
    return learner_spaces(replaced(model, hidden_reward=None))
