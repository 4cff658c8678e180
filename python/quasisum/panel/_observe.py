"""The state transition that takes in outcomes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quasisum._inputs.frames import Frame
from quasisum.panel import _outcomes
from quasisum.panel._columns.layout import list_outcome_classes
from quasisum.panel._factorize import IntArray, Keys, factorize_rows
from quasisum.panel._outcome_store import InitialOutcomes, WaitingOutcomes
from quasisum.panel._outcomes import OutcomeTable
from quasisum.panel._rows import ForecastRows, describe_key
from quasisum.panel._settings import Settings
from quasisum.panel._state import PanelState
from quasisum.panel._times import MIN_TIME, check_time_kind
from quasisum.panel._timing import compute_group_maxima

_MAX_REPORTED_SERIES = 3


class Observed(NamedTuple):
    """The number of distinct outcomes of each kind in a call of `Panel.observe`."""

    new: int = 0
    """Matched to forecasts that were waiting for them."""
    repeated: int = 0
    """Observed before, with the same value."""
    revised: int = 0
    """Observed before with another value, which they replaced."""
    ignored: int = 0
    """For a past time with no forecast on record: never forecast, expired, or very old."""
    early: int = 0
    """Stored until their forecasts are issued."""
    too_late: int = 0
    """Revisions that were not applied, because `revision_window` had passed."""


def read_tables(frame: Frame, state: PanelState, rows: ForecastRows) -> list[OutcomeTable]:
    """Read and validate outcomes for forecasts with the keys of `rows`."""
    kind = state.key_columns.axis.kind
    tables, _ = _outcomes.read_outcome_tables(
        frame, state.settings, state.outcome_columns, state.layout.labels, kind
    )
    return [_conform_table(table, state, rows) for table in tables]


def observe_tables(
    state: PanelState, tables: Sequence[OutcomeTable]
) -> tuple[PanelState, Observed]:
    """Write outcomes to their rows, and store those that a later forecast may need."""
    groups = state.assign_groups(state.rows)[1]
    waiting = state.waiting.start_job(state.clock.time).filter_rows(
        lambda table: _is_recent(state, groups, table) & ~_is_expired(state, table)
    )
    state, counts = replace(state, waiting=waiting), np.zeros(len(Observed._fields), np.int64)
    for table in tables:
        state, table_counts = _observe_table(state, groups, table.keep_latest())
        counts += table_counts
    return state, Observed(*counts.tolist())


def observe_initial(
    initial: InitialOutcomes, frame: Frame, settings: Settings
) -> tuple[InitialOutcomes, Observed]:
    """Store the outcomes that arrive before the first forecast."""
    labels = tuple(dict.fromkeys([*initial.class_labels, *list_outcome_classes(frame, settings)]))
    key_names = (*settings.id_cols, *[settings.horizon_col] * settings.match_horizon)
    tables, kind = _outcomes.read_outcome_tables(
        frame, settings, key_names, labels, initial.time_kind
    )
    waiting, counts = initial.waiting, np.zeros(len(Observed._fields), np.int64)
    for all_versions in tables:
        _outcomes.check_no_conflicts(all_versions, settings, labels, kind)
        table = all_versions.keep_latest()
        is_stored, previous = np.ones(len(table), bool), waiting.find_values(table)
        _check_finite(table, is_stored, settings, kind)
        early, repeated = int(np.isnan(previous).sum()), int((previous == table.values).sum())
        counts += Observed(repeated=repeated, revised=len(table) - early - repeated, early=early)
        waiting = waiting.update(table, is_stored)
    return InitialOutcomes(waiting, kind, labels), Observed(*counts.tolist())


def adopt_initial(state: PanelState, initial: InitialOutcomes, rows: ForecastRows) -> PanelState:
    """Move the outcomes that were observed before the first forecast into a new state."""
    if not initial.waiting.tables:
        return state
    try:
        waiting = _convert_initial(state, initial, rows)
    except (TypeError, ValueError) as error:
        error.add_note("This concerns outcomes observed before any forecast; fresh() drops them.")
        raise
    return replace(state, waiting=waiting, has_incremental_updates=True)


def _convert_initial(
    state: PanelState, initial: InitialOutcomes, rows: ForecastRows
) -> WaitingOutcomes:
    settings, waiting = state.settings, WaitingOutcomes()
    check_time_kind(
        settings.time_col,
        str(initial.time_kind),
        state.key_columns.axis.kind,
    )
    for stored in initial.waiting.tables:
        table = _conform_table(stored, state, rows, initial.class_labels).keep_latest()
        if initial.class_labels:
            used, codes = np.unique(table.values.astype(np.int64), return_inverse=True)
            labels = [initial.class_labels[index] for index in used]
            indices = _outcomes.encode_classes(labels, state.layout.labels, settings)
            table = replace(table, values=indices[codes].astype(np.float64))
        waiting = waiting.update(table, np.ones(len(table), bool))
    return waiting


def describe_unmatched_series(
    state: PanelState, rows: ForecastRows, tables: Sequence[OutcomeTable], *, is_complete: bool
) -> str | None:
    """Return a warning about series that have no outcome, although `tables` cover their times.

    Unless the tables are `is_complete`, only outcomes of an unknown series point to a mismatch.
    """
    ids = {name: rows.keys[name] for name in state.key_columns.ids}
    if not ids or not tables or not (is_known := ~np.isnan(rows.outcomes)).size or is_known.all():
        return None
    series = factorize_rows(ids.values(), len(rows))
    is_unmatched = np.zeros(series.count, bool)
    latest_time = max(table.times.values[-1] for table in tables)
    is_unmatched[series.codes[(rows.pairs.times <= latest_time)[rows.pairs.codes]]] = True
    is_unmatched[series.codes[is_known]] = False
    if not is_unmatched.any():
        return None
    table = tables[-1]
    unknown = np.flatnonzero(_outcomes.find_indices(ids, len(rows), table.keys, len(table)) < 0)
    if not is_complete and not len(unknown):
        return None
    examples = series.find_first_indices()[is_unmatched][:_MAX_REPORTED_SERIES]
    message = (
        f"{is_unmatched.sum()} of {series.count} series match no outcome and are not scored, such "
        f"as {' and '.join(describe_key(state.settings, ids, index) for index in examples)}"
    )
    if len(unknown):
        message += (
            f"; the outcomes have {describe_key(state.settings, table.keys, int(unknown[0]))}"
        )
        message += ", which has no forecasts"
    return f"{message}; check that both tables spell the ids and times alike"


def _conform_table(
    table: OutcomeTable, state: PanelState, rows: ForecastRows, labels: Sequence[str] = ()
) -> OutcomeTable:
    settings, kind = state.settings, state.key_columns.axis.kind
    table = _outcomes.complete_keys(table, rows, state.outcome_columns, settings)
    _outcomes.check_no_conflicts(table, settings, labels or state.layout.labels, kind)
    return table


def _observe_table(
    state: PanelState, groups: IntArray, table: OutcomeTable
) -> tuple[PanelState, Observed]:
    """Apply a table that has one row for each outcome. `groups` has each retained row's group."""
    rows, last_cutoffs = state.rows, state.group_times.last_cutoff[groups]
    indices = table.find_matches(rows.keys, rows.pairs.factorize_times())
    outcomes = np.where(indices >= 0, table.values[indices], rows.outcomes)
    is_filled = (indices >= 0) & np.isnan(rows.outcomes)

    def mark_outcomes(is_selected_row: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.bincount(indices[is_selected_row], minlength=len(table)) > 0

    is_matched = mark_outcomes(indices >= 0)
    is_final, is_same_as_final = state.checksums.compare(table)
    # A table with fewer keys also serves rows that no retained row shares its outcome with.
    is_partial = len(table.keys) < len(state.outcome_columns)
    is_stored = (is_partial | ~is_matched) & ~is_final & _is_recent(state, groups, table)
    _check_finite(table, is_stored, state.settings, state.key_columns.axis.kind)
    previous = state.waiting.find_values(table)
    is_early = table.times.decoded() > _find_series_maxima(rows.keys, last_cutoffs, table)
    conditions = [
        ("new", mark_outcomes(is_filled)),
        ("revised", mark_outcomes((indices >= 0) & (outcomes != rows.outcomes))),
        ("repeated", is_matched | is_same_as_final),
        ("too_late", is_final),
        ("ignored", ~is_early),
        ("repeated", previous == table.values),
        ("revised", ~np.isnan(previous)),
        ("early", is_early),
    ]
    kinds = np.select(
        [mask for _, mask in conditions], [Observed._fields.index(name) for name, _ in conditions]
    )
    state = replace(
        state,
        rows=replace(rows, outcomes=outcomes),
        arrival_times=np.where(is_filled, last_cutoffs + 1, state.arrival_times),
        waiting=state.waiting.update(table, is_stored),
    )
    return state, Observed(*np.bincount(kinds, minlength=len(Observed._fields)).tolist())


def _find_series_maxima(row_keys: Keys, row_ticks: IntArray, table: OutcomeTable) -> IntArray:
    """Return the latest tick among the rows of each outcome's series, or MIN_TIME."""
    row_codes, table_codes, count = _outcomes.factorize_together(
        row_keys, len(row_ticks), table.keys, len(table)
    )
    return compute_group_maxima(row_ticks, row_codes, count)[table_codes]


def _compute_report_times(state: PanelState, table: OutcomeTable) -> IntArray:
    """Return the earliest cutoff that knows each distinct time of the table."""
    return state.key_columns.axis.compute_report_times(table.times.values, state.settings.lag)


def _is_recent(state: PanelState, groups: IntArray, table: OutcomeTable) -> NDArray[np.bool_]:
    """Return which outcomes are due after the checkpoint of their series."""
    checkpoints = _find_series_maxima(state.rows.keys, state.group_times.checkpoint[groups], table)
    return _compute_report_times(state, table)[table.times.codes] > checkpoints


def _is_expired(state: PanelState, table: OutcomeTable) -> NDArray[np.bool_]:
    if state.settings.expire is None or state.clock.time == MIN_TIME:
        return np.zeros(len(table), bool)
    axis = state.key_columns.axis
    deadlines = axis.add_span(_compute_report_times(state, table), state.settings.expire)
    # An outcome stays until the job after its own, whatever its time.
    is_from_earlier_job = table.versions < state.waiting.job_count
    return (deadlines < state.clock.time)[table.times.codes] & is_from_earlier_job


def _check_finite(
    table: OutcomeTable, is_stored: NDArray[np.bool_], settings: Settings, time_kind: str
) -> None:
    """Reject now what would otherwise make a later `issue` fail."""
    if len(invalid := np.flatnonzero(is_stored & np.isinf(table.values))):
        location = _outcomes.describe_outcome(table, settings, time_kind, int(invalid[0]))
        raise ValueError(
            f"{settings.target_col!r} at {location}: an outcome must be finite or missing, "
            f"got {table.values[invalid[0]]}"
        )
