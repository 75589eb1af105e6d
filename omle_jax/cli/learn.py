"""`omle learn`."""

import ast
import contextlib
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from omle_jax.cli import pictures, sources
from omle_jax.cli.choices import learner_class, make_learner, settings_of
from omle_jax.cli.commands import AUTO, MODEL_CLASS, Learn
from omle_jax.cli.terminal import SECONDS_BETWEEN_LINES, Result, facts, say
from omle_jax.environments.environment import simulate
from omle_jax.learners.driver import Budget, Metrics
from omle_jax.learners.protocol import Run
from omle_jax.model.core import has_reward
from omle_jax.model.dynamics import goes_on_for_ever, planning_task
from omle_jax.model.spaces import Spaces
from omle_jax.run.learning import learn, round_note
from omle_jax.storage.archive import RUN_FILE
from omle_jax.storage.folder import METRICS_FILE, saved_settings

_EPISODES, _DETERMINISTIC_EPISODES, _STEPS = 300, 20_000, 20_000
_XI, _HORIZON = 0.5, 10
_SETTINGS = ("horizon", "discount", *Budget._fields, *MODEL_CLASS, "beta", "xi")
# Without a step limit, the horizon is the longest of a few uniform episodes, and at most this.
_TRIAL_EPISODES, _TRIAL_HORIZON = 20, 200

# An environment, its labels, and a value for the flags of the task and of the model class.
Problem = tuple[Any, Spaces, dict[str, Any]]


def run(flags: Learn) -> Result:
    """Learn, and sum the run up."""
    name, problem, out = flags.learner.lower().replace("_", "-"), flags.problem, flags.out
    used = ("horizon", "discount", *Budget._fields, *settings_of(name))
    typed = {flag: getattr(flags, flag) for flag in _SETTINGS} | {
        "horizon": sources.horizon_in(flags.horizon),
        "states": _states(flags.states),
        "emission_given": flags.emission_given and flags.emission_given.value,
    }
    given = {flag: value for flag, value in typed.items() if value is not None and flag in used}
    values = sources.reward_list(flags.reward_values)
    # A learner that takes no window sees one step at a time.
    known: dict[str, Any] = {} if "window" in used else {"window": 1}
    known |= (_saved_flags(out, given) if flags.resume and out is not None else {}) | given
    env, spaces, found = _problem(problem, known, flags.reward, needs_states=name == "oom-ucb")
    settings = {"xi": _XI, **found, **known}
    if not known.keys() & set(Budget._fields):
        episodes = _DETERMINISTIC_EPISODES if name == "deterministic" else _EPISODES
        settings |= {"steps": _STEPS} if settings["horizon"] == math.inf else {"episodes": episodes}
    settings = {flag: settings[flag] for flag in used if settings.get(flag) is not None}
    chosen = _as_flags({flag: value for flag, value in settings.items() if flag not in given})
    unused = _as_flags({f: v for f, v in typed.items() if v is not None and f not in used})

    opening = f"Learning {problem} with {name}" + f", choosing {chosen}" * bool(chosen)
    result = learn(
        env,
        make_learner(name, **settings),
        **{name: settings.get(name) for name in Budget._fields},
        key=jax.random.key(flags.seed),
        horizon=settings["horizon"],
        discount=settings["discount"],
        reward=sources.rewards_in(flags.reward, spaces),
        reward_values=values,
        cost=sources.costs_in(flags.cost, spaces),
        callback=None if flags.quiet else _reporter(opening, settings),
        progress=not flags.quiet and sys.stderr.isatty(),
        out=out,
        resume=flags.resume,
    )
    drawn = pictures.save_run_plots(result, out.expanduser()) if out else []
    rows = {
        "chosen for you": chosen or None,
        f"of no use to {name}": unused or None,
        **_outcome(result),
        "saved": out and f"{', '.join([RUN_FILE, METRICS_FILE, *drawn])} in {out}",
    }
    last = result.history[-1]
    measured = ("steps", "optimal_value", "regret", "regret_high", "return")
    fields = {
        "episodes": len(result.data),
        "rounds": len(result.history),
        **({} if result.value is None else {"value": result.value}),
        **{column: last[column] for column in measured if column in last},
        "states": result.model and result.model.states,
        "status": result.status,
        "problem": problem,
        "learner": name,
        "seed": flags.seed,
        "settings": settings,
        "out": out,
    }
    return Result([facts(f"Learned {problem} with {name}", rows)], fields)


def _states(text: str | None) -> int | str | None:
    if text is None or text.lower() == AUTO:
        return text and AUTO
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"--states takes a whole number or auto, not {text!r}") from None


