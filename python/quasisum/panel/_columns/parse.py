"""The model, and the level or class, that a column name denotes."""

import re
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from quasisum._utils.formatting import SEPARATOR, format_class_label, format_number_label
from quasisum.panel._columns.diagnostics import ColumnError, Problem

# {model: {label: column name}}
type ModelColumns = dict[str, dict[str, str]]

# The model of AutoGluon's columns "mean", "0.1", ..., which have no prefix.
UNNAMED_MODEL = "model"
MEDIAN_LABEL = "0.5"

_DECIMAL = r"\d*\.?\d+(?:e[-+]?\d+)?"
_FRACTION = r"0?\.\d+"
_DELIMITER = r"[-_:/| ]"
_INTERVAL_PATTERN = re.compile(rf"(.+)[-_](lo|hi)[-_]({_DECIMAL})")
# The optional suffix is the delta of neuralforecast's HuberQLoss.
_FRACTION_PATTERN = re.compile(rf"(.+?){SEPARATOR}ql?({_FRACTION})(?:_d{_DECIMAL})?")
_PERCENTILE_PATTERN = re.compile(rf"(.+?)(-q-|{SEPARATOR}[qp])({_DECIMAL})")
_NUMBER_PATTERN = re.compile(rf"(.+?){_DELIMITER}(-?{_DECIMAL})")
_LEADING_LEVEL_PATTERN = re.compile(rf"({_FRACTION}|mean)(?:{_DELIMITER}(.+))?")
_MEAN_PATTERN = re.compile(rf"(.+){SEPARATOR}mean")
# The columns that neuralforecast adds with return_params=True.
_PARAMETER_PATTERN = re.compile(
    r"(.+?)-(?:loc|scale|df|logits|total_count|log_mu|beta_[lr]"
    r"|(?:spline_knot|spline_height|quantile_knot)_\d+"
    r"|(?:lambda|mu|std|total_count|probs|weight)-\d+)"
)
_LAST_WORD_PATTERN = re.compile(rf"(.+){SEPARATOR}(.+)")


class Statistic(Enum):
    """What a column holds, according to its name."""

    POINT = auto()
    MEAN = auto()
    MEDIAN = auto()
    QUANTILE = auto()
    # "ses_0.9" is a level, a grid point or the full name of a model, depending on the loss.
    NUMBERED = auto()
    PARAMETER = auto()


class ParsedName(NamedTuple):
    model: str
    statistic: Statistic
    # The level or grid point, as `format_number_label` writes it.
    label: str | None = None


def parse_column_names(names: Collection[str]) -> dict[str, ParsedName]:
    """Parse the names together, since a suffix can depend on the model's other columns.

    >>> [name.label for name in parse_column_names(["a-hi-50", "a_ql0.1", "b-q-0.9"]).values()]
    ['0.75', '0.1', '0.9']
    """
    percentiles: dict[str, list[float]] = {}
    for match in filter(None, map(_PERCENTILE_PATTERN.fullmatch, names)):
        percentiles.setdefault(match[1], []).append(float(match[3]))
    fractional_models = {
        model for model, numbers in percentiles.items() if min(numbers) < 1 and max(numbers) <= 1
    }
    parsed = {name: _parse_name(name, fractional_models) for name in names}

    def find_models(*statistics: Statistic) -> set[str]:
        return {entry.model for entry in parsed.values() if entry.statistic in statistics}

    with_forecasts = find_models(Statistic.POINT, Statistic.MEDIAN, Statistic.QUANTILE)
    with_levels = {e.model for e in parsed.values() if e.label and 0 < float(e.label) < 1}
    with_mean = find_models(Statistic.MEAN)
    for name, (model, statistic, label) in parsed.items():
        # Without other columns of the same model, "large-scale" and "rolling_mean" are models.
        if (statistic is Statistic.PARAMETER and model not in with_forecasts) or (
            statistic is Statistic.MEAN and model not in with_levels
        ):
            parsed[name] = ParsedName(name, Statistic.POINT)
        elif statistic is Statistic.NUMBERED and model in with_mean and 0 < float(label or 0) < 1:
            parsed[name] = ParsedName(model, Statistic.QUANTILE, label)
    return parsed


def quantile_levels(names: Collection[str]) -> list[float]:
    """Return the quantile levels that the column names contain, in increasing order.

    Args:
        names: The column names of a table.

    >>> quantile_levels(["ETS", "ETS-lo-80", "ETS-hi-80"])
    [0.1, 0.5, 0.9]
    """
    parsed, levels = parse_column_names(list(map(str, names))), set()
    for name, (model, statistic, label) in parsed.items():
        is_quantile = statistic is Statistic.QUANTILE
        if label and (
            is_quantile or re.search(rf"(^|{_DELIMITER}){_FRACTION}($|{_DELIMITER})", name)
        ):
            levels.add(float(label))
        if is_quantile and (model in parsed or f"{model}-median" in parsed):
            levels.add(0.5)
    return sorted(level for level in levels if 0 < level < 1)


