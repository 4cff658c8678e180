"""Text columns to numbers, with the decimal mark inferred from the cells."""

from collections.abc import Iterable
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import polars as pl

from quasisum.cli._table import Table, find_first_true, is_missing, is_text, to_text

# Digit groups have three digits; Indian numbering has two in all groups but the last.
_GROUPED_INTEGER = r"[1-9]\d{{0,2}}(?:(?:{0}\d\d)*{0}\d{{3}}|(?:{0}\d{{3}})+)"
_GROUP_SEPARATORS = {".": "[, '’]", ",": "[. '’]"}
_NUMBER_PATTERNS = {
    mark: rf"^[-+]?(?:{_GROUPED_INTEGER.format(separator)}(?:[{mark}]\d*)?"
    rf"|(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?)$"
    for mark, separator in _GROUP_SEPARATORS.items()
}
# Each of 1,234 and 1.234 is a number under both decimal marks.
_AMBIGUOUS_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_SAMPLE_ROW_COUNT = 100


class NumberColumn(NamedTuple):
    """A parsed column. Each series has shape (rows,)."""

    values: pl.Series  # Float64; null where the cell is missing or invalid
    is_invalid: pl.Series  # The cell is neither a number nor a missing marker.


class _Evidence(Enum):
    """What the cells of a column show about its number format."""

    DECIMAL_POINT = auto()
    DECIMAL_COMMA = auto()
    DIGIT_GROUPS = auto()


_DECIMAL_MARKS = {_Evidence.DECIMAL_POINT: ".", _Evidence.DECIMAL_COMMA: ","}


class NumberParser:
    """Parses the numeric columns of one table.

    The decimal mark of a column is `decimal_mark`, else the one that the column's cells show,
    else the one that the other columns show, else `default_mark`.

    Args:
        table: The input table.
        names: The columns whose cells may show the decimal mark.
        decimal_mark: The value of --decimal.
        default_mark: The decimal mark of a daily job's earlier files.
    """

    def __init__(
        self,
        table: Table,
        names: Iterable[str],
        decimal_mark: str | None = None,
        default_mark: str | None = None,
    ) -> None:
        self._table = table
        self._names = [name for name in names if is_text(table[name])]
        self._decimal_mark = decimal_mark
        self._default_mark = default_mark
        self._columns: dict[str, NumberColumn] = {}
        self.used_marks = {decimal_mark} if decimal_mark else set()

    def parse_column(self, name: str) -> NumberColumn:
        """Parse a column. Only an ambiguous number is an error; other text is marked invalid."""
        if name not in self._columns:
            self._columns[name] = self._parse_cells(name)
        return self._columns[name]

    def _parse_cells(self, name: str) -> NumberColumn:
        column = self._table[name]
        if not is_text(column):
            if not (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null)):
                raise ValueError(f"column {name!r} must hold numbers, got {column.dtype}")
            return NumberColumn(column.cast(pl.Float64), pl.repeat(False, len(column), eager=True))
        text = column.cast(pl.String)
        sample_evidence = _collect_evidence(to_text(text.drop_nulls().head(_SAMPLE_ROW_COUNT)))
        mark = self._decimal_mark or _get_decimal_mark(sample_evidence)
        # Most columns need no pattern matching: they have one decimal mark and nothing else.
        if mark == "," and not text.str.contains(".", literal=True).any():
            plain = _cast_cells(text.str.replace(",", ".", literal=True))
            is_complete = not plain.is_invalid.any()
        else:
            plain = _cast_cells(text)
            is_complete = mark == "." and not plain.is_invalid.any()
        if mark and is_complete:
            self.used_marks.add(mark)
            return plain
        needs_patterns = r"^\W*\d" if plain.is_invalid.any() else r"\."
        return (
            self._parse_formatted(name, plain) if text.str.contains(needs_patterns).any() else plain
        )

    def parse_strictly(self, name: str, remedy: str) -> pl.Series:
        """Return a column as floats, or raise an error that names its first invalid cell."""
        values, is_invalid = self.parse_column(name)
        if (row_index := find_first_true(is_invalid)) is not None:
            if _is_number(_normalize_cells(self._table[name][row_index : row_index + 1])).all():
                remedy = "its decimal mark differs from that of the other cells or of --decimal"
            raise ValueError(
                f"{self._table.format_cell(name, row_index)} is not a number; {remedy}"
            )
        return values

    def _parse_formatted(self, name: str, plain: NumberColumn) -> NumberColumn:
        cells = _normalize_cells(self._table[name])
        mark = self._decimal_mark or self._infer_decimal_mark(name, cells)
        is_number = cells.str.contains(_NUMBER_PATTERNS[mark]).fill_null(False)
        digits = cells.str.replace_all(_GROUP_SEPARATORS[mark], "").str.replace(",", ".")
        # Infinity and NaN are numbers under any decimal mark.
        is_special = ~plain.values.is_finite().fill_null(True)
        values = digits.cast(pl.Float64, strict=False).set(~(is_number | is_special), None)
        is_filled = plain.is_invalid | plain.values.is_not_null()
        if (is_number & cells.str.contains(mark, literal=True)).any():
            self.used_marks.add(mark)
        return NumberColumn(values, is_filled & values.is_null())

    def _infer_decimal_mark(self, name: str, cells: pl.Series) -> str:
        own_evidence = _collect_evidence(cells)
        own_mark = _get_decimal_mark(own_evidence)
        ambiguous_cells = cells.filter(cells.str.contains(_AMBIGUOUS_PATTERN))
        if not len(ambiguous_cells) or _Evidence.DIGIT_GROUPS in own_evidence:
            return own_mark or "."
        if self._table.separator is None and not cells.str.contains(",").any():
            return "."  # The numeric cells of a worksheet have a point in every locale.
        mark = own_mark or _get_decimal_mark(self._table_evidence) or self._default_mark
        if mark is None and not self._may_group_with_points(cells):
            mark = None if ambiguous_cells.str.contains(",").any() else "."
        is_ambiguous = cells.str.contains(_AMBIGUOUS_PATTERN)
        if mark is not None:
            is_ambiguous &= ~cells.str.contains(mark, literal=True)
            # Among cells such as 1.25, a cell 1,234 may have a mistyped decimal mark.
            if (
                not (own_mark and is_ambiguous.any())
                or _Evidence.DIGIT_GROUPS in self._table_evidence
            ):
                return mark
        raise ValueError(
            f"{self._table.format_cell(name, is_ambiguous.arg_true()[0])} has either a decimal "
            "mark or a thousands separator; pass the decimal mark as --decimal . or --decimal ,"
        )

    def _may_group_with_points(self, cells: pl.Series) -> bool:
        """Return whether the file may come from a locale in which 1.234 is an integer."""
        if self._table.separator in (None, ","):
            return False
        return self._table.separator == ";" or bool(cells.str.contains(r"^[-+]?\d{3}$").any())

    @cached_property
    def _table_evidence(self) -> set[_Evidence]:
        columns = (
            _normalize_cells(self._table[name].drop_nulls().unique()) for name in self._names
        )
        return {
            evidence
            for cells in columns
            if 2 * _is_number(cells).sum() >= len(cells)
            for evidence in _collect_evidence(cells)
        }


