"""Validates a user's generator and converts it to the piecewise polynomial table of the kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quasisum import _native
from quasisum._definitions.base import Spec
from quasisum._utils.validation import FloatArray

OCTAVE_COUNT = 64
CELLS_PER_OCTAVE = 32
# The larger count is used only if the smaller one does not reach the tolerance.
INVERSE_CELL_COUNTS = (4096, 16384)
DEGREE = 7
# Chebyshev-Lobatto nodes on [0, 1]. They include both endpoints, so the table is continuous.
NODES = (1 - np.cos(np.linspace(0, np.pi, DEGREE + 1))) / 2


def vectorize_function(
    name: str, function: Callable[[Any], Any]
) -> Callable[[FloatArray], FloatArray]:
    """Return an elementwise array function, whether `function` takes arrays or only scalars."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")

    def evaluate_scalar(x: float) -> float:
        try:
            return float(function(float(x)))
        except OverflowError:
            return math.inf

    def evaluate_array(x: FloatArray) -> FloatArray:
        with np.errstate(all="ignore"):
            try:
                return np.broadcast_to(np.asarray(function(x.copy()), np.float64), x.shape)
            except TypeError, ValueError:
                return np.array([evaluate_scalar(value) for value in x.flat]).reshape(x.shape)

    return evaluate_array


def build_table(function: Callable[[Any], Any], inverse: Callable[[Any], Any] | None) -> FloatArray:
    """Return the flat table.

    It holds both boundaries as (x, ln u, exponent), then `DEGREE + 1` coefficients for each cell of
    u against x, then the same for each cell of ln x against ln u.
    """
    u = vectorize_function("u", function)
    value_at_zero = u(np.zeros(1))[0]
    if not abs(value_at_zero) <= 1e-14:
        raise ValueError(f"a generator must be zero at zero, but u(0) = {value_at_zero:g}")
    widths = np.repeat(
        2.0 ** np.arange(-OCTAVE_COUNT, OCTAVE_COUNT) / CELLS_PER_OCTAVE, CELLS_PER_OCTAVE
    )
    steps = np.tile(np.arange(CELLS_PER_OCTAVE, 2 * CELLS_PER_OCTAVE), 2 * OCTAVE_COUNT)
    x = widths[:, None] * (steps[:, None] + NODES)
    values, midpoint_values = u(x), u(x.mean(axis=1))
    with np.errstate(all="ignore"):
        valid_cells = _find_valid_cells(x, values, midpoint_values)
    x, values = x[valid_cells], values[valid_cells]
    _check_continuity(u, x[_compute_fit_error(values, midpoint_values[valid_cells]) > 1e-6])
    ln_x, ln_u = np.log(x), np.log(values)
    cell_span = min(CELLS_PER_OCTAVE, len(x) - 1)
    boundaries = [
        *(
            x[0, 0],
            ln_u[0, 0],
            (ln_u[cell_span, 0] - ln_u[0, 0]) / (ln_x[cell_span, 0] - ln_x[0, 0]),
        ),
        *(x[-1, -1], ln_u[-1, -1], (ln_u[-1, -1] - ln_u[-1, 0]) / (ln_x[-1, -1] - ln_x[-1, 0])),
    ]
    forward_table = np.concatenate([boundaries, _fit_polynomials(values).ravel()])
    for cell_count in INVERSE_CELL_COUNTS:
        breakpoints = np.linspace(ln_u[0, 0], ln_u[-1, -1], cell_count + 1)
        targets = np.exp(breakpoints[:-1, None] + np.diff(breakpoints)[:, None] * NODES)
        roots = _find_roots(forward_table, x, values, targets)
        midpoint_roots = _find_roots(
            forward_table, x, values, np.exp((breakpoints[:-1] + breakpoints[1:]) / 2)
        )
        error = np.abs(_evaluate_midpoints(np.log(roots)) - np.log(midpoint_roots))
        if (error[(midpoint_roots > 1e-3) & (midpoint_roots < 1e3)] < 1e-8).all():
            break
    if inverse is not None:
        roots = _validate_inverse(vectorize_function("inverse", inverse)(targets), roots, targets)
    return np.concatenate([forward_table, _fit_polynomials(np.log(roots)).ravel()])


