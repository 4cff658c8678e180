"""The cells of a table as the typed columns that a `Panel` reads."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import polars as pl

from quasisum.cli._dates import ANY_SHAPE, get_field_order
from quasisum.cli._number_parsing import NumberParser
from quasisum.cli._table import Table, find_first_true, fold_text, is_missing, is_text, to_text
from quasisum.cli._time_parsing import TimeColumn, is_date_column, parse_times
from quasisum.panel._columns.aliases import is_key_name

_DATE_ORDER_PREFIX = "date_order:"
_DECIMAL_MARK_PREFIX = "decimal_mark:"
_BOOLEAN_PATTERN = re.compile(r"true|false", re.IGNORECASE)


class ColumnParser:
    """Parses the columns of one table.

    Args:
        table: The input table.
        args: The options, of which --decimal and --date-format are read.
        metadata: The result of `export_formats` for a daily job's earlier files.
    """

    def __init__(self, table: Table, args: Namespace, metadata: Mapping[str, str]) -> None:
        self.table = table
        self.date_format: str | None = args.date_format
        # A file with another separator comes from another program or locale.
        self._mark_key = _DECIMAL_MARK_PREFIX + (table.separator or "")
        self._saved_mark = metadata.get(self._mark_key)
        self._date_orders = {
            key.removeprefix(_DATE_ORDER_PREFIX): order
            for key, order in metadata.items()
            if key.startswith(_DATE_ORDER_PREFIX)
        }
        if self.date_format:
            self._date_orders = {ANY_SHAPE: get_field_order(self.date_format)}
        names = (n for n in table.names if not is_key_name(n) and not is_date_column(table[n]))
        self.numbers = NumberParser(table, names, args.decimal, self._saved_mark or None)

    def export_formats(self) -> dict[str, str]:
        """Return the formats that all files so far agree on, and "" for each of the others."""
        formats = {_DATE_ORDER_PREFIX + shape: order for shape, order in self._date_orders.items()}
        if marks := {*self.numbers.used_marks, self._saved_mark} - {None}:
            formats[self._mark_key] = (marks.pop() or "") if len(marks) == 1 else ""
        return formats

    def parse_times(
        self, names: Sequence[str], as_of: str | None = None, *, keep_integers: bool = False
    ) -> list[pl.Series]:
        """Parse the columns `names` together. The time `as_of` adds a last, constant column."""
        columns = []
        for name in names:
            self._check_no_empty_cells(name, "time")
            columns.append(TimeColumn(self.table[name], partial(self.table.format_cell, name)))
        if as_of:
            columns.append(TimeColumn(pl.Series([as_of]), lambda _: f"--as-of {as_of}"))
        times = parse_times(
            columns,
            date_format=self.date_format,
            known_orders=self._date_orders,
            keep_integers=keep_integers,
        )
        if as_of:
            times[-1] = times[-1].new_from_index(0, len(self.table))
        return times

    def parse_labels(self, name: str) -> pl.Series:
        """Return a key column as integers if the file stores them, otherwise as text."""
        self._check_no_empty_cells(name, "key")
        column = self.table[name]
        return column if column.dtype.is_integer() else to_text(column)

    def parse_classes(self, name: str, known_classes: Collection[str]) -> pl.Series:
        """Return outcomes in the spelling of `known_classes`, which may include "None"."""
        if not is_text(self.table[name]):
            return self.table[name]
        cells = to_text(self.table[name])
        cells = cells.set(
            is_missing(cells) & ~cells.is_in(list(known_classes)).fill_null(True), None
        )
        counts = Counter(map(fold_text, known_classes))
        spellings = {fold_text(c): c for c in known_classes if counts[fold_text(c)] == 1}

        def respell_class(cell: str) -> str:
            default = cell.lower() if _BOOLEAN_PATTERN.fullmatch(cell) else cell
            return spellings.get(fold_text(cell), default)

        return cells.replace({cell: respell_class(cell) for cell in cells.drop_nulls().unique()})

    def _check_no_empty_cells(self, name: str, role: str) -> None:
        column = self.table[name]
        is_empty = (to_text(column) == "").fill_null(True) if is_text(column) else column.is_null()
        if (row_index := find_first_true(is_empty)) is not None:
            raise ValueError(
                f"column {name!r}, {self.table.format_row(row_index)}: the {role} is empty; fill "
                "it in, or remove the row if it holds units or totals (see --skip-footer)"
            )
