"""The state transition that combines new rows.

A backtest and a daily job make the same transition, on the whole table or on one day's rows,
which is why they agree.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quasisum._utils.validation import FloatArray
from quasisum.panel._duplicates import find_replaced_rows, merge_duplicates
from quasisum.panel._factorize import FactorizedColumn, IntArray, take_keys
from quasisum.panel._horizons import CutoffTimePairs
from quasisum.panel._outcomes import add_time, fill_outcomes, find_indices
from quasisum.panel._pools.state import Exchange
from quasisum.panel._rows import ForecastRows
from quasisum.panel._state import GroupTimes, PanelState, RowTimes
from quasisum.panel._times import MAX_TIME, MIN_TIME
from quasisum.panel._timing import compute_group_maxima, find_step_cutoffs, step_back


class IssueOptions(NamedTuple):
    keep_weights: bool = False
    replace: bool = False
    is_backtest: bool = False
    # The pairs of the whole table, if the rows are only a partition of it.
    calendar: CutoffTimePairs | None = None
    progress: Callable[[int], object] | None = None
    # The sums of the whole table, if the rows are only a partition of its pools.
    exchange: Exchange | None = None


class IssueResult(NamedTuple):
    """Arrays with an entry for each new row."""

    predictions: FloatArray
    weights: FloatArray | None
    outcomes: FloatArray
    # The rows that have NaN, because their weights had learned an outcome from after their cutoff.
    stale_indices: Sequence[int] = ()
    # Replacements that are as old, and were combined with the weights of the checkpoint.
    late_replacement_indices: Sequence[int] = ()


class _Batch(NamedTuple):
    """The retained rows, followed by the distinct new rows."""

    rows: ForecastRows
    groups: IntArray
    times: RowTimes
    order: IntArray
    group_sizes: IntArray


def complete_rows(
    state: PanelState, new: ForecastRows, calendar: CutoffTimePairs | None
) -> tuple[PanelState, ForecastRows]:
    """Derive the horizons and cutoffs that a frame has no column for."""
    settings, key_columns = state.settings, state.key_columns
    if not key_columns.has_horizon and settings.horizon_col in state.group_keys:
        if key_columns.has_cutoff:
            horizons, column = state.horizons.assign(
                new.pairs,
                state.rows.pairs if calendar is None else calendar,
                is_dated=key_columns.axis.is_dated,
                is_replay=calendar is not None,
                clock_time=state.clock.time,
            )
            state = dataclasses.replace(state, horizons=horizons)
        else:
            steps = np.array([settings.steps_ahead or 1])
            column = FactorizedColumn(steps, np.zeros(len(new), np.int64))
        new = dataclasses.replace(new, keys={**new.keys, settings.horizon_col: column})
    if settings.steps_ahead is not None:
        new = dataclasses.replace(
            new, pairs=_derive_pairs(state, new, calendar, settings.steps_ahead)
        )
    return state, new


def process_rows(
    state: PanelState, new: ForecastRows, options: IssueOptions
) -> tuple[PanelState, IssueResult]:
    """Combine completed rows, each with the outcomes that were known at its cutoff."""
    state, rows, originals, is_replacement = _stack_rows(state, new, may_replace=options.replace)
    retained_count = len(state.rows)
    # If the timing is unknown, a row of this call may be older than the outcome of another.
    is_timing_known = state.key_columns.has_cutoff or state.settings.is_timing_stated
    if is_timing_known:
        rows = fill_outcomes(rows, state.waiting.tables)
    grouped, groups = state.assign_groups(rows)

    indices, is_stale = None, np.zeros(len(new), bool)
    if retained_count or state.group_count or originals is not None:
        new_cutoffs = new.pairs.cutoffs[new.pairs.codes]
        is_stale = new_cutoffs < grouped.group_times.learned_until[groups[retained_count:]]
        active, indices = _select_active_rows(retained_count, originals, is_stale & ~is_replacement)
        if len(active) < len(rows):
            rows, groups = rows.take(active), groups[active]
    times = grouped.compute_row_times(rows, options.calendar)
    group_sizes = np.bincount(groups, minlength=grouped.group_count)
    batch = _Batch(rows, groups, times, grouped.sort_rows(rows, groups), group_sizes)
    advanced, predictions, weights = _run_batch(
        _advance_times(grouped, batch, options), batch, options
    )
    if not is_timing_known:
        advanced = dataclasses.replace(
            advanced, rows=fill_outcomes(advanced.rows, state.waiting.tables)
        )
    result = _gather_results(predictions, weights, rows.outcomes, indices)._replace(
        late_replacement_indices=np.flatnonzero(is_stale & is_replacement).tolist()
    )
    return (state if len(rows) == retained_count else advanced), result


def _derive_pairs(
    state: PanelState, new: ForecastRows, calendar: CutoffTimePairs | None, steps_ahead: int
) -> CutoffTimePairs:
    """Set each row's cutoff to the time `steps_ahead` rows back in its series."""
    retained, ids = state.rows, state.key_columns.ids
    rows = dataclasses.replace(retained, forecasts=[]).stack(dataclasses.replace(new, forecasts=[]))
    times = rows.pairs.factorize_times()
    all_times = times.values if calendar is None else np.union1d(times.values, calendar.times)
    cutoffs = find_step_cutoffs(rows.factorize_keys(ids), times, all_times, steps_ahead)
    cutoffs, new_times = cutoffs[len(retained) :], new.pairs.times[new.pairs.codes]
    if len(retained):
        # A series that shares weights can return after the checkpoint has passed its last row.
        grouped, groups = state.assign_groups(new)
        stale = np.flatnonzero(cutoffs < grouped.group_times.learned_until[groups])
        cutoffs[stale] = step_back(all_times, new_times[stale], steps_ahead)
        # A row that is issued again keeps its cutoff, by which it is recognized.
        source, queries = (
            add_time({name: part.keys[name] for name in ids}, part.pairs.factorize_times())
            for part in (retained, new)
        )
        indices = find_indices(source, len(retained), queries, len(new))
        cutoffs = np.where(
            indices < 0, cutoffs, retained.pairs.cutoffs[retained.pairs.codes[indices]]
        )
    return CutoffTimePairs.factorize(cutoffs, new_times)


