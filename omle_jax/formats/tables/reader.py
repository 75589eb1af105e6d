"""Episodes from a table with a row for each step, or for each subject."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from omle_jax.data.columns import TERMINATED, UNSEEN, Columns, offsets, positions_within
from omle_jax.data.episodes import Episodes, encode_ids, first_rows
from omle_jax.formats.tables import cells
from omle_jax.formats.tables.columns import Column, folded, number, plain
from omle_jax.formats.tables.layouts import Request, Steps, read_steps
from omle_jax.formats.tables.steps import GAPS
from omle_jax.model.core import learner_spaces
from omle_jax.model.covariates import DRIVEN
from omle_jax.model.emissions import KINDS
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Covariate, Labels, Measured, Spaces, as_label, show


def read_episodes(
    source: Any,
    *,
    episode: Hashable | list[Any] | None = None,
    observation: Hashable | list[Any] | None = None,
    action: Hashable | None = None,
    step: Hashable | None = None,
    step_format: str | None = None,
    reward: Hashable | None = None,
    terminated: Hashable | None = None,
    observation_first: bool = False,
    like: Any = None,
    channels: bool | None = None,
    distribution: str | Mapping[Any, str] | None = None,
    covariates: Any = None,
    wide: Any = None,
    gaps: str = "error",
    missing: Any = None,
    bins: Any = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
) -> Episodes:
    """Read episodes from a table, keeping its labels, its episode ids and its steps.

    A text file's labels are numbers where the whole column is numeric, and else text. They are
    sorted, but for a categorical's levels. A blank observation or reward was not observed.

    Args:
        source: A pandas DataFrame, or the path of a `.parquet`, `.dta` or `.xlsx` file or of text,
            plain or compressed, that is separated by commas, tabs, semicolons, bars or spaces.
        episode: The column that names each row's episode, or a list of columns that do together.
            Left out, the table is one series; or with `wide`, each row is named by its index.
        observation: The column of observations, or a list of columns, which are read as one tuple
            unless they are `channels`.
        action: The column of actions. Left out, the episodes are an HMM's, and each first row
            holds the first observation.
        step: A column of evenly spaced numbers, dates or times. With it, rows may come in any
            order, and episodes are sorted by id. Without it, the table's order holds.
        step_format: How the steps are spelled, in `strftime`'s codes and `%q` for a quarter, such
            as `"%b-%y"`; or `"number"` for numbers that only look like dates.
        reward: The column of each action's reward. Rewards become symbols.
        terminated: A column that is true in an episode's last row if it reached an end, rather
            than a time limit.
        observation_first: Whether a row's observation precedes its action; the last row's action
            may then be blank. By default the observation follows the action, and nothing is seen
            before the first one, unless every episode opens with a row that has no action.
        like: A model, policy or episodes whose labels, channels, bins, covariates and reward
            values to use, for held-out data. A value that it lacks is an error.
        channels: Whether each observation column has its own emission table, independent of the
            others given the state. Left out, only if `like` has channels, `wide` names several or
            one is a measurement.
        distribution: "categorical", "gaussian" or "poisson", or a mapping from a column to its
            own. Left out, fractional measurements are Gaussian, and whole numbers that are too many
            to be labels are an error. "categorical" takes any column's cells as they are written.
        covariates: Columns that drive the move out of their row, or a mapping from "transition"
            and "initial" to those that drive each. Numbers count in their own unit, and other
            columns by level.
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
        decimal: The decimal mark, "." or ",", where the numbers leave it in doubt.
        sheet: A workbook's sheet, by name or by position. Left out, the one that has the columns.
    """
    known = _known_spaces(like)
    roles = {"action": action, "reward": reward, "terminated": terminated}
    if not all(isinstance(name, Hashable) for name in (*roles.values(), step)):
        raise ValueError("only episode= and observation= can be lists of columns")
    _check_choice("gaps", gaps, GAPS)
    _check_choice("decimal", decimal, (".", ","))
    if channels not in (None, True, False):
        raise ValueError(f"channels= is True or False, not {channels!r}; observation= names them")
    if step is None and (step_format is not None or (gaps in GAPS[1:] and wide is None)):
        raise ValueError(f"{'step_format' if step_format else 'gaps'}= needs step=, their column")
    if step is not None and wide is not None:
        raise ValueError("a wide table's columns are its steps; leave out step= or wide=")
    is_column = isinstance(episode, tuple) and episode in getattr(source, "columns", ())
    key: Any = [episode] if is_column else _listed(episode)
    driving = _driving(covariates, known)
    waves, observed, roles = _variables(wide, _listed(observation), roles, driving, known)
    if known:
        observed, channels = _as_known(known, observed, channels, roles["action"])
    elif channels is None and wide is not None and len(observed) > 1:
        channels = True
    variables = [*observed, *(name for name in roles.values() if name is not None), *driving]
    kinds = _by_column("distribution", distribution, observed, [*variables, *key])
    for name, kind in kinds.items():
        _check_choice("distribution", kind, ("categorical", *(KINDS if name in observed else ())))
    labels = {roles["action"]: known and known.actions, **_known_labels(known, observed)}
    request = Request(
        key,
        observed,
        **roles,
        step=step,
        step_format=step_format,
        wide=waves,
        gaps=gaps or "error",
        observation_first=observation_first,
        covariates=driving,
        distribution=kinds,
        missing=_missing_codes(missing, variables, roles["terminated"], labels),
    )
    table = read_steps(source, request, sheet=sheet, encoding=encoding, decimal=decimal)
    bins = _by_column("bins", bins, observed, observed)
    seen, readings, spaces = _observations(table, request, bins, channels, known)
    data = _episodes(table, request, seen, readings, spaces, like)
    for doubt in dict.fromkeys(table.columns[observed[0]].table.doubts):
        warnings.warn(doubt, stacklevel=2)
    return data


def _check_choice(keyword: str, given: Any, choices: tuple[str, ...]) -> None:
    if given is not None and given not in choices:
        raise ValueError(f"{keyword}= must be one of {show(choices)}, not {given!r}")


def _listed(names: Any) -> list[Hashable]:
    if not isinstance(names, list | tuple | pd.Index | np.ndarray):
        names = [] if names is None else [names]
    if not all(name is not None and isinstance(name, Hashable) for name in names):
        raise ValueError(f"expected a column or a list of columns, not {names}")
    return list(names)


def _by_column(keyword: str, given: Any, usual: list[Any], allowed: list[Any]) -> dict[Any, Any]:
    """A keyword that is a mapping by column, or else one value for the `usual` columns."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(usual, given)
    for name in given.keys() - set(allowed):
        raise ValueError(f"{keyword}= names {name!r}, which is not among {show(allowed)}")
    return {name: value for name, value in given.items() if value is not None}


