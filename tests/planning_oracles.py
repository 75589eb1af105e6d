"""Optimal values by exhaustive search, read straight from a model's own tables."""

import functools
import itertools

import numpy as np
from oracles import opening_probability, random_tables, step_probability

import omle_jax as om

KINDS = ["observed", "hidden", "emitted", "ends", "terminal"]


def varied_model(seed, form, kind, stepwise=False, horizon=3, first=True, sparse=False):
    """A model with 3 states and 2 actions, with one way of paying or ending."""
    rng = np.random.default_rng(seed)
    symbols = {"emitted": 4, "ends": 4}.get(kind, 2)
    tables = random_tables(seed, 3, 2, symbols, form, horizon if stepwise else None)
    tables.pop("first_emission", None)
    if form != "state" and first:
        tables["first_emission"] = rng.dirichlet(np.ones(2), 3)
    for name in ("transition", "emission") if sparse else ():
        table = tables[name] * (tables[name] >= 0.6 * tables[name].max(-1, keepdims=True))
        tables[name] = table / table.sum(-1, keepdims=True)
    steps = (horizon,) if stepwise else ()
    if kind == "emitted":
        tables["reward_values"] = [-1.0, 2.5]
    elif kind == "hidden":
        tables["hidden_reward"] = rng.normal(
            size=(*steps, *rng.integers(2, size=4) * [1, 2, 2, 1] + 1)
        )
    else:
        tables["reward"] = rng.normal(size=(horizon + 1, 2) if stepwise else 2)
    if kind == "terminal":
        tables |= {"terminal": [2], "initial": [0.3, 0.7, 0]}
    return om.POMDP(**tables, ends=kind == "ends", horizon=horizon, discount=rng.choice([1, 0.8]))


def step_tables(model, step):
    """P(symbol, arrival, not ended | state) as [A, symbols, S, S], and rewards as [A, S]."""
    states, actions = model.states, len(model.spaces.actions)
    goes_on = np.zeros((actions, model.spaces.symbols, states, states))
    reward = np.zeros((actions, states))
    for a, y, s, t in np.ndindex(goes_on.shape):
        o, r, ended = np.unravel_index(y, model.spaces.symbol_shape)
        chance = step_probability(model, step, s, a, t, y)
        goes_on[a, y, s, t] = 0 if ended or t in model.terminal else chance
        if model.reward is not None:
            table = np.asarray(model.reward)
            paid = (table[step + 1] if table.ndim == 2 else table)[o]
        elif model.hidden_reward is not None:
            table = np.asarray(model.hidden_reward)
            table = table[step % len(table)] if table.ndim == 5 else table
            paid = table[tuple(np.mod((a, s, t, o), table.shape))]
        else:
            paid = model.spaces.rewards[r]
        reward[a, s] += chance * float(paid)
    return goes_on, reward


def openings(model):
    """The weight of each state with each first observation, and what that observation pays."""
    initial = np.asarray(model.initial, float)
    if not model.first_seen:
        return [(initial, 0.0)]
    count = len(model.spaces.observations)
    parts = model.spaces.symbols // count if model.emission_given == "state" else 1
    weights = np.zeros((count, model.states))
    for o, part, s in itertools.product(range(count), range(parts), range(model.states)):
        weights[o, s] += initial[s] * opening_probability(model, s, o * parts + part)
    paid = np.zeros(count) if model.reward is None else np.atleast_2d(model.reward)[0]
    return list(zip(weights, map(float, paid), strict=True))


def optimal_value(model):
    """The best of every action after every history."""
    tables = functools.cache(lambda step: step_tables(model, step))

    def best(weights, step):
        if step == model.horizon or not weights.any():
            return 0.0
        return max(
            weights @ paid + model.discount * sum(best(weights @ k, step + 1) for k in by_symbol)
            for by_symbol, paid in zip(*tables(step), strict=True)
        )

    return sum(weights.sum() * paid + best(weights, 0) for weights, paid in openings(model))


def informed_bound(model):
    """The fast informed bound, as Hauskrecht (2000) defines it."""
    values = np.zeros((1, model.states))
    for step in reversed(range(model.horizon)):
        goes_on, reward = step_tables(model, step)
        ahead = np.einsum("ayst,bt->aysb", goes_on, values).max(-1).sum(1)
        values = reward + model.discount * ahead
    return sum(weights.sum() * paid + (values @ weights).max() for weights, paid in openings(model))


def controller_values(model, policy, discount):
    """The value of a deterministic policy with cycles and of each node, from one dense system."""
    goes_on, reward = step_tables(model, 0)
    nodes, states, actions = policy.nodes, model.states, policy.action_probs[0].argmax(1)
    system = np.zeros((nodes, states, nodes, states))
    for n, y in np.ndindex(nodes, model.spaces.symbols):
        o, r, _ = np.unravel_index(y, model.spaces.symbol_shape)
        system[n, :, policy.successor[0, n, 0, o, r]] += discount * goes_on[actions[n], y]
    system = np.eye(nodes * states) - system.reshape(nodes * states, -1)
    values = np.linalg.solve(system, reward[actions].ravel()).reshape(nodes, states)
    values[:, list(model.terminal)] = 0
    firsts = zip(openings(model), policy.opening[0], strict=False)
    return sum(weights.sum() * paid + weights @ values[n] for (weights, paid), n in firsts), values


def cyclic_value(model, policy, horizon):
    """The value of any policy with cycles, by the distribution over nodes and states."""
    goes_on, reward = step_tables(model, 0)
    mass, total = np.zeros((policy.nodes, model.states)), 0
    for share, first in zip(policy.weights, policy.opening, strict=True):
        for (weights, paid), node in zip(openings(model), first, strict=False):
            mass[node] += share * weights
            total += share * weights.sum() * paid
    for step in range(horizon):
        taken, mass = policy.action_probs[0][..., None] * mass[:, None], np.zeros_like(mass)
        total += model.discount**step * (taken * reward).sum()
        for a, y in np.ndindex(goes_on.shape[:2]):
            o, r, _ = np.unravel_index(y, model.spaces.symbol_shape)
            np.add.at(mass, policy.successor[0, :, a, o, r], taken[:, a] @ goes_on[a, y])
    return total