def _stack_rows(
    state: PanelState, new: ForecastRows, *, may_replace: bool
) -> tuple[PanelState, ForecastRows, IntArray | None, NDArray[np.bool_]]:
    """Drop the retained rows that new ones replace, and stack the new rows below the others.

    Also return the originals of `merge_duplicates`, and which new rows are replacements.
    """
    retained_count = len(state.rows)
    rows, originals = merge_duplicates(state, state.rows.stack(new))
    is_replacement = np.zeros(len(new), bool)
    if originals is not None:
        replaced = find_replaced_rows(state, rows, originals, may_replace=may_replace)
        if len(replaced):
            is_replacement = np.isin(originals[retained_count:], replaced)
            state = state.take_rows(np.setdiff1d(np.arange(retained_count), replaced))
            new = dataclasses.replace(new, outcomes=rows.outcomes[retained_count:])
            state, rows, originals, _ = _stack_rows(state, new, may_replace=False)
    return state, rows, originals, is_replacement


def _select_active_rows(
    retained_count: int, originals: IntArray | None, is_skipped: NDArray[np.bool_]
) -> tuple[IntArray, IntArray]:
    """Return the rows to run, and each new row's index among them.

    A repeated row has the index of its original. Any other new row that is skipped has -1.
    """
    all_indices = np.arange(retained_count + len(is_skipped))
    originals = all_indices if originals is None else originals
    is_active = originals == all_indices
    is_active[retained_count:] &= ~is_skipped
    active = np.flatnonzero(is_active)
    indices = np.full(len(all_indices), -1)
    indices[active] = np.arange(len(active))
    return active, indices[originals[retained_count:]]