def _driving(covariates: Any, known: Spaces | None) -> dict[Hashable, tuple[str, ...]]:
    """`covariates=` as the tables that each column drives."""
    by_table = covariates if isinstance(covariates, Mapping) else {"transition": covariates}
    named = {k: _listed(v) for k, v in _by_column("covariates", by_table, [], [*DRIVEN]).items()}
    driving = {
        name: tuple(table for table in DRIVEN if name in named.get(table, ()))
        for names in named.values()
        for name in names
    }
    own = {one.name: one.tables for one in known.covariates or ()} if known else {}
    if own and driving and driving.keys() != own.keys():
        raise ValueError(f"like= has the covariates {list(own)}; leave out covariates=")
    return own or driving


def _variables(
    wide: Any, observed: list[Hashable], roles: dict[str, Any], others: Any, known: Spaces | None
) -> tuple[dict[Hashable, Any], list[Hashable], dict[str, Any]]:
    """The columns of each variable that has waves, those that are observed, and the others."""
    usual = list(dict(known.channels or ())) if known else []
    if wide is None:
        if not (observed or usual):
            raise ValueError("observation= must name a column, or wide= the columns of the waves")
        return {}, observed or usual, roles
    if not isinstance(wide, Mapping):
        wide = {(observed or usual or ["observation"])[0]: wide}
    free = set(wide) - {*observed, *roles.values()}
    roles = {role: role if name is None and role in free else name for role, name in roles.items()}
    observed = observed or [name for name in wide if name not in (*roles.values(), *others)]
    for name in set(observed) - set(wide):
        raise ValueError(f"wide= gives no columns for {name!r}; pass it a mapping with that key")
    if not observed:
        raise ValueError("wide= gives no columns of observations")
    used = (*observed, *roles.values(), *others)
    return {name: own for name, own in wide.items() if name in used}, observed, roles


