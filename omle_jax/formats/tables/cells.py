"""What a column's cells mean: labels, measurements, bins, rewards, flags or episodes' names."""

import dataclasses
import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from omle_jax.formats.tables.columns import TOTALS, Column, folded, number, spaced
from omle_jax.model.bins import bin_labels, intervals
from omle_jax.model.emissions import KINDS, default_distribution
from omle_jax.model.spaces import Covariate, Labels, as_reward_values, nearest_reward, show

MAX_LABELS = 1000
FLAGS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}

_ALWAYS_LABELS, _FEW = 4, 12  # distinct numbers
_MANY_COMBINATIONS = 50
_MARKS = {"na", "n/a", "nan", "null", "<na>", "#n/a", ".", "-", "?"}
_NEARLY_NUMERAL = re.compile(r"\([\d.,]+\)|[\d.,]+-|[+-]?\d+([.,'\s]\d+)+|#[A-Z/0]+[!?]?")
_WITH_UNIT = re.compile(r"[$€£¥<>(]? ?[+-]?\d[\d.,' ]*([a-zA-Z%€)-]{0,3})")
_WHOLE_ID = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.0*)?|-?[0-9](\.[0-9]+)?[eE][+-][0-9]{2}")
_AS_LABELS = 'pass distribution="categorical" to keep the cells as labels'
_NO_NUMBER = '; name it in missing= if it means not observed, or pass decimal="." or decimal=","'


def presumed_distribution(column: Column) -> str:
    """What a column of observations is where the user has not said."""
    known = np.isfinite(column.numbers)
    odd = [column.numerals[at] for at in np.flatnonzero(~known)]
    nearly = sum(bool(_WITH_UNIT.fullmatch(text)) for text in odd)
    if column.levels or known.sum() + nearly <= max(_ALWAYS_LABELS, 2 * (len(odd) - nearly)):
        return "categorical"
    # Numbers that are written in some other way count too, and are refused as they are read.
    if nearly > max(_FEW, len(column.codes) / 10):
        return "gaussian"
    readings = column.numbers[column.codes[column.where(known)]]
    try:
        return default_distribution(column.name, readings)
    except ValueError as error:
        raise ValueError(f"{column.table.name}: {error}") from None


def read_measurements(column: Column, distribution: str) -> np.ndarray:
    """`[rows]` readings or counts; NaN where they were not observed."""
    readings, kind = column.as_numbers(_NO_NUMBER), KINDS[distribution]
    column.refuse(
        ~np.isnan(readings) & ~kind.supports(readings),
        f"{{cell}} is not {kind.support}, as {distribution!r} needs; name it in missing= if it "
        "means not observed",
    )
    return readings


def read_covariate(
    column: Column, as_written: bool, known: Covariate | None
) -> tuple[np.ndarray, Labels | None]:
    """`[rows]` numbers, or indices into the levels that come second; NaN where blank."""
    numerals = column.numerals[:100] if np.isnan(column.numbers).any() else []
    words = sum(not (number(t) is not None or _NEARLY_NUMERAL.fullmatch(t)) for t in numerals)
    flags = bool in map(type, column.values)
    labelled = as_written or column.levels or flags or 2 * words > len(numerals)
    if not (known.levels if known else labelled):
        return column.as_numbers(f"{_NO_NUMBER}; or {_AS_LABELS}"), None
    if known is None:  # The first level is the reference, so it must be one that occurs.
        used = column.levels and [level for level in column.levels if level in column.values]
        column = as_labels(dataclasses.replace(column, levels=used), as_written, False)
    indices, levels = read_labels([column], "covariate", known and known.levels)
    if not (known or as_written) and len(levels) > max(_FEW, len(indices) / 4):
        raise ValueError(
            f"{column.place()} has {len(levels):,} levels in {len(indices):,} rows, too many for a "
            "covariate; give it as a number, or group its levels"
        )
    return np.where(indices < 0, np.nan, indices), levels


def with_value_labels(column: Column) -> Column:
    """A Stata column with its labels in place of its codes, and in their order."""
    labels = column.value_labels
    if labels.keys().isdisjoint(column.values):
        return column
    codes = sorted({*labels, *column.values})
    # A few labels among many numbers are codes for no answer, and not the levels of a scale.
    levels = None if len(codes) > len(labels) + _FEW else [labels.get(c, c) for c in codes]
    named = column.mapped([labels.get(value, value) for value in column.values])
    return dataclasses.replace(named, levels=levels, value_labels={})


