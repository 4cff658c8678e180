"""The layout of forecasts in the input and output columns of a frame."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame, Series
from quasisum._utils.diagnostics import emit_warning
from quasisum._utils.formatting import format_class_label, format_names, format_number_label
from quasisum._utils.validation import FloatArray
from quasisum.panel._columns import parse
from quasisum.panel._columns.diagnostics import ColumnError, ColumnWarning, Problem
from quasisum.panel._columns.infer import Reason, Role, infer_column_roles
from quasisum.panel._columns.parse import ModelColumns, ParsedName, Statistic
from quasisum.panel._columns.plausibility import has_similar_magnitude
from quasisum.panel._columns.profile import ColumnProfile, profile_columns
from quasisum.panel._factorize import factorize_rows
from quasisum.panel._keys import factorize_nullable_key
from quasisum.panel._settings import Settings

# The label of a model's only column.
_SCALAR_LABEL = ""


@dataclass(frozen=True)
class Layout:
    """The experts seen so far, and the classes, levels or grid points of each forecast.

    In a `binary` layout each model has one column, the probability of the second class.
    """

    experts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    binary: bool = False

    @property
    def forecast_width(self) -> int:
        return len(self.labels) or 1

    @property
    def has_suffixes(self) -> bool:
        """Whether each model has one column per label."""
        return bool(self.labels) and not self.binary

    def find_model_columns(
        self, frame: Frame, settings: Settings, experts: Sequence[str] | None = None
    ) -> ModelColumns:
        """Return the columns of the listed models, or else of the inferred ones.

        `experts` lists the models of this frame; `settings.experts` takes precedence.
        """
        listed = experts if settings.experts is None else settings.experts
        known = self.experts if listed is None else listed
        names = [str(name) for name in frame.columns if name not in settings.reserved]
        has_suffixes = self.has_suffixes or bool(settings.config.loss.points)
        selected = parse.select_model_columns(names, known, has_suffixes=has_suffixes)
        # A known model's column is read whatever its dtype, so that text in it is an error.
        candidates = {name for columns in selected.values() for name in columns}
        if listed is None:
            candidates.update(_list_numeric_columns(frame, settings, self.has_suffixes))
        groups = self._group_columns([n for n in names if n in candidates], settings, known)
        if listed is not None:
            return {model: groups[model] for model in listed if model in groups}
        indices = {name: index for index, name in enumerate(names)}
        return dict(sorted(groups.items(), key=lambda g: min(indices[n] for n in g[1].values())))

    def read_forecasts(
        self, frame: Frame, settings: Settings, experts: Sequence[str] | None = None
    ) -> tuple[Layout, list[FloatArray]]:
        """Return the layout with the frame's new experts, and every expert's forecasts.

        Each array has the shape (rows,), or (rows, labels) if there are labels.
        """
        groups = self.find_model_columns(frame, settings, experts)
        missing = [model for model in settings.experts or experts or () if model not in groups]
        if missing and not self.experts:
            description = (
                f"no forecasts of {format_names(missing)} in {format_names(frame.columns)}"
            )
            raise ColumnError(Problem.MISSING_MODELS, description, missing)
        if not groups:
            expected = "a numeric column for each model"
            if labels := self.labels if self.has_suffixes else _get_level_labels(settings):
                expected += f" and each of {format_names(labels)}, such as 'model_{labels[0]}'"
            description = f"expected {expected}, but the table has {format_names(frame.columns)}"
            raise ColumnError(Problem.NO_MODELS, description)
        layout = replace(self, experts=tuple(dict.fromkeys([*self.experts, *groups])))
        columns = {str(column.name): column for column in frame.iter_columns()}
        forecasts = [
            self._read_model(model, {k: columns[n] for k, n in groups[model].items()}, settings)
            if model in groups
            else self.build_missing_forecasts(len(frame))
            for model in layout.experts
        ]
        return layout, forecasts

    def warn_on_unread_columns(
        self, frame: Frame, settings: Settings, id_columns: Sequence[str]
    ) -> None:
        """Warn about columns that may be models, but that inference does not read."""
        groups = self.find_model_columns(frame, settings)
        read_names = [name for columns in groups.values() for name in columns.values()]
        profiles = {p.name: p for p in profile_columns(frame, settings.reserved)}
        unread = [profile for name, profile in profiles.items() if name not in read_names]
        reasons = infer_column_roles(
            unread, output_col=settings.output_col, has_class_suffixes=self.has_suffixes
        )
        causes: dict[str, list[str]] = {}
        for profile in unread:
            reason = reasons[profile.name]
            if reason.role is Role.UNREADABLE and not _is_series_code(profile, frame, id_columns):
                causes.setdefault("their numbers are stored as text", []).append(profile.name)
            elif reason is Reason.BOOLEAN and self.binary:
                causes.setdefault("they are boolean", []).append(profile.name)
        numeric_names = [name for name, reason in reasons.items() if reason.role is Role.MODEL]
        if numeric_names and read_names and settings.config.loss.kind in ("point", "quantile"):
            parsed = parse.parse_column_names([*read_names, *numeric_names])
            read_models = {*groups, *(parsed[name].model for name in read_names)}
            reference = profiles[read_names[0]].values
            causes["their names lack the level that the loss needs"] = [
                name
                for name in numeric_names
                if parsed[name].model not in read_models
                and has_similar_magnitude(profiles[name].values, reference)
            ]
        for cause, names in causes.items():
            if names:
                description = f"columns not read as models, because {cause}: {format_names(names)}"
                emit_warning(ColumnWarning(Problem.UNREAD_COLUMNS, description, names))

    def build_missing_forecasts(self, row_count: int) -> FloatArray:
        return np.full((row_count, self.forecast_width) if self.labels else row_count, np.nan)

    def build_output_columns(
        self, frame: Frame, settings: Settings, predictions: FloatArray
    ) -> list[Series]:
        """Return the output columns for predictions of shape (rows, forecast_width)."""
        name, loss = settings.output_col, settings.config.loss
        if not self.has_suffixes:
            return [frames.create_series(name, predictions[:, -1], frame)]
        columns = [
            frames.create_series(f"{name}_{label}", predictions[:, index], frame)
            for index, label in enumerate(self.labels)
        ]
        if loss.kind == "class":
            return [self._build_argmax_column(name, predictions, frame), *columns]
        medians = _compute_medians(loss.kind, np.array(loss.points), predictions)
        return [frames.create_series(name, medians, frame), *columns]

    def _group_columns(
        self, names: Sequence[str], settings: Settings, known: Collection[str]
    ) -> ModelColumns:
        if self.has_suffixes and settings.config.loss.kind == "class":
            return parse.group_columns_by_class(names, self.labels)
        parsed = parse.parse_column_names(names)
        if self.has_suffixes:
            return parse.group_columns_by_level(parsed, self.labels)
        levels = _get_level_labels(settings)
        columns = (
            _select_level_columns(parsed, levels[0], known)
            if levels
            else _select_point_columns(parsed, known)
        )
        return {model: {_SCALAR_LABEL: name} for model, name in columns.items()}

    def _read_model(self, model: str, columns: dict[str, Series], settings: Settings) -> FloatArray:
        arrays = {label: frames.to_float_array(column) for label, column in columns.items()}
        if self.binary:
            probabilities = arrays[_SCALAR_LABEL].astype(np.float64)
            return np.column_stack([1 - probabilities, probabilities])
        if not self.labels:
            return arrays[_SCALAR_LABEL]
        missing = [label for label in self.labels if label not in arrays]
        if missing and settings.config.loss.kind != "class":
            raise ValueError(
                f"model {model!r} has no column for {format_names(missing)}; add it, drop the "
                "model, or restrict the loss to the levels that all models have"
            )
        # A class without a column has probability 0 whenever the model is awake.
        default = np.where(np.isnan(next(iter(arrays.values()))), np.nan, 0)
        return np.column_stack([arrays.get(label, default) for label in self.labels])

    def _build_argmax_column(self, name: str, predictions: FloatArray, frame: Frame) -> Series:
        nw = frames.import_narwhals()
        is_integral = all(label.isdecimal() and label == str(int(label)) for label in self.labels)
        classes = np.array(self.labels, dtype=np.int64 if is_integral else str)
        argmax = frames.create_series(name, classes, frame)[predictions.argmax(axis=1)]
        is_awake = frames.create_series("awake", ~np.isnan(predictions[:, 0]), frame)
        masked = nw.when(is_awake).then(nw.col(name)).alias(name)
        column: Series = argmax.to_frame().select(masked).get_column(name)
        return column


def infer_layout(frame: Frame, settings: Settings, outcome_frame: Frame | None = None) -> Layout:
    """Return the layout of a panel's first frame, with no experts yet."""
    loss = settings.config.loss
    if loss.kind != "class":
        return Layout(labels=_get_level_labels(settings) if loss.has_axis else ())
    observed = [] if outcome_frame is None else list_outcome_classes(outcome_frame, settings)
    return _infer_class_layout(_list_numeric_columns(frame, settings, True), settings, observed)