def _advance_times(state: PanelState, batch: _Batch, options: IssueOptions) -> PanelState:
    """Move the clock, and the checkpoint time of each group that has new rows.

    Both follow the cutoffs of this call, so a misdated row of an earlier call has no effect.
    """
    retained_count, previous, pairs = len(state.rows), state.group_times, batch.rows.pairs
    if retained_count == len(batch.rows):
        return state
    new_cutoffs = batch.times.cutoffs[retained_count:] if retained_count else pairs.cutoffs
    clock = state.clock.advance(state.rows.pairs.cutoffs, new_cutoffs)

    # Runs of one group and cutoff in the order of issue. New rows may be anywhere in a run.
    cutoffs = batch.times.cutoffs[batch.order]
    group_ends = np.cumsum(batch.group_sizes)
    is_run_start = np.r_[True, cutoffs[1:] != cutoffs[:-1], True]
    is_run_start[group_ends] = True
    run_starts = np.flatnonzero(is_run_start)
    first_indices = np.r_[0, group_ends[:-1]]
    last_indices = group_ends - 1
    if retained_count:
        new_indices = np.flatnonzero(batch.order >= retained_count)
        new_groups = batch.groups[batch.order[new_indices]]
        last_indices = compute_group_maxima(new_indices, new_groups, state.group_count)
    groups = np.flatnonzero(last_indices >= first_indices)
    runs = np.searchsorted(run_starts, last_indices[groups], side="right") - 1
    runs -= state.settings.revision_window
    starts = run_starts[np.maximum(runs, 0)]
    checkpoints = np.where(
        (runs >= 0) & (starts >= first_indices[groups]), cutoffs[starts], MIN_TIME
    )

    checkpoint, last_cutoff, clock_offset = (
        ticks.copy() for ticks in (previous.checkpoint, previous.last_cutoff, previous.clock_offset)
    )
    checkpoint[groups] = np.maximum(checkpoint[groups], checkpoints)
    last_cutoff[groups] = np.minimum(cutoffs[last_indices[groups]], clock.time)
    # In a backtest, a series that ends early is discontinued rather than behind.
    clock_offset[groups] = 0 if options.is_backtest else clock.time - last_cutoff[groups]
    group_times = GroupTimes(checkpoint, previous.learned_until, last_cutoff, clock_offset)
    return dataclasses.replace(state, clock=clock, group_times=group_times)


def _run_batch(
    state: PanelState, batch: _Batch, options: IssueOptions
) -> tuple[PanelState, FloatArray, FloatArray | None]:
    """Run up to the checkpoint times, which gives the learners to store, and then the rest."""
    rows, groups, times, order, group_sizes = batch
    retained_count, checkpoints = len(state.rows), state.group_times.checkpoint[groups]
    is_issued = np.zeros(len(rows), bool)
    is_issued[:retained_count] = True
    records = None
    if retained_count:
        records = np.pad(state.records, [(0, len(rows) - retained_count), (0, 0)])
    is_before_checkpoint = times.cutoffs <= checkpoints
    is_final = (times.available <= checkpoints) & ~np.isnan(rows.outcomes)
    is_kept = ~is_final
    is_recorded = is_kept if state.pools is None else np.ones(len(rows), bool)
    later_counts = np.bincount(groups[~is_before_checkpoint], minlength=state.group_count)
    first = state.run_rows(
        rows,
        times,
        order[is_before_checkpoint[order]],
        group_sizes - later_counts,
        until=state.group_times.checkpoint,
        records=records,
        issued=is_issued,
        keeps_record=is_recorded,
        keep_weights=options.keep_weights,
        progress=options.progress,
    )
    assert first.records is not None
    # A final row has been learned unless no expert was awake.
    is_learned = ~np.isnan(first.predictions[:, 0])
    state = _record_final_rows(
        dataclasses.replace(state, learners=first.learners), batch, is_final, is_learned
    )

    kept = order[is_kept[order]]
    kept_rows, was_retained = rows.take(kept), is_issued[kept]
    kept_records = first.records[np.searchsorted(np.flatnonzero(is_recorded), kept)]
    kept_records[was_retained] = state.records[kept[was_retained]].reshape(
        -1, kept_records.shape[1]
    )
    # Learning every outcome also rejects an invalid one now, rather than in each later job.
    second = state.run_rows(
        kept_rows,
        times.take(kept),
        np.arange(len(kept)),
        np.bincount(groups[kept], minlength=state.group_count),
        until=MAX_TIME,
        records=kept_records,
        issued=was_retained | is_before_checkpoint[kept],
        keeps_record=np.ones(len(kept), bool),
        keep_weights=options.keep_weights,
    )
    assert second.records is not None
    first.predictions[kept] = second.predictions
    if first.weights is not None and second.weights is not None:
        is_after_checkpoint = ~is_before_checkpoint[kept]
        first.weights[kept[is_after_checkpoint]] = second.weights[is_after_checkpoint]
    predictions, weights = first.predictions, first.weights
    if state.pools is not None:
        first.records[kept] = second.records
        pools, combination = state.combine_rows(
            rows,
            groups,
            times,
            order,
            records=first.records,
            is_final=is_final,
            exchange=options.exchange,
        )
        state = dataclasses.replace(state, pools=pools.take_rows(kept))
        predictions = combination.records[:, : predictions.shape[1]].copy()
        weights = None if weights is None else combination.compute_row_weights(weights)
    arrival_times = np.full(len(kept), MIN_TIME)
    arrival_times[was_retained] = state.arrival_times[kept[was_retained]]
    state = dataclasses.replace(
        state, rows=kept_rows, records=second.records, arrival_times=arrival_times
    )
    return _drop_expired_rows(state, groups[kept], times.due[kept]), predictions, weights


