"""Assigns each forecast to a horizon, on any calendar.

The lead from a cutoff to a time can be measured in several units. February and March are different
numbers of days ahead but both one month; Friday to Monday is one business day; across a holiday
only the rank of the times is constant. Each cutoff uses the unit that has produced the fewest
distinct leads up to that cutoff. No later row has a say, so a daily job and a backtest agree.
"""

from dataclasses import dataclass, field

import numpy as np

from quasisum.panel._durations import DAY, HOUR
from quasisum.panel._factorize import FactorizedColumn, IntArray, factorize_rows

# Columns of an array of leads. Of two units that fit equally well, the first is selected.
MONTHS, ELAPSED, DAYS, BUSINESS_DAYS, RANK = range(5)
_UNIT_COUNT = 5
_UNDEFINED = np.iinfo(np.int64).min


@dataclass(frozen=True)
class CutoffTimePairs:
    """The distinct (cutoff, time) pairs of some rows, sorted, and the index of each row's pair."""

    cutoffs: IntArray
    times: IntArray
    codes: IntArray

    @classmethod
    def factorize(cls, cutoffs: IntArray, times: IntArray) -> CutoffTimePairs:
        columns = [FactorizedColumn.factorize(ticks) for ticks in (cutoffs, times - cutoffs)]
        pairs = factorize_rows(columns, len(times))
        row_indices = np.empty(pairs.count, np.int64)
        row_indices[pairs.codes] = np.arange(len(times))
        return cls(cutoffs[row_indices], times[row_indices], pairs.codes)

    def as_column(self) -> FactorizedColumn:
        return FactorizedColumn(self.cutoffs, self.codes)

    def factorize_cutoffs(self) -> FactorizedColumn:
        """Return each row's cutoff."""
        cutoffs = FactorizedColumn.factorize(self.cutoffs)
        return FactorizedColumn(cutoffs.values, cutoffs.codes[self.codes])

    def factorize_times(self) -> FactorizedColumn:
        """Return each row's time."""
        times = FactorizedColumn.factorize(self.times)
        return FactorizedColumn(times.values, times.codes[self.codes])

    def take(self, indices: IntArray) -> CutoffTimePairs:
        used = FactorizedColumn.factorize(self.codes[indices])
        return CutoffTimePairs(self.cutoffs[used.values], self.times[used.values], used.codes)

    def drop_duplicates(self) -> CutoffTimePairs:
        return CutoffTimePairs(self.cutoffs, self.times, np.arange(len(self.times)))

    def stack(self, lower: CutoffTimePairs) -> CutoffTimePairs:
        merged = CutoffTimePairs.factorize(
            np.r_[self.cutoffs, lower.cutoffs], np.r_[self.times, lower.times]
        )
        codes = merged.codes[np.r_[self.codes, lower.codes + len(self.cutoffs)]]
        return CutoffTimePairs(merged.cutoffs, merged.times, codes)


def _create_empty_leads() -> IntArray:
    return np.empty((0, _UNIT_COUNT), np.int64)


@dataclass(frozen=True)
class Horizons:
    """The horizons so far, indexed in order of first appearance.

    Each keeps the lead of its first forecast in every unit. It therefore keeps its index, and its
    weights, when a later cutoff shows that the days are business days.
    """

    # Shape (horizons, units).
    horizon_leads: IntArray = field(default_factory=_create_empty_leads)
    # Shape (samples, units): each distinct lead of each unit that can still be selected.
    lead_samples: IntArray = field(default_factory=_create_empty_leads)
    # Shape (units,): the greatest common divisor of all leads and of the gaps between cutoffs.
    step_sizes: IntArray = field(default_factory=lambda: np.zeros(_UNIT_COUNT, np.int64))

    def assign(
        self,
        new: CutoffTimePairs,
        context: CutoffTimePairs,
        *,
        is_dated: bool,
        is_replay: bool,
        clock_time: int,
    ) -> tuple[Horizons, FactorizedColumn]:
        """Return the updated horizons, and the horizon index of each row of `new`.

        `context` holds other rows of the table. They were assigned before, unless `is_replay`.
        `clock_time` is the table's latest cutoff before this call.
        """
        context = context.drop_duplicates()
        pairs = context.stack(new.drop_duplicates())
        new_indices = pairs.codes[len(context.codes) :]
        all_leads = _measure_leads(pairs.cutoffs, pairs.times, is_dated)
        selected = np.flatnonzero(is_replay | np.isin(pairs.cutoffs, new.cutoffs))
        leads = all_leads[selected]
        # Rows added to past cutoffs select one unit together, as their ranks may lack context.
        selection_times = np.maximum(pairs.cutoffs[selected], clock_time)
        units, lead_samples = _select_units(self.lead_samples, leads, selection_times)

        horizon_leads, horizon_indices = self.horizon_leads, np.empty(len(all_leads), np.int64)
        previous_unit = _select_unit(self.lead_samples)
        for run in np.split(np.arange(len(leads)), np.flatnonzero(np.diff(units)) + 1):
            unit = units[run[0]]
            if unit == RANK != previous_unit:
                # The first cutoffs of a table often lack the short horizons, which skews ranks.
                ranks = FactorizedColumn.factorize(horizon_leads[:, previous_unit]).codes + 1
                horizon_leads = np.column_stack([horizon_leads[:, :RANK], ranks])
            horizon_leads, horizon_indices[selected[run]] = _match_leads(
                horizon_leads, leads[run], unit
            )
            previous_unit = unit

        cutoffs = np.unique(pairs.cutoffs)
        gaps = _measure_leads(cutoffs[:-1], cutoffs[1:], is_dated)
        strides = np.vstack([self.step_sizes, leads, gaps])
        step_sizes = np.gcd.reduce(np.where(strides == _UNDEFINED, 0, strides))
        indices = FactorizedColumn.factorize(horizon_indices[new_indices])
        column = FactorizedColumn(indices.values, indices.codes[new.codes])
        return Horizons(horizon_leads, lead_samples, step_sizes), column

    def count_steps(self) -> IntArray:
        """Return each horizon as a number of the calendar's steps."""
        unit = _select_unit(self.lead_samples)
        return self.horizon_leads[:, unit] // max(int(self.step_sizes[unit]), 1)


