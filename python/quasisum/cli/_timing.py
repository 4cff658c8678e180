"""Checks that the options and the row order of a table cannot cause a look-ahead."""

import contextlib
import warnings
from argparse import Namespace
from collections.abc import Iterator

import polars as pl

from quasisum._utils.formatting import format_names
from quasisum.cli._dates import ANY_SHAPE, find_month
from quasisum.cli._key_inference import Candidates, Keys
from quasisum.cli._table import Table, find_first_true, fold_text, is_text, to_text
from quasisum.cli._time_parsing import TimeColumn, convert_to_ticks, parse_times, try_parse_integers
from quasisum.panel._columns.aliases import (
    CALENDAR_COLUMN_NAMES,
    COUNTER_COLUMN_NAMES,
    TIME_COLUMN_NAMES,
    normalize_column_name,
)

_TIME_ALIASES = (*TIME_COLUMN_NAMES, *COUNTER_COLUMN_NAMES, *CALENDAR_COLUMN_NAMES)
# A month or a week such as 202401 includes its year, and so does not repeat.
_MIN_YEAR = 1000


def get_steps_ahead(args: Namespace) -> int | None:
    steps_ahead: int | None = args.steps_ahead if args.delay is None else args.delay + 1
    return steps_ahead


def check_timing(keys: Keys, candidates: Candidates, args: Namespace) -> None:
    """Raise an error unless the table or the options say when each forecast was made."""
    steps_ahead = get_steps_ahead(args)
    if keys.cutoff is not None or args.as_of:
        if steps_ahead is not None:
            source = "--as-of" if keys.cutoff is None else f"column {keys.cutoff!r}"
            option = "--steps-ahead" if args.delay is None else "--delay"
            raise ValueError(
                f"{option} is for a table with no cutoff, but {source} gives one; "
                "remove the option, or pass a reporting lag as --lag"
            )
        return
    is_stated = steps_ahead is not None or bool(args.cutoff)
    if keys.horizon is not None:
        _check_horizon(candidates.table[keys.horizon], steps_ahead, is_stated=is_stated)
    if is_stated or args.lag:
        return
    cutoff_hint = "name the column of cutoffs with --cutoff"
    if keys.time is not None and candidates.date_names:
        cutoff_hint += f" (perhaps {format_names(candidates.date_names)})"
    time_names = [keys.time] if keys.time is not None else _find_time_names(candidates, args)
    if args.command == "run" and time_names and (keys.time is not None or args.time is None):
        raise ValueError(
            f"the table has times in {format_names(time_names)} but no cutoff, so it does not show "
            "which outcomes were known to each forecast. Pass --steps-ahead H if each was made H "
            f"rows of its series earlier (24 for hourly day-ahead forecasts), or {cutoff_hint}"
        )
    if keys.time is not None and candidates.date_names:
        message = f"forecasts are taken as one step ahead; pass --steps-ahead, or {cutoff_hint}"
        warnings.warn(message, stacklevel=1)


def _check_horizon(column: pl.Series, steps_ahead: int | None, *, is_stated: bool) -> None:
    horizons = try_parse_integers(column)
    if not is_stated and (horizons is None or (horizons != 1).any()):
        raise ValueError(
            f"{column.name!r} shows forecasts that are not one step ahead, so name the column of "
            "cutoffs with --cutoff, or pass the largest horizon, in rows, as --steps-ahead"
        )
    if steps_ahead and horizons is not None and (horizons > steps_ahead).any():
        warnings.warn(
            f"if {column.name!r} counts rows, {steps_ahead} steps ahead is too short and looks "
            f"ahead; pass --steps-ahead {horizons.max()!s}",
            stacklevel=1,
        )


def _find_time_names(candidates: Candidates, args: Namespace) -> list[str]:
    """Return the columns that hold times, or parts of times, in a table without a time key."""
    excluded = set(map(fold_text, args.exclude or ()))
    names = [
        name
        for name in candidates.find_by_alias(dict.fromkeys(_TIME_ALIASES))
        # A model may be named "week".
        if normalize_column_name(name) in TIME_COLUMN_NAMES
        or not _has_fractions(candidates.table[name])
    ]
    return [n for n in dict.fromkeys(names + candidates.date_names) if fold_text(n) not in excluded]


