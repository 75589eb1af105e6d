"""Which episode each row of a table belongs to."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from omle_jax.formats.tables.columns import Column, folded
from omle_jax.formats.tables.labels import doubt_twins
from omle_jax.formats.tables.values import FLAGS, doubt_thousands, number, shortest, sort_key

_WHOLE_ID = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.0*)?|-?[0-9](\.[0-9]+)?[eE][+-][0-9]{2}")


def read_ids(columns: Sequence[Column], by_name: bool) -> tuple[np.ndarray, list[Any]]:
    """Each row's episode and the episodes' ids, in order of name or else of first appearance.

    The ids of a key of several columns are tuples.
    """
    columns = list(map(_typed, columns))
    owner = np.zeros(len(columns[0].codes), np.int64)
    for column in columns:
        pairs = owner * len(column.values) + column.codes
        _, rows, owner = np.unique(pairs, return_index=True, return_inverse=True)
    parts = [[column.values[code] for code in column.codes[rows].tolist()] for column in columns]
    ids = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
    order = np.argsort(rows).tolist()
    if by_name:
        order.sort(key=lambda at: (sort_key(_padded(ids[at])), str(ids[at])))
    return np.argsort(order)[owner], [ids[at] for at in order]


def doubt_merging(column: Column, owner: np.ndarray, ids: list[Any]) -> None:
    """In a table without steps, warn of rows that share an id but seem not to be one episode."""
    opens = np.diff(owner, prepend=-1) != 0
    returns = opens & (owner <= np.maximum.accumulate(np.append(-1, owner[:-1])))
    flags = {FLAGS.get(name.casefold()) if isinstance(name, str) else name for name in ids}
    lone = any(opens[owner == episode].all() for episode in range(min(len(ids), 2)))
    if flags == {0, 1} and lone and (returns.any() or not all(type(name) is int for name in ids)):
        column.origin.doubts.append(
            f"{column.place()} seems to mark where episodes end or begin, but is read as the names "
            f"of two episodes, {ids[0]!r} and {ids[1]!r}; number the episodes by its running sum"
        )
        return
    # Rows of episodes that ran side by side are interleaved; joined logs come back in blocks.
    returns &= len(owner) >= 1.5 * opens.sum()
    for row in column.origin.joins:
        returns[row : row + 1] |= ~opens[row : row + 1]
    column.doubt(
        returns,
        f"episode {ids[owner[returns.argmax()]]!r} comes back here, and these rows are joined to "
        "its earlier ones; if it is another episode, give episode= a list of columns that tells "
        "them apart, and if not, pass step=",
    )


def _typed(column: Column) -> Column:
    column.refuse(column.codes < 0, "the episode is blank; every row must name its episode")
    if column.origin.separator:
        # Only whole numbers count as numbers: `1.1` and `1.10` are two episodes.
        whole = [number(text) if _WHOLE_ID.fullmatch(text) else None for text in column.values]
        whole = [value if isinstance(value, int) else None for value in whole]
        if any(text.endswith(".000") for text in column.values):
            doubt_thousands(column, column.values)
        column = column.mapped(shortest(column.values, whole) if None in whole else whole)
    doubt_twins(column, "episodes")
    if "NA" in column.values and all(
        name == "NA" or number(name) is not None for name in column.values
    ):
        said = "NA is read as the name of one episode; delete its rows if theirs is not known"
        column.doubt(column.codes == column.values.index("NA"), said)
    title = folded(column.name)
    named = [isinstance(name, str) and folded(name) == title for name in column.values]
    if len(title) > 1:
        said = "this row is read as data; delete it if it is a second header"
        column.doubt(np.array(named)[column.codes], said)
    return column


def _padded(name: Any) -> Any:
    """A name whose digits sort by value, so that `s2` comes before `s10`."""
    if isinstance(name, tuple):
        return tuple(map(_padded, name))
    return re.sub("[0-9]+", lambda run: run[0].zfill(20), name) if isinstance(name, str) else name
