"""POMDPs as Gymnasium environments. Importing this module registers the built-in problems.

So `gymnasium.make("omle_jax.problems.gym:omle/Tiger-v0", horizon=5)` needs no import before it.
"""

import inspect
from typing import Any

import gymnasium
import jax
import numpy as np

from omle_jax.base.checks import check_count
from omle_jax.environments import simulator
from omle_jax.environments.gym import WRAPPED, Wrapped
from omle_jax.model.core import joint
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.problems import BUILDERS


class ModelEnv(gymnasium.Env):
    """The POMDP `model`, whose observations and actions are positions among its labels."""

    def __init__(self, model: POMDP, render_mode: None = None) -> None:
        check_model(model)
        if render_mode is not None:
            raise ValueError(
                f"a POMDP draws nothing; render_mode must be None, not {render_mode!r}"
            )
        self.model = model
        model = joint(model)
        if model.hidden_reward is not None and model.reward is not None:
            raise ValueError(
                "a reading pays, and Gymnasium shows only its bin; use the model itself"
            )
        self._env = simulator.ModelEnv(model)
        self._nothing_yet = len(model.spaces.observations)
        self.observation_space = gymnasium.spaces.Discrete(
            self._nothing_yet + (not model.first_seen)
        )
        self.action_space = gymnasium.spaces.Discrete(len(model.spaces.actions))
        self.metadata = {
            "render_modes": [],
            WRAPPED: Wrapped(model.spaces, model.first_seen, model.horizon),
        }
        self._state: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        """Start an episode."""
        super().reset(seed=seed)
        self._state, seen = self._env.reset(iter(self.np_random.random, None))[:2]
        return seen if self.model.first_seen else self._nothing_yet, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        """Take one action. The episode is truncated at the model's horizon."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("no episode is under way; call reset()")
        if not self.action_space.contains(action):
            raise ValueError(f"the action {action!r} is outside {self.action_space}")
        after = self._env.step(iter(self.np_random.random, None), self._state, int(action))
        reward = float(after.reward)
        if self.model.cost is not None:
            reward -= float(np.asarray(self.model.cost)[action])
        terminated, truncated = bool(after.terminated), after.state[0] == self.model.horizon
        self._state = None if terminated or truncated else after.state
        return after.seen, reward, terminated, truncated, {}


def make_problem(
    problem: str, seed: int | None = None, render_mode: None = None, **keywords: Any
) -> ModelEnv:
    """The entry point of the registered ids. `seed` stands for the problem's `key`."""
    if seed is not None:
        if "key" not in inspect.signature(BUILDERS[problem]).parameters:
            raise ValueError(f"{problem} is not drawn at random; pass seed= to reset()")
        keywords["key"] = jax.random.key(check_count("seed", seed, least=0))
    return ModelEnv(BUILDERS[problem](**keywords), render_mode)


for _name in BUILDERS:
    gymnasium.register(
        f"omle/{_name.title().replace('-', '')}-v0",
        entry_point=f"{__name__}:make_problem",
        kwargs={"problem": _name},
    )