def _has_fractions(column: pl.Series) -> bool:
    return bool(to_text(column).str.contains(r"^-?\d*[.,]\d*[1-9]\d*$").any())


def check_row_order(keys: Keys, candidates: Candidates, args: Namespace) -> None:
    """Raise an error if rows that are to be processed in table order go back in time."""
    table, time_names = candidates.table, _find_time_names(candidates, args)
    readings: dict[tuple[str, ...], list[pl.Series]] = {
        (name,): list(_list_readings(table[name], args.date_format)) for name in time_names
    }
    parts = {normalize_column_name(name): name for name in reversed(time_names)}
    if "year" in parts:
        units = ("month", "day", "hour") if "month" in parts else ("quarter",)
        names = (parts["year"], *(parts[unit] for unit in units if unit in parts))
        columns = [_parse_calendar_part(table[name]) for name in names]
        if all(column is not None for column in columns):
            readings[names] = [pl.DataFrame(columns).to_struct()]
    for names, column_readings in readings.items():
        # Among several, a column under another name counts only if it is in reverse order.
        is_time = len(readings) == 1 or normalize_column_name(names[0]) in _TIME_ALIASES
        row_indices = [_find_reversal(table, keys, r, is_strict=is_time) for r in column_readings]
        if row_indices and None not in row_indices:
            location = table.format_row(row_indices[0] or 0)
            raise ValueError(
                f"{format_names(names)} goes back in time at {location}"
                ", so table order would look ahead. Sort the rows from oldest to newest, or name "
                "the series with --id; if this is not the time of the rows, pass it to --exclude"
            )


def _parse_calendar_part(column: pl.Series) -> pl.Series | None:
    """Return a column of integers, month names or quarters such as Q1 as integers."""
    cells = to_text(column).fill_null(strategy="forward").str.to_lowercase().str.strip_chars("q.")
    months = {cell: str(find_month(cell) or cell) for cell in cells.drop_nulls().unique()}
    return try_parse_integers(cells.replace(months))


def _list_readings(column: pl.Series, date_format: str | None) -> Iterator[pl.Series]:
    """Yield sortable values of a time column: one series for each order of day and month."""
    name = normalize_column_name(column.name)
    column = column.fill_null(strategy="forward").fill_null(strategy="backward")
    if not column.count():
        return
    is_cyclic = name in CALENDAR_COLUMN_NAMES and name not in COUNTER_COLUMN_NAMES
    has_reading = False
    for order in ("dmy", "mdy"):
        with contextlib.suppress(ValueError, TypeError):
            [times] = parse_times(
                [TimeColumn(column, str)], date_format=date_format, known_orders={ANY_SHAPE: order}
            )
            if not (is_cyclic and times.dtype.is_integer() and (times < _MIN_YEAR).any()):
                yield pl.Series(convert_to_ticks(times))
            has_reading = True
    if not has_reading and (is_text(column) or column.dtype.is_numeric()):
        cells = to_text(column)
        fractions = cells.str.replace(",", ".").cast(pl.Float64, strict=False)
        if not is_cyclic and not fractions.has_nulls():
            yield fractions
        elif cells.str.contains(r"^\d{4}\D").all():
            # A label that starts with its year, such as the season 2023/24 or the week 2024-45.
            numbers = cells.str.extract_all(r"\d+").list.eval(pl.element().str.zfill(4))
            yield numbers.list.join("")


def _find_reversal(table: Table, keys: Keys, times: pl.Series, *, is_strict: bool) -> int | None:
    """Return the first row that is earlier than the previous row of its series.

    Unless `is_strict`, return None if any row is later than its predecessor.
    """
    step = pl.lit(times.rank("dense").cast(pl.Int64)).diff()
    step = step.over(pl.selectors.by_name(keys.ids)) if keys.ids else step
    steps = table.frame.select(step).to_series()
    return find_first_true(steps < 0) if is_strict or not (steps > 0).any() else None
