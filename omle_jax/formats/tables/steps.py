"""Puts a table's rows in order of episode and step, and finds the steps that were missed."""

import re
import warnings
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from omle_jax.data.columns import positions_within
from omle_jax.data.frames import RowIndex, packed, type_name
from omle_jax.formats.tables.cells import FLAGS
from omle_jax.formats.tables.columns import Column, folded

GAPS = ("error", "unobserved", "within")

# Filling in may add this many steps, or this many for each row if that is more.
_MAX_FILLED, _MAX_FILLED_PER_ROW = 1_000_000, 20
_ROUNDING = 0.02  # of a step, by which a fraction that was written with few digits may be off
_YEAR = "(?:19|20)[0-9]{2}"
# Numbers that are dates if all of them are valid ones.
_PACKED = {f"{_YEAR}[0-9]{{{n}}}": "%Y%m%d%H%M%S"[: 2 + n] for n in (2, 4, 6, 8, 10)}
_PACKED[rf"[0-9]{{1,2}}\.{_YEAR}"] = "%m.%Y"
# Spellings of months, quarters (%q) and weeks that pandas does not guess.
_PERIODS = (
    *("%b %Y", "%B %Y", "%b-%Y", "%b. %Y", "%b%Y", "%Y %b", "%Y-%b", "%m/%Y", "%m-%Y", "%Ym%m"),
    *("%YQ%q", "%Y-Q%q", "%Y Q%q", "Q%q %Y", "Q%q-%Y", "%G-W%V", "%GW%V"),
)
_CLOCK = r"[0-9]{1,3}:[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?"
_OFFSET = re.compile(r"(?<=:[0-9]{2})(\.[0-9]+)? ?(Z|UTC|[+-][0-9]{2}(:?[0-9]{2})?)$")
_EPOCH = pd.Timestamp(0).as_unit("s")


class Timeline(NamedTuple):
    """The steps of all episodes, one episode after another.

    Attributes:
        rows: Each step's row of the table; -1 if it was missed.
        counts: `[N]`, the number of steps in each episode.
        names: What the table calls each step.
    """

    rows: np.ndarray
    counts: np.ndarray
    names: RowIndex


class _Scale(NamedTuple):
    """A column of steps on a line.

    Attributes:
        ticks: `[rows]`, each row's place.
        span: The words for a distance in ticks.
        labels: The steps, in the log's own terms, that lie some ticks after some rows.
        carries: For pairs of rows in a row, whether a gap between them may be only a carry, as
            from December to January.
    """

    ticks: np.ndarray
    span: Callable[[Any], str]
    labels: Callable[[np.ndarray, np.ndarray], Any]
    carries: Callable[[np.ndarray, np.ndarray], Any] = lambda before, after: False


def in_table_order(owner: np.ndarray) -> Timeline:
    """Each episode's rows as they come, numbered from 0."""
    counts = np.bincount(owner)
    index = RowIndex((), positions_within(counts), np.arange(counts.max()), "int64")
    return Timeline(np.argsort(owner, kind="stable"), counts, index)


def check_blocks(column: Column, owner: np.ndarray, ids: list[Any]) -> None:
    """In a table without steps, refuse rows that share an id but seem not to be one episode."""
    opens = np.diff(owner, prepend=-1) != 0
    returns = opens & (owner <= np.maximum.accumulate(np.append(-1, owner[:-1])))
    if len(ids) == 2 and {FLAGS.get(folded(name), name) for name in ids} == {0, 1}:
        rare = owner == np.bincount(owner).argmin()
        numbered = all(type(name) is int for name in ids) and not returns.any()
        if opens[rare].all() and rare.mean() < 0.4 and not numbered:
            raise ValueError(
                f"{column.place()} seems to mark where episodes end or begin; number the episodes "
                f"by its running sum, or if {ids[0]!r} and {ids[1]!r} name two, pass step="
            )
    # Rows of episodes that ran side by side are interleaved; joined logs come back in blocks.
    lengths = np.diff(np.flatnonzero(opens), append=len(owner))
    restarts = returns & (owner[returns.argmax()] == 0) & ((lengths == 1).mean() < 0.1)
    for row in column.table.joins:
        restarts[row : row + 1] |= (returns | ~opens)[row : row + 1]
    said = (
        "episode {cell} comes back here; if it is another episode, give episode= a list of columns "
        "that tells them apart, and if not, pass step="
    )
    column.refuse(restarts, said)
    column.doubt(returns & (lengths.mean() >= 1.5), said)


