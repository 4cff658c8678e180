"""The UTC offsets of a time column, for arithmetic on its wall clock."""

from dataclasses import dataclass

import numpy as np

from quasisum.panel._durations import DAY
from quasisum.panel._factorize import IntArray

# Offsets that change more often than this belong to several zones in one column.
_MIN_TRANSITION_INTERVAL = 7 * DAY


@dataclass(frozen=True)
class TimeZone:
    """A step function from UTC ticks to offsets, sampled from the column's own values.

    ISO text has offsets but names no zone, so the samples are all there is. `ticks` holds the
    first and last sample of each run of one offset. With no samples the zone is UTC.
    """

    name: str = ""
    ticks: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()

    @classmethod
    def from_samples(cls, name: str, ticks: IntArray, offsets: IntArray) -> TimeZone:
        if not len(ticks):
            return cls()
        order = np.argsort(ticks, kind="stable")
        ticks, offsets = ticks[order], offsets[order]
        is_transition = offsets[1:] != offsets[:-1]
        if (np.diff(ticks[1:][is_transition]) < _MIN_TRANSITION_INTERVAL).any():
            return cls()
        is_run_end = np.r_[True, is_transition] | np.r_[is_transition, True]
        return cls(name, tuple(ticks[is_run_end].tolist()), tuple(offsets[is_run_end].tolist()))

    def merge(self, other: TimeZone) -> TimeZone:
        """Add the samples of another column, if it is in the same zone."""
        if not other.ticks or other.name != self.name:
            return self
        ticks, offsets = np.array(self.ticks + other.ticks), np.array(self.offsets + other.offsets)
        return TimeZone.from_samples(self.name, ticks, offsets)

    def convert_to_local(self, ticks: IntArray) -> IntArray:
        return ticks + self._get_offsets(ticks) if self.ticks else ticks

    def convert_to_utc(self, local_ticks: IntArray) -> IntArray:
        """Resolve a repeated or skipped time to the later instant, so nothing is known early."""
        if not self.ticks:
            return local_ticks
        candidates = [local_ticks - self._get_offsets(local_ticks + shift) for shift in (-DAY, DAY)]
        earlier, later = np.minimum(*candidates), np.maximum(*candidates)
        is_earlier_valid, is_later_valid = (
            self.convert_to_local(ticks) == local_ticks for ticks in (earlier, later)
        )
        return np.where(is_earlier_valid & ~is_later_valid, earlier, later)

    def _get_offsets(self, ticks: IntArray) -> IntArray:
        indices = np.searchsorted(self.ticks, ticks, side="right") - 1
        offsets: IntArray = np.array(self.offsets)[np.maximum(indices, 0)]
        return offsets