def _known_spaces(like: Any) -> Spaces | None:
    spaces = learner_spaces(like) if isinstance(like, POMDP) else getattr(like, "spaces", None)
    if like is not None and not isinstance(spaces, Spaces):
        hint = "; pass its .model" if hasattr(like, "model") else ""
        raise ValueError(
            f"like must be a model, a policy or episodes, not a {type(like).__name__}{hint}"
        )
    return spaces


def _as_known(
    known: Spaces, observed: list[Hashable], channels: bool | None, action: Hashable | None
) -> tuple[list[Hashable], bool]:
    """The observed columns in the order of `like=`, and whether they are channels."""
    if action is None and len(known.actions) > 1:
        raise ValueError(f"like has the actions {show(known.actions)}; pass action=, their column")
    names = list(dict(known.channels or ()))
    if not names and not channels:
        return observed, False
    if len(names) == len(observed) == 1 and known.measured:
        return observed, True
    if channels is False or sorted(map(folded, observed)) != sorted(map(folded, names)):
        raise ValueError(
            f"like= has the channels {names}, but the table is read with "
            f"{'none' if channels is False else observed}"
        )
    return sorted(observed, key=lambda name: [*map(folded, names)].index(folded(name))), True


def _known_labels(known: Spaces | None, observed: list[Hashable]) -> dict[Hashable, Labels | None]:
    """The labels that `like=` has for each observed column."""
    if known is None or (known.channels is None and len(observed) == 1):
        return dict.fromkeys(observed, known.observations if known else None)
    if known.channels is None:
        return {name: cells.part(known.observations, at) for at, name in enumerate(observed)}
    return {name: own for name, (_, own) in zip(observed, known.channels, strict=True)}


def _missing_codes(
    missing: Any, variables: list[Hashable], terminated: Hashable | None, labels: dict[Any, Any]
) -> dict[Hashable, list[Any] | None]:
    """`missing=` as the codes of each variable. `NA` is not presumed where it is a known label."""
    codes: dict[Hashable, Any] = {
        name: [] if "NA" in (labels.get(name) or ()) else None for name in variables
    }
    for name, own in _by_column("missing", missing, variables, variables).items():
        codes[name] = list(map(plain, own if pd.api.types.is_list_like(own) else [own]))
        if name == terminated and not isinstance(missing, Mapping):  # 0 and 1 are false and true.
            codes[name] = [code for code in codes[name] if number(str(code)) not in (0, 1)]
    return codes


def _labelled(column: Column, request: Request, name: Hashable) -> Column:
    as_written, marks_are_labels = name in request.distribution, request.missing[name] == []
    return cells.as_labels(column, as_written, marks_are_labels)


