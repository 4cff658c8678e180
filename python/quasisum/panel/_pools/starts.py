"""The first cutoff at which a pool has a second group. Until then there is nothing to share.

The two earliest groups of each pool are stored, as entries with a group's key and first cutoff.
"""

from collections.abc import Sequence

import numpy as np

from quasisum.panel._factorize import IntArray, factorize_rows, stack_keys
from quasisum.panel._pools.timeline import PoolSums, RowSchedule
from quasisum.panel._times import MAX_TIME
from quasisum.panel._timing import compute_group_maxima


def list_group_starts(schedule: RowSchedule) -> PoolSums:
    """Return each group's first cutoff in one job, or `MAX_TIME` if it has no rows."""
    cutoffs = schedule.cutoffs
    ranks = np.full(len(schedule.checkpoints), cutoffs.count)
    np.minimum.at(ranks, schedule.groups, cutoffs.codes)
    times = np.r_[cutoffs.values, MAX_TIME][ranks]
    return PoolSums(schedule.group_keys, times, np.zeros(len(times), np.int64))


def merge_starts(parts: Sequence[PoolSums], by: Sequence[str]) -> PoolSums:
    """Return the earliest entries of the two earliest groups in each pool."""
    starts = PoolSums.add_all(parts)
    firsts = factorize_rows(starts.keys.values(), len(starts.times)).find_first_indices()
    pools = factorize_rows((starts.keys[name] for name in by), len(starts.times)).codes
    order = firsts[np.lexsort([starts.times[firsts], pools[firsts]])]
    ranks = np.arange(len(order)) - np.searchsorted(pools[order], pools[order])
    return starts.take(order[ranks < 2])


def find_sharing_times(starts: PoolSums, schedule: RowSchedule, by: Sequence[str]) -> IntArray:
    """Return for each group the second start in its pool, or `MAX_TIME`."""
    keys = stack_keys(starts.keys, {name: schedule.group_keys[name] for name in by})
    pools = factorize_rows(keys.values(), len(starts.times) + len(schedule.checkpoints))
    start_pools, group_pools = np.split(pools.codes, [len(starts.times)])
    times = compute_group_maxima(starts.times, start_pools, pools.count)
    times[np.bincount(start_pools, minlength=pools.count) < 2] = MAX_TIME
    return times[group_pools]
