"""A learner by its name, and the class of models to learn a problem in."""

from typing import Any

import equinox as eqx

from omle_jax import learners
from omle_jax.analysis.revealing import revealing
from omle_jax.cli.commands import AUTO, LEARNERS, MODEL_CLASS
from omle_jax.model.core import emitting, joint, learner_spaces
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Spaces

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


def learner_class(model: POMDP | Spaces, needs_states: bool, **given: Any) -> dict[str, Any]:
    """`states` set to auto, unless the learner or a flag that is given needs their number.

    The class is then the model's own or, given only spaces, one with a state for each observation.
    """
    if needs_states and given.get("states") == AUTO:
        raise ValueError("this learner cannot find its states; pass --states N")
    unusual = any(given.get(name, value) != value for name, value in _USUAL.items())
    if given.get("states") == AUTO or not ("states" in given or needs_states or unusual):
        return {"states": AUTO}
    if isinstance(model, POMDP):
        return model_class(joint(model), **given)
    count = _MOST_GYM_STATES if model.open_observations else len(model.observations)
    return {"states": min(max(count, 2), _MOST_GYM_STATES), **_USUAL}


def settings_of(name: str) -> tuple[str, ...]:
    """The settings that the learner of this name takes."""
    if name not in LEARNERS:
        raise ValueError(f"there is no learner {name!r}; the learners are {', '.join(LEARNERS)}")
    return LEARNERS[name][1]


def make_learner(name: str, **settings: Any) -> Any:
    """The learner of this name, with those of the settings that it takes."""
    taken: dict[str, Any] = {key: settings.get(key) for key in settings_of(name)}
    taken = {key: value for key, value in taken.items() if value not in (None, AUTO)}
    kind = getattr(learners, LEARNERS[name][0])
    wraps = name in ("explore-then-commit", "boosted")
    return kind(learners.OMLE(**taken)) if wraps else kind(**taken)
