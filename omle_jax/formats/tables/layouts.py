"""Long and wide tables as one thing: each variable's column, in order of episode and step."""

import dataclasses
import graphlib
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from omle_jax.data.columns import positions_within
from omle_jax.data.frames import RowIndex, type_name
from omle_jax.formats.tables.cells import read_ids, sort_key, with_value_labels
from omle_jax.formats.tables.columns import Column, plain
from omle_jax.formats.tables.sources import Span, read_columns
from omle_jax.formats.tables.steps import Timeline, check_blocks, in_step_order, in_table_order


@dataclasses.dataclass(frozen=True)
class Request:
    """What to read, as `read_episodes` describes it, with lists where there may be several.

    Attributes:
        covariates: The tables that each drives.
        missing: The codes for not observed of each variable; None where `NA` is only presumed.
    """

    key: list[Hashable]
    observed: list[Hashable]
    action: Hashable | None
    reward: Hashable | None
    terminated: Hashable | None
    step: Hashable | None
    step_format: str | None
    wide: Mapping[Hashable, Any]
    gaps: str
    observation_first: bool
    covariates: Mapping[Hashable, tuple[str, ...]]
    distribution: Mapping[Hashable, str]
    missing: Mapping[Hashable, list[Any] | None]


class Steps(NamedTuple):
    """Each variable's cells, one episode after another, with the episodes' sizes and names.

    Attributes:
        logged: Whether each step has a row in the table, and was not filled in.
    """

    columns: dict[Hashable, Column]
    logged: np.ndarray
    counts: np.ndarray
    ids: list[Any]
    names: RowIndex


def read_steps(source: Any, request: Request, **file: Any) -> Steps:
    """Read a table of either layout. `file` has the sheet, the encoding and the decimal mark."""
    waves = {name: _wave_names(given) for name, given in request.wide.items()}
    single = [name for name in request.missing if name not in waves]
    single += [request.step] * (request.step is not None)
    # With nothing to name a row, only its place says which step or subject it is.
    keep_blank = not request.key and request.step is None
    names = [*request.key, *single, *itertools.chain.from_iterable(waves.values())]
    found = read_columns(source, names, keep_blank, **file)
    key = [found[name][0] for name in request.key]
    rows = next(iter(found.values()))[0].table.rows
    owner, ids = np.zeros(len(rows), np.int64), [0]
    if key:
        as_written = [name in request.distribution for name in request.key]
        owner, ids = read_ids(key, as_written, by_name=request.step is not None)
    columns = {name: found[name][0] for name in request.missing if name not in waves}
    if waves:
        if key:
            key[0].refuse(
                owner != np.arange(len(rows)),
                "episode {cell} has an earlier row too, but a wide table has one row for each; "
                "give episode= a list of columns that tells them apart",
            )
        elif found[names[-1]][0].table.separator:
            ids = list(range(len(rows)))
        else:
            ids = list(map(plain, rows.tolist()))
        stacks = {name: [c for span in own for c in found[span]] for name, own in waves.items()}
        columns, timeline = _wide(stacks, columns, request)
        ids = list(itertools.compress(ids, timeline.counts))
    elif request.step is not None:
        (step,), acts = found[request.step], request.action is not None
        timeline = in_step_order(step, request.step_format, owner, ids, request.gaps, acts)
    else:
        timeline = in_table_order(owner)
        check_blocks(key[0], owner, ids) if key else _doubt_one_series(list(columns.values()))
    columns = columns if waves else _blanked(columns, request)
    named = tuple((plain(column.name), type_name(column.typed)) for column in key)
    return Steps(
        {name: column.take(timeline.rows) for name, column in columns.items()},
        timeline.rows >= 0,
        timeline.counts[timeline.counts > 0],
        ids,
        dataclasses.replace(timeline.names, key=named),
    )


def _doubt_one_series(columns: list[Column]) -> None:
    first = columns[0]
    if first.table.separator:
        said = "a blank row is read as a step that was not observed; if it is not one, delete it"
        first.doubt(np.all([column.codes < 0 for column in columns], axis=0), said)
        first.doubt(
            np.isin(np.arange(len(first.codes)), first.table.joins),
            "the rows after a second header go on with the one series; episode= names several",
        )


def _blanked(columns: dict[Hashable, Column], request: Request) -> dict[Hashable, Column]:
    """The columns with blanks for the codes for not observed."""
    for name in (*request.observed, request.action):
        if name in columns and request.missing[name] is None and "NA" in columns[name].values:
            columns[name].doubt(
                columns[name].codes == columns[name].values.index("NA"),
                'NA is read as not observed; say so with missing="NA", or keep it as a label with '
                "missing=[]",
            )
            break
    codes = {name: ["NA"] if own is None else own for name, own in request.missing.items()}
    return {name: column.without(codes[name]) for name, column in columns.items()}


