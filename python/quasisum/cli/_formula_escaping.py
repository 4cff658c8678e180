"""Reversible escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import polars as pl

from quasisum.cli._table import is_text

# A cell that already has apostrophes gets one more, which makes the escaping reversible.
_FORMULA_PATTERN = r"^'*\s*[-+=@]"
_SIGNED_NUMBER_PATTERN = r"(?i)^\s*[-+](?:[\d\s.,'’%\p{Sc}]*(?:e[-+]?\d+)?|inf|infinity|nan)\s*$"


def escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix each such cell with an apostrophe. A column that has none is returned itself.

    >>> escape_formulas(pl.Series(["=A1", "-1,5", "-A1", "a"])).to_list()
    ["'=A1", '-1,5', "'-A1", 'a']
    """
    if not is_text(column):
        return column
    cells = column.cast(pl.String)
    indices = _find_formulas(cells)
    return cells.clone().scatter(indices, "'" + cells[indices]) if len(indices) else column


def unescape_formulas(cells: pl.Series) -> pl.Series:
    """Invert `escape_formulas` on a text column."""
    indices = cells.str.starts_with("'").arg_true()
    unescaped = cells[indices].str.slice(1)
    formulas = _find_formulas(unescaped)
    return cells.clone().scatter(indices[formulas], unescaped[formulas]) if len(formulas) else cells


def _find_formulas(cells: pl.Series) -> pl.Series:
    indices = cells.str.contains(_FORMULA_PATTERN).arg_true()
    return indices.filter(~cells[indices].str.contains(_SIGNED_NUMBER_PATTERN))
