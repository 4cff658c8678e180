"""Pooling of log densities that were evaluated at the outcomes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quasisum import _native
from quasisum._utils import validation
from quasisum._utils.alignment import check_row_indexes, get_pandas_index
from quasisum._utils.validation import FloatArray

# Admits rounded probabilities, such as (0.33, 0.33, 0.33).
SUM_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class Comparison:
    """Log losses of a pool and of its components, as means over the observations.

    Attributes:
        pool: The mean log loss of the pool.
        components: The mean log loss of each component.
        weighted_average: The weighted average of the components' log losses.
        gap: `weighted_average − pool`, which is non-negative by Jensen's inequality. It is 0 for
            an observation at which both are the same infinity.
        pointwise_pool: `pool` for each observation.
        pointwise_weighted_average: `weighted_average` for each observation.
        pointwise_gap: `gap` for each observation.
    """

    pool: float
    components: FloatArray
    weighted_average: float
    gap: float
    pointwise_pool: FloatArray = field(repr=False)
    pointwise_weighted_average: FloatArray = field(repr=False)
    pointwise_gap: FloatArray = field(repr=False)


def mix(log_densities: ArrayLike, weights: ArrayLike) -> Any:
    """Return the pool's log density, ln Σₙ wₙ exp(log_densities[..., n]), without underflow.

    Args:
        log_densities: Log densities with the experts on the last axis, which the result drops.
        weights: One vector that sums to 1, or one per observation. An expert of weight 0 has no
            effect, even if its log density is NaN.

    >>> float(np.exp(mix(np.log([0.2, 0.8]), [0.25, 0.75])).round(12))
    0.65
    >>> mix([[-900.0, 0.0]], [1, 0])
    array([-900.])
    """
    return _compute_log_mixture(*_validate_inputs(log_densities, weights))[()]


def compare(log_densities: ArrayLike, weights: ArrayLike) -> Comparison:
    """Compare the log loss of the pool with those of its components.

    On every observation, the pool's loss is at most the weighted average of the components'
    losses. It can exceed the loss of the best component.

    Args:
        log_densities: Log densities of one or more observations, with the experts on the last axis.
        weights: One vector that sums to 1, or one per observation.

    >>> result = compare(np.log([0.1, 0.4]), [0.5, 0.5])
    >>> round(result.pool, 4), round(result.weighted_average, 4), result.components.round(4)
    (1.3863, 1.6094, array([2.3026, 0.9163]))
    """
    values, normalized_weights = _validate_inputs(log_densities, weights)
    if values.size == 0:
        raise ValueError(f"log_densities has no observations: its shape is {values.shape}")
    pool = -_compute_log_mixture(values, normalized_weights)
    masked_values = (
        values if normalized_weights.all() else np.where(normalized_weights > 0, values, 0)
    )
    with np.errstate(invalid="ignore"):
        average = -np.einsum("...n,...n", masked_values, normalized_weights)
        gap = np.fmax(average - pool, 0)
    components = -values.mean(tuple(range(values.ndim - 1)), dtype=np.float64)
    return Comparison(
        float(pool.mean()), components, float(average.mean()), float(gap.mean()), pool, average, gap
    )


def normalize_probabilities(name: str, values: ArrayLike) -> FloatArray:
    """Validate the probabilities on the last axis, and scale them to sum to 1."""
    array = _as_float_array(name, values).astype(np.float64)
    if not (array >= 0).all():
        raise ValueError(f"{name} must be non-negative, got {array[~(array >= 0)][0]}")
    totals = array.sum(-1, keepdims=True)
    if (is_invalid := np.abs(totals - 1) > SUM_TOLERANCE + 1e-12).any():
        raise ValueError(f"{name} must sum to 1, got a sum of {totals[is_invalid][0]:g}")
    normalized: FloatArray = array / totals
    return normalized


def run_log_mix_kernel(values: NDArray[Any], weights: FloatArray) -> FloatArray:
    """Mix over the last axis of `values`, with one vector of normalized weights."""
    pooled = _native.log_mix(values.reshape(-1, len(weights)), weights)
    return np.reshape(pooled, values.shape[:-1])


def _as_float_array(name: str, values: ArrayLike) -> NDArray[Any]:
    array = validation.as_real_array(name, values)
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array, got the scalar {array}")
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)


def _validate_inputs(
    log_densities: ArrayLike, weights: ArrayLike
) -> tuple[NDArray[Any], FloatArray]:
    values, normalized_weights = (
        _as_float_array("log_densities", log_densities),
        normalize_probabilities("weights", weights),
    )
    if normalized_weights.shape not in (values.shape[-1:], values.shape):
        raise ValueError(
            f"weights must have the shape of log_densities, {values.shape}, or of its last axis, "
            f"got {normalized_weights.shape}"
        )
    if values.ndim == normalized_weights.ndim:
        check_row_indexes(log_densities=log_densities, weights=weights)
    check_row_indexes(
        **{
            "the experts of log_densities": _select_expert_axis(log_densities),
            "the experts of weights": _select_expert_axis(weights),
        }
    )
    return values, normalized_weights


def _select_expert_axis(data: Any) -> object:
    """Return a series indexed by the columns of a pandas frame, and any other object unchanged."""
    return data.dtypes if get_pandas_index(data) is not None and data.ndim == 2 else data


def _compute_log_mixture(values: NDArray[Any], weights: FloatArray) -> FloatArray:
    if weights.ndim == 1:
        pooled = run_log_mix_kernel(values, weights)
    else:
        expert_count = weights.shape[-1]
        with np.errstate(divide="ignore", invalid="ignore"):
            weighted = np.where(weights > 0, values + np.log(weights * expert_count), -np.inf)
        pooled = run_log_mix_kernel(weighted, np.full(expert_count, 1 / expert_count))
    if np.isnan(pooled).any():
        *row, expert = np.argwhere(np.isnan(values) & (weights > 0))[0].tolist()
        location = f" in row {', '.join(map(str, row))}" if row else ""
        raise ValueError(
            f"log_densities is NaN{location} for expert {expert}, whose weight is not 0"
        )
    return pooled
