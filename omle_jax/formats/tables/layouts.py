"""Long and wide tables as one thing: each variable's column, in order of episode and step."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from omle_jax.data.row_index import RowIndex, type_name
from omle_jax.formats.tables.columns import Column
from omle_jax.formats.tables.ids import doubt_merging, read_ids
from omle_jax.formats.tables.request import Request
from omle_jax.formats.tables.sources import plain, read_columns
from omle_jax.formats.tables.steps import Timeline, in_step_order, in_table_order
from omle_jax.formats.tables.values import number, without
from omle_jax.formats.tables.wide import stacked_waves, wave_timeline

_MARKS = {"na", "n/a", "nan", "null", "<na>", "#n/a", ".", "-", "?"}


class Steps(NamedTuple):
    """Each variable's cells, one episode after another, with the episodes' sizes and names."""

    columns: dict[Hashable, Column]
    counts: np.ndarray
    ids: list[Any]
    names: RowIndex


def read_steps(source: Any, request: Request) -> Steps:
    """Read a table of either layout."""
    single = [*request.key, *(name for name in request.variables if name not in request.wide)]
    single += [request.step] * (request.step is not None)
    waves = [name for names in request.wide.values() for name in names]
    # With nothing to name a row, only its place says which step or subject it is.
    keep_blank = not request.key and request.step is None
    found = read_columns(source, [*single, *waves], request.encoding, keep_blank)
    key = [found[name][0] for name in request.key]
    columns, timeline, ids = (_wide if request.wide else _long)(found, key, request)
    named = tuple((plain(column.name), type_name(column.typed)) for column in key)
    return Steps(
        {name: column.take(timeline.rows) for name, column in columns.items()},
        timeline.counts,
        ids,
        dataclasses.replace(timeline.names, key=named),
    )


def _long(
    found: dict[Hashable, list[Column]], key: list[Column], request: Request
) -> tuple[dict[Hashable, Column], Timeline, list[Any]]:
    columns = {name: found[name][0] for name in request.variables}
    first = columns[request.observed[0]]
    owner, ids = np.zeros(len(first.codes), np.int64), [0]
    if key:
        owner, ids = read_ids(key, by_name=request.step is not None)
    if request.step is not None:
        (step,) = found[request.step]
        timeline = in_step_order(step, owner, ids, request.gaps, request.action is not None)
        return _blanked(columns, request), timeline, ids
    if key:
        doubt_merging(key[0], owner, ids)
    elif first.origin.separator:
        said = "a blank row is read as a step that was not observed; if it is not one, delete it"
        first.doubt(np.all([column.codes < 0 for column in columns.values()], axis=0), said)
        first.doubt(
            np.isin(np.arange(len(owner)), first.origin.joins),
            "the rows after a second header go on with the one series; episode= names several",
        )
    return _blanked(columns, request), in_table_order(owner), ids


def _wide(
    found: dict[Hashable, list[Column]], key: list[Column], request: Request
) -> tuple[dict[Hashable, Column], Timeline, list[Any]]:
    waves = {name: [c for own in names for c in found[own]] for name, names in request.wide.items()}
    first = waves[request.observed[0]]
    subjects, index = len(first[0].codes), first[0].origin.index
    ids = list(range(subjects)) if index is None else list(map(plain, index.tolist()))
    if key:
        owner, ids = read_ids(key, by_name=False)
        again = owner != np.arange(subjects)
        key[0].refuse(
            again,
            f"episode {ids[owner[again.argmax()]]!r} has an earlier row too, but a wide table has "
            "one row for each; give episode= a list of columns that tells them apart",
        )
    columns = stacked_waves(waves, request.observed, request.observation_first)
    constant = {name: found[name][0] for name in request.variables if name not in waves}
    columns = _blanked(columns | constant, request)
    # A subject with an id and no values is an episode in which nothing was seen.
    least = np.full(subjects, bool(key) and request.action not in waves)
    timeline = wave_timeline([columns[name] for name in waves], first, least)
    counts, cells = timeline.counts, np.arange(subjects * len(first))
    for name in constant:  # One action throughout, or a reward or an ending that comes last.
        subject, wave = np.divmod(cells, len(first))
        applies = (name == request.action) | (wave == counts[subject] - 1)
        columns[name] = columns[name].take(np.where(applies, subject, -1))
    if not counts.any():
        raise ValueError(f"{columns[request.observed[0]].place()} is blank in every row")
    first[0].doubt(counts == 0, "every wave is blank, so the row is left out")
    ids = [name for name, count in zip(ids, counts, strict=True) if count]
    return columns, timeline._replace(counts=counts[counts > 0]), ids


def _blanked(columns: dict[Hashable, Column], request: Request) -> dict[Hashable, Column]:
    """The columns with blanks for the codes for not observed."""
    labelled = [name for name in (*request.observed, request.action) if name in columns]
    unsaid = [columns[name] for name in labelled if request.missing[name] is None]
    presumed = [column for column in unsaid if "NA" in column.values]
    if presumed:
        presumed[0].doubt(
            presumed[0].codes == presumed[0].values.index("NA"),
            'NA is read as not observed; say so with missing="NA", or keep it as a label with '
            "missing=[]",
        )
    for column in unsaid:
        _doubt_marks(column)
    codes = {name: ["NA"] if own is None else own for name, own in request.missing.items()}
    return {name: without(column, codes[name]) for name, column in columns.items()}


def _doubt_marks(column: Column) -> None:
    """Warn of another program's mark for no value in a column of numbers."""
    texts = [value for value in column.values if isinstance(value, str) and number(value) is None]
    marks = [text for text in texts if text != "NA"]
    if marks and len(texts) < len(column.values) and {m.casefold() for m in marks} <= _MARKS:
        column.doubt(
            column.codes == column.values.index(marks[0]),
            f"{marks[0]!r} stands among numbers; name it in missing= if it means not observed, or "
            "pass missing=[] if it is a label",
        )
