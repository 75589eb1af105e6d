"""Whatever a user passes as `env`, opened: what a learner is told of it, and its episodes."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import float_type, is_traced, namespace, replaced
from omle_jax.base.checks import check_count, check_discount, check_horizon, check_key, check_memory
from omle_jax.base.compilation import under_jit
from omle_jax.data.episodes import Episodes
from omle_jax.environments.jax_env import JaxEnv
from omle_jax.environments.lanes import MAX_MET, JaxLanes, Lanes, ModelLane
from omle_jax.environments.player import Agent, Player, check_agent
from omle_jax.environments.simulator import (
    Simulator,
    Trajectory,
    acting_in,
    agent_spaces,
    as_episodes,
    rollout,
    unpaid_spaces,
)
from omle_jax.model.core import (
    binned_spaces,
    emitting,
    has_reward,
    joint,
    step_emission,
    step_reward,
)
from omle_jax.model.covariates import covariate_values
from omle_jax.model.dynamics import open_task
from omle_jax.model.policy import Horizon, Policy, in_spaces
from omle_jax.model.pomdp import POMDP, Reward, with_task
from omle_jax.model.spaces import MAX_COMBINATIONS, Spaces
from omle_jax.model.task import Task, costs_of

# An episode in Python's lists, at the least; and a traced step with its random numbers.
_BYTES_PER_EPISODE, _BYTES_PER_TRACED_STEP = 500, 32
_JAX_LANES = 32


class Environment:
    """Where a run's episodes come from. `open_environment` makes one.

    Attributes:
        env: The model, the `JaxEnv` or the Gymnasium environment.
        task: What a learner is told.
        source: What plays the episodes.
        found: The observations met so far, if they are found as they come.
        parts: For a model with channels, its spaces with intervals for its readings; else None.
    """

    def __init__(
        self, env: Any, task: Task, source: Simulator | Player, parts: Spaces | None = None
    ) -> None:
        self.env, self.task, self.source, self.parts = env, task, source, parts
        self.found = source.lanes.found if isinstance(source, Player) else None

    @functools.cached_property
    def model(self) -> POMDP | None:
        """The true model in the task's spaces, to score policies in. None if there is none."""
        if not isinstance(self.env, POMDP) or self.task.spaces.open_observations:
            return None
        given = step_emission(self.env).shape[:4]
        if self.env.hidden_reward is not None:
            given = np.broadcast_shapes(given, step_reward(self.env).shape[:4])
        # The table, and one working copy of it.
        size = 2.0 * np.prod(given, dtype=float) * self.task.spaces.symbols * float_type().itemsize
        check_memory("the model with its rewards and endings as symbols", size)
        return emitting(self.env, self.task.spaces.rewards)

    def play(
        self, policy: Any, episodes: int, key: Any, into: list[Episodes], **limits: float
    ) -> None:
        """Play `episodes` episodes and append them to `into`, as one `Episodes`.

        What is stepped from the host keeps to `Player.play`'s `limits`, and after an exception
        appends the episodes that were finished.
        """
        if isinstance(self.source, Player):
            self.source.play(policy, episodes, key, into, **limits)
        else:
            into.append(as_episodes(self.source.run(policy, episodes, key), self.source.spaces))

    def outgrows(self, data: Episodes, since: int, steps: float) -> bool:
        """Whether the observations are on course to pass their limit within `steps` more.

        Both must say so: the rate of new ones from episode `since` on, and Chao's lower bound on
        their number, which follows from how many were met in just one episode, and in two.
        """
        if self.found is None or len(self.found.labels) < MAX_MET / 20:
            return False
        seen, room = data.rows().observations, MAX_MET - len(self.found.labels)
        episode = np.repeat(np.arange(len(data)), data.steps + 1)
        counts = np.bincount(np.unique((episode * MAX_MET + seen)[seen >= 0]) % MAX_MET)
        before = seen[: data.steps[:since].sum() + since]
        new = np.count_nonzero(counts) - np.count_nonzero(np.bincount(before[before >= 0]))
        once, twice = (counts == 1).sum(), (counts == 2).sum()
        unmet = once * (once - 1) / (2 * twice + 2)
        return bool(new and min(new / (len(seen) - len(before)) * steps, unmet) > room)

    def in_parts(self, policy: Policy) -> Policy:
        """A learner's policy with a model's channels, which it then takes by name or as read."""
        if self.parts is None or not _can_list(self.parts):
            return policy
        own = dataclasses.replace(
            policy.spaces, channels=self.parts.channels, open_observations=False
        )
        return in_spaces(policy, own)

    def close(self) -> None:
        """Close a Gymnasium environment that was made from its id."""
        if isinstance(self.source, Player):
            self.source.lanes.close()


