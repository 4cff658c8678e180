"""Model output as factorized columns, and the ensemble as model output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.formatting import format_class_label, format_names
from quasisum._utils.validation import FloatArray
from quasisum.hub import _task_ids
from quasisum.hub._labels import LabelColumn, parse_level
from quasisum.hub._rounds import align_round_dates
from quasisum.hub._task_ids import (
    STANDARD_COLUMNS,
    Target,
    TaskColumns,
    factorize_task_id,
    take_rows,
)
from quasisum.panel import _keys
from quasisum.panel._factorize import FactorizedColumn, IntArray, factorize_rows

# The output types that are combined. The first one in a table is the panel's first part.
OUTPUT_TYPES = ("quantile", "pmf", "mean", "median")
POINT_OUTPUT_TYPES = ("mean", "median")


class TaskGroup(NamedTuple):
    """The tasks of one target and output type."""

    output_type: str
    target: Target
    task_mask: NDArray[np.bool_]
    labels: tuple[str, ...]  # The levels or categories of the target.
    label_shares: dict[str, float]  # For any label, the fraction of the models that give it.
    model_count: int


class Ensemble(NamedTuple):
    """The combined values of some tasks: tasks × labels, NaN where there is no row to write."""

    task_indices: IntArray
    labels: tuple[str, ...]
    values: FloatArray


@dataclass(frozen=True)
class ModelOutput:
    """A model output table. A task is a combination of the task ids and an output type."""

    column_names: list[str]
    tasks: Frame  # One row for each task, sorted.
    columns: TaskColumns
    # These have an entry for each row of the table.
    task_codes: IntArray
    models: FactorizedColumn
    label_column: LabelColumn
    values: FloatArray

    @classmethod
    def read(cls, frame: Frame, columns: TaskColumns) -> Self:
        models, _, labels, values = (
            frames.get_column(frame, name, "model output") for name in STANDARD_COLUMNS
        )
        names = [*_task_ids.list_task_columns(frame), "output_type"]
        tasks = factorize_rows((factorize_task_id(frame.get_column(n)) for n in names), len(frame))
        output = cls(
            frame.columns,
            take_rows(frame.select(names), tasks.find_first_indices()),
            columns,
            tasks.codes,
            _keys.factorize_key(models),
            LabelColumn.from_series(labels),
            frames.to_float_array(values),
        )
        return output._merge_submission_dates()

    @cached_property
    def model_names(self) -> list[str]:
        return [str(name) for name in self.models.values.tolist()]

    @cached_property
    def output_types(self) -> FactorizedColumn:
        """The output type of each task."""
        return _keys.factorize_key(self.tasks.get_column("output_type"))

    def list_unsupported_types(self) -> list[str]:
        """Return the output types that are not combined. Raises if there is no other type."""
        present = self.output_types.values.tolist()
        unsupported = [name for name in present if name not in OUTPUT_TYPES]
        if present and unsupported == present:
            raise ValueError(
                f"output_type must include one of {format_names(OUTPUT_TYPES)}, "
                f"got {format_names(present)}; convert the forecasts to quantiles"
            )
        return unsupported

    def iterate_groups(self) -> Iterator[TaskGroup]:
        """Yield the tasks of each supported output type and target."""
        targets, target_values = _task_ids.factorize_targets(self.tasks, self.columns.target_ids)
        groups = factorize_rows([self.output_types, targets], len(self.tasks))
        shape = (groups.count, self.models.count, len(self.label_column.labels))
        has_spelling = np.zeros(shape, bool)
        has_spelling[groups.codes[self.task_codes], self.models.codes, self.label_column.codes] = 1
        for output_type in OUTPUT_TYPES:
            for index, task in enumerate(groups.find_first_indices()):
                if self.output_types.get_value(task) != output_type:
                    continue
                shares = self._compute_label_shares(has_spelling[index])
                labels = self._select_labels(output_type, shares, has_spelling[index])
                model_count = int(has_spelling[index].any(axis=1).sum())
                target, task_mask = target_values[targets.codes[task]], groups.codes == index
                yield TaskGroup(output_type, target, task_mask, labels, shares, model_count)

    def build_ensemble_frame(self, ensembles: Sequence[Ensemble], model_id: str) -> Frame:
        """Return the ensembles as rows, with the columns, dtypes and spellings of the input."""
        labels: list[str] = []
        spelling_codes: list[int] = []
        cells = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
        for ensemble in ensembles:
            rows, label_indices = np.nonzero(~np.isnan(ensemble.values))
            values = ensemble.values[rows, label_indices]
            cells.append((ensemble.task_indices[rows], label_indices + len(labels), values))
            codes = self.label_column.codes[self.select_rows(ensemble.task_indices)]
            # A point forecast has no label, so its null is copied from any row.
            selected = self.label_column.select_spellings(ensemble.labels, codes)
            spelling_codes += selected or [int(codes[0])]
            labels += ensemble.labels or [""]
        task_indices, label_indices, values = map(np.concatenate, zip(*cells, strict=True))
        order = np.argsort(task_indices, kind="stable")
        frame = take_rows(self.tasks, task_indices[order])
        label_series = self.label_column.build_series(labels, spelling_codes, frame)
        return frame.with_columns(
            label_series[label_indices[order]],
            frames.create_series("value", values[order], frame),
            model_id=frames.import_narwhals().lit(model_id),
        ).select(self.column_names)

    def select_rows(self, task_indices: IntArray) -> IntArray | slice:
        """Return an index for the rows of these tasks."""
        if len(task_indices) == len(self.tasks):
            return slice(None)
        is_selected = np.zeros(len(self.tasks), bool)
        is_selected[task_indices] = True
        return np.flatnonzero(is_selected[self.task_codes])

    def describe_task(self, task_index: int) -> str:
        values = zip(self.tasks.columns, self.tasks.row(int(task_index)), strict=True)
        return ", ".join(f"{name}={value!s}" for name, value in values)

    def _compute_label_shares(self, has_spelling: NDArray[np.bool_]) -> dict[str, float]:
        """Return the fraction of models that give each label, from models × spellings."""
        has_spelling = has_spelling[has_spelling.any(axis=1)]
        labels = np.array(self.label_column.labels)
        return {
            label: float(has_spelling[:, labels == label].any(axis=1).mean())
            for label in np.unique(labels[has_spelling.any(axis=0)]).tolist()
        }

    def _select_labels(
        self, output_type: str, shares: dict[str, float], has_spelling: NDArray[np.bool_]
    ) -> tuple[str, ...]:
        """Return the categories that any model gives, or the levels that most models give."""
        if output_type in POINT_OUTPUT_TYPES:
            return ()
        if output_type == "pmf":
            codes = self.label_column.select_spellings(list(shares), np.nonzero(has_spelling)[1])
            spellings = self.label_column.spellings.to_list()
            pairs = zip(shares, codes, strict=True)
            return tuple(sorted(format_class_label(n if c < 0 else spellings[c]) for n, c in pairs))
        levels = sorted(shares, key=parse_level)
        # A tie excludes a level, as keeping it would exclude half of the models. The median is the
        # exception, because it is the forecast's point estimate.
        majority = [k for k in levels if shares[k] > 0.5 or (shares[k] == 0.5 and k == "0.5")]
        return tuple(majority or levels)

    def _merge_submission_dates(self) -> Self:
        """Merge the tasks that differ only in the date on which a model submitted them."""
        sources = align_round_dates(self.tasks, self.columns, self.task_codes, self.models)
        date_names = self.columns.find_submission_columns(self.tasks)
        if sources is None and not date_names:
            return self
        tasks, cutoff = self.tasks, str(self.columns.cutoff)
        if sources is not None:
            tasks = tasks.with_columns(take_rows(tasks, sources).get_column(cutoff))
        merged = factorize_rows(
            (factorize_task_id(tasks.get_column(n)) for n in tasks.columns if n not in date_names),
            len(tasks),
        )
        recency_names = date_names if sources is None else [cutoff, *date_names]
        recency = factorize_rows(
            (factorize_task_id(self.tasks.get_column(name)) for name in recency_names), len(tasks)
        ).codes
        # A merged task takes the dates of its latest submission.
        order = np.lexsort([recency, merged.codes])
        latest_tasks = order[np.cumsum(np.bincount(merged.codes, minlength=merged.count)) - 1]
        # A model's later submission supersedes its earlier one.
        task_codes, row_recency = merged.codes[self.task_codes], recency[self.task_codes]
        max_recency = np.zeros((self.models.count, merged.count), np.int64)
        np.maximum.at(max_recency, (self.models.codes, task_codes), row_recency)
        rows = np.flatnonzero(row_recency == max_recency[self.models.codes, task_codes])
        return replace(
            self,
            tasks=take_rows(tasks, latest_tasks),
            task_codes=task_codes[rows],
            models=self.models.take(rows),
            label_column=replace(self.label_column, codes=self.label_column.codes[rows]),
            values=self.values[rows],
        )
