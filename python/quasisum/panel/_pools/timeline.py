"""Running sums over the rows of pools, with one step for each cutoff of a pool.

A row is added to the first step at which its outcome is known. The sums of a step are therefore
additive over rows, jobs and partitions, and a row that reads its own step cannot look ahead.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quasisum import _native
from quasisum._utils.validation import FloatArray
from quasisum.panel._factorize import (
    FactorizedColumn,
    IntArray,
    Keys,
    factorize_rows,
    stack_keys,
    take_keys,
)
from quasisum.panel._times import MAX_TIME
from quasisum.panel._timing import compute_group_maxima

type BoolArray = NDArray[np.bool_]
# Called with (rows, steps, sums). It adds each of `rows` to `sums[steps[row]]`, and 1 to column 0.
type AddRows = Callable[[IntArray, IntArray, FloatArray], None]


class EntryKind(IntEnum):
    # The rows that became known at a cutoff.
    STEP = 0
    # The running sums at a cutoff, which replace all earlier steps.
    RUNNING_TOTAL = 1
    # The rows that became known at a time that need not be a cutoff.
    DUE_TIME = 2


@dataclass(frozen=True)
class PoolSums:
    """Entries of a pool's key, a time, and a row of sums under each name."""

    keys: Keys
    times: IntArray
    kinds: IntArray
    sums: Mapping[str, FloatArray] = field(default_factory=dict)

    @classmethod
    def create(cls, key_names: Iterable[str]) -> PoolSums:
        empty = np.empty(0, np.int64)
        return cls(dict.fromkeys(key_names, FactorizedColumn.factorize(empty)), empty, empty)

    def take(self, indices: IntArray) -> PoolSums:
        sums = {name: values[indices] for name, values in self.sums.items()}
        return PoolSums(
            take_keys(self.keys, indices), self.times[indices], self.kinds[indices], sums
        )

    @classmethod
    def add_all(cls, parts: Sequence[PoolSums]) -> PoolSums:
        """Add up the entries that have the same key, time and kind. The result is sorted."""
        keys = reduce(stack_keys, (part.keys for part in parts))
        times = np.concatenate([part.times for part in parts])
        kinds = np.concatenate([part.kinds for part in parts])
        columns = [*keys.values(), *map(FactorizedColumn.factorize, (times, kinds))]
        entries, sums = factorize_rows(columns, len(times)), {}
        for name in parts[0].sums:
            values = np.concatenate([part.sums[name] for part in parts])
            sums[name] = np.zeros((entries.count, values.shape[1]))
            np.add.at(sums[name], entries.codes, values)
        first = entries.find_first_indices()
        return cls(take_keys(keys, first), times[first], kinds[first], sums)


class RowSchedule(NamedTuple):
    """When the rows of one job are issued and learned."""

    group_keys: Keys
    # The checkpoint time of each group.
    checkpoints: IntArray
    # The others have an entry for each row.
    groups: IntArray
    cutoffs: FactorizedColumn
    available: IntArray
    has_outcome: BoolArray
    is_final: BoolArray
    # The order of summation, which does not depend on the table's order.
    order: IntArray