def read_labels(
    columns: Sequence[Column], what: str, known: Labels | None
) -> tuple[np.ndarray, Labels]:
    """Each row's index (-1 if blank) and the labels: the `known` ones, or those met, in order.

    Several columns give tuples, with None for a blank part. `what` names the labels in messages.
    """
    if known is None:
        for column in columns:
            _check_few(column, len(column.levels or column.values), what)
        column = _joined(columns)
        _check_filled(column, column.values)
        known = _in_order(column) if len(columns) == 1 else _combinations(column, columns)
    else:
        parts = [known] if len(columns) == 1 else [part(known, at) for at in range(len(columns))]
        column = _joined(list(map(_spelled_as, columns, parts)))
    index = {label: place for place, label in enumerate(known)}
    found = np.array([*(index.get(value, -1) for value in column.values), -1], np.int32)
    said = f"{what} {{cell}} is not among {show(known)}, the labels of like="
    column.refuse(column.where(found[:-1] < 0), said)
    return found[column.codes], known


def part(labels: Labels, place: int) -> list[Any]:
    """One place of those labels that are tuples."""
    return [label[place] for label in labels if isinstance(label, tuple) and place < len(label)]


def as_labels(column: Column, as_written: bool, marks_are_labels: bool) -> Column:
    """A column's cells with one spelling for each label, and as numbers if a text's all are."""
    if column.levels is not None or len(column.values) > 100 * MAX_LABELS:
        return column
    spelled = [number(text) for text in column.numerals]
    if column.table.separator and None not in spelled:
        column.refuse_thousands()
        return column.mapped(spelled)
    if not as_written and any(value is not None for value in spelled):
        odd = [
            folded(value) if n is None and type(value) is str else ""
            for value, n in zip(column.values, spelled, strict=True)
        ]
        column.refuse(
            column.where([bool(_NEARLY_NUMERAL.fullmatch(text.upper())) for text in odd]),
            f"{{cell}} stands among numbers, but is not written like -1234.5{_NO_NUMBER}; or "
            + _AS_LABELS,
        )
        if not marks_are_labels and set(odd) - {""} <= _MARKS:
            column.refuse(
                column.where(list(map(bool, odd))),
                "{cell} stands among numbers; name it in missing= if it means not observed, or "
                "pass missing=[] if it is a label",
            )
    column = _respelled(column, spelled if column.table.separator else [None] * len(spelled))
    if not as_written:
        _refuse_twins(column, "labels")
    return column


def read_rewards(
    column: Column, known: tuple[float, ...] | None
) -> tuple[np.ndarray, tuple[float, ...]]:
    """`[rows]` rewards (NaN if not observed) and their values: the `known` ones, or those met."""
    paid = column.as_numbers(_NO_NUMBER)
    if known is None:
        met = np.unique(paid[~np.isnan(paid)])
        _check_filled(column, met)
        _check_few(column, len(met), "reward")
        return paid, as_reward_values(met)
    undeclared = ~np.isnan(paid) & ~nearest_reward(paid, known)[1]
    first = paid[undeclared.argmax()]
    column.refuse(undeclared, f"reward {first:g} is not among {show(known)}, those of like=")
    return paid, known


def read_flags(column: Column) -> np.ndarray:
    """`[rows]`: 1 for true, 0 for false and -1 for blank."""
    words = [folded(column.value_labels.get(value, value)) for value in column.values]
    flags = np.array([FLAGS.get(*pair) for pair in zip(words, column.numbers, strict=True)])
    column.refuse(column.where(~np.isin(flags, (0, 1))), "{cell} is not true, false, 1 or 0")
    return np.append(flags, -1).astype(np.int8)[column.codes]


def read_ids(
    columns: Sequence[Column], as_written: Sequence[bool], by_name: bool
) -> tuple[np.ndarray, list[Any]]:
    """Each row's episode and the episodes' ids, in order of name or else of first appearance.

    The ids of a key of several columns are tuples.
    """
    key = _joined(list(map(_as_names, columns, as_written)))
    used, rows, owner = np.unique(key.codes, return_index=True, return_inverse=True)
    ids, order = [key.values[code] for code in used.tolist()], np.argsort(rows).tolist()
    if by_name:
        order.sort(key=lambda at: (sort_key(_padded(ids[at])), str(ids[at])))
    return np.argsort(order)[owner], [ids[at] for at in order]


