"""Delimited text to a table. Polars parses the cells; it does not check or locate the records."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from quasisum.cli import _header
from quasisum.cli._formula_escaping import unescape_formulas
from quasisum.cli._table import Table

# In order of preference: commas also occur inside numbers and names.
_SEPARATORS = "\t;|,"
_SEPARATOR_LINE_PATTERN = re.compile(r'"?sep=([ -~\t])"?[,;\t]*\n', re.IGNORECASE)
_LINE_PATTERN = re.compile(r".*\n")
_QUOTE, _NEWLINE = b'"\n'


class _Records(NamedTuple):
    """The records of a CSV body. Each array has shape (records,)."""

    end_offsets: NDArray[np.int64]  # of the terminating newline
    field_counts: NDArray[np.int64]
    line_numbers: NDArray[np.int64]


def parse_csv(
    text: str,
    expected_names: Collection[str],
    *,
    separator: str | None,
    skip_rows: int | None,
    skip_footer: int | None,
) -> Table:
    """Parse text whose lines end in a line feed.

    Args:
        text: The content of the file.
        expected_names: Column names that identify the header.
        separator: The field separator, or None to infer it.
        skip_rows: The number of lines above the header, or None to infer it.
        skip_footer: The number of lines below the table, or None for 0.
    """
    if skip_footer:
        text = text.rstrip().rsplit("\n", skip_footer)[0]
    text = text if text.endswith("\n") else f"{text}\n"
    directive = _SEPARATOR_LINE_PATTERN.match(text)
    first_line = max(skip_rows or 0, bool(directive))
    matches = itertools.islice(_LINE_PATTERN.finditer(text), first_line, None)
    sample = list(itertools.islice(matches, _header.SAMPLE_ROW_COUNT))
    lines = [match[0] for match in sample]
    if lines and "\0" in lines[0]:
        raise ValueError(f"line {first_line + 1} has NUL bytes; pass --encoding, such as utf-16-le")
    separator = separator or (directive[1] if directive else _infer_separator(lines))
    rows, line_counts = _split_sample(lines, separator)
    header_index = _header.find_header_index(rows, expected_names, allow_title=skip_rows is None)
    header, header_line = rows[header_index], first_line + line_counts[header_index]
    if len(header) == 1:
        raise ValueError(
            f"line {header_line} has one column; pass --separator, or --skip-rows if it is a title"
        )
    body = text[sample[line_counts[header_index] - 1].end() :]
    return _parse_body(body, header, header_line, separator)


def _split_sample(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows in `lines`, and the number of lines up to the end of each."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line_counts = [], []
    # The sample ends at a field above the csv module's size limit, which polars can still read.
    with contextlib.suppress(csv.Error):
        for row in reader:
            rows.append(row)
            line_counts.append(reader.line_num)
    return rows, line_counts


def _infer_separator(lines: list[str]) -> str:
    """Return the separator that yields the most rows of equal width and the most values."""

    def score_separator(separator: str) -> int:
        if not any(separator in line for line in lines):
            return 0
        rows = [row for row in _split_sample(lines, separator)[0] if len(row) > 1]
        regular_row_count = max(Counter(map(len, rows)).values(), default=0)
        return regular_row_count + sum(_header.count_value_cells(row[:20]) for row in rows)

    return max(_SEPARATORS, key=score_separator)


def _parse_body(body: str, header: list[str], header_line: int, separator: str) -> Table:
    _header.check_header(header, f"line {header_line}")
    data = body.encode()
    if not _has_standard_quotes(data, separator):
        data = _standardize_quotes(body, separator, header_line).encode()
    records = _index_records(data, separator, header_line)
    width = _check_field_counts(data, records, header, separator)
    # Polars takes the width from the first line, and would rename a repeated or empty name.
    placeholder_header = separator.join(map(str, range(width))).encode()
    frame = pl.read_csv(
        b"\n".join([placeholder_header, data]),
        separator=separator,
        infer_schema=False,
        truncate_ragged_lines=True,  # The extra fields are known to be blank.
    )
    frame = pl.DataFrame(list(map(unescape_formulas, frame)))
    header = unescape_formulas(pl.Series(header)).to_list()
    cells = Table(frame, records.line_numbers, "line", separator=separator)
    return _header.apply_header(cells, header[:width], f"line {header_line}")


def _has_standard_quotes(data: bytes, separator: str) -> bool:
    """Return whether quotes only enclose whole fields, as in RFC 4180."""
    if _QUOTE not in data:
        return True
    buffer = np.frombuffer(data, np.uint8)
    offsets = np.flatnonzero(buffer == _QUOTE)
    # The offset -1 is the final newline.
    neighbors = np.concatenate([buffer[offsets[::2] - 1], buffer[offsets[1::2] + 1]])
    is_boundary = (neighbors == _QUOTE) | (neighbors == _NEWLINE) | (neighbors == ord(separator))
    return len(offsets) % 2 == 0 and bool(is_boundary.all())


def _standardize_quotes(body: str, separator: str, header_line: int) -> str:
    """Rewrite fields such as `5" pipe`, or a quoted field after a space, to follow RFC 4180."""
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    output = io.StringIO()
    writer = csv.writer(output, delimiter=separator, lineterminator="\n")
    valid_line_count = 0
    try:
        for row in reader:
            writer.writerow(row)
            valid_line_count = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {header_line + valid_line_count + 1} has an unbalanced quote ({error}); "
            "close the field, and double each quote inside it"
        ) from None
    return output.getvalue()


def _index_records(data: bytes, separator: str, header_line: int) -> _Records:
    buffer = np.frombuffer(data, np.uint8)
    newlines = np.flatnonzero(buffer == _NEWLINE)
    separators = np.flatnonzero(buffer == ord(separator))
    last_lines = np.arange(len(newlines))
    if _QUOTE in data:
        is_quoted = np.logical_xor.accumulate(buffer == _QUOTE)
        last_lines = last_lines[~is_quoted[newlines]]
        line_widths = np.diff(np.searchsorted(separators, newlines), prepend=0) + 1
        separators = separators[~is_quoted[separators]]
    end_offsets = newlines[last_lines]
    field_counts = np.diff(np.searchsorted(separators, end_offsets), prepend=0) + 1
    first_lines = np.concatenate([[0], last_lines + 1])[:-1]
    records = _Records(end_offsets, field_counts, first_lines + header_line + 1)
    if len(last_lines) < len(newlines):
        # Two stray quotes in one column join complete rows into one field.
        is_merged = (first_lines < last_lines) & (line_widths[first_lines] == field_counts)
        is_merged &= line_widths[last_lines] == field_counts
        if is_merged.any():
            raise ValueError(
                f"line {records.line_numbers[is_merged][0]} has an unbalanced quote that "
                "encloses the following rows; close the field, and double each quote inside it"
            )
    return records


def _check_field_counts(data: bytes, records: _Records, header: list[str], separator: str) -> int:
    """Return the table's width, after checking that every non-blank record has that width.

    The header or all of the records may end in extra separators.
    """
    end_offsets, field_counts, line_numbers = records
    start_offsets = np.concatenate([[0], end_offsets + 1])[:-1]
    named_width = max(index + 1 for index, name in enumerate(header) if name.strip())
    # A record that is shorter than its field count has only separators.
    is_filled = end_offsets - start_offsets >= field_counts
    width = int(np.bincount(field_counts[is_filled], minlength=1).argmax())
    if width > len(header):
        is_regular = field_counts == width
        for distance in range(1, width - len(header) + 1):
            last_bytes = np.frombuffer(data, np.uint8)[end_offsets - distance]
            is_regular &= last_bytes == ord(separator)
        width = len(header)
        is_regular = is_regular if is_regular.any() else field_counts == width
    else:
        width = width if width >= named_width else len(header)
        is_regular = field_counts == width
    for index in np.flatnonzero(is_filled & ~is_regular):
        record = data[start_offsets[index] : end_offsets[index]].decode()
        if record.replace(separator, "").replace('""', "").strip():
            raise ValueError(
                f"line {line_numbers[index]} has {field_counts[index]} fields, but the header has "
                f"{len(header)}: {record[:60]!r}. Correct the line if it is truncated, has an "
                f"unquoted {separator!r} or is a second header; for text above or below the "
                "table, pass --skip-rows or --skip-footer"
            )
    return width