class Timeline:
    """The steps of all pools in one job, sorted by pool and time.

    Each pool ends with a step that knows every outcome.

    Attributes:
        group_pools: The pool of each group.
        issue_steps: The step that each row reads.
        last_steps: The last step of each group's pool.
        is_committed: Which rows `export_sums` includes. They must not be added again.
    """

    def __init__(
        self, stored: PoolSums, schedule: RowSchedule, was_committed: BoolArray, history_length: int
    ) -> None:
        """Each pool stores `history_length` steps up to the latest checkpoint of its groups."""
        self._stored, self._schedule = stored, schedule
        stored_count, cutoffs = len(stored.times), schedule.cutoffs
        keys = stack_keys(stored.keys, {name: schedule.group_keys[name] for name in stored.keys})
        pools = factorize_rows(keys.values(), stored_count + len(schedule.checkpoints))
        self._pool_keys = take_keys(keys, pools.find_first_indices())
        stored_pools, self.group_pools = np.split(pools.codes, [stored_count])
        self._row_pools, all_pools = self.group_pools[schedule.groups], np.arange(pools.count)

        is_cutoff = stored.kinds != EntryKind.DUE_TIME
        self._times = np.unique(np.r_[cutoffs.values, stored.times[is_cutoff], MAX_TIME])
        cutoff_ranks = np.searchsorted(self._times, cutoffs.values)[cutoffs.codes]
        cells = FactorizedColumn.factorize(
            np.r_[
                self._row_pools * len(self._times) + cutoff_ranks,
                self._encode_cells(stored_pools[is_cutoff], stored.times[is_cutoff]),
                self._encode_cells(all_pools, MAX_TIME),
            ]
        )
        self._cells, self.issue_steps = cells.values, cells.codes[: len(cutoff_ranks)]
        self._offsets = np.r_[0, cells.codes[len(cells.codes) - pools.count :] + 1]
        self.last_steps = self._offsets[1:][self.group_pools] - 1

        self._stored_steps = self._find_steps(stored_pools, stored.times)
        is_total = stored.kinds == EntryKind.RUNNING_TOTAL
        total_steps = compute_group_maxima(
            self._stored_steps[is_total], stored_pools[is_total], pools.count
        )
        self._due_steps = self._find_steps(self._row_pools, schedule.available)
        if is_total.any():
            # The steps before a running total lack the other rows of the pool, so they stay empty.
            self._due_steps = np.maximum(self._due_steps, total_steps[self._row_pools])
        checkpoints = compute_group_maxima(schedule.checkpoints, self.group_pools, pools.count)
        self._plan_commit(
            self._find_steps(all_pools, checkpoints + 1), total_steps, was_committed, history_length
        )
        self._committed_sums: dict[str, FloatArray] = {}

    def accumulate_rows(
        self, name: str, width: int, decay: float, add_rows: AddRows, *, stage: int = 0
    ) -> FloatArray:
        """Return the running sums, of shape (steps, `width`), and store them under `name`.

        Column 0 counts the rows, and column 1 the steps that had any. Stored sums of a smaller
        width are padded with zeros. The rows of a `stage` may depend on the sums of earlier ones.
        """
        sums = self._load_sums(name, width)
        committed = sums[self._kept_steps]
        add_rows(self._due_rows, self._due_steps, sums)
        if len(self._mixed_rows):
            indices = np.searchsorted(self._kept_steps[:-1], self._due_steps)
            add_rows(self._mixed_rows, indices, committed)
        committed[~self._is_mixed] = sums[self._kept_steps[~self._is_mixed]]
        _native.accumulate_sums(sums.ravel(), self._offsets, decay)
        committed[self._is_total] = sums[self._kept_steps[self._is_total]]
        self._committed_sums[name] = committed
        return sums

    def export_sums(self) -> PoolSums:
        """Return what the next job starts from."""
        kinds = np.where(self._is_total, EntryKind.RUNNING_TOTAL, EntryKind.STEP)
        pools, ranks = np.divmod(self._cells[self._kept_steps], len(self._times))
        keys = take_keys(self._pool_keys, pools)
        return PoolSums(keys, self._times[ranks], kinds, self._committed_sums)

    def _plan_commit(
        self, ends: IntArray, total_steps: IntArray, was_committed: BoolArray, history_length: int
    ) -> None:
        """Select the steps to store, which precede `ends`, and the rows that they include."""
        schedule, starts, steps = self._schedule, self._offsets[:-1], np.arange(len(self._cells))
        total_steps = np.maximum(total_steps, ends - history_length)
        total_steps[total_steps < starts] = -1
        step_pools = np.repeat(np.arange(len(starts)), np.diff(self._offsets))
        self._kept_steps = steps[(steps >= total_steps[step_pools]) & (steps < ends[step_pools])]
        self._is_total = self._kept_steps == total_steps[step_pools[self._kept_steps]]

        is_due = schedule.has_outcome & ~was_committed
        is_added = is_due & (schedule.is_final | (self._due_steps <= total_steps[self._row_pools]))
        self.is_committed = was_committed | is_added
        self._due_rows = schedule.order[is_due[schedule.order]]
        # A mixed step also has rows that can still be revised, which are not stored.
        is_mixed = np.zeros(len(steps), bool)
        is_mixed[self._due_steps[is_due & ~is_added]] = True
        self._is_mixed = is_mixed[self._kept_steps]
        self._mixed_rows = self._due_rows[:0]
        if self._is_mixed.any():
            self._mixed_rows = schedule.order[
                (is_added & is_mixed[self._due_steps])[schedule.order]
            ]

    def _encode_cells(self, pools: IntArray, times: IntArray | int) -> IntArray:
        return pools * len(self._times) + np.searchsorted(self._times, times)

    def _find_steps(self, pools: IntArray, times: IntArray) -> IntArray:
        """Return the first step of each pool that is not before its time."""
        cells = self._encode_cells(pools, times)
        is_dense = self._cells[-1] == len(self._cells) - 1
        return cells if is_dense else np.searchsorted(self._cells, cells)

    def _load_sums(self, name: str, width: int) -> FloatArray:
        sums = np.zeros((len(self._cells), width))
        if (stored := self._stored.sums.get(name)) is not None:
            np.add.at(sums[:, : stored.shape[1]], self._stored_steps, stored)
        return sums


class PartitionTimeline(Timeline):
    """The timeline of one partition of a table, whose pools have rows in other partitions too.

    It reads `totals`, the sums of the whole table for the stages before `stage`, and exports the
    partition's own sums for that stage. The entries are the same in every stage.
    """

    def __init__(self, totals: PoolSums, schedule: RowSchedule, stage: int) -> None:
        super().__init__(totals, schedule, np.zeros(len(schedule.groups), bool), 1)
        self._stage = stage
        times = FactorizedColumn.factorize(schedule.available)
        self._entries = factorize_rows(
            [FactorizedColumn.factorize(self._row_pools), times], len(times.codes)
        )

    def accumulate_rows(
        self, name: str, width: int, decay: float, add_rows: AddRows, *, stage: int = 0
    ) -> FloatArray:
        if stage == self._stage:
            self._committed_sums[name] = np.zeros((self._entries.count, width))
            add_rows(self._due_rows, self._entries.codes, self._committed_sums[name])
        sums = self._load_sums(name, width)
        _native.accumulate_sums(sums.ravel(), self._offsets, decay)
        return sums

    def export_sums(self) -> PoolSums:
        """Return the sums by due time, followed by an empty step for each cutoff."""
        schedule, due_rows = self._schedule, self._entries.find_first_indices()
        issued_rows = FactorizedColumn.factorize(self.issue_steps).find_first_indices()
        return PoolSums(
            take_keys(self._pool_keys, self._row_pools[np.r_[due_rows, issued_rows]]),
            np.r_[schedule.available[due_rows], schedule.cutoffs.decoded()[issued_rows]],
            np.repeat([EntryKind.DUE_TIME, EntryKind.STEP], [len(due_rows), len(issued_rows)]),
            {
                name: np.pad(sums, [(0, len(issued_rows)), (0, 0)])
                for name, sums in self._committed_sums.items()
            },
        )
