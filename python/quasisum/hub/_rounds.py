"""The date of each round, and target dates computed from horizons."""

from datetime import timedelta
from typing import NamedTuple, Self

import numpy as np

from quasisum._inputs import frames
from quasisum._inputs.frames import Frame
from quasisum._utils.diagnostics import emit_warning
from quasisum.hub._task_ids import (
    TaskColumns,
    factorize_targets,
    factorize_task_id,
    get_defined_mask,
    take_rows,
)
from quasisum.panel._factorize import FactorizedColumn, IntArray, factorize_rows
from quasisum.panel._times import TimeKind, format_time, parse_times

_MICROSECONDS_PER_WEEK = 7 * 86_400_000_000
_NAMED_UNITS = {"day": (1, "D"), "week": (7, "D"), "month": (1, "M")}


class HorizonUnit(NamedTuple):
    """The length of one horizon step: `size` times a NumPy time unit, or "" for integer times."""

    size: int
    unit: str

    @classmethod
    def parse(cls, value: str | int | timedelta | np.timedelta64) -> Self:
        if isinstance(value, str):
            size, unit = _NAMED_UNITS.get(value.lower().removesuffix("s"), (0, ""))
        elif isinstance(value, timedelta | np.timedelta64):
            size, unit = int(np.timedelta64(value) // np.timedelta64(1, "us")), "us"
        elif isinstance(value, int | np.integer) and not isinstance(value, bool):
            size, unit = int(value), ""
        else:
            raise TypeError(f"horizon_unit must be text, a timedelta or an integer, got {value!r}")
        if size <= 0:
            raise ValueError(
                "horizon_unit must be 'day', 'week', 'month', or a positive timedelta or integer, "
                f"got {value!r}"
            )
        return cls(size, unit)

    def add_target_dates(self, frame: Frame, columns: TaskColumns) -> Frame:
        """Add the column cutoff + horizon × unit. Rows with a null horizon are dropped."""
        horizon = frames.get_column(frame, columns.horizon, "horizon_col")
        frame = take_rows(frame, np.flatnonzero(get_defined_mask(horizon)))
        cutoffs, kind = parse_times(frames.get_column(frame, str(columns.cutoff), "cutoff_col"))
        if (kind == TimeKind.INTEGER) != (not self.unit):
            expected = "an integer" if self.unit else "'day', 'week', 'month' or a timedelta"
            raise TypeError(f"{columns.cutoff!r} holds {kind}, so horizon_unit must be {expected}")
        horizons = factorize_task_id(frame.get_column(columns.horizon))
        steps = np.array([float(value) for value in horizons.values.tolist()])
        if len(fractions := steps[steps != steps.round()]):
            raise ValueError(f"{columns.horizon!r} must hold integers, got {fractions[0]}")
        offsets = steps.astype(np.int64)[horizons.codes] * self.size
        dates = cutoffs.view("datetime64[us]")
        if self.unit == "M":
            # The day of the month is kept. A month end stays a month end.
            day, month = np.timedelta64(1, "D"), np.timedelta64(1, "M")
            months = dates.astype("datetime64[M]")
            target_months = months + offsets * month
            month_ends = (target_months + month).astype(dates.dtype) - day
            same_days = np.minimum(target_months + (dates - months), month_ends)
            times = np.where(dates + day >= months + month, month_ends, same_days)
        else:
            times = dates + offsets.astype(f"m8[{self.unit}]") if self.unit else cutoffs + offsets
        return frame.with_columns(frames.create_series(str(columns.time), times, frame))


def align_round_dates(
    tasks: Frame, columns: TaskColumns, task_codes: IntArray, models: FactorizedColumn
) -> IntArray | None:
    """Find the rounds that models have dated differently.

    Dates belong to one round if they forecast the same target date at the same horizon, and most
    of their models used only one of them. The round has the latest of its dates.

    Args:
        tasks: The distinct tasks.
        columns: The names of the key columns.
        task_codes, models: The task and the model of each row of the model output.

    Returns:
        For each task, the index of a task that has the date of its round. None if no date changes.
    """
    if columns.cutoff not in tasks.columns or not len(tasks):
        return None
    cutoffs, kind = parse_times(tasks.get_column(columns.cutoff))
    dates = FactorizedColumn.factorize(cutoffs)
    date_indices, round_dates = np.arange(dates.count), _link_dates(tasks, columns, dates)
    # By the hubverse specification, only this column is the date on which a model was run.
    may_differ = columns.cutoff == "forecast_date" and kind != TimeKind.INTEGER
    if (round_dates == date_indices).all() and not may_differ:
        return None
    has_submitted = np.zeros((dates.count, models.count), np.int64)
    has_submitted[dates.codes[task_codes], models.codes] = 1
    date_counts = np.zeros_like(has_submitted)  # Rounds × models.
    np.add.at(date_counts, round_dates, has_submitted)
    is_one_round = (date_counts == 1).sum(axis=1) > (date_counts > 1).sum(axis=1)
    round_dates = np.where(is_one_round[round_dates], round_dates, date_indices)
    if may_differ:
        is_unmerged = np.bincount(round_dates)[round_dates] == 1
        _warn_on_split_round(dates.values[is_unmerged], has_submitted[is_unmerged], kind)
    if (round_dates == date_indices).all():
        return None
    return dates.find_first_indices()[round_dates[dates.codes]]


def _warn_on_split_round(dates: IntArray, has_submitted: IntArray, kind: str) -> None:
    """Warn if two dates within a week share no model. `has_submitted` is dates × models."""
    is_disjoint = ~(has_submitted[1:] & has_submitted[:-1]).any(axis=1)
    if len(indices := np.flatnonzero(is_disjoint & (np.diff(dates) < _MICROSECONDS_PER_WEEK))):
        first, second = (format_time(date, kind) for date in dates[indices[0] :][:2])
        emit_warning(
            f"forecast_date {first} and {second} have no model and no task in common, so each gets "
            "its own ensemble; if they are one round, give them the same forecast_date and horizons"
        )


def _link_dates(tasks: Frame, columns: TaskColumns, dates: FactorizedColumn) -> IntArray:
    """Return for each date the latest date that is connected to it through shared forecasts."""
    round_dates = np.arange(dates.count)
    if columns.time not in tasks.columns:
        return round_dates
    dated_indices = np.flatnonzero(get_defined_mask(tasks.get_column(columns.time)))
    if not len(dated_indices):
        return round_dates
    tasks, date_codes = take_rows(tasks, dated_indices), dates.codes[dated_indices]
    times = parse_times(tasks.get_column(columns.time))[0]
    horizon = tasks.get_column(columns.horizon) if columns.horizon in tasks.columns else None
    # Without a horizon, the first target date of a round identifies it.
    first_times = np.full(dates.count, times.max())
    np.minimum.at(first_times, date_codes, times)
    keys = [factorize_targets(tasks, columns.target_ids)[0]]
    if horizon is not None:
        times = np.where(get_defined_mask(horizon), times, first_times[date_codes])
        keys.append(factorize_task_id(horizon))
    else:
        times = first_times[date_codes]
    links = factorize_rows([*keys, FactorizedColumn.factorize(times)], len(tasks))
    while True:
        latest_dates = np.zeros(links.count, np.int64)
        np.maximum.at(latest_dates, links.codes, round_dates[date_codes])
        if (latest_dates[links.codes] == round_dates[date_codes]).all():
            return round_dates
        np.maximum.at(round_dates, date_codes, latest_dates[links.codes])
        round_dates = round_dates[round_dates]