def _observations(
    table: Steps, request: Request, bins: dict[Any, Any], channels: Any, known: Spaces | None
) -> tuple[np.ndarray, np.ndarray | None, Spaces]:
    """Each row's index or its indices by channel, its measurements, and their spaces."""
    labels, prepared, readings = _known_labels(known, request.observed), {}, {}
    for name, own in labels.items():
        column, kind = table.columns[name], request.distribution.get(name)
        if known:
            said, kind = kind, own.distribution if isinstance(own, Measured) else "categorical"
            if said not in (None, kind):
                raise ValueError(f"like= reads {name!r} as {kind!r}; leave out distribution=")
        if name in bins and kind in KINDS:
            raise ValueError(f"{name!r} is read as {kind!r}, so bins= cannot cut it")
        # Among measurements, a few labelled codes are likely to stand for no answer.
        vouched = request.missing[name] is not None or {*column.values} <= {*column.value_labels}
        if not (vouched and (name in bins or kind in KINDS)):
            column = cells.with_value_labels(column)
        if name in bins:
            prepared[name] = cells.cut(column, bins[name], own)
        elif (kind := kind or cells.presumed_distribution(column)) == "categorical":
            prepared[name] = column if known else _labelled(column, request, name)
        elif channels is False and len(labels) > 1:
            raise ValueError(f"{column.place()} is {kind}; pass channels=True, or bins= to cut it")
        else:
            readings[name], labels[name] = cells.read_measurements(column, kind), Measured(kind)
            if np.isnan(readings[name]).all() and not known:
                raise ValueError(f"{column.place()} is blank in every row")
    if channels or readings:
        seen = {name: np.where(np.isnan(own), -1, 0) for name, own in readings.items()}
        for name, column in prepared.items():
            seen[name], labels[name] = cells.read_labels([column], "observation", labels[name])
        named: Any = known.channels if known else [(as_label(n), own) for n, own in labels.items()]
        return (
            np.stack([seen[name] for name in labels], 1, dtype=np.int32),
            np.stack(list(readings.values()), 1) if readings else None,
            Spaces((), range(1), channels=named),
        )
    columns = list(prepared.values())
    if len(columns) > 1 and channels is None:
        blank = np.array([column.codes < 0 for column in columns])
        for column in columns:
            column.refuse(
                (column.codes < 0) & ~blank.all(0),
                "it is blank where another observed column is not; pass channels=True to read it "
                "as not observed, or channels=False to make the combination a symbol of its own",
            )
    if len(columns) > 1 and len(columns[0].codes) == len(table.ids) > 1:
        said = "every episode has one row; if its columns are waves, pass them as wide="
        columns[0].table.doubts.append(said)
    index, joint = cells.read_labels(columns, "observation", known.observations if known else None)
    return index, None, Spaces(joint, range(1))


def _covariates(
    table: Steps, request: Request, known: Spaces | None
) -> tuple[np.ndarray | None, tuple[Covariate, ...] | None]:
    """Each step's covariates, which are NaN where it was filled in, and what they are."""
    expected = {one.name: one for one in known.covariates or ()} if known else {}
    owner = np.arange(len(table.counts)).repeat(table.counts)[table.logged]
    opening = np.zeros_like(table.logged)
    opening[table.logged] = np.diff(owner, prepend=-1) > 0
    found = {}
    for name, tables in request.covariates.items():
        column, like = table.columns[name], expected.get(name)
        if not like or like.levels:
            column = cells.with_value_labels(column)
        values, levels = cells.read_covariate(column, name in request.distribution, like)
        column.refuse(
            np.isnan(values) & (table.logged if "transition" in tables else opening),
            "a covariate cannot be blank; fill it in, or leave out that episode or covariate",
        )
        found[Covariate(as_label(name), levels, tables)] = values
    return (np.stack(list(found.values()), 1), tuple(found)) if found else (None, None)


