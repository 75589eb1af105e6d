"""The forward-backward algorithm in float64 logarithms, and random cases to try it on."""

import types

import numpy as np
from oracles import FORMS

import omle_jax as om
from omle_jax.model.family import rows_of

logsumexp = np.logaddexp.reduce


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def _emitted(model, data, tables, n, t):
    """For each table that explains observation t: its name, the rows used and the columns."""
    form, channels, (_, rewards, endings) = model.emission_given, model.spaces.channels, (0, 1, 1)
    seen = np.atleast_1d(data.observations[n, t])
    names = [f"/{name}" for name, _ in channels] if channels else [""]
    for suffix, observation in zip(names, seen, strict=True):
        name = ("first_emission" if t == 0 and form != "state" else "emission") + suffix
        if name not in tables:
            continue
        given = () if t == 0 or form == "state" else (data.actions[n, t - 1],)
        if tables[name].ndim > len(given) + 2 + (form == "move" and t > 0):
            given = (t - (form != "state"), *given)
        paid, ended = None, None
        if name == "emission":
            _, rewards, endings = model.spaces.symbol_shape
        if t and model.spaces.rewards and not np.isnan(data.rewards[n, t - 1]):
            paid = model.spaces.rewards.index(data.rewards[n, t - 1])
        if t and model.spaces.ends:
            ended = 0 if t < data.steps[n] else {1: 1, 0: 0, -1: None}[int(data.endings[n])]
        parts = None if observation < 0 else observation, paid, ended
        if parts != (None, None, None):
            columns = np.zeros(tables[name].shape[-1]).reshape(-1, rewards, endings)
            columns[tuple(slice(None) if part is None else part for part in parts)] = 1
            yield name, given, columns.ravel()


def in_log_space(model, data, weights=None, evidence=None):
    """Scores, weighted expected counts by table, and each episode's beliefs."""
    tables = {name: np.asarray(table, float) for name, table in rows_of(model).items()}
    counts = {name: np.zeros_like(table) for name, table in tables.items()}
    result = types.SimpleNamespace(scores=[], counts=counts, filtered=[], smoothed=[], best=[])
    for n, steps in enumerate(data.steps):
        uses = [list(_emitted(model, data, tables, n, t)) for t in range(steps + 1)]
        moves = [
            (t,) * (tables["transition"].ndim - 3) + (data.actions[n, t],) for t in range(steps)
        ]
        logs = [log(tables["initial"][None])] + [log(tables["transition"][at]) for at in moves]
        for t, used in enumerate(uses):
            logs[t] = logs[t] + sum(log(tables[name][at] @ columns) for name, at, columns in used)
        if evidence is not None:
            logs = [step + evidence[:, n, t] for t, step in enumerate(logs)]
        before, best = [np.zeros(1)], np.zeros(1)
        for step in logs:
            before.append(logsumexp(before[-1][:, None] + step))
            best = (best[:, None] + step).max(0)
        score, after, smoothed = logsumexp(before[-1]), np.zeros(model.states), []
        for t in range(steps, -1, -1) if score > -np.inf else ():
            pair = np.exp(before[t][:, None] + logs[t] + after[None] - score)
            after = logsumexp(logs[t] + after[None], axis=1)
            smoothed.insert(0, pair.sum(0))
            pair *= 1 if weights is None else weights[n]
            counts["transition" if t else "initial"][moves[t - 1] if t else ()] += (
                pair if t else pair[0]
            )
            for name, at, columns in uses[t]:
                shares = tables[name][at] * columns
                shares /= np.maximum(shares.sum(-1, keepdims=True), 1e-320)
                counts[name][at] += shares * (pair if shares.ndim == 3 else pair.sum(0))[..., None]
        result.scores.append(score)
        result.smoothed.append(smoothed)
        result.filtered.append([np.exp(a - logsumexp(a)) for a in before[1:] if a.max() > -np.inf])
        result.best.append(best.max())
    return result


def random_shape(seed, states=(1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 33, 48, 50, 70)):
    """Keywords for `random_case`."""
    rng = np.random.default_rng(seed)
    return {
        "states": int(states[seed % len(states)]),
        "actions": int(rng.choice([1, 2, 5])),
        "form": FORMS[rng.integers(3)],
        "by_step": bool(rng.random() < 0.3),
        "parts": ["observation", "symbol", "channels"][rng.integers(3)],
        "episodes": int(rng.choice([1, 7, 20])),
    }


def random_case(seed, states, actions, form, by_step, parts, episodes, models=1, length=6):
    """Models and ragged episodes with blanks. By the seed, the tables are ordinary, have zeros,
    or have entries so small that a rescaled belief loses states."""
    rng = np.random.default_rng(seed)
    symbols = parts == "symbol"

    def rows(*shape):
        table = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
        if seed % 3:
            table *= rng.choice([1, 0, 1 if seed % 3 == 1 else 1e-25], table.shape)
            table[..., 0] += table.max(-1) < 1e-9
        return table / table.sum(-1, keepdims=True)

    def emission(*front):
        if parts == "channels":
            return {name: rows(*front, size) for name, size in zip("abc", (2, 3, 2), strict=True)}
        return rows(
            *front, 3 * (4 if symbols and front != (states,) or symbols and form == "state" else 1)
        )

    given = {"state": (states,), "action": (actions, states), "move": (actions, states, states)}

    def model():
        return om.POMDP(
            rows(states),
            rows(*[length] * by_step, actions, states, states),
            emission(*[length + (form == "state")] * by_step, *given[form]),
            emission_given=form,
            first_emission=emission(states) if form == "action" else None,
            reward_values=[0, 1] if symbols else None,
            ends=symbols,
        )

    stack = [model() for _ in range(models)]
    steps = np.append(length, rng.integers(length + 1, size=episodes - 1)).astype(np.int32)
    sizes = (2, 3, 2) if parts == "channels" else 3
    seen = rng.integers(-1, sizes, (episodes, length + 1, *np.shape(sizes)), np.int32)
    seen[:, 0] = -1 if form == "move" else seen[:, 0]
    taken = rng.integers(actions, size=(episodes, length), dtype=np.int32)
    paid = rng.choice([0, 1, np.nan], taken.shape).astype(np.float32) if symbols else None
    endings = rng.integers(-1, 2 if symbols else 0, episodes, np.int8)
    return stack, om.Episodes(seen, taken, steps, endings, stack[0].spaces, paid)
