"""Choosing the number of hidden states."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from omle_jax.base.checks import check_count
from omle_jax.base.display import Summarised
from omle_jax.base.keys import generator
from omle_jax.families.space import space_for
from omle_jax.inference.likelihood import log_likelihood
from omle_jax.model.episodes import Episodes, check_episodes
from omle_jax.model.pomdp import EmissionGiven
from omle_jax.offline.fitting import Fit, best_fits, reported
from omle_jax.offline.tournament import Rules


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Selection(Summarised):
    """What `choose_states` returns.

    Attributes:
        states: The chosen number of states.
        criterion: "BIC", where lower is better, or "held-out log-likelihood", where higher is.
        scores: The criterion by number of states.
        fits: The `Fit` by number of states.
    """

    states: int
    criterion: str
    scores: dict[int, float]
    fits: dict[int, Fit]

    def _facts(self) -> dict[str, Any]:
        scores = {f"{self.criterion} at {states}": score for states, score in self.scores.items()}
        return {"states": self.states, **scores}


def choose_states(
    data: Episodes,
    *,
    states: Iterable[int],
    key: jax.Array,
    held_out: Episodes | None = None,
    stationary: bool = True,
    emission_given: EmissionGiven | None = None,
) -> Selection:
    """Fit each number of `states`, and choose by BIC or by the likelihood of `held_out` episodes.

    BIC is -2 log-likelihood + parameters × ln(observed steps). The other arguments are `fit`'s.
    """
    check_episodes(data)
    if not isinstance(states, Iterable) or not (
        sizes := sorted({check_count("states", n) for n in states})
    ):
        raise ValueError("states must list the numbers to compare, such as range(1, 6)")
    rng, fits, scores = generator(key), {}, {}
    length = 0 if held_out is None else int(held_out.steps.max())
    for size in sizes:
        space = space_for(
            data,
            length,
            states=size,
            stationary=stationary,
            emission_given=emission_given,
            family=None,
        )
        fits[size] = reported(space, *best_fits(space, data, Rules(), rng, given=False))
        if held_out is not None:
            scores[size] = float(np.sum(log_likelihood(fits[size].model, held_out)))
        else:
            free = sum(table.size - table[..., 0].size for table in space.origin.values())
            observed = max(int((data.observations >= 0).sum()), 1)
            scores[size] = free * math.log(observed) - 2 * fits[size].log_likelihood
    if held_out is None:
        return Selection(min(scores, key=scores.__getitem__), "BIC", scores, fits)
    return Selection(max(scores, key=scores.__getitem__), "held-out log-likelihood", scores, fits)
