"""Alignment of experts and classes by name, in frames and dicts."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quasisum import losses
from quasisum._inputs import containers, frames
from quasisum._utils import alignment, validation
from quasisum._utils.validation import FloatArray

Names = tuple[Hashable, ...]


def validate_names(parameter: str, values: Iterable[Hashable] | None) -> Names | None:
    if values is None:
        return None
    if isinstance(values, str | set) or not isinstance(values, Iterable):
        raise TypeError(f"{parameter} must be a sequence of names, got {type(values).__name__}")
    result = tuple(v.item() if isinstance(v, np.generic) else v for v in values)
    if len(set(result)) < len(result):
        duplicate = next(name for i, name in enumerate(result) if name in result[:i])
        raise ValueError(f"{parameter} has the name {duplicate!r} twice")
    if not result:
        raise ValueError(f"{parameter} must not be empty")
    return result


def align_prior(experts: Names | None, prior: Any) -> tuple[Names | None, FloatArray | None]:
    """Return the experts, which `prior` may name, and their weights in that order."""
    if prior is None:
        return experts, None
    if hasattr(prior, "keys"):
        by_name = dict(prior)
        experts = experts or validate_names("prior", by_name) or ()
        if by_name.keys() != set(experts):
            raise ValueError(
                f"prior and experts must name the same experts, got {tuple(by_name)} and {experts}"
            )
        prior = [by_name[name] for name in experts]
    weights = validation.normalize_weights("prior", prior)
    if experts and len(weights) != len(experts):
        raise ValueError(f"prior has {len(weights)} entries for {len(experts)} experts")
    return experts, weights


class AlignedForecasts(NamedTuple):
    labels: Labels
    forecasts: NDArray[Any]
    format_output: containers.OutputFormat

    def encode_outcomes(self, outcomes: Any) -> NDArray[Any]:
        """Return the outcomes of these rounds as numbers; they may be a one-column frame."""
        is_column = getattr(outcomes, "shape", ())[1:] == (1,)
        return self.labels.encode_outcomes(np.asanyarray(outcomes)[:, 0] if is_column else outcomes)


def check_run_indexes(forecasts: Any, outcomes: Any, awake: Any = None, delay: Any = None) -> None:
    """Raise `ValueError` unless the pandas arguments with one row per round have one index."""
    # A series as `awake` has one entry per expert, not per round.
    awake_by_round = awake if frames.is_frame(awake) or isinstance(awake, Mapping) else None
    alignment.check_row_indexes(
        forecasts=forecasts, outcomes=outcomes, awake=awake_by_round, delay=delay
    )


class Labels(NamedTuple):
    """The names of the experts and the classes, in the order of the engine's axes."""

    experts: Names | None = None
    classes: Names | None = None
    # Whether the user listed the experts, so that a new name is an error. The field name is saved.
    closed: bool = False

    def align_forecasts(
        self, loss: losses.Loss, data: Any, *, one_round: bool, started: bool
    ) -> AlignedForecasts:
        """Return the forecasts as an array in the order of the names, with new names appended."""
        if type(data) is np.ndarray:
            return self._convert_unnamed(data)
        if one_round:
            converted = self._convert_complete_round(data) if loss.kind == "class" else None
        else:
            converted = None if loss.has_axis else self._convert_numeric_frame(data, started)
        if converted is not None:
            return converted
        if one_round and loss.has_axis and frames.is_frame(data):
            data = self._split_expert_rows(data)
        elif isinstance(data, list | tuple) and data and containers.is_named_row(data[0]):
            data = self._name_by_position(data) if one_round else containers.transpose_records(data)
        by_expert = containers.get_named_entries(data, one_round=one_round)
        if by_expert is None:
            return self._convert_unnamed(data)
        return self._add_experts(by_expert, started)._stack_experts(
            loss, data, by_expert, one_round=one_round, started=started
        )

    def _convert_unnamed(self, data: Any) -> AlignedForecasts:
        forecasts = validation.as_real_array("forecasts", data)
        return AlignedForecasts(self, forecasts, containers.ARRAY_OUTPUT)

    def _stack_experts(
        self,
        loss: losses.Loss,
        data: Any,
        by_expert: Mapping[Any, Any],
        *,
        one_round: bool,
        started: bool,
    ) -> AlignedForecasts:
        """Stack the entries of `data`, one per expert, with NaN for the experts that it omits."""
        labels = self
        if loss.kind == "quantile":
            by_expert = {n: containers.flatten_quantile_levels(v) for n, v in by_expert.items()}
        if not loss.has_axis and not one_round:
            by_expert = {n: containers.select_point_forecast(v) for n, v in by_expert.items()}
        by_class = {
            name: containers.get_named_entries(v, one_round=one_round) if loss.has_axis else None
            for name, v in by_expert.items()
        }
        if loss.kind == "class":
            labels = labels._add_classes([v for v in by_class.values() if v is not None], started)
        columns = labels.get_axis_labels(loss)
        arrays = {
            name: validation.as_real_array(f"the forecast of {name!r}", v)
            if by_class[name] is None
            else _build_vector(loss, name, by_class[name], columns)
            for name, v in by_expert.items()
            if not containers.is_missing(v) and by_class[name] != {}
        }
        shapes = {name: value.shape for name, value in arrays.items()}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"the experts' forecasts must have one shape, got {shapes}")
        missing = np.full(
            next(iter(shapes.values()), (len(columns),) if loss.has_axis else ()), np.nan
        )
        parts = [arrays.get(name, missing) for name in labels.experts or ()]
        # Expert-major memory order is the fastest to copy.
        forecasts = (
            np.array(parts) if one_round or not missing.ndim else np.array(parts).swapaxes(0, 1)
        )
        template = next((by_expert[name] for name, v in by_class.items() if v is not None), data)
        axis_labels = columns if loss.has_axis else None
        output_format = containers.OutputFormat(
            template, axis_labels, one_round, template is not data
        )
        return AlignedForecasts(labels, forecasts, output_format)

    def _convert_complete_round(self, data: Any) -> AlignedForecasts | None:
        """Fast path for a dict of dicts with a float for every known expert and class."""
        experts, classes = self.experts, self.classes
        if type(data) is not dict or not (experts and classes) or len(data) != len(experts):
            return None
        rows: list[Any] = [data.get(name) for name in experts]
        if not all(type(row) is dict and len(row) == len(classes) for row in rows):
            return None
        values = [row.get(label) for row in rows for label in classes]
        if not set(map(type, values)) <= {float, np.float64}:
            return None
        output_format = containers.OutputFormat(rows[0], classes, has_column_names=True)
        return AlignedForecasts(self, np.array(values).reshape(len(experts), -1), output_format)

    def _convert_numeric_frame(self, data: Any, started: bool) -> AlignedForecasts | None:
        """Fast path for a numeric frame whose columns are the experts, in order."""
        if not (frames.is_frame(data) and frames.has_only_numeric_columns(data)):
            return None
        columns = tuple(frames.wrap_frame(data).columns)
        labels = self._add_experts(columns, started)
        output_format = containers.OutputFormat(data, one_round=False)
        return (
            AlignedForecasts(labels, frames.to_matrix(data), output_format)
            if labels.experts == columns
            else None
        )

    def _split_expert_rows(self, frame: Any) -> Mapping[Any, Any]:
        """Split one round with a row per expert, named by a pandas index or else by position."""
        columns = containers.get_named_entries(frame, one_round=False) or {}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        index = list(getattr(frame, "index", range(len(rows))))
        if index == list(range(len(rows))):
            return self._name_by_position(rows)
        return dict(zip(validate_names("the index", index) or (), rows, strict=True))

    def _name_by_position(self, rows: Sequence[Any]) -> Mapping[Any, Any]:
        """Assign the known names, or positions, to one round's unnamed forecasts."""
        if self.experts and len(self.experts) != len(rows):
            raise ValueError(
                f"forecasts have {len(rows)} experts, but there are {len(self.experts)}"
            )
        return dict(zip(self.experts or range(len(rows)), rows, strict=True))

    def _add_experts(self, names: Iterable[Hashable], started: bool) -> Self:
        known = set(self.experts or ())
        new = [name for name in names if name not in known]
        if new and started and self.experts is None:
            raise ValueError(
                "these forecasts have names, but the earlier ones had none; "
                "pass experts= to name them"
            )
        if new and self.closed:
            raise ValueError(
                f"{new[0]!r} is not one of the experts; add it with add_expert, or drop it"
            )
        return (
            self._replace(experts=validate_names("forecasts", [*(self.experts or ()), *new]))
            if new or not known
            else self
        )

    def _add_classes(self, forecasts: Sequence[Mapping[Any, Any]], started: bool) -> Self:
        if self.classes is not None or not forecasts:
            return self
        if started:
            raise ValueError(
                "these classes have names, but the earlier ones had none; "
                "pass classes= to name them"
            )
        return self._replace(
            classes=validate_names("classes", dict.fromkeys(k for f in forecasts for k in f))
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        def to_hashable(name: Any) -> Any:
            return tuple(map(to_hashable, name)) if isinstance(name, list) else name

        return cls(to_hashable(data["experts"]), to_hashable(data["classes"]), data["closed"])

    def get_axis_labels(self, loss: losses.Loss) -> Sequence[Any]:
        """Return the classes, levels or grid points along a forecast's last axis."""
        return self.classes or loss.points

    def encode_prediction(self, loss: losses.Loss, prediction: Any) -> Any:
        """Convert a result of `predict` back to an array."""
        if prediction is None:
            return None
        entries = (
            containers.get_named_entries(prediction, one_round=True) if loss.has_axis else None
        )
        if entries is None:
            return validation.as_real_array("prediction", prediction)
        return _build_vector(loss, "the learner", entries, self.get_axis_labels(loss))

    def align_activations(self, awake: Any, *, one_round: bool) -> NDArray[Any]:
        """Return the activations in the experts' order. An omitted expert has activation 1."""
        # A series holds one activation per expert, in `run` too.
        index = None if frames.is_frame(awake) else alignment.get_pandas_index(awake)
        is_named_series = (
            index is not None
            and self.experts is not None
            and (not alignment.has_default_labels(index) or index.isin(self.experts).all())
        )
        by_expert = containers.get_named_entries(awake, one_round=one_round or is_named_series)
        if by_expert is None:
            return validation.as_real_array("awake", awake)
        for name in by_expert.keys() - set(self.experts or ()):
            raise ValueError(f"awake names {name!r}, which is not one of the experts")
        columns = [
            validation.as_real_array("awake", by_expert.get(name, 1.0))
            for name in self.experts or ()
        ]
        return np.stack(np.broadcast_arrays(*columns), axis=-1)

    def encode_outcome(self, outcome: Any, round_index: int) -> float:
        """Return one outcome as a number: a class becomes its index, and None becomes NaN."""
        if containers.is_missing(outcome):
            return np.nan
        if self.classes is not None:
            if outcome in self.classes:
                return self.classes.index(outcome)
            # A number is a class index only if it cannot be mistaken for a label.
            is_number = isinstance(outcome, int | float | np.number | np.bool_)
            has_text_labels = all(isinstance(c, str) and not c.isdecimal() for c in self.classes)
            if not is_number or (outcome == outcome and not has_text_labels):
                raise ValueError(
                    f"round {round_index}: the outcome {outcome!r} "
                    f"is not one of the classes {self.classes}"
                )
        elif isinstance(outcome, str):
            raise TypeError(
                f"round {round_index}: the outcome {outcome!r} is not a number; "
                "pass classes= if it is a label"
            )
        value = validation.as_real_array("the outcome", outcome)
        if value.ndim:
            raise ValueError(f"the outcome must be one number or label, got shape {value.shape}")
        return float(value)

    def encode_outcomes(self, outcomes: Any) -> NDArray[Any]:
        if self.classes is None:
            # The elementwise path below handles pandas' NA and raises the error for a label.
            try:
                return validation.as_real_array("outcomes", outcomes)
            except TypeError:
                pass
        values = np.asarray(outcomes, dtype=object if isinstance(outcomes, list | tuple) else None)
        if values.ndim != 1:
            raise ValueError(
                f"outcomes must have one entry for each round, got shape {values.shape}"
            )
        if values.dtype.kind == "O" or np.ma.isMaskedArray(outcomes):
            values = (
                np.ma.asarray(outcomes, dtype=object) if np.ma.isMaskedArray(outcomes) else values
            )
            codes: dict[Any, float] = {}
            return np.array(
                [
                    codes[y] if y in codes else codes.setdefault(y, self.encode_outcome(y, t))
                    for t, y in enumerate(values.tolist())
                ]
            )
        distinct, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
        encoded = map(self.encode_outcome, distinct.tolist(), first_indices.tolist(), strict=True)
        return np.fromiter(encoded, np.float64).take(inverse)


def _match_axis_points(entries: Mapping[Any, Any], points: Sequence[float]) -> dict[Any, Any]:
    """Key the entries by the loss's levels or grid points, which may differ by rounding."""
    rounded_points = {round(point, 12): point for point in points}
    # AutoGluon writes the mean beside the quantiles.
    numbers = {float(key): value for key, value in entries.items() if key != "mean"}
    return {
        rounded_points.get(round(key, 12), key): value for key, value in numbers.items()
    } or dict(entries)


def _build_vector(
    loss: losses.Loss, expert: Hashable, entries: Any, columns: Sequence[Any]
) -> NDArray[Any]:
    """Stack one expert's entries in the order of `columns`. An omitted class has probability 0."""
    if loss.kind != "class":
        entries = _match_axis_points(entries, columns)
    for key in entries.keys() - set(columns):
        hint = "; list every class in classes=" if loss.kind == "class" else ""
        raise ValueError(
            f"the forecast of {expert!r} names {key!r}, which is not among {tuple(columns)}{hint}"
        )
    fill_factor = 0.0 if loss.kind == "class" else np.nan
    if all(isinstance(value, float) for value in entries.values()):
        default = sum(entries.values()) * fill_factor
        return np.array([entries.get(key, default) for key in columns])
    values = {
        key: validation.as_real_array(f"the forecast of {expert!r}", value)
        for key, value in entries.items()
    }
    defaults = sum(values.values()) * fill_factor
    return np.stack([values.get(key, defaults) for key in columns], axis=-1)
