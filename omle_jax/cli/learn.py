"""`omle learn`."""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from omle_jax.cli import sources
from omle_jax.cli.choices import model_class
from omle_jax.cli.registry import make_learner, settings_of
from omle_jax.cli.terminal import SECONDS_BETWEEN_LINES, Result, facts, say
from omle_jax.learners.driver import Metrics
from omle_jax.learners.run import Run
from omle_jax.model.joint import joint
from omle_jax.model.pomdp import POMDP, with_task
from omle_jax.model.spaces import Spaces
from omle_jax.model.symbols import has_reward
from omle_jax.problems.catalogue import build
from omle_jax.run.learning import learn, round_note
from omle_jax.storage.archive import RUN_FILE
from omle_jax.storage.folder import METRICS_FILE

_HORIZON, _LONGEST_GYM_HORIZON = 10, 30
_MOST_GYM_STATES = 16
_EPISODES, _DETERMINISTIC_EPISODES = 300, 20_000
_XI = 0.5


class _Problem(NamedTuple):
    """An environment, its labels, and a value for the task's and the class's flags."""

    env: Any
    spaces: Spaces
    settings: dict[str, Any]


def run(
    *,
    problem: str,
    learner: str,
    seed: int,
    reward: list[str] | None,
    reward_values: str | None,
    cost: list[str] | None,
    out: Path | None,
    resume: bool,
    quiet: bool,
    **flags: Any,
) -> Result:
    """Learn, and sum the run up. `flags` are the settings, each None where it was left out."""
    name = learner.lower().replace("_", "-")
    used = ("horizon", "discount", "episodes", *settings_of(name))
    given = {flag: value for flag, value in flags.items() if value is not None and flag in used}
    values = sources.reward_list(reward_values)
    # A learner that takes no window sees one step at a time.
    found = _open(problem, given if "window" in used else {**given, "window": 1}, reward)
    episodes = _DETERMINISTIC_EPISODES if name == "deterministic" else _EPISODES
    settings = {"episodes": episodes, "xi": _XI, **found.settings, **given}
    settings = {flag: settings[flag] for flag in used if settings.get(flag) is not None}
    chosen = _as_flags({flag: value for flag, value in settings.items() if flag not in given})
    unused = _as_flags({f: v for f, v in flags.items() if v is not None and f not in used})

    opening = f"Learning {problem} with {name}" + f", choosing {chosen}" * bool(chosen)
    result = learn(
        found.env,
        make_learner(name, **settings),
        episodes=settings["episodes"],
        key=jax.random.key(seed),
        horizon=settings["horizon"],
        discount=settings["discount"],
        reward=sources.rewards_in(reward, found.spaces),
        reward_values=values,
        cost=sources.costs_by_label(cost, found.spaces.actions),
        callback=None if quiet else _reporter(opening, settings["episodes"]),
        progress=not quiet and sys.stderr.isatty(),
        out=out,
        resume=resume,
    )
    files = []
    if out is not None:
        from omle_jax.cli.pictures import save_run_plots

        files = [RUN_FILE, METRICS_FILE, *save_run_plots(result, out.expanduser())]
    rows = {
        "chosen for you": chosen or None,
        f"of no use to {name}": unused or None,
        **_outcome(result),
        "saved": out and f"{', '.join(files)} in {out}",
    }
    last = result.history[-1]
    fields = {
        "episodes": len(result.data),
        "rounds": len(result.history),
        **({} if result.value is None else {"value": result.value}),
        **{k: last[k] for k in ("optimal_value", "regret", "regret_high", "return") if k in last},
        "problem": problem,
        "learner": name,
        "seed": seed,
        "settings": settings,
        "out": out,
    }
    return Result([facts(f"Learned {problem} with {name}", rows)], fields)


def _open(text: str, given: dict[str, Any], reward: list[str] | None) -> _Problem:
    horizon, path = given.get("horizon"), Path(text)
    # The name comes first, or `omle learn tiger --out tiger` could not be resumed.
    if name := sources.built_in(text):
        return _model_problem(build(name, horizon), given, reward)
    if path.expanduser().exists() or path.suffix.lower() in (".pomdp", ".omle"):
        return _model_problem(sources.open_model(text, horizon), given, reward)
    return _gym_problem(text, horizon)


def _model_problem(model: POMDP, given: dict[str, Any], pairs: list[str] | None) -> _Problem:
    reward = sources.rewards_in(pairs, model.spaces)
    if reward is None and not has_reward(model):
        raise ValueError("the model has no rewards; pass --reward LABEL=X, by observation")
    horizon = given.get("horizon", model.horizon or _HORIZON)
    tasked = with_task(model, horizon, given.get("discount"), reward)
    task = {"horizon": horizon, "discount": tasked.discount}
    return _Problem(model, model.spaces, task | model_class(joint(tasked), **given))


def _gym_problem(text: str, horizon: int | None) -> _Problem:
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
        spaces, limit = lanes.spaces, horizon or lanes.own_horizon()
    settings = {
        "horizon": min(limit or _HORIZON, _LONGEST_GYM_HORIZON),
        "discount": 1.0,
        "states": min(max(len(spaces.observations), 2), _MOST_GYM_STATES),
        "alpha": 0.0,
        "window": 1,
        "stationary": True,
    }
    return _Problem(text, spaces, settings)


def _as_flags(settings: dict[str, Any]) -> str:
    """Settings as they would be typed."""

    def typed(flag: str, value: Any) -> str:
        if flag == "stationary":
            return "--stationary" if value else "--step-dependent"
        return f"--{flag.replace('_', '-')} {value}".removesuffix(".0")

    return " ".join(typed(flag, value) for flag, value in settings.items())


def _reporter(opening: str, episodes: int) -> Callable[[Metrics], None]:
    """Says what was chosen once the run is under way and, in a log with no bar, how far it is."""
    spoke = -math.inf

    def report(metrics: Metrics) -> None:
        nonlocal spoke
        if spoke == -math.inf:
            say(opening)
        if time.monotonic() - spoke > SECONDS_BETWEEN_LINES:
            spoke = time.monotonic()
            if not sys.stderr.isatty():
                say(f"{metrics['episodes']}/{episodes} episodes, {round_note(metrics)}")

    return report


def _outcome(result: Run) -> dict[str, Any]:
    last = result.history[-1]
    rows: dict[str, Any] = {"episodes": f"{len(result.data):,} in {len(result.history):,} rounds"}
    rows["last round's return"] = f"{last['return']:.6g}"
    if result.value is not None:
        best, regret = f"{last['optimal_value']:.6g}", f"{last['regret']:.6g}"
        if (slack := last["regret_high"] - last["regret"]) > 0:
            best += f" to {last['optimal_value'] + slack / len(result.data):.6g}"
            regret += f" to {last['regret_high']:.6g}"
        rows |= {"policy's value": f"{result.value:.6g}", "optimal value": best, "regret": regret}
    return rows