def _measure_leads(cutoffs: IntArray, times: IntArray, is_dated: bool) -> IntArray:
    """Return the leads of distinct, sorted pairs, with shape (pairs, units)."""
    leads = np.full((len(times), _UNIT_COUNT), _UNDEFINED)
    elapsed = leads[:, ELAPSED] = times - cutoffs
    leads[:, RANK] = np.arange(1, len(times) + 1) - np.searchsorted(cutoffs, cutoffs)
    if not is_dated:
        return leads
    days = (elapsed + DAY // 2) // DAY
    # Daylight saving moves a day by an hour. Two such times in one day indicate hourly data.
    is_daily = (np.abs(elapsed - days * DAY) <= HOUR) & ((days != 0) | (elapsed == 0))
    is_daily[1:] &= (cutoffs[1:] != cutoffs[:-1]) | (days[1:] != days[:-1])
    dates = (np.stack([cutoffs, times]) // DAY).view("datetime64[D]")
    months = dates.astype("datetime64[M]")
    is_same_day = np.equal(*(dates - months))
    is_month_end = ((dates + np.timedelta64(1, "D")).astype("datetime64[M]") != months).all(axis=0)
    for unit, is_defined, counts in [
        (DAYS, is_daily, days),
        (MONTHS, is_daily & (is_same_day | is_month_end), (months[1] - months[0]).astype(np.int64)),
        (BUSINESS_DAYS, is_daily & np.is_busday(dates).all(axis=0), np.busday_count(*dates)),
    ]:
        leads[is_defined, unit] = counts[is_defined]
    return leads


def _select_unit(leads: IntArray) -> int:
    counts = [np.inf if _UNDEFINED in column else len(np.unique(column)) for column in leads.T]
    return int(np.argmin(counts))


def _select_units(
    samples: IntArray, leads: IntArray, cutoffs: IntArray
) -> tuple[IntArray, IntArray]:
    """Return the unit of each pair, from the leads up to its cutoff, and the updated samples."""
    all_leads = np.vstack([samples, leads])
    is_first = np.zeros(all_leads.shape, bool)
    for unit, column in enumerate(all_leads.T):
        is_first[np.unique(column, return_index=True)[1], unit] = True
    # The selection can change only at a cutoff with a new lead. These are such cutoffs' last rows.
    changes = np.flatnonzero(is_first[len(samples) :].any(axis=1))
    ends = np.unique(np.searchsorted(cutoffs, cutoffs[np.r_[0, changes]], side="right")) - 1
    counts = np.cumsum(is_first, axis=0)[ends + len(samples)]
    is_excluded = np.logical_or.accumulate(all_leads == _UNDEFINED)[ends + len(samples)]
    # A unit that is far behind is excluded for good, which bounds the number of samples.
    is_excluded |= np.logical_or.accumulate(counts > 4 * counts[:, [RANK]] + 32)
    units = np.where(is_excluded, np.inf, counts).argmin(axis=1)
    updated = all_leads[is_first[:, ~is_excluded[-1]].any(axis=1)]
    updated[:, is_excluded[-1]] = _UNDEFINED
    return units[np.searchsorted(cutoffs[ends], cutoffs, side="right") - 1], updated


def _match_leads(horizon_leads: IntArray, leads: IntArray, unit: int) -> tuple[IntArray, IntArray]:
    """Append a horizon for each new lead in `unit`, and return each lead's horizon index."""
    candidates = np.vstack([horizon_leads, leads])
    distances = FactorizedColumn.factorize(candidates[:, unit])
    first_indices = distances.find_first_indices()
    kept = np.union1d(np.arange(len(horizon_leads)), first_indices)
    indices = np.searchsorted(kept, first_indices)[distances.codes[len(horizon_leads) :]]
    return candidates[kept], indices
