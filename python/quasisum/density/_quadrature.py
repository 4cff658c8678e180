"""Vectorized adaptive quadrature, and extrapolation of an infinite series."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre

from quasisum._utils.validation import FloatArray

MAX_SUBINTERVALS = 50_000


def integrate_intervals(
    function: Callable[[FloatArray, FloatArray], FloatArray], edges: FloatArray
) -> FloatArray:
    """Integrate between each pair of adjacent edges, bisecting subintervals until convergence.

    `function(x, log_dx)` returns its values times dx, with several integrands on a new axis 0.
    It receives dx as a logarithm because the density in a tail underflows before the mass does.
    """
    # Lobatto's end nodes, moved slightly inward, detect a discontinuity near an edge.
    polynomial = legendre.Legendre.basis(9)
    nodes = np.r_[-1, polynomial.deriv().roots().real, 1]
    log_weights = -np.log(90 * polynomial(nodes) ** 2)
    nodes = (1 + nodes.clip(-1 + 1e-10, 1 - 1e-10)) / 2

    def apply_rule(low: FloatArray, high: FloatArray) -> FloatArray:
        low, high = low[:, None], high[:, None]
        x = (low + (high - low) * nodes).clip(np.nextafter(low, high), np.nextafter(high, low))
        return np.asarray(function(x, np.log(high - low) + log_weights).sum(-1))

    low, high, interval_indices = edges[:-1], edges[1:], np.arange(len(edges) - 1)
    estimates = apply_rule(low, high)
    totals = estimates.copy()
    for _ in range(100):
        is_divisible = high - low > 1e-10 * np.abs(low)
        if not 0 < is_divisible.sum() < MAX_SUBINTERVALS:
            break
        middle = (low + high)[is_divisible] / 2
        low, high = np.r_[low[is_divisible], middle], np.r_[middle, high[is_divisible]]
        interval_indices, half_estimates = (
            np.tile(interval_indices[is_divisible], 2),
            apply_rule(low, high),
        )
        change = (
            half_estimates[:, : len(middle)]
            + half_estimates[:, len(middle) :]
            - estimates[:, is_divisible]
        )
        np.add.at(totals.T, interval_indices[: len(middle)], change.T)
        is_unconverged = np.tile(
            (np.abs(change) > 1e-12 + 1e-10 * np.abs(estimates[:, is_divisible])).any(0), 2
        )
        low, high, interval_indices = (
            low[is_unconverged],
            high[is_unconverged],
            interval_indices[is_unconverged],
        )
        estimates = half_estimates[:, is_unconverged]
    return totals


def extrapolate_tail(terms: FloatArray) -> float:
    """Return the sum of the terms after `terms`, or infinity if they do not decrease.

    The last four terms determine a second-order recurrence, which fits a geometric series, a sum
    of two, and one with a logarithmic factor.
    """
    if len(terms) < 4 or abs(terms[-1]) < 1e-14 * (1 + np.abs(terms).sum()):
        return 0.0
    a, b, c, d = terms[-4:]
    if not abs(d) < 0.999 * abs(c):
        return np.inf
    lag2, lag1 = np.linalg.lstsq(np.array([[a, b], [b, c]]), np.array([c, d]), rcond=1e-7)[0]
    return float((lag1 * d + lag2 * (c + d)) / (1 - lag1 - lag2))
