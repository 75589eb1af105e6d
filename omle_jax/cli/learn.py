"""`omle learn`."""

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from omle_jax.cli import sources
from omle_jax.cli.problem import open_problem
from omle_jax.cli.registry import AUTO, make_learner, settings_of
from omle_jax.cli.terminal import SECONDS_BETWEEN_LINES, Result, facts, say
from omle_jax.learners.driver import Metrics
from omle_jax.learners.run import Run
from omle_jax.run.learning import learn, round_note
from omle_jax.storage.archive import RUN_FILE
from omle_jax.storage.folder import METRICS_FILE, saved_settings

_EPISODES, _DETERMINISTIC_EPISODES = 300, 20_000
_XI = 0.5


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
    flags["states"] = _states(flags["states"])
    given = {flag: value for flag, value in flags.items() if value is not None and flag in used}
    values = sources.reward_list(reward_values)
    # A learner that takes no window sees one step at a time.
    assumed = {} if "window" in used else {"window": 1}
    if resume and out is not None and "states" not in given:
        assumed |= _saved_states(out)
    found = open_problem(problem, assumed | given, reward, needs_states=name == "oom-ucb")
    episodes = _DETERMINISTIC_EPISODES if name == "deterministic" else _EPISODES
    settings = {"episodes": episodes, "xi": _XI, **found.settings, **assumed, **given}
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
        "states": result.model and result.model.states,
        "status": result.status,
        "problem": problem,
        "learner": name,
        "seed": seed,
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


def _saved_states(out: Path) -> dict[str, int]:
    """The number of states of the run that is resumed, which may have had another default."""
    saved = saved_settings(out.expanduser())
    text = saved.get("learner.states") or saved.get("learner.learner.states", "")
    return {"states": int(text)} if text.isdigit() else {}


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
    return rows | {"model's states": result.model and result.model.states, "status": result.status}
