"""What a panel stores: its learners at a checkpoint, and the rows since.

The checkpoint of a group lies `revision_window` cutoffs behind its latest. Every later weight is
computed by replaying the updates of the retained rows, from the records of what was issued. A
revised outcome therefore only has to be written to its rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from quasisum import _native, rules
from quasisum._engine.config import LearnerConfig
from quasisum._engine.grouped import GroupedLearners, GroupedRunResult
from quasisum._utils.validation import FloatArray
from quasisum.panel._columns.layout import Layout
from quasisum.panel._factorize import (
    FactorizedColumn,
    IntArray,
    Keys,
    factorize_rows,
    stack_keys,
    take_keys,
)
from quasisum.panel._horizons import CutoffTimePairs, Horizons
from quasisum.panel._outcome_store import OutcomeChecksums, WaitingOutcomes
from quasisum.panel._pools.combiner import Combination
from quasisum.panel._pools.state import Exchange, PoolState, build_pool_spec
from quasisum.panel._pools.timeline import BoolArray, RowSchedule
from quasisum.panel._rows import ForecastRows, KeyColumns
from quasisum.panel._settings import Settings
from quasisum.panel._times import MAX_TIME, MIN_TIME
from quasisum.panel._timing import Clock, compute_due_times


@dataclass(frozen=True)
class GroupTimes:
    """Arrays of ticks with an entry for each group of rows that share weights."""

    # The learners have learned exactly the outcomes that were due by this cutoff.
    checkpoint: IntArray
    # The due time of the latest of those. An earlier cutoff can no longer be combined.
    learned_until: IntArray
    # The latest cutoff of the last call that had rows for the group.
    last_cutoff: IntArray
    # How far the group then ran behind the table's clock.
    clock_offset: IntArray

    @classmethod
    def create(cls, group_count: int) -> GroupTimes:
        never = np.full(group_count, MIN_TIME)
        return cls(never, never, never, np.zeros(group_count, np.int64))

    def extend(self, group_count: int, order: IntArray) -> GroupTimes:
        """Append new groups up to `group_count`, and put all in the given order."""
        new = GroupTimes.create(group_count - len(self.checkpoint))
        names = (entry.name for entry in fields(self))
        return GroupTimes(
            *(np.r_[getattr(self, name), getattr(new, name)][order] for name in names)
        )


@dataclass(frozen=True)
class RowTimes:
    """Arrays of ticks with an entry for each row."""

    cutoffs: IntArray
    # The earliest cutoff that may learn the outcome.
    due: IntArray
    # The same, but later for an outcome that arrived after that cutoff was issued.
    available: IntArray

    def take(self, indices: IntArray) -> RowTimes:
        return RowTimes(self.cutoffs[indices], self.due[indices], self.available[indices])


@dataclass(frozen=True)
class PanelState:
    """An immutable snapshot. The groups are sorted by key.

    A group has one learner. With `pools`, it is one series and horizon, and its learner's record is
    an input of the pools, which make the prediction.
    """

    settings: Settings
    key_columns: KeyColumns
    layout: Layout
    learners: GroupedLearners
    group_keys: Keys
    group_times: GroupTimes
    # The rows that the checkpoint has not learned, with the engine's record of each.
    rows: ForecastRows
    records: FloatArray
    # For each row, the first cutoff after its outcome arrived; MIN_TIME if it came with the row.
    arrival_times: IntArray
    pools: PoolState | None = None
    horizons: Horizons = field(default_factory=Horizons)
    clock: Clock = field(default_factory=Clock)
    waiting: WaitingOutcomes = field(default_factory=WaitingOutcomes)
    checksums: OutcomeChecksums = field(default_factory=OutcomeChecksums)
    backend: str = ""  # The library of the last frame.
    has_incremental_updates: bool = False

    @classmethod
    def create(cls, settings: Settings, key_columns: KeyColumns, layout: Layout) -> PanelState:
        empty = np.empty(0, np.int64)
        learners, pools = create_learners(settings, layout), None
        group_names = key_columns.list_group_columns(settings)
        if spec := build_pool_spec(settings, key_columns, learners.config):
            by, ids = settings.by or (), key_columns.ids
            scorers = create_scorers(settings, layout)
            pools = PoolState.create(spec, by, ids, settings.horizon_col, scorers)
            group_names = tuple(pools.starts.keys)
        elif settings.by is not None and not key_columns.separates_rows(settings):
            config = settings.config.with_shared_weights(layout.forecast_width)
            learners = create_learners(replace(settings, config=config), layout)
        row_names = (*key_columns.list_outcome_columns(settings), *group_names)
        rows = ForecastRows(
            dict.fromkeys(row_names, FactorizedColumn.factorize(empty)),
            CutoffTimePairs.factorize(empty, empty),
            [layout.build_missing_forecasts(0)] * len(layout.experts),
            np.empty(0),
        )
        return cls(
            settings,
            key_columns,
            layout,
            learners,
            group_keys={name: rows.keys[name] for name in group_names},
            group_times=GroupTimes.create(0),
            rows=rows,
            records=np.empty((0, 0)),
            arrival_times=empty,
            pools=pools,
        )

    @property
    def group_count(self) -> int:
        return len(self.group_times.checkpoint)

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        return self.key_columns.list_outcome_columns(self.settings)

    def describe_row(self, rows: ForecastRows, index: int) -> str:
        return rows.describe_row(self.settings, self.key_columns, index)

    def take_rows(self, indices: IntArray) -> PanelState:
        return replace(
            self,
            rows=self.rows.take(indices),
            records=self.records[indices],
            arrival_times=self.arrival_times[indices],
            pools=self.pools and self.pools.take_rows(indices),
        )

    def map_learners(self, transform: Callable[[GroupedLearners], GroupedLearners]) -> PanelState:
        """Change the groups or the experts of the learners, and of the pools' scorers."""
        pools = self.pools and replace(self.pools, scorers=transform(self.pools.scorers))
        return replace(self, learners=transform(self.learners), pools=pools)

    def with_layout(self, layout: Layout) -> PanelState:
        """Add new experts, as asleep in every row so far."""
        new_count = len(layout.experts) - len(self.layout.experts)
        if not new_count:
            return self
        forecasts = (
            self.rows.forecasts + [layout.build_missing_forecasts(len(self.rows))] * new_count
        )
        state = self.map_learners(lambda learners: learners.with_experts(len(layout.experts)))
        return replace(state, layout=layout, rows=replace(self.rows, forecasts=forecasts))

    def assign_groups(self, rows: ForecastRows) -> tuple[PanelState, IntArray]:
        """Add a learner for each new group key, and return each row's group."""
        old_count = self.group_count
        keys = stack_keys(self.group_keys, {name: rows.keys[name] for name in self.group_keys})
        groups = factorize_rows(keys.values(), old_count + len(rows))
        old_groups, row_groups = groups.codes[:old_count], groups.codes[old_count:]
        if np.array_equal(old_groups, np.arange(groups.count)):
            return self, row_groups
        state = self.map_learners(lambda learners: learners.with_groups(groups.count))
        group_times = GroupTimes.create(groups.count)
        if old_count:
            order = np.argsort(np.r_[old_groups, np.setdiff1d(np.arange(groups.count), old_groups)])
            state = state.map_learners(lambda learners: learners.take_groups(order))
            group_times = self.group_times.extend(groups.count, order)
        group_keys = take_keys(keys, groups.find_first_indices())
        return replace(state, group_times=group_times, group_keys=group_keys), row_groups

    def compute_row_times(
        self, rows: ForecastRows, calendar: CutoffTimePairs | None = None
    ) -> RowTimes:
        """Return the times of rows that begin with the retained ones."""
        pairs, retained_count = rows.pairs, len(self.rows)
        max_cutoff = self.clock.last_cutoff
        if calendar is not None:
            max_cutoff = MAX_TIME
        elif len(rows) > retained_count:
            max_cutoff = pairs.cutoffs[pairs.codes[retained_count:].max()]
        axis, lag = self.key_columns.axis, self.settings.lag
        # An explicit lag of 0 states that each outcome is known at its time.
        is_immediate = self.settings.has_explicit_lag and not lag
        due = compute_due_times(
            pairs,
            axis,
            lag,
            max(max_cutoff, self.clock.time),
            calendar,
            infer_periods=self.key_columns.has_cutoff and not is_immediate,
        )
        available = due = due[pairs.codes]
        if retained_count:
            available = np.r_[
                np.maximum(due[:retained_count], self.arrival_times), due[retained_count:]
            ]
        return RowTimes(pairs.cutoffs[pairs.codes], due, available)

    def sort_rows(self, rows: ForecastRows, groups: IntArray) -> IntArray:
        """Return the order of issue: by group, cutoff, time and series."""
        keys = [groups, rows.pairs.codes]
        if not set(self.key_columns.ids) <= set(self.group_keys):
            keys.append(rows.factorize_keys(self.key_columns.ids).codes)
        return _native.group_rows(keys, 1, self.settings.threads)[0]

    def apply_pending_outcomes(self) -> GroupedLearners:
        """Return the learners after every known outcome. Raises if the loss rejects one."""
        if not len(self.rows):
            return self.learners
        groups = self.assign_groups(self.rows)[1]
        return self.run_rows(
            self.rows,
            self.compute_row_times(self.rows),
            self.sort_rows(self.rows, groups),
            np.bincount(groups, minlength=self.group_count),
            until=MAX_TIME,
            records=self.records,
            issued=np.ones(len(self.rows), bool),
        ).learners

    def combine_rows(
        self,
        rows: ForecastRows,
        groups: IntArray,
        times: RowTimes,
        order: IntArray,
        *,
        records: FloatArray,
        is_final: BoolArray,
        exchange: Exchange | None = None,
    ) -> tuple[PoolState, Combination]:
        """Run the pools on rows that begin with the retained ones, and score the final rows."""
        assert self.pools is not None
        schedule = RowSchedule(
            self.group_keys,
            self.group_times.checkpoint,
            groups,
            rows.pairs.factorize_cutoffs(),
            times.available,
            ~np.isnan(rows.outcomes),
            is_final,
            order,
        )
        threads = self.settings.threads
        pools, combination = self.pools.combine_rows(rows, schedule, records, threads, exchange)
        scorers = (
            replace(self, learners=pools.scorers)
            .run_rows(
                rows,
                times,
                order[is_final[order]],
                np.bincount(groups[is_final], minlength=self.group_count),
                until=MAX_TIME,
                records=pools.records[:, : self.layout.forecast_width],
                issued=np.ones(len(rows), bool),
            )
            .learners
        )
        return replace(pools, scorers=scorers), combination

    def combine_pending_rows(self) -> tuple[PoolState, Combination]:
        """Return the pools after every known outcome."""
        rows, groups = self.rows, self.assign_groups(self.rows)[1]
        times, order = self.compute_row_times(rows), self.sort_rows(rows, groups)
        is_final = np.ones(len(rows), bool)
        return self.combine_rows(
            rows, groups, times, order, records=self.records, is_final=is_final
        )

    def run_rows(
        self,
        rows: ForecastRows,
        times: RowTimes,
        order: IntArray,
        group_sizes: IntArray,
        *,
        until: IntArray | int,
        **options: Any,
    ) -> GroupedRunResult:
        """Run the rows in `order` from the checkpoint, in one call of the engine."""
        issued_at, due_at = times.cutoffs, times.available
        if times.available is not times.due and (times.available != times.due).any():
            # Outcomes that arrived together are learned in order of due time, so use ranks.
            columns = [FactorizedColumn.factorize(ticks) for ticks in (times.available, times.due)]
            ranks = factorize_rows(columns, len(rows))
            sorted_times = times.available[ranks.find_first_indices()]
            issued_at = np.searchsorted(sorted_times, issued_at, side="right") - 1
            until = np.searchsorted(sorted_times, until, side="right") - 1
            due_at = ranks.codes
        try:
            return self.learners.run_groups(
                rows.forecasts,
                rows.outcomes,
                rows=order,
                offsets=np.r_[0, np.cumsum(group_sizes)],
                issued_at=issued_at,
                due_at=due_at,
                until=until,
                **options,
            )
        except _native.InputError as error:
            if error.row is None:
                raise
            experts, target = self.layout.experts, self.settings.target_col
            name = target if error.expert is None else experts[error.expert]
            location = self.describe_row(rows, error.row)
            raise ValueError(f"{name!r} at {location}: {error.reason}") from None


def create_learners(settings: Settings, layout: Layout) -> GroupedLearners:
    prior = None if settings.prior is None else np.array(settings.prior)
    return GroupedLearners(
        settings.config, len(layout.experts), layout.forecast_width, prior, settings.threads
    )


def create_scorers(settings: Settings, layout: Layout) -> GroupedLearners:
    """Return learners that only total the costs of the predictions that they replay."""
    config = LearnerConfig(settings.config.loss, settings.config.generator, rules.Mean())
    return create_learners(replace(settings, config=config), layout)