def _record_final_rows(
    state: PanelState, batch: _Batch, is_final: NDArray[np.bool_], is_learned: NDArray[np.bool_]
) -> PanelState:
    """Record what remains of the rows that the checkpoint has passed."""
    rows, previous = batch.rows, state.group_times
    if not is_final.any():
        return state
    learned_times = np.where(is_learned & is_final, batch.times.due, MIN_TIME)
    latest = compute_group_maxima(learned_times, batch.groups, state.group_count)
    group_times = dataclasses.replace(
        previous, learned_until=np.maximum(previous.learned_until, latest)
    )

    is_final_pair = np.zeros(len(rows.pairs.times), bool)
    is_final_pair[rows.pairs.codes[is_final]] = True
    oldest_time = np.unique(rows.pairs.times[is_final_pair])[-len(state.checksums.times) :][0]
    recent = np.flatnonzero(is_final & (rows.pairs.times >= oldest_time)[rows.pairs.codes])
    checksums = state.checksums.add(
        take_keys({name: rows.keys[name] for name in state.outcome_columns}, recent),
        rows.pairs.take(recent).factorize_times(),
        rows.outcomes[recent],
    )
    return dataclasses.replace(state, group_times=group_times, checksums=checksums)


def _drop_expired_rows(state: PanelState, groups: IntArray, due_times: IntArray) -> PanelState:
    if state.settings.expire is None:
        return state
    pending = np.flatnonzero(np.isnan(state.rows.outcomes))
    deadlines = state.key_columns.axis.add_span(due_times[pending], state.settings.expire)
    is_kept = np.ones(len(state.rows), bool)
    is_kept[pending] = (
        deadlines + state.group_times.clock_offset[groups[pending]] >= state.clock.time
    )
    return state if is_kept.all() else state.take_rows(np.flatnonzero(is_kept))


def _gather_results(
    predictions: FloatArray,
    weights: FloatArray | None,
    outcomes: FloatArray,
    indices: IntArray | None,
) -> IssueResult:
    if indices is None:
        return IssueResult(predictions, weights, outcomes)
    is_active = indices >= 0

    def gather(values: FloatArray) -> FloatArray:
        gathered = np.full((len(is_active), *values.shape[1:]), np.nan)
        gathered[is_active] = values[indices[is_active]]
        return gathered

    weights = None if weights is None else gather(weights)
    return IssueResult(
        gather(predictions), weights, gather(outcomes), np.flatnonzero(~is_active).tolist()
    )
