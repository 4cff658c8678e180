"""Detection of inferred models that are not forecasts: copies of the target, prices, flags.

The statistics use a bounded sample of whole series that does not depend on the row order.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quasisum._utils.formatting import format_names
from quasisum._utils.validation import FloatArray
from quasisum.losses import Loss
from quasisum.panel._columns.diagnostics import ColumnError, Problem
from quasisum.panel._factorize import FactorizedColumn, IntArray

type BoolArray = NDArray[np.bool_]

# Fewer rows can match any pattern by chance.
MIN_ROW_COUNT = 20
# A shorter series has no reliable standard deviation.
_MIN_SERIES_ROW_COUNT = 8
_MAX_SAMPLE_ROW_COUNT = 4096
_SAMPLE_SERIES_COUNT = 64
# Bounds on the rows of the sampled series, which override `_SAMPLE_SERIES_COUNT`.
_SERIES_ROW_COUNT_RANGE = (1024, 2**20)
# A value is far from a reference if their magnitudes differ by this factor.
_FAR_RATIO = 4.0
# The factor for a target of both signs, for high quantiles, and without a target.
_STRICT_FAR_RATIO = 10.0
# A factor of 2 suffices at this many standard deviations of the series from the target.
_FAR_DEVIATION_COUNT = 100.0
# A far column's mean absolute error is at least this multiple of the best model's.
_FAR_ERROR_RATIO = 2.5
# The fraction of far rows above which a column is rejected, with and without a target.
_FAR_FRACTION, _STRICT_FAR_FRACTION = 0.6, 0.9
# The fraction of the target's distinct values that a copy with a few revisions reproduces.
_COPY_FRACTION = 0.95
# Covers the rounding of a float32 copy.
_COPY_TOLERANCE = 1e-6
# Smaller excursions from [0, 1] are left to the loss.
_PROBABILITY_TOLERANCE = 1e-3


class ModelLayout(Protocol):
    """The part of a `Layout` that the checks read."""

    @property
    def experts(self) -> tuple[str, ...]: ...

    @property
    def binary(self) -> bool: ...


def check_inferred_models(
    layout: ModelLayout,
    forecasts: Sequence[FloatArray],
    outcomes: FloatArray | None,
    series_codes: IntArray,
    loss: Loss,
    *,
    trusted: Collection[str] = (),
    describe_row: Callable[[int], str] | None = None,
) -> None:
    """Raise `ColumnError` if an inferred model is evidently not a forecast of the target.

    Args:
        layout: The names of the models.
        forecasts: An array of shape (rows,) or (rows, labels) for each model.
        outcomes: The target, as class indices for a class loss; None if it is not known yet.
        series_codes: Each row's series, numbered from 0 in the order of the ids.
        loss: The loss of the panel.
        trusted: The models that are not checked.
        describe_row: Returns the keys of a row, for the message.
    """
    if set(layout.experts) <= set(trusted) or not len(series_codes):
        return
    if layout.binary:
        for name, forecast in zip(layout.experts, forecasts, strict=True):
            if name not in trusted:
                _check_probabilities(name, forecast[:, 1], describe_row)
    if outcomes is not None and _are_clearly_forecasts(forecasts, outcomes, loss.kind):
        return
    is_sampled = select_sample_series(int(series_codes.max()) + 1, len(series_codes))
    rows = slice(None) if is_sampled.all() else np.flatnonzero(is_sampled[series_codes])
    sample = [forecast[rows] for forecast in forecasts]
    sample_outcomes = None if outcomes is None else outcomes[rows]
    check_sampled_series(layout, sample, sample_outcomes, series_codes[rows], loss, trusted)


def select_sample_series(series_count: int, row_count: int) -> BoolArray:
    """Return a mask of the series to sample, spread over the sorted ids."""
    min_count, max_count = (n * series_count // row_count for n in _SERIES_ROW_COUNT_RANGE)
    count = max(1, min(max(_SAMPLE_SERIES_COUNT, min_count), max_count))
    if count >= series_count:
        return np.ones(series_count, bool)
    # Multiples of the golden ratio do not resonate with periodic ids such as store × product.
    indices = (np.arange(count) * 0.6180339887498949 % 1 * series_count).astype(np.int64)
    return np.bincount(indices, minlength=series_count) > 0


def check_sampled_series(
    layout: ModelLayout,
    forecasts: Sequence[FloatArray],
    outcomes: FloatArray | None,
    series_codes: IntArray,
    loss: Loss,
    trusted: Collection[str] = (),
) -> None:
    """Check all the rows of the series from `select_sample_series`."""
    if len(series_codes) < MIN_ROW_COUNT or loss.kind not in ("point", "quantile", "class"):
        return
    if outcomes is not None and np.count_nonzero(np.isfinite(outcomes)) < MIN_ROW_COUNT:
        outcomes = None
    names, is_checked = np.array(layout.experts, object), ~np.isin(layout.experts, list(trusted))
    series_codes = FactorizedColumn.factorize(series_codes).codes
    rows = _sample_rows(forecasts, outcomes, series_codes)
    with np.errstate(all="ignore"):
        y = None if outcomes is None else outcomes[rows]
        x = np.array([_reduce_forecast(f[rows], y, loss.kind) for f in forecasts], np.float64)
        x[~np.isfinite(x)] = np.nan
        if outcomes is not None and y is not None:
            is_copy = is_checked & (
                _compute_fraction(_is_equal(x, y), ~np.isnan(x)) >= _COPY_FRACTION
            )
            for index in np.flatnonzero(is_copy).tolist():
                is_copy[index] = _is_copy(forecasts[index], outcomes, series_codes, loss.kind)
            _raise_if_any(Problem.EQUALS_TARGET, "equal to the target", names[is_copy])
        if loss.kind == "class":
            return
        if y is None:
            is_far, index = _compare_with_models(x, is_checked)
            relation = f"nowhere near the forecasts in {names[index]!r}"
        else:
            is_far = _compare_with_target(x, y, series_codes[rows], loss.points or (0.5,))
            relation = "nowhere near the target and the other models"
        _raise_if_any(Problem.FAR_FROM_TARGET, f"typically {relation}", names[is_far & is_checked])


def has_similar_magnitude(values: FloatArray, reference: FloatArray) -> bool:
    """Return whether the mean magnitudes are within the factor that separates far columns."""
    with np.errstate(all="ignore"):
        magnitudes = _compute_magnitudes(np.array([values, reference]))
    return bool(_is_within_ratio(magnitudes[:1], magnitudes[1:], _FAR_RATIO)[0])


def _are_clearly_forecasts(
    forecasts: Sequence[FloatArray], outcomes: FloatArray, kind: str
) -> bool:
    """Fast path for large tables: whether random rows clear every model by a wide margin.

    These rows depend on the row order, but each margin is at least 6 standard errors.
    """
    if len(outcomes) <= _MAX_SAMPLE_ROW_COUNT:
        return False
    rows = np.random.default_rng(0).integers(len(outcomes), size=_MAX_SAMPLE_ROW_COUNT // 4)
    y = outcomes[rows]
    with np.errstate(all="ignore"):
        x = np.array([_reduce_forecast(forecast[rows], y, kind) for forecast in forecasts])
        is_valid = np.isfinite(x) & np.isfinite(y)
        is_nonzero = is_valid & ((x != 0) | (y != 0))
        is_near = _is_within_ratio(x, y, 2.0) | (kind == "class")
        return bool(
            (np.count_nonzero(is_nonzero, axis=1) >= 100).all()
            and (_compute_fraction(~is_near, is_nonzero) < _FAR_FRACTION / 2).all()
            and (_compute_fraction(_is_equal(x, y), is_valid) < 0.8 * _COPY_FRACTION).all()
        )


def _raise_if_any(problem: Problem, relation: str, names: NDArray[Any]) -> None:
    if len(names):
        subject = "column {} is" if len(names) == 1 else "columns {} are"
        description = f"{subject.format(format_names(names))} read as forecasts, but {relation}"
        raise ColumnError(problem, description, names)


def _check_probabilities(
    name: str, values: FloatArray, describe_row: Callable[[int], str] | None
) -> None:
    is_invalid = np.abs(values - 0.5) > 0.5 + _PROBABILITY_TOLERANCE
    if is_invalid.any():
        row = int(is_invalid.argmax())
        location = describe_row(row) if describe_row else f"row {row}"
        description = f"{name!r} at {location}: {values[row]:.15g} is not a probability"
        raise ColumnError(Problem.NOT_PROBABILITY, description, [name])


def _sample_rows(
    forecasts: Sequence[FloatArray], outcomes: FloatArray | None, series_codes: IntArray
) -> IntArray:
    """Return rows with an outcome, evenly spaced in the order of a hash of their values."""
    rows = (
        np.arange(len(series_codes)) if outcomes is None else np.flatnonzero(np.isfinite(outcomes))
    )
    columns = [forecast if forecast.ndim == 1 else forecast[:, 0] for forecast in forecasts]
    hashes = series_codes.astype(np.uint64)
    for column in columns if outcomes is None else [*columns, outcomes]:
        hashes ^= column.astype(np.float64, copy=False).view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    # Sorting with the row in the low bits is several times faster than argsort.
    row_mask = np.uint64(2 ** len(hashes).bit_length() - 1)
    ordered = np.sort(hashes[rows] & ~row_mask | rows.astype(np.uint64))
    step = -(-len(rows) // _MAX_SAMPLE_ROW_COUNT)
    return np.asarray(ordered[::step] & row_mask, np.int64)


def _reduce_forecast(forecast: FloatArray, outcomes: FloatArray | None, kind: str) -> FloatArray:
    """Return one number per row that is comparable with the outcome.

    That is the class with probability 1 (else -1), or the quantile nearest to the outcome.
    """
    if forecast.ndim == 1:
        return forecast
    if kind == "class":
        certain = np.where(forecast.max(axis=1) == 1, forecast.argmax(axis=1), -1)
        return np.where(np.isnan(forecast[:, 0]), np.nan, certain)
    if outcomes is None:
        return forecast[:, forecast.shape[1] // 2]
    return np.clip(outcomes, forecast.min(axis=1), forecast.max(axis=1))


def _is_equal(values: FloatArray, outcomes: FloatArray) -> BoolArray:
    return np.abs(values - outcomes) <= _COPY_TOLERANCE * np.abs(outcomes)


def _is_copy(forecast: FloatArray, outcomes: FloatArray, series_codes: IntArray, kind: str) -> bool:
    """Return whether the forecast reproduces nearly every distinct value of the varying series.

    Counting distinct values keeps a naive forecast of a step function, or of a target that is
    nearly always 0: it matches most rows, but misses each change.
    """
    if kind == "quantile" and forecast.ndim == 2:
        values = np.where(np.ptp(forecast, axis=1) == 0, forecast[:, 0], np.inf)
        values[np.isnan(forecast[:, 0])] = np.nan
    else:
        values = _reduce_forecast(forecast, outcomes, kind)
    is_valid = ~np.isnan(values) & np.isfinite(outcomes)
    values, outcomes, series = values[is_valid], outcomes[is_valid], series_codes[is_valid]
    distinct_outcomes, outcome_codes = np.unique(outcomes, return_inverse=True)
    if len(values) < MIN_ROW_COUNT or len(distinct_outcomes) < 2:
        return False
    pairs = FactorizedColumn.factorize(series * len(distinct_outcomes) + outcome_codes)
    pair_series = pairs.values // len(distinct_outcomes)
    # A series with a single row cannot be seen to vary, but is no evidence of a constant either.
    is_varying = (np.bincount(pair_series) > 1) | (np.bincount(series) == 1)
    is_reproduced = np.bincount(pairs.codes, ~_is_equal(values, outcomes)) == 0
    is_counted = is_varying[pair_series]
    return bool(is_counted.any() and is_reproduced[is_counted].mean() >= _COPY_FRACTION)


def _compare_with_target(
    x: FloatArray, y: FloatArray, series: IntArray, levels: Sequence[float]
) -> BoolArray:
    """Return a mask of the models, of shape (models, rows), that are far from all else."""
    if not len(y) or y.min() == y.max():
        return np.zeros(len(x), bool)
    is_valid = ~np.isnan(x)
    # Every criterion needs a factor of 2, so most tables are decided here.
    is_outside = is_valid & ~_is_within_ratio(x, y, 2.0)
    is_suspect = _compute_fraction(is_outside, is_valid & ((x != 0) | (y != 0))) > _FAR_FRACTION
    if not is_suspect.any():
        return is_suspect
    far_rows = {
        index: _find_far_rows(x[index], y, series, levels)
        for index in np.flatnonzero(is_suspect).tolist()
    }

    def is_typically_far(index: int, mask: BoolArray | bool) -> bool:
        is_too_large, is_otherwise_far = far_rows[index]
        # A multiple of an intermittent target, such as revenue, differs only where it is not 0.
        is_nonzero = is_valid[index] & ((x[index] != 0) | (y != 0))
        fraction = _compute_fraction(is_too_large & mask, is_nonzero)
        return bool(
            fraction + _compute_fraction(is_otherwise_far & mask, is_valid[index]) > _FAR_FRACTION
        )

    is_far = np.array([i in far_rows and is_typically_far(i, True) for i in range(len(x))])
    is_reference = ~is_far & is_valid.any(axis=1)
    errors = np.abs(x - y)
    reference_errors = [_compute_series_means(error, series) for error in errors[is_reference]]
    min_error = np.nan_to_num(np.fmin.reduce(reference_errors, initial=np.nan))
    for index in np.flatnonzero(is_far).tolist():
        # If no model is near the target, each model is compared with the others.
        others = x[is_reference] if is_reference.any() else np.delete(x, index, axis=0)
        is_isolated = ~(_is_within_ratio(others, x[index], 2.0) & (others != 0)).any(axis=0)
        is_worse = _compute_series_means(errors[index], series) > _FAR_ERROR_RATIO * min_error
        is_far[index] = is_typically_far(index, is_isolated & is_worse)
    return is_far


def _find_far_rows(
    x: FloatArray, y: FloatArray, series: IntArray, levels: Sequence[float]
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the rows where one model is far too large, and is otherwise far."""
    sign = _get_dominant_sign(y)
    ratio = _FAR_RATIO if sign and min(levels) <= 0.75 else _STRICT_FAR_RATIO
    # Magnitudes ignore zeros, so that the mean demand is near an intermittent target.
    y_magnitude = _compute_series_means(np.where(y == 0, np.nan, np.abs(y)), series)
    y_magnitude[np.isnan(y_magnitude)] = np.abs(y).max()
    is_long_series = np.bincount(series)[series] >= _MIN_SERIES_ROW_COUNT
    if not sign:
        y_magnitude = np.where(is_long_series, y_magnitude, np.abs(y).mean())
    x_magnitude = _compute_series_means(np.where(x == 0, np.nan, np.abs(x)), series)
    is_too_large = (np.abs(x) > ratio * np.abs(y)) & (x_magnitude > ratio * y_magnitude)

    deviation = np.sqrt(_compute_series_means((y - _compute_series_means(y, series)) ** 2, series))
    is_shifted = (np.abs(x - y) > _FAR_DEVIATION_COUNT * deviation) & ~_is_within_ratio(x, y, 2.0)
    is_shifted &= (deviation > 1e-9 * np.abs(y)) & is_long_series

    is_too_small = (ratio * sign * x < sign * y) & (sign * y > 0)
    if max(levels) < 0.5:
        # A low quantile is expected to be far below the target, unless the series is narrow.
        is_too_small &= 4 * deviation < y_magnitude
    return is_too_large, _exempt_zeros(x, (is_too_small | is_shifted) & ~is_too_large)


