"""What a person typed, as the thing that it names: a model, a saved file, rewards by label."""

import contextlib
import math
import zipfile
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import omle_jax as om
from omle_jax.cli.terminal import say
from omle_jax.learners.driver import UNFINISHED
from omle_jax.model.policy import Horizon
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Labels, Spaces, show
from omle_jax.problems import BUILDERS

BUILT_IN = f"the built-in problems are {', '.join(BUILDERS)}"


def built_in(text: str, horizon: Horizon | None) -> POMDP | None:
    """The built-in problem that `text` spells, if any, with the horizon if that is a number."""
    build = BUILDERS.get(text.lower().replace("_", "-"))
    if build is None:
        return None
    return build() if horizon in (None, math.inf) else build(horizon=horizon)


def open_source(text: str, horizon: Horizon | None = None) -> Any:
    """The file or folder at `text`, or else the built-in problem of that name."""
    path = Path(text).expanduser()
    if not text or not path.exists():
        if model := built_in(text, horizon):
            return model
        raise ValueError(f"there is no file or built-in problem {text!r}; {BUILT_IN}")
    if path.is_dir() or path.suffix == ".omle" or (path.is_file() and zipfile.is_zipfile(path)):
        return om.load(path)
    return om.read_pomdp(path)


def open_model(text: str, horizon: Horizon | None) -> POMDP:
    """The model that `text` names; for a run, the one that it learned."""
    thing = open_source(text, horizon)
    model = getattr(thing, "model", thing)
    if model is None:
        why = "has not finished" if thing.policy is None else "kept no model"
        raise ValueError(f"the run in {text} {why}, so there is no model to use")
    if not isinstance(model, POMDP):
        raise ValueError(f"{text} holds a saved {type(thing).__name__}, not a model")
    if getattr(thing, "status", None) == UNFINISHED:
        say(f"{text}: {UNFINISHED}")
    return model


def label_text(label: Hashable) -> str:
    """A label as the commands print it."""
    return f"({', '.join(map(label_text, label))})" if isinstance(label, tuple) else str(label)


def horizon_in(text: str | None) -> Horizon | None:
    """The number of `--horizon N|inf`."""
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        number = float(text.lower().replace("infinite", "inf"))
        if number == math.inf or number.is_integer():
            return number if number == math.inf else int(number)
    raise ValueError(f"--horizon takes a whole number or inf, not {text!r}")


def rewards_in(pairs: Sequence[str] | None, spaces: Spaces) -> dict[Any, Any] | None:
    """Each `--reward LABEL=X` by observation or, with channels, `CHANNEL:LABEL=X` by channel."""
    if not pairs:
        return None
    if spaces.open_observations and not spaces.observations:
        raise ValueError("--reward cannot name observations that are found as they come; omit it")
    if spaces.channels is None:
        return _amounts("--reward", pairs, spaces.observations, "observations")
    places = {
        str(name) if name in spaces.measured else f"{name}:{label_text(label)}": (name, label)
        for name, labels in spaces.channels
        for label in labels
    }
    paid: dict[Any, Any] = {}
    for text, amount in _amounts("--reward", pairs, list(places), "observations").items():
        name, label = places[text]
        paid[name] = amount if name in spaces.measured else {**paid.get(name, {}), label: amount}
    return paid


def costs_in(pairs: Sequence[str] | None, spaces: Spaces) -> dict[Any, float] | None:
    """Each `--cost ACTION=X` by action."""
    return _amounts("--cost", pairs, spaces.actions, "actions") if pairs else None


def covariates_in(pairs: Sequence[str] | None, spaces: Spaces) -> dict[Any, Any] | None:
    """Each `--covariates NAME=X` as a number, or as the level that is printed so."""
    levels, values = {own.name: own.levels for own in spaces.covariates or ()}, {}
    for text, _, value in (pair.partition("=") for pair in pairs or ()):
        name = label_named("--covariates", text, list(levels), "covariates")
        values[name] = (
            label_named("--covariates", value, own, "levels")
            if (own := levels[name])
            else _number(value, f"--covariates {text}")
        )
    return values or None


def reward_list(text: str | None) -> list[float] | None:
    """The numbers of `--reward-values X,Y`."""
    if text is None:
        return None
    return [_number(part, f"--reward-values {text}") for part in text.split(",")]


def _amounts(flag: str, pairs: Sequence[str], labels: Labels, what: str) -> dict[Any, float]:
    amounts = {}
    for pair in pairs:
        text, equals, amount = pair.rpartition("=")
        if not equals:
            raise ValueError(
                f"{flag} takes LABEL=X, such as {label_text(labels[0])}=1, not {pair!r}"
            )
        label = label_named(flag, text, labels, what)
        if label in amounts:
            raise ValueError(f"{flag} names {text!r} more than once")
        amounts[label] = _number(amount, f"{flag} {pair}")
    return amounts


def label_named(flag: str, text: str, labels: Labels, what: str) -> Hashable:
    """The one of `labels`, which are `what`, that is printed as `text`."""
    for spelling in (str, _loosely):
        found = [label for label in labels if spelling(label_text(label)) == spelling(text)]
        if len(found) > 1:
            raise ValueError(f"{flag} names {text!r}, which could be any of {show(found)}")
        if found:
            return found[0]
    raise ValueError(f"{flag} names {text!r}, which is not among the {what} {show(labels)}")


def _loosely(text: str) -> Any:
    """The same for `25` and `25.0`, and for `(a, 1)` and `a,1`."""
    try:
        return float(text)
    except ValueError:
        return [part.strip(" '\"") for part in text.strip("() ").split(",")]


def _number(text: str, place: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{place}: {text!r} is not a finite number")
    return number
