"""The searches that can take a while, as people call them: with a progress bar."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from omle_jax.model.policy import Horizon
from omle_jax.model.pomdp import POMDP, Reward
from omle_jax.offline import confidence_set, fitting
from omle_jax.planning import solver
from omle_jax.run.progress import check_show, progress_bar

Result = TypeVar("Result")

_PATIENCE = 2.0  # seconds before a bar appears unasked, so that quick calls leave no trace
_NOTE = """

`progress` is whether to show the time spent. Left out, a call that takes over two seconds shows it
in a terminal or a notebook.
"""


def plan(
    model: POMDP,
    *,
    horizon: Horizon | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
    tolerance: float = 1e-5,
    seconds: float | Literal["auto"] | None = "auto",
    beliefs: int | None = None,
    covariates: Any = None,
    bins: int | None = None,
    progress: bool | None = None,
) -> solver.Plan:
    """The best policy found for `model`, with its exact value and an upper bound on the optimum.

    It refines both until their gap closes or a budget ends. With no horizon, an interrupt (Ctrl-C)
    returns the best so far. It runs on the host in float64, so it cannot be traced.

    Args:
        model: The POMDP to plan in.
        horizon: The number of actions, in place of the model's, or `math.inf` for a policy that
            acts for ever. That is also what a discounted model with no horizon gets.
        discount: In place of the model's.
        reward: Reward by observation, or by channel, in place of the model's rewards.
        cost: What each action costs, in place of the model's costs.
        tolerance: Stop once `upper_bound - value` is at most this share of what is at stake: the
            rewards' range, or less where that is mostly penalties or little can be gained.
        seconds: The time budget. "auto" is 4 s to 20 s, by the size of the problem.
            None turns the clock off, and the same call then always gives the same plan.
        beliefs: The size budget: the most beliefs that a sweep draws for each step. Left out, it
            is as many as fit in about 1 GB.
        covariates: By name, the values at which a model's covariates are held.
        bins: The most intervals into which each measurement is cut. The policy takes a reading and
            acts on its interval, and `upper_bound` covers the policies that see only those. Left
            out, 32, or fewer beside other channels.
        progress: Whether to show the bounds as they close. Left out, a call that takes over two
            seconds shows them in a terminal or a notebook.
    """
    with _late_bar("Planning", progress) as note:
        return solver.plan(
            model, horizon=horizon, discount=discount, reward=reward, cost=cost,
            tolerance=tolerance, seconds=seconds, beliefs=beliefs, covariates=covariates, bins=bins,
            watch=lambda value, bound: note(f"value {value:.6g}, upper bound {bound:.6g}"),
        )  # fmt: skip


@contextlib.contextmanager
def _late_bar(description: str, show: bool | None) -> Iterator[Callable[[str], None]]:
    """A bar drawn by a thread of its own. Yields a function that sets the text beside it."""
    finished, notes = threading.Event(), [""]

    def draw() -> None:
        if show or (show is None and not finished.wait(_PATIENCE)):
            with progress_bar(description, None, show) as update:
                while not finished.wait(0.5):
                    update(0, notes[-1])
                update(0, notes[-1])

    check_show(show)
    watcher = threading.Thread(target=draw, daemon=True)
    watcher.start()
    try:
        yield notes.append
    finally:
        finished.set()
        watcher.join()


def _with_progress(function: Callable[..., Result], description: str) -> Callable[..., Result]:
    @functools.wraps(function)
    def call(*arguments: Any, progress: bool | None = None, **keywords: Any) -> Result:
        with _late_bar(description, progress):
            return function(*arguments, **keywords)

    signature = inspect.signature(function)
    added = inspect.Parameter("progress", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(call)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), added]
    )
    call.__doc__, call.__module__ = inspect.cleandoc(function.__doc__ or "") + _NOTE, __name__
    return call


choose_states = _with_progress(fitting.choose_states, "Fitting each size")
optimistic = _with_progress(confidence_set.optimistic, "Searching the confidence set")
value_interval = _with_progress(confidence_set.value_interval, "Searching the confidence set")
cautious = _with_progress(confidence_set.cautious, "Searching the confidence set")
