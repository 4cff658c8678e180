"""The public functions of `quasisum.hub`."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from quasisum import losses
from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.formatting import format_names
from quasisum.hub._combination import (
    combine_batch,
    get_dated_mask,
    match_outcomes,
    split_into_batches,
)
from quasisum.hub._forecasts import Forecasts
from quasisum.hub._labels import normalize_label
from quasisum.hub._model_output import ModelOutput, TaskGroup
from quasisum.hub._panel import HubPanel, update_parts, validate_panel
from quasisum.hub._parts import HubOptions, Part, PartRegistry
from quasisum.hub._target_data import TargetData
from quasisum.hub._task_ids import TaskColumns
from quasisum.panel import Observed, Panel
from quasisum.panel._columns import aliases
from quasisum.panel._times import TimeKind, parse_times

_DEFAULT_MODEL_ID = "quasisum-ensemble"


def panel(
    model_output: Any,
    loss: losses.Loss | str | None = None,
    *,
    horizon_unit: str | int | timedelta | np.timedelta64 | None = None,
    **options: Any,
) -> HubPanel:
    """Create a panel for the `quantile`, `pmf`, `mean` and `median` rows of model output.

    A target has the levels that most of its models give, and the categories that any gives. The
    series are identified by every task id but the dates and the horizon. An outcome dated on a
    round's own date counts as not yet reported, since hubs close before that day's data is out.

    Args:
        model_output: One or more rounds. Only its columns, targets and labels are read.
        loss: Replaces the default for the output types that it applies to. The defaults are
            pinball loss for `quantile`, log for `pmf`, square for `mean` and absolute for `median`.
        horizon_unit: For model output with no target date, the length of one step of `horizon`:
            "day", "week", "month", a `timedelta`, or an integer if the rounds are integers.
            Without it, such a panel can issue but not learn.
        **options: Arguments of `Panel`, which override the inferred ones.
    """
    frame = frames.decode_frame(frames.wrap_frame(model_output))
    columns = TaskColumns.infer(frame, options)
    options = _build_default_options(frame, columns, options) | options
    output = ModelOutput.read(frame, columns)
    groups = _list_groups(output)
    hub_options = HubOptions.validate(groups, loss, options.pop("classes", None), horizon_unit)
    if columns.time not in frame.columns and horizon_unit is None:
        hub_options = replace(hub_options, has_target_dates=False)
    is_dated = get_dated_mask(output, hub_options)
    first, *others = [group for group in groups if (group.task_mask & is_dated).any()] or groups[:1]
    first_panel = Panel(
        hub_options.select_loss(first), classes=hub_options.select_classes(first), **options
    )
    first_part = Part(first_panel, first.output_type, (first.target,))
    registry = PartRegistry([first_part], hub_options, is_extensible=True)
    for group in others:
        registry.assign_group(group)
    return HubPanel(registry)


def backtest(
    panel: Panel, model_output: Any, target_data: Any, model_id: str = _DEFAULT_MODEL_ID
) -> Any:
    """Replay a hub's history, and return the ensemble as model output.

    Args:
        panel: From `hub.panel`. It is left at the end of the history.
        model_output: The submissions of all rounds.
        target_data: As for `observe`. With an `as_of` column, each round learns from the versions
            dated on or before it.
        model_id: The name of the ensemble.
    """
    output = _read_model_output(panel, model_output)
    with update_parts(panel, output.output_types.values.tolist()) as registry:
        batches = split_into_batches(output, registry)
        data = TargetData.read(target_data, registry)
        outcome_tables, ensembles = match_outcomes(output, batches, data, registry), []
        for batch, outcomes in zip(batches, outcome_tables, strict=True):
            combine = partial(_run_backtest, batch.part.panel, outcomes)
            ensembles.append(combine_batch(output, batch, registry.options, combine))
        return output.build_ensemble_frame(ensembles, model_id).to_native()


def issue(
    panel: Panel, model_output: Any, model_id: str = _DEFAULT_MODEL_ID, *, replace: bool = False
) -> Any:
    """Combine a round's submissions, remember them, and return the ensemble as model output.

    Args:
        panel: From `hub.panel`.
        model_output: The submissions of the round.
        model_id: The name of the ensemble.
        replace: As for `Panel.issue`. Use it to issue a round again after a late submission.
    """
    output = _read_model_output(panel, model_output)
    with update_parts(panel, output.output_types.values.tolist()) as registry:
        ensembles = []
        for batch in split_into_batches(output, registry):
            combine = partial(_run_issue, batch.part.panel, replace)
            ensembles.append(combine_batch(output, batch, registry.options, combine))
        return output.build_ensemble_frame(ensembles, model_id).to_native()


def observe(panel: Panel, target_data: Any) -> Observed:
    """Give the panel a hub's target data, and return the counts, summed over its parts.

    Args:
        panel: From `hub.panel`.
        target_data: A time series or oracle output. The date may be called `date`, and the outcome
            `observation`, `oracle_value`, `value` or `category`. Rows of other targets are
            skipped. With an `as_of` column, the latest version of each outcome is used. A task id
            may be absent, unless it is a target, location or age group with several values.
    """
    with update_parts(panel, []) as registry:
        data, counts = TargetData.read(target_data, registry), [Observed()]
        for part in registry.parts:
            if (outcomes := data.select_outcomes(part, registry.parts)) is not None:
                part.configure_outcomes()
                counts.append(part.panel.observe(outcomes.to_native()))
        return Observed(*map(sum, zip(*counts, strict=True)))


def to_wide(model_output: Any) -> Any:
    """Return model output with a row for each task, as `Panel` reads it.

    The columns are `<model>_q<level>`, `<model>:<category>`, or `<model>` for a mean or median.
    A category that a model leaves out of a task has probability 0. A model that leaves out a level
    that most others give has NaN at all levels.

    Args:
        model_output: Rows of one output type.
    """
    frame = frames.decode_frame(frames.wrap_frame(model_output))
    output = ModelOutput.read(frame, TaskColumns.infer(frame, {}))
    groups = _list_groups(output)
    if output.output_types.count > 1:
        raise ValueError(
            "a wide table holds one output_type, got "
            f"{format_names(output.output_types.values.tolist())}; filter the rows first"
        )
    labels = {normalize_label(label): label for group in groups for label in group.labels}
    forecasts = Forecasts.extract(
        output, np.arange(len(output.tasks)), groups[0].output_type, tuple(sorted(labels.values()))
    )
    return forecasts.build_wide_frame(forecasts.tasks).to_native()


def _build_default_options(
    frame: Frame, columns: TaskColumns, options: Mapping[str, Any]
) -> dict[str, Any]:
    if columns.cutoff is None and "cutoff_col" not in options:
        raise ValueError(
            "model_output needs a column with the date of the round, such as 'reference_date' or "
            f"'origin_date', got {format_names(frame.columns)}; pass its name as cutoff_col="
        )
    if "time_col" in options:
        frames.get_column(frame, options["time_col"], "time_col")
    dates = frames.get_column(frame, str(columns.cutoff or columns.time), "cutoff_col")
    has_integer_times = parse_times(dates.head(1))[1] == TimeKind.INTEGER
    return {
        "id_col": columns.ids,
        "cutoff_col": columns.cutoff,
        "time_col": columns.time,
        "horizon_col": columns.horizon,
        "target_col": aliases.OBSERVATION_COLUMN_NAMES[0],
        "lag": 1 if has_integer_times else timedelta(days=1),
    }


def _list_groups(output: ModelOutput) -> list[TaskGroup]:
    if not len(output.tasks):
        raise ValueError("model_output must have at least one row, got 0")
    output.list_unsupported_types()
    return list(output.iterate_groups())


def _read_model_output(panel: Panel, model_output: Any) -> ModelOutput:
    columns = TaskColumns.from_settings(validate_panel(panel).settings)
    return ModelOutput.read(frames.decode_frame(frames.wrap_frame(model_output)), columns)


def _run_issue(panel: Panel, replace: bool, wide: Frame, models: list[str]) -> Any:
    return panel.issue(wide.to_native(), experts=models, replace=replace)


def _run_backtest(panel: Panel, outcomes: Frame | None, wide: Frame, models: list[str]) -> Any:
    if outcomes is not None:
        return panel.backtest(wide.to_native(), outcomes.to_native(), experts=models)
    unknown = frames.create_series(panel.settings.target_col, np.full(len(wide), np.nan), wide)
    return panel.backtest(wide.with_columns(unknown).to_native(), experts=models)