def in_step_order(
    column: Column, form: str | None, owner: np.ndarray, ids: list[Any], gaps: str, acts: bool
) -> Timeline:
    """Each episode's rows by their steps, which must be evenly spaced but for `gaps`."""
    if not isinstance(form, str | None):
        raise ValueError(f'step_format= must be a text such as "%b-%y", not {form!r}')
    column.refuse(column.codes < 0, "the step is missing")
    scale, own = _scale(column, form, owner)
    order = np.lexsort((scale.ticks, owner))
    ticks, opens = scale.ticks[order], np.diff(owner[order], prepend=-1) != 0
    distance = np.where(opens, 0, np.diff(ticks, prepend=ticks[0]))

    def refuse(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            row, before = order[wrong.argmax()], order[wrong.argmax() - 1]
            now, then = (column.values[column.codes[at]] for at in (row, before))
            said = message.format(now=now, then=then, other=column.table.row_name(before))
            raise ValueError(f"{column.place(row)}: episode {ids[owner[row]]!r} {said}")

    refuse(
        ~opens & (distance == 0),
        "repeats step {now}, which is also in {other}; if they are two episodes, give episode= a "
        "list of columns that tells them apart",
    )
    unit = _spacing(distance[~opens], ticks)
    jumps, uneven = _multiples(distance, unit)
    apart = f"steps are taken to be {scale.span(unit)} apart"
    renumber = "renumber the steps, or leave out step= to keep the table's order"
    if (suspect := (jumps > 1) | uneven).any():
        refuse(
            suspect & scale.carries(np.roll(order, 1), order),
            "goes from step {then} to step {now}, which may be one step of a calendar or a clock; "
            'give whole dates, or their spelling as in step_format="%Y.%m", or pass '
            'step_format="number" for plain numbers',
        )
    if gaps == "error" and (jumps > 1).any() and (np.unique(ticks) % 1 != 0).mean() < 0.5:
        column.refuse(scale.ticks % 1 != 0, "the step is not a whole number, nor evenly spaced")
    refuse(uneven, f"goes from step {{then}} to step {{now}}, but {apart}; {renumber}")
    gap = f"has a gap from step {{then}} to step {{now}} ({apart})"
    if (closest := jumps[~opens].min(initial=2**62)) > 3:
        refuse(
            ~opens,
            f"{gap}, and no two rows are so close; round the steps to their waves, give "
            f"step_format= if they are dates, or {renumber}",
        )
    if acts:
        refuse(
            jumps > 1,
            f"{gap}, and the actions of the missed steps are not known; add their rows (an "
            "observation may be blank), or split the episode there",
        )
    if gaps == "error":
        refuse(jumps > 1, f'{gap}; pass gaps="unobserved" to fill it in, or {renumber}')
    if 1 < closest <= 3:
        column.table.doubts.append(f"{column.place()}: {apart}, though no two rows are so close")

    late, off_grid = _multiples(np.where(opens, ticks - ticks.min(), 0), unit)
    if gaps == "unobserved" and off_grid.any():
        said = f"{apart}, and the episodes share no waves, so each starts at its own first row"
        column.table.doubts.append(f'{column.place()}: {said}; gaps="within" asks for that')
    late *= gaps == "unobserved" and not off_grid.any()
    own_start = 'pass gaps="within" to start each episode at its own first row'
    if late.any():
        refuse(
            (late > 0) & scale.carries(np.full_like(order, order[ticks.argmin()]), order),
            "enters late, at step {now}, which may be a date; give its spelling as in "
            f'step_format="%Y.%m", pass step_format="number" for plain numbers, or {own_start}',
        )
    if acts:
        said = "enters late, at step {now}, and the actions of the steps before are not known"
        refuse(late > 0, f"{said}; {own_start}")
    # Each row takes one place, after those of the steps that were missed just before it.
    places = np.where(opens, late + 1, jumps)
    added = places.sum(dtype=float) - len(order)
    if added > max(_MAX_FILLED, _MAX_FILLED_PER_ROW * len(order)):
        raise ValueError(
            f"{column.place()}: {apart}, so filling in would add {added:,.0f} steps to "
            f"{len(order):,} rows; round the steps to their waves"
            + f", or {own_start}"
            * int(late.any())
        )
    rows, ahead = np.repeat(order, places), positions_within(places) + 1 - np.repeat(places, places)
    counts = np.add.reduceat(places, np.flatnonzero(opens))
    index = _index(column, own, scale, rows, ahead * unit)
    return Timeline(np.where(ahead < 0, -1, rows), counts, index)


def _index(
    column: Column, own: pd.Index, scale: _Scale, rows: np.ndarray, ahead: np.ndarray
) -> RowIndex:
    """The table's `own` steps, and for each missed one the step that lies `ahead` of its row."""
    codes, missed, dtype = column.codes[rows], ahead < 0, type_name(own)
    own = own.map(str) if own.dtype == object else own
    if missed.any():
        new, filled = pd.factorize(pd.Index(scale.labels(rows[missed], ahead[missed])))
        codes[missed] = len(own) + new
        own = own.append(filled.astype(own.dtype if own.dtype != object else str))
    if not column.value_labels.keys().isdisjoint(column.values):
        own, dtype = own.map(lambda code: column.value_labels.get(code, f"{code:g}")), ""
    merged, labels = pd.factorize(own)
    values = packed(labels)
    return RowIndex((), merged[codes], values, dtype or str(values.dtype))


def _spacing(distances: np.ndarray, ticks: np.ndarray) -> Any:
    """The distance of one step, from those within episodes, or else from those between them."""
    distances = distances if len(distances) else np.diff(np.unique(ticks))
    if not len(distances):
        return 1
    if distances.dtype.kind == "i":
        return np.gcd.reduce(distances)
    return distances[distances < (1 + 2 * _ROUNDING) * distances.min()].mean()


def _multiples(distances: np.ndarray, unit: Any) -> tuple[np.ndarray, np.ndarray]:
    """How many steps each distance is, and whether that is no whole number."""
    if distances.dtype.kind == "i":
        return distances // unit, distances % unit != 0
    steps = np.minimum(distances / unit, 2.0**53)
    return steps.round().astype(np.int64), np.abs(steps - steps.round()) > _ROUNDING


def _scale(column: Column, form: str | None, owner: np.ndarray) -> tuple[_Scale, pd.Index]:
    """The steps on a line, and the column's distinct values as pandas would hold them."""
    own = pd.Index(column.values) if column.typed is None else column.typed
    ordered = getattr(own.dtype, "ordered", False)
    own = own.astype(own.categories.dtype) if isinstance(own, pd.CategoricalIndex) else own
    own = own.infer_objects()
    if isinstance(own, pd.PeriodIndex):
        starts = own.to_timestamp()
        return _dates(column, owner, starts, starts, lambda at: at.to_period(own.freq)), own
    if own.dtype.kind == "M":
        moments = pd.DatetimeIndex(own)
        return _dates(column, owner, moments, moments.tz_localize(None), lambda at: at), own
    if own.dtype.kind == "m":
        moments = _EPOCH + pd.TimedeltaIndex(own)
        return _dates(column, owner, moments, moments, lambda at: at - _EPOCH), own
    numeric = np.isfinite(column.numbers)
    if ordered and column.levels and not numeric.all() and form is None:
        levels = np.array(column.levels, object)
        ticks = pd.Index(levels).get_indexer(column.values)[column.codes].astype(np.int64)
        return _Scale(ticks, "{} level".format, lambda rows, by: levels[ticks[rows] + by]), own
    if form not in (None, "number") or (form is None and not numeric.any()):
        whole = all(str(value).isdigit() and str(value)[0] != "0" for value in column.values)
        own = own.astype(np.int64) if whole and column.table.separator else own
        return _spelled_times(column, form, owner), own

    ticks = column.as_numbers()
    column.refuse(np.isnan(ticks), "the step is missing")
    if (ticks % 1 == 0).all() and np.abs(ticks).max() < 2**62:
        exact = np.abs(ticks).max() < 2**53  # Floats would lose nanoseconds.
        values = column.numbers if exact else [int(Decimal(text)) for text in column.numerals]
        ticks = np.array(values, np.int64)[column.codes]
    if column.table.separator or own.dtype.kind in "iuf":
        numbers = np.zeros(len(own), ticks.dtype)
        numbers[column.codes] = ticks
        own = own if own.dtype == np.float32 else pd.Index(numbers)
    scale = _Scale(ticks, "{:g}".format, lambda rows, by: (ticks[rows] + by).round(9))
    if form == "number":
        return scale, own
    texts = column.numerals if ticks.dtype.kind == "f" else own.astype(str).tolist()
    packed_form = next(
        (f for p, f in _PACKED.items() if all(map(re.compile(p).fullmatch, texts))), ""
    )
    dates = _parsed(texts, packed_form) if packed_form else None
    if dates is None or (dates.strftime(packed_form).astype(float) != column.numbers).any():
        return scale._replace(carries=_carries(column, texts)), own
    # What never passes April may be quarters or terms.
    year = dates.year.to_numpy()[column.codes] * (
        "%d" not in packed_form and dates.month.max() <= 4
    )
    scale = _dates(column, owner, dates, dates, _speller(packed_form))
    return scale._replace(carries=lambda before, after: year[before] != year[after]), own


def _carries(column: Column, texts: list[str]) -> Callable[[np.ndarray, np.ndarray], Any]:
    """Where numbers that may have two parts, such as 2024.12, 202452 or 959, may roll over."""
    if re.match(_YEAR + r"\.?[0-9]", texts[0]):
        parts = pd.Series(texts).str.extract(rf"^({_YEAR})\.?([0-9]{{1,3}})$")
        if parts.notna().all(axis=None) and parts[1].nunique() > 1 and parts[1].astype(int).all():
            year, period = (parts[at].astype(int).to_numpy()[column.codes] for at in (0, 1))
            digits = parts[1].str.len().to_numpy(int)[column.codes]
            column.refuse(
                (period % 10 == 0) & (digits > digits.min()),
                "{cell} seems to be a year and a period; give the steps' spelling, as in "
                'step_format="%Y.%m"',
            )
            # Unless 2024.5 is the middle of the year.
            places = column.numbers % 1 * 12
            if (abs(places - places.round()) > 0.02).any() or not places.any():
                return lambda a, b: (year[a] != year[b]) | (digits[a] != digits[b])

    def carries(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        ticks = column.numbers[column.codes]
        clock = (ticks % 1 == 0).all()
        ticks = ticks if clock else (100 * ticks).round(6)
        major, minor = np.divmod(ticks, 100)
        distance = ticks[after] - ticks[before]
        within = distance[(major[after] == major[before]) & (distance > 0)]
        if minor.max() >= 60 or not len(within):
            return np.zeros(len(after), bool)
        # A count starts again from 1, and a clock skips 40 to the next hour.
        near = [(left > 0) & (left <= 3 * within.min()) for left in (minor[after], distance - 40)]
        rolls = (
            (major[before] > 0) & (minor[after] < minor[before]) & (major[after] > major[before])
        )
        return rolls & (near[0] | (near[1] & clock))

    return carries


def _spelled_times(column: Column, form: str | None, owner: np.ndarray) -> _Scale:
    """The scale of a column of dates, times of day or durations that are text."""
    texts = list(map(str, column.values))
    if form is None and all(re.fullmatch(f"[0-9]+ days?(?: {_CLOCK})?", text) for text in texts):
        moments = _EPOCH + pd.to_timedelta(texts)
        return _dates(column, owner, moments, moments, lambda at: (at - _EPOCH).map(str))
    if form is None and all(re.fullmatch(_CLOCK, text) for text in texts):
        form = "%H:%M:%S"[: 2 + 3 * texts[0].count(":")]
        moments = local = _EPOCH + pd.to_timedelta([t + ":00" * (t.count(":") == 1) for t in texts])
    elif form is None:
        moments, form = _guessed(column, texts)
        clocks = [_OFFSET.sub(r"\1", text) for text in texts]
        local, form = (moments, form) if clocks == texts else _guessed(column, clocks)
    else:
        moments = local = _parsed(_with_last_zeros(column, texts), form)
        column.refuse(column.where(moments.isna()), f"{{cell}} is not a step_format={form!r}")
    scale = _dates(column, owner, moments, local, _speller(form))
    if re.search("%[YyGcx]", form):
        return scale
    # Without its year or its date, what comes after New Year or midnight is put first.
    half = pd.Timedelta(hours=12 * (365 if re.search("%[mbBjVWUq]", form) else 1))
    at = moments[column.codes]
    return scale._replace(carries=lambda before, after: at[after] - at[before] > half)


def _with_last_zeros(column: Column, texts: list[str]) -> list[str]:
    """A year and a period that passed through a float, which makes 2024.1 of 2024.10."""
    if not all(re.fullmatch(r"[0-9]{4}\.[0-9]{1,2}", text) for text in texts):
        return texts
    if any(text[5] == "0" for text in texts):
        return [text.ljust(7, "0") for text in texts]
    if float in map(type, column.values) and max(map(len, texts)) == 7:
        said = "as a number, {cell} may be period 1 or 10; give the steps as text"
        column.refuse(column.where([text.endswith(".1") for text in texts]), said)
    return texts


def _parsed(texts: list[str], form: str) -> pd.DatetimeIndex:
    """Texts as moments in UTC, and NaT where they are not in the format."""
    if re.search("%[VWU]", form) and not re.search("%[uwaA]", form):  # A week needs a day.
        texts, form = [f"{text} 1" for text in texts], f"{_iso_year(form)} %u"
    try:
        dates = pd.to_datetime(texts, format=form.replace("%q", "%m"), utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise ValueError(f"step_format={form!r} is not a format of strftime: {error}") from None
    if "%q" in form:
        quarters = pd.DataFrame({"year": dates.year, "month": 3 * dates.month - 2, "day": 1})
        return pd.DatetimeIndex(pd.to_datetime(quarters, errors="coerce"))
    return dates.tz_localize(None)


def _iso_year(form: str) -> str:
    return form.replace("%Y", "%G") if "%V" in form else form


def _speller(form: str) -> Callable[[pd.DatetimeIndex], Any]:
    return lambda at: (at.to_period("Q") if "%q" in form else at).strftime(_iso_year(form))


def _guessed(column: Column, texts: list[str]) -> tuple[pd.DatetimeIndex, str]:
    """Texts as moments in UTC, and the format that they are in, if it is beyond doubt."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when a date contradicts `dayfirst`.
        guesses = [guess_datetime_format(texts[0], dayfirst=first) for first in (False, True)]
    # "May" may be a month's full name or its short one.
    guesses += [form.replace("%B", "%b") for form in guesses if form]
    forms = [form for form in dict.fromkeys(guesses) if form and "%Y" in form]
    if re.match("[0-9]{4}[-/][0-9]", texts[0]):
        forms = ["ISO8601"]
    elif re.search(_YEAR, texts[0]):
        forms += [form for form in _PERIODS if not _parsed(texts[:1], form).hasnans]
    readings = {form: _parsed(texts, form) for form in forms}
    whole = {form: dates for form, dates in readings.items() if not dates.hasnans}
    if not whole:
        unread = min((d.isna() for d in readings.values()), key=np.sum, default=[1] * len(texts))
        column.refuse(
            column.where(unread),
            "{cell} is not a number, a date like 2024-01-31 or a time like 13:30; give its spelling"
            ', as in step_format="%b-%y", or leave out step= to keep the table\'s order',
        )
    (form, dates), *others = whole.items()
    for _, other in others:
        column.refuse(
            column.where(dates != other),
            "the date {cell} is ambiguous, since the day or the month may come first; say which, "
            'as in step_format="%d/%m/%Y"',
        )
    return dates, form.replace("ISO8601", guesses[0] or "%Y-%m-%d %H:%M:%S")


def _dates(
    column: Column,
    owner: np.ndarray,
    moments: pd.DatetimeIndex,
    local: pd.DatetimeIndex,
    spelled: Callable[[pd.DatetimeIndex], Any],
) -> _Scale:
    """Months or days where each episode keeps its day or hour by the `local` clock; else time."""
    zone, moments, local = moments.tz, moments[column.codes], local[column.codes]
    clock = local - local.normalize()

    def largest(values: Any) -> np.ndarray:
        return pd.Series(np.asarray(values)).groupby(owner).transform("max").to_numpy()

    if (largest(clock) != clock).any():
        unit = moments.unit
        return _Scale(
            moments.asi8,
            lambda count: str(pd.Timedelta(int(count), unit)).removeprefix("0 days "),
            lambda rows, ahead: spelled(moments[rows] + pd.to_timedelta(ahead, unit)),
        )
    # The last day of a short month stands in for any later day.
    day = np.where(largest(~local.is_month_end), largest(local.day), 31)
    monthly = (local.day == np.minimum(day, local.days_in_month)).all()
    word, period = ("month", "M") if monthly else ("day", "D")
    ticks = local.to_period(period).asi8

    def labels(rows: np.ndarray, ahead: np.ndarray) -> Any:
        at = pd.PeriodIndex.from_ordinals(ticks[rows] + ahead, freq=period).to_timestamp()
        if monthly:
            at += pd.to_timedelta(np.minimum(day[rows], at.days_in_month) - 1, "D")
        return spelled(
            (at + clock[rows]).tz_localize(zone, np.zeros(len(at), bool), "shift_forward")
        )

    return _Scale(ticks, lambda count: f"{count} {word}{'s' * int(count != 1)}", labels)
