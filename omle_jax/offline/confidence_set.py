"""The confidence set of a fixed log, searched until the answer stops moving."""

import dataclasses
from typing import Any

import numpy as np

from omle_jax.base.arrays import replaced, take
from omle_jax.base.checks import check_horizon
from omle_jax.base.keys import generator
from omle_jax.families.space import constrained, space_for, valued
from omle_jax.model.episodes import Episodes, check_episodes
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces
from omle_jax.model.symbols import step_reward
from omle_jax.offline.fitting import best_fits
from omle_jax.offline.tournament import Rules
from omle_jax.search import population
from omle_jax.search.confidence import Found, search
from omle_jax.search.goals import Goal

_STEPS = 8  # between replans
_LEAST_SEARCHES, _MOST_SEARCHES = 3, 12
_SETTLED = 0.005  # of the distance that the value has moved from the fit's


class LoggedSet:
    """The α-revealing models of a log, ranked by likelihood.

    Attributes:
        space: The models, with their task.
        fits: The likeliest found so far. A search that meets a likelier one updates them.
    """

    def __init__(
        self,
        data: Episodes,
        key: Any,
        *,
        alpha: float,
        window: int,
        horizon: int | None,
        discount: float | None,
        reward: Any,
        others: Spaces | None = None,
        **model_class: Any,
    ) -> None:
        check_episodes(data)
        data = _widened(data, others, reward)
        space = space_for(data, 0 if horizon is None else check_horizon(horizon), **model_class)
        if horizon is None and space.template.horizon is None:
            horizon = int(data.steps.max())
        self.space = constrained(valued(space, horizon, discount, reward), alpha, window)
        step_reward(self.space.model(space.origin))  # refuses a task with no rewards
        self._rng = generator(key)
        given = model_class["family"] is not None
        outcome, self._batch = best_fits(self.space, data, Rules(), self._rng, given=given)
        self.fits = outcome.fits

    @property
    def fitted(self) -> POMDP:
        """The likeliest model, emitting whole symbols."""
        return self.space.seen(take(self.fits.parameters, 0))

    def extreme(self, goal: Goal, beta: float, fitted_value: float) -> Found:
        """The goal's largest value within `beta` of the best log-likelihood."""
        found: Found | None = None
        for done in range(1, _MOST_SEARCHES + 1):
            last, leaders = found, found.leaders if found else []
            found = search(
                self.space, self._batch, self.fits, goal, beta, leaders, self._rng, steps=_STEPS
            )
            if found.reference > self.fits.log_likelihood[0] + 0.02 * beta:
                points = [
                    found.likeliest,
                    *(take(self.fits.parameters, i) for i in range(population.SIZE - 1)),
                ]
                self.fits = population.climb(self.space, points, self._batch, 200)
            elif last is not None:
                rise, distance = found.value - last.value, abs(found.value - fitted_value)
                if rise < 0 and found.reference - last.score <= beta:
                    found = last._replace(
                        reference=found.reference, leaders=[last.parameters, *found.leaders]
                    )
                if done >= _LEAST_SEARCHES and not rise > _SETTLED * distance:
                    break
        assert found is not None
        return found


def _widened(data: Episodes, others: Spaces | None, reward: Any) -> Episodes:
    """The episodes in spaces that also hold what a policy or a reward table knows of."""
    spaces = data.spaces
    if isinstance(spaces.observations, range) and np.ndim(reward) > 0:
        count = max(len(spaces.observations), np.shape(reward)[-1])
        spaces = dataclasses.replace(spaces, observations=range(count))
        data = replaced(data, spaces=spaces)
    if others is None:
        return data
    others = Spaces(
        others.observations, others.actions, spaces.rewards and (others.rewards or spaces.rewards)
    )
    return data + replaced(data[:0], spaces=others)
