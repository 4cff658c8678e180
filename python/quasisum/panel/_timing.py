"""When an outcome is known, when a forecast was made, and how far a job has advanced."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quasisum.panel._durations import DAY, Span
from quasisum.panel._factorize import FactorizedColumn, IntArray, factorize_rows
from quasisum.panel._horizons import CutoffTimePairs
from quasisum.panel._time_zones import TimeZone
from quasisum.panel._times import MAX_TIME, MIN_TIME, ONE_DAY, TimeColumn, TimeKind

# A cutoff is unconfirmed if its gap exceeds this multiple of the largest of the recent gaps.
_MAX_GAP_RATIO = 4
_RECENT_GAP_COUNT = 8


@dataclass(frozen=True)
class TimeAxis:
    """The kind, zone and resolution of a panel's times."""

    kind: str
    zone: TimeZone = field(default_factory=TimeZone)
    time_period: Span = field(default_factory=Span)
    cutoff_period: Span = field(default_factory=Span)

    @classmethod
    def infer(cls, times: TimeColumn, cutoffs: TimeColumn | None) -> TimeAxis:
        if cutoffs is None:
            return cls(times.kind, times.zone)
        zone = times.zone.merge(cutoffs.zone)
        if not times.period:
            return cls(times.kind, zone)
        cutoff_period = cutoffs.period
        if not cutoff_period and not (cutoffs.ticks % DAY).any():
            cutoff_period = ONE_DAY  # pandas stores dates as datetimes at midnight.
        return cls(times.kind, zone, times.period, cutoff_period)

    @property
    def is_dated(self) -> bool:
        return self.kind != TimeKind.INTEGER

    def merge(self, later: TimeAxis) -> TimeAxis:
        """Add what a later frame shows: more UTC offsets, or cutoffs of a finer resolution."""
        # A frame of datetimes does not show its resolution.
        periods = [self.cutoff_period, *[later.cutoff_period] * bool(later.time_period)]
        period = min(periods, key=lambda span: span.nominal_ticks)
        return replace(self, zone=self.zone.merge(later.zone), cutoff_period=period)

    def check_span(self, parameter: str, span: Span | None) -> None:
        if span and span.dated != self.is_dated:
            expected = "a timedelta or text such as '2d'" if self.is_dated else "an integer"
            raise TypeError(
                f"the times are {self.kind}, so {parameter} must be {expected}, got {span}"
            )

    def add_span(self, ticks: IntArray, span: Span, sign: int = 1) -> IntArray:
        if span.has_calendar_units:
            local_ticks = span.add_calendar_units(self.zone.convert_to_local(ticks), sign)
            ticks = self.zone.convert_to_utc(local_ticks)
        return ticks + sign * span.size

    def compute_report_times(self, times: IntArray, lag: Span) -> IntArray:
        """Return the earliest cutoff that knows the outcome of each time.

        A period has the tick of its start. If the cutoffs are finer, it must end first.
        """
        if self.time_period.nominal_ticks <= self.cutoff_period.nominal_ticks:
            return self.add_span(times, lag)
        reported = self.add_span(self.add_span(times, self.time_period), lag)
        return self.add_span(reported, self.cutoff_period, sign=-1)

    def compute_implied_period_ends(self, times: IntArray, cutoffs: IntArray) -> IntArray:
        """Return the earliest cutoff that knows each time, if the times are starts of periods.

        Times that are all at midnight label days, and months if they are all on the 1st. A cutoff
        that is such a label, or is the date of a period's last day, includes that period.
        """
        if not self.is_dated or self.time_period.nominal_ticks > DAY:
            return times
        local_times = self.zone.convert_to_local(times)
        if (local_times % DAY).any():
            return times
        period = ONE_DAY
        if _is_month_start(local_times).all():
            months = local_times.view("datetime64[us]").astype("datetime64[M]").astype(np.int64)
            period = Span(months=int(np.gcd.reduce(np.r_[12, months - months[:1]])))
        ends = self.add_span(times, period)
        last_days = self.add_span(ends, ONE_DAY, sign=-1)
        # A daily job keeps only recent cutoffs. So where all cutoffs are of one kind, the result
        # must not depend on which of them are present.
        local_cutoffs = self.zone.convert_to_local(cutoffs)
        is_label = _is_month_start(local_cutoffs)
        if is_label.all():
            return times
        labels = np.unique(cutoffs[is_label])
        next_labels = np.r_[labels, MAX_TIME][np.searchsorted(labels, times)]
        are_dates = not (local_cutoffs % DAY).any()
        ends = np.where(are_dates | np.isin(last_days, cutoffs), last_days, ends)
        return np.where(next_labels < ends, next_labels, ends)


def _is_month_start(ticks: IntArray) -> NDArray[np.bool_]:
    instants = ticks.view("datetime64[us]")
    return np.asarray(instants == instants.astype("datetime64[M]"))


