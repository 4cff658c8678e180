"""Quantile levels and categories, compared by value."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame, Series
from quasisum._utils.formatting import format_class_label, format_number_label
from quasisum.hub._task_ids import factorize_task_id
from quasisum.panel._factorize import IntArray, factorize_rows

_INTEGER_PATTERN = re.compile(r"[-+]?\d+")
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A number within float32 precision of one with this many decimals is that number.
_MAX_DECIMALS = 6
_FLOAT32_TOLERANCE = 2.0**-24


def normalize_label(value: object) -> str:
    """Return the canonical spelling of a level or category.

    >>> [normalize_label(value) for value in ("0.10", 0.1 + 0.05, float(np.float32(0.1)), "low")]
    ['0.1', '0.15', '0.1', 'low']
    """
    text = format_class_label(value).strip().removesuffix(" 00:00:00")
    if _INTEGER_PATTERN.fullmatch(text):
        return str(int(text))
    if not _NUMBER_PATTERN.fullmatch(text):
        return unicodedata.normalize("NFC", text)
    number = float(text)
    rounded = round(number, _MAX_DECIMALS)
    is_short = abs(number - rounded) <= _FLOAT32_TOLERANCE * min(abs(number), 1)
    return format_number_label(rounded if is_short else number)


def parse_level(label: str) -> float:
    """Return the quantile level of a canonical label."""
    if not (_NUMBER_PATTERN.fullmatch(label) and 0 < float(label) < 1):
        raise ValueError(
            "output_type_id must be a number in (0, 1) where output_type is 'quantile', "
            f"got {label!r}"
        )
    return float(label)


@dataclass(frozen=True)
class LabelColumn:
    """A column of levels or categories, in which one label may have several spellings."""

    spellings: Series  # The distinct values, with the dtype of the input column.
    labels: tuple[str, ...]  # The canonical label of each spelling.
    codes: IntArray  # The index of each row's spelling.

    @classmethod
    def from_series(cls, series: Series) -> Self:
        column = factorize_task_id(series)
        is_text = series.dtype == frames.import_narwhals().String
        if is_text and any(_INTEGER_PATTERN.fullmatch(str(value)) for value in column.values):
            # "1" and "1.0" are one key, but two spellings.
            column = factorize_rows(
                [column, factorize_task_id(series.str.len_chars())], len(series)
            )
        spellings = series[column.find_first_indices()]
        return cls(spellings, tuple(map(normalize_label, spellings.to_list())), column.codes)

    def find_indices(self, labels: Sequence[str]) -> IntArray:
        """Return the index in `labels` of each spelling, or -1."""
        indices = {normalize_label(label): index for index, label in enumerate(labels)}
        return np.array([indices.get(label, -1) for label in self.labels], np.int64)

    def select_spellings(self, labels: Sequence[str], codes: IntArray) -> list[int]:
        """Return for each label its most frequent exact spelling among `codes`, or -1."""
        counts = np.bincount(codes, minlength=len(self.labels))
        label_indices, values = self.find_indices(labels), self.spellings.to_list()
        selected = [-1] * len(labels)
        for code in np.argsort(counts, kind="stable").tolist():
            is_candidate = counts[code] and label_indices[code] >= 0
            if is_candidate and _is_exact(values[code], self.labels[code]):
                selected[label_indices[code]] = code
        return selected

    def build_series(self, labels: Sequence[str], codes: Sequence[int], like: Frame) -> Series:
        """Return the spellings at `codes`. Where a code is -1, the label itself is used."""
        if min(codes, default=0) >= 0:
            return self.spellings[np.array(codes, np.int64)]
        nw, dtype, values = frames.import_narwhals(), self.spellings.dtype, self.spellings.to_list()
        is_text = not dtype.is_numeric() and any(isinstance(value, str) for value in values)
        convert = str if is_text else float
        entries: list[Any] = [
            convert(label) if code < 0 else values[code]
            for label, code in zip(labels, codes, strict=True)
        ]
        if dtype != nw.Object and not dtype.is_numeric():
            dtype = nw.String
        series: Series = nw.new_series(
            self.spellings.name,
            entries,
            nw.Float64 if dtype.is_numeric() else dtype,
            backend=like.implementation,
        )
        return series.cast(dtype)


def _is_exact(spelling: object, label: str) -> bool:
    """Return whether a spelling is free of floating-point error."""
    is_short_number = _NUMBER_PATTERN.fullmatch(label) and (
        len(label.partition(".")[2]) <= _MAX_DECIMALS
    )
    return not is_short_number or float(format_class_label(spelling)) == float(label)
