"""`fit`: a model from logged episodes."""

from typing import Any

import jax
import numpy as np
import optax

from omle_jax.base.checks import check_count, check_number
from omle_jax.base.keys import generator
from omle_jax.families.space import around, space_for
from omle_jax.inference.likelihood import log_likelihood
from omle_jax.inference.sharding import agreed, checked_mesh
from omle_jax.model.episodes import Episodes, check_episodes
from omle_jax.model.pomdp import POMDP, EmissionGiven, check_model
from omle_jax.model.symbols import emitting
from omle_jax.offline.fitting import Fit, best_fits, checked_prior, checked_weights, reported
from omle_jax.offline.tournament import Rules
from omle_jax.run.progress import progress_bar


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
    iterations: int = Rules.iterations,
    tolerance: float = Rules.tolerance,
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
        states: The number of hidden states.
        stationary: False gives every step its own tables.
        emission_given: "state", "action" or "move". Left out: "move" if rewards are symbols, else
            "state" if the first observation is seen, else "action".
        family: In place of those three: a `SoftmaxFamily`, which may have known and forbidden
            entries, or your own `equinox.Module` whose call returns a `POMDP`. It is a start too.
        start: In place of all four: a model to start from. Its exact zeros stay 0.
        restarts: How many starts climb at once. Left out, 16, or 1 with `start`. With 1 no other
            start is tried.
        iterations: The most iterations of the whole batch.
        tolerance: A fit has converged when 20 iterations (100 with `optimizer`) raise its score by
            less than this share of it.
        prior: Dirichlet pseudo-counts added to the data's: a number, or a mapping from table name
            ("initial", "transition", "emission", "first_emission") to a number or an array.
        weights: `[N]`, how many times each episode counts.
        optimizer: Any optax optimiser, for gradient ascent on the logits in place of EM. Your own
            family is fitted with L-BFGS unless you pass one.
        mesh: A `jax.sharding.Mesh`. An axis named "restarts" splits those, and the others split the
            episodes. With several processes, each passes its own share as `data`.
        progress: Whether to show a bar. Left out, only in a terminal or a notebook.
    """
    check_episodes(data)
    mesh, rng = checked_mesh(mesh), generator(key)
    if start is None:
        space = space_for(
            data,
            mesh=mesh,
            states=states,
            stationary=stationary,
            emission_given=emission_given,
            family=family,
        )
    elif states is not None or family is not None or emission_given is not None or not stationary:
        raise ValueError(
            "start= gives the model class too; leave out states=, family= and the like"
        )
    else:
        check_model(start)
        space = around(start, data.spaces)
    weights = checked_weights(weights, len(data))
    if start is not None:
        impossible = np.isneginf(log_likelihood(emitting(start, data.spaces.rewards), data))
        impossible &= True if weights is None else weights > 0
        if impossible.any():
            raise ValueError(
                f"the starting model gives episode {int(impossible.argmax())} probability 0, and a "
                "fit cannot leave a zero; make that entry positive"
            )
    agreed(mesh, "key, labels and model class", (rng.bit_generator.state, space.template.spaces))
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must come from optax, as optax.adam(0.1) does, not {optimizer!r}"
        )
    if restarts is None:
        restarts = Rules.restarts if start is None else 1
    settings = (
        check_count("restarts", restarts),
        check_count("iterations", iterations),
        check_number("tolerance", tolerance),
        checked_prior(prior, space),
        optimizer,
    )
    with progress_bar("Fitting", None, progress) as update:
        rules = Rules(
            *settings,
            lambda done, score: update(done, f"iteration {done}, log-likelihood {score:.2f}"),
        )
        given = start is not None or family is not None
        return reported(
            space, *best_fits(space, data, rules, rng, given=given, weights=weights, mesh=mesh)
        )