def compute_due_times(
    pairs: CutoffTimePairs,
    axis: TimeAxis,
    lag: Span,
    max_cutoff: int,
    calendar: CutoffTimePairs | None,
    *,
    infer_periods: bool,
) -> IntArray:
    """Return the earliest cutoff that may learn the outcome of each distinct pair.

    No cutoff knows the outcome of a time that it still forecasts, in any series or horizon.
    A cutoff after `max_cutoff` is presumed misdated, and delays only its own pair.
    `calendar` holds the pairs of the whole table if `pairs` is only a partition.
    """
    times, cutoffs = pairs.times, pairs.cutoffs
    if calendar is not None:
        times, cutoffs = np.r_[times, calendar.times], np.r_[cutoffs, calendar.cutoffs]
    due_times = axis.compute_report_times(times, lag)
    if infer_periods:
        due_times = np.maximum(due_times, axis.compute_implied_period_ends(times, cutoffs))
    if (due_times <= cutoffs).any():
        distinct = FactorizedColumn.factorize(times)
        last_cutoffs = compute_group_maxima(
            np.where(cutoffs <= max_cutoff, cutoffs, MIN_TIME), distinct.codes, distinct.count
        )
        due_times = np.maximum(due_times, np.maximum(cutoffs, last_cutoffs[distinct.codes]) + 1)
    return due_times[: len(pairs.times)]


def compute_group_maxima(ticks: IntArray, groups: IntArray, group_count: int) -> IntArray:
    """Return each group's latest tick, or `MIN_TIME` if it has none."""
    maxima = np.full(group_count, MIN_TIME)
    np.maximum.at(maxima, groups, ticks)
    return maxima


def step_back(calendar: IntArray, times: IntArray, step_counts: IntArray | int) -> IntArray:
    """Go back through the sorted, distinct `calendar`, and by single ticks before its start."""
    indices = np.searchsorted(calendar, times) - step_counts
    return calendar[np.maximum(indices, 0)] + np.minimum(indices, 0)


def _compute_calendar_strides(
    calendar: IntArray, times: IntArray, starts: IntArray, ends: IntArray
) -> IntArray:
    """Return the calendar entries in one step of each series, whose times are `starts:ends`.

    That is 1, unless the series never has two adjacent entries. It then has a lower frequency than
    the table, and its longest step counts.
    """
    strides = np.ones(len(starts), np.int64)
    second_times = times[np.minimum(starts + 1, ends - 1)]
    first_gaps = np.searchsorted(calendar, second_times) - np.searchsorted(calendar, times[starts])
    if (first_gaps > 1).any():
        gaps = np.r_[np.diff(np.searchsorted(calendar, times)), 0]
        gaps[ends - 1] = first_gaps
        is_coarser = np.minimum.reduceat(gaps, starts) > 1
        strides[is_coarser] = np.maximum.reduceat(gaps, starts)[is_coarser]
    return strides


def find_step_cutoffs(
    series: FactorizedColumn, times: FactorizedColumn, calendar: IntArray, steps_ahead: int
) -> IntArray:
    """Return the time `steps_ahead` rows back in each row's series.

    Before the first row of a series, the steps continue through the table's `calendar`.
    """
    cells = factorize_rows([series, times], len(times.codes))
    cell_times = np.empty(cells.count, np.int64)
    cell_times[cells.codes] = times.decoded()
    cutoffs = np.roll(cell_times, steps_ahead)
    # The cells are sorted by series. The first `steps_ahead` of each have no source in it.
    last_cells = compute_group_maxima(cells.codes, series.codes, series.count)
    ends = last_cells[last_cells >= 0] + 1
    starts = np.r_[0, ends[:-1]]
    counts = np.minimum(ends - starts, steps_ahead)
    offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    strides = _compute_calendar_strides(calendar, cell_times, starts, ends)
    starts, strides = np.repeat(starts, counts), np.repeat(strides, counts)
    step_counts = strides * (steps_ahead - offsets)
    cutoffs[starts + offsets] = step_back(calendar, cell_times[starts], step_counts)
    return cutoffs[cells.codes]


class Clock(NamedTuple):
    """The progress of the whole table, which one misdated cutoff cannot move."""

    time: int = MIN_TIME
    # The latest cutoff of the previous call, confirmed or not.
    last_cutoff: int = MIN_TIME

    def advance(self, retained_cutoffs: IntArray, new_cutoffs: IntArray) -> Clock:
        """Move to the latest new cutoff. An unusually long jump waits for a second cutoff."""
        latest = int(new_cutoffs.max())
        earlier = np.r_[retained_cutoffs[retained_cutoffs <= self.time], self.last_cutoff]
        earlier = earlier[(earlier > MIN_TIME) & (earlier < latest)]
        cutoffs = np.unique(np.r_[earlier, new_cutoffs])[-_RECENT_GAP_COUNT - 2 :]
        gaps = np.diff(cutoffs)
        is_confirmed = not len(gaps) or gaps[-1] // _MAX_GAP_RATIO < gaps[:-1].max(initial=0)
        return Clock(max(self.time, latest if is_confirmed else int(cutoffs[-2])), latest)
