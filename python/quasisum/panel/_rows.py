"""Forecasts as arrays, with the keys that identify each row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.formatting import format_names
from quasisum._utils.validation import FloatArray
from quasisum.panel import _times
from quasisum.panel._columns.aliases import TIME_COLUMN_NAMES, find_column_by_alias
from quasisum.panel._durations import Span
from quasisum.panel._factorize import (
    FactorizedColumn,
    IntArray,
    Keys,
    factorize_rows,
    stack_keys,
    take_keys,
)
from quasisum.panel._horizons import CutoffTimePairs
from quasisum.panel._keys import factorize_key
from quasisum.panel._settings import CUTOFF, HORIZON, ID, Settings
from quasisum.panel._times import TimeKind
from quasisum.panel._timing import TimeAxis


@dataclass(frozen=True)
class KeyColumns:
    """Which of the optional key columns a panel's frames have, and their time axis."""

    ids: tuple[str, ...]
    has_cutoff: bool
    has_horizon: bool
    axis: TimeAxis

    def separates_rows(self, settings: Settings) -> bool:
        """Return whether `by` leaves one series and horizon in each group."""
        has_horizons = self.has_horizon or self.has_cutoff
        return {*self.ids, *[settings.horizon_col] * has_horizons} <= set(settings.by or ())

    def list_group_columns(self, settings: Settings) -> tuple[str, ...]:
        """Return the columns that select a row's weights."""
        return (*self.ids, settings.horizon_col) if settings.by is None else settings.by

    def list_outcome_columns(self, settings: Settings) -> tuple[str, ...]:
        """Return the columns that, with the time, identify an outcome."""
        uses_horizon = settings.match_horizon and self.has_horizon
        return (*self.ids, settings.horizon_col) if uses_horizon else self.ids

    def merge(self, later: KeyColumns, settings: Settings) -> KeyColumns:
        """Check that a later frame has the same key columns, and update the time axis."""
        for description, previous, current in [
            (f"series id in {format_names(settings.id_cols)}", self.ids, later.ids),
            ("cutoff", self.has_cutoff, later.has_cutoff),
            (f"column {settings.horizon_col!r}", self.has_horizon, later.has_horizon),
        ]:
            if previous != current:
                had, has = ("a", "none") if previous else ("no", "one")
                raise ValueError(
                    f"the forecasts so far had {had} {description}, but these have {has}"
                )
        _times.check_time_kind(settings.time_col, later.axis.kind, self.axis.kind)
        return replace(self, axis=self.axis.merge(later.axis))


@dataclass(frozen=True)
class ForecastRows:
    keys: Keys
    pairs: CutoffTimePairs
    forecasts: list[FloatArray]  # One array for each expert: (rows,) or (rows, forecast_width).
    outcomes: FloatArray  # NaN where unknown.

    def __len__(self) -> int:
        return len(self.outcomes)

    def take(self, indices: IntArray) -> ForecastRows:
        forecasts = [column[indices] for column in self.forecasts]
        keys = take_keys(self.keys, indices)
        return ForecastRows(keys, self.pairs.take(indices), forecasts, self.outcomes[indices])

    def stack(self, lower: ForecastRows) -> ForecastRows:
        if not len(self):
            return lower
        return ForecastRows(
            stack_keys(self.keys, lower.keys),
            self.pairs.stack(lower.pairs),
            [np.concatenate(pair) for pair in zip(self.forecasts, lower.forecasts, strict=True)],
            np.concatenate([self.outcomes, lower.outcomes]),
        )

    def factorize_keys(self, names: tuple[str, ...]) -> FactorizedColumn:
        return factorize_rows((self.keys[name] for name in names), len(self))

    def describe_row(self, settings: Settings, key_columns: KeyColumns, index: int) -> str:
        """Return a row's series, time and cutoff, for an error message."""
        pair, kind = self.pairs.codes[index], key_columns.axis.kind
        ids = {name: self.keys[name] for name in key_columns.ids}
        text = describe_key(settings, ids, index, _times.format_time(self.pairs.times[pair], kind))
        if not key_columns.has_cutoff:
            return text
        cutoff = _times.format_time(self.pairs.cutoffs[pair], kind)
        return f"{text}, {settings.cutoff_col or CUTOFF}={cutoff}"


def describe_key(settings: Settings, keys: Keys, index: int, time: str | None = None) -> str:
    """Return the keys of one row as `name=value` pairs, for an error message."""
    parts = [f"{name}={key.get_value(index)!r}" for name, key in keys.items()]
    return ", ".join(parts if time is None else [*parts, f"{settings.time_col or 'row'}={time}"])


def check_index_has_no_keys(frame: Frame, settings: Settings) -> None:
    index_names = getattr(frames.import_narwhals().maybe_get_index(frame), "names", ())
    hidden = [name for name in index_names if name and name in settings.reserved]
    if hidden := [name for name in hidden if name not in frame.columns]:
        raise ValueError(
            f"{format_names(hidden)} must be among the columns; call reset_index() first"
        )


def has_cutoff_column(frame: Frame, settings: Settings) -> bool:
    """Return whether the frame has a cutoff column, or must have one."""
    name = settings.cutoff_col
    return name is not None and (name != CUTOFF or name in frame.columns)


def find_key_columns(
    frame: Frame, settings: Settings, axis: TimeAxis, *, has_cutoff: bool = False
) -> KeyColumns:
    """`has_cutoff` states that the cutoff was given as an argument."""
    ids = () if settings.id_cols == (ID,) and ID not in frame.columns else settings.id_cols
    has_horizon = settings.horizon_col != HORIZON or HORIZON in frame.columns
    return KeyColumns(ids, has_cutoff or has_cutoff_column(frame, settings), has_horizon, axis)


