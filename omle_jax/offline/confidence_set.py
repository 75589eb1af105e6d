"""The confidence set of a fixed log, searched until the answer stops moving."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from omle_jax.base.arrays import float_type, replaced, take
from omle_jax.base.checks import check_concrete, check_horizon
from omle_jax.base.compilation import quick_jit
from omle_jax.base.keys import generator
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.families.base import Parameters
from omle_jax.families.model_class import constrained, public_model
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces
from omle_jax.offline.log import checked_log
from omle_jax.offline.restarts import (
    Settings,
    best_first,
    best_fits,
    climbed,
    device_key,
    distinct,
    varied,
)
from omle_jax.search.ascent import Optimum, constrained_argmax
from omle_jax.search.goals import Goal, Objective

_argmax = quick_jit(constrained_argmax)

_STAGES, _STEPS = 10, 8  # replans in a search, and steps between them
_LEAST_SEARCHES, _MOST_SEARCHES = 3, 12
_SETTLED = 0.005  # of the distance that the value has moved from the fit's
_LEADERS, _RANDOM = 4, 3  # of a search's starts


class ConfidenceSet:
    """The α-revealing models of a log, ranked by likelihood.

    Args:
        caller: The public function, for messages.
        task: `plan`'s horizon, discount, reward and cost.
        others: Further labels that the models must know: a policy's.

    Attributes:
        family: The models.
        objective: The task in which they are valued.
        fits: The likeliest found so far. A search that meets a likelier one updates them.
    """

    def __init__(
        self,
        caller: str,
        data: Episodes,
        key: Any,
        task: tuple[Any, Any, Any, Any],
        *,
        alpha: float = 0.0,
        window: int = 1,
        others: Spaces | None = None,
        **model_class: Any,
    ) -> None:
        instead = "log_likelihood and evaluate can be"
        check_concrete(caller, instead, data, key, task, model_class)
        check_episodes(data)
        horizon, discount, reward, cost = task
        log = checked_log(_widened(data, others, reward))
        length = 0 if horizon in (None, math.inf) else check_horizon(horizon)
        self.family = constrained(log.family(length, **model_class), alpha, window)
        if horizon is None and self.family.template.horizon is None:
            horizon = int(data.steps.max())
        self.objective = Objective(self.family, horizon, discount, reward, cost)
        self._rng, self._batch = generator(key), log.batch(self.family)
        given = [self.family.origin] * (model_class["family"] is not None)
        self.fits = best_fits(self.family, log, Settings(), self._rng, given).fits

    def model(self, parameters: Parameters) -> POMDP:
        """A member in the task, as the user knows it."""
        return self.objective.task(public_model(self.family, parameters))

    def seen(self, parameters: Parameters | None = None) -> POMDP:
        """A member in the task, emitting whole symbols. Left out, the likeliest."""
        chosen = self.fits.parameters[0] if parameters is None else parameters
        return self.objective.task(self.family.seen(chosen))

    def extreme(self, goal: Goal, beta: float, fitted_value: float) -> Optimum:
        """The goal's largest value within `beta` of the best log-likelihood.

        Values, with `fitted_value` that of the best fit, are in the objective's mapped units.
        """
        found = self._search(goal, beta, None)
        for done in range(2, _MOST_SEARCHES + 1):
            if found.reference > self.fits.log_likelihood[0] + 0.02 * beta:
                starts = np.concatenate([found.likeliest[None], self.fits.parameters[:-1]])
                self.fits = best_first(climbed(self.family, starts, self._batch, 200))
                found = self._search(goal, beta, found)
                continue
            last, found = found, self._search(goal, beta, found)
            rise = float(found.value) - float(last.value)
            if rise < 0 and found.reference - last.score <= beta:
                leaders = np.concatenate([last.parameters[None], found.leaders[:-1]])
                found = last._replace(reference=found.reference, leaders=leaders)
            if done >= _LEAST_SEARCHES and not rise > _SETTLED * abs(found.value - fitted_value):
                break
        return found

    def _search(self, goal: Goal, beta: float, last: Optimum | None) -> Optimum:
        """From the best fits, the `last` leaders, neighbours of the best fit and random models."""
        family, count = self.family, Settings.restarts
        afresh = np.arange(count) >= count - _RANDOM
        starts = varied(family, take(self.fits, np.zeros(count, int)), afresh, self._rng)
        kept = [self.fits.parameters[0], *(family.soften(p, 0.05) for p in distinct(self.fits)[:2])]
        if last is not None:
            kept += [last.leaders[0], *(family.soften(p, 0.02) for p in last.leaders[:_LEADERS])]
        starts[: len(kept)] = kept
        radius, key = np.asarray(beta, float_type()), device_key(self._rng)
        return jax.device_get(
            _argmax(
                family, goal, self._batch, take(self.fits, 0), starts, radius, key,
                stages=_STAGES, steps=_STEPS,
            )
        )  # fmt: skip


def _widened(data: Episodes, others: Spaces | None, reward: Any) -> Episodes:
    """The episodes in spaces that also hold what a policy or a reward table knows of."""
    spaces = data.spaces
    if isinstance(spaces.observations, range) and np.ndim(reward) > 0:
        count = max(len(spaces.observations), np.shape(reward)[-1])
        spaces = dataclasses.replace(spaces, observations=range(count))
        data = replaced(data, spaces=spaces)
    if others is None:
        return data
    others = dataclasses.replace(
        others if (others.channels is None) == (spaces.channels is None) else spaces,
        actions=others.actions,
        rewards=spaces.rewards and (others.rewards or spaces.rewards),
        ends=False,
    )
    return data + replaced(data[:0], spaces=others)
