"""The searches that can take a while, as people call them: with a progress bar."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import jax
import numpy as np
import optax

from omle_jax.base.checks import check_concrete, check_count, check_number
from omle_jax.base.draws import generator
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family
from omle_jax.inference.likelihood import log_likelihood
from omle_jax.inference.sharding import agreed
from omle_jax.model.core import emitting
from omle_jax.model.parameters import rows_of
from omle_jax.model.policy import Horizon
from omle_jax.model.pomdp import POMDP, EmissionGiven, Reward
from omle_jax.offline import confidence_set, fitting
from omle_jax.offline.fitting import Fit, Search, noted
from omle_jax.offline.log import Log, checked_log, with_prior
from omle_jax.offline.restarts import Settings
from omle_jax.planning import solver
from omle_jax.run.progress import check_show, progress_bar
from omle_jax.search.em import checked_optimizer

Result = TypeVar("Result")

_PATIENCE = 2.0  # seconds before a bar appears unasked, so that quick calls leave no trace
_NOTE = """

`progress` is whether to show the time spent. Left out, a call that takes over two seconds shows it
in a terminal or a notebook.
"""


def fit(
    data: Episodes,
    *,
    key: jax.Array,
    states: int | None = None,
    stationary: bool = True,
    emission_given: EmissionGiven | None = None,
    family: Any = None,
    start: POMDP | None = None,
    restarts: int | None = None,
    iterations: int = Settings.iterations,
    tolerance: float = Settings.tolerance,
    prior: Any = None,
    weights: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    mesh: jax.sharding.Mesh | None = None,
    progress: bool | None = None,
) -> Fit:
    """The model that makes the episodes likeliest.

    By default this is EM from a batch of informed and random starts, in which starts that fall
    behind are replaced by split-and-merge moves on the leaders.

    Args:
        data: The episodes.
        key: A JAX key. The same key gives the same fit on the same device.
        states: The number of hidden states. Left out, states are added, up to 32, while they
            lower BIC.
        stationary: False gives every step its own tables.
        emission_given: "state", "action" or "move". Left out: "move" if rewards are symbols, and
            "action" if labels only ever follow actions. Otherwise BIC chooses "state" or "action".
        family: In place of those three: a `SoftmaxFamily`, which may have known and forbidden
            entries, or your own `equinox.Module` whose call returns a `POMDP`. It is a start too.
        start: In place of all four: a model to start from. Its exact zeros stay 0, and rows that
            no episode informs keep their values.
        restarts: How many starts climb at once. Left out, 16, or 1 with `start`. With 1 no other
            start is tried.
        iterations: The most iterations of the whole batch.
        tolerance: A fit has converged when 20 iterations (100 with `optimizer`) raise its score by
            less than this share of it.
        prior: Dirichlet pseudo-counts added to the data's: a number, or a mapping from table name
            ("initial", "transition", "emission", "first_emission") to a number or an array.
            With channels, the last two also take a mapping by channel.
        weights: `[N]`, how many times each episode counts.
        optimizer: Any optax optimiser, for gradient ascent on the logits in place of EM.
        mesh: A `jax.sharding.Mesh`. An axis named "restarts" splits those, and the others split the
            episodes. With several processes, each passes its own share as `data`.
        progress: Whether to show a bar. Left out, only in a terminal or a notebook.
    """
    instead = "to learn inside them, climb log_likelihood with an optax optimiser"
    check_concrete("fit", instead, data, key, family, start, prior, weights, tolerance)
    log, rng = checked_log(data, weights, mesh), generator(key)
    model_class = {"stationary": stationary, "emission_given": emission_given, "family": family}
    if start is not None and (states, *model_class.values()) != (None, True, None, None):
        raise ValueError(
            "start= gives the model class too; leave out states=, family= and the like"
        )
    agreed(log.mesh, "key, labels and model class", (rng.bit_generator.state, data.spaces, states))
    if restarts is None:
        restarts = Settings.restarts if start is None else 1

    def family_with(states: int | None, form: Any) -> Family:
        if start is None:
            own = log.family(
                states=states, stationary=stationary, emission_given=form, family=family
            )
            return with_prior(own, prior)
        around = log.family_around(start)
        _check_possible(start, log)
        return with_prior(around, prior)

    with progress_bar("Fitting", None, progress) as update:
        settings = Settings(
            check_count("restarts", restarts),
            check_count("iterations", iterations),
            check_number("tolerance", tolerance),
            checked_optimizer(optimizer),
            report=lambda size, done, score: update(
                done, f"{size} states, iteration {done}, log-likelihood {score:.2f}"
            ),
        )
        search, forms = Search(log, settings, rng, family_with), log.forms(emission_given)
        if start is not None or family is not None:
            models = family_with(states, emission_given)
            return search.run(models, [models.origin]).fit
        if states is None:
            return search.any_size(forms)
        (found,) = search.compare([check_count("states", states)], forms).values()
    if prior is None and found.wants_states:
        return noted(
            found.fit, "the episodes clearly want more states; raise states or leave it out"
        )
    return found.fit


def _check_possible(start: POMDP, log: Log) -> None:
    plain = start.hidden_reward is None and not start.terminal
    if all((np.asarray(table) > 0).all() for table in rows_of(start).values()) and plain:
        return
    scores = log_likelihood(emitting(start, log.data.spaces.rewards), log.data)
    impossible = np.isneginf(scores) & (log.weights > 0)
    if impossible.any():
        raise ValueError(
            f"the starting model gives {log.data.name(impossible.argmax())} probability 0, and a "
            "fit cannot leave a zero; make that entry positive"
        )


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