def _episodes(
    table: Steps, request: Request, seen: np.ndarray, readings: Any, spaces: Spaces, like: Any
) -> Episodes:
    """Put each row's observation, action, reward and ending in its place in its episode."""
    columns, counts, known = table.columns, table.counts, _known_spaces(like)
    owner, position = np.arange(len(counts)).repeat(counts), positions_within(counts)
    to_go = counts[owner] - 1 - position
    first, last = position == 0, to_go == 0
    paid, values = np.full(len(owner), np.nan), None
    if request.reward is not None:
        paid, values = cells.read_rewards(columns[request.reward], known.rewards if known else None)
    flags = np.full(len(owner), UNSEEN, np.int8)
    if request.terminated is not None:
        flags = cells.read_flags(columns[request.terminated])
    if request.action is None:
        # Rewards and endings follow actions, so those of an outer row need a step of their own.
        outer = last if request.observation_first else first
        own_step = ~np.isnan(paid) | (first & last & (flags == TERMINATED))
        # All episodes get one, or those that did not end there would not count.
        if not request.observation_first or request.reward is None:
            own_step |= own_step[outer].any()
        # Held-out rows lie as those did that `like` was made from.
        if _opens_unseen(like) and not request.observation_first:
            own_step |= (seen[first] >= 0).any()
        taken = np.where(outer & ~own_step, -1, 0).astype(np.int32)
        actions = known.actions if known else range(1)
    else:
        column = cells.with_value_labels(columns[request.action])
        column = column if known else _labelled(column, request, request.action)
        taken, actions = cells.read_labels([column], "action", known.actions if known else None)
        _check_actions(column, first, last, paid, request.observation_first)

    acts = taken >= 0
    steps = np.bincount(owner[acts], minlength=len(counts)).astype(np.int32)
    # The ending may stand beside the last action, or beside a last observation that follows it.
    final = last | (~acts[last][owner] & (to_go == 1))
    if request.terminated is not None:
        said = "the episode is terminated here, but has later rows"
        columns[request.terminated].refuse((flags == TERMINATED) & ~final, said)
    endings = np.full(len(counts), UNSEEN, np.int8)
    np.maximum.at(endings, owner[final], flags[final])
    unseen_first = (acts[first] & (not request.observation_first))[owner]

    def spread(rows: Any, blank: float) -> Any:
        """The rows' cells in the places of their observations, and `blank` in the others."""
        if rows is None:
            return None
        places = np.full((steps.sum() + len(steps), *rows.shape[1:]), blank, rows.dtype)
        places[offsets(steps + 1)[owner] + position + unseen_first] = rows
        return places

    covariates, described = _covariates(table, request, known)
    if (covariates := spread(covariates, np.nan)) is not None:
        # A step without a row takes the latest covariates of its episode, or else its first.
        episode = np.arange(len(steps)).repeat(steps + 1)
        covariates = pd.DataFrame(covariates).groupby(episode).ffill().bfill().to_numpy(copy=True)
    rows = Columns(
        spread(seen, -1),
        taken[acts],
        None if values is None else paid[acts],
        measurements=spread(readings, np.nan),
        covariates=covariates,
    )
    ends = bool((endings == TERMINATED).any() or (known and known.ends))
    spaces = dataclasses.replace(
        spaces, actions=actions, rewards=values, ends=ends, covariates=described
    )
    index = dataclasses.replace(
        table.names, codes=spread(np.asarray(table.names.codes, np.int32), -1)
    )
    return Episodes.from_rows(rows, steps, endings, spaces, encode_ids(table.ids), index)


def _opens_unseen(like: Any) -> bool:
    """Whether a model, or episodes, with rewards or endings show nothing before the first step."""
    if not isinstance(like, POMDP | Episodes) or not (like.spaces.ends or like.spaces.rewards):
        return False
    return like.first_unseen if isinstance(like, POMDP) else bool((first_rows(like) < 0).all())


def _check_actions(
    column: Column, first: np.ndarray, last: np.ndarray, paid: np.ndarray, observation_first: bool
) -> None:
    """Refuse a blank action that is needed."""
    blank = column.codes < 0
    hint = " (NA and the codes of missing= count as blank)"
    if observation_first:
        column.refuse(blank & ~last, f"the action is missing; only a last row may lack one{hint}")
    else:
        if blank[last].all() and not blank[first].all():
            hint = "; if a row's observation precedes its action, pass observation_first=True"
        # A blank in only some first rows is more likely a lost action than a first observation.
        opening = first & blank[first].all()
        column.refuse(blank & ~opening, f"the action is missing, and cannot be left unknown{hint}")
    said = "the action is missing, but the row has a reward"
    column.refuse(blank & (np.nan_to_num(paid) != 0), said)
