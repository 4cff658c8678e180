"""An input table, with the location of each row in its file."""

import difflib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from quasisum._utils.formatting import format_names
from quasisum.panel._columns.profile import MISSING_MARKERS

_MAX_DISPLAYED_CELL_LENGTH = 40


@dataclass(frozen=True, eq=False)
class Table:
    """The data rows of a file.

    Attributes:
        frame: The cells. Every column of a CSV file or a worksheet is text.
        row_numbers: The 1-based line or row of each data row in the file, shape (rows,).
        row_unit: What `row_numbers` counts: "line" or "row".
        raw_names: The header cell of each column, before whitespace was stripped.
        separator: The field separator of a CSV file, otherwise None.
        typed_source: The frame as stored in a Parquet file, otherwise None.
    """

    frame: pl.DataFrame
    row_numbers: NDArray[np.int64]
    row_unit: str = "row"
    raw_names: dict[str, str] = field(default_factory=dict)
    separator: str | None = None
    typed_source: pl.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, name: str) -> pl.Series:
        return self.frame.get_column(name)

    @property
    def names(self) -> list[str]:
        return self.frame.columns

    def format_row(self, row_index: int) -> str:
        return f"{self.row_unit} {self.row_numbers[row_index]}"

    def format_cell(self, name: str, row_index: int) -> str:
        """Return the location and the value of a cell, as the subject of an error message."""
        cell = self[name][row_index]
        text = "" if cell is None else str(cell).strip()[:_MAX_DISPLAYED_CELL_LENGTH]
        return f"column {name!r}, {self.format_row(row_index)}: {text!r}"


def fold_text(text: str) -> str:
    """Return a key that ignores letter case, Unicode normalization and outer whitespace."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def find_column_name(requested: str, names: Sequence[str]) -> str | None:
    """Return the exact match among `names`, else the only match under `fold_text`, else None."""
    if requested in names:
        return requested
    matches = [name for name in names if fold_text(name) == fold_text(requested)]
    if len(matches) > 1:
        raise ValueError(f"{requested!r} matches {format_names(matches)}; use the exact name")
    return matches[0] if matches else None


def resolve_column_name(requested: str, names: Sequence[str], option: str) -> str:
    """Return the result of `find_column_name`, or raise an error that names `option`."""
    if (name := find_column_name(requested, names)) is not None:
        return name
    if close_matches := difflib.get_close_matches(requested, names, 1):
        hint = f"did you mean {close_matches[0]!r}?"
    else:
        hint = (
            f"the table has {format_names(names)}. If that is not its header, "
            "pass --skip-rows or --separator"
        )
    raise ValueError(f"no column {requested!r} ({option}); {hint}")


def is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def to_text(column: pl.Series) -> pl.Series:
    """Return a column as text without outer whitespace. Durations are written in ISO 8601."""
    if column.dtype == pl.Duration:
        return column.dt.to_string("iso")
    return column.cast(pl.String).str.strip_chars()


def is_missing(cells: pl.Series) -> pl.Series:
    """Return whether each stripped cell is null or a marker such as NA."""
    return cells.str.to_lowercase().is_in(list(MISSING_MARKERS)).fill_null(True)


def find_first_true(mask: pl.Series) -> int | None:
    indices = mask.arg_true()
    return int(indices[0]) if len(indices) else None
