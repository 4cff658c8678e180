"""Model output through the parts of a panel, to the ensemble."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.diagnostics import emit_warning
from quasisum._utils.formatting import format_names
from quasisum.hub import _task_ids
from quasisum.hub._forecasts import Forecasts
from quasisum.hub._labels import normalize_label
from quasisum.hub._model_output import Ensemble, ModelOutput, TaskGroup
from quasisum.hub._parts import HubOptions, Part, PartRegistry
from quasisum.hub._target_data import TargetData
from quasisum.hub._task_ids import TaskColumns
from quasisum.panel._factorize import IntArray
from quasisum.panel._times import parse_times

# Takes a wide table and its models, and returns the table with the combined columns.
type CombineFunction = Callable[[Frame, list[str]], Any]

_TASK_INDEX_COLUMN = "_task_index"


class Batch(NamedTuple):
    """Tasks that one part combines in one call."""

    part: Part
    task_indices: IntArray
    labels: tuple[str, ...]
    # Without a target date no outcome can be timed, so `part` is temporary and learns nothing.
    has_target_dates: bool


def get_dated_mask(output: ModelOutput, options: HubOptions) -> NDArray[np.bool_]:
    """Return which tasks have a target date, or a horizon from which to compute it."""
    tasks, columns = output.tasks, output.columns
    if not options.has_target_dates:
        return np.zeros(len(tasks), bool)
    if options.horizon_unit is None or columns.time in tasks.columns:
        return _task_ids.get_defined_mask(frames.get_column(tasks, str(columns.time), "time_col"))
    return _task_ids.get_defined_mask(frames.get_column(tasks, columns.horizon, "horizon_col"))


def split_into_batches(output: ModelOutput, registry: PartRegistry) -> list[Batch]:
    """Assign the tasks to parts. New targets are added to `registry`."""
    if unsupported := output.list_unsupported_types():
        emit_warning(
            f"output_type {format_names(unsupported)} cannot be combined and is not in the "
            "ensemble; remove those rows to avoid this warning"
        )
    is_dated = get_dated_mask(output, registry.options)
    undated_batches = []
    part_indices = np.full(len(output.tasks), -1)
    observed_labels: dict[int, set[str]] = {}
    for group in output.iterate_groups():
        if (group.task_mask & is_dated).any():
            index = registry.assign_group(group)
            part_indices[group.task_mask & is_dated] = index
            observed_labels.setdefault(index, set()).update(group.labels)
            _warn_on_new_levels(group, registry.parts[index], registry)
        if len(task_indices := np.flatnonzero(group.task_mask & ~is_dated)):
            part = registry.create_part(group)
            undated_batches.append(Batch(part, task_indices, part.labels, has_target_dates=False))
    batches = []
    for index, labels in observed_labels.items():
        part, task_indices = registry.parts[index], np.flatnonzero(part_indices == index)
        part_labels = part.labels or tuple(sorted(labels))
        batches.append(Batch(part, task_indices, part_labels, has_target_dates=True))
    return batches + undated_batches


def match_outcomes(
    output: ModelOutput, batches: list[Batch], data: TargetData, registry: PartRegistry
) -> list[Frame | None]:
    """Return the outcome table for the backtest of each batch, or None if it has no outcome."""
    tables: list[Frame | None] = []
    unmatched_tasks, columns = [], output.columns
    for batch in batches:
        outcomes = None
        if batch.has_target_dates:
            batch.part.configure_outcomes()
            tasks = _task_ids.take_rows(output.tasks, batch.task_indices)
            tasks = _ensure_target_dates(tasks, columns, registry.options)
            outcomes = data.select_outcomes(batch.part, registry.parts)
            if outcomes is None or not _have_common_date(tasks, outcomes, str(columns.time)):
                outcomes = None
                unmatched_tasks.append(output.describe_task(batch.task_indices[0]))
            else:
                _warn_on_late_versions(tasks, outcomes, columns, data.version_name)
        tables.append(outcomes)
    if unmatched_tasks and all(table is None for table in tables):
        raise ValueError(
            f"no outcome has the series and time of any forecast, such as {unmatched_tasks[0]}; "
            "check the targets, output types and dates of target_data"
        )
    for task in unmatched_tasks:
        emit_warning(f"target_data has no outcome for the target and output type of {task}")
    return tables


def combine_batch(
    output: ModelOutput, batch: Batch, options: HubOptions, combine: CombineFunction
) -> Ensemble:
    """Build the wide table of a batch, pass it to `combine`, and read the ensemble."""
    settings, columns = batch.part.panel.settings, output.columns
    forecasts = Forecasts.extract(
        output, batch.task_indices, batch.part.output_type, batch.labels, settings.experts or ()
    )
    if len(omitted := np.flatnonzero(~forecasts.task_labels.any(axis=0))):
        emit_warning(
            f"{len(omitted)} tasks are not in the ensemble because no model gives a value at any "
            f"of the levels {format_names(batch.labels)}, such as "
            f"{output.describe_task(batch.task_indices[omitted[0]])}"
        )
    forecasts.interpolate_levels()
    tasks = forecasts.tasks
    if not batch.has_target_dates:
        cutoffs = frames.get_column(tasks, str(columns.cutoff), "cutoff_col")
        tasks = tasks.with_columns(cutoffs.alias(str(columns.time)))
        # Tasks that differ only in their horizon now have the same dates, so each is a series.
        tasks = tasks.with_row_index(_TASK_INDEX_COLUMN)
        batch.part.panel._settings = replace(settings, id_cols=(_TASK_INDEX_COLUMN,), by=())
    else:
        tasks = _ensure_target_dates(tasks, columns, options)
    tasks = _task_ids.fill_null_keys(tasks, [*columns.ids, columns.horizon])
    combined = frames.wrap_frame(combine(forecasts.build_wide_frame(tasks), forecasts.models))
    labels = batch.part.panel.labels
    names = [f"{settings.output_col}_{label}" for label in labels] or [settings.output_col]
    values = np.column_stack([frames.to_float_array(combined.get_column(name)) for name in names])
    values[~forecasts.task_labels.T] = np.nan
    return Ensemble(batch.task_indices, labels or batch.labels, values)


def _warn_on_new_levels(group: TaskGroup, part: Part, registry: PartRegistry) -> None:
    """Warn if the hub seems to have added levels since the panel was created."""
    if group.output_type != "quantile" or "quantile" in registry.options.loss_by_output_type:
        return
    known = {normalize_label(label) for label in part.labels}
    new_levels = [k for k, share in group.label_shares.items() if share == 1 and k not in known]
    if new_levels and group.model_count > 1:
        emit_warning(
            f"every model gives the levels {format_names(new_levels)}, which the panel does not "
            "have; to include them, create a new panel with hub.panel and backtest it"
        )


def _ensure_target_dates(tasks: Frame, columns: TaskColumns, options: HubOptions) -> Frame:
    if options.horizon_unit is None or columns.time in tasks.columns:
        return tasks
    return options.horizon_unit.add_target_dates(tasks, columns)


def _have_common_date(tasks: Frame, outcomes: Frame, name: str) -> bool:
    (times, kind), (outcome_times, outcome_kind) = (
        parse_times(frame.get_column(name).unique()) for frame in (tasks, outcomes)
    )
    # The panel reports different kinds of time.
    return kind != outcome_kind or bool(np.isin(times, outcome_times).any())


def _warn_on_late_versions(tasks: Frame, outcomes: Frame, columns: TaskColumns, name: str) -> None:
    if name not in outcomes.columns or columns.cutoff not in tasks.columns:
        return
    cutoffs = parse_times(tasks.get_column(columns.cutoff).unique())[0]
    if (
        len(cutoffs) > 1
        and parse_times(outcomes.get_column(name).unique())[0].min() > cutoffs.max()
    ):
        emit_warning(
            f"every {name!r} in target_data is later than the last round, so no round learns "
            "anything; drop that column to learn from the final values instead"
        )
