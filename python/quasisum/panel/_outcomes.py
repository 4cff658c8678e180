"""Tables of outcomes: reading them, and matching them to forecasts by series and time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.formatting import format_class_label, format_names
from quasisum._utils.validation import FloatArray
from quasisum.panel import _times
from quasisum.panel._columns.diagnostics import ColumnError, Problem
from quasisum.panel._factorize import (
    FactorizedColumn,
    IntArray,
    Keys,
    factorize_rows,
    stack_keys,
    take_keys,
)
from quasisum.panel._keys import factorize_key
from quasisum.panel._rows import ForecastRows, check_index_has_no_keys, describe_key
from quasisum.panel._settings import Settings

# The name of the time among the keys that `factorize_together` takes. No column has it.
_TIME_KEY = "\0time"


@dataclass(frozen=True)
class OutcomeTable:
    """Known outcomes. An outcome applies to every value of a key that the table lacks."""

    keys: Keys
    times: FactorizedColumn
    values: FloatArray
    # Of two rows for one outcome, the higher version holds: the `as_of` tick, or a job's number.
    versions: IntArray

    def __len__(self) -> int:
        return len(self.values)

    def take(self, indices: IntArray) -> OutcomeTable:
        keys, times = take_keys(self.keys, indices), self.times.take(indices)
        return OutcomeTable(keys, times, self.values[indices], self.versions[indices])

    def stack(self, lower: OutcomeTable) -> OutcomeTable:
        keys = dict(stack_keys(add_time(self.keys, self.times), add_time(lower.keys, lower.times)))
        times = keys.pop(_TIME_KEY)
        values, versions = np.r_[self.values, lower.values], np.r_[self.versions, lower.versions]
        return OutcomeTable(keys, times, values, versions)

    def factorize_cells(self) -> FactorizedColumn:
        """Return a code for each distinct series and time."""
        return factorize_rows([*self.keys.values(), self.times], len(self))

    def keep_latest(self) -> OutcomeTable:
        """Return one row for each outcome, sorted by key."""
        cells = self.factorize_cells()
        order = np.argsort(self.versions, kind="stable")
        latest = np.zeros(cells.count, np.int64)
        np.maximum.at(latest, cells.codes[order], np.arange(len(self)))
        return self.take(order[latest])

    def find_matches(self, keys: Keys, times: FactorizedColumn) -> IntArray:
        """Return the index of the outcome for each of some rows, or -1."""
        own_keys = add_time(self.keys, self.times)
        return find_indices(own_keys, len(self), add_time(keys, times), len(times.codes))


def add_time(keys: Keys, times: FactorizedColumn) -> Keys:
    return {**keys, _TIME_KEY: times}


def factorize_together(
    upper: Keys, upper_count: int, lower: Keys, lower_count: int
) -> tuple[IntArray, IntArray, int]:
    """Code two sets of rows by the keys that both have. Also return the number of codes."""
    shared = {name: key for name, key in lower.items() if name in upper}
    cells = factorize_rows(stack_keys(upper, shared).values(), upper_count + lower_count)
    return cells.codes[:upper_count], cells.codes[upper_count:], cells.count


def find_indices(source: Keys, source_count: int, queries: Keys, query_count: int) -> IntArray:
    """Return the index of a source row with each query's keys, or -1."""
    query_codes, source_codes, count = factorize_together(
        queries, query_count, source, source_count
    )
    indices: IntArray = np.full(count, -1)
    indices[source_codes] = np.arange(source_count)
    return indices[query_codes]


def fill_outcomes(rows: ForecastRows, tables: Sequence[OutcomeTable]) -> ForecastRows:
    """Fill the rows' unknown outcomes. Each table has one row for each outcome."""
    outcomes = rows.outcomes
    for table in sorted(tables, key=lambda table: -len(table.keys)):
        if np.isin(table.times.values, rows.pairs.times).any():
            indices = table.find_matches(rows.keys, rows.pairs.factorize_times())
            outcomes = np.where(
                (indices >= 0) & np.isnan(outcomes), table.values[indices], outcomes
            )
    return replace(rows, outcomes=outcomes)


def read_outcomes(frame: Frame, settings: Settings, labels: Sequence[str]) -> FloatArray:
    """Return the target column as numbers, or as indices into `labels`; NaN where unknown."""
    target = frames.get_column(frame, settings.target_col, "target_col")
    if settings.config.loss.kind != "class":
        return frames.to_float_array(target).astype(np.float64, copy=False)
    outcomes = np.full(len(frame), np.nan)
    is_known = frames.get_valid_mask(target)
    if is_known.any():
        classes = factorize_key(target[np.flatnonzero(is_known)])
        observed_labels = [format_class_label(value) for value in classes.values]
        outcomes[is_known] = encode_classes(observed_labels, labels, settings)[classes.codes]
    return outcomes