def cut(column: Column, bins: Any, known: Sequence[Any] | None) -> Column:
    """The readings as the labels of their bins: at given edges, or a number of quantiles.

    The bins of `known` labels stand in for quantiles, and must agree with given edges.
    """
    counted = isinstance(bins, numbers.Integral) and not isinstance(bins, bool)
    if counted and not 2 <= bins <= MAX_LABELS:
        raise ValueError(f"bins= for {column.name!r} must be 2 to {MAX_LABELS:,} bins, not {bins}")
    labels = None if counted else bin_labels(_edges(column, bins))
    if known is None:
        return _binned(column, labels or bin_labels(_quantiles(column, bins)))
    own = {label for label, _, _ in intervals(tuple(known))}
    if not own or not own <= set(labels or own):
        raise ValueError(
            f"like= has the labels {show(list(dict.fromkeys(known)))} for {column.name!r}, "
            "which are not those of bins=; leave out bins="
        )
    return column


def sort_key(label: Any) -> tuple[int, Any]:
    """A sort key across types: blank, then numbers, text and tuples."""
    if isinstance(label, tuple):
        return 3, tuple(map(sort_key, label))
    return (0, 0) if label is None else (2 if isinstance(label, str) else 1, label)


def _as_names(column: Column, as_written: bool) -> Column:
    column = with_value_labels(column)
    column.refuse(column.codes < 0, "the episode is blank; every row must name its episode")
    texts = [value for value in column.values if isinstance(value, str)]
    if not texts:
        return column
    # Only whole numbers count as numbers: `1.1` and `1.10` are two episodes.
    whole: list[Any] = [None] * len(column.values)
    if column.table.separator:
        if any(text.endswith(".000") for text in texts):
            column.refuse_thousands()
        whole = [number(text) if _WHOLE_ID.fullmatch(text) else None for text in column.values]
        whole = [value if isinstance(value, int) else None for value in whole]
    if None not in whole:
        return column.mapped(whole)
    column = _respelled(column, whole)
    if not as_written:
        _refuse_twins(column, "episodes")
        totals = [bool(TOTALS.fullmatch(folded(name))) for name in column.values]
        column.refuse(column.where(totals), "{cell} seems to open a row of totals; delete the row")
        odd = [folded(text) for text in texts if number(text) is None]
        if len(odd) == 1 < len(column.values) and odd[0] in (*_MARKS, folded(column.name)):
            said = "{cell} stands among numbered episodes; name the episode, or delete the row"
            column.refuse(column.where([folded(name) == odd[0] for name in column.values]), said)
    return column


def _respelled(column: Column, numbers: list[Any]) -> Column:
    """Texts that spell one number, or differ only in their spaces, as the shortest of them."""
    keys = [
        found if found is not None else (spaced(value) if isinstance(value, str) else value,)
        for value, found in zip(column.values, numbers, strict=True)
    ]
    if len(set(keys)) == len(keys):
        return column
    pairs = sorted(zip(keys, column.values, strict=True), key=lambda p: (len(str(p[1])), str(p[1])))
    shortest = dict(reversed(pairs))
    return column.mapped([shortest[key] for key in keys])


def _refuse_twins(column: Column, what: str) -> None:
    """Refuse a text that differs from another only in its capitals or a last full stop."""
    met: dict[str, str] = {}
    for code, text in enumerate(column.values):
        if not isinstance(text, str) or (len(text) == 1 and text.isalpha()):
            continue
        # Generated names, such as `aX7b`, do tell letter cases apart.
        ordinary = text in (text.lower(), text.upper(), text.title(), text.capitalize())
        twin = met.setdefault(folded(text).rstrip("."), text) if ordinary else text
        if twin != text:
            column.refuse(
                column.codes == code,
                f"{{cell}} and {twin!r} would be two {what}; spell them alike, or if they are two, "
                f'pass distribution={{{column.name!r}: "categorical"}}',
            )


def _padded(name: Any) -> Any:
    """A name whose digits sort by value, so that `s2` comes before `s10`."""
    if isinstance(name, tuple):
        return tuple(map(_padded, name))
    return re.sub("[0-9]+", lambda run: run[0].zfill(20), name) if isinstance(name, str) else name


def _in_order(column: Column) -> tuple[Any, ...]:
    return tuple(column.levels or sorted(column.values, key=sort_key))


def _combinations(joined: Column, columns: Sequence[Column]) -> Labels:
    """The tuples that occur, in the order of their parts."""
    count, cure = len(joined.values), "with channels=True each column has a table of its own"
    if count > MAX_LABELS:
        raise ValueError(
            f"{joined.place()} has {count:,} combinations, and the limit is {MAX_LABELS:,}; "
            f"{cure}. If each column is a wave, with a row per subject, pass them as wide="
        )
    if count > _MANY_COMBINATIONS:
        said = f"the columns are read as one, with {count} symbols"
        joined.table.doubts.append(f"{joined.place()}: {said}; {cure}")
    ranks = [{label: at for at, label in enumerate((None, *_in_order(c)))} for c in columns]
    return tuple(sorted(joined.values, key=lambda label: [*map(dict.__getitem__, ranks, label)]))


