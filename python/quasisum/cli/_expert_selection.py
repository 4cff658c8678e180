"""The forecast columns of a table, under --experts, --exclude and --join."""

import warnings
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from quasisum._utils.formatting import format_names
from quasisum.cli._column_parsing import ColumnParser
from quasisum.cli._table import resolve_column_name
from quasisum.panel import Panel
from quasisum.panel._columns.aliases import normalize_column_name
from quasisum.panel._columns.infer import Reason, Role, infer_column_roles
from quasisum.panel._columns.parse import select_model_columns
from quasisum.panel._columns.profile import ColumnProfile

NOT_AN_EXPERT = "not an expert"
_REASON_TEXTS = {
    Reason.PREVIOUS_OUTPUT: "a result",
    Reason.EMPTY: "empty",
    Reason.NOT_NUMERIC: "not numbers",
    Reason.BOOLEAN: "not numbers",
    Reason.KEY_NAME: "an id or a time, by its name",
    Reason.LEADING_ZEROS: "codes with leading zeros",
    Reason.ROW_NUMBERS: "row numbers",
}
_UNREADABLE_CONTENTS = {
    Reason.NUMERIC_TEXT: "numbers stored as text",
    Reason.MOSTLY_TEXT: "more text than numbers",
}


class ColumnSelection(NamedTuple):
    forecasts: dict[str, pl.Series]
    # The forecasts and the other numeric columns, whose names also decide how `Panel` reads them.
    numbers: dict[str, pl.Series]
    experts: list[str] | None  # None if the models are inferred, so that `Panel` checks them
    exclusion_reasons: dict[str, str]  # for each column that is neither a key nor a forecast


def select_experts(
    panel: Panel,
    key_columns: Mapping[str, pl.Series],
    names: Sequence[str],
    parser: ColumnParser,
    args: Namespace,
) -> ColumnSelection:
    """Select the forecasts among the columns `names`. `key_columns` may include the target."""
    settings = panel.settings
    if settings.output_col in names:
        raise ValueError(
            f"the table already has {settings.output_col!r}; drop it, or choose --output-column"
        )
    if conflicts := [name for name in args.experts or () if name in key_columns]:
        raise ValueError(f"--experts names {format_names(conflicts)}, which is the target or a key")
    requested = args.experts or settings.experts or (() if args.join else panel.experts)
    excluded = _flatten_columns(_match_models(panel, names, args.exclude or (), "--exclude"))
    option = "--prior" if args.prior and not args.experts else "--experts"
    listed_models = _match_models(panel, names, requested or panel.experts, option)
    listed = _flatten_columns(listed_models) - excluded
    candidates = [name for name in names if name in listed or not (requested or name in excluded)]
    numbers, reasons = _parse_candidates(panel, key_columns, candidates, listed, parser)

    experts = [m for m, own in listed_models.items() if listed & set(own)] if requested else None
    frame = pl.DataFrame({**key_columns, **numbers})
    models = panel.model_columns(frame, experts=experts) if numbers else {}
    if not models or (experts and not panel.experts and len(models) < len(experts)):
        loss = settings.config.loss
        unit = "each model and level or class, as in 'a_0.5'" if loss.has_axis else "each model"
        raise ValueError(
            f"{loss.name} loss needs a numeric column for {unit}"
            f"{f' ({format_names(requested)})' if requested else ''}, but the other columns are "
            f"{format_names(names) or 'none'}; see --experts"
        )
    if not requested and not panel.experts and len(models) == 1:
        _check_single_model(next(iter(models)), parser.table.names)
    used = _flatten_columns(models)
    reasons |= dict.fromkeys(excluded, "excluded")
    default_reason = NOT_AN_EXPERT if requested else "not named as this loss needs"
    return ColumnSelection(
        {name: values for name, values in numbers.items() if name in used},
        numbers,
        list(models) if requested else None,
        {name: reasons.get(name, default_reason) for name in names if name not in used},
    )


def _match_models(
    panel: Panel, names: Sequence[str], models: Collection[str], option: str
) -> dict[str, list[str]]:
    """Return the columns of each of `models` that the table has."""
    loss = panel.settings.config.loss
    matches = select_model_columns(names, models, has_suffixes=loss.has_axis or bool(loss.points))
    matches = {model: columns for model, columns in matches.items() if columns}
    # A daily job repeats its options, although its tables may lack a model.
    for model in () if panel.experts else models:
        if model not in matches:
            name = resolve_column_name(model, names, option)
            matches[name] = [name]
    return matches


def _flatten_columns(models: Mapping[str, list[str]]) -> set[str]:
    return {name for columns in models.values() for name in columns}


def classify_columns(
    panel: Panel,
    names: Sequence[str],
    parser: ColumnParser,
    *,
    listed: Collection[str] = (),
    outcomes: pl.Series | None = None,
) -> dict[str, Reason]:
    table, loss = parser.table, panel.settings.config.loss
    profiles = [
        # In a typed file, a text column is text by its author's choice.
        ColumnProfile(table[name], parser.numbers.parse_column(name).values)
        if table.typed_source is None or table[name].dtype.is_numeric()
        else ColumnProfile(table[name])
        for name in names
    ]
    has_numeric_outcomes = outcomes is not None and loss.kind in ("point", "quantile")
    return infer_column_roles(
        profiles,
        output_col=panel.settings.output_col,
        listed=listed,
        has_class_suffixes=loss.has_axis,
        outcomes=outcomes.to_numpy() if outcomes is not None and has_numeric_outcomes else None,
    )


def _parse_candidates(
    panel: Panel,
    key_columns: Mapping[str, pl.Series],
    names: Sequence[str],
    listed: Collection[str],
    parser: ColumnParser,
) -> tuple[dict[str, pl.Series], dict[str, str]]:
    """Return the columns that may be forecasts as floats, and the reason against each other one."""
    outcomes = key_columns.get(panel.settings.target_col)
    numbers, reasons = {}, {}
    for name, reason in classify_columns(
        panel, names, parser, listed=listed, outcomes=outcomes
    ).items():
        if reason.role == Role.MODEL or reason == Reason.INVALID_CELLS:
            remedy = "correct it or leave it empty"
            remedy += (
                "" if name in listed else ". If the column is no forecast, pass it to --exclude"
            )
            numbers[name] = parser.numbers.parse_strictly(name, remedy)
            continue
        if content := _UNREADABLE_CONTENTS.get(reason):
            message = f"{name!r} holds {content}, so it is no expert; see --experts and --exclude"
            warnings.warn(message, stacklevel=1)
        reasons[name] = _REASON_TEXTS.get(reason, "text")
    return numbers, reasons


def _check_single_model(model: str, column_names: Collection[str]) -> None:
    has_model_column = not {"model", "model_id"}.isdisjoint(
        map(normalize_column_name, column_names)
    )
    if has_model_column and normalize_column_name(model) == "value":
        raise ValueError("each model has its own rows in this table; pivot them to columns")
    warnings.warn(f"{model!r} is the only expert; each model needs its own column", stacklevel=1)
