"""What a learner is told about its environment."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from omle_jax.base.checks import check_count, check_discount, check_horizon
from omle_jax.base.display import Summarised
from omle_jax.model.pomdp import Reward, reward_table
from omle_jax.model.rewards import cost_table
from omle_jax.model.spaces import Spaces, as_labels, as_reward_values, show


class Task(Summarised, eqx.Module):
    """The spaces, horizon, discount and known rewards. It says nothing of the dynamics.

    `learn` makes one from the environment. Make your own to drive a learner's steps yourself.

    Args:
        observations: The observations' labels, or their number. None if they are found as they
            come: each round's episodes then bring the labels met so far.
        actions: The actions' labels, or their number.
        horizon: The number of actions in an episode.
        discount: From 0 to 1.
        reward: Reward by observation: `[O]`, `[horizon + 1, O]` or a mapping from label.
        reward_values: In place of `reward`, the rewards that can occur. They become symbols.
            With neither, rewards are found as they come, in the episodes.
        cost: What each action costs: `[A]` or a mapping from label. It is taken from the return,
            and is never part of an episode's rewards.
        first_seen: Whether there is an observation before the first action.
        ends: Whether an episode is known to be able to end before the horizon.
        episodes: How many episodes the learner will get in all, if that is known.
        mesh: A `jax.sharding.Mesh` for the learner to spread its work over.
    """

    spaces: Spaces = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    discount: float
    reward: Float[np.ndarray, "*steps O"] | None
    cost: Float[np.ndarray, " A"] | None
    first_seen: bool = eqx.field(static=True)
    episodes: int | None = eqx.field(static=True)
    mesh: Any = eqx.field(static=True)

    def __init__(
        self,
        *,
        observations: Any,
        actions: Any,
        horizon: int,
        discount: float = 1.0,
        reward: Reward | None = None,
        reward_values: Any = None,
        cost: Reward | None = None,
        first_seen: bool = True,
        ends: bool = False,
        episodes: int | None = None,
        mesh: Any = None,
    ) -> None:
        if observations is None and reward is not None:
            raise ValueError(
                "reward= needs a list of the observations, and these are found as they come; "
                "leave it out, and the rewards will be found too"
            )
        self.spaces = Spaces(
            () if observations is None else as_labels("observations", observations),
            as_labels("actions", actions),
            None if reward_values is None else as_reward_values(reward_values),
            bool(ends),
            open_observations=observations is None,
            open_rewards=reward is None and reward_values is None,
        )
        self.horizon = check_horizon(horizon)
        self.discount = check_discount(discount)
        self.reward = None if reward is None else reward_table(reward, self.spaces, self.horizon)
        self.cost = None if cost is None else cost_table(cost, self.spaces)
        self.first_seen = bool(first_seen)
        self.episodes = None if episodes is None else check_count("episodes", episodes)
        self.mesh = mesh

    def _facts(self) -> dict[str, Any]:
        spaces, found = self.spaces, "found as they come"
        declared = show(spaces.rewards) if spaces.rewards else "by observation"
        return {
            "actions": show(spaces.actions),
            "observations": found if spaces.open_observations else show(spaces.observations),
            "reward": found if spaces.open_rewards else declared,
            "cost": None if self.cost is None else "by action",
            "horizon": self.horizon,
            "discount": self.discount,
            "episodes": self.episodes,
        }
