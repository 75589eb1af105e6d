"""What a model says of a log's rows, of what comes after them, and of the long run."""

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_concrete, check_count, check_memory
from omle_jax.data.columns import positions_within, spans
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.data.frames import has_opening_rows, labelled, unpacked
from omle_jax.inference.encoding import encode_groups
from omle_jax.inference.posterior import (
    filtered,
    likeliest,
    observation_tables,
    over_episodes,
    smoothed,
)
from omle_jax.model.core import (
    binned,
    channels_of,
    emitting,
    joint,
    opening_emission,
    stacked,
    step_emission,
)
from omle_jax.model.covariates import covariate_values, tables_at
from omle_jax.model.policy import Policy, check_policy
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import match
from omle_jax.planning.evaluation import controller

if TYPE_CHECKING:
    import pandas as pd

_FORGETTING = 1e-10  # the chance at each step of starting afresh, which makes the long run unique


def decode(
    model: POMDP,
    data: Episodes,
    *,
    given: str = "episode",
    path: bool = False,
) -> "pd.DataFrame":
    """Each row's likeliest state and state probabilities.

    The columns are `episode`, `step`, `state`, and `p_<state>` for each state. `episode` and `step`
    hold the log's own ids and steps, so the table can be merged with it. A key of several columns
    is a tuple in `episode`, and its columns come first under their own names. Steps that
    `read_episodes` filled in have rows too. An episode that the model rules out is left blank.

    Args:
        model: The model.
        data: The episodes.
        given: "episode" to use all of a row's episode, or "past" for only what was known by then.
        path: Whether `state` is the likeliest whole sequence, as `viterbi` gives it, rather than
            each row's own likeliest state. Only that never takes a forbidden transition.
    """
    states, probabilities = decoded_states(model, data, path, given)
    owner = np.arange(len(data)).repeat(np.asarray(data.steps) + 1)
    kept, steps = logged_steps(data)
    _warn_if_ruled_out(data, owner[kept & (states < 0)])
    columns = {"step": steps, "state": labelled(states[kept], model.state_labels)}
    return _frame(data, owner[kept], columns, _by_state(model, probabilities[kept]))


def forecast(
    model: POMDP, data: Episodes, *, steps: int = 1, actions: Any = None, covariates: Any = None
) -> "pd.DataFrame":
    """What is expected at each of the `steps` after the last row of every episode that goes on.

    The columns are `episode` (as in `decode`), `ahead` (from 1) and `p_<state>`; then each
    measurement's mean under its own name, `p_<column>=<label>` for every other observed column, and
    the mean `reward` if the model emits one. Where it emits endings, all these are given that the
    episode gets that far, and `p_ended` is the chance that it has ended by then.

    Args:
        model: The model.
        data: The episodes so far.
        steps: How far to look ahead.
        actions: One label for each step ahead, if the model has several actions.
        covariates: By name, values that broadcast to `[N, steps]`, each of which drives one move.
            Those left out stay as in the episode's last row.
    """
    beliefs = decoded_states(model, data, False, "past")[1][np.cumsum(data.steps + 1) - 1]
    going, spaces = np.flatnonzero(~np.asarray(data.terminated)), model.spaces
    steps, count = check_count("steps", steps), len(data)
    check_memory(f"a forecast of {steps:,} steps", 40.0 * count * steps * (model.states + 3))
    _warn_if_ruled_out(data, going[np.isnan(beliefs[going, 0])])
    if actions is None and len(spaces.actions) == 1:
        actions = [spaces.actions[0]] * steps
    if isinstance(actions, str) or not hasattr(actions, "__len__") or len(actions) != steps:
        raise ValueError(f"actions must list the model's action at each of the {steps} steps ahead")
    now = np.asarray(data.steps)[going]
    if not model.stationary and now.max(initial=0) + steps > (model.horizon or 0):
        raise ValueError(
            f"{data.name(going[now.argmax()])} would reach {now.max() + steps} actions, but the "
            f"model changes with the step and covers only {model.horizon}"
        )
    values = _future_covariates(model, data, steps, covariates)[going]
    model, belief, rows = _absorbing(model), beliefs[going].astype(float), []
    channels, alive = channels_of(model), np.ones(len(going))

    def expected(moves: np.ndarray, table: np.ndarray) -> np.ndarray:
        table = table[now % len(table) if len(table) > 1 else [0], action % table.shape[1]]
        return np.einsum("nst,nstk->nk", moves, table)

    for ahead, action in enumerate(map(spaces.action_index, actions)):
        moves = stacked(model.transition, 3)
        moves = moves[now % len(moves) if len(moves) > 1 else [0], action]
        if model.effects is not None and "transition" in model.effects.slopes:
            moves = tables_at(model, values[:, ahead])["transition"][:, action]
        moves = onward = belief[:, :, None] * moves
        row = _by_state(model, moves.sum(1))
        for channel in channels:
            name = "observation" if channel.name is None else channel.name
            if channel.labels is not None:
                titles = [name] if channel.measured else [f"p_{name}={o}" for o in channel.labels]
                row += zip(titles, expected(moves, observation_tables(channel)[1]).T, strict=True)
            if channel.measured:
                continue
            parts = channel.later.reshape(*channel.later.shape[:4], *channel.sizes)
            if spaces.rewards is not None and channel.name in (None, "reward"):
                row.append(("reward", expected(moves, parts.sum((4, 6))) @ spaces.rewards))
            if channel.sizes[2] > 1:
                goes_on = parts[..., 0].sum((4, 5))
                onward = moves * goes_on[now % len(goes_on), action % goes_on.shape[1]]
                alive = alive * onward.sum((1, 2))
                row.append(("p_ended", 1 - alive))
        belief, now = onward.sum(1) / (onward.sum((1, 2))[:, None] + 1e-300), now + 1
        rows.append(row)
    found = [
        (own[0][0], np.stack([part for _, part in own], 1).ravel())
        for own in zip(*rows, strict=True)
    ]
    ahead_by_row = np.tile(np.arange(1, steps + 1), len(going))
    return _frame(data, going.repeat(steps), {"ahead": ahead_by_row}, found)


