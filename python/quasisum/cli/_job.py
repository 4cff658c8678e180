"""From the options and a table to a `Panel` and the typed frame that it reads."""

import re
from argparse import Namespace
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from quasisum._utils.formatting import SEPARATOR, format_names
from quasisum.cli import _timing
from quasisum.cli._column_parsing import ColumnParser
from quasisum.cli._expert_selection import ColumnSelection, select_experts
from quasisum.cli._key_inference import Keys, infer_keys
from quasisum.cli._option_values import is_none, parse_definition, parse_duration, parse_prior
from quasisum.cli._table import Table, find_column_name, fold_text, is_text, resolve_column_name
from quasisum.cli._table_io import is_parquet, is_typed_output
from quasisum.cli._time_parsing import convert_offset_text, try_parse_integers
from quasisum.generators import Generator
from quasisum.losses import Loss
from quasisum.panel import Panel, quantile_levels
from quasisum.rules import Rule

# The hubverse format, and that of the earlier COVID-19 hubs.
_HUB_COLUMN_SETS = ({"output_type", "output_type_id", "value"}, {"type", "quantile", "value"})
_TOTAL_LABEL_PATTERN = r"(?i)^\s*(grand |sub)?(totals?|sum|summe|average|mean):?\s*$"
# In fewer rows, the last can equal the sum of the others by chance.
_MIN_ROWS_FOR_TOTAL = 8


class Job(NamedTuple):
    """A panel and its input. `keys` are spelled as in `table`, and `frame` as in `panel`."""

    panel: Panel
    table: Table
    keys: Keys
    frame: pl.DataFrame
    selection: ColumnSelection

    def get_added_columns(self, result: pl.DataFrame) -> pl.DataFrame:
        """Return the columns that the panel added to `frame`, with null in place of NaN."""
        return result[:, self.frame.width :].fill_nan(None)

    def build_output(self, added: pl.DataFrame, output_path: str) -> pl.DataFrame:
        """Return the input table and the `added` columns."""
        if conflicts := sorted(set(self.table.names) & set(added.columns)):
            raise ValueError(
                f"the table already has {format_names(conflicts)}; choose --output-column"
            )
        columns = self.table.frame.to_dict()
        if is_typed_output(output_path) and self.table.typed_source is None:
            for column in self.frame:
                if column.name in self.keys[1:]:
                    columns[column.name] = convert_offset_text(column)
                elif column.dtype.is_float() and column.name in columns:
                    columns[column.name] = column
        elif self.table.typed_source is not None and is_parquet(output_path):
            columns = self.table.typed_source.to_dict()
        return pl.DataFrame(columns | added.to_dict())


def parse_definitions(args: Namespace, column_names: Collection[str]) -> dict[str, Any]:
    """Return the loss, generator and rule that the options name."""
    definitions = {}
    for option, family in {"loss": Loss, "generator": Generator, "rule": Rule}.items():
        if text := getattr(args, option):
            needs_levels = text.lower().startswith("pinball") and not re.search(r"\d", text)
            levels = quantile_levels(column_names) if needs_levels else None
            definitions[option] = parse_definition(family, text, levels=levels)
    return definitions


def check_wide_format(table: Table) -> None:
    names = set(map(fold_text, table.names))
    if any(hub_names <= names for hub_names in _HUB_COLUMN_SETS):
        raise ValueError(
            "this is a forecast hub's long table, but each model needs its own columns; "
            "combine it with quasisum.hub in Python, or reshape it with quasisum.hub.to_wide"
        )


def create_job(table: Table, args: Namespace) -> Job:
    """Create a panel for a table."""
    definitions = {"loss": Loss.resolve("square"), **parse_definitions(args, table.names)}
    has_outcomes = args.command == "run" and definitions["loss"].kind != "density"
    target = _resolve_target(table, args, definitions["loss"])
    keys, candidates = infer_keys(table, args, target)
    by = None
    if args.by is not None:
        names = list(dict.fromkeys([*table.names, "horizon"]))
        by = [] if is_none(args.by) else [resolve_column_name(n, names, "--by") for n in args.by]
    if keys.time is None:
        _check_time_not_needed(args, keys, by)
        _timing.check_row_order(keys, candidates, args)

    parser = ColumnParser(table, args, {})
    # The panel needs a name for each key, even for one that the table lacks.
    time = keys.time if keys.time is not None else _make_unused_name("row", table)
    cutoff = keys.cutoff or (_make_unused_name("cutoff", table) if args.as_of else None)
    group_names = [name for name in by or () if name in table.names]
    columns = parse_keys(parser, keys, group_names, as_of=(cutoff, args.as_of))
    if keys.time is None:
        columns[time] = pl.int_range(1, len(table) + 1, eager=True)
    _timing.check_timing(keys, candidates, args)
    panel = Panel(
        **definitions,
        **parse_timing_options(args, has_dates=not columns[time].dtype.is_integer()),
        id_col=keys.ids or None,
        time_col=time,
        cutoff_col=cutoff,
        horizon_col=keys.horizon or "horizon",
        target_col=target,
        output_col=args.output_column or "combined",
        by=by,
        classes=args.classes,
        prior=parse_prior(args.prior) if args.prior else None,
        threads=args.threads,
    )
    if has_outcomes:
        columns[target] = parse_outcomes(parser, target, panel)
    other_names = [name for name in table.names if name not in columns and name != target]
    selection = select_experts(panel, columns, other_names, parser, args)
    if has_outcomes and keys.time is None and args.skip_footer is None:
        _check_no_total_row(table, [columns[target], *selection.forecasts.values()][:2], target)
    panel._metadata |= parser.export_formats()
    return Job(panel, table, keys, pl.DataFrame(columns | selection.numbers), selection)


