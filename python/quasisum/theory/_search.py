"""Global optimization of vectorized functions of a few variables."""

from collections.abc import Callable, Sequence

import numpy as np

from quasisum._utils.validation import FloatArray


def find_grid_minimum(
    function: Callable[..., FloatArray], axes: Sequence[FloatArray]
) -> FloatArray:
    """Evaluate the grid, refine its eight lowest local minima, and return the best point.

    NaN values are ignored. The point has shape (len(axes), 1), for `function(*point)`.
    """

    def to_coordinates(indices: FloatArray) -> FloatArray:
        pairs = zip(indices, axes, strict=True)
        return np.stack([np.interp(index, np.arange(len(axis)), axis) for index, axis in pairs])

    def evaluate_at(indices: FloatArray) -> FloatArray:
        values = function(*to_coordinates(indices.reshape(len(axes), -1)))
        return np.where(np.isnan(values), np.inf, values).reshape(indices.shape[1:])

    values = evaluate_at(np.indices([len(axis) for axis in axes], dtype=np.float64))
    is_local_minimum = np.ones(values.shape, dtype=bool)
    for axis in range(len(axes)):
        axis_values, mask = np.moveaxis(values, axis, 0), np.moveaxis(is_local_minimum, axis, 0)
        mask[1:] &= axis_values[1:] <= axis_values[:-1]
        mask[:-1] &= axis_values[:-1] <= axis_values[1:]
    lowest = np.argsort(values[is_local_minimum])[:8]
    centers = np.argwhere(is_local_minimum)[lowest].T.astype(np.float64)

    stencil = np.indices([5] * len(axes)).reshape(len(axes), 1, -1) / 2 - 1
    for iteration in range(16):
        indices = centers[:, :, None] + stencil * 0.6**iteration
        values = evaluate_at(indices)
        centers = indices[:, np.arange(len(values)), values.argmin(1)]
    return to_coordinates(centers[:, [values.min(1).argmin()]])


def maximize_in_unit_cube(
    function: Callable[[FloatArray], FloatArray], dimension_count: int
) -> float:
    """Return the maximum value that seeded differential evolution finds in the unit cube.

    Points are columns. A point is replaced only by its own trial point, which prevents the
    population from converging to a plateau before a narrow peak is found.
    """
    rng = np.random.default_rng(0)
    size = 48 * dimension_count
    # Clipping puts some points on the faces of the cube.
    sample = (rng.random((dimension_count, 30 * size)) * 1.1 - 0.05).clip(0, 1)
    sample_values = np.nan_to_num(function(sample), nan=-np.inf)
    selected = np.r_[np.argsort(sample_values)[-size // 2 :], np.arange(size // 2)]
    points, values = sample[:, selected], sample_values[selected]
    for _ in range(150):
        elite = np.argsort(values)[-rng.integers(1, size // 8, size)]
        first, second = rng.integers(size, size=(2, size))
        elite_offset = (points[:, elite] - points) * rng.integers(2, size=size)
        step = (elite_offset + points[:, first] - points[:, second]) * rng.uniform(0.1, 1, size)
        trials = (points + step * (rng.random(points.shape) < 0.8)).clip(0, 1)
        trial_values = function(trials)
        is_improved = trial_values > values
        points[:, is_improved] = trials[:, is_improved]
        values[is_improved] = trial_values[is_improved]
    return float(values.max())


def maximize_on_grid(function: Callable[[float], float], grid_points: FloatArray) -> float:
    """Return the maximum of an expensive function: evaluate the grid, then bisect near the best."""
    values = {float(point): function(point) for point in grid_points}
    for _ in range(4):
        points = sorted(values)
        best_index = points.index(max(points, key=values.__getitem__))
        for neighbor in points[max(best_index - 1, 0) : best_index + 2]:
            midpoint = (neighbor + points[best_index]) / 2
            values[midpoint] = function(midpoint)
    return max(values.values())