def open_environment(env: Any, **settings: Any) -> Environment:
    """A POMDP, a `JaxEnv`, a Gymnasium environment or its id, with `task_of`'s settings."""
    if not isinstance(env, POMDP | JaxEnv):
        return _open_gymnasium(env, **settings)
    given, (env, task) = env, task_of(env, **settings)
    bins = binned_spaces(given) if isinstance(given, POMDP) and given.spaces.channels else None
    if isinstance(env, JaxEnv):
        lanes: Lanes = JaxLanes(env, 1 if task.continuing else _JAX_LANES)
    elif task.continuing or task.spaces.open_observations:
        lanes = ModelLane(env, task.spaces, bins)
    else:
        return Environment(env, task, Simulator(env, task.spaces), bins)
    player = Player(lanes, task.horizon, task.reward, task.spaces.rewards)
    return Environment(env, task, player, bins)


def task_of(
    env: Any,
    *,
    horizon: Horizon | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    cost: Reward | None = None,
    episodes: int | None = None,
) -> tuple[POMDP | JaxEnv, Task]:
    """The environment to give to `rollout`, and its task. It works on a traced environment.

    A model's channels are taken jointly, with its readings in intervals. If the combinations are
    too many to list, or a reading pays, observations and rewards are found as they come.
    """
    _check_declaration(reward, reward_values)
    if isinstance(env, POMDP):
        env = open_task(env, horizon, discount, reward, cost)
        if not has_reward(env):
            raise ValueError("the model has no rewards; pass reward=, by observation")
        prices = [env.reward[name] for name in env.spaces.measured if env.reward is not None]
        pays = any(is_traced(price) or np.any(price) for price in prices)
        listed = _can_list(binned_spaces(env.at(None))) and not pays
        env = joint(env) if listed else env
        spaces = agent_spaces(env, reward_values)
        horizon, discount, cost = env.horizon or math.inf, env.discount, env.cost
        seen, reward = (spaces.observations, env.reward) if listed else (None, None)
    elif isinstance(env, JaxEnv):
        if horizon is None:
            raise ValueError("a JaxEnv has no horizon; pass horizon=, the number of actions")
        spaces, seen = env.spaces, env.spaces.observations
    else:
        hint = "pass its .model" if hasattr(env, "model") else "use om.learn for Gymnasium"
        raise ValueError(
            f"only a POMDP or an om.JaxEnv can be traced, not a {type(env).__name__}; {hint}"
        )
    task = Task(
        observations=seen,
        actions=spaces.actions,
        horizon=horizon,
        discount=1.0 if discount is None else discount,
        reward=reward,
        reward_values=spaces.rewards if isinstance(env, POMDP) else reward_values,
        cost=cost,
        first_seen=env.first_seen,
        ends=spaces.ends,
        episodes=episodes,
    )
    if isinstance(env, JaxEnv):
        spaces = dataclasses.replace(spaces, rewards=task.spaces.rewards)
        env = replaced(env, spaces=spaces, reward=task.reward)
    return env, task


def _open_gymnasium(
    env: Any, *, horizon: Horizon | None = None, discount: float | None = None, **settings: Any
) -> Environment:
    from omle_jax.environments.gym import GymLanes

    _check_declaration(settings.get("reward"), settings.get("reward_values"))
    lanes = GymLanes(env)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(lanes.close)
        horizon = lanes.own_horizon() if horizon is None else horizon
        if horizon is None:
            raise ValueError(
                "the environment has no step limit; pass horizon=, the number of actions"
            )
        task = Task(
            observations=None if lanes.found else lanes.spaces.observations,
            actions=lanes.spaces.actions,
            horizon=horizon,
            discount=1.0 if discount is None else discount,
            first_seen=lanes.first_seen,
            **settings,
        )
        if task.continuing and lanes.count > 1:
            raise ValueError("a continuing task is one endless episode; pass a single environment")
        on_failure.pop_all()
    # Where every step costs, an ending is the best that could happen, so a learner must allow for
    # one before it has seen any.
    paid = task.spaces.rewards if task.reward is None else task.reward
    if lanes.wrapped is None and paid is not None and np.max(paid) < 0:
        task = replaced(task, spaces=dataclasses.replace(task.spaces, ends=True))
    player = Player(lanes, task.horizon, task.reward, task.spaces.rewards)
    return Environment(lanes.env, task, player)


