"""Conventional names of the columns that are not forecasts, in order of preference."""

import re
from collections.abc import Iterable

TIME_COLUMN_NAMES = (
    *("ds", "target_end_date", "target_date", "valid_time"),
    *("timestamp", "datetime", "date", "time"),
)
CUTOFF_COLUMN_NAMES = (
    *("cutoff", "reference_date", "origin_date", "forecast_date", "nowcast_date", "issue_date"),
    *("issue_time", "origin", "issued", "issued_at", "init_time", "as_of"),
)
HORIZON_COLUMN_NAMES = ("horizon", "lead", "lead_time", "steps_ahead", "h")
# Counters increase monotonically, whereas most calendar fields are periodic.
COUNTER_COLUMN_NAMES = ("year", "t", "step", "round", "period")
CALENDAR_COLUMN_NAMES = (
    *("year", "season", "quarter", "month", "week"),
    *("day", "hour", "minute", "weekday"),
)
SERIES_COLUMN_NAMES = (
    *("id", "series", "series_id", "item", "item_id", "sku", "product", "store", "store_id"),
    *("site", "station", "location", "region", "age_group"),
)
# Columns of a hub's target data and model output.
OBSERVATION_TIME_COLUMN_NAMES = (*TIME_COLUMN_NAMES, "truth_date")
OBSERVATION_COLUMN_NAMES = ("observation", "oracle_value", "value", "category")
TARGET_KEY_COLUMN_NAMES = ("target", "target_variable", "target_outcome", "outcome", "signal")
VERSION_COLUMN_NAME = "as_of"
ROUND_ID_COLUMN_NAME = "round_id"

_KEY_NAMES = {
    *TIME_COLUMN_NAMES,
    *CUTOFF_COLUMN_NAMES,
    *HORIZON_COLUMN_NAMES,
    *COUNTER_COLUMN_NAMES,
    *CALENDAR_COLUMN_NAMES,
    *SERIES_COLUMN_NAMES,
    *("idx", "row", "nr", "key", "zip", "fold", "dow", "doy", "dayofweek"),
}
_KEY_NAME_PATTERN = re.compile(r"(.+_)?(id|code|number|no|index)|id_.+|(day|week)_of_.+")
_UNNAMED_INDEX_PATTERN = re.compile(r"column0+|unnamed_\d+(_\d+)?|(index_)?level_\d+|")


def normalize_column_name(name: str) -> str:
    """Return the name in snake case.

    >>> [normalize_column_name(name) for name in ("Store ID", "storeId", "Unnamed: 0")]
    ['store_id', 'store_id', 'unnamed_0']
    """
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def find_column_by_alias(aliases: Iterable[str], column_names: Iterable[str]) -> str | None:
    """Return the column that matches the earliest alias, preferring the exact spelling.

    >>> find_column_by_alias(TIME_COLUMN_NAMES, ["date", "Target Date"])
    'Target Date'
    """
    names = list(column_names)
    by_alias = {normalize_column_name(str(name)): name for name in reversed(names)}
    by_alias |= {name: name for name in names}
    return next((by_alias[alias] for alias in aliases if alias in by_alias), None)


def is_key_name(name: str) -> bool:
    """Return whether integers under this name would be an id, a time or a row number."""
    normalized = normalize_column_name(name)
    is_key = normalized in _KEY_NAMES or _KEY_NAME_PATTERN.fullmatch(normalized)
    return bool(is_key) or is_unnamed_index(name)


def is_unnamed_index(name: str) -> bool:
    """Return whether file readers and writers use this name for an unnamed index."""
    return bool(_UNNAMED_INDEX_PATTERN.fullmatch(normalize_column_name(name)))


def is_output_name(name: str, output_col: str) -> bool:
    """Return whether a panel writes losses or weights under this name."""
    return any(
        name == f"{prefix}_loss" or name.startswith(f"{prefix}_weight_")
        for prefix in (output_col, "combined")
    )