def _find_valid_cells(x: FloatArray, values: FloatArray, midpoint_values: FloatArray) -> slice:
    """Return the cells between rounding noise and overflow. Raise if u is not a generator."""
    overflow_cells = np.flatnonzero(~(values < 1e300).all(axis=1))
    stop = int(overflow_cells[0]) if overflow_cells.size else len(x)
    if stop < 2 or (
        overflow_cells.size and not values[stop - 1, -1] > 1 and values[stop].max() > 0
    ):
        raise ValueError(f"a generator must be finite, but u is not finite near x = {x[stop, 0]:g}")
    # After an overflow u stays infinite. After a pole it is finite or NaN.
    next_value = values[: stop + 2][-1, -1]
    if overflow_cells.size and values[stop - 1, -1] < 1e100 and not next_value >= 1e300:
        description = "NaN" if np.isnan(values[stop]).any() else "infinite"
        raise ValueError(
            "a generator must be defined for every loss, "
            f"but u is {description} near x = {x[stop, 0]:g}"
        )
    x, values, midpoint_values = x[:stop], values[:stop], midpoint_values[:stop]
    scale = max(1.0, float(np.interp(1, x[:, 0], values[:, 0])))
    is_nonincreasing = (np.diff(values, axis=1) <= 0).any(axis=1) | (values[:, 0] <= 0)
    # A formula such as exp(x) - 1 is constant near zero because of cancellation.
    is_near_zero = np.abs(values).max(axis=1) < 1e-10 * scale
    if is_nonincreasing[0] and not is_near_zero[0] and values[0, 0] > 0:
        raise ValueError(
            f"a generator must be continuous, but u jumps to {values[0, 0]:g} at x = 0"
        )
    for cell in np.flatnonzero(is_nonincreasing & ~is_near_zero)[:1]:
        i = int(np.argmin(np.diff(values[cell])))
        is_bounded = np.ptp(values[cell:]) <= 1e-9 * abs(values[cell, 0])
        constraint = "increasing and unbounded" if is_bounded else "increasing"
        raise ValueError(
            f"a generator must be {constraint}, but "
            f"u({x[cell, i]:.6g}) = {values[cell, i]:.9g} and "
            f"u({x[cell, i + 1]:.6g}) = {values[cell, i + 1]:.9g}"
        )
    is_noisy = (_compute_fit_error(values, midpoint_values) > 1e-9) & (
        midpoint_values < 1e-6 * scale
    )
    invalid_cells = np.flatnonzero(is_nonincreasing | is_noisy | (values[:, 0] < 1e-300))
    start = int(invalid_cells[-1]) + 1 if invalid_cells.size else 0
    if stop - start < 2:
        raise ValueError(
            f"a generator must be increasing and unbounded, "
            f"but u({x[-1, -1]:g}) = {values[-1, -1]:g}"
        )
    return slice(start, stop)


def _check_continuity(u: Callable[[FloatArray], FloatArray], cells: FloatArray) -> None:
    """Bisect each cell towards its steeper half. Only a discontinuity keeps a finite increase."""
    if not len(cells):
        return
    low, high = cells[:, 0], cells[:, -1]
    for _ in range(44):
        middle = (low + high) / 2
        is_left_steeper = 2 * u(middle) > u(low) + u(high)
        low, high = np.where(is_left_steeper, low, middle), np.where(is_left_steeper, middle, high)
    before, after = u(low), u(high)
    for i in np.flatnonzero(after > 1.001 * before)[:1]:
        raise ValueError(
            f"a generator must be continuous, but u jumps from {before[i]:g} to {after[i]:g} "
            f"at x = {low[i]:g}"
        )


def _evaluate_midpoints(values: FloatArray) -> FloatArray:
    return np.asarray(_fit_polynomials(values) @ 0.5 ** np.arange(DEGREE + 1), np.float64)


def _compute_fit_error(values: FloatArray, midpoint_values: FloatArray) -> FloatArray:
    return np.abs(_evaluate_midpoints(values) / midpoint_values - 1)


def _fit_polynomials(values: FloatArray) -> FloatArray:
    """Return each row's interpolating coefficients on [0, 1], or a line if not increasing."""
    offsets = values[:, :1]
    coefficients = np.linalg.solve(np.vander(NODES, increasing=True), (values - offsets).T).T
    samples = coefficients @ np.vander(np.linspace(0, 1, 33), DEGREE + 1, increasing=True).T
    is_nonincreasing = (np.diff(samples, axis=1) <= 0).any(axis=1)
    coefficients[is_nonincreasing] = 0
    coefficients[is_nonincreasing, 1] = (values[:, -1] - values[:, 0])[is_nonincreasing]
    coefficients[:, 0] = values[:, 0]
    return np.asarray(coefficients, np.float64)


def build_table_spec(values: bytes) -> Spec:
    """Return the spec of a generator whose table is `values`, as little-endian float64."""
    return {
        "name": "table",
        "values": values,
        "degree": DEGREE,
        "cells_per_octave": CELLS_PER_OCTAVE,
    }


def _find_roots(
    forward_table: FloatArray, x: FloatArray, values: FloatArray, targets: FloatArray
) -> FloatArray:
    """Solve u(x) = targets by bisection on the table, so that u and its inverse are consistent."""
    table = build_table_spec(np.append(forward_table, np.zeros(DEGREE + 1)).astype("<f8").tobytes())
    cell = np.clip(np.searchsorted(values[:, 0], targets.ravel()) - 1, 0, len(x) - 1)
    low, high = x[cell, 0], x[cell, -1]
    for _ in range(48):
        middle = (low + high) / 2
        is_below = _native.transform(table, "value", middle) < targets.ravel()
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return np.asarray(high, np.float64).reshape(targets.shape)


def _validate_inverse(user_roots: FloatArray, roots: FloatArray, targets: FloatArray) -> FloatArray:
    """Return `user_roots` in the cells where they match `roots`. Raise if they are over 3% off."""
    error = np.abs(user_roots / roots - 1)
    is_invalid = ~(error < 0.03) & (roots > 1e-3) & (roots < 1e3) & (targets > 1e-9)
    for i in np.flatnonzero(is_invalid)[:1]:
        raise ValueError(
            f"inverse must satisfy inverse(u(x)) = x, but u({roots.flat[i]:g}) = "
            f"{targets.flat[i]:g} and inverse({targets.flat[i]:g}) = {user_roots.flat[i]:g}"
        )
    return np.where((error < 1e-9).all(axis=1, keepdims=True), user_roots, roots)
