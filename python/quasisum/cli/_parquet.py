"""Parquet files to tables."""

import json
import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from quasisum.cli._header import drop_blank_rows
from quasisum.cli._table import Table

_MONTH_ANCHORS = (
    "JAN",
    "FEB",
    "MAR",
    "APR",
    "MAY",
    "JUN",
    "JUL",
    "AUG",
    "SEP",
    "OCT",
    "NOV",
    "DEC",
)
_WEEK_ANCHORS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS_PER_PERIOD = {"Y": 12, "A": 12, "Q": 3, "M": 1}
_LABEL_FORMATS = {"M": "%Y-%m", "Q-DEC": "%YQ%q"}
_NUMPY_UNITS = {
    "D": "D",
    "h": "h",
    "H": "h",
    "min": "m",
    "T": "m",
    "s": "s",
    "ms": "ms",
    "us": "us",
}


def parse_parquet(data: bytes) -> Table:
    source = pl.read_parquet(data)
    frame = pl.DataFrame({column.name: _unwrap_extension(column) for column in source})
    return drop_blank_rows(Table(frame, np.arange(len(source)) + 1, typed_source=source))


def _unwrap_extension(column: pl.Series) -> pl.Series:
    dtype = column.dtype
    if not isinstance(dtype, pl.BaseExtension):
        return column
    if dtype.ext_name() != "pandas.period":
        return column.ext.storage()
    return _convert_periods(column.ext.storage(), json.loads(dtype.ext_metadata() or "{}")["freq"])


def _convert_periods(ordinals: pl.Series, frequency: str) -> pl.Series:
    """Return pandas periods as labels, or as their starts if they last at most a day.

    Ordinal 0 is the period at the start of 1970, except for weeks.
    """
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    values = ordinals.fill_null(0).to_numpy()
    if unit in _MONTHS_PER_PERIOD:
        # The anchor is the last month of the fiscal year.
        offset = _MONTH_ANCHORS.index(anchor or "DEC") - 11
        months = np.array([values, values + 1]) * _MONTHS_PER_PERIOD[unit] + offset
        times = _format_periods(months.astype("datetime64[M]"), _LABEL_FORMATS.get(frequency))
    elif unit == "W":
        # The anchor is the last day of the week; week 1 of W-SUN starts on 1969-12-29.
        days = 7 * np.array([values, values + 1]) + _WEEK_ANCHORS.index(anchor or "SUN") - 10
        times = _format_periods(days.astype("datetime64[D]"), None)
    elif unit == "B":
        times = pl.Series(np.busday_offset("1970-01-01", values))
    elif unit in _NUMPY_UNITS:
        starts = values.astype(f"datetime64[{_NUMPY_UNITS[unit]}]")
        times = pl.Series(starts if unit == "D" else starts.astype("datetime64[us]"))
    else:
        raise ValueError(f"column {ordinals.name!r} has periods of {frequency!r}; store timestamps")
    return times.alias(ordinals.name).set(ordinals.is_null(), None)


def _format_periods(bounds: NDArray[np.datetime64], label_format: str | None) -> pl.Series:
    """Return each period in `label_format`, or else as its first and last day.

    `bounds` has shape (2, rows): the start of each period, and of its successor.
    """
    starts, next_starts = bounds.astype("datetime64[D]")
    first_days = pl.Series(starts)
    if label_format:
        return first_days.dt.to_string(label_format)
    last_days = pl.Series(next_starts - np.timedelta64(1, "D"))
    return first_days.cast(pl.String) + "/" + last_days.cast(pl.String)