def _saved_flags(out: Path, given: dict[str, Any]) -> dict[str, Any]:
    """What the run that is resumed has for the flags: they need not be today's defaults."""
    saved: dict[str, Any] = {}
    for name, text in saved_settings(out.expanduser()).items():
        with contextlib.suppress(ValueError, SyntaxError):
            value = math.inf if text == "inf" else ast.literal_eval(text)
            saved[name.removeprefix("learner.").removeprefix("learner.")] = value
    names = ["horizon", "discount", "xi", "beta", *(MODEL_CLASS if saved.get("states") else ())]
    names += () if given.keys() & set(Budget._fields) else Budget._fields
    return {name: saved[name] for name in names if saved.get(name) is not None}


def _problem(
    text: str, given: dict[str, Any], pairs: list[str] | None, needs_states: bool
) -> Problem:
    """The problem that `text` names, with a choice for the flags that are not given."""
    horizon, path = given.get("horizon"), Path(text)
    # The name comes first, or `omle learn tiger --out tiger` could not be resumed.
    if (model := sources.built_in(text, horizon)) is None:
        if not path.expanduser().exists() and path.suffix.lower() not in (".pomdp", ".omle"):
            return _gym_problem(text, given, needs_states)
        model = sources.open_model(text, horizon)
    reward, discount = sources.rewards_in(pairs, model.spaces), given.get("discount")
    if reward is None and not has_reward(model):
        raise ValueError("the model has no rewards; pass --reward LABEL=X, by observation")
    endless = (
        "steps" in given and "episodes" not in given and goes_on_for_ever(model, discount, reward)
    )
    horizon = given.get("horizon", math.inf if endless else model.horizon or _HORIZON)
    tasked = planning_task(model, horizon, discount, reward)
    task = {"horizon": horizon, "discount": tasked.discount}
    return model, model.spaces, task | learner_class(tasked, needs_states, **given)


def _gym_problem(text: str, given: dict[str, Any], needs_states: bool) -> Problem:
    from omle_jax.environments.gym import GymLanes

    try:
        lanes = GymLanes(text)
    except ValueError as error:
        if error.__cause__ is None:
            raise
        raise ValueError(
            f"{text!r} is no file, and {str(error).rstrip('.?')}; {sources.BUILT_IN}"
        ) from None
    with contextlib.closing(lanes):
        spaces, horizon = lanes.spaces, given.get("horizon") or lanes.own_horizon()
        if horizon is None:
            trial = simulate(
                lanes.env, episodes=_TRIAL_EPISODES, horizon=_TRIAL_HORIZON, key=jax.random.key(0)
            )
            horizon = max(int(trial.steps.max()), _HORIZON)
    task = {"horizon": horizon, "discount": 1.0}
    return text, spaces, task | learner_class(spaces, needs_states, **given)


def _as_flags(settings: dict[str, Any]) -> str:
    """Settings as they would be typed."""

    def typed(flag: str, value: Any) -> str:
        if flag == "stationary":
            return "--stationary" if value else "--step-dependent"
        return f"--{flag.replace('_', '-')} {value}".removesuffix(".0")

    return " ".join(typed(flag, value) for flag, value in settings.items())


def _reporter(opening: str, settings: dict[str, Any]) -> Callable[[Metrics], None]:
    """Says what was chosen once the run is under way and, in a log with no bar, how far it is."""
    spoke, unit = -math.inf, "steps" if "steps" in settings else "episodes"
    total = f"/{settings[unit]}" if unit in settings else ""

    def report(metrics: Metrics) -> None:
        nonlocal spoke
        if spoke == -math.inf:
            say(opening)
        if time.monotonic() - spoke > SECONDS_BETWEEN_LINES:
            spoke = time.monotonic()
            if not sys.stderr.isatty():
                say(f"{metrics[unit]}{total} {unit}, {round_note(metrics)}")

    return report


def _outcome(result: Run) -> dict[str, Any]:
    last = result.history[-1]
    rows: dict[str, Any] = {"episodes": f"{len(result.data):,} in {len(result.history):,} rounds"}
    rows["steps"] = f"{last['steps']:,}" if "steps" in last else None
    rows["last round's return"] = f"{last['return']:.6g}"
    if result.value is not None:
        best, regret = f"{last['optimal_value']:.6g}", f"{last['regret']:.6g}"
        if (slack := last["regret_high"] - last["regret"]) > 0:
            best += f" to {last['optimal_value'] + slack / len(result.data):.6g}"
            regret += f" to {last['regret_high']:.6g}"
        rows |= {"policy's value": f"{result.value:.6g}", "optimal value": best, "regret": regret}
    return rows | {"model's states": result.model and result.model.states, "status": result.status}