def list_outcome_classes(frame: Frame, settings: Settings) -> list[str]:
    """Return the distinct labels in the target column, or [] unless the loss is for classes."""
    if settings.config.loss.kind != "class" or settings.target_col not in frame.columns:
        return []
    distinct = frames.get_column(frame, settings.target_col, "target_col").unique()
    valid = distinct[np.flatnonzero(frames.get_valid_mask(distinct))]
    return list(dict.fromkeys(map(format_class_label, valid.to_list())))


def _get_level_labels(settings: Settings) -> tuple[str, ...]:
    return tuple(map(format_number_label, settings.config.loss.points))


def _list_numeric_columns(frame: Frame, settings: Settings, has_suffixes: bool) -> list[str]:
    profiles = [p for p in profile_columns(frame, settings.reserved) if p.is_numeric]
    reasons = infer_column_roles(
        profiles, output_col=settings.output_col, has_class_suffixes=has_suffixes
    )
    return [name for name, reason in reasons.items() if reason.role is Role.MODEL]


def _select_point_columns(parsed: dict[str, ParsedName], known: Collection[str]) -> dict[str, str]:
    """Return {model: column} for a loss without levels. A model is named after its column."""
    centers = parse.find_center_columns(parsed, prefer_median=False)
    columns = {}
    for name, (model, statistic, _) in parsed.items():
        is_center = centers.get(model) == name
        if is_center and model in known and name not in known:
            columns[model] = name
        elif (
            is_center or name in known or statistic not in (Statistic.QUANTILE, Statistic.PARAMETER)
        ):
            columns[name] = name
    return columns


