"""Random models, and slow, plain answers to compare the package with."""

import itertools

import numpy as np

import omle_jax as om

FORMS = ["state", "action", "move"]


def random_tables(seed, states=3, actions=2, observations=3, form="state", horizon=None):
    """Keywords for `om.POMDP`, in float64. With a horizon, the tables change with the step."""
    rng = np.random.default_rng(seed)

    def rows(*shape):
        return rng.dirichlet(np.ones(shape[-1]), shape[:-1])

    given = {"state": (states,), "action": (actions, states), "move": (actions, states, states)}
    steps = () if horizon is None else (horizon,)
    emission_steps = () if horizon is None else (horizon + (form == "state"),)
    tables = {
        "initial": rows(states),
        "transition": rows(*steps, actions, states, states),
        "emission": rows(*emission_steps, *given[form], observations),
        "emission_given": form,
    }
    if form == "action":
        tables["first_emission"] = rows(states, observations)
    return tables


def random_model(seed, states=3, actions=2, observations=3, form="state", horizon=None, **extra):
    return om.POMDP(**random_tables(seed, states, actions, observations, form, horizon), **extra)


def opening_probability(model, state, observation):
    if observation < 0:
        return 1.0
    table = np.asarray(model.emission if model.emission_given == "state" else model.first_emission)
    return float((table[0] if table.ndim == 3 else table)[state, observation])


def step_probability(model, step, state, action, arrival, observation):
    transition, emission = np.asarray(model.transition), np.asarray(model.emission)
    moved = float(
        (transition[step] if transition.ndim == 4 else transition)[action, state, arrival]
    )
    if observation < 0:
        return moved
    given = {"state": (arrival,), "action": (action, arrival), "move": (action, state, arrival)}
    index = given[model.emission_given]
    if emission.ndim > len(index) + 1:
        emission = emission[step + (model.emission_given == "state")]
    return moved * float(emission[index][observation])


def path_probabilities(model, observations, actions):
    """P(states, observations | actions) for every path of states, one axis per step."""
    joint = np.zeros((model.states,) * len(observations))
    for path in itertools.product(range(model.states), repeat=len(observations)):
        p = float(model.initial[path[0]]) * opening_probability(model, path[0], observations[0])
        for step, action in enumerate(actions):
            p *= step_probability(
                model, step, path[step], action, path[step + 1], observations[step + 1]
            )
        joint[path] = p
    return joint
