"""The hidden states behind a log, as a table that joins back to it."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from omle_jax.base.checks import check_concrete
from omle_jax.data.episodes import Episodes, check_episodes
from omle_jax.data.flat import positions_within, spans
from omle_jax.data.frames import has_opening_rows, labelled
from omle_jax.data.row_index import unpacked
from omle_jax.inference.encoding import length_groups
from omle_jax.inference.posterior import smooth_beliefs, viterbi
from omle_jax.model.pomdp import POMDP, check_model

if TYPE_CHECKING:
    import pandas as pd


def decode(model: POMDP, data: Episodes, *, path: bool = False) -> "pd.DataFrame":
    """Each row's likeliest state and state probabilities, given its whole episode.

    The columns are `episode`, `step`, `state`, and `p_<state>` for each state. `episode` and `step`
    hold the log's own ids and steps, so the table can be merged with it. A key of several columns
    is a tuple in `episode`, and its columns come first under their own names. Steps that
    `read_episodes` filled in have rows too. An episode that the model rules out is left blank.

    Args:
        model: The model.
        data: The episodes.
        path: Whether `state` is the likeliest whole sequence, as `viterbi` gives it, rather than
            each row's own likeliest state. Only that never takes a forbidden transition.
    """
    import pandas as pd

    states, probabilities = decoded_states(model, data, path)
    owner = np.arange(len(data)).repeat(np.asarray(data.steps) + 1)
    kept, steps = logged_steps(data)
    owner, states, ids = owner[kept], states[kept], data.ids
    if (states < 0).any():
        out = np.unique(owner[states < 0])
        warnings.warn(
            f"the model rules out {len(out):,} of the episodes, the first of which is "
            f"{ids[out[0]]!r}, so their states are blank; a fit with prior= rules out none",
            stacklevel=2,
        )

    def by_row(names: list[Any], dtype: str) -> Any:
        if not dtype:
            return labelled(owner, names)
        return unpacked(np.array(names, object), dtype).take(owner)

    key = data.index.key
    columns = {"episode": by_row(ids, key[0][1] if len(key) == 1 else ""), "step": steps}
    columns["state"] = labelled(states, model.state_labels)
    for label, column in zip(model.state_labels, probabilities[kept].T, strict=True):
        columns[f"p_{label!r}" if f"p_{label}" in columns else f"p_{label}"] = column
    parts = {
        f"key_{name}" if name in columns else name: by_row([one[place] for one in ids], dtype)
        for place, (name, dtype) in enumerate(key if len(key) > 1 else ())
    }
    return pd.DataFrame(parts | columns)


def decoded_states(model: POMDP, data: Episodes, path: bool) -> tuple[np.ndarray, np.ndarray]:
    """The state and `[S]` probabilities of each of `Flat.rows`; -1 and NaN if it is ruled out."""
    check_concrete("decode", "use smooth_beliefs or viterbi", model, data)
    check_model(model)
    check_episodes(data)
    sizes = np.asarray(data.steps) + 1
    states = np.empty(sizes.sum(), np.int32)
    probabilities = np.empty((sizes.sum(), model.states), model.initial.dtype)
    for group in length_groups(data.steps):
        part, rows = data[group].trimmed(), spans(sizes, group)
        inside = np.arange(part.width + 1) < sizes[group, None]
        probabilities[rows] = beliefs = np.asarray(smooth_beliefs(model, part))[inside]
        states[rows] = np.asarray(viterbi(model, part))[inside] if path else beliefs.argmax(1)
    totals = probabilities.sum(1, keepdims=True)  # They drift from 1 along a long episode.
    return np.where(totals[:, 0] > 0, states, -1), probabilities / np.where(
        totals > 0, totals, np.nan
    )


def logged_steps(data: Episodes) -> tuple[np.ndarray, Any]:
    """Which of `Flat.rows` the log has, and its steps for those; without one, `to_dataframe`'s."""
    index = data.index
    if index.codes is not None:
        kept = index.codes >= 0
        return kept, unpacked(index.values, index.dtype).take(index.codes[kept])
    steps = positions_within(np.asarray(data.steps) + 1)
    kept = (steps > 0) | has_opening_rows(data)
    return kept, steps[kept]
