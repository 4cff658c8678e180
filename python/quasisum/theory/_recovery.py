"""Recovery of the generator of a quasi-sum from its values."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from quasisum import generators
from quasisum.theory._axioms import Aggregation, check_axioms, evaluate_aggregation

type PairAggregation = Callable[[float, float], float]

# The grid of losses extends by this factor and this many points on each side of `scale`.
MAX_SCALE_RATIO, MAX_GRID_POINTS = 1e12, 900
# Bits of u(x) that are found by bisection. The final interpolation doubles their number.
BISECTION_BIT_COUNT = 18


def recover_generator(aggregate: Aggregation, *, scale: float = 1.0) -> generators.Generator:
    """Find u such that `aggregate(x)` is u⁻¹(Σ u(xᵢ)), or raise `ValueError` if an axiom fails.

    u is unique up to a positive factor. The result is `Sum()` or `Power(p)` for a homogeneous
    aggregation, and otherwise a `Custom` generator with u(scale) = 1.

    Args:
        aggregate: A function from a one-dimensional array of losses to a number.
        scale: A typical loss, as in `check_axioms`.

    >>> recover_generator(np.linalg.norm).p
    2.0
    >>> u = recover_generator(lambda x: np.log1p(np.expm1(x).sum()))
    >>> round(float(u(2.0)), 6), round(math.expm1(2) / math.expm1(1), 6)
    (3.718282, 3.718282)
    """
    report = check_axioms(aggregate, scale=scale)
    if not report:
        raise ValueError(f"aggregate is not a quasi-sum:\n{report}")
    # Adjacent losses share their leading bits, so they repeat the same calls.
    aggregate_pair = lru_cache(maxsize=256)(partial(evaluate_aggregation, aggregate))
    if report.homogeneous:
        p = float(f"{1 / math.log2(aggregate_pair(scale, scale) / scale):.12g}")
        return generators.Sum() if p == 1 else generators.Power(p)
    lower_grid = _build_lower_grid(aggregate_pair, scale)
    grid = [*reversed(lower_grid), scale, *_build_upper_grid(aggregate_pair, scale)]
    u = partial(_evaluate_generator, aggregate_pair, grid, len(lower_grid))
    return generators.Custom(np.vectorize(u, "d"))


def _build_upper_grid(aggregate_pair: PairAggregation, scale: float) -> list[float]:
    """List the losses where u is 2, 4, 8, …: aggregating a loss with itself doubles its u."""
    grid = [scale]
    while grid[-1] < scale * MAX_SCALE_RATIO and len(grid) < MAX_GRID_POINTS:
        next_loss = aggregate_pair(grid[-1], grid[-1])
        if not grid[-1] < next_loss < math.inf:
            break
        grid.append(next_loss)
    return grid[1:]


def _build_lower_grid(aggregate_pair: PairAggregation, scale: float) -> list[float]:
    """List the losses where u is ½, ¼, ⅛, …, until the aggregation loses precision."""
    grid = [scale]
    while grid[-1] > scale / MAX_SCALE_RATIO and len(grid) < MAX_GRID_POINTS:
        low, high = grid[-1] / MAX_SCALE_RATIO, grid[-1]
        while low < (middle := math.sqrt(low) * math.sqrt(high)) < high:
            is_below = aggregate_pair(middle, middle) < grid[-1]
            low, high = (middle, high) if is_below else (low, middle)
        if not math.isclose(aggregate_pair(high, high), grid[-1], rel_tol=1e-11):
            break
        grid.append(high)
    return grid[1:]


def _evaluate_generator(
    aggregate_pair: PairAggregation, grid: list[float], unit_index: int, x: float
) -> float:
    """Compute u(x) bit by bit, given that u(grid[i]) = 2 ** (i − unit_index)."""
    if x <= 0:
        return 0.0
    index = bisect_right(grid, x) - 1
    if not 0 <= index < len(grid) - 1:
        # Outside the grid, extrapolate with the power law through the nearest two points.
        index = min(max(index, 0), len(grid) - 2)
        log2_ratio = math.log(x / grid[index]) / math.log(grid[index + 1] / grid[index])
        with np.errstate(over="ignore"):
            return float(np.exp2(index - unit_index + log2_ratio))
    low, high = grid[index], grid[index + 1]
    u_low = step = 2.0 ** (index - unit_index)
    for increment in reversed(grid[max(index - BISECTION_BIT_COUNT, 0) : index]):
        step /= 2
        if (middle := aggregate_pair(low, increment)) <= x:
            low, u_low = middle, u_low + step
        else:
            high = middle
    # Power-law interpolation stays accurate even if `low` and `high` are far apart.
    return float(u_low * (1 + step / u_low) ** (math.log(x / low) / math.log(high / low)))
