"""From a user's frame, through a state transition, to the frame with its output columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.formatting import format_names
from quasisum._utils.validation import FloatArray
from quasisum.panel import _observe
from quasisum.panel._columns.diagnostics import ColumnError, ColumnWarning, Problem
from quasisum.panel._columns.infer import find_cutoff_column, find_horizon_column
from quasisum.panel._columns.layout import Layout, infer_layout
from quasisum.panel._columns.plausibility import check_inferred_models
from quasisum.panel._columns.profile import profile_columns
from quasisum.panel._issue import IssueOptions, IssueResult, complete_rows, process_rows
from quasisum.panel._outcome_store import InitialOutcomes
from quasisum.panel._outcomes import OutcomeTable, fill_outcomes, is_versioned, read_outcomes
from quasisum.panel._pools.state import Exchange
from quasisum.panel._rows import ForecastRows, KeyColumns, has_cutoff_column, read_keys, read_pairs
from quasisum.panel._settings import CUTOFF, Settings
from quasisum.panel._state import PanelState, create_learners
from quasisum.panel._versions import replay_versions

_STEPS_AHEAD_REMEDY = "pass steps_ahead=h if each was made h rows of its series before its own"


class FrameOptions(NamedTuple):
    """The arguments of one call that select input and output columns."""

    keep_weights: bool = False
    keep_losses: bool = False
    experts: Sequence[str] | None = None


class Partition(NamedTuple):
    """What a backtest on part of a table needs from the other parts."""

    # A frame with the distinct cutoffs and times of the whole table.
    calendar: Any = None
    exchange: Exchange | None = None
    # The state after all earlier cutoffs, if the table is partitioned by time.
    previous: PanelState | None = None


class OperationResult(NamedTuple):
    state: PanelState | None
    frame: Any
    # For the caller to emit before it commits the state.
    warnings: Sequence[Warning] = ()


def backtest(
    native: Any,
    outcomes: Any,
    settings: Settings,
    options: FrameOptions,
    *,
    initial: InitialOutcomes | None = None,
    progress: Callable[[int], object] | None = None,
    partition: Partition | None = None,
) -> OperationResult:
    calendar, exchange, previous = partition or Partition()
    frame = frames.wrap_frame(native)
    outcome_frame = frame if outcomes is None else frames.wrap_frame(outcomes)
    layout = infer_layout(frame, settings, outcome_frame)
    if not len(frame):
        _check_timing_is_stated(frame, settings)
        return OperationResult(previous, _annotate_empty(native, frame, settings, layout, options))
    state, rows = _read_rows(frame, None, settings, layout, previous, options)
    _check_timing_is_stated(frame, settings)
    state = _observe.adopt_initial(state, initial or InitialOutcomes(), rows)
    tables = []
    if outcomes is not None:
        tables = _observe.read_tables(outcome_frame, state, rows)
        is_replay = is_versioned(outcome_frame, settings)
        rows = fill_outcomes(
            rows, [table.keep_latest() for table in tables] if is_replay else tables
        )
    elif settings.config.loss.kind != "density":
        rows = replace(rows, outcomes=read_outcomes(frame, settings, layout.labels))
    mismatch = _observe.describe_unmatched_series(state, rows, tables, is_complete=True)
    if outcomes is not None and np.isnan(rows.outcomes).all():
        detail = f": {mismatch}" if mismatch else ""
        raise ValueError(f"no outcome has the series and time of any forecast{detail}")
    _check_models(state, rows, rows.outcomes, options)

    all_pairs = None if calendar is None else read_pairs(frames.wrap_frame(calendar), settings)[0]
    state, rows = complete_rows(state, rows, all_pairs)
    issue_options = IssueOptions(
        options.keep_weights,
        is_backtest=True,
        calendar=all_pairs,
        progress=progress,
        exchange=exchange,
    )
    if tables and is_versioned(outcome_frame, settings):
        state, result = replay_versions(state, rows, tables, issue_options)
    else:
        state, result = process_rows(state, rows, issue_options)
        state = _store_later_outcomes(state, tables)
    if progress is not None:
        progress(len(frame))
    annotated = _annotate(native, frame, state, result, options)
    return OperationResult(state, annotated, [UserWarning(mismatch)] if mismatch else [])


def issue(
    native: Any,
    cutoff: Any,
    settings: Settings,
    previous: PanelState | None,
    initial: InitialOutcomes,
    options: FrameOptions,
    *,
    may_replace: bool,
) -> OperationResult:
    if settings.time_col is None:
        raise ValueError("a daily job matches outcomes by time, so time_col cannot be None")
    frame = frames.wrap_frame(native)
    layout = previous.layout if previous else infer_layout(frame, settings, None)
    if not len(frame):
        return OperationResult(previous, _annotate_empty(native, frame, settings, layout, options))
    start, rows = _read_rows(frame, cutoff, settings, layout, previous, options)
    _check_models(start, rows, None, options, trusted=layout.experts)
    start, rows = complete_rows(_observe.adopt_initial(start, initial, rows), rows, None)
    state, result = process_rows(start, rows, IssueOptions(options.keep_weights, may_replace))
    annotated = _annotate(native, frame, state, result, options)
    warnings: list[Warning] = [
        UserWarning(
            f"{len(indices)} forecasts, such as {state.describe_row(rows, indices[0])}, are older "
            f"than their weights, which go back revision_window={settings.revision_window} "
            f"cutoffs; {consequence}"
        )
        for indices, consequence in [
            (result.stale_indices, "they were left uncombined"),
            (result.late_replacement_indices, "they replace their rows, with the oldest weights"),
        ]
        if indices
    ]
    if state is start:
        return OperationResult(previous, annotated, warnings)
    joined = state.layout.experts[len(layout.experts) :]
    if previous and joined and _infers_models(settings, options):
        description = f"{format_names(joined)} joined the models"
        warnings.append(ColumnWarning(Problem.NEW_MODELS, description, joined))
    return OperationResult(replace(state, has_incremental_updates=True), annotated, warnings)


def observe(frame: Frame, state: PanelState) -> tuple[PanelState, _observe.Observed, list[Warning]]:
    tables = _observe.read_tables(frame, state, state.rows)
    state, counts = _observe.observe_tables(state, tables)
    if counts.new or counts.revised:
        state.apply_pending_outcomes()  # Reject an invalid outcome now, not in each later job.
    if counts.new or counts.revised or counts.early:
        state = replace(state, has_incremental_updates=True)
    mismatch = _observe.describe_unmatched_series(state, state.rows, tables, is_complete=False)
    return state, counts, [UserWarning(mismatch)] if mismatch else []


def find_model_columns(
    native: Any, settings: Settings, state: PanelState | None, experts: Sequence[str] | None
) -> dict[str, list[str]]:
    frame = frames.wrap_frame(native)
    layout = state.layout if state else infer_layout(frame, settings, frame)
    groups = layout.find_model_columns(frame, settings, experts)
    return {model: list(columns.values()) for model, columns in groups.items()}


def compute_model_losses(
    native: Any, settings: Settings, state: PanelState | None, experts: Sequence[str] | None
) -> FloatArray:
    frame, loss = frames.wrap_frame(native), settings.config.loss
    layout = state.layout if state else infer_layout(frame, settings, frame)
    layout, forecasts = layout.read_forecasts(frame, settings, experts)
    outcomes = None if loss.kind == "density" else read_outcomes(frame, settings, layout.labels)
    return np.column_stack([loss(forecast, outcomes) for forecast in forecasts])


def _read_rows(
    frame: Frame,
    cutoff: Any,
    settings: Settings,
    layout: Layout,
    state: PanelState | None,
    options: FrameOptions,
) -> tuple[PanelState, ForecastRows]:
    _check_output_names(frame, [settings.output_col])
    key_columns, keys, pairs = read_keys(frame, settings, cutoff)
    key_columns.axis.check_span("lag", settings.lag)
    key_columns.axis.check_span("expire", settings.expire)
    if state is None:
        _check_unused_timing_columns(frame, settings, key_columns, options)
    if _infers_models(settings, options):
        layout.warn_on_unread_columns(frame, settings, key_columns.ids)
    layout, forecasts = layout.read_forecasts(frame, settings, options.experts)
    state = state or PanelState.create(settings, key_columns, layout)
    state = replace(
        state.with_layout(layout),
        key_columns=state.key_columns.merge(key_columns, settings),
        backend=str(frame.implementation),
    )
    # A log density is already evaluated at the outcome, so its row needs no other.
    outcomes = np.broadcast_to(
        0.0 if settings.config.loss.kind == "density" else np.nan, len(frame)
    )
    return state, ForecastRows(keys, pairs, forecasts, outcomes)


def _infers_models(settings: Settings, options: FrameOptions) -> bool:
    return settings.experts is None and options.experts is None


def _check_models(
    state: PanelState,
    rows: ForecastRows,
    outcomes: FloatArray | None,
    options: FrameOptions,
    trusted: Sequence[str] = (),
) -> None:
    if _infers_models(state.settings, options):
        check_inferred_models(
            state.layout,
            rows.forecasts,
            outcomes,
            rows.factorize_keys(state.key_columns.ids).codes,
            state.settings.config.loss,
            trusted=trusted,
            describe_row=lambda index: state.describe_row(rows, index),
        )


def _check_timing_is_stated(frame: Frame, settings: Settings) -> None:
    if not settings.is_timing_stated and not has_cutoff_column(frame, settings):
        raise ValueError(
            f"the table has no column {CUTOFF!r}, so a backtest cannot know when the forecasts "
            f"were made; {_STEPS_AHEAD_REMEDY} (1 for one step ahead, 24 for day-ahead hourly "
            "forecasts), or name the column that says so in cutoff_col="
        )


def _check_unused_timing_columns(
    frame: Frame, settings: Settings, key_columns: KeyColumns, options: FrameOptions
) -> None:
    """Reject a frame with no cutoff if another column says when its forecasts were made."""
    is_cutoff_waived = settings.cutoff_col is None or settings.time_col is None
    if key_columns.has_cutoff or is_cutoff_waived or settings.steps_ahead is not None:
        return
    experts = settings.experts or options.experts or ()
    profiles = profile_columns(frame, {*settings.reserved, *experts})
    if name := find_cutoff_column(profiles, has_integer_times=not key_columns.axis.is_dated):
        raise ValueError(
            f"{name!r} seems to say when each forecast was made: pass cutoff_col={name!r}, or "
            f"else {_STEPS_AHEAD_REMEDY}"
        )
    if not settings.lag and (horizon := find_horizon_column(profiles)) and horizon[1] > 1:
        raise ValueError(
            f"{horizon[0]!r} seems to show forecasts made several steps ahead: add a column "
            f"{CUTOFF!r}, or {_STEPS_AHEAD_REMEDY}"
        )


def _store_later_outcomes(state: PanelState, tables: Sequence[OutcomeTable]) -> PanelState:
    """Keep the outcomes after a backtest's last cutoff, for the forecasts that follow it."""
    start = state.group_times.last_cutoff.min()
    later = (table.take(np.flatnonzero(table.times.decoded() > start)) for table in tables)
    return _observe.observe_tables(state, list(filter(len, later)))[0] if tables else state


