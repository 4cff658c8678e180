"""The header row of a CSV file or a worksheet, and the table below it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from quasisum.cli._table import Table, find_first_true, fold_text, to_text

# The header must be within this many rows of the start, unless --skip-rows is passed.
SAMPLE_ROW_COUNT = 100
_NUMBER_PATTERN = re.compile(r"[-+−(]?[.,]?\d[\d.,]*(e[-+]?\d+)?[%)]?", re.IGNORECASE)
# A number, a date, a time or a period label.
_VALUE_PATTERN = re.compile(r"[-+−(]?[.,]?\d[-+\d.,:/ eqtwz%)]*", re.IGNORECASE)


def count_value_cells(row: Sequence[str]) -> int:
    return sum(bool(_VALUE_PATTERN.fullmatch(cell.strip())) for cell in row)


def _is_data_row(row: Sequence[str]) -> bool:
    has_number = any(_NUMBER_PATTERN.fullmatch(cell.strip()) for cell in row)
    return has_number and count_value_cells(row) >= 2


def _collect_names(row: Sequence[str]) -> set[str]:
    return {fold_text(cell) for cell in row if not _VALUE_PATTERN.fullmatch(cell.strip())} - {""}


def has_expected_name(row: Sequence[str], expected_names: Collection[str]) -> bool:
    return not _collect_names(row).isdisjoint(map(fold_text, expected_names))


def find_header_index(
    rows: Sequence[Sequence[str]], expected_names: Collection[str], *, allow_title: bool
) -> int:
    """Return the index of the header among the first rows of a file.

    The header is the row with the most names, preferably one of `expected_names`. It is never
    below a data row.

    >>> find_header_index([["Sales", ""], [], ["ds", "y"], ["1", "2"]], [], allow_title=True)
    2
    """
    indices = [index for index, row in enumerate(rows) if any(map(str.strip, row))]
    if not indices:
        raise ValueError("it is empty")
    if not allow_title:
        return indices[0]
    # A line such as "Exported,2024-05-01,12:00" is narrower than the expected header below it.
    named_index = next((i for i in indices if has_expected_name(rows[i], expected_names)), 0)
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    is_data = [
        _is_data_row(rows[index]) and (index >= named_index or widths[index] >= widths[named_index])
        for index in indices
    ]
    end = is_data.index(True) if True in is_data else len(indices)
    names = {index: _collect_names(rows[index]) for index in indices[: end + 1]}
    best = max(names, key=lambda n: (has_expected_name(rows[n], expected_names), len(names[n])))
    # Of two concatenated tables, the first has the header, even if the second is wider.
    header_index = next(
        n for n in names if n == best or (len(names[n]) > 1 and names[n] <= names[best])
    )
    if header_index != indices[0]:
        title = " ".join(filter(None, map(str.strip, rows[indices[0]])))
        message = f"skipped the text above the header ({title[:40]!r}); see --skip-rows"
        warnings.warn(message, stacklevel=1)
    return header_index


def check_header(header: Sequence[str], header_location: str) -> None:
    filled = [cell.strip() for cell in header if cell.strip()]
    if count_value_cells(filled) == len(filled) and not all(map(str.isdecimal, filled)):
        raise ValueError(f"{header_location} holds values; add a header row that names the columns")


def apply_header(cells: Table, header: Sequence[str], header_location: str) -> Table:
    """Name the text columns of `cells`, and drop blank rows and blank unnamed columns."""
    columns = [
        (raw_name, column)
        for raw_name, column in zip(header, cells.frame, strict=True)
        if raw_name.strip() or not _is_blank(column).all()
    ]
    for name, count in Counter(raw_name.strip() for raw_name, _ in columns).items():
        if count > 1:
            problem = f"are named {name!r}" if name else "have no name"
            raise ValueError(
                f"{header_location}: {count} columns {problem}; give each its own name, "
                "or pass --skip-rows if this is not the header"
            )
    frame = pl.DataFrame({raw_name.strip(): column for raw_name, column in columns})
    raw_names = {raw_name.strip(): raw_name for raw_name, _ in columns}
    table = drop_blank_rows(replace(cells, frame=frame, raw_names=raw_names))
    _check_no_second_header(table)
    return table


def _is_blank(column: pl.Series) -> pl.Series:
    return (
        (to_text(column) == "").fill_null(True) if column.dtype == pl.String else column.is_null()
    )


def drop_blank_rows(table: Table) -> Table:
    blank_indices = np.arange(len(table))
    for column in table.frame:
        candidates = column if len(blank_indices) == len(table) else column[blank_indices]
        blank_indices = blank_indices[_is_blank(candidates).to_numpy()]
        if not len(blank_indices):
            return table
    kept_indices = np.delete(np.arange(len(table)), blank_indices)
    source = table.typed_source
    return replace(
        table,
        frame=table.frame[kept_indices],
        row_numbers=table.row_numbers[kept_indices],
        typed_source=None if source is None else source[kept_indices],
    )


def _check_no_second_header(table: Table) -> None:
    names = [name for name in table.names if name and not count_value_cells([name])]
    if len(names) < 2:
        return
    first, second = (
        table[name].is_in([*names, *map(table.raw_names.get, names)]) for name in names[-2:]
    )
    if (row_index := find_first_true(first & second)) is not None and all(
        (table[name][row_index] or "").strip() in table.names for name in names
    ):
        raise ValueError(
            f"{table.format_row(row_index)} is a second header, as in concatenated files; remove "
            "it if the columns below it are in the same order"
        )
