"""The columns that identify a row: its series, time, cutoff and horizon.

Keys that no option names are inferred from column names and dates. Where a wrong inference could
cause a look-ahead, it is an error instead.
"""

import warnings
from argparse import Namespace
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

import polars as pl

from quasisum._utils.formatting import format_names
from quasisum.cli._option_values import is_none
from quasisum.cli._table import Table, is_missing, resolve_column_name, to_text
from quasisum.cli._time_parsing import is_date_column, try_parse_integers
from quasisum.panel import Panel
from quasisum.panel._columns.aliases import (
    CALENDAR_COLUMN_NAMES,
    COUNTER_COLUMN_NAMES,
    CUTOFF_COLUMN_NAMES,
    HORIZON_COLUMN_NAMES,
    SERIES_COLUMN_NAMES,
    TIME_COLUMN_NAMES,
    is_key_name,
    normalize_column_name,
)
from quasisum.panel._columns.profile import LOCALIZED_NUMBER_PATTERN

_SAMPLE_ROW_COUNT = 100


class Keys(NamedTuple):
    """The names of the key columns."""

    ids: tuple[str, ...]
    time: str | None
    cutoff: str | None
    horizon: str | None

    @classmethod
    def from_panel(cls, panel: Panel) -> Self:
        schema = panel.schema
        return cls(schema.ids, schema.time, schema.cutoff, schema.horizon)

    @property
    def columns(self) -> list[str]:
        names = (*self.ids, self.time, self.cutoff, self.horizon)
        return [name for name in names if name is not None]


class Candidates:
    """The columns of a table that have no role yet."""

    def __init__(self, table: Table, used_names: Collection[str | None]) -> None:
        self.table = table
        self.names = [name for name in table.names if name not in used_names]
        self.date_names = [name for name in self.names if is_date_column(table[name])]

    def find_by_alias(self, aliases: Iterable[str]) -> list[str]:
        """Return the columns with one of `aliases`, in the order of `aliases`."""
        normalized = {name: normalize_column_name(name) for name in self.names}
        return [name for alias in aliases for name in self.names if normalized[name] == alias]

    def has_times(self, name: str) -> bool:
        return name in self.date_names or try_parse_integers(self.table[name]) is not None

    def pop_first(self, names: Iterable[str]) -> str | None:
        name = next(iter(names), None)
        self.names = [other for other in self.names if other != name]
        self.date_names = [other for other in self.date_names if other != name]
        return name

    def pop_by_alias(self, aliases: Iterable[str], default_name: str) -> str | None:
        """Remove and return the first column with an alias; any but the default must hold times."""
        return self.pop_first(
            name
            for name in self.find_by_alias(aliases)
            if normalize_column_name(name) == default_name or self.has_times(name)
        )


def infer_keys(table: Table, args: Namespace, target: str) -> tuple[Keys, Candidates]:
    """Return the keys that the options name or the table implies, and the other columns."""

    def resolve_option(option: str) -> str | None:
        value = getattr(args, option)
        if value is None or is_none(value):
            return None
        return resolve_column_name(value, table.names, f"--{option}")

    id_names = () if is_none(args.id) else args.id or ()
    ids = tuple(resolve_column_name(name, table.names, "--id") for name in id_names)
    time, cutoff, horizon = map(resolve_option, ("time", "cutoff", "horizon"))
    candidates = Candidates(table, [target, *ids, time, cutoff, horizon, *(args.experts or ())])
    if args.id is None:
        ids = tuple(filter(None, [candidates.pop_first(candidates.find_by_alias(["unique_id"]))]))
    if args.horizon is None:
        horizon = candidates.pop_by_alias(HORIZON_COLUMN_NAMES, "horizon")
    if args.time is None:
        time = candidates.pop_first(_rank_time_columns(candidates))
    if args.cutoff is None:
        cutoff = candidates.pop_by_alias(CUTOFF_COLUMN_NAMES, "cutoff")
    if cutoff is not None and time is None:
        raise ValueError(f"{cutoff!r} holds cutoffs; name the time that is forecast with --time")
    keys = Keys(ids, time, cutoff, horizon)
    if time is not None and not (ids and args.id):
        keys = _infer_series_id(keys, candidates, is_enabled=args.id is None)
    if args.id is None and not keys.ids:
        for name in candidates.find_by_alias(SERIES_COLUMN_NAMES):
            if 1 < table[name].n_unique() <= len(table) / 2:
                message = f"all rows are taken as one series; if {name!r} names several, pass --id"
                warnings.warn(message, stacklevel=1)
    return keys, candidates


