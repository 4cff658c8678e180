"""A frame's time columns as integer ticks."""

import re
import sys
from collections.abc import Callable
from datetime import date
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from quasisum._inputs.frames import Frame, Series, decode_series, import_narwhals
from quasisum.panel._durations import DAY, HOUR, Span
from quasisum.panel._factorize import IntArray
from quasisum.panel._keys import check_no_missing_keys, factorize_key
from quasisum.panel._time_zones import TimeZone

MIN_TIME, MAX_TIME = int(np.iinfo(np.int64).min), int(np.iinfo(np.int64).max)
ONE_DAY = Span(days=1)


class TimeKind(StrEnum):
    """Dates are counted in microseconds, from UTC if they have a zone. The values are saved."""

    INTEGER = "integers"
    DATETIME = "dates"
    DATETIME_TZ = "dates with a time zone"


class TimeColumn(NamedTuple):
    """A parsed column. A period, such as a date or a quarter, has the tick of its start."""

    ticks: IntArray
    kind: str
    period: Span = Span()  # Zero for instants.
    zone: TimeZone = TimeZone()


class _TextFormat(NamedTuple):
    pattern: str
    period: Span
    format_start: Callable[[re.Match[str]], str]


_DATE = r"\d{4}-\d\d-\d\d"
_ZONED_PATTERN = rf"({_DATE}[T ][\d:.]+) ?(?:Z|UTC|([-+])(\d\d):?(\d\d)?)"
# A period as its first and last day, which is how pandas writes weeks.
_INTERVAL_PATTERN = rf"({_DATE})/({_DATE})"
# Any other spelling is rejected: 01/02 could be read in an order that leaks the future.
_TEXT_FORMATS = [
    _TextFormat(_DATE, ONE_DAY, lambda match: match[0]),
    _TextFormat(r"\d{4}-\d\d", Span(months=1), lambda match: match[0]),
    _TextFormat(rf"\d{{4}}-\d\d|{_DATE}([T ][\d:.]+)?", Span(), lambda match: match[0]),
    _TextFormat(_ZONED_PATTERN, Span(), lambda match: match[1]),
    _TextFormat(
        r"(\d{4})[- ]?[Qq]([1-4])",
        Span(months=3),
        lambda match: f"{match[1]}-{3 * int(match[2]) - 2:02}",
    ),
    _TextFormat(
        r"[Qq]([1-4])[- ](\d{4})",
        Span(months=3),
        lambda match: f"{match[2]}-{3 * int(match[1]) - 2:02}",
    ),
    _TextFormat(
        r"(\d{4})-?W(\d\d)",
        Span(days=7),
        lambda match: date.fromisocalendar(int(match[1]), int(match[2]), 1).isoformat(),
    ),
    _TextFormat(_INTERVAL_PATTERN, Span(), lambda match: match[1]),
]


def is_time_text(text: str) -> bool:
    """Return whether `text` has one of the formats that a time column may use."""
    return any(re.fullmatch(text_format.pattern, text) for text_format in _TEXT_FORMATS)


def parse_times(series: Series) -> tuple[IntArray, str]:
    """Return a time column's ticks and its `TimeKind`."""
    return parse_time_column(series)[:2]


def parse_time_column(series: Series, *, with_zone: bool = False) -> TimeColumn:
    """Parse a time column. Sampling the zone of datetimes takes a pass, so it is optional."""
    narwhals, native = import_narwhals(), series.to_native()
    if series.dtype == narwhals.Unknown:
        native_dtype = getattr(native, "dtype", None) or native.type
        if "period" in str(native_dtype).lower():
            check_no_missing_keys(series)
            is_pandas = series.implementation.is_pandas_like()
            return _parse_periods((native if is_pandas else native.to_pandas()).array)
    series = decode_series(series)
    check_no_missing_keys(series)
    dtype = series.dtype
    if dtype.is_integer():
        return TimeColumn(np.asarray(series.to_numpy(), dtype=np.int64), TimeKind.INTEGER)
    if dtype == narwhals.Date:
        return TimeColumn(_to_ticks(series), TimeKind.DATETIME, ONE_DAY)
    if dtype == narwhals.Datetime:
        if not (zone_name := getattr(dtype, "time_zone", None)):
            return TimeColumn(_to_ticks(series), TimeKind.DATETIME)
        zone = _sample_zone(series.unique(), zone_name) if with_zone else TimeZone()
        return TimeColumn(_to_ticks(series), TimeKind.DATETIME_TZ, zone=zone)
    factorized = factorize_key(series)
    values = factorized.values
    if values.dtype.kind not in "iuf":
        distinct = _parse_text(series.name, [str(value) for value in values.tolist()])
        return distinct._replace(ticks=distinct.ticks[factorized.codes])
    if len(invalid := values[~np.isfinite(values) | (values != values.round())]):
        raise _build_type_error(series.name, invalid[0].item())
    return TimeColumn(values.astype(np.int64)[factorized.codes], TimeKind.INTEGER)


