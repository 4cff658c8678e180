"""Access to dicts and frames by name, and conversion of predictions to the same container."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from quasisum._inputs import frames
from quasisum._inputs.frames import is_frame
from quasisum._utils.alignment import get_pandas_index


def is_missing(value: object) -> bool:
    """Return whether the value is None or pandas' NA, without importing pandas."""
    return value is None or type(value).__name__ == "NAType"


def is_named_row(data: object) -> bool:
    """Return whether `data` is a dict or a pandas series."""
    return hasattr(data, "keys") and not is_frame(data)


def get_named_entries(data: Any, *, one_round: bool) -> Mapping[Any, Any] | None:
    """Return the entry under each name, or None for data without names."""
    if is_frame(data):
        if frames.count_column_levels(data) > 1:
            return {name: data[name] for name in data.columns.unique(0)}
        frame = frames.wrap_frame(data)
        if frames.has_only_numeric_columns(data):
            columns = dict(zip(frame.columns, frames.to_matrix(data).T, strict=True))
        else:
            columns = {
                series.name: frames.to_float_array(series) for series in frame.iter_columns()
            }
        if one_round and len(frame) != 1:
            raise ValueError(f"a frame for one round must have one row, got {len(frame)}")
        return {name: column[0] for name, column in columns.items()} if one_round else columns
    # The keys of a pandas series are names only if it is one round.
    has_names = isinstance(data, Mapping) or (one_round and hasattr(data, "keys"))
    return dict(data.items()) if has_names else None


def flatten_quantile_levels(data: Any) -> Any:
    """Replace sktime's (variable, level) and (variable, coverage, side) labels by the levels.

    `data` is one expert's frame, or one row of it. Other data is returned as it is.
    """
    if frames.count_column_levels(data) == 1:
        return data
    variables, levels = set(), []
    for *prefix, last in data.keys():  # noqa: SIM118
        if last in frames.INTERVAL_SIDES:
            last = 0.5 + prefix.pop() / (2 if last == "upper" else -2)
        variables.add(tuple(prefix))
        levels.append(last)
    if len(variables) > 1:
        raise ValueError(
            f"an expert's quantiles must be for one variable, got {len(variables)}; select one"
        )
    return data.set_axis(levels, axis=data.ndim - 1)


def select_point_forecast(data: Any) -> Any:
    """Return the only column of an expert's frame, or AutoGluon's "mean"; else `data` itself."""
    if not is_frame(data):
        return data
    columns = get_named_entries(data, one_round=False) or {}
    return next(iter(columns.values())) if len(columns) == 1 else columns.get("mean", data)


def transpose_records(rounds: Sequence[Mapping[Any, Any]]) -> Mapping[Any, Any]:
    """Convert a dict per round to a list per name."""
    names = dict.fromkeys(name for record in rounds for name, _ in record.items())
    return {name: [record.get(name) for record in rounds] for name in names}


class OutputFormat(NamedTuple):
    """The container of the forecasts. Calling it converts predictions to that container."""

    template: Any = None
    columns: Sequence[Any] | None = None
    one_round: bool = True
    has_column_names: bool = False

    def __call__(self, predictions: Any) -> Any:
        if not self.one_round and is_frame(self.template):
            return _build_matching_frame(self.template, self.columns, predictions)
        if not self.has_column_names or self.columns is None:
            return predictions
        values = predictions.tolist() if self.one_round else predictions.T
        return dict(zip(self.columns, values, strict=True))


ARRAY_OUTPUT = OutputFormat()


def _build_matching_frame(
    template: Any, columns: Sequence[Any] | None, predictions: NDArray[Any]
) -> Any:
    index = get_pandas_index(template)
    # Only pandas has column names that are not text.
    names = ["combined"] if columns is None else [str(c) if index is None else c for c in columns]
    table = dict(zip(names, predictions.reshape(-1, len(names)).T, strict=True))
    backend = str(frames.import_narwhals().from_native(template).implementation)
    native = frames.build_frame(table, backend)
    native = native["combined"] if columns is None else native
    return native if index is None else native.set_axis(index)