def parse_timing_options(args: Namespace, *, has_dates: bool) -> dict[str, Any]:
    """Return the timing arguments of `Panel` for which an option was passed."""
    arguments: dict[str, Any] = {
        "steps_ahead": _timing.get_steps_ahead(args),
        "revision_window": args.revision_window,
    }
    for option in ("lag", "expire"):
        if text := getattr(args, option):
            arguments[option] = parse_duration(f"--{option}", text, has_dates=has_dates)
    return {name: value for name, value in arguments.items() if value is not None}


def _resolve_target(table: Table, args: Namespace, loss: Loss) -> str:
    if args.target is None:
        if loss.kind == "density":
            return _make_unused_name("y", table)
        raise ValueError(
            f"name the outcome with --target; the table has {format_names(table.names)}"
        )
    if args.command == "run":
        return resolve_column_name(args.target, table.names, "--target")
    # New forecasts have no outcomes yet.
    return find_column_name(args.target, table.names) or args.target


def _check_time_not_needed(args: Namespace, keys: Keys, by: list[str] | None) -> None:
    is_shared = by is not None and not set(keys.ids) <= set(by)
    features = {"--state": args.state, "--lag": args.lag, "sharing weights among series": is_shared}
    for feature, is_used in features.items():
        if is_used:
            raise ValueError(
                f"{feature} needs a column of dates or integer times; name it with --time"
            )


def parse_keys(
    parser: ColumnParser,
    keys: Keys,
    group_names: Sequence[str] = (),
    *,
    as_of: tuple[str | None, str | None] = (None, None),
    keep_integers: bool = False,
) -> dict[str, pl.Series]:
    """Return the key columns and the columns `group_names`, by name.

    Args:
        parser: The parser of the table.
        keys: The key columns.
        group_names: The columns of --by.
        as_of: The name of the cutoff column to add, and the value of --as-of.
        keep_integers: As for `parse_times`.
    """
    cutoff_name, cutoff_text = as_of
    if cutoff_text and keys.cutoff is not None:
        raise ValueError(f"--as-of gives the cutoff, but so does the column {keys.cutoff!r}")
    time_names = [name for name in (keys.time, keys.cutoff) if name is not None]
    times = parser.parse_times(time_names, cutoff_text, keep_integers=keep_integers)
    time_names += [cutoff_name] if cutoff_name and cutoff_text else []
    columns = dict(zip(time_names, times, strict=True))
    for name in (*keys.columns, *group_names):
        if name not in columns:
            horizons = try_parse_integers(parser.table[name]) if name == keys.horizon else None
            columns[name] = parser.parse_labels(name) if horizons is None else horizons
    return columns


def parse_outcomes(parser: ColumnParser, name: str, panel: Panel) -> pl.Series:
    settings = panel.settings
    if settings.config.loss.kind == "class":
        other_names = () if panel.labels else set(parser.table.names) - {name}
        suffixes = (re.split(SEPARATOR, other_name)[-1] for other_name in other_names)
        return parser.parse_classes(name, {*panel.labels, *(settings.classes or ()), *suffixes})
    is_mostly_text = 2 * parser.numbers.parse_column(name).is_invalid.sum() > len(parser.table)
    remedy = "for classes use --loss log or --loss brier" if is_mostly_text else None
    return parser.numbers.parse_strictly(name, remedy or "correct it or leave it empty")


def _check_no_total_row(table: Table, columns: list[pl.Series], target: str) -> None:
    """Reject a last row of totals, which only an invalid time would otherwise reveal."""
    last_cells = (column[-1:].cast(pl.String) for column in table.frame if is_text(column))
    is_total = any(
        cell.str.contains(_TOTAL_LABEL_PATTERN).any()
        and cell.name != target
        and (table[cell.name] == cell[0]).sum() == 1
        for cell in last_cells
    )
    if len(table) >= _MIN_ROWS_FOR_TOTAL and all(column.dtype.is_float() for column in columns):
        arrays = [column.to_numpy() for column in columns]
        is_total |= all(x[-1] and np.isclose(x[-1], np.nansum(x[:-1]), atol=0) for x in arrays)
    if is_total:
        raise ValueError(
            f"{table.format_row(-1)} looks like a row of totals; drop it with --skip-footer 1, "
            "or keep it with --skip-footer 0"
        )


def _make_unused_name(name: str, table: Table) -> str:
    return _make_unused_name(f"{name}_", table) if name in table.names else name
