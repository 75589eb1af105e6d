"""The class of models to learn a problem in."""

from typing import Any

import equinox as eqx

from omle_jax.analysis.revealing import revealing
from omle_jax.cli.registry import AUTO, MODEL_CLASS
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces
from omle_jax.model.symbols import emitting, learner_spaces

WINDOWS = (1, 2, 3)
# A smaller σ constrains nothing, and is no reason to pay for a longer window.
CLEARLY_REVEALING = 0.02
_SHARE_OF_SIGMA = 0.8
_MOST_GYM_STATES = 16
_USUAL = {"alpha": 0.0, "window": 1, "stationary": True, "emission_given": None}


def model_class(model: POMDP, **given: Any) -> dict[str, Any]:
    """`states`, `alpha`, `window`, `stationary` and `emission_given` of a class that holds `model`.

    Nothing else is taken from the model. Settings that are given, and not None, are kept. α is 0
    unless the papers' assumptions hold: emissions by state, rewards by observation, a class of the
    model's own shape, and a σ clearly above 0.
    """
    given = {name: value for name, value in given.items() if value is not None}
    rewards = learner_spaces(model).rewards
    # Only shapes are worked out, since a large model has no room for its table by move.
    seen = eqx.filter_eval_shape(lambda model: emitting(model, rewards), model)
    own = {"states": model.states, "emission_given": seen.emission_given}
    chosen = {**own, "stationary": seen.stationary, "alpha": 0.0, "window": 1, **given}
    holds = own.items() <= chosen.items() and (seen.stationary or not chosen["stationary"])
    if holds and seen.emission_given == "state" and rewards is None and given.get("alpha") != 0:
        for window in [given["window"]] if "window" in given else WINDOWS:
            fits = model.horizon is None or window <= model.horizon + 1
            if fits and (sigma := revealing(model, window)) >= CLEARLY_REVEALING:
                chosen |= {"window": window, "alpha": float(f"{_SHARE_OF_SIGMA * sigma:.2g}")}
                break
    return {name: given.get(name, chosen[name]) for name in MODEL_CLASS}


def found_states(needs_states: bool, **given: Any) -> dict[str, Any]:
    """`states` set to auto, unless the learner or a flag that is given needs their number."""
    unusual = any(given.get(name, value) != value for name, value in _USUAL.items())
    found = given.get("states") == AUTO or not ("states" in given or needs_states or unusual)
    return {"states": AUTO} if found else {}


def gymnasium_class(spaces: Spaces) -> dict[str, Any]:
    """The class for a learner that must be told one."""
    count = _MOST_GYM_STATES if spaces.open_observations else len(spaces.observations)
    return {"states": min(max(count, 2), _MOST_GYM_STATES), **_USUAL}