def encode_classes(observed: Sequence[str], labels: Sequence[str], settings: Settings) -> IntArray:
    """Return the index in `labels` of each observed label."""
    indices = {label: index for index, label in enumerate(labels)}
    if unknown_classes := [label for label in observed if label not in indices]:
        raise ColumnError(
            Problem.UNKNOWN_CLASS,
            f"column {settings.target_col!r} holds {format_names(unknown_classes)}, "
            f"but the classes are {format_names(labels)}",
            [settings.target_col],
        )
    return np.array([indices[label] for label in observed], np.int64)


def merge_outcomes(
    cells: FactorizedColumn,
    outcomes: FloatArray,
    class_labels: Sequence[str],
    describe_row: Callable[[int], str],
) -> FloatArray:
    """Return the outcome of each cell. All its rows that have one must agree."""
    is_known = ~np.isnan(outcomes)
    codes, known = cells.codes, outcomes
    if not is_known.all():
        codes, known = codes[is_known], known[is_known]
    merged = np.full(cells.count, np.nan)
    merged[codes] = known
    if len(conflicts := np.flatnonzero(merged[codes] != known)):
        index = conflicts[0]
        first, second = (
            class_labels[int(value)] if class_labels else float(value)
            for value in (known[index], merged[codes[index]])
        )
        location = describe_row(int(np.flatnonzero(is_known)[index]))
        raise ValueError(f"conflicting outcomes {first!r} and {second!r} for {location}")
    return merged


def get_class_labels(settings: Settings, labels: Sequence[str]) -> Sequence[str]:
    """Return `labels` if the outcomes are indices into them, and otherwise nothing."""
    return labels if settings.config.loss.kind == "class" else ()


def is_versioned(frame: Frame, settings: Settings) -> bool:
    return settings.as_of_col is not None and settings.as_of_col in frame.columns


def list_optional_columns(settings: Settings) -> tuple[str, ...]:
    return (*settings.optional_id_cols, *[settings.horizon_col] * settings.match_horizon)


def read_outcome_tables(
    frame: Frame,
    settings: Settings,
    key_names: Sequence[str],
    labels: Sequence[str],
    time_kind: str | None,
) -> tuple[list[OutcomeTable], str]:
    """Return the known outcomes, a table for each pattern of null keys, and the kind of time."""
    if settings.time_col is None:
        raise ValueError("outcomes are matched by time, so time_col cannot be None")
    check_index_has_no_keys(frame, settings)
    values = read_outcomes(frame, settings, labels)
    times, kind = _times.parse_times(frames.get_column(frame, settings.time_col, "time_col"))
    _times.check_time_kind(settings.time_col, kind, time_kind or kind)
    versions = np.zeros(len(frame), np.int64)
    if is_versioned(frame, settings):
        versions, version_kind = _times.parse_times(frame.get_column(str(settings.as_of_col)))
        _times.check_time_kind(settings.as_of_col, version_kind, kind)
    columns = {name: frame.get_column(name) for name in key_names if name in frame.columns}
    nullable = [name for name in list_optional_columns(settings) if name in columns]
    null_patterns = np.zeros(len(frame), np.int64)  # Bit i is set where nullable[i] is null.
    for bit, name in enumerate(nullable):
        null_patterns += ~frames.get_valid_mask(columns[name]) * (1 << bit)
    null_patterns[np.isnan(values)] = -1
    tables = []
    for pattern in FactorizedColumn.factorize(null_patterns[null_patterns >= 0]).values[::-1]:
        indices = np.flatnonzero(null_patterns == pattern)
        absent = {name for bit, name in enumerate(nullable) if pattern >> bit & 1}
        keys = {
            name: factorize_key(column if len(indices) == len(frame) else column[indices])
            for name, column in columns.items()
            if name not in absent
        }
        table_times = FactorizedColumn.factorize(times[indices])
        tables.append(OutcomeTable(keys, table_times, values[indices], versions[indices]))
    return tables, kind


def check_no_conflicts(
    table: OutcomeTable, settings: Settings, labels: Sequence[str], time_kind: str
) -> None:
    """Raise if two rows have different values for one version of one outcome."""
    versions = FactorizedColumn.factorize(table.versions)
    merge_outcomes(
        factorize_rows([table.factorize_cells(), versions], len(table)),
        table.values,
        get_class_labels(settings, labels),
        lambda index: describe_outcome(table, settings, time_kind, index),
    )


def describe_outcome(table: OutcomeTable, settings: Settings, time_kind: str, index: int) -> str:
    time = _times.format_time(table.times.values[table.times.codes[index]], time_kind)
    return describe_key(settings, table.keys, index, time)


def complete_keys(
    table: OutcomeTable, rows: ForecastRows, key_names: Sequence[str], settings: Settings
) -> OutcomeTable:
    """Return the table with the forecasts' keys. An id that has one value may be absent."""
    keys = {}
    for name in key_names:
        if name in table.keys:
            keys[name] = table.keys[name]
        elif name not in list_optional_columns(settings) and (count := rows.keys[name].count):
            if count > 1:
                raise ValueError(
                    f"the outcomes have no column {name!r} (id_col), but the forecasts have "
                    f"{count} values of it; add it to the outcomes"
                )
            keys[name] = FactorizedColumn(rows.keys[name].values, np.zeros(len(table), np.int64))
    return replace(table, keys=keys)