def _can_list(spaces: Spaces) -> bool:
    return math.prod(len(labels) for _, labels in spaces.channels or ()) <= MAX_COMBINATIONS


def _check_declaration(reward: Reward | None, reward_values: Any) -> None:
    if reward is not None and reward_values is not None:
        raise ValueError(
            "pass reward= (by observation) or reward_values= (the rewards that can occur), not both"
        )


def simulate(
    env: Any,
    policy: Policy | Agent | None = None,
    *,
    episodes: int,
    key: Any,
    horizon: int | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    reward_values: Any = None,
    cost: Reward | None = None,
    covariates: Any = None,
) -> Episodes:
    """Play a policy and record what happens. A `Policy` in a POMDP or a `JaxEnv` can be traced.

    Args:
        env: A POMDP, a `JaxEnv`, or a Gymnasium environment: single, vector or an id.
        policy: A `Policy`, or your own agent with its `start` and `act`. None acts uniformly.
        episodes: How many to play.
        key: A JAX key. It seeds the policy, the model and every reset.
        horizon: The most actions in an episode. Left out, it is the model's, else the policy's,
            else the Gymnasium environment's step limit.
        discount: Checked, and otherwise without effect: rewards are recorded undiscounted.
        reward: Reward by observation, in place of the model's. Any other environment must pay
            the same, or always pay 0.
        reward_values: The rewards that can occur, which makes an environment's rewards
            symbols. Left out, they are those that the policy reads, if it reads any.
        cost: What each action costs, in place of the model's: `[A]` or a mapping from label.
        covariates: For a model that has them, each one's values by name. They broadcast to
            `[episodes, horizon + 1]`, and those of a step drive the move out of it.

    Returns:
        The episodes. Their `rewards`, `[episodes, L]`, are what each action paid less its cost, or
        None for a model without rewards. Rewards that are symbols are recorded as the agent saw
        them, whatever `reward` and `cost` are. Traced, L is the horizon. A model's hidden path
        is their `states`.
    """
    episodes, key = check_count("episodes", episodes), check_key(key)
    _check_declaration(reward, reward_values)
    if horizon is not None:
        horizon = check_horizon(horizon)
    if covariates is not None and not (isinstance(env, POMDP) and env.spaces.covariates):
        raise ValueError("the environment has no covariates; leave out covariates=")
    if discount is not None:
        check_discount(discount)
    if policy is not None:
        check_agent(policy)
    read, declared = None, False
    if isinstance(policy, Policy):
        read, declared = policy.spaces.rewards, not policy.spaces.open_rewards
        own_horizon = isinstance(env, POMDP) and env.horizon
        if horizon is None and not own_horizon and policy.default_horizon < math.inf:
            horizon = policy.default_horizon
    if isinstance(env, POMDP):
        model = with_task(env, horizon, discount, reward, cost)
        if read is not None and env.hidden_reward is not None:
            model = with_task(env, model.horizon, cost=cost)
            if reward_values is None and is_traced(model.hidden_reward) and declared:
                reward_values = read
        data = _in_model(model, policy, episodes, key, reward_values, covariates)
        return _less_cost(data, model.cost)

    if read is not None and reward_values is None and declared:
        reward, reward_values = None, read
    settings = {"horizon": horizon, "reward": reward, "reward_values": reward_values, "cost": cost}
    if under_jit() or is_traced(env, policy, key, settings) or getattr(env, "traced", False):
        if not isinstance(env, JaxEnv):
            raise ValueError(
                "a Gymnasium environment cannot be traced by jit, vmap or grad; write it as an "
                "om.JaxEnv, or simulate outside them"
            )
        env, task = task_of(env, **settings)
        traced = _traced(env, policy, task.spaces, task.horizon, episodes, key)
        return _less_cost(as_episodes(traced, task.spaces), task.cost)
    played: list[Episodes] = []
    with contextlib.closing(open_environment(env, **settings)) as environment:
        check_memory(f"playing {episodes:,} episodes", _BYTES_PER_EPISODE * episodes)
        environment.play(policy, episodes, key, played)
    return _less_cost(played[0], environment.task.cost)


