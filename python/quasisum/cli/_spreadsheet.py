"""Worksheets to and from tables."""

import io
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from quasisum._utils.formatting import format_names
from quasisum._utils.imports import import_optional
from quasisum.cli import _header
from quasisum.cli._table import Table, to_text

_MAX_SHEET_SHAPE = (2**20 - 1, 2**14)
_MAX_CELL_LENGTH = 2**15 - 1
# Spreadsheets store numbers as doubles, and display 15 digits.
_MAX_EXACT_INTEGER = 10**15


def parse_workbook(
    data: bytes,
    expected_names: Collection[str],
    *,
    sheet_name: str | None,
    skip_rows: int | None,
    skip_footer: int | None,
) -> Table:
    """Read one worksheet as text cells. The arguments are as for `parse_csv`."""
    calamine = import_optional("python_calamine", extra="cli")
    try:
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheet = _select_sheet(workbook, sheet_name, expected_names)
        values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except calamine.CalamineError as error:
        raise ValueError(f"it is not a valid workbook ({error})") from None
    first_row = skip_rows or 0
    rows = [
        list(map(_format_value, row))
        for row in values[first_row : len(values) - (skip_footer or 0)]
    ]
    sample = rows[: _header.SAMPLE_ROW_COUNT]
    header_index = _header.find_header_index(sample, expected_names, allow_title=skip_rows is None)
    header, *body = rows[header_index:]
    header_row = first_row + header_index + 1
    _header.check_header(header, f"row {header_row}")
    schema = dict.fromkeys(map(str, range(len(header))), pl.String)
    frame = pl.DataFrame(body, schema, orient="row").select(pl.all().replace("", None))
    cells = Table(frame, np.arange(len(body)) + header_row + 1)
    return _header.apply_header(cells, header, f"row {header_row}")


def _select_sheet(workbook: Any, sheet_name: str | None, expected_names: Collection[str]) -> Any:
    """Return the requested sheet, or the only one that is not empty or has an expected name."""
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if sheet_name is not None:
        if sheet_name not in workbook.sheet_names:
            names = format_names(workbook.sheet_names)
            raise ValueError(f"--sheet must be one of {names}, got {sheet_name!r}")
        return load_sheet(sheet_name)
    sheets = [sheet for sheet in map(load_sheet, workbook.sheet_names) if sheet.end]
    if not sheets:
        raise ValueError("it is empty")
    candidates = [
        sheet
        for sheet in sheets
        if any(
            _header.has_expected_name(list(map(str, row)), expected_names)
            for row in sheet.to_python(nrows=_header.SAMPLE_ROW_COUNT)
        )
    ] or sheets
    if len(candidates) > 1:
        names = format_names(sheet.name for sheet in candidates)
        raise ValueError(f"it has the sheets {names}; select one with --sheet")
    return candidates[0]


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    # An error cell has its text, such as #DIV/0!, in `value`.
    return str(getattr(value, "value", value))


def write_workbook(frame: pl.DataFrame, path: Path) -> None:
    """Write one worksheet, in which no text becomes a formula, a link or a number."""
    if frame.height > _MAX_SHEET_SHAPE[0] or frame.width > _MAX_SHEET_SHAPE[1]:
        raise ValueError(f"a worksheet holds at most {_MAX_SHEET_SHAPE} cells, got {frame.shape}")
    xlsxwriter = import_optional("xlsxwriter", extra="cli")
    with path.open("wb") as file, xlsxwriter.Workbook(file, {"nan_inf_to_errors": True}) as book:
        sheet = book.add_worksheet()
        # The generic `write` would interpret text such as =A1 or {=A1}.
        sheet.add_write_handler(str, lambda _, *arguments: sheet.write_string(*arguments))
        sheet.write_row(0, 0, frame.columns)
        for index, column in enumerate(map(_convert_column, frame)):
            date_format = "yyyy-mm-dd" if column.dtype == pl.Date else "yyyy-mm-dd hh:mm:ss"
            style = {"num_format": date_format} if column.dtype.is_temporal() else {}
            sheet.write_column(1, index, column.to_list(), book.add_format(style))
        sheet.autofit()


def _convert_column(column: pl.Series) -> pl.Series:
    """Return a column unchanged if a worksheet can store its values exactly, otherwise as text."""
    dtype = column.dtype
    if dtype.is_float():
        return column.fill_nan(None)
    is_exact_integer = dtype.is_integer() and (abs(column) < _MAX_EXACT_INTEGER).all()
    is_naive_time = dtype in (pl.Date, pl.Datetime) and not getattr(dtype, "time_zone", None)
    if is_exact_integer or is_naive_time or dtype == pl.Boolean:
        return column
    text = column if dtype == pl.String else to_text(column)
    if (text.str.len_chars() > _MAX_CELL_LENGTH).any():
        raise ValueError(f"column {column.name!r} has text above {_MAX_CELL_LENGTH} characters")
    return text