def read_keys(
    frame: Frame, settings: Settings, cutoff: Any = None
) -> tuple[KeyColumns, Keys, CutoffTimePairs]:
    check_index_has_no_keys(frame, settings)
    pairs, axis = read_pairs(frame, settings, cutoff)
    key_columns = find_key_columns(frame, settings, axis, has_cutoff=cutoff is not None)
    ids, has_cutoff, has_horizon = key_columns.ids, key_columns.has_cutoff, key_columns.has_horizon
    parameters = dict.fromkeys(settings.by or (), "by") | dict.fromkeys(ids, "id_col")
    if has_horizon:
        parameters[settings.horizon_col] = "horizon_col"
    else:
        parameters.pop(HORIZON, None)
    keys = {
        name: factorize_key(frames.get_column(frame, name, parameter))
        for name, parameter in parameters.items()
    }
    horizons = keys[settings.horizon_col].values.tolist() if has_horizon else [1]
    if has_cutoff:
        _check_cutoffs_precede_times(pairs, axis, horizons, settings)
    elif horizons != [1] and settings.cutoff_col is not None and settings.steps_ahead is None:
        raise ValueError(
            f"column {settings.horizon_col!r} shows forecasts that are not one step ahead; add a "
            f"column {settings.cutoff_col!r} that says when each was made, or pass steps_ahead=h "
            "if each was made at most h rows of its series earlier"
        )
    if settings.time_col is None:
        if not set(ids) <= set(key_columns.list_group_columns(settings)):
            raise ValueError("series can share weights only if they have a time column")
        series = factorize_rows((keys[name] for name in ids), len(frame))
        order = np.argsort(series.codes, kind="stable")
        positions = _find_positions(series, order)
        _check_row_order(frame, settings, order, positions)
        pairs = CutoffTimePairs.factorize(positions - 1, positions)
    return key_columns, keys, pairs


def read_pairs(
    frame: Frame, settings: Settings, cutoff: Any = None
) -> tuple[CutoffTimePairs, TimeAxis]:
    """Return each row's cutoff and time. With no cutoff, it is one tick before the time."""
    name, is_in_frame = settings.cutoff_col, has_cutoff_column(frame, settings)
    if settings.steps_ahead is not None and (is_in_frame or cutoff is not None):
        source = f"the table has the column {name!r}" if is_in_frame else "cutoff= was given"
        raise ValueError(
            f"steps_ahead={settings.steps_ahead} is for forecasts with no cutoff, but {source}; "
            "use only one of the two"
        )
    if settings.time_col is None:
        if is_in_frame:
            raise ValueError(f"the cutoffs in {name!r} need a time column, but time_col is None")
        axis = TimeAxis(TimeKind.INTEGER)
        return CutoffTimePairs.factorize(*np.empty((2, 0), np.int64)), axis
    spans = (settings.lag, settings.expire)
    with_zone = is_in_frame or cutoff is not None or any(s and s.has_calendar_units for s in spans)
    time_series = frames.get_column(frame, settings.time_col, "time_col")
    times = _times.parse_time_column(time_series, with_zone=with_zone)
    if cutoff is not None:
        if is_in_frame:
            raise ValueError(f"the cutoff was given twice: as an argument and in column {name!r}")
        cutoffs = _times.parse_time_value(CUTOFF, cutoff, frame, with_zone=with_zone)
    elif name is not None and is_in_frame:
        cutoff_series = frames.get_column(frame, name, "cutoff_col")
        cutoffs = _times.parse_time_column(cutoff_series, with_zone=with_zone)
    else:
        return CutoffTimePairs.factorize(times.ticks - 1, times.ticks), TimeAxis.infer(times, None)
    _times.check_time_kind(name if is_in_frame else CUTOFF, cutoffs.kind, times.kind)
    cutoff_ticks = np.broadcast_to(cutoffs.ticks, times.ticks.shape)
    return CutoffTimePairs.factorize(cutoff_ticks, times.ticks), TimeAxis.infer(times, cutoffs)


def _check_cutoffs_precede_times(
    pairs: CutoffTimePairs, axis: TimeAxis, horizons: list[Any], settings: Settings
) -> None:
    if settings.lag or any(str(horizon).startswith(("-", "0")) for horizon in horizons):
        return
    if len(late := np.flatnonzero(pairs.cutoffs > axis.compute_report_times(pairs.times, Span()))):
        cutoff, time = (
            _times.format_time(ticks[late[0]], axis.kind) for ticks in (pairs.cutoffs, pairs.times)
        )
        raise ValueError(
            f"the cutoff {cutoff} is later than the time forecast, {time}; are the two swapped? "
            "Nowcasts need lag= with the reporting delay, or a horizon column with 0 or less"
        )


def _check_row_order(
    frame: Frame, settings: Settings, order: IntArray, positions: IntArray
) -> None:
    """Reject table order if a column that is named like a time goes back within a series."""
    name = find_column_by_alias(TIME_COLUMN_NAMES, frame.columns)
    if name is None or name in (settings.target_col, *(settings.experts or ())):
        return
    try:
        ticks = _times.parse_times(frame[name])[0][order]
    except TypeError, ValueError:
        return
    if len(rows := order[1:][(ticks[1:] < ticks[:-1]) & (positions[order[1:]] > 0)]):
        raise ValueError(
            f"{name!r} goes back in time at row {rows.min()}, so time_col=None would look ahead; "
            f"sort the rows from oldest to newest, or name the series in id_col=. If {name!r} is "
            "not the time of the rows, drop it"
        )


def _find_positions(series: FactorizedColumn, order: IntArray) -> IntArray:
    """Return each row's index among the rows of its series, given their stable `order`."""
    sorted_codes = series.codes[order]
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order)) - np.searchsorted(sorted_codes, sorted_codes)
    return positions
