"""Key columns as small integers, so that matching and grouping are array lookups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quasisum.panel._key_values import TEXT_DTYPE, concatenate_key_values, is_text_array

IntArray = NDArray[np.int64]


@dataclass(frozen=True)
class FactorizedColumn:
    """The column `values[codes]`, where `values` is sorted and distinct.

    Codes follow the order of the values, so nothing built on them depends on row order.
    """

    values: NDArray[Any]
    codes: IntArray

    @classmethod
    def factorize(cls, integers: IntArray) -> FactorizedColumn:
        """Factorize integers, with a lookup table if they lie on a small enough grid.

        >>> FactorizedColumn.factorize(np.array([70, 10, 70, 30]))
        FactorizedColumn(values=array([10, 30, 70]), codes=array([2, 0, 2, 1]))
        """
        if not len(integers):
            return cls(integers, integers)
        minimum = int(integers.min())
        span = int(integers.max()) - minimum
        if span == 0:
            return cls(np.array([minimum]), np.zeros(len(integers), np.int64))
        max_table_size, step = 4 * len(integers), 1
        if max_table_size < span < 2**63:
            ordered = np.sort(integers)
            step = int(np.gcd.reduce(ordered[1:][ordered[1:] != ordered[:-1]] - minimum))
        if span // step > max_table_size:
            return cls(*np.unique(integers, return_inverse=True))
        indices = integers - minimum if minimum else integers
        if step > 1:
            indices = indices // step
        is_present = np.zeros(span // step + 1, bool)
        is_present[indices] = True
        codes = indices if is_present.all() else (np.cumsum(is_present) - 1)[indices]
        return cls(np.flatnonzero(is_present) * step + minimum, codes)

    @classmethod
    def factorize_values(cls, values: NDArray[Any]) -> FactorizedColumn:
        """Factorize an array of any dtype by sorting it."""
        return cls(*np.unique(values, return_inverse=True))

    @classmethod
    def import_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> FactorizedColumn:
        """Read the result of `export_arrays`, or the fixed-width text of state format 1."""
        values = arrays["values"]
        if "offsets" in arrays:
            encoded, offsets = values.tobytes(), arrays["offsets"].tolist()
            values = np.array([encoded[a:b].decode() for a, b in pairwise(offsets)], TEXT_DTYPE)
        return cls(values.astype(TEXT_DTYPE) if is_text_array(values) else values, arrays["codes"])

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        """Return arrays that need no pickling. Text becomes UTF-8 bytes and their offsets."""
        if not is_text_array(self.values):
            return {"values": self.values, "codes": self.codes}
        encoded = [text.encode() for text in self.values.tolist()]
        return {
            "values": np.frombuffer(b"".join(encoded), np.uint8),
            "offsets": np.cumsum([0, *map(len, encoded)], dtype=np.int64),
            "codes": self.codes,
        }

    @property
    def count(self) -> int:
        return len(self.values)

    def decoded(self) -> NDArray[Any]:
        return np.asarray(self.values[self.codes])

    def get_value(self, row: int) -> Any:
        """Return the value of one row as a Python object."""
        return self.values.item(self.codes[row])

    def take(self, rows: IntArray) -> FactorizedColumn:
        used = FactorizedColumn.factorize(self.codes[rows])
        return FactorizedColumn(self.values[used.values], used.codes)

    def find_first_indices(self) -> IntArray:
        """Return the first row that holds each value."""
        first_indices = np.full(self.count, len(self.codes))
        np.minimum.at(first_indices, self.codes, np.arange(len(self.codes)))
        return first_indices


Keys = Mapping[str, FactorizedColumn]


def factorize_rows(columns: Iterable[FactorizedColumn], row_count: int) -> FactorizedColumn:
    """Factorize the rows of several columns, in lexicographic order."""
    joint = None
    for column in columns:
        if joint is None or joint.count == 1:
            joint = column
        elif column.count > 1:
            joint = FactorizedColumn.factorize(_encode_pairs(joint, column))
    return joint or FactorizedColumn.factorize(np.zeros(row_count, np.int64))


def has_duplicates(left: FactorizedColumn, right: FactorizedColumn) -> bool:
    """Return whether two rows agree in both columns. Faster than factorizing the pairs."""
    pairs = _encode_pairs(left, right)
    if (pairs[1:] > pairs[:-1]).all():
        return False
    pairs.sort()
    return bool((pairs[1:] == pairs[:-1]).any())


def take_keys(keys: Keys, rows: IntArray) -> Keys:
    return {name: column.take(rows) for name, column in keys.items()}


def stack_keys(upper: Keys, lower: Keys) -> Keys:
    """Concatenate the rows of `upper` and `lower`, for each column of `lower`.

    Keys are matched by value; see `concatenate_key_values`.
    """
    return {name: _stack_column(name, upper[name], column) for name, column in lower.items()}


def _encode_pairs(left: FactorizedColumn, right: FactorizedColumn) -> IntArray:
    pairs = left.codes * right.count
    pairs += right.codes
    return pairs


def _stack_column(name: str, upper: FactorizedColumn, lower: FactorizedColumn) -> FactorizedColumn:
    if not upper.count or not lower.count:
        return upper if upper.count else lower
    if upper.values.dtype == lower.values.dtype and np.array_equal(upper.values, lower.values):
        return FactorizedColumn(upper.values, np.r_[upper.codes, lower.codes])
    values = concatenate_key_values(name, upper.values, lower.values)
    merged = FactorizedColumn.factorize_values(values)
    indices = np.r_[upper.codes, lower.codes + upper.count]
    return FactorizedColumn(merged.values, merged.codes[indices])