def _rank_time_columns(candidates: Candidates) -> list[str]:
    """Return the columns that may be the time, the most likely first."""
    date_names = candidates.date_names
    calendar_names = candidates.find_by_alias(CALENDAR_COLUMN_NAMES)
    # A column named "day" may be the day of the month, so it must hold dates.
    named = [
        *filter(candidates.has_times, candidates.find_by_alias(TIME_COLUMN_NAMES)),
        *(name for name in calendar_names if name in date_names),
    ]
    named.sort(key=lambda name: normalize_column_name(name) != "ds" and name not in date_names)
    others = [name for name in date_names if normalize_column_name(name) not in CUTOFF_COLUMN_NAMES]
    if not named and len(others) > 1:
        raise ValueError(f"{format_names(others)} all hold dates; choose with --time and --cutoff")
    counters = list(filter(candidates.has_times, candidates.find_by_alias(COUNTER_COLUMN_NAMES)))
    if not set(calendar_names) <= set(counters):
        counters = []  # Beside a month, the year is only a part of the time.
    fallbacks = [name for name in date_names if normalize_column_name(name) != "cutoff"]
    # Text under a name such as "date" is a time in an unknown spelling, which must be reported.
    fallbacks += [
        name
        for name in candidates.find_by_alias(TIME_COLUMN_NAMES)
        if normalize_column_name(name) != "time" and _has_labels(candidates.table[name])
    ]
    return [*named, *others, *counters, *fallbacks]


def _infer_series_id(keys: Keys, candidates: Candidates, *, is_enabled: bool) -> Keys:
    """If keys repeat, add the one column that distinguishes the series, or raise an error."""
    table = candidates.table

    def count_distinct(*names: str) -> int:
        return table.frame.n_unique(pl.selectors.by_name(*names))

    key_count = count_distinct(*keys.columns)
    if key_count == len(table) or key_count == (row_count := table.frame.n_unique()):
        return keys
    # A table with one cutoff has each series once; a longer table has each many times.
    has_one_cutoff = count_distinct(keys.cutoff or keys.time or "") == 1
    id_names = [
        name
        for name in candidates.names
        if is_enabled
        and normalize_column_name(name) not in (*CALENDAR_COLUMN_NAMES, *TIME_COLUMN_NAMES)
        and name not in candidates.date_names
        and (is_key_name(name) or _has_labels(table[name]))
        and (has_one_cutoff or count_distinct(name) <= row_count / 2)
        and count_distinct(*keys.columns, name) == row_count
    ]
    if len(id_names) == 1 and key_count <= 2 * row_count / 3:
        return keys._replace(ids=(*keys.ids, id_names[0]))
    key_frame = table.frame.select(pl.selectors.by_name(keys.columns))
    example = key_frame.filter(key_frame.is_duplicated()).row(0, named=True)
    raise ValueError(
        f"several rows have {', '.join(f'{name}={cell}' for name, cell in example.items())}. Name "
        f"the series with --id{f' (perhaps {format_names(id_names)})' if id_names else ''}, or "
        "when each forecast was made with --cutoff. If the rows are separate events, name the "
        "columns that identify one with --id, and share the weights with --by none"
    )


def _has_labels(column: pl.Series) -> bool:
    """Return whether a column has words, as opposed to numbers in any format."""
    if column.dtype.is_nested() or column.dtype.is_numeric():
        return False
    cells = to_text(column.head(_SAMPLE_ROW_COUNT))
    words = cells.filter(cells.cast(pl.Float64, strict=False).is_null() & ~is_missing(cells))
    return not words.str.contains(LOCALIZED_NUMBER_PATTERN).all()
