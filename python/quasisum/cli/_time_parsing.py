"""Time columns to integers, dates, datetimes, or the standard text that `Panel` reads.

Periods and times with a UTC offset stay text, which keeps their length and their local clock.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import narwhals as nw
import numpy as np
import polars as pl
from numpy.typing import NDArray

from quasisum.cli import _dates
from quasisum.cli._table import find_first_true, is_text, to_text
from quasisum.panel import _times
from quasisum.panel._columns.profile import DATE_PATTERN

# Polars parses these directly, several times faster than `_split_clock` can.
_ISO_FORMATS = {
    r"^\d{4}-\d\d-\d\d$": "%Y-%m-%d",
    r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d$": "%Y-%m-%d %H:%M:%S",
    r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?$": "%Y-%m-%dT%H:%M:%S%.f",
    r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[-+]\d\d:\d\d$": "%Y-%m-%d %H:%M:%S%:z",
    r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)$": "%Y-%m-%dT%H:%M:%S%.f%#z",
}
_CLOCK_PATTERN = (
    r"(?i)(?:T|,?\s+|_)(?<hour>[01]?\d|2[0-4]):(?<minute>[0-5]\d)"
    r"(?::(?<second>[0-5]\d)(?:[.,](?<fraction>\d+))?)?\s*(?:(?<meridiem>[ap])\.?m\.?)?\s*"
    r"(?<zone>(?:Z|UTC|GMT)?(?:(?<sign>[-+])(?<zone_hour>[01]?\d)(?::?(?<zone_minute>[0-5]\d))?)?)$"
)
_CLOCK_DIRECTIVE_PATTERN = re.compile(r"%[-_0]?[HIklRTXrcs+]")
# Spellings that `_CLOCK_PATTERN` matches after a rewrite: basic ISO 8601, a bare hour, ctime,
# and a clock with periods.
_CLOCK_REWRITES = {
    r"^(\d{8}T\d\d)(\d\d)(\d\d)": "$1:$2:$3",
    r"^(\d{4}-\d\d-\d\d[T ]\d\d)$": "$1:00",
    r"(?i)( \d\d?) ?([ap]m)$": "$1:00 $2",
    r"( \d\d:\d\d:\d\d(?: UTC| GMT)?)( \d{4})$": "$2$1",
    r"(\d{4}|[-./]\d\d) (\d\d?)\.(\d\d)$": "$1 $2:$3",
    r"(\d{4}|[-./]\d\d) (\d\d?)\.(\d\d)\.(\d\d)$": "$1 $2:$3:$4",
}
_DATE_LIKE_PATTERN = rf"{DATE_PATTERN}|\b\d\d?\.? \pL{{3,}}\.?,? (19|20)\d\d\b"
# Fewer integers can all be valid as yyyymmdd by chance.
_MIN_COMPACT_DATE_COUNT = 4
_COMPACT_DATE_RANGE = (1_011_900, 31_122_100)  # 1 January 1900 to 31 December 2100, day first
_SHORT_DATE_RANGE = (10_100, 311_299)  # the same with a year of two digits
_MIN_YEAR = 100
_SAMPLE_ROW_COUNT = 20
_MAX_EXACT_FLOAT = 2**53


class TimeColumn:
    """A time column without missing values.

    Args:
        column: The cells.
        format_cell: Returns the location and the value of a row, for error messages.
    """

    def __init__(self, column: pl.Series, format_cell: Callable[[int], str]) -> None:
        self.column = column
        self._format_cell = format_cell

    @cached_property
    def integers(self) -> pl.Series | None:
        return try_parse_integers(self.column)

    @cached_property
    def cells(self) -> pl.Series:
        return to_text(
            self.column if is_text(self.column) or self.integers is None else self.integers
        )

    @cached_property
    def texts(self) -> pl.Series:
        """The distinct cells, in order of appearance."""
        return self.cells.unique(maintain_order=True)

    @cached_property
    def parts(self) -> pl.DataFrame:
        return _split_clock(self.texts)

    def check_texts(self, is_invalid: pl.Series, problem: str) -> None:
        """Raise an error for the first of `texts` at which `is_invalid` is true."""
        if (text_index := find_first_true(is_invalid)) is not None:
            row_index = (self.cells == self.texts[text_index]).arg_true()[0]
            raise ValueError(f"{self._format_cell(row_index)} {problem}")

    def expand_times(self, times: pl.Series) -> pl.Series:
        """Return the time of each row, given the time of each of `texts`."""
        if len(times) == len(self.cells):
            return times.alias(self.column.name)
        return self.cells.replace_strict(self.texts, times)


def try_parse_integers(column: pl.Series) -> pl.Series | None:
    """Return a column as Int64 if every cell is an integer, otherwise None."""
    if column.has_nulls() or not (is_text(column) or column.dtype.is_numeric()):
        return None
    if (
        len(column) > _SAMPLE_ROW_COUNT
        and try_parse_integers(column.head(_SAMPLE_ROW_COUNT)) is None
    ):
        return None
    if column.dtype.is_integer():
        return column.cast(pl.Int64)
    if is_text(column):
        # Not through floats, which would round times in nanoseconds.
        column = to_text(column)
        if not (integers := column.cast(pl.Int64, strict=False)).has_nulls():
            return integers
        column = column.str.replace(r",00?$", "")
    values = column.cast(pl.Float64, strict=False).to_numpy()
    is_integral = (values == np.floor(values)) & (abs(values) < _MAX_EXACT_FLOAT)
    return pl.Series(column.name, values).cast(pl.Int64) if is_integral.all() else None


def convert_to_ticks(times: pl.Series) -> NDArray[np.int64]:
    """Return a result of `parse_times` as integers in chronological order."""
    return _times.parse_times(nw.from_native(times, series_only=True))[0]


def convert_offset_text(times: pl.Series) -> pl.Series:
    """Return a result of `parse_times` as UTC datetimes if it is text with offsets."""
    if times.dtype == pl.String and times.str.contains(r":\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)$").all():
        return times.str.replace(" ", "T").str.to_datetime(
            "%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us"
        )
    return times


def is_date_column(column: pl.Series) -> bool:
    """Return whether most of the first cells look like dates, even in an unsupported spelling.

    Such a column must become the time, or an error: table order could look ahead.
    """
    if not (is_text(column) or column.dtype.is_integer()):
        return column.dtype in (pl.Date, pl.Datetime)
    cells = to_text(column.drop_nulls().head(_SAMPLE_ROW_COUNT))
    if cells.str.contains(r"^\d{8}$").all():
        return len(cells) >= _MIN_COMPACT_DATE_COUNT and all(map(_dates.is_date, cells))
    texts = _split_clock(cells.filter(~cells.str.contains(r"^-?\d*\.?\d*$")))["date"]
    is_date = texts.str.contains(_DATE_LIKE_PATTERN).to_numpy()
    is_date = is_date | np.array(list(map(_dates.is_date, texts)), bool)
    return bool(2 * is_date.sum() > len(cells))


def parse_times(
    columns: Sequence[TimeColumn],
    *,
    date_format: str | None,
    known_orders: dict[str, str],
    keep_integers: bool = False,
) -> list[pl.Series]:
    """Parse the time columns of one table, which share one order of day and month.

    Args:
        columns: The time and the cutoff.
        date_format: The value of --date-format. ISO 8601 is accepted beside it.
        known_orders: As for `_dates.normalize_dates`.
        keep_integers: Whether 20240131 is an integer, as in a job that already has integer times.
    """
    if not (keep_integers or date_format or all(map(_may_hold_dates, columns))):
        _check_no_year_last_dates(columns[0])
        keep_integers = True
    results: dict[TimeColumn, pl.Series] = {}
    for column in columns:
        if column.column.dtype in (pl.Date, pl.Datetime):
            results[column] = column.column
        elif keep_integers and column.integers is not None:
            results[column] = column.integers
        elif (times := _parse_fixed_format(column, date_format)) is not None:
            results[column] = column.expand_times(times)
    spelled_columns = [column for column in columns if column not in results]
    dates = _parse_date_parts(spelled_columns, known_orders)
    results |= {
        column: column.expand_times(_join_parts(column, dates)) for column in spelled_columns
    }
    return [results[column] for column in columns]


def _check_no_year_last_dates(column: TimeColumn) -> None:
    """Reject dates such as 310124, whose order as integers is not their order in time."""
    integers = column.integers
    if integers is None or not integers.is_between(*_SHORT_DATE_RANGE).all():
        return
    texts = integers.unique().cast(pl.String).str.zfill(6)
    prefixes, suffixes = texts.str.head(2).unique(), texts.str.tail(2).unique()
    # 202401 is a month or a week, and 240131 is in order.
    if len(texts) < _MIN_COMPACT_DATE_COUNT or set(prefixes) <= {"19", "20"}:
        return
    formats = [
        f for f in ("%d%m%y", "%m%d%y") if texts.str.to_date(f, strict=False).count() == len(texts)
    ]
    if formats and len(prefixes) >= max(len(suffixes), 2):
        column.check_texts(
            pl.Series([True]),
            f"may be a date that ends in its year; pass --date-format {' or '.join(formats)}, "
            "or --time none if it is not a date",
        )


def _may_hold_dates(column: TimeColumn) -> bool:
    if column.integers is None:
        return True
    return column.integers.is_between(*_COMPACT_DATE_RANGE).all() and all(
        _dates.is_date(str(integer)) for integer in column.integers.unique()
    )


def _parse_fixed_format(column: TimeColumn, date_format: str | None) -> pl.Series | None:
    """Return the times of `column.texts` if all have `date_format` or one ISO 8601 format."""

    def convert_texts(text_format: str) -> pl.Series:
        texts = column.texts
        if re.fullmatch(r"(%[dmyY]){3}", text_format):
            # An integer has lost its leading zero.
            texts = texts.str.zfill(8 if "Y" in text_format else 6)
        try:
            if not _CLOCK_DIRECTIVE_PATTERN.search(text_format):
                return texts.str.to_date(text_format, strict=False)
            return texts.str.to_datetime(text_format, time_unit="us", strict=False)
        except pl.exceptions.PolarsError as error:
            raise ValueError(f"--date-format {text_format} is not valid: {error}") from None

    times = convert_texts(date_format) if date_format else None
    if times is not None:
        # Polars accepts two digits for %Y, as a year of the first century.
        times = times.set((times.dt.year() < _MIN_YEAR).fill_null(False), None)
        if not times.has_nulls():
            return times
    for pattern, iso_format in _ISO_FORMATS.items():
        if re.match(pattern, column.texts[0]) and column.texts.str.contains(pattern).all():
            iso_times = convert_texts(iso_format)
            if not iso_times.has_nulls():
                has_offset = iso_format.endswith("z")
                is_local = has_offset and not column.texts.str.contains(r"(Z|\+00:00)$").all()
                return column.texts if is_local else iso_times
    if times is not None:
        column.check_texts(times.is_null(), f"does not match --date-format {date_format}")
    return None


def _split_clock(texts: pl.Series) -> pl.DataFrame:
    """Return the groups of `_CLOCK_PATTERN`, and the text before them as `date`."""
    texts = texts.str.normalize("NFKC")
    for pattern, replacement in _CLOCK_REWRITES.items():
        texts = texts.str.replace(pattern, replacement)
    clock = texts.str.extract_groups(_CLOCK_PATTERN).struct.unnest()
    return clock.with_columns(texts.str.replace(_CLOCK_PATTERN, "").alias("date"))


def _parse_date_parts(columns: list[TimeColumn], known_orders: dict[str, str]) -> dict[str, str]:
    texts = [
        text for column in columns for text in column.parts["date"].unique(maintain_order=True)
    ]
    try:
        return _dates.normalize_dates(dict.fromkeys(texts), known_orders)
    except _dates.DateError as error:
        remedy = (
            f"pass its format with --date-format, such as {' or '.join(error.formats)}"
            if error.formats
            else "correct it, pass its format with --date-format, or remove the row if it holds "
            "units or totals (see --skip-footer)"
        )
        for column in columns:
            column.check_texts(column.parts["date"] == error.text, f"{error}; {remedy}")
        raise


def _join_parts(column: TimeColumn, dates: Mapping[str, str]) -> pl.Series:
    """Return the time of each of `column.texts`, given the standard spelling of each date."""

    def get_digits(name: str) -> pl.Expr:
        return pl.col(name).fill_null("0").str.zfill(2)

    labels = column.parts["date"].replace_strict(dates, return_dtype=pl.String)
    days = labels.str.to_date("%Y-%m-%d", strict=False)
    if not column.parts["hour"].count():
        return labels if days.has_nulls() else days
    column.check_texts(days.is_null(), "is a period, but other times have a time of day")
    has_zone = column.parts["zone"].fill_null("") != ""
    problem = "and the first time must both have a UTC offset, or neither"
    column.check_texts(has_zone != has_zone[0], problem)
    hour, meridiem = get_digits("hour").cast(pl.Int64), pl.col("meridiem").str.to_lowercase()
    clock = pl.duration(
        hours=pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p")),
        minutes=get_digits("minute").cast(pl.Int64),
        seconds=get_digits("second").cast(pl.Int64),
        microseconds=pl.col("fraction")
        .fill_null("")
        .str.pad_end(6, "0")
        .str.head(6)
        .cast(pl.Int64),
    )
    time = pl.lit(days).cast(pl.Datetime("us")) + clock
    if has_zone[0]:
        offset = [pl.col("sign").fill_null("+"), get_digits("zone_hour"), get_digits("zone_minute")]
        time = pl.format("{}{}{}:{}", time.dt.to_string("%Y-%m-%dT%H:%M:%S%.f"), *offset)
    return column.parts.select(time).to_series()