def _annotate(
    native: Any, frame: Frame, state: PanelState, result: IssueResult, options: FrameOptions
) -> Any:
    settings, layout, losses = state.settings, state.layout, None
    if options.keep_losses:
        # The engine scores only what it learns, which excludes the latest outcomes.
        predictions = result.predictions if layout.labels else result.predictions[:, 0]
        losses = settings.config.loss(predictions, result.outcomes)
    annotated = _add_outputs(frame, settings, layout, result.predictions, losses, result.weights)
    return frames.unwrap_frame(annotated, native)


def _annotate_empty(
    native: Any, frame: Frame, settings: Settings, layout: Layout, options: FrameOptions
) -> Any:
    weights = None
    if options.keep_weights:
        layout = layout.read_forecasts(frame, settings, options.experts)[0]
        weights = create_learners(settings, layout).compute_weights()
    predictions = np.empty((0, layout.forecast_width))
    losses = np.empty(0) if options.keep_losses else None
    annotated = _add_outputs(frame, settings, layout, predictions, losses, weights)
    return frames.unwrap_frame(annotated, native)


def _add_outputs(
    frame: Frame,
    settings: Settings,
    layout: Layout,
    predictions: FloatArray,
    losses: FloatArray | None,
    weights: FloatArray | None,
) -> Frame:
    extras = {} if losses is None else {"loss": losses}
    if weights is not None:
        for expert, *level in np.ndindex(weights.shape[1:]):
            name = "_".join([layout.experts[expert], *(layout.labels[index] for index in level)])
            extras[f"weight_{name}"] = weights[:, expert, *level]
    columns = layout.build_output_columns(frame, settings, predictions)
    for name, values in extras.items():
        columns.append(frames.create_series(f"{settings.output_col}_{name}", values, frame))
    _check_output_names(frame, [column.name for column in columns])
    return frame.with_columns(columns)


def _check_output_names(frame: Frame, names: list[str]) -> None:
    if existing := sorted(set(frame.columns).intersection(names)):
        description = f"the table already has {format_names(existing)}"
        raise ColumnError(Problem.OUTPUT_EXISTS, description, existing)