def _in_model(
    model: POMDP, who: Any, episodes: int, key: Any, reward_values: Any, covariates: Any
) -> Episodes:
    assert model.horizon is not None
    values = _covariates(model, covariates, (episodes, model.horizon + 1))
    listed = reward_values is not None or not is_traced(model.hidden_reward)
    spaces = agent_spaces(model, reward_values) if listed else unpaid_spaces(model)
    if under_jit() or is_traced(model, who, key, values):
        played = _traced(model, who, spaces, model.horizon, episodes, key, values)
    elif who is None or (
        isinstance(who, Policy) and (_can_list(spaces) or not who.spaces.open_observations)
    ):
        played = Simulator(model, spaces).run(who, episodes, key, values, hidden=True)
    else:
        played = _stepped(model, who, spaces, episodes, key, values)
    if values is not None:
        xp, places = namespace(played), np.arange(played.observations.shape[1])[None]
        values = xp.where((places <= played.steps[:, None])[..., None], values[:, : places.size], 0)
    return as_episodes(
        played, spaces, covariates=values, **({} if has_reward(model) else {"rewards": None})
    )


def _covariates(model: POMDP, given: Any, shape: tuple[int, int]) -> Any:
    if model.spaces.covariates is None:
        return None
    values = covariate_values(model.spaces.covariates, given)
    try:
        return namespace(values).broadcast_to(values, (*shape, values.shape[-1]))
    except ValueError:
        raise ValueError(
            f"covariates must broadcast to [episodes, horizon + 1], which is {list(shape)}, not be "
            f"{list(values.shape[:-1])}; one value for each episode is [episodes, 1]"
        ) from None


def _stepped(
    model: POMDP, who: Any, spaces: Spaces, episodes: int, key: Any, covariates: Any
) -> Trajectory:
    """The episodes of an agent, or of a policy that knows only some combinations of channels."""
    bins, own, parts = None, spaces, list[Episodes]()
    if isinstance(who, Policy):
        bins = binned_spaces(model)
        own = dataclasses.replace(spaces, observations=(), channels=None, open_observations=True)
    lane = ModelLane(model, own, bins, () if covariates is None else covariates)
    outcomes = lane.outcomes = []
    Player(lane, model.horizon).play(who, episodes, key, parts)
    (data,) = parts
    seen, states, readings = zip(
        *((one.seen, one.state[1], one.readings) for one in outcomes), strict=True
    )
    rows: Any = dataclasses.replace(
        data.rows(), observations=np.array(seen, np.int32), states=np.array(states, np.int32),
        measurements=np.array(readings) if spaces.measured else None,
    ).padded(data.steps, data.width)  # fmt: skip
    played = Trajectory(rows.observations, rows.actions, rows.rewards, data.steps, data.endings)
    return played._replace(states=rows.states, measurements=rows.measurements)


def _traced(
    env: Any,
    who: Any,
    spaces: Spaces,
    horizon: int,
    episodes: int,
    key: Any,
    covariates: Any = None,
) -> Trajectory:
    if not isinstance(who, Policy | None):
        raise ValueError(
            "an agent with start and act cannot be traced by jit, vmap or grad; use a Policy, or "
            "simulate outside them"
        )
    size = _BYTES_PER_TRACED_STEP * episodes * (horizon + 1)
    check_memory(f"simulating {episodes:,} episodes of {horizon:,} actions", size)
    who, hidden = who and acting_in(who, spaces, "the environment"), isinstance(env, POMDP)
    play = functools.partial(rollout, env, who, horizon, hidden=hidden)
    return jax.vmap(play)(jax.random.split(key, episodes), covariates)


def _less_cost(data: Episodes, cost: Any) -> Episodes:
    if cost is None or data.spaces.rewards is not None:
        return data
    net = (0 if data.rewards is None else data.rewards) - costs_of(cost, data.actions)
    return replaced(data, stored=dataclasses.replace(data.stored, rewards=net))