def _wave_names(given: Any) -> list[Hashable]:
    """What to look for in the header, given `"first:last"` or a list of names and such spans."""
    names = [given] if isinstance(given, str) else given
    listed = np.iterable(names) and not isinstance(names, set | frozenset | Mapping)
    names = list(names) if listed else []
    if not names or not all(isinstance(name, Hashable) for name in names):
        raise ValueError(
            f'wide= takes "first:last", a list of columns in order, or a mapping to those, not '
            f"{given!r}"
        )
    if isinstance(given, str) and ":" not in given:
        raise ValueError(f'wide= names the one column {given!r}; name them all, as "first:last"')
    return [Span(name) if isinstance(name, str) and ":" in name else name for name in names]


def _wide(
    waves: dict[Hashable, list[Column]], constant: dict[Hashable, Column], request: Request
) -> tuple[dict[Hashable, Column], Timeline]:
    """Each variable's waves as one column, subject after subject, and the steps that they have."""
    first = waves[request.observed[0]]
    count, columns = len(first), {}
    for name, own in waves.items():
        # Actions and rewards may have a column fewer, for lying between the waves.
        between = name in (request.action, request.reward, request.terminated)
        if len(own) not in (count, count - between):
            raise ValueError(
                f"wide= gives {len(own)} columns for {name!r}, but {count} for "
                f"{request.observed[0]!r}"
            )
        title, times = Counter(column.name for column in own).most_common()[0]
        if times > 1:
            raise ValueError(f"wide= names the column {title!r} more than once")
        if any(column.value_labels != own[0].value_labels for column in own):
            # Each wave has codes of its own, so only their labels can be compared.
            own = [with_value_labels(column.without(request.missing[name] or ())) for column in own]
        skipped = 0 if request.observation_first else count - len(own)
        columns[name] = _stacked(name, own, count, skipped)
    columns = _blanked(columns | constant, request)

    filled = np.any([columns[name].codes >= 0 for name in waves], axis=0).reshape(-1, count)
    # A subject with an id and no values is an episode in which nothing was seen.
    least = bool(request.key) and request.action not in waves
    counts = np.maximum((filled * np.arange(1, count + 1)).max(1), least)
    if not counts.any():
        raise ValueError(f"{columns[request.observed[0]].place()} is blank in every row")
    first[0].doubt(counts == 0, "every wave is blank, so the row is left out")
    subject, wave = np.divmod(np.arange(filled.size), count)
    for name in constant:  # A reward or an ending comes last; all else holds throughout.
        applies = (name not in (request.reward, request.terminated)) | (wave == counts[subject] - 1)
        columns[name] = columns[name].take(np.where(applies, subject, -1))
    names = [plain(column.name) for column in first] if len(waves) == 1 else range(count)
    numbered = all(isinstance(name, int) for name in names)
    labels = np.array(names) if numbered else np.array(list(map(str, names)), object)
    index = RowIndex((), positions_within(counts), labels, str(labels.dtype))
    return columns, Timeline(np.flatnonzero(wave < counts[subject]), counts, index)


def _stacked(name: Hashable, columns: Sequence[Column], count: int, skipped: int) -> Column:
    codes = np.full((len(columns[0].codes), count), -1, np.int32)
    values: list[Any] = []
    for wave, column in enumerate(columns, skipped):
        codes[:, wave] = np.where(column.codes < 0, -1, column.codes + len(values))
        values += column.values

    def cell(row: int) -> tuple[int, Hashable]:
        subject, wave = divmod(row, count)
        return columns[min(max(wave - skipped, 0), len(columns) - 1)].cell(subject)

    levels = _levels(name, [column for column in columns if column.values or column.levels])
    labels = columns[0].value_labels
    stacked = Column(name, codes.ravel(), [], columns[0].table, cell, levels, value_labels=labels)
    return stacked.mapped(values)


def _levels(name: Hashable, columns: Sequence[Column]) -> list[Any] | None:
    """One order of levels that agrees with each wave's own, if the waves are categoricals."""
    orders = [column.levels for column in columns if column.levels]
    if not orders:
        return None
    levels = list(dict.fromkeys(v for column in columns for v in column.levels or column.values))
    if all(order == sorted(order, key=sort_key) for order in orders):
        return sorted(levels, key=sort_key)
    sorter: Any = graphlib.TopologicalSorter(dict.fromkeys(levels, ()))
    for before, after in itertools.chain.from_iterable(map(itertools.pairwise, orders)):
        sorter.add(after, before)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise ValueError(
            f"{columns[0].table.name}: the waves of {name!r} put the levels "
            f"{error.args[1][:-1]} in different orders; give them the same categories"
        ) from None