def stationary(model: POMDP, policy: Policy | None = None, *, covariates: Any = None) -> np.ndarray:
    """`[S]`, the share of its time that the model spends in each state in the long run.

    Where that depends on the first state, as with states that are never left, it starts from the
    model's own. A terminal state keeps what reaches it.

    Args:
        model: A POMDP whose tables do not change with the step.
        policy: Needed if there are several actions: one that acts for ever, as a plan with
            `horizon=math.inf` does, or that chooses alike at every step, as `Policy.uniform` does.
        covariates: By name, the values at which the model's covariates are held.
    """
    from scipy import sparse

    check_concrete("stationary", "call it outside them", model, policy)
    check_model(model)
    model, states, actions = _absorbing(model.at(covariates)), model.states, model.spaces.actions
    if not model.stationary or model.spaces.ends:
        why = "its episodes end" if model.stationary else "its tables change with the step"
        raise ValueError(f"the model has no long run, since {why}")
    if policy is None and len(actions) > 1:
        raise ValueError("the model has several actions, so pass the policy that chooses them")
    moves, start = np.asarray(model.transition, float), np.asarray(model.initial, float)
    chain = sparse.csr_array(moves[0])
    if policy is not None:
        check_policy(policy, 1)
        probs = np.asarray(policy.action_probs).reshape(-1, len(policy.spaces.actions))
        if (probs == probs[0]).all():
            own = match("action", policy.spaces.actions, actions, ("the policy", "the model"))
            chain = sparse.csr_array(np.tensordot(probs[0], moves[own], 1))
        elif policy.horizon == math.inf:
            chain, start = _with_nodes(model, policy)
        else:
            raise ValueError("the policy stops at its horizon; plan one with horizon=math.inf")
    chain = sparse.diags_array((1 - _FORGETTING) / chain.sum(1)) @ chain
    visits = sparse.linalg.spsolve((sparse.eye_array(len(start)) - chain).T.tocsc(), start)
    shares = visits.reshape(-1, states).sum(0).clip(0)
    return shares / shares.sum()


def _with_nodes(model: POMDP, policy: Policy) -> tuple[Any, np.ndarray]:
    """The moves between pairs of a node and a state, and the first pair's distribution."""
    from scipy import sparse

    model = replaced(model, horizon=None, reward=None)
    model = joint(emitting(binned(model, policy.spaces), policy.spaces.rewards))
    weights, opening, (probs,), (successor,) = controller(policy, model)
    emission, nodes, first = step_emission(model)[0], np.arange(len(probs)), opening_emission(model)
    emission, chain = emission.reshape(*emission.shape[:3], -1), 0
    for action, moves in enumerate(np.asarray(model.transition, float)):
        for seen, ahead in enumerate(successor[:, action % successor.shape[1]].T):
            links = sparse.csr_array((probs[:, action], (nodes, ahead)), (len(nodes),) * 2)
            shown = moves * emission[action % len(emission), ..., seen]
            chain += sparse.kron(links, sparse.csr_array(shown), "csr")
    start = np.zeros((len(nodes), model.states))
    first = np.asarray(model.initial) * (1 if first is None else first.T)
    np.add.at(start, opening, weights[:, None, None] * first)
    return chain, start.ravel()


