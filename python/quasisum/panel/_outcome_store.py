"""The outcomes that a panel keeps apart from its forecast rows, in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from quasisum._utils.validation import FloatArray
from quasisum.panel._factorize import (
    FactorizedColumn,
    IntArray,
    Keys,
    factorize_rows,
    stack_keys,
    take_keys,
)
from quasisum.panel._outcomes import OutcomeTable, find_indices
from quasisum.panel._times import MIN_TIME

# The number of jobs for which an outcome waits once the table's cutoffs have passed its time.
MAX_WAIT_JOB_COUNT = 64
# The number of distinct times for which final outcomes keep a checksum.
CHECKSUM_TIME_COUNT = 128


@dataclass(frozen=True)
class WaitingOutcomes:
    """Outcomes that a later forecast may need: one table for each set of key columns.

    A job is an `observe` call after the clock has moved, so nothing ages while forecasts are down.
    """

    tables: tuple[OutcomeTable, ...] = ()
    job_count: int = 0
    last_job_time: int = MIN_TIME

    def start_job(self, clock_time: int) -> WaitingOutcomes:
        """Drop the outcomes that have waited for too many jobs."""
        if clock_time == self.last_job_time:
            return self
        job_count = self.job_count + 1
        tables = tuple(
            replace(
                table,
                versions=np.where(table.times.decoded() > clock_time, job_count, table.versions),
            )
            for table in self.tables
        )
        return WaitingOutcomes(tables, job_count, clock_time).filter_rows(
            lambda table: job_count - table.versions <= MAX_WAIT_JOB_COUNT
        )

    def filter_rows(
        self, predicate: Callable[[OutcomeTable], NDArray[np.bool_]]
    ) -> WaitingOutcomes:
        tables = (table.take(np.flatnonzero(predicate(table))) for table in self.tables)
        return replace(self, tables=tuple(table for table in tables if len(table)))

    def find_values(self, table: OutcomeTable) -> FloatArray:
        """Return the stored value of each of the table's outcomes, or NaN."""
        if (stored := self._get_table(table)) is None:
            return np.full(len(table), np.nan)
        indices = stored.find_matches(table.keys, table.times)
        return np.where(indices >= 0, stored.values[indices], np.nan)

    def update(self, table: OutcomeTable, is_stored: NDArray[np.bool_]) -> WaitingOutcomes:
        """Store the marked rows of a table, and drop the stored copies of its other rows."""
        merged = table.take(np.flatnonzero(is_stored))
        merged = replace(merged, versions=np.full(len(merged), self.job_count))
        if (stored := self._get_table(table)) is not None:
            unaffected = np.flatnonzero(table.find_matches(stored.keys, stored.times) < 0)
            merged = stored.take(unaffected).stack(merged).keep_latest()
        tables = [merged, *(other for other in self.tables if other is not stored)]
        return replace(self, tables=tuple(sorted(filter(len, tables), key=lambda t: list(t.keys))))

    def _get_table(self, like: OutcomeTable) -> OutcomeTable | None:
        return next((table for table in self.tables if table.keys.keys() == like.keys.keys()), None)


@dataclass(frozen=True)
class InitialOutcomes:
    """The outcomes observed before any forecast, when classes and key columns are not yet known."""

    waiting: WaitingOutcomes = WaitingOutcomes()
    time_kind: str | None = None
    class_labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class OutcomeChecksums:
    """Checksums of the latest final outcomes. They distinguish a late revision from a repeat."""

    keys: Keys = field(default_factory=dict)
    # Sorted, and padded at the start with MIN_TIME.
    times: IntArray = field(default_factory=lambda: np.full(CHECKSUM_TIME_COUNT, MIN_TIME))
    # Shape (series, times); 0 where there is no outcome.
    checksums: NDArray[np.uint16] = field(
        default_factory=lambda: np.zeros((0, CHECKSUM_TIME_COUNT), np.uint16)
    )

    def add(self, keys: Keys, times: FactorizedColumn, values: FloatArray) -> OutcomeChecksums:
        """Record outcomes, and drop the oldest times and the series that have no others."""
        if len(self.checksums) and self.keys.keys() != keys.keys():
            return OutcomeChecksums().add(keys, times, values)
        time_count, old_count = len(self.times), len(self.checksums)
        padding = np.full(time_count, MIN_TIME)
        latest_times = np.r_[padding, np.union1d(self.times, times.values)][-time_count:]
        columns = _find_columns(latest_times, times.values)[times.codes]
        if len(recent := np.flatnonzero(columns >= 0)) < len(columns):
            keys, columns, values = take_keys(keys, recent), columns[recent], values[recent]

        old_columns = _find_columns(latest_times, self.times)
        old_checksums = self.checksums[:, old_columns >= 0]
        if old_count:
            old_rows = np.flatnonzero(old_checksums.any(axis=1))
            keys = stack_keys(take_keys(self.keys, old_rows), keys)
            old_checksums, old_count = old_checksums[old_rows], len(old_rows)
        series = factorize_rows(keys.values(), old_count + len(values))
        checksums = np.zeros((series.count, time_count), np.uint16)
        checksums[np.ix_(series.codes[:old_count], old_columns[old_columns >= 0])] = old_checksums
        checksums[series.codes[old_count:], columns] = _compute_checksums(values)
        return OutcomeChecksums(
            take_keys(keys, series.find_first_indices()), latest_times, checksums
        )

    def compare(self, table: OutcomeTable) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which of the table's outcomes are on record, and which have the same value."""
        stored = np.zeros(len(table), np.uint16)
        columns = _find_columns(self.times, table.times.values)[table.times.codes]
        if len(self.checksums) and (columns >= 0).any():
            rows = find_indices(self.keys, len(self.checksums), table.keys, len(table))
            stored = np.where((rows >= 0) & (columns >= 0), self.checksums[rows, columns], stored)
        return stored != 0, stored == _compute_checksums(table.values)


def _find_columns(sorted_times: IntArray, times: IntArray) -> IntArray:
    """Return the index of each time, or -1 if it is absent or padding."""
    indices = np.searchsorted(sorted_times, times, side="right") - 1
    return np.where((sorted_times[indices] == times) & (times > MIN_TIME), indices, -1)


def _compute_checksums(values: FloatArray) -> NDArray[np.uint16]:
    """Hash each value to 1..65535, by Fibonacci hashing of its folded bits."""
    bits = (values + 0.0).view(np.uint64)  # The sum turns -0.0 into 0.0.
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    checksums: NDArray[np.uint16] = np.maximum((bits >> np.uint64(48)).astype(np.uint16), 1)
    return checksums