def _exempt_zeros(x: FloatArray, is_far_row: BoolArray) -> BoolArray:
    """Count a model's zeros as far only if most of its other values are, as with a 0/1 flag.

    Zero is a common baseline forecast, and also the output of a failed fit.
    """
    is_nonzero = np.abs(x) > 0
    far_counts = np.count_nonzero(is_far_row & is_nonzero, axis=-1, keepdims=True)
    nonzero_counts = np.count_nonzero(is_nonzero, axis=-1, keepdims=True)
    return is_far_row & (is_nonzero | (2 * far_counts > nonzero_counts))


def _compare_with_models(x: FloatArray, is_checked: BoolArray) -> tuple[BoolArray, int]:
    """Return a mask of the models that are far from a central one, and the latter's index."""
    magnitudes = _compute_magnitudes(x)
    # Prefer a trusted model as the reference, and otherwise one that is not a flag or a count.
    preferences = [~is_checked, (x > np.floor(x)).any(axis=1), np.ones(len(x), bool)]
    masks = [mask & (magnitudes > 0) for mask in preferences]
    candidates = np.flatnonzero(next((mask for mask in masks if mask.any()), masks[-1]))
    if not len(candidates):
        return np.zeros(len(x), bool), 0
    index = int(candidates[np.argsort(magnitudes[candidates])[len(candidates) // 2]])
    reference = x[index]
    # Models of a target around 0 can shrink by any factor, and a constant shows no scale.
    if not _get_dominant_sign(reference) or np.nanmin(reference) == np.nanmax(reference):
        return np.zeros(len(x), bool), index
    is_valid = ~np.isnan(x) & ~np.isnan(reference)
    is_far_row = ~_is_within_ratio(np.abs(x), np.abs(reference), _STRICT_FAR_RATIO)
    is_far_row = _exempt_zeros(x, is_far_row & (reference != 0))
    is_far = _compute_fraction(is_far_row, is_valid) > _STRICT_FAR_FRACTION
    # Forecasts of intermittent demand differ widely in each row, but not in their means.
    is_far &= ~_is_within_ratio(magnitudes[~is_far, None], magnitudes, _FAR_RATIO).any(axis=0)
    return is_far, index


def _compute_magnitudes(x: FloatArray) -> FloatArray:
    """Return the mean absolute value of each model, ignoring NaN."""
    return np.asarray(np.nansum(np.abs(x), axis=1) / np.count_nonzero(~np.isnan(x), axis=1))


def _get_dominant_sign(values: FloatArray) -> int:
    """Return the sign of at least 90% of the nonzero values, or 0 if there is none."""
    positive_count, negative_count = np.count_nonzero(values > 0), np.count_nonzero(values < 0)
    return int(positive_count >= 9 * negative_count) - int(negative_count >= 9 * positive_count)


def _is_within_ratio(left: FloatArray, right: FloatArray, ratio: float) -> BoolArray:
    """Return whether the values have the same sign and differ by at most the factor `ratio`."""
    return np.abs(left - right) <= (1 - 1 / ratio) * np.maximum(np.abs(left), np.abs(right))


def _compute_fraction(is_selected: BoolArray, is_valid: BoolArray) -> FloatArray:
    """Return the selected fraction of the valid entries on the last axis; 0 if they are few."""
    counts = np.count_nonzero(is_valid, axis=-1)
    fractions = np.count_nonzero(is_selected & is_valid, axis=-1) / np.maximum(counts, 1)
    return np.where(counts >= MIN_ROW_COUNT, fractions, 0.0)


def _compute_series_means(values: FloatArray, series: IntArray) -> FloatArray:
    """Return for each row the mean of its series, ignoring NaN."""
    is_valid = ~np.isnan(values)
    means = np.bincount(series, np.where(is_valid, values, 0)) / np.bincount(series, is_valid)
    return np.asarray(means[series], np.float64)
