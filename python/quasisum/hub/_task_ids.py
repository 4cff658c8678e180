"""The roles of the task id columns, and their null values."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame, Series
from quasisum._utils.formatting import format_class_label
from quasisum.panel import _keys
from quasisum.panel._columns import aliases
from quasisum.panel._columns.profile import ColumnProfile
from quasisum.panel._factorize import FactorizedColumn, factorize_rows
from quasisum.panel._settings import Settings

# The values of the ids that name a target.
type Target = tuple[str, ...]

STANDARD_COLUMNS = ("model_id", "output_type", "output_type_id", "value")
# How R writes a missing date or horizon. In an id column "NA" is a value, such as Namibia.
_NULL_MARKERS = ("", "NA")


class TaskColumns(NamedTuple):
    """The column names that a panel reads. A table may lack the time and the horizon."""

    ids: tuple[str, ...]
    cutoff: str | None
    time: str | None
    horizon: str

    @classmethod
    def infer(cls, frame: Frame, options: Mapping[str, Any]) -> Self:
        """Find the columns by name. `options` are arguments of `Panel`, and take precedence."""
        names = list_task_columns(frame)
        cutoff = aliases.find_column_by_alias(aliases.CUTOFF_COLUMN_NAMES, names)
        time = aliases.find_column_by_alias(aliases.TIME_COLUMN_NAMES, names)
        horizon = aliases.find_column_by_alias(aliases.HORIZON_COLUMN_NAMES, names)
        timing = (
            options.get("cutoff_col", cutoff),
            options.get("time_col", time or "target_end_date"),
            options.get("horizon_col", horizon or "horizon"),
        )
        # A further date, or the round's id, would start a new series in each round.
        excluded = {
            *timing,
            *_find_date_columns(frame, aliases.TIME_COLUMN_NAMES),
            *_find_round_columns(frame),
        }
        ids = options.get("id_col", [name for name in names if name not in excluded]) or ()
        return cls((ids,) if isinstance(ids, str) else tuple(ids), *timing)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        ids = dict.fromkeys([*settings.id_cols, *(settings.by or ())])
        ids.pop(settings.horizon_col, None)
        return cls(tuple(ids), settings.cutoff_col, settings.time_col, settings.horizon_col)

    @property
    def target_ids(self) -> tuple[str, ...]:
        """The ids that name the target."""
        return tuple(name for name in self.ids if _has_alias(name, aliases.TARGET_KEY_COLUMN_NAMES))

    @property
    def optional_ids(self) -> tuple[str, ...]:
        """The ids that target data may omit. A target or a location has its own outcomes."""
        required = (*aliases.TARGET_KEY_COLUMN_NAMES, *aliases.SERIES_COLUMN_NAMES)
        return tuple(name for name in self.ids if not _has_alias(name, required))

    def find_submission_columns(self, frame: Frame) -> list[str]:
        """Return the columns that describe a submission, such as a second date, and no task."""
        return [name for name in _find_round_columns(frame) if name not in (*self.ids, *self[1:])]


def list_task_columns(frame: Frame) -> list[str]:
    return [name for name in frame.columns if name not in STANDARD_COLUMNS]


def factorize_task_id(series: Series) -> FactorizedColumn:
    """Factorize a column. If it has a null, the values are text and the null is ""."""
    if has_nulls(series):
        return _keys.factorize_nullable_key(series)
    return _keys.factorize_key(series)


def has_nulls(series: Series) -> bool:
    if series.dtype.is_float():
        return not frames.get_valid_mask(series).all()
    return bool(series.null_count())


def get_defined_mask(series: Series) -> NDArray[np.bool_]:
    """Return which entries of a date, horizon or outcome column are neither null nor "NA"."""
    if series.dtype.is_numeric() or series.dtype.is_temporal():
        return frames.get_valid_mask(series)
    column = factorize_task_id(series)
    is_defined = [value not in _NULL_MARKERS for value in column.values.tolist()]
    return np.array(is_defined, np.bool_).take(column.codes)


def fill_null_keys(frame: Frame, names: Sequence[str]) -> Frame:
    """Replace the nulls in the columns `names` by "", which a panel accepts as a key."""
    filled = [
        frames.create_series(name, factorize_task_id(frame.get_column(name)).decoded(), frame)
        for name in names
        if name in frame.columns and has_nulls(frame.get_column(name))
    ]
    return frame.with_columns(filled) if filled else frame


def factorize_targets(frame: Frame, names: Sequence[str]) -> tuple[FactorizedColumn, list[Target]]:
    """Return the target of each row as a code, and the values of `names` for each code."""
    keys = [factorize_task_id(frame.get_column(name)) for name in names if name in frame.columns]
    targets = factorize_rows(keys, len(frame))
    return targets, [
        tuple(normalize_target_value(key.get_value(row)) for key in keys)
        for row in targets.find_first_indices()
    ]


def normalize_target_value(value: object) -> str:
    return unicodedata.normalize("NFC", format_class_label(value))


def take_rows(frame: Frame, indices: NDArray[np.int64]) -> Frame:
    """Return the rows at `indices`, with a default pandas index."""
    result: Frame = frames.import_narwhals().maybe_reset_index(frame[indices])
    return result


def _has_alias(name: str, names: Sequence[str]) -> bool:
    return aliases.normalize_column_name(name) in names


def _find_round_columns(frame: Frame) -> list[str]:
    round_ids = [name for name in frame.columns if name == aliases.ROUND_ID_COLUMN_NAME]
    return [*_find_date_columns(frame, aliases.CUTOFF_COLUMN_NAMES), *round_ids]


def _find_date_columns(frame: Frame, names: Sequence[str]) -> list[str]:
    # The values are checked because a column such as "origin" may hold locations.
    return [
        name
        for name in frame.columns
        if _has_alias(name, names) and ColumnProfile(frame.get_column(name).head(100)).is_date_like
    ]
