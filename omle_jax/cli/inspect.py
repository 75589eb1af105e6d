"""`omle inspect`."""

import textwrap

import numpy as np

from omle_jax.analysis.revealing import revealing
from omle_jax.cli.choices import CLEARLY_REVEALING, WINDOWS, model_class
from omle_jax.cli.commands import Inspect
from omle_jax.cli.sources import open_source
from omle_jax.cli.terminal import Result, facts
from omle_jax.learners.driver import UNFINISHED
from omle_jax.model.core import has_reward, joint, learner_spaces
from omle_jax.model.pomdp import POMDP

_LARGE = 30  # states


def run(flags: Inspect) -> Result:
    """Describe a model, a run with its model, a policy or episodes."""
    thing = open_source(flags.source)
    blocks = [str(thing)]
    if isinstance(thing, POMDP):
        blocks += _assessment(thing)
    elif hasattr(thing, "history"):
        if thing.policy is None or thing.status == UNFINISHED:
            blocks.append("The run has not finished. Its own command with --resume goes on.")
        if thing.model is not None:
            blocks += [f"Learned {thing.model}", _revealing(thing.model, _sigmas(thing.model))]
    return Result(blocks)


def _assessment(model: POMDP) -> list[str]:
    if model.spaces.covariates:
        return ["No learner takes covariates; omle plan takes their values, with --covariates."]
    try:
        model = joint(model)
    except ValueError as error:
        return [f"It has no σ and suits no learner: {error}."]
    sigmas = _sigmas(model)
    advice = textwrap.fill(_advice(model, sigmas), 88, break_on_hyphens=False)
    return [_revealing(model, sigmas), advice]


def _sigmas(model: POMDP) -> dict[int, float | str]:
    """σ at each window, or why there is none."""
    sigmas: dict[int, float | str] = {}
    for window in WINDOWS:
        try:
            sigmas[window] = revealing(model, window)
        except ValueError as error:
            sigmas[window] = f"none: {error}"
    return sigmas


def _revealing(model: POMDP, sigmas: dict[int, float | str]) -> str:
    paid = model.hidden_reward is not None or model.spaces.rewards is not None
    rows = {f"m = {m}": s if isinstance(s, str) else f"{s:.4g}" for m, s in sigmas.items()}
    return facts("Revealing strength σ (sigma)" + ", with rewards as symbols" * paid, rows)


def _advice(model: POMDP, sigmas: dict[int, float | str]) -> str:
    """Which learner suits the model, and why."""
    if not has_reward(model) and len(model.spaces.actions) == 1:
        return "With one action and no rewards this is an HMM: fit it, as no learner has a choice."
    chosen = model_class(model)
    clear = [m for m, s in sigmas.items() if not isinstance(s, str) and s >= CLEARLY_REVEALING]
    window, flags = chosen["window"], f"--states {chosen['states']} --alpha {chosen['alpha']:g}"
    flags += " --step-dependent" * (not chosen["stationary"])
    if chosen["alpha"] and window == 1:
        words = f"OMLE suits it ({flags}): one observation tells the states apart."
    elif chosen["alpha"]:
        words = (
            f"Multi-step OMLE suits it ({flags} --window {window}): it takes {window} steps to "
            "tell the states apart. It explores at a cost, so for low regret use "
            "--learner explore-then-commit."
        )
    elif clear:
        why = (
            "rewards are symbols" if learner_spaces(model).rewards else "emissions need the action"
        )
        words = (
            f"OMLE suits it ({flags} --emission-given {chosen['emission_given']}): the states can "
            f"be told apart at m = {clear[0]}. As {why}, it is run with no constraint."
        )
    else:
        words = (
            f"Use OMLE with no constraint ({flags}). Some mixtures of states look alike, or nearly "
            f"so, for {WINDOWS[-1]} steps, so learning may take very many episodes."
        )
    if all(np.isin(table, (0, 1)).all() for table in (model.initial, model.transition)):
        words += " The start and the moves are certain, so --learner deterministic may suit it too."
    if model.states > _LARGE:
        words += (
            f" With {model.states:,} states a search is slow and may not fit in memory; try "
            "--states auto, or omle plan if the model is known."
        )
    if not has_reward(model):
        words += " It has no rewards, so give them with --reward LABEL=X."
    return words