def _select_level_columns(
    parsed: dict[str, ParsedName], label: str, known: Collection[str]
) -> dict[str, str]:
    """Return {model: column} for a loss with the single quantile level `label`."""
    # "a_0.9" can be a model's full name. It is a level if the model is known, or if several
    # models have that level and either have other levels too or are all that the table has.
    groups = parse.group_columns_by_level(parsed, [label])
    if known:
        has_numbered_levels = any(m in known and g[label] not in known for m, g in groups.items())
    else:
        with_other_levels = {e.model for e in parsed.values() if e.label not in (None, label)}
        has_numbered_levels = len(groups) > 1 and (
            groups.keys() <= with_other_levels or all(n.startswith(tuple(groups)) for n in parsed)
        )
    if not has_numbered_levels:
        groups = parse.group_columns_by_level(parsed, [label], include_numbered=False)
    columns = {model: group[label] for model, group in groups.items()}
    is_median = label == parse.MEDIAN_LABEL
    centers = parse.find_center_columns(parsed, prefer_median=True)
    # A known model that is named after a column reads that column, or else its own median.
    by_name = {name: name for name in parsed if name in known and name not in columns}
    if is_median:
        by_name |= {m: centers[m] for m in by_name if m in centers and centers[m] not in known}
    columns = {m: n for m, n in columns.items() if m in known or n not in by_name} | by_name

    if is_median or not (groups or any(e.statistic is Statistic.QUANTILE for e in parsed.values())):
        used_models = {parsed[name].model for name in columns.values()}
        columns |= {model: name for model, name in centers.items() if model not in used_models}
        columns |= {
            name: name
            for name, entry in parsed.items()
            if entry.statistic is Statistic.NUMBERED and entry.model not in groups
        }
    return columns


def _is_series_code(profile: ColumnProfile, frame: Frame, id_columns: Sequence[str]) -> bool:
    """Return whether text consists of codes: no decimal number, and constant in each series."""
    if any(re.search(r"\d[.,]\d", cell) for cell in profile.sample_cells):
        return False
    keys = [factorize_nullable_key(frame.get_column(name)) for name in id_columns]
    series = factorize_rows(keys, len(frame))
    pairs = factorize_rows([series, factorize_nullable_key(profile.column)], len(frame))
    return pairs.count == series.count


def _compute_medians(kind: str, points: FloatArray, predictions: FloatArray) -> FloatArray:
    """Return where each CDF reaches 0.5, or the quantile interpolated at that level."""
    if kind == "cdf":
        medians = points[(predictions[:, :-1] < 0.5).sum(axis=1)]
        return np.where(np.isnan(predictions[:, 0]), np.nan, medians)
    index, fraction = divmod(float(np.interp(0.5, points, np.arange(len(points)))), 1)
    lower = predictions[:, int(index)]
    return lower + fraction * (predictions[:, int(index) + 1] - lower) if fraction else lower.copy()


def _infer_class_layout(
    names: Sequence[str], settings: Settings, observed_classes: Collection[str]
) -> Layout:
    if settings.classes is not None:
        labels = tuple(map(format_class_label, settings.classes))
        groups = parse.group_columns_by_class(names, labels)
        has_suffixes = any(len(columns) > 1 for columns in groups.values())
        return Layout(labels=labels, binary=len(labels) == 2 and not has_suffixes)
    classes = parse.infer_classes(names, observed_classes)
    if set(observed_classes) <= {"0", "1"}:
        # Columns model_0, model_1 and model_2 are three models, not one model's classes.
        has_numbered_models = (
            all(map(str.isdecimal, classes))
            and len(parse.group_columns_by_class(names, classes)) < 2
        )
        if has_numbered_models or not set(observed_classes) <= set(classes):
            return Layout(labels=("0", "1"), binary=True)
    if classes:
        return Layout(labels=tuple(classes))
    if decimals := [label for label in observed_classes if re.fullmatch(r"-?\d+\.\d+", label)]:
        raise ValueError(
            f"{settings.config.loss.name} loss is for classes, but {settings.target_col!r} holds "
            f"measurements such as {min(decimals)}; choose a loss for numbers, such as square"
        )
    raise ColumnError(
        Problem.MISSING_CLASS_COLUMNS,
        f"expected a column for each model and class, such as 'model_{min(observed_classes)}', "
        f"but the table has {format_names(names)}",
    )
