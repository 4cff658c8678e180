"""The forecasts of some tasks as an array, and as the wide table that a panel reads."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.formatting import format_names
from quasisum._utils.validation import FloatArray
from quasisum.hub._model_output import ModelOutput
from quasisum.hub._task_ids import take_rows
from quasisum.panel._factorize import IntArray


@dataclass(frozen=True)
class Forecasts:
    """The forecasts of tasks that have one output type and one set of labels."""

    tasks: Frame
    output_type: str
    models: list[str]
    labels: tuple[str, ...]  # Empty for point forecasts.
    values: FloatArray  # Models × labels × tasks. NaN where a model sleeps.
    task_labels: NDArray[np.bool_]  # Labels × tasks: whether the ensemble has this row.

    @classmethod
    def extract(
        cls,
        output: ModelOutput,
        task_indices: IntArray,
        output_type: str,
        labels: tuple[str, ...],
        required_models: Collection[str] = (),
    ) -> Self:
        """Read the tasks at `task_indices`, for their own models and `required_models`."""
        rows = output.select_rows(task_indices)
        is_selected = np.array([name in required_models for name in output.model_names], bool)
        is_selected[output.models.codes[rows]] = True
        values = _scatter_values(output, rows, task_indices, labels, is_selected)
        if output_type == "pmf":
            _check_categories(output, rows, labels)
        is_given = ~np.isnan(values)
        task_labels = np.ones(values.shape[1:], bool)
        if output_type == "pmf":
            values[~is_given & is_given.any(axis=1, keepdims=True)] = 0
        elif output_type == "quantile":
            task_labels, is_awake = _select_task_levels(is_given)
            np.copyto(values, np.nan, where=~(is_awake[:, None] & task_labels))
        models = [name for name, flag in zip(output.model_names, is_selected, strict=True) if flag]
        tasks = take_rows(output.tasks.drop("output_type"), task_indices)
        return cls(tasks, output_type, models, labels, values, task_labels)

    def interpolate_levels(self) -> None:
        """Fill the levels that a task lacks, in place, because a panel needs all of them.

        The interpolation is linear, and constant beyond the outer levels.
        """
        if self.output_type != "quantile":
            return
        is_missing = np.isnan(self.values)
        models, tasks = np.nonzero(is_missing.any(axis=1) & ~is_missing.all(axis=1))
        quantiles, levels = self.values[models, :, tasks], np.array(self.labels, np.float64)
        indices, is_given = np.arange(len(levels)), ~np.isnan(quantiles)
        lower = np.maximum.accumulate(np.where(is_given, indices, -1), axis=1)
        upper = np.minimum.accumulate(np.where(is_given, indices, len(levels))[:, ::-1], axis=1)
        upper = np.where(upper[:, ::-1] < len(levels), upper[:, ::-1], lower)
        lower = np.where(lower < 0, upper, lower)
        low, high = (np.take_along_axis(quantiles, index, axis=1) for index in (lower, upper))
        spans = np.where(lower == upper, np.inf, levels[upper] - levels[lower])
        interpolated = low + (high - low) * (levels - levels[lower]) / spans
        self.values[models, :, tasks] = np.where(is_given, quantiles, interpolated)

    def build_wide_frame(self, tasks: Frame) -> Frame:
        """Return `tasks` with a column for each model and label."""
        separator = ":" if self.output_type == "pmf" else "_q"
        suffixes = [separator + label for label in self.labels] or [""]
        columns = {
            model + suffix: self.values[model_index, label_index]
            for model_index, model in enumerate(self.models)
            for label_index, suffix in enumerate(suffixes)
        }
        nw = frames.import_narwhals()
        forecasts = nw.from_dict(columns, backend=tasks.implementation)
        wide: Frame = nw.concat([tasks, forecasts], how="horizontal")
        return wide


def _scatter_values(
    output: ModelOutput,
    rows: IntArray | slice,
    task_indices: IntArray,
    labels: tuple[str, ...],
    is_selected_model: NDArray[np.bool_],
) -> FloatArray:
    """Return the values of `rows` as models × labels × tasks. Other labels are skipped."""
    shape = (int(is_selected_model.sum()), len(labels) or 1, len(task_indices))
    model_offsets = (np.cumsum(is_selected_model) - 1) * shape[1] * shape[2]
    task_offsets = np.zeros(len(output.tasks), np.int64)
    task_offsets[task_indices] = np.arange(len(task_indices))
    offsets = model_offsets[output.models.codes[rows]] + task_offsets[output.task_codes[rows]]
    values = output.values[rows]
    is_used = ~np.isnan(values)
    if labels:
        label_offsets = output.label_column.find_indices(labels) * shape[2]
        label_offsets = label_offsets[output.label_column.codes[rows]]
        offsets += label_offsets
        is_used &= label_offsets >= 0
    if not is_used.all():
        offsets, values = offsets[is_used], values[is_used]
    result = np.full(shape, np.nan)
    result.ravel()[offsets] = values
    if len(conflicts := np.flatnonzero(result.ravel()[offsets] != values)):
        model, label, task = np.unravel_index(offsets[conflicts[0]], shape)
        model_id = output.model_names[np.flatnonzero(is_selected_model)[model]]
        label_text = f", output_type_id={labels[label]}" if labels else ""
        raise ValueError(
            f"conflicting values {values[conflicts[0]]} and {result[model, label, task]} for "
            f"model_id={model_id}, {output.describe_task(int(task_indices[task]))}{label_text}; "
            "keep one of the rows"
        )
    return result


def _check_categories(output: ModelOutput, rows: IntArray | slice, labels: tuple[str, ...]) -> None:
    column = output.label_column
    codes = column.codes[rows]
    unknown_codes = codes[(column.find_indices(labels)[codes] < 0) & (output.values[rows] > 0)]
    if unknown := sorted({column.labels[code] for code in np.unique(unknown_codes)}):
        raise ValueError(
            f"output_type_id holds {format_names(unknown)}, but the categories of the panel are "
            f"{format_names(labels)}; pass all of them to hub.panel as classes="
        )


def _select_task_levels(is_given: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the levels of each task (levels × tasks) and its awake models (models × tasks).

    A task has the levels that at least half of its submissions give. A model that lacks one of them
    sleeps, unless every model does.
    """
    has_submitted, level_counts = is_given.any(axis=1), is_given.sum(axis=0)
    task_levels = (2 * level_counts >= has_submitted.sum(axis=0)) & (level_counts > 0)
    task_levels |= ~task_levels.any(axis=0) & (level_counts > 0)
    is_complete = (is_given | ~task_levels).all(axis=1)
    return task_levels, np.where(is_complete.any(axis=0), is_complete, has_submitted)
