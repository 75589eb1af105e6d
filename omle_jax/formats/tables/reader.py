"""Episodes from a table with a row for each step, or for each subject."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from omle_jax.data.episodes import Episodes, encode_ids
from omle_jax.data.flat import TERMINATED, UNSEEN, Flat
from omle_jax.formats.tables.actions import Rows, check_actions, implied_actions, read_endings
from omle_jax.formats.tables.bins import cut
from omle_jax.formats.tables.columns import Column
from omle_jax.formats.tables.labels import read_labels, read_rewards
from omle_jax.formats.tables.layouts import Steps, read_steps
from omle_jax.formats.tables.request import Request, known_labels, known_spaces, make_request
from omle_jax.model.spaces import Spaces, as_label, show


def read_episodes(
    source: Any,
    *,
    episode: Hashable | list[Any] | None = None,
    observation: Hashable | list[Any] | None = None,
    action: Hashable | None = None,
    step: Hashable | None = None,
    reward: Hashable | None = None,
    terminated: Hashable | None = None,
    observation_first: bool = False,
    like: Any = None,
    channels: bool | None = None,
    wide: Any = None,
    gaps: str = "error",
    missing: Any = None,
    bins: Any = None,
    encoding: str | None = None,
) -> Episodes:
    """Read episodes from a table, keeping its labels, its episode ids and its steps.

    A text file's labels are numbers where the whole column is numeric, and else text. They are
    sorted, but for a categorical's levels. A blank observation or reward was not observed.

    Args:
        source: A pandas DataFrame, or the path of a `.parquet` or `.dta` file or of text separated
            by commas, tabs, semicolons, bars or spaces.
        episode: The column that names each row's episode, or a list of columns that do together.
            Left out, the table is one series; or with `wide`, each row is named by its index.
        observation: The column of observations, or a list of columns, which are read as one tuple
            unless they are `channels`.
        action: The column of actions. Left out, the episodes are an HMM's, and each first row
            holds the first observation.
        step: A column of evenly spaced numbers, dates or times. With it, rows may come in any
            order, and episodes are sorted by id. Without it, the table's order holds.
        reward: The column of each action's reward. Rewards become symbols.
        terminated: A column that is true in an episode's last row if it reached an end, rather
            than a time limit.
        observation_first: Whether a row's observation precedes its action; the last row's action
            may then be blank. By default the observation follows the action, and nothing is seen
            before the first one, unless every episode opens with a row that has no action.
        like: A model, policy or episodes whose labels, channels, bins and reward values to use,
            for held-out data. A value that it lacks is an error.
        channels: Whether each observation column has its own emission table, independent of the
            others given the state. Left out, only if `like` has channels or `wide` names several.
        wide: For a table with a row for each subject, its columns in order of wave: a list, or
            `"first:last"`. A mapping gives several variables theirs, and the arguments above then
            name its keys; left out, they are the keys "action", "reward" and "terminated", and
            all others are observed. Trailing blanks make a shorter episode.
        gaps: What a missed `step` is. With "unobserved" it is filled in, and so are the waves
            before a late entry; with "within", only those after an episode's first row.
        missing: The codes for not observed, or a mapping from a column to its own. Left out, `NA`
            is one, with a warning; `[]` keeps it as a label.
        bins: A mapping from an observation column to its rising edges, or to a number of
            quantiles; or one of those for every column. A bin holds its upper edge.
        encoding: A text file's encoding. Left out, UTF-8.
    """
    known = known_spaces(like)
    roles = {"action": action, "step": step, "reward": reward, "terminated": terminated}
    request = make_request(
        source,
        episode=episode,
        observation=observation,
        roles=roles,
        wide=wide,
        gaps=gaps,
        missing=missing,
        channels=channels,
        encoding=encoding,
        observation_first=observation_first,
        known=known,
    )
    table = read_steps(source, request)
    data = _episodes(table, request, bins, known)
    for doubt in dict.fromkeys(table.columns[request.observed[0]].origin.doubts):
        warnings.warn(doubt, stacklevel=2)
    return data


def _episodes(table: Steps, request: Request, bins: Any, known: Spaces | None) -> Episodes:
    columns, rows = table.columns, Rows(table.counts, request.observation_first)
    seen, spaces = _observations([columns[name] for name in request.observed], request, bins, known)
    if len(request.observed) > 1 and not request.channels and len(seen) == len(table.ids) > 1:
        columns[request.observed[0]].origin.doubts.append(
            "every episode has one row; if its columns are waves, pass them as wide="
        )
    paid, values = np.full(len(seen), np.nan), None
    if request.reward is not None:
        paid, values = read_rewards(columns[request.reward], known.rewards if known else None)
    if request.action is None:
        taken = implied_actions(rows, ~np.isnan(paid))
        actions = known.actions if known else range(1)
    else:
        column = columns[request.action]
        taken, actions = read_labels([column], "action", known.actions if known else None)
        check_actions(column, rows, paid)

    acts = taken >= 0
    endings = np.full(len(rows.counts), UNSEEN, np.int8)
    if request.terminated is not None:
        endings = read_endings(columns[request.terminated], rows, acts)
    ends = bool((endings == TERMINATED).any() or (known and known.ends))
    rewards = None if values is None else paid[acts]
    assert table.names.codes is not None
    return Episodes.from_flat(
        Flat.of_rows(rows.spread(seen, acts), taken[acts], rewards, rows.steps(acts)),
        endings,
        dataclasses.replace(spaces, actions=actions, rewards=values, ends=ends),
        encode_ids(table.ids),
        dataclasses.replace(table.names, codes=rows.spread(table.names.codes, acts)),
    )


def _observations(
    columns: list[Column], request: Request, bins: Any, known: Spaces | None
) -> tuple[np.ndarray, Spaces]:
    """Each row's index, or its indices by channel, and spaces that hold their labels."""
    names = request.observed
    if not isinstance(bins, Mapping):
        bins = {} if bins is None else dict.fromkeys(names, bins)
    for name in set(bins) - set(names):
        raise ValueError(f"bins= names {name!r}, which is not among the observed {show(names)}")
    labels = [known_labels(known, names, name) for name in names]
    columns = [
        cut(column, bins[name], own) if name in bins else column
        for name, column, own in zip(names, columns, labels, strict=True)
    ]
    if not request.channels:
        seen, joint = read_labels(columns, "observation", known.observations if known else None)
        return seen, Spaces(joint, range(1))
    read = [
        read_labels([one], "observation", own) for one, own in zip(columns, labels, strict=True)
    ]
    channels = tuple((as_label(name), own) for name, (_, own) in zip(names, read, strict=True))
    channels = known.channels or () if known else channels
    return np.stack([seen for seen, _ in read], axis=1), Spaces((), range(1), channels=channels)
