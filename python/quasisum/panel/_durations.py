"""Durations: the values of `lag` and `expire`, and the length of a period."""

import re
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any, Protocol

import numpy as np

from quasisum.panel._factorize import IntArray

HOUR = 3_600_000_000
DAY = 24 * HOUR
_MAX_TICKS = 2**61

# Each unit as the field of `Span` that counts it, and its multiplier.
_UNITS = {
    "y": ("months", 12),
    "q": ("months", 3),
    "mo": ("months", 1),
    "w": ("days", 7),
    "d": ("days", 1),
    "bd": ("business_days", 1),
    "h": ("size", HOUR),
    "min": ("size", 60_000_000),
    "s": ("size", 1_000_000),
    "ms": ("size", 1_000),
    "us": ("size", 1),
}
_TERM_PATTERN = rf"(\d+) ?({'|'.join(sorted(_UNITS, key=len, reverse=True))}) ?"
_NUMPY_UNITS = {"Y": "y", "M": "mo", "W": "w", "D": "d"}
# The relative fields of `pandas.DateOffset` and `dateutil.relativedelta`.
_FIELD_UNITS = {
    "years": "y",
    "months": "mo",
    "weeks": "w",
    "days": "d",
    "hours": "h",
    "minutes": "min",
    "seconds": "s",
    "milliseconds": "ms",
    "microseconds": "us",
}
_PANDAS_OFFSET_UNITS = {
    **{f"Year{anchor}": "y" for anchor in ("Begin", "End")},
    **{f"Quarter{anchor}": "q" for anchor in ("Begin", "End")},
    **{f"Month{anchor}": "mo" for anchor in ("Begin", "End")},
    "Week": "w",
    "Day": "d",
    "BusinessDay": "bd",
    "Hour": "h",
    "Minute": "min",
    "Second": "s",
    "Milli": "ms",
    "Micro": "us",
}


class CalendarOffset(Protocol):
    """A pandas offset or a `dateutil.relativedelta`."""

    def __radd__(self, other: Any, /) -> Any: ...


type Duration = int | str | timedelta | np.timedelta64 | CalendarOffset


@dataclass(frozen=True)
class Span:
    """A duration: calendar units, followed by `size` ticks of elapsed time.

    A tick is a microsecond if the span is `dated`, and otherwise the unit of the integer times.
    """

    size: int = 0
    dated: bool = True
    months: int = 0
    days: int = 0
    business_days: int = 0

    def __bool__(self) -> bool:
        return bool(self.size) or self.has_calendar_units

    def __str__(self) -> str:
        if not self.dated:
            return str(self.size)
        counts = {"mo": self.months, "d": self.days, "bd": self.business_days}
        remainder = self.size
        for unit in ("h", "min", "s", "ms", "us"):
            counts[unit], remainder = divmod(remainder, _UNITS[unit][1])
        return "".join(f"{count}{unit}" for unit, count in counts.items() if count) or "0d"

    @property
    def has_calendar_units(self) -> bool:
        """Whether the elapsed time depends on the start."""
        return bool(self.months or self.days or self.business_days)

    @property
    def nominal_ticks(self) -> int:
        """The length with days of 24 hours and months of 30 days."""
        return self.size + (30 * self.months + self.days + self.business_days) * DAY

    def is_equivalent(self, other: Span) -> bool:
        """Return whether two spans are equal if a day is taken as 24 hours."""
        left, right = (
            (span.nominal_ticks, span.months, span.business_days) for span in (self, other)
        )
        return left == right

    def add_calendar_units(self, local_ticks: IntArray, sign: int = 1) -> IntArray:
        """Shift wall-clock times by the months, days and business days, but not by `size`."""
        days, time_of_day = np.divmod(local_ticks, DAY)
        dates = days.view("datetime64[D]")
        if self.months:
            dates = _add_months(dates, sign * self.months)
        dates = dates + np.timedelta64(sign * self.days, "D")
        if self.business_days:
            dates = np.busday_offset(dates, sign * self.business_days, roll="backward")
        shifted: IntArray = dates.view(np.int64) * DAY + time_of_day
        return shifted


def parse_duration(parameter: str, value: Duration) -> Span:
    """Validate the value of `lag` or `expire`."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64):
        span = Span(int(value), dated=False)
    elif (terms := _list_terms(value)) is not None:
        counts = dict.fromkeys(("size", "months", "days", "business_days"), 0)
        for count, unit in terms:
            field, multiplier = _UNITS[unit]
            counts[field] += count * multiplier
        span = Span(dated=True, **counts)
    else:
        raise (ValueError if isinstance(value, str) else TypeError)(
            f"{parameter} must be an integer, a timedelta, a calendar offset in whole units, or "
            f"text such as '2d' with the units {', '.join(_UNITS)}; got {value!r}"
        )
    if min(astuple(span)) < 0 or span.nominal_ticks >= _MAX_TICKS:
        raise ValueError(f"{parameter} must be in the range [0, 2**61) ticks, got {value!r}")
    return span


def _list_terms(value: Any) -> list[tuple[int, str]] | None:
    """Return a duration as (count, unit) terms, or None if it is not supported."""
    if isinstance(value, str):
        text = value.strip().lower()
        is_valid = re.fullmatch(f"(?:{_TERM_PATTERN})+", text)
        terms = re.findall(_TERM_PATTERN, text)
        return [(int(count), unit) for count, unit in terms] if is_valid else None
    if isinstance(value, timedelta):
        ticks = value // timedelta(microseconds=1)
        return [(ticks, "us")] if ticks % DAY else [(ticks // DAY, "d")]
    if isinstance(value, np.timedelta64):
        unit, step = np.datetime_data(value.dtype)
        if unit == "generic" or np.isnat(value):
            return None
        if unit in _NUMPY_UNITS:
            return [(int(value.astype(np.int64)) * step, _NUMPY_UNITS[unit])]
        return [(int(value // np.timedelta64(1, "us")), "us")]
    return _list_offset_terms(value)


def _list_offset_terms(offset: Any) -> list[tuple[int, str]] | None:
    class_name = type(offset).__name__
    if class_name in _PANDAS_OFFSET_UNITS and not getattr(offset, "offset", None):
        return [(offset.n, _PANDAS_OFFSET_UNITS[class_name])]
    if class_name == "DateOffset":
        fields = {name: offset.n * count for name, count in (offset.kwds or {"days": 1}).items()}
    elif class_name == "relativedelta":
        fields = {name: count for name, count in vars(offset).items() if name[0] != "_" and count}
    else:
        return None
    if not all(name in _FIELD_UNITS and count == int(count) for name, count in fields.items()):
        return None
    return [(int(count), _FIELD_UNITS[name]) for name, count in fields.items()]


def _add_months(dates: Any, month_count: int) -> Any:
    """Keep the day of the month where it exists. A series of month ends stays on month ends."""
    one_day, one_month = np.timedelta64(1, "D"), np.timedelta64(1, "M")
    months = dates.astype("datetime64[M]")
    shifted = months + month_count * one_month
    month_ends = (shifted + one_month) - one_day
    if (dates == (months + one_month) - one_day).all():
        return month_ends
    return np.minimum(shifted + (dates - months), month_ends)
