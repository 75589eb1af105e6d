"""`fit`: a model from logged episodes."""

from typing import Any

import jax
import numpy as np
import optax

from omle_jax.base.checks import check_concrete, check_count, check_number
from omle_jax.base.keys import generator
from omle_jax.data.episodes import Episodes
from omle_jax.families.base import Family
from omle_jax.inference.likelihood import log_likelihood
from omle_jax.inference.sharding import agreed
from omle_jax.model.core import emitting
from omle_jax.model.parameters import rows_of
from omle_jax.model.pomdp import POMDP, EmissionGiven
from omle_jax.offline.fitting import Fit, Search, noted
from omle_jax.offline.log import Log, checked_log, with_prior
from omle_jax.offline.restarts import Settings
from omle_jax.run.progress import progress_bar
from omle_jax.search.gradient import checked_optimizer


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
