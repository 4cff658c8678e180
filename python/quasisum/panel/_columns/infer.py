"""The role of each column that is not a key or the target, and the reason for it."""

from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto

import numpy as np

from quasisum._utils.validation import FloatArray
from quasisum.panel._columns import aliases
from quasisum.panel._columns.profile import ColumnProfile

# A shorter column can consist of consecutive integers by chance.
_MIN_ROW_NUMBER_COUNT = 8


class Role(Enum):
    MODEL = auto()
    METADATA = auto()
    # Possibly a model, whose values cannot be read. The front end must report it.
    UNREADABLE = auto()


class Reason(Enum):
    """Why a column has its role."""

    LISTED = auto()
    NUMERIC = auto()
    PREVIOUS_OUTPUT = auto()
    EMPTY = auto()
    NOT_NUMERIC = auto()
    BOOLEAN = auto()
    TEXT = auto()
    KEY_NAME = auto()
    LEADING_ZEROS = auto()
    ROW_NUMBERS = auto()
    NUMERIC_TEXT = auto()
    MOSTLY_TEXT = auto()
    INVALID_CELLS = auto()

    @property
    def role(self) -> Role:
        if self in (Reason.LISTED, Reason.NUMERIC):
            return Role.MODEL
        if self in (Reason.NUMERIC_TEXT, Reason.MOSTLY_TEXT, Reason.INVALID_CELLS):
            return Role.UNREADABLE
        return Role.METADATA


def infer_column_roles(
    profiles: Sequence[ColumnProfile],
    *,
    output_col: str,
    listed: Collection[str] = (),
    has_class_suffixes: bool = False,
    outcomes: FloatArray | None = None,
) -> dict[str, Reason]:
    """Return the reason for each column's role, by column name.

    Args:
        profiles: The columns other than the keys and the target, in table order.
        output_col: The prefix of the columns that an earlier run may have added.
        listed: The columns that are known to be forecasts.
        has_class_suffixes: Whether names end in a class or level, so that "forest_no" is no key.
        outcomes: The target. A column that equals it is not a row counter.
    """
    reasons = {}
    for profile in profiles:
        if profile.name in listed:
            reason = Reason.LISTED
        elif aliases.is_output_name(profile.name, output_col):
            reason = Reason.PREVIOUS_OUTPUT
        elif profile.is_boolean:
            reason = Reason.BOOLEAN
        elif not profile.is_numeric:
            reason = _get_text_reason(profile) if profile.is_text else Reason.NOT_NUMERIC
        elif profile.is_parsed and not profile.number_count:
            reason = Reason.EMPTY
        else:
            reason = _get_number_reason(profile, has_class_suffixes)
        reasons[profile.name] = reason
    # Only the writer of an untyped file puts its row labels in the first column.
    for first in profiles[:1]:
        is_candidate = first.is_parsed and reasons[first.name] is Reason.NUMERIC
        if is_candidate and _is_row_counter(first.values, outcomes):
            reasons[first.name] = Reason.ROW_NUMBERS
    return reasons


def find_cutoff_column(profiles: Iterable[ColumnProfile], *, has_integer_times: bool) -> str | None:
    """Return the first column that is named like a cutoff and holds times."""
    for profile in profiles:
        # The values matter too: an "origin" can be an airport.
        if aliases.normalize_column_name(profile.name) in aliases.CUTOFF_COLUMN_NAMES and (
            profile.is_integral and profile.number_count
            if has_integer_times
            else profile.is_date_like
        ):
            return profile.name
    return None


def find_horizon_column(profiles: Iterable[ColumnProfile]) -> tuple[str, int] | None:
    """Return the name and maximum of the integer horizon column with the largest maximum."""
    maxima = [
        (profile.name, int(np.max(profile.values, where=np.isfinite(profile.values), initial=0)))
        for profile in profiles
        if aliases.normalize_column_name(profile.name) in aliases.HORIZON_COLUMN_NAMES
        and profile.is_integral
        and profile.number_count
    ]
    return max(maxima, key=lambda entry: entry[1], default=None)


def _get_text_reason(profile: ColumnProfile) -> Reason:
    if not profile.number_count and not profile.invalid_cells:
        return Reason.EMPTY
    is_declared_category = profile.is_categorical and not profile.is_parsed
    if is_declared_category or aliases.is_key_name(profile.name) or profile.is_date_like:
        return Reason.TEXT
    if not profile.invalid_cells:
        return Reason.LEADING_ZEROS if profile.has_leading_zeros else Reason.NUMERIC_TEXT
    if profile.is_mostly_numbers:
        return Reason.INVALID_CELLS if profile.is_parsed else Reason.NUMERIC_TEXT
    return Reason.MOSTLY_TEXT if profile.number_count else Reason.TEXT


def _get_number_reason(profile: ColumnProfile, has_class_suffixes: bool) -> Reason:
    has_key_name = aliases.is_unnamed_index if has_class_suffixes else aliases.is_key_name
    is_time = aliases.normalize_column_name(profile.name) in aliases.TIME_COLUMN_NAMES
    if is_time and profile.is_parsed:
        return Reason.KEY_NAME
    if has_key_name(profile.name) and profile.is_integral:
        return Reason.KEY_NAME
    if profile.is_parsed and profile.is_integral and profile.has_leading_zeros:
        return Reason.LEADING_ZEROS
    return Reason.NUMERIC


def _is_row_counter(values: FloatArray, outcomes: FloatArray | None) -> bool:
    return (
        len(values) >= _MIN_ROW_NUMBER_COUNT
        and values[0] in (0, 1)
        and bool((np.diff(values) == 1).all())
        and (outcomes is None or not np.array_equal(values, outcomes))
    )