def _absorbing(model: POMDP) -> POMDP:
    """The model in which a terminal state is never left, and ends nothing."""
    stays = np.isin(np.arange(model.states), model.terminal)[:, None]
    moves = np.where(stays, np.eye(model.states, dtype=model.initial.dtype), model.transition)
    return replaced(model, transition=moves, terminal=())


def _future_covariates(model: POMDP, data: Episodes, steps: int, given: Any) -> np.ndarray:
    """`[N, steps, covariates]` in the model's order."""
    wanted, own = model.spaces.covariates or (), data.spaces.covariates or ()
    if not wanted:
        model.at(given)  # which refuses any
        return np.zeros((len(data), steps, 0))
    last = data.rows().covariates[np.cumsum(data.steps + 1) - 1]
    values = {
        name: (column if levels is None else labelled(column.astype(int), levels))
        for (name, levels, _), column in zip(own, last.T, strict=True)
        if name in [covariate.name for covariate in wanted]
    }
    values = {name: np.asarray(column)[:, None] for name, column in values.items()}
    try:
        values |= dict(given or {})
        named = {name: np.broadcast_to(own, (len(data), steps)) for name, own in values.items()}
    except ValueError:
        raise ValueError(
            f"covariates must broadcast to [N, steps] = {[len(data), steps]}"
        ) from None
    return covariate_values(wanted, named)


def _by_state(model: POMDP, probabilities: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    titles: list[str] = []
    for label in model.state_labels:
        titles.append(f"p_{label!r}" if f"p_{label}" in titles else f"p_{label}")
    return list(zip(titles, probabilities.T, strict=True))


def _frame(data: Episodes, owner: np.ndarray, fixed: dict[str, Any], more: list[Any]) -> Any:
    """A table whose rows belong to these episodes. A title that is taken gets a suffix."""
    import pandas as pd

    def by_row(names: list[Any], dtype: str) -> Any:
        if not dtype:
            return labelled(owner, names)
        return unpacked(np.array(names, object), dtype).take(owner)

    key, ids = data.index.key, data.ids
    columns = {"episode": by_row(ids, key[0][1] if len(key) == 1 else ""), **fixed}
    for title, column in more:
        while title in columns:
            title = f"{title}_"
        columns[title] = column
    parts = {
        f"key_{name}" if name in columns else name: by_row([one[place] for one in ids], dtype)
        for place, (name, dtype) in enumerate(key if len(key) > 1 else ())
    }
    return pd.DataFrame(parts | columns)


def _warn_if_ruled_out(data: Episodes, episodes: np.ndarray) -> None:
    if len(episodes):
        warnings.warn(
            f"the model rules out {len(np.unique(episodes)):,} of the episodes, the first of which "
            f"is {data.ids[episodes[0]]!r}, so their states are blank; a fit with prior= rules out "
            "none",
            stacklevel=3,
        )


def decoded_states(
    model: POMDP, data: Episodes, path: bool, given: str = "episode"
) -> tuple[np.ndarray, np.ndarray]:
    """The state and `[S]` probabilities of each of `data.rows()`; -1 and NaN if ruled out."""
    check_concrete("decode", "use filter_beliefs, smooth_beliefs or viterbi", model, data)
    check_model(model)
    check_episodes(data)
    if given not in ("episode", "past"):
        raise ValueError(f'given must be "episode" or "past", not {given!r}')
    if path and given == "past":
        raise ValueError('the likeliest path is that of a whole episode; leave out given="past"')
    model, sizes = emitting(model), np.asarray(data.steps) + 1
    states = np.empty(sizes.sum(), np.int32)
    probabilities = np.empty((sizes.sum(), model.states), model.initial.dtype)
    for group, coded in encode_groups(data, model):
        rows = spans(sizes, group)
        inside = np.arange(coded.actions.shape[1] + 1) < sizes[group, None]
        found = over_episodes(filtered if given == "past" else smoothed, model, coded)
        probabilities[rows] = beliefs = np.asarray(found)[inside]
        if path:
            states[rows] = np.asarray(over_episodes(likeliest, model, coded))[inside]
        else:
            states[rows] = beliefs.argmax(1)
    totals = probabilities.sum(1, keepdims=True)  # They drift from 1 along a long episode.
    possible = totals > 0
    return np.where(possible[:, 0], states, -1), probabilities / np.where(possible, totals, np.nan)


def logged_steps(data: Episodes) -> tuple[np.ndarray, Any]:
    """Which of `data.rows()` the log has, and its steps for those, or else `to_dataframe`'s."""
    index = data.index
    if index.codes is not None:
        kept = index.codes >= 0
        return kept, unpacked(index.values, index.dtype).take(index.codes[kept])
    steps = positions_within(np.asarray(data.steps) + 1)
    kept = (steps > 0) | has_opening_rows(data)
    return kept, steps[kept]
