"""The problem that `omle learn` is given, and the settings that follow from it."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from omle_jax.cli import sources
from omle_jax.cli.choices import found_states, gymnasium_class, model_class
from omle_jax.cli.registry import AUTO
from omle_jax.model.joint import joint
from omle_jax.model.pomdp import POMDP, with_task
from omle_jax.model.spaces import Spaces
from omle_jax.model.symbols import has_reward
from omle_jax.problems.catalogue import build

_HORIZON, _LONGEST_GYM_HORIZON = 10, 30
# Told their 20 or more states, a learner takes minutes over these.
_MAZES = "t-maze", "heaven-and-hell"


class Problem(NamedTuple):
    """An environment, its labels, and a value for the task's and the class's flags."""

    env: Any
    spaces: Spaces
    settings: dict[str, Any]


def open_problem(
    text: str, given: dict[str, Any], reward: list[str] | None, needs_states: bool
) -> Problem:
    """The problem that `text` names, with a choice for the flags that are not given."""
    if needs_states and given.get("states") == AUTO:
        raise ValueError("this learner cannot find its states; pass --states N")
    horizon, path = given.get("horizon"), Path(text)
    # The name comes first, or `omle learn tiger --out tiger` could not be resumed.
    if name := sources.built_in(text):
        found = found_states(needs_states, **given) if name in _MAZES else {}
        return _model_problem(build(name, horizon), given | found, reward)
    if path.expanduser().exists() or path.suffix.lower() in (".pomdp", ".omle"):
        return _model_problem(sources.open_model(text, horizon), given, reward)
    return _gym_problem(text, given, needs_states)


def _model_problem(model: POMDP, given: dict[str, Any], pairs: list[str] | None) -> Problem:
    reward = sources.rewards_in(pairs, model.spaces)
    if reward is None and not has_reward(model):
        raise ValueError("the model has no rewards; pass --reward LABEL=X, by observation")
    horizon = given.get("horizon", model.horizon or _HORIZON)
    tasked = with_task(model, horizon, given.get("discount"), reward)
    task = {"horizon": horizon, "discount": tasked.discount}
    finds = given.get("states") == AUTO
    chosen = {"states": AUTO} if finds else model_class(joint(tasked), **given)
    return Problem(model, model.spaces, task | chosen)


def _gym_problem(text: str, given: dict[str, Any], needs_states: bool) -> Problem:
    from omle_jax.environments.gym_lanes import GymLanes

    try:
        lanes = GymLanes(text)
    except ValueError as error:
        if error.__cause__ is None:
            raise
        raise ValueError(
            f"{text!r} is no file, and {str(error).rstrip('.?')}; {sources.BUILT_IN}"
        ) from None
    with contextlib.closing(lanes):
        spaces, limit = lanes.spaces, given.get("horizon") or lanes.own_horizon()
    task = {"horizon": min(limit or _HORIZON, _LONGEST_GYM_HORIZON), "discount": 1.0}
    chosen = found_states(needs_states, **given) or gymnasium_class(spaces)
    return Problem(text, spaces, task | chosen)
