"""The minimum-cost sequence of experts with a limited number of switches."""

import numpy as np
from numpy.typing import NDArray

from quasisum._utils.validation import FloatArray

_MAX_TABLE_ENTRIES = 2**28  # Rounds × switches; 2 GiB.
_BLOCK_ENTRIES = 2**16  # A block of this size fits in the cache.


def find_min_cost_path(costs: FloatArray, switches: int | None) -> NDArray[np.intp]:
    """Return the expert index for each round. `costs` has shape (round_count, expert_count)."""
    round_count = len(costs)
    path: NDArray[np.intp] = costs.argmin(axis=1)
    if switches is None or switches >= np.count_nonzero(np.diff(path)):
        return path
    if round_count * (switches + 1) > _MAX_TABLE_ENTRIES:
        raise ValueError(
            f"switches must be at most {max(_MAX_TABLE_ENTRIES // round_count - 1, 0):,} for "
            f"{round_count:,} rounds, to limit memory use to 2 GiB, got {switches:,}"
        )
    costs = np.ascontiguousarray(costs.T)
    experts_per_block = max(1, _BLOCK_ENTRIES // round_count)

    # prefix_costs[k, t] is the minimum cost of rounds 0 to t − 1 in at most k segments.
    prefix_costs = np.full((switches + 1, round_count + 1), np.inf)
    prefix_costs[:, 0] = 0
    for k in range(switches):
        for block in np.split(costs, range(experts_per_block, len(costs), experts_per_block)):
            block_minima = _scan_min_plus(block, block + prefix_costs[k, :-1]).min(axis=0)
            np.minimum(prefix_costs[k + 1, 1:], block_minima, out=prefix_costs[k + 1, 1:])

    end = round_count
    for row in prefix_costs[::-1]:
        segment_costs = np.cumsum(costs[:, end - 1 :: -1], axis=1)[:, ::-1]
        start = int(np.argmin(row[:end] + segment_costs.min(axis=0)))
        path[start:end] = segment_costs[:, start].argmin()
        end = start
        if end == 0:
            break
    return path


def _scan_min_plus(stay_costs: FloatArray, entry_costs: FloatArray) -> FloatArray:
    """Solve x[t] = min(x[t − 1] + stay_costs[t], entry_costs[t]) along the last axis.

    Two steps compose to one of the same form, so each recursion halves the round count. Unlike
    differences of prefix sums, this never subtracts, so huge or infinite costs cause no error.
    """
    if stay_costs.shape[1] == 1:
        return entry_costs
    even, odd = np.s_[:, :-1:2], np.s_[:, 1::2]
    minima = np.empty_like(entry_costs)
    minima[:, 0] = entry_costs[:, 0]
    minima[odd] = _scan_min_plus(
        stay_costs[even] + stay_costs[odd],
        np.minimum(entry_costs[even] + stay_costs[odd], entry_costs[odd]),
    )
    np.minimum(minima[:, 1:-1:2] + stay_costs[:, 2::2], entry_costs[:, 2::2], out=minima[:, 2::2])
    return minima
