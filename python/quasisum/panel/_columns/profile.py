"""Properties of a column's values, each computed on first use."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame, Series
from quasisum._utils.validation import FloatArray

# Lower-case text that denotes a missing value.
MISSING_MARKERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
# A number with group separators, a decimal comma, a currency or a percent sign.
LOCALIZED_NUMBER_PATTERN = r"^[-+−(]?[$€£]?\s*[-−]?\d[\d\s.,'’]*[%)€-]?$"
_MONTH_PATTERN = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = "|".join(
    [
        r"^\d{4}([-/]\d\d?[-/]\d|\.\d\d?\.\d|-\d\d$)",
        r"^\d\d?[-/]\d\d?[-/]\d\d",
        r"^\d\d?\.\d\d?\.(\d\d|\d{4})\b",
        r"^\d\d?/\d{4}$",
        r"^\d{4}[- ]?[Qq][1-4]$|^[Qq][1-4][- ]?\d{4}$",
        rf"\d[-. ]+{_MONTH_PATTERN}[-., ]+\d\d",
        rf"^{_MONTH_PATTERN}[-. ]+\d",
    ]
)
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SAMPLE_SIZE = 100


class ColumnProfile:
    """The properties of one column that determine its role.

    Args:
        column: A narwhals or native series.
        parsed: For a column of an untyped file, the floats parsed from it: null where a cell
            is missing or invalid. Without it, text is only sampled and is never numeric.
    """

    def __init__(self, column: Any, parsed: Any = None) -> None:
        self.column = frames.wrap_series(column)
        self.name = str(self.column.name)
        self._parsed = None if parsed is None else frames.wrap_series(parsed)

    @property
    def is_parsed(self) -> bool:
        return self._parsed is not None

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column has a numeric dtype, or was parsed with no invalid cell."""
        return not self.invalid_cells if self.is_parsed else frames.is_numeric(self.column)

    @cached_property
    def is_text(self) -> bool:
        nw = frames.import_narwhals()
        is_text_dtype = self.column.dtype in (nw.String, nw.Object, nw.Categorical, nw.Enum)
        return is_text_dtype and not frames.is_numeric(self.column)

    @property
    def is_categorical(self) -> bool:
        nw = frames.import_narwhals()
        return self.column.dtype in (nw.Categorical, nw.Enum)

    @property
    def is_boolean(self) -> bool:
        return bool(self.column.dtype == frames.import_narwhals().Boolean)

    @cached_property
    def values(self) -> FloatArray:
        """The numbers of a numeric or parsed column, NaN where missing."""
        return frames.to_float_array(self.column if self._parsed is None else self._parsed)

    @cached_property
    def is_integral(self) -> bool:
        """Whether the column is numeric and none of its values has a fractional part."""
        if self.column.dtype.is_integer():
            return True
        return self.is_numeric and not (self.values > np.floor(self.values)).any()

    @cached_property
    def is_date_like(self) -> bool:
        """Whether the column has a date dtype, or most sampled cells are written like dates."""
        nw = frames.import_narwhals()
        if self.column.dtype in (nw.Date, nw.Datetime):
            return True
        if self.column.dtype.is_numeric():
            return False
        date_count = sum(bool(re.search(DATE_PATTERN, cell)) for cell in self.sample_cells)
        return 2 * date_count > len(self.sample_cells)

    @cached_property
    def has_leading_zeros(self) -> bool:
        """Whether the column is text with a code such as "06"."""
        if self.is_text and self.is_parsed:
            return bool(self._text.str.contains(r"^\s*0\d").any())
        return self.is_text and any(re.match(r"0\d+$", cell) for cell in self.sample_cells)

    @cached_property
    def number_count(self) -> int:
        """The number of cells that are numbers; of the sampled cells for unparsed text."""
        if self.is_parsed or self.is_numeric:
            return int(np.count_nonzero(~np.isnan(self.values)))
        return len(self.sample_cells) - len(self.invalid_cells)

    @cached_property
    def invalid_cells(self) -> list[str]:
        """The cells that are neither numbers nor missing; of the sample for unparsed text."""
        if self._parsed is None:
            return [cell for cell in self.sample_cells if not _NUMBER_PATTERN.fullmatch(cell)]
        if not self.is_text or self._parsed.null_count() == self.column.null_count():
            return []
        cells = self._text.filter(self._parsed.is_null()).drop_nulls().str.strip_chars()
        return cells.filter(~cells.str.to_lowercase().is_in(MISSING_MARKERS)).to_list()

    @cached_property
    def is_mostly_numbers(self) -> bool:
        """Whether at least half of the non-missing cells are numbers, in any notation."""
        sample = self.invalid_cells[:_SAMPLE_SIZE]
        localized_count = sum(bool(re.match(LOCALIZED_NUMBER_PATTERN, cell)) for cell in sample)
        localized_fraction = localized_count / max(len(sample), 1)
        return self.number_count >= len(self.invalid_cells) * (1 - 2 * localized_fraction)

    @cached_property
    def sample_cells(self) -> list[str]:
        """The first non-missing cells, as stripped text."""
        values = frames.sample_valid_values(self.column, _SAMPLE_SIZE)
        cells = (str(value).strip() for value in values)
        return [cell for cell in cells if cell.lower() not in MISSING_MARKERS]

    @cached_property
    def _text(self) -> Series:
        return self.column.cast(frames.import_narwhals().String)


def profile_columns(frame: Frame, exclude: Collection[str | None] = ()) -> list[ColumnProfile]:
    """Return a profile of each column whose name is not in `exclude`."""
    return [
        ColumnProfile(column) for column in frame.iter_columns() if str(column.name) not in exclude
    ]
