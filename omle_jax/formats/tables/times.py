"""Dates and times in a column of steps, as counts of the calendar's own units."""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from omle_jax.formats.tables.columns import Column

_CLOCK_TIME = re.compile(r"[0-9]{1,3}:[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?")
_DURATION = re.compile(rf"[0-9]+ days?( {_CLOCK_TIME.pattern})?")
_QUARTER = re.compile(r"[0-9]{4}-?[qQ][1-4]")
_OFFSET = re.compile(r"(?<=:[0-9]{2})(\.[0-9]+)? ?(Z|UTC|[+-][0-9]{2}(:?[0-9]{2})?)$")


class Scale(NamedTuple):
    """A column of steps on a line.

    Attributes:
        ticks: `[rows]`, each row's place.
        span: The words for a distance in ticks.
        labels: The steps, in the log's own terms, that lie some ticks after some rows.
    """

    ticks: np.ndarray
    span: Callable[[Any], str]
    labels: Callable[[np.ndarray, np.ndarray], Any]


def time_scale(column: Column, owner: np.ndarray) -> Scale:
    """The scale of a column of dates, times of day, durations or periods."""
    typed, texts = column.typed, list(map(str, column.values))
    if typed is not None and isinstance(typed.dtype, pd.PeriodDtype):
        return _periods(column, typed, lambda periods: periods)
    if all(map(_QUARTER.fullmatch, texts)):
        quarters = pd.PeriodIndex([text.upper() for text in texts], freq="Q")
        return _periods(column, quarters, lambda periods: periods.astype(str))
    if typed is not None and typed.dtype.kind == "m":
        return _durations(column, pd.TimedeltaIndex(typed), lambda lengths: lengths)
    if all(map(_CLOCK_TIME.fullmatch, texts)):
        lengths = pd.to_timedelta([text + ":00" * (text.count(":") == 1) for text in texts])
        form = "%H:%M:%S"[: 2 + 3 * texts[0].count(":")]
        return _durations(column, lengths, lambda at: (pd.Timestamp(0) + at).strftime(form))
    if all(map(_DURATION.fullmatch, texts)):
        return _durations(column, pd.to_timedelta(texts), lambda lengths: lengths.map(str))
    if typed is not None and typed.dtype.kind == "M":
        moments = pd.DatetimeIndex(typed)
        return date_scale(column, owner, moments, moments.tz_localize(None), lambda at: at)
    moments, form = _parsed(column, texts)
    clocks = [_OFFSET.sub(r"\1", text) for text in texts]
    local, form = (moments, form) if clocks == texts else _parsed(column, clocks)
    return date_scale(
        column,
        owner,
        moments.tz_localize(None),
        local.tz_localize(None),
        lambda at: at.strftime(form),
    )


def date_scale(
    column: Column,
    owner: np.ndarray,
    moments: pd.DatetimeIndex,
    local: pd.DatetimeIndex,
    spelled: Callable[[pd.DatetimeIndex], Any],
) -> Scale:
    """Months or days where each episode keeps its day or hour by the `local` clock; else time."""
    zone, moments, local = moments.tz, moments[column.codes], local[column.codes]
    clock = local - local.normalize()

    def largest(values: Any) -> np.ndarray:
        return pd.Series(np.asarray(values)).groupby(owner).transform("max").to_numpy()

    def shown(dates: np.ndarray, rows: np.ndarray) -> Any:
        at = pd.DatetimeIndex(dates) + clock[rows]
        return spelled(at.tz_localize(zone, np.zeros(len(at), bool), "shift_forward"))

    if (largest(clock) != clock).any():
        since = _durations(column, moments - moments.min(), lambda at: at, by_row=True)
        return since._replace(
            labels=lambda rows, ahead: spelled(moments.min() + since.labels(rows, ahead))
        )
    # The last day of a short month stands in for any later day.
    day = np.where(largest(~local.is_month_end), largest(local.day), 31)
    if (local.day != np.minimum(day, local.days_in_month)).any():
        days = local.to_numpy().astype("datetime64[D]")
        return Scale(
            days.astype(np.int64),
            lambda count: f"{count} day{'s' * int(count != 1)}",
            lambda rows, ahead: shown(days[rows] + ahead, rows),
        )
    months = local.to_numpy().astype("datetime64[M]")

    def later(rows: np.ndarray, ahead: np.ndarray) -> Any:
        first, beyond = ((months[rows] + ahead + n).astype("datetime64[D]") for n in (0, 1))
        return shown(np.minimum(first + day[rows], beyond) - 1, rows)

    return Scale(months.astype(np.int64), lambda n: f"{n} month{'s' * int(n != 1)}", later)


def _periods(column: Column, periods: pd.PeriodIndex, spelled: Callable[[Any], Any]) -> Scale:
    ticks = periods.asi8[column.codes]

    def labels(rows: np.ndarray, ahead: np.ndarray) -> Any:
        return spelled(pd.PeriodIndex.from_ordinals(ticks[rows] + ahead, freq=periods.freq))

    return Scale(ticks, str, labels)


def _durations(
    column: Column, lengths: pd.TimedeltaIndex, spelled: Callable[[Any], Any], by_row: bool = False
) -> Scale:
    ticks, unit = (lengths.asi8 if by_row else lengths.asi8[column.codes]), lengths.unit
    return Scale(
        ticks,
        lambda count: str(pd.Timedelta(int(count), unit)).removeprefix("0 days "),
        lambda rows, ahead: spelled(pd.to_timedelta(ticks[rows] + ahead, unit)),
    )


def _parsed(column: Column, texts: list[str]) -> tuple[pd.DatetimeIndex, str]:
    """Texts as moments in UTC, and the format that they are in, if it is beyond doubt."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when a date contradicts `dayfirst`.
        guesses = [guess_datetime_format(texts[0], dayfirst=first) for first in (False, True)]
    # "May" may be a month's full name or its short one.
    guesses += [form.replace("%B", "%b") for form in guesses if form]
    forms = [form for form in dict.fromkeys(guesses) if form and "%Y" in form]
    if re.match("[0-9]{4}[-/][0-9]", texts[0]):
        forms = ["ISO8601"]
    readings = {
        form: pd.to_datetime(texts, format=form, utc=True, errors="coerce") for form in forms
    }
    whole = {form: dates for form, dates in readings.items() if not dates.hasnans}
    if not whole:
        fewest = min((dates.isna() for dates in readings.values()), key=np.sum, default=[True])
        code = int(np.argmax(fewest))
        raise ValueError(
            f"{column.place_of(code)}: {column.values[code]!r} is not a number, a date written "
            "like 2024-01-31, or a time like 13:30; or leave out step= to keep the table's order"
        )
    (form, dates), *others = whole.items()
    for _, other in others:
        if (dates == other).all():
            continue
        code = int((dates != other).argmax())
        raise ValueError(
            f"{column.place_of(code)}: the date {column.values[code]!r} is ambiguous, since the "
            "day or the month may come first; write dates like 2024-01-31"
        )
    return dates, form.replace("ISO8601", guesses[0] or "%Y-%m-%d %H:%M:%S")