def parse_time_value(name: str, value: Any, like: Frame, *, with_zone: bool) -> TimeColumn:
    """Parse a scalar, such as the `cutoff` argument, as a column of one row."""
    if type(value).__name__ == "Period":
        return _parse_periods(sys.modules["pandas"].array([value]))
    if isinstance(value, np.datetime64):
        return TimeColumn(np.array([value], "datetime64[us]").view(np.int64), TimeKind.DATETIME)
    series = import_narwhals().new_series(name, [value], backend=like.implementation)
    return parse_time_column(series, with_zone=with_zone)


def check_time_kind(name: str | None, kind: str, expected: str) -> None:
    if kind != expected:
        raise TypeError(f"{name!r} holds {kind}, but the forecasts are for {expected}")


def format_time(tick: int, kind: str) -> str:
    if kind == TimeKind.INTEGER:
        return str(tick)
    text = np.datetime_as_string(np.datetime64(int(tick), "us"), unit="auto")
    return f"{text} UTC" if kind == TimeKind.DATETIME_TZ else str(text)


def _to_ticks(series: Series) -> IntArray:
    return np.asarray(series.dt.timestamp("us").to_numpy(), dtype=np.int64)


def _sample_zone(series: Series, name: str) -> TimeZone:
    ticks = _to_ticks(series)
    return TimeZone.from_samples(name, ticks, _to_ticks(series.dt.replace_time_zone(None)) - ticks)


def _parse_periods(periods: Any) -> TimeColumn:
    """Parse a pandas `PeriodArray`."""
    codes, distinct = periods.factorize()
    starts, ends = (
        np.asarray(part.start_time, "datetime64[us]").view(np.int64)
        for part in (distinct, distinct + 1)
    )
    return TimeColumn(starts[codes], TimeKind.DATETIME, _measure_period(starts, ends))


def _measure_period(starts: IntArray, ends: IntArray) -> Span:
    """Return the longest of the periods [start, end), in months or days where that is exact."""
    bounds = np.stack([starts, ends]).view("datetime64[us]")
    months = bounds.astype("datetime64[M]")
    if (months == bounds).all():
        return Span(months=int((months[1] - months[0]).astype(np.int64).max(initial=0)))
    length = int((ends - starts).max())
    return Span(length) if length % DAY else Span(days=length // DAY)


def _parse_text(name: str, texts: list[str]) -> TimeColumn:
    """Parse distinct values, which must all have one format."""
    failure_index = 0
    for text_format in _TEXT_FORMATS:
        pattern, matches = re.compile(text_format.pattern), []
        for text in texts:
            if not (match := pattern.fullmatch(text)):
                break
            matches.append(match)
        if len(matches) == len(texts):
            return _convert_matches(name, matches, text_format)
        failure_index = max(failure_index, len(matches))
    raise _build_type_error(name, texts[failure_index])


def _convert_matches(
    name: str, matches: list[re.Match[str]], text_format: _TextFormat
) -> TimeColumn:
    try:
        starts = np.array(list(map(text_format.format_start, matches)), "datetime64[us]")
        ticks, period = starts.view(np.int64), text_format.period
        if text_format.pattern == _INTERVAL_PATTERN:
            last_days = np.array([match[2] for match in matches], "datetime64[us]")
            period = _measure_period(ticks, last_days.view(np.int64) + DAY)
    except ValueError as error:
        raise ValueError(f"column {name!r} holds an invalid date: {error}") from None
    if text_format.pattern != _ZONED_PATTERN:
        return TimeColumn(ticks, TimeKind.DATETIME, period)
    minutes = [
        int(f"{match[2]}1") * (60 * int(match[3]) + int(match[4] or 0)) if match[2] else 0
        for match in matches
    ]
    offsets = np.array(minutes) * (HOUR // 60)
    zone_name = "ISO 8601 offsets" if any(match[2] for match in matches) else "UTC"
    zone = TimeZone.from_samples(zone_name, ticks - offsets, offsets)
    return TimeColumn(ticks - offsets, TimeKind.DATETIME_TZ, zone=zone)


def _build_type_error(name: str, value: object) -> TypeError:
    return TypeError(
        f"column {name!r} must hold dates, periods, integers, or text in one format such as "
        f"'2024-01-31', '2024-01-31T06:00+01:00', '2024Q1' or '2024-W05'; got {value!r}"
    )
