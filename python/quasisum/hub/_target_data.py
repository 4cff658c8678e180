"""Target data, as a time series or as oracle output, as the outcome table of one part."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame, Series
from quasisum._utils.formatting import format_names
from quasisum._utils.validation import FloatArray
from quasisum.hub import _task_ids
from quasisum.hub._labels import LabelColumn
from quasisum.hub._parts import Part, PartRegistry
from quasisum.hub._task_ids import TaskColumns, factorize_task_id, get_defined_mask, take_rows
from quasisum.panel._columns import aliases

_ORACLE_COLUMN = "oracle_value"
# The output types whose oracle value is the observed number. "" is a null output type.
_NUMERIC_ORACLE_TYPES = ("quantile", "median", "mean", "sample", "")


@dataclass(frozen=True)
class TargetData:
    """Target data whose date and outcome columns have the names in the panel's settings."""

    frame: Frame
    columns: TaskColumns
    outcome_name: str
    version_name: str
    is_oracle_output: bool

    @classmethod
    def read(cls, target_data: Any, registry: PartRegistry) -> Self:
        frame, settings = frames.decode_frame(frames.wrap_frame(target_data)), registry.settings
        if not registry.options.has_target_dates:
            raise ValueError(
                "outcomes cannot be matched, because the model output has no target date; pass "
                "hub.panel the length of one horizon step as horizon_unit='day', 'week' or "
                "'month', or the name of the target date's column as time_col="
            )
        columns, unit = TaskColumns.from_settings(settings), registry.options.horizon_unit
        time_names = (str(columns.time), *aliases.OBSERVATION_TIME_COLUMN_NAMES)
        if unit is not None and not aliases.find_column_by_alias(time_names, frame.columns):
            frame = unit.add_target_dates(frame, columns)
        time = aliases.find_column_by_alias(time_names, frame.columns)
        outcome_names = (settings.target_col, *aliases.OBSERVATION_COLUMN_NAMES)
        outcome = aliases.find_column_by_alias(outcome_names, frame.columns)
        if time is None or outcome is None:
            raise ValueError(
                f"target_data needs a date column ({format_names(dict.fromkeys(time_names))}) and "
                f"an outcome column ({format_names(dict.fromkeys(outcome_names))}), "
                f"got {format_names(frame.columns)}"
            )
        frame = frame.with_columns(
            frame.get_column(time).alias(str(columns.time)),
            frame.get_column(outcome).alias(settings.target_col),
        )
        frame = _filter_rows(frame, get_defined_mask(frame.get_column(time)))
        version_name = settings.as_of_col or aliases.VERSION_COLUMN_NAME
        return cls(frame, columns, settings.target_col, version_name, outcome == _ORACLE_COLUMN)

    def select_outcomes(self, part: Part, parts: list[Part]) -> Frame | None:
        """Return the outcome table for one of `parts`, or None if no row applies to it."""
        data = replace(self, frame=self._select_targets(part))
        if part.output_type == "pmf":
            frame = data._select_categories(part, parts)
        else:
            frame = data._select_numbers(parts)
        if not len(frame):
            return None
        self._check_target_columns(part, parts)
        horizon, version = self.columns.horizon, self.version_name
        # These columns do not apply to the part's targets if they are null in every row.
        optional = [
            name
            for name in (*self.columns.optional_ids, horizon, version)
            if name in frame.columns and get_defined_mask(frame.get_column(name)).any()
        ]
        ids = [
            n for n in self.columns.ids if n in frame.columns and n not in self.columns.optional_ids
        ]
        frame = frame.select(*ids, *optional, str(self.columns.time), self.outcome_name)
        if horizon in optional:
            frame = _restore_nulls(frame, horizon)
        return _task_ids.fill_null_keys(frame, self.columns.ids)

    def _select_targets(self, part: Part) -> Frame:
        """Return the rows of the part's targets, so that no other row is validated."""
        frame = self.frame
        for index, name in enumerate(self.columns.target_ids):
            # A plain panel has no list of its targets.
            remembered = map(_task_ids.normalize_target_value, part.list_key_values(name))
            expected = {*remembered, *(target[index] for target in part.targets if target)}
            if name in frame.columns and expected:
                codes, values = _task_ids.factorize_targets(frame, [name])
                is_expected = np.array([value in expected for (value,) in values], bool)
                frame = _filter_rows(frame, is_expected[codes.codes])
        return frame

    def _check_target_columns(self, part: Part, parts: list[Part]) -> None:
        """Raise if the outcomes could belong to any of several targets."""
        is_categorical = part.output_type == "pmf"
        similar = [other for other in parts if (other.output_type == "pmf") == is_categorical]
        targets = [target for other in similar for target in other.targets]
        for name, values in zip(self.columns.target_ids, zip(*targets, strict=True), strict=False):
            if name not in self.frame.columns and len(set(values)) > 1:
                raise ValueError(
                    f"target_data has no column {name!r}, but the panel has the targets "
                    f"{format_names(sorted(set(values)))}; add that column"
                )

    def _select_output_types(self, output_types: tuple[str, ...]) -> Frame:
        frame = self.frame
        if "output_type" in frame.columns:
            column = factorize_task_id(frame.get_column("output_type"))
            is_selected = np.array([name in output_types for name in column.values.tolist()], bool)
            frame = _filter_rows(frame, is_selected[column.codes])
        return _filter_rows(frame, get_defined_mask(frame.get_column(self.outcome_name)))

    def _select_numbers(self, parts: list[Part]) -> Frame:
        frame = self._select_output_types(_NUMERIC_ORACLE_TYPES)
        try:
            outcomes = _parse_numbers(frame.get_column(self.outcome_name))
        except ValueError:
            if self._is_for_other_parts(parts, is_categorical=False):
                return frame.head(0)
            raise
        return frame.with_columns(frames.create_series(self.outcome_name, outcomes, frame))

    def _select_categories(self, part: Part, parts: list[Part]) -> Frame:
        frame = self._select_output_types(("pmf", ""))
        series = frame.get_column(self.outcome_name)
        if self.is_oracle_output:
            frame = _filter_rows(frame, _parse_numbers(series) == 1)
            series = frames.get_column(frame, "output_type_id", "oracle output")
        if not len(frame):
            return frame
        column = LabelColumn.from_series(series)
        indices = column.find_indices(part.labels).tolist()
        # Before its first forecast, a plain panel cannot tell its targets from others.
        has_targets = bool(part.targets or part.panel.experts)
        if part.labels and not has_targets:
            is_known = np.array(indices)[column.codes] >= 0
            frame, column = (
                _filter_rows(frame, is_known),
                replace(column, codes=column.codes[is_known]),
            )
        elif -1 in indices and self._is_for_other_parts(parts, is_categorical=True):
            return frame.head(0)
        # An unknown category keeps its spelling, for the panel's error message.
        pairs = zip(column.labels, indices, strict=True)
        labels = np.array([label if index < 0 else part.labels[index] for label, index in pairs])
        categories = frames.create_series(self.outcome_name, labels, frame)[column.codes]
        return frame.with_columns(categories)

    def _is_for_other_parts(self, parts: list[Part], *, is_categorical: bool) -> bool:
        """Return whether a time series with unexpected outcomes can be meant for other parts."""
        has_other_kind = any((part.output_type == "pmf") != is_categorical for part in parts)
        if self.is_oracle_output or not has_other_kind:
            return False
        series = self.frame.get_column(self.outcome_name)
        if is_categorical:
            return frames.is_numeric(series)
        labels = [label for part in parts if part.output_type == "pmf" for label in part.labels]
        series = series[np.flatnonzero(get_defined_mask(series))]
        return bool((LabelColumn.from_series(series).find_indices(labels) >= 0).all())


def _filter_rows(frame: Frame, mask: NDArray[np.bool_]) -> Frame:
    return frame if mask.all() else take_rows(frame, np.flatnonzero(mask))


def _parse_numbers(series: Series) -> FloatArray:
    """Convert outcomes, which are text if their file also holds categories or "NA"."""
    if frames.is_numeric(series) or series.dtype == frames.import_narwhals().Boolean:
        return frames.to_float_array(series)
    column = factorize_task_id(series)
    try:
        return np.array([float(value) for value in column.values.tolist()])[column.codes]
    except ValueError as error:
        raise ValueError(f"the outcomes in target_data must be numbers: {error}") from None


def _restore_nulls(frame: Frame, name: str) -> Frame:
    """Replace "NA" by null in a text column. A panel applies a null horizon to all horizons."""
    nw, is_defined = frames.import_narwhals(), get_defined_mask(frame.get_column(name))
    if is_defined.all():
        return frame
    condition = frames.create_series("is_defined", is_defined, frame)
    return frame.with_columns(nw.when(condition).then(nw.col(name)).alias(name))
