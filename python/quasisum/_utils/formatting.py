"""Formatting of names, labels and tables."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

# The maximum number of experts in a table of results.
MAX_DISPLAYED_EXPERTS = 12
# The characters that separate a model from its level or class in a column name.
SEPARATOR = r"[-_:./| ]"
_BOOLEAN_LABELS = {"True": "1", "true": "1", "False": "0", "false": "0"}


def format_names(names: Iterable[object], limit: int = 12) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:limit])) + (", ..." if len(names) > limit else "")


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Return a table whose first column is left-aligned and the others right-aligned."""
    cells = [[format_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]
        ).rstrip()
        for row in cells
    )


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.6g}"
    return "-" if value is None else escape_control_characters(str(value))


def format_number_label(value: float) -> str:
    return np.format_float_positional(round(float(value), 12), trim="-")


def format_class_label(value: object) -> str:
    """Return the canonical label of a class, from a column name or from a value.

    >>> [format_class_label(value) for value in (1, 1.0, True, "1", "rain")]
    ['1', '1', '1', '1', 'rain']
    """
    text = str(value)
    return _BOOLEAN_LABELS.get(text, text[:-2] if re.fullmatch(r"-?\d+\.0", text) else text)