def _spelled_as(column: Column, known: Sequence[Any]) -> Column:
    """Each value as the known label that it spells, or whose bin holds it, if there is one."""
    bins = {label for label, _, _ in intervals(tuple(known))}
    if bins and bins == set(known) - {None} and bins.isdisjoint(column.values):
        return _binned(column, list(bins))
    spellings: dict[Any, Any] = {number(label): label for label in known}
    spellings |= {spaced(str(label)): label for label in known} | {label: label for label in known}
    spellings.pop(None, None)

    def spelled(value: Any, numeral: str) -> Any:
        keys = (value, spaced(value), number(numeral)) if isinstance(value, str) else (value,)
        return next((spellings[key] for key in keys if key in spellings), value)

    return column.mapped(list(map(spelled, column.values, column.numerals)))


def _joined(columns: Sequence[Column]) -> Column:
    """Several columns as one of tuples. It is blank where they all are."""
    if len(columns) == 1:
        return columns[0]
    codes = np.zeros(len(columns[0].codes), np.int64)
    for column in columns:
        pairs = codes * (len(column.values) + 1) + column.codes + 1
        _, rows, codes = np.unique(pairs, return_index=True, return_inverse=True)
    parts = [[c.values[code] if code >= 0 else None for code in c.codes[rows]] for c in columns]
    name, cell = tuple(column.name for column in columns), columns[0].cell
    joined = Column(name, codes, [], columns[0].table, lambda row: (cell(row)[0], name))
    blank = (None,) * len(columns)
    return joined.mapped([None if label == blank else label for label in zip(*parts, strict=True)])


def _check_filled(column: Column, values: Any) -> None:
    if not len(values):
        raise ValueError(f"{column.place()} is blank in every row")


def _check_few(column: Column, count: int, what: str) -> None:
    """Refuse a column that is a continuous reading rather than a choice among symbols."""
    fractions = 0 if what == "observation" else (column.numbers % 1 > 0).sum()
    if count > MAX_LABELS or fractions > max(100, len(column.codes) // 2):
        cure = "pass distribution= or bins=" if what == "observation" else "put them in bins first"
        raise ValueError(
            f"{column.place()} has {count:,} distinct values in {len(column.codes):,} rows, like a "
            f"continuous reading; {cure} (at most {MAX_LABELS:,} labels)"
        )


def _binned(column: Column, labels: Sequence[str]) -> Column:
    names, lows, highs = zip(*sorted(intervals(tuple(labels)), key=lambda one: one[2]), strict=True)
    readings = column.as_numbers(_NO_NUMBER)
    seen, found = ~np.isnan(readings), np.searchsorted(highs, readings)
    outside = seen & (readings <= np.append(lows, np.inf)[found])
    column.refuse(outside, f"{{cell}} is in none of the bins of like=, {show(names)}")
    used, codes = np.unique(np.append(-1, np.where(seen, found, -1)), return_inverse=True)
    values = [names[index] for index in used[1:]]
    return Column(column.name, codes[1:] - 1, values, column.table, column.cell, list(names))


def _edges(column: Column, given: Any) -> list[float]:
    edges = np.asarray(given if np.iterable(given) and all(map(np.isscalar, given)) else [])
    if edges.ndim == 1 and edges.dtype.kind in "fiu" and (edges[1:] > edges[:-1]).all():
        # A float32 gives the decimal that it was made from. The outer bins are open already.
        edges = edges[~np.isinf(edges)].astype(str).astype(float)
        if 0 < len(edges) < MAX_LABELS and np.isfinite(edges).all():
            return edges.tolist()
    raise ValueError(
        f"bins= for {column.name!r} must be a number of quantiles, or a list of rising edges such "
        f"as [60, 100], not {given!r}"
    )


def _quantiles(column: Column, count: int) -> list[float]:
    """Edges that are readings themselves, so that they are short to write."""
    readings = column.as_numbers(_NO_NUMBER)
    _check_filled(column, ordered := np.sort(readings[~np.isnan(readings)]))
    edges = np.unique(ordered[np.arange(1, count) * (len(ordered) - 1) // count])
    below = ordered[ordered < ordered[-1]]
    # An edge at the largest reading would leave the last bin empty.
    edges = np.unique(np.minimum(edges, below[-1])) if len(below) else edges[:0]
    if len(edges) + 1 < count:
        said = f"many readings are equal, so its {count} quantiles make {len(edges) + 1} bins"
        column.table.doubts.append(f"{column.place()}: {said}")
    return edges.tolist()
