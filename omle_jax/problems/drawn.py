"""Random problems, redrawn until they are worth learning."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from omle_jax.analysis.revealing import revealing
from omle_jax.base.checks import check_count, check_horizon, check_memory, check_number
from omle_jax.model.dynamics import dynamics
from omle_jax.model.pomdp import POMDP
from omle_jax.planning.solver import plan
from omle_jax.problems.classic import problem_generator

_LEAST_GAP = 0.3
_CONSTANT_SHARE = 0.8
_MOST_DRAWS = 2000
_MOST_PLANS = 200
_BELIEFS = 100


def random_revealing(
    horizon: int = 5,
    *,
    states: int = 3,
    observations: int = 4,
    actions: int = 2,
    sigma: float = 0.3,
    key: Any = None,
) -> POMDP:
    """A random problem that one observation reveals: `revealing(model) >= sigma`.

    It is stationary. Optimal play beats uniform play by 0.3, and no constant action closes 80% of
    that gap.

    Args:
        horizon: The number of actions in an episode.
        states: At most `observations`.
        observations: The number of observations. Each pays from 0 to 1.
        actions: At least 2.
        sigma: The least revealing strength, from 0 to 1.
        key: A JAX key for the draw; None means `jax.random.key(0)`.
    """
    sizes = _sizes(states, observations, actions)
    if states > observations:
        raise ValueError(
            f"one observation out of {observations} cannot reveal {states} states; use more "
            "observations, or random_overcomplete"
        )
    return _revealing(horizon, sizes, check_number("sigma", sigma, most=1.0), 1, key)


def random_overcomplete(
    horizon: int = 5,
    *,
    states: int = 4,
    observations: int = 3,
    actions: int = 2,
    sigma: float = 0.25,
    window: int = 2,
    key: Any = None,
) -> POMDP:
    """A random problem with more states than observations: `revealing(model, window) >= sigma`.

    `window` is the papers' m, in observations; from 2 to `horizon + 1`. All else is as for
    `random_revealing`.
    """
    sizes = _sizes(states, observations, actions)
    window = check_count("window", window, least=2, most=check_horizon(horizon) + 1)
    if states <= observations:
        raise ValueError(
            f"{states} states are not more than {observations} observations; use random_revealing"
        )
    return _revealing(horizon, sizes, check_number("sigma", sigma), window, key)


def random_deterministic(
    horizon: int = 6,
    *,
    states: int = 5,
    actions: int = 3,
    observations: int = 4,
    xi: float = 0.5,
    key: Any = None,
) -> POMDP:
    """A random problem with a fixed start and deterministic moves (Jin et al., Appendix D).

    `xi` is the least ℓ₂ distance between two states' emission rows, from 0 to √2. There may be
    any number of `states`, and some may be out of reach. All else is as for `random_revealing`.
    """
    _sizes(states, observations, actions)
    xi = check_number("xi", xi, most=math.sqrt(2))

    def draw(rng: np.random.Generator, concentration: float) -> POMDP | None:
        emission = rng.dirichlet(np.full(observations, concentration), states)
        if any(
            (np.linalg.norm(emission[:state] - emission[state], axis=1) < xi).any()
            for state in range(states)
        ):
            return None
        transition = np.eye(states)[rng.integers(states, size=(actions, states))]
        return POMDP(np.eye(states)[0], transition, emission, _reward(rng, observations), horizon)

    return _redrawn(draw, horizon, key, f"emission rows xi = {xi:g} apart")


def _revealing(
    horizon: int, sizes: tuple[int, int, int], sigma: float, window: int, key: Any
) -> POMDP:
    states, observations, actions = sizes

    def draw(rng: np.random.Generator, concentration: float) -> POMDP | None:
        model = POMDP(
            rng.dirichlet(np.ones(states)),
            rng.dirichlet(np.full(states, concentration), (actions, states)),
            rng.dirichlet(np.full(observations, concentration), states),
            _reward(rng, observations),
            horizon,
        )
        return model if float(revealing(model, window)) >= sigma else None

    return _redrawn(draw, horizon, key, f"revealing strength sigma = {sigma:g}")


def _sizes(states: int, observations: int, actions: int) -> tuple[int, int, int]:
    for name, size in {"states": states, "observations": observations, "actions": actions}.items():
        check_count(name, size, least=2)
    needed = 24.0 * states * (actions * states + observations)
    check_memory(f"a problem with {states:,} states", needed)
    return states, observations, actions


def _reward(rng: np.random.Generator, observations: int) -> np.ndarray:
    reward = rng.random(observations)
    return (reward - reward.min()) / np.ptp(reward)


def _redrawn(
    draw: Callable[[np.random.Generator, float], POMDP | None], horizon: int, key: Any, wanted: str
) -> POMDP:
    """The first draw that has the wanted property and is worth learning."""
    check_count("horizon", check_horizon(horizon), least=2)
    rng = problem_generator(key)
    met = plans = 0
    for attempt in range(_MOST_DRAWS):
        # Sharper rows are further apart, so demanding settings are met by later draws.
        model = draw(rng, 0.5 / (1 + attempt / 100))
        if model is None:
            continue
        met += 1
        needed, ceiling = _needed_and_ceiling(model)
        if ceiling < needed:
            continue
        if plan(model, seconds=None, beliefs=_BELIEFS).value >= needed:
            return model
        plans += 1
        if plans == _MOST_PLANS:
            break
    if not met:
        raise ValueError(
            f"none of {_MOST_DRAWS:,} random problems had {wanted}; ask for less, or use more "
            "observations or fewer states"
        )
    raise ValueError(
        f"in none of {met:,} random problems with {wanted} did optimal play clearly beat uniform "
        "and constant play; use a longer horizon, or more actions"
    )


def _needed_and_ceiling(model: POMDP) -> tuple[float, float]:
    """The optimal value that would make the problem worth learning, and a quick bound above it.

    The bound is the value to an agent that sees the state.
    """
    process = dynamics(model)
    transition, reward = np.asarray(process.transition[0]), np.asarray(process.reward[0])
    uniform = informed = np.zeros(model.states)
    constant = np.zeros(reward.shape)
    for _ in range(process.horizon):
        uniform = (reward + transition @ uniform).mean(0)
        informed = (reward + transition @ informed).max(0)
        constant = reward + (transition @ constant[..., None])[..., 0]
    initial, first = process.opening.sum(0), process.opening_reward
    gap = max(_LEAST_GAP, ((constant - uniform) @ initial).max() / _CONSTANT_SHARE)
    return float(first + uniform @ initial + gap), float(first + informed @ initial)