def select_model_columns(
    column_names: Iterable[str], models: Collection[str], *, has_suffixes: bool
) -> dict[str, list[str]]:
    """Return the columns that may belong to each of `models`.

    With `has_suffixes`, those include the model's name followed by a level or class.

    >>> select_model_columns(["a_0.5", "ab_0.5", "b"], ["a", "b"], has_suffixes=True)
    {'a': ['a_0.5'], 'b': ['b']}
    """
    selected: dict[str, list[str]] = {model: [] for model in models}
    parsed = parse_column_names(list(column_names))
    for name, entry in parsed.items():
        owners = {name}
        if has_suffixes:
            owners |= {entry.model, *(name[: m.start()] for m in re.finditer(SEPARATOR, name))}
        elif entry.model not in parsed and _is_center(entry):
            owners.add(entry.model)
        for model in owners & selected.keys():
            selected[model].append(name)
    return selected


def group_columns_by_level(
    parsed: dict[str, ParsedName], labels: Collection[str], *, include_numbered: bool = True
) -> ModelColumns:
    """Return each model's columns for the quantile levels or grid points in `labels`."""
    groups: ModelColumns = {}
    for name, (model, statistic, label) in parsed.items():
        if label in labels and (include_numbered or statistic is Statistic.QUANTILE):
            _add_column(groups, model, str(label), name)
    if MEDIAN_LABEL in labels:
        # Forecasting libraries write intervals around a median or a point forecast.
        for model, columns in groups.items():
            for center in (f"{model}-median", model):
                if center in parsed:
                    columns.setdefault(MEDIAN_LABEL, center)
    return groups


def find_center_columns(parsed: dict[str, ParsedName], *, prefer_median: bool) -> dict[str, str]:
    """Return the column with each model's mean or median, by model."""
    priorities = [Statistic.POINT, Statistic.MEAN, Statistic.MEDIAN, Statistic.QUANTILE]
    return {
        entry.model: name
        for statistic in (priorities if prefer_median else reversed(priorities))
        for name, entry in parsed.items()
        if entry.statistic is statistic and _is_center(entry)
    }


def group_columns_by_class(names: Iterable[str], classes: Collection[str]) -> ModelColumns:
    """Return the columns whose names end in one of `classes`. The longest suffix wins."""
    groups: ModelColumns = {}
    for name in names:
        for separator in re.finditer(SEPARATOR, name):
            label = format_class_label(name[separator.end() :])
            if separator.start() and label in classes:
                _add_column(groups, name[: separator.start()], label, name)
                break
    return groups


def infer_classes(names: Sequence[str], observed_classes: Collection[str]) -> list[str]:
    """Return the classes that the names end in, given the classes that occur as outcomes.

    >>> infer_classes(["a_no_rain", "a_rain", "a_snow", "wind_speed"], ["no_rain", "rain"])
    ['no_rain', 'rain', 'snow']
    """
    groups = group_columns_by_class(names, observed_classes)
    grouped_names = {name for columns in groups.values() for name in columns.values()}
    for name in names:
        match = _LAST_WORD_PATTERN.fullmatch(name)
        if match and name not in grouped_names and (match[1] in groups or not observed_classes):
            _add_column(groups, match[1], format_class_label(match[2]), name)
    return sorted({label for columns in groups.values() if len(columns) > 1 for label in columns})


def _parse_name(name: str, fractional_models: Collection[str]) -> ParsedName:
    if match := _INTERVAL_PATTERN.fullmatch(name):
        level = 0.5 + float(match[3]) / (200 if match[2] == "hi" else -200)
        return ParsedName(match[1], Statistic.QUANTILE, format_number_label(level))
    if match := _FRACTION_PATTERN.fullmatch(name):
        return ParsedName(match[1], Statistic.QUANTILE, format_number_label(float(match[2])))
    if match := _PERCENTILE_PATTERN.fullmatch(name):
        level = float(match[3]) / (1 if match[1] in fractional_models else 100)
        statistic = Statistic.QUANTILE if match[2] == "-q-" else Statistic.NUMBERED
        return ParsedName(match[1], statistic, format_number_label(level))
    if match := _PARAMETER_PATTERN.fullmatch(name):
        return ParsedName(match[1], Statistic.PARAMETER)
    if match := _NUMBER_PATTERN.fullmatch(name):
        return ParsedName(match[1], Statistic.NUMBERED, format_number_label(float(match[2])))
    if match := _MEAN_PATTERN.fullmatch(name):
        return ParsedName(match[1], Statistic.MEAN)
    if match := _LEADING_LEVEL_PATTERN.fullmatch(name):
        model = match[2] or UNNAMED_MODEL
        if match[1] == "mean":
            return ParsedName(model, Statistic.MEAN)
        return ParsedName(model, Statistic.NUMBERED, format_number_label(float(match[1])))
    if (model := name.removesuffix("-median")) != name:
        return ParsedName(model, Statistic.MEDIAN)
    return ParsedName(name, Statistic.POINT)


def _is_center(entry: ParsedName) -> bool:
    if entry.statistic is Statistic.QUANTILE:
        return entry.label == MEDIAN_LABEL
    return entry.statistic in (Statistic.POINT, Statistic.MEAN, Statistic.MEDIAN)


def _add_column(groups: ModelColumns, model: str, label: str, name: str) -> None:
    existing = groups.setdefault(model, {}).setdefault(label, name)
    if existing != name:
        description = f"columns {existing!r} and {name!r} both give {label} for {model!r}"
        raise ColumnError(Problem.AMBIGUOUS_LEVELS, description, (existing, name))