def _cast_cells(text: pl.Series) -> NumberColumn:
    """Parse float literals and missing markers."""
    values = text.cast(pl.Float64, strict=False)
    if values.null_count() > text.null_count():
        text = to_text(text)
        values = text.cast(pl.Float64, strict=False)
    is_invalid = values.is_null() & text.is_not_null()
    if len(indices := is_invalid.arg_true()):
        is_invalid = is_invalid.scatter(indices, ~is_missing(text[indices]))
    return NumberColumn(values, is_invalid)


def _normalize_cells(column: pl.Series) -> pl.Series:
    """Rewrite signs, currency symbols and percentages in the notation of float literals."""
    cells = to_text(column).str.normalize("NFKC").str.replace_all("[−–]", "-")
    cells = cells.str.replace(r"^([-+(]?)\s*[$€£¥₹]\s*|\s*[$€£¥₹]$", "$1")
    cells = cells.str.replace(r"^\(\s*(.+?)\s*\)$|^([\d.,].*)-$", "-$1$2")
    is_percentage = cells.str.ends_with("%")
    # Beside 45%, a bare 45 has no definite scale, so the percentages stay invalid.
    if is_percentage.any() and not (cells.str.contains("[1-9]") & ~is_percentage).any():
        return cells.str.replace(r"\s*%$", "e-2")
    return cells


def _is_number(cells: pl.Series) -> pl.Series:
    return cells.str.contains(_NUMBER_PATTERNS["."]) | cells.str.contains(_NUMBER_PATTERNS[","])


def _collect_evidence(cells: pl.Series) -> set[_Evidence]:
    """Return the decimal mark of most unambiguous cells, and whether any has digit groups."""
    has_point, has_comma = (cells.str.contains(_NUMBER_PATTERNS[mark]) for mark in ".,")
    point_cells, comma_cells = (
        cells.filter(has_point & ~has_comma),
        cells.filter(has_comma & ~has_point),
    )
    if not len(point_cells) and not len(comma_cells):
        return set()
    is_point = len(point_cells) >= len(comma_cells)
    evidence = {_Evidence.DECIMAL_POINT if is_point else _Evidence.DECIMAL_COMMA}
    if point_cells.str.contains(",").any() if is_point else comma_cells.str.contains(r"\.").any():
        evidence.add(_Evidence.DIGIT_GROUPS)
    return evidence


def _get_decimal_mark(evidence: set[_Evidence]) -> str | None:
    marks = [mark for kind, mark in _DECIMAL_MARKS.items() if kind in evidence]
    return marks[0] if len(marks) == 1 else None
